"""The one place where a cell gets its type, whether it comes from a file, a pipe or a topic."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from ..inputs.values import Cell
from . import spellings
from .key_cells import Form, KeyReader, as_text, without_numbers
from .read_options import MISSING, ReadOptions
from .row_filter import Where
from .source import NUMBERS, TEXT, TIMES, Columns
from .spellings import SAMPLE_ROWS, TRUTHS, ZONED_TIMES

KINDS = "streamols.columns"  # the note that holds a decoder's `kinds`
ROW = "\0row"  # the column that numbers the rows of a frame of cells
Flaws = dict[int, tuple[str | None, str]]  # by row, the column and the problem

UNIT_WANTED = (
    "is no likely time in seconds since 1970; give its unit: `time_format='s'`, `time_format='ms'`, "
    "us, ns, days or a format such as '%Y%m%d'"
)
_LIKELY_SECONDS = 1e8, 1e11  # from 1973, which is above 99991231, to 5138, which is 1973 in milliseconds
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPREADSHEET_DAY_OF_1970 = 25569


@dataclass
class Cells:
    """A frame as its format gives it, how to read it, and what is wrong with it so far."""

    frame: pl.DataFrame
    form: Form
    options: ReadOptions
    flaws: Flaws
    most_flaws: int  # from one column

    def flag(self, is_bad: pl.Series, cells: pl.Series, problem: Callable[[Cell], str]) -> None:
        for i in is_bad.arg_true().head(self.most_flaws):
            self.flaws.setdefault(self.frame[ROW][i], (cells.name, problem(cells[i])))


def numbered(cells: pl.DataFrame, first: int = 0) -> pl.DataFrame:
    return cells.hstack([pl.Series(ROW, np.arange(first, first + cells.height, dtype=np.int64))])


class Decoder:
    """A column's first cells settle its kind. `kinds` holds those settled so far, and is JSON-able.

    `retypable` are the keys that may yet turn out to be text, since the source can start again.
    """

    def __init__(
        self, columns: Columns, options: ReadOptions, kinds: dict[str, str], retypable: bool = False
    ) -> None:
        self.where = None if options.where is None else Where(options.where)
        compared: Columns = dict.fromkeys(self.where.columns if self.where else (), "copy")
        self.columns, self.kinds, self._compared_kinds = {**compared, **columns}, kinds, dict[str, str]()
        self._keys = [
            KeyReader(name, kinds, name in options.text, retypable and name not in kinds)
            for name, role in columns.items()
            if role == "label"
        ]
        if options.time_pattern:
            kinds |= {name: TIMES for name, role in columns.items() if role == "time"}

    def likely_numbers(self) -> list[str]:
        """The columns that a parser should try to read straight to floats."""
        values = (name for name, role in self.columns.items() if role not in ("label", "copy"))
        return [name for name in values if self.kinds.get(name, NUMBERS) == NUMBERS]

    def values(self, cells: Cells) -> pl.DataFrame:
        """The rows that are wanted, with their numbers and times typed."""
        cells.frame = self.wanted(cells)
        typed = cells.frame.to_dict()
        for name, role in self.columns.items():
            if role == "copy" and typed[name].dtype == pl.String and cells.options.decimal_mark == ",":
                typed[name] = typed[name].str.replace(r"^([-+]?\d+),(\d+)$", "$1.$2")
            elif role not in ("label", "copy"):
                typed[name] = _typed(typed[name], cells, self.kinds, role == "time")
            if role == "time" and typed[name].dtype.is_numeric():
                typed[name] = _seconds(typed[name], cells)
        return pl.DataFrame(typed)

    def keys(self, cells: Cells) -> pl.DataFrame:
        """The frame with its keys typed. This comes last, so that rows which are left out have no say."""
        typed = [key.read(cells.frame[key.name], cells.form, cells.options) for key in self._keys]
        return cells.frame.with_columns(typed) if typed else cells.frame

    def wanted(self, cells: Cells) -> pl.DataFrame:
        """The cells of the rows for which `where` holds."""
        if self.where is None:
            return cells.frame
        values = [self._compared(cells.frame[name], cells) for name in self.where.columns]
        # A column of nothing has no type yet, and compares with any.
        values = [v if v.count() else pl.Series(v.name, [None] * len(v)) for v in values]
        return cells.frame.filter(self.where.holds(pl.DataFrame(values)))

    def _compared(self, column: pl.Series, cells: Cells) -> pl.Series:
        name, kinds = column.name, self._compared_kinds
        column = as_text(column) if column.dtype == pl.Object else column
        if column.dtype == pl.String and name not in kinds:
            kind = spellings.kind_of(column.head(SAMPLE_ROWS), cells.options)
            is_stored_text = cells.form != "delimited" and self.columns[name] in ("label", "copy")
            if name in cells.options.text or kind == TEXT or (is_stored_text and kind in (NUMBERS, TRUTHS)):
                kinds[name] = TEXT
        if kinds.get(name) == TEXT or name in cells.options.text:
            text = as_text(column).cast(pl.String)
            return (
                text
                if cells.form == "typed"
                else text.str.strip_chars().str.normalize("NFC").replace("", None)
            )
        # A float would take a long identifier for its neighbours.
        whole = column.cast(pl.Int64, strict=False) if column.dtype == pl.String else column
        return _typed(whole if whole.count() == column.count() else column, cells, kinds, False)


def _typed(column: pl.Series, cells: Cells, kinds: dict[str, str], is_clock: bool) -> pl.Series:
    name, dtype, options = column.name, column.dtype, cells.options
    if not column.count():
        return column.cast(pl.Float64) if dtype in (pl.String, pl.Null) else column
    if dtype != pl.String:
        column = without_numbers(column, options)
        if not (dtype.is_temporal() or dtype.is_numeric() or dtype == pl.Boolean):
            return column  # such as categories, which are the model's to take or refuse
        times = ZONED_TIMES if getattr(dtype, "time_zone", None) and not options.time_pattern else TIMES
        held = times if dtype.is_temporal() else TRUTHS if dtype == pl.Boolean else NUMBERS
        if held == kinds.setdefault(name, held) or {held, kinds[name]} == {NUMBERS, TRUTHS}:
            return column
        column = column.cast(pl.String).str.strip_suffix(".0")
    text = column.str.strip_chars()
    text = text.set(text.is_in([*MISSING, *options.missing_texts]).fill_null(False), None)
    kind = kinds.get(name) or spellings.kind_of(text.drop_nulls().head(SAMPLE_ROWS), options)
    if kind is None or kind == TEXT:
        kind = TIMES if is_clock and kind else NUMBERS
    else:
        kinds[name] = kind
    if kind in (TIMES, ZONED_TIMES):
        values = spellings.times(text, kind == ZONED_TIMES, options)
    elif kind != TRUTHS or (values := spellings.truths(text)).count() < text.count():
        values = spellings.numbers(text, options)
        # JSON's true is no slip of the hand, but one among a table's numbers may be.
        if values.count() < text.count() and (cells.form == "json" or kind == TRUTHS):
            values = values.fill_null(spellings.truths(text).cast(pl.Float64))
    if values.count() < text.count():
        cells.flag(
            values.is_null() & text.is_not_null(), text, lambda c: spellings.complaint(c, kind, options)
        )
    return without_numbers(values, options)


def _seconds(times: pl.Series, cells: Cells) -> pl.Series:
    seconds, unit = times.cast(pl.Float64).fill_nan(None), cells.options.time_format
    if unit == "days":  # a fraction of a day is good to the millisecond, no finer
        return ((seconds - _SPREADSHEET_DAY_OF_1970) * 86_400).round(3)
    if unit is None:
        cells.flag(~seconds.is_between(*_LIKELY_SECONDS), seconds, lambda t: f"{t:.15g} {UNIT_WANTED}")
    return seconds / _PER_SECOND.get(unit or "s", 1.0)
