"""Reading times: from text, and as whole nanoseconds since the Unix epoch, so that a window's edge is exact."""

import datetime as dt
import math
import numbers
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from ..errors import DataError, StreamolsError
from .durations import NOT_A_DURATION, parse_duration
from .tables import library_of, to_series
from .values import Cell, Data, Name, is_null, to_float, to_numbers

TIME = "t"  # what errors and counts call the column of times
NAIVE, AWARE = "naive", "aware"
Zone = str | None  # None for plain seconds, which go with either
FARTHEST = 2**62  # 146 years, so that no difference of two times overflows
_NANO = 10**9
DAY = 86_400 * _NANO
MONTH = 31 * DAY  # on the scale of `month_time`
_FARTHEST_SECOND = FARTHEST // _NANO
_COARSE = 2.0**22  # seconds; from here on a float64 is too coarse for nanoseconds
_EPOCHS = {NAIVE: dt.datetime(1970, 1, 1), AWARE: dt.datetime(1970, 1, 1, tzinfo=dt.UTC)}
_MICROSECOND = dt.timedelta(microseconds=1)
_OUT_OF_RANGE = "the time is not between the years 1824 and 2115; a number must be seconds since 1970"
LIKELY_SECONDS = 1e8, 1e11  # from 1973, which is above 99991231, to 5138, which is 1973 in milliseconds
UNIT_WANTED = (
    "is no likely time in seconds since 1970; give its unit: `time_format='s'`, `time_format='ms'`, "
    "us, ns, days or a format such as '%Y%m%d'"
)
ISO_DAY = "^[0-9]{4}-[0-9]{2}-[0-9]{2}"  # polars is slow to compile \d, which has every script's digits
ISO_OFFSET = r"(:\d\d(?:\.\d+)?)\s?(?:Z|[-+]\d\d(?::?\d\d)?)$"  # the group is the end of the clock's time
_ISO_FORMATS = [f"%Y-%m-%d{gap}{clock}" for clock in ("%H:%M:%S%.f", "%H:%M") for gap in "T "]
_ISO_SHAPE = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d:\d\d(?:\.(\d{3}|\d{6}))?)?")
_PLAIN_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[-+]\d\d:\d\d)?)?", re.ASCII)


class Times(NamedTuple):
    nanoseconds: np.ndarray
    zone: Zone


def common_zone(a: Zone, b: Zone, row: int | None = None) -> Zone:
    if a and b and a != b:
        raise DataError("times with a time zone and times without one cannot be mixed", TIME, row)
    return a or b


def out_of_order(what: str, row: int | None) -> DataError:
    """Not an invalid row: the wrong time may be the one before, and then every later row would be skipped."""
    problem = f"the time is earlier than that of its key's last row, but {what} needs the rows in order"
    return DataError(problem, TIME, row)


def refuse_dates_as_digits(nanoseconds: np.ndarray, column: Name) -> None:
    """Refuse bare numbers before 1973, such as 19000 or 20240801: a month of such days would pass in half a minute."""
    if len(nanoseconds) and (first := nanoseconds[0] / _NANO) < LIKELY_SECONDS[0]:
        raise DataError(f"{first:.15g} {UNIT_WANTED}. To a model itself, give the times as datetimes", column)


def digits_in(pattern: str) -> int:
    """The length of a time in a format that has only digits, such as %Y%m%d; for any other, 0."""
    return len(_EPOCHS[NAIVE].strftime(pattern)) if re.fullmatch(r"(%[YymdjHMS])+", pattern) else 0


def read_times(cells: Data, pattern: str | None = None, zoned: bool | None = None) -> Data:
    """A polars series of text as datetimes, with null for a cell that is no such time.

    The text is in the strftime `pattern`, or else ISO 8601, as a workbook's dates are. Either every cell has an offset
    from UTC, and the result is in UTC, or none has; the pattern says which, or `zoned`, or else the first cell.
    """
    import polars as pl

    # Formats are spelt out because polars' own inference would guess at 01/02/2024.
    if pattern:
        formats = [pattern]
        if width := digits_in(pattern):  # as a number, 01022025 has lost its zero
            cells = cells.str.replace(rf"^[0-9]{{{width - 1}}}$", "0$0")
    else:
        cells = cells.set(~cells.str.contains(ISO_DAY).fill_null(True), None)
        first = str(cells.drop_nulls().first())
        zoned = bool(re.search(ISO_OFFSET, first)) if zoned is None else zoned
        formats = [f"{form}%#z" for form in _ISO_FORMATS] if zoned else [*_ISO_FORMATS, "%Y-%m-%d"]
        if not zoned and (shape := _ISO_SHAPE.fullmatch(first)):
            # polars is several times quicker with a format of fixed width.
            clock = f"{shape[1]}%H:%M:%S" + (f".%{len(shape[2])}f" if shape[2] else "") if shape[1] else ""
            formats.insert(0, f"%Y-%m-%d{clock}")
    try:
        values = cells.str.to_datetime(formats[0], time_unit="us", strict=False, cache=False)
        for form in formats[1:]:
            if values.null_count() > cells.null_count():
                values = values.fill_null(cells.str.to_datetime(form, time_unit="us", strict=False))
    except pl.exceptions.PolarsError as error:
        raise StreamolsError(f"the time format {formats[0]!r} cannot be used: {error}") from None
    if pattern and re.search("%[-_0]?[YGFvc+]", pattern):  # a year of four digits; polars takes 25 for 0025
        values = values.set((values.dt.year() < 1000).fill_null(False), None)
    # Where the day comes before the month, ISO text cannot be told from a slip.
    if pattern and values.count() < cells.count() and not pattern.startswith("%Y-%d"):
        values = values.fill_null(read_times(cells, zoned=bool(values.dtype.time_zone)))
    return values


def read_time(text: str) -> dt.datetime | None:
    """`read_times` for one cell. Python reads the plainest spellings alike, and a hundred times as fast."""
    if _PLAIN_ISO.fullmatch(text):
        with suppress(ValueError):
            return dt.datetime.fromisoformat(text)
    import polars as pl

    return read_times(pl.Series([text.strip()]))[0]


def time_order(keys: Sequence[Cell], time_format: str | None, column: Name) -> np.ndarray:
    """The indices that sort the distinct keys of a column of times by value.

    Text is read as times, or else as numbers. Failing both, periods such as 2001-03 or 2001Q1 sort as they are
    spelt, if they start with the year and differ only in their digits.
    """
    values = list(keys)
    pattern = time_format if "%" in (time_format or "") else None
    if keys and all(isinstance(key, str) or (pattern and type(key) is int) for key in keys):
        import polars as pl

        text = pl.Series(list(map(str, keys)), dtype=pl.String)
        if not (times := read_times(text, pattern)).has_nulls():
            values = times.to_physical().to_list()
        elif pattern:
            raise DataError(
                f"{text[times.is_null().arg_max()]!r} is not a time in the format {pattern!r}", column
            )
        elif not (numbers := text.cast(pl.Float64, strict=False)).has_nulls():
            values = numbers.to_list()
        elif text.str.replace_all(r"\d", "0").n_unique() > 1 or not text.str.contains(r"^\d{4}\D").all():
            values = []
    with suppress(TypeError):  # as between dates and numbers
        if len(set(values)) == len(keys):
            return np.array(sorted(range(len(keys)), key=values.__getitem__), np.intp)
    raise DataError(
        "its order in time is unclear; give each time in one way, as a number, a date, or digits of fixed width that "
        "start with the year, such as '2001-03'; or give the format, as in `time_format='%d/%m/%Y'`",
        column,
    )


def duration(value: Cell, setting: str, least: int = 1) -> dt.timedelta | None:
    """A setting as a plain timedelta, or None if it is not a length of time. `least` is in microseconds."""
    if isinstance(value, str):
        if (length := parse_duration(value)) is None:
            raise StreamolsError(f"{setting}={value!r} {NOT_A_DURATION}")
        value = length
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item() if np.datetime_data(value.dtype)[0] not in "YM" else None
    elif not isinstance(value, dt.timedelta):
        return None
    if not isinstance(value, dt.timedelta) or not least <= value // _MICROSECOND < FARTHEST // 1000:
        raise StreamolsError(f"{setting} must be a fixed time from a microsecond to 146 years")
    return value // _MICROSECOND * _MICROSECOND


def nanoseconds_in(length: dt.timedelta) -> int:
    return length // _MICROSECOND * 1000


def _bad_time(problem: str, row: int | None) -> DataError:
    return DataError(problem, TIME, row, is_invalid=True)


def one_time(t: Cell, row: int | None = None) -> tuple[int, Zone]:
    if type(t) in (float, int) and abs(t) < _FARTHEST_SECOND:
        return round(t * 1e9) if abs(t) < _COARSE else round(t * 1e6) * 1000, None
    zone: Zone = None
    if is_null(t) or (isinstance(t, float) and math.isnan(t)):
        raise _bad_time("the time is missing, and a model that counts time needs one for every row", row)
    if isinstance(text := t, str) and (t := read_time(text)) is None:
        raise _bad_time(f"{text!r:.40} is not an ISO 8601 time, such as '2026-01-31T09:30'", row)
    if isinstance(t, dt.datetime):
        zone = NAIVE if t.utcoffset() is None else AWARE
        stamp = getattr(t, "value", None) if 1800 < t.year < 2200 else FARTHEST  # pandas holds nanoseconds
        stamp = nanoseconds_in(t - _EPOCHS[zone]) if stamp is None else stamp
    elif isinstance(t, np.datetime64):
        return int(_from_array(np.array([t]), row).nanoseconds[0]), NAIVE
    elif isinstance(t, dt.date):
        stamp, zone = nanoseconds_in(t - _EPOCHS[NAIVE].date()), NAIVE
    elif isinstance(t, float | int | numbers.Real) and not isinstance(t, bool | np.timedelta64):
        if not abs(seconds := to_float(t, TIME)) < _FARTHEST_SECOND:
            raise _bad_time(_OUT_OF_RANGE, row)
        return one_time(seconds, row)
    else:
        raise _bad_time(f"{t!r:.40} is neither a datetime nor a number of seconds", row)
    if abs(stamp) >= FARTHEST:
        raise _bad_time(_OUT_OF_RANGE, row)
    return stamp, zone


def _from_array(array: np.ndarray, first_row: int | None = 0) -> Times:
    """`one_time` for an array of datetimes or of seconds."""
    dated = array.dtype.kind == "M"
    if len(array):
        plain = array.view(np.int64) if dated else array  # far quicker, and NaT is the least integer
        ends = np.array([plain.min(), plain.max()]).view(array.dtype)
        if not (np.abs(to_numbers(ends, TIME) * 1.0) < _FARTHEST_SECOND).all():
            row = int(np.argmin(np.abs(seconds := to_numbers(array, TIME) * 1.0) < _FARTHEST_SECOND))
            one_time(float(seconds[row]), None if first_row is None else first_row + row)
    if dated:
        nanoseconds = array.astype("M8[ns]", copy=False).view(np.int64)
        return Times(np.require(nanoseconds, requirements=["C", "W"]), NAIVE)
    if array.dtype.kind != "f":
        return Times(array.astype(np.int64) * _NANO, None)
    fine = np.abs(array := array.astype(np.float64, copy=False)) < _COARSE
    return Times(np.rint(array * np.where(fine, 1e9, 1e6)).astype(np.int64) * np.where(fine, 1, 1000), None)


def month_time(t: Cell, row: int | None = None) -> tuple[int, Zone]:
    """`one_time` by the clocks of its own zone, on a scale where every month has 31 days and so one length."""
    t = read_time(t) or t if isinstance(t, str) else t
    stamp, zone = one_time(t, row)
    stamp += nanoseconds_in(t.utcoffset()) if zone == AWARE else 0
    day = _EPOCHS[NAIVE] + dt.timedelta(stamp // DAY)
    stamp = ((day.year - 1970) * 12 + day.month - 1) * MONTH + (day.day - 1) * DAY + stamp % DAY
    if abs(stamp) >= FARTHEST:
        raise _bad_time("with a window in months, the time must be between the years 1827 and 2112", row)
    return stamp, zone


def _month_times(array: np.ndarray) -> Times:
    stamps, zone = _from_array(array)
    months = stamps.view("M8[ns]").astype("M8[M]")
    stamps = stamps - months.astype("M8[ns]").view(np.int64) + months.view(np.int64) * MONTH
    for row in np.flatnonzero(np.abs(stamps) >= FARTHEST)[:1].tolist():
        month_time(array[row], row)
    return Times(stamps, zone)


def from_month_times(stamps: np.ndarray) -> np.ndarray:
    """Back to ordinary nanoseconds, by the clocks of the times' own zone. The earliest integer is no time."""
    starts = (stamps // MONTH).view("M8[M]").astype("M8[ns]").view(np.int64)
    return np.where(stamps > -FARTHEST, starts + stamps % MONTH, stamps)


def many_times(t: Data, length: int, by_month: bool = False) -> Times:
    """The times of a batch: a series, an index, an array or a list, or one time for all its rows.

    With `by_month` they are on the scale of `month_time`.
    """
    t = t[()] if isinstance(t, np.ndarray) and not t.ndim else t
    read_one, read_array = (month_time, _month_times) if by_month else (one_time, _from_array)
    if t is None or isinstance(t, str) or not hasattr(t, "__len__"):
        stamp, zone = read_one(t)
        return Times(np.full(length, stamp), zone)
    if len(t) != length:
        raise DataError(f"it has {len(t)} rows, but X has {length}", TIME, min(len(t), length))
    if library_of(t) in ("pandas", "polars", "pyarrow"):
        series = to_series(t)
        if series.dtype == nw.Datetime and series.dtype.time_zone:
            series = series if by_month else series.dt.convert_time_zone("UTC")
            return read_array(series.dt.replace_time_zone(None).to_numpy())._replace(zone=AWARE)
        t = series.to_numpy()
    if isinstance(t, np.ndarray) and t.ndim == 1 and t.dtype.kind in "Mfiu" and not np.ma.is_masked(t):
        return read_array(t)
    stamps, zone = np.empty(length, np.int64), None
    for row, value in enumerate(t):
        stamps[row], row_zone = read_one(value, row)
        zone = common_zone(zone, row_zone, row)
    return Times(stamps, zone)


def as_times(nanoseconds: np.ndarray, zone: Zone) -> np.ndarray:
    """Times as they came, in UTC if they had a zone: seconds, or datetimes. The earliest integer is no time."""
    if zone is None:
        return np.where(nanoseconds > -FARTHEST, nanoseconds // _NANO + nanoseconds % _NANO / _NANO, np.nan)
    return np.where(nanoseconds > -FARTHEST, nanoseconds.view("M8[ns]"), np.datetime64("NaT", "ns"))
