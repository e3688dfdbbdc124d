"""Numbers, truths and times as text: which of them a column holds, their values, and what is wrong."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Iterable
from numbers import Number

import numpy as np
import polars as pl

from ..errors import StreamolsError
from .read_options import MISSING, PLAIN_NUMBER, ReadOptions
from .source import NUMBERS, TEXT, TIMES

SAMPLE_ROWS = 2000
TRUTHS, ZONED_TIMES = "truths", "zoned times"  # finer than a schema's NUMBERS and TIMES

# Numbers as people dress them: 1,234.5, $4, 12%, (3.5), 4.5 kg. Such a column is numeric and needs mending.
_CURRENCY = "$¢-¥₠-⃀"
_DRESSED = re.compile(
    rf"[-+−(]?[{_CURRENCY}]?\s?-?(\d{{1,3}}([,.'’_\s]\d{{3}})+|\d+|(?=[.,]\d))([.,]\d+)?([eE][-+]?\d+)?"
    rf"(\s?[-%){_CURRENCY}]|\s\S{{1,3}}|°[CF]?)?|[-+]?[iI]nf(inity)?"
)
_ISO_DAY = r"^\d{4}-\d\d-\d\d"
_ISO_OFFSET = re.compile(r":\d\d(\.\d+)?\s?(Z|[-+]\d\d(:?\d\d)?)$")
_ISO_FORMATS = [f"%Y-%m-%d{gap}{clock}" for clock in ("%H:%M:%S%.f", "%H:%M") for gap in "T "]
_ISO_SHAPE = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d:\d\d(?:\.(\d{3}|\d{6}))?)?")
_DATE = re.compile(r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[ -]\w{3,9}[ -]\d{2,4})(\b|T)")


def _grouped(mark: str, decimal: str) -> str:
    return rf"^[-+]?[1-9]\d{{0,2}}({_any(mark)}\d{{3}})+([{decimal}]\d*)?$"


def _any(mark: str) -> str:
    return r"\s" if mark == " " else f"[{mark}]"


def _kind(cell: object, options: ReadOptions | None) -> str | None:
    if cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell is np.ma.masked:
        return None
    if isinstance(cell, bool | np.bool_):
        return TRUTHS
    if isinstance(cell, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
        return TIMES
    if not isinstance(cell, str) or options is None:
        return NUMBERS if isinstance(cell, Number) else TEXT
    if PLAIN_NUMBER.fullmatch(cell := cell.strip()):
        return NUMBERS
    if cell in MISSING or cell in options.na_values:
        return None
    if _DRESSED.fullmatch(cell):
        return NUMBERS
    if _DATE.match(cell):
        return ZONED_TIMES if _ISO_OFFSET.search(cell) else TIMES
    return TRUTHS if cell.lower() in ("true", "false") else TEXT


def kind_of(sample: Iterable[object], options: ReadOptions | None) -> str | None:
    """What at least half of the cells that are present hold, so that one dirty cell cannot retype a column.

    Without options, text is text whatever it spells.
    """
    cells = [(cell, kind) for cell in sample if (kind := _kind(cell, options))]
    counts = Counter(kind for _, kind in cells)
    if 2 * (counts[NUMBERS] + counts[TRUTHS]) >= len(cells):
        return (NUMBERS if counts[NUMBERS] else TRUTHS) if cells else None
    if options and options.time_pattern:
        texts = pl.Series([str(cell).strip() for cell, _ in cells])
        if 2 * times(texts, False, options).null_count() <= len(cells):
            return TIMES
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
        raise StreamolsError(
            f"{origin}: the point in {doubtful['.'][0]!r} may mark decimals or thousands; "
            "say which with `decimal='.'` or `thousands='.'`"
        )
    return "," if votes[","] > votes["."] else "."


# In these three, a cell that is no such value becomes null.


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


def times(cells: pl.Series, zoned: bool, options: ReadOptions) -> pl.Series:
    # Formats are spelt out because polars' own inference would guess at 01/02/2024.
    if options.time_pattern:
        formats = [options.time_pattern]
    else:
        cells = cells.set(~cells.str.contains(_ISO_DAY).fill_null(True), None)
        formats = [f"{form}%#z" for form in _ISO_FORMATS] if zoned else [*_ISO_FORMATS, "%Y-%m-%d"]
        if not zoned and (shape := _ISO_SHAPE.fullmatch(str(cells.drop_nulls().first()))):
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
    return values


def complaint(cell: str, kind: str, options: ReadOptions) -> str:
    """Why a cell is not of its column's kind, and the option that mends it."""
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if kind in (TIMES, ZONED_TIMES):
        if options.time_pattern:
            return f"{shown} is not a time in the format {options.time_pattern!r}"
        if PLAIN_NUMBER.fullmatch(cell):
            return f"{shown} is a number, but the column has had times"
        if re.match(_ISO_DAY, cell) and bool(_ISO_OFFSET.search(cell)) != (kind == ZONED_TIMES):
            return f"{shown} mixes times that have an offset from UTC with times that have none"
        return f"{shown} is not an ISO 8601 time; give its format, as in `time_format='%d/%m/%Y'`"
    if _DATE.match(cell):
        return f"{shown} is a time, but the column has had numbers"
    for mark, decimal in ((",", "."), (".", ","), (" ", options.decimal_mark), ("'", options.decimal_mark)):
        if re.match(_grouped(mark, decimal), cell):
            other = f", or `decimal={mark!r}` for decimals" if re.fullmatch(r"-?\d+[.,]\d+", cell) else ""
            return f"{shown} is not a plain number; use `thousands={mark!r}` if that marks thousands{other}"
    if other_mark := re.fullmatch(r"[-+]?\d*([.,])\d+", cell, re.ASCII):
        return (
            f"{shown} has another decimal mark than {options.decimal_mark!r}; see `decimal={other_mark[1]!r}`"
        )
    if any(character.isdigit() for character in cell) and not cell.startswith("#"):  # not #DIV/0!
        return f"{shown} is not a plain number; mend the cell, or leave the column out"
    return f"{shown} is not a number; if it means missing, use `na_values={[cell[:40]]!r}`"
