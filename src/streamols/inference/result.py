"""An immutable snapshot of a fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..inputs.intake import Intake
from ..inputs.values import Name
from ..solve import Solution
from .uncertainty import Uncertainty

if TYPE_CHECKING:
    from .student import StudentT


class Result:
    """A fit as it stood when it was asked for. Names and definitions are statsmodels'."""

    def __init__(self, solution: Solution, uncertainty: Uncertainty, intake: Intake) -> None:
        self._solution, self._uncertainty, self._intake = solution, uncertainty, intake
        self._first = 0 if solution.method.intercept else 1

    def _by_name(self, values: np.ndarray) -> dict[Name, float]:
        shown = np.where(self._solution.kept, values, np.nan).tolist()
        return dict(zip(self._solution.labels[self._first :], shown[self._first :], strict=True))

    @property
    def params(self) -> dict[Name, float]:
        return self._by_name(self._solution.coefficients)

    @property
    def bse(self) -> dict[Name, float]:
        return self._by_name(self._standard_errors(self._solution.root))

    def _standard_errors(self, whitened: np.ndarray) -> np.ndarray:
        """Of the linear combinations whose whitened forms are the columns."""
        middle = self._uncertainty.middle
        if middle is None:
            return math.sqrt(self.sigma2) * np.sqrt((whitened * whitened).sum(axis=0))
        return np.sqrt(np.maximum((whitened * (middle @ whitened)).sum(axis=0), 0.0))

    @property
    def nobs(self) -> float:
        return self._uncertainty.nobs

    @property
    def df_resid(self) -> float:
        return self._uncertainty.df_resid

    @property
    def sigma2(self) -> float:
        return self._uncertainty.sigma2

    @property
    def ssr(self) -> float:
        return float(self._solution.rss)

    @property
    def sigma2_ml(self) -> float:
        return self.ssr / self.nobs if self.nobs else math.nan

    @property
    def rsquared(self) -> float:
        return 1 - self.ssr / self._solution.tss if self._solution.tss > 0 else math.nan

    @property
    def n_dropped(self) -> int:
        return self._solution.state.gaps.n_dropped

    @property
    def dropped(self) -> dict[Name, int]:
        """Missing cells, by column."""
        return dict(self._solution.state.gaps.dropped)

    @property
    def aliased(self) -> list[Name]:
        return [
            label
            for label, kept in zip(self._solution.labels[1:], self._solution.kept[1:], strict=True)
            if not kept
        ]

    def predict_dist_one(self, x: Mapping[Name, Any]) -> StudentT:
        from .student import StudentT

        solution = self._solution
        values = self._intake.query(x, frozenset(solution.state.names))
        if values is None:
            return StudentT(math.nan, math.nan, self._uncertainty.df_inference)
        row = np.array([values.get(name, 0.0) for name in solution.state.names])
        error = float(self._standard_errors(solution.whiten_rows(row[None, :]).T)[0])
        return StudentT(
            float(solution.predict_rows(row[None, :])[0]),
            math.hypot(error, math.sqrt(self.sigma2)),
            self._uncertainty.df_inference,
        )
