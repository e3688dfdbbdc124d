"""Cells as numbers, truths and times: which of them a column holds, their values, and what is wrong with one."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Literal

import numpy as np
import polars as pl

from ..data.categories import enum_of, ordered_levels
from ..data.tables import Table
from ..data.times import ISO_DAY, ISO_OFFSET, LIKELY_SECONDS, UNIT_WANTED, digits_in, many_times, read_times
from ..data.values import Cell, Data, is_null
from ..errors import DataError, StreamolsError
from .source import MISSING, NUMBERS, PLAIN_NUMBER, TEXT, TIMES, Columns, ReadOptions, SourceBatch

# How a format gives its cells: all as text; as text in which 01 is 1; as JSON's values; or with stored types.
Form = Literal["delimited", "padded", "json", "typed"]
Flaws = dict[int, tuple[str | None, str]]  # by row, the column and the problem
SPELT = "delimited", "padded"
ROW = "\0row"  # the column that numbers the rows of a frame of cells
QUOTED = "\u205f"  # a rare space, which a parser puts after an NA that stood in quotes
SAMPLE_ROWS = 2000
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPREADSHEET_DAY_OF_1970 = 25569
TRUTHS, ZONED_TIMES = "truths", "zoned times"  # finer than a schema's NUMBERS and TIMES

# Numbers as people dress them: 1,234.5, $4, 12%, (3.5), 4.5 kg. Such a column is numeric and needs mending.
_CURRENCY = "$¢-¥₠-⃀"
_DRESSED = re.compile(
    rf"[-+−(]?[{_CURRENCY}]?\s?-?(\d{{1,3}}([,.'’_\s]\d{{3}})+|\d+|(?=[.,]\d))([.,]\d+)?([eE][-+]?\d+)?"
    rf"(\s?[-%){_CURRENCY}]|\s\S{{1,3}}|°[CF]?)?|[-+]?[iI]nf(inity)?"
)
_DATE = re.compile(r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[ -]\w{3,9}[ -]\d{2,4})(\b|T)")


@dataclass
class Cells:
    """A frame as its format gives it, how to read it, and what is wrong with it so far."""

    frame: pl.DataFrame
    form: Form
    options: ReadOptions
    flaws: Flaws
    most_flaws: int  # from one column
    forms: Mapping[str, Form] = field(default_factory=dict)  # of the columns that folders' names give
    labels: Mapping[str, Mapping[float, str]] = field(default_factory=dict)  # Stata's, by column and number

    def form_of(self, name: str) -> Form:
        return self.forms.get(name, self.form)

    def flag(self, is_bad: pl.Series, cells: pl.Series, problem: Callable[[Cell], str]) -> None:
        for i in is_bad.arg_true().head(self.most_flaws):
            self.flaws.setdefault(self.frame[ROW][i], (cells.name, problem(cells[i])))


def numbered(cells: pl.DataFrame, first: int = 0) -> pl.DataFrame:
    return cells.hstack([pl.Series(ROW, np.arange(first, first + cells.height, dtype=np.int64))])


@contextmanager
def cells_in(batch: SourceBatch, names: Iterable[str], options: ReadOptions) -> Iterator[Cells]:
    """Some columns of a caller's frame. The first flaw that is found in them is raised."""
    table = Table(batch.frame)
    frame = numbered(pl.DataFrame([polars_column(name, table.column(name)) for name in names]))
    yield (cells := Cells(frame, "typed", options, {}, 1))
    for row, (column, problem) in sorted(cells.flaws.items()):
        raise batch.locate(DataError(problem, column, row))


def polars_column(name: str, column: Data) -> pl.Series:
    """A caller's column, of any library."""
    if (levels := ordered_levels(column)) and isinstance(levels[0], str):
        return pl.Series(name, column).cast(pl.String).cast(enum_of(levels, True))
    has_objects = str(getattr(column, "dtype", "")) in ("object", "str")
    if has_objects or isinstance(column, list | tuple | np.ma.MaskedArray):
        # polars would cast them all to the type of the first, and take pandas' NaN for text.
        plain = (v.item() if isinstance(v, np.generic) else v for v in column)
        column = [None if v is np.ma.masked or is_null(v) or v != v else v for v in plain]
    return pl.Series(name, column, strict=False)


def _grouped(mark: str, decimal: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}({_any(mark)}\d{{3}})+([{decimal}]\d*)?$"


def _any(mark: str) -> str:
    return r"\s" if mark == " " else f"[{mark}]"


def _kind(cell: object, options: ReadOptions | None) -> str | None:
    if not isinstance(cell, str):
        if is_null(cell) or cell is np.ma.masked:
            return None
        if isinstance(cell, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
            return TIMES
        return TRUTHS if isinstance(cell, bool | np.bool_) else NUMBERS if isinstance(cell, Number) else TEXT
    if options is None:
        return TEXT
    if PLAIN_NUMBER.fullmatch(cell := cell.strip()):
        return NUMBERS
    if cell in MISSING or cell in options.na_values:
        return None
    if _DRESSED.fullmatch(cell):
        return NUMBERS
    if _DATE.match(cell):
        return ZONED_TIMES if re.search(ISO_OFFSET, cell) else TIMES
    return TRUTHS if cell.lower() in ("true", "false") else TEXT


def is_in_time_format(column: pl.Series, options: ReadOptions) -> bool:
    """Whether most of its first cells are times in the user's format. Digits may be numbers, so all must be likely."""
    if not (pattern := options.time_pattern) or column.dtype.is_nested() or column.dtype.is_temporal():
        return False
    text = as_text(column.drop_nulls().head(SAMPLE_ROWS)).cast(pl.String).str.strip_chars()
    text = text.filter(~text.is_in([*MISSING, *options.missing_texts]))
    times = read_times(text, pattern)
    if has_words(text, options):
        return 2 * times.count() >= len(text)
    is_date = digits_in(pattern) > 4  # a year alone is as good as a number, and any price could pass for one
    return is_date and 0 < len(text) == times.dt.year().is_between(1824, 2115).sum()


def as_text(cells: pl.Series) -> pl.Series:
    """The cells as text, with a whole float written without ".0". Text and categories stay as they are."""
    if isinstance(cells.dtype, pl.String | pl.Categorical | pl.Enum):
        return cells
    if cells.dtype == pl.Object:
        return pl.Series(cells.name, [None if key is None else cell_text(key) for key in cells], pl.String)
    return cells.cast(pl.String).str.strip_suffix(".0") if cells.dtype.is_float() else cells.cast(pl.String)


def cell_text(value: object) -> str:
    """A value as a table's cell would spell it."""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


def kind_of(sample: Iterable[object], options: ReadOptions | None) -> str | None:
    """What at least half of the cells that are present hold, so that one dirty cell cannot retype a column.

    Without options, text is text whatever it spells.
    """
    cells = [(cell, kind) for cell in sample if (kind := _kind(cell, options))]
    counts = Counter(kind for _, kind in cells)
    texts = [cell_text(cell) for cell, _ in cells] if options and options.time_pattern else []
    if options and texts and is_in_time_format(pl.Series(texts), options):
        return TIMES
    if 2 * (counts[NUMBERS] + counts[TRUTHS]) >= len(cells):
        return (NUMBERS if counts[NUMBERS] else TRUTHS) if cells else None
    if 2 * (counts[TIMES] + counts[ZONED_TIMES]) >= len(cells):
        return max((TIMES, ZONED_TIMES), key=counts.__getitem__)
    return TEXT


def content_in(sample: Iterable[object], options: ReadOptions | None) -> str:
    """`kind_of` in a schema's words."""
    kind = kind_of(sample, options) or "empty at the start"
    return {TRUTHS: NUMBERS, ZONED_TIMES: TIMES}.get(kind, kind)


def decimal_mark(sample: Iterable[str], options: ReadOptions, origin: str) -> str:
    """The mark that most cells have, of those that can be read in only one way."""
    cells, votes, doubtful = [cell.strip() for cell in sample if "." in cell or "," in cell], {}, {}
    for mark, other in (".,", ",."):
        with_decimals = rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other}\s]\d{{3}})+)[{mark}]\d+([eE][-+]?\d+)?"
        marked = list(filter(re.compile(with_decimals).fullmatch, cells))
        doubtful[mark] = list(filter(re.compile(_grouped(mark, other)).match, marked))
        votes[mark] = len(marked) - len(doubtful[mark])
    if options.separator == ";" and not any(votes.values()) and doubtful["."]:
        problem = f"the point in {doubtful['.'][0]!r} may mark decimals or thousands"
        raise StreamolsError(f"{origin}: {problem}; say which with `decimal='.'` or `thousands='.'`")
    return "," if votes[","] > votes["."] else "."


# In these two, a cell that is no such value becomes null.


def truths(cells: pl.Series) -> pl.Series:
    values = {"true": True, "false": False}
    return cells.str.to_lowercase().replace_strict(values, default=None, return_dtype=pl.Boolean)


def numbers(cells: pl.Series, options: ReadOptions) -> pl.Series:
    if mark := options.thousands:
        is_grouped = cells.str.contains(_grouped(mark, options.decimal_mark))
        cells = cells.str.replace_all(_any(mark), "").zip_with(is_grouped, cells)
    if options.decimal_mark == ",":  # 1.234 may mean 1234 here, so it must fail
        cells = cells.str.replace(".", "!", literal=True).str.replace(",", ".", literal=True)
    return cells.cast(pl.Float64, strict=False)


def has_words(cells: pl.Series, options: ReadOptions) -> bool:
    """Whether any cell is no number."""
    return numbers(cells.cast(pl.String), options).count() < cells.count()


def without_numbers(cells: pl.Series, options: ReadOptions) -> pl.Series:
    """Null for the numbers that the user has said mean missing."""
    if not options.na_values or not cells.dtype.is_numeric():
        return cells
    floats = cells if cells.dtype.is_float() else cells.cast(pl.Float64)
    codes = pl.Series(options.missing_numbers, dtype=floats.dtype).to_list()
    return cells.clear(len(cells)).zip_with(floats.cast(pl.Float64).is_in(codes).fill_null(False), cells)


def typed(column: pl.Series, cells: Cells, kinds: dict[str, str], is_clock: bool = False) -> pl.Series:
    """A column as numbers, truths or times. Its first cells settle which, in `kinds`; one that differs is flagged."""
    name, dtype, options = column.name, column.dtype, cells.options
    if not column.count():
        return column.cast(pl.Float64) if dtype in (pl.String, pl.Null) else column
    if dtype != pl.String:
        column = without_numbers(column, options)
        if not (dtype.is_temporal() or dtype.is_numeric() or dtype == pl.Boolean):
            return column  # such as categories, which are the model's to take or refuse
        times = ZONED_TIMES if getattr(dtype, "time_zone", None) and not options.time_pattern else TIMES
        held = times if dtype.is_temporal() else TRUTHS if dtype == pl.Boolean else NUMBERS
        if name not in kinds and is_in_time_format(column, options):
            kinds[name] = TIMES
        if held == kinds.setdefault(name, held) or {held, kinds[name]} == {NUMBERS, TRUTHS}:
            return column
        column = as_text(column)
    text = column.str.strip_chars()
    text = text.set(text.is_in([*MISSING, *options.missing_texts]).fill_null(False), None)
    kind = kinds.get(name) or kind_of(text.drop_nulls().head(SAMPLE_ROWS), options)
    if kind is None or kind == TEXT:
        kind = TIMES if is_clock and kind else NUMBERS
    else:
        kinds[name] = kind
    if kind in (TIMES, ZONED_TIMES):
        values = read_times(text, options.time_pattern, kind == ZONED_TIMES)
    elif kind != TRUTHS or (values := truths(text)).count() < text.count():
        values = numbers(text, options)
        # JSON's true is no slip of the hand, but one among a table's numbers may be.
        if values.count() < text.count() and (cells.form_of(name) == "json" or kind == TRUTHS):
            values = values.fill_null(truths(text).cast(pl.Float64))
    if values.count() < text.count():
        cells.flag(values.is_null() & text.is_not_null(), text, lambda c: complaint(c, kind, options))
    return without_numbers(values, options)


def seconds(times: pl.Series, cells: Cells) -> pl.Series:
    """Numbers in the unit of the time format, as seconds since 1970."""
    counts, unit = times.cast(pl.Float64).fill_nan(None), cells.options.time_format
    if unit == "days":  # a fraction of a day is good to the millisecond, no finer
        return ((counts - _SPREADSHEET_DAY_OF_1970) * 86_400).round(3)
    if unit is None:
        cells.flag(~counts.is_between(*LIKELY_SECONDS), counts, lambda t: f"{t:.15g} {UNIT_WANTED}")
    return counts / _PER_SECOND.get(unit or "s", 1.0)


def clock(times: pl.Series, cells: Cells) -> pl.Series:
    """A column of times for a model, with numbers as `seconds`.

    A model would doubt bare numbers before 1973, so those go to it as datetimes.
    """
    if not times.dtype.is_numeric():
        return times
    if ((times := seconds(times, cells)) < LIKELY_SECONDS[0]).any():
        with suppress(DataError):  # a time that is missing or out of range is the model's to drop or refuse
            return pl.Series(times.name, many_times(times.to_numpy(), len(times)).nanoseconds.view("M8[ns]"))
    return times


def with_times(
    batch: SourceBatch, columns: Columns, spelt: Collection[str], options: ReadOptions
) -> SourceBatch:
    """A caller's frame, with its column of times and those `spelt` in the time format read as a file's would be."""
    table, names = Table(batch.frame), [name for name in columns if columns[name] == "time" or name in spelt]
    frame = {name: table.column(name) for name in columns}
    with cells_in(batch, names, options) as cells:
        for name in names:
            times = typed(cells.frame[name], cells, {name: TIMES} if options.time_pattern else {}, True)
            frame[name] = clock(times, cells) if columns[name] == "time" else times
    return replace(batch, frame=frame)


def complaint(cell: str, kind: str, options: ReadOptions) -> str:
    """Why a cell is not of its column's kind, and the option that mends it."""
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if_missing = f"if it means missing, use `na_values={[cell[:40]]!r}`"
    if kind in (TIMES, ZONED_TIMES):
        if not any(map(str.isdigit, cell)):
            return f"{shown} is no time; {if_missing}"
        if options.time_pattern:
            return f"{shown} is not a time in the format {options.time_pattern!r}"
        if PLAIN_NUMBER.fullmatch(cell):
            return f"{shown} is a number, but the column has had times"
        if re.match(ISO_DAY, cell) and bool(re.search(ISO_OFFSET, cell)) != (kind == ZONED_TIMES):
            return f"{shown} mixes times that have an offset from UTC with times that have none"
        return f"{shown} is not an ISO 8601 time; give its format, as in `time_format='%d/%m/%Y'`"
    if _DATE.match(cell):
        return f"{shown} is a time, but the column has had numbers"
    for mark, decimal in ((",", "."), (".", ","), (" ", options.decimal_mark), ("'", options.decimal_mark)):
        if re.match(_grouped(mark, decimal), cell):
            also = f", or `decimal={mark!r}` for decimals" if re.fullmatch(r"-?\d+[.,]\d+", cell) else ""
            return f"{shown} is not a plain number; use `thousands={mark!r}` if that marks thousands{also}"
    if other := re.fullmatch(r"[-+]?\d*([.,])\d+", cell, re.ASCII):
        return f"{shown} has another decimal mark than {options.decimal_mark!r}; see `decimal={other[1]!r}`"
    if any(character.isdigit() for character in cell) and not cell.startswith("#"):  # not #DIV/0!
        return f"{shown} is not a plain number; mend the cell, or leave the column out"
    return f"{shown} is not a number; {if_missing}"
