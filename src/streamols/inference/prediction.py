"""Predictions with their intervals and leverage."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import StreamolsError
from ..inputs.batch import Batch
from ..inputs.tables import Table, target_source
from ..inputs.values import Name, checked_weight
from ..kernels.screening import LIMIT
from ..threads import Ranges, share_rows
from .distributions import checked_alpha, ratio, t_critical
from .estimates import Estimates

if TYPE_CHECKING:
    from .student import StudentT


class Prediction(NamedTuple):
    """`mean_ci` bounds the mean of y at a row, and `obs_ci` one new observation there."""

    mean: float
    mean_se: float
    mean_ci_lower: float
    mean_ci_upper: float
    obs_ci_lower: float
    obs_ci_upper: float
    leverage: float


def _weights(w: Any, table: Table) -> Any:
    if np.ndim(w) == 0:
        return checked_weight(w)
    weights = target_source(w, "w", table)(0, table.length).astype(np.float64)
    for row in np.flatnonzero((weights < 0) | (weights > LIMIT))[:1].tolist():
        checked_weight(weights[row], row)
    return weights


class Predictions(Estimates):
    _no_predictions = ""  # the reason, if there is one

    @property
    def _known(self) -> frozenset[Name]:
        """The columns that a row to predict for may have."""
        if reason := "its absorbed effects are not kept" if self.absorbed else self._no_predictions:
            raise StreamolsError(f"this fit cannot predict: {reason}")
        return self._solution.known

    def _row(self, x: Mapping[Name, Any]) -> Batch | None:
        """A batch of the one row, or None if a value is missing and may be."""
        values, names = self._schema.query(x, self._known), self._solution.state.names
        if values is None:
            return None
        return Batch.of_arrays(names, [np.array([[values.get(name, 0.0) for name in names]])], weighted=False)

    def _spread(self, batch: Batch, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The standard error of the mean at each row, and the leverage of a row of weight 1 there."""
        whitened = self._solution.whiten_rows(batch.names, batch.piece(start, stop))
        leverage = np.einsum("ij,ij->j", whitened, whitened)
        errors = self._uncertainty.standard_errors(whitened, leverage)
        return errors, leverage if self._least_squares and self.nobs else leverage * math.nan

    def _one(self, x: Mapping[Name, Any]) -> tuple[float, float, float]:
        row = self._row(x)
        if row is None:
            return math.nan, math.nan, math.nan
        error, leverage = self._spread(row, 0, 1)
        return self._solution.predict(row).item(), error.item(), leverage.item()

    def _intervals(self, mean: Any, error: Any, leverage: Any, alpha: float, w: Any) -> tuple[Any, ...]:
        critical = t_critical(alpha, self._df_tests)
        near, far = critical * error, critical * np.sqrt(error * error + ratio(self.sigma2, w))
        return mean, error, mean - near, mean + near, mean - far, mean + far, leverage * w

    def predict_one(self, x: Mapping[Name, Any]) -> float:
        row = self._row(x)
        return math.nan if row is None else float(self._solution.predict(row)[0])

    def predict_many(self, X: Any) -> Any:
        """Predictions for a batch, as a series of X's library."""
        table = Table(X)
        predictions = self._solution.predict(
            self._schema.query_batch(table, self._known, self._solution.state.names)
        )
        return table.series_like(predictions, self._schema.spec.target)

    def predict_dist_one(self, x: Mapping[Name, Any]) -> StudentT:
        """Student's t distribution of a new observation at x, of weight 1."""
        from .student import StudentT

        mean, error, _ = self._one(x)
        return StudentT(mean, math.hypot(error, math.sqrt(self.sigma2)), self.df_inference)

    def predict_interval_one(self, x: Mapping[Name, Any], alpha: float = 0.05, w: float = 1.0) -> Prediction:
        """The prediction at x with its 1 − alpha intervals. w is the new observation's precision weight."""
        return Prediction(*map(float, self._intervals(*self._one(x), alpha, checked_weight(w))))

    def predict_interval_many(self, X: Any, alpha: float = 0.05, w: Any = 1.0) -> Any:
        """`predict_interval_one` for a batch: a frame of X's library, or a dict of arrays for an array."""
        table = Table(X)
        batch, weights = (
            self._schema.query_batch(table, self._known, self._solution.state.names),
            _weights(w, table),
        )
        checked_alpha(alpha)
        means, size = self._solution.predict(batch), self._solution.state.size
        columns = np.empty((len(Prediction._fields), table.length))

        def fill(ranges: Ranges) -> None:
            for start, stop in ranges:
                mean, weight = means[start:stop], weights[start:stop] if np.ndim(weights) else weights
                error, leverage = self._spread(batch, start, stop)
                error[np.isnan(mean)] = leverage[np.isnan(mean)] = np.nan
                for n, values in enumerate(self._intervals(mean, error, leverage, alpha, weight)):
                    columns[n, start:stop] = values

        share_rows(fill, table.length, max(1024, 2**18 // (size + 8)), 5 + size**2 / 8)
        return table.like(dict(zip(Prediction._fields, columns, strict=True)))
