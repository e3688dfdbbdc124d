"""Sums of products to about 30 digits, in four operations a product.

Each running total starts at an anchor well above all its partial sums. Two successive totals then differ
exactly, so a second fused multiply-add recovers all that the first one rounded away.
"""

from typing import Any

from .compile import LANES, helper
from .grids import Grid, size_of, spans
from .pairs import Pair, exact_sum, high
from .tracing import formula
from .vectors import Int, fma, lane_sum, smaller, splat

TILE = 3 if LANES == 8 else 2  # sums in flight: as many as the registers hold
PANEL = 20 * TILE  # columns that stay in the second-level cache while the others pass over them


def _cells(gram: Grid, i: Int, j: Int) -> list[tuple[Any, Any]]:
    """A tile's cells. One that overhangs the matrix repeats the last row or column."""
    last = gram.size - 1
    return [(smaller(i + a, last), smaller(j + b, last)) for a in range(TILE) for b in range(TILE)]


def _anchor(norms: Grid, i: Int, j: Int) -> Any:
    # By Cauchy-Schwarz no partial sum exceeds the product of the norms, so totals stay within a factor of 2.
    return 3.0 * norms[0, i] * norms[0, j]


@formula
def _start(gram: Grid, norms: Grid, i: Int, j: Int) -> tuple[Pair, ...]:
    return tuple(Pair(splat(_anchor(norms, *cell)), 0.0) for cell in _cells(gram, i, j))


@formula
def _add(sums: tuple[Pair, ...], gram: Grid, left: Grid, right: Grid, i: Int, j: Int, r: Int) -> Any:
    updated = []
    for n, (running, (_, column)) in enumerate(zip(sums, _cells(gram, i, j), strict=True)):
        a, b = spans(left)[n // TILE, r], spans(right)[column, r]
        total = fma(high(a), high(b), running.high)
        lost = fma(high(a), high(b), running.high - total)
        if left.paired:
            lost = fma(a.low, high(b), lost)
        if right.paired:
            lost = fma(high(a), b.low, lost)
        updated.append(Pair(total, running.low + lost))
    return tuple(updated)


@formula
def _finish(sums: tuple[Pair, ...], gram: Grid, norms: Grid, i: Int, j: Int) -> None:
    # Last to first, so that a true sum overwrites those of the overhang.
    for running, cell in reversed(list(zip(sums, _cells(gram, i, j), strict=True))):
        anchor = splat(_anchor(norms, *cell))
        total = running.high - anchor
        coarse = (total + anchor * float(LANES)) - anchor * float(LANES)  # few enough bits to add exactly
        gram[cell] = exact_sum(lane_sum(coarse), lane_sum(running.low + (total - coarse)))


@helper
def sum_products(gram: Grid, left: Grid, right: Grid, norms: Grid, rows: int, i: int, panel: int) -> None:
    """Set TILE rows of the upper triangle, from row i, within the panel that starts at column `panel`.

    gram[i + a, j] is the sum over r of left[a, r]·right[j, r]. Either side may hold pairs.
    `norms[0, j]` bounds column j's norm in every lane. Rows of `left` past the matrix's last are read, and
    their sums discarded.
    """
    for j in range(max(i, panel), min(panel + PANEL, size_of(gram)), TILE):
        sums = _start(gram, norms, i, j)
        for r in range(0, rows, LANES):
            sums = _add(sums, gram, left, right, i, j, r)
        _finish(sums, gram, norms, i, j)
