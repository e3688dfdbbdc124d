"""`where`: how a condition reads the columns that it names, and which rows it keeps."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from ..data.categories import ordered_levels
from ..data.tables import Table
from ..data.times import ISO_OFFSET, read_times
from ..data.values import Data
from ..errors import StreamolsError
from . import source, spellings
from .column_names import QuotedName
from .conditions import Compiler, Unusable, as_times, parsed, plain, uses_of
from .key_cells import by_distinct, labelled, present_text
from .source import MISSING, TEXT, TIMES, Columns, ReadOptions, SourceBatch, Summable, feed, log
from .spellings import QUOTED, SAMPLE_ROWS, SPELT, ZONED_TIMES, Cells, Form, as_text

_PADDED = r"^0[0-9]+(\.[0-9]+)?$"


@dataclass
class Compared:
    """A column that a condition names. A cell of a CSV file has no type, so the column's uses help to read it."""

    name: str
    uses: set[str]  # as `uses_of` gives them
    texts: list[str]  # that it is compared with

    def __post_init__(self) -> None:
        self.reads_text = bool(self.texts) or "searched" in self.uses
        self._named_words = [text for text in self.texts if text in MISSING[1:]]
        self._noted = set(self.texts)  # missing words, such as NA, that need no note
        self._kinds: dict[bool, str | None] = {}  # by whether it was stored as text
        self._is_ranked: set[bool] = set()  # whether its text had an order, in each part of the source
        # Where it is compared with the likes of '09': a cell of another width, and whether it is surely text.
        self.unpadded, self.is_text = "", False

    def _reads_times(self, options: ReadOptions) -> bool:
        if "timed" in self.uses or not re.search("[0-9]", "".join(self.texts)):
            return "timed" in self.uses
        return not as_times(pl.Series(self.texts), options.time_pattern).has_nulls()

    def _has_format(self, dtype: pl.DataType, options: ReadOptions) -> bool:
        return bool(options.time_format) and not dtype.is_temporal() and self._reads_times(options)

    def _may_spell_values(self, role: str, options: ReadOptions) -> bool:
        """Whether stored text may be numbers or times. It is neither, unless the user treats it as such."""
        is_asked = role not in ("label", "copy") or bool(self.uses & {"ordered", "instants"})
        return is_asked or bool(options.time_pattern) or self._reads_times(options)

    def is_as_stored(self, dtype: pl.DataType, role: str, options: ReadOptions) -> bool:
        """Whether a stored column of this type is compared just as it is."""
        is_text = isinstance(dtype, pl.String | pl.Categorical | pl.Enum)
        is_parsed = self._has_format(dtype, options) or self.name in options.text or options.na_values
        return not (is_parsed or (is_text and self._may_spell_values(role, options)))

    def read(self, cells: Cells, role: str) -> pl.Series:
        """The column as it is compared."""
        name, options, form = self.name, cells.options, cells.form_of(self.name)
        column = cells.frame[name]
        if name in cells.labels and self.reads_text:
            column = labelled(column, cells.labels[name])
        has_format = self._has_format(column.dtype, options)
        if column.dtype == pl.Object or name in options.text or (has_format and options.time_pattern):
            column = as_text(column)
        levels = ordered_levels(column) if "ordered" in self.uses else []
        if (column := plain(column, column.dtype)).dtype == pl.String:
            kind = self._kinds.get(is_stored := form == "typed") or self._kind(column, form, role, options)
            self._kinds[is_stored] = kind
            if kind == TEXT:
                self.is_text |= form not in SPELT
                if not is_stored or options.na_values:
                    column = by_distinct(column, partial(self._text, form, options))
                self._is_ranked.update([bool(levels)] if column.count() else [])
                if len(self._is_ranked) > 1:
                    raise Unusable(f"the levels of {name!r} have an order in only some parts of the source")
                return column.cast(pl.Enum(levels)) if levels else column
            if kind == ZONED_TIMES and "instants" not in self.uses:  # each is on its own clock
                column, kind = column.str.strip_chars().str.replace(ISO_OFFSET, "$1"), TIMES
            # A float would take a long identifier for its neighbours.
            whole = column.cast(pl.Int64, strict=False)
            column = whole if kind != TIMES and whole.count() == column.count() else column
            column = spellings.typed(column, cells, {name: kind} if kind else {})
        column = spellings.without_numbers(column, options)
        if has_format and options.time_format in source.UNITS and column.dtype.is_numeric():
            return (spellings.seconds(column, cells) * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
        return column

    def _kind(self, column: pl.Series, form: Form, role: str, options: ReadOptions) -> str | None:
        """What to read a column of text as, or None while it has only missing cells."""
        uses, texts = self.uses, self.texts
        is_text = self.name in options.text or "searched" in uses or uses == {"tested"}
        if is_text or (form == "typed" and not self._may_spell_values(role, options)):
            return TEXT
        sample = column.drop_nulls().head(SAMPLE_ROWS)
        kind, reads_times = spellings.kind_of(sample, options), self._reads_times(options)
        if reads_times and options.time_pattern and read_times(sample, options.time_pattern).count():
            return TIMES
        if kind in (TIMES, ZONED_TIMES):
            return kind if reads_times or "ordered" in uses or not texts else TEXT
        if "ordered" in uses and spellings.kind_of(texts, options) in (TIMES, ZONED_TIMES):
            return TIMES if kind == TEXT else kind  # so it is refused, and not ordered by its spelling
        is_stored = form not in SPELT and role in ("label", "copy")
        if is_stored or any(re.match(_PADDED, text) or text in MISSING for text in texts):
            return TEXT
        if not texts or reads_times:
            return kind
        if "ordered" in uses:
            return kind or TEXT
        are_digits = all(map(source.PLAIN_NUMBER.fullmatch, texts))  # as in zip = '10001'
        return TEXT if are_digits or spellings.has_words(column, options) else kind

    def _text(self, form: Form, options: ReadOptions, cells: pl.Series) -> pl.Series:
        """Distinct cells as text. A word such as NA is text too, unless the condition asks what is missing."""
        is_given = self.name in options.text or bool(self._named_words)
        text = present_text(cells, form, options, is_given or not self.uses & {"tested", "filled"})
        if form not in SPELT or self.name in options.text:
            return text
        for word in sorted(set(text.filter(text.is_in(MISSING) & ~cells.str.contains(QUOTED))) - self._noted):
            self._noted.add(word)
            advice = f"if it means missing, use `na_values={[word]!r}`"
            log.warning(f"column {self.name!r}: the condition takes {word!r} as text; {advice}")
        if is_given or "searched" in self.uses or any(t.endswith(".0") for t in self.texts):
            return text
        text = text.str.replace(r"^(-?\d+)\.0$", "$1")
        for padded in filter(re.compile(_PADDED).match, self.texts):
            self.is_text |= text.str.contains(_PADDED).any()
            others = text.filter(text.str.contains("^[0-9]+$") & (text.str.len_bytes() != len(padded)))
            self.unpadded = self.unpadded or next(iter(others), "")
        return text

    def with_named_words(self, keys: pl.Series, form: Form) -> pl.Series:
        """A word such as NA that the condition names is a key too, as if it stood in quotes."""
        words = self._named_words if form in SPELT else []
        return keys.replace({word: word + QUOTED for word in words}) if words else keys


class Where:
    def __init__(self, condition: str | pl.Expr) -> None:
        self.text, sql = str(condition), condition if isinstance(condition, str) else ""
        self._compiled: dict[str, pl.Expr] = {}  # by schema
        self._is_sql = bool(sql)
        with self._explained():
            self._root = parsed(condition)
            self.columns = [QuotedName(name) if f'"{name}"' in sql else name for name in self._root.columns]
            if not self.columns:
                raise Unusable("it names no column; text goes in 'single quotes', and a name in \"double\"")
            self.compared = {name: Compared(name, *uses_of(name, self._root)) for name in self.columns}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (Unusable, pl.exceptions.PolarsError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            if "||" in self.text:
                cause += f". In SQL, || joins text; for either: {self.text.replace('||', 'or')}"
            raise StreamolsError(f"cannot use `where={self.text!r}`: {cause}") from None

    def pushed(self, schema: pl.Schema, options: ReadOptions, roles: Columns) -> list[pl.Expr]:
        """Filters on stored columns that keep at least the rows that hold, if they are compared just as stored."""
        if not all(self.compared[name].is_as_stored(schema[name], roles[name], options) for name in schema):
            return []
        compiler, parts = Compiler(schema, options.time_pattern, set(), self._is_sql), []
        with self._explained():
            for part in self._root.conjuncts():
                # To polars NaN is a value, and to us it is missing, so those rows are decided later.
                undecided = (pl.col(name).is_nan() for name in part.columns if schema[name].is_float())
                parts.append(pl.any_horizontal(compiler.truth(compiler.build(part)), *undecided))
        return parts

    def holds(self, cells: Cells, roles: Columns) -> pl.Series:
        """For each row. It does not hold where a value that it needs is missing."""
        with self._explained():
            read = (each.read(cells, roles.get(name, "copy")) for name, each in self.compared.items())
            # A column of nothing has no type yet, and compares with any.
            values = pl.DataFrame([c if c.count() else pl.Series(c.name, [None] * len(c)) for c in read])
            zoneless = {name for name in self.columns if cells.frame[name].dtype == pl.String}
            if (key := repr((values.schema, sorted(zoneless)))) not in self._compiled:
                compiler = Compiler(values.schema, cells.options.time_pattern, zoneless, self._is_sql)
                self._compiled[key] = compiler.truth(compiler.build(self._root)).fill_null(False).alias("\0")
            return values.fill_nan(None).with_columns(self._compiled[key])["\0"]

    def check_padding(self) -> None:
        """Refuse '09' against a column in which no number has had a leading zero. Only the last row can settle that."""
        for name, column in self.compared.items():
            if column.unpadded and not column.is_text:
                problem = f"it has text with a leading zero, but {name!r} holds plain numbers"
                advice = f"write numbers without quotes, or read the column as text with `text={[name]!r}`"
                with self._explained():
                    raise Unusable(f"{problem}, such as {column.unpadded}; {advice}")

    def chosen(self, batch: SourceBatch, options: ReadOptions) -> SourceBatch:
        """The rows of a caller's frame for which it holds."""
        with spellings.cells_in(batch, self.columns, options) as cells:
            kept = self.holds(cells, {}).arg_true().to_numpy().astype(np.intp)
        rows: Data = batch.rows  # a range, or a pandas index
        rows = pl.Series(kept + rows.start) if isinstance(rows, range) else rows[kept]
        return replace(batch, frame=Table(batch.frame).take(kept).data, rows=rows)


def compared_columns(where: str | pl.Expr | None) -> list[str]:
    return [] if where is None else Where(where).columns


class Filtered(source.Consumers[Summable]):
    """A consumer of frames that gets the rows for which a condition holds, with their times read.

    `spelt` are the columns that are in the time format.
    """

    def __init__(self, consumer: Summable, where: Where | None, options: ReadOptions, spelt: Collection[str]):
        super().__init__([consumer])
        self._where, self._options, self._spelt = where, options, spelt

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self._where.columns if self._where else (), "copy"), **self[0].columns}

    def take(self, batch: SourceBatch) -> None:
        if self._where:
            batch = self._where.chosen(batch, self._options)
        if self._options.time_format:
            batch = spellings.with_times(batch, self[0].columns, self._spelt, self._options)
        feed(self[0], batch)

    def blank(self) -> Self:
        return type(self)(self[0].blank(), self._where, self._options, self._spelt)
