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
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from functools import partial

import polars as pl

from ..data.times import ISO_DAY, read_times
from ..errors import StreamolsError
from . import spellings
from .column_names import tidy
from .source import MISSING, TEXT, TIMES, ReadOptions, StartAgain, log
from .spellings import QUOTED, SPELT, ZONED_TIMES, Cells, Form, as_text, is_in_time_format, without_numbers

VALUES, VERBATIM, DATES, BARE, POINTED = "values", "verbatim", "dates", "text such as 7", "text such as 7.0"
_TEXT_KINDS = TEXT, BARE, POINTED, VERBATIM
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_WHOLE_KEY = rf"^(?:{_WHOLE.pattern})(?:\.0)?$"
# With no needless zero. Writers differ on where exponents begin: 0.00001, 1e-05 and 1e-5 are one number.
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])|-?[1-9](\.[0-9]*[1-9])?e[-+][0-9]{1,3}")
_MOST_WATCHED = 1000  # beyond this, keys are identifiers, which nobody typed
_AS_TEXT = "read them all as text with `text=[{!r}]`"
# What one column may not have in different files, since one key could then pass for two.
_CLASHES = {
    ("stored times", "text"): "times in some, and text in others. Store them as one type",
    ("stored times", "numbers"): "times in some, and numbers in others. Store them as one type",
    ("zoned", "unzoned"): "times with a zone in some, and without one in others. Store them as one type",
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
    return text.filter(text.str.contains(_WHOLE_KEY))


def _style(wholes: pl.Series) -> str:
    is_pointed = wholes.str.ends_with(".0")
    return TEXT if is_pointed.n_unique() != 1 else POINTED if is_pointed[0] else BARE


def _kind_of_type(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.Datetime):
        return ZONED_TIMES if dtype.time_zone else TIMES
    is_text = isinstance(dtype, pl.String | pl.Categorical | pl.Enum)
    return TEXT if is_text else DATES if dtype == pl.Date else VALUES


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
    plain = cell if options.decimal_mark == "." else cell.replace(".", "!").replace(",", ".")
    if _FRACTION.fullmatch(plain):
        if _WHOLE.fullmatch(whole := plain.removesuffix(".0")) and abs(int(whole)) >= 2**53:
            return int(whole)
        shortest = repr(float(plain))
        return float(plain) if shortest == plain or Decimal(shortest) == Decimal(plain) else cell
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
    times = times.set(text.str.contains(r"\.[0-9]{6}0*[1-9]").fill_null(False), None)
    has_clock = re.search("%[HIkRTXcs+]", options.time_pattern or "") or text.str.contains(":").any()
    if kind == DATES or (kind is None and not has_clock):
        return times.cast(pl.Date).set((times.cast(pl.Date) != times).fill_null(False), None)
    return times


def by_distinct(cells: pl.Series, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """What `read` makes of a column of text, asking it only about the distinct cells, in order of appearance."""
    keys = read(distinct := cells.unique(maintain_order=True))
    if keys.dtype == pl.Object:
        return key_series(cells.name, list(map(dict(zip(distinct, keys, strict=True)).get, cells)))
    is_same = keys.dtype == pl.String and keys.equals(distinct)
    return cells if is_same else cells.replace_strict(distinct, keys, return_dtype=keys.dtype)


def present_text(
    cells: pl.Series, form: Form, options: ReadOptions, is_verbatim: bool, noted: set[str] | None = None
) -> pl.Series:
    """Text without surrounding space, and null where it means missing. A word such as NA is named, unless `noted`."""
    clean = cells if form == "typed" else cells.str.strip_chars().str.normalize("NFC")
    is_missing = clean.is_in(options.missing_texts + [""] * (form != "typed"))
    if options.missing_numbers:
        is_missing |= spellings.numbers(clean, options).is_in(options.missing_numbers)
    if form in SPELT and not is_verbatim:
        is_word = clean.is_in(MISSING) & ~cells.str.contains(QUOTED)
        if noted is not None:
            for word in sorted(set(clean.filter(is_word & ~is_missing.fill_null(False))) - noted):
                noted.add(word)
                advice = f"if it is a key, use `text={[cells.name]!r}`"
                log.warning(f"column {cells.name!r}: {word!r} is read as missing; {advice}")
        is_missing |= is_word
    return clean.set(is_missing.fill_null(False), None)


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
        self._first_spellings: dict[str, str] = {}  # of keys that look alike
        self._met: set[str] = set()  # the words of `_CLASHES` that its keys have been
        self._noted: set[str] = set()  # missing words, and "" once keys that look alike are watched no more

    def read(self, batch: Cells) -> pl.Series:
        cells, form, options = batch.frame[self.name], batch.form_of(self.name), batch.options
        kind, read = self._kinds.get(self.name), partial(self._keys, batch)
        if self.name in batch.labels and kind not in (VALUES, VERBATIM):
            return read(labelled(without_numbers(cells, options), batch.labels[self.name]), has_labels=True)
        if options.time_pattern and kind in (None, DATES, TIMES) and is_in_time_format(cells, options):
            return by_distinct(as_text(cells).cast(pl.String), read)
        if cells.dtype != pl.String:
            return read(cells)
        if form in SPELT and kind in (None, VALUES) and (numbers := _whole_numbers(cells, form)) is not None:
            return read(numbers)
        is_settled = form == "typed" and kind == TEXT and "" in self._noted and not options.na_values
        return cells if is_settled and not self._wholes else by_distinct(cells, read)

    def _keys(self, batch: Cells, cells: pl.Series, has_labels: bool = False) -> pl.Series:
        """The cells as keys of the column's kind, which these may settle or widen."""
        kind, form, options = self._kinds.get(self.name), batch.form_of(self.name), batch.options
        if cells.dtype == pl.String:
            cells = present_text(cells, form, options, kind == VERBATIM, self._noted)
        elif cells.dtype == pl.Object:
            objects = [tidy(key) or None if isinstance(key, str) else key for key in cells]
            missing = {*options.missing_texts, *options.missing_numbers}
            cells = key_series(self.name, [None if key in missing else key for key in objects])
        cells = without_numbers(cells.fill_nan(None) if cells.dtype.is_float() else cells, options)
        if kind == VERBATIM or cells.null_count() == len(cells):
            return as_text(cells) if cells.count() else cells
        keys = cells if kind in _TEXT_KINDS else _of_one_type(cells, form, options, kind)
        kind = self._kinds.setdefault(self.name, found := _kind_of_type(keys.dtype))
        self._meet(*_traits(keys, form), *["labels"] * has_labels)
        if "labels" in self._met and not has_labels and not spellings.has_words(as_text(keys), options):
            if self._may_drop_labels:
                raise StartAgain(self.name, VALUES)
            self._meet("codes")
        if kind in _TEXT_KINDS:
            return cells if form == "json" and found != TEXT else self._text(as_text(cells), form, found)
        if found == kind or (found, kind) == (DATES, TIMES):
            return keys if found == kind else keys.cast(pl.Datetime)
        is_json_alone = kind == VALUES and "table" not in self._met  # which tells 7 from "7" by itself
        if self._can_start_again and not is_json_alone:
            raise StartAgain(self.name, TIMES if (kind, found) == (DATES, TIMES) else TEXT)
        return _forced(cells, form, options, kind)

    def _meet(self, *traits: str) -> None:
        self._met.update(traits)
        for clash, cause in _CLASHES.items():
            if self._met.issuperset(("table", *clash)):
                problem = f"the keys in {self.name!r} are of different types in different files"
                raise StreamolsError(f"{problem}: {cause.format(self.name)}")

    def _text(self, text: pl.Series, form: Form, found: str) -> pl.Series:
        """Text with each whole number spelt as it first was. What was stored as text is not respelt."""
        kind, distinct = self._kinds[self.name], text.unique(maintain_order=True).drop_nulls().cast(pl.String)
        self._note_lookalikes(distinct)
        if (wholes := _wholes(distinct)).is_empty():
            return text
        bare, is_first = wholes.str.strip_suffix(".0"), not self._wholes
        usual = wholes if self._is_new or kind == TEXT else bare + ".0" * (kind == POINTED)
        spelt = pl.Series(list(map(self._wholes.setdefault, bare.to_list(), usual.to_list())))
        if self._is_new:
            self._kinds[self.name] = _style(spelt) if is_first or _style(spelt) == kind else TEXT
        if form in SPELT or found != TEXT:
            return text.replace(wholes, spelt)
        self._meet(*["stored otherwise"] * (not spelt.equals(wholes)))
        return text

    def _note_lookalikes(self, distinct: pl.Series) -> None:
        """Name the first two keys that look alike, such as "north" and "North"."""
        for key in () if "" in self._noted else distinct.head(_MOST_WATCHED + 1).sort():
            plain = " ".join(unicodedata.normalize("NFKC", key).casefold().rstrip(".\0").split())
            first = self._first_spellings.setdefault(plain, key)
            if first != key and plain not in ("true", "false") and "" not in self._noted:
                log.warning(f"column {self.name!r} has both {first!r} and {key!r}, which are fitted apart")
                self._noted.add("")
        self._noted.update([""] * (len(self._first_spellings) > _MOST_WATCHED))


def _traits(keys: pl.Series, form: Form) -> list[str]:
    """The words of `_CLASHES` that some keys are."""
    found = _kind_of_type(keys.dtype)
    traits = {
        "table": form != "json",
        "spelt": form in SPELT,
        "text": found == TEXT,
        "numbers": found == VALUES,
        "JSON numbers": found == VALUES and form == "json",
        "stored times": keys.dtype == pl.Datetime and form == "typed",
        "zoned": found == ZONED_TIMES,
        "unzoned": found in (DATES, TIMES),
    }
    return [trait for trait, holds in traits.items() if holds]


def _of_one_type(cells: pl.Series, form: Form, options: ReadOptions, kind: str | None) -> pl.Series:
    """The values that the cells spell, if all are of one kind. Stored text spells none, but in the time format."""
    if cells.dtype != pl.String or (form == "typed" and not options.time_pattern):
        return cells
    first = cells.drop_nulls()[:1]
    if kind in (None, DATES, TIMES, ZONED_TIMES) and is_in_time_format(cells, options):
        values = _times(cells, options, None)
    elif form in SPELT and not isinstance(_value(first[0], options), str):
        values = key_series(cells.name, [cell and _value(cell, options) for cell in cells.to_list()])
    elif kind != VALUES and not options.time_pattern and (kind or re.match(ISO_DAY, first[0])):
        values = _times(cells, options, None)
    else:
        return cells
    return cells if values.dtype == pl.Object or values.count() < cells.count() else values


def _forced(cells: pl.Series, form: Form, options: ReadOptions, kind: str) -> pl.Series:
    """Each cell that can be a key of this kind as one, and the others as they are."""
    if (_kind_of_type(cells.dtype), kind) == (TIMES, DATES):
        cells, options = cells.cast(pl.String), ReadOptions()
    if (kind == VALUES and form == "json") or cells.dtype not in (pl.String, pl.Object):
        return cells
    if kind == VALUES:
        return key_series(cells.name, [cell and _value(cell, options) for cell in cells])
    times = _times(as_text(cells), options, kind)
    return key_series(cells.name, [time or cell for time, cell in zip(times, cells, strict=True)])
