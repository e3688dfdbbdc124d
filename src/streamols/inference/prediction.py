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
from ..kernels.blocks import LIMIT
from ..threads import Ranges, share_rows
from .distributions import ratio, t_critical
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


def _weights(w: Any, length: int) -> Any:
    if np.ndim(w) == 0:
        return checked_weight(w)
    weights = target_source(w, "w", length)(0, length).astype(np.float64)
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

    def _row(self, x: Mapping[Name, Any]) -> np.ndarray:
        """A table of the one row; all NaN if a value is missing and may be."""
        values, names = self._intake.query(x, self._known), self._solution.state.names
        return np.array([[math.nan if values is None else values.get(name, 0.0) for name in names]])

    def _spread(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standard error of the mean at each row, and the leverage of a row of weight 1 there."""
        whitened = self._solution.whiten_rows(rows).T
        defined = 1.0 if self._least_squares and self.nobs else math.nan
        return self._uncertainty.standard_errors(whitened), defined * np.einsum(
            "ij,ij->j", whitened, whitened
        )

    def _one(self, x: Mapping[Name, Any]) -> tuple[float, float, float]:
        row = self._row(x)
        if np.isnan(row).any():
            return math.nan, math.nan, math.nan
        error, leverage = self._spread(row)
        return float(self._solution.predict_rows(row)[0]), float(error[0]), float(leverage[0])

    def _spread_of_batch(self, batch: Batch) -> np.ndarray:
        spread, state = np.empty((2, batch.length)), self._solution.state
        places = state.positions(batch.names)

        def fill(ranges: Ranges) -> None:
            for start, stop in ranges:
                columns = np.zeros((state.size, stop - start))  # the last takes those that the fit lacks
                for place, column in zip(places, batch.piece(start, stop).columns(), strict=True):
                    columns[place] = column
                spread[:, start:stop] = self._spread(columns[1:-1].T)

        share_rows(fill, batch.length, max(512, 2**17 // state.size), state.size**2 / 4)
        return spread

    def _intervals(self, mean: Any, error: Any, leverage: Any, alpha: float, w: Any) -> tuple[Any, ...]:
        critical = t_critical(alpha, self._df_tests)
        near, far = critical * error, critical * np.sqrt(error * error + ratio(self.sigma2, w))
        return mean, error, mean - near, mean + near, mean - far, mean + far, leverage * w

    def predict_one(self, x: Mapping[Name, Any]) -> float:
        row = self._row(x)
        return math.nan if np.isnan(row).any() else float(self._solution.predict_rows(row)[0])

    def predict_many(self, X: Any) -> Any:
        """Predictions for a batch, as a series of X's library."""
        table = Table(X)
        predictions = self._solution.predict(self._intake.query_batch(table, self._known))
        return table.series_like(predictions, self.target if isinstance(self.target, str) else None)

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
        batch, weights = self._intake.query_batch(table, self._known), _weights(w, table.length)
        mean, (error, leverage) = self._solution.predict(batch), self._spread_of_batch(batch)
        error[np.isnan(mean)] = leverage[np.isnan(mean)] = np.nan
        columns = self._intervals(mean, error, leverage, alpha, weights)
        return table.like(dict(zip(Prediction._fields, columns, strict=True)))
