"""Fixed effects among the key columns of a `Grouped`, where each group stands for its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..inputs.key_index import KeyColumns, Levels
from ..inputs.values import Name
from ..kernels.incidence import HIGH, LOW, ROWS
from ..kernels.projection import multiply_exactly
from ..kernels.scatter import new_lines
from ..solve import Method
from ..states.cells import select_cells, sum_cells
from .absorbed import Absorbed
from .demean import demean
from .level_sums import LevelSums, PairList, PairTables, bounds_of, padded_rows, without_singletons

_COUNT = 6  # where the cells of a state without features have its count of rows


class AbsorbedGroups(NamedTuple):
    absorbed: Absorbed
    kept: np.ndarray  # which groups are not singletons
    cells: np.ndarray  # of those, with the effects taken out of their means
    levels: np.ndarray  # of those, for each effect


def _level_sums(
    names: tuple[Name, ...], cells: np.ndarray, keys: KeyColumns, effects: Sequence[tuple[Name, ...]]
) -> tuple[LevelSums, np.ndarray, np.ndarray]:
    """The groups' sums by level, each group's level of each effect, and each group's (1, means)."""
    size, levels = len(names) + 2, tuple(map(Levels, effects))
    codes, bounds = np.array([effect.add(keys) for effect in levels], np.int32), bounds_of(levels)
    tallies = np.empty((len(cells), LOW + 1))
    tallies[:, ROWS], tallies[:, HIGH:] = select_cells(cells, names, ())[:, _COUNT], cells[:, :2]
    means, totals = new_lines(len(cells), size + 1), new_lines(bounds[-1], size + 1)
    means[:, 0, 0], means[:, :, 1:size] = 1.0, cells[:, 2 : 2 * size].reshape(-1, size - 1, 2).swapaxes(1, 2)
    for places in codes + bounds[:-1, None].astype(np.int32):
        multiply_exactly(totals, np.arange(len(cells) + 1), places, tallies, means, True)
        totals[:, 0, size] += np.bincount(places, tallies[:, ROWS], len(totals))
    if (tallies[:, ROWS] == tallies[:, HIGH]).all() and not tallies[:, LOW].any():
        tallies = tallies[:, :HIGH].copy()
    pairs = PairTables((), (PairList(dict(enumerate(codes)), tallies),), len(cells)).joined(
        list(map(len, levels))
    )
    return LevelSums(names, levels, totals, pairs), codes, means


def absorb_groups(
    names: tuple[Name, ...],
    cells: np.ndarray,
    keys: KeyColumns,
    effects: Sequence[tuple[Name, ...]],
    method: Method,
) -> AbsorbedGroups:
    """Each group keeps its own co-moments, so however far apart the levels lie, nothing cancels.

    The singletons are left out before anything is summed, so that their values leave no rounding errors behind.
    """
    size, (sums, codes, means) = len(names) + 2, _level_sums(names, cells, keys, effects)
    has_rows = without_singletons(sums, method.frequency)[0].counts > 0
    kept = has_rows[codes + sums.bounds[:-1, None]].all(axis=0)
    if not kept.all():
        keys = {name: column.take(np.flatnonzero(kept)) for name, column in keys.items()}
        sums, codes, means = _level_sums(names, cells[kept], keys, effects)
    overall = sum_cells(names, cells := cells[kept])
    absorbed = demean(overall, sums, method).parts[0]
    coefficients, minus = padded_rows(absorbed.coefficients, size + 1), np.full((len(cells), 1), -1.0)
    for places in codes + sums.bounds[:-1, None].astype(np.int32):
        multiply_exactly(means, np.arange(len(cells) + 1), places, minus, coefficients, False)
    cells[:, 2 : 2 * size] = means[:, :, 1:size].swapaxes(1, 2).reshape(-1, 2 * size - 2)
    norms = dict(zip((*names, method.target), np.sqrt(overall.squares(centred=False)).tolist(), strict=True))
    absorbed = replace(absorbed, singletons=int((~kept).sum()), norms=norms, keys=tuple(keys))
    return AbsorbedGroups(absorbed, kept, cells, codes)
