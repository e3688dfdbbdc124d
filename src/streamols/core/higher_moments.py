"""Fourth moments and lagged products, which give robust errors and tests of the residuals in one pass.

The columns are first made residuals on one another by an anchor, so that no later step has much to cancel. Fourth
moments are the Gram matrix of their products by twos, which are ordered (0,0), (0,1), ..., (1,1), (1,2), ... Of that
matrix only the cells (i,j)·(k,l) with j ≤ k are distinct; they end each row, and the sums hold them row after row.

With v = √w times the anchored columns, every lagged sum runs over the windows of L + 1 consecutive rows. Those that
straddle two stretches of rows are found from the L rows that each keeps at either end.

Below, `size` counts the columns (1, x, y), and an axis of 2 holds the parts of a double-double.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import add
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from ..compiler.double_double import exact, high, low
from ..compiler.grids import Grid, aligned_zeros, below, floats, highs, paired, size_of, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from ..compiler.vectors import counting, fma, lane_sum, splat, sqrt, where
from ..data.batch import Batch, Piece
from ..data.blocks import BLOCK, load_block, scratch_block, screen
from ..data.values import Saved
from ..errors import DataError, StreamolsError
from ..threads import Ranges, share_rows
from .accumulate import SPARE_AHEAD, TILE, nothing_ahead, sum_tiles, weighted_norm
from .algebra import ExactMatrix
from .residual_sums import part_of, saved_pairs
from .scatter import zero_sums
from .solve import Solution
from .state import mirrored

Total = TypeVar("Total")
_PIECE_CELLS = 2**17  # so that a piece's anchored columns stay in the cache
ROWS = 256  # at a time
# A line of the plan: a product, the first distinct cell of its row, and the place in the sums of that row's 0.
PRODUCT, START, OFFSET = 0, 1, 2


@kernel
def anchor_rows(
    out: Floats3D, weights: Floats, anchor: Floats3D, table: Ints2D, length: int, memory: Floats2D
) -> int:
    """Solve anchor·out = (1, x, y) for each row of a checked piece that counts, and return how many do.

    out: (size, 2, length + LANES). weights: (length + LANES,), gains the rows' weights; if it is empty, each row is
    multiplied by √w instead. anchor: (size, 2, size), a unit lower triangle. table, length, memory: as in `accumulate`.
    """
    block, columns, shares = floats(memory), spans(paired(floats(out))), paired(floats(anchor))
    size, count, kept, missing = len(anchor), 0, np.empty(BLOCK, np.int64), np.zeros(len(table) + 1, np.int64)
    given = size if len(table) == size else 0
    for first in range(0, length, BLOCK):
        rows = min(BLOCK, length - first)
        load_block(block, table, first, rows, length)
        rows = screen(block, len(table), given, rows, missing, kept)
        for i in range(size):
            for r in range(0, rows, LANES):
                columns[i, count + r] = exact(spans(block)[i, r])
            for p in range(i):
                share = shares[i, p]
                for r in range(count, count + rows, LANES):
                    columns[i, r] -= share * columns[p, r]
        for r in range(0, rows, LANES):
            if len(weights):
                spans(floats(weights))[0, count + r] = spans(block)[given, r]
            elif given:
                for j in range(size):
                    columns[j, count + r] *= sqrt(spans(block)[given, r])
        count += rows
    return count


@kernel
def sum_differences(grams: Floats3D, columns: Floats3D, length: int, memory: Floats2D) -> None:
    """Add to the upper triangle of `grams[l − 1]` the products of v[t] − v[t − l], for t from the longest lag on.

    Anchored columns are all but orthogonal, so a residual cancels nothing, and floats do for its squares.
    grams: (lags, size, size). columns: (size, 2, length + LANES or more). `memory` is scratch.
    """
    values, gaps = spans(paired(floats(columns))), spans(floats(memory))
    for first in range(len(grams), length, BLOCK):
        rows = min(BLOCK, length - first)
        for lag in range(1, len(grams) + 1):
            for j in range(len(columns)):
                for r in range(0, rows, LANES):
                    now, then = values[j, first + r], values[j, first + r - lag]
                    gap = high(now) - high(then) + (low(now) - low(then))
                    gaps[j, r] = where(counting(r) < rows, gap, 0.0)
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


@helper
def _add_gram(
    sums: Grid, gram: Grid, room: Grid, weights: Grid, plan: Ints2D, rows: int, ahead: Ints
) -> None:
    """Add the plan's rows of the weighted Gram matrix of the products in `room` to the sums, a tile at a time.

    The tile's weighted products take the first TILE places of `room`, so `gram` needs only those rows.
    """
    end, norms = size_of(gram), highs(below(gram, TILE))
    for j in range(TILE, end):
        norms[0, j] = weighted_norm(highs(below(room, j)), weights, rows)
    for first in range(0, len(plan), TILE):
        count = min(TILE, len(plan) - first)
        for a in range(count):
            product = TILE + plan[first + a, PRODUCT]
            norms[0, a] = norms[0, product]
            for r in range(0, rows, LANES):
                spans(room)[a, r] = spans(room)[product, r] * spans(weights)[0, r]
        sum_tiles(gram, room, room, norms, rows, 0, TILE + plan[first, START], end, ahead)
        for a in range(count):
            for j in range(plan[first + a, START], end - TILE):
                sums[0, plan[first + a, OFFSET] + j] += gram[a, TILE + j]


@kernel
def add_fourth_moments(
    sums: Floats3D,
    plan: Ints2D,
    columns: Floats3D,
    weights: Floats2D,
    width: int,
    line: Floats3D,
    room: Floats3D,
    gram: Floats3D,
) -> None:
    """Add to `sums[p]` the Gram matrix, weighted by `weights[p]`, of the sums of the columns' products by twos over
    every `width` consecutive rows. With a width of 1 those are the fourth moments.

    sums: (powers, 2, cells). plan: a line for each product, and then those that odd powers get instead.
    columns: (size, 2, rows + LANES or more), padded with 0. weights: (powers, windows + LANES).
    line, room, gram: scratch.
    """
    values, windows = spans(paired(floats(columns))), below(paired(floats(room)), TILE)
    count, twos, ahead = weights.shape[1] - LANES, len(room) - TILE, np.empty(SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for first in range(0, count, ROWS):
        rows, place = min(ROWS, count - first), 0
        for i in range(len(columns)):
            for j in range(i, len(columns)):
                products = paired(floats(line)) if width > 1 else below(windows, place)
                for r in range(0, rows + width - 1, LANES):
                    spans(products)[0, r] = values[i, first + r] * values[j, first + r]
                if width > 1:
                    _moving_sums(below(windows, place), products, width, rows)
                place += 1
        for p in range(len(sums)):
            total, lines = below(paired(floats(sums)), p), plan[twos:] if p & 1 else plan[:twos]
            given = floats(weights[p, first:])
            _add_gram(total, paired(floats(gram)), paired(floats(room)), given, lines, rows, ahead)


class Packing(NamedTuple):
    """Where the products by twos and the distinct fourth moments are."""

    twos: np.ndarray  # the place of the product of columns i and j
    plan: np.ndarray  # for `add_fourth_moments`; in the order of the starts, so that a tile wastes little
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


def _fourth_moments(
    cells: int, plan: np.ndarray, columns: np.ndarray, weights: np.ndarray, width: int
) -> np.ndarray:
    """The sums of `add_fourth_moments`, which have so many cells."""
    sums, places = np.zeros((len(weights), 2, cells)), TILE + math.comb(len(columns) + 1, 2)
    room = aligned_zeros(places, 2, -(-min(ROWS, weights.shape[1]) // 16) * 16 + 8)
    line, gram = aligned_zeros(1, 2, ROWS + width + 2 * LANES), np.zeros((TILE + 1, 2, places))
    add_fourth_moments(sums, plan, columns, weights, width, line, room, gram)
    return sums


def _summed(
    sum_of: Callable[..., Total], batch: Batch, anchor: ExactMatrix, scaled: bool, step: int, row_cost: float
) -> Total:
    """The total of `sum_of(columns, count, weights)` over a batch's pieces, in their order, on all cores.

    Its arguments are from `anchor_rows`. The columns are padded with 0, and if `scaled` they have √w in them.
    """

    def learn(ranges: Ranges) -> Total:
        room, block = min(step, batch.length) + LANES, scratch_block(len(anchor))
        columns, weights = zero_sums(len(anchor), room), np.zeros(0 if scaled else room)

        def of_piece(piece: Piece) -> Total:
            count = anchor_rows(columns, weights, anchor.cells, piece.table, piece.length, block)
            columns[:, :, count : count + LANES] = 0.0
            return sum_of(columns, count, weights[: count + LANES])

        return reduce(add, (of_piece(batch.piece(*bounds)) for bounds in ranges))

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

    def of(self, batch: Batch, anchor: ExactMatrix) -> Self:
        """Of a checked batch: for each power p, the sums of √w^p times four anchored columns."""
        layout, has_powers = packing(len(anchor)), batch.weighted and not self.frequency
        cells = len(layout.distinct[0])

        def sum_of(columns: np.ndarray, _: int, w: np.ndarray) -> ExactMatrix:
            """Rows with no weights have a w of 1."""
            powers = np.array([w**0, root := np.sqrt(w), w, w * root, w * w]) if has_powers else w[None]
            return ExactMatrix(_fourth_moments(cells, layout.plan, columns, powers, 1))

        row_cost = (len(POWERS) if has_powers else 1) * cells / 8
        prompt = ROWS * (1 + int(4e5 / row_cost))  # rows that do not keep an interrupt waiting
        step = min(prompt, max(ROWS, _PIECE_CELLS // len(anchor)))
        return replace(self, sums=_summed(sum_of, batch, anchor, False, step, row_cost))

    def gram(self, power: int, size: int) -> ExactMatrix:
        """The Gram matrix of the columns' products by twos, with the weights raised to half of `power`."""
        packed = self.sums.cells[min(power, len(self.sums) - 1)]
        return ExactMatrix(packed[:, packing(size).places].swapaxes(0, 1))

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


def _joined(*stretches: ExactMatrix) -> ExactMatrix:
    return ExactMatrix(np.concatenate([stretch.cells for stretch in stretches], axis=2))


def _gram_of_moving_sums(columns: np.ndarray, count: int, width: int) -> ExactMatrix:
    places = np.arange(twos := math.comb(len(columns) + 1, 2))
    plan = np.column_stack([places, places, places * twos])
    sums = _fourth_moments(twos * twos, plan, columns, np.ones((1, max(count - width + 1, 0) + LANES)), width)
    return ExactMatrix(mirrored(sums.reshape(2, twos, twos).swapaxes(0, 1)))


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
        return Lags._of_columns(np.zeros((2, 2, LANES)), 0, longest, with_bartlett)

    @staticmethod
    def _of_columns(columns: np.ndarray, count: int, longest: int, with_bartlett: bool) -> Lags:
        """columns: (size, 2, count + LANES or more), the values of v and then padding."""
        upper, cells = np.zeros((longest, len(columns), len(columns))), columns[:, :, :count]
        sum_differences(upper, columns, count, scratch_block(len(columns)))
        return Lags(
            longest,
            ExactMatrix(cells[:, :, :longest].copy()),
            ExactMatrix(cells[:, :, -longest:].copy()),
            ExactMatrix.of(cells.sum(axis=2).sum(axis=1, keepdims=True)),
            ExactMatrix.of(mirrored(upper.swapaxes(0, 1)).swapaxes(0, 1).reshape(1, -1)),
            _gram_of_moving_sums(columns, count, longest + 1) if with_bartlett else None,
        )

    def _like(self, columns: np.ndarray, count: int) -> Lags:
        return Lags._of_columns(columns, count, self.longest, self.bartlett is not None)

    def of(self, batch: Batch, anchor: ExactMatrix) -> Lags:
        size = len(anchor)
        row_cost = self.longest * size * size / 16 + (self.bartlett is not None) * size**4 / 40
        step = max(8 * self.longest, _PIECE_CELLS // size)
        return _summed(
            lambda columns, count, _: self._like(columns, count), batch, anchor, True, step, row_cost
        )

    def __add__(self, other: Lags) -> Lags:
        """The sums of these rows followed by the other's."""
        if not self.head.shape[1]:
            return other
        ends = _joined(self.tail, other.head, ExactMatrix.of(np.zeros((len(self.head), LANES))))
        parts = self, self._like(ends.cells, ends.shape[1] - LANES), other
        return Lags(
            self.longest,
            _joined(self.head, other.head)[:, : self.longest],
            _joined(self.tail, other.tail)[:, -self.longest :],
            self.totals + other.totals,
            reduce(add, (part.differences for part in parts)),
            self.bartlett and reduce(add, (part.bartlett for part in parts if part.bartlett)),
        )

    def rebased(self, mixing: ExactMatrix) -> Lags:
        shares, grams = mixing.rounded(), self.differences.rounded().reshape(self.longest, len(self.head), -1)
        differences = ExactMatrix.of((shares @ grams @ shares.T).reshape(1, -1))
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
        zeros = self._like(np.zeros((len(self.head), 2, self.longest + LANES)), self.longest)
        bartlett = (zeros + self + zeros).bartlett
        assert bartlett is not None
        # With the residual first, the products by twos begin with its square and then the scores.
        both, scores = ExactMatrix.stacked(residual, columns), slice(1, len(columns) + 1)
        halfway = remix_rows(bartlett, both)[scores]
        return remix_rows(halfway.T, both)[scores].rounded() / (self.longest + 1)

    def export(self) -> Saved:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, ExactMatrix)}
        return {"lags": {name: part.cells for name, part in parts.items()}}

    def restore(self, saved: Saved, size: int) -> Lags:
        def part(name: str, rows: int, columns: int) -> ExactMatrix:
            return saved_pairs(saved["lags"][name], [rows], columns, "lags")

        kept, twos = min(saved["lags"]["head"].shape[-1], self.longest), math.comb(size + 1, 2)
        ends = part("head", size, kept), part("tail", size, kept)
        sums = part("totals", size, 1), part("differences", 1, self.longest * size * size)
        return Lags(self.longest, *ends, *sums, self.bartlett and part("bartlett", twos, twos))
