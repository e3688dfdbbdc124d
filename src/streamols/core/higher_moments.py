"""Fourth moments and lagged products, which give robust errors and tests of the residuals in one pass.

With v = √w times the anchored columns, every sum runs over the windows of L + 1 consecutive rows. Those that
straddle two stretches of rows are found from the L rows that each keeps at either end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import add
from typing import ClassVar, NamedTuple, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..data.batch import Batch
from ..data.blocks import scratch_block
from ..data.values import Saved
from ..errors import DataError, StreamolsError
from ..threads import Ranges, share_rows
from .accumulate import TILE
from .algebra import ExactMatrix
from .residual_kernels import ROWS, accumulate_moving_sums, accumulate_quartics, anchor_rows, sum_differences
from .residual_sums import part_of, saved_pairs
from .solve import Solution


class Packing(NamedTuple):
    """Where things are, in the order that `core.residual_kernels` describes."""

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
    """The memory in which `core.residual_kernels.add_gram` works."""
    stride = -(-min(ROWS, rows) // 16) * 16 + 8
    return aligned_zeros(TILE + columns, 2, stride), np.zeros((TILE + 1, 2, TILE + columns))


def sum_quartics(batch: Batch, anchor: ExactMatrix, powers: tuple[int, ...]) -> ExactMatrix:
    """For each power p, the sums of w^(p/2) times four anchored columns. The batch must have been checked."""
    layout = packing(len(anchor))

    def learn(ranges: Ranges) -> ExactMatrix:
        sums = np.zeros((len(powers), 2, len(layout.distinct[0])))
        fixed, block = (np.array(powers, np.int64), anchor.cells, layout.plan), scratch_block(len(anchor))
        room = block, *gram_room(len(layout.places), batch.length)
        for start, stop in ranges:
            piece = batch.piece(start, stop)
            accumulate_quartics(
                sums, *fixed, piece.table, piece.length, *room, np.zeros(len(anchor) + 1, np.int64)
            )
        return ExactMatrix(sums)

    row_cost = len(powers) * len(layout.distinct[0]) / 8
    step = min(batch.step, ROWS * (1 + int(1e5 / row_cost)))  # short enough for an interrupt to be prompt
    return reduce(add, share_rows(learn, batch.length, step, row_cost))


def remix_rows(gram: ExactMatrix, mixing: ExactMatrix) -> ExactMatrix:
    """From a row for each product of two old columns to one for each product of two rows of `mixing`."""
    new, old = mixing.shape
    cells = gram.cells[packing(old).twos].swapaxes(1, 2)  # (old, part, old, column)
    for other in (old, new):
        mixed = mixing @ ExactMatrix(cells.reshape(old, 2, -1))
        cells = mixed.cells.reshape(new, 2, other, -1).swapaxes(0, 2)
    first, second = np.triu_indices(new)
    return ExactMatrix(cells[first, :, second])


def remix(gram: ExactMatrix, left: ExactMatrix, right: ExactMatrix) -> ExactMatrix:
    """From the Gram matrix of some columns' products by twos, that of two of left's with two of right's.

    Each row of `left` and `right` makes a new column from the old ones.
    """
    return remix_rows(remix_rows(gram, left).T, right).T


POWERS = (0, 1, 2, 3, 4)  # of √w, all of which a fit with precision weights needs
Products = Callable[[int, ExactMatrix, ExactMatrix], ExactMatrix]


@dataclass(frozen=True, eq=False)
class FourthMoments:
    frequency: bool
    # Packed: a row for each of POWERS, or one row if they would all be the same.
    sums: ExactMatrix = field(default_factory=lambda: ExactMatrix.of(np.zeros((1, math.comb(5, 4)))))
    remedy: ClassVar[str] = (
        "fourth moments: learn the rows with `fourth_moments=True`, or give a second pass up to 50 features. "
        "A clustered or within fit has none"
    )

    def emptied(self) -> FourthMoments:
        return FourthMoments(self.frequency)

    def of(self, batch: Batch, anchor: ExactMatrix) -> Self:
        powers = (0,) if not batch.weighted else (2,) if self.frequency else POWERS
        return replace(self, sums=sum_quartics(batch, anchor, powers))

    def gram(self, power: int, size: int) -> ExactMatrix:
        """The Gram matrix of the columns' products by twos, with the weights raised to half of `power`."""
        return ExactMatrix(
            self.sums.cells[min(power, len(self.sums) - 1)][:, packing(size).places].swapaxes(0, 1)
        )

    def rebased(self, mixing: ExactMatrix) -> Self:
        rows, columns = packing(len(mixing)).distinct
        grams = (remix(self.gram(p, mixing.shape[1]), mixing, mixing) for p in range(len(self.sums)))
        return replace(self, sums=ExactMatrix(np.stack([gram.cells[rows, :, columns].T for gram in grams])))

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


_PIECE_CELLS = 2**17


def _joined(*stretches: ExactMatrix) -> ExactMatrix:
    return ExactMatrix(np.concatenate([stretch.cells for stretch in stretches], axis=2))


def _mirrored(uppers: np.ndarray) -> np.ndarray:
    return uppers + np.triu(uppers, 1).swapaxes(1, 2)


def _gram_of_moving_sums(columns: np.ndarray, width: int) -> ExactMatrix:
    twos = len(columns) * (len(columns) + 1) // 2
    sums, places = np.zeros((1, 2, twos * twos)), np.arange(twos)
    plan = np.column_stack([places, places, places * twos])
    line = aligned_zeros(2, 2, ROWS + width + 2 * LANES)
    accumulate_moving_sums(sums, plan, columns, width, line, *gram_room(twos, columns.shape[2]))
    return ExactMatrix(_mirrored(sums.reshape(2, twos, twos)).swapaxes(0, 1))


@dataclass(frozen=True, eq=False)
class Lags:
    longest: int  # L
    head: ExactMatrix  # a row for each column: its first L values
    tail: ExactMatrix  # and its last L
    totals: ExactMatrix  # its sum
    differences: ExactMatrix  # in one row, for each lag l the Gram matrix of v[t] − v[t − l], from t = L on
    bartlett: ExactMatrix | None  # the Gram matrix of each window's sums of the products by twos
    remedy: ClassVar[str] = (
        "the order of the rows: learn them with OLS(lags=...). Windows, decay and fits of several groups have none"
    )

    @staticmethod
    def blank(longest: int, with_bartlett: bool) -> Lags:
        return Lags.of_columns(np.zeros((2, 2, 0)), longest, with_bartlett)

    @staticmethod
    def of_columns(cells: np.ndarray, longest: int, with_bartlett: bool) -> Lags:
        """From the cells of `ExactMatrix` that have a row for each column of v."""
        size, columns = len(cells), np.concatenate([cells, np.zeros((len(cells), 2, LANES))], axis=2)
        upper = np.zeros((longest, size, size))
        sum_differences(upper, columns, scratch_block(size))
        return Lags(
            longest,
            ExactMatrix(cells[:, :, :longest].copy()),
            ExactMatrix(cells[:, :, -longest:].copy()),
            ExactMatrix.of(cells.sum(axis=2).sum(axis=1, keepdims=True)),
            ExactMatrix.of(_mirrored(upper).reshape(1, -1)),
            _gram_of_moving_sums(columns, longest + 1) if with_bartlett else None,
        )

    def _like(self, cells: np.ndarray) -> Lags:
        return Lags.of_columns(cells, self.longest, self.bartlett is not None)

    def emptied(self) -> Lags:
        return Lags.blank(self.longest, self.bartlett is not None)

    def of(self, batch: Batch, anchor: ExactMatrix) -> Lags:
        size = len(anchor)

        def stretch(start: int, stop: int) -> Lags:
            piece, cells = batch.piece(start, stop), np.empty((size, 2, stop - start + LANES))
            missing = np.zeros(size + 1, np.int64)
            count = anchor_rows(cells, anchor.cells, piece.table, piece.length, scratch_block(size), missing)
            return self._like(cells[:, :, :count])

        def learn(ranges: Ranges) -> Lags:
            return reduce(add, (stretch(*bounds) for bounds in ranges), self._like(np.zeros((size, 2, 0))))

        row_cost = self.longest * size * size / 16 + (self.bartlett is not None) * size**4 / 40
        step = max(8 * self.longest, min(batch.step, _PIECE_CELLS // size))
        return reduce(add, share_rows(learn, batch.length, step, row_cost))

    def __add__(self, other: Lags) -> Lags:
        """The sums of these rows followed by the other's."""
        if not self.head.shape[1]:
            return other
        seam, longest = self._like(_joined(self.tail, other.head).cells), self.longest
        return Lags(
            longest,
            _joined(self.head, other.head)[:, :longest],
            _joined(self.tail, other.tail)[:, -longest:],
            self.totals + other.totals,
            self.differences + seam.differences + other.differences,
            self.bartlett
            and seam.bartlett
            and other.bartlett
            and self.bartlett + seam.bartlett + other.bartlett,
        )

    def _grams(self) -> np.ndarray:
        return self.differences.rounded().reshape(self.longest, len(self.head), -1)

    def rebased(self, mixing: ExactMatrix) -> Lags:
        shares = mixing.rounded()
        differences = ExactMatrix.of((shares @ self._grams() @ shares.T).reshape(1, -1))
        head, tail, totals = (mixing @ values for values in (self.head, self.tail, self.totals))
        bartlett = self.bartlett and remix(self.bartlett, mixing, mixing)
        return Lags(self.longest, head, tail, totals, differences, bartlett)

    def squared_differences(self) -> np.ndarray:
        """For the sums of one column: at each lag l, the sum of (v[t] − v[t − l])² over all the rows."""
        head = self.head.rounded()[0]
        early = [((head[lag:] - head[:-lag]) ** 2).sum() for lag in range(1, self.longest + 1)]
        return self.differences.rounded()[0] + early

    def newey_west(self, columns: ExactMatrix, residual: ExactMatrix) -> np.ndarray:
        """Σ (1 − |l| / (L + 1))·s[t]·s[t − l]' over the rows and lags, for the scores s = column·residual.

        Two rows l apart share L + 1 − l windows, once the series has L zeros at each end.
        """
        zeros = self._like(np.zeros((len(self.head), 2, self.longest)))
        bartlett = (zeros + self + zeros).bartlett
        assert bartlett is not None
        # With the residual first, the products by twos begin with its square and then the scores.
        both, scores = ExactMatrix.stacked(residual, columns), slice(1, len(columns) + 1)
        halfway = remix_rows(bartlett, both)[scores]
        return remix_rows(halfway.T, both)[scores].rounded() / (self.longest + 1)

    def export(self) -> Saved:
        return {
            "lags": {
                name: value.cells for name, value in vars(self).items() if isinstance(value, ExactMatrix)
            }
        }

    def restore(self, saved: Saved, size: int) -> Self:
        cells, twos = saved["lags"], size * (size + 1) // 2
        ends = size, min(cells["head"].shape[-1], self.longest)
        shapes = {
            "head": ends,
            "tail": ends,
            "totals": (size, 1),
            "differences": (1, self.longest * size * size),
        }
        shapes |= {"bartlett": (twos, twos)} if self.bartlett else {}
        restored = {
            name: saved_pairs(cells[name], [rows], columns, "lags")
            for name, (rows, columns) in shapes.items()
        }
        return replace(self, **restored)  # type: ignore[arg-type]
