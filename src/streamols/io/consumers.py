"""Several consumers as one, so that they share one read of a source."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from ..core.groups import rows_by_code
from ..data.keys import Key, factorize_keys
from ..data.tables import Table, numpy_kind
from ..data.values import Data
from .source import Columns, Consumers, Part, SourceBatch, feed


class ConsumersByKey(Consumers[Part]):
    """Consumer i takes, in their order, the rows that have `keys[i]` in the columns `by`."""

    def __init__(self, parts: Iterable[Part], by: Sequence[str], keys: Sequence[Key]) -> None:
        super().__init__(parts)
        self._by, self._keys, self._parts_of = by, keys, defaultdict[Key, list[Part]](list)
        for key, part in zip(keys, self, strict=True):
            self._parts_of[key].append(part)
        self._columns: Columns = {**dict.fromkeys(by, "label"), **super().columns}

    @property
    def columns(self) -> Columns:
        return self._columns

    def take(self, batch: SourceBatch) -> None:
        table, given = Table(batch.frame), batch.rows
        numbers = np.arange(given.start, given.stop) if isinstance(given, range) else np.asarray(given)
        columns = Table(
            {name: _quick_to_cut(table.column(name), role) for name, role in self.columns.items()}
        )
        codes, keys = factorize_keys(table, self._by, drop=True)
        for key, rows in zip(keys, rows_by_code(codes, len(keys)), strict=True):
            if parts := self._parts_of.get(key):
                feed(Consumers(parts), replace(batch, frame=columns.take(rows).data, rows=numbers[rows]))

    def blank(self) -> Self:
        return type(self)((part.blank() for part in self), self._by, self._keys)


def _quick_to_cut(column: Data, role: str) -> Data:
    """A column of plain numbers as an array. Any other keeps its type, which says how it is coded."""
    return np.asanyarray(column) if numpy_kind(column) in "fiu" and role != "label" else column
