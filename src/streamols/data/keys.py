"""Keys and categories, as codes into a list of their distinct values. One key in two types is refused."""

from __future__ import annotations

import datetime as dt
import enum
import re
import uuid
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import count, islice, product
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..threads import Ranges, share_rows
from .key_kernels import encode_integers
from .tables import Table, library_of, numpy_kind
from .values import Cell, Data, Name, is_null, missing_value

Key = Hashable
KeyValues = Data  # a list of plain keys, an array of int64, or a polars series of text
_EACH_ROW: Data = slice(None)
_SAVABLE = (bool, int, float, bytes, Decimal, uuid.UUID, dt.datetime, dt.date, dt.time, dt.timedelta)


def as_list(values: KeyValues) -> list[Key]:
    if isinstance(values, list):
        return values
    return values.tolist() if isinstance(values, np.ndarray) else values.to_list()


class KeyColumn(NamedTuple):
    """A column of keys: row i has `keys[codes[i]]`, or no key if that is null or the code is -1.

    From `factorize_column` and `factorize_keys`, the keys are a list with no repeats, in order of first appearance.
    """

    codes: np.ndarray
    keys: KeyValues

    @staticmethod
    def of(column: Data, name: Name) -> KeyColumn:
        """For a key index, which reads integers and polars' text as they lie. Their `codes` may be a slice."""
        library, kind = library_of(column), numpy_kind(column)
        if library == "polars" and type(column.dtype).__name__ in ("String", "Categorical", "Enum"):
            return KeyColumn(_EACH_ROW, column.cast(str))
        if library == "polars" and kind == "i" and column.null_count():
            present, keys = column.is_not_null().to_numpy(), column.drop_nulls().to_numpy()
            return KeyColumn(np.where(present, np.cumsum(present) - 1, -1), keys.astype(np.int64, copy=False))
        integers = _without_nulls(column) if kind in "iu" else None
        if integers is not None and integers.ndim == 1 and integers.dtype != np.uint64:
            return KeyColumn(_EACH_ROW, integers.astype(np.int64, copy=False))
        return factorize_column(column, name)

    @staticmethod
    def chosen(values: KeyValues, positions: np.ndarray) -> KeyValues:
        if isinstance(values, list):
            return list(map(values.__getitem__, positions.tolist()))
        return values[positions]

    @property
    def missing(self) -> np.ndarray | None:
        """Which rows have no key; None if all have one."""
        codes, keys = self
        if isinstance(keys, list):
            return codes == keys.index(None) if None in keys else None
        if not isinstance(codes, slice):
            return codes < 0 if codes.min(initial=0) < 0 else None
        return None if isinstance(keys, np.ndarray) or not keys.null_count() else keys.is_null().to_numpy()

    def take(self, rows: np.ndarray) -> KeyColumn:
        """Some rows that have keys, with only those keys."""
        if isinstance(self.codes, slice):
            return KeyColumn(_EACH_ROW, self.keys[rows])
        codes, firsts = factorize_integers(positions := self.codes[rows])
        return KeyColumn(codes, self.chosen(self.keys, positions[firsts]))

    def per_row(self) -> list[Key]:
        keys = as_list(self.keys)
        return keys if isinstance(self.codes, slice) else self.chosen(keys, self.codes)


def _without_nulls(column: Data) -> np.ndarray | None:
    """A column of a numpy kind as an array; None if it has nulls or a mask."""
    if (library := library_of(column)) in ("numpy", "pandas"):
        return None if hasattr(column, "recordmask") else np.asarray(column)
    return None if (column.null_count() if library == "polars" else column.null_count) else column.to_numpy()


def _too_fine(time: object, column: Name) -> DataError:
    problem = f"{time} is finer than a microsecond, so it cannot be a key; use its number instead"
    return DataError(problem, column)


def plain_key(value: Cell, column: Name) -> Cell:
    """A value as a plain one that a state file can hold, whichever library it came from; None if missing."""
    if type(value) is str or type(value) is int:
        return value
    if isinstance(value, enum.Enum):
        return plain_key(value.value, column)
    if isinstance(value, np.datetime64 | np.timedelta64):
        if isinstance(value.item(), int):  # finer than Python's times
            if (coarse := value.astype(f"{value.dtype.kind}8[us]")) != value:
                raise _too_fine(value, column)
            value = coarse
        return value.item()
    if isinstance(value, np.generic):
        value = value.item()
    if is_null(value) or (isinstance(value, float | Decimal) and value != value):
        return None
    if isinstance(value, tuple):
        return tuple(plain_key(item, column) for item in value)
    if isinstance(value, str):
        return str(value)
    if type(value) is dt.datetime and value.replace(fold=1 - value.fold).utcoffset() != value.utcoffset():
        # Python takes the two hours that a clock shows twice for one, unless each has a fixed offset.
        return value.replace(tzinfo=dt.timezone(value.utcoffset() or dt.timedelta()), fold=0)
    if type(value) in _SAVABLE:
        return value + 0.0 if type(value) is float else value  # -0.0 is 0.0
    match type(value).__name__:  # pandas' types, known by name since pandas may be absent
        case "Timestamp" | "Timedelta" if value.value % 1000:
            raise _too_fine(value, column)
        case "Timestamp":
            return plain_key(value.to_pydatetime(), column)
        case "Timedelta":
            return value.to_pytimedelta()
        case "Period":
            return str(value)
        case "Interval":
            return plain_key((value.left, value.right), column)
    problem = f"a value of type {type(value).__name__} cannot be a key or a level of a category"
    raise DataError(problem, column)


def factorize_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's code, and the row at which each code first appears."""
    integers = hashes(values if values.itemsize == 8 else values.astype(np.int64))
    codes, firsts = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
    return codes, firsts[: encode_integers(codes, firsts, integers)]


def crossed(columns: Sequence[np.ndarray] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`factorize_integers` for the combinations of several columns of codes: each row's code, and each code's first
    row."""
    codes, firsts = columns[0], None
    for column in columns[1:]:
        width = int(column.max(initial=0)) + 3  # a level may be −2
        codes, firsts = factorize_integers(codes * width + column)
    return factorize_integers(codes) if firsts is None else (codes, firsts)


def key_parts(name: object) -> tuple[str, ...]:
    """The columns of a key that is written as `a^b`, which stands for their pairs."""
    return tuple(dict.fromkeys(part.strip() for part in str(name).split("^")))


def key_sets(names: object) -> list[tuple[str, ...]]:
    """The columns of each distinct effect or clustering in a list of names, or in one. `a+b` names two."""
    texts = map(str, names if isinstance(names, list | tuple) else [names])
    sets = (key_parts(name) for text in texts for name in text.split("+"))
    return list({frozenset(columns): columns for columns in sets}.values())


def hashes(values: KeyValues) -> np.ndarray:
    """Integers that are equal where the values are: an array of integers itself, or a polars series' hashes."""
    hashed = values if isinstance(values, np.ndarray) else values.hash().to_numpy()
    hashed = np.ascontiguousarray(hashed).view(np.int64)
    hashed.flags.writeable = False
    return hashed


def matches(distinct: Data, codes: np.ndarray, series: Data) -> bool:
    """Whether `distinct[codes]` is the series where a code is not -1. It is not if two values share a hash."""
    if not (known := codes >= 0).all():
        codes, series = codes[known], series.filter(known)
    return bool(distinct[codes].equals(series))  # twice as quick as gather


def distinct_values(values: KeyValues) -> tuple[np.ndarray, KeyValues]:
    """Each value's position among the distinct ones, and those. A list is taken to have no repeats."""
    if isinstance(values, list):
        return np.arange(len(values)), values
    codes, firsts = factorize_integers(hashes(values))
    if len(firsts) == len(codes):
        return codes, values
    distinct = values[firsts]

    def check(ranges: Ranges) -> bool:
        return all(matches(distinct, codes[start:stop], values[start:stop]) for start, stop in ranges)

    if isinstance(values, np.ndarray) or all(share_rows(check, len(codes), 2**16, 8)):
        return codes, distinct
    return _code_objects(values.to_list(), None)


def _numbered(values: Sequence[Cell]) -> KeyColumn:
    codes = dict(zip(dict.fromkeys(values), count()))
    return KeyColumn(np.fromiter(map(codes.__getitem__, values), np.int64, len(values)), list(codes))


def _code_objects(values: Sequence[Cell], name: Name) -> KeyColumn:
    try:
        codes, keys = _numbered(values)
    except TypeError as error:
        raise DataError(f"its values cannot be keys or levels of a category ({error})", name) from error
    if any(isinstance(key, tuple) or getattr(key, "tzinfo", None) for key in keys if type(key) is not str):
        return _numbered([plain_key(value, name) for value in values])  # a dict may join two distinct times
    return _tidied(codes, keys, name)


def _tidied(codes: np.ndarray, keys: list[Cell], name: Name) -> KeyColumn:
    """Make the keys plain. Several may turn out to be the same, as every kind of null does."""
    if set(map(type, keys)) <= {str, int, type(None)}:
        return KeyColumn(codes, keys)
    recoded, keys = _numbered([plain_key(key, name) for key in keys])
    return KeyColumn(recoded[codes], keys)


def _code_polars(column: Data, name: Name) -> KeyColumn:
    if type(column.dtype).__name__ in ("Categorical", "Enum") and not column.null_count():
        codes, firsts = factorize_integers(column.to_physical().to_numpy())
        return KeyColumn(codes, column[firsts].to_list())
    if column.dtype.is_nested() or column.dtype.is_object():
        return _code_objects(column.to_list(), name)
    if getattr(column.dtype, "time_unit", "") == "ns" and (fine := column.to_physical() % 1000 != 0).any():
        raise _too_fine(column.filter(fine).to_numpy()[0], name)
    codes, distinct = distinct_values(column)
    return _tidied(codes, as_list(distinct), name)


def _code_pyarrow(column: Data, name: Name) -> KeyColumn:
    if hasattr(column.type, "index_type"):
        column = column.cast(column.type.value_type)  # chunks may have different dictionaries
    if column.type.num_fields or column.null_count == len(column):
        return _code_objects(column.to_pylist(), name)
    encoded = (column.combine_chunks() if hasattr(column, "chunks") else column).dictionary_encode("encode")
    return _tidied(encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist(), name)


def _code_pandas(column: Data, name: Name) -> KeyColumn:
    try:
        codes, distinct = column.factorize(use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        return _code_objects(list(column), name)  # which names the cause
    return _tidied(codes.astype(np.int64, copy=False), distinct.tolist(), name)


def factorize_column(column: Data, name: Name) -> KeyColumn:
    """A column of any library, or a list, as codes into the list of its distinct plain keys."""
    if getattr(column, "ndim", 1) != 1:
        raise DataError(f"it must be one column, but its shape is {column.shape}", name)
    library = library_of(column)
    is_plain = numpy_kind(column) in ("iubfMm" if library == "numpy" else "iu")
    if not is_plain or (array := _without_nulls(column)) is None:
        if coder := {"polars": _code_polars, "pyarrow": _code_pyarrow, "pandas": _code_pandas}.get(library):
            return coder(column, name)
        return _code_objects(column.tolist() if library else list(column), name)
    codes, firsts = factorize_integers(array.astype(np.float64) if array.dtype.kind == "f" else array)
    keys = list(array[firsts]) if array.dtype.kind in "Mm" else array[firsts].tolist()
    return KeyColumn(codes, keys) if array.dtype.kind in "iu" else _tidied(codes, keys, name)


def factorize_keys(table: Table, by: Sequence[Name], drop: bool) -> KeyColumn:
    """The keys of a table's rows; with several columns a key is a tuple, and missing if any part is."""
    parts = []
    for name in by:
        parts.append(part := factorize_column(table.column(name, "the groups' keys"), name))
        if not drop and (missing := part.missing) is not None:
            raise missing_value(name, int(missing.argmax()))
    if len(parts) == 1:
        return parts[0]
    codes, firsts = crossed([part.codes for part in parts])
    columns = [KeyColumn.chosen(part.keys, part.codes[firsts]) for part in parts]
    keys = list(zip(*columns, strict=True))
    if any(None in part.keys for part in parts):
        recoded, keys = _numbered([None if None in key else key for key in keys])
        codes = recoded[codes]
    return KeyColumn(codes, keys)


def missing_rows(column: Data, name: Name) -> np.ndarray:
    """Which rows lack a key; perhaps an empty array, if none does."""
    missing = KeyColumn.of(column, name).missing
    return np.zeros(0, bool) if missing is None else missing


_MOST_SPELLINGS = 4096  # of a key of many columns


def _kind(key: Key) -> object:
    """A key's type, as far as its value shows it."""
    if isinstance(key, tuple):
        return tuple(map(_kind, key))
    if type(key) is float:
        return np.float32 if not key.is_integer() and float(np.float32(key)) == key else int
    return "zoned" if getattr(key, "tzinfo", None) else type(key)


def _other_width(key: Key) -> list[float]:
    """A 32-bit float's 0.1 is 0.10000000149011612. Given either, this is the other."""
    if type(key) is not float or key.is_integer():
        return []
    narrow = np.float32(key)
    widths = float(narrow), float(str(narrow))
    return [other for other in widths if other != key] if key in widths else []


def _spellings(key: Key, times_only: bool) -> Iterable[Key]:
    """The key, and the same in other types."""
    if isinstance(key, tuple):
        return islice(product(*(_spellings(part, times_only) for part in key)), _MOST_SPELLINGS)
    time = key
    if isinstance(key, str) and key[4:5] == "-":
        with suppress(ValueError):
            time = dt.datetime.fromisoformat(key)
    if isinstance(time, dt.date):
        time = time if isinstance(time, dt.datetime) else dt.datetime.combine(time, dt.time())
        naive = time.replace(tzinfo=None)
        times: list[dt.date] = [naive, time if time.tzinfo else time.replace(tzinfo=dt.UTC)]
        times += [naive.date()] * (naive.time() == dt.time())
        return [key, *times, *map(str, times), *(each.isoformat() for each in times)]
    if times_only:
        return [key, *_other_width(key)]
    if isinstance(key, str):
        is_number = re.fullmatch(r"-?\d{1,30}(\.\d+)?", key)
        return [key, float(key) if "." in key else int(key)] if is_number else [key]
    return [key, str(key), str(key).removesuffix(".0"), *_other_width(key)]


def _parts(key: Key) -> tuple[Key, ...]:
    return key if isinstance(key, tuple) else (key,)


def refuse_twins(keys: Sequence[Key], known: Collection[Key], column: Name, times_only: bool = False) -> None:
    """For keys that are not among the known ones. It costs nothing if the first of each are of one type, and no floats.

    With `times_only`, text and the number that it spells are two keys, as they are in JSON.
    """
    if not keys or not known:
        return
    if _kind(keys[0]) == _kind(next(iter(known))):
        has_floats = float in map(type, _parts(keys[0]))
        keys = [key for key in keys if any(map(_other_width, _parts(key)))] if has_floats else []
    for key in keys:
        for twin in _spellings(key, times_only):
            if twin in known and _kind(twin) != _kind(key):
                cause = ", of which one was a 32-bit float" if any(map(_other_width, _parts(key))) else ""
                problem = f"it has both {twin!r} and {key!r}{cause}; give it one type throughout"
                raise DataError(problem, column)


def refuse_twins_among(keys: Sequence[Key], column: Name) -> None:
    if set(map(type, keys)) not in ({str}, {int}):
        for kind in list(dict.fromkeys(map(_kind, keys)))[1:]:
            refuse_twins([key for key in keys if _kind(key) == kind], dict.fromkeys(keys), column)
