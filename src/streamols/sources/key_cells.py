"""Keys and categories. Two spellings are two keys, but for surrounding space and for 1 and 1.0.

A column of keys is of one of three kinds. In VALUES, a cell that is the one plain spelling of a number or a
truth is that value, and any other is text. In TEXT, every cell but JSON's is text. VERBATIM is for the user
to ask for: every cell is text, and only an empty one is missing.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import polars as pl

from ..errors import StreamolsError
from . import spellings
from .column_names import tidy
from .read_options import MISSING, ReadOptions
from .source import TEXT, StartAgain, log

Form = Literal["delimited", "json", "typed"]
VALUES, VERBATIM = "values", "verbatim"
QUOTED = "\u205f"  # a rare space, which a parser puts after an NA that stood in quotes

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_FRACTION = re.compile(r"-?[0-9]+(\.[0-9]+|(\.[0-9]+)?e[-+][0-9]+)")
_MOST_WATCHED = 1000  # beyond this, keys are identifiers, which nobody typed


def without_numbers(cells: pl.Series, options: ReadOptions) -> pl.Series:
    """Null for the numbers that the user has said mean missing."""
    if not options.na_values or not cells.dtype.is_numeric():
        return cells
    floats = cells if cells.dtype.is_float() else cells.cast(pl.Float64)
    codes = pl.Series(options.missing_numbers, dtype=floats.dtype).to_list()
    return cells.clear(len(cells)).zip_with(floats.cast(pl.Float64).is_in(codes).fill_null(False), cells)


def key_series(name: str, keys: Sequence[object]) -> pl.Series:
    """A column of one type where that changes no key, and else of the objects themselves."""
    types = set(map(type, keys)) - {type(None)}
    largest = max((abs(key) for key in keys if type(key) is int), default=0) if int in types else 0
    if types <= {str} or types == {bool} or (types == {int} and largest < 2**63):
        return pl.Series(name, keys)
    return pl.Series(name, keys, pl.Float64 if types <= {int, float} and largest < 2**53 else pl.Object)


def _value(cell: str, options: ReadOptions) -> object:
    if _WHOLE.fullmatch(cell) and abs(int(cell)) < 2**63:
        return int(cell)
    if options.decimal_mark in cell and _FRACTION.fullmatch(plain := cell.replace(options.decimal_mark, ".")):
        if _WHOLE.fullmatch(whole := plain.removesuffix(".0")) and abs(int(whole)) >= 2**53:
            return int(whole)
        return float(plain) if repr(float(plain)) == plain else cell
    return {"true": True, "false": False}.get(cell.lower(), cell)


def _whole_numbers(cells: pl.Series) -> pl.Series | None:
    """The quick way for the commonest keys."""
    numbers = cells.cast(pl.Int64, strict=False)
    if numbers.null_count() > cells.null_count():
        return None
    odd = cells.filter(cells < "1")  # all that start with a sign or a zero
    return numbers if odd.equals(odd.cast(pl.Int64).cast(pl.String)) else None


def _family(dtype: pl.DataType) -> str:
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return TEXT
    return "number" if dtype.is_numeric() else "time" if dtype.is_temporal() else str(dtype)


class KeyReader:
    """Reads one column, batch by batch, and keeps its kind in `kinds`."""

    def __init__(self, name: str, kinds: dict[str, str], is_verbatim: bool, is_retypable: bool) -> None:
        self.name, self._kinds, self._is_retypable = name, kinds, is_retypable
        self._forms: set[Form] = set()
        self._families: set[str] = set()
        self._first_spellings: dict[str, str] = {}
        self._named: set[str] = set()  # in a note
        if is_verbatim:
            kinds[name] = VERBATIM

    def read(self, cells: pl.Series, form: Form, options: ReadOptions) -> pl.Series:
        kind = self._kinds.get(self.name)
        may_spell_values = form == "delimited" and kind in (None, VALUES)
        if may_spell_values and cells.dtype == pl.String and (numbers := _whole_numbers(cells)) is not None:
            cells = numbers
        if cells.dtype == pl.String:
            cells = self._present(cells, form, options)
        elif cells.dtype == pl.Object:
            keys = [tidy(key) or None if isinstance(key, str) else key for key in cells]
            missing = {*options.missing_texts, *options.missing_numbers}
            cells = key_series(self.name, [None if key in missing else key for key in keys])
        cells = without_numbers(cells.fill_nan(None) if cells.dtype.is_float() else cells, options)
        if cells.null_count() == len(cells):
            return cells
        if kind == VERBATIM or (kind == TEXT and form != "json" and cells.dtype != pl.Datetime):
            cells = as_text(cells)
        elif cells.dtype == pl.String and (may_spell_values or (form, kind) == ("typed", VALUES)):
            cells = self._values(cells, options, must=kind == VALUES)
        self._settle(_family(cells.dtype), form)
        return cells

    def _present(self, cells: pl.Series, form: Form, options: ReadOptions) -> pl.Series:
        """Text in one spelling, and null where it means missing."""
        if form == "typed" and not options.na_values and len(self._first_spellings) > _MOST_WATCHED:
            return cells
        distinct = cells.unique().drop_nulls()
        if len(distinct) <= _MOST_WATCHED:  # so that the same rows always give the same notes and twins
            distinct = distinct.sort()
        clean = distinct if form == "typed" else distinct.str.strip_chars().str.normalize("NFC")
        is_missing = clean.is_in(options.missing_texts + [""] * (form != "typed"))
        if options.missing_numbers:
            is_missing |= spellings.numbers(clean, options).is_in(options.missing_numbers).fill_null(False)
        is_loose = form == "delimited" and self._kinds.get(self.name) != VERBATIM
        if is_loose:
            is_word = clean.is_in(MISSING) & ~distinct.str.contains(QUOTED) & ~is_missing
            for word in sorted(set(clean.filter(is_word)) - self._named):
                self._note(word, f"{word!r} is read as missing; if it is a key, use `text={[self.name]!r}`")
            is_missing |= is_word
        clean = self._watched(clean.set(is_missing, None), is_loose)
        return cells if clean.equals(distinct) else cells.replace(distinct, clean)

    def _watched(self, keys: pl.Series, joins_twins: bool) -> pl.Series:
        """Name keys that look alike, such as "north" and "North". Among text, 1.0 follows 1, or 1 follows 1.0."""
        twins = {}
        for key in (
            keys.drop_nulls().head(_MOST_WATCHED + 1) if len(self._first_spellings) <= _MOST_WATCHED else ()
        ):
            plain = " ".join(unicodedata.normalize("NFKC", key).casefold().rstrip(".\0").split())
            whole = plain[:-2] if plain.endswith(".0") and _WHOLE.fullmatch(plain[:-2]) else plain
            if (first := self._first_spellings.setdefault(whole, key)) == key:
                continue
            if joins_twins and _WHOLE.fullmatch(whole) and {first, key} == {whole, f"{whole}.0"}:
                twins[key] = first
            elif whole not in ("true", "false") and "" not in self._named:
                self._note("", f"it has both {first!r} and {key!r}, which are fitted apart")
        return keys.replace(twins) if twins else keys

    def _note(self, subject: str, note: str) -> None:
        self._named.add(subject)
        log.warning(f"column {self.name!r}: {note}")

    def _values(self, cells: pl.Series, options: ReadOptions, must: bool) -> pl.Series:
        """Unless it `must`, a column that has any text stays text."""
        if (numbers := _whole_numbers(cells)) is not None:
            return numbers
        distinct, values = cells.unique().drop_nulls(), list[object]()
        for cell in distinct:
            values.append(_value(cell, options))
            if not must and isinstance(values[-1], str):
                return cells
        if (keys := key_series(self.name, values)).dtype != pl.Object:
            return cells.replace_strict(distinct, keys, return_dtype=keys.dtype)
        by_cell = dict(zip(distinct, values, strict=True))
        return key_series(self.name, list(map(by_cell.get, cells))) if must else cells

    def _settle(self, family: str, form: Form) -> None:
        """7 in one place and "7" in another must not pass for two keys, unless JSON itself tells them apart."""
        self._kinds.setdefault(self.name, TEXT if family == TEXT else VALUES)
        self._families.add(family)
        self._forms.add(form)
        if (len(self._families) == 1 and family != "Object") or self._forms == {"json"}:
            return
        if "time" in self._families:
            raise StreamolsError(
                f"the keys in {self.name!r} are of different types in different files: times in some, and not in "
                "others. Store them as one type"
            )
        if "json" in self._forms:
            raise StreamolsError(
                f"the keys in {self.name!r} are of different types in different files; "
                f"read them all as text with `text={[self.name]!r}`"
            )
        if self._is_retypable:
            raise StartAgain(self.name)


def as_text(cells: pl.Series) -> pl.Series:
    if _family(cells.dtype) == TEXT:
        return cells
    if cells.dtype == pl.Object:
        return pl.Series(cells.name, [None if key is None else cell_text(key) for key in cells], pl.String)
    return cells.cast(pl.String).str.strip_suffix(".0") if cells.dtype.is_float() else cells.cast(pl.String)


def cell_text(value: object) -> str:
    """A value as a table's cell would spell it."""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)
