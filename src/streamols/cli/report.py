"""What a command puts out of a model's fits: tables, JSON or CSV on standard output, and the picture of --plot."""

import json
import os
import sys
from argparse import Namespace
from functools import partial
from types import ModuleType

import numpy as np
import polars as pl

from ..covariance.kinds import BY_CLUSTER
from ..data.formulas.formula import Plan
from ..data.tables import Table, as_texts
from ..data.values import shown, some
from ..errors import StreamolsError, required
from ..fitting.learning import AnyRegressor, Learning
from ..fitting.readout import Choice, Readout, fits_in
from ..inference.path import Path, cusum_test
from ..inference.result import Result
from ..inference.results import ADJUSTED, Fit, tidy_frame
from ..inference.summary import aligned, count, number
from ..io.files.file_source import is_unfinished
from ..io.source import SourceBatch, log
from ..io.spellings import ROW, numbered
from ..models.grouped import LAST_TIME, Grouped
from ..models.model import ledger_of
from ..store import provenance
from . import stderr

_MOST_ROWS = 10_000
_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def _plots() -> ModuleType:
    required("plot", "matplotlib")
    os.environ["MPLBACKEND"] = "agg"  # a file needs no display
    from .. import plots

    return plots


def alpha(arguments: Namespace) -> float:
    """The level of intervals and tests."""
    return float(arguments.alpha or 0.05)


def draw(fit: Fit, arguments: Namespace) -> None:
    """The search that chose a fit's penalty, or its one event study, or else its coefficients."""
    studies = [term for term in map(str, _plots().event_studies(fit.result)) if term.startswith("i(")]
    if fit.search:
        _plots().cross_validation(fit.search).savefig(arguments.plot, dpi=150)
    elif len(studies) == 1:
        _plots().event_study(fit.result, *studies, alpha(arguments)).savefig(arguments.plot, dpi=150)
    else:
        _plots().coefficients(fit.result, alpha=alpha(arguments)).savefig(arguments.plot, dpi=150)


class Trace:
    """A learning that keeps evenly spaced rows for the line or the paths, or one number a row for CUSUM."""

    def __init__(self, learning: Learning, arguments: Namespace) -> None:
        self._learning, self._kind, self._path = learning, arguments.plot_kind, arguments.plot
        self.columns, self.position, self._alpha = learning.columns, learning.position, alpha(arguments)
        if self._path is None:
            raise StreamolsError("--plot-kind needs --plot, to name the image")
        if isinstance(learning.model, Grouped):
            raise StreamolsError(f"--plot-kind {self._kind} draws one regression, not groups")
        if self._kind == "cusum" and (learning.model.spec.window or learning.model.spec.half_life):
            raise StreamolsError("--plot-kind cusum is for a plain fit: a window or half-life hides a break")
        if self._kind == "line" and list(learning.inputs.values()) != ["number"]:
            raise StreamolsError("--plot-kind line needs a model of just one numeric column")
        wanted = "bse" if self._kind == "paths" else "residuals"
        self._learn_path = partial(learning.model.learn_path, **{wanted: True})
        self._kept, self._residuals, self._count, self._stride = pl.DataFrame(), [np.empty(0)], 0, 1

    def take(self, batch: SourceBatch) -> None:
        learning, table = self._learning, Table(batch.frame)
        if self._kind == "cusum":
            self._residuals.append(np.asarray(learning.call(self._learn_path, table).residuals))
        elif self._kind == "line":
            learning.take(batch)
            self._keep(pl.DataFrame({"x": table.column(*learning.inputs), "y": learning.response(table)}))
        else:
            self._keep(learning.call(self._learn_path, table).to_frame())

    def _keep(self, rows: pl.DataFrame) -> None:
        rows, self._count = numbered(rows, self._count), self._count + rows.height
        while self._count > self._stride * _MOST_ROWS:
            self._stride *= 2
        rows = pl.concat([self._kept, rows], how="diagonal_relaxed")
        self._kept = rows.filter(pl.col(ROW) % self._stride == 0)

    def draw(self, result: Result) -> None:
        kept, alpha = self._kept, self._alpha
        if self._kind == "cusum":
            figure = _plots().cusum(cusum_test(np.concatenate(self._residuals), alpha=alpha))
        elif kept.is_empty():
            raise StreamolsError("this run has read no rows to draw")
        elif self._kind == "line":
            X = dict.fromkeys(self._learning.inputs, kept["x"])
            figure = _plots().fitted_line(result, X, kept["y"], alpha=alpha)
        else:
            names = [name.removeprefix("bse.") for name in kept.columns if name.startswith("bse.")]
            params, bse = (kept[[f"{kind}.{n}" for n in names]].to_numpy() for kind in ("params", "bse"))
            path = Path([*names], params, kept["sigma2"].to_numpy(), kept["prediction"].to_numpy(), bse)
            figure = _plots().paths(path, names[: _plots().MOST_PANELS], kept[ROW].to_numpy(), alpha)
            figure.axes[-1].set_xlabel("row")
        figure.savefig(self._path, dpi=150)


_FORMULA_START, _NUMBER = r"^([=+\-@\t\r])", r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def warn_if_unfinished(model: AnyRegressor) -> None:
    if is_unfinished(model.notes):
        log.warning("this fit is unfinished: its run stopped, and may have left rows of its files unread")


def _missing_cells(model: AnyRegressor) -> str:
    """The causes of dropped rows."""
    ledger = ledger_of(model)
    causes = [
        f"{cause} {some(f'{name}: {count:,}' for name, count in cells.items())}"
        for cause, cells in (("missing", ledger.missing), ("invalid", ledger.invalid))
        if cells
    ]
    counts = {"too late, or far ahead in time": ledger.n_late + ledger.n_stray, "outlying": ledger.n_outliers}
    return "; ".join(causes + [f"{count:,} {cause}" for cause, count in counts.items() if count])


def warn_of_dropped(model: AnyRegressor) -> None:
    if model.n_dropped:
        log.warning(f"rows dropped: {model.n_dropped:,} ({_missing_cells(model)})")


def check_has_rows(model: AnyRegressor, arguments: Namespace) -> None:
    """A shard whose rows were all dropped has no fit, but its saved counts belong in the total."""
    if not (model.nobs or (model.n_dropped and arguments.save)):
        cells = _missing_cells(model).removeprefix("missing ")
        raise StreamolsError("there are no rows to fit" + f": all have missing cells ({cells})" * bool(cells))


def _has_extras(arguments: Namespace) -> bool:
    return bool(arguments.assumptions or arguments.influential or arguments.bootstrap)


def _bootstrap_options(arguments: Namespace) -> dict[str, int]:
    return {name: value for name in ("reps", "seed") if (value := getattr(arguments, name)) is not None}


def _bootstraps(result: Result, arguments: Namespace) -> pl.DataFrame:
    options = {"alpha": alpha(arguments), **_bootstrap_options(arguments)}
    tests = (result.wild_bootstrap(text, **options)._asdict() for text in arguments.bootstrap)  # type: ignore[arg-type]
    return pl.DataFrame({"test": text} | test for text, test in zip(arguments.bootstrap, tests, strict=True))


def check_options(readout: Readout, arguments: Namespace, blocks: int = 1) -> None:
    """Refuse, before any long work, a report that cannot be printed or drawn."""
    if _has_extras(arguments) and arguments.csv:
        raise StreamolsError("--bootstrap, --assumptions and --influential have no CSV form; use --json")
    covariance = readout.choice.covariance
    if arguments.bootstrap and (covariance.name not in BY_CLUSTER or len(covariance.clusters) > 1):
        raise StreamolsError("--bootstrap needs errors clustered in one way, as in --cluster firm")
    if _bootstrap_options(arguments) and not arguments.bootstrap:
        raise StreamolsError("--reps and --seed are for --bootstrap")
    if arguments.plot:
        if readout.keys or blocks > 1 or (readout.choice.formula and Plan(readout.choice.formula).carried):
            raise StreamolsError("--plot draws one regression; for groups, add --pooled or --fixed-effects")
        if not arguments.plot.lower().endswith(_FORMATS):
            raise StreamolsError(f"cannot draw {arguments.plot}: it must end in one of {some(_FORMATS)}")
        _plots()


def print_final(readouts: list[Readout], arguments: Namespace) -> list[Fit]:
    """Say what was left out, print the fits, and draw the coefficients or the search for a penalty."""
    warn_if_unfinished(model := readouts[0].model)
    if skipped := sum(span.malformed for span in provenance.spans(model.notes)):
        log.warning(f"malformed messages skipped in all: {skipped:,}")
    if skipped := sum(span.tombstones for span in provenance.spans(model.notes)):
        log.warning(f"tombstones, which take no row back: {skipped:,}")
    check_has_rows(fullest := max((each.model for each in readouts), key=lambda each: each.nobs), arguments)
    fits = print_fits(readouts, arguments) if fullest.nobs and not arguments.emit else []
    if readouts[0].keys or arguments.json or arguments.csv or not fits:  # a summary says so itself
        for readout in readouts:
            warn_of_dropped(readout.model)
    if fits and arguments.plot and not arguments.plot_kind:
        draw(fits[0], arguments)
    return fits


def print_fits(readouts: list[Readout], arguments: Namespace) -> list[Fit]:
    """Print the fits as they stand, and return them. Plain groups get a line each, and no `Fit` is made."""
    first, fits = readouts[0], list[Fit]()
    has_options = arguments.assumptions or arguments.alpha or arguments.hide or arguments.adjust
    is_plain = first.choice == Choice() and len(readouts) == 1 and not (arguments.json or has_options)
    if isinstance(first.model, Grouped) and is_plain:
        table = first.model.results()
        report = table if arguments.csv else _aligned(table.drop(LAST_TIME, strict=False), len(first.keys))
    elif arguments.json:
        report = _as_json(fits := fits_in(readouts), first, arguments)
    else:
        report = (_tidy if arguments.csv else _as_text)(fits := fits_in(readouts), arguments)
    if isinstance(report, pl.DataFrame):
        write_csv(report)
        return fits
    is_partial = is_unfinished(first.model.notes)
    if isinstance(report, dict):
        text = json.dumps(report | ({"unfinished": True} if is_partial else {}), allow_nan=False, default=str)
    else:
        text = report + "\n\nUnfinished: these are only the rows read so far." * is_partial
    stderr.clear_progress()
    print(text + "\n" * bool(arguments.every and not arguments.json), flush=True)
    return fits


def _as_json(fits: list[Fit], readout: Readout, arguments: Namespace) -> dict[str, object]:
    contents: list[dict[str, object]] = []
    for key, result, _ in fits:
        contents.append(content := ({"key": key} if key else {}) | result.to_dict(alpha(arguments)))
        if arguments.assumptions:
            content["assumptions"] = result.assumptions(alpha(arguments)).to_dict()
        if arguments.influential:
            content["influential"] = json.loads(result.influential(arguments.influential).write_json())
        if arguments.bootstrap:
            content["wild_bootstrap"] = json.loads(_bootstraps(result, arguments).write_json())
    if arguments.adjust:
        pvalues = iter(_tidy(fits, arguments)[ADJUSTED].fill_nan(None))
        for content, fit in zip(contents, fits, strict=True):
            content[ADJUSTED] = dict(zip(as_texts(fit.result.names), pvalues, strict=False))
    if not readout.keys:
        return contents[0] if len(fits) == 1 else {"targets": contents}
    dropped = {str(name): cells for name, cells in readout.model.dropped.items()}
    return {"by": readout.keys, "groups": contents, "n_dropped": readout.model.n_dropped, "dropped": dropped}


def _tidy(fits: list[Fit], arguments: Namespace) -> pl.DataFrame:
    """The coefficients of each fit, after what tells the fits apart."""
    has_targets = len({fit.result.target for fit in fits}) > 1
    table: pl.DataFrame = tidy_frame(fits, "polars", alpha(arguments), arguments.adjust, has_targets)
    return table if has_targets or any(fit.key for fit in fits) else table.drop("nobs")


def _as_text(fits: list[Fit], arguments: Namespace) -> str:
    """A summary of each fit. With --adjust one table takes their place, unless an option is about them."""
    parts = []
    has_summaries = not arguments.adjust or _has_extras(arguments) or arguments.hide
    for key, result, _search in fits if has_summaries else ():
        heading = f"{some(f'{name} = {value}' for name, value in key.items())}\n" * bool(key)
        parts.append(heading + result.summary(alpha(arguments), arguments.hide))
        if arguments.assumptions:
            parts.append(str(result.assumptions(alpha(arguments))))
        if arguments.influential:
            rows = result.influential(arguments.influential)
            parts.append("The most influential rows:\n" + _aligned(rows, 2))
        if arguments.bootstrap:
            parts.append("Wild cluster bootstrap:\n" + _aligned(_bootstraps(result, arguments), 1))
    if arguments.adjust:
        table = _tidy(fits, arguments)
        parts.append(_aligned(table, table.columns.index("term") + 1))
    return "\n\n".join(parts)


def _aligned(table: pl.DataFrame, labels: int) -> str:
    """A table as text. The first `labels` columns name its rows, and the others are numbers."""
    forms = [shown] * labels + [count if name == "nobs" else number for name in table.columns[labels:]]
    columns = [[shown(c.name), *map(form, c.to_list())] for form, c in zip(forms, table, strict=True)]
    return "\n".join(aligned([(*row, "") for row in zip(*columns, strict=True)]))


def write_csv(frame: pl.DataFrame, with_header: bool = True) -> None:
    def guarded(text: pl.Series) -> pl.Series:
        # A spreadsheet would run text that starts like a formula, unless an apostrophe comes first.
        return text.zip_with(text.str.contains(_NUMBER), text.str.replace(_FORMULA_START, "'$1"))

    texts = (cells.cast(pl.String) for cells in frame if cells.dtype in (pl.String, pl.Categorical, pl.Enum))
    frame = frame.fill_nan(None).with_columns(map(guarded, texts))
    frame.columns = guarded(pl.Series(frame.columns)).to_list()
    write(frame.write_csv(include_header=with_header))


def write(data: str) -> None:
    """Data for other programs is UTF-8, whatever the locale."""
    if sys.stdout.isatty():
        stderr.clear_progress()
    sys.stdout.buffer.write(data.encode())
    sys.stdout.buffer.flush()
