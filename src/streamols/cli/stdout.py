"""Standard output: a model's fit as a table, JSON or CSV."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable

import polars as pl

from .. import provenance
from ..errors import StreamolsError
from ..fitting.regressors import AnyRegressor, keys_of
from ..inference.result import Result
from ..inference.summary import aligned, count, number, shown, some
from ..models.grouped import LAST_TIME, Grouped
from ..sources.files.bookmark import is_unfinished
from ..sources.source import log
from . import stderr
from .choices import Choice, Fit, alpha, check_has_rows, missing_cells
from .pictures import draw_coefficients, draw_search

Report = str | dict[str, object] | pl.DataFrame

_FORMULA_START, _NUMBER = r"^([=+\-@\t\r])", r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def warn_if_unfinished(model: AnyRegressor) -> None:
    if is_unfinished(model.notes):
        log.warning("this fit is unfinished: its run stopped, and may have left rows of its files unread")


def warn_of_dropped(model: AnyRegressor) -> None:
    if model.n_dropped:
        log.warning(f"rows dropped: {model.n_dropped:,} ({missing_cells(model)})")


def final_report(model: AnyRegressor, arguments: Namespace, base: Result | None = None) -> Result | None:
    """Say what was left out, print the fit and draw its coefficients."""
    warn_if_unfinished(model)
    if skipped := sum(span.malformed for span in provenance.spans(model.notes)):
        log.warning(f"malformed messages skipped in all: {skipped:,}")
    if skipped := sum(span.tombstones for span in provenance.spans(model.notes)):
        log.warning(f"tombstones, which take no row back: {skipped:,}")
    check_has_rows(model)
    result = print_fit(model, arguments, base)
    if result is None or arguments.json or arguments.csv:  # a summary says so itself
        warn_of_dropped(model)
    if arguments.plot and (choice := Choice.of(arguments, model)).cross_validated:
        draw_search(choice.search(model), arguments.plot)
    elif result and arguments.plot and not getattr(arguments, "plot_kind", None):
        draw_coefficients(result, alpha(arguments), arguments.plot)
    return result


def print_fit(model: AnyRegressor, arguments: Namespace, base: Result | None = None) -> Result | None:
    """Print the fit as it stands. Returns the result, where there is just one."""
    choice, result = Choice.of(arguments, model), None
    is_brief = not (arguments.json or arguments.assumptions or arguments.alpha or arguments.hide)
    if (
        isinstance(model, Grouped)
        and choice == Choice()
        and is_brief
        and arguments.cov in (None, "nonrobust")
    ):
        report = _table_of_groups(model, arguments)
    else:
        fits, by = choice.fits(model, arguments.cov, base), choice.keys(model)
        result = fits[0].result if len(fits) == 1 and not by else None
        report = (
            _as_csv(fits, arguments)
            if arguments.csv
            else _as_json(fits, model, by, arguments)
            if arguments.json
            else "\n\n".join(_text(fit, arguments) for fit in fits)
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


def _influential(result: Result, arguments: Namespace) -> pl.DataFrame | None:
    count = getattr(arguments, "influential", None)
    return result.influential(count) if count else None


def _content(result: Result, arguments: Namespace) -> dict[str, object]:
    content: dict[str, object] = result.to_dict(alpha(arguments))
    if arguments.assumptions:
        content["assumptions"] = result.assumptions(alpha(arguments)).to_dict()
    if (rows := _influential(result, arguments)) is not None:
        content["influential"] = json.loads(rows.write_json())
    return content


def _as_json(fits: list[Fit], model: AnyRegressor, by: list[str], arguments: Namespace) -> Report:
    if not by:
        contents = [_content(result, arguments) for _, result in fits]
        return contents[0] if len(fits) == 1 else {"targets": contents}
    groups = [{"key": key, **_content(result, arguments)} for key, result in fits]
    dropped = {str(name): cells for name, cells in model.dropped.items()}
    return {"by": by, "groups": groups, "n_dropped": model.n_dropped, "dropped": dropped}


def _as_csv(fits: list[Fit], arguments: Namespace) -> Report:
    """The coefficients of each fit, after what tells the fits apart."""
    tables, has_targets = [], len({result.target for _, result in fits}) > 1
    for key, result in fits:
        labels, table = (
            key | ({"target": result.target} if has_targets else {}),
            result.to_frame(alpha=alpha(arguments)),
        )
        for name in set(key).intersection([*table.columns, *["target"] * has_targets]):
            raise StreamolsError(f"the key column {name!r} has the name of one of the results")
        tables.append(table.select(*(pl.lit(value).alias(name) for name, value in labels.items()), pl.all()))
    return pl.concat(tables, how="vertical_relaxed")


def _text(fit: Fit, arguments: Namespace) -> str:
    key, result = fit
    heading = f"{some(f'{name} = {value}' for name, value in key.items())}\n" * bool(key)
    parts = [heading + result.summary(alpha(arguments), arguments.hide)]
    if arguments.assumptions:
        parts.append(str(result.assumptions(alpha(arguments))))
    if (rows := _influential(result, arguments)) is not None:
        parts.append("The most influential rows:\n" + _aligned(rows, [shown, shown]))
    return "\n\n".join(parts)


def _aligned(table: pl.DataFrame, first_forms: list[Callable[..., str]]) -> str:
    forms = [*first_forms, *[number] * (table.width - len(first_forms))]
    columns = [[shown(c.name), *map(form, c.to_list())] for form, c in zip(forms, table, strict=True)]
    return "\n".join(aligned([(*row, "") for row in zip(*columns, strict=True)]))


def _table_of_groups(model: Grouped, arguments: Namespace) -> Report:
    table: pl.DataFrame = model.results()
    if LAST_TIME in table.columns and not arguments.csv:
        table = table.drop(LAST_TIME)
    return table if arguments.csv else _aligned(table, [*[shown] * len(keys_of(model)), count])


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
