"""A model's one mutable part. It sends rows to their keys' states, under a lock, and each change is all or nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from ..core.solve import Solution
from ..core.state import State
from ..data.batch import Batch
from ..data.key_index import KeyIndex
from ..data.keys import Key, KeyColumn, plain_key, refuse_twins
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.times import Zone
from ..data.values import Cell, Name, Row, Saved
from ..effects.absorbed import keys_in
from ..errors import DataError
from ..live import clocks, gate
from ..live.clock_kernels import EVENT
from ..live.delays import PENDING
from ..live.paths import PathRequest, PathTables, path_of
from ..live.windows import WindowTable
from ..store.arrays import ArrayTable
from ..store.objects import LoneTable, ObjectTable
from ..store.schema import Schema
from ..store.spec import Spec
from ..store.table import ALONE, DROPPED, Codes, Owners, Snapshot, StateTable
from ..threads import Guarded
from .invalid import refuse_swamping, refuse_swamping_row

Outcome = TypeVar("Outcome")
# What a path gives of a row before learning it.
_FORESEEN = "prediction", "residuals", "score", "prediction_se"


def table_for(blank: Schema, keys: KeyIndex | None = None) -> StateTable:
    """A table with no rows learned, whose learner suits the settings."""
    spec = blank.spec
    if spec.window:
        return WindowTable(blank, keys)
    if keys is None:
        return LoneTable(blank)
    return (ObjectTable if spec.effects or spec.fourth_moments or spec.lags else ArrayTable)(blank, keys)


def _joined(paths: list[PathTables]) -> PathTables:
    """Paths end to end. A coefficient that one lacks is NaN there."""
    if len(paths) == 1:
        return paths[0]
    names = list({name: None for path in reversed(paths) for name in path.names})

    def laid_out(path: PathTables, values: np.ndarray) -> np.ndarray:
        if (values is not path.params and values is not path.bse) or path.names == names:
            return values
        table = np.full((len(values), len(names)), np.nan)
        table[:, list(map(names.index, path.names))] = values
        return table

    def joined(parts: Cell) -> Cell:
        return None if parts[0] is None else np.concatenate(list(map(laid_out, paths, parts)))

    return PathTables(names, *map(joined, list(zip(*paths, strict=True))[1:]))


def _append(
    table: StateTable, code: int, verdict: int, stamp: bytes, row: bytes, levels: Sequence[Key]
) -> None:
    """Learn a packed row, on whose time the clocks have given their verdict."""
    if verdict:
        clocks.ready(table, code, verdict, stamp, row)
    if (spec := table.schema.spec).is_watched:
        return gate.append(table, code, stamp * spec.counts_time, row)
    return table.append(code, stamp + row if spec.counts_time else row, levels)


class Store(Guarded):
    """`by` names the key columns, if there are any. A key of None is missing, and its rows are dropped."""

    def __init__(self, spec: Spec, by: Sequence[Name] = (), table: StateTable | None = None) -> None:
        super().__init__()
        self.spec, self.by = spec, by
        self.table = table_for(Schema(spec), KeyIndex([]) if by else None) if table is None else table
        self.has_clocks = bool(spec.counts_time or (spec.timed and (by or spec.lags)))
        self._solved: tuple[State, Schema, Solution] | None = None

    def recover(self) -> None:
        if self.table.snapshot:
            self.table.snapshot.roll_back()
        self.table.forget()

    @property
    def key_label(self) -> Name:
        return self.by[0] if len(self.by) == 1 else tuple(self.by)

    def refuse_twins(self, unknown: list[Key]) -> None:
        """Before a key that seems new is given the fit that stands in."""
        refuse_twins([key for key in unknown if key is not None], self.table.keys.codes, self.key_label)

    # Learning.

    def learn_one(self, key: Key, x: Row, y: Cell, w: Cell, t: Cell) -> None:
        try:
            spec, stamp, zone = self.spec, b"", None
            if t is not None or spec.timed:
                x, stamp, zone = spec.stamp(x, t)
            with self.lock:
                table = self.table
                schema, code = table.schema, table.keys.codes.get(key, -1)
                row = schema.pack(x, y, w)
                levels: Sequence[Key] = ()
                if spec.effects and row:
                    levels = [plain_key(x.get(name), name) for name in spec.effect_columns]
                    row = None if None in levels else row
                is_usual = code >= 0 and not (PENDING in table.columns and table[PENDING][code])
                if row and is_usual and not (self.has_clocks or spec.is_watched):
                    return table.append(code, row, levels)
                if row and is_usual and (zone is None or zone == schema.ledger.zone or not self.has_clocks):
                    verdict = self.has_clocks and clocks.recorder(table)(code, stamp)
                    if not verdict & EVENT:
                        return _append(table, code, verdict, stamp, row, levels)
                with Snapshot(table):
                    return self._learn_unusual(key, x, y, w, stamp, zone)
        except DataError as error:
            if not self.spec.skips(error):
                raise
            return self.count_invalid([error.column])

    def count_invalid(self, columns: Collection[Name]) -> None:
        """Count a skipped row for each of these."""
        if columns:
            with self.lock, Snapshot(self.table) as table:
                table.note(Ledger(invalid=dict(Counter(columns))))

    def _learn_unusual(self, key: Key, x: Row, y: Cell, w: Cell, stamp: bytes, zone: Zone) -> None:
        """Learn a row that needs the full check, or has a new key, new features or a time that falls back."""
        spec, table = self.spec, self.table
        values, y, w, absent = spec.row(x, y, w)
        levels = keys_in(x, spec.effect_columns, spec.drop)
        absent += [name for name, level in levels.items() if level is None]
        if key is None:
            return table.note(Ledger.of_row([self.key_label, *absent]))
        if stamp and not table.has_rows:
            spec.check_first_times(np.frombuffer(stamp, np.int64), zone)
        code = self._enter([key]).item()
        verdict = self.has_clocks and clocks.record(table, code, stamp)
        if absent and self.by:
            table[DROPPED][code] += 1
        if absent or not w:
            clocks.ready(table, code, verdict, stamp, None)
            return table.note(Ledger.of_row(absent) if absent else NO_ENTRIES)
        ledger = Ledger(zone=zone) if zone else NO_ENTRIES
        table.set_schema(table.schema_for(values.keys(), ledger, lenient=True))
        if PENDING in table.columns:
            table[PENDING][code] = None
        row = table.schema.layout.pack(values, y, w)
        if math.hypot(w, y, *values.values()) > table.schema.layout.ceiling:
            refuse_swamping_row(table, code, stamp * spec.counts_time + row, levels)
        return _append(table, code, verdict, stamp, row, tuple(levels.values()))

    def _enter(self, keys: list[Key]) -> np.ndarray:
        if self.by:
            return self.table.enter(keys, self.key_label)
        self.table.keep(ALONE.targets)
        return ALONE.targets

    def _route(
        self, batch: Batch, coded: KeyColumn | None, learn: Callable[..., Outcome], is_delayed: bool = False
    ) -> Outcome:
        """Call `learn(table, batch, owners, keyless)`, and keep each key's counts. The caller has a snapshot.

        `keyless` is None, or a mask of the rows that have no key, which are given a weight of 0.
        """
        table, (codes, keys), routed, keyless = self.table, coded or (ALONE.codes, []), batch, None
        n_missing = table.schema.ledger.n_missing
        if self.has_clocks and not table.has_rows:
            self.spec.check_first_times(batch.times, batch.ledger.zone)
        if self.spec.drop and None in keys:
            keyless = codes == (null := keys.index(None))
            codes, keys = np.where(keyless, 0, codes - (codes > null)), keys[:null] + keys[null + 1 :]
            whole = int((keyless & ~batch.incomplete_rows()).sum())  # the rest count for their gaps
            table.note(Ledger(whole, {self.key_label: int(keyless.sum())}))
            routed = batch.without(keyless)
        owners = Owners(self._enter(keys), codes)
        if PENDING in table.columns and not is_delayed:  # such a key has all its labels from then on
            table.clear(owners.keys_of(np.flatnonzero(~routed.idle_rows())), [PENDING])
        outcome = learn(table, routed, owners, keyless)
        if table.has_huge_sums:
            refuse_swamping(table, routed, owners)
        if self.by and table.schema.ledger.n_missing > n_missing:
            is_dropped = batch.incomplete_rows() if keyless is None else batch.incomplete_rows() & ~keyless
            np.add.at(table[DROPPED], owners.keys_of(np.flatnonzero(is_dropped)), 1)
        return outcome

    def learn_many(self, batch: Batch, coded: KeyColumn | None = None) -> None:
        def learn(table: StateTable, batch: Batch, owners: Owners, keyless: np.ndarray | None) -> None:
            if self.has_clocks and len(owners.targets):
                return clocks.learn(table, batch, owners, keyless)
            return gate.learn(table, batch, owners)

        if not batch.length:
            return
        with self.lock, Snapshot(self.table) as table:
            if self.by or self.has_clocks or table.columns or self.spec.is_watched:
                return self._route(batch, coded, learn)
            table.learn(batch, ALONE)
            if table.has_huge_sums:
                refuse_swamping(table, batch, ALONE)

    def learn_path(self, batch: Batch, request: PathRequest, coded: KeyColumn | None = None) -> PathTables:
        def learn(table: StateTable, batch: Batch, owners: Owners, keyless: np.ndarray | None) -> PathTables:
            if not len(owners.targets):  # no row has a key
                table.learn(batch, owners)
                blank = table_for(Schema(self.spec))
                return path_of(blank, batch, ALONE, request._replace(delay=None), keyless)
            if self.has_clocks and batch.length:
                return _joined(list(self._paths(batch, owners, request, keyless)))
            return path_of(table, batch, owners, request, keyless)

        with self.lock, Snapshot(self.table):
            path = self._route(batch, coded, learn, bool(request.delay))
            if coded is None and (request.delay or np.isnan(path.params[-1:]).all()):
                self.solution(0)  # raises if that is because some column's digits are lost
            return path

    def _paths(
        self, batch: Batch, owners: Owners, request: PathRequest, keyless: np.ndarray | None
    ) -> Iterator[PathTables]:
        """A path for each stretch, as if each were a call of its own."""
        table, met, foreseen = self.table, set(self.table.names), list[tuple[np.ndarray, PathTables]]()

        def path_in(
            rows: slice, table: StateTable, part: Batch, owners: Owners, idle: np.ndarray | None
        ) -> PathTables:
            asked = request._replace(queries=lambda *known: request.queries(*known).rows(rows))
            try:
                return path_of(table, part, owners, request if part is batch else asked, idle)
            except DataError as error:
                raise error.at(error.column, None if error.row is None else rows.start + error.row) from None

        def foresee(rows: slice, events: np.ndarray, codes: np.ndarray) -> None:
            """A live model predicts a row before its time can show that others were stray."""
            their_owners = Owners(np.arange(len(codes)), np.maximum(np.cumsum(events) - 1, 0))
            part = batch.rows(rows).without(~events)
            foreseen.append((events, path_in(rows, table.take(codes), part, their_owners, ~events)))

        for rows, part, its_owners in clocks.path_parts(table, batch, owners, keyless, foresee):
            path = path_in(rows, table, part, its_owners, None if keyless is None else keyless[rows])
            while foreseen:
                events, earlier = foreseen.pop()
                for name, values in path._asdict().items():
                    if name in _FORESEEN and values is not None:
                        values[events] = getattr(earlier, name)[events]
            yield path
            if rows.stop < batch.length and table.schema.has_levels:
                # The next must not know of the levels that come later.
                met.update(table.held_columns())
                table.set_schema(table.schema.narrowed(tuple(name for name in table.names if name in met)))

    def add_sums(self, other: Store) -> bool:
        """`merge`, if each side has one state and nothing beside it, as the shards of one job do; or else False."""
        if self.by or other.by or self.spec.forgets or self.spec.lags:
            return False
        with other.lock:
            state, schema, has_more = other.table.state(0), other.table.schema, other.table.columns
        with self.lock:
            table, ours = cast(LoneTable, self.table), self.table.schema
            is_alike = ours is schema or (ours.spec, ours.layout.names) == (schema.spec, schema.layout.names)
            adds_more = has_more or schema.ledger.n_dropped or ours.ledger + schema.ledger is not ours.ledger
            if adds_more or table.columns or not (is_alike and table.has_rows):
                return False
            table.replace(0, table.state(0) + state)
        return True

    def merge(self, other: Store, targets: np.ndarray | None = None) -> None:
        """Add the rows of a store that no other thread can reach: to the same keys, or to these codes."""
        theirs = other.compact()
        with self.lock, Snapshot(self.table) as table:
            if targets is None and self.by:  # a file's 7 and a frame's "7" are one key in two types
                self.refuse_twins([key for key in theirs.keys.keys() if key not in table.keys.codes])  # noqa: SIM118
            targets = self._enter(theirs.keys.keys()) if targets is None else targets
            joined = targets[:0]  # the keys that will have rows from two sides
            if self.spec.order_matters or PENDING in table.columns or PENDING in theirs.columns:
                codes, counts = np.unique(targets[theirs.holds_rows(slice(None))], return_counts=True)
                joined = codes[counts + table.holds_rows(codes) > 1]
            if len(joined) and self.spec.order_matters:
                self.spec.check_mergeable()
            table.merge(theirs, targets, theirs.schema.ledger)
            if len(joined):
                table.clear(joined, [PENDING])
            if self.has_clocks:
                clocks.after_merge(table, targets)

    # Reading.

    def state(self, code: int) -> State:
        """A key's state, or if it has no rows the one that stands in. An unknown key's code is -1."""
        if code >= 0 and ((state := self.table.state(code)).weight or not self.by):
            return state
        return self.table.stand_in()

    def solution(self, code: int) -> Solution:
        with self.lock:
            state, schema = self.state(code), self.table.schema
            if not self._solved or self._solved[0] is not state or self._solved[1] is not schema:
                self._solved = state, schema, schema.solve(state)
            return self._solved[2]

    def distribution(self, key: Key, x: Row) -> tuple[float, float, float] | None:
        """`Reader.distribution`, or None where only a full result can say."""
        x = self.spec.without_time(x)
        with self.lock:
            if (code := self.table.keys.codes.get(key, -1)) < 0:
                self.refuse_twins([key])
                return None
            # Under decay, the reader's stand-in for a key with no rows serves only to predict.
            is_blank = self.by and self.spec.half_life and not self.table.holds_rows(slice(code, code + 1))[0]
            if is_blank or not (reader := self.table.reader(code, for_reading=True)):
                return None
            query = self.table.schema.pack(x, 0.0, 1.0)
            return reader.distribution(code, query) if query else None

    def ledger(self, code: int | None = None) -> Ledger:
        """Of all the rows, or of one key's."""
        with self.lock:
            if not (self.by or self.table.columns):
                return self.table.schema.ledger
            if code is None or not self.by:
                return self.table.schema.ledger + self._counts_of(slice(None))
            return self._ledger_of(codes := np.array([code])) + self._counts_of(codes)

    def _counts_of(self, codes: Codes) -> Ledger:
        """The counts that are kept by key alone, and not in the schema's ledger."""
        late, strays = self.table.late(codes), self.table.count_in(clocks.STRAYS, codes)
        return Ledger(n_late=late, n_stray=strays, n_outliers=gate.count_outliers(self.table, codes))

    def _ledger_of(self, codes: np.ndarray) -> Ledger:
        """With the count of only these keys' rows that had a missing value."""
        if not (ledger := self.table.schema.ledger).n_dropped:
            return ledger
        return replace(ledger.without_counts(), n_missing=self.table.count_in(DROPPED, codes))

    # Copies, and keys that go.

    def take(self, codes: np.ndarray) -> Store:
        """A copy of some keys' states, with only their counts of dropped rows."""
        table = self.table.take(codes)
        table.set_schema(Schema(self.spec, table.schema.layout, self._ledger_of(codes)))
        return Store(self.spec, self.by, table)

    def alone(self, code: int) -> Store:
        """A copy of one key's state, as a store without keys."""
        schema = Schema(self.spec, self.table.schema.layout, self._ledger_of(codes := np.array([code])))
        store = Store(self.spec, (), lone := table_for(schema))
        unwanted = (DROPPED,) if store.has_clocks else (DROPPED, *clocks.COLUMNS)
        lone.copy_from(self.table, codes, self.table.columns.keys() - unwanted)
        if schema.optional and not self.spec.effects:
            lone.set_schema(schema.narrowed(schema.held(lone.state(0))))
        return store

    def rolled_up(self, codes: np.ndarray, keys: list[Key], by: Sequence[Name]) -> Store:
        """A new store, in which state i of this compact one has joined the key `keys[codes[i]]`."""
        store = Store(self.spec, by)
        store.table.enter(keys)
        store.merge(self, codes)
        return store

    def remove(self, codes: np.ndarray) -> None:
        with self.lock:
            with Snapshot(self.table) as table:
                table.note(self._counts_of(codes))
                table.remove(codes)
            if 2 * table.keys.n_removed > table.count:
                self.compact()

    def compact(self) -> StateTable:
        """The table, once the gaps that removed keys have left are closed, so that the codes are 0, 1, ... again."""
        if self.table.keys.n_removed:
            self.table = self.table.take(self.table.keys.live())
        return self.table

    def become(self, other: Store) -> None:
        """Take over all that another store holds, in one step. The lock stays."""
        if not self.by:
            self.table.state(0)  # which closes a buffer, so that a row on its way waits for the lock
        vars(self).update(spec=other.spec, table=other.table, has_clocks=other.has_clocks, _solved=None)

    def copy(self, spec: Spec | None = None) -> Store:
        """With other settings, if given, which must keep states of the same kind."""
        with self.lock:
            if spec is not None:
                return Store(spec, self.by).restored(self.export())
            return Store(self.spec, self.by, self.table.take(self.table.keys.live()))

    def export(self) -> Saved:
        """It does not name the levels that no row has any longer."""
        with self.lock:
            table = self.compact()
            if table.schema.optional and (gone := set(table.names).difference(table.held_columns())):
                table = table.take(np.arange(table.count))
                table.set_schema(table.schema.without_trace_of(gone))
            return table.export() | {"keys": list(table.keys.keys())} if self.by else table.export()

    def restored(self, saved: Saved) -> Store:
        """This store, once it holds what `export` gave."""
        keys = KeyIndex.restore(saved["keys"], self.by) if self.by else None
        self.table = table_for(Schema(self.spec), keys).restored(saved)
        return self
