"""What counts as a level of a category, for one value and for a column of them."""

import datetime as dt
import enum
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from ...errors import DataError, StreamolsError
from ..tables import library_of, to_series
from ..values import Name, is_null

Coded = tuple[np.ndarray, list[Any]]  # each row's place in a list of levels, in which None means missing
_SAVABLE = (bool, int, float, bytes, Decimal, uuid.UUID, dt.datetime, dt.date, dt.time, dt.timedelta)


def to_level(value: Any, column: Name) -> Any:
    """A value as a plain one that a state file can hold, whichever library it came from; None if missing."""
    if type(value) is str or type(value) is int:
        return value
    if isinstance(value, enum.Enum):
        return to_level(value.value, column)
    if isinstance(value, np.datetime64 | np.timedelta64):
        if isinstance(value.item(), int):  # finer than Python's times
            value = value.astype(f"{value.dtype.kind}8[us]")
        return value.item()
    if isinstance(value, np.generic):
        value = value.item()
    if is_null(value) or (isinstance(value, float | Decimal) and value != value):
        return None
    if isinstance(value, tuple):
        return tuple(to_level(item, column) for item in value)
    if isinstance(value, str):
        return str(value)
    if type(value) in _SAVABLE:
        return value + 0.0 if type(value) is float else value  # -0.0 is 0.0
    match type(value).__name__:  # pandas' types, known by name since pandas may be absent
        case "Timestamp":
            return value.to_pydatetime(warn=False)
        case "Timedelta":
            return value.to_pytimedelta()
        case "Period":
            return str(value)
        case "Interval":
            return to_level((value.left, value.right), column)
    raise DataError(f"a value of type {type(value).__name__} cannot be a level of a category", column)


def is_truth(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _dtype_says_category(series: Any, library: str) -> bool | None:
    """None for a column of Python objects."""
    if library in ("polars", "pyarrow"):
        return to_series(series).dtype in (nw.Categorical, nw.Enum, nw.Boolean)
    if not library or series.dtype == object:
        return None
    return series.dtype.kind == "b" or str(series.dtype).startswith(("category", "dictionary"))


def holds_categories(series: Any) -> bool:
    """Whether a column is a category by its type: categorical, enum or Boolean. Text never is."""
    verdict = _dtype_says_category(series, library_of(series))
    if verdict is None:
        return is_truth(next((v for v in series if not is_null(v) and (np.ndim(v) or v == v)), None))
    return verdict


def _code_pandas(series: Any, start: int, stop: int) -> Coded:
    codes, levels = series.array[start:stop].factorize()
    return (codes + 1, [None, *levels.tolist()]) if codes.min(initial=0) < 0 else (codes, levels.tolist())


def _code_polars(series: Any, start: int, stop: int) -> Coded:
    import polars as pl

    part = series.slice(start, stop - start)
    if part.dtype.is_nested() or part.dtype in (pl.Object, pl.Null):
        return _code_objects(part.to_list(), 0, len(part))
    levels = part.unique().drop_nulls()
    if part.dtype == pl.String:
        codes = part.cast(pl.Enum(levels)).to_physical()
    else:
        levels = levels.gather(levels.to_physical().arg_sort())
        codes = levels.to_physical().search_sorted(part.to_physical(), "left")
    if part.has_nulls():
        places = codes.cast(pl.Int64).scatter(part.is_null().arg_true(), len(levels))
        return places.to_numpy(), [*levels.to_list(), None]
    return codes.to_numpy(), levels.to_list()


def _code_pyarrow(series: Any, start: int, stop: int) -> Coded:
    part = series.slice(start, stop - start)
    if hasattr(part.type, "value_type") and hasattr(part.type, "index_type"):
        part = part.cast(part.type.value_type)  # chunks may have different dictionaries
    if part.type.num_fields or part.null_count == len(part):
        return _code_objects(part.to_pylist(), 0, len(part))
    part = part.combine_chunks() if hasattr(part, "chunks") else part
    coded = part.dictionary_encode(null_encoding="encode")
    return coded.indices.to_numpy(), coded.dictionary.to_pylist()


def _code_numpy(array: np.ndarray, start: int, stop: int) -> Coded:
    if array.dtype.kind not in "biufMm" or isinstance(array, np.ma.MaskedArray):
        return _code_objects(array[start:stop].tolist(), 0, stop - start)
    levels, codes = np.unique(array[start:stop], return_inverse=True)
    return codes, list(levels)


def _code_objects(values: Any, start: int, stop: int) -> Coded:
    values = values[start:stop]
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    return np.fromiter(map(places.__getitem__, values), np.intp, len(values)), list(places)


def level_source(series: Any, name: Name) -> Callable[[int, int], Coded]:
    """A function from a range of a column's rows to their levels."""
    coders: dict[str, Callable[..., Coded]]
    coders = {"pandas": _code_pandas, "polars": _code_polars, "pyarrow": _code_pyarrow, "numpy": _code_numpy}
    coder = coders.get(library_of(series), _code_objects)
    if getattr(series, "ndim", 1) != 1:
        raise StreamolsError(f"{name!r} must be one column, but its shape is {series.shape}")

    def source(start: int, stop: int) -> Coded:
        try:
            codes, levels = coder(series, start, stop)
        except (TypeError, NotImplementedError) as error:
            raise DataError(f"its values cannot be levels of a category ({error})", name) from None
        return codes.astype(np.intp, copy=False), [to_level(level, name) for level in levels]

    return source
