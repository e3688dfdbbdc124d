"""CSV and TSV. polars reads the wanted cells; a block that it would misread is first written anew."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain, repeat, zip_longest
from operator import and_

import numpy as np
import polars as pl

from ..column_names import respelt
from ..decoder import Decoder
from ..source import MISSING, ColumnTypes, ReadOptions, log
from ..spellings import QUOTED, ROW, SAMPLE_ROWS, Flaws, Form, content_in, decimal_mark, numbered
from .table_rows import find_header, is_number, label_among, records, total_hints
from .text_file import FilePart, Head, Mark, Parser, TextFile, decoded, line_end

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_PIECE = 1 << 19  # bytes compared at once, which stay in the cache
_QUOTED = re.compile(rb'"[^"]*+(?:""[^"]*+)*+"?')


class CsvBlock:
    """Records that should have `width` cells, and their layout.

    Separators, line feeds and quotes are kept as bits, 64 to a word: listing them would take as long as parsing.
    A quote opens only at the start of a cell. Elsewhere (5" nail) it is stray, polars would lose rows, and of all
    this only `length` can be trusted.
    """

    def __init__(self, data: bytes, separator: str, width: int) -> None:
        self.data, self.separator, self.width = data, separator, width
        self.has_stray_quote = self.has_quoted_lines = False
        if b'"' not in data:
            return
        quotes, separators, line_feeds = self._bits(_QUOTE), self._separators, self._line_feeds
        inside = quotes.copy()
        for shift in (1, 2, 4, 8, 16, 32):  # each bit becomes the parity of the quotes up to it
            inside ^= inside << shift
        inside[1:] ^= -np.bitwise_xor.accumulate(inside >> 63)[:-1]
        before = quotes | separators | line_feeds
        starts = before << 1 | np.append(np.uint64(1), before[:-1] >> 63)
        self.has_stray_quote = bool((quotes & inside & ~starts).any())
        self.has_quoted_lines = bool((line_feeds & inside).any())
        self._separators, self._line_feeds = separators & ~inside, line_feeds & ~inside

    @cached_property
    def _separators(self) -> np.ndarray:
        return self._bits(ord(self.separator))

    @cached_property
    def _line_feeds(self) -> np.ndarray:
        return self._bits(_LF)

    def _bits(self, byte: int) -> np.ndarray:
        codes = np.frombuffer(self.data, np.uint8)
        pieces = (codes[start : start + _PIECE] == byte for start in range(0, len(codes), _PIECE))
        packed = [np.packbits(piece, bitorder="little") for piece in pieces]
        return np.concatenate([*packed, np.zeros(-len(packed[-1]) % 8, np.uint8)]).view("<u8")

    @property
    def length(self) -> int:
        """That of the whole records."""
        end, data = line_end(self.data), self.data
        if self.has_stray_quote or self.has_quoted_lines or (data[end - 1 : end] == b"\r" and b'"' in data):
            quotes = np.flatnonzero(np.frombuffer(data, np.uint8) == _QUOTE)
            if self.has_stray_quote:
                quotes = np.fromiter(self._enclosing_quotes(data + b"\n"), np.int64)
            while (before := int(np.searchsorted(quotes, end - 1))) % 2:  # the line ends in a quoted cell
                end = line_end(data, int(quotes[before - 1]))
        return end

    def _enclosing_quotes(self, data: bytes) -> Iterator[int]:
        """The first and last byte of each quoted cell. One that is left open runs to the end."""
        place, separator = 0, ord(self.separator)
        while (quote := data.find(b'"', place)) >= 0:
            place, before = quote + 1, quote - 1
            while data[before] == _SPACE != separator:
                before -= 1
            if data[before] in (separator, _LF, _CR) and (cell := _QUOTED.match(data, quote)):
                place = cell.end()
                yield from (quote, place - 1)

    @cached_property
    def ends(self) -> np.ndarray:
        """The offset of each record's line feed."""
        octets = self._line_feeds.view(np.uint8)
        places = np.flatnonzero(octets != 0)
        bits = np.flatnonzero(np.unpackbits(octets[places], bitorder="little").view(bool))
        return places[bits >> 3] << 3 | bits & 7

    def widths(self) -> np.ndarray:
        """The number of cells in each record."""
        separators, words = self._separators, self.ends >> 6
        later = np.bitwise_count(separators[words] >> (self.ends & 63).view(np.uint64))
        return np.diff(np.cumsum(np.bitwise_count(separators), dtype=np.int64)[words] - later, prepend=0) + 1

    def read(self, places: Sequence[int], floats: Mapping[int, str], comma: bool = False) -> pl.DataFrame:
        """Some columns, as text but for `floats`, each of which has a word for a missing value.

        Where all are read and some are floats, polars refuses a row that has too many cells.
        """
        # polars takes the width from the first line, and one that starts with x^ for compressed data.
        first, names = self.data[: self.data.find(b"\n")], list(map(str, range(self.width)))
        is_plain = first.count(self.separator.encode()) == self.width - 1 and first[:1] not in b"x\r"
        header = b"" if is_plain and b'"' not in first else self.separator.join(names).encode() + b"\n"
        return pl.read_csv(
            # Among decimal commas polars would still read 1.234 as a fraction.
            header + (self.data.replace(b".", b"!") if comma else self.data),
            has_header=bool(header),
            separator=self.separator,
            schema={name: pl.Float64 if i in floats else pl.String for i, name in enumerate(names)},
            columns=places,
            null_values={str(i): word for i, word in floats.items() if word} or None,
            decimal_comma=comma,
            truncate_ragged_lines=not floats,
        )

    def record(self, row: int) -> str:
        return self.data[self.ends[row - 1] + 1 if row else 0 : self.ends[row] + 1].decode(errors="replace")

    def cells(self, row: int) -> list[str]:
        [record] = records(self.record(row), self.separator, 1)
        return [cell.strip(" \t\ufeff" + QUOTED) for cell in record.cells]

    def rows_at(self, offsets: list[int] | np.ndarray) -> list[int]:
        return np.unique(np.searchsorted(self.ends, offsets)).tolist() if len(offsets) else []

    def rows_of_several_lines(self) -> list[int]:
        line_feeds = np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord("\n"))
        return self.rows_at(np.setdiff1d(line_feeds, self.ends, assume_unique=True))


def has_lone_return(block: bytes) -> bool:
    """polars ends a line at LF or CR LF, but not at a CR alone."""
    if b"\r" not in block:
        return False
    codes = np.frombuffer(block, np.uint8)
    return block.endswith(b"\r") or bool(((codes[:-1] == _CR) & (codes[1:] != _LF)).any())


_QUOTED_WORD = re.compile(b'(?<!")("(?:%s))"(?!")' % "|".join(map(re.escape, MISSING[1:])).encode())


def marked(data: bytes) -> bytes:
    """Parsers drop the quotes that make "NA" a key."""
    return _QUOTED_WORD.sub(rb'\1%s"' % QUOTED.encode(), data)


_CUT_SHORT = "the input ends in the middle of this row, so its last number may be cut short"
_SWALLOWS = "a quote opens here and swallows the next rows; double it, and put the cell in quotes"


class Delimited(TextFile):
    form: Form = "delimited"

    def __init__(self, head: Head, wanted: Collection[str], options: ReadOptions, every_row: bool) -> None:
        """With `every_row`, a row of empty cells is a row."""
        (header, self._separator), text = find_header(head, wanted, options), head.text()
        offset = head.start + len(text[: header.end].encode())
        super().__init__(head, replace(options, separator=self._separator), offset, header.row + 1)
        above = records(text, self._separator, max(header.row - 1, 0))
        if not all(options.skips(record.row) for record in above):
            log.warning(f"{self.origin}: the header is row {header.row}; the rows above it are left out")
        self.names, self._header = respelt(header.cells, wanted), [name.strip() for name in header.cells]
        self._first_rows, self._every_row = text[header.end :], every_row
        self._null_words = dict[int, str]()
        self._has_words = not all(is_number(name) for name in self._header if name)
        first = self._sample(20)
        self.has_rows, self._width = bool(first), len(self.names)
        if first and not any(map(str.strip, first[0][self._width :])):
            self._width = max(self._width, min(map(len, first)))  # every row ends with a separator
        # The decimal mark is in doubt between semicolons, and wherever a cell may hold a comma.
        is_given = options.decimal or options.thousands in (".", ",")
        if not is_given and (self._separator == ";" or ',"'[self._separator == ","] in self._first_rows):
            cells = (cell for cells in self._sample(SAMPLE_ROWS) for cell in cells)
            self.options = replace(self.options, decimal=decimal_mark(cells, self.options, self.origin))

    def _sample(self, most: int) -> list[tuple[str, ...]]:
        above, skips = self.first_row - 1, self.options.skips
        return [r.cells for r in records(self._first_rows, self._separator, most, lambda n: skips(n + above))]

    def schema(self, names: Collection[str], whole: bool) -> ColumnTypes:
        rows, chosen = self._sample(SAMPLE_ROWS), set(self.names if whole else names)
        columns = zip(self.names, chain(zip_longest(*rows), repeat(())), strict=False)
        return {name: content_in(cells, self.options) for name, cells in columns if name in chosen}

    def cut(self, data: bytes, is_unended: bool) -> tuple[int, Parser]:
        length = (text := self._block(data)).length
        text = self._block(data[:length]) if 0 < length < len(data) else text
        return length, partial(self._parse, text, is_unended)

    def _block(self, data: bytes) -> CsvBlock:
        return CsvBlock(data, self._separator, self._width)

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        """The header may come again where files were joined, but below a title it starts another table."""
        shown = [ROW, *(name for name in decoder.columns if name in self.names[1:])]
        last: list[tuple[int, ...]] = []
        for part in super().parts(decoder, resume):
            if part is not None:
                for row in (row for row, mark in part.marks.items() if mark == "header"):
                    for title, *cells in part.cells.filter(pl.col(ROW) < row)[-1:, shown].rows() or last:
                        if cells and set(cells) <= {None, ""} and not self.options.skips(title):
                            advice = f"to read only the first, use `skip_rows=['{title}-']`"
                            part.flaws[title] = None, f"a second table starts here; {advice}"
                last = part.cells[-1:, shown].rows() or last
            yield part

    def _parse(self, block: CsvBlock, is_unended: bool, decoder: Decoder, is_first: bool) -> FilePart:
        places = {name: self.names.index(name) for name in decoder.columns if name in self.names}
        numbers = [places[name] for name in decoder.likely_numbers() if name in places]
        keys = [i for n, i in places.items() if decoder.columns[n] == "label" or n in decoder.compared]
        spare = range(len(self.names), self._width)  # which must be empty
        text, frame = self._read(block, sorted({*places.values(), *spare}), numbers)
        texts = (frame[str(i)] for i in keys if frame[str(i)].dtype == pl.String)
        if b'"' in block.data and any(map(_first_word, texts)):
            text, frame = self._read(self._block(marked(block.data)), list(map(int, frame.columns)), numbers)
        cells = pl.DataFrame({name: frame[str(i)] for name, i in places.items()})
        headers: dict[int, Mark] = dict.fromkeys(self._headers(text, cells), "header")
        part = FilePart(numbered(cells), frame.height, marks=headers)
        if dropped := [*part.marks, *self._empty_rows(text, cells)]:
            part.cells = part.cells.filter(~pl.col(ROW).is_in(dropped))
        part.flaws |= self._ragged_rows(text, frame)
        last = text.cells(0) if is_unended and not dropped else []
        if 1 < len(last) < len(self.names) and is_number(last[-1]):
            part.flaws[0] = None, _CUT_SHORT
        if numbers and text.has_quoted_lines:
            swallowing = (row for row in text.rows_of_several_lines() if _count_rows(text, row, numbers) > 1)
            part.flaws |= dict.fromkeys(swallowing, (None, _SWALLOWS))
        has_text = len(places) < self._width or pl.String in frame.dtypes
        for row in text.rows_at(total_hints(text.data, is_first)) if has_text else ():
            if mark := label_among(text.cells(row)):
                part.marks.setdefault(row, mark)
        return part

    def _read(self, text: CsvBlock, places: list[int], numbers: list[int]) -> tuple[CsvBlock, pl.DataFrame]:
        """Some columns, and the block that they are from: this one, or one with the same cells that polars can read."""
        if self._separator != " " and not text.has_stray_quote:
            if has_lone_return(text.data):
                text = self._block(text.data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
                return self._read(text, places, numbers)
            with suppress(pl.exceptions.PolarsError):
                return text, self._columns(text, places, numbers)
        rows = records(decoded(marked(text.data), self.origin), self._separator)
        written, plain = io.StringIO(), self._separator.replace(" ", "\t")
        csv.writer(written, delimiter=plain).writerows(row.cells for row in rows)
        text = CsvBlock(written.getvalue().encode(), plain, self._width)
        return text, self._columns(text, places, numbers)

    def _columns(self, text: CsvBlock, places: list[int], numbers: list[int]) -> pl.DataFrame:
        """Straight to floats if every cell is a plain number, and else as text for the decoder."""
        # A header that comes again must make that fail, so a column that has a number for a name is text.
        plain = (i for i in numbers if not (self._has_words and is_number(self._header[i])))
        floats = {i: self._null_words.get(i, "") for i in plain}
        comma = self.options.decimal_mark == ","
        would_mar_text = comma and len(floats) < len(places) and b"." in text.data
        if floats and not self.options.thousands and not would_mar_text:
            with suppress(pl.exceptions.PolarsError):
                return text.read(places, floats, comma)
        frame = text.read(places, {})
        self._null_words |= {i: word for i in floats if (word := _first_word(frame[str(i)]))}
        return frame

    def _ragged_rows(self, text: CsvBlock, frame: pl.DataFrame) -> Flaws:
        is_spaced, is_whole = self._separator == " ", frame.width == self._width == len(self.names)
        if is_whole and not is_spaced and pl.Float64 in frame.dtypes:
            return {}  # polars has checked
        widths = text.widths()
        # Between spaces, nothing shows which of the cells is the empty one.
        is_wrong = widths != self._width if is_spaced else widths > self._width
        for spare in range(len(self.names), self._width):
            is_wrong |= ~_is_blank(frame[str(spare)]).to_numpy()
        empty, problem = ' \t\r\n"' + text.separator, f"cells, but there are {len(self.names)} column names"
        rows = (row for row in np.flatnonzero(is_wrong).tolist() if text.record(row).strip(empty))
        return {row: (None, f"it has {widths[row]} {problem}") for row in rows}

    def _empty_rows(self, text: CsvBlock, cells: pl.DataFrame) -> list[int]:
        may_be_blank = all(column.dtype == pl.String or column.has_nulls() for column in cells)
        if not may_be_blank or (self._every_row and self._width == 1):
            return []
        space = " \t\r\n".replace(text.separator, "") + ("" if self._every_row else '"' + text.separator)
        blank_rows = reduce(and_, map(_is_blank, cells)).arg_true()
        return [row for row in blank_rows if not text.record(row).strip(space)]

    def _headers(self, text: CsvBlock, cells: pl.DataFrame) -> list[int]:
        """A header of numbers alone is never found again, since a row may well have those values."""
        if self._width == 1 or not self._has_words or pl.Float64 in cells.dtypes:
            return []
        column = cells.to_series()
        alike = column.str.strip_chars(" \ufeff") == self._header[self.names.index(column.name)]
        return [row for row in alike.arg_true() if text.cells(row)[: len(self._header)] == self._header]


def _is_blank(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().fill_null("") == "" if cells.dtype == pl.String else cells.is_null()


def _first_word(cells: pl.Series) -> str | None:
    """The first cell that spells a missing value."""
    return next(iter(cells.filter(cells.is_in(MISSING[1:]))[:1]), None)


def _count_rows(text: CsvBlock, row: int, numbers: list[int]) -> int:
    """How many lines of one record would each pass for a row."""
    lines = text.record(row).split("\n")[:-1]
    rows = ([cell.strip('" \r') for cell in line.split(text.separator)] for line in lines)
    whole = (cells for cells in rows if len(cells) == text.width)
    return sum(all(is_number(cells[i]) or cells[i] in MISSING for i in numbers) for cells in whole)
