"""Where the records and cells of delimited text end, given that a quoted cell may hold anything."""

import re
from collections.abc import Iterator

import numpy as np

from .text_file import line_end

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_QUOTED = re.compile(rb'"[^"]*+(?:""[^"]*+)*+"?')


class Quoting:
    """A quote opens only at the start of a cell. Elsewhere (5" nail) it is stray, and polars loses rows."""

    def __init__(self, separator: str) -> None:
        self._separator, self._has_seen_stray = ord(separator), False

    def record_end(self, data: bytes) -> int:
        """The length of the whole records in `data`."""
        end = line_end(data)
        if b'"' not in data:
            return end
        quotes = self._strict_quotes(data)
        if quotes is None:
            self._has_seen_stray = True
            quotes = np.fromiter(self._enclosing_quotes(data + b"\n"), np.int64)
        while (before := int(np.searchsorted(quotes, end - 1))) % 2:  # the line ends inside a quoted cell
            end = line_end(data, int(quotes[before - 1]))
        return end

    def has_stray(self, block: bytes) -> bool:
        """Whether a block that `record_end` has cut holds a stray quote."""
        return self._has_seen_stray and self._strict_quotes(block) is None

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

    def _strict_quotes(self, data: bytes) -> np.ndarray | None:
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == _QUOTE)
        before = codes[quotes[2 if data[0] == _QUOTE else 0 :: 2] - 1]
        is_strict = (before == self._separator) | (before == _LF) | (before == _CR) | (before == _QUOTE)
        return quotes if is_strict.all() else None


def without_lone_returns(block: bytes) -> bytes:
    """polars ends a line at LF or CR LF, but not at a CR alone."""
    if b"\r" in block:
        codes = np.frombuffer(block, np.uint8)
        if (codes[np.flatnonzero(codes[:-1] == _CR) + 1] != _LF).any():
            return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return block


def layout(block: bytes, separator: str) -> tuple[np.ndarray, np.ndarray]:
    """The offset after each record and its number of cells, in a block with no stray quote or lone CR.

    Separators and quotes are counted as bits, 64 at a time: listing them would take as long as the parsing.
    """
    codes, one = np.frombuffer(block, np.uint8), np.uint64(1)

    def bits(byte: int) -> np.ndarray:
        packed = np.packbits(codes == byte, bitorder="little")
        return np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")

    ends, separators = np.flatnonzero(codes == _LF), bits(ord(separator))
    if b'"' in block:
        inside = bits(_QUOTE)
        for shift in (1, 2, 4, 8, 16, 32):  # each bit becomes the parity of the quotes up to it
            inside ^= inside << shift
        inside[1:] ^= -np.bitwise_xor.accumulate(inside >> 63)[:-1]
        separators &= ~inside
        ends = ends[inside[ends >> 6] >> (ends & 63).view(np.uint64) & one == 0]
    words = ends >> 6
    later = np.bitwise_count(separators[words] >> (ends & 63).view(np.uint64))
    counts = np.cumsum(np.bitwise_count(separators), dtype=np.int64)[words] - later
    return ends + 1, np.diff(counts, prepend=0) + 1
