"""`streamols predict`."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Hashable
from contextlib import closing
from functools import cached_property, lru_cache

import numpy as np
import polars as pl

from ..errors import DataError, StreamolsError
from ..fitting.regressors import AnyRegressor, copy_with, key_kinds, regressor_of
from ..formulas.plan import Plan
from ..inference.prediction import Prediction
from ..inference.result import Result
from ..inputs.twins import refuse_twins
from ..models.grouped import Grouped, parts_of
from ..sources.files.file_source import Files
from ..sources.key_cells import as_text
from ..sources.read_options import MISSING
from ..sources.roles import input_roles
from ..sources.scan import scan
from ..sources.source import NUMBERS, Role, SourceBatch, log
from .building import read_options
from .choices import Choice, check_cov, columns_in, load_regression
from .stderr import Progress
from .stdout import warn_if_unfinished, write, write_csv

_JSON_NUMBER = r"^-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?$"


def run(arguments: Namespace) -> int:
    model = load_regression(arguments.state)
    check_cov(model, arguments.cov)
    warn_if_unfinished(model)
    if regressor_of(model).missing != "drop":  # a row with a missing cell is left empty
        model = copy_with(model, {"missing": "drop"}, with_rows=True)
    predicting, progress = _Predicting(model, arguments), Progress()
    with closing(Files(arguments.inputs, read_options(arguments), every_row=True)) as files:
        schema = files.schema(predicting.columns)
        predicting.numbers = [name for name in arguments.keep if schema[name] == NUMBERS]
        for batch in scan(files, predicting):
            progress.add(len(batch.rows), batch.progress)
    if not progress.rows and not arguments.json:
        write_csv(pl.DataFrame(schema=[*predicting.kept, *Prediction._fields]))
    if predicting.pooled:
        log.warning(
            f"rows with a key that the model has not seen, predicted from the pooled fit: {predicting.pooled:,}"
        )
    if predicting.empty:
        log.warning(
            f"rows left empty, for a missing cell, or a key or level that the model has not seen: {predicting.empty:,}"
        )
    return 0


def _predictions(fit: Result, frame: pl.DataFrame, alpha: float) -> pl.DataFrame:
    if not fit.absorbed:
        return fit.predict_interval_many(frame, alpha)
    # The effects have no errors, and so no intervals.
    means = fit.predict_many(frame).rename("mean").to_frame()
    return means.with_columns(pl.lit(np.nan).alias(name) for name in Prediction._fields[1:])


class _Predicting:
    """Prints a row for each row, and counts those that it leaves `empty` or answers from the `pooled` fit."""

    def __init__(self, model: AnyRegressor, arguments: Namespace) -> None:
        self._model, self._arguments, self._choice = model, arguments, Choice.of(arguments, model)
        self._by, inputs = self._choice.keys(model), input_roles(model.spec, model.feature_names)
        if self._choice.formula:
            if (plan := Plan(self._choice.formula)).carried:
                raise StreamolsError("the model has several targets; fit one at a time to predict it")
            inputs = {name: role for name, role in inputs.items() if name in plan.predicting_columns}
        inputs |= dict.fromkeys([*self._by, *columns_in(self._choice.fixed_effects)], "label")
        self.kept, self.numbers = list(dict.fromkeys(arguments.keep)), list[str]()
        self.columns: dict[str, Role] = {**dict.fromkeys(self.kept, "copy"), **inputs}
        self.position, self.empty, self.pooled, self._is_first = key_kinds(model), 0, 0, True
        self._group_fit = lru_cache(10_000)(self._fit_of)
        if clashes := set(self.kept).intersection(Prediction._fields):
            raise StreamolsError(f"cannot keep {min(clashes)!r}: the output has a column of that name")
        if not self.columns:
            raise StreamolsError("the model reads no column, so name one with --keep to mark the rows")

    def take(self, batch: SourceBatch) -> None:
        predictions = (self._by_group if self._by else self._by_one_fit)(batch.frame).fill_nan(None)
        output = pl.DataFrame([*(self._copied(batch.frame[name]) for name in self.kept), *predictions])
        write(output.write_ndjson()) if self._arguments.json else write_csv(output, self._is_first)
        self.empty, self._is_first = self.empty + predictions["mean"].null_count(), False

    def _copied(self, cells: pl.Series) -> pl.Series:
        if cells.dtype.is_nested() and not self._arguments.json:
            raise StreamolsError(f"cannot keep {cells.name!r}: CSV has no place for lists; use --json")
        cells = as_text(cells) if cells.dtype == pl.Object else cells
        if (
            not self._arguments.json
            or cells.dtype != pl.String
            or self.columns[cells.name] != "copy"
            or cells.name not in self.numbers
        ):
            return cells
        text = cells.set(cells.is_in(MISSING).fill_null(False), None)
        if not text.str.contains(_JSON_NUMBER).all():  # such as 007
            return cells
        return text.cast(pl.Float64 if text.str.contains("[.eE]").any() else pl.Int64)

    @cached_property
    def _one_fit(self) -> Result | None:
        """Of all the rows, if they have one."""
        spec = self._model.spec
        if self._by and (spec.window or spec.half_life or spec.effects):
            return None
        return self._choice.results(self._model, self._arguments.cov)[0]

    @cached_property
    def _parts(self) -> Grouped | dict[Hashable, Grouped]:
        assert isinstance(self._model, Grouped)
        return self._model if self._choice.by is None else dict(parts_of(self._model, self._by))

    def _by_one_fit(self, frame: pl.DataFrame) -> pl.DataFrame:
        assert self._one_fit is not None
        return _predictions(self._one_fit, frame, self._arguments.alpha)

    def _fit_of(self, key: Hashable) -> Result | None:
        has_rows = key in self._parts and (part := self._parts[key]).nobs
        return self._choice.results(part, self._arguments.cov)[0] if has_rows else None

    def _by_group(self, frame: pl.DataFrame) -> pl.DataFrame:
        by, answers = self._by, np.full((frame.height, len(Prediction._fields)), np.nan)

        def answer(rows: list[int], fit: Result) -> None:
            try:
                answers[rows] = _predictions(fit, frame[rows], self._arguments.alpha).to_numpy()
            except DataError as error:
                raise DataError(error.problem, error.column, rows[error.row or 0]) from None

        groups, unseen, new = defaultdict(list), [], []
        for row, key in enumerate(zip(*(frame[name].to_list() for name in by), strict=True)):
            groups[key].append(row)
        for key, rows in groups.items():
            if None not in key and (fit := self._group_fit(key if len(by) > 1 else key[0])):
                answer(rows, fit)
            elif None not in key:
                unseen += rows
                new.append(key if len(by) > 1 else key[0])
        refuse_twins(new, self._parts, "^".join(by))
        if unseen and self._one_fit:
            answer(sorted(unseen), self._one_fit)
            self.pooled += int(np.isfinite(answers[unseen, 0]).sum())
        return pl.DataFrame(answers, schema=Prediction._fields, orient="row")
