"""Rows that can be read again, as a result sees them. `second_pass` does the reading."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple

import numpy as np

from ..inputs.values import Data
from ..solve import Solution
from .anchored import Anchored


class ClusterSums(NamedTuple):
    """For each way of clustering and each intersection of ways, the sum of the products of its clusters' scores,
    with the sign that undoes counting twice; all added up."""

    middle: np.ndarray
    counts: dict[str, int]  # of the clusters of each way
    effect_parameters: int  # what fixed effects add to K


class Rereadable:
    """Each sum is of the scores of the solution's whitened columns."""

    remedy: ClassVar[str] = "a second pass: use streamols.regress, or give result the rows again as data="
    lags: int | None

    @abstractmethod
    def gathering(self) -> AbstractContextManager[None]:
        """Within this, each sum is NaN. Those that were asked for are then summed in one pass, and kept."""

    @abstractmethod
    def by_row(self, solution: Solution, power: int) -> np.ndarray:
        """The sum of each row's products, over this power of one less its leverage."""

    @abstractmethod
    def by_cluster(self, solution: Solution) -> ClusterSums: ...

    @abstractmethod
    def by_time(self, solution: Solution, as_panel: bool) -> ClusterSums:
        """The sum with Bartlett's weights over neighbouring rows, or for a panel over neighbouring times' totals."""

    @abstractmethod
    def residuals(self, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and the fitted values, with NaN for the rows that the fit leaves out."""

    @abstractmethod
    def influential(self, solution: Solution, count: int) -> dict[str, Data]:
        """The columns of a table of the rows with the largest Cook's distances."""


def rows_of(solution: Solution) -> Rereadable | None:
    parts = solution.state.parts if isinstance(solution.state, Anchored) else ()
    return next((part for part in parts if isinstance(part, Rereadable)), None)
