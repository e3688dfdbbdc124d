"""Sliding windows, by merges alone: no row is ever subtracted.

Each window keeps its rows, in order of time, in a slab of one shared array. They are split at a pivot. The rows
after it are summed as they come. Those before it are summed backwards from the pivot, with a stack of partial
sums to fall back on as the oldest rows leave; when none remain, the pivot jumps to the newest row. The stack keeps
sums at four spacings, so each row is added at most five times whatever the window's length, and only about four
times the length's fourth root are held. A window of a few rows has no stack, and is summed afresh.

Under a half-life each sum is two matrices: the state, and the state whose weights have the square of the decay.

marks: (MARKS,), one window's. targets: (n,), windows' numbers.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import typeof

from ..compiler.double_double import exact
from ..compiler.grids import Grid, below, floats, matrix, nth, one_lane, packed_rows, size_of, tallies
from ..compiler.jit import (
    LANES,
    Bytes,
    Floats2D,
    Floats3D,
    Floats4D,
    Ints,
    Ints2D,
    inlined,
    kernel,
    row_kernel,
)
from ..compiler.vectors import as_integer, counting, smaller
from ..core.decay_kernels import NEVER, age_states, decay_over
from ..core.factor import Rule
from ..core.lanes import SQUARED, pack, refactor
from ..core.tracking import predict_query
from ..core.update import LOG_WEIGHT, add_aged_row, add_row, clear, merge, scale, select
from ..store.walk_kernels import Rows, record

# A window's marks. Its slab is BEGIN..END, and its rows START..STOP, of which those before SUMMED are in the sums.
# It has SLOTS sums from number SUMS on: that of the newer rows as of NEWER_AT, and then a stack of DEPTH as of
# PIVOT_AT. Sum d of the stack covers the rows from `edges[SUMS + 1 + d]` to the pivot, which is the first edge.
BEGIN, END, START, STOP, LATE, DEPTH, SUMMED, SUMS, SLOTS, FAN, NEWER_AT, PIVOT_AT, MARKS = range(13)
LEVELS = 4
# What all the windows share: the rows of the array in use, the span, the least room to leave in a slab, the most
# rows that a window may have without a stack, and which window the work area has factored, or -1.
USED, SPAN, SLACK, UNSTACKED, FACTORED = range(5)
ROW, SPARE_MATRICES = 2, 3  # the spare matrices are a window's sum, its square, and a row
# Of a survey of a window's new rows: the clock after them; how many are out of order, and too late; and how many of
# the stored rows they will push along.
CLOCK, OUT_OF_ORDER, TOO_LATE, PUSHED = range(4)


class WindowArrays(NamedTuple):
    """All of a table's windows, or by default none."""

    rows: np.ndarray = np.empty((0, 0))  # (capacity, width), as (w, y, x...)
    times: np.ndarray = np.empty(0, np.int64)  # (capacity,)
    marks: np.ndarray = np.empty((0, 0), np.int64)  # (windows, MARKS)
    shared: np.ndarray = np.empty(0, np.int64)  # (5,)
    sums: np.ndarray = np.empty((0, 0, 0))  # the first of a stack of matrices, with one or two for each slot
    edges: np.ndarray = np.empty(0, np.int64)  # (slots,), the first row that each sum covers
    spare: np.ndarray = np.empty((0, 0, 0))  # the first of SPARE_MATRICES, which threads cannot share
    half_life: float = 0.0
    columns: np.ndarray = np.empty(0, np.int64)  # (size,), those of a sum that are to be fitted


Windows = Annotated[WindowArrays, typeof(WindowArrays())]


@inlined
def _matrices_per_sum(windows: Windows) -> int:
    return 2 if windows.half_life else 1


@inlined
def _sum_at(windows: Windows, slot: int) -> Grid:
    return nth(matrix(windows.sums), slot * _matrices_per_sum(windows))


@inlined
def _add_stored(out: Grid, state: Grid, windows: Windows, first: int, stop: int, now: int) -> None:
    """out = state + the stored rows first..stop, as of `now`. With no rows, out must be the state."""
    rows, row, size = floats(windows.rows), nth(matrix(windows.spare), ROW), size_of(out)
    for index in range(first, stop):
        weight, count, log_weight = rows[index, 0], exact(1.0), tallies(state)[0, LOG_WEIGHT]
        row[0, 0], row[0, size - 1] = weight, rows[index, 1]  # a state has the target last
        for j in range(1, size - 1):
            row[0, j] = rows[index, j + 1]
        if windows.half_life:
            count = decay_over(now - windows.times[index], windows.half_life)
            row[0, 0] = count * count * weight
            add_row(nth(out, 1), nth(state, 1), row, count * count)
            row[0, 0] = weight
        add_aged_row(out, state, row, count)
        tallies(out)[0, LOG_WEIGHT], state = log_weight + (0.0 if weight == 1.0 else math.log(weight)), out


@inlined
def _sum_halves(windows: Windows, marks: Ints, now: int) -> bool:
    """Bring both halves up to date. False if late rows have crowded the stack, which is then emptied."""
    edges, start, newer, pivot = windows.edges, marks[START], _sum_at(windows, marks[SUMS]), marks[SUMS] + 1
    if marks[DEPTH] == 0 or start > edges[pivot]:
        marks[DEPTH], edges[pivot], marks[SUMMED], marks[PIVOT_AT] = 1, marks[STOP], marks[STOP], now
        for number in range(2 * _matrices_per_sum(windows)):  # the stack's first sum lies after the newer one
            clear(nth(newer, number))
    elif windows.half_life:
        age_states(newer, nth(newer, 1), decay_over(now - marks[NEWER_AT], windows.half_life))
    _add_stored(newer, newer, windows, marks[SUMMED], marks[STOP], now)
    marks[SUMMED], marks[NEWER_AT], top = marks[STOP], now, pivot + marks[DEPTH] - 1
    while edges[top] < start:
        top -= 1
    while edges[top] > start:
        end, spacing, top = edges[top], 1, top + 1
        if top == marks[SUMS] + marks[SLOTS]:
            marks[DEPTH] = 0
            return False
        while spacing * marks[FAN] < end - start:
            spacing *= marks[FAN]
        edges[top], later = end - spacing, _sum_at(windows, top - 1)
        _add_stored(_sum_at(windows, top), later, windows, edges[top], end, marks[PIVOT_AT])
    marks[DEPTH] = top - pivot + 1
    return True


@inlined
def _clock(windows: Windows, marks: Ints) -> int:
    return windows.times[marks[STOP] - 1] if marks[STOP] > marks[START] else NEVER


@inlined
def _sum_window(windows: Windows, marks: Ints) -> None:
    """Leave the window's sum in the first of the spare matrices."""
    total, now = matrix(windows.spare), _clock(windows, marks)
    if not marks[SLOTS]:
        for power in range(_matrices_per_sum(windows)):
            clear(nth(total, power))
        _add_stored(total, total, windows, marks[START], marks[STOP], now)
        return
    while not _sum_halves(windows, marks, now):
        pass
    newer, older = _sum_at(windows, marks[SUMS]), _sum_at(windows, marks[SUMS] + marks[DEPTH])
    if windows.half_life:
        decay = decay_over(now - marks[PIVOT_AT], windows.half_life)
        scale(nth(total, 1), nth(older, 1), decay * decay)
        merge(nth(total, 1), nth(total, 1), nth(newer, 1))
        scale(total, older, decay)
        older = total
    merge(total, older, newer)


@inlined
def _select_sum(work: Grid, windows: Windows) -> None:
    """Make the columns to be fitted, of what `_sum_window` has left, a work area's state."""
    for power in range(_matrices_per_sum(windows)):
        select(nth(work, power), nth(matrix(windows.spare), power), windows.columns)


@inlined
def load_window(work: Grid, lane: int, is_last: bool, windows: Windows, marks: Ints) -> None:
    """Make a window's sum the state of one lane; and if it `is_last`, of the unused lanes after it."""
    _sum_window(windows, marks)
    for each in range(lane, LANES if is_last else lane + 1):
        _select_sum(one_lane(work, each), windows)


@inlined
def _move_row(windows: Windows, place: int, source: Windows, origin: int) -> None:
    windows.times[place] = source.times[origin]
    for j in range(windows.rows.shape[1]):
        windows.rows[place, j] = source.rows[origin, j]


@inlined
def _relocate(windows: Windows, source: Windows, marks: Ints, begin: int, capacity: int) -> None:
    """Move a window's rows from `source` to the slab that starts at `begin`. Its partial sums are dropped."""
    held = marks[STOP] - marks[START]
    for r in range(held):
        _move_row(windows, begin + r, source, marks[START] + r)
    if capacity > marks[FAN] ** LEVELS:
        marks[SLOTS] = 0
    marks[BEGIN], marks[END] = begin, begin + capacity
    marks[START], marks[STOP], marks[DEPTH] = begin, begin + held, 0


@inlined
def capacity_for(held: Any, arrivals: Any, slack: int) -> Any:
    return held + np.maximum(np.maximum(arrivals, held // 2), slack)


@inlined
def _make_room(windows: Windows, marks: Ints, arrivals: int, in_place: bool) -> bool:
    """Let a slab take more rows; false if the array is full. Unless `in_place`, no stored row is overwritten."""
    if marks[STOP] + arrivals <= marks[END]:
        return True
    shared, held = windows.shared, marks[STOP] - marks[START]
    capacity, present = capacity_for(held, arrivals, shared[SLACK]), marks[END] - marks[BEGIN]
    if in_place and held + max(arrivals, held // 4) <= present <= 2 * capacity:
        _relocate(windows, windows, marks, marks[BEGIN], present)
    elif shared[USED] + capacity <= len(windows.times):
        _relocate(windows, windows, marks, shared[USED], capacity)
        shared[USED] += capacity
    return marks[STOP] + arrivals <= marks[END]


@inlined
def _insert(windows: Windows, marks: Ints, packed: Grid, time: int) -> bool:
    """Put a row in its place in time, after any that it ties with; a time of NEVER is the next tick.

    The slab must have room. Returns whether the window has gained the row and lost none.
    """
    times, edges, span, clock = windows.times, windows.edges, windows.shared[SPAN], _clock(windows, marks)
    start, place, time = marks[START], marks[STOP], max(clock, 0) + 1 if time == NEVER else time
    if time <= clock - span:
        marks[LATE] += 1
        return False
    while place > start and times[place - 1] > time:
        _move_row(windows, place, windows, place - 1)
        place -= 1
    times[place], marks[STOP] = time, marks[STOP] + 1
    for j in range(windows.rows.shape[1]):
        windows.rows[place, j] = packed[0, j]
    if marks[DEPTH] and place < marks[SUMMED]:
        marks[SUMMED] += 1
        is_newer, pivot = place >= edges[marks[SUMS] + 1], marks[SUMS] + 1
        for slot in range(pivot - is_newer, pivot if is_newer else pivot + marks[DEPTH]):
            if not is_newer and edges[slot] > place:
                edges[slot] += 1
            else:
                total, now = _sum_at(windows, slot), marks[NEWER_AT if is_newer else PIVOT_AT]
                _add_stored(total, total, windows, place, place + 1, now)
    while times[marks[START]] <= time - span:
        marks[START] += 1
    return marks[START] == start


@inlined
def insert_place(windows: Windows, marks: Ints, rows: Rows, r: int) -> bool:
    """`_insert` the row at place r of a path."""
    return _insert(windows, marks, below(floats(rows.table), r), rows.times[r] if len(rows.times) else NEVER)


@row_kernel
def insert_row(windows: Windows, code: int, packed: Bytes) -> bool:
    """Insert a packed row, which may start with its time. False, with nothing done, if the array is full."""
    if not _make_room(windows, windows.marks[code], 1, True):
        return False
    values, stamped = packed_rows(packed, 1), len(packed) // 8 - windows.rows.shape[1]
    time = as_integer(values[0, 0]) if stamped else NEVER
    _insert(windows, windows.marks[code], below(values, stamped), time)
    windows.shared[FACTORED] = -1
    return True


@kernel
def insert_rows(windows: Windows, owners: Ints, rows: Floats2D, stamps: Ints) -> None:
    """Insert each of `rows` (rows, width) in its window, in order of time. owners, stamps: (rows,), window and time."""
    for r in range(len(rows)):
        _insert(windows, windows.marks[owners[r]], below(floats(rows), r), stamps[r])


@kernel
def survey_rows(
    survey: Ints2D, stamps: Ints, ticks: bool, windows: Windows, targets: Ints, codes: Ints
) -> None:
    """Find how the rows that are coming would fall in each window.

    survey: (n, 4), of zeros; filled here. codes: (rows,), each row's place in `targets`, or empty for one window.
    stamps: (rows,), their times; with `ticks` filled here, by counting on from the window's clock.
    """
    for key in range(len(targets)):
        survey[key, CLOCK] = max(_clock(windows, windows.marks[targets[key]]), 0 if ticks else NEVER)
    for r in range(len(stamps)):
        key = codes[r] if len(codes) else 0
        if ticks:
            stamps[r] = survey[key, CLOCK] + 1
        if stamps[r] >= survey[key, CLOCK]:
            survey[key, CLOCK] = stamps[r]
        elif stamps[r] <= survey[key, CLOCK] - windows.shared[SPAN]:
            survey[key, TOO_LATE] += 1
        else:
            survey[key, OUT_OF_ORDER] += 1
            held = windows.times[windows.marks[targets[key], START] : windows.marks[targets[key], STOP]]
            while survey[key, PUSHED] < len(held) and held[-1 - survey[key, PUSHED]] > stamps[r]:
                survey[key, PUSHED] += 1


@kernel
def make_room(windows: Windows, targets: Ints, arrivals: Ints) -> bool:
    """Let window `targets[i]` take `arrivals[i]` more rows, overwriting none. False if the array is full."""
    for key in range(len(targets)):  # noqa: SIM110
        if not _make_room(windows, windows.marks[targets[key]], arrivals[key], False):
            return False
    return True


@kernel
def repack(windows: Windows, source: Windows, capacities: Ints) -> None:
    """Copy every window from `source` into a slab of `capacities` (windows,) rows. The marks start as the source's."""
    for code in range(len(capacities)):
        _relocate(windows, source, windows.marks[code], windows.shared[USED], capacities[code])
        windows.shared[USED] += capacities[code]


@kernel
def sum_windows(cells: Floats2D, squared: Floats2D, work: Floats3D, windows: Windows, targets: Ints) -> None:
    """Sum window `targets[i]` into the packed state `cells[i]`, and under decay `squared[i]`: (n, cell_count)."""
    for key in range(len(targets)):
        _sum_window(windows, windows.marks[targets[key]])
        _select_sum(matrix(work), windows)
        pack(floats(cells), key, matrix(work))
        if windows.half_life:
            pack(floats(squared), key, nth(matrix(work), SQUARED))


@row_kernel
def predict_in_window(
    work: Floats3D, places: Ints, rule: Rule, windows: Windows, code: int, query: Bytes
) -> float:
    """A `Reader`'s kernel. NaN if the window is empty or cannot be fitted; infinity if it needs a stack."""
    marks, shared = windows.marks[code], windows.shared
    if marks[STOP] == marks[START]:
        return np.nan
    if shared[FACTORED] != code:
        if not marks[SLOTS] and marks[STOP] - marks[START] > shared[UNSTACKED]:
            return np.inf
        _sum_window(windows, marks)
        _select_sum(matrix(work), windows)
        shared[FACTORED] = code if refactor(matrix(work), rule) else -1
    return predict_query(matrix(work), places, query) if shared[FACTORED] == code else np.nan


@kernel
def follow_windows(memory: Floats4D, rows: Rows, windows: Windows, targets: Ints, bounds: Ints) -> None:
    """The rolling fit after each row, for rows in any order of time: inserted one by one, and fitted LANES at a time.

    memory: laned work matrices. bounds: (n + 1,), each window's places, of which the first has no row.
    """
    work, first, last = matrix(memory), bounds[0], bounds[-1] - 1
    for s in range(len(targets)):
        marks = windows.marks[targets[s]]
        for r in range(bounds[s], bounds[s + 1]):
            if r > bounds[s]:
                insert_place(windows, marks, rows, r)
            load_window(work, r - first, r == last, windows, marks)
            if r == last or r - first == LANES - 1:
                record(rows, smaller(counting(first), float(last)), work, work, False)
                first = r + 1
