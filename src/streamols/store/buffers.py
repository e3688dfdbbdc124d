"""Single rows: the buffers in which they wait to be summed, and reading a fit between them in a kernel call or two."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain, starmap
from typing import cast

import numpy as np

from ..compiler.grids import matrix_stack
from ..core.lanes import WORK_MATRICES
from ..core.state import State
from ..core.tracking import FIGURES, describe
from ..data.batch import Batch, array_source
from ..data.key_index import KeyColumns
from ..data.keys import Key, KeyColumn
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.packed import Packed, never, packed_places, sparse_columns, sparse_of_packed, sparse_packer
from ..data.tables import ColumnReader
from ..data.values import Cell, Row
from ..effects.effect_sums import EffectSums
from .schema import Schema


class Reader:
    """A work area for one layout, and the learner's `kernel`, which brings a state into it and predicts.

    That takes a key's code and a packed row. It gives NaN if the state cannot be fitted, and infinity if
    `prepare` must be called first.
    """

    kernel: Callable[[int, bytes], float]

    def __init__(self, schema: Schema) -> None:
        self.prepare: Callable[[int], object] = lambda code: None
        self.version: Callable[[], object] = object  # changes whenever the states do
        self.can_describe = True
        labels = schema.design.fitted(schema.layout.names)
        self.names, self.labels = tuple(labels), tuple(labels.values())
        self.matrices = matrix_stack(len(labels) + 2, WORK_MATRICES)
        self.arguments = (
            self.matrices[0],
            packed_places(schema.layout, self.names),
            schema.method.rule(self.names),
        )
        # In a state of the whole layout.
        self.columns = State(schema.layout.names, self.matrices).columns(self.names)
        self._zeros, self._figures = schema.layout.pack({}, 0.0, 1.0), np.empty(FIGURES + len(labels) + 1)
        self._last: tuple[object, list[float] | None] = None, None

    @cached_property
    def _describe(self) -> Callable[[bytes], bool]:
        return describe.bound(*self.arguments, self._figures)

    def predict(self, code: int, query: bytes) -> float:
        if (prediction := self.kernel(code, query)) != math.inf:
            return prediction
        self.prepare(code)
        return self.kernel(code, query)

    def figures(self) -> list[float] | None:
        """What `core.tracking.describe` gives for the first state, unless some of it is not a number."""
        if (version := self.version()) != self._last[0]:
            is_fitted = (zero := self.predict(0, self._zeros)) == zero and self._describe(b"")
            self._last = version, self._figures.tolist() if is_fitted else None
        return self._last[1]

    def distribution(self, code: int, query: bytes) -> tuple[float, float, float] | None:
        """The location, scale and degrees of freedom of a new observation, unless one is not a number."""
        if (mean := self.predict(code, query)) == mean and self._describe(query):
            return mean, self._figures.item(2), self._figures.item(1)
        return None


BUFFER_ROWS = 2048


def with_rows(statistic: State, batch: Batch, levels: KeyColumns) -> tuple[State, Ledger]:
    """A statistic with a batch's rows too, and the count of those that were dropped. With none, it is the same one.

    `levels` has the rows' keys for each column of the fixed effects.
    """
    if levels:
        return cast(EffectSums, statistic).with_rows(batch, dict(levels))
    added, dropped = statistic.of(batch)
    return statistic + added, dropped


class Buffer:
    """A statistic, and the rows that came singly since.

    A model changes only by appending a row here or by taking a new buffer. Each is one step, so an interrupt
    leaves it whole. Appending takes no lock, which would cost a quarter of a row's time: whoever holds the
    store's lock closes the buffer before reading it, and a row that finds it closed waits for the lock.
    """

    def __init__(self, statistic: State, schema: Schema, rows: int = 0) -> None:
        """It has room for so many rows. With none, it is closed."""
        self.statistic, self.schema, spec = statistic, schema, schema.spec
        uses_time = spec.timed and (spec.counts_time or spec.lags or spec.invalid == "drop")
        # For calls with no lock: they pack a row to learn, and one to predict for.
        self.pack = schema.pack if rows and not (spec.effects or spec.is_watched or uses_time) else never
        self.pack_query = schema.pack if rows and not spec.timed else self.pack
        self.row_bytes = schema.layout.row_bytes + 8 * spec.counts_time
        self.rows, self.capacity = bytearray(), rows * self.row_bytes
        self.narrower: tuple[np.ndarray, ...] = ()  # rows from before the latest new features
        self.levels: list[Sequence[Key]] = []  # each row's keys of the fixed effects
        self.reader: Reader | None = None
        self.tracker: Callable[[bytes], float] | None = None  # the reader's kernel, for calls with no lock
        self.seals: list[memoryview] = []

    def has_rows(self) -> bool:
        return bool(self.rows or self.narrower)

    @property
    def is_open(self) -> bool:
        return len(self.rows) < self.capacity and not self.seals

    def extend(self, rows: bytes, levels: Iterable[Sequence[Key]] = ()) -> None:
        """Append rows that are packed in the layout."""
        if levels:  # which count only once their rows are in
            self.levels[len(self.rows) // self.row_bytes + sum(map(len, self.narrower)) :] = levels
        self.rows.extend(rows)

    def close(self) -> None:
        if self.capacity:
            self.seals.append(memoryview(self.rows))  # a bytearray that is being viewed cannot grow
            self.capacity = 0

    def _tables(self) -> tuple[np.ndarray, ...]:
        """All the rows of a closed buffer, the widest last."""
        return *self.narrower, np.frombuffer(self.rows).reshape(-1, self.row_bytes // 8)

    def drained(self) -> Buffer:
        """A closed buffer whose statistic has all the rows."""
        self.close()
        if not self.has_rows():
            return self
        table, spec, at = (parts := self._tables())[-1], self.schema.spec, 0
        if self.narrower:
            table = np.zeros((sum(map(len, parts)), table.shape[1]))
            for part in parts:
                table[at : at + len(part), : part.shape[1]] = part
                at += len(part)
        columns = zip(spec.effect_columns, zip(*self.levels[: len(table)], strict=True), strict=True)
        levels = {name: KeyColumn.of(keys, name) for name, keys in columns}
        batch = Packed.of_table(self.schema.layout, table, spec.counts_time).batch()
        return Buffer(with_rows(self.statistic, batch, levels)[0], self.schema)

    def with_schema(self, schema: Schema) -> Buffer:
        """A buffer of the same rows for a schema that has the same columns, or more after them."""
        if schema.layout is not self.schema.layout:
            self.close()
            narrower = self._tables() if self.rows else self.narrower
            room = max(BUFFER_ROWS - sum(map(len, narrower)), 0) if narrower else 0
            buffer = Buffer(self.statistic, schema, room)
            buffer.narrower, buffer.levels = narrower, self.levels
            return buffer
        buffer, old, new = self._sharing(schema), self.schema.ledger, schema.ledger
        if (new.order, new.orders) == (old.order, old.orders):
            buffer.reader, buffer.tracker = self.reader, self.tracker
        return buffer

    def _sharing(self, schema: Schema) -> Buffer:
        buffer = Buffer(self.statistic, schema, bool(self.capacity or self.tracker))
        buffer.rows, buffer.seals, buffer.capacity = self.rows, self.seals, self.capacity
        buffer.narrower, buffer.levels = self.narrower, self.levels
        return buffer

    def copy(self) -> Buffer:
        """An open buffer that can take rows while this one stays as it is."""
        buffer = self._sharing(self.schema)
        buffer.rows, buffer.levels, buffer.seals = self.rows.copy(), self.levels.copy(), []
        return buffer


class SparseBuffer(Buffer):
    """Its rows cost only what they hold, and so many wait that a state's size is shared among them.

    A schema costs as much as all its features, so rows that bring new ones wait too, apart, as `novel`.
    """

    _joined: tuple[int, Schema]  # the schema after so many of those

    def __init__(self, statistic: State, schema: Schema, earlier: tuple[bytes, ...] = ()) -> None:
        super().__init__(statistic, schema)
        self.pack, self._earlier = schema.pack_sparse, earlier
        self.capacity = max(max(2**18, 8 * schema.layout.width**2) - sum(map(len, earlier)), 1)
        self.novel: list[tuple[Row, Cell, Cell]] = []
        # It only checks rows, so any number will do for a place.
        self._check = sparse_packer(hash, schema.always_present, schema.layout.ceiling)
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

    def extend(self, rows: bytes, levels: Iterable[Sequence[Key]] = ()) -> None:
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
        return Buffer(with_rows(self.statistic, batch, {})[0], schema)

    def with_schema(self, schema: Schema) -> SparseBuffer:
        if schema.layout is not self._packed.layout:
            return SparseBuffer(self.statistic, schema, self._closed_rows())
        buffer = SparseBuffer(self.statistic, schema, self._earlier)
        buffer.rows, buffer.seals, buffer.capacity = self.rows, self.seals, self.capacity
        return buffer
