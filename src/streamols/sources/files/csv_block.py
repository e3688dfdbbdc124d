"""A block of delimited records: where its records and cells end, and what polars can be trusted to read of it."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from ..read_options import MISSING
from ..spellings import QUOTED
from .table_rows import records
from .text_file import line_end

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_PIECE = 1 << 19  # bytes compared at once, which stay in the cache
_QUOTED = re.compile(rb'"[^"]*+(?:""[^"]*+)*+"?')


class Layout:
    """Separators, line feeds and quotes as bits, 64 to a word: listing them would take as long as parsing.

    A quote opens only at the start of a cell. Elsewhere (5" nail) it is stray, polars would lose rows, and
    of all this only `length` can be trusted.
    """

    def __init__(self, data: bytes, separator: str) -> None:
        self._data, self._separator = data, ord(separator)
        self._separators: np.ndarray | None = None
        self._line_feeds: np.ndarray | None = None
        self.has_stray_quote = self.has_quoted_lines = False
        if b'"' not in data:
            return
        quotes, separators, line_feeds = map(self._bits, (_QUOTE, self._separator, _LF))
        inside = quotes.copy()
        for shift in (1, 2, 4, 8, 16, 32):  # each bit becomes the parity of the quotes up to it
            inside ^= inside << shift
        inside[1:] ^= -np.bitwise_xor.accumulate(inside >> 63)[:-1]
        before = quotes | separators | line_feeds
        starts = before << 1 | np.append(np.uint64(1), before[:-1] >> 63)
        self.has_stray_quote = bool((quotes & inside & ~starts).any())
        self.has_quoted_lines = bool((line_feeds & inside).any())
        self._separators, self._line_feeds = separators & ~inside, line_feeds & ~inside

    def _bits(self, byte: int) -> np.ndarray:
        codes = np.frombuffer(self._data, np.uint8)
        pieces = (codes[start : start + _PIECE] == byte for start in range(0, len(codes), _PIECE))
        packed = [np.packbits(piece, bitorder="little") for piece in pieces]
        return np.concatenate([*packed, np.zeros(-len(packed[-1]) % 8, np.uint8)]).view("<u8")

    @property
    def length(self) -> int:
        """That of the whole records."""
        end, data = line_end(self._data), self._data
        if self.has_stray_quote or self.has_quoted_lines or (data[end - 1 : end] == b"\r" and b'"' in data):
            quotes = np.flatnonzero(np.frombuffer(data, np.uint8) == _QUOTE)
            if self.has_stray_quote:
                quotes = np.fromiter(self._enclosing_quotes(data + b"\n"), np.int64)
            while (before := int(np.searchsorted(quotes, end - 1))) % 2:  # the line ends in a quoted cell
                end = line_end(data, int(quotes[before - 1]))
        return end

    def _enclosing_quotes(self, data: bytes) -> Iterator[int]:
        """The first and last byte of each quoted cell. One that is left open runs to the end."""
        place = 0
        while (quote := data.find(b'"', place)) >= 0:
            place, before = quote + 1, quote - 1
            while data[before] == _SPACE != self._separator:
                before -= 1
            if data[before] in (self._separator, _LF, _CR) and (cell := _QUOTED.match(data, quote)):
                place = cell.end()
                yield from (quote, place - 1)

    @cached_property
    def ends(self) -> np.ndarray:
        """The offset of each record's line feed."""
        octets = (self._bits(_LF) if self._line_feeds is None else self._line_feeds).view(np.uint8)
        places = np.flatnonzero(octets != 0)
        bits = np.flatnonzero(np.unpackbits(octets[places], bitorder="little").view(bool))
        return places[bits >> 3] << 3 | bits & 7

    def _unquoted_separators(self) -> np.ndarray:
        return self._bits(self._separator) if self._separators is None else self._separators

    def separator_count(self) -> int:
        return int(np.bitwise_count(self._unquoted_separators()).sum())

    def widths(self) -> np.ndarray:
        """The number of cells in each record."""
        separators, words = self._unquoted_separators(), self.ends >> 6
        later = np.bitwise_count(separators[words] >> (self.ends & 63).view(np.uint64))
        return np.diff(np.cumsum(np.bitwise_count(separators), dtype=np.int64)[words] - later, prepend=0) + 1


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


class CsvBlock:
    """Records that should have `width` cells, with no stray quote and no lone CR."""

    def __init__(self, data: bytes, separator: str, width: int, layout: Layout | None = None) -> None:
        self.data, self.separator, self.width = data, separator, width
        self.layout = layout or Layout(data, separator)

    @classmethod
    def written_anew(cls, text: str, separator: str, width: int) -> Self:
        written, plain = io.StringIO(), separator.replace(" ", "\t")
        csv.writer(written, delimiter=plain).writerows(record.cells for record in records(text, separator))
        return cls(written.getvalue().encode(), plain, width)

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
        ends = self.layout.ends
        return self.data[ends[row - 1] + 1 if row else 0 : ends[row] + 1].decode(errors="replace")

    def cells(self, row: int) -> list[str]:
        [record] = records(self.record(row), self.separator, 1)
        return [cell.strip(" \t\ufeff" + QUOTED) for cell in record.cells]

    def rows_at(self, offsets: list[int] | np.ndarray) -> list[int]:
        return np.unique(np.searchsorted(self.layout.ends, offsets)).tolist() if len(offsets) else []

    def rows_of_several_lines(self) -> list[int]:
        line_feeds = np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord("\n"))
        return self.rows_at(np.setdiff1d(line_feeds, self.layout.ends, assume_unique=True))
