"""Add blocks of rows to a state: shift each block, sum its products, centre them, and merge.

A block has a row of memory for each column of the data (see `blocks`). docs/numerics.md gives the four steps.
"""

import math
from typing import Any

import numpy as np

from ..compiler.grids import (
    Grid,
    below,
    floats,
    highs,
    magnitudes,
    matrix,
    paired,
    scratch,
    size_of,
    span_range,
    spans,
    tallies,
)
from ..compiler.jit import LANES, Floats2D, Floats3D, Ints, Ints2D, helper, inlined, kernel
from ..compiler.pairs import exact_product, exact_sum, high, pair
from ..compiler.vectors import (
    any_lane,
    biased_exponent,
    fma,
    lane,
    lane_max,
    lane_sum,
    splat,
    split_exponent,
    sqrt,
    where,
)
from .blocks import BLOCK, list_ahead, load_block
from .gram import PANEL, SPARE_AHEAD, TILE, nothing_ahead, sum_products
from .screening import REFUSED, UNKNOWN, largest_lane_square, screen_in_any_order
from .update import COUNT, LOG_WEIGHT, add_row, merge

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
        for i in range(0, min(panel + PANEL, size_of(gram)), TILE):
            sum_products(gram, below(block, i), block, norms, rows, i, panel, ahead)


@helper
def _sum_weighted_block(gram: Grid, block: Grid, weights: Grid, rows: int, ahead: Ints) -> None:
    """gram = Z'WZ, in the upper triangle. Each w·z is kept exactly, as a double-double."""
    size, norms = size_of(gram), highs(scratch(gram))
    weighted = paired(below(block, size + 4))
    for j in range(size):
        even = odd = splat(0.0)
        for r in range(0, rows, LANES):
            even, odd = odd, fma(spans(weights)[0, r] * spans(block)[j, r], spans(block)[j, r], even)
        norms[0, j] = sqrt(lane_max(even + odd))
    for panel in range(0, size, PANEL):
        for i in range(0, min(panel + PANEL, size), TILE):
            for a in range(min(TILE, size - i)):
                for r in range(0, rows, LANES):
                    spans(weighted)[a, r] = exact_product(spans(weights)[0, r], spans(block)[i + a, r])
            sum_products(gram, weighted, block, norms, rows, i, panel, ahead)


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
        for r in range(rows):
            gram[0, 0] = weights[0, r]
            for j in range(1, size_of(gram)):
                gram[0, j] = exact_sum(block[j, r], highs(tallies(gram))[0, j])
            add_row(state, state, gram, 0.0)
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
        rows = screen_in_any_order(block, len(table), size if weighted else 0, rows, missing)
        if rows == REFUSED:
            return REFUSED
        if rows:
            fold(matrix(state), matrix(work), block, rows, weighted, ahead)
    return 0
