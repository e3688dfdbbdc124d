"""States as the rows of one array, and the kernels' work on all of them at once."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ..compiler.grids import new_lane_matrices, new_matrices
from ..compiler.jit import LANES
from ..data.key_kernels import count_codes, place_rows
from ..data.packed import Packed, packed_places
from ..data.values import Name
from ..threads import Ranges, run_together, share_rows, threads_for
from .factor import ONES, Rule
from .group_kernels import age_groups, fit_groups, merge_groups, sum_groups
from .lanes import WORK_MATRICES
from .state import State, cell_count

NO_FLOATS = np.empty(0)


class StateRows(NamedTuple):
    """Many states, each as a row of `cell_count(features)` floats, laid out as `State.cells`."""

    plain: np.ndarray
    squared: np.ndarray  # the states whose weights have the square of the decay; with no decay, no rows

    @staticmethod
    def room_for(count: int, features: int, decays: bool) -> StateRows:
        return StateRows(np.empty((count, width := cell_count(features))), np.empty((count * decays, width)))

    @property
    def has_nonzero(self) -> np.ndarray:
        """For states of one feature, which have a row where it is not 0."""
        return (self.plain[:, 2] != 0) | (self.plain[:, 6] != 0)  # its mean, and its sum of squares

    def select(self, names: tuple[Name, ...], wanted: tuple[Name, ...]) -> StateRows:
        return self if wanted == names else StateRows(*(select_cells(cells, names, wanted) for cells in self))

    def chosen(self, rows: slice | np.ndarray) -> StateRows:
        return StateRows(self.plain[rows], self.squared[rows] if len(self.squared) else self.squared)


class Fits(NamedTuple):
    """The tables that `core.lanes` writes, with a row for each fit. One that is not wanted has no columns."""

    params: np.ndarray
    bse: np.ndarray
    sigma2: np.ndarray
    nobs: np.ndarray
    exact: np.ndarray
    prediction: np.ndarray
    residual: np.ndarray

    @staticmethod
    def room_for(count: int, features: int, rule: Rule, wanted: set[str]) -> Fits:
        terms = features + int(rule[ONES])
        widths = {"params": terms, "bse": terms, "exact": 2 * features + 2}
        widths["nobs"] = 3 if "statistics" in wanted else 1
        return Fits(*[np.empty((count, widths.get(name, 1) * (name in wanted))) for name in Fits._fields])


def select_cells(cells: np.ndarray, names: tuple[Name, ...], wanted: tuple[Name, ...]) -> np.ndarray:
    """`State.select` for every row: the same selection is made of a state whose cells are their places."""
    if wanted == names:
        return cells
    numbered = State.of_cells(names, np.arange(1.0, cell_count(len(names)) + 1)).select(wanted)
    places = numbered.cells.ravel().astype(np.int64) - 1
    selected = cells.take(places, axis=1)
    selected[:, places < 0] = 0.0
    return selected


def merge_into(cells: np.ndarray, names: tuple[Name, ...], targets: np.ndarray, added: np.ndarray) -> None:
    merge_groups(cells, new_matrices(len(names) + 2, 2), targets, added)


def age_cells(cells: StateRows, names: tuple[Name, ...], targets: np.ndarray, halvings: np.ndarray) -> None:
    for power, table in enumerate(cells, 1):
        age_groups(table, new_matrices(len(names) + 2), targets, power * halvings)


def sum_cells(names: tuple[Name, ...], cells: np.ndarray) -> State:
    total = np.zeros((1, cells.shape[1]))
    merge_into(total, names, np.zeros(len(cells), np.int64), cells)
    return State.of_cells(names, total[0])


def sort_rows(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, as floats, in a stable order of their codes; and how many each code has."""
    threads = threads_for(len(codes) * 5)
    edges = np.arange(threads + 1) * len(codes) // threads
    parts, counts = np.split(codes, edges[1:-1]), np.zeros((threads, count), np.int64)
    run_together([partial(count_codes, *pair) for pair in zip(counts, parts, strict=True)])
    totals, order, tasks = counts.sum(axis=0), np.empty(len(codes)), []
    cursors = np.cumsum(totals) - totals
    for part, part_counts, first_row in zip(parts, counts, edges.tolist(), strict=False):
        tasks.append(partial(place_rows, order, cursors, part, first_row))
        cursors = cursors + part_counts
    run_together(tasks)
    return order, totals


def rows_by_code(codes: np.ndarray, count: int) -> list[np.ndarray]:
    order, totals = sort_rows(codes, count)
    return np.split(order.astype(np.int64), np.cumsum(totals)[:-1])


def sum_by_code(
    packed: Packed, codes: np.ndarray, count: int, decays: np.ndarray = NO_FLOATS
) -> tuple[StateRows, np.ndarray]:
    """States of the rows, and the code of each. Every lane gets an equal share, so a code may have several."""
    order, totals = sort_rows(codes, count)
    names, size = packed.layout.names, len(packed.layout.names) + 2
    lanes = LANES * threads_for(len(codes) * size * size)
    shares, stops = np.arange(lanes + 1) * len(codes) // lanes, np.cumsum(totals)
    is_end = np.zeros(len(codes) + 1, bool)
    is_end[shares] = is_end[stops] = True
    ends = np.flatnonzero(is_end)
    owners = np.searchsorted(stops, ends[1:])
    cuts = np.searchsorted(ends, shares).astype(np.float64)
    cells = StateRows.room_for(len(owners), len(names), bool(len(decays)))
    rows = packed.rows, packed_places(packed.layout, names), order, ends.astype(np.float64)

    def fill(lane: int) -> None:
        memory, lane_cuts = new_lane_matrices(size, 2)[0], cuts[lane : lane + LANES + 1]
        sum_groups(cells.plain, memory, *rows, lane_cuts, packed.weighted and not len(decays), decays)
        if len(decays):
            sum_groups(cells.squared, memory, *rows, lane_cuts, False, squared_decays)

    squared_decays = decays * decays
    run_together([partial(fill, lane) for lane in range(0, lanes, LANES)])
    return cells, owners


def fit_cells(cells: StateRows, features: int, rule: Rule, wanted: set[str]) -> Fits:
    fits = Fits.room_for(len(cells.plain), features, rule, wanted)

    def fit(ranges: Ranges) -> None:
        memory = new_lane_matrices(features + 2, WORK_MATRICES)[0]
        for rows in (slice(*bounds) for bounds in ranges):
            fit_groups(memory, *cells.chosen(rows), rule, tuple(table[rows] for table in fits))

    share_rows(fit, len(cells.plain), 2**16, 20 + (features + 2) ** 3 / 8)
    return fits
