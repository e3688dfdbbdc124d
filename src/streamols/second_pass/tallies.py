"""What a second pass can add up. Each is a `Tally`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..kernels.rescoring import add_by_code, add_products, sum_windows
from ..machine import refuse_past_memory
from ..residuals.clusters import summed_by
from ..sources.source import SourceBatch
from .scoring import Scores
from .ways import Cells

Recoding = Sequence[np.ndarray]
_FITTED_ALONE = 1e-10  # a row whose leverage is within this of 1 has a residual of 0, and says nothing


def _free_share(leverage: np.ndarray) -> np.ndarray:
    return np.where(leverage < 1 - _FITTED_ALONE, 1 - leverage, np.inf)


def _products(columns: np.ndarray) -> np.ndarray:
    total = np.zeros((len(columns) + 1, len(columns) + 2))
    add_products(total, columns, len(columns))
    upper = np.triu(total[:-1, :-2])
    return upper + np.triu(upper, 1).T


def products_of_lines(lines: np.ndarray) -> np.ndarray:
    columns = aligned_zeros(lines.shape[1], -(-len(lines) // LANES) * LANES)
    columns[:, : len(lines)] = lines.T
    return _products(columns)


@dataclass
class RowProducts:
    power: int
    frequency: bool
    total: np.ndarray | float = 0.0

    def begun(self, batch: SourceBatch, cells: Cells) -> Self:
        return replace(self, total=0.0)

    def take(self, scores: Scores) -> None:
        own = scores.scores
        if self.frequency:  # each of a row's w copies has a w-th of its score
            own /= np.sqrt(np.where(scores.weights > 0, scores.weights, 1.0))
        if self.power:
            own *= _free_share(scores.leverage(self.frequency)) ** (-self.power / 2)
        self.total = self.total + _products(own)

    def join(self, later: Self, recoding: Recoding = ()) -> Self:
        return replace(self, total=self.total + later.total)


def bartlett(scores: np.ndarray, lags: int, length: int | None = None) -> np.ndarray:
    """Two rows l apart share L + 1 − l windows of L + 1 rows, so the sum is that of the moving sums' products."""
    length = scores.shape[1] if length is None else length
    sums = np.empty((len(scores), -(-(length + lags) // LANES) * LANES))
    sum_windows(sums, np.ascontiguousarray(scores), length, lags + 1)
    return _products(sums) / (lags + 1)


@dataclass
class NeighbourProducts:
    """Newey and West's sum over the rows that count, and the first and last `lags` of their scores."""

    lags: int
    total: np.ndarray | float = 0.0
    ends: tuple[np.ndarray, np.ndarray] | None = None

    def begun(self, batch: SourceBatch, cells: Cells) -> Self:
        return type(self)(self.lags)

    def take(self, scores: Scores) -> None:
        length, counted = scores.rows.stop - scores.rows.start, scores.weights > 0
        own = scores.scores if counted[:length].all() else scores.scores[:, counted]
        length = min(length, own.shape[1])
        ends = own[:, : min(self.lags, length)].copy(), own[:, max(length - self.lags, 0) : length].copy()
        self.join(type(self)(self.lags, bartlett(own, self.lags, length), ends))

    def join(self, later: Self, recoding: Recoding = ()) -> Self:
        self.total, lags = self.total + later.total, self.lags
        if self.ends and later.ends:
            (head, left), (right, tail) = self.ends, later.ends
            self.total += (
                bartlett(np.hstack([left, right]), lags) - bartlett(left, lags) - bartlett(right, lags)
            )
            tail = np.hstack([left, tail])
            self.ends = np.hstack([head, right])[:, :lags], tail[:, max(tail.shape[1] - lags, 0) :]
        self.ends = self.ends or later.ends
        return self


@dataclass
class CellScores:
    """A line of the weight and the scores for each combination of clusters, which may be in several `parts`."""

    width: int
    # The clusters by way, and the lines.
    parts: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    codes: np.ndarray | None = None  # of the rows of the batch that it was begun for

    def begun(self, batch: SourceBatch, cells: Cells) -> Self:
        parts = (
            [(cells.ways, aligned_zeros(cells.ways.shape[1], (self.width + LANES) // LANES * LANES))]
            if cells.ways.size
            else []
        )
        return type(self)(self.width, parts, cells.codes)

    def take(self, scores: Scores) -> None:
        assert self.codes is not None
        add_by_code(self.parts[0][1], self.codes[scores.rows], scores.memory)

    def join(self, later: Self, recoding: Recoding = ()) -> Self:
        for ways, lines in later.parts:
            if recoding:
                ways = np.array(
                    [ours[way] if len(ours) else way for ours, way in zip(recoding, ways, strict=True)]
                )
            if self.parts and self.parts[-1][0] is ways:  # another thread's share of one batch
                np.add(self.parts[-1][1], lines, out=self.parts[-1][1])
            else:
                self.parts.append((ways, lines))
        if len(self.parts) > 2 and sum(len(lines) for _, lines in self.parts[1:]) > len(self.parts[0][1]):
            self._compact()
        return self

    def _compact(self) -> None:
        count = sum(len(lines) for _, lines in self.parts)
        refuse_past_memory(16 * count * (self.width + 3), f"the scores of {count:,} combinations of clusters")
        ways, lines = (
            np.hstack([ways for ways, _ in self.parts]),
            np.vstack([lines[:, : 1 + self.width] for _, lines in self.parts]),
        )
        firsts, lines = summed_by(ways, lines)
        self.parts = [(ways[:, firsts], lines)]

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The clusters and the scores of the cells that have a row that counts."""
        if len(self.parts) > 1:
            self._compact()
        ways, lines = self.parts[0]
        used = slice(None) if lines[:, 0].all() else lines[:, 0] > 0
        return ways[:, used], lines[used, 1 : 1 + self.width]


@dataclass
class Residuals:
    """Each piece's residuals over its fitted values."""

    parts: list[np.ndarray] = field(default_factory=list)

    def begun(self, batch: SourceBatch, cells: Cells) -> Self:
        return type(self)()

    def take(self, scores: Scores) -> None:
        both = np.where(scores.weights > 0, [scores.residuals, scores.targets - scores.residuals], np.nan)
        self.parts.append(both[:, : scores.rows.stop - scores.rows.start])

    def join(self, later: Self, recoding: Recoding = ()) -> Self:
        self.parts += later.parts
        return self


@dataclass
class Influence:
    """The rows with the largest w·e²·h / (1 − h)², each as that, its origin, its row, e, h and w·e²."""

    count: int
    frequency: bool
    rows: list[tuple[float, str, object, float, float, float]] = field(default_factory=list)
    batch: SourceBatch | None = None

    def begun(self, batch: SourceBatch, cells: Cells) -> Self:
        return replace(self, rows=[], batch=batch)

    def take(self, scores: Scores) -> None:
        assert self.batch
        leverage, e = scores.leverage(self.frequency), scores.residuals
        squares = e * e * (1.0 if self.frequency else scores.weights)
        pulls = np.where(scores.weights > 0, squares * leverage / _free_share(leverage) ** 2, -1.0)
        for r in np.argpartition(-pulls, min(self.count, len(pulls) - 1))[: self.count].tolist():
            if pulls[r] >= 0:
                place = self.batch.origin, self.batch.rows[scores.rows.start + r]
                self.rows.append(
                    (float(pulls[r]), *place, float(e[r]), float(leverage[r]), float(squares[r]))
                )

    def join(self, later: Self, recoding: Recoding = ()) -> Self:
        return replace(
            self, rows=sorted(self.rows + later.rows, key=lambda row: -row[0])[: self.count], batch=None
        )
