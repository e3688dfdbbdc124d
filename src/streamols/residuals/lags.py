"""Sums over neighbouring rows, for the residuals' autocorrelations and for Newey-West errors.

With v = √w times the anchored columns, every sum runs over the windows of L + 1 consecutive rows. Those that
straddle two stretches of rows are found from the L rows that each keeps at either end.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import ClassVar, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..inputs.batch import Batch
from ..inputs.values import Saved
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.quartics import ROWS, accumulate_moving_sums, anchor_rows, sum_differences
from ..threads import Ranges, share_rows
from .anchored import saved_pairs
from .fourth_moments import gram_room, remix, remix_rows

_PIECE_CELLS = 2**17


def _joined(*stretches: Pairs) -> Pairs:
    return Pairs(np.concatenate([stretch.cells for stretch in stretches], axis=2))


def _mirrored(uppers: np.ndarray) -> np.ndarray:
    return uppers + np.triu(uppers, 1).swapaxes(1, 2)


def _gram_of_moving_sums(columns: np.ndarray, width: int) -> Pairs:
    twos = len(columns) * (len(columns) + 1) // 2
    sums, places = np.zeros((1, 2, twos * twos)), np.arange(twos)
    plan = np.column_stack([places, places, places * twos])
    line = aligned_zeros(2, 2, ROWS + width + 2 * LANES)
    accumulate_moving_sums(sums, plan, columns, width, line, *gram_room(twos, columns.shape[2]))
    return Pairs(_mirrored(sums.reshape(2, twos, twos)).swapaxes(0, 1))


@dataclass(frozen=True, eq=False)
class Lags:
    longest: int  # L
    head: Pairs  # a row for each column: its first L values
    tail: Pairs  # and its last L
    totals: Pairs  # its sum
    differences: Pairs  # in one row, for each lag l the Gram matrix of v[t] − v[t − l], from t = L on
    bartlett: Pairs | None  # the Gram matrix of each window's sums of the products by twos
    remedy: ClassVar[str] = (
        "the order of the rows: learn them with OLS(lags=...). Windows, decay and fits of several groups have none"
    )

    @staticmethod
    def blank(longest: int, with_bartlett: bool) -> Lags:
        return Lags.of_columns(np.zeros((2, 2, 0)), longest, with_bartlett)

    @staticmethod
    def of_columns(cells: np.ndarray, longest: int, with_bartlett: bool) -> Lags:
        """From the cells of `Pairs` that have a row for each column of v."""
        size, columns = len(cells), np.concatenate([cells, np.zeros((len(cells), 2, LANES))], axis=2)
        upper = np.zeros((longest, size, size))
        sum_differences(upper, columns, scratch_block(size))
        return Lags(
            longest,
            Pairs(cells[:, :, :longest].copy()),
            Pairs(cells[:, :, -longest:].copy()),
            Pairs.of(cells.sum(axis=2).sum(axis=1, keepdims=True)),
            Pairs.of(_mirrored(upper).reshape(1, -1)),
            _gram_of_moving_sums(columns, longest + 1) if with_bartlett else None,
        )

    def _like(self, cells: np.ndarray) -> Lags:
        return Lags.of_columns(cells, self.longest, self.bartlett is not None)

    def emptied(self) -> Lags:
        return Lags.blank(self.longest, self.bartlett is not None)

    def of(self, batch: Batch, anchor: Pairs) -> Lags:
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

    def rebased(self, mixing: Pairs) -> Lags:
        shares = mixing.rounded()
        differences = Pairs.of((shares @ self._grams() @ shares.T).reshape(1, -1))
        head, tail, totals = (mixing @ values for values in (self.head, self.tail, self.totals))
        bartlett = self.bartlett and remix(self.bartlett, mixing, mixing)
        return Lags(self.longest, head, tail, totals, differences, bartlett)

    def squared_differences(self) -> np.ndarray:
        """For the sums of one column: at each lag l, the sum of (v[t] − v[t − l])² over all the rows."""
        head = self.head.rounded()[0]
        early = [((head[lag:] - head[:-lag]) ** 2).sum() for lag in range(1, self.longest + 1)]
        return self.differences.rounded()[0] + early

    def newey_west(self, columns: Pairs, residual: Pairs) -> np.ndarray:
        """Σ (1 − |l| / (L + 1))·s[t]·s[t − l]' over the rows and lags, for the scores s = column·residual.

        Two rows l apart share L + 1 − l windows, once the series has L zeros at each end.
        """
        zeros = self._like(np.zeros((len(self.head), 2, self.longest)))
        bartlett = (zeros + self + zeros).bartlett
        assert bartlett is not None
        # With the residual first, the products by twos begin with its square and then the scores.
        both, scores = Pairs.stacked(residual, columns), slice(1, len(columns) + 1)
        halfway = remix_rows(bartlett, both)[scores]
        return remix_rows(halfway.T, both)[scores].rounded() / (self.longest + 1)

    def export(self) -> Saved:
        return {"lags": {name: value.cells for name, value in vars(self).items() if isinstance(value, Pairs)}}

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
