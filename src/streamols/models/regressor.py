"""What `OLS`, `RollingOLS` and `DecayingOLS` share: paths, and everything that is read from the current fit."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from river import base

from ..core.tracking import FIGURES
from ..covariance.kinds import CLASSICAL, SECOND_PASS, Covariance, Rows, covariance_of
from ..data.keys import Key
from ..data.tables import Table
from ..data.values import Cell, Data, Name, Row, Saved
from ..errors import StreamolsError
from ..inference.path import Path
from ..inference.regression import Regression
from ..inference.result import Result
from ..live.gate import ALARM
from ..live.gate_kernels import RINGS
from ..store.provenance import WHERE, Notes
from ..store.schema import Schema
from ..store.spec import Span
from ..store.table import ONLY
from .model import Model, Supervised
from .readouts import learn_many, learn_path, predict_many, predict_one, score_one
from .store import Store

if TYPE_CHECKING:
    from ..inference.student import StudentT


def _regression(store: Store, code: int, covariance: Covariance, notes: Notes) -> Regression:
    with store.lock:
        solution, schema = store.solution(code), store.table.schema
        if (ledger := store.ledger(None if code < 0 else code)) is not schema.ledger:
            schema = Schema(schema.spec, schema.layout, ledger)
    covariance = covariance.of_type(covariance.name, solution)
    return Regression(solution, schema, covariance, solution.known, rows=rows_in(notes))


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


def distribution(store: Store, key: Cell, x: Row) -> StudentT:
    from ..inference.student import StudentT

    if quick := store.distribution(key, x):
        return StudentT(*quick)
    with store.lock:
        result = Result(_regression(store, store.table.keys.codes.get(key, -1), CLASSICAL, {}))
    return result.predict_dist_one(store.spec.without_time(x))


class Regressor(Supervised, base.Regressor):
    features: list[Name] | None
    l2: float
    missing: str
    terms: str | None
    target: Name
    time: Name

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"l2"}

    def mutate(self, new_attrs: Saved) -> None:
        """Change `l2`, keeping all that has been learned."""
        for name in new_attrs.keys() - self._mutable_attributes:
            raise StreamolsError(f"{name!r} is not a mutable attribute of {type(self).__name__}; only l2 is")
        self._respecify(replace(self.spec, **new_attrs))

    def learn_many(self, X: Data, y: Data, w: Data = None, t: Data = None) -> None:
        """Learn a pandas, polars or pyarrow table, or an array, as if row by row."""
        learn_many(self._store, Table(X), y, w, t)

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
        """Learn a batch, and return the fit after each row and the prediction made before it.

        `bse` adds standard errors and `residuals` recursive residuals. With `delay`, in rows or as a time, each row
        has the fit of only those labels that are that old. Calls carry on from one another. `scores` adds each row's
        score, its prediction's error and its flags; and `statistics` each fit's nobs, R², errors, t and p.
        """
        return learn_path(self._store, Table(X), (y, w, t), bse, residuals, delay, scores, statistics)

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
            fit = _regression(
                self._store, 0, covariance_of(cov_type, cluster, lags, time, df, unit), self.notes
            )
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
        store = self._store
        with store.lock:
            if (reader := store.table.reader(0, True)) and (figures := reader.figures()):
                return reader.labels, figures[FIGURES:]
            solution = store.solution(0)
        return solution.labels[1:], (
            solution.coefficients * (math.nan if solution.lacks_rows else 1.0)
        ).tolist()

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
        store = self._store
        with store.lock:
            if (reader := store.table.reader(0, True)) and (figures := reader.figures()):
                return figures[0]
            return store.solution(0).sigma2

    def predict_many(self, X: Data) -> Data:
        """Predictions for a batch, as a series of X's library, with X's index if it has one."""
        return predict_many(self._store, Table(X))

    def predict_dist_one(self, x: Row) -> StudentT:
        """Student's t distribution of a new observation at x, of weight 1."""
        return distribution(self._store, ONLY, x)

    def score_one(self, x: Row, y: Cell, w: float = 1.0) -> float:
        """The size of the error of predicting a row not yet learned, in standard errors. NaN until there is a fit."""
        return score_one(self._store, ONLY, x, y, w)

    @property
    def drift_detected(self) -> bool:
        """Whether the last row raised the alarm of `drift`."""
        with self._store.lock:
            return bool(self._store.table.read(ALARM, slice(1))[0, RINGS])

    def recursive_residual(self, x: Row, y: Cell, w: float = 1.0) -> float:
        """The error of predicting a row not yet learned, scaled to have the variance σ² of any other.

        NaN where the fit cannot yet foresee the row, or the row would not count.
        """
        if self.spec.effects:
            raise StreamolsError(
                "a model with fixed effects has no recursive residuals, since they need the effects' errors"
            )
        values, y, w, absent = self.spec.row(self.spec.without_time(x), y, w)
        return math.nan if absent or not w else self._store.solution(0).recursive_residual(values, y, w)

    def debug_one(self, x: Row, decimals: int = 5) -> str:
        """A table of what each feature adds to the prediction for x, largest first."""
        from river.utils.pretty import print_table

        solution = self._store.solution(0)
        values = self._store.table.schema.query(x, solution.known)
        inputs = np.array(
            [1.0, *(np.nan if values is None else values.get(n, 0.0) for n in solution.state.names)]
        )
        weights, labels = solution.coefficients.copy(), list(map(str, solution.labels))
        if self.spec.effects:  # which take the intercept's place
            weights[0], labels[0] = (
                predict_one(self._store, ONLY, x) - inputs[1:] @ weights[1:],
                "Fixed effects",
            )
        contributions = inputs * weights
        columns = [[f"{v: ,.{decimals}f}" for v in c] for c in (inputs, weights, contributions)]
        return print_table(
            headers=["Name", "Value", "Weight", "Contribution"],
            columns=[labels, *columns],
            order=np.argsort(-contributions, kind="stable").tolist(),
        )
