"""Standard output: a model's fit as a table, JSON or CSV."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import polars as pl

from .. import provenance
from ..errors import StreamolsError
from ..inference.summary import aligned, count, number, shown, some
from ..sources.batch import log
from ..sources.regressors import keys_of
from . import messages
from .checks import check_has_rows, missing_cells
from .pictures import draw_coefficients
from .results import chosen_result, cov_type, is_by_group

_FORMULA_START = r"^([=+\-@\t\r])"


def report(model: Any, arguments: Namespace) -> None:
    """Print the fit as it stands."""
    if is_by_group(model, arguments):
        _print_groups(model, arguments)
    else:
        _print_result(chosen_result(model, arguments), arguments)


def final_report(model: Any, arguments: Namespace) -> Any:
    """Print the fit and draw its coefficients. Returns the result, where there is just one."""
    if skipped := provenance.malformed(model.notes):
        log.warning(f"malformed messages skipped in all: {skipped:,}")
    check_has_rows(model)
    result = None if is_by_group(model, arguments) else chosen_result(model, arguments)
    cells = missing_cells(model)
    if model.n_dropped and (result is None or arguments.json or arguments.csv):  # a summary says so itself
        log.warning(f"rows dropped: {model.n_dropped:,}" + f" (missing {cells})" * bool(cells))
    if result is None:
        _print_groups(model, arguments)
    else:
        _print_result(result, arguments)
        if arguments.plot and not getattr(arguments, "plot_kind", None):
            draw_coefficients(result, arguments.plot)
    return result


def _content(result: Any, arguments: Namespace) -> dict[str, Any]:
    return result.to_dict() | (
        {"assumptions": result.assumptions().to_dict()} if arguments.assumptions else {}
    )


def _text(result: Any, arguments: Namespace) -> str:
    return result.summary() + (f"\n\n{result.assumptions()}" if arguments.assumptions else "")


def _print(text: str, arguments: Namespace) -> None:
    messages.clear_progress()
    print(text, end="\n\n" if getattr(arguments, "every", None) and not arguments.json else "\n", flush=True)


def _print_result(result: Any, arguments: Namespace) -> None:
    if arguments.csv:
        write_csv(result.to_frame())
    elif arguments.json:
        _print(json.dumps(_content(result, arguments), allow_nan=False), arguments)
    else:
        _print(_text(result, arguments), arguments)


def _print_groups(model: Any, arguments: Namespace) -> None:
    by, is_robust = keys_of(model), cov_type(arguments) != "nonrobust"

    def results() -> Iterator[tuple[dict[str, Any], Any]]:
        for key in model:
            parts = dict(zip(by, key if len(by) > 1 else [key], strict=True))
            yield parts, model[key].result(cov_type(arguments))

    if arguments.json:
        groups = [{"key": key, **_content(result, arguments)} for key, result in results()]
        dropped = {str(name): cells for name, cells in model.dropped.items()}
        content = {"by": by, "groups": groups, "n_dropped": model.n_dropped, "dropped": dropped}
        _print(json.dumps(content, allow_nan=False, default=str), arguments)
    elif arguments.csv:
        if is_robust:
            raise StreamolsError("the table of groups has ordinary errors only; use --json for robust ones")
        write_csv(model.results())
    elif is_robust or arguments.assumptions:
        titled = (
            f"{some(f'{n} = {v}' for n, v in key.items())}\n{_text(r, arguments)}" for key, r in results()
        )
        _print("\n\n".join(titled), arguments)
    else:
        table = model.results()
        forms = [*[shown] * len(by), count, *[number] * (table.width - len(by) - 1)]
        columns = [[shown(c.name), *map(form, c.to_list())] for form, c in zip(forms, table, strict=True)]
        _print("\n".join(aligned([(*row, "") for row in zip(*columns, strict=True)])), arguments)


def write_csv(frame: pl.DataFrame, with_header: bool = True) -> None:
    # A spreadsheet would run text that starts like a formula, unless an apostrophe comes first.
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    frame = frame.fill_nan(None).with_columns(text.str.replace(_FORMULA_START, "'$1"))
    frame.columns = pl.Series(frame.columns).str.replace(_FORMULA_START, "'$1").to_list()
    write(frame.write_csv(include_header=with_header))


def write(data: str) -> None:
    """Data for other programs is UTF-8, whatever the locale."""
    if sys.stdout.isatty():
        messages.clear_progress()
    sys.stdout.buffer.write(data.encode())
    sys.stdout.buffer.flush()
