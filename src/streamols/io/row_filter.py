"""`where`: how a condition reads the columns that it names, and which rows it keeps."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from ..data.categories import ordered_levels
from ..data.tables import Table
from ..data.times import ISO_OFFSET, read_times
from ..errors import StreamolsError
from ..store.provenance import Notes
from . import spellings
from .column_names import QuotedName
from .conditions import Compiler, Unusable, as_times, parsed, plain, uses_of
from .key_cells import by_distinct, labelled, present_text
from .source import (
    MISSING,
    PLAIN_NUMBER,
    TEXT,
    TIMES,
    UNITS,
    Columns,
    ReadOptions,
    SourceBatch,
    Summable,
    feed,
    log,
)
from .spellings import QUOTED, SAMPLE_ROWS, SPELT, ZONED_TIMES, Cells, Form, as_text

_PADDED = r"^0[0-9]+(\.[0-9]+)?$"


class Where:
    """A cell of a CSV file has no type, so what the condition does with its column helps to read it."""

    def __init__(self, condition: str | pl.Expr) -> None:
        self.text, sql = str(condition), condition if isinstance(condition, str) else ""
        # By column: each use of it, the text that it is compared with, and the missing words that it has had.
        self._uses: dict[str, set[str]] = defaultdict(set)
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._noted: dict[str, set[str]] = defaultdict(set)
        self._kinds: dict[tuple[str, bool], str | None] = {}  # by name, and whether it was stored as text
        self._is_ranked: dict[str, bool] = {}  # whether a column's type gives its text an order
        # For text that is compared with the likes of '09': a cell of another width, or None once it is surely text.
        self._unpadded: dict[str, str | None] = {}
        self._compiled: dict[str, pl.Expr] = {}  # by schema
        with self._explained():
            self._root = parsed(condition)
            self.columns = [QuotedName(name) if f'"{name}"' in sql else name for name in self._root.columns]
            if not self.columns:
                raise Unusable("it names no column; text goes in 'single quotes', and a name in \"double\"")
            for node in self._root.walk():
                for name in (each.columns[0] for each in node.operands if each.op == "Column"):
                    uses, texts = uses_of(node)
                    self._uses[name] |= uses
                    self._texts[name] += texts

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (Unusable, pl.exceptions.PolarsError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            if "||" in self.text:
                cause += f". In SQL, || joins text; for either: {self.text.replace('||', 'or')}"
            raise StreamolsError(f"cannot use `where={self.text!r}`: {cause}") from None

    def reads_text(self, name: str) -> bool:
        return bool(self._texts[name]) or "searched" in self._uses[name]

    def _reads_times(self, name: str, options: ReadOptions) -> bool:
        if "timed" in self._uses[name] or not re.search("[0-9]", "".join(self._texts[name])):
            return "timed" in self._uses[name]
        return not as_times(pl.Series(self._texts[name]), options.time_pattern).has_nulls()

    def pushed(self, schema: pl.Schema, options: ReadOptions, roles: Columns) -> list[pl.Expr]:
        """Filters on stored columns that keep at least the rows that hold, if they are compared just as stored."""
        for name, dtype in schema.items():
            is_text = isinstance(dtype, pl.String | pl.Categorical | pl.Enum)
            is_parsed = self._has_format(name, dtype, options) or name in options.text or options.na_values
            if is_parsed or (is_text and self._may_spell_values(name, roles[name], options)):
                return []
        compiler, parts = Compiler(schema, options.time_pattern, set()), []
        with self._explained():
            for part in self._root.conjuncts():
                # To polars NaN is a value, and to us it is missing, so those rows are decided later.
                undecided = (pl.col(name).is_nan() for name in part.columns if schema[name].is_float())
                parts.append(pl.any_horizontal(compiler.truth(compiler.build(part)), *undecided))
        return parts

    def holds(self, cells: Cells, roles: Columns) -> pl.Series:
        """For each row. It does not hold where a value that it needs is missing."""
        read = (self._read(cells.frame[name], cells, roles.get(name, "copy")) for name in self.columns)
        # A column of nothing has no type yet, and compares with any.
        values = pl.DataFrame([c if c.count() else pl.Series(c.name, [None] * len(c)) for c in read])
        with self._explained():
            zoneless = {name for name in self.columns if cells.frame[name].dtype == pl.String}
            if (key := repr((values.schema, sorted(zoneless)))) not in self._compiled:
                compiler = Compiler(values.schema, cells.options.time_pattern, zoneless)
                self._compiled[key] = compiler.truth(compiler.build(self._root)).fill_null(False).alias("\0")
            return values.fill_nan(None).with_columns(self._compiled[key])["\0"]

    def _has_format(self, name: str, dtype: pl.DataType, options: ReadOptions) -> bool:
        return bool(options.time_format) and not dtype.is_temporal() and self._reads_times(name, options)

    def _may_spell_values(self, name: str, role: str, options: ReadOptions) -> bool:
        """Whether stored text may be numbers or times. It is neither, unless the user treats it as such."""
        is_asked = role not in ("label", "copy") or "ordered" in self._uses[name]
        return is_asked or bool(options.time_pattern) or self._reads_times(name, options)

    def _read(self, column: pl.Series, cells: Cells, role: str) -> pl.Series:
        """A column as it is compared."""
        name, options, form = column.name, cells.options, cells.form_of(column.name)
        if name in cells.labels and self.reads_text(name):
            column = labelled(column, cells.labels[name])
        has_format = self._has_format(name, column.dtype, options)
        if column.dtype == pl.Object or name in options.text or (has_format and options.time_pattern):
            column = as_text(column)
        levels = ordered_levels(column) if "ordered" in self._uses[name] else []
        if (column := plain(column, column.dtype)).dtype == pl.String:
            origin = name, form == "typed"
            kind = self._kinds[origin] = self._kinds.get(origin) or self._kind(column, form, role, options)
            if kind == TEXT:
                if form not in SPELT:
                    self._unpadded[name] = None
                if form != "typed" or options.na_values:
                    column = by_distinct(column, partial(self._text, form, options))
                if column.count() and self._is_ranked.setdefault(name, bool(levels)) != bool(levels):
                    self._refuse(f"the levels of {name!r} have an order in only some parts of the source")
                return column.cast(pl.Enum(levels)) if levels else column
            if kind == ZONED_TIMES and "instants" not in self._uses[name]:  # each is on its own clock
                column, kind = column.str.strip_chars().str.replace(ISO_OFFSET, "$1"), TIMES
            # A float would take a long identifier for its neighbours.
            whole = column.cast(pl.Int64, strict=False)
            column = whole if kind != TIMES and whole.count() == column.count() else column
            column = spellings.typed(column, cells, {name: kind} if kind else {})
        column = spellings.without_numbers(column, options)
        if has_format and options.time_format in UNITS and column.dtype.is_numeric():
            return (spellings.seconds(column, cells) * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
        return column

    def _text(self, form: Form, options: ReadOptions, cells: pl.Series) -> pl.Series:
        """Distinct cells as text. A word such as NA is text too, unless the condition asks what is missing."""
        name, texts, uses = cells.name, self._texts[cells.name], self._uses[cells.name]
        is_given = name in options.text or bool(self._named_words(name))
        text = present_text(cells, form, options, is_given or not uses & {"tested", "filled"})
        if form not in SPELT or name in options.text:
            return text
        words = text.filter(text.is_in(MISSING) & ~cells.str.contains(QUOTED))
        for word in sorted(set(words) - {*texts, *self._noted[name]}):
            self._noted[name].add(word)
            advice = f"if it means missing, use `na_values={[word]!r}`"
            log.warning(f"column {name!r}: the condition takes {word!r} as text; {advice}")
        if is_given or "searched" in uses or any(t.endswith(".0") for t in texts):
            return text
        text = text.str.replace(r"^(-?\d+)\.0$", "$1")
        for padded in filter(re.compile(_PADDED).match, texts):
            if text.str.contains(_PADDED).any():
                self._unpadded[name] = None
            for cell in text.filter(text.str.contains("^[0-9]+$") & (text.str.len_bytes() != len(padded)))[
                :1
            ]:
                self._unpadded.setdefault(name, cell)
        return text

    def check_padding(self) -> None:
        """Refuse '09' against a column in which no number has had a leading zero. Only the last row can settle that."""
        for name, cell in self._unpadded.items():
            if cell is not None:
                self._refuse(
                    f"it has text with a leading zero, but {name!r} holds plain numbers, such as {cell}; "
                    f"write numbers without quotes, or read the column as text with `text={[name]!r}`"
                )

    def _refuse(self, cause: str) -> None:
        with self._explained():
            raise Unusable(cause)

    def _named_words(self, name: str) -> list[str]:
        return [text for text in self._texts[name] if text in MISSING[1:]]

    def with_named_words(self, keys: pl.Series, form: Form) -> pl.Series:
        """A word such as NA that the condition names is a key too, as if it stood in quotes."""
        words = self._named_words(keys.name) if form in SPELT else []
        return keys.replace({word: word + QUOTED for word in words}) if words else keys

    def _kind(self, column: pl.Series, form: Form, role: str, options: ReadOptions) -> str | None:
        """What to read a column of text as, or None while it has only missing cells."""
        name, uses, texts = column.name, self._uses[column.name], self._texts[column.name]
        is_text = name in options.text or "searched" in uses or uses == {"tested"}
        if is_text or (form == "typed" and not self._may_spell_values(name, role, options)):
            return TEXT
        sample = column.drop_nulls().head(SAMPLE_ROWS)
        kind, reads_times = spellings.kind_of(sample, options), self._reads_times(name, options)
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
        are_digits = all(map(PLAIN_NUMBER.fullmatch, texts))  # as in zip = '10001'
        return TEXT if are_digits or spellings.has_words(column, options) else kind

    def chosen(self, batch: SourceBatch, options: ReadOptions) -> SourceBatch:
        """The rows of a caller's frame for which it holds."""
        with spellings.cells_in(batch, self.columns, options) as cells:
            kept = self.holds(cells, {}).arg_true().to_numpy().astype(np.intp)
        rows = np.asarray(batch.rows)[kept].tolist()
        return replace(batch, frame=Table(batch.frame).take(kept).data, rows=rows)


def compared_columns(where: str | pl.Expr | None) -> list[str]:
    return [] if where is None else Where(where).columns


@dataclass
class Filtered:
    """A consumer of frames that passes on the rows for which a condition holds, with their times read."""

    consumer: Summable
    where: Where | None
    options: ReadOptions = field(default_factory=ReadOptions)
    spelt_times: Collection[str] = ()  # the columns that are in the time format

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.where.columns if self.where else (), "copy"), **self.consumer.columns}

    @property
    def position(self) -> Notes:
        return self.consumer.position

    def take(self, batch: SourceBatch) -> None:
        if self.where:
            batch = self.where.chosen(batch, self.options)
        if self.options.time_format:
            batch = spellings.with_times(batch, self.consumer.columns, self.spelt_times, self.options)
        feed(self.consumer, batch)

    def blank(self) -> Self:
        return replace(self, consumer=self.consumer.blank())

    def to_bytes(self) -> bytes:
        return self.consumer.to_bytes()

    def add(self, result: bytes) -> None:
        self.consumer.add(result)
