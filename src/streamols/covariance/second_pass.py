"""The second pass: it gives each declared sum the rows' scores, and checks that they are the rows learned."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..core.algebra import ExactMatrix
from ..core.prediction_kernels import combine_columns
from ..core.solve import Solution
from ..core.state import mirrored
from ..data.batch import Batch, Piece
from ..data.blocks import scratch_block
from ..data.formulas.formula import Formula
from ..data.tables import Table
from ..data.values import Name, Saved
from ..effects.absorbed import Absorbed
from ..errors import StreamolsError
from ..store.spec import Spec
from ..threads import Ranges, share_rows
from .kernels import SEVERAL, demean, find_homes, score_rows
from .sums import ClusterIndex, Placement, Recoding, Scores, Sum, padded

if TYPE_CHECKING:
    from ..io.source import Columns, SourceBatch

_PIECE_CELLS = 2**17  # so that a piece's scores stay in the cache
_READ_AT_ONCE = 16  # pieces, since each read of a frame costs Python some microseconds a column
_AGREEMENT = 1e-8  # of a sum of products, as a share of its columns' norms
_ADVICE = "Give the same data, with the same weights, where and reading options"


class Learned(NamedTuple):
    """How a source's columns made the rows that a model learned. `names` are the features that it made of them."""

    spec: Spec
    names: tuple[Name, ...]
    columns: Columns
    target: str
    formula: str | None  # if the target is an expression
    weights: str | None
    position: Saved  # says how the keys were typed

    def batch(self, table: Table) -> Batch:
        y = table.column(self.target) if self.formula is None else Formula(self.formula).response(table)
        X = Table({name: table.column(name) for name in self.names}) if self.spec.design.open else table
        return self.spec.batch(X, y, None if self.weights is None else table.column(self.weights))


class Scorer(NamedTuple):
    """Makes one fit's columns from the learned (1, x, y): `mixing` times a row, less its levels' `effects`."""

    # The sum's k columns, the residual, the total of the columns that the residual lacks, so that one of the two
    # is NaN if any value is; and the sum's target.
    mixing: ExactMatrix
    effects: np.ndarray  # (levels, padded k + 1)

    @staticmethod
    def of(total: Sum, anchor: ExactMatrix, unanchoring: ExactMatrix, absorbed: Absorbed | None) -> Scorer:
        mixing, effects = (anchored := total.columns @ anchor) @ unanchoring, np.empty((0, 0))
        if absorbed:
            mixing, values = absorbed.combined(anchored)
            effects = aligned_zeros(len(values), padded(len(mixing)))
            effects[:, : len(mixing)] = values
        target = [] if total.target is None else [total.target @ unanchoring]
        return Scorer(
            ExactMatrix.stacked(mixing, ExactMatrix.of(np.ones((1, mixing.shape[1]))), *target), effects
        )

    def for_batch(self, places: np.ndarray, size: int, is_first: bool) -> tuple[np.ndarray, np.ndarray]:
        """Which of a batch's columns it reads, and their mixing. They have `places` among the learned ones, or -1.

        The first scorer reads them all, and so finds the incomplete rows for the others.
        """
        mixing = self.mixing.cells[:, :, places] * (places >= 0)
        mixing[size, 0] = (mixing[size - 1, 0] == 0) * is_first
        read = np.flatnonzero(mixing[:, 0, 1:].any(axis=0))
        return read, mixing.take([0, *(read + 1)], axis=2)


class Scoring:
    """The consumer of a source's batches in a second pass: a `Summable`."""

    def __init__(
        self, learned: Learned, index: ClusterIndex, scorers: list[Scorer], sums: Sequence[Sum]
    ) -> None:
        self.learned, self.scorers, self.sums = learned, scorers, sums
        self.index = index.blank(learned.names if sums[0].finds_homes else ())
        self.position, (self.totals, self.checks) = dict(learned.position), self._blank_checks()

    def restarted(self) -> Self:
        """Itself, with no rows."""
        for total in self.sums:
            total.clear()
        self.index, self.position = self.index.blank(self.index.watched), dict(self.learned.position)
        self.totals, self.checks = self._blank_checks()
        return self

    def _blank_checks(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The count and weight of the rows that count; and for each sum the `checks` of `score_rows`."""
        return np.zeros(2), [np.zeros((2, len(total.columns))) for total in self.sums]

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.index.columns, "label"), **self.learned.columns}

    def take(self, source: SourceBatch) -> None:
        table, origin = Table(source.frame), (source.origin, source.rows)
        batch, placement = self.learned.batch(table), self.index.place(table, self.sums[0].ways)
        known = {name: place for place, name in enumerate(self.learned.names, 1)}
        places = np.array(
            [0, *(known.get(n, -1) for n in batch.names), len(known) + 1, *[-1] * batch.weighted]
        )
        pairs = enumerate(zip(self.scorers, self.sums, strict=True))
        mixings = [scorer.for_batch(places, len(total.columns), n == 0) for n, (scorer, total) in pairs]
        is_counted = np.empty(batch.length, np.int8)

        width = max(len(mixing) for _, mixing in mixings)
        # The 8 keep the rows of a piece's memory off one cache set.
        step = min(batch.step, max(512, _PIECE_CELLS // width)) // 64 * 64 + 8
        height = width * 2 + max(t.spare_rows for t in self.sums) + LANES

        def score(ranges: Ranges) -> tuple[np.ndarray, list[np.ndarray], list[Sum], np.ndarray]:
            (totals, checks), sums = self._blank_checks(), [total.blank() for total in self.sums]
            homes = self.index.homes.copy()
            room = aligned_zeros(height * padded(min(step, batch.length)))
            for piece, given in _pieces(batch, ranges, step):
                memory = room[: height * padded(piece.length)].reshape(height, -1)
                memory[0, : piece.length], memory[0, piece.length :] = given, 0.0
                if placement.keyless is not None:
                    memory[0, : piece.length][placement.keyless[piece.rows]] = 0.0
                block = scratch_block(len(piece.table))
                for scorer, (read, mixing), check, total in zip(
                    self.scorers, mixings, checks, sums, strict=True
                ):
                    # Without spare rows, the k scores take the place of the columns.
                    k = len(total.columns) - 1
                    columns = memory[1 + k + total.spare_rows if total.spare_rows else 1 :]
                    combine_columns(columns[: len(mixing)], mixing, piece.table[read], piece.length, block)
                    for levels in placement.levels:
                        demean(columns, memory[0], levels[piece.rows], scorer.effects)
                    score_rows(memory[1 : 1 + k], columns[: k + 2], memory[0], check)
                    total.add(Scores(piece.rows, placement, origin, memory, columns[:k], *columns[k : k + 3]))
                if (homes != SEVERAL).any():
                    _find_homes(homes, places, piece, placement, memory[0])
                totals += np.count_nonzero(memory[0]), memory[0].sum()
                is_counted[piece.rows] = memory[0, : piece.length] > 0
            return totals, checks, sums, homes

        cost = len(self.sums) * width * (1 + width / 8)
        for part in share_rows(score, batch.length, max(step, min(batch.step, _READ_AT_ONCE * step)), cost):
            self._merge(*part[:3])
            self.index.merge_homes(part[3])
        self.index.check_nesting(placement, is_counted)

    def _merge(
        self, totals: np.ndarray, checks: list[np.ndarray], sums: list[Sum], recoding: Recoding = ()
    ) -> None:
        self.totals += totals
        for our_checks, their_checks, ours, theirs in zip(self.checks, checks, self.sums, sums, strict=True):
            our_checks += their_checks
            ours.merge(theirs, recoding)

    def blank(self) -> Self:
        return type(self)(self.learned, self.index, self.scorers, [total.blank() for total in self.sums])

    def to_bytes(self) -> bytes:
        """Only for another task of the same job, which its engine sends by pickle too."""
        return pickle.dumps((self.index.export(), self.totals, self.checks, self.sums))

    def add(self, result: bytes) -> None:
        index, totals, checks, sums = pickle.loads(result)
        self._merge(totals, checks, sums, self.index.merge(*index))

    def check(self, solutions: Sequence[Solution]) -> None:
        """The rows must have the state's count and weight, and each column its sum of squares and its product with the
        residual. So a single value that is off by a thousandth of its spread shows among a billion rows."""
        (count, weight), state = self.totals, solutions[0].state
        for levels in self.index.levels:
            levels.refuse_twins()
        if count != state.count and not solutions[0].method.frequency:
            if self.index.has_keyless and count < state.count:
                names = " or ".join(repr(name) for levels in self.index.levels for name in levels.columns)
                raise StreamolsError(
                    f"rows that were learned have no value for {names}; streamols.regress leaves them out"
                )
            raise StreamolsError(
                f"the data has {count:,.0f} rows to fit, but {state.count:,.0f} were learned. {_ADVICE}"
            )
        agree = map(_agrees, solutions, (total.columns for total in self.sums), self.checks)
        if not all(agree) or not abs(weight - state.weight) <= _AGREEMENT * state.weight:
            raise StreamolsError(f"the data's values are not those that were learned. {_ADVICE}")


def _pieces(batch: Batch, ranges: Ranges, step: int) -> Iterator[tuple[Piece, np.ndarray | float]]:
    """The ranges' rows in pieces of at most `step`, each with its weights. A range is read only once."""
    for start, stop in ranges:
        whole = batch.piece(start, stop)
        for offset in range(0, whole.length, step):
            piece = Piece([], start + offset, min(start + offset + step, stop))
            piece.table = whole.table.copy()
            piece.table[:, 0] += offset * piece.table[:, 1]
            yield piece, whole.arrays[-1][offset : offset + step] if batch.weighted else 1.0


def _find_homes(
    homes: np.ndarray, places: np.ndarray, piece: Piece, placement: Placement, weights: np.ndarray
) -> None:
    """Read the raw values of the learned columns that may yet have a home. `places` are as in `Scorer.for_batch`."""
    is_open = np.concatenate([[False], (homes != SEVERAL).any(axis=0), [False, False]])
    chosen = np.flatnonzero(is_open[places])
    mixing, values = np.zeros((len(chosen), 2, len(places))), np.empty((len(chosen), len(weights)))
    mixing[np.arange(len(chosen)), 0, chosen] = 1.0
    combine_columns(values, mixing, piece.table, piece.length, scratch_block(len(piece.table)))
    learned, starts = places[chosen] - 1, np.arange(len(chosen)) * len(weights)
    for known, clusters in zip(homes, placement.clusters, strict=True):
        find_homes(found := known[learned], clusters[piece.rows], weights, values.ravel(), starts, 1)
        known[learned] = found


def _agrees(solution: Solution, columns: ExactMatrix, checks: np.ndarray) -> bool:
    state = solution.state
    means, comoments = (moments.rounded() for moments in state.combined_moments(columns))
    gram = mirrored(comoments) + state.weight * means * means.T
    reach = np.sqrt(np.abs(gram.diagonal()))
    norms = reach.copy()
    # What rounding leaves of a perfect fit's residual, and of the solve for the effects.
    noise = (1e-9 if solution.method.absorbed else 1e-14) * np.sqrt(abs(solution.tss))
    reach[-1] += (noise + 1e-14 * np.sqrt(state.squares(centred=False)[-1])) / _AGREEMENT
    allowed = _AGREEMENT * (norms + _AGREEMENT * reach) * [reach, np.full_like(reach, reach[-1])]
    return bool((np.abs(checks - [gram.diagonal(), gram[-1]]) <= allowed).all())
