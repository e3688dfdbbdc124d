"""`streamols predict`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from ..errors import DataError, StreamolsError
from ..inference.prediction import Prediction
from ..models.stored import load
from ..sources.batch import Role, log
from ..sources.files import Files
from ..sources.plan import input_columns, keys_of
from . import messages
from .building import read_options
from .report import check_cov, check_regression, plain_result, write, write_csv

Predict = Callable[[pl.DataFrame], pl.DataFrame]


def run(arguments: Namespace) -> int:
    messages.announce_compiling()
    model = load(arguments.state)
    check_regression(model)
    check_cov(model, arguments.cov)
    if clashes := set(arguments.keep).intersection(Prediction._fields):
        raise StreamolsError(f"cannot keep {min(clashes)!r}: the output has a column of that name")
    predict, inputs = (_by_group if keys_of(model) else _whole)(model, arguments), input_columns(model)
    copied: dict[str, Role] = dict.fromkeys(arguments.keep, "label")
    if not copied and not inputs:
        raise StreamolsError("the model reads no column, so name one with --keep to mark the rows")
    arguments.text = [*arguments.text, *(copied.keys() - inputs)]
    progress, unanswered = messages.Progress(), 0
    with closing(Files(arguments.inputs, read_options(arguments))) as files:
        files.agree_on_keys(copied | inputs, model.notes)
        for batch in filter(None, files.batches(copied | inputs)):
            if not batch.rows:
                continue
            try:
                predictions = predict(batch.frame).fill_nan(None)
            except DataError as error:
                raise batch.locate(error) from None
            output = predictions.with_columns(batch.frame[name] for name in copied)[
                [*copied, *Prediction._fields]
            ]
            write(output.write_ndjson()) if arguments.json else write_csv(output, not progress.rows)
            progress.add(len(batch.rows), batch.progress)
            unanswered += predictions["mean"].null_count()
    if not progress.rows and not arguments.json:
        write_csv(pl.DataFrame(schema=[*copied, *Prediction._fields]))
    messages.clear_progress()
    if unanswered:
        log.warning(
            f"rows left empty, for a missing cell or a key that the model has not seen: {unanswered:,}"
        )
    return 0


def _whole(model: Any, arguments: Namespace) -> Predict:
    result = plain_result(model, arguments.cov)
    return lambda frame: result.predict_interval_many(frame, arguments.alpha)


def _by_group(model: Any, arguments: Namespace) -> Predict:
    by, predictor = keys_of(model), lru_cache(10_000)(lambda key: _whole(model[key], arguments))

    def predict(frame: pl.DataFrame) -> pl.DataFrame:
        answers = np.full((frame.height, len(Prediction._fields)), np.nan)
        keys = pl.DataFrame({f"key{i}": frame[name] for i, name in enumerate(by)}).with_row_index()
        for *parts, rows in keys.group_by(keys.columns[1:]).agg("index").iter_rows():
            key = tuple(parts) if len(by) > 1 else parts[0]
            if key in model:
                try:
                    answers[rows] = predictor(key)(frame[rows]).to_numpy()
                except DataError as error:
                    raise DataError(error.problem, error.column, rows[error.row or 0]) from None
        return pl.DataFrame(answers, schema=Prediction._fields, orient="row")

    return predict
