"""States as the rows of one array, and the kernels' work on all of them at once."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ...compiler.grids import new_lane_matrices, new_matrices
from ...compiler.jit import LANES
from ...inputs.values import Name
from ...kernels.groups import GROUP_MATRICES, fit_groups, merge_groups, sum_groups
from ...kernels.keys import count_codes, place_rows
from ...solve import Method
from ...states.packed import Packed, packed_places
from ...states.state import NO_GAPS, Gaps, State
from ...threads import Ranges, run_together, share_rows, threads_for


class Fits(NamedTuple):
    params: np.ndarray
    bse: np.ndarray
    figures: np.ndarray  # sigma2, nobs
    exact: np.ndarray


def cell_count(names: tuple[Name, ...]) -> int:
    """Floats to a state: its upper triangle and two tallies, as pairs."""
    return (len(names) + 2) * (len(names) + 3) + 4


def select_cells(cells: np.ndarray, names: tuple[Name, ...], wanted: tuple[Name, ...]) -> np.ndarray:
    """`State.select` for every row: the same selection is made of a state whose cells are their own places."""
    if wanted == names:
        return cells
    numbered = State.of_cells(names, np.arange(1.0, cells.shape[1] + 1)).select(wanted)
    places = numbered.cells.ravel().astype(np.int64) - 1
    selected = np.ascontiguousarray(cells[:, places])
    selected[:, places < 0] = 0.0
    return selected


def merge_into(cells: np.ndarray, names: tuple[Name, ...], targets: np.ndarray, added: np.ndarray) -> None:
    merge_groups(cells, new_matrices(len(names) + 2, 2), targets, added)


def sum_cells(names: tuple[Name, ...], cells: np.ndarray, gaps: Gaps = NO_GAPS) -> State:
    total = np.zeros((1, cells.shape[1]))
    merge_into(total, names, np.zeros(len(cells), np.int64), cells)
    return State.of_cells(names, total[0], gaps)


def sort_rows(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, as floats, in a stable order of their codes; and how many each code has."""
    threads = threads_for(len(codes) * 5)
    edges = np.arange(threads + 1) * len(codes) // threads
    parts, counts = np.split(codes, edges[1:-1]), np.zeros((threads, count), np.int64)
    run_together([partial(count_codes, *pair) for pair in zip(counts, parts, strict=True)])
    totals, order, tasks = counts.sum(axis=0), np.empty(len(codes)), []
    cursors = np.cumsum(totals) - totals
    for part, own, first_row in zip(parts, counts, edges.tolist(), strict=False):
        tasks.append(partial(place_rows, order, cursors, part, first_row))
        cursors = cursors + own
    run_together(tasks)
    return order, totals


def sum_by_code(packed: Packed, codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """States of the rows, and the code of each. Every lane gets an equal share, so a code may have several."""
    order, totals = sort_rows(codes, count)
    names, size = packed.layout.names, len(packed.layout.names) + 2
    lanes = LANES * threads_for(len(codes) * size * size)
    owners = np.flatnonzero(totals)
    ends = np.append(0, np.cumsum(totals[owners]))
    shares = np.arange(lanes + 1) * len(codes) // lanes
    inside = np.unique(shares[ends[np.searchsorted(ends, shares)] != shares])
    split = np.searchsorted(ends, inside)
    ends, owners = np.insert(ends, split, inside), np.insert(owners, split - 1, owners[split - 1])
    cuts, cells = np.searchsorted(ends, shares).astype(np.float64), np.empty((len(owners), cell_count(names)))
    rows = packed.rows, packed_places(packed.layout, names), order, ends.astype(np.float64)
    run_together(
        [
            partial(
                sum_groups,
                cells,
                new_lane_matrices(size, 2)[0],
                *rows,
                cuts[lane : lane + LANES + 1],
                packed.weighted,
            )
            for lane in range(0, lanes, LANES)
        ]
    )
    return cells, owners


def fit_cells(
    cells: np.ndarray, size: int, method: Method, frequency: bool, for_predictions: bool = False
) -> Fits:
    count, terms = len(cells), size - 1 - (not method.intercept)
    shapes = (
        (count, terms),
        (count * (not for_predictions), terms),
        (count, 2),
        (count * for_predictions, 2 * size - 2),
    )
    fits = Fits(*map(np.empty, shapes))

    def fit(ranges: Ranges) -> None:
        memory = new_lane_matrices(size, GROUP_MATRICES)[0]
        for start, stop in ranges:
            fit_groups(cells[start:stop], memory, method.rule, frequency, *(out[start:stop] for out in fits))

    share_rows(fit, count, 2**16, 20 + size**3 / 8)
    return fits
