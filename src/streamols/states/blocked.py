"""Factoring and inverting a wide state on all cores. `kernels.panels` says how."""

from functools import partial

import numpy as np

from ..compiler.grids import EXTRA_ROWS
from ..kernels.panels import (
    BREADTH,
    HEIGHT,
    eliminate_panel,
    invert_panel,
    lay_out,
    spread_noise,
    subtract_products,
)
from ..kernels.rule import Rule
from ..kernels.scatter import new_lines
from ..threads import run_together, threads_for

WIDE = 192  # columns; fewer are as quick in one panel
_PRODUCT_COST = 0.08  # nanoseconds
_NOISE_COLUMNS = 8 * HEIGHT  # a panel of so many stays in the first-level cache


def _sizes(matrix: np.ndarray) -> tuple[int, int]:
    """A matrix's size, and that in whole panels."""
    size = len(matrix) - EXTRA_ROWS
    return size, -(-size // HEIGHT) * HEIGHT


def _factorize(factor: np.ndarray, state: np.ndarray, rule: Rule, l2: float, careful: bool) -> float | None:
    """The rank; or None if the quick bound on the noise cannot decide it, so that a `careful` run must."""
    (size, padded), rank = _sizes(state), 0.0
    lines = new_lines(padded + 1, padded)
    works = [
        new_lines(HEIGHT + 1, padded) for _ in range(threads_for(HEIGHT * size * size / 4 * _PRODUCT_COST))
    ]

    def update(row: int, part: int, count: int) -> None:
        start, stop = (row + (padded - row) // HEIGHT * n // count * HEIGHT for n in (part, part + 1))
        subtract_products(factor, works[part], lines, lines, 0, row, start, stop, 0)
        for column in range(part * _NOISE_COLUMNS, row * careful, count * _NOISE_COLUMNS):
            spread_noise(factor, row, column, column + _NOISE_COLUMNS)

    for row in range(0, size, HEIGHT):
        count = min(len(works), threads_for(HEIGHT * row * (size - row * (not careful)) * _PRODUCT_COST))
        run_together([partial(update, row, part, count) for part in range(count)])
        gained, is_uncertain = eliminate_panel(factor, state, rule, l2, careful, row)
        if is_uncertain:
            return None
        lay_out(lines, factor, row, row + HEIGHT)
        rank += gained
    return rank


def factorize_wide(factor: np.ndarray, state: np.ndarray, rule: Rule, l2: float) -> float:
    """`factorize` by panels: factor the state with `l2` on the diagonal, and return the rank."""
    rank = _factorize(factor, state, rule, l2, careful=False)
    return (_factorize(factor, state, rule, l2, careful=True) or 0.0) if rank is None else rank


def invert_wide(inverse: np.ndarray, factor: np.ndarray) -> None:
    """`invert` by panels, into a matrix of zeros. No column of the inverse needs another, so threads share them out."""
    size, padded = _sizes(factor)
    lines, count = new_lines(padded + 1, padded), threads_for(size**3 / 6 * _PRODUCT_COST)
    lay_out(lines, factor, 0, size)
    starts = iter(range(0, size, BREADTH))

    def invert() -> None:
        work, columns = new_lines(HEIGHT + 1, padded), new_lines(BREADTH, padded)
        for start in starts:
            for row in range(start, size, HEIGHT):
                subtract_products(
                    inverse, work, lines, columns, start, row, start, min(start + BREADTH, row), start
                )
                invert_panel(inverse, columns, factor, lines, row, start)

    def abandon() -> None:
        for _ in starts:
            pass

    run_together([invert] * count, abandon)
