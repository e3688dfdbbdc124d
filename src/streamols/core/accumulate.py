"""Add blocks of rows to a state: shift each block, sum its products to about 30 digits, centre them, and merge.

Each running total starts at an anchor well above all its partial sums. Two successive totals then differ
exactly, so a second fused multiply-add recovers all that the first one rounded away.

A block has a row of memory for each column of the data (see `blocks`). docs/numerics.md gives the four steps.
"""

import math
from typing import Any

import numpy as np

from ..compiler.double_double import DoubleDouble, exact_product, exact_sum, high, pair, pair_lane
from ..compiler.grids import (
    Grid,
    below,
    floats,
    highs,
    magnitudes,
    matrix,
    paired,
    prefetch,
    scratch,
    size_of,
    span_range,
    spans,
    tallies,
)
from ..compiler.jit import LANES, Floats2D, Floats3D, Ints, Ints2D, helper, inlined, kernel
from ..compiler.macros import macro
from ..compiler.vectors import (
    Int,
    any_lane,
    biased_exponent,
    fma,
    lane,
    lane_max,
    lane_sum,
    lane_sums,
    smaller,
    splat,
    split_exponent,
    sqrt,
    where,
)
from ..data.blocks import (
    ADDRESS,
    BLOCK,
    REFUSED,
    STRIDE,
    UNKNOWN,
    largest_lane_square,
    load_block,
    screen,
)
from .update import COUNT, LOG_WEIGHT, add_row, merge, rows_in, set_rows

TILE = 3 if LANES == 8 else 2  # sums in flight: as many as the registers hold
PANEL = 20 * TILE  # columns that stay in the second-level cache while the others pass over them
NEXT, PACE, LISTED = range(3)  # of the list of addresses to fetch: where it has got to, and how many a tile
SPARE_AHEAD = LISTED + 2


@helper
def nothing_ahead(ahead: Ints) -> None:
    """Start a list, which needs SPARE_AHEAD places more than the columns that it will hold."""
    columns = len(ahead) - SPARE_AHEAD
    across = -(-columns // TILE)  # at the least, as when one of the columns holds weights
    tiles = across * (across + 1) // 2
    ahead[NEXT], ahead[PACE] = LISTED, 1 if tiles >= columns else 2
    for place in range(LISTED, len(ahead)):
        ahead[place] = ahead.ctypes.data  # an address that costs nothing to fetch


def _cells(gram: Grid, i: Int, j: Int) -> list[tuple[Any, Any]]:
    """A tile's cells. One that overhangs the matrix repeats the last row or column."""
    last = gram.size - 1
    return [(smaller(i + a, last), smaller(j + b, last)) for a in range(TILE) for b in range(TILE)]


def _anchor(norms: Grid, i: Int, j: Int) -> Any:
    # By Cauchy-Schwarz no partial sum exceeds the product of the norms, so totals stay within a factor of 2.
    return splat(norms[0, i]) * 3.0 * splat(norms[0, j])


@macro
def _start(gram: Grid, norms: Grid, i: Int, j: Int) -> tuple[DoubleDouble, ...]:
    return tuple(DoubleDouble(_anchor(norms, *cell), 0.0) for cell in _cells(gram, i, j))


@macro
def _add(sums: tuple[DoubleDouble, ...], gram: Grid, left: Grid, right: Grid, i: Int, j: Int, r: Int) -> Any:
    updated = []
    for n, (running, (_, column)) in enumerate(zip(sums, _cells(gram, i, j), strict=True)):
        a, b = spans(left)[n // TILE, r], spans(right)[column, r]
        total = fma(high(a), high(b), running.high)
        lost = fma(high(a), high(b), running.high - total)
        if left.paired:
            lost = fma(a.low, high(b), lost)
        if right.paired:
            lost = fma(high(a), b.low, lost)
        updated.append(DoubleDouble(total, running.low + lost))
    return tuple(updated)


@macro
def _finish(sums: tuple[DoubleDouble, ...], gram: Grid, norms: Grid, i: Int, j: Int) -> None:
    coarse, fine, cells = [], [], _cells(gram, i, j)
    for running, cell in zip(sums, cells, strict=True):
        anchor = _anchor(norms, *cell)
        total = running.high - anchor
        # Few enough bits to add exactly.
        coarse.append(fma(anchor, -float(LANES), fma(anchor, float(LANES), total)))
        fine.append(running.low + (total - coarse[-1]))
    totals = list(map(exact_sum, lane_sums(coarse), lane_sums(fine)))
    # Last to first, so that a true sum overwrites those of the overhang.
    for n, cell in reversed(list(enumerate(cells))):
        gram[cell] = pair_lane(totals[n // LANES], n % LANES)


@helper
def sum_tiles(
    gram: Grid, left: Grid, right: Grid, norms: Grid, rows: int, i: int, start: int, stop: int, ahead: Ints
) -> None:
    """Set TILE rows of `gram`, from row i, in whole tiles from column `start` until they reach `stop`.

    gram[i + a, j] is the sum over r of left[a, r]·right[j, r]. Either side may hold pairs.
    `norms[0, j]` bounds column j's norm in every lane. Rows of `left` past the matrix's last are read, and
    their sums discarded. Meanwhile the columns that `ahead` lists are fetched, so that memory is never idle.
    """
    for j in range(start, stop, TILE):
        sums = _start(gram, norms, i, j)
        first, second = ahead[ahead[NEXT]], ahead[ahead[NEXT] + ahead[PACE] // 2]
        ahead[NEXT] = min(ahead[NEXT] + ahead[PACE], len(ahead) - 2)
        # Two spans a turn, which spares a copy of every total: a tenth of the time.
        for r in range(0, rows - LANES, 2 * LANES):
            for span in (r, r + LANES):
                prefetch(first + 8 * span)
                prefetch(second + 8 * span)
            sums = _add(_add(sums, gram, left, right, i, j, r), gram, left, right, i, j, r + LANES)
        if (rows - 1) // LANES % 2 == 0:
            sums = _add(sums, gram, left, right, i, j, (rows - 1) & -LANES)
        _finish(sums, gram, norms, i, j)


@helper
def list_ahead(ahead: Ints, table: Ints2D, start: int) -> None:
    """Put in `ahead` the address of each column of the next block, which begins at row `start`, for prefetching."""
    run = 0
    for column in range(len(table)):
        # The columns of a row-major array share one stretch of memory.
        neighbour = column > 0 and table[column, ADDRESS] - table[column - 1, ADDRESS] == 8
        run = run + 1 if neighbour else 0
        offset = start * table[column, STRIDE] + run * 8 * (BLOCK - 1)
        ahead[LISTED + column] = table[column, ADDRESS] + offset
    ahead[NEXT] = LISTED


# Centring a block may cancel this much. Equal weights cannot reach it; a light, far row can.
CANCELLATION = 2.0**12
NEGLIGIBLE = 1e-280  # a sum of squares that no fit uses, and whose low half underflows
_SAMPLED = 128  # a block's magnitudes are judged by one span in this many rows
_NONZERO = 2.0**22  # above any sum of a block's exponents, so that one total holds that sum and the count


@inlined
def _tally_magnitudes(column: Grid, rows: int, step: int) -> float:
    """Over one span in each `step` rows: the sum of the binary exponents, plus _NONZERO for each value but 0."""
    total = splat(0.0)
    for r in range(0, rows, step):
        value = abs(spans(column)[0, r])
        total += where(value > 0.0, biased_exponent(value) + _NONZERO, 0.0)
    return lane_sum(total)


@helper
def sample_magnitudes(gram: Grid, block: Grid, rows: int) -> None:
    """Set the magnitudes of `gram` from a sample of each column, or from all of one that is mostly 0."""
    magnitudes(gram)[0, 0] = pair(0.0, float(rows))
    for j in range(1, size_of(gram)):
        total = _tally_magnitudes(below(block, j), rows, _SAMPLED) if rows > _SAMPLED else 0.0
        share = _SAMPLED / LANES
        if total < 2.0 * _NONZERO:
            total, share = _tally_magnitudes(below(block, j), rows, LANES), 1.0
        nonzero = float(int(total / _NONZERO))
        magnitudes(gram)[0, j] = pair(share * (total - nonzero * _NONZERO), share * nonzero)


@helper
def shift_columns(block: Grid, rows: int, gram: Grid) -> None:
    """Subtract each column's last value where Sterbenz's lemma makes that exact; elsewhere the column is
    spread widely enough to need no shift. The shifts go to the tally row of `gram`."""
    ones = spans(block)
    for j in range(1, size_of(gram)):
        shift, column = block[j, rows - 1], spans(below(block, j))
        for r in range(0, rows, LANES):
            if any_lane(abs(fma(-shift, ones[0, r], column[0, r])) > 0.5 * abs(shift)):
                shift = 0.0
                break
        else:
            for r in range(0, rows, LANES):
                column[0, r] = fma(-shift, ones[0, r], column[0, r])
            block[j, size_of(block) - 1] = UNKNOWN
        highs(tallies(gram))[0, j] = shift


@helper
def _sum_block(gram: Grid, block: Grid, rows: int, ahead: Ints) -> None:
    """gram = Z'Z, in the upper triangle, for the block's columns Z = (1, x, y)."""
    norms = highs(scratch(gram))
    norms[0, 0] = math.sqrt((rows + LANES - 1) // LANES)
    for j in range(1, size_of(gram)):
        square = block[j, size_of(block) - 1]
        norms[0, j] = sqrt(largest_lane_square(below(block, j), rows) if square == UNKNOWN else square)
    for panel in range(0, size_of(gram), PANEL):
        stop = min(panel + PANEL, size_of(gram))
        for i in range(0, stop, TILE):
            sum_tiles(gram, below(block, i), block, norms, rows, i, max(i, panel), stop, ahead)


@helper
def weighted_norm(column: Grid, weights: Grid, rows: int) -> float:
    """The root of the largest Σ w·z² that any one lane sees."""
    even = odd = splat(0.0)
    for r in range(0, rows, LANES):
        even, odd = odd, fma(spans(weights)[0, r] * spans(column)[0, r], spans(column)[0, r], even)
    return sqrt(lane_max(even + odd))


@helper
def _sum_weighted_block(gram: Grid, block: Grid, weights: Grid, rows: int, ahead: Ints) -> None:
    """gram = Z'WZ, in the upper triangle. Each w·z is kept exactly, as a double-double."""
    size, norms = size_of(gram), highs(scratch(gram))
    weighted = paired(below(block, size + 4))
    for j in range(size):
        norms[0, j] = weighted_norm(below(block, j), weights, rows)
    for panel in range(0, size, PANEL):
        stop = min(panel + PANEL, size)
        for i in range(0, stop, TILE):
            for a in range(min(TILE, size - i)):
                for r in range(0, rows, LANES):
                    spans(weighted)[a, r] = exact_product(spans(weights)[0, r], spans(block)[i + a, r])
            sum_tiles(gram, weighted, block, norms, rows, i, max(i, panel), stop, ahead)


@helper
def centre(gram: Grid) -> Any:
    """Turn sums of shifted products into a state, or LANES of them, and say whether it kept its digits."""
    size, weight, sums = size_of(gram), gram[0, 0], scratch(gram)
    for j in span_range(gram, 0, size):
        spans(sums)[0, j] = spans(gram)[0, j]
        spans(gram)[0, j] = spans(gram)[0, j] / where(high(weight) > 0.0, weight, 1.0)
    accurate = high(weight) >= 0.0
    for i in range(1, size):
        offset, uncentred = gram[0, i], high(gram[i, i])
        for j in span_range(gram, i, size):
            spans(gram)[i, j] -= offset * spans(sums)[0, j]
        accurate &= uncentred <= CANCELLATION * high(gram[i, i]) + NEGLIGIBLE
    for j in span_range(gram, 0, size):
        spans(gram)[0, j] += spans(highs(tallies(gram)))[0, j]
    gram[0, 0] = weight
    return accurate


@kernel
def centre_sums(gram: Floats3D) -> None:
    """Turn a matrix of sums of products Z'WZ into a state, in place."""
    centre(matrix(gram))


@helper
def _merge_block(state: Grid, gram: Grid, block: Grid, weights: Grid, rows: int, count: float) -> None:
    """Merge the sums in `gram`, or where centring spoils them, the rows one by one."""
    before = tallies(state)[0, COUNT], tallies(state)[0, LOG_WEIGHT]
    if centre(gram):
        merge(state, state, gram)
    else:
        held = rows_in(state)
        for r in range(rows):
            gram[0, 0] = weights[0, r]
            for j in range(1, size_of(gram)):
                gram[0, j] = exact_sum(block[j, r], highs(tallies(gram))[0, j])
            add_row(state, state, gram, 0.0)
        set_rows(state, held + rows)  # some of their weights may have faded to 0
    tallies(state)[0, COUNT], tallies(state)[0, LOG_WEIGHT] = before[0] + count, before[1]


@helper
def fold_weighted(
    state: Grid, gram: Grid, block: Grid, weights: Grid, rows: int, count: float, ahead: Ints
) -> None:
    """Add a shifted block to the state, and `count` to its count. The block and its shifts are kept."""
    _sum_weighted_block(gram, block, weights, rows, ahead)
    _merge_block(state, gram, block, weights, rows, count)


@helper
def log_weight(block: Grid, weights: Grid, rows: int) -> float:
    """The sum of the weights' logarithms, from their exponents and the product of their mantissas."""
    mantissas, exponents = splat(1.0), splat(0.0)
    for r in range(0, rows, LANES):
        present = spans(block)[0, r]
        mantissa, exponent = split_exponent(fma(spans(weights)[0, r], 2.0**64, 1.0 - present))
        mantissas *= mantissa
        exponents += exponent - 64.0 * present
    product = 1.0
    for i in range(LANES):
        product *= lane(mantissas, i)
    return math.log(product) + math.log(2.0) * lane_sum(exponents)


@helper
def fold(state: Grid, gram: Grid, block: Grid, rows: int, weighted: bool, ahead: Ints) -> None:
    """Add a screened block, whose weights follow its columns, to the state. `gram` is scratch."""
    sample_magnitudes(gram, block, rows)
    shift_columns(block, rows, gram)
    if weighted:
        weights = below(block, size_of(state))
        fold_weighted(state, gram, block, weights, rows, float(rows), ahead)
        tallies(state)[0, LOG_WEIGHT] += log_weight(block, weights, rows)
    else:
        _sum_block(gram, block, rows, ahead)
        _merge_block(state, gram, block, block, rows, float(rows))


@kernel
def accumulate(
    state: Floats3D, work: Floats3D, table: Ints2D, length: int, memory: Floats2D, missing: Ints
) -> int:
    """Add a piece of a batch to a state. Returns REFUSED for a value past the limit or a negative weight, or else 0.

    state, work: matrices. table: (columns, 3), the address, stride and type of each feature, the target and any
    weights.
    length: its rows. memory: a `scratch_block`. missing: (columns + 1,), gains the rows dropped and each column's NaNs.
    """
    block, size = floats(memory), size_of(matrix(state))
    weighted = len(table) == size
    ahead = np.empty(len(table) + SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for start in range(0, length, BLOCK):
        rows = min(BLOCK, length - start)
        load_block(block, table, start, rows, length)
        list_ahead(ahead, table, start + rows)
        rows = screen(block, len(table), size if weighted else 0, rows, missing, missing[:0])
        if rows == REFUSED:
            return REFUSED
        if rows:
            fold(matrix(state), matrix(work), block, rows, weighted, ahead)
    return 0
