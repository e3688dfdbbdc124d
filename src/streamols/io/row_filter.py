"""`where`: how a condition reads the columns that it names, and which rows it keeps."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from ..data.tables import Table
from ..data.times import ISO_OFFSET, read_times
from ..errors import StreamolsError
from ..store.provenance import Notes
from . import spellings
from .column_names import QuotedName
from .conditions import Compiler, Unusable, as_times, parsed, plain, uses_of
from .key_cells import as_text, by_distinct, labelled, present_text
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
)
from .spellings import SAMPLE_ROWS, SPELT, ZONED_TIMES, Cells, Form


class Where:
    """A cell of a CSV file has no type, so what the condition does with its column helps to read it."""

    def __init__(self, condition: str | pl.Expr) -> None:
        self.text, sql = str(condition), condition if isinstance(condition, str) else ""
        # By column: each use of it, the text that it is compared with, and the missing words that it has had.
        self._uses: dict[str, set[str]] = defaultdict(set)
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._noted: dict[str, set[str]] = defaultdict(set)
        self._kinds: dict[tuple[str, bool], str | None] = {}  # by name, and whether it was stored as text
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
        if "timed" in self._uses[name] or not self._texts[name]:
            return "timed" in self._uses[name]
        return not as_times(pl.Series(self._texts[name]), options.time_pattern).has_nulls()

    def pushed(
        self, schema: Mapping[str, pl.DataType], options: ReadOptions, roles: Columns
    ) -> pl.Expr | None:
        """A filter on stored columns that keeps at least the rows that hold, if they are compared just as stored."""
        for name, dtype in schema.items():
            is_parsed = dtype == pl.String and self._may_spell_values(name, "typed", roles[name], options)
            if (
                options.na_values
                or name in options.text
                or is_parsed
                or self._has_format(name, dtype, options)
            ):
                return None
        compiler, parts = Compiler(schema, options.time_pattern, set()), []
        with self._explained():
            for part in self._root.conjuncts():
                # To polars NaN is a value, and to us it is missing, so those rows are decided later.
                undecided = (pl.col(name).is_nan() for name in part.columns if schema[name].is_float())
                parts.append(pl.any_horizontal(compiler.truth(compiler.build(part)), *undecided))
        return pl.all_horizontal(parts)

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

    def _may_spell_values(self, name: str, form: Form, role: str, options: ReadOptions) -> bool:
        """Whether text may be numbers or times. Stored text is neither, unless the user has said so."""
        is_asked = role not in ("label", "copy") or "timed" in self._uses[name]
        return form != "typed" or is_asked or bool(options.time_pattern)

    def _read(self, column: pl.Series, cells: Cells, role: str) -> pl.Series:
        """A column as it is compared."""
        name, options, form = column.name, cells.options, cells.form_of(column.name)
        if name in cells.labels and self.reads_text(name):
            column = labelled(column, cells.labels[name])
        has_format = self._has_format(name, column.dtype, options)
        if column.dtype == pl.Object or name in options.text or (has_format and options.time_pattern):
            column = as_text(column)
        if (column := plain(column, column.dtype)).dtype == pl.String:
            origin = name, form == "typed"
            kind = self._kinds[origin] = self._kinds.get(origin) or self._kind(column, form, role, options)
            if kind == TEXT:
                is_as_stored = form == "typed" and not options.na_values
                return column if is_as_stored else by_distinct(column, partial(self._text, form, options))
            if kind == ZONED_TIMES and "instants" not in self._uses[name]:  # each is on its own clock
                column, kind = column.str.strip_chars().str.replace(ISO_OFFSET, "$1"), TIMES
            whole = column.cast(
                pl.Int64, strict=False
            )  # a float would take a long identifier for its neighbours
            column = whole if kind != TIMES and whole.count() == column.count() else column
            column = spellings.typed(column, cells, {name: kind} if kind else {})
        column = spellings.without_numbers(column, options)
        if has_format and options.time_format in UNITS and column.dtype.is_numeric():
            return (spellings.seconds(column, cells) * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
        return column

    def _text(self, form: Form, options: ReadOptions, cells: pl.Series) -> pl.Series:
        """Text is read as keys are, but a word such as NA is not missing if the condition names it."""
        name, texts = cells.name, self._texts[cells.name]
        is_verbatim = name in options.text or not set(MISSING[1:]).isdisjoint(texts)
        text = present_text(
            cells, form, options, is_verbatim, self._noted[name] if self.reads_text(name) else None
        )
        keeps_point = is_verbatim or "searched" in self._uses[name] or any(t.endswith(".0") for t in texts)
        return text if keeps_point or form not in SPELT else text.str.replace(r"^(-?\d+)\.0$", "$1")

    def _kind(self, column: pl.Series, form: Form, role: str, options: ReadOptions) -> str | None:
        """What to read a column of text as, or None while it has only missing cells."""
        name, uses, texts = column.name, self._uses[column.name], self._texts[column.name]
        is_text = name in options.text or "searched" in uses or uses == {"tested"}
        if is_text or not self._may_spell_values(name, form, role, options):
            return TEXT
        sample = column.drop_nulls().head(SAMPLE_ROWS)
        kind, reads_times = spellings.kind_of(sample, options), self._reads_times(name, options)
        if reads_times and options.time_pattern and read_times(sample, options.time_pattern).count():
            return TIMES
        if kind in (TIMES, ZONED_TIMES):
            return kind if reads_times or "ordered" in uses or not texts else TEXT
        is_stored = form not in SPELT and role in ("label", "copy")
        if is_stored or any(re.match(r"0\d", text) or text in MISSING for text in texts):
            return TEXT
        if texts and "ordered" not in uses and not reads_times:  # such as zip = '10001', or code <> 'other'
            return (
                TEXT
                if all(map(PLAIN_NUMBER.fullmatch, texts)) or spellings.has_words(column, options)
                else kind
            )
        return kind

    def chosen(self, batch: SourceBatch, options: ReadOptions) -> SourceBatch:
        """The rows of a caller's frame for which it holds."""
        with spellings.cells_in(batch, self.columns, options) as cells:
            kept = self.holds(cells, {}).arg_true().to_numpy().astype(np.intp)
        return replace(
            batch, frame=Table(batch.frame).take(kept).data, rows=np.asarray(batch.rows)[kept].tolist()
        )


def compared_columns(where: str | pl.Expr | None) -> list[str]:
    return [] if where is None else Where(where).columns


@dataclass
class Filtered:
    """A consumer of frames that passes on only the rows for which a condition holds."""

    consumer: Summable
    where: Where

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.where.columns, "copy"), **self.consumer.columns}

    @property
    def position(self) -> Notes:
        return self.consumer.position

    def take(self, batch: SourceBatch) -> None:
        feed(self.consumer, self.where.chosen(batch, ReadOptions()))

    def blank(self) -> Self:
        return replace(self, consumer=self.consumer.blank())

    def to_bytes(self) -> bytes:
        return self.consumer.to_bytes()

    def add(self, result: bytes) -> None:
        self.consumer.add(result)
