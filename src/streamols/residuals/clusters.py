"""The groups' own states, from which each cluster's score X'We follows whatever the coefficients."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import numpy as np

from ..compiler.grids import new_matrices
from ..inputs.keys import code_integers
from ..inputs.values import Name
from ..kernels.algebra import Pairs
from ..kernels.scores import sum_scores


@dataclass(frozen=True, eq=False)
class Clusters:
    cells: np.ndarray  # a state for each group, with any fixed effects taken out
    ways: dict[Name, np.ndarray]  # for each way of clustering, every group's cluster, counted from 0
    effect_parameters: int = 0  # what those effects add to K
    remedy: ClassVar[str] = (
        "clusters: learn with Grouped, and call its pooled or within with cov_type='cluster'"
    )

    @property
    def counts(self) -> list[int]:
        return [int(codes.max(initial=-1)) + 1 for codes in self.ways.values()]

    def scores(self, columns: Pairs, residual: Pairs) -> Iterator[tuple[int, np.ndarray]]:
        """The sums of w·column·residual, with a row for each cluster: for each way and, with the sign that undoes
        counting them twice, for each intersection of ways (Cameron, Gelbach and Miller, 2011)."""
        scores, size = np.empty((len(self.cells), len(columns))), residual.shape[1]
        mixing = Pairs.stacked(columns, residual).cells
        sum_scores(scores, self.cells, mixing, new_matrices(size))
        for count in range(1, len(self.ways) + 1):
            for codes, *others in combinations(self.ways.values(), count):
                for other in others:
                    codes = _crossed(codes, other)[0]
                yield (-1) ** (count - 1), np.array([np.bincount(codes, column) for column in scores.T]).T


def lies_within(levels: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether each of some groups' levels is in one cluster."""
    own = np.zeros(levels.max(initial=0) + 1, np.int64)
    own[levels] = clusters
    return bool(np.array_equal(own[levels], clusters))


def _crossed(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return code_integers(first * (second.max(initial=0) + 1) + second)
