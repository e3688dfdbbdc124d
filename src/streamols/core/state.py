"""The state: count, means and centred co-moments of the features and the target in double-double; plain or decayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import add
from typing import Self

import numpy as np

from ..compiler.grids import new_matrices
from ..data.batch import NO_INTS, Batch, Piece, Split
from ..data.blocks import scratch_block
from ..data.ledger import Ledger
from ..data.sparse import SparseSource
from ..data.times import FARTHEST
from ..data.values import Name, Saved
from ..errors import StateError
from .accumulate import CANCELLATION, NEGLIGIBLE, accumulate, centre_sums
from .algebra import ExactMatrix
from .decay_kernels import NEVER, accumulate_fading, age_state
from .scatter import entries_cost, gram_of_entries
from .update import COUNT, LOG_WEIGHT, merge_states, select_columns

_ENTRIES_OVERHEAD = 300_000  # nanoseconds


def cell_count(features: int) -> int:
    """Floats to a state: its upper triangle, two tallies and each column's magnitudes, as pairs."""
    return (features + 2) * (features + 5) + 4


@lru_cache(maxsize=2)
def _cell_places(size: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(size)
    rows = np.append(rows, [size, size, *[size + 1] * size])
    return rows, np.append(columns, [COUNT, LOG_WEIGHT, *range(size)])


@lru_cache(maxsize=8)
def upper_mask(size: int, dimensions: int) -> np.ndarray:
    return ~np.tri(size, k=-1, dtype=bool).reshape(size, *[1] * (dimensions - 2), size)


def mirrored(upper: np.ndarray) -> np.ndarray:
    """The symmetric matrix that has this upper triangle. upper: (n, n), or (n, 2, n) for pairs."""
    return np.where(upper_mask(len(upper), upper.ndim), upper, upper.T)


def state_of(batch: Batch) -> tuple[State, Ledger]:
    """The state of a batch's rows, and the count of those that were dropped."""
    size = len(batch.names) + 2
    if (source := batch.sparse) and _repays_entries(source, batch.length):
        return _state_of_entries(batch, source, source.crowded)

    def learn(pieces: Iterator[Piece], missing: np.ndarray) -> State:
        matrix, work, block = new_matrices(size), new_matrices(size), scratch_block(size)
        for piece in pieces:
            batch.vet(piece, accumulate(matrix, work, piece.table, piece.length, block, missing), missing)
        return State(batch.names, matrix)

    parts, ledger = batch.shared_out(learn, size * (0.25 + size / 40))
    return reduce(add, parts), ledger


def _repays_entries(source: SparseSource, length: int) -> bool:
    """Whether so many rows are quicker to sum by their nonzero entries than in full."""
    width, crowded = len(source.crowded), int(source.crowded.sum())
    saved = (width - crowded) * (1 + (width + crowded) / 40) - entries_cost(source)
    return length * saved > _ENTRIES_OVERHEAD


def _state_of_entries(batch: Batch, source: SparseSource, crowded: np.ndarray) -> tuple[State, Ledger]:
    """`state_of` for sparse features.

    The `crowded` columns, which are seldom 0, and the target are summed as a dense state. The other columns' entries
    are then summed against those, about their means.
    """
    split, size = Split(batch, source, crowded), len(crowded) + 2
    dense, ledger = state_of(split.dense)
    if not dense.weight:
        return State.empty(batch.names), ledger
    means, features = dense.matrix[0, :, 1 : dense.size], np.arange(1, size - 1)
    columns = np.array([0, *features[crowded], size - 1])  # where the dense state's go
    matrix = gram_of_entries(split, source, columns, means[0])
    matrix[0, :, 0], matrix[0, 0, columns[1:]] = dense.matrix[0, :, 0], dense.weight * means[1]
    uncentred = matrix[features, 0, features]
    centre_sums(matrix)
    if (constant := uncentred > CANCELLATION * matrix[features, 0, features] + NEGLIGIBLE)[~crowded].any():
        return _state_of_entries(batch, source, crowded | constant)
    dense_part = np.delete(dense.matrix[:-1], dense.size, axis=0)[:, :, : dense.size]  # with its magnitudes
    matrix[np.ix_(np.append(columns, size + 1), np.arange(2), columns)] = dense_part
    matrix[size, :, : LOG_WEIGHT + 1] = dense.matrix[dense.size, :, : LOG_WEIGHT + 1]
    return State(batch.names, matrix), ledger


@dataclass(frozen=True, eq=False)
class State:
    """The plainest `Statistic`. Those that keep more derive from it, and so carry that through `select`.

    The matrix (see `core.update`) has column 0 for the ones, then the named features, then the target.
    """

    names: tuple[Name, ...]
    matrix: np.ndarray

    @staticmethod
    def empty(names: tuple[Name, ...] = ()) -> State:
        return State(names, new_matrices(len(names) + 2)) if names else _BLANK

    def of(self, batch: Batch) -> tuple[Self, Ledger]:
        return state_of(batch)  # type: ignore[return-value]

    @staticmethod
    def of_comoments(comoments: ExactMatrix) -> State:
        """A state of weight 1 and means 0 whose co-moments are a given symmetric matrix, for the solver."""
        size = len(comoments) + 1
        matrix = new_matrices(size)
        matrix[0, 0, 0], matrix[1:size, :, 1:size] = 1.0, comoments.cells
        return State(tuple(range(size - 2)), matrix)

    @staticmethod
    def of_cells(names: tuple[Name, ...], cells: np.ndarray) -> State:
        matrix, (rows, columns) = new_matrices(len(names) + 2), _cell_places(len(names) + 2)
        matrix[rows, :, columns] = cells.reshape(-1, 2)
        return State(names, matrix)

    @property
    def cells(self) -> np.ndarray:
        """The pairs that mean something: the upper triangle by rows, the tallies and the magnitudes."""
        rows, columns = _cell_places(self.size)
        return self.matrix[rows, :, columns]

    @property
    def size(self) -> int:
        return len(self.names) + 2

    @property
    def count(self) -> float:
        return self.matrix.item(self.size, 0, COUNT)

    @property
    def weight(self) -> float:
        return self.matrix.item(0)

    def nobs(self, frequency: bool) -> float:
        """Rows, or with frequency weights their total. Only decay or such weights make it fractional."""
        nobs = self.weight if frequency else self.count
        return int(nobs) if not frequency and nobs.is_integer() else nobs

    @property
    def rows(self) -> float:
        """How many rows it holds, whatever their weights or their decay."""
        return float(self.matrix[self.size + 1, 1, 0])

    @property
    def log_weight(self) -> float:
        return float(self.matrix[self.size, 0, LOG_WEIGHT])

    @property
    def means(self) -> np.ndarray:
        """The features' means and then the target's, rounded."""
        return self.matrix[0, 0, 1 : self.size] + self.matrix[0, 1, 1 : self.size]

    @property
    def comoments(self) -> np.ndarray:
        """The centred sums of products of the features and the target, rounded."""
        return mirrored(self.matrix[1 : self.size, :, 1 : self.size]).sum(axis=1)

    def squares(self, centred: bool) -> np.ndarray:
        """The features' sums of squares and then the target's, about their means or about 0."""
        squares = self.matrix[:, 0].diagonal()[1 : self.size].copy()
        return squares if centred else squares + self.weight * self.means**2

    @property
    def nonzero(self) -> np.ndarray:
        """Which features are other than 0 in some row."""
        highs = self.matrix[: self.size, 0, : self.size]  # the means, over the co-moments
        return ((highs[0] != 0) | (highs.diagonal() != 0))[1:-1]

    @property
    def plain(self) -> State:
        """The state without what a subclass adds."""
        return State(self.names, self.matrix)

    def positions(self, names: Iterable[Name]) -> list[int]:
        """The matrix column of each name, or -1 where the state has none."""
        known = dict(zip(self.names, range(1, self.size), strict=False))
        return [known.get(name, -1) for name in names]

    def columns(self, names: Iterable[Name]) -> np.ndarray:
        """The matrix columns of the ones, these features and the target."""
        return np.array([0, *self.positions(names), self.size - 1], np.int64)

    def select(self, names: tuple[Name, ...], columns: Sequence[int] | None = None) -> State:
        """The state of other features; one that this state lacks is 0 throughout.

        `columns` gives the matrix column of each name and then of the target, where they are not the usual.
        """
        if columns is None and names == self.names:
            return self
        chosen = self.columns(names) if columns is None else np.array([0, *columns])
        select_columns(matrix := new_matrices(len(chosen)), self.matrix, chosen)
        return State(names, matrix)

    def combined_moments(self, mixing: ExactMatrix) -> tuple[ExactMatrix, ExactMatrix]:
        """The means (m, 1) and the co-moments (m, m) of the columns that `mixing` (m, size) makes from (1, x, y)."""
        means, slopes = self.matrix[:1, :, : self.size].T.copy(), mixing[:, 1:]
        means[0, :, 0] = 1.0, 0.0  # that of the ones, in the place of the weight
        comoments = ExactMatrix(mirrored(self.matrix[1 : self.size, :, 1 : self.size]))
        return mixing @ ExactMatrix(means), slopes @ (slopes @ comoments).T

    def combined(self, names: tuple[Name, ...], mixing: ExactMatrix) -> State:
        """The state of new features and a new target, each made from (1, x, y) by a row of `mixing`."""
        means, comoments = self.combined_moments(mixing)
        matrix, tallies = State.of_comoments(comoments).matrix, [COUNT, LOG_WEIGHT]
        matrix[0, :, 0], matrix[0, :, 1 : len(mixing) + 1] = self.matrix[0, :, 0], means.T.cells[0]
        matrix[len(mixing) + 1][:, tallies] = self.matrix[self.size][:, tallies]
        matrix[len(mixing) + 2, :, 0] = self.matrix[self.size + 1, :, 0]
        return State(names, matrix)

    def __add__(self, other: State) -> State:
        if not self.weight or not other.weight:
            # A side with no rows has no say in the columns.
            return other if other.weight else self
        return self._merged(other)

    def _merged(self, other: State) -> State:
        """`+`, in which a side whose weight has faded to 0 still counts its rows."""
        names = self.names if other.names == self.names else tuple(dict.fromkeys(self.names + other.names))
        matrix = new_matrices(len(names) + 2)
        merge_states(matrix, self.select(names).matrix, other.select(names).matrix)
        return State(names, matrix)

    def export(self) -> Saved:
        return {"names": list(self.names), "cells": self.cells}

    def restore(self, saved: Saved) -> Self:
        names = tuple(saved["names"])
        return State.of_cells(names, checked_cells(saved["cells"].reshape(1, -1), 1, names))  # type: ignore[return-value]


_BLANK = State((), new_matrices(2))


def checked_cells(cells: np.ndarray, count: int, names: tuple[Name, ...]) -> np.ndarray:
    """Packed states (count, cell_count) as they were saved, or a `StateError` if no data could give them."""
    if cells.shape != (count, cell_count(len(names))) or len(set(names)) < len(names):
        raise StateError("the state's numbers do not match its names")
    if not np.isfinite(cells).all() or (cells[:, 0] < 0).any():
        raise StateError("the state holds numbers that no data can give")
    return np.require(cells, np.float64, ["C", "W"])


def _aged(state: State, halvings: float) -> State:
    if not halvings:
        return state.plain
    age_state(matrix := new_matrices(state.size), state.matrix, halvings)
    return State(state.names, matrix)


@dataclass(frozen=True, eq=False)
class Decayed(State):
    """With d the decay of a row as of `clock`, the state weighs it by w·d and counts it as d; `squared` has d²
    for both. The clock and the half-life are in nanoseconds if `timed`, and else in rows."""

    squared: State
    clock: int
    half_life: float
    timed: bool

    @staticmethod
    def blank(half_life: float, timed: bool) -> Decayed:
        empty = State.empty()
        return Decayed((), empty.matrix, empty, NEVER if timed else 0, half_life, timed)

    def holding(self, state: State, squared: State, clock: int) -> Self:
        return replace(self, names=state.names, matrix=state.matrix, squared=squared, clock=clock)

    def of(self, batch: Batch) -> tuple[Decayed, Ledger]:
        size = len(batch.names) + 2

        def learn(pieces: Iterator[Piece], missing: np.ndarray) -> Decayed:
            state, squared, work = (new_matrices(size) for _ in range(3))
            block, clock = scratch_block(size), np.array([NEVER if self.timed else 0])
            for piece in pieces:
                times = batch.times[piece.rows] if self.timed else NO_INTS
                rows = piece.table, piece.length, block, missing, times, self.half_life
                batch.vet(piece, accumulate_fading(state, squared, work, *rows, clock), missing)
            return self.holding(State(batch.names, state), State(batch.names, squared), int(clock[0]))

        parts, ledger = batch.shared_out(learn, size * (1.5 + size / 15))
        return reduce(add, parts), ledger

    def __add__(self, other: Decayed) -> Decayed:  # type: ignore[override]
        """In time, both on the later clock. In rows, `other` comes after this one."""
        if not self.weight or not other.weight:
            return other if other.weight else self
        clock = max(self.clock, other.clock) if self.timed else self.clock + other.clock
        ours = (clock - self.clock) / self.half_life
        theirs = (clock - other.clock) / self.half_life if self.timed else 0.0
        state = _aged(self, ours)._merged(_aged(other, theirs))
        squared = _aged(self.squared, 2 * ours)._merged(_aged(other.squared, 2 * theirs))
        return self.holding(state, squared, clock)

    def _mapped(self, change: Callable[[State], State]) -> Self:
        return self.holding(change(self.plain), change(self.squared), self.clock)

    def select(self, names: tuple[Name, ...], columns: Sequence[int] | None = None) -> Self:
        is_same = columns is None and names == self.names
        return self if is_same else self._mapped(lambda state: state.select(names, columns))

    def combined(self, names: tuple[Name, ...], mixing: ExactMatrix) -> Self:
        return self._mapped(lambda state: state.combined(names, mixing))

    def export(self) -> Saved:
        return super().export() | {"squared": self.squared.cells, "clock": self.clock}

    def restore(self, saved: Saved) -> Self:
        clock, plain = saved["clock"], self.plain
        if not isinstance(clock, int) or abs(clock) > FARTHEST:
            raise StateError("the state's clock is not valid")
        return self.holding(plain.restore(saved), plain.restore(saved | {"cells": saved["squared"]}), clock)
