"""What counts as a number, for one value and for an array of them."""

import datetime as dt
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np

from ..errors import DataError, StreamolsError
from .blocks import DTYPES, LIMIT

Name = Hashable
# Three kinds of value have no narrower type: a user's cell, a column or table of any library, and a saved tree.
Cell = Any
Data = Any
Saved = dict[str, Any]
Row = Mapping[Name, Cell]
Choice = TypeVar("Choice")
INTERCEPT = "Intercept"
PLAIN_NUMBERS = (float, int, np.floating, np.bool_, Decimal)
_EPOCH = dt.datetime(1970, 1, 1)
_PER_SECOND = {unit: 1000**n for n, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))}
CATEGORY_HINT = "to use it as a category, write it as C(...) in the terms of a formula"


def one_of(setting: str, value: Choice, *choices: object) -> Choice:
    if value not in choices:
        raise StreamolsError(f"{setting} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def whole_number(setting: str, value: Cell, least: int, most: int = 2**62) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise StreamolsError(f"{setting} must be a {'positive ' * least}whole number, not {value!r}")
    if int(value) > most:
        raise StreamolsError(f"{setting}={value:,} is past the limit of {most:,}")
    return int(value)


def is_null(value: Cell) -> bool:
    """None, or one of pandas' two markers, which are known by name since pandas may be absent."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def to_float(value: Cell, column: Name, row: int | None = None) -> float:
    """A value as a float: NaN if it is missing, and seconds if it is a time. Naive times are taken as UTC."""
    if type(value) is float:
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(to_numbers(np.array([value]), column)[0])
    if isinstance(value, (*PLAIN_NUMBERS, numbers.Real)):
        try:
            return float(value)
        except OverflowError:
            return math.inf
    if is_null(value):
        return math.nan
    if isinstance(value, dt.datetime | dt.timedelta) and hasattr(value, "to_numpy"):
        return to_float(value.to_numpy(), column, row)  # pandas' types, which hold nanoseconds
    if isinstance(value, dt.datetime):
        return value.timestamp() if value.utcoffset() is not None else (value - _EPOCH).total_seconds()
    if isinstance(value, dt.date):
        return (value - _EPOCH.date()).total_seconds()
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        raise DataError(f"the text {value[:40]!r} is not a number; {CATEGORY_HINT}", column, row)
    raise DataError(f"a value of type {type(value).__name__} is not a number", column, row)


def checked(value: Cell, column: Name, row: int | None = None) -> float:
    """`to_float`, refusing what is too large to learn."""
    number = value if type(value) is float else to_float(value, column, row)
    if abs(number) > LIMIT:
        problem = "is not finite" if math.isinf(number) else f"is beyond ±{LIMIT:g}; rescale the column"
        raise DataError(f"{number:g} {problem}", column, row, is_invalid=True)
    return number


def checked_weight(value: Cell, row: int | None = None) -> float:
    weight = checked(value, "w", row)
    if weight < 0:
        raise DataError(f"the weight {weight:g} is negative", "w", row, is_invalid=True)
    return weight


def refuse_values(settings: str, name: object) -> None:
    """For an argument that names a column, where another library might take the column itself."""
    if not isinstance(name, Hashable) or hasattr(name, "meta"):  # the second is a polars expression
        raise StreamolsError(f"{settings} take the name of a column, not a {type(name).__name__}")


def missing_value(column: Name, row: int | None = None) -> DataError:
    return DataError("the value is missing; to skip such rows, set missing='drop'", column, row)


def _seconds(times: np.ndarray) -> np.ndarray:
    """Whole seconds apart from the fraction, so that every unit rounds as datetime.timestamp() does."""
    unit, count = np.datetime_data(times.dtype)
    per_second = _PER_SECOND.get(unit, 1)
    if count != 1 or unit not in _PER_SECOND:
        times = times.astype(f"{times.dtype.kind}8[{unit if unit in _PER_SECOND else 's'}]")
    ticks = times.view(np.int64)
    whole = ticks // per_second
    seconds = (ticks - whole * per_second) / per_second
    seconds += whole
    seconds[ticks == np.iinfo(np.int64).min] = np.nan
    return seconds


def to_numbers(array: np.ndarray, column: Name, first_row: int = 0) -> np.ndarray:
    """An array of a type that the kernels read, with NaN for what is missing; the same array if it is one."""
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):  # np.ma is slow to import
        return np.where(np.ma.getmaskarray(array), np.nan, to_numbers(array.data, column, first_row))
    if array.dtype in DTYPES:
        return array
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    if array.dtype.kind in "fiu":
        return array.astype(np.float64)
    if array.dtype.kind in "Mm":
        if array.dtype.kind == "m" and np.datetime_data(array.dtype)[0] in "YM":
            raise DataError("months and years have no fixed length in seconds", column)
        return _seconds(array)
    return np.array([to_float(value, column, row) for row, value in enumerate(array.tolist(), first_row)])


def some(items: Iterable[object], limit: int = 20) -> str:
    """The first few of a list, for a message."""
    texts = list(map(shown, items))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def shown(name: Name) -> str:
    """A name with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))
