"""The levels of a fixed effect, numbered as they come. There may be millions, so integers and polars' text are looked
up without a Python object for each."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import DataError, StateError
from ..inputs.batch import NO_INTS
from ..inputs.design import name_order
from ..inputs.keys import Key, code_column, code_integers
from ..inputs.tables import Table, holds_whole_numbers, library_of
from ..inputs.twins import refuse_twins, refuse_twins_among
from ..inputs.values import Data, Name
from ..kernels.hashing import fill_slots, look_up
from ..threads import Ranges, share_rows

Values = Data  # keys, none of them missing: an array of int64, a polars series of text, or a list
_TEXT_TYPES = ("String", "Categorical", "Enum")
_HALF = 32  # bits for each of two codes in one integer


def _compact(keys: list[Key]) -> Values:
    if set(map(type, keys)) <= {int}:
        with suppress(OverflowError):
            return np.array(keys, np.int64)
    return keys


def _listed(values: Values) -> list[Key]:
    return (
        values if isinstance(values, list) else values.tolist() if _are_integers(values) else values.to_list()
    )


def _are_integers(values: Values) -> bool:
    return isinstance(values, np.ndarray)


def _are_text(values: Values) -> bool:
    return not isinstance(values, list | np.ndarray)


def _marks(values: Values) -> np.ndarray:
    """Integers that are equal where the values are: they themselves, or hashes."""
    marks = np.ascontiguousarray(values if _are_integers(values) else values.hash().to_numpy()).view(np.int64)
    marks.flags.writeable = False
    return marks


def _chosen(values: Values, rows: np.ndarray) -> Values:
    return [values[row] for row in rows.tolist()] if isinstance(values, list) else values[rows]


def _agree(distinct: Values, codes: np.ndarray, text: Values) -> bool:
    """Whether hashes have told the truth."""
    if not (known := codes >= 0).all():
        codes, text = codes[known], text.filter(known)
    return bool(distinct.gather(codes).equals(text))


def _spread(codes: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    """The codes at these rows, and -1 for a row of -1."""
    return codes if rows is None else np.append(codes, -1)[rows]


class KeyColumn(NamedTuple):
    """Row r has the key `values[codes[r]]`, or none for -1. With no codes, it has `values[r]`."""

    values: Values
    codes: np.ndarray | None = None

    @staticmethod
    def of(column: Data, name: Name) -> KeyColumn:
        library = library_of(column)
        if library == "polars":
            is_text = type(column.dtype).__name__ in _TEXT_TYPES
            if column.null_count() and (is_text or column.dtype.is_integer()):
                present, (values, codes) = (
                    column.is_not_null().to_numpy(),
                    KeyColumn.of(column.drop_nulls(), name),
                )
                places = np.where(present, np.cumsum(present) - 1, -1)
                return KeyColumn(values, places if codes is None else _spread(codes, places))
            if is_text:
                return KeyColumn(column.cast(str))
        if library in ("pandas", "polars", "pyarrow") and holds_whole_numbers(column):
            column = column.to_numpy()
        if getattr(column, "ndim", 1) != 1:
            raise DataError(f"it must be one column, but its shape is {column.shape}", name)
        if type(column) is np.ndarray and column.dtype.kind in "iu" and np.can_cast(column.dtype, np.int64):
            return KeyColumn(column.astype(np.int64, copy=False))
        codes, keys = code_column(column, name)
        if None in keys:
            del keys[null := keys.index(None)]
            codes = np.where(codes == null, -1, codes - (codes > null))
        return KeyColumn(_compact(keys), codes)

    @property
    def missing(self) -> np.ndarray | None:
        """Which rows have no key, if any."""
        return self.codes < 0 if self.codes is not None and self.codes.min(initial=0) < 0 else None

    def take(self, rows: np.ndarray) -> KeyColumn:
        """Of rows that have keys."""
        if self.codes is None:
            return KeyColumn(self.values[rows])
        codes, firsts = code_integers(places := self.codes[rows])
        return KeyColumn(_chosen(self.values, places[firsts]), codes)

    def keys(self) -> list[Key]:
        """Each row's."""
        return _listed(self.values) if self.codes is None else _chosen(_listed(self.values), self.codes)


def key_columns(table: Table, names: Sequence[Name]) -> dict[Name, KeyColumn]:
    for name in names:
        if name not in table.positions:
            raise DataError("it holds a fixed effect's levels, but X has no such column", name)
    return {name: KeyColumn.of(table.column(name), name) for name in names}


@dataclass(frozen=True, eq=False)
class Numbering:
    """Distinct keys, each of which has its place as its code. An immutable value."""

    values: Values

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[type, tuple[Values]]:
        return Numbering, (self.values,)  # another process may hash otherwise

    def keys(self) -> list[Key]:
        return _listed(self.values)

    @cached_property
    def codes(self) -> dict[Key, int]:
        return dict(zip(self.keys(), range(len(self)), strict=True))

    @cached_property
    def _text(self) -> Values:
        """The keys as polars' text, or None if they are not all text. Only data from polars asks."""
        import polars

        if isinstance(self.values, list) and set(map(type, self.values)) == {str}:
            with suppress(UnicodeError):
                return polars.Series(self.values, dtype=polars.String)
        return self.values if _are_text(self.values) else None

    @cached_property
    def _slots(self) -> np.ndarray:
        # A collision costs as much as ten look-ups, so a table that fits in the cache is kept nearly empty.
        slots = np.zeros(2 << max(2 * len(self), min(16 * len(self), 2**15)).bit_length(), np.int64)
        fill_slots(slots, _marks(self.values if _are_integers(self.values) else self._text))
        return slots

    def _looked_up(self, values: Values) -> np.ndarray | None:
        """None if two texts share a hash."""
        codes, slots = np.empty(len(values), np.int64), self._slots

        def task(ranges: Ranges) -> bool:
            for start, stop in ranges:
                look_up(codes[start:stop], _marks(own := values[start:stop]), slots)
                if _are_text(own) and not _agree(self._text, codes[start:stop], own):
                    return False
            return True

        return codes if all(share_rows(task, len(codes), 2**17, 2)) else None

    def _find(self, values: Values) -> np.ndarray:
        if not len(self):
            return np.full(len(values), -1)
        is_alike = (
            self._text is not None
            if _are_text(values)
            else _are_integers(values) and _are_integers(self.values)
        )
        if is_alike and (codes := self._looked_up(values)) is not None:
            return codes
        rows, keys = (None, values) if isinstance(values, list) else code_column(values, None)
        return _spread(np.fromiter(map(self.codes.get, keys, [-1] * len(keys)), np.int64, len(keys)), rows)

    def find(self, column: KeyColumn, name: Name = None) -> np.ndarray:
        """Each row's code, or -1 if its key is missing or unknown."""
        codes = self._find(column.values)
        if name is not None and len(codes) and codes.max() < 0:  # as when the column has another type
            refuse_twins(list(dict.fromkeys(_listed(column.values))), self.codes, name)
        return _spread(codes, column.codes)

    def _followed_by(self, new: Values) -> Numbering:
        if _are_text(new) and (not len(self) or self._text is not None):
            new = new + ""  # a copy, since a series of a few rows keeps all its source's text alive
            return Numbering((self._text.clone().append(new) if len(self) else new).rechunk())
        if _are_integers(new) and _are_integers(self.values):
            return Numbering(np.concatenate([self.values, new]))
        return Numbering(_listed(self.values) + _listed(new))

    def extended(self, column: KeyColumn) -> tuple[Numbering, np.ndarray]:
        """The numbering that has a column's keys too, and each row's code in it."""
        if not len(self):
            codes, new = _distinct(column.values)
            return self._followed_by(new), _spread(codes, column.codes)
        codes, numbering = self._find(column.values), self
        if len(unknown := np.flatnonzero(codes < 0)):
            places, new = _distinct(_chosen(column.values, unknown))
            codes[unknown], numbering = len(self) + places, self._followed_by(new)
        return numbering, _spread(codes, column.codes)

    def ranks(self) -> np.ndarray:
        """Each key's place in sorted order."""
        if _are_integers(self.values):
            return np.argsort(np.argsort(self.values))
        keys: list[Data] = _listed(self.values)
        try:
            return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
        except TypeError:
            return np.argsort(sorted(range(len(keys)), key=lambda code: name_order(keys[code])))


def _distinct(values: Values) -> tuple[np.ndarray, Values]:
    """Each value's place among the distinct ones, and those. A list has none twice."""
    if isinstance(values, list):
        return np.arange(len(values)), values
    codes, firsts = code_integers(_marks(values))
    distinct = values[firsts]

    def agree(ranges: Ranges) -> bool:
        return all(_agree(distinct, codes[start:stop], values[start:stop]) for start, stop in ranges)

    if _are_text(values) and not all(share_rows(agree, len(codes), 2**17, 8)):
        return code_column(values, None)
    return codes, distinct


def _paired(first: np.ndarray, second: np.ndarray) -> KeyColumn:
    """One integer for two codes. It is negative, as no known pair is, if either is."""
    return KeyColumn(first << _HALF | second)


@dataclass(frozen=True, eq=False)
class Levels:
    """An effect's levels: the keys of one column, or the combinations of several columns' keys that occur."""

    columns: tuple[Name, ...]
    parts: tuple[Numbering, ...]  # for each column
    # For each column but the first: its codes, paired with the combinations so far.
    joints: tuple[Numbering, ...]

    @staticmethod
    def blank(columns: tuple[Name, ...]) -> Levels:
        parts = (Numbering(NO_INTS),) * len(columns)
        return Levels(columns, parts, parts[1:])

    def __len__(self) -> int:
        return len((self.joints or self.parts)[-1])

    @property
    def name(self) -> str:
        return "^".join(map(str, self.columns))

    def find(self, keys: dict[Name, KeyColumn]) -> np.ndarray:
        codes, *others = (
            part.find(keys[name], name) for name, part in zip(self.columns, self.parts, strict=True)
        )
        for joint, more in zip(self.joints, others, strict=True):
            codes = joint.find(_paired(codes, more))
        return codes

    def find_one(self, keys: dict[Name, Key]) -> int:
        code, *others = (
            part.codes.get(keys[n], -1) for n, part in zip(self.columns, self.parts, strict=True)
        )
        for name, part, own in zip(self.columns, self.parts, (code, *others), strict=True):
            refuse_twins([keys[name]] * (own < 0), part.codes, name)
        for joint, more in zip(self.joints, others, strict=True):
            code = joint.codes.get(code << _HALF | more, -1)
        return code

    def extended(self, keys: dict[Name, KeyColumn]) -> tuple[Levels, np.ndarray]:
        """The levels with those of some rows, which lack no key, and each row's code among them."""
        extensions = (part.extended(keys[name]) for name, part in zip(self.columns, self.parts, strict=True))
        parts, (codes, *others) = zip(*extensions, strict=True)
        joints = list(self.joints)
        for place, more in enumerate(others):
            joints[place], codes = joints[place].extended(_paired(codes, more))
        return Levels(self.columns, parts, tuple(joints)), codes

    def as_rows(self) -> dict[Name, KeyColumn]:
        """Key columns with a row for each level."""
        codes = [np.arange(len(self))]
        for joint in reversed(self.joints):
            pairs = joint.values[codes[0]]
            codes[:1] = pairs >> _HALF, pairs & (2**_HALF - 1)
        return {
            n: KeyColumn(part.values, own)
            for n, part, own in zip(self.columns, self.parts, codes, strict=True)
        }

    def keys(self) -> list[Key]:
        columns = [column.keys() for column in self.as_rows().values()]
        return list(zip(*columns, strict=True)) if self.joints else columns[0]

    def order(self) -> np.ndarray:
        """The codes, in the sorted order of their keys."""
        columns = zip(self.parts, self.as_rows().values(), strict=True)
        return np.lexsort([part.ranks()[column.codes] for part, column in columns][::-1])

    def refuse_twins(self) -> None:
        for name, part in zip(self.columns, self.parts, strict=True):
            if isinstance(part.values, list):
                refuse_twins_among(part.values, name)

    def export(self) -> list[Values]:
        """A column of keys for each of its columns."""
        columns = self.as_rows().values()
        return [own.values[own.codes] if _are_integers(own.values) else own.keys() for own in columns]

    def restore(self, saved: list[Values]) -> Levels:
        if (
            not all(isinstance(own, list) or own.dtype == np.int64 for own in saved)
            or len(set(map(len, saved))) != 1
        ):
            raise StateError("the levels of a fixed effect are not valid")
        keys = {name: KeyColumn.of(own, name) for name, own in zip(self.columns, saved, strict=True)}
        if any(column.missing is not None for column in keys.values()):
            raise StateError("a level of a fixed effect is missing")
        levels, codes = self.extended(keys)
        if not np.array_equal(codes, np.arange(len(codes))):
            raise StateError("the levels of a fixed effect are not distinct")
        return levels
