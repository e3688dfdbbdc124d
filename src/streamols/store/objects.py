"""The learner that keeps an object for each key: a statistic of any kind, in a row buffer.

It serves groups that have fixed effects, fourth moments or lags, and every model that has no keys and no window.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import cached_property, reduce
from operator import add
from typing import Self, cast

import numpy as np

from ..core.groups import StateRows, rows_by_code
from ..core.higher_moments import FourthMoments, Lags
from ..core.lanes import FACTOR, SQUARED
from ..core.residual_sums import ResidualSums, Sums
from ..core.solve import fit_into
from ..core.state import Decayed, State
from ..core.tracking import CLOCK, DESCRIBED, FACTORED_AT, SOLVED, STAGE, STALE, STAMPED, follow_and_predict
from ..core.wide import WIDE
from ..data.batch import Batch
from ..data.key_index import KeyColumns, KeyIndex
from ..data.keys import Key
from ..data.ledger import Ledger
from ..data.packed import FEATURES, Packed
from ..data.values import Cell, Row, Saved
from ..effects.effect_sums import EffectsBatch, EffectSums
from ..errors import StateError
from ..threads import refuse_past_memory
from .buffers import BUFFER_ROWS, Buffer, Reader, SparseBuffer, with_rows
from .schema import Schema
from .spec import Spec
from .table import Codes, Column, Names, Owners, Snapshot, StateTable
from .walks import walk_from_states

_FEW_ROWS = 512  # of one key in a batch: no more cost less to keep waiting than to sum
_FEW_PLAIN_ROWS = 128  # the same for a model without keys or effects, whose sums cost less
# A model that is read after nearly every row gets a `Reader`, which costs more to make and less to use than a solution.
_CLOSE_ROWS = 8  # a read is close if it comes within so many rows of the last
_CLOSE_READS = 32  # after so many close reads, the reader is made
_NARROW = 64  # columns; a wider model never gets one for reading
_SPARSE_SHARE = 4  # rows are kept as sparse ones if they have at most one feature in so many
_WIDE_FORMULA = 160  # columns; with fewer, a formula's row is quicker to pack in full

BUFFER = Column("buffer", None)


def blank_statistic(spec: Spec) -> State:
    if spec.effects:
        return EffectSums.blank(spec.effects)
    if spec.half_life:
        return Decayed.blank(spec.method.half_life, spec.counts_time)
    parts: list[Sums] = [FourthMoments(spec.method.frequency)] if spec.fourth_moments else []
    parts += [Lags.blank(spec.lags, with_bartlett=spec.fourth_moments)] if spec.lags else []
    return ResidualSums.blank(parts) if parts else State.empty()


def _taken(levels: KeyColumns, rows: np.ndarray) -> KeyColumns:
    return {name: keys.take(rows) for name, keys in levels.items()}


class ObjectTable(StateTable):
    sums = (BUFFER,)
    _derived = *StateTable._derived, "_total"
    _effect_bytes = _close_reads = 0

    def __init__(self, schema: Schema, keys: KeyIndex | None = None) -> None:
        self._blank = Buffer(blank_statistic(schema.spec), schema)
        super().__init__(schema, keys)

    def _admit(self, capacity: int, schema: Schema) -> None:
        if self.is_keyed:
            spec, size = schema.spec, schema.layout.width
            fourth = math.comb(size + 3, 4) + bool(spec.lags) * math.comb(size + 1, 2) ** 2
            pairs = spec.fourth_moments * fourth + (1 + spec.lags) * size * size
            refuse_past_memory(capacity * 16 * pairs, f"{capacity:,} groups of {size - 2:,} columns")

    def _get(self, code: int) -> Buffer:
        """A key's buffer, whose schema may be an earlier one."""
        return self[BUFFER][code] or self._blank

    def _put(self, code: int, buffer: Buffer) -> Buffer:
        if isinstance(buffer.statistic, EffectSums):
            freed = cast(EffectSums, self._get(code).statistic).nbytes
            needed = self._effect_bytes + buffer.statistic.nbytes - freed
            refuse_past_memory(needed, f"the sums of the fixed effects of {self.count:,} groups")
            self._effect_bytes = needed
        self.__dict__.pop("_total", None)
        self[BUFFER][code] = buffer
        return buffer

    def replace(self, code: int, statistic: State) -> None:
        self._put(code, Buffer(statistic, self.schema))

    def state(self, code: int) -> State:
        """Reading drains the buffer, and leaves it closed."""
        if (drained := (buffer := self._get(code)).drained()) is not buffer:
            self._put(code, drained)
        return drained.statistic

    def _codes(self, codes: Codes) -> Sequence[int]:
        return range(self.count)[codes] if isinstance(codes, slice) else codes.tolist()

    def clear(self, codes: Codes, columns: Collection[Column] | None = None) -> None:
        for code in self._codes(codes) if columns is None or BUFFER in columns else ():
            self.state(code)
            self.replace(code, self._blank.statistic)
        super().clear(codes, columns)

    def _open(self, code: int) -> Buffer:
        """A key's buffer in the present schema, with room for a row."""
        if (buffer := self._get(code)).schema is not self.schema:
            buffer = self._put(code, buffer.with_schema(self.schema))
        # A tracker's buffer starts closed, so that the first row after any change comes through the store.
        if buffer.tracker and not (buffer.rows or buffer.seals):
            buffer.capacity = BUFFER_ROWS * buffer.row_bytes
        if buffer.is_open:
            return buffer
        return self._put(code, Buffer(self.state(code), self.schema, BUFFER_ROWS))

    def append(self, code: int, row: bytes, levels: Sequence[Key] = ()) -> None:
        self.__dict__.pop("_total", None)
        self.has_rows = True
        self._open(code).extend(row, [levels] if levels else ())

    def learn(self, batch: Batch, owners: Owners) -> None:
        levels: KeyColumns = {}
        if isinstance(batch, EffectsBatch):
            self.note(batch.gaps)
            levels = batch.keys
        if len(owners.targets) == 1 and (batch.length > _FEW_ROWS or not (levels or self.is_keyed)):
            joined, code = self.schema_for(batch.names, batch.ledger), owners.targets.item()
            is_changed, dropped = self._sum(code, batch, levels)
            return self.set_schema((joined if is_changed else self.schema).noted(dropped))
        for packed, rows in self.packed_parts(batch):
            places = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            self._learn_by_key(packed, owners.of_rows(rows), _taken(levels, places))
        return None

    def _sum(self, code: int, batch: Batch, levels: KeyColumns) -> tuple[bool, Ledger]:
        """Add rows to a key's statistic. Returns whether any counted, and the count of those that were dropped."""
        after, dropped = with_rows(before := self.state(code), batch, levels)
        self.replace(code, after)
        self.has_rows |= after is not before
        means = np.abs(after.matrix[0]).max() if batch.length == 1 else 0.0  # a first row has no spread
        self.note_size(max(after.matrix.item(after.matrix.argmax()), means * means))
        return after is not before, dropped

    def _learn_by_key(self, packed: Packed, owners: Owners, levels: KeyColumns) -> None:
        """A key's rows are summed if they are many, and else wait in its buffer."""
        by_code, self.has_rows = rows_by_code(owners.all_codes(len(packed)), len(owners.targets)), True
        self.note_size(np.abs(packed.rows).max(initial=0.0) ** 2)
        has_few = any(0 < len(rows) <= _FEW_ROWS for rows in by_code)
        each_row = list(zip(*(keys.per_row() for keys in levels.values()), strict=True)) if has_few else []
        for code, rows in zip(owners.targets.tolist(), by_code, strict=True):
            if len(rows) > _FEW_ROWS:
                self._sum(code, packed[rows].batch(), _taken(levels, rows))
            elif len(rows):
                buffer = self._put(code, self._open(code).copy())  # the snapshot has the old one
                buffer.extend(packed.rows[rows].tobytes(), each_row and [each_row[r] for r in rows.tolist()])

    def learn_packed(self, packed: Packed, owners: Owners) -> None:
        if len(owners.targets) > 1:
            self._learn_by_key(packed, owners, {})
        else:
            self._sum(owners.targets.item(), packed.batch(), {})

    def _merge_sums(self, other: StateTable, targets: np.ndarray) -> None:
        for place, code in enumerate(targets.tolist()):
            self.replace(code, self.state(code) + other.state(place))

    def _detach(self, source: Self, codes: np.ndarray) -> None:
        self.columns.pop(BUFFER, None)
        for place, code in enumerate(codes.tolist()):
            self.replace(place, source.state(code))

    def _export_sums(self) -> Saved:
        return {"statistics": [self.state(code).export() for code in range(self.count)]}

    def _restore_sums(self, saved: Saved, names: Names) -> None:
        statistics, known = list(map(self._blank.statistic.restore, saved["statistics"])), set(names)
        if len(statistics) != self.count or not all(known.issuperset(each.names) for each in statistics):
            raise StateError("the state's statistics do not match its keys and names")
        for code, statistic in enumerate(statistics):
            self.replace(code, statistic)

    def clocks(self, codes: np.ndarray) -> np.ndarray:
        return np.array([getattr(self.state(code), "clock", 0) for code in codes.tolist()])

    walk = walk_from_states

    def holds_rows(self, codes: Codes) -> np.ndarray:
        buffers = map(self._get, self._codes(codes))
        return np.array([buffer.has_rows() or buffer.statistic.weight > 0 for buffer in buffers], bool)

    def cells(self, names: Names, codes: Codes) -> StateRows:
        states = list(map(self.state, self._codes(codes)))
        cells = StateRows.room_for(len(states), len(names), bool(self.schema.spec.half_life))
        for place, state in enumerate(states):
            cells.plain[place] = state.plain.select(names).cells.ravel()
            if isinstance(state, Decayed):
                cells.squared[place] = state.squared.select(names).cells.ravel()
        return cells

    @cached_property
    def _total(self) -> State:
        if self.schema.spec.effects:
            return reduce(add, map(self.state, range(self.count)), self._blank.statistic)
        return super().stand_in()

    def stand_in(self) -> State:
        return self._total

    def pooled(self) -> State:
        """The groups' rows have no common order, so it has no lags."""
        if not self.schema.spec.fourth_moments:
            return super().pooled()
        statistics = cast("list[ResidualSums]", [self._blank.statistic, *map(self.state, range(self.count))])
        return reduce(add, (statistic.without(Lags) for statistic in statistics))

    def reader(self, code: int, for_reading: bool = False) -> Reader | None:
        schema = self.schema
        if schema.spec.effects or (self.is_keyed and (code < 0 or schema.has_levels)):
            return None
        if (buffer := self._get(code)).schema is not schema:
            buffer = self._put(code, buffer.with_schema(schema))
        if buffer.reader and (buffer.reader.can_describe or not for_reading):
            return buffer.reader
        if for_reading:
            if len(buffer.rows) > _CLOSE_ROWS * buffer.row_bytes or schema.layout.width > _NARROW:
                return None
            self._close_reads += _CLOSE_READS if schema.spec.is_watched else 1  # a gate reads at every row
            if self._close_reads < _CLOSE_READS:
                return None
        return None if self.is_keyed and not self.state(code).weight else self._track(code).reader

    def _track(self, code: int) -> Buffer:
        """Give a key an empty buffer, and a reader that follows its rows."""
        buffer, reader = Buffer(self.state(code), self.schema, BUFFER_ROWS), Reader(self.schema)
        progress, state = np.zeros(DESCRIBED + 1, np.int64), buffer.statistic.select(reader.names)
        reader.matrices[0], buffer.capacity = state.matrix, 0
        if isinstance(state, Decayed):
            reader.matrices[SQUARED] = state.squared.matrix
            progress[[CLOCK, STAMPED]] = state.clock, state.timed
        progress[DESCRIBED] = reader.can_describe = self._close_reads >= _CLOSE_READS
        if state.size > WIDE:  # the tracker's way to a first factor is in one panel, on one core
            fit = fit_into(reader.matrices[FACTOR], state, reader.arguments[-1])
            progress[[STAGE, FACTORED_AT]] = STALE if fit.tiny or fit.swamped else SOLVED, progress[CLOCK]
        tracker = follow_and_predict.bound(*reader.arguments, progress, buffer.rows)
        reader.kernel, reader.version = lambda code, query: tracker(query), buffer.rows.__len__
        buffer.tracker, buffer.reader = tracker, reader
        return self._put(code, buffer)


class LoneTable(ObjectTable):
    """Of a model without keys. Its one buffer is an attribute, which `OLS.learn_one` fills without the lock.

    That buffer also holds the schema, which a sparse buffer brings up to date only when it is asked.
    """

    count, _was_tracked = 1, False

    def __init__(self, schema: Schema, keys: KeyIndex | None = None) -> None:
        self.buffer = self._blank = Buffer(blank_statistic(schema.spec), schema)
        StateTable.__init__(self, schema)

    @property
    def schema(self) -> Schema:
        return self.buffer.schema

    @schema.setter
    def schema(self, schema: Schema) -> None:
        if schema.layout.width < (old := self.buffer.schema).layout.width:
            self.buffer = Buffer(self.state(0).select(schema.layout.names), schema)
        elif schema is not old:
            self.buffer = self.buffer.with_schema(schema)

    def pooled(self) -> State:
        return self.state(0)

    def _get(self, code: int) -> Buffer:
        return self.buffer

    def _put(self, code: int, buffer: Buffer) -> Buffer:
        self.buffer = buffer
        return buffer

    def append(self, code: int, row: bytes, levels: Sequence[Key] = ()) -> None:
        buffer, self.has_rows = self.buffer, True
        has_begun = buffer.is_open and (buffer.rows or buffer.tracker or isinstance(buffer, SparseBuffer))
        if not has_begun:
            is_sparse = self._suits_sparse(row)
            buffer = self._put(0, SparseBuffer(self.state(0), self.schema)) if is_sparse else self._open(0)
        buffer.extend(row, [levels] if levels else ())

    def _suits_sparse(self, rows: bytes) -> bool:
        """Asked as a buffer begins. A model that predicts between rows needs them in full."""
        schema, was_tracked = self.schema, self._was_tracked
        self._was_tracked &= bool(self.buffer.tracker and not self.buffer.rows)
        is_plain = type(self.buffer.statistic) is State and not (was_tracked or schema.spec.is_watched)
        is_wide = schema.design.open or schema.layout.width >= _WIDE_FORMULA
        if not (is_plain and is_wide and schema.is_sparse):
            return False
        table = np.frombuffer(rows).reshape(-1, schema.layout.width)[:, FEATURES:]
        return int(np.count_nonzero(table)) * _SPARSE_SHARE <= table.size

    def learn_novel(self, x: Row, y: Cell, w: Cell) -> bool:
        """Learn a sparse row that brings a new feature and is otherwise ordinary; or else return False."""
        must_grow = self.columns and any(column.select for column in self.columns)  # with the schema
        if must_grow or not isinstance(buffer := self.buffer, SparseBuffer):
            return False
        # Until the schema is brought up to date, every row of such a feature comes this way.
        if len(buffer.novel) > 32 + buffer.row_bytes // 64:
            self.buffer = buffer = buffer.with_schema(buffer.schema)
        return buffer.take_novel(x, y, w)

    def learn(self, batch: Batch, owners: Owners) -> None:
        schema = self.buffer.schema
        is_small = batch.length <= _FEW_PLAIN_ROWS and not (len(batch.times) or schema.spec.effects)
        is_usual = is_small and batch.names == self.names and schema.ledger + batch.ledger is schema.ledger
        if is_usual and (rows := batch.as_packed_rows(schema.layout.ceiling)):
            return self.append(0, rows)
        return super().learn(batch, owners)

    def put(self, codes: np.ndarray, cells: np.ndarray) -> None:
        self.replace(0, State.of_cells(self.names, cells))

    def _track(self, code: int) -> Buffer:
        # A level that no row has must come as a new feature, since it may change the baseline.
        if (schema := self.schema.narrowed(self.schema.held(self.state(0)))) is not self.schema:
            with Snapshot(self):
                self.set_schema(schema)
        self._was_tracked = True
        return super()._track(code)
