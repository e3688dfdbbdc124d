"""States that have fixed effects: of a model, or of each of its groups."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple, NoReturn, Self, cast

import numpy as np

from ..effects.effect_sums import EffectsBatch, EffectSums
from ..errors import StateError, StreamolsError
from ..inputs.batch import Batch
from ..inputs.keys import Coded, Key
from ..inputs.ledger import Ledger
from ..inputs.values import Name, Saved
from ..machine import refuse_past_memory
from ..schema import Schema
from ..states.cells import Cells, rows_by_code
from ..states.packed import Packed
from ..states.state import cell_count
from .backend import Owners, packed_parts
from .buffered import BUFFER_ROWS, Buffer
from .undo import Undo

_FEW_ROWS = 512  # no more cost less to keep waiting than to sum


class _Held(NamedTuple):
    statistic: EffectSums
    waiting: list[tuple[bytes, Sequence[Key]]]  # packed rows, each with its effects' keys


def no_path() -> StreamolsError:
    return StreamolsError(
        "a model with fixed effects has no path, since each row would need a solve for them all"
    )


class Absorbing:
    """The `Backend` of a model whose terms have effects, with keys or without."""

    def __init__(self, schema: Schema, count: int = 0) -> None:
        self.schema, self.count, self._blank = schema, count, EffectSums.blank(schema.spec.effects)
        self.buffer = Buffer(self._blank.plain, schema)  # closed, so that `OLS` sends each row to the store
        self._held: dict[int, _Held] = {}
        self._nbytes, self._total = 0, cast("EffectSums | None", None)

    def set_schema(self, schema: Schema, undo: Undo) -> None:
        undo.keep(self, "schema")
        self.schema = schema

    def resize(self, count: int, undo: Undo) -> None:
        undo.keep(self, "count")
        self.count = count

    def has_rows(self) -> bool:
        return any(waiting or statistic.weight for statistic, waiting in self._held.values())

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        return self.schema.joined(names, ledger, has_rows=True)

    def _own(self, code: int) -> _Held:
        return self._held.get(code) or _Held(self._blank, [])

    def _set(self, code: int, statistic: EffectSums, undo: Undo) -> None:
        """Its waiting rows must have joined it."""
        before = self._own(code)
        nbytes = self._nbytes + statistic.nbytes - before.statistic.nbytes
        refuse_past_memory(nbytes, f"the sums of the fixed effects of {self.count:,} groups")
        undo.call(partial(self._held.__setitem__, code, before))
        undo.keep(self, "_nbytes", "_total")
        self._held[code], self._nbytes, self._total = _Held(statistic, []), nbytes, None

    def _statistic(self, code: int, undo: Undo | None = None) -> EffectSums:
        statistic, waiting = self._own(code)
        if waiting:
            layout, (rows, keys) = self.schema.layout, zip(*waiting, strict=True)
            # A row from before the latest new columns has 0 in them.
            packed = Packed.of_bytes(
                layout, b"".join(row.ljust(layout.row_bytes, b"\0") for row in rows), False
            )
            columns = zip(self.schema.spec.effect_columns, zip(*keys, strict=True), strict=True)
            statistic = statistic.with_rows(packed.batch(), {n: Coded.of(own, n) for n, own in columns})[0]
            self._set(code, statistic, undo or Undo())
        return statistic

    def _waiting(self, code: int, undo: Undo | None) -> list[tuple[bytes, Sequence[Key]]]:
        """The list to which a state's next rows go."""
        if len(self._own(code).waiting) >= BUFFER_ROWS:
            self._statistic(code, undo)
        self._total, waiting = None, self._held.setdefault(code, self._own(code)).waiting
        if undo is not None:
            undo.call(partial(waiting.__delitem__, slice(len(waiting), None)))
            undo.keep(self, "_total")
        return waiting

    def append(self, code: int, row: bytes, undo: Undo | None = None, keys: Sequence[Key] = ()) -> None:
        self._waiting(code, undo).append((row, keys))

    def learn(self, batch: Batch, owners: Owners, undo: Undo) -> None:
        assert isinstance(batch, EffectsBatch)
        self.set_schema(self.schema.noted(batch.gaps), undo)
        if len(owners.targets) == 1 and batch.length > _FEW_ROWS:
            joined, before = (
                self.schema_for(batch.names, batch.ledger),
                self._statistic(int(owners.targets[0]), undo),
            )
            after, dropped = before.with_rows(batch, batch.keys)
            self.set_schema((self.schema if after is before else joined).noted(dropped), undo)
            return self._set(int(owners.targets[0]), after, undo)
        for packed, (_, places) in packed_parts(
            self, batch, Owners(owners.targets, np.arange(batch.length)), undo
        ):
            codes = owners.all_codes(batch.length)[places]
            is_few = np.bincount(codes)[codes] <= _FEW_ROWS
            self._keep_waiting(
                packed[is_few.nonzero()[0]], batch, places[is_few], owners.targets[codes[is_few]], undo
            )
            many = np.flatnonzero(~is_few)
            by_code = rows_by_code(codes[many], len(owners.targets)) if len(many) else ()
            for code, rows in zip(owners.targets.tolist(), by_code, strict=False):
                if len(rows):
                    keys = {name: column.take(places[many[rows]]) for name, column in batch.keys.items()}
                    statistic = self._statistic(code, undo).with_rows(packed[many[rows]].batch(), keys)[0]
                    self._set(code, statistic, undo)
        return None

    def _keep_waiting(
        self, packed: Packed, batch: EffectsBatch, rows: np.ndarray, codes: np.ndarray, undo: Undo
    ) -> None:
        lists = {code: self._waiting(code, undo) for code in set(codes.tolist())}
        keys = zip(*(column.take(rows).per_row() for column in batch.keys.values()), strict=True)
        as_bytes = np.ascontiguousarray(packed.rows).view(f"V{packed.layout.row_bytes}").ravel().tolist()
        for code, row in zip(codes.tolist(), zip(as_bytes, keys, strict=True), strict=True):
            lists[code].append(row)

    def walk(self, *_: object) -> NoReturn:
        raise no_path()

    presence = walk

    def state(self, code: int) -> EffectSums:
        return self._statistic(code)

    def total(self) -> EffectSums:
        """The statistic of all the groups' rows."""
        if self._total is None:
            self._total = reduce(add, map(self._statistic, range(self.count)), self._blank)
        return self._total

    pooled = total

    def cells(self, names: tuple[Name, ...], codes: np.ndarray | slice) -> Cells:
        states = [
            self._statistic(code).plain.select(names).cells for code in np.arange(self.count)[codes].tolist()
        ]
        cells = np.array(states).reshape(-1, cell_count(len(names)))
        return Cells(cells, cells[:0])

    def late(self, codes: np.ndarray | slice) -> int:
        return 0

    def reader(self, for_reading: bool = False) -> None:
        return None

    def _holding(self, statistics: Sequence[EffectSums]) -> Self:
        self._held = {code: _Held(statistic, []) for code, statistic in enumerate(statistics)}
        self.count, self._nbytes = len(statistics), sum(statistic.nbytes for statistic in statistics)
        return self

    def take(self, codes: np.ndarray) -> Self:
        return type(self)(self.schema)._holding(list(map(self._statistic, codes.tolist())))

    def alone(self, code: int) -> Self:
        return self.take(np.array([code]))

    def clear(self, codes: np.ndarray, undo: Undo) -> None:
        for code in codes.tolist():
            self._set(code, self._blank, undo)

    def merge(self, other: Self, targets: np.ndarray, undo: Undo) -> None:
        for place, code in enumerate(targets.tolist()):
            self._set(code, self._statistic(code, undo) + other._statistic(place), undo)

    def export(self) -> Saved:
        statistics = [self._statistic(code).export() for code in range(self.count)]
        return {"names": list(self.schema.layout.names), "statistics": statistics}

    def restore(self, saved: Saved, count: int, ledger: Ledger) -> None:
        statistics, names = list(map(self._blank.restore, saved["statistics"])), tuple(saved["names"])
        known = set(names)
        if (len(statistics), len(known)) != (count, len(names)) or not all(
            known >= set(s.names) for s in statistics
        ):
            raise StateError("the state's statistics do not match its keys and names")
        self.schema = Schema.of_names(self.schema.spec, names, ledger)
        self._holding(statistics)
