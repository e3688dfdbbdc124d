"""What a store asks of the place where its states lie."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from ..inputs.batch import NO_INTS, Batch
from ..inputs.ledger import Ledger
from ..inputs.values import Name, Saved
from ..schema import Schema
from ..states.cells import Cells, Fits
from ..states.packed import Packed, pack
from ..states.state import State
from .reader import Reader
from .undo import Undo

_PACKED_CELLS = 2**25  # of a batch, copied at once: 256 MB. Smaller parts would each touch most groups again


class Owners(NamedTuple):
    """Row r belongs to the state `targets[codes[r]]`. With one target there may be no codes."""

    targets: np.ndarray
    codes: np.ndarray = NO_INTS

    def of_rows(self, rows: np.ndarray | slice) -> Owners:
        return Owners(self.targets, self.codes[rows]) if len(self.codes) else self

    def all_codes(self, length: int) -> np.ndarray:
        return self.codes if len(self.codes) else np.zeros(length, np.int64)


ALONE = Owners(np.zeros(1, np.int64))  # of a model that has no keys


class Segments(NamedTuple):
    """Rows in order of their owners. Those of `targets[s]` lie between `bounds[s]` and the next bound, after one of
    weight 0, at whose place a path has the fit from before them."""

    table: Packed
    targets: np.ndarray
    bounds: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.bounds[1:] - self.bounds[:-1]

    def rows_between(
        self, starts: np.ndarray, stops: np.ndarray, chosen: np.ndarray
    ) -> tuple[Packed, Owners]:
        """A stretch of each chosen segment."""
        if len(chosen) == 1:
            return self.table[int(starts[0]) : int(stops[0])], Owners(self.targets[chosen])
        owners = Owners(self.targets[chosen], np.repeat(np.arange(len(chosen)), stops - starts))
        return self.table[ranges(starts, stops)], owners


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The integers of each range, end to end."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


class Backend(Protocol):
    """States, numbered from 0, that share a schema. The store holds the lock, and opens the journal `undo`."""

    @property
    def schema(self) -> Schema: ...

    def set_schema(self, schema: Schema, undo: Undo) -> None: ...

    def resize(self, count: int, undo: Undo) -> None:
        """Make sure of this many states."""

    def has_rows(self) -> bool: ...

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        """The schema to set for new rows of these features."""

    def append(self, code: int, row: bytes, undo: Undo | None = None) -> None:
        """Learn a row that is packed in the layout, after its time if the model counts time. It is one step."""

    def learn(self, batch: Batch, owners: Owners, undo: Undo) -> None: ...

    def walk(self, segments: Segments, names: tuple[Name, ...], fits: Fits, undo: Undo) -> None:
        """Learn the segments' rows, and write the fit of these features at each of their places."""

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        """At which places the state would have a row where this feature is not 0."""

    def state(self, code: int) -> State: ...

    def cells(self, names: tuple[Name, ...], codes: np.ndarray | slice) -> Cells: ...

    def late(self, codes: np.ndarray | slice) -> int:
        """How many rows came too late for these states, and are not in the ledger."""

    def reader(self, for_reading: bool = False) -> Reader | None:
        """The quick way to predict between rows, or to read the fit there; None where there is none."""

    def take(self, codes: np.ndarray) -> Self:
        """A copy of some of the states."""

    def alone(self, code: int) -> Backend:
        """A copy of one state, in the backend of a model that has no keys."""

    def clear(self, codes: np.ndarray, undo: Undo) -> None: ...

    def merge(self, other: Self, targets: np.ndarray, undo: Undo) -> None:
        """Add each of the other's states to its target. The schema has all the other's columns already."""

    def export(self) -> Saved: ...

    def restore(self, saved: Saved, count: int, ledger: Ledger) -> None: ...


def packed_parts(
    backend: Backend, batch: Batch, owners: Owners, undo: Undo, most_rows: Callable[[], int] | None = None
) -> Iterator[tuple[Packed, Owners]]:
    """The rows that count, a bounded part at a time, with the backend's schema made ready for each."""
    start = 0
    while start < batch.length:
        joined = backend.schema_for(batch.names, batch.ledger)
        step = max(batch.step, most_rows() if most_rows else _PACKED_CELLS // joined.layout.width)
        packed, counted, dropped = pack(
            batch, joined.layout, range(start, start := min(start + step, batch.length))
        )
        if (schema := (joined if len(packed) else backend.schema).noted(dropped)) is not backend.schema:
            backend.set_schema(schema, undo)
        if len(packed):
            yield packed, owners.of_rows(counted)


def absorb(backend: Backend, other: Backend, targets: np.ndarray, ledger: Ledger, undo: Undo) -> None:
    """Add the states of another backend of the same kind to their targets, and a ledger to the schema."""
    names = other.schema.layout.names
    if names != backend.schema.layout.names and other.has_rows():
        backend.set_schema(backend.schema_for(names, ledger), undo)
    elif (schema := backend.schema.noted(ledger)) is not backend.schema:
        backend.set_schema(schema, undo)
    backend.merge(other, targets, undo)
