"""A batch as the kernels read it: in pieces of rows, each described by the addresses of its columns."""

from array import array as array_of
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import compress
from operator import add, or_
from typing import TypeVar

import numpy as np

from ..compiler.grids import data_address
from ..threads import Ranges, share_rows, threads_for
from .blocks import DTYPES, LIMIT, REFUSED
from .ledger import NO_ENTRIES, Ledger
from .sparse import Entries, SparseSource, places_of
from .tables import ColumnReader
from .values import Name, checked, checked_weight, missing_value

Part = TypeVar("Part")
NO_INTS = np.empty(0, np.int64)  # for an array that is not needed
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_PIECE_CELLS = 2**21


def constant(value: float) -> ColumnReader:
    return lambda start, stop: np.broadcast_to(value, stop - start)


def array_source(array: np.ndarray) -> ColumnReader:
    return lambda start, stop: array[start:stop]


class Piece:
    """Some consecutive rows of a batch.

    `table` is (columns, 3): the address, stride and type of each column. `arrays` keeps that memory alive.
    """

    def __init__(self, arrays: list[np.ndarray], start: int, stop: int) -> None:
        self.arrays, self.start, self.length, self.rows = arrays, start, stop - start, slice(start, stop)
        cells: list[int] = []
        for array in self.arrays:
            address, stride, code = data_address(array), array.strides[0], _CODES[array.dtype]
            step = array.strides[-1]
            for column in range(array.shape[1]) if array.ndim == 2 else (0,):
                cells += address + column * step, stride, code
        self.table = np.ndarray((len(cells) // 3, 3), np.int64, array_of("q", cells))

    def columns(self) -> list[np.ndarray]:
        return [column for array in self.arrays for column in (array.T if array.ndim == 2 else [array])]


@dataclass
class Batch:
    """Named features, then the target, then the weights if there are any."""

    names: tuple[Name, ...]
    sources: list[ColumnReader]
    length: int
    target: Name = "y"
    weighted: bool = False
    drop: bool = False
    times: np.ndarray = field(default_factory=lambda: NO_INTS)  # nanoseconds, or none
    ledger: Ledger = NO_ENTRIES  # what its table says of the rows, such as the order of the columns
    # Of a formula: column j is NaN where input j is missing, so that kernels count gaps by the user's columns.
    inputs: tuple[Name, ...] = ()
    is_computed: bool = False  # whether a piece makes temporaries, which should stay in the cache

    @staticmethod
    def of_arrays(
        names: tuple[Name, ...], arrays: Sequence[np.ndarray], weighted: bool, times: np.ndarray = NO_INTS
    ) -> "Batch":
        return Batch(names, list(map(array_source, arrays)), len(arrays[0]), weighted=weighted, times=times)

    def without(self, skipped: np.ndarray) -> "Batch":
        """The batch with a weight of 0 for the rows of a mask. They are still checked."""
        *others, weights = self.sources if self.weighted else (*self.sources, constant(1.0))

        def masked(start: int, stop: int) -> np.ndarray:
            given = weights(start, stop)
            return np.where(skipped[start:stop] & (given >= 0) & (given <= LIMIT), 0.0, given)

        return replace(self, sources=[*others, masked], weighted=True)

    def rows(self, rows: slice) -> "Batch":
        """The batch of a stretch of the rows."""

        def shifted(source: ColumnReader) -> ColumnReader:
            return lambda start, stop: source(rows.start + start, rows.start + stop)

        sources = list(map(shifted, self.sources))
        return replace(self, sources=sources, length=rows.stop - rows.start, times=self.times[rows])

    @property
    def labels(self) -> tuple[Name, ...]:
        return (*self.inputs, *self.names[len(self.inputs) :], self.target, *["w"] * self.weighted)

    @property
    def step(self) -> int:
        """Rows to a piece: enough to hide Python's cost, and few enough that a conversion stays small."""
        rows = _PIECE_CELLS // (len(self.names) + 1)
        return max(512, min(2**16, rows // 2)) if self.is_computed or self.sparse else max(rows, 4096)

    @property
    def sparse(self) -> SparseSource | None:
        return self.sources[0] if self.sources and isinstance(self.sources[0], SparseSource) else None

    def piece(self, start: int, stop: int) -> Piece:
        return Piece([source(start, stop) for source in self.sources], start, stop)

    def pieces(self) -> Iterator[Piece]:
        return (self.piece(at, min(at + self.step, self.length)) for at in range(0, self.length, self.step))

    def shared_out(
        self, task: Callable[[Iterator[Piece], np.ndarray], Part], row_cost: float, rows: range | None = None
    ) -> tuple[list[Part], Ledger]:
        """Run a task on each thread's share of the pieces. Returns the tasks' results, and the rows that were dropped.

        A task gets an array (columns + 1,), in which it counts the dropped rows and then each column's missing values.
        """
        first, length = (0, self.length) if rows is None else (rows.start, len(rows))
        cells = len(self.names) + 2 + self.weighted
        if 0 < length <= self.step and threads_for(length * row_cost) == 1:
            part = task(iter([self.piece(first, first + length)]), missing := np.zeros(cells, np.int64))
            return [part], Ledger.counted(self.labels, missing) if missing[0] else NO_ENTRIES

        def run(ranges: Ranges) -> tuple[Part, Ledger]:
            missing = np.zeros(cells, np.int64)
            part = task((self.piece(first + start, first + stop) for start, stop in ranges), missing)
            return part, Ledger.counted(self.labels, missing)

        parts, ledgers = zip(*share_rows(run, length, self.step, row_cost), strict=True)
        return list(parts), reduce(add, ledgers)

    def features(self, names: Sequence[Name], start: int, stop: int) -> np.ndarray:
        """A copy of a range of rows of these features, with 0 for any that the batch lacks."""
        columns = dict(zip(self.names, self.piece(start, stop).columns(), strict=False))
        features = np.empty((stop - start, len(names)))
        for place, name in enumerate(names):
            features[:, place] = columns.get(name, 0.0)
        return features

    def as_packed_rows(self, ceiling: float) -> bytes | None:
        """The bytes of (w, y, x...) for each row, or None unless all are ordinary."""
        arrays = [source(0, self.length) for source in self.sources]
        weights, target = arrays.pop() if self.weighted else np.ones(self.length), arrays.pop()
        columns = [array[:, None] if array.ndim == 1 else array for array in (weights, target, *arrays)]
        rows = np.concatenate(columns, axis=1, dtype=np.float64)
        sizes = np.abs(rows)
        ordinary = sizes.item(sizes.argmax()) <= ceiling and (not self.weighted or weights.min() > 0)
        return rows.tobytes() if ordinary else None

    def incomplete_rows(self) -> np.ndarray:
        """Whether each row has a missing value."""
        return np.concatenate([reduce(or_, map(np.isnan, piece.columns())) for piece in self.pieces()])

    def idle_rows(self) -> np.ndarray:
        """Whether each row will not count: it has a missing value, or a weight of 0."""
        idle = self.incomplete_rows() if self.drop else np.zeros(self.length, bool)
        return idle | (self.sources[-1](0, self.length) == 0) if self.weighted else idle

    def unlabelled_rows(self) -> np.ndarray:
        """Whether each row lacks its target."""
        return np.isnan(self.sources[-1 - self.weighted](0, self.length))

    def allow_unlabelled(self) -> None:
        """Drop the rows that lack their target, and refuse those that lack anything else."""
        others = list(self.sources)
        others[-1 - self.weighted] = constant(0.0)
        for piece in (rest := replace(self, sources=others)).pieces():
            rest.refuse_bad_value(piece)
        self.drop = True

    def vet(self, piece: Piece, status: int, missing: np.ndarray) -> None:
        """Raise the cause if a kernel refused the piece, or dropped rows that it may not."""
        if status == REFUSED or (missing[0] and not self.drop):
            self.refuse_bad_value(piece)

    def refuse_bad_value(self, piece: Piece) -> None:
        """Raise the error of the piece's first bad value, if it has one."""
        columns = piece.columns()
        sizes = (np.abs(column, dtype=np.float64) for column in columns)
        is_bad = np.array([size > LIMIT if self.drop else ~(size <= LIMIT) for size in sizes])
        is_bad[-1] |= self.weighted & (columns[-1] < 0)
        for row in np.flatnonzero(is_bad.any(axis=0))[:1].tolist():
            position = is_bad[:, row].argmax()
            value, label, row = float(columns[position][row]), self.labels[position], piece.start + row
            is_weight = self.weighted and position == len(columns) - 1
            checked_weight(value, row) if is_weight else checked(value, label, row)
            raise missing_value(label, row)


class Split:
    """A batch of sparse features, as a batch of the crowded ones alone and the entries of the others."""

    def __init__(self, batch: Batch, source: SparseSource, crowded: np.ndarray) -> None:
        self.places, self._parts, self._beside = places_of(crowded), source.parts, batch.sources[1:]
        sources = [lambda start, stop: source.parts(start, stop, self.places)[0], *self._beside]
        self.dense = replace(
            batch, names=tuple(compress(batch.names, crowded)), sources=sources, is_computed=True
        )
        self.step = min(self.dense.step, max(512, int(_PIECE_CELLS / 16 / (source.per_row + 1))))

    def piece(self, start: int, stop: int) -> tuple[Piece, Entries]:
        dense, entries = self._parts(start, stop, self.places)
        return Piece([dense, *(source(start, stop) for source in self._beside)], start, stop), entries()
