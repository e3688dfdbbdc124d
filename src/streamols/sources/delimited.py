"""CSV and TSV. polars reads clean blocks straight to numbers; any other block is read cell by cell."""

import itertools
import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import polars as pl

from streamols.errors import StreamolsError
from streamols.sources import cells
from streamols.sources.batch import log
from streamols.sources.header import find_header, records
from streamols.sources.names import folded, require, respelt
from streamols.sources.options import ReadOptions
from streamols.sources.table import SAMPLE_ROWS, Columns, Flaw, Piece, typed_piece
from streamols.sources.text import Head, TextTable, decoded, line_end

_QUOTE = ord('"')


class Delimited(TextTable):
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
        self._quoted = re.compile(rb'(?<![^\n\r%s]) *"[^"]*+(?:""[^"]*+)*+("?)' % separator)
        self._tokens_seen = set(options.na_values)  # each token that polars looks for slows it down
        self.sample = self._sample(text[header.end :])
        self.options = cells.with_decimal_mark(self.sample, self.options, self.origin)

    def _sample(self, text: str) -> pl.DataFrame:
        rows = enumerate(itertools.islice(records(text, self.separator), SAMPLE_ROWS), self.first_row)
        frame = self._frame([record for row, (record, _) in rows if row not in self.options.skip_rows])
        places = {name: self.names.index(name) for name in self.names}
        return pl.DataFrame({name: cells.present(frame[:, i], self.options) for name, i in places.items()})

    def record_end(self, data: bytes) -> int:
        end = line_end(data)
        if b'"' not in data:
            return end
        quotes = self._strict_quotes(data)
        if quotes is None:
            spans = [(cell.start(), cell.end()) for cell in self._quoted.finditer(data + b"\n")]
            quotes = np.array(spans, dtype=np.int64).ravel() - np.tile([0, 1], len(spans))
        while (before := int(np.searchsorted(quotes, end - 1))) % 2:  # the line ends inside a quoted cell
            end = line_end(data, int(quotes[before - 1]))
        return end

    def _strict_quotes(self, data: bytes) -> np.ndarray | None:
        """Where the quotes are, or None if one opens inside a cell (5" nail), where polars loses rows."""
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == _QUOTE)
        opening = quotes[::2]
        before = codes[opening[opening > 0] - 1]
        is_strict = (before == ord(self.separator)) | (before == ord("\n")) | (before == _QUOTE)
        return quotes if is_strict.all() else None

    def parse(self, block: bytes, columns: Columns) -> Piece:
        # polars would take a block that starts with x^ for compressed data.
        is_strict = not block.startswith(b"x^") and (
            b'"' not in block or self._strict_quotes(block) is not None
        )
        if (
            is_strict
            and b"\n" in block
            and self.separator != " "
            and (piece := self._quickly(block, columns))
        ):
            return piece
        return self._carefully(block, columns)

    def _quickly(self, block: bytes, columns: Columns) -> Piece | None:
        options = self.options
        as_numbers = not options.thousands and not (options.decimal == "," and b"." in block)
        native = {name: dtype for name, (_, dtype) in columns.items() if as_numbers and dtype.is_numeric()}
        frame = self._read(block, columns, native) if native else None
        if frame is None:
            frame = self._read(block, columns, {})
            if frame is None:
                return None
            for name in native:
                self._tokens_seen |= set(frame[name].filter(frame[name].is_in(options.missing[1:])).unique())
        labels = [name for name, (_, dtype) in columns.items() if dtype == cells.TEXT]
        frame = frame.with_columns(cells.labels(frame[name], options) for name in labels) if labels else frame
        others = {name: column for name, column in columns.items() if name not in labels}
        piece = typed_piece(frame, range(frame.height), frame.height, others, options)
        may_have_empty_rows = all(column.has_nulls() for column in piece.frame)
        return None if piece.flaws or (may_have_empty_rows and self._has_empty_row(block)) else piece

    def _has_empty_row(self, block: bytes) -> bool:
        last = b"" if block.endswith(b"\n") else b"\n"
        return self._empty_row.search(b"\n" + block + last) is not None

    def _read(self, block: bytes, columns: Columns, native: dict[str, pl.DataType]) -> pl.DataFrame | None:
        # polars ignores surplus cells when it reads only some columns, so a spare column catches them.
        schema = {str(i): native.get(name, cells.TEXT) for i, name in enumerate(self.names)}
        places = {str(self.names.index(name)): name for name in columns}
        try:
            frame = pl.read_csv(
                block,
                has_header=False,
                separator=self.separator,
                schema={**schema, "spare": cells.TEXT},
                columns=[*sorted(map(int, places)), len(schema)],
                missing_columns="insert",
                null_values=list(self._tokens_seen) if native and self._tokens_seen else None,
                decimal_comma=self.options.decimal == ",",
            )
        except pl.exceptions.PolarsError:
            return None
        spare = frame.drop_in_place("spare")
        if spare.null_count() < frame.height or _has_lone_carriage_return(block):
            return None
        frame.columns = [places[place] for place in frame.columns]
        return frame

    def _carefully(self, block: bytes, columns: Columns) -> Piece:
        text, width = decoded(block, self.origin), len(self.names)
        header = [folded(name) for name in self.names]
        rows, kept = [], []
        flaws: dict[int, Flaw] = {}
        for row, (record, _) in enumerate(records(text, self.separator)):
            is_header = (
                record
                and folded(record[0].lstrip("\ufeff")) == header[0]
                and ([folded(cell) for cell in record[1:]] == header[1:])
            )
            if is_header or not any(map(str.strip, record)):
                continue
            if any(map(str.strip, record[width:])):
                flaws[row] = (None, f"it has {len(record)} cells, but there are {width} column names")
            rows.append(row)
            kept.append(record)
        if self.record_end(block + b"\n") <= len(block):
            flaws[row] = (None, "a quote opens here and is never closed")
        frame = self._frame(kept)
        named = pl.DataFrame({name: frame[:, self.names.index(name)] for name in columns})
        piece = typed_piece(named, rows, row + 1, columns, self.options)
        return replace(piece, flaws={**piece.flaws, **flaws})

    def _frame(self, rows: list[list[str]]) -> pl.DataFrame:
        width = len(self.names)
        padded = [row if len(row) == width else (row + [""] * width)[:width] for row in rows]
        return pl.DataFrame(padded, schema={str(i): cells.TEXT for i in range(width)}, orient="row")


def _has_lone_carriage_return(block: bytes) -> bool:
    if b"\r" not in block:
        return False
    codes = np.frombuffer(block, np.uint8)
    return bool((codes[np.flatnonzero(codes[:-1] == ord("\r")) + 1] != ord("\n")).any())
