"""Anchored columns in the order of their rows, and sums over neighbouring rows.

The columns are the rows of an array of pairs, and each ends with a span that is not data.
"""

import numpy as np

from ..compiler.grids import Grid, address_of, below, floats, moved, paired, spans
from ..compiler.jit import LANES, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from ..compiler.pairs import high, low
from ..compiler.vectors import counting, fma, lane_sum, splat, sqrt, where
from .blocks import BLOCK, load_block
from .gram import SPARE_AHEAD, TILE, nothing_ahead
from .quartics import ROWS, add_gram, anchor_columns
from .screening import screen


@kernel
def anchor_rows(
    out: Floats3D, anchor: Floats3D, table: Ints2D, length: int, memory: Floats2D, missing: Ints
) -> int:
    """Write √w times each anchored column of a checked table's rows that count, and return how many do."""
    block, columns, size, count = floats(memory), paired(floats(out)), len(anchor), 0
    weights, kept = size if len(table) == size else 0, np.empty(BLOCK, np.int64)
    for first in range(0, length, BLOCK):
        rows = min(BLOCK, length - first)
        load_block(block, table, first, rows, length)
        rows = screen(block, len(table), weights, rows, missing, kept)
        own = moved(columns, address_of(columns) + 8 * count)
        anchor_columns(own, block, paired(floats(anchor)), rows)
        for r in range(0, rows if weights else 0, LANES):
            root = sqrt(spans(block)[weights, r])
            for j in range(size):
                spans(own)[j, r] = spans(own)[j, r] * root
        count += rows
    return count


@kernel
def sum_differences(grams: Floats3D, columns: Floats3D, memory: Floats2D) -> None:
    """Add to the upper triangle of `grams[l − 1]` the products of v[t] − v[t − l], for t from the longest lag on.

    Anchored columns are all but orthogonal, so a residual cancels nothing, and floats do for its squares.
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

    `line` has room for one product, and then the ones.
    """
    values, windows, products = (
        paired(floats(columns)),
        below(paired(floats(room)), TILE),
        paired(floats(line)),
    )
    count, ones, ahead = (
        columns.shape[2] - LANES - width + 1,
        below(floats(line), 2),
        np.empty(SPARE_AHEAD, np.int64),
    )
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
