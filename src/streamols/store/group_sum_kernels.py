"""Kernels that sum a batch's groups with no sort: by the scatter, or for a few wide groups by a block for each.

A group's line holds the sums of w·d·d' for d = (1, x, y) less the group's origin, as the upper triangle by rows.
Then come the magnitudes of x and y; and where the rows differ in weight, their number, count and log weight.
"""

from typing import Any

import numpy as np

from ..compiler.double_double import exact_sum, high, low, pair, rounded
from ..compiler.grids import (
    Grid,
    address_of,
    below,
    floats,
    gather,
    gather_lanes,
    highs,
    integer_at,
    magnitudes,
    matrix,
    nth,
    one_lane,
    paired,
    prefetch,
    size_of,
    spans,
    tallies,
)
from ..compiler.jit import LANES, Floats2D, Floats3D, Floats4D, Ints, Ints2D, helper, kernel
from ..compiler.vectors import (
    any_lane,
    biased_exponent,
    counting,
    fma,
    logarithm,
    smaller,
    splat,
    sqrt,
    where,
)
from ..core.accumulate import LISTED, NEGLIGIBLE, SPARE_AHEAD, centre, fold, list_ahead, nothing_ahead
from ..core.decay_kernels import fade
from ..core.lanes import pack
from ..core.scatter import AHEAD, SETTLING, fetch_line, scatter_rows, settle, settling_row
from ..core.update import COUNT, LOG_WEIGHT
from ..data.blocks import BLOCK, REFUSED, load_block, screen

_NONZERO = 2.0**52  # above any sum of exponents, so that one pair holds that sum and the count exactly
_ROUNDER = 2.0**52
_ROWS, _COUNT, _LOG_WEIGHT = range(3)
# The rule for rank takes the sums' error to be relative to a column's norm. The origin's distance from the mean may
# add this many times its square; but less past so many rows, as the error grows with the root of their number.
_FAR_ORIGIN, _FEW_ROWS = 2.0**8, 2.0**11


def term_count(size: int, uneven: bool) -> int:
    return size * (size + 1) // 2 + size - 1 + 3 * uneven


@kernel
def advance_clocks(clocks: Ints, stamps: Ints, codes: Ints, ticks: bool) -> None:
    """Set each group's clock to its latest row's time.

    clocks: (groups,). codes: (rows,). stamps: (rows,), the times; with `ticks` filled here, one after the group's
    clock.
    """
    for r in range(len(codes)):
        code = np.uint64(codes[r])
        if ticks:
            stamps[r] = clocks[code] + 1
        clocks[code] = max(clocks[code], stamps[r])


@helper
def _list_codes(block_codes: Ints, codes: Ints, kept: Ints, rows: int, loaded: int, spare: int) -> None:
    """The codes of a block's rows, and then that of the spare line."""
    whole = rows & -LANES if rows == loaded else 0
    for r in range(0, whole, LANES):
        spans(floats(block_codes))[0, r] = spans(floats(codes))[0, r]
    for r in range(whole, rows):
        block_codes[r] = integer_at(codes, r if rows == loaded else integer_at(kept, r))
    for r in range(rows, rows + SETTLING + AHEAD):
        block_codes[r] = spare


@helper
def _choose_origins(origins: Grid, block_codes: Ints, block: Grid, first: int, j: int) -> None:
    """Give column j of each of LANES rows' groups an origin, if it has none: the row's own value."""
    for r in range(first, first + LANES):
        if np.isnan(origins[block_codes[r], j]):
            origins[block_codes[r], j] = block[j, r]


@kernel
def scatter_groups(
    recent_lines: Floats3D,
    settled_lines: Floats3D,
    origins: Floats2D,
    work: Floats3D,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    missing: Ints,
    codes: Ints,
    clocks: Ints,
    stamps: Ints,
    half_life: float,
    power: int,
) -> int:
    """Add each row's weighted products, about its group's origin, to the group's sums. Returns REFUSED or 0.

    recent_lines, settled_lines: (groups + 1, 2, terms), the two tables of `scatter`; the last line takes the padding.
    origins: (groups + 1, size); a NaN becomes the group's first value. table, length, memory, missing: as in
    `accumulate`.
    codes, stamps: (rows,). clocks: (groups + 1,). With a `power`, each weight is multiplied by that power of its decay.
    """
    block, size, gaps = floats(memory), origins.shape[1], spans(paired(floats(work)))
    recent, settled = paired(floats(recent_lines)), paired(floats(settled_lines))
    terms, weights = below(gaps, size), size if len(table) == size else 0
    tallied, ages = below(terms, size * (size + 1) // 2 - 1), below(block, size + 1)
    kept, block_codes = np.empty(BLOCK, np.int64), np.empty(BLOCK + SETTLING + AHEAD, np.int64)
    ahead, settling = np.empty(len(table) + SPARE_AHEAD, np.int64), 0
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        list_ahead(ahead, table, start + loaded)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        _list_codes(block_codes, codes[start:], kept, rows, loaded, len(origins) - 1)
        for r in range(rows if power else 0):
            stamp = integer_at(stamps, start + (r if rows == loaded else integer_at(kept, r)))
            ages[0, r] = integer_at(clocks, integer_at(block_codes, r)) - stamp
        for r in range(0, rows, LANES):
            for j in range(len(table)):
                prefetch(integer_at(ahead, LISTED + j) + 8 * r)
            prefetch(codes.ctypes.data + 8 * (start + BLOCK + r))
            decay = splat(1.0)
            if power:
                decay = rounded(fade(where(spans(block)[0, r] > 0.0, spans(ages)[0, r], 0.0) / half_life))
                decay *= decay if power > 1 else splat(1.0)
            terms[0, 0] = weight = spans(block)[weights, r] * decay
            for j in range(1, size):
                value, origin = spans(block)[j, r], gather_lanes(floats(origins), block_codes, r, j)
                if any_lane(~(origin <= origin)):
                    _choose_origins(floats(origins), block_codes, block, r, j)
                    origin = gather_lanes(floats(origins), block_codes, r, j)
                gaps[j, 0] = gap = exact_sum(value, -origin)
                terms[j, 0] = gap * weight
                tallied[j, 0] = pair(where(abs(value) > 0.0, _NONZERO, 0.0), biased_exponent(value))
            at = size
            for i in range(1, size):
                for j in range(i, size):
                    terms[at, 0] = terms[i, 0] * gaps[j, 0]
                    at += 1
            if weights or power:
                tallied[size + _ROWS, 0], tallied[size + _COUNT, 0] = 1.0, decay
                tallied[size + _LOG_WEIGHT, 0] = splat(0.0) if power else logarithm(weight)
            for i in range(LANES):
                prefetch(address_of(below(floats(origins), integer_at(block_codes, r + i + AHEAD))) + 8)
            scatter_rows(recent, block_codes, r, terms)
            if r % SETTLING == 0:
                settle(settled, recent, settling)
                settling = integer_at(block_codes, r + settling_row(start + r))
                fetch_line(settled, settling)
    return 0


@helper
def _total(recent: Grid, settled: Grid, groups: Any, term: int) -> Any:
    return gather(settled, groups, term) + gather(recent, groups, term)


@kernel
def centre_groups(
    cells: Floats2D,
    memory: Floats4D,
    recent_lines: Floats3D,
    settled_lines: Floats3D,
    origins: Floats2D,
    uneven: bool,
) -> bool:
    """Turn the sums of `scatter_groups` into states, and say whether all kept their digits.

    cells: (groups, cell_count), filled here. memory: a laned matrix. uneven: whether the rows had weights or decay.
    """
    state, accurate = matrix(memory), True
    size, recent, settled = size_of(state), paired(floats(recent_lines)), paired(floats(settled_lines))
    for first in range(0, len(cells), LANES):
        groups, at = smaller(counting(first), len(cells) - 1.0), 0
        for i in range(size):
            for j in range(i, size):
                state[i, j] = _total(recent, settled, groups, at)
                at += 1
        weight = high(state[0, 0])
        for j in range(1, size):
            both = _total(recent, settled, groups, at + j - 1)
            nonzero = (high(both) / _NONZERO + _ROUNDER) - _ROUNDER
            magnitudes(state)[0, j] = pair(fma(-nonzero, _NONZERO, high(both)) + low(both), nonzero)
            highs(tallies(state))[0, j] = where(weight > 0.0, gather(floats(origins), groups, j), 0.0)
        kept, at = centre(state), at + size - 1
        rows = high(_total(recent, settled, groups, (at + _ROWS) * uneven))
        farthest = 1.0 + _FAR_ORIGIN / sqrt(1.0 + rows / _FEW_ROWS)
        for j in range(1, size):
            mean, origin = high(state[0, j]), highs(tallies(state))[0, j]
            squares = high(state[j, j]) + weight * mean * mean
            kept &= weight * (mean - origin) * (mean - origin) <= farthest * squares + NEGLIGIBLE
        accurate &= not any_lane(~kept)
        magnitudes(state)[0, 0] = pair(0.0, rows)
        tallies(state)[0, COUNT] = _total(recent, settled, groups, (at + _COUNT) * uneven)
        tallies(state)[0, LOG_WEIGHT] = _total(recent, settled, groups, (at + _LOG_WEIGHT) * uneven) * (
            1.0 * uneven
        )
        for i in range(min(LANES, len(cells) - first)):
            pack(floats(cells), first + i, one_lane(state, i))
    return accurate


@kernel
def deal_and_fold(
    states: Floats3D,
    blocks: Floats3D,
    waiting: Ints,
    table: Ints2D,
    codes: Ints,
    memory: Floats2D,
    missing: Ints,
) -> int:
    """Copy each row to its group's block, and sum a block into the group's state when it is full. Returns REFUSED or 0.

    states: a matrix for each group, and one to work in. blocks: (groups, ...), a `scratch_block` each.
    waiting: (groups,), the rows in each block. codes: (rows,); if empty, every block is summed.
    table, memory, missing: as in `accumulate`.
    """
    source, group_blocks, count, size = floats(memory), floats(blocks), len(blocks), size_of(matrix(states))
    columns, height, stride = len(table), blocks.shape[1], blocks.shape[2]
    weights, gram = size if columns == size else 0, nth(matrix(states), count)
    kept, places = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    coming, ahead = np.empty(count, np.int64), np.empty(columns + SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for start in range(0, max(len(codes), 1), BLOCK):
        loaded = min(BLOCK, len(codes) - start)
        load_block(source, table, start, loaded, len(codes))
        rows = screen(source, columns, weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        coming[:] = 0 if loaded else BLOCK
        for r in range(rows):
            places[r] = group = codes[start + (r if rows == loaded else kept[r])]
            coming[group] += 1
        list_ahead(ahead, table, start + loaded)
        for group in range(count):
            if waiting[group] + coming[group] > BLOCK:
                group_block = below(group_blocks, group * height)
                screen(group_block, columns, weights, waiting[group], missing, kept)
                fold(nth(matrix(states), group), gram, group_block, waiting[group], weights > 0, ahead)
                waiting[group] = 0
        for r in range(rows):
            group = places[r]
            places[r] = group * height * stride + waiting[group]
            waiting[group] += 1
        for j in range(1, columns + 1):
            for r in range(rows):
                group_blocks[j, places[r]] = source[j, r]
    return 0
