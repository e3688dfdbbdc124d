"""The state of a sliding window, by merges alone: no row is ever subtracted.

The window's rows are split at a pivot. The rows after it are summed as they come. Those before it are summed
backwards from the pivot, with a stack of partial sums to fall back on as the oldest rows leave; when none
remain, the pivot jumps to the newest row. The stack keeps sums at four spacings, so each row is added at most
five times whatever the window's length, and only about four times the length's fourth root are held.
"""

import math
from typing import Any

import numpy as np

from ..compiler.grids import Grid, below, matrix, nth, packed_rows, scratch, size_of, tallies
from ..compiler.jit import Bytes, Floats2D, Floats3D, Ints, helper, kernel, row_kernel
from ..compiler.vectors import as_integer
from .factor import FACTOR_MATRICES, L2, SMALLEST_SQUARES, Rule, factorize, first_underflow
from .track import FACTORED, STALE, load_row, predict_from_factor
from .update import LOG_WEIGHT, add_row, clear, merge, select

# A window's marks: its rows are START..STOP, of which those before SUMMED are in the sums. The stack has
# DEPTH sums, and sum d covers the rows from mark STACK + d to the pivot, which is mark STACK.
START, STOP, LATE, STAGE, SPAN, FAN, SUMMED, DEPTH, STACK = range(9)
# Its matrices: the whole window, one for a row, the sum after the pivot, and then the stack.
ROW, NEWER, OLDER = 1, 2, 3
LEVELS = 4
FIT_MATRICES = 1 + FACTOR_MATRICES


@helper
def _add_stored(out: Grid, state: Grid, row: Grid, rows: Floats2D, index: int) -> None:
    """Rows are stored as (w, y, x...), and states have the target last."""
    size, log_weight = size_of(out), tallies(state)[0, LOG_WEIGHT]
    row[0, 0], row[0, size - 1] = rows[index, 0], rows[index, 1]
    for j in range(1, size - 1):
        row[0, j] = rows[index, j + 1]
    add_row(out, state, row, 1.0)
    tallies(out)[0, LOG_WEIGHT] = log_weight + (0.0 if rows[index, 0] == 1.0 else math.log(rows[index, 0]))


@helper
def _sum_halves(sums: Grid, rows: Floats2D, marks: Ints) -> bool:
    """Bring both halves up to date. False if late rows have crowded the stack, which is then emptied."""
    row, newer, start = nth(sums, ROW), nth(sums, NEWER), marks[START]
    if marks[DEPTH] == 0 or start > marks[STACK]:
        marks[DEPTH], marks[STACK], marks[SUMMED] = 1, marks[STOP], marks[STOP]
        clear(newer)
    for index in range(marks[SUMMED], marks[STOP]):
        _add_stored(newer, newer, row, rows, index)
    marks[SUMMED] = marks[STOP]
    top = marks[DEPTH] - 1
    while marks[STACK + top] < start:
        top -= 1
    while marks[STACK + top] > start:
        end, spacing = marks[STACK + top], 1
        while spacing * marks[FAN] < end - start:
            spacing *= marks[FAN]
        state = nth(sums, OLDER + top)
        top += 1
        if STACK + top == len(marks):
            marks[DEPTH] = 0
            return False
        marks[STACK + top] = end - spacing
        for index in range(end - spacing, end):
            _add_stored(nth(sums, OLDER + top), state, row, rows, index)
            state = nth(sums, OLDER + top)
    marks[DEPTH] = top + 1
    return True


@helper
def _sum_window(sums: Grid, rows: Floats2D, marks: Ints) -> None:
    while not _sum_halves(sums, rows, marks):
        pass
    merge(sums, nth(sums, NEWER), nth(sums, OLDER + marks[DEPTH] - 1))


@helper
def _insert(sums: Grid, rows: Floats2D, times: Ints, marks: Ints, packed: Grid, time: int) -> None:
    """Put a row in its place in time, after any that it ties with. The store must have room."""
    stop = place = marks[STOP]
    if stop > marks[START] and time <= times[stop - 1] - marks[SPAN]:
        marks[LATE] += 1
        return
    while place > marks[START] and times[place - 1] > time:
        times[place] = times[place - 1]
        for j in range(rows.shape[1]):
            rows[place, j] = rows[place - 1, j]
        place -= 1
    times[place] = time
    for j in range(rows.shape[1]):
        rows[place, j] = packed[0, j]
    marks[STOP], marks[STAGE] = stop + 1, STALE
    if marks[DEPTH] and place < marks[SUMMED]:
        marks[SUMMED] += 1
        if place >= marks[STACK]:
            _add_stored(nth(sums, NEWER), nth(sums, NEWER), nth(sums, ROW), rows, place)
        else:
            for d in range(marks[DEPTH]):
                if marks[STACK + d] > place:
                    marks[STACK + d] += 1
                else:
                    _add_stored(nth(sums, OLDER + d), nth(sums, OLDER + d), nth(sums, ROW), rows, place)
    while times[marks[START]] <= times[stop] - marks[SPAN]:
        marks[START] += 1


@row_kernel
def insert_rows(
    sums: Floats3D, rows: Floats2D, times: Ints, marks: Ints, packed: Bytes, stamps: Bytes
) -> bool:
    """Insert packed rows, or none and return false if they do not fit. No stamps means one tick a row."""
    width = rows.shape[1]
    count, given = len(packed) // (8 * width), packed_rows(stamps, 1)
    if marks[STOP] + count > len(rows):
        return False
    for r in range(count):
        time = as_integer(given[r, 0]) if len(stamps) else times[marks[STOP] - 1] + 1 if marks[STOP] else 0
        _insert(matrix(sums), rows, times, marks, below(packed_rows(packed, width), r), time)
    return True


@kernel
def sum_window(sums: Floats3D, rows: Floats2D, marks: Ints) -> None:
    """Leave the window's state in the first matrix."""
    _sum_window(matrix(sums), rows, marks)


@row_kernel
def predict_in_window(
    sums: Floats3D,
    rows: Floats2D,
    marks: Ints,
    work: Floats3D,
    columns: Ints,
    places: Ints,
    rule: Rule,
    query: Bytes,
) -> float:
    """Predict from the window's `columns`, which a packed row has at `places`; NaN on underflow."""
    state, factor = matrix(work), nth(matrix(work), 1)
    if marks[STAGE] == STALE:
        _sum_window(matrix(sums), rows, marks)
        select(state, matrix(sums), columns)
        if first_underflow(state, rule[SMALLEST_SQUARES]):
            return np.nan
        factorize(factor, state, rule, rule[L2])
        marks[STAGE] = FACTORED
    load_row(scratch(state), packed_rows(query, len(query) // 8), places, 0)
    return predict_from_factor(factor, scratch(state))


@kernel
def plan_stretches(
    starts: Floats2D, stretches: Floats2D, times: Ints, first: int, span: int, longest: int
) -> Any:
    """For sorted times, note where each row's window starts, and cut the rows from `first` on into stretches
    (first row, last row) within which no window starts after the stretch does. Returns their number."""
    start, count, begun = 0, 0, first
    for i in range(first, len(times)):
        while times[start] <= times[i] - span:
            start += 1
        starts[i, 0] = start
        if i == first or start > begun or i - begun == longest:
            begun, stretches[count, 0] = i, i
            count += 1
        stretches[count - 1, 1] = i
    return count
