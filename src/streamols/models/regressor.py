"""What the three regressors share with `Grouped` (`Supervised`), and with one another (`Regressor`)."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from river import base

from ..core.tracking import FIGURES
from ..covariance.kinds import CLASSICAL, SECOND_PASS, Covariance, Rows, covariance_of
from ..data.batch import Batch
from ..data.keys import Key, KeyColumn, factorize_keys
from ..data.tables import Table
from ..data.times import AWARE
from ..data.values import Cell, Data, Name, Row, Saved
from ..errors import DataError, StreamolsError
from ..inference.distributions import ratio, t_pvalue
from ..inference.path import Path
from ..inference.prediction import predict_row, predict_table
from ..inference.regression import Regression
from ..inference.result import Result
from ..live import gate
from ..live.delays import Delay
from ..live.gate_kernels import RINGS
from ..live.paths import PathRequest, PathTables
from ..store.provenance import WHERE, Notes
from ..store.schema import Schema
from ..store.spec import Span, Spec
from ..store.table import ONLY
from .drift import checked_drift
from .invalid import Faults, Outcome, skipping, spread
from .model import Model
from .store import Store, table_for

if TYPE_CHECKING:
    from ..inference.student import StudentT

_IMMUTABLE = {type(None), bool, int, float, str, timedelta}


@lru_cache(maxsize=16, typed=True)
def _blank_schema(names: tuple[str, ...], *values: Cell) -> Schema:
    """To check the settings and lay out the columns would be a third of a small fit, and those come by the thousand."""
    return Schema(Spec(**dict(zip(names, values, strict=True))))


def _regression(store: Store, code: int, covariance: Covariance, notes: Notes) -> Regression:
    with store.lock:
        solution, schema = store.solution(code), store.table.schema
        if (ledger := store.ledger(None if code < 0 else code)) is not schema.ledger:
            schema = Schema(schema.spec, schema.layout, ledger)
    return Regression.of(solution, schema, covariance, rows_in(notes))


def rows_in(notes: Notes) -> Rows:
    return Rows(where=notes[WHERE]) if WHERE in notes else Regression.rows


def regression_of(model: Model, covariance: Covariance, key: Key = ONLY) -> Regression | None:
    """The fit of a model, or of one of its keys; None if that key has no rows. Its errors are not yet worked out."""
    with (store := model._store).lock:
        code = store.table.keys.codes[key]
        has_rows = not store.by or store.table.state(code).weight
        return _regression(store, code, covariance, model.notes) if has_rows else None


def give_rows(fits: Mapping[Key, Regression], model: Model, data: Data, **options: Data) -> None:
    """Let the fits of a model's keys read their rows again in `data`, for errors, residuals and refits."""
    from ..io.rereading import rereadable  # late, since it needs polars

    first, solutions = next(iter(fits.values())), {key: fit.solution for key, fit in fits.items()}
    by, required = list(map(str, model._store.by)), first.covariance.columns
    found = rereadable(solutions, by, model.spec, first.schema.target, model.notes, required, data, options)
    for fit, (solution, rows) in zip(fits.values(), found, strict=True):
        fit.solution, fit.rows = solution, rows
        if fit.covariance.lags is None and model.spec.lags:
            fit.covariance = replace(fit.covariance, lags=model.spec.lags)


def predict_one(store: Store, key: Key, x: Row) -> float:
    x = x if store.spec.time is None else store.spec.without_time(x)
    with store.lock:
        table = store.table
        if (code := table.keys.codes.get(key, -1)) < 0:
            store.refuse_twins([key])
        reader, schema = table.reader(code), table.schema
        try:
            if reader:
                if not (query := schema.pack(x, 0.0, 1.0) or schema.packed_query(x)):
                    return math.nan
                if math.isfinite(prediction := reader.kernel(code, query)):
                    return prediction
                if not math.isnan(prediction := reader.predict(code, query)):
                    return prediction
            solution = store.solution(code)  # raises if that is why there was no prediction
            return predict_row(solution, schema, solution.known, x)
        except DataError as error:
            if store.spec.skips(error):
                return math.nan
            raise


def check_statistics(spec: Spec) -> None:
    if spec.l2 and not spec.method.intercept and not spec.effects:
        reason = "which hides whether the terms hold a constant"
        raise StreamolsError(f"statistics need an intercept under l2, {reason}")


def row_counts(spec: Spec, nobs: np.ndarray) -> np.ndarray:
    return nobs if spec.method.frequency or spec.half_life else np.nan_to_num(nobs).astype(np.int64)


def t_tests(spec: Spec, params: np.ndarray, bse: np.ndarray, df: np.ndarray) -> dict[str, np.ndarray]:
    """Of many fits. params, bse: (fits, terms). df: (fits, 1)."""
    tvalues = ratio(params, bse * (np.nan if spec.l2 else 1.0))  # a ridge's coefficients are biased
    return {"tvalues": tvalues, "pvalues": t_pvalue(tvalues, df)}


class Supervised(Model, base.Regressor):
    """A model whose rows have a target: a regressor, or a `Grouped`, whose rows also hold their keys."""

    @property
    def timed(self) -> bool:
        """Whether rows come with their times."""
        return self.spec.timed

    def _split(self, x: Row) -> tuple[Key, Row]:
        """A row's key, and its features."""
        return ONLY, x

    def _keys_in(self, table: Table) -> KeyColumn | None:
        return factorize_keys(table, self._store.by, self.spec.drop) if self._store.by else None

    def _respecify(self, spec: Spec) -> None:
        with self._store.lock:
            self._store.become(self._store.copy(spec))

    @abstractmethod
    def learn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None: ...

    def learn_many(self, X: Data, y: Data, w: Data = None, t: Data = None) -> None:
        """Learn a pandas, polars or pyarrow table, or an array, as if row by row. After an error nothing is learned."""
        if self._store.spec.invalid == "drop":
            self._learn_valid(self._learn_table, Table(X), y, w, t)
        else:
            self._learn_table(Table(X), y, w, t)

    def _learn_table(self, table: Table, y: Data, w: Data, t: Data) -> None:
        store, coded = self._store, self._keys_in(table)
        store.learn_many(store.spec.batch(table, y, w, t, store.by), coded)

    def _learn_valid(self, learn: Callable[..., Outcome], *rows: Data) -> tuple[Outcome, Faults]:
        """`skipping`, with the skipped rows counted. `rows` is the table, y, w and t."""

        def check(table: Table, y: Data, w: Data, t: Data) -> None:
            batch = self.spec.batch(table, y, w, t, self._store.by, timed=t is not None)
            batch.drop = True
            for piece in batch.pieces():
                batch.refuse_bad_value(piece)

        with self._store.lock:
            outcome, faults = skipping(self.spec, learn, check, *rows)
            self._store.count_invalid(faults.values())
        return outcome, faults

    def learn_path(
        self,
        X: Data,
        y: Data,
        w: Data = None,
        t: Data = None,
        *,
        bse: bool = False,
        residuals: bool = False,
        delay: Span | None = None,
        scores: bool = False,
        statistics: bool = False,
    ) -> Path:
        """Learn a batch, and return the fit after each row and the prediction made before it: with keys, its group's.

        `bse` adds standard errors and `residuals` recursive residuals. With `delay`, in rows of one key or as a time,
        each row has the fit of only those labels that are that old. Calls carry on from one another. `scores` adds each
        row's score, its prediction's error and its flags; and `statistics` each fit's nobs, R², errors, t and p.
        """
        table, store, spec = Table(X), self._store, self.spec
        wait = None if delay is None else Delay.of(delay)
        spec.refuse_effects("path, since each row would need a solve for them all")
        if wait and (residuals or scores):
            reason = "scores and recursive residuals are errors of the very next prediction"
            raise StreamolsError(f"{reason}, so they take no delay")
        if statistics:
            check_statistics(spec)

        def learn(part: Table, y: Data, w: Data, t: Data) -> PathTables:
            coded, in_time = self._keys_in(part), bool(wait and wait.in_time)
            batch = spec.batch(part, y, w, t, store.by, timed=in_time)
            if in_time and spec.months and batch.ledger.zone == AWARE:
                reason = "a window in months goes by the clocks of the times' time zone, which may jump"
                raise StreamolsError(f"{reason}; give the delay in rows")
            if wait and not spec.drop:  # the last rows of a backtest have no label yet, which is no mistake
                batch.allow_unlabelled()

            def queries(schema: Schema, known: Collection[Name]) -> Batch:
                needed = [name for name in known if name in batch.names or not schema.design.direct]
                return schema.query_batch(part, known, needed, store.by)

            request = PathRequest(bse or statistics, residuals, wait, queries, scores, statistics)
            return store.learn_path(batch, request, coded)

        path, faults = self._learn_valid(learn, table, y, w, t)
        fields = {name: spread(a, faults) for name, a in path._asdict().items() if isinstance(a, np.ndarray)}
        if statistics:
            nobs, rsquared, df = fields.pop("statistics").T
            fields |= t_tests(spec, fields["params"], fields["bse"], df[:, None])
            fields |= {"nobs": row_counts(spec, nobs), "rsquared": rsquared}
        return Path(path.names, **fields, index=table.index, is_expanding=not (spec.forgets or store.by))

    def unlearn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None:
        """Take back a row that was learned. If the fit would not keep 13 digits, `MergeError` leaves it as it was."""
        with self._taking_back() as part:
            part.learn_one(x, y, w, t)

    def unlearn_many(self, X: Data, y: Data, w: Data = None, t: Data = None) -> None:
        """Take back the rows of a table, all or none."""
        with self._taking_back() as part:
            part.learn_many(X, y, w, t)

    def predict_many(self, X: Data) -> Data:
        """`predict_one` for a batch, as a series of X's library, with X's index if it has one."""
        table = Table(X)
        predictions, faults = skipping(self.spec, self._predictions, self._predictions, table)
        return table.series_like(spread(predictions, faults), self.spec.target)

    def _predictions(self, table: Table) -> np.ndarray:
        with self._store.lock:
            solution, schema = self._store.solution(0), self._store.table.schema
        return predict_table(solution, schema, solution.known, table)

    def predict_dist_one(self, x: Row) -> StudentT:
        """Student's t distribution of a new observation at x, of weight 1, from the fit that `predict_one` uses."""
        from ..inference.student import StudentT

        (key, x), store = self._split(x), self._store
        try:
            if quick := store.distribution(key, x):
                return StudentT(*quick)
            with store.lock:
                result = Result(_regression(store, store.table.keys.codes.get(key, -1), CLASSICAL, {}))
            found = result.predict_dist_one(store.spec.without_time(x))
        except DataError as error:
            if not store.spec.skips(error):
                raise
            key = None
        return StudentT(math.nan, math.nan, 0) if key is None else found

    def score_one(self, x: Row, y: Cell, w: float = 1.0) -> float:
        """The size of the error of predicting a row not yet learned, in standard errors. NaN without a fit."""
        try:
            return self._score(*self._split(x), y, w)
        except DataError as error:
            if self.spec.skips(error):
                return math.nan
            raise

    def _score(self, key: Key, x: Row, y: Cell, w: float) -> float:
        store, spec = self._store, self._store.spec
        spec.refuse_effects("scores, since the effects have no standard errors")
        x, is_news = spec.without_time(x), False
        with store.lock:
            table = store.table
            if (code := table.keys.codes.get(key, -1)) < 0:
                store.refuse_twins([key])
            if not (row := table.schema.pack(x, y, w)):
                (values, y, w, absent), layout = spec.row(x, y, w), table.schema.layout
                if absent or not w:
                    return math.nan
                is_news = any(value for name, value in values.items() if name not in layout.places)
                row = layout.pack({name: values[name] for name in values.keys() & layout.places.keys()}, y, w)
            score = math.nan if code < 0 else gate.score(table, code, row)
            return 0.0 if is_news and score >= 0 else score


class Regressor(Supervised):
    features: list[Name] | None
    l2: float
    missing: str
    terms: str | None
    target: Name
    time: Name

    def __init__(self, arguments: Saved) -> None:
        """Each of the three passes on its `locals()`."""
        del (settings := arguments.copy())["self"]
        if settings["drift"] is not None:
            settings["drift"] = checked_drift(settings["drift"])
        is_shared = _IMMUTABLE.issuperset(map(type, values := settings.values()))
        schema = _blank_schema(tuple(settings), *values) if is_shared else Schema(Spec(**settings))
        super().__init__(Store(schema.spec, (), table_for(schema)))

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"l2"}

    def mutate(self, new_attrs: Saved) -> None:
        """Change `l2`, keeping all that has been learned."""
        for name in new_attrs.keys() - self._mutable_attributes:
            raise StreamolsError(f"{name!r} is not a mutable attribute of {type(self).__name__}; only l2 is")
        self._respecify(replace(self.spec, **new_attrs))

    def result(
        self,
        cov_type: str | None = None,
        *,
        cluster: str | Sequence[str] | None = None,
        lags: int | str | None = None,
        time: str | None = None,
        unit: str | None = None,
        df: str | None = None,
        data: Data = None,
        **options: Data,
    ) -> Result:
        """A snapshot of the fit.

        `data` is the source that was learned, to read again for any errors that `streamols.regress` gives.
        `options` are then those of `fit` that chose and read its rows. Without it, "HC0" and "HC1" need
        `OLS(fourth_moments=True)`, and "HAC" needs `lags` there too.
        """
        if data is not None:
            covariance = covariance_of(cov_type, cluster, lags, time, df, unit)
            fit = _regression(self._store, 0, covariance, self.notes)
            give_rows({ONLY: fit}, self, data, **options)
            return Result(fit)
        if options or not (cluster is lags is time is unit is df is None):
            raise StreamolsError(f"{min(options, default='cluster, lags, time or df')} needs {SECOND_PASS}")
        fit = _regression(self._store, 0, CLASSICAL, self.notes)
        if cov_type is not None:
            fit.covariance = fit.covariance.of_type(cov_type, fit.solution)
        return Result(fit)

    def _fit(self) -> tuple[Collection[Name], list[float]]:
        """The slopes' names, and the intercept and the slopes."""
        with (store := self._store).lock:
            if (reader := store.table.reader(0, True)) and (figures := reader.figures()):
                return reader.labels, figures[FIGURES:]
            solution = store.solution(0)
        coefficients = solution.coefficients * math.nan if solution.lacks_rows else solution.coefficients
        return solution.labels[1:], coefficients.tolist()

    @property
    def intercept(self) -> float:
        return self._fit()[1][0]

    @property
    def weights(self) -> dict[Name, float]:
        """The slopes, by river's name for them. An aliased feature has 0."""
        names, coefficients = self._fit()
        return dict(zip(names, coefficients[1:]))  # noqa: B905 (strict would add a tenth to a live read)

    @property
    def sigma2(self) -> float:
        """The unbiased estimate of the error variance; NaN until there are more rows than coefficients."""
        with (store := self._store).lock:
            if (reader := store.table.reader(0, True)) and (figures := reader.figures()):
                return figures[0]
            return store.solution(0).sigma2

    @property
    def drift_detected(self) -> bool:
        """Whether the last row raised the alarm of `drift`."""
        with self._store.lock:
            return bool(self._store.table.read(gate.ALARM, slice(1))[0, RINGS])

    def recursive_residual(self, x: Row, y: Cell, w: float = 1.0) -> float:
        """The error of predicting a row not yet learned, scaled to have the variance σ² of any other.

        NaN where the fit cannot yet foresee the row, or the row would not count.
        """
        self.spec.refuse_effects("recursive residuals, since they need the effects' errors")
        values, y, w, absent = self.spec.row(self.spec.without_time(x), y, w)
        return math.nan if absent or not w else self._store.solution(0).recursive_residual(values, y, w)

    def debug_one(self, x: Row, decimals: int = 5) -> str:
        """A table of what each feature adds to the prediction for x, largest first."""
        from river.utils.pretty import print_table

        solution = self._store.solution(0)
        values, names = self._store.table.schema.query(x, solution.known), solution.state.names
        inputs = np.array([1.0] + [np.nan if values is None else values.get(n, 0.0) for n in names])
        weights, labels = solution.coefficients.copy(), list(map(str, solution.labels))
        if self.spec.effects:  # which take the intercept's place
            weights[0], labels[0] = self.predict_one(dict(x)) - inputs[1:] @ weights[1:], "Fixed effects"
        contributions = inputs * weights
        columns = [[f"{v: ,.{decimals}f}" for v in c] for c in (inputs, weights, contributions)]
        order = np.argsort(-contributions, kind="stable").tolist()
        return print_table(["Name", "Value", "Weight", "Contribution"], [labels, *columns], order)
