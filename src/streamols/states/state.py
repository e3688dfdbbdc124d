"""The state: count, means and centred co-moments of the features and the target, in double-double."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import add
from typing import Any

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StateError
from ..inputs.batch import Batch
from ..inputs.values import Name
from ..kernels.accumulate import accumulate
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.update import COUNT, LOG_WEIGHT, merge_states, select_columns
from ..threads import Ranges, share_rows


@dataclass(frozen=True)
class Gaps:
    """What the data lacked: rows dropped, their missing cells by column, and features filled with 0."""

    n_dropped: int = 0
    dropped: Mapping[Name, int] = field(default_factory=dict)
    filled: frozenset[Name] = frozenset()

    @staticmethod
    def counted(labels: Sequence[Name], missing: np.ndarray) -> Gaps:
        """From a batch's labels and the counts that its kernels kept."""
        if not missing[0]:
            return NO_GAPS
        cells = zip(labels, missing[1:].tolist(), strict=True)
        return Gaps(int(missing[0]), {label: count for label, count in cells if count})

    @staticmethod
    def of_row(absent: Iterable[Name]) -> Gaps:
        return Gaps(1, dict.fromkeys(absent, 1))

    @staticmethod
    def between(ours: Iterable[Name], theirs: Iterable[Name]) -> Gaps:
        """Of joining rows that have one set of features with rows that have another."""
        unshared = frozenset(ours).symmetric_difference(theirs)
        return Gaps(filled=unshared) if unshared else NO_GAPS

    def __add__(self, other: Gaps) -> Gaps:
        if other is NO_GAPS or self is NO_GAPS:
            return other if self is NO_GAPS else self
        dropped = dict(Counter(self.dropped) + Counter(other.dropped))
        return Gaps(self.n_dropped + other.n_dropped, dropped, self.filled | other.filled)

    def export(self) -> list[Any]:
        return [self.n_dropped, list(self.dropped.items()), sorted(self.filled, key=repr)]

    @staticmethod
    def restore(saved: list[Any]) -> Gaps:
        n_dropped, dropped, filled = saved
        return Gaps(int(n_dropped), {name: int(count) for name, count in dropped}, frozenset(filled))


NO_GAPS = Gaps()


@lru_cache(maxsize=2)
def _packed_cells(size: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(size)
    return np.append(rows, [size, size]), np.append(columns, [COUNT, LOG_WEIGHT])


@dataclass(frozen=True, eq=False)
class State:
    """An immutable value; `+` joins two, and the empty state is the identity.

    The matrix (see `kernels.update`) has column 0 for the ones, then the named features, then the target.
    """

    names: tuple[Name, ...]
    matrix: np.ndarray
    gaps: Gaps = NO_GAPS

    @staticmethod
    def empty(names: tuple[Name, ...] = ()) -> State:
        return State(names, new_matrices(len(names) + 2))

    @staticmethod
    def of(batch: Batch) -> State:
        """The state of a batch's rows."""
        size = len(batch.names) + 2

        def learn(ranges: Ranges) -> State:
            matrix, work, missing = new_matrices(size), new_matrices(size), batch.new_counts()
            block = scratch_block(size)
            for start, stop in ranges:
                piece = batch.piece(start, stop)
                batch.vet(piece, accumulate(matrix, work, piece.table, piece.length, block, missing), missing)
            return State(batch.names, matrix, Gaps.counted(batch.labels, missing))

        return reduce(add, share_rows(learn, batch.length, batch.step, size * (0.5 + size / 40)))

    @staticmethod
    def of_comoments(comoments: Pairs) -> State:
        """A state of weight 1 and means 0 whose co-moments are a given symmetric matrix, for the solver."""
        size = len(comoments) + 1
        matrix = new_matrices(size)
        matrix[0, 0, 0], matrix[1:size, :, 1:size] = 1.0, comoments.cells
        return State(tuple(range(size - 2)), matrix)

    @staticmethod
    def of_cells(names: tuple[Name, ...], cells: np.ndarray, gaps: Gaps = NO_GAPS) -> State:
        matrix, (rows, columns) = new_matrices(len(names) + 2), _packed_cells(len(names) + 2)
        matrix[rows, :, columns] = cells.reshape(-1, 2)
        return State(names, matrix, gaps)

    @property
    def cells(self) -> np.ndarray:
        """The pairs that mean something: the upper triangle by rows, and then the tallies."""
        rows, columns = _packed_cells(self.size)
        return self.matrix[rows, :, columns]

    @property
    def size(self) -> int:
        return len(self.names) + 2

    @property
    def count(self) -> float:
        return float(self.matrix[self.size, 0, COUNT])

    @property
    def weight(self) -> float:
        return float(self.matrix[0, 0, 0])

    def nobs(self, weighting: str) -> float:
        """Rows, or with frequency weights their total. Only decay or such weights make it fractional."""
        nobs = self.weight if weighting == "frequency" else self.count
        return int(nobs) if weighting != "frequency" and nobs.is_integer() else nobs

    @property
    def log_weight(self) -> float:
        return float(self.matrix[self.size, 0, LOG_WEIGHT])

    @property
    def means(self) -> np.ndarray:
        """The features' means and then the target's, rounded."""
        return self.matrix[0, :, 1 : self.size].sum(axis=0)

    @property
    def comoments(self) -> np.ndarray:
        """The centred sums of products of the features and the target, rounded."""
        upper = np.triu(self.matrix[1 : self.size, :, 1 : self.size].sum(axis=1, where=self._upper()))
        return upper + np.triu(upper, 1).T

    def squares(self, centred: bool) -> np.ndarray:
        """The features' sums of squares and then the target's, about their means or about 0."""
        places = np.arange(1, self.size)
        squares = self.matrix[places, 0, places]
        return squares if centred else squares + self.weight * self.means**2

    @property
    def plain(self) -> State:
        """The state without what a subclass adds."""
        return State(self.names, self.matrix, self.gaps)

    def _upper(self) -> np.ndarray:
        return ~np.tri(self.size - 1, k=-1, dtype=bool)[:, None, :]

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
        matrix = new_matrices(len(names) + 2)
        select_columns(
            matrix, self.matrix, self.columns(names) if columns is None else np.array([0, *columns])
        )
        return State(names, matrix, self.gaps)

    def combined(self, names: tuple[Name, ...], mixing: Pairs) -> State:
        """The state of new features and a new target, each made from (1, x, y) by a row of `mixing`."""
        upper = self.matrix[1 : self.size, :, 1 : self.size]
        means = Pairs.stacked(Pairs.of([[1.0]]), Pairs(self.matrix[:1, :, 1 : self.size]).T)
        comoments = mixing[:, 1:] @ Pairs(np.where(self._upper(), upper, upper.T)) @ mixing[:, 1:].T
        matrix, tallies = State.of_comoments(comoments).matrix, [COUNT, LOG_WEIGHT]
        matrix[0, :, 0], matrix[0, :, 1 : len(mixing) + 1] = self.matrix[0, :, 0], (mixing @ means).T.cells[0]
        matrix[len(mixing) + 1][:, tallies] = self.matrix[self.size][:, tallies]
        return State(names, matrix, self.gaps)

    def __add__(self, other: State) -> State:
        gaps = self.gaps + other.gaps
        if not self.weight or not other.weight:
            # A side with no rows has no say in the columns.
            kept = other if other.weight else self
            return kept if kept.gaps is gaps else replace(kept, gaps=gaps)
        names = self.names
        if other.names != names:
            names = tuple(dict.fromkeys(names + other.names))
            gaps += Gaps.between(self.names, other.names)
        matrix = new_matrices(len(names) + 2)
        merge_states(matrix, self.select(names).matrix, other.select(names).matrix)
        return State(names, matrix, gaps)

    def export(self) -> dict[str, Any]:
        """The state as `storage` takes it, the same on every machine."""
        return {"names": list(self.names), "cells": self.cells, "gaps": self.gaps.export()}

    @staticmethod
    def restore(saved: dict[str, Any]) -> State:
        names, cells = tuple(saved["names"]), saved["cells"]
        size = len(names) + 2
        if cells.shape != (size * (size + 1) // 2 + 2, 2) or len(set(names)) < len(names):
            raise StateError("the state's numbers do not match its names")
        if not np.isfinite(cells).all() or cells[0, 0] < 0:
            raise StateError("the state holds numbers that no data can give")
        return State.of_cells(names, cells, Gaps.restore(saved["gaps"]))
