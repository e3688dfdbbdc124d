"""A model's one mutable part. It sends rows to their states, and makes each change all or nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ..effects.absorbed import keys_in
from ..inference.path import Path
from ..inference.prediction import predict_row
from ..inputs.batch import Batch
from ..inputs.keys import Coded, Key
from ..inputs.ledger import NO_ENTRIES, Ledger
from ..inputs.times import Zone
from ..inputs.twins import refuse_twins
from ..inputs.values import Cell, Name, Row, Saved
from ..schema import Schema
from ..solve import Solution
from ..spec import Spec
from ..states.packed import Packed
from ..states.state import State
from ..threads import Guarded
from .absorbing import Absorbing
from .arrays import Arrays
from .backend import ALONE, Backend, Owners, absorb
from .buffered import Buffered
from .clocks import Clocks
from .delays import Backlog
from .directory import Keys
from .enriched import Enriched
from .paths import PathRequest, path_of
from .undo import Undo
from .wear import Wear
from .windows import Windows

ONLY: Key = ()  # the key of a model that has no keys


def backend_for(blank: Schema, keyed: bool) -> Backend:
    spec = blank.spec
    if spec.effects:
        return Absorbing(blank, count=int(not keyed))
    if spec.window:
        return Windows(blank, alone=not keyed)
    if not keyed:
        return Buffered(blank)
    return Enriched(blank) if spec.fourth_moments or spec.lags else Arrays(blank)


class Store(Guarded):
    """`by` names the key columns, if there are any. A key of None is missing, and its rows are dropped."""

    backlog, wear = Backlog.empty(), Wear()  # most stores have neither

    def __init__(self, spec: Spec, by: Sequence[Name] = (), backend: Backend | None = None) -> None:
        super().__init__()
        self.spec, self.by, self.undo = spec, by, Undo()
        self.backend, self.keys = backend or backend_for(Schema(spec), bool(by)), Keys([] if by else [ONLY])
        has_clocks = spec.counts_time or (spec.timed and (by or spec.lags))
        self.clocks = Clocks(spec.memory, len(self.keys)) if has_clocks else None
        self._solved: tuple[State, Schema, Solution] | None = None

    def recover(self) -> None:
        self.undo.roll_back()
        if isinstance(self.backend, Windows):
            self.backend.recover()

    @property
    def key_label(self) -> Name:
        return self.by[0] if len(self.by) == 1 else tuple(self.by)

    def _enter(self, keys: list[Key], undo: Undo) -> np.ndarray:
        codes = self.keys.enter(keys, undo, self.key_label)
        self.backend.resize(len(self.keys.list), undo)
        if self.clocks:
            undo.keep(self, "clocks")
            self.clocks = self.clocks.with_room(len(self.keys.list))
        return codes

    def refuse_twins(self, unknown: list[Key]) -> None:
        """Before a key that seems new is given the fit that stands in."""
        refuse_twins([key for key in unknown if key is not None], self.keys.codes, self.key_label)

    def _note(self, ledger: Ledger, undo: Undo) -> None:
        self.backend.set_schema(self.backend.schema.noted(ledger), undo)

    def learn_one(self, key: Key, x: Row, y: Cell, w: Cell, t: Cell) -> None:
        stamp, zone = b"", None
        if t is not None or self.spec.timed:
            x, stamp, zone = self.spec.stamp(x, t)
        with self.lock:
            backend, clocks = self.backend, self.clocks
            schema, code = backend.schema, self.keys.codes.get(key)
            if clocks and self.spec.lags and code is not None:
                clocks.refuse_step_back(code, stamp)
            row = schema.pack(x, y, w)
            levels = self._levels(x) if row and self.spec.effects else None
            if (
                row
                and code is not None
                and not (levels and None in levels.values())
                and (not clocks or (zone in (None, schema.ledger.zone) and clocks.trust(code, stamp)))
            ):
                if levels:
                    return cast(Absorbing, backend).append(code, row, None, tuple(levels.values()))
                return backend.append(code, stamp + row if self.spec.counts_time else row)
            with self.undo as undo:
                return self._learn_unusual(key, x, y, w, stamp, zone, undo)

    def _levels(self, x: Row) -> dict[Name, Key]:
        return keys_in(x, self.spec.effect_columns, self.spec.drop)

    def _learn_unusual(
        self, key: Key, x: Row, y: Cell, w: Cell, stamp: bytes, zone: Zone, undo: Undo
    ) -> None:
        """Learn a row that needs the full check, or has a new key, new features or a time that leaps."""
        values, y, w, absent = self.spec.row(x, y, w)
        levels = self._levels(x)
        absent += [name for name, level in levels.items() if level is None]
        if key is None:
            return self._note(Ledger.of_row([self.key_label, *absent]), undo)
        backend, code = self.backend, self.keys.codes.get(key)
        if stamp and not backend.has_rows():
            self.spec.check_first_times(np.frombuffer(stamp, np.int64), zone)
        code = int(self._enter([key], undo)[0]) if code is None else code
        if self.clocks:
            self.clocks.keep(code, undo)
        is_trusted = not self.clocks or self.clocks.trust(code, stamp)
        if absent:
            self.keys.count_dropped({code: 1} if self.by else {}, undo)
            return self._note(Ledger.of_row(absent), undo)
        if not w:
            return None
        schema = backend.schema_for(values.keys(), Ledger(zone=zone) if zone else NO_ENTRIES, lenient=True)
        if schema is not backend.schema:
            backend.set_schema(schema, undo)
        row = schema.layout.pack(values, y, w)
        if isinstance(backend, Absorbing):  # whose clocks only note the times
            return backend.append(code, row, undo, tuple(levels.values()))
        if is_trusted:
            return backend.append(code, stamp + row if self.spec.counts_time else row, undo)
        assert self.clocks
        owners = Owners(np.array([code]))
        batch = self.clocks.screen(
            backend, Packed.of_bytes(schema.layout, stamp + row, True).batch(), owners, undo
        )
        return backend.learn(batch, owners, undo)

    def _routed(self, batch: Batch, coded: Coded | None, undo: Undo) -> tuple[Batch, Owners]:
        """The batch without the rows that have no key or a stray time, and whose its rows are."""
        if self.clocks and not self.backend.has_rows():
            self.spec.check_first_times(batch.times, batch.ledger.zone)
        if coded is None:
            if self.clocks and batch.length:
                batch = self.clocks.screen(self.backend, batch, ALONE, undo)
            return batch, ALONE
        codes, keys = coded
        null = keys.index(None) if self.spec.drop and None in keys else None
        targets = self._enter(keys if null is None else keys[:null] + keys[null + 1 :], undo)
        if self.clocks and batch.length:
            batch = self.clocks.screen(
                self.backend,
                batch,
                Owners(targets if null is None else np.insert(targets, null, -1), codes),
                undo,
            )
        if null is None:
            return batch, Owners(targets, codes)
        keyless = codes == null
        whole = int((keyless & ~batch.incomplete_rows()).sum())  # the others are counted for their other gaps
        self._note(Ledger(whole, {self.key_label: int(keyless.sum())}), undo)
        return batch.without(keyless), Owners(targets, np.where(keyless, 0, codes - (codes > null)))

    def _count_dropped(self, batch: Batch, coded: Coded | None, before: Ledger, undo: Undo) -> None:
        if coded and self.backend.schema.ledger.n_missing > before.n_missing:
            counts = np.bincount(coded.codes[batch.incomplete_rows()], minlength=len(coded.keys))
            some = [place for place in np.flatnonzero(counts).tolist() if coded.keys[place] is not None]
            self.keys.count_dropped(
                {self.keys.codes[coded.keys[place]]: int(counts[place]) for place in some}, undo
            )

    def learn_many(self, batch: Batch, coded: Coded | None = None) -> None:
        if not batch.length:
            return
        with self.lock, self.undo as undo:
            before = self.backend.schema.ledger
            self.backend.learn(*self._routed(batch, coded, undo), undo)
            self._count_dropped(batch, coded, before, undo)

    def learn_path(self, batch: Batch, request: PathRequest, coded: Coded | None = None) -> Path:
        with self.lock, self.undo as undo:
            before = self.backend.schema.ledger
            routed, owners = self._routed(batch, coded, undo)
            if coded and self.spec.drop and None in coded.keys:
                request = request._replace(keyless=coded.codes == coded.keys.index(None))
            if len(owners.targets):
                undo.keep(self, "backlog")
                path, self.backlog = path_of(self.backend, routed, owners, request, self.backlog, undo)
            else:
                self.backend.learn(routed, owners, undo)
                nothing = batch.without(np.ones(batch.length, bool))
                path = Store(self.spec).learn_path(nothing, request._replace(delay=None, keyless=None))
            self._count_dropped(batch, coded, before, undo)
            if coded is None and (request.delay or np.isnan(path.params[-1:]).all()):
                self.solution(0)  # raises if that is because some column's digits are lost
            elif request.keyless is not None:
                for table in (path.params, path.sigma2, path.prediction, path.bse, path.residuals):
                    if table is not None:
                        table[request.keyless] = np.nan
            return path

    def state(self, code: int) -> State:
        """A state, or for a key that has no rows the one that stands in: all the groups', or else a blank one."""
        backend = self.backend
        if code >= 0 and ((state := backend.state(code)).weight or not self.by):
            return state
        return (
            backend.total()
            if isinstance(backend, Arrays | Absorbing) and not self.spec.half_life
            else State.empty()
        )

    def solution(self, code: int) -> Solution:
        with self.lock:
            state, schema = self.state(code), self.backend.schema
            if not self._solved or self._solved[0] is not state or self._solved[1] is not schema:
                self._solved = state, schema, schema.solve(state)
            return self._solved[2]

    def predict_one(self, key: Key, x: Row) -> float:
        x = x if self.spec.time is None else self.spec.without_time(x)
        with self.lock:
            backend, code = self.backend, self.keys.codes.get(key, -1)
            if code < 0:
                self.refuse_twins([key])
            reader, schema = backend.reader(), backend.schema
            if reader and (code >= 0 or not (self.spec.window or self.spec.half_life)):
                if not (query := schema.pack(x, 0.0, 1.0) or schema.packed_query(x)):
                    return math.nan
                if math.isfinite(prediction := reader.kernel(code, query)):
                    return prediction
                if not math.isnan(prediction := reader.predict(code, query)):
                    return prediction
            solution = self.solution(code)  # raises if that is why there was no prediction
            return predict_row(solution, schema, solution.known, x)

    def distribution(self, key: Key, x: Row) -> tuple[float, float, float] | None:
        """`Reader.distribution`, or None where only a full result can say."""
        x = self.spec.without_time(x)
        with self.lock:
            code = self.keys.codes.get(key, -1)
            if code < 0:
                self.refuse_twins([key])
            if code < 0 or not (reader := self.backend.reader(for_reading=True)):
                return None
            query = self.backend.schema.pack(x, 0.0, 1.0)
            return reader.distribution(code, query) if query else None

    def ledger(self, code: int | None = None) -> Ledger:
        """Of all the rows, or of one key's."""
        with self.lock:
            ledger = self.backend.schema.ledger
            late = self.backend.late(slice(None) if code is None else slice(code, code + 1))
            if code is not None and self.by:
                strays = self.clocks.waiting(code) if self.clocks else 0
                ledger = replace(
                    ledger.without_counts(), n_missing=self.keys.dropped.get(code, 0), n_stray=strays
                )
            return ledger + Ledger(n_late=late) if late else ledger

    def _of_parts(self, by: Sequence[Name], backend: Backend, codes: np.ndarray, ledger: Ledger) -> Store:
        store, schema = Store(self.spec, by, backend), backend.schema
        if ledger is not schema.ledger:
            ledger = replace(ledger, filled=schema.ledger.filled)
            backend.set_schema(Schema(self.spec, schema.layout, ledger), Undo())
        store.backlog, store.wear = self.backlog.take(codes), self.wear.take(codes)
        store.keys = self.keys.take(codes) if by else store.keys
        if store.clocks and self.clocks:
            store.clocks = self.clocks.take(codes, with_doubts=bool(by))
        return store

    def alone(self, code: int) -> Store:
        """A copy of one key's state, as a store without keys."""
        return self._of_parts(
            (), self.backend.alone(code), np.array([code]), replace(self.ledger(code), n_late=0)
        )

    def take(self, codes: np.ndarray) -> Store:
        """A copy of some keys' states, with their own counts of dropped rows."""
        missing = sum(self.keys.take(codes).dropped.values()) if self.keys.dropped else 0
        strays = (
            sum(map(self.clocks.waiting, codes.tolist()))
            if self.clocks and self.backend.schema.ledger.n_stray
            else 0
        )
        ledger = replace(self.backend.schema.ledger.without_counts(), n_missing=missing, n_stray=strays)
        return self._of_parts(self.by, self.backend.take(codes), codes, ledger)

    def rekeyed(self, by: Sequence[Name], keys: list[Key], ledger: Ledger | None = None) -> Store:
        """This store, which must be compact and out of other threads' reach, with other keys for its states."""
        self.by, self.keys = by, Keys(keys, self.keys.dropped)
        self.backend.set_schema(
            Schema(self.spec, self.backend.schema.layout, ledger or self.backend.schema.ledger), Undo()
        )
        return self

    def remove(self, codes: np.ndarray) -> None:
        with self.lock:
            with self.undo as undo:
                self._note(Ledger(n_late=self.backend.late(codes)), undo)
                self.backend.clear(codes, undo)
                self.keys.remove(codes, undo)
            if self.keys.removed > len(self.keys):
                self.compact()

    def compact(self) -> None:
        """Close the gaps that removed keys have left, so that the codes are 0, 1, ... again."""
        if self.keys.removed:
            live = self.keys.live()
            self.become(self._of_parts(self.by, self.backend.take(live), live, self.backend.schema.ledger))

    def become(self, other: Store) -> None:
        """Take over all that another store holds, in one step. The lock stays."""
        parts = {
            name: getattr(other, name) for name in ("spec", "backend", "keys", "clocks", "backlog", "wear")
        }
        if isinstance(self.backend, Buffered):
            self.backend.buffer.close()  # so that a row on its way waits for the lock
        vars(self).update(parts, _solved=None)

    def merge(self, other: Store, targets: np.ndarray | None = None) -> None:
        """Add the rows of a store that no other thread can reach: to the same keys, or to `targets`."""
        other.compact()
        with self.lock, self.undo as undo:
            if targets is None:
                targets = self._enter(other.keys.list, undo) if self.by else ALONE.targets
            for code, count in other.keys.dropped.items():
                self.keys.count_dropped({int(targets[code]): count}, undo)
            absorb(self.backend, other.backend, targets, other.backend.schema.ledger, undo)
            if len(other.wear.table):
                names = self.backend.schema.layout.names
                wear = self.wear.of(targets, names) + other.wear.of(np.arange(len(targets)), names)
                undo.keep(self, "wear")
                self.wear = self.wear.having(targets, names, wear, undo)
            if self.clocks and other.clocks:
                self.clocks.merge(other.clocks, targets, undo)
                self.clocks.release(self.backend, targets, undo)

    def copy(self, spec: Spec | None = None) -> Store:
        """With other settings, if given, which must keep states of the same kind."""
        with self.lock:
            if spec is None and (self.by or not self.clocks):
                live = self.keys.live() if self.by else ALONE.targets
                backend = self.backend.take(live) if self.by else self.backend.alone(0)
                return self._of_parts(self.by, backend, live, self.backend.schema.ledger)
            return Store(spec or self.spec, self.by).restored(self.export())

    def export(self) -> Saved:
        with self.lock:
            self.compact()
            saved = self.backend.export() | {"ledger": self.backend.schema.ledger.export()}
            saved |= self.keys.export() if self.by else {}
            saved |= {"clocks": self.clocks.export(len(self.keys))} if self.clocks else {}
            saved |= {"wear": self.wear.export(len(self.keys))} if len(self.wear.table) else {}
            return saved | ({"backlog": self.backlog.export()} if len(self.backlog.codes) else {})

    def restored(self, saved: Saved) -> Store:
        """This store, which must be blank, once it holds what `export` gave."""
        ledger = Ledger.restore(saved["ledger"])
        self.keys = Keys.restore(saved, self.by) if self.by else self.keys
        self.backend.restore(saved, len(self.keys), ledger)
        self.backlog = Backlog.restore(saved["backlog"]) if "backlog" in saved else self.backlog
        self.wear = Wear.restore(saved["wear"]) if "wear" in saved else self.wear

        def opened(state: Saved) -> Backend:
            backend = backend_for(Schema(self.spec), bool(self.by))
            backend.restore(state, 1, ledger)
            return backend

        self.clocks = self.clocks and self.clocks.restore(saved["clocks"], len(self.keys), opened)
        return self
