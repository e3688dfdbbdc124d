"""One statistic, and a buffer in which single rows wait to be summed as a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Self

import numpy as np

from ..inputs.batch import Batch
from ..inputs.ledger import Ledger
from ..inputs.rows import never
from ..inputs.values import Name, Saved
from ..kernels.lanes import SQUARED
from ..kernels.track import CLOCK, STAMPED, WITH_SQUARED, follow_and_predict
from ..schema import Schema
from ..states.cells import Cells, Fits
from ..states.decayed import Decayed
from ..states.packed import Packed
from ..states.state import State
from ..states.statistic import Statistic
from .backend import ALONE, Owners, Segments
from .blank import blank_statistic
from .expanding import presence_so_far, walk_from_states
from .reader import Reader
from .undo import Undo

BUFFER_ROWS = 2048
_FEW_ROWS = 128  # a batch of no more joins the buffer, which costs less than a state of its own
# After so many reads, each so few rows after the last, a model of so few features is read through a reader.
_CLOSE_READS, _CLOSE_ROWS, _NARROW = 32, 8, 64


class Buffer:
    """A statistic, and the rows that came singly since.

    A model changes only by appending a row here or by taking a new buffer. Each is one step, so an interrupt
    leaves it whole. Appending takes no lock, which would cost a quarter of a row's time: whoever holds the
    store's lock closes the buffer before reading it, and a row that finds it closed waits for the lock.
    """

    def __init__(self, statistic: Statistic, schema: Schema, rows: int = 0) -> None:
        """It has room for so many rows. With none, it is closed."""
        self.statistic, self.schema = statistic, schema
        self.pack = schema.pack if rows and not schema.spec.counts_time else never  # for calls with no lock
        self.row_bytes = schema.layout.row_bytes + 8 * schema.spec.counts_time
        self.rows, self.capacity = bytearray(), rows * self.row_bytes
        self.narrower: tuple[np.ndarray, ...] = ()  # rows from before the latest new features
        self.reader: Reader | None = None
        self.tracker: Callable[[bytes], float] | None = None  # the reader's kernel, for calls with no lock
        self.seals: list[memoryview] = []

    def table(self) -> np.ndarray:
        """Close the buffer, and give its rows."""
        if self.capacity:
            self.seals.append(memoryview(self.rows))  # a bytearray that is being viewed cannot grow
            self.capacity = 0
        return np.frombuffer(self.rows).reshape(-1, self.row_bytes // 8)

    def drained(self) -> Buffer:
        """A closed buffer whose statistic has all the rows."""
        if not self.capacity and not self.rows and not self.narrower:
            return self
        table = self.table()
        if self.narrower:
            parts, at = (*self.narrower, table), 0
            table = np.zeros((sum(map(len, parts)), table.shape[1]))
            for part in parts:
                table[at : at + len(part), : part.shape[1]] = part
                at += len(part)
        if not len(table):
            return self
        batch = Packed.of_table(self.schema.layout, table, self.schema.spec.counts_time).batch()
        return Buffer(self.statistic + self.statistic.of(batch)[0], self.schema)

    def under(self, schema: Schema) -> Buffer:
        """A buffer of the same rows for a schema that has the same columns, or more after them."""
        if schema.layout is not self.schema.layout:
            narrower = (*self.narrower, table) if len(table := self.table()) else self.narrower
            buffer = Buffer(self.statistic, schema, max(BUFFER_ROWS - sum(map(len, narrower)), 0))
            buffer.narrower = narrower
            return buffer
        buffer = Buffer(self.statistic, schema, self.capacity // self.row_bytes)
        buffer.rows, buffer.seals, buffer.narrower = self.rows, self.seals, self.narrower
        if (
            schema.ledger.order == self.schema.ledger.order
            and schema.ledger.orders == self.schema.ledger.orders
        ):
            buffer.reader, buffer.tracker = self.reader, self.tracker
        return buffer


class Buffered:
    """The `Backend` of a model that has no keys and no window."""

    def __init__(self, schema: Schema, statistic: Statistic | None = None) -> None:
        self.buffer = Buffer(statistic or blank_statistic(schema.spec), schema)
        self._close_reads = 0

    @property
    def schema(self) -> Schema:
        return self.buffer.schema

    def set_schema(self, schema: Schema, undo: Undo) -> None:
        undo.keep(self, "buffer")
        self.buffer = self.buffer.under(schema)

    def resize(self, count: int, undo: Undo) -> None:
        """There is always just one."""

    def has_rows(self) -> bool:
        return bool(self.buffer.rows or self.buffer.narrower or self.buffer.statistic.moments.weight)

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        return self.schema.joined(names, ledger, self.has_rows(), lenient)

    def statistic(self) -> Statistic:
        """All that has been learned. Reading drains the buffer, and leaves it closed."""
        self.buffer = self.buffer.drained()
        return self.buffer.statistic

    def _replace(self, statistic: Statistic, schema: Schema, undo: Undo) -> None:
        undo.keep(self, "buffer")
        self.buffer = Buffer(statistic, schema)

    def append(self, code: int, row: bytes, undo: Undo | None = None) -> None:
        if len(self.buffer.rows) >= self.buffer.capacity or self.buffer.seals:
            self.buffer = Buffer(self.statistic(), self.schema, BUFFER_ROWS)
        self.buffer.rows.extend(row)

    def learn(self, batch: Batch, owners: Owners, undo: Undo) -> None:
        schema = self.schema
        is_usual = batch.names == schema.layout.names and schema.ledger + batch.ledger is schema.ledger
        if (
            is_usual
            and batch.length <= _FEW_ROWS
            and not len(batch.times)
            and (rows := batch.as_packed_rows())
        ):
            return self.append(0, rows)
        joined = schema if is_usual else self.schema_for(batch.names, batch.ledger)
        statistic = self.statistic()
        added, dropped = statistic.of(batch)
        return self._replace(
            statistic + added, (joined if added.moments.weight else schema).noted(dropped), undo
        )

    def _learn_packed(self, packed: Packed, owners: Owners, undo: Undo) -> None:
        statistic = self.statistic()
        self._replace(statistic + statistic.of(packed.batch())[0], self.schema, undo)

    def walk(self, segments: Segments, names: tuple[Name, ...], fits: Fits, undo: Undo) -> None:
        clocks = np.array([getattr(self.statistic(), "clock", 0)])
        walk_from_states(self, self._learn_packed, clocks, segments, names, fits, undo)

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        return presence_so_far(self, segments, name)

    def state(self, code: int) -> State:
        return self.statistic().moments

    def cells(self, names: tuple[Name, ...], codes: np.ndarray | slice) -> Cells:
        state = self.state(0).select(names)
        plain = state.cells.reshape(1, -1)
        return Cells(plain, state.squared.cells.reshape(1, -1) if isinstance(state, Decayed) else plain[:0])

    def late(self, codes: np.ndarray | slice) -> int:
        return 0

    def reader(self, for_reading: bool = False) -> Reader | None:
        buffer = self.buffer
        if buffer.reader and (buffer.reader.can_describe or not for_reading):
            return buffer.reader
        if for_reading:
            if len(buffer.rows) > _CLOSE_ROWS * buffer.row_bytes or buffer.schema.layout.width > _NARROW:
                return None
            self._close_reads += 1
            if self._close_reads < _CLOSE_READS:
                return None
        self.buffer = self._tracked()
        return self.buffer.reader

    def _tracked(self) -> Buffer:
        """An open buffer whose reader follows its rows."""
        statistic = self.statistic()
        # A level that no row has must come as a new feature, since it may change the baseline.
        schema = self.schema.narrowed(self.schema.held(statistic.moments))
        buffer = Buffer(
            statistic.select(schema.layout.names) if schema.has_levels else statistic, schema, BUFFER_ROWS
        )
        reader, progress, rows = Reader(schema, schema.layout.names), np.zeros(6, np.int64), buffer.rows
        state = statistic.moments.select(reader.names)
        reader.matrices[0] = state.matrix
        if isinstance(state, Decayed):
            reader.matrices[SQUARED] = state.squared.matrix
            progress[[CLOCK, STAMPED, WITH_SQUARED]] = (
                state.clock,
                state.timed,
                self._close_reads >= _CLOSE_READS,
            )
        tracker = buffer.tracker = follow_and_predict.bound(*reader.arguments, progress, rows)
        reader.kernel, reader.version, buffer.reader = (
            lambda code, query: tracker(query),
            rows.__len__,
            reader,
        )
        reader.can_describe = bool(self._close_reads >= _CLOSE_READS)
        return buffer

    def take(self, codes: np.ndarray) -> Self:
        return type(self)(self.schema, self.statistic())

    def alone(self, code: int) -> Buffered:
        return self.take(ALONE.targets)

    def clear(self, codes: np.ndarray, undo: Undo) -> None:
        self.statistic()
        self._replace(blank_statistic(self.schema.spec), self.schema, undo)

    def merge(self, other: Self, targets: np.ndarray, undo: Undo) -> None:
        if self.schema.spec.order_matters and self.has_rows() and other.has_rows():
            self.schema.spec.check_mergeable()
        self._replace(self.statistic() + other.statistic(), self.schema, undo)

    def export(self) -> Saved:
        return self.statistic().export()

    def restore(self, saved: Saved, count: int, ledger: Ledger) -> None:
        statistic = self.statistic().restore(saved)
        self.buffer = Buffer(statistic, Schema.of_names(self.schema.spec, statistic.moments.names, ledger))
