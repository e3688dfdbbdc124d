"""The sums behind one-pass robust errors: products of four columns, and sums over neighbouring rows.

The columns are first made residuals on one another by an anchor, so that no later step has much to cancel.
Fourth moments are the Gram matrix of the products by twos, which are ordered (0,0), (0,1), ..., (1,1), (1,2), ...
Of that matrix only the cells (i,j)·(k,l) with j ≤ k are distinct; they end each row, and the sums hold them row
after row. Below, `size` counts the columns (1, x, y), and an axis of 2 holds the parts of a double-double.
"""

import numpy as np

from ..compiler.double_double import exact, high, low
from ..compiler.grids import Grid, address_of, below, floats, highs, moved, paired, size_of, spans
from ..compiler.jit import LANES, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from ..compiler.vectors import counting, fma, lane_max, lane_sum, splat, sqrt, where
from ..data.blocks import BLOCK, load_block, screen
from .accumulate import PANEL, SPARE_AHEAD, TILE, nothing_ahead, sum_products

ROWS = 256  # at a time
# A line of the plan: a product, the first distinct cell of its row, and the place in the sums of that row's 0.
PRODUCT, START, OFFSET = 0, 1, 2


@helper
def anchor_columns(residuals: Grid, block: Grid, anchor: Grid, rows: int) -> None:
    """Solve anchor @ residuals = block, where the anchor is a unit lower triangle. Both others are (size, rows)."""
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

    sums: (powers, 2, distinct cells). anchor: (size, 2, size). plan: (products + size, 3). missing: (size + 1,).
    `memory`, `room` and `gram` are scratch.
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


@kernel
def anchor_rows(
    out: Floats3D, anchor: Floats3D, table: Ints2D, length: int, memory: Floats2D, missing: Ints
) -> int:
    """Write √w times each anchored column of a checked table's rows that count, and return how many do.

    out: (size, 2, length + LANES). anchor: (size, 2, size). missing: (size + 1,). `memory` is scratch.
    """
    block, columns, size, count = floats(memory), paired(floats(out)), len(anchor), 0
    weights, kept = size if len(table) == size else 0, np.empty(BLOCK, np.int64)
    for first in range(0, length, BLOCK):
        rows = min(BLOCK, length - first)
        load_block(block, table, first, rows, length)
        rows = screen(block, len(table), weights, rows, missing, kept)
        rest = moved(columns, address_of(columns) + 8 * count)
        anchor_columns(rest, block, paired(floats(anchor)), rows)
        for r in range(0, rows if weights else 0, LANES):
            root = sqrt(spans(block)[weights, r])
            for j in range(size):
                spans(rest)[j, r] = spans(rest)[j, r] * root
        count += rows
    return count


@kernel
def sum_differences(grams: Floats3D, columns: Floats3D, memory: Floats2D) -> None:
    """Add to the upper triangle of `grams[l − 1]` the products of v[t] − v[t − l], for t from the longest lag on.

    Anchored columns are all but orthogonal, so a residual cancels nothing, and floats do for its squares.
    grams: (lags, size, size). columns: (size, 2, rows + LANES), whose last LANES are padding. `memory` is scratch.
    """
    values, gaps, length = paired(floats(columns)), spans(floats(memory)), columns.shape[2] - LANES
    for first in range(len(grams), length, BLOCK):
        rows = min(BLOCK, length - first)
        for lag in range(1, len(grams) + 1):
            for j in range(len(columns)):
                for r in range(0, rows, LANES):
                    now, then = spans(values)[j, first + r], spans(values)[j, first + r - lag]
                    gaps[j, r] = where(
                        counting(r) < rows, high(now) - high(then) + (low(now) - low(then)), 0.0
                    )
            for i in range(len(columns)):
                for j in range(i, len(columns)):
                    a = b = c = d = splat(0.0)  # one sum would wait on the latency of each multiply-add
                    for r in range(0, rows, LANES):
                        a, b, c, d = b, c, d, fma(gaps[i, r], gaps[j, r], a)
                    grams[lag - 1, i, j] += lane_sum(a + b + c + d)


@helper
def _moving_sums(out: Grid, line: Grid, width: int, rows: int) -> None:
    """out[r] = line[r] + ... + line[r + width − 1], by doubling, so that nothing is subtracted. It uses up `line`."""
    run, done = 1, 0  # line[r] is the sum of `run` values, and out[r] of `done`
    while done < width:
        if width & run:
            for r in range(0, rows, LANES):
                part = where(counting(r) < rows, spans(line)[0, r + done], 0.0)
                spans(out)[0, r] = spans(out)[0, r] + part if done else part
            done += run
        for r in range(done, rows + width - 2 * run if done < width else 0, LANES):
            spans(line)[0, r] += spans(line)[0, r + run]
        run *= 2


@kernel
def accumulate_moving_sums(
    sums: Floats3D,
    plan: Ints2D,
    columns: Floats3D,
    width: int,
    line: Floats3D,
    room: Floats3D,
    gram: Floats3D,
) -> None:
    """Add the Gram matrix of the sums of the products by twos over every `width` consecutive rows.

    sums: (1, 2, products²). plan: (products, 3). columns: (size, 2, rows + LANES).
    `line`, which has room for one product and then the ones, `room` and `gram` are scratch.
    """
    values = paired(floats(columns))
    windows = below(paired(floats(room)), TILE)
    products = paired(floats(line))
    count = columns.shape[2] - LANES - width + 1
    ones = below(floats(line), 2)
    ahead = np.empty(SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for r in range(ROWS):
        ones[0, r] = 1.0
    for first in range(0, count, ROWS):
        rows, place = min(ROWS, count - first), 0
        for i in range(len(columns)):
            for j in range(i, len(columns)):
                for r in range(0, rows + width - 1, LANES):
                    spans(products)[0, r] = spans(values)[i, first + r] * spans(values)[j, first + r]
                _moving_sums(below(windows, place), products, width, rows)
                place += 1
        add_gram(paired(floats(sums)), paired(floats(gram)), paired(floats(room)), ones, plan, rows, ahead)
