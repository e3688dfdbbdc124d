"""Fourth moments, for robust errors and for tests of the residuals. They are held as a packed symmetric tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import add
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..errors import DataError, StreamolsError
from ..inputs.batch import Batch
from ..inputs.values import Saved
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.gram import TILE
from ..kernels.quartics import ROWS, accumulate_quartics
from ..solve import Solution
from ..threads import Ranges, share_rows
from .anchored import part_of, saved_pairs


class Packing(NamedTuple):
    """Where things are, in the order that `kernels.quartics` describes."""

    twos: np.ndarray  # the place of the product of columns i and j
    plan: np.ndarray  # for the kernel
    distinct: tuple[np.ndarray, ...]  # the row and column of each distinct cell
    places: np.ndarray  # for every cell, which distinct one it equals


@lru_cache(maxsize=4)
def packing(size: int) -> Packing:
    i, j = np.triu_indices(size)
    twos = np.empty((size, size), np.int64)
    twos[i, j] = twos[j, i] = np.arange(len(i))
    starts = twos[j, j]
    distinct = np.nonzero(np.arange(len(i)) >= starts[:, None])
    offsets = np.cumsum(len(i) - starts) - len(i)
    # Sort each cell's four columns; both of its pairs are in order already.
    inner = np.maximum.outer(i, i), np.minimum.outer(j, j)
    first = twos[np.minimum.outer(i, i), np.minimum(*inner)]
    places = offsets[first] + twos[np.maximum(*inner), np.maximum.outer(j, j)]
    lines = np.concatenate([np.argsort(starts, kind="stable"), np.arange(size)])
    return Packing(twos, np.column_stack([lines, starts[lines], offsets[lines]]), distinct, places)


def gram_room(columns: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The memory in which `kernels.quartics.add_gram` works."""
    stride = -(-min(ROWS, rows) // 16) * 16 + 8
    return aligned_zeros(TILE + columns, 2, stride), np.zeros((TILE + 1, 2, TILE + columns))


def sum_quartics(batch: Batch, anchor: Pairs, powers: tuple[int, ...]) -> Pairs:
    """For each power p, the sums of w^(p/2) times four anchored columns. The batch must have been checked."""
    layout = packing(len(anchor))

    def learn(ranges: Ranges) -> Pairs:
        sums = np.zeros((len(powers), 2, len(layout.distinct[0])))
        fixed, block = (np.array(powers, np.int64), anchor.cells, layout.plan), scratch_block(len(anchor))
        room = block, *gram_room(len(layout.places), batch.length)
        for start, stop in ranges:
            piece = batch.piece(start, stop)
            accumulate_quartics(
                sums, *fixed, piece.table, piece.length, *room, np.zeros(len(anchor) + 1, np.int64)
            )
        return Pairs(sums)

    row_cost = len(powers) * len(layout.distinct[0]) / 8
    step = min(batch.step, ROWS * (1 + int(1e5 / row_cost)))  # short enough for an interrupt to be prompt
    return reduce(add, share_rows(learn, batch.length, step, row_cost))


def remix_rows(gram: Pairs, mixing: Pairs) -> Pairs:
    """From a row for each product of two old columns to one for each product of two rows of `mixing`."""
    new, old = mixing.shape
    cells = gram.cells[packing(old).twos].swapaxes(1, 2)  # (old, part, old, column)
    for other in (old, new):
        mixed = mixing @ Pairs(cells.reshape(old, 2, -1))
        cells = mixed.cells.reshape(new, 2, other, -1).swapaxes(0, 2)
    first, second = np.triu_indices(new)
    return Pairs(cells[first, :, second])


def remix(gram: Pairs, left: Pairs, right: Pairs) -> Pairs:
    """From the Gram matrix of some columns' products by twos, that of two of left's with two of right's.

    Each row of `left` and `right` makes a new column from the old ones.
    """
    return remix_rows(remix_rows(gram, left).T, right).T


POWERS = (0, 1, 2, 3, 4)  # of √w, all of which a fit with precision weights needs
Products = Callable[[int, Pairs, Pairs], Pairs]


@dataclass(frozen=True, eq=False)
class FourthMoments:
    frequency: bool
    # Packed: a row for each of POWERS, or one row if they would all be the same.
    sums: Pairs = field(default_factory=lambda: Pairs.of(np.zeros((1, math.comb(5, 4)))))
    remedy: ClassVar[str] = (
        "fourth moments: learn the rows with `fourth_moments=True`, or give a second pass up to 50 features. "
        "A clustered or within fit has none"
    )

    def emptied(self) -> FourthMoments:
        return FourthMoments(self.frequency)

    def of(self, batch: Batch, anchor: Pairs) -> Self:
        powers = (0,) if not batch.weighted else (2,) if self.frequency else POWERS
        return replace(self, sums=sum_quartics(batch, anchor, powers))

    def gram(self, power: int, size: int) -> Pairs:
        """The Gram matrix of the columns' products by twos, with the weights raised to half of `power`."""
        return Pairs(self.sums.cells[min(power, len(self.sums) - 1)][:, packing(size).places].swapaxes(0, 1))

    def rebased(self, mixing: Pairs) -> Self:
        rows, columns = packing(len(mixing)).distinct
        grams = (remix(self.gram(p, mixing.shape[1]), mixing, mixing) for p in range(len(self.sums)))
        return replace(self, sums=Pairs(np.stack([gram.cells[rows, :, columns].T for gram in grams])))

    def __add__(self, other: Self) -> Self:
        a, b = self.sums, other.sums
        if len(a) != len(b):
            a, b = (sums if len(sums) > 1 else sums[[0] * len(POWERS)] for sums in (a, b))
        return replace(self, sums=a + b)

    def export(self) -> Saved:
        return {"fourth": self.sums.cells}

    def restore(self, saved: Saved, size: int) -> Self:
        sums = saved_pairs(saved["fourth"], (1, len(POWERS)), math.comb(size + 3, 4), "fourth moments")
        return replace(self, sums=sums)


def fourth_products(solution: Solution, what: str) -> Products:
    """A function of (power, left, right): the sums of √w^power times two of left's columns times two of right's.

    Each row of `left` and `right` makes a column from (1, x, y). Frequency weights count rows at any power. With
    an odd power, only the products that include the ones are known.
    """
    (moments, anchor), state = part_of(solution, FourthMoments, what), solution.state
    if not np.isfinite(moments.sums.cells).all():
        raise StreamolsError(f"{what} needs fourth powers, and these overflow: rescale the largest column")
    labels = "w", *solution.labels[1:], solution.method.target
    for label, total in zip(labels, [state.weight, *solution.pivots[1:], solution.rss], strict=True):
        if total and state.weight and total / max(state.weight, state.count) < 1e-135:
            raise DataError(f"{what} needs its fourth powers, and they underflow; rescale it", label)
    size = anchor.shape[1]
    return lambda power, left, right: remix(moments.gram(power, size), left @ anchor, right @ anchor)
