"""Kernels over many states in one array.

cells: (groups, cell_count), a state to a row, laid out by `lanes.pack`. squared_cells: the same with each decay
squared.
table: (rows, width), packed as (w, y, x...). places: (size,), where each column of a state lies in such a row.
work, memory: matrices to work in, the second with LANES states side by side.
"""

import math

import numpy as np

from ..compiler.double_double import high, pair, pair_lane, rounded, running_sum
from ..compiler.grids import floats, gather, matrix, nth, one_lane, packed_rows, prefetch, size_of, tallies
from ..compiler.jit import LANES, Bytes, Floats, Floats2D, Floats3D, Floats4D, Ints, kernel, row_kernel
from ..compiler.vectors import any_lane, as_integer, counting, lane, logarithm, smaller, splat, where
from .decay_kernels import add_faded_row, add_timed_row, age_states, fade
from .factor import HALF_LIFE, Rule
from .lanes import ROWS, SQUARED, Outputs, kept_columns, load_row, pack, refactor, unpack, write_fits
from .tracking import predict_query
from .update import LOG_WEIGHT, add_aged_row, add_row, clear, merge, rows_place, scale, select

_AHEAD = 6  # rows that each lane asks for before it needs them


@kernel
def sum_groups(
    cells: Floats2D,
    memory: Floats4D,
    table: Floats2D,
    places: Ints,
    order: Floats,
    ends: Floats,
    cuts: Floats,
    weighted: bool,
    decays: Floats,
) -> None:
    """Sum the rows `table[order[ends[s]:ends[s + 1]]]` into `cells[s]`, for each group s. None may be empty.

    order: (rows,), sorted by group. ends: (groups + 1,). cuts: (LANES + 1,); lane i takes the groups from `cuts[i]`
    up to `cuts[i + 1]`. decays: (rows,), which multiply each row's weight and count; or empty.
    """
    state, rows, out = matrix(memory), floats(table), floats(cells)
    row, size, sorted_rows = nth(state, 1), size_of(state), packed_rows(order, 1)
    bounds, last = packed_rows(ends, 1), len(ends) - 1.0
    segments = gather(packed_rows(cuts, 1), counting(0), 0)
    at, end = gather(bounds, segments, 0), gather(bounds, smaller(segments + 1.0, last), 0)
    stop = gather(bounds, gather(packed_rows(cuts, 1), counting(1), 0), 0)
    clear(state)
    while any_lane(at < stop):
        active = at < stop
        ahead = gather(sorted_rows, smaller(at + _AHEAD, len(order) - 1.0), 0)
        for i in range(LANES):
            wanted = table.ctypes.data + table.strides[0] * int(lane(ahead, i))
            prefetch(wanted)
            prefetch(wanted + 8 * (size - 1))
        index = gather(sorted_rows, smaller(at, len(order) - 1.0), 0)
        load_row(row, rows, index, places)
        count = where(active, gather(packed_rows(decays, 1), index, 0) if len(decays) else splat(1.0), 0.0)
        add_aged_row(state, state, row, count)
        if weighted:
            tallies(state)[0, LOG_WEIGHT] += logarithm(where(active, high(row[0, 0]), 1.0))
        at += 1.0
        finished = active & (at >= end)
        if not any_lane(finished):
            continue
        for i in range(LANES):
            if lane(finished, i):
                pack(out, int(lane(segments, i)), one_lane(state, i))
        segments += where(finished, 1.0, 0.0)
        end = gather(bounds, smaller(segments + 1.0, last), 0)
        for i in range(size + 2):
            for j in range(*kept_columns(state, i)):
                state[i, j] = where(finished, 0.0, state[i, j])


@kernel
def merge_groups(cells: Floats2D, work: Floats3D, targets: Ints, added: Floats2D) -> None:
    """cells[targets[s]] += added[s]. targets: (n,). added: (n, cell_count)."""
    ours, theirs = matrix(work), nth(matrix(work), 1)
    rows = rows_place(size_of(ours))  # a state that has faded to no weight still has rows
    for s in range(len(targets)):
        if not (cells[targets[s], 0] or cells[targets[s], rows]):
            for at in range(cells.shape[1]):
                cells[targets[s], at] = added[s, at]
        elif added[s, 0] or added[s, rows]:
            unpack(ours, floats(cells), targets[s])
            unpack(theirs, floats(added), s)
            merge(ours, ours, theirs)
            pack(floats(cells), targets[s], ours)


@kernel
def age_groups(cells: Floats2D, work: Floats3D, targets: Ints, halvings: Floats) -> None:
    """Multiply the weights of `cells[targets[s]]` by 2^−halvings[s]. targets, halvings: (n,)."""
    state = matrix(work)
    for s in range(len(targets)):
        if halvings[s] and cells[targets[s], 0]:
            unpack(state, floats(cells), targets[s])
            scale(state, state, pair_lane(fade(halvings[s]), 0))
            pack(floats(cells), targets[s], state)


@kernel
def add_to_each(
    cells: Floats2D,
    squared_cells: Floats2D,
    memory: Floats4D,
    table: Floats2D,
    places: Ints,
    targets: Floats,
    steps: Floats2D,
) -> None:
    """cells[targets[r]] += table[r], for a tick: no group has two rows.

    targets: (rows,). steps: (rows, 2), the half-lives that pass before each row, and its age; or empty without decay.
    """
    state = matrix(memory)
    squared, row = nth(state, SQUARED), nth(state, ROWS)
    for first in range(0, len(table), LANES):
        rows = smaller(counting(first), len(table) - 1.0)
        groups = gather(packed_rows(targets, 1), rows, 0)
        load_row(row, floats(table), rows, places)
        unpack(state, floats(cells), groups)
        if len(steps):
            unpack(squared, floats(squared_cells), groups)
            age_states(state, squared, fade(gather(floats(steps), rows, 0)))
            add_faded_row(state, squared, row, rounded(fade(gather(floats(steps), rows, 1))))
        else:
            add_row(state, state, row, splat(1.0))
            tallies(state)[0, LOG_WEIGHT] += logarithm(high(row[0, 0]))
        for i in range(min(LANES, len(table) - first)):
            pack(floats(cells), int(targets[first + i]), one_lane(state, i))
            if len(steps):
                pack(floats(squared_cells), int(targets[first + i]), one_lane(squared, i))


@row_kernel
def add_to_group(
    work: Floats3D, places: Ints, cells: Floats2D, total: Floats3D, group: int, packed: Bytes
) -> None:
    """Add one row, as the bytes of (w, y, x...), to `cells[group]` and to `total`, the matrix of all groups."""
    state, row = matrix(work), nth(matrix(work), ROWS)
    load_row(row, packed_rows(packed, 1), 0, places)
    unpack(state, floats(cells), group)
    for target in (state, matrix(total)):
        add_row(target, target, row, 1.0)
        if high(row[0, 0]) != 1.0:
            tallies(target)[0, LOG_WEIGHT] += math.log(high(row[0, 0]))
    pack(floats(cells), group, state)


@row_kernel
def add_to_fading_group(
    work: Floats3D,
    places: Ints,
    cells: Floats2D,
    squared_cells: Floats2D,
    clocks: Ints,
    half_life: float,
    group: int,
    packed: Bytes,
) -> None:
    """Add one row, as the bytes of (w, y, x...) after any time, to a decayed group. clocks: (groups,), updated."""
    state, squared, row = matrix(work), nth(matrix(work), SQUARED), nth(matrix(work), ROWS)
    values, stamped = packed_rows(packed, 1), len(packed) // 8 - len(places)
    time = as_integer(values[0, 0]) if stamped else clocks[group] + 1
    load_row(row, values, stamped, places)
    unpack(state, floats(cells), group)
    unpack(squared, floats(squared_cells), group)
    add_timed_row(state, squared, row, clocks[group], time, half_life)
    clocks[group] = max(clocks[group], time)
    pack(floats(cells), group, state)
    pack(floats(squared_cells), group, squared)


@row_kernel
def predict_in_group(
    work: Floats3D,
    places: Ints,
    rule: Rule,
    columns: Ints,
    whole: Floats3D,
    cells: Floats2D,
    squared_cells: Floats2D,
    total: Floats3D,
    has_total: Ints,
    group: int,
    query: Bytes,
) -> float:
    """Predict from a group's `columns`; NaN if it cannot be fitted. Without decay, the total stands in for a group
    that is -1 or has no rows; infinity says that there is none yet."""
    if group >= 0 and cells[group, 0]:
        for power in range(2 if rule[HALF_LIFE] else 1):
            unpack(matrix(whole), floats(squared_cells if power else cells), group)
            select(nth(matrix(work), power), matrix(whole), columns)
    elif has_total[0]:
        select(matrix(work), matrix(total), columns)
        has_total[0] %= 2  # a total that is not kept up to date serves once
    else:
        return np.inf
    return predict_query(matrix(work), places, query) if refactor(matrix(work), rule) else np.nan


@kernel
def fit_groups(memory: Floats4D, cells: Floats2D, squared_cells: Floats2D, rule: Rule, out: Outputs) -> None:
    """Fit every state, and write its coefficients and other figures in its row of the tables `out`."""
    state = matrix(memory)
    for first in range(0, len(cells), LANES):
        groups = smaller(counting(first), len(cells) - 1.0)
        unpack(state, floats(cells), groups)
        if rule[HALF_LIFE]:
            unpack(nth(state, SQUARED), floats(squared_cells), groups)
        write_fits(out, groups, state, state, rule)


@kernel
def predict_by_group(out: Floats, features: Floats2D, groups: Ints, exact: Floats2D) -> None:
    """out[r] = β·(1, features[r]) with the β of group `groups[r]`; left as it is where that is -1.

    out, groups: (rows,). features: (rows, k). exact: (groups, 2k + 2), each coefficient's high and low parts.
    """
    for r in range(len(out)):
        if groups[r] >= 0:
            total = pair(exact[groups[r], 0], exact[groups[r], 1])
            for j in range(features.shape[1]):
                slope = pair(exact[groups[r], 2 * j + 2], exact[groups[r], 2 * j + 3])
                total = running_sum(total, slope * features[r, j])
            out[r] = rounded(total)
