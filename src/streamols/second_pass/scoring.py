"""The consumer of a second pass. It gives each tally the rows' scores, and keeps what shows that they are the rows."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..formulas.formula import Formula
from ..inputs.batch import Batch, Piece
from ..inputs.tables import Table
from ..inputs.values import Name
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.combine import combine_columns
from ..kernels.rescoring import score_rows, take_out_levels
from ..provenance import Notes
from ..sources.source import Columns, SourceBatch
from ..spec import Spec
from ..threads import Ranges, share_rows
from .ways import Cells, Ways

_PIECE_CELLS = 2**17  # so that a piece's scores stay in the cache


class Learned(NamedTuple):
    """How a source's columns made the rows that a model learned. `names` are the features that it made of them."""

    spec: Spec
    names: tuple[Name, ...]
    columns: Columns
    target: str
    formula: str | None  # if the target is an expression
    weights: str | None

    def batch(self, table: Table) -> Batch:
        y = table.column(self.target) if self.formula is None else Formula(self.formula).response(table)
        X = Table({name: table.column(name) for name in self.names}) if self.spec.design.open else table
        return self.spec.batch(X, y, None if self.weights is None else table.column(self.weights))


class Scores(NamedTuple):
    """Of a piece of a batch, for one fit. Arrays may run on past its rows; there, as at a row that does not count,
    the weight is 0."""

    rows: slice
    weights: np.ndarray
    table: np.ndarray  # w·u·e for each whitened column u, then the residual e, then the sum of u²
    targets: np.ndarray | None  # if the tally wants them
    memory: np.ndarray  # starts with the weights and the table

    @property
    def scores(self) -> np.ndarray:
        return self.table[:-2]

    @property
    def residuals(self) -> np.ndarray:
        return self.table[-2]

    def leverage(self, frequency: bool) -> np.ndarray:
        return self.table[-1] if frequency else self.table[-1] * self.weights


class Tally(Protocol):
    """Sums over consecutive rows."""

    def begun(self, batch: SourceBatch, cells: Cells) -> Self:
        """An empty one, for some of this batch's rows."""

    def take(self, scores: Scores) -> None: ...

    def join(self, later: Self, recoding: Sequence[np.ndarray] = ()) -> Self:
        """Add the sums of the rows that follow. `recoding` turns their codes into ours, for each way."""


@dataclass
class Fit:
    """One fit's share of a pass. Its columns are combinations of the learned (1, x, y), less their levels' lines."""

    mixing: Pairs  # the whitened columns, the residual, and the target if that is wanted
    lines: np.ndarray
    tally: Tally
    wants_targets: bool = False
    sums: np.ndarray = field(init=False)  # see `score_rows`

    def __post_init__(self) -> None:
        self.sums = np.zeros((2, len(self.mixing) - self.wants_targets))

    def mixing_for(self, learned: Learned, batch: Batch) -> np.ndarray:
        """For a batch's own columns. The last row has a share of each, so it is NaN if any is."""
        known = dict(zip(learned.names, range(1, len(learned.names) + 1), strict=True))
        places = np.array(
            [0, *(known.get(name, -1) for name in batch.names), len(known) + 1, *[-1] * batch.weighted]
        )
        mixing = self.mixing[:, places].cells * (places >= 0)
        detector = Pairs.of(np.ones((1, len(places)))).cells
        return np.insert(mixing, self.sums.shape[1], detector, axis=0)


def _scores(
    fit: Fit, mixing: np.ndarray, piece: Piece, weights: np.ndarray, levels: np.ndarray, sums: np.ndarray
) -> Scores:
    memory = aligned_zeros(1 + len(mixing) + LANES, len(weights))  # the kernels take whole spans of its rows
    memory[0], out = weights, memory[1 : 1 + len(mixing)]
    combine_columns(out, mixing, piece.table, piece.length, scratch_block(len(piece.table)))
    for own in levels:
        take_out_levels(memory[1:], memory[0], own[piece.rows], fit.lines)
    score_rows(table := out[: len(out) - fit.wants_targets], memory[0], sums)
    return Scores(piece.rows, memory[0], table, out[-1] if fit.wants_targets else None, memory)


class Scoring:
    """A `Summable`."""

    def __init__(self, learned: Learned, ways: Ways, fits: list[Fit], position: Notes) -> None:
        self.learned, self.ways, self.fits, self.position = learned, ways, fits, dict(position)
        self.totals = np.zeros(2)  # the rows that count, and their weight

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.ways.columns, "label"), **self.learned.columns}

    def take(self, source: SourceBatch) -> None:
        table = Table(source.frame)
        batch = self.learned.batch(table)
        levels, cells = self.ways.place(table)
        counted = np.empty(batch.length, np.int8)
        mixings = [fit.mixing_for(self.learned, batch) for fit in self.fits]

        def score(ranges: Ranges) -> tuple[np.ndarray, list[np.ndarray], list[Tally]]:
            totals, sums = np.zeros(2), [np.zeros_like(fit.sums) for fit in self.fits]
            tallies = [fit.tally.begun(source, cells) for fit in self.fits]
            for start, stop in ranges:
                piece, weights = batch.piece(start, stop), np.zeros(-(-(stop - start) // LANES) * LANES)
                weights[: piece.length] = piece.arrays[-1] if batch.weighted else 1.0
                if cells.keyless is not None:
                    weights[: piece.length][cells.keyless[start:stop]] = 0.0
                for fit, mixing, own, tally in zip(self.fits, mixings, sums, tallies, strict=True):
                    tally.take(scores := _scores(fit, mixing, piece, weights, levels, own))
                totals += np.count_nonzero(scores.weights), scores.weights.sum()
                counted[start:stop] = scores.weights[: piece.length] > 0
            return totals, sums, tallies

        width = len(batch.names) + 3
        # Keeps rows off one cache set.
        step = min(batch.step, max(1024, _PIECE_CELLS // width)) // 64 * 64 + 8
        for part in share_rows(score, batch.length, step, len(self.fits) * width * (1 + width / 8)):
            self._add(*part)
        self.ways.note(levels, cells, counted)

    def _add(
        self,
        totals: np.ndarray,
        sums: list[np.ndarray],
        tallies: list[Tally],
        recoding: Sequence[np.ndarray] = (),
    ) -> None:
        self.totals += totals
        for fit, own, tally in zip(self.fits, sums, tallies, strict=True):
            fit.sums, fit.tally = fit.sums + own, fit.tally.join(tally, recoding)

    def blank(self) -> Self:
        fits = [
            Fit(f.mixing, f.lines, f.tally.begun(SourceBatch(), Cells()), f.wants_targets) for f in self.fits
        ]
        return type(self)(self.learned, self.ways.blank(), fits, self.position)

    def to_bytes(self) -> bytes:
        """Only for another task of the same job, which its engine sends by pickle too."""
        sums, tallies = [fit.sums for fit in self.fits], [fit.tally for fit in self.fits]
        return pickle.dumps((self.ways.met, self.totals, sums, tallies))

    def add(self, result: bytes) -> None:
        met, totals, sums, tallies = pickle.loads(result)
        self._add(totals, sums, tallies, self.ways.add(met))
