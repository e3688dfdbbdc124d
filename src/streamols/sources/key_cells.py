"""Keys and categories in files and topics. Two spellings are two keys, but for space, for 1 and 1.0, and for times.

The first cells of a column settle its kind, which is saved with the model:

VALUES                      Numbers and truths. A cell that is not the one plain spelling of either is text.
DATES, TIMES, ZONED_TIMES   Dates or datetimes, however they are spelt.
TEXT                        Text, in which a whole number is spelt as it first was, as 7 or as 7.0.
BARE, POINTED               Text whose whole numbers are all spelt in the one way, so that a later run can follow.
VERBATIM                    Text just as it is written, in which only an empty cell is missing.

Where later cells need a wider kind, the source starts again. If it cannot, each cell that does not fit stays text.
"""

import datetime as dt
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

import polars as pl

from ..errors import StreamolsError
from ..inputs.times import read_times
from . import spellings
from .column_names import tidy
from .read_options import MISSING, ReadOptions
from .source import TEXT, TIMES, StartAgain, log
from .spellings import QUOTED, SAMPLE_ROWS, SPELT, ZONED_TIMES, Cells, Form, without_numbers

VALUES, VERBATIM, DATES, BARE, POINTED = "values", "verbatim", "dates", "text such as 7", "text such as 7.0"
_TEXT_KINDS = TEXT, BARE, POINTED, VERBATIM
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_WHOLE_KEY = rf"^(?:{_WHOLE.pattern})(?:\.0)?$"
_FRACTION = re.compile(r"-?[0-9]+(\.[0-9]+|(\.[0-9]+)?e[-+][0-9]+)")
_MOST_WATCHED = 1000  # beyond this, keys are identifiers, which nobody typed
_AS_TEXT = "read them all as text with `text=[{!r}]`"
# What one column may not have in different files, since one key could then pass for two.
_CLASHES = {
    ("stored times", "text"): "times in some, and text in others. Store them as one type",
    ("stored times", "numbers"): "times in some, and numbers in others. Store them as one type",
    ("zoned", "unzoned"): "times with a zone in some, and without one in others. Store them as one type",
    (
        "fractions in Float32",
        "fractions in Float64",
    ): "a 32-bit float's 0.1 is not 0.1. Store them as one type",
    ("JSON numbers", "text"): f"text in some, and numbers in others; {_AS_TEXT}",
    ("labels", "codes"): f"Stata's labels in some, and numbers in others; {_AS_TEXT}",
    ("spelt", "stored otherwise"): f"some are written as 7, and some as 7.0; {_AS_TEXT}",
}


def kind_of_keys(keys: Collection[object]) -> str:
    """The kind in which cells are read as these keys, which a model already has."""
    if all(isinstance(key, dt.date) for key in keys):
        first = next(iter(keys))
        return DATES if not isinstance(first, dt.datetime) else ZONED_TIMES if first.tzinfo else TIMES
    if not all(isinstance(key, str) for key in keys):
        return VALUES
    return _style(_wholes(pl.Series(list(keys)))) if set(MISSING[1:]).isdisjoint(keys) else VERBATIM


def _wholes(text: pl.Series) -> pl.Series:
    """The distinct whole numbers among some text, in order of first appearance."""
    distinct = text.unique(maintain_order=True).cast(pl.String)
    return distinct.filter(distinct.str.contains(_WHOLE_KEY))


def _style(wholes: pl.Series) -> str:
    is_pointed = wholes.str.ends_with(".0")
    return TEXT if is_pointed.n_unique() != 1 else POINTED if is_pointed[0] else BARE


def _kind_of_type(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.Datetime):
        return ZONED_TIMES if dtype.time_zone else TIMES
    return TEXT if dtype in (pl.String, pl.Categorical, pl.Enum) else DATES if dtype == pl.Date else VALUES


def key_series(name: str, keys: Sequence[object]) -> pl.Series:
    """A column of one type where that changes no key, and else of the objects themselves."""
    types = set(map(type, keys)) - {type(None)}
    largest = max((abs(key) for key in keys if type(key) is int), default=0) if int in types else 0
    if types <= {str} or types in ({bool}, {dt.date}, {dt.datetime}) or (types == {int} and largest < 2**63):
        return pl.Series(name, keys)
    return pl.Series(name, keys, pl.Float64 if types <= {int, float} and largest < 2**53 else pl.Object)


def _value(cell: str, options: ReadOptions) -> object:
    """The number or truth of which a cell is the one plain spelling, or else the cell."""
    if _WHOLE.fullmatch(cell) and abs(int(cell)) < 2**63:
        return int(cell)
    if options.decimal_mark in cell and _FRACTION.fullmatch(plain := cell.replace(options.decimal_mark, ".")):
        if _WHOLE.fullmatch(whole := plain.removesuffix(".0")) and abs(int(whole)) >= 2**53:
            return int(whole)
        return float(plain) if repr(float(plain)) == plain else cell
    return {"true": True, "false": False}.get(cell.lower(), cell)


def _whole_numbers(cells: pl.Series, form: Form) -> pl.Series | None:
    """The quick way for the commonest keys."""
    numbers = cells.cast(pl.Int64, strict=False)
    if numbers.null_count() > cells.null_count():
        return None
    odd = cells.filter(cells < "1")  # all that start with a sign or a zero
    return numbers if form == "padded" or odd.equals(odd.cast(pl.Int64).cast(pl.String)) else None


def _times(text: pl.Series, options: ReadOptions, kind: str | None) -> pl.Series:
    """Text as times of a kind, by default its own, with null for a cell that is none or is finer than a microsecond."""
    times = read_times(text, options.time_pattern, None if kind is None else kind == ZONED_TIMES)
    times = times.set(text.str.contains(r"\.\d{6}0*[1-9]|^\d+$").fill_null(False), None)
    if kind == DATES or (kind is None and not text.str.contains(":").any()):
        return times.cast(pl.Date).set((times.dt.time() != dt.time()).fill_null(False), None)
    return times


def text_keys(
    cells: pl.Series, form: Form, options: ReadOptions, is_verbatim: bool
) -> tuple[pl.Series, list[str]]:
    """Text without surrounding space, and null where it means missing; and the words such as NA that did."""
    if form == "typed" and not options.na_values:
        return cells, []
    distinct = cells.unique().drop_nulls()
    clean = distinct if form == "typed" else distinct.str.strip_chars().str.normalize("NFC")
    is_missing = clean.is_in(options.missing_texts + [""] * (form != "typed"))
    if options.missing_numbers:
        is_missing |= spellings.numbers(clean, options).is_in(options.missing_numbers).fill_null(False)
    is_word = (
        clean.is_in(MISSING * (form in SPELT and not is_verbatim))
        & ~distinct.str.contains(QUOTED)
        & ~is_missing
    )
    words, clean = clean.filter(is_word).to_list(), clean.set(is_missing | is_word, None)
    return cells if clean.equals(distinct) else cells.replace(distinct, clean), words


def note_missing_words(name: str, words: Iterable[str], noted: set[tuple[str, str]]) -> None:
    for _, word in sorted({(name, word) for word in words} - noted):
        noted.add((name, word))
        log.warning(f"column {name!r}: {word!r} is read as missing; if it is a key, use `text={[name]!r}`")


def labelled(numbers: pl.Series, labels: Mapping[float, str]) -> pl.Series:
    """Stata's numbers as categories, in their own order."""
    return numbers.replace_strict(labels, default=None, return_dtype=pl.Enum(list(labels.values())))


class KeyReader:
    """Reads one column, batch by batch, and keeps its kind in `kinds`. If it `can_start_again`, that may widen."""

    def __init__(self, name: str, kinds: dict[str, str], can_start_again: bool) -> None:
        self.name, self._kinds, self._can_start_again = name, kinds, can_start_again
        self._may_drop_labels = can_start_again and name not in kinds
        self._is_new = can_start_again or name not in kinds  # so that all its keys pass through here
        self._wholes: dict[str, str] = {}  # the spelling of each whole number among text
        self._met: set[str] = set()  # words of `_CLASHES`
        self._first_spellings: dict[str, str] | None = {}
        self._noted: set[tuple[str, str]] = set()

    def read(self, batch: Cells) -> pl.Series:
        name, form, options = self.name, batch.form_of(self.name), batch.options
        kind = self._kinds.get(name)
        cells = self._present(batch.frame[name], form, options, kind)
        if cells.null_count() == len(cells):
            return cells
        has_labels = name in batch.labels and kind not in (VALUES, VERBATIM)
        cells = labelled(cells, batch.labels[name]) if has_labels else cells
        keys = cells if kind in _TEXT_KINDS else self._of_one_type(cells, form, options, kind)
        found = _kind_of_type(keys.dtype)
        kind = self._kinds.setdefault(name, found)
        if kind != VERBATIM:
            self._meet(keys, form, has_labels)
        if kind in _TEXT_KINDS:
            return self._text(cells, form, kind)
        if found == kind:
            return keys
        wider = TIMES if {kind, found} == {DATES, TIMES} else TEXT
        is_json_alone = kind == VALUES and "table" not in self._met  # which tells 7 from "7" by itself
        if self._can_start_again and wider != kind and not is_json_alone:
            raise StartAgain(name, wider)
        if (found, kind) == (DATES, TIMES):
            return keys.cast(pl.Datetime)
        return self._forced(cells, form, options, kind)

    def _meet(self, keys: pl.Series, form: Form, has_labels: bool) -> None:
        """Note the type of some keys, and refuse it if it clashes with an earlier one."""
        found = _kind_of_type(keys.dtype)
        traits = {
            "table": form != "json",
            "spelt": form in SPELT,
            "text": found == TEXT,
            "labels": has_labels,
            "numbers": found == VALUES,
            "codes": "labels" in self._met
            and not has_labels
            and not keys.drop_nulls().cast(pl.String).cast(pl.Float64, strict=False).has_nulls(),
            "JSON numbers": found == VALUES and form == "json",
            "stored times": keys.dtype == pl.Datetime and form == "typed",
            "zoned": found == ZONED_TIMES,
            "unzoned": found in (DATES, TIMES),
            f"fractions in {keys.dtype}": keys.dtype.is_float() and (keys % 1 != 0).any(),
        }
        self._met.update(trait for trait, holds in traits.items() if holds)
        if self._may_drop_labels and "codes" in self._met:  # other files have only the numbers
            raise StartAgain(self.name, VALUES)
        self._refuse_clashes()

    def _refuse_clashes(self) -> None:
        for traits, cause in _CLASHES.items() if "table" in self._met else ():
            if self._met.issuperset(traits):
                raise StreamolsError(
                    f"the keys in {self.name!r} are of different types in different files: {cause.format(self.name)}"
                )

    def _present(self, cells: pl.Series, form: Form, options: ReadOptions, kind: str | None) -> pl.Series:
        """The cells, with null for those that mean missing."""
        if cells.dtype == pl.String:
            if (
                form in SPELT
                and kind in (None, VALUES)
                and (numbers := _whole_numbers(cells, form)) is not None
            ):
                return without_numbers(numbers, options)
            cells, words = text_keys(cells, form, options, kind == VERBATIM)
            note_missing_words(self.name, words, self._noted)
        elif cells.dtype == pl.Object:
            keys = [tidy(key) or None if isinstance(key, str) else key for key in cells]
            missing = {*options.missing_texts, *options.missing_numbers}
            cells = key_series(self.name, [None if key in missing else key for key in keys])
        return without_numbers(cells.fill_nan(None) if cells.dtype.is_float() else cells, options)

    def _of_one_type(self, cells: pl.Series, form: Form, options: ReadOptions, kind: str | None) -> pl.Series:
        """The values that the cells spell, if all are of one kind. Stored text spells none, but in the time format."""
        if cells.dtype != pl.String or (form == "typed" and not options.time_pattern):
            return cells
        distinct = cells.unique().drop_nulls()
        if form in SPELT and not isinstance(_value(distinct[0], options), str):
            values = key_series(self.name, [_value(cell, options) for cell in distinct])
        elif kind != VALUES and _times(distinct[:1], options, None).count():
            values = _times(distinct, options, None)
        else:
            return cells
        if values.dtype == pl.Object or values.has_nulls():
            return cells
        return cells.replace_strict(distinct, values, return_dtype=values.dtype)

    def _forced(self, cells: pl.Series, form: Form, options: ReadOptions, kind: str) -> pl.Series:
        """Each cell that can be a key of this kind as one."""
        if (_kind_of_type(cells.dtype), kind) == (TIMES, DATES):
            cells, options = cells.cast(pl.String), ReadOptions()
        if (kind == VALUES and form == "json") or cells.dtype not in (pl.String, pl.Object):
            return cells
        texts = [cell for cell in dict.fromkeys(cells) if isinstance(cell, str)]
        if kind == VALUES:
            values = [_value(text, options) for text in texts]
        else:
            values = _times(pl.Series(texts, dtype=pl.String), options, kind).to_list()
        by_text = {text: value for text, value in zip(texts, values, strict=True) if value is not None}
        return key_series(self.name, [by_text.get(cell, cell) for cell in cells])

    def _text(self, cells: pl.Series, form: Form, kind: str) -> pl.Series:
        """Text, with whole numbers written as they first were. Stored text and JSON's values stay as they are."""
        is_stored = form not in SPELT and _kind_of_type(cells.dtype) == TEXT
        if kind == VERBATIM or (form == "json" and not is_stored):
            return as_text(cells) if kind == VERBATIM else cells
        self._note_lookalikes(cells := as_text(cells))
        if (is_stored and _wholes(cells.head(SAMPLE_ROWS)).is_empty()) or (
            wholes := _wholes(cells)
        ).is_empty():
            return cells
        bare, is_first = wholes.str.strip_suffix(".0"), not self._wholes
        usual = wholes if self._is_new or kind == TEXT else bare + ".0" * (kind == POINTED)
        spelt = pl.Series(list(map(self._wholes.setdefault, bare.to_list(), usual.to_list())))
        if self._is_new:
            self._kinds[self.name] = _style(spelt) if is_first or _style(spelt) == kind else TEXT
        if spelt.equals(wholes):
            return cells
        if not is_stored:
            return cells.replace(wholes, spelt)
        self._met.add("stored otherwise")
        self._refuse_clashes()
        return cells

    def _note_lookalikes(self, text: pl.Series) -> None:
        """Name the first two keys that look alike, such as "north" and "North"."""
        if self._first_spellings is None:
            return
        for key in text.unique().drop_nulls().head(_MOST_WATCHED + 1).cast(pl.String).sort():
            plain = " ".join(unicodedata.normalize("NFKC", key).casefold().rstrip(".\0").split())
            if (first := self._first_spellings.setdefault(plain, key)) != key and plain not in (
                "true",
                "false",
            ):
                log.warning(
                    f"column {self.name!r}: it has both {first!r} and {key!r}, which are fitted apart"
                )
                break
        else:
            if len(self._first_spellings) <= _MOST_WATCHED:
                return
        self._first_spellings = None


def as_text(cells: pl.Series) -> pl.Series:
    if _kind_of_type(cells.dtype) == TEXT:
        return cells
    if cells.dtype == pl.Object:
        return pl.Series(cells.name, [None if key is None else cell_text(key) for key in cells], pl.String)
    return cells.cast(pl.String).str.strip_suffix(".0") if cells.dtype.is_float() else cells.cast(pl.String)


def cell_text(value: object) -> str:
    """A value as a table's cell would spell it."""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)
