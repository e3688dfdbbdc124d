"""CSV and TSV. polars reads clean blocks straight to numbers; any other block is read cell by cell."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import polars as pl

from ..errors import StreamolsError
from . import cells
from .batch import log
from .header import find_header, records
from .names import require, respelt
from .open_file import SAMPLE_ROWS, ColumnTypes, FilePart, Flaw, typed_part
from .options import MISSING, ReadOptions
from .quoting import Quoting, without_lone_returns
from .text import Head, TextFile, decoded


class Delimited(TextFile):
    def __init__(self, head: Head, wanted: Collection[str], options: ReadOptions) -> None:
        header, text = find_header(head, wanted, options), head.text()
        offset = head.start + len(text[: header.end].encode())
        super().__init__(head, replace(options, separator=header.separator), offset, header.row + 1)
        self.names, self.separator = respelt(header.names, wanted), header.separator
        require(wanted, self.names, self.origin)
        for name in wanted:
            if self.names.count(name) > 1:
                raise StreamolsError(f"{self.origin} has more than one column named {name!r}")
        if header.row > 1:
            log.warning(f"{self.origin}: the header is row {header.row}; the rows above it are left out")
        separator = re.escape(self.separator.encode())
        self._empty_row = re.compile(rb'\n[ \t\r"%s]*\n' % separator)
        self._header, self._quoting = [name.strip() for name in header.names], Quoting(self.separator)
        self._tokens_seen = set(options.na_values)  # each token that polars looks for slows it down
        self._first_rows = text[header.end :]
        # The decimal mark is in doubt between semicolons, and wherever a cell may hold a comma.
        if self.separator == ";" or ('"' if self.separator == "," else ",") in self._first_rows:
            self.options = cells.with_decimal_mark(self.sample, self.options, self.origin)

    @cached_property
    def sample(self) -> pl.DataFrame:
        first = records(self._first_rows, self.separator, SAMPLE_ROWS)
        kept = [
            record
            for row, (record, _) in enumerate(first, self.first_row)
            if row not in self.options.skip_rows
        ]
        return cells.all_present(self._named(self._frame(kept), dict.fromkeys(self.names)), self.options)

    def record_end(self, data: bytes) -> int:
        return self._quoting.record_end(data)

    def parse(self, block: bytes, columns: ColumnTypes) -> FilePart:
        # polars would take a block that starts with x^ for compressed data.
        if self.separator == " " or block.startswith(b"x^") or self._quoting.has_stray(block):
            return self._irregular(block, columns)
        block = without_lone_returns(block)
        if part := self._clean(block, columns):
            return part
        frame = self._read(block, range(len(self.names)), {})
        return self._irregular(block, columns) if frame is None else self._cell_by_cell(frame, columns)

    def _clean(self, block: bytes, columns: ColumnTypes) -> FilePart | None:
        options = self.options
        numeric = {name: dtype for name, (_, dtype) in columns.items() if dtype.is_numeric()}
        if options.thousands:
            numeric = {}
        elif options.decimal_mark == "," and b"." in block:  # polars would still read 1.234 as a fraction
            block, numeric = (
                (block.replace(b".", b"!"), numeric) if len(numeric) == len(columns) else (block, {})
            )
        frame = self._read(block, sorted(map(self.names.index, columns)), numeric)
        if frame is None:
            return None
        labels = {name for name, (_, dtype) in columns.items() if dtype == cells.TEXT}
        named = {name: frame[str(self.names.index(name))] for name in columns}
        named.update((name, cells.labels(named[name], options)) for name in labels)
        others = {name: column for name, column in columns.items() if name not in labels}
        part = typed_part(pl.DataFrame(named), range(frame.height), frame.height, others, options)
        may_have_empty_rows = all(column.has_nulls() for column in part.frame)
        return None if part.flaws or (may_have_empty_rows and self._has_empty_row(block)) else part

    def _has_empty_row(self, block: bytes) -> bool:
        return self._empty_row.search(b"\n" + block.removesuffix(b"\n") + b"\n") is not None

    def _read(
        self, block: bytes, places: Iterable[int], dtypes: dict[str, pl.DataType]
    ) -> pl.DataFrame | None:
        # polars ignores surplus cells when it reads only some columns, so a spare column catches them.
        schema = {str(i): dtypes.get(name, cells.TEXT) for i, name in enumerate(self.names)}
        try:
            frame = pl.read_csv(
                block,
                has_header=False,
                separator=self.separator,
                schema={**schema, "spare": cells.TEXT},
                columns=[*places, len(schema)],
                missing_columns="insert",
                null_values=list(self._tokens_seen) if dtypes and self._tokens_seen else None,
                decimal_comma=self.options.decimal_mark == ",",
            )
        except pl.exceptions.PolarsError:
            return None
        return frame if frame.drop_in_place("spare").null_count() == frame.height else None

    def _irregular(self, block: bytes, columns: ColumnTypes) -> FilePart:
        width = len(self.names)
        rows = [record for record, _ in records(decoded(block, self.origin), self.separator)]
        flaws: dict[int, Flaw] = {
            row: (None, f"it has {len(record)} cells, but there are {width} column names")
            for row, record in enumerate(rows)
            if len(record) > width and any(map(str.strip, record[width:]))
        }
        if self.record_end(block + b"\n") <= len(block):
            flaws[len(rows) - 1] = (None, "a quote opens here and is never closed")
        part = self._cell_by_cell(self._frame(rows), columns, keep=flaws)
        return replace(part, flaws={**part.flaws, **flaws})

    def _cell_by_cell(
        self, frame: pl.DataFrame, columns: ColumnTypes, keep: Collection[int] = ()
    ) -> FilePart:
        """Convert a frame of all the columns as text, less its empty rows and repeats of the header."""
        is_empty = pl.all_horizontal(pl.all().str.strip_chars().fill_null("") == "")
        is_header = pl.all_horizontal(
            pl.nth(self.names.index(name)).str.strip_chars(" \ufeff") == self._header[self.names.index(name)]
            for name in columns
        ).fill_null(False)
        is_data = frame.select(~(is_empty | is_header)).to_series().scatter(list(keep), True)
        named = self._named(frame, columns).filter(is_data)
        for column in named:
            self._tokens_seen = self._tokens_seen.union(column.filter(column.is_in(MISSING[1:])).unique())
        return typed_part(named, is_data.arg_true().to_list(), frame.height, columns, self.options)

    def _named(self, frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
        return pl.DataFrame({name: frame[str(self.names.index(name))] for name in names})

    def _frame(self, rows: Iterable[Sequence[str]]) -> pl.DataFrame:
        places = [str(i) for i in range(len(self.names))]
        by_column = itertools.islice(itertools.zip_longest(places, *rows), len(places))
        return pl.DataFrame([pl.Series(column[0], column[1:], cells.TEXT) for column in by_column])
