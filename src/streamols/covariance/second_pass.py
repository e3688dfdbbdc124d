"""The second pass: it gives each declared sum the rows' scores, and checks that they are the rows learned."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..core.algebra import ExactMatrix, combine_columns
from ..core.residual_sums import anchor_of, anchored
from ..core.solve import Solution
from ..data.batch import Batch
from ..data.blocks import scratch_block
from ..data.formulas.formula import Formula
from ..data.tables import Table
from ..data.values import Data, Name, Saved
from ..effects.absorbed import Absorbed, absorbed_in
from ..errors import StreamolsError
from ..store.spec import Spec
from ..threads import Ranges, share_rows
from .kernels import demean, score_rows
from .sums import ClusterIndex, Recoding, Scores, Sum, padded

if TYPE_CHECKING:
    from ..io.source import Columns, SourceBatch

_PIECE_CELLS = 2**17  # so that a piece's scores stay in the cache
_READ_AT_ONCE = 16  # pieces, since each read of a frame costs Python some microseconds a column
_AGREEMENT = 1e-8  # of a sum of products, as a share of its columns' norms
_ADVICE = "Give the same data, with the same weights, where and reading options"


class Learned(NamedTuple):
    """How a source's columns made the rows that a model learned."""

    spec: Spec
    columns: Columns
    target: str
    formula: str | None  # if the target is an expression
    weights: str | None
    required: Sequence[str]  # a row that lacks one of these columns was not learned
    position: Saved  # says how the keys were typed
    time_format: str | None = None
    # Of one fit: the features that the model made, and in row i how anchored column i is made from the learned ones.
    names: tuple[Name, ...] = ()
    unanchoring: Any = None

    def for_fit(self, solution: Solution) -> Learned:
        """The same for one fit. It anchors the solution's states, so that a refit can find its columns in the rows."""
        names = (absorbed_in(solution.learned) or solution.learned).names
        solution.learned, unanchoring = anchored(solution.learned)
        solution.state = solution.learned.select(solution.state.names)
        return self._replace(names=names, unanchoring=unanchoring)

    def batch(self, table: Table) -> Batch:
        y = table.column(self.target) if self.formula is None else Formula(self.formula).response(table)
        X = Table({name: table.column(name) for name in self.names}) if self.spec.design.open else table
        return self.spec.batch(X, y, None if self.weights is None else table.column(self.weights))

    def scoring(self, sums: Mapping[Solution, Sum], time: str | None) -> Scoring:
        """The consumer that fills blank copies of these sums, which are of one kind. `time` orders the rows."""
        solution, first = next(iter(sums.items()))
        absorbed, watched = absorbed_in(solution.state), self.names if first.finds_homes else ()
        rules = self.required, self.spec.drop, (time,) in first.clusterings, self.time_format
        index = ClusterIndex(first.clusterings, absorbed, *rules, watched)
        scorers = [Scorer.of(total, anchor_of(s), self.unanchoring, absorbed) for s, total in sums.items()]
        return Scoring(self, index, scorers, sums.values())


class Scorer(NamedTuple):
    """Makes one fit's columns from the learned (1, x, y): `mixing` times a row, less its levels' `effects`."""

    # (k + 2 or more, 2, learned columns + 1), as pairs: the sum's k columns, the residual, a row that `for_batch`
    # fills, and any target of the sum. The last column is 0, for a batch's columns that were not learned.
    mixing: np.ndarray
    effects: np.ndarray  # (levels, padded k + 1)

    @staticmethod
    def of(total: Sum, anchor: ExactMatrix, unanchoring: ExactMatrix, absorbed: Absorbed | None) -> Scorer:
        columns, effects = total.columns @ anchor, np.empty((0, 0))
        if absorbed:
            columns, values = absorbed.combined(columns)
            effects = aligned_zeros(len(values), padded(len(columns)))
            effects[:, : len(columns)] = values
        mixing = np.zeros((len(columns) + 1 + (total.target is not None), 2, unanchoring.shape[1] + 1))
        mixing[: len(columns), :, :-1] = (columns @ unanchoring).cells
        if total.target is not None:
            mixing[-1:, :, :-1] = (total.target @ unanchoring).cells
        return Scorer(mixing, effects)

    def for_batch(self, places: np.ndarray, size: int, is_first: bool) -> tuple[Data, np.ndarray]:
        """Which of a batch's columns it reads, and their mixing. They have `places` among the learned ones, or -1.

        The first scorer reads them all, and so finds the incomplete rows for the others: its row `size` adds up the
        columns that the residual lacks, so that one of the two is NaN if any value is.
        """
        mixing = self.mixing.take(places, axis=2)
        if is_first:
            mixing[size, 0] = mixing[size - 1, 0] == 0
            return slice(None), mixing
        read = np.flatnonzero(mixing[:, 0, 1:].any(axis=0))
        return read, mixing.take([0, *(read + 1)], axis=2)


class Scoring:
    """The consumer of a source's batches in a second pass: a `Summable`."""

    def __init__(
        self, learned: Learned, index: ClusterIndex, scorers: list[Scorer], sums: Iterable[Sum]
    ) -> None:
        self.learned, self.index, self.scorers = learned, index, scorers
        self.sums, self.position = [total.blank() for total in sums], dict(learned.position)
        self.width, self.count = max(len(scorer.mixing) for scorer in scorers), 0
        self.checks = np.zeros((len(scorers), 2, self.width))  # for each sum, those of `score_rows`

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.index.columns, "label"), **self.learned.columns}

    def take(self, source: SourceBatch) -> None:
        table = Table(source.frame)
        self.score(table, self.learned.batch(table), (source.origin, source.rows))

    def score(self, table: Table, batch: Batch, origin: tuple[str, Data]) -> None:
        """Add the scores of a table's rows, whose learned columns are in `batch`."""
        placement, width = self.index.place(table, self.sums[0].widths), self.width
        known = {name: place for place, name in enumerate(self.learned.names, 1)}
        features = [known.get(name, -1) for name in batch.names]
        places = np.array([0, *features, len(known) + 1, *[-1] * batch.weighted])
        pairs = enumerate(zip(self.scorers, self.sums, strict=True))
        mixings = [scorer.for_batch(places, len(total.columns), n == 0) for n, (scorer, total) in pairs]
        is_counted = np.empty(batch.length, bool)
        # The 8 keep the rows of a piece's memory off one cache set.
        step = min(batch.step, max(512, _PIECE_CELLS // width)) // 64 * 64 + 8
        height = width * 2 + max(total.spare_rows for total in self.sums) + LANES

        def score_share(ranges: Ranges) -> tuple[np.ndarray, list[Any]]:
            checks, sums = np.zeros(self.checks.shape), [total.blank() for total in self.sums]
            room = aligned_zeros(height * padded(min(step, batch.length)))
            for rows, addresses, given in _pieces(batch, ranges, step):
                memory = room[: height * padded(length := rows.stop - rows.start)].reshape(height, -1)
                weights, block = memory[0], scratch_block(len(addresses))
                weights[:length], weights[length:] = given, 0.0
                if placement.keyless is not None:
                    weights[:length][placement.keyless[rows]] = 0.0
                for n, (total, (read, mixing)) in enumerate(zip(sums, mixings, strict=True)):
                    # Without spare rows, the k scores take the place of the columns.
                    k = len(total.columns) - 1
                    columns = memory[1 + k + total.spare_rows if total.spare_rows else 1 :]
                    combine_columns(columns[: len(mixing)], mixing, addresses[read], length, block)
                    for levels in placement.levels:
                        demean(columns, weights, levels[rows], self.scorers[n].effects)
                    score_rows(memory[1 : 1 + k], columns[: k + 2], weights, checks[n])
                    total.add(Scores(rows, placement, origin, memory, columns[:k], *columns[k : k + 3]))
                np.greater(weights[:length], 0.0, out=is_counted[rows])
            return checks, [total.total for total in sums]

        cost, at_once = len(self.sums) * width * (1 + width / 8), min(batch.step, _READ_AT_ONCE * step)
        for checks, totals in share_rows(score_share, batch.length, max(step, at_once), cost):
            self._merge(checks, totals)
        self.count += int(np.count_nonzero(is_counted))
        if self.index.homes.size:
            self.index.note_homes(batch, placement, is_counted.view(np.int8))

    def _merge(self, checks: np.ndarray, totals: list[Any], recoding: Recoding = ()) -> None:
        self.checks += checks
        for ours, theirs in zip(self.sums, totals, strict=True):
            if theirs is not None:
                ours.merge(theirs, recoding)

    def blank(self) -> Self:
        return type(self)(self.learned, replace(self.index), self.scorers, self.sums)

    def to_bytes(self) -> bytes:
        """Only for another task of the same job, which its engine sends by pickle too."""
        index = self.index.levels, self.index.homes, self.index.has_keyless
        return pickle.dumps((index, self.count, self.checks, [total.total for total in self.sums]))

    def add(self, result: bytes) -> None:
        index, count, checks, totals = pickle.loads(result)
        self.count += count
        self._merge(checks, totals, self.index.merge(*index))

    def check(self, solutions: Sequence[Solution]) -> None:
        """The rows must have the state's count; and each column its sum of squares and its product with the residual.
        So a single value that is off by a thousandth of its spread shows among a billion rows."""
        count, learned = self.count, solutions[0].state.count
        self.index.refuse_twins()
        if count != learned and not solutions[0].method.frequency:
            problem = f"the data has {count:,} rows to fit, but {learned:,.0f} were learned. {_ADVICE}"
            if self.index.has_keyless and count < learned:
                names = " or ".join(repr(name) for levels in self.index.levels for name in levels.columns)
                problem = (
                    f"rows that were learned have no value for {names}; streamols.regress leaves them out"
                )
            raise StreamolsError(problem)
        if not all(map(_agrees, solutions, self.sums, self.checks)):
            raise StreamolsError(f"the data's values are not those that were learned. {_ADVICE}")


def _pieces(batch: Batch, ranges: Ranges, step: int) -> Iterator[tuple[slice, np.ndarray, Data]]:
    """The ranges' rows in pieces of at most `step`, each with its `Piece.table` and weights. A range is read once."""
    for start, stop in ranges:
        whole = batch.piece(start, stop)
        for at in range(0, whole.length, step):
            if at:
                whole.table[:, 0] += step * whole.table[:, 1]
            weights = whole.arrays[-1][at : at + step] if batch.weighted else 1.0
            yield slice(start + at, min(start + at + step, stop)), whole.table, weights


def _agrees(solution: Solution, total: Sum, checks: np.ndarray) -> bool:
    state = solution.state
    means, comoments = (moments.rounded() for moments in state.combined_moments(total.columns))
    totals = state.weight * means[:, 0]
    squares, products = comoments.diagonal() + totals * means[:, 0], comoments[:, -1] + totals * means[-1]
    reach = (norms := np.sqrt(np.abs(squares))).copy()
    # What rounding leaves of a perfect fit's residual; and of the solve for the effects, and their subtraction.
    noise = (1e-9 if solution.method.absorbed else 1e-14) * abs(solution.tss) ** 0.5
    if absorbed := absorbed_in(state):
        noise += 1e-14 * abs(absorbed.total_squares(solution)) ** 0.5
    reach[-1] += (noise + 1e-14 * np.sqrt(state.squares(centred=False)[-1])) / _AGREEMENT
    allowed = _AGREEMENT * (norms + _AGREEMENT * reach)
    gaps = abs(checks[:, : len(norms)] - (squares, products))
    return bool((gaps[0] <= allowed * reach).all() and (gaps[1] <= allowed * reach[-1]).all())
