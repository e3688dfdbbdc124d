"""The one place where a cell gets its type, whether it comes from a file, a pipe or a topic."""

import numpy as np
import polars as pl

from . import spellings
from .key_cells import Form, KeyReader, as_text, without_numbers
from .read_options import MISSING, ReadOptions
from .row_filter import Where
from .source import NUMBERS, TEXT, TIMES, Columns
from .spellings import SAMPLE_ROWS, TRUTHS, ZONED_TIMES

KINDS = "streamols.columns"  # the note that holds a decoder's `kinds`
ROW = "\0row"  # the column that numbers the rows of a frame of cells
Flaws = dict[int, tuple[str | None, str]]  # by row, the column and the problem

UNIT_WANTED = "is no likely time in seconds since 1970"
_LIKELY_SECONDS = 1e8, 1e11  # from 1973, which is above 99991231, to 5138, which is 1973 in milliseconds
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPREADSHEET_DAY_OF_1970 = 25569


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

    def values(
        self, cells: pl.DataFrame, form: Form, options: ReadOptions, flaws: Flaws, most_flaws: int
    ) -> pl.DataFrame:
        """The rows that are wanted, with numbers and times typed. Each column adds its first bad cells to `flaws`."""
        typed = self.wanted(cells, form, options, flaws, most_flaws).to_dict()
        for name, role in self.columns.items():
            if role == "label":
                continue
            if role == "copy":
                typed[name] = _copied(typed[name], options)
                continue
            typed[name], text = _typed(typed[name], self.kinds, role == "time", form, options)
            kind = self.kinds.get(name, TIMES if role == "time" else NUMBERS)
            _add_flaws(typed[name], text, typed[ROW], kind, options, flaws, most_flaws)
            if role == "time" and typed[name].dtype.is_numeric():
                typed[name] = _seconds(typed[name], typed[ROW], options, flaws, most_flaws)
        return pl.DataFrame(typed)

    def keys(self, cells: pl.DataFrame, form: Form, options: ReadOptions) -> pl.DataFrame:
        """The frame with its keys typed. This comes last, so that rows which are left out have no say."""
        typed = [key.read(cells[key.name], form, options) for key in self._keys]
        return cells.with_columns(typed) if typed else cells

    def wanted(
        self, cells: pl.DataFrame, form: Form, options: ReadOptions, flaws: Flaws, most_flaws: int
    ) -> pl.DataFrame:
        """The cells of the rows for which `where` holds."""
        if self.where is None:
            return cells
        values, kinds = [], self._compared_kinds
        for name in self.where.columns:
            column = as_text(cells[name]) if cells[name].dtype == pl.Object else cells[name]
            if column.dtype == pl.String and name not in kinds:
                kind = spellings.kind_of(column.head(SAMPLE_ROWS), options)
                is_stored_text = form != "delimited" and self.columns[name] in ("label", "copy")
                if name in options.text or kind == TEXT or (is_stored_text and kind in (NUMBERS, TRUTHS)):
                    kinds[name] = TEXT
            if kinds.get(name) == TEXT:
                column = as_text(column).cast(pl.String)
                if form != "typed":
                    column = column.str.strip_chars().str.normalize("NFC").replace("", None)
            else:
                if (
                    column.dtype == pl.String
                    and (whole := column.cast(pl.Int64, strict=False)).count() == column.count()
                ):
                    column = whole  # a float would take an identifier for its neighbours
                column, text = _typed(column, kinds, False, form, options)
                _add_flaws(column, text, cells[ROW], kinds.get(name, NUMBERS), options, flaws, most_flaws)
            values.append(
                column
                if column.count()
                else pl.Series(name, dtype=pl.Null).extend_constant(None, len(column))
            )
        return cells.filter(self.where.holds(pl.DataFrame(values)))


def _typed(
    cells: pl.Series, kinds: dict[str, str], is_clock: bool, form: Form, options: ReadOptions
) -> tuple[pl.Series, pl.Series | None]:
    """The values, and the text that they were read from, if any."""
    name, dtype = cells.name, cells.dtype
    if cells.null_count() == len(cells):
        return cells.cast(pl.Float64) if dtype in (pl.String, pl.Null) else cells, None
    if dtype != pl.String:
        cells = without_numbers(cells, options)
        is_time = dtype.is_temporal()
        if not (is_time or dtype.is_numeric() or dtype == pl.Boolean):
            return cells, None  # such as categories, which are the model's to take or refuse
        zoned = ZONED_TIMES if getattr(dtype, "time_zone", None) else TIMES
        if is_time == (
            kinds.setdefault(name, zoned if is_time else TRUTHS if dtype == pl.Boolean else NUMBERS)
            in (TIMES, ZONED_TIMES)
        ):
            return cells, None
        cells = cells.cast(pl.String).str.strip_suffix(".0")
    text = cells.str.strip_chars()
    text = text.set(text.is_in([*MISSING, *options.missing_texts]).fill_null(False), None)
    kind = kinds.get(name) or spellings.kind_of(text.drop_nulls().head(SAMPLE_ROWS), options)
    if kind not in (None, TEXT):
        kinds[name] = kind
    if kind in (TIMES, ZONED_TIMES) or (kind == TEXT and is_clock):
        return spellings.times(text, kind == ZONED_TIMES, options), text
    if kind == TRUTHS and (values := spellings.truths(text)).null_count() == text.null_count():
        return values, None
    values = spellings.numbers(text, options)
    # JSON's true is no slip of the hand, but one among a table's numbers may be.
    if values.null_count() > text.null_count() and (form == "json" or kind == TRUTHS):
        values = values.fill_null(spellings.truths(text).cast(pl.Float64))
    if options.na_values:
        text = text.set(values.is_in(options.missing_numbers).fill_null(False), None)
    return without_numbers(values, options), text


def _add_flaws(
    values: pl.Series,
    text: pl.Series | None,
    rows: pl.Series,
    kind: str,
    options: ReadOptions,
    flaws: Flaws,
    most: int,
) -> None:
    if text is not None and values.null_count() > text.null_count():
        for i in (values.is_null() & text.is_not_null()).arg_true().head(most):
            flaws.setdefault(rows[i], (values.name, spellings.complaint(text[i], kind, options)))


def _copied(cells: pl.Series, options: ReadOptions) -> pl.Series:
    if cells.dtype == pl.String and options.decimal_mark == ",":
        return cells.str.replace(r"^([-+]?\d+),(\d+)$", "$1.$2")
    return cells


def _seconds(times: pl.Series, rows: pl.Series, options: ReadOptions, flaws: Flaws, most: int) -> pl.Series:
    seconds = times.cast(pl.Float64).fill_nan(None)
    if options.time_format == "days":  # a fraction of a day is good to the millisecond, no finer
        return ((seconds - _SPREADSHEET_DAY_OF_1970) * 86_400).round(3)
    if options.time_format:
        return seconds / _PER_SECOND[options.time_format]
    for i in (~seconds.is_between(*_LIKELY_SECONDS)).arg_true().head(most):
        advice = (
            "give its unit: `time_format='s'`, `time_format='ms'`, us, ns, days or a format like '%Y%m%d'"
        )
        flaws.setdefault(rows[i], (times.name, f"{seconds[i]:.15g} {UNIT_WANTED}; {advice}"))
    return seconds
