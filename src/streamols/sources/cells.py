"""Cells of text as numbers, times and labels: what a column holds, and what is wrong with a cell."""

import re
from dataclasses import replace

import narwhals.stable.v2 as nw
import polars as pl

from ..errors import StreamolsError
from . import contents
from .batch import Role
from .options import ReadOptions

NUMBER, INTEGER, TRUTH, TEXT = pl.Float64(), pl.Int64(), pl.Boolean(), pl.String()
LOCAL_TIME, UTC_TIME = pl.Datetime("us"), pl.Datetime("us", "UTC")

# Numbers as people dress them: 1,234.5, $4, 12%, (3.5), 4.5 kg. Such a column is numeric and needs mending.
_DRESSED = r"^[-+−(]?\p{Sc}?\s?-?(\d{1,3}([,.'\s]\d{3})+|\d+)([.,]\d+)?(\s?[%\p{Sc})]|\s\S{1,3}|°[CF]?)?$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(MARK\d{3})+(DECIMAL\d*)?$"
_WITH_DECIMALS = r"^[-+]?(\d*|[1-9]\d{0,2}(OTHER\d{3})+)MARK\d+([eE][-+]?\d+)?$"
_ISO_DAY = r"^\d{4}-\d\d-\d\d"
_ISO_OFFSET = r":\d\d(\.\d+)?\s?(Z|[-+]\d\d(:?\d\d)?)$"
_ISO_FORMATS = [f"%Y-%m-%d{gap}{clock}" for clock in ("%H:%M:%S%.f", "%H:%M") for gap in "T "]
_DATE = r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[ -]\w{3,9}[ -]\d{2,4})(\b|T)"


def all_present(frame: pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    """The frame with its text stripped of surrounding space, and null where it means missing."""
    text = pl.col(TEXT).str.strip_chars()
    return frame.with_columns(pl.when(~text.is_in(options.missing)).then(text))


def present(cells: pl.Series, options: ReadOptions) -> pl.Series:
    return all_present(cells.to_frame(), options).to_series()


def labels(cells: pl.Series, options: ReadOptions) -> pl.Series:
    """Text in one spelling, so that a stray space or a separately stored accent makes no new level."""
    distinct = cells.unique().drop_nulls()
    clean = present(distinct, options).str.normalize("NFC")
    return cells if clean.equals(distinct) else cells.replace(distinct, clean)


def convert(cells: pl.Series, dtype: pl.DataType, options: ReadOptions) -> pl.Series:
    """`present` cells as `dtype`. A cell that is no such value becomes null."""
    if dtype == TEXT:
        return cells.str.normalize("NFC")
    if dtype == TRUTH:
        truths = {"true": True, "false": False}
        return cells.str.to_lowercase().replace_strict(truths, default=None, return_dtype=TRUTH)
    if dtype == INTEGER:
        return cells.str.replace(r"[.,]0$", "").cast(INTEGER, strict=False)
    return _numbers(cells, options) if dtype == NUMBER else _times(cells, dtype, options)


def _numbers(cells: pl.Series, options: ReadOptions) -> pl.Series:
    if options.thousands:
        mark = r"\s" if options.thousands == " " else f"[{options.thousands}]"
        grouped = cells.str.contains(_grouped(mark, options.decimal_mark))
        cells = cells.str.replace_all(mark, "").zip_with(grouped, cells)
    if options.decimal_mark == ",":
        # 1.234 may mean 1234 here, so it must fail.
        cells = cells.str.replace(".", "!", literal=True).str.replace(",", ".", literal=True)
    return cells.cast(NUMBER, strict=False)


def _times(cells: pl.Series, dtype: pl.DataType, options: ReadOptions) -> pl.Series:
    # Formats are spelt out because polars' own inference would guess at 01/02/2024.
    if options.time_format and "%" in options.time_format:
        formats = [options.time_format]
    else:
        cells = cells.set(~cells.str.contains(_ISO_DAY).fill_null(True), None)
        formats = (
            [f"{form}%#z" for form in _ISO_FORMATS] if dtype == UTC_TIME else [*_ISO_FORMATS, "%Y-%m-%d"]
        )
    times = pl.Series(cells.name, dtype=dtype).extend_constant(None, len(cells))
    for form in formats:
        if times.null_count() > cells.null_count():
            try:
                times = times.fill_null(cells.str.to_datetime(form, time_unit="us", strict=False).cast(dtype))
            except pl.exceptions.PolarsError as error:
                raise StreamolsError(f"the time format {form!r} cannot be used: {error}") from None
    return times


def _grouped(mark: str, decimal: str) -> str:
    return _GROUPED.replace("MARK", mark).replace("DECIMAL", f"[{decimal}]")


def with_decimal_mark(sample: pl.DataFrame, options: ReadOptions, origin: str) -> ReadOptions:
    """Settle the decimal mark from the cells that can be read in only one way."""
    if options.decimal or options.thousands in (".", ","):
        return options
    cells = pl.concat(sample.get_columns()).drop_nulls()
    votes, doubtful = {}, {}
    for mark, other in (".,", ",."):
        pattern = _WITH_DECIMALS.replace("MARK", f"[{mark}]").replace("OTHER", rf"[{other}\s]")
        marked = cells.filter(cells.str.contains(pattern))
        doubtful[mark] = marked.filter(marked.str.contains(_grouped(f"[{mark}]", other)))
        votes[mark] = len(marked) - len(doubtful[mark])
    if options.separator == ";" and not any(votes.values()) and len(doubtful["."]):
        raise StreamolsError(
            f"{origin}: the point in {doubtful['.'][0]!r} may mark decimals or thousands; "
            "say which with `decimal='.'` or `thousands='.'`"
        )
    return replace(options, decimal="," if votes[","] > votes["."] else ".")


def description(dtype: pl.DataType) -> str | None:
    return contents.description(nw.from_native(pl.Series(dtype=dtype), series_only=True).dtype)


def content(cells: pl.Series, options: ReadOptions) -> pl.DataType | None:
    """What most of a sample of `present` cells hold, so that one dirty cell cannot retype a column."""
    cells = cells.drop_nulls()
    if cells.is_empty():
        return None
    numbers = _numbers(cells, options).is_not_null()
    if _most(numbers):
        return NUMBER
    if _most(convert(cells, TRUTH, options).is_not_null()):
        return TRUTH
    if options.time_format and "%" in options.time_format:
        dtype = UTC_TIME if re.search(r"%[:#]*z|%\+", options.time_format) else LOCAL_TIME
        if _most(_times(cells, dtype, options).is_not_null()):
            return dtype
    if _most(numbers | cells.str.contains(_DRESSED)):
        return NUMBER
    if _most(cells.str.contains(_DATE)):
        return UTC_TIME if _most(cells.str.contains(_ISO_OFFSET)) else LOCAL_TIME
    return TEXT


def _most(truths: pl.Series) -> bool:
    return 2 * truths.sum() >= len(truths)


def dtype_for(role: Role, cells: pl.Series, options: ReadOptions) -> pl.DataType:
    """The type to read a column as, from its use and a sample of its `present` cells."""
    if role != "label":
        held = content(cells, options)
        if held is None or held == TEXT:
            return LOCAL_TIME if role == "time" and held == TEXT else NUMBER
        return held
    cells = cells.drop_nulls()
    if cells.name in options.text or cells.is_empty() or cells.str.contains(r"^0\d|^\d{19}").any():
        return TEXT  # 007 and 7 are different keys
    if not cells.cast(INTEGER, strict=False).has_nulls():
        return INTEGER
    return next((dtype for dtype in (NUMBER, TRUTH) if not convert(cells, dtype, options).has_nulls()), TEXT)


def complaint(cell: str, column: str, dtype: pl.DataType, role: Role, options: ReadOptions) -> str:
    """Why a cell cannot be read, and the option that mends it."""
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if role == "label":
        return f"{shown} is unlike the keys above it; read them all as text with `text={[column]!r}`"
    if dtype == TRUTH:
        return f"{shown} is neither true nor false"
    if dtype != NUMBER:
        if options.time_format:
            return f"{shown} is not a time in the format {options.time_format!r}"
        if re.match(_ISO_DAY, cell) and bool(re.search(_ISO_OFFSET, cell)) != (dtype == UTC_TIME):
            return f"{shown} mixes times that have an offset from UTC with times that have none"
        return f"{shown} is not an ISO 8601 time; give its format, as in `time_format='%d/%m/%Y'`"
    for mark, decimal in ((",", "."), (".", ","), (" ", options.decimal_mark), ("'", options.decimal_mark)):
        if re.match(_grouped(r"\s" if mark == " " else f"[{mark}]", decimal), cell):
            other = f", or `decimal={mark!r}` for decimals" if re.fullmatch(r"-?\d+[.,]\d+", cell) else ""
            return f"{shown} is not a plain number; use `thousands={mark!r}` if that marks thousands{other}"
    if decimals := re.fullmatch(r"[-+]?\d*([.,])\d+", cell, re.ASCII):
        return (
            f"{shown} has another decimal mark than {options.decimal_mark!r}; see `decimal={decimals[1]!r}`"
        )
    if any(character.isdigit() for character in cell) and not cell.startswith("#"):  # not #DIV/0!
        return f"{shown} is not a plain number; mend the cell, or leave the column out"
    return f"{shown} is not a number; if it means missing, use `na_values={[cell[:40]]!r}`"
