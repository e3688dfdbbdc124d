"""Sums of products of four columns, as the Gram matrix of their products by twos.

The columns are first made residuals on one another by an anchor, so that no later step has much to cancel.
Products by twos are ordered (0,0), (0,1), ..., (1,1), (1,2), ... Of their Gram matrix only the cells
(i,j)·(k,l) with j ≤ k are distinct; they end each row, and the sums hold them row after row.
"""

import numpy as np

from ..compiler.grids import Grid, below, floats, highs, paired, size_of, spans
from ..compiler.jit import LANES, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from ..compiler.pairs import exact, high
from ..compiler.vectors import fma, lane_max, splat, sqrt
from .blocks import BLOCK, load_block
from .gram import PANEL, SPARE_AHEAD, TILE, nothing_ahead, sum_products
from .screening import screen

ROWS = 256  # at a time
# A line of the plan: a product, the first distinct cell of its row, and the place in the sums of that row's 0.
PRODUCT, START, OFFSET = 0, 1, 2


@helper
def anchor_columns(residuals: Grid, block: Grid, anchor: Grid, rows: int) -> None:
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
def add_gram(sums: Grid, gram: Grid, room: Grid, weights: Grid, plan: Ints2D, rows: int, ahead: Ints) -> None:
    """Add the plan's rows of the Gram matrix to the sums, a tile at a time.

    The tile's weighted products take the first TILE places of `room`, so `gram` needs only those rows.
    """
    end, norms = size_of(gram), highs(below(gram, TILE))
    for j in range(TILE, end):
        even = odd = splat(0.0)
        for r in range(0, rows, LANES):
            value = high(spans(room)[j, r])
            even, odd = odd, fma(spans(weights)[0, r] * value, value, even)
        norms[0, j] = sqrt(lane_max(even + odd))
    for first in range(0, len(plan), TILE):
        count = min(TILE, len(plan) - first)
        for a in range(count):
            product = TILE + plan[first + a, PRODUCT]
            norms[0, a] = norms[0, product]
            for r in range(0, rows, LANES):
                spans(room)[a, r] = spans(room)[product, r] * spans(weights)[0, r]
        for panel in range(TILE + plan[first, START], end, PANEL):
            sum_products(gram, room, room, norms, rows, 0, panel, ahead)
        for a in range(count):
            for j in range(plan[first + a, START], end - TILE):
                sums[0, plan[first + a, OFFSET] + j] += gram[a, TILE + j]


@kernel
def accumulate_quartics(
    sums: Floats3D,
    powers: Ints,
    anchor: Floats3D,
    plan: Ints2D,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    room: Floats3D,
    gram: Floats3D,
    missing: Ints,
) -> None:
    """Add a checked table's rows to row p of the sums, with their weights raised to half of `powers[p]`.

    The plan has a line for every product, and then again for those with the ones, which are all that odd
    powers get. Each part is in the order of the starts, so that a tile's rows waste little.
    """
    block, products, size = floats(memory), below(paired(floats(room)), TILE), len(anchor)
    given, kept = size if len(table) == size else 0, np.empty(BLOCK, np.int64)
    weights, ahead = below(block, size + 1), np.empty(SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for first in range(0, length, ROWS):
        rows = min(ROWS, length - first)
        load_block(block, table, first, rows, length)
        rows = screen(block, len(table), given, rows, missing, kept)
        anchor_columns(products, block, paired(floats(anchor)), rows)
        _multiply_by_twos(products, size, rows)
        for p in range(len(powers)):
            _weigh(weights, below(block, given), powers[p], rows)
            total, lines = below(paired(floats(sums)), p), plan[-size:] if powers[p] & 1 else plan[:-size]
            add_gram(total, paired(floats(gram)), paired(floats(room)), weights, lines, rows, ahead)
