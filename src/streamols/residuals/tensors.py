"""Fourth moments as a packed symmetric tensor: summing them over rows, and changing their basis."""

from __future__ import annotations

from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ..compiler.grids import aligned_zeros
from ..inputs.batch import Batch
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.gram import TILE
from ..kernels.quartics import ROWS, accumulate_quartics
from ..threads import Ranges, share_rows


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
