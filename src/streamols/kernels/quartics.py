"""Sums of products of four columns, as the Gram matrix of their products by twos.

The columns are first made residuals on one another by an anchor, so that no later step has much to cancel.
Products by twos are ordered (0,0), (0,1), ..., (1,1), (1,2), ... Of their Gram matrix only the cells
(i,j)·(k,l) with j ≤ k are distinct; they end each row, and the sums hold them row after row.
"""

import numpy as np

from .blocks import BLOCK, load_block, screen
from .compile import LANES, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from .gram import PANEL, TILE, sum_products
from .grids import Grid, below, floats, highs, matrix, paired, scratch, size_of, spans
from .pairs import exact, high
from .vectors import fma, lane_max, splat, sqrt


@helper
def _anchor_columns(residuals: Grid, block: Grid, anchor: Grid, rows: int) -> None:
    for i in range(size_of(anchor)):
        for r in range(0, rows, LANES):
            spans(residuals)[i, r] = exact(spans(block)[i, r])
        for p in range(i):
            share = anchor[i, p]
            for r in range(0, rows, LANES):
                spans(residuals)[i, r] -= share * spans(residuals)[p, r]


@helper
def _multiply_by_twos(products: Grid, size: int, rows: int) -> None:
    """Column 0 is the ones, so the first `size` products are the residuals themselves."""
    place = size
    for i in range(1, size):
        for j in range(i, size):
            for r in range(0, rows, LANES):
                spans(products)[place, r] = spans(products)[i, r] * spans(products)[j, r]
            place += 1


@helper
def _weigh(weights: Grid, given: Grid, power: int, rows: int) -> None:
    """Raise the given weights to half the power."""
    for r in range(0, rows, LANES):
        weight = sqrt(spans(given)[0, r]) if power & 1 else splat(1.0)
        for _ in range(power >> 1):
            weight *= spans(given)[0, r]
        spans(weights)[0, r] = weight


@helper
def _sum(gram: Grid, products: Grid, weights: Grid, weighted: bool, starts: Ints, rows: int) -> None:
    """Fill each of the Gram matrix's first rows from its start on."""
    count, norms = size_of(gram), highs(scratch(gram))
    for j in range(count):
        even = odd = splat(0.0)
        for r in range(0, rows, LANES):
            value = high(spans(products)[j, r])
            even, odd = odd, fma(spans(weights)[0, r] * value, value, even)
        norms[0, j] = sqrt(lane_max(even + odd))
    for i in range(0, len(starts), TILE):
        left, start = below(products, count if weighted else i), count
        for a in range(min(TILE, len(starts) - i)):
            start = min(start, starts[i + a])
            if weighted:
                for r in range(0, rows, LANES):
                    spans(left)[a, r] = spans(products)[i + a, r] * spans(weights)[0, r]
        for panel in range(start, count, PANEL):
            sum_products(gram, left, products, norms, rows, i, panel)


@kernel
def accumulate_quartics(
    sums: Floats3D,
    powers: Ints,
    anchor: Floats3D,
    starts: Ints,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    room: Floats3D,
    work: Floats3D,
    missing: Ints,
) -> None:
    """Add a checked table's rows to row p of the sums, with their weights raised to half of `powers[p]`.

    Odd powers get only the products of three columns. `room` holds the products by twos and TILE more.
    """
    block, products, gram = floats(memory), paired(floats(room)), matrix(work)
    size, count, step = len(anchor), len(starts), min(BLOCK, room.shape[2] & -16)
    given, kept = size if len(table) == size else 0, np.empty(BLOCK, np.int64)
    weights = below(block, size + 1)
    for first in range(0, length, step):
        rows = min(step, length - first)
        load_block(block, table, first, rows, length)
        rows = screen(block, len(table), given, rows, missing, kept)
        _anchor_columns(products, block, paired(floats(anchor)), rows)
        _multiply_by_twos(products, size, rows)
        for p in range(len(powers)):
            needed, place = size if powers[p] & 1 else count, 0
            _weigh(weights, below(block, given), powers[p], rows)
            _sum(gram, products, weights, powers[p] > 0, starts[:needed], rows)
            for i in range(needed):
                for j in range(starts[i], count):
                    paired(floats(sums))[p, place] += gram[i, j]
                    place += 1
