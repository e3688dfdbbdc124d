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
    cells: np.ndarray  # a state for each group
    ways: dict[Name, np.ndarray]  # for each way of clustering, every group's cluster, counted from 0
    effects: (
        np.ndarray
    )  # the states of the absorbed effects, about whose means the columns are taken; or none
    owners: np.ndarray  # each group's effect
    remedy: ClassVar[str] = (
        "clusters: learn with Grouped, and call its pooled or within with cov_type='cluster'"
    )

    @property
    def counts(self) -> list[int]:
        return [int(codes.max(initial=-1)) + 1 for codes in self.ways.values()]

    @property
    def effect_parameters(self) -> int:
        """What the effects add to K. As in fixest and Stata's xtreg, those that lie within clusters count as one."""
        count = len(self.effects)
        nested = count and any(len(_crossed(self.owners, codes)[1]) == count for codes in self.ways.values())
        return 1 if nested else count

    def scores(self, columns: Pairs, residual: Pairs) -> Iterator[tuple[int, np.ndarray]]:
        """The sums of w·column·residual, with a row for each cluster: for each way and, with the sign that undoes
        counting them twice, for each intersection of ways (Cameron, Gelbach and Miller, 2011)."""
        scores, size = np.empty((len(self.cells), len(columns))), residual.shape[1]
        mixing = Pairs.stacked(columns, residual).cells
        sum_scores(scores, self.cells, self.effects, self.owners, mixing, new_matrices(size, 2))
        for count in range(1, len(self.ways) + 1):
            for codes, *others in combinations(self.ways.values(), count):
                for other in others:
                    codes = _crossed(codes, other)[0]
                yield (-1) ** (count - 1), np.array([np.bincount(codes, column) for column in scores.T]).T


def _crossed(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return code_integers(first * (second.max(initial=0) + 1) + second)
