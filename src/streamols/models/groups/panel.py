"""One fit from all the groups' states: pooled or with fixed effects, with ordinary or clustered errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...compiler.grids import new_matrices
from ...inference.clusters import clustered
from ...inference.result import Result
from ...inference.uncertainty import Uncertainty, classical
from ...kernels.groups import score_groups
from ...solve import Solution
from ...states.state import State
from ..ols import OLS
from .cells import merge_into, sum_cells


def _scores(solution: Solution, cells: np.ndarray, effects: np.ndarray, owners: np.ndarray) -> np.ndarray:
    scores = np.empty((len(cells), solution.state.size - 1))
    score_groups(scores, cells, effects, owners, solution.factor, new_matrices(solution.state.size, 2))
    return scores * solution.scales


def pooled_clustered(model: OLS, cells: np.ndarray, clusterings: Sequence[np.ndarray]) -> Result:
    """`cells` holds the fitted columns of the groups that have rows, and `model` their sum."""
    solution = model._solution()
    scores = _scores(solution, cells, cells[:0], np.empty(0, np.int64))
    uncertainty = clustered(classical(solution, model.weighting), scores, clusterings, solution.rank)
    return Result(solution, uncertainty, model._intake)


def within(model: OLS, cells: np.ndarray, owners: np.ndarray, clusterings: Sequence[np.ndarray]) -> Result:
    """The fit with a constant for each effect, where group g belongs to effect `owners[g]`."""
    pooled = model._solution()
    names, size, count = pooled.state.names, pooled.state.size, len(np.unique(owners))
    effects = np.zeros((int(owners.max(initial=0)) + 1, cells.shape[1]))
    merge_into(effects, names, owners, cells)
    centred = effects.copy()
    centred[:, 2 : 2 * size] = 0.0
    state = sum_cells(names, centred, pooled.state.gaps)
    labels = dict(zip(names, pooled.labels[1:], strict=True))
    solution = Solution(
        _without_rounding_noise(state, pooled), pooled.method._replace(intercept=False), labels
    )
    solution.learned = pooled.learned
    uncertainty: Uncertainty = classical(solution, model.weighting, count)
    if clusterings:
        # As in Stata's xtreg, effects that lie within clusters cost no degrees of freedom.
        nested = any(len(np.unique(owners * (c.max(initial=0) + 1) + c)) == count for c in clusterings)
        scores = _scores(solution, cells, effects, owners)
        uncertainty = clustered(uncertainty, scores, clusterings, solution.rank + (1 if nested else count))
    return Result(solution, uncertainty, model._intake)


def _without_rounding_noise(centred: State, pooled: Solution) -> State:
    """Zero the columns that are collinear up to the rounding of their values, whose size centring has hidden."""
    size, whole = centred.size, pooled.state
    if not whole.weight:
        return centred
    sized = centred.matrix.copy()
    sized[0, 0, 1:size] = np.sqrt(whole.squares(centred=False) / whole.weight)
    kept = Solution(replace(centred, matrix=sized), pooled.method._replace(intercept=True)).kept
    return centred.select(centred.names, [*np.where(kept, np.arange(size - 1), -1)[1:].tolist(), size - 1])
