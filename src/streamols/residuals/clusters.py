"""The groups' own states, from which each cluster's score X'We follows whatever the coefficients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import numpy as np

from ..compiler.grids import new_matrices
from ..inputs.keys import crossed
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
        """The sums of w·column·residual, as `by_cluster` gives them."""
        scores, size = np.empty((len(self.cells), len(columns))), residual.shape[1]
        mixing = Pairs.stacked(columns, residual).cells
        sum_scores(scores, self.cells, mixing, new_matrices(size))
        return by_cluster(list(self.ways.values()), scores, are_distinct=False)


def summed_by(ways: Sequence[np.ndarray] | np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each combination of some ways' codes, and the sum of its lines."""
    codes, firsts = crossed(ways)
    return firsts, np.array([np.bincount(codes, column, len(firsts)) for column in lines.T]).T


def by_cluster(
    ways: Sequence[np.ndarray], scores: np.ndarray, are_distinct: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Scores summed for each way and, with the sign that undoes counting them twice, for each intersection of ways
    (Cameron, Gelbach and Miller, 2011). Rows `are_distinct` if no two have the same cluster in every way."""
    for count in range(1, len(ways) + 1):
        for chosen in combinations(ways, count):
            is_summed = are_distinct and count == len(ways)
            yield (-1) ** (count - 1), scores if is_summed else summed_by(chosen, scores)[1]


def lies_within(levels: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether each of some groups' levels is in one cluster."""
    own = np.zeros(levels.max(initial=0) + 1, np.int64)
    own[levels] = clusters
    return bool(np.array_equal(own[levels], clusters))
