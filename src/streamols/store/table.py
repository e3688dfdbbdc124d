"""The table of states: named columns, with a row for each key.

Resizing, taking, merging, saving and rolling back are written here once, over whatever columns a table has. To give
every key something more, `declare` a `Column` and use `table[COLUMN]`. A subclass, the learner, names the columns
that hold the sums, and fills them: `ArrayTable`, `ObjectTable` or `WindowTable`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import pairwise
from operator import and_
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ..core.groups import Fits, StateRows, sum_cells
from ..core.state import Decayed, State
from ..data.batch import NO_INTS, Batch
from ..data.key_index import KeyIndex
from ..data.keys import Key
from ..data.ledger import Ledger
from ..data.packed import Packed, pack
from ..data.values import Cell, Name, Saved
from ..errors import StateError, StreamolsError
from .schema import Schema
from .walk_kernels import running_maximum

if TYPE_CHECKING:
    from .buffers import Reader

Names = tuple[Name, ...]
Codes = np.ndarray | slice
ONLY: Key = ()  # the key of a model that has no keys
_ONLY_KEY = KeyIndex([ONLY])
_PACKED_CELLS = 2**25  # of a batch, copied at once: 256 MB. Smaller parts would each touch most groups again
_SWAMPING_SQUARES = 2.0**20  # of a layout's ceiling
_STANDING_IN = 256  # keys of a fleet, the newest, whose pooled fit predicts for a key with no rows


@dataclass(frozen=True, eq=False)
class Column:
    """Something that every key has. It takes no memory until it is first used, and is not saved while blank."""

    name: str
    blank: Cell = 0  # a new key's: a number, a tuple of numbers, or None for a column of immutable objects
    # merge(ours, targets, theirs) adds theirs[i] to ours[targets[i]], in place. Targets may repeat.
    merge: Callable[[np.ndarray, np.ndarray, np.ndarray], object] = np.add.at
    is_valid: Callable[[np.ndarray], Cell] = lambda values: values >= 0  # of numbers read from a file
    # If it has numbers for each feature: how many in all, and select(values, names, wanted) for other features.
    width: Callable[[int], int] | None = None
    select: Callable[[np.ndarray, Names, Names], np.ndarray] | None = None
    # If it holds objects: encode(values) for `storage`, and decode(saved, table), which gives (code, object) pairs.
    encode: Callable[[np.ndarray], Cell] = np.ndarray.copy
    decode: Callable[[Cell, StateTable], Iterable[tuple[int, object]]] | None = None
    # If a key's sums may hold wild rows for a while: a mask of the keys whose rows have all been checked.
    is_checked: Callable[[np.ndarray], np.ndarray] | None = None

    def new(self, count: int, features: int) -> np.ndarray:
        if self.blank is None:
            return np.empty(count, object)
        blank = np.asarray(self.blank)
        shape = (self.width(features),) if self.width else blank.shape
        values = np.zeros((count, *shape), blank.dtype)
        if blank.any():
            values[:] = blank
        return values

    def laid_out(self, values: np.ndarray, names: Names, wanted: Names) -> np.ndarray:
        return self.select(values, names, wanted) if self.select else values

    def restore(self, saved: Cell, table: StateTable, names: Names) -> np.ndarray:
        """The column of a table, from what `encode` gave when its features were `names`."""
        if self.decode:
            values = self.new(table.count, 0)
            for code, value in self.decode(saved, table):
                if code not in range(table.count):
                    raise StateError(f"the state has {self.name} for a group that it lacks")
                values[int(code)] = value
            return values
        like = self.new(0, len(names))
        shape = table.count, *like.shape[1:]
        if (saved.shape, saved.dtype) != (shape, like.dtype):
            raise StateError(f"the state's numbers in {self.name!r} do not match its keys and names")
        if not (np.isfinite(saved).all() and np.all(self.is_valid(saved))):
            raise StateError(f"the state holds numbers in {self.name!r} that no data can give")
        return self.laid_out(np.require(saved, None, ["C", "W"]), names, table.names)


DECLARED: dict[str, Column] = {}


def declare(column: Column) -> Column:
    """Make known a column that any table may have beside its learner's."""
    return DECLARED.setdefault(column.name, column)


DROPPED = declare(Column("dropped"))  # the count of a key's rows that had a missing value
LATE = declare(Column("too_old"))  # and of those that came too late to matter under decay


class Owners(NamedTuple):
    """Row r belongs to the key of code `targets[codes[r]]`. With one target there may be no codes."""

    targets: np.ndarray
    codes: np.ndarray = NO_INTS

    @staticmethod
    def of(keys: np.ndarray) -> Owners:
        """From the code of each row's key."""
        return Owners(*np.unique(keys, return_inverse=True))

    def keys_of(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `of`, for the rows at some places."""
        return self.targets[self.of_rows(rows).all_codes(len(rows))]

    def of_rows(self, rows: Codes) -> Owners:
        return Owners(self.targets, self.codes[rows]) if len(self.codes) else self

    def all_codes(self, length: int) -> np.ndarray:
        return self.codes if len(self.codes) else np.zeros(length, np.int64)


ALONE = Owners(np.zeros(1, np.int64))  # of a model that has no keys


class Segments(NamedTuple):
    """The rows of a path, sorted by key. Those of `targets[s]` are `packed[bounds[s]:bounds[s + 1]]`.

    A segment starts with a row of weight 0, at whose place the path has the key's fit from before the others.
    """

    packed: Packed
    targets: np.ndarray
    bounds: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.bounds[1:] - self.bounds[:-1]


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The integers of each range, end to end."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


def split_bytes(numbers: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    """The bytes of each stretch of so many numbers, for a column of objects."""
    if len(lengths) and lengths.min() == lengths.max() > 0:
        return numbers.ravel().view(f"V{8 * lengths[0]}").tolist()
    data = numbers.tobytes()
    return [data[start:stop] for start, stop in pairwise([0, *(8 * np.cumsum(lengths)).tolist()])]


def stretches_of(
    packed: Packed, starts: np.ndarray, stops: np.ndarray, targets: np.ndarray
) -> tuple[Packed, Owners]:
    """The rows `starts[i]:stops[i]` for each target i, end to end. Those of a lone target are a view."""
    if len(targets) == 1:
        return packed[int(starts[0]) : int(stops[0])], Owners(targets)
    return packed[ranges(starts, stops)], Owners(targets, np.repeat(np.arange(len(targets)), stops - starts))


class Snapshot:
    """A table as it was before a change. An error or an interrupt inside the `with` block brings that back.

    So a change replaces the table's attributes, and never alters them in place. The exceptions are the rows of the
    columns that `StateTable.keep` has been told of, the rows of new keys, and whatever has a step in `steps`.
    """

    def __init__(self, table: StateTable) -> None:
        self._table, self._attributes, self.count = table, vars(table) | {"snapshot": None}, table.count
        self.steps: list[Callable[[], object]] = []

    def keep(self, array: np.ndarray, rows: np.ndarray) -> None:
        self.steps.append(partial(array.__setitem__, rows, array.take(rows, axis=0)))

    def roll_back(self) -> None:
        table = self._table
        for step in reversed(self.steps):
            step()
        table.__dict__ = self._attributes
        table.keys.truncate(self.count)
        table.clear(slice(self.count, None))
        table.forget()

    def __enter__(self) -> StateTable:
        self._table.snapshot = self
        return self._table

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self.roll_back()
        self._table.snapshot = None


class StateTable(ABC):
    """The states of one model, which share a schema. A key's code is its row. The caller holds the model's lock."""

    sums: tuple[Column, ...] = ()  # the learner's columns
    _derived: tuple[str, ...] = ("kernels",)  # the cached properties that `forget` drops
    snapshot: Snapshot | None = None  # during a change
    has_huge_sums = False  # since the store last looked: see `note_size`
    has_warned = False  # that it is ignoring its rows

    def __init__(self, schema: Schema, keys: KeyIndex | None = None) -> None:
        """With no `keys` it has one row, for a model without groups."""
        self.schema, self.is_keyed, self.keys = schema, keys is not None, _ONLY_KEY if keys is None else keys
        self.columns: dict[Column, np.ndarray] = {}
        self.capacity, self.has_rows = self.count, False

    @property
    def count(self) -> int:
        """Of the rows in use, with those of removed keys."""
        return len(self.keys.values)

    @property
    def names(self) -> Names:
        return self.schema.layout.names

    def __getitem__(self, column: Column) -> np.ndarray:
        if (values := self.columns.get(column)) is None:
            values = column.new(self.capacity, len(self.names))
            self.columns = self.columns | {column: values}
        return values

    def read(self, column: Column, codes: Codes) -> np.ndarray:
        """Some keys' rows, without making a column that is still blank."""
        if column in self.columns:
            return self.columns[column][: self.count][codes]
        count = len(range(self.count)[codes] if isinstance(codes, slice) else codes)
        return column.new(count, len(self.names))

    def count_in(self, column: Column, codes: Codes) -> int:
        """The total of some keys' counts."""
        return int(self.read(column, codes).sum()) if column in self.columns else 0

    @cached_property
    def kernels(self) -> dict[object, Callable[..., Cell]]:
        """For whoever binds a kernel to some columns. It is emptied when they move."""
        return {}

    def forget(self) -> None:
        """Drop all that was worked out from the columns, or is bound to them."""
        for name in self._derived:
            self.__dict__.pop(name, None)

    # What is written once for all columns.

    def keep(self, codes: np.ndarray) -> None:
        """Put these keys' rows in the snapshot, before they change."""
        if self.snapshot and self.columns:
            old = codes if self.snapshot.count == self.count else codes[codes < self.snapshot.count]
            for values in self.columns.values():
                self.snapshot.keep(values, old)

    def enter(self, keys: list[Key], label: Name = None) -> np.ndarray:
        """The codes of distinct keys that are about to change, of which the new ones are given blank rows."""
        codes = self.keys.add(keys, label)
        if self.count > self.capacity:
            capacity, columns = self.count + self.capacity // 4, {}
            self._admit(capacity, self.schema)
            for column, values in self.columns.items():
                columns[column] = column.new(capacity, len(self.names))
                columns[column][: len(values)] = values
            self.forget()
            self.capacity, self.columns = capacity, columns
        self.keep(codes)
        return codes

    def set_schema(self, schema: Schema) -> None:
        """Its columns are the old ones, with new ones that are 0 so far, and less any that no row has."""
        if schema is (old := self.schema):
            return
        if schema.layout is not old.layout or schema.ledger.order != old.ledger.order:
            self._admit(self.capacity, schema)
            self.forget()
            names, columns = (old.layout.names, schema.layout.names), self.columns.items()
            self.columns = {column: column.laid_out(values, *names) for column, values in columns}
        self.schema = schema

    def note(self, ledger: Ledger) -> None:
        self.set_schema(self.schema.noted(ledger))

    def clear(self, codes: Codes, columns: Collection[Column] | None = None) -> None:
        """Make these keys' rows blank, in some columns or in all."""
        for column, values in self.columns.items():
            if columns is None or column in columns:
                values[codes] = column.blank

    def empty(self, codes: np.ndarray) -> None:
        """Take all the rows out of these keys' states. Their counts stay."""
        self.clear(codes, self.sums)

    def remove(self, codes: np.ndarray) -> None:
        """Their rows stay, blank, until the live ones are next taken."""
        assert self.snapshot
        self.keep(codes)
        self.clear(codes)
        self.snapshot.steps.append(partial(self.keys.assign, codes, self.keys.take(codes).keys()))
        self.keys.assign(codes, [None] * len(codes))

    def take(self, codes: np.ndarray, columns: Collection[Column] | None = None) -> Self:
        """A copy of some keys' rows, in some columns or in all. The learner's are always among them."""
        taken = type(self)(self.schema, self.keys.take(codes) if self.is_keyed else None)
        taken.copy_from(self, codes, columns)
        return taken

    def copy_from(self, source: Cell, codes: np.ndarray, columns: Collection[Column] | None) -> None:
        """`take`, into this blank table. If it has no keys, the source's learner may be of another kind."""
        for column, values in source.columns.items():
            if column in self.sums or (column not in source.sums and (columns is None or column in columns)):
                self.columns[column] = values[codes]
        self._detach(source, codes)
        self.has_rows = source.has_rows and (not source.is_keyed or bool(source.holds_rows(codes).any()))

    def merge(self, other: StateTable, targets: np.ndarray, ledger: Ledger) -> None:
        """Add row i of another table to row `targets[i]`, and a ledger to the schema. Targets may repeat."""
        widens = other.has_rows and other.names != self.names
        self.set_schema(self.schema_for(other.names, ledger) if widens else self.schema.noted(ledger))
        self._merge_sums(other, targets)
        self.has_rows |= other.has_rows
        for column in other.columns:
            if column not in other.sums:
                theirs = column.laid_out(other._in_use(column), other.names, self.names)
                column.merge(self[column], targets, theirs)

    def export(self) -> Saved:
        """All but the keys, of which none may have been removed."""
        saved = {"names": list(self.names), "ledger": self.schema.ledger.export()} | self._export_sums()
        return saved | {column.name: column.encode(self._in_use(column)) for column in self._used_columns()}

    def _in_use(self, column: Column) -> np.ndarray:
        return self[column][: self.count]

    def _used_columns(self) -> list[Column]:
        """The declared ones that are not blank, in a fixed order."""
        declared = sorted(self.columns.keys() - self.sums, key=lambda column: column.name)
        return [column for column in declared if (self._in_use(column) != column.blank).any()]

    def export_numbers(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The columns of numbers, as views; and the codes of the keys that have more than those."""
        columns = *self.sums, *self._used_columns()
        if not self.sums[0].select:  # the sums are no row of cells
            return {}, np.arange(self.count)
        objects = [self._in_use(column).astype(bool) for column in columns if column.blank is None]
        numbers = {column.name: self._in_use(column) for column in columns if column.blank is not None}
        return numbers, np.flatnonzero(np.any(objects, axis=0))

    def restored(self, saved: Saved) -> Self:
        """This table, which has its keys and nothing else, once it holds what `export` gave."""
        names = tuple(saved["names"])
        if len(set(names)) < len(names):
            raise StateError("the state names a column twice")
        self.set_schema(Schema.of_names(self.schema.spec, names, Ledger.restore(saved["ledger"])))
        self._restore_sums(saved, names)
        for name in DECLARED.keys() & saved.keys():
            self.columns[DECLARED[name]] = DECLARED[name].restore(saved[name], self, names)
        self.has_rows = bool(self.holds_rows(slice(None)).any())
        return self

    # Learning.

    def note_size(self, square: float) -> None:
        """A learner that keeps sums tells this the largest that it adds, in case some row swamps the others."""
        if square > _SWAMPING_SQUARES * self.schema.layout.ceiling**2:
            self.has_huge_sums = True

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        """The schema to set for new rows of these features."""
        return self.schema.joined(names, ledger, self.has_rows, lenient)

    def learn(self, batch: Batch, owners: Owners) -> None:
        for packed, rows in self.packed_parts(batch):
            self.learn_packed(packed, owners.of_rows(rows))

    def packed_parts(self, batch: Batch, most_rows: int = 0, lead: int = 0) -> Iterator[tuple[Packed, Codes]]:
        """The rows that count and their places in the batch, a bounded part at a time, with the schema set.

        Each part starts with `lead` spare rows.
        """
        start = 0
        while start < batch.length:
            joined = self.schema_for(batch.names, batch.ledger)
            step = max(batch.step, most_rows or _PACKED_CELLS // joined.layout.width)
            rows = range(batch.length)[start : start + step]
            packed, counted, dropped = pack(batch, joined.layout, rows, lead)
            self.set_schema((joined if len(packed) > lead else self.schema).noted(dropped))
            start += step
            if len(packed) > lead:
                yield packed, counted

    @abstractmethod
    def learn_packed(self, packed: Packed, owners: Owners) -> None: ...

    @abstractmethod
    def append(self, code: int, row: bytes, levels: Sequence[Key] = ()) -> None:
        """Learn a row that is packed in the layout, after its time if the model counts time.

        `levels` are the keys of its fixed effects. This is one step, so it needs no snapshot.
        """

    @abstractmethod
    def _merge_sums(self, other: Cell, targets: np.ndarray) -> None: ...

    def put(self, codes: np.ndarray, cells: np.ndarray) -> None:
        """Replace these keys' plain states."""
        raise NotImplementedError

    def _admit(self, capacity: int, schema: Schema) -> None:  # noqa: B027
        """Refuse a size that would not fit in memory."""

    def _detach(self, source: Self, codes: np.ndarray) -> None:  # noqa: B027
        """After `take`, copy whatever the learner's columns only point to."""

    def _export_sums(self) -> Saved:
        return {column.name: self._in_use(column).copy() for column in self.sums}

    def _restore_sums(self, saved: Saved, names: Names) -> None:
        self.columns = {column: column.restore(saved[column.name], self, names) for column in self.sums}

    # Reading.

    @abstractmethod
    def holds_rows(self, codes: Codes) -> np.ndarray:
        """Which of these keys have a row that counts."""

    @abstractmethod
    def clocks(self, codes: np.ndarray) -> np.ndarray:
        """These keys' latest times or ticks, if the model forgets."""

    @abstractmethod
    def cells(self, names: Names, codes: Codes) -> StateRows:
        """These keys' states, of these features."""

    @abstractmethod
    def state(self, code: int) -> State: ...

    @abstractmethod
    def reader(self, code: int, for_reading: bool = False) -> Reader | None:
        """The quick way to predict for a key between rows, or to read its fit there; None where there is none."""

    @abstractmethod
    def walk(self, segments: Segments, names: Names, fits: Fits) -> None:
        """Learn the segments' rows, and write the fit of these features at each of their places."""

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        """At which places of the segments the state would have a row where this feature is not 0."""
        used = (segments.packed.column(name) != 0).astype(np.int64)
        used[segments.bounds[:-1]] = self.cells((name,), segments.targets).has_nonzero
        running_maximum(used, segments.bounds)
        return used > 0

    def total(self, names: Names) -> State:
        """The sum of every key's plain state of these features, each as of its own clock."""
        return sum_cells(names, self.cells(names, slice(None)).plain)

    def held_columns(self) -> Names:
        """The layout's columns, less the levels and sparse features that no row has any longer."""
        return self.schema.held(self.total(self.names)) if self.schema.optional else self.names

    def late(self, codes: Codes) -> int:
        """How many rows came too late for these keys, and are not in the ledger."""
        return self.count_in(LATE, codes)

    def _state_of(self, cells: StateRows, clock: int = 0) -> State:
        """Of one row of cells."""
        state, spec = State.of_cells(self.names, cells.plain), self.schema.spec
        if not spec.half_life:
            return state
        squared = State.of_cells(self.names, cells.squared)
        return Decayed(self.names, state.matrix, squared, clock, spec.method.half_life, spec.counts_time)

    def _standing_in(self) -> Codes:
        """With no running total, only the newest keys stand in: those whose rows have been checked, if any have."""
        if self.schema.spec.keeps_total:
            return slice(self.count)
        for codes in slice(max(self.count - _STANDING_IN, 0), self.count), slice(0, self.count):
            holds = self.holds_rows(codes)
            checks = (column.is_checked(self[column][codes]) for column in self.columns if column.is_checked)
            if (is_sound := reduce(and_, checks, holds)).all():
                break
        return codes.start + np.flatnonzero(is_sound if is_sound.any() else holds)[-_STANDING_IN:]

    def _sum_of(self, codes: Codes) -> State:
        sums = (sum_cells(self.names, cells).cells for cells in self.cells(self.names, codes))
        return self._state_of(StateRows(*sums))

    def stand_in(self) -> State:
        """The state that predicts for a key with no rows: the sum of the others, each as of its own clock."""
        return self._sum_of(self._standing_in())

    def pooled(self) -> State:
        """The statistic of all the keys' rows."""
        if self.schema.spec.forgets:
            raise StreamolsError(
                "each group's window or decay has a clock of its own, so they have no pooled fit"
            )
        return self.stand_in() if self.schema.spec.keeps_total else self._sum_of(slice(self.count))
