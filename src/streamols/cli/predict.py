"""`streamols predict`."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl

from ..errors import DataError, StreamolsError
from ..inference.prediction import Prediction
from ..inference.result import Result
from ..models.grouped import Grouped
from ..models.model import load
from ..models.ols import OLS
from ..sources.batch import Role, log
from ..sources.files import Files
from ..sources.regressors import copy_with, input_columns, keys_of, regressor_of
from . import messages
from .building import read_options
from .checks import check_cov, check_regression
from .report import write, write_csv
from .results import cov_type

Predict = Callable[[pl.DataFrame], pl.DataFrame]


def run(arguments: Namespace) -> int:
    messages.announce_compiling()
    model = load(arguments.state)
    check_regression(model)
    check_cov(model, arguments.cov)
    if clashes := set(arguments.keep).intersection(Prediction._fields):
        raise StreamolsError(f"cannot keep {min(clashes)!r}: the output has a column of that name")
    if regressor_of(model).missing != "drop":  # a row with a missing cell is left empty
        model = copy_with(model, {"missing": "drop"}, with_rows=True)
    groups = _Groups(model, arguments) if isinstance(model, Grouped) else None
    predict = groups.predict if groups else _intervals(model.result(cov_type(arguments)), arguments)
    inputs = input_columns(model)
    copied: dict[str, Role] = dict.fromkeys(arguments.keep, "label")
    if not copied and not inputs:
        raise StreamolsError("the model reads no column, so name one with --keep to mark the rows")
    arguments.text = [*arguments.text, *(copied.keys() - inputs)]
    arguments.keep_totals = True  # every row gets its line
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
    if groups and groups.unseen:
        answer = (
            "from the pooled fit"
            if groups.has_pooled_fit
            else "as 0, since windows and decay have no pooled fit"
        )
        log.warning(f"rows with a key that the model has not seen, predicted {answer}: {groups.unseen:,}")
    if unanswered:
        log.warning(
            f"rows left empty, for a missing cell or a level that the model has not seen: {unanswered:,}"
        )
    return 0


def _intervals(result: Result, arguments: Namespace) -> Predict:
    return lambda frame: result.predict_interval_many(frame, arguments.alpha)


class _Groups:
    """Each row from the fit that `Grouped.predict_many` would use. `unseen` counts those with no group."""

    def __init__(self, model: Grouped, arguments: Namespace) -> None:
        self._model, self._arguments = model, arguments
        self._own = lru_cache(10_000)(self._own_predictor)
        self.has_pooled_fit, self.unseen = isinstance(model.model, OLS), 0

    def _own_predictor(self, key: Any) -> Predict | None:
        if key not in self._model or not (group := self._model[key]).nobs:
            return None
        return _intervals(group.result(cov_type(self._arguments)), self._arguments)

    @cached_property
    def _fallback(self) -> Predict:
        fit = self._model.pooled if self.has_pooled_fit else self._model.model.result
        return _intervals(fit(cov_type(self._arguments)), self._arguments)

    def predict(self, frame: pl.DataFrame) -> pl.DataFrame:
        by, answers = keys_of(self._model), np.full((frame.height, len(Prediction._fields)), np.nan)

        def answer(rows: list[int], predict: Predict) -> None:
            try:
                answers[rows] = predict(frame[rows]).to_numpy()
            except DataError as error:
                raise DataError(error.problem, error.column, rows[error.row or 0]) from None

        keys = pl.DataFrame({f"key{i}": frame[name] for i, name in enumerate(by)}).with_row_index()
        whole_keys, unseen = keys.fill_nan(None).drop_nulls(), []
        for *parts, rows in whole_keys.group_by(keys.columns[1:]).agg("index").iter_rows():
            if own := self._own(tuple(parts) if len(by) > 1 else parts[0]):
                answer(rows, own)
            else:
                unseen += rows
        if unseen:
            answer(sorted(unseen), self._fallback)
            self.unseen += int(np.isfinite(answers[unseen, 0]).sum())
        return pl.DataFrame(answers, schema=Prediction._fields, orient="row")
