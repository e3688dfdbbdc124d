"""Blocked factorisation and inversion of a wide state on all cores, a panel of HEIGHT rows at a time.

The update of a panel by all the earlier rows is a sum of products, for `sum_tiles`. Within a panel the work is that of
`eliminate_rows` and `substitute`. Tiles sum along contiguous memory, so the factor is stored again, in `lines`, as the
rows of the Cholesky factor L = U'·√D. Their norms are at most the columns', which keeps the rounding errors those of
plain elimination. Column 0 of L is left as zeros, since the means have been taken out already.

lines: (padded + 1, 2, padded), where padded is the size in whole panels. The last row holds √D.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ..compiler.double_double import exact, high, square_root
from ..compiler.grids import Grid, below, floats, highs, matrix, nth, paired, size_of, span_range, spans
from ..compiler.jit import Floats3D, helper, kernel
from ..compiler.macros import macro
from ..compiler.vectors import Int, fma, sqrt
from ..data.blocks import BLOCK, largest_lane_square
from ..threads import run_together, threads_for
from .accumulate import SPARE_AHEAD, TILE, nothing_ahead, sum_tiles
from .factor import Rule, eliminate_rows, pivots
from .scatter import zero_sums
from .variance import substitute

HEIGHT = 24  # of a panel: a whole number of tiles and of spans
BREADTH = 2 * HEIGHT  # lines that stay in the second-level cache while a panel's pass over them


@macro
def _from_column(lines: Grid, first: Int) -> Grid:
    """A view of the same rows, from column `first` on."""
    return replace(lines, address=lines.address + first * 8)


@helper
def _note_norms(norms: Grid, lines: Grid, start: int, stop: int, length: int) -> None:
    """Put a bound on the norm of each of the rows `start` to `stop` in `norms`, as `sum_tiles` needs."""
    for j in range(start, stop):
        norms[0, j] = sqrt(largest_lane_square(highs(below(lines, j)), length))


@kernel
def subtract_products(
    out_matrix: Floats3D,
    work: Floats3D,
    left_lines: Floats3D,
    right_lines: Floats3D,
    row: int,
    start: int,
    stop: int,
    first: int,
) -> None:
    """out[i, j] −= Σ left[i, p]·right[j − first, p], over p from `first` up to `row`.

    i runs over the panel from `row`, and j from `start` to `stop`; all are multiples of HEIGHT.
    out_matrix: a matrix. work: (HEIGHT + 1, 2, padded). left_lines, right_lines: laid out as `lines`.
    """
    out, sums, ahead = matrix(out_matrix), below(paired(floats(work)), -row), np.empty(SPARE_AHEAD, np.int64)
    norms, size = highs(below(sums, row + HEIGHT)), size_of(out)
    nothing_ahead(ahead)
    for p in range(first, row, BLOCK):
        length, left = min(BLOCK, row - p), _from_column(paired(floats(left_lines)), p)
        right = below(_from_column(paired(floats(right_lines)), p), -first)
        _note_norms(norms, left, row, row + HEIGHT, length)
        for column in range(start, stop, BREADTH):
            end = min(column + BREADTH, stop)
            _note_norms(norms, right, column, end, length)
            for i in range(row, min(row + HEIGHT, size), TILE):
                sum_tiles(sums, below(left, i), right, norms, length, i, column, end, ahead)
            for i in range(row, min(row + HEIGHT, size)):
                for j in span_range(out, max(column, i * (column == row)), min(end, size)):
                    spans(out)[i, j] -= spans(sums)[i, j]


@kernel
def spread_noise(factor_matrix: Floats3D, row: int, start: int, stop: int) -> None:
    """Add to a panel's rounding noise (see `eliminate_rows`) what it inherits from the rows before `row`.

    factor_matrix: the first of FACTOR_MATRICES. Only the noise's columns `start` to `stop` are updated.
    """
    factor = matrix(factor_matrix)
    shares, noise = highs(factor), spans(highs(nth(factor, 1)))
    for p in range(start, row, 4):  # row 0 of the noise is no column's
        for i in range(row, min(row + HEIGHT, size_of(factor) - 1)):
            a, b, c, d = -shares[p, i] * (p > 0), -shares[p + 1, i], -shares[p + 2, i], -shares[p + 3, i]
            for j in span_range(factor, start, min(p + 4, stop)):
                total = fma(b, noise[p + 1, j], fma(a, noise[p, j], noise[i, j]))
                noise[i, j] = fma(d, noise[p + 3, j], fma(c, noise[p + 2, j], total))


@kernel
def eliminate_panel(
    factor: Floats3D, state: Floats3D, rule: Rule, l2: float, careful: bool, row: int
) -> tuple[float, bool]:
    """`eliminate_rows` for the panel from `row`. factor: the first of FACTOR_MATRICES. state: a matrix."""
    stop = min(row + HEIGHT, size_of(matrix(state)))
    return eliminate_rows(matrix(factor), matrix(state), rule, l2, careful, row, stop)


@kernel
def lay_out(lines: Floats3D, factor_matrix: Floats3D, start: int, stop: int) -> None:
    """Copy the rows `start` to `stop` of a factor (a matrix), each times √D, to those columns of `lines`."""
    out, factor = paired(floats(lines)), matrix(factor_matrix)
    roots = below(out, len(lines) - 1)
    for row in range(start, stop, HEIGHT):
        first, end = max(row, 1), min(row + HEIGHT, size_of(factor) - 1)
        for p in range(first, end):
            roots[0, p] = square_root(pivots(factor)[0, p])
        for j in range(row + HEIGHT, size_of(factor)):
            for p in range(first, end):
                out[j, p] = factor[p, j] * roots[0, p]


@kernel
def invert_panel(
    inverse_matrix: Floats3D,
    columns: Floats3D,
    factor_matrix: Floats3D,
    lines: Floats3D,
    row: int,
    start: int,
) -> None:
    """Finish the panel from `row` of U⁻ᵀ, in the BREADTH columns from `start`.

    inverse_matrix, factor_matrix: matrices. columns: (BREADTH, 2, padded), gains the panel transposed and divided by
    √D, for the later panels' `subtract_products`.
    """
    inverse, factor, out = matrix(inverse_matrix), matrix(factor_matrix), paired(floats(columns))
    stop, end = min(row + HEIGHT, size_of(factor)), min(start + BREADTH, size_of(factor))
    for i in range(row, stop):
        if start <= i < end:
            inverse[i, i] = 1.0
        if start == 0 < row:
            inverse[i, 0] -= factor[0, i]
    substitute(inverse, factor, row, stop, start, end)
    for p in range(max(row, 1), stop):
        root = paired(floats(lines))[len(lines) - 1, p]
        reciprocal = 1.0 / root if high(root) > 0.0 else exact(0.0)
        for j in range(start, end):
            out[j - start, p] = inverse[p, j] * reciprocal


WIDE = 192  # columns; fewer are as quick in one panel
_PRODUCT_COST = 0.08  # nanoseconds
_NOISE_COLUMNS = 8 * HEIGHT  # a panel of so many stays in the first-level cache


def _in_whole_panels(size: int) -> int:
    return -(-size // HEIGHT) * HEIGHT


def factorize_wide(
    factor: np.ndarray, state: np.ndarray, size: int, rule: Rule, l2: float, careful: bool = False
) -> float:
    """`factorize` by panels: factor the state with `l2` on the diagonal, and return the rank.

    Where the quick bound on the noise cannot decide that, it starts again and is `careful`.
    """
    padded, rank = _in_whole_panels(size), 0.0
    lines, threads = zero_sums(padded + 1, padded), threads_for(HEIGHT * size * size / 4 * _PRODUCT_COST)
    works = [zero_sums(HEIGHT + 1, padded) for _ in range(threads)]

    def update(row: int, part: int, count: int) -> None:
        start, stop = (row + (padded - row) // HEIGHT * n // count * HEIGHT for n in (part, part + 1))
        subtract_products(factor, works[part], lines, lines, row, start, stop, 0)
        for column in range(part * _NOISE_COLUMNS, row * careful, count * _NOISE_COLUMNS):
            spread_noise(factor, row, column, column + _NOISE_COLUMNS)

    for row in range(0, size, HEIGHT):
        count = min(threads, threads_for(HEIGHT * row * (size - row * (not careful)) * _PRODUCT_COST))
        run_together([partial(update, row, part, count) for part in range(count)])
        gained, is_uncertain = eliminate_panel(factor, state, rule, l2, careful, row)
        if is_uncertain:
            return factorize_wide(factor, state, size, rule, l2, careful=True)
        lay_out(lines, factor, row, row + HEIGHT)
        rank += gained
    return rank


def invert_wide(inverse: np.ndarray, factor: np.ndarray, size: int) -> None:
    """`invert` by panels, into a matrix of zeros. No column of the inverse needs another, so threads share them out."""
    padded = _in_whole_panels(size)
    lines, count = zero_sums(padded + 1, padded), threads_for(size**3 / 6 * _PRODUCT_COST)
    lay_out(lines, factor, 0, size)
    starts = iter(range(0, size, BREADTH))

    def invert() -> None:
        work, columns = zero_sums(HEIGHT + 1, padded), zero_sums(BREADTH, padded)
        for start in starts:
            for row in range(start, size, HEIGHT):
                subtract_products(inverse, work, lines, columns, row, start, min(start + BREADTH, row), start)
                invert_panel(inverse, columns, factor, lines, row, start)

    run_together([invert] * count, abandon=lambda: list(starts))
