"""`streamols predict`."""

import sys
from argparse import Namespace
from contextlib import closing

import polars as pl

from ..errors import DataError, StreamolsError
from ..inference.prediction import Prediction
from ..models.stored import load
from ..sources.batch import Role
from ..sources.files import Files
from ..sources.plan import input_columns
from . import messages
from .building import read_options
from .report import check_regression, cov_option

_FORMULA_START = r"^([=+\-@\t\r])"


def run(arguments: Namespace) -> int:
    messages.announce_compiling()
    model = load(arguments.state)
    check_regression(model)
    result = model.result(**cov_option(arguments))
    if clashes := set(arguments.keep).intersection(Prediction._fields):
        raise StreamolsError(f"cannot keep {min(clashes)!r}: the output has a column of that name")
    copied: dict[str, Role] = dict.fromkeys(arguments.keep, "label")
    columns = copied | input_columns(model)
    arguments.text = [*arguments.text, *(copied.keys() - input_columns(model))]
    progress, has_header = messages.Progress(), False
    with closing(Files(arguments.inputs, read_options(arguments))) as files:
        for batch in filter(None, files.batches(columns)):
            try:
                predictions = result.predict_interval_many(batch.frame, arguments.alpha)
            except DataError as error:
                raise batch.locate(error) from None
            kept = [batch.frame[name] for name in copied]
            _write(pl.DataFrame([*kept, *predictions.fill_nan(None)]), arguments.json, not has_header)
            has_header = True
            progress.add(len(batch.rows), batch.progress)
    if not has_header:
        _write(pl.DataFrame(schema=[*copied, *Prediction._fields]), arguments.json, with_header=True)
    messages.clear_progress()
    return 0


def _write(frame: pl.DataFrame, as_json: bool, with_header: bool) -> None:
    if as_json:
        text = frame.write_ndjson()
    else:
        # A spreadsheet would run text that starts like a formula, unless an apostrophe comes first.
        frame = frame.with_columns(pl.col(pl.String).str.replace(_FORMULA_START, "'$1"))
        frame.columns = pl.Series(frame.columns).str.replace(_FORMULA_START, "'$1").to_list()
        text = frame.write_csv(include_header=with_header)
    if sys.stdout.isatty():
        messages.clear_progress()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
