"""Standard output: a model's fit as a table, JSON or CSV."""

import json
import sys
from argparse import Namespace
from typing import cast

import polars as pl

from .. import provenance
from ..errors import StreamolsError
from ..fitting.regressors import Regression, keys_of
from ..inference.result import Result
from ..inference.summary import aligned, count, number, shown, some
from ..models.grouped import Grouped
from ..sources.files.bookmark import is_unfinished
from ..sources.source import log
from . import stderr
from .choices import alpha, check_has_rows, chosen_result, missing_cells
from .pictures import draw_coefficients

Report = str | dict[str, object] | pl.DataFrame

_FORMULA_START, _NUMBER = r"^([=+\-@\t\r])", r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def warn_if_unfinished(model: Regression) -> None:
    if is_unfinished(model.notes):
        log.warning("this fit is unfinished: its run stopped, and may have left rows of its files unread")


def warn_of_dropped(model: Regression) -> None:
    if model.n_dropped:
        log.warning(f"rows dropped: {model.n_dropped:,} ({missing_cells(model)})")


def final_report(model: Regression, arguments: Namespace) -> Result | None:
    """Say what was left out, print the fit and draw its coefficients."""
    warn_if_unfinished(model)
    if skipped := sum(span.malformed for span in provenance.spans(model.notes)):
        log.warning(f"malformed messages skipped in all: {skipped:,}")
    if skipped := sum(span.tombstones for span in provenance.spans(model.notes)):
        log.warning(f"tombstones, which take no row back: {skipped:,}")
    check_has_rows(model)
    result = print_fit(model, arguments)
    if result is None or arguments.json or arguments.csv:  # a summary says so itself
        warn_of_dropped(model)
    if result and arguments.plot and not getattr(arguments, "plot_kind", None):
        draw_coefficients(result, alpha(arguments), arguments.plot)
    return result


def print_fit(model: Regression, arguments: Namespace) -> Result | None:
    """Print the fit as it stands. Returns the result, where there is just one."""
    report: Report
    if (result := chosen_result(model, arguments)) is None:
        report = _groups(cast("Grouped", model), arguments)
    else:
        report = (
            result.to_frame(alpha=alpha(arguments))
            if arguments.csv
            else (_content if arguments.json else _text)(result, arguments)
        )
    if isinstance(report, pl.DataFrame):
        write_csv(report)
        return result
    is_partial = is_unfinished(model.notes)
    if isinstance(report, dict):
        text = json.dumps(report | ({"unfinished": True} if is_partial else {}), allow_nan=False, default=str)
    else:
        text = report + "\n\nUnfinished: these are only the rows read so far." * is_partial
    stderr.clear_progress()
    print(text + "\n" * bool(getattr(arguments, "every", None) and not arguments.json), flush=True)
    return result


def _content(result: Result, arguments: Namespace) -> dict[str, object]:
    return result.to_dict(alpha(arguments)) | (
        {"assumptions": result.assumptions(alpha(arguments)).to_dict()} if arguments.assumptions else {}
    )


def _text(result: Result, arguments: Namespace) -> str:
    return result.summary(alpha(arguments)) + (
        f"\n\n{result.assumptions(alpha(arguments))}" if arguments.assumptions else ""
    )


def _groups(model: Grouped, arguments: Namespace) -> Report:
    by, cov_type = keys_of(model), arguments.cov or "nonrobust"
    results = (
        (
            dict(zip(by, key if isinstance(key, tuple) and len(by) > 1 else [key], strict=True)),
            model[key].result(cov_type),
        )
        for key in model
    )
    if arguments.json:
        groups = [{"key": key, **_content(result, arguments)} for key, result in results]
        dropped = {str(name): cells for name, cells in model.dropped.items()}
        return {"by": by, "groups": groups, "n_dropped": model.n_dropped, "dropped": dropped}
    if cov_type != "nonrobust" or arguments.assumptions or arguments.alpha:
        if arguments.csv:
            raise StreamolsError(
                "the table of groups has ordinary errors and no intervals; use --json for more"
            )
        return "\n\n".join(
            f"{some(f'{n} = {v}' for n, v in key.items())}\n{_text(r, arguments)}" for key, r in results
        )
    table: pl.DataFrame = model.results()
    if arguments.csv:
        return table
    forms = [*[shown] * len(by), count, *[number] * (table.width - len(by) - 1)]
    columns = [[shown(c.name), *map(form, c.to_list())] for form, c in zip(forms, table, strict=True)]
    return "\n".join(aligned([(*row, "") for row in zip(*columns, strict=True)]))


def write_csv(frame: pl.DataFrame, with_header: bool = True) -> None:
    def guarded(text: pl.Series) -> pl.Series:
        # A spreadsheet would run text that starts like a formula, unless an apostrophe comes first.
        return text.zip_with(text.str.contains(_NUMBER), text.str.replace(_FORMULA_START, "'$1"))

    texts = (
        column.cast(pl.String) for column in frame if column.dtype in (pl.String, pl.Categorical, pl.Enum)
    )
    frame = frame.fill_nan(None).with_columns(map(guarded, texts))
    frame.columns = guarded(pl.Series(frame.columns)).to_list()
    write(frame.write_csv(include_header=with_header))


def write(data: str) -> None:
    """Data for other programs is UTF-8, whatever the locale."""
    if sys.stdout.isatty():
        stderr.clear_progress()
    sys.stdout.buffer.write(data.encode())
    sys.stdout.buffer.flush()
