"""One statistic, and a buffer in which single rows wait to be summed as a batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import chain, starmap
from typing import Self, cast

import numpy as np

from ..inputs.batch import Batch, array_source
from ..inputs.ledger import NO_ENTRIES, Ledger
from ..inputs.rows import FEATURES, never, sparse_columns, sparse_of_packed, sparse_packer
from ..inputs.tables import ColumnReader
from ..inputs.values import Cell, Name, Row, Saved
from ..kernels.lanes import FACTOR, SQUARED
from ..kernels.track import (
    CLOCK,
    DESCRIBED,
    FACTORED_AT,
    SOLVED,
    STAGE,
    STALE,
    STAMPED,
    follow_and_predict,
)
from ..schema import Schema
from ..solve import fit_into
from ..states.blocked import WIDE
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
# A model that is read after nearly every row gets a `Reader`, which costs more to make and less to use than a solution.
_CLOSE_ROWS = 8  # a read is close if it comes within so many rows of the last
_CLOSE_READS = 32  # after so many close reads, the reader is made
_NARROW = 64  # columns; a wider model never gets one for reading
_SPARSE_SHARE = 4  # rows are kept as sparse ones if they have at most one feature in so many
_WIDE_FORMULA = 160  # columns; with fewer, a formula's row is quicker to pack in full


class Buffer:
    """A statistic, and the rows that came singly since.

    A model changes only by appending a row here or by taking a new buffer. Each is one step, so an interrupt
    leaves it whole. Appending takes no lock, which would cost a quarter of a row's time: whoever holds the
    store's lock closes the buffer before reading it, and a row that finds it closed waits for the lock.
    """

    def __init__(self, statistic: Statistic, schema: Schema, rows: int = 0) -> None:
        """It has room for so many rows. With none, it is closed."""
        self.statistic, self.schema = statistic, schema
        has_clock = schema.spec.counts_time or (schema.spec.timed and schema.spec.lags)
        self.pack = schema.pack if rows and not has_clock else never  # for calls with no lock
        self.row_bytes = schema.layout.row_bytes + 8 * schema.spec.counts_time
        self.rows, self.capacity = bytearray(), rows * self.row_bytes
        self.narrower: tuple[np.ndarray, ...] = ()  # rows from before the latest new features
        self.reader: Reader | None = None
        self.tracker: Callable[[bytes], float] | None = None  # the reader's kernel, for calls with no lock
        self.seals: list[memoryview] = []

    def has_rows(self) -> bool:
        return bool(self.rows or self.narrower)

    def extend(self, rows: bytes) -> None:
        """Append rows that are packed in the layout."""
        self.rows.extend(rows)

    def close(self) -> None:
        if self.capacity:
            self.seals.append(memoryview(self.rows))  # a bytearray that is being viewed cannot grow
            self.capacity = 0

    def _table(self) -> np.ndarray:
        self.close()
        return np.frombuffer(self.rows).reshape(-1, self.row_bytes // 8)

    def drained(self) -> Buffer:
        """A closed buffer whose statistic has all the rows."""
        if not self.capacity and not self.rows and not self.narrower:
            return self
        table = self._table()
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

    def with_schema(self, schema: Schema) -> Buffer:
        """A buffer of the same rows for a schema that has the same columns, or more after them."""
        if schema.layout is not self.schema.layout:
            narrower = (*self.narrower, table) if len(table := self._table()) else self.narrower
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


class SparseBuffer(Buffer):
    """Its rows cost only what they hold, and so many wait that a state's size is shared among them.

    A schema costs as much as all its features, so rows that bring new ones wait too, apart, as `novel`.
    """

    _joined: tuple[int, Schema]  # the schema after so many of those

    def __init__(self, statistic: Statistic, schema: Schema, earlier: tuple[bytes, ...] = ()) -> None:
        super().__init__(statistic, schema)
        self.pack, self._earlier = schema.pack_sparse, earlier
        self.capacity = max(max(2**18, 8 * schema.layout.width**2) - sum(map(len, earlier)), 1)
        self.novel: list[tuple[Row, Cell, Cell]] = []
        self._check = sparse_packer(hash, schema.always_present)  # any number will do for a place
        self._room = schema.spec.max_features - len(schema.layout.names)

    @property
    def schema(self) -> Schema:
        """With the features of the novel rows."""
        count, schema = self._joined
        if later := self.novel[count:]:
            names = dict.fromkeys(chain(self._packed.always_present, *(x for x, _, _ in later)))
            schema = schema.joined(names.keys(), NO_ENTRIES, has_rows=True, lenient=True)
            self._joined = count + len(later), schema
        return schema

    @schema.setter
    def schema(self, schema: Schema) -> None:
        self._packed, self._joined = schema, (0, schema)

    def has_rows(self) -> bool:
        return bool(self.rows or self._earlier or self.novel)

    def extend(self, rows: bytes) -> None:
        self.rows.extend(sparse_of_packed(rows, self.schema.layout))

    def take_novel(self, x: Row, y: Cell, w: Cell) -> bool:
        """Keep a row that is ordinary but for its features, and say whether it was."""
        schema = self._packed
        if not (self.capacity and schema.design.open and self._check(x, y, w)):
            return False
        self._room -= len(x)
        if self._room < 0 or x.keys() <= schema.layout.places.keys():
            return False
        schema.spec.admit(x)
        self.novel.append((dict(x), y, w))
        return True

    def _closed_rows(self) -> tuple[bytes, ...]:
        self.close()
        novel = cast(Iterable[bytes], starmap(self.schema.pack_sparse, self.novel))
        return *self._earlier, b"".join([self.rows, *novel])

    def drained(self) -> Buffer:
        rows, schema = b"".join(self._closed_rows()), self.schema
        if not rows:
            return Buffer(self.statistic, schema)
        features, y, w = sparse_columns(rows, schema.layout)
        weighted = bool((w != 1.0).any())
        sources: list[ColumnReader] = [features, *map(array_source, (y, w)[: 1 + weighted])]
        batch = Batch(schema.layout.names, sources, len(y), weighted=weighted)
        return Buffer(self.statistic + self.statistic.of(batch)[0], schema)

    def with_schema(self, schema: Schema) -> SparseBuffer:
        if schema.layout is not self._packed.layout:
            return SparseBuffer(self.statistic, schema, self._closed_rows())
        buffer = SparseBuffer(self.statistic, schema, self._earlier)
        buffer.rows, buffer.seals, buffer.capacity = self.rows, self.seals, self.capacity
        return buffer


class Buffered:
    """The `Backend` of a model that has no keys and no window."""

    def __init__(self, schema: Schema, statistic: Statistic | None = None) -> None:
        self.buffer = Buffer(statistic or blank_statistic(schema.spec), schema)
        self._close_reads, self._was_tracked = 0, False

    @property
    def schema(self) -> Schema:
        return self.buffer.schema

    def set_schema(self, schema: Schema, undo: Undo) -> None:
        undo.keep(self, "buffer")
        self.buffer = self.buffer.with_schema(schema)

    def resize(self, count: int, undo: Undo) -> None:
        """There is always just one."""

    def has_rows(self) -> bool:
        return self.buffer.has_rows() or bool(self.buffer.statistic.moments.weight)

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
        buffer = self.buffer
        is_open = len(buffer.rows) < buffer.capacity and not buffer.seals
        if not (is_open and (buffer.rows or buffer.tracker or isinstance(buffer, SparseBuffer))):
            if self._suits_sparse(row):
                self.buffer = buffer = SparseBuffer(self.statistic(), self.schema)
            elif not is_open:
                self.buffer = buffer = Buffer(self.statistic(), self.schema, BUFFER_ROWS)
        buffer.extend(row)

    def _suits_sparse(self, rows: bytes) -> bool:
        """Asked as a buffer begins. A model that predicts between rows needs them in full."""
        was_tracked, self._was_tracked = self._was_tracked, False
        if was_tracked or type(self.buffer.statistic) is not State or not self.schema.is_sparse:
            return False
        if not self.schema.design.open and self.schema.layout.width < _WIDE_FORMULA:
            return False
        table = np.frombuffer(rows).reshape(-1, self.schema.layout.width)[:, FEATURES:]
        return int(np.count_nonzero(table)) * _SPARSE_SHARE <= table.size

    def learn_novel(self, x: Row, y: Cell, w: Cell) -> bool:
        """Learn a sparse row that brings a new feature and is otherwise ordinary; or else return False."""
        if not isinstance(buffer := self.buffer, SparseBuffer):
            return False
        # Until the schema is brought up to date, every row of such a feature comes this way.
        if len(buffer.novel) > 32 + buffer.row_bytes // 64:
            self.buffer = buffer = buffer.with_schema(buffer.schema)
        return buffer.take_novel(x, y, w)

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
        statistic, self._was_tracked = self.statistic(), True
        # A level that no row has must come as a new feature, since it may change the baseline.
        schema = self.schema.narrowed(self.schema.held(statistic.moments))
        buffer = Buffer(
            statistic.select(schema.layout.names) if schema.has_levels else statistic, schema, BUFFER_ROWS
        )
        reader, progress, rows = (
            Reader(schema, schema.layout.names),
            np.zeros(DESCRIBED + 1, np.int64),
            buffer.rows,
        )
        state = statistic.moments.select(reader.names)
        reader.matrices[0] = state.matrix
        if isinstance(state, Decayed):
            reader.matrices[SQUARED] = state.squared.matrix
            progress[[CLOCK, STAMPED]] = state.clock, state.timed
        progress[DESCRIBED] = reader.can_describe = self._close_reads >= _CLOSE_READS
        if state.size > WIDE:  # the tracker's own way to a first factor is in one panel, on one core
            fit = fit_into(reader.matrices[FACTOR], state, reader.arguments[-1])
            progress[[STAGE, FACTORED_AT]] = STALE if fit.tiny or fit.swamped else SOLVED, progress[CLOCK]
        tracker = buffer.tracker = follow_and_predict.bound(*reader.arguments, progress, rows)
        reader.kernel, reader.version, buffer.reader = (
            lambda code, query: tracker(query),
            rows.__len__,
            reader,
        )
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
