"""What CSV and JSON Lines share: blocks of whole records, parsed on threads and given back in order."""

import codecs
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import polars as pl

from ..errors import StreamolsError
from .batch import Role
from .cells import dtype_for
from .open_file import ColumnTypes, FilePart
from .options import ReadOptions
from .streams import Stream
from .totals import rows_called_total

MAX_RECORD_BYTES = 64 << 20
_HEAD_BYTES = 1 << 19
_PARSERS = 2  # polars spreads each block over all cores; a second block fills the gaps between them


def line_end(data: bytes, stop: int | None = None) -> int:
    """The length of the whole lines in data[:stop]. A final CR may yet be followed by its LF."""
    return data.rfind(b"\n", 0, stop) + 1 or data.rfind(b"\r", 0, -1 if stop is None else stop) + 1


class Head:
    """The start of a text, which grows until the header and a first row are in it."""

    def __init__(self, stream: Stream, encoding: str) -> None:
        self.stream, self.rest = stream, stream.text_chunks(encoding)
        self.data, self.is_all, self.limit = b"", False, _HEAD_BYTES
        while not self.lines().strip() and self.grow():
            pass
        self.start = len(codecs.BOM_UTF8) if self.data.startswith(codecs.BOM_UTF8) else 0

    def lines(self) -> bytes:
        if self.is_all and len(self.data) <= self.limit:
            return self.data
        return self.data[: line_end(self.data, self.limit if len(self.data) > self.limit else None)]

    def text(self) -> str:
        return decoded(self.lines()[self.start :], self.stream.name)

    def grow(self) -> bool:
        """Wait for more. False if there is no more."""
        if len(self.data) > self.limit:
            self.limit *= 4
        elif self.is_all:
            return False
        else:
            chunk = next(filter(None, self.rest), b"")
            self.data, self.is_all = self.data + chunk, not chunk
        if self.limit > 2 * MAX_RECORD_BYTES:
            raise StreamolsError(f"{self.stream.name} has no table in its first {MAX_RECORD_BYTES >> 20} MB")
        return True


def decoded(data: bytes, origin: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise StreamolsError(
            f"{origin} is not UTF-8 text; name its encoding, as in `encoding='cp1252'` or `encoding='utf-16'`"
        ) from None


class TextFile(ABC):
    """A file of records whose data begin at byte `data_offset`, with the row numbered `first_row`."""

    def __init__(self, head: Head, options: ReadOptions, data_offset: int, first_row: int) -> None:
        self.head, self.options, self.origin = head, options, head.stream.name
        self.data_offset, self.first_row = data_offset, first_row

    @property
    @abstractmethod
    def sample(self) -> pl.DataFrame: ...

    def dtype(self, name: str, role: Role) -> pl.DataType:
        return dtype_for(role, self.sample[name], self.options)

    @abstractmethod
    def record_end(self, data: bytes) -> int:
        """The length of the whole records in `data`."""

    @abstractmethod
    def parse(self, block: bytes, columns: ColumnTypes) -> FilePart:
        """Whole records as a part, with rows numbered from 0."""

    def parts(self, columns: ColumnTypes, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        offset, row = resume or (self.data_offset, self.first_row)
        pending: deque[Future[FilePart]] = deque()
        with ThreadPoolExecutor(_PARSERS) as pool:
            for block in itertools.chain(self._blocks(offset), [b""]):
                if block:
                    offset += len(block)
                    pending.append(
                        pool.submit(self._part, block, columns, offset, self.head.stream.bytes_read())
                    )
                while len(pending) > (_PARSERS if block else 0):
                    part = pending.popleft().result().shifted(row)
                    row = part.next_row
                    yield part
                if not block:
                    yield None

    def _part(self, block: bytes, columns: ColumnTypes, next_offset: int, bytes_read: int) -> FilePart:
        part = self.parse(block, columns)
        called_total = rows_called_total(block, part.next_row)
        return replace(part, called_total=called_total, next_offset=next_offset, bytes_read=bytes_read)

    def _blocks(self, offset: int) -> Iterator[bytes]:
        head = self.head
        if head.stream.is_pipe or offset < len(head.data):
            chunks: Iterator[bytes] = itertools.chain([head.data[offset:]], head.rest)
        else:
            chunks = head.stream.text_chunks(self.options.encoding, offset)
        unfinished = b""
        for chunk in chunks:
            data = unfinished + chunk
            end = self.record_end(data) if chunk else 0
            unfinished = data[end:]
            if end or not chunk:
                yield data[:end]
            if len(unfinished) > MAX_RECORD_BYTES:
                raise StreamolsError(
                    f"{self.origin} has a row of more than {MAX_RECORD_BYTES >> 20} MB; is a quote left open?"
                )
        yield unfinished
