"""Fixed effects among the key columns of a `Grouped`, where each group stands for its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..inputs.key_index import Levels
from ..inputs.keys import Coded
from ..inputs.values import Name
from ..kernels.incidence import HIGH, LOW, ROWS
from ..kernels.projection import multiply_exactly
from ..kernels.scatter import new_lines
from ..solve import Method
from ..states.cells import select_cells, sum_cells
from .absorbed import Absorbed
from .absorption import absorb
from .level_sums import LevelSums, bounds_of
from .lines import as_lines
from .pair_tables import Listed, PairTables

_COUNT = 6  # where the cells of a state without features have its count of rows


class AbsorbedGroups(NamedTuple):
    absorbed: Absorbed
    kept: np.ndarray  # which groups are not singletons
    cells: np.ndarray  # of those, with the effects taken out of their means
    levels: np.ndarray  # of those, for each effect


def absorb_groups(
    names: tuple[Name, ...],
    cells: np.ndarray,
    keys: dict[Name, Coded],
    effects: Sequence[tuple[Name, ...]],
    method: Method,
) -> AbsorbedGroups:
    """Each group keeps its own co-moments, so however far apart the levels lie, nothing cancels."""
    size, each = len(names) + 2, np.arange(len(cells) + 1)
    levels = tuple(map(Levels, effects))
    codes, bounds = np.array([effect.add(keys) for effect in levels], np.int32), bounds_of(levels)
    places, tallies = codes + bounds[:-1, None].astype(np.int32), np.empty((len(cells), LOW + 1))
    tallies[:, ROWS], tallies[:, HIGH:] = select_cells(cells, names, ())[:, _COUNT], cells[:, :2]
    means, lines = new_lines(len(cells), size + 1), new_lines(bounds[-1], size + 1)
    means[:, 0, 0], means[:, :, 1:size] = 1.0, cells[:, 2 : 2 * size].reshape(-1, size - 1, 2).swapaxes(1, 2)
    for own in places:
        multiply_exactly(lines, each, own, tallies, means, True)
        lines[:, 0, size] += np.bincount(own, tallies[:, ROWS], len(lines))
    sums = (
        tallies
        if (tallies[:, ROWS] != tallies[:, HIGH]).any() or tallies[:, LOW].any()
        else tallies[:, :HIGH].copy()
    )
    pairs = PairTables((), (Listed(dict(enumerate(codes)), sums),), len(cells)).joined(list(map(len, levels)))
    whole = sum_cells(names, cells)
    absorbed = absorb(whole, LevelSums(names, levels, lines, pairs), method).parts[0]

    kept, minus = np.logical_and.reduce(absorbed.has_rows[places]), np.full((len(cells), 1), -1.0)
    coefficients = as_lines(absorbed.coefficients, size + 1)
    for own in places:
        multiply_exactly(means, each, own, minus, coefficients, False)
    overall, cells = whole if kept.all() else sum_cells(names, cells[kept]), cells[kept]
    cells[:, 2 : 2 * size] = means[kept, :, 1:size].swapaxes(1, 2).reshape(-1, 2 * size - 2)
    norms = dict(zip((*names, method.target), np.sqrt(overall.squares(centred=False)).tolist(), strict=True))
    absorbed = replace(absorbed, overall=overall, norms=norms, keys=tuple(keys))
    return AbsorbedGroups(absorbed, kept, cells, codes[:, kept])
