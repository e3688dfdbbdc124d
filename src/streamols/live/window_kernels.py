"""Sliding windows, by merges alone: no row is ever subtracted.

Each window keeps its rows, in order of time, in a slab of one shared array. They are split at a pivot. The rows
after it are summed as they come. Those before it are summed backwards from the pivot, with a stack of partial
sums to fall back on as the oldest rows leave; when none remain, the pivot jumps to the newest row. The stack keeps
sums at four spacings, so each row is added at most five times whatever the window's length, and only about four
times the length's fourth root are held. A window of a few rows has no stack, and is summed afresh.

Under a half-life each sum is two matrices: the state, and the state whose weights have the square of the decay.

slabs: the rows (capacity, width) as (w, y, x...), their times (capacity,), the marks (windows, MARKS), and shared
counts.
stacks: the partial sums as a stack of matrices, the first row that each covers, and the half-life or 0.
spare: SPARE_MATRICES to work in. targets: (n,), windows' numbers. columns: (size,), the columns to fit.
"""

import math
from typing import Annotated, Any

import numpy as np
from numba import types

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
    helper,
    inlined,
    kernel,
    row_kernel,
)
from ..compiler.vectors import as_integer, counting, smaller
from ..core.decay_kernels import NEVER, decay_over
from ..core.factor import Rule
from ..core.lanes import SQUARED, Outputs, pack, tables_of
from ..core.tracking import predict_query, refactor
from ..core.update import LOG_WEIGHT, add_row, clear, merge, scale, select
from ..store.walk_kernels import record

# A window's marks. Its slab is BEGIN..END, and its rows START..STOP, of which those before SUMMED are in the sums.
# It has SLOTS sums from number SUMS on: that of the newer rows as of NEWER_AT, and then a stack of DEPTH as of
# PIVOT_AT. Sum d of the stack covers the rows from `edges[SUMS + 1 + d]` to the pivot, which is the first edge.
BEGIN, END, START, STOP, LATE, DEPTH, SUMMED, SUMS, SLOTS, FAN, NEWER_AT, PIVOT_AT = range(12)
MARKS = 12
LEVELS = 4
# What all the windows share: the rows of the array in use, the span, the least room to leave in a slab, the most
# rows that a window may have without a stack, and which window the work area has factored, or -1.
USED, SPAN, SLACK, UNSTACKED, FACTORED = range(5)
# The slabs: rows as (w, y, x...), their times, the marks and what is shared. The stacks: sums, edges, half-life.
Slabs = Annotated[
    tuple[np.ndarray, ...],
    types.Tuple((types.float64[:, ::1], types.int64[::1], types.int64[:, ::1], types.int64[::1])),
]
Stacks = Annotated[
    tuple[np.ndarray, np.ndarray, float],
    types.Tuple((types.float64[:, :, ::1], types.int64[::1], types.float64)),
]
ROW = 2  # a thread's spare matrices are the window's sum, its square, and a row
SPARE_MATRICES = 3
CLOCK, ARRIVALS, OUT_OF_ORDER, EARLIEST, TOO_LATE = range(5)  # of a survey of new rows, for each window


@inlined
def _sum_at(stacks: Stacks, slot: int) -> Grid:
    return nth(matrix(stacks[0]), slot * (2 if stacks[2] else 1))


@inlined
def _add_stored(
    out: Grid, state: Grid, row: Grid, slabs: Slabs, index: int, now: int, half_life: float
) -> None:
    """out = state + a stored row, as of `now`. Rows are stored as (w, y, x...), and states have the target last."""
    rows, size, log_weight = floats(slabs[0]), size_of(out), tallies(state)[0, LOG_WEIGHT]
    weight, count = rows[index, 0], exact(1.0)
    row[0, 0], row[0, size - 1] = weight, rows[index, 1]
    for j in range(1, size - 1):
        row[0, j] = rows[index, j + 1]
    if half_life:
        count = decay_over(now - slabs[1][index], half_life)
        row[0, 0] = count * count * weight
        add_row(nth(out, 1), nth(state, 1), row, count * count)
        row[0, 0] = count * weight
    add_row(out, state, row, count)
    tallies(out)[0, LOG_WEIGHT] = log_weight + (0.0 if weight == 1.0 else math.log(weight))


@helper
def _clear_sum(total: Grid, half_life: float) -> None:
    for power in range(2 if half_life else 1):
        clear(nth(total, power))


@helper
def _age_sum(out: Grid, total: Grid, elapsed: int, half_life: float) -> None:
    decay = decay_over(elapsed, half_life)
    scale(out, total, decay)
    scale(nth(out, 1), nth(total, 1), decay * decay)


@inlined
def _sum_halves(row: Grid, slabs: Slabs, stacks: Stacks, marks: Ints, now: int) -> bool:
    """Bring both halves up to date. False if late rows have crowded the stack, which is then emptied."""
    edges, half_life, start = stacks[1], stacks[2], marks[START]
    newer, pivot = _sum_at(stacks, marks[SUMS]), marks[SUMS] + 1
    if marks[DEPTH] == 0 or start > edges[pivot]:
        marks[DEPTH], edges[pivot], marks[SUMMED], marks[PIVOT_AT] = 1, marks[STOP], marks[STOP], now
        _clear_sum(newer, half_life)
        _clear_sum(_sum_at(stacks, pivot), half_life)
    elif half_life:
        _age_sum(newer, newer, now - marks[NEWER_AT], half_life)
    for index in range(marks[SUMMED], marks[STOP]):
        _add_stored(newer, newer, row, slabs, index, now, half_life)
    marks[SUMMED], marks[NEWER_AT] = marks[STOP], now
    top = pivot + marks[DEPTH] - 1
    while edges[top] < start:
        top -= 1
    while edges[top] > start:
        end, spacing, state = edges[top], 1, _sum_at(stacks, top)
        while spacing * marks[FAN] < end - start:
            spacing *= marks[FAN]
        top += 1
        if top == marks[SUMS] + marks[SLOTS]:
            marks[DEPTH] = 0
            return False
        edges[top] = end - spacing
        for index in range(end - spacing, end):
            _add_stored(_sum_at(stacks, top), state, row, slabs, index, marks[PIVOT_AT], half_life)
            state = _sum_at(stacks, top)
    marks[DEPTH] = top - pivot + 1
    return True


@inlined
def _clock(slabs: Slabs, marks: Ints) -> int:
    return slabs[1][marks[STOP] - 1] if marks[STOP] > marks[START] else NEVER


@inlined
def _sum_window(spare: Grid, slabs: Slabs, stacks: Stacks, marks: Ints) -> None:
    """Leave the window's sum in the first of the spare matrices."""
    half_life, row, now = stacks[2], nth(spare, ROW), _clock(slabs, marks)
    if not marks[SLOTS]:
        _clear_sum(spare, half_life)
        for index in range(marks[START], marks[STOP]):
            _add_stored(spare, spare, row, slabs, index, now, half_life)
        return
    while not _sum_halves(row, slabs, stacks, marks, now):
        pass
    newer, older = _sum_at(stacks, marks[SUMS]), _sum_at(stacks, marks[SUMS] + marks[DEPTH])
    if half_life:
        _age_sum(spare, older, now - marks[PIVOT_AT], half_life)
        older = spare
        merge(nth(spare, 1), nth(spare, 1), nth(newer, 1))
    merge(spare, older, newer)


@inlined
def _select_sum(out: Grid, squared: Grid, spare: Grid, columns: Ints, half_life: float) -> None:
    select(out, spare, columns)
    if half_life:
        select(squared, nth(spare, 1), columns)


@inlined
def _move_row(slabs: Slabs, place: int, source: Slabs, origin: int) -> None:
    slabs[1][place] = source[1][origin]
    for j in range(slabs[0].shape[1]):
        slabs[0][place, j] = source[0][origin, j]


@helper
def _relocate(slabs: Slabs, source: Slabs, marks: Ints, begin: int, capacity: int) -> None:
    """Move a window's rows from `source` to the slab that starts at `begin`. Its partial sums are dropped."""
    held = marks[STOP] - marks[START]
    for r in range(held):
        _move_row(slabs, begin + r, source, marks[START] + r)
    if capacity > marks[FAN] ** LEVELS:
        marks[SLOTS] = 0
    marks[BEGIN], marks[END], marks[START], marks[STOP], marks[DEPTH] = (
        begin,
        begin + capacity,
        begin,
        begin + held,
        0,
    )


@helper
def capacity_for(held: Any, arrivals: Any, slack: int) -> Any:
    return held + np.maximum(np.maximum(arrivals, held // 2), slack)


@inlined
def _make_room(slabs: Slabs, marks: Ints, arrivals: int, in_place: bool) -> bool:
    """Let a slab take more rows; false if the array is full. Unless `in_place`, no stored row is overwritten."""
    if marks[STOP] + arrivals <= marks[END]:
        return True
    shared, held = slabs[3], marks[STOP] - marks[START]
    capacity, present = capacity_for(held, arrivals, shared[SLACK]), marks[END] - marks[BEGIN]
    if in_place and held + max(arrivals, held // 4) <= present <= 2 * capacity:
        _relocate(slabs, slabs, marks, marks[BEGIN], present)
    elif shared[USED] + capacity <= len(slabs[1]):
        _relocate(slabs, slabs, marks, shared[USED], capacity)
        shared[USED] += capacity
    else:
        return False
    return True


@inlined
def _insert(row: Grid, slabs: Slabs, stacks: Stacks, marks: Ints, packed: Grid, time: int) -> None:
    """Put a row in its place in time, after any that it ties with. The slab must have room."""
    rows, times, span, edges, half_life = slabs[0], slabs[1], slabs[3][SPAN], stacks[1], stacks[2]
    stop = place = marks[STOP]
    if time <= _clock(slabs, marks) - span:
        marks[LATE] += 1
        return
    while place > marks[START] and times[place - 1] > time:
        _move_row(slabs, place, slabs, place - 1)
        place -= 1
    times[place] = time
    for j in range(rows.shape[1]):
        rows[place, j] = packed[0, j]
    marks[STOP] = stop + 1
    if marks[DEPTH] and place < marks[SUMMED]:
        marks[SUMMED] += 1
        is_newer, pivot = place >= edges[marks[SUMS] + 1], marks[SUMS] + 1
        for slot in range(pivot - is_newer, pivot if is_newer else pivot + marks[DEPTH]):
            if not is_newer and edges[slot] > place:
                edges[slot] += 1
            else:
                total, now = _sum_at(stacks, slot), marks[NEWER_AT if is_newer else PIVOT_AT]
                _add_stored(total, total, row, slabs, place, now, half_life)
    while times[marks[START]] <= times[stop] - span:
        marks[START] += 1


@inlined
def _next_tick(slabs: Slabs, marks: Ints) -> int:
    return max(_clock(slabs, marks), 0) + 1


@row_kernel
def insert_row(spare: Floats3D, slabs: Slabs, stacks: Stacks, code: int, packed: Bytes) -> bool:
    """Insert a packed row, which may start with its time. False, with nothing done, if the array is full."""
    marks, width = slabs[2][code], slabs[0].shape[1]
    if not _make_room(slabs, marks, 1, True):
        return False
    values, stamped = packed_rows(packed, 1), len(packed) // 8 - width
    time = as_integer(values[0, 0]) if stamped else _next_tick(slabs, marks)
    _insert(nth(matrix(spare), ROW), slabs, stacks, marks, below(values, stamped), time)
    slabs[3][FACTORED] = -1
    return True


@kernel
def survey_rows(survey: Ints2D, stamps: Ints, ticks: bool, slabs: Slabs, targets: Ints, codes: Ints) -> None:
    """Count, for each window, the new rows that are coming: in all, out of order, and too late.

    survey: (n, 5), of zeros; filled here. codes: (rows,), each row's place in `targets`, or empty for one window.
    stamps: (rows,), their times; with `ticks` filled here, by counting on from the window's clock.
    """
    for key in range(len(targets)):
        clock = _clock(slabs, slabs[2][targets[key]])
        survey[key, CLOCK], survey[key, EARLIEST] = max(clock, 0) if ticks else clock, -NEVER
    for r in range(len(stamps)):
        entry = survey[codes[r] if len(codes) else 0]
        if ticks:
            stamps[r] = entry[CLOCK] + 1
        if stamps[r] <= entry[CLOCK] - slabs[3][SPAN]:
            entry[TOO_LATE] += 1
        elif stamps[r] < entry[CLOCK]:
            entry[OUT_OF_ORDER] += 1
            entry[EARLIEST] = min(entry[EARLIEST], stamps[r])
        entry[CLOCK] = max(entry[CLOCK], stamps[r])
        entry[ARRIVALS] += 1


@kernel
def make_room(slabs: Slabs, targets: Ints, arrivals: Ints) -> bool:
    """Let window `targets[i]` take `arrivals[i]` more rows, with no stored row overwritten. False if the array is
    full."""
    for key in range(len(targets)):  # noqa: SIM110
        if not _make_room(slabs, slabs[2][targets[key]], arrivals[key], False):
            return False
    return True


@kernel
def repack(slabs: Slabs, source: Slabs, capacities: Ints) -> None:
    """Copy every window from `source` into a slab of `capacities` (windows,) rows. The marks start as the source's."""
    for code in range(len(capacities)):
        _relocate(slabs, source, slabs[2][code], slabs[3][USED], capacities[code])
        slabs[3][USED] += capacities[code]


@kernel
def insert_rows(
    spare: Floats3D, slabs: Slabs, stacks: Stacks, owners: Ints, rows: Floats2D, stamps: Ints
) -> None:
    """Insert each of `rows` (rows, width) in its window, in order of time. owners, stamps: (rows,), window and time."""
    for r in range(len(rows)):
        _insert(
            nth(matrix(spare), ROW), slabs, stacks, slabs[2][owners[r]], below(floats(rows), r), stamps[r]
        )


@kernel
def find_later(places: Ints, slabs: Slabs, targets: Ints, times: Ints) -> None:
    """places[i] = the first stored row of window `targets[i]` that is later than `times[i]`. All are (n,)."""
    for key in range(len(targets)):
        marks = slabs[2][targets[key]]
        places[key] = marks[STOP]
        while places[key] > marks[START] and slabs[1][places[key] - 1] > times[key]:
            places[key] -= 1


@kernel
def sum_windows(
    cells: Floats2D,
    squared_cells: Floats2D,
    targets: Ints,
    work: Floats3D,
    columns: Ints,
    spare: Floats3D,
    slabs: Slabs,
    stacks: Stacks,
) -> None:
    """Sum window `targets[i]` into the packed state `cells[i]`, and under decay `squared_cells[i]`: (n, cell_count)."""
    state, squared = matrix(work), nth(matrix(work), SQUARED)
    for key in range(len(targets)):
        _sum_window(matrix(spare), slabs, stacks, slabs[2][targets[key]])
        _select_sum(state, squared, matrix(spare), columns, stacks[2])
        pack(floats(cells), key, state)
        if stacks[2]:
            pack(floats(squared_cells), key, squared)


@row_kernel
def predict_in_window(
    work: Floats3D,
    places: Ints,
    rule: Rule,
    columns: Ints,
    spare: Floats3D,
    slabs: Slabs,
    stacks: Stacks,
    code: int,
    query: Bytes,
) -> float:
    """Predict from a window's `columns`. NaN if it is empty or cannot be fitted; infinity if it needs a stack."""
    state, marks, shared = matrix(work), slabs[2][code], slabs[3]
    if marks[STOP] == marks[START]:
        return np.nan
    if shared[FACTORED] != code:
        if not marks[SLOTS] and marks[STOP] - marks[START] > shared[UNSTACKED]:
            return np.inf
        shared[FACTORED] = -1
        _sum_window(matrix(spare), slabs, stacks, marks)
        _select_sum(state, nth(state, SQUARED), matrix(spare), columns, stacks[2])
        if not refactor(state, rule):
            return np.nan
        shared[FACTORED] = code
    return predict_query(state, places, query)


@kernel
def follow_windows(
    memory: Floats4D,
    spare: Floats3D,
    targets: Ints,
    bounds: Ints,
    slabs: Slabs,
    stacks: Stacks,
    columns: Ints,
    stamps: Ints,
    table: Floats2D,
    places: Ints,
    rule: Rule,
    out: Outputs,
) -> None:
    """The rolling fit after each row, for rows in any order of time: inserted one by one, and fitted LANES at a time.

    table: (rows, width). stamps: (rows,). bounds: (n + 1,), each window's rows, of which the first only holds a place.
    memory, places, out: as in `walk_on`.
    """
    work, row = matrix(memory), nth(matrix(spare), ROW)
    first, last = bounds[0], bounds[-1] - 1
    for s in range(len(targets)):
        marks = slabs[2][targets[s]]
        for r in range(bounds[s], bounds[s + 1]):
            if r > bounds[s]:
                _insert(row, slabs, stacks, marks, below(floats(table), r), stamps[r])
            _sum_window(matrix(spare), slabs, stacks, marks)
            for lane in range(
                r - first, LANES if r == last else r - first + 1
            ):  # spare lanes repeat the last
                state, squared = one_lane(work, lane), one_lane(nth(work, SQUARED), lane)
                _select_sum(state, squared, matrix(spare), columns, stacks[2])
            if r == last or r - first == LANES - 1:
                index = smaller(counting(first), float(last))
                following = smaller(index + 1.0, len(table) - 1.0)
                record(tables_of(out), index, work, work, floats(table), following, places, rule)
                first = r + 1
