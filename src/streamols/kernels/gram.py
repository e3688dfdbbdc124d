"""Sums of products to about 30 digits, in four operations a product.

Each running total starts at an anchor well above all its partial sums. Two successive totals then differ
exactly, so a second fused multiply-add recovers all that the first one rounded away.
"""

from typing import Any

from ..compiler.grids import Grid, prefetch, size_of, spans
from ..compiler.jit import LANES, Ints, helper, inlined
from ..compiler.macros import macro
from ..compiler.pairs import Pair, exact_sum, high, pair_lane
from ..compiler.vectors import Int, fma, lane_sums, smaller, splat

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
def _start(gram: Grid, norms: Grid, i: Int, j: Int) -> tuple[Pair, ...]:
    return tuple(Pair(_anchor(norms, *cell), 0.0) for cell in _cells(gram, i, j))


@macro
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


@macro
def _finish(sums: tuple[Pair, ...], gram: Grid, norms: Grid, i: Int, j: Int) -> None:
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


@inlined
def sum_products(
    gram: Grid, left: Grid, right: Grid, norms: Grid, rows: int, i: int, panel: int, ahead: Ints
) -> None:
    """`sum_tiles` for the upper triangle, within the panel that starts at column `panel`."""
    sum_tiles(gram, left, right, norms, rows, i, max(i, panel), min(panel + PANEL, size_of(gram)), ahead)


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
