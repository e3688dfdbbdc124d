"""Groups that each keep more than a state, such as fourth moments."""

from __future__ import annotations

from functools import partial, reduce
from operator import add
from typing import Self

import numpy as np

from ..errors import StateError
from ..inputs.ledger import Ledger
from ..inputs.values import Saved
from ..schema import Schema
from ..states.cells import rows_by_code
from ..states.packed import Packed
from ..states.state import State
from ..states.statistic import Statistic
from .arrays import Arrays
from .backend import Owners
from .blank import blank_statistic
from .buffered import BUFFER_ROWS
from .undo import Undo


class Enriched(Arrays):
    """The arrays serve predictions, paths and tables. Beside them each group has its whole statistic, and the
    rows that are waiting to join it."""

    needs_rows = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._blank = blank_statistic(schema.spec)
        self._whole: dict[int, tuple[Statistic, bytes]] = {}

    def _set(self, code: int, statistic: Statistic, waiting: bytes, undo: Undo | None) -> None:
        if undo is not None:
            undo.call(partial(self._whole.__setitem__, code, self._whole.get(code, (self._blank, b""))))
        self._whole[code] = statistic, waiting

    def _statistic(self, code: int) -> Statistic:
        statistic, waiting = self._whole.get(code, (self._blank, b""))
        if waiting:
            statistic += statistic.of(Packed.of_bytes(self.schema.layout, waiting, False).batch())[0]
            self._whole[code] = statistic, b""
        return statistic

    def set_schema(self, schema: Schema, undo: Undo) -> None:
        for code in self._whole if schema.layout is not self.schema.layout else ():
            self._statistic(code)  # the waiting rows are in the old layout
        super().set_schema(schema, undo)

    def append(self, code: int, row: bytes, undo: Undo | None = None) -> None:
        statistic, waiting = self._whole.get(code, (self._blank, b""))
        if len(waiting) >= BUFFER_ROWS // 8 * len(row):
            statistic, waiting = self._statistic(code), b""
        with Undo() as own:  # two steps
            self._set(code, statistic, waiting + row, undo or own)
            super().append(code, row, undo)

    def learn_packed(self, packed: Packed, owners: Owners, undo: Undo) -> None:
        super().learn_packed(packed, owners, undo)
        by_code = rows_by_code(owners.all_codes(len(packed)), len(owners.targets))
        for code, rows in zip(owners.targets.tolist(), by_code, strict=True):
            if len(rows):
                statistic = self._statistic(code)
                self._set(code, statistic + statistic.of(packed[rows].batch())[0], b"", undo)

    def state(self, code: int) -> State:
        return self._statistic(code).moments

    def pooled(self) -> State:
        self.schema.spec.check_mergeable()
        return reduce(add, map(self._statistic, range(self.count)), self._blank).moments

    def take(self, codes: np.ndarray) -> Self:
        taken = super().take(codes)
        taken._whole = {place: (self._statistic(code), b"") for place, code in enumerate(codes.tolist())}
        return taken

    def clear(self, codes: np.ndarray, undo: Undo) -> None:
        super().clear(codes, undo)
        for code in codes.tolist():
            self._set(code, self._blank, b"", undo)

    def merge(self, other: Self, targets: np.ndarray, undo: Undo) -> None:
        super().merge(other, targets, undo)
        for place, code in enumerate(targets.tolist()):
            self._set(code, self._statistic(code) + other._statistic(place), b"", undo)

    def export(self) -> Saved:
        return super().export() | {
            "statistics": [self._statistic(code).export() for code in range(self.count)]
        }

    def restore(self, saved: Saved, count: int, ledger: Ledger) -> None:
        super().restore(saved, count, ledger)
        self._whole = {code: (self._blank.restore(own), b"") for code, own in enumerate(saved["statistics"])}
        known = self.schema.layout.places.keys()
        if len(self._whole) != count or not all(
            known >= set(s.moments.names) for s, _ in self._whole.values()
        ):
            raise StateError("the groups' statistics do not match their keys and names")
