"""Key columns, as codes into a list of their distinct values."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..kernels.keys import encode_integers
from .tables import Table, library_of
from .values import Name, is_null, missing_value

Key = Hashable


class Coded(NamedTuple):
    """Row i has the key `keys[codes[i]]`. Keys are in order of first appearance, and None is the missing one."""

    codes: np.ndarray
    keys: list[Any]


def plain_key(value: Any, column: Name) -> Key:
    """A key as Python's own type, or None if it is missing."""
    if isinstance(value, np.generic):
        value = (value.astype("M8[us]") if value.dtype == "M8[ns]" else value).item()
    if not isinstance(value, Hashable):
        raise DataError(f"a {type(value).__name__} cannot be a key", column)
    return None if is_null(value) or value != value else value


def code_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's code, and the row at which each code first appears."""
    values = np.ascontiguousarray(values.view(np.int64) if values.itemsize == 8 else values, np.int64).view()
    values.flags.writeable = False
    lowest, highest = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    spread = highest - lowest + 1 if highest - lowest < min(4 * len(values), 2**30) else 0
    codes, firsts = np.empty((2, len(values)), np.int64)
    return codes, firsts[: encode_integers(codes, firsts, values, lowest, spread)]


def _code_objects(values: Sequence[Any], name: Name) -> Coded:
    try:
        known = {value: code for code, value in enumerate(dict.fromkeys(values))}
    except TypeError as error:
        raise DataError(f"its values cannot be keys ({error})", name) from error
    codes = np.fromiter(map(known.__getitem__, values), np.int64, len(values))
    return _tidied(codes, list(known), name)


def _tidied(codes: np.ndarray, keys: list[Any], name: Name) -> Coded:
    """Make the keys plain. Several may turn out to be the same, as every kind of null does."""
    if set(map(type, keys)) <= {str, int, type(None)}:
        return Coded(codes, keys)
    known: dict[Key, int] = {}
    recoded = np.array([known.setdefault(plain_key(key, name), len(known)) for key in keys], np.int64)
    return Coded(recoded[codes], list(known))


def _code_column(column: Any, name: Name) -> Coded:
    library = library_of(column)
    if library == "polars" and not (
        column.dtype.is_integer() and not column.null_count() and "128" not in str(column.dtype)
    ):
        codes, firsts = code_integers(column.hash().to_numpy())
        distinct = column.gather(firsts)
        if distinct.gather(codes).equals(column):  # else two keys share a hash
            return _tidied(codes, distinct.to_list(), name)
        return _code_objects(column.to_list(), name)
    if library == "pyarrow" and (column.null_count or not str(column.type).startswith(("int", "uint"))):
        whole = column.combine_chunks() if hasattr(column, "chunks") else column
        encoded = (whole.dictionary_decode() if hasattr(whole, "dictionary") else whole).dictionary_encode(
            "encode"
        )
        return _tidied(encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist(), name)
    if library == "pandas" and not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub"):
        codes, distinct = column.factorize(use_na_sentinel=False)
        return _tidied(codes.astype(np.int64, copy=False), distinct.tolist(), name)
    array = column if library == "numpy" else column.to_numpy() if library else None
    if array is None or array.dtype.kind not in "iub":
        return _code_objects(
            list(column) if array is None or array.dtype.kind == "M" else array.tolist(), name
        )
    codes, firsts = code_integers(array)
    return Coded(codes, array[firsts].tolist())


def code_keys(table: Table, by: Sequence[Name], drop: bool) -> Coded:
    """The keys of a table's rows; with several columns a key is a tuple, and missing if any part is."""
    parts = []
    for name in by:
        if name not in table.positions:
            raise DataError("it holds the groups' keys, but X has no such column", name)
        parts.append(part := _code_column(table.column(name), name))
        if not drop and None in part.keys:
            raise missing_value(name, int(np.argmax(part.codes == part.keys.index(None))))
    if len(parts) == 1:
        return parts[0]
    codes = parts[0].codes
    for part in parts[1:]:
        codes, firsts = code_integers(codes * len(part.keys) + part.codes)
    columns = [list(map(part.keys.__getitem__, part.codes[firsts].tolist())) for part in parts]
    keys = list(zip(*columns, strict=True))
    if any(None in part.keys for part in parts):
        recoded = _code_objects([None if None in key else key for key in keys], by[0])
        return Coded(recoded.codes[codes], recoded.keys)
    return Coded(codes, keys)
