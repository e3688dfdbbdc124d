"""The key index: it numbers the keys of groups, fixed effects, clusters and times in order of first appearance.

`KeyIndex` numbers the keys of one column, and `Levels` the combinations of several columns' keys. There may be
millions, so integers and polars' text stay in their own arrays and are found by a compiled hash table. Any other
key is a Python object in a dict.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter

import numpy as np

from ..errors import StateError
from ..threads import Ranges, share_rows
from .batch import NO_INTS
from .design import name_order
from .key_kernels import fill_slots, look_up
from .keys import (
    Key,
    KeyColumn,
    KeyValues,
    as_list,
    distinct_values,
    factorize_column,
    hashes,
    matches,
    plain_key,
    refuse_twins,
    refuse_twins_among,
)
from .tables import Table
from .values import Cell, Name

KeyColumns = Mapping[Name, KeyColumn]
_CODE_BITS = 32  # for each of two codes in one integer


def key_columns(table: Table, names: Iterable[Name]) -> dict[Name, KeyColumn]:
    holds = "the keys of a fixed effect or cluster"
    return {name: KeyColumn.of(table.column(name, holds), name) for name in names}


def _is_text(values: KeyValues) -> bool:
    return not isinstance(values, list | np.ndarray)


def _compact(values: KeyValues) -> KeyValues:
    """A list of integers as an array."""
    if isinstance(values, list) and set(map(type, values)) <= {int}:
        with suppress(OverflowError):
            return np.array(values, np.int64)
    return values


class KeyIndex:
    """Distinct keys, each of which has its position as its code. A removed key leaves None in its place."""

    def __init__(self, values: KeyValues = NO_INTS, n_removed: int = 0) -> None:
        self.values, self.n_removed = values, n_removed

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[type, tuple[KeyValues, int]]:
        return KeyIndex, (self.values, self.n_removed)  # another process may hash otherwise

    def copy(self) -> KeyIndex:
        """Arrays are never changed in place, so the copy shares them."""
        index = KeyIndex()
        for name, value in list(vars(self).items()):
            vars(index)[name] = copy.copy(value) if isinstance(value, list | dict) else value
        return index

    def keys(self) -> list[Key]:
        """The key of each code."""
        return as_list(self.values)

    @cached_property
    def codes(self) -> dict[Key, int]:
        """The code of each key. It is made when first needed, which for one large batch is never."""
        codes = dict(zip(self.keys(), range(len(self)), strict=True))
        codes.pop(None, None)
        return codes

    @cached_property
    def _slots(self) -> np.ndarray:
        """The hash table, of keys that are in an array. Once they are in a list, it is not asked for again."""
        # A collision costs as much as ten look-ups, so a table that fits in the cache is kept nearly empty.
        slots = np.zeros(2 << max(2 * len(self), min(16 * len(self), 2**15)).bit_length(), np.int64)
        fill_slots(slots, hashes(self.values))
        return slots

    def _find_by_hash(self, values: KeyValues) -> np.ndarray | None:
        """None if two texts share a hash."""
        codes, slots = np.empty(len(values), np.int64), self._slots

        def task(ranges: Ranges) -> bool:
            for start, stop in ranges:
                look_up(codes[start:stop], hashes(part := values[start:stop]), slots)
                if _is_text(part) and not matches(self.values, codes[start:stop], part):
                    return False
            return True

        return codes if all(share_rows(task, len(codes), 2**17, 2)) else None

    def find(self, values: KeyValues) -> np.ndarray:
        """Each value's code, or -1 if it is unknown or missing."""
        if not len(self.values):
            return np.full(len(values), -1)
        if isinstance(values, list):
            if isinstance(self.values, list) and not self.n_removed and values == self.values:
                return np.arange(len(values))  # as in each tick of a live fleet
            return np.fromiter(map(self.codes.get, values, [-1] * len(values)), np.int64, len(values))
        if type(values) is type(self.values) and (codes := self._find_by_hash(values)) is not None:
            return codes
        rows, keys = factorize_column(values, None)
        return self.find(keys)[rows]

    def add(self, values: KeyValues, column: Name = None) -> np.ndarray:
        """Each value's code, where an unknown key takes the next one. None is missing, and a list has no repeats.

        Given the `column`'s name, it refuses a new time that is a known one in another type.
        """
        known = len(self.values)
        if not known:
            codes, new = distinct_values(values)
        else:
            codes = self.find(values)
            if not len(unknown := np.flatnonzero(codes < 0)):
                return codes
            positions, new = distinct_values(KeyColumn.chosen(values, unknown))
            codes[unknown] = known + positions
            if column is not None:
                refuse_twins(as_list(new), self.codes, column, times_only=True)  # JSON tells 7 from "7"
        if _is_text(new) and (not known or _is_text(self.values)):
            new = new + ""  # a copy, since a series of a few rows keeps all its source's text alive
            self.values = (self.values.clone().append(new) if known else new).rechunk()
        elif isinstance(new, np.ndarray) and isinstance(self.values, np.ndarray):
            self.values = np.concatenate([self.values, new])
        else:
            self.values = self.keys()
            self.values.extend(as_list(new))
        vars(self).pop("_slots", None)
        if "codes" in vars(self):
            self.codes.update(zip(as_list(new), range(known, len(self.values)), strict=True))
        return codes

    def truncate(self, count: int) -> None:
        """Forget the keys that came after the first `count`."""
        self.values = self.keys()
        for key in self.values[count:] if "codes" in vars(self) else ():
            self.codes.pop(key, None)
        del self.values[count:]

    def assign(self, codes: Iterable[int], keys: Iterable[Key]) -> None:
        """Give these codes other keys. None removes a key, and its code stays unused until `take`."""
        self.values = self.keys()
        for code, key in zip(map(int, codes), keys, strict=True):
            self.codes.pop(self.values[code], None)
            self.values[code] = key
            if key is not None:
                self.codes[key] = code
        self.n_removed = len(self.values) - len(self.codes)

    def live(self) -> np.ndarray:
        """The codes of the keys that have not been removed."""
        if self.n_removed:
            return np.flatnonzero([key is not None for key in self.values])
        return np.arange(len(self.values))

    def take(self, codes: np.ndarray) -> KeyIndex:
        return KeyIndex(KeyColumn.chosen(self.values, codes))

    def columns(self, by: Sequence[Name]) -> dict[Name, list[Cell]]:
        """Keys that are tuples, of which none has been removed, as a column for each of their parts."""
        keys: list[Cell] = self.keys()
        if len(by) == 1:
            return {by[0]: list(keys)}
        return {name: list(map(itemgetter(part), keys)) for part, name in enumerate(by)}

    def ranks(self) -> np.ndarray:
        """Each key's position in sorted order."""
        if isinstance(self.values, np.ndarray):
            return np.argsort(np.argsort(self.values))
        keys: list[Cell] = self.keys()
        try:
            return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
        except TypeError:
            return np.argsort(sorted(range(len(keys)), key=lambda code: name_order(keys[code])))

    @staticmethod
    def restore(saved: Sequence[Key], by: Sequence[Name]) -> KeyIndex:
        """The index of a state file's groups, checked."""
        index = KeyIndex(keys := list(saved))
        if isinstance(saved, range):
            return index
        if len(index.codes) < len(keys):
            raise StateError("the groups' keys are not distinct, or one is missing")
        if len(by) > 1 and not all(type(k) is tuple and len(k) == len(by) and None not in k for k in keys):
            raise StateError("the groups' keys do not match the key columns")
        if not set(map(type, keys)) <= {str, int} and any(plain_key(key, by[0]) != key for key in keys):
            raise StateError("a group's key is missing")
        return index


def missing_in(columns: Iterable[KeyColumn]) -> np.ndarray | None:
    """Which rows lack a key in some column; None if no row does."""
    masks = [mask for column in columns if (mask := column.missing) is not None]
    return np.logical_or.reduce(masks) if masks else None


class Levels:
    """The levels of a fixed effect or a clustering: one column's keys, or the combinations of several that occur.

    Each column has an index. Each column after the first has a second one, of integers that pair its code with the
    code of the combination so far. Such an integer is negative, and so unknown, if either code is.
    """

    def __init__(self, columns: tuple[Name, ...]) -> None:
        self.columns = columns
        self.parts = [KeyIndex() for _ in columns]
        self._combinations = [KeyIndex() for _ in columns[1:]]

    def __len__(self) -> int:
        return len((self._combinations or self.parts)[-1].values)

    @property
    def name(self) -> str:
        return "^".join(map(str, self.columns))

    def copy(self) -> Levels:
        levels = Levels(self.columns)
        levels.parts = [index.copy() for index in self.parts]
        levels._combinations = [index.copy() for index in self._combinations]
        return levels

    def find(self, keys: KeyColumns) -> np.ndarray:
        """Each row's level, or -1 if that is unknown or a key is missing."""
        parts = []
        for name, index in zip(self.columns, self.parts, strict=True):
            rows, values = keys[name]
            codes = index.find(_compact(values))
            if len(codes) and codes[0] < 0 and codes.max() < 0:  # as when the column has another type
                refuse_twins([k for k in dict.fromkeys(as_list(values)) if k is not None], index.codes, name)
            parts.append(codes if isinstance(rows, slice) else np.append(codes, -1)[rows])
        for index, more in zip(self._combinations, parts[1:], strict=True):
            parts[0] = index.find(parts[0] << _CODE_BITS | more)
        return parts[0]

    def find_one(self, keys: Mapping[Name, Key]) -> int:
        parts = []
        for name, index in zip(self.columns, self.parts, strict=True):
            parts.append(code := index.codes.get(keys[name], -1))
            refuse_twins([keys[name]] * (code < 0), index.codes, name)
        for index, more in zip(self._combinations, parts[1:], strict=True):
            parts[0] = index.codes.get(parts[0] << _CODE_BITS | more, -1)
        return parts[0]

    def add(self, keys: KeyColumns) -> np.ndarray:
        """Each row's level, where a new one takes the next code; -1 where a key is missing."""
        columns = [keys[name] for name in self.columns]
        if (missing := missing_in(columns)) is not None:
            codes, rows = np.full(len(missing), -1), np.flatnonzero(~missing)
            codes[rows] = self.add({name: keys[name].take(rows) for name in self.columns})
            return codes
        codes, *others = (
            index.add(_compact(column.keys))[column.codes]
            for index, column in zip(self.parts, columns, strict=True)
        )
        for index, more in zip(self._combinations, others, strict=True):
            codes = index.add(codes << _CODE_BITS | more)
        return codes

    def as_columns(self) -> dict[Name, KeyColumn]:
        """Key columns with a row for each level. `ours.add(theirs.as_columns())` merges two shards' levels."""
        codes = [np.arange(len(self))]
        for index in reversed(self._combinations):
            paired = index.values[codes[0]]
            codes[:1] = paired >> _CODE_BITS, paired & (2**_CODE_BITS - 1)
        parts = zip(self.columns, self.parts, codes, strict=True)
        return {name: KeyColumn(rows, index.values) for name, index, rows in parts}

    def keys(self) -> list[Key]:
        """Each level's key, which is a tuple if there are several columns."""
        columns = [column.per_row() for column in self.as_columns().values()]
        return list(zip(*columns, strict=True)) if self._combinations else columns[0]

    def order(self) -> np.ndarray:
        """The codes, in the sorted order of their keys."""
        columns = zip(self.parts, self.as_columns().values(), strict=True)
        return np.lexsort([index.ranks()[column.codes] for index, column in columns][::-1])

    def refuse_twins(self) -> None:
        for name, index in zip(self.columns, self.parts, strict=True):
            if isinstance(index.values, list):
                refuse_twins_among(index.values, name)

    def export(self) -> list[KeyValues]:
        """For each column, every level's key."""
        columns = self.as_columns().values()
        return [c.keys[c.codes] if isinstance(c.keys, np.ndarray) else c.per_row() for c in columns]

    @staticmethod
    def restore(saved: list[KeyValues], columns: tuple[Name, ...]) -> Levels:
        are_keys = all(isinstance(keys, list) or keys.dtype == np.int64 for keys in saved)
        if not are_keys or len(set(map(len, saved))) != 1:
            raise StateError("the levels of a fixed effect are not valid")
        levels = Levels(columns)
        codes = levels.add(dict(zip(columns, map(KeyColumn.of, saved, columns), strict=True)))
        if not np.array_equal(codes, np.arange(len(codes))):
            raise StateError("the levels of a fixed effect are not distinct, or one is missing")
        return levels
