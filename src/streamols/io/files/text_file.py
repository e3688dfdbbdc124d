"""An opened file and its parts; and text files, such as JSON Lines, whose blocks are parsed on threads, in order."""

import codecs
import itertools
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import polars as pl

from ...errors import StreamolsError
from ..column_names import respelt
from ..decoder import Decoder, Objects, cells_of, line_breaks, objects_in, quick_cells
from ..source import ColumnTypes, ReadOptions, SourceError
from ..spellings import ROW, SAMPLE_ROWS, Flaws, Form, content_in, numbered
from .streams import Stream

Mark = Literal["header", "total", "average"]


class Reading(NamedTuple):
    """How to open a file. With `every_row`, a row of empty cells is a row too."""

    wanted: Collection[str]
    options: ReadOptions
    every_row: bool = False
    is_from_0_2: bool = False  # it goes on from a checkpoint of that release, and must read as that did


@dataclass
class FilePart:
    """The cells of one stretch of a file. Row numbers count empty rows too, as a spreadsheet's do.

    `marks` are the rows that repeat the header, which are not among the cells, or carry such a label.
    """

    cells: pl.DataFrame
    next_row: int
    flaws: Flaws = field(default_factory=dict)
    marks: dict[int, Mark] = field(default_factory=dict)
    labels: Mapping[str, Mapping[float, str]] = field(default_factory=dict)
    next_offset: int = 0
    share: float = 0.0  # of the file that has been read

    def shift(self, rows: int) -> None:
        """Number a block's rows as in the file, in which so many come before them."""
        self.flaws = {row + rows: flaw for row, flaw in self.flaws.items()}
        self.marks = {row + rows: mark for row, mark in self.marks.items()}
        self.cells.replace_column(self.cells.get_column_index(ROW), self.cells[ROW] + rows)
        self.next_row += rows


Parser = Callable[[Decoder, bool], FilePart]  # the last says whether the block is the file's first

MAX_RECORD_BYTES = 64 << 20
_HEAD_BYTES = 1 << 19
_PARSERS = 2  # polars spreads each block over all cores; a second block fills the gaps between them


def line_end(data: bytes, stop: int | None = None) -> int:
    """The length of the whole lines in data[:stop]. A final CR may yet be followed by its LF."""
    return data.rfind(b"\n", 0, stop) + 1 or data.rfind(b"\r", 0, -1 if stop is None else stop) + 1


def decoded(data: bytes, origin: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        advice = "name its encoding, as in `encoding='cp1252'` or `encoding='utf-16'`"
        raise StreamolsError(f"{origin} is not UTF-8 text; {advice}") from None


class Head:
    """The start of a text, which grows until the header and a first row are in it."""

    def __init__(self, stream: Stream, encoding: str) -> None:
        self.stream, self._is_utf8 = stream, codecs.lookup(encoding).name == "utf-8"
        self._rest = stream.chunks() if self._is_utf8 else stream.recoded_chunks(encoding)
        self._data, self._is_all, self._limit, self.start = b"", False, _HEAD_BYTES, 0
        while not self.lines().strip() and self.grow():
            pass
        self.start = len(codecs.BOM_UTF8) if self._data.startswith(codecs.BOM_UTF8) else 0

    def lines(self) -> bytes:
        if len(self._data) > self._limit:
            return self._data[self.start : line_end(self._data, self._limit)]
        return self._data[self.start : None if self._is_all else line_end(self._data)]

    def text(self) -> str:
        return decoded(self.lines(), self.stream.name)

    def grow(self) -> bool:
        """Wait for more. False if there is no more."""
        if len(self._data) > self._limit:
            self._limit *= 4
        elif self._is_all:
            return False
        else:
            chunk = next(filter(None, self._rest), b"")
            self._data, self._is_all = self._data + chunk, not chunk
        if self._limit > 2 * MAX_RECORD_BYTES:
            raise StreamolsError(f"{self.stream.name} has no table in its first {MAX_RECORD_BYTES >> 20} MB")
        return True

    def chunks(self, offset: int) -> Iterator[bytes]:
        """The whole text from `offset` on."""
        if self.stream.plain_path and self._is_utf8:
            self.stream.seek(offset)
            yield from self.stream.chunks()
            return
        for chunk in itertools.chain([self._data], self._rest):
            yield chunk[offset:]
            offset = max(offset - len(chunk), 0)


class TextFile(ABC):
    """A file of records whose data begin at byte `data_offset`, with the row numbered `first_row`."""

    def __init__(self, head: Head, options: ReadOptions, data_offset: int, first_row: int) -> None:
        self.head, self.options, self.origin = head, options, head.stream.name
        self.data_offset, self.first_row = data_offset, first_row

    @abstractmethod
    def cut(self, data: bytes, is_unended: bool) -> tuple[int, Parser]:
        """The length of the whole records in `data`, and what makes a part of them, numbered from 0.

        `is_unended` says that this is the file's last line, and that it came with no line end.
        """

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        """Read on from an earlier part's `next_offset` and `next_row`. None comes while a pipe is idle."""
        offset, row = resume or (self.data_offset, self.first_row)
        pending: deque[tuple[Future[FilePart], int, float]] = deque()
        unfinished = b""
        with ThreadPoolExecutor(_PARSERS) as pool:
            for chunk in itertools.chain(self.head.chunks(offset), [None]):
                data = unfinished + (b"\n" * bool(unfinished) if chunk is None else chunk)
                end, parse = self.cut(data, chunk is None) if data and chunk != b"" else (0, None)
                unfinished = data[end:]
                if end and parse:
                    parsed = pool.submit(parse, decoder, offset == self.data_offset)
                    offset += end
                    pending.append((parsed, offset, self.head.stream.share_read()))
                while len(pending) > (_PARSERS if chunk and len(unfinished) <= MAX_RECORD_BYTES else 0):
                    parsed, next_offset, share = pending.popleft()
                    (part := parsed.result()).shift(row)
                    yield replace(part, next_offset=next_offset, share=share)
                    row = part.next_row
                if len(unfinished) > MAX_RECORD_BYTES:
                    problem = f"it is more than {MAX_RECORD_BYTES >> 20} MB long; is a quote left open?"
                    raise SourceError(problem, None, row, self.origin)
                if chunk == b"":
                    yield None
        if unfinished and not (self.options.skips(row) and self.options.skips(sys.maxsize - 1)):
            raise SourceError("a quote opens here and is never closed", None, row, self.origin)


_LINES_GLANCED = 16


class JsonLines(TextFile):
    form: Form = "json"
    has_rows = True

    def __init__(self, head: Head, wanted: Collection[str], options: ReadOptions) -> None:
        super().__init__(head, options, head.start, 1)
        self._wanted = wanted
        self._look_at(_LINES_GLANCED)
        if not set(wanted) <= set(self.names):
            self._look_at(None)

    def _look_at(self, count: int | None) -> Objects:
        """The objects in so many lines of the head, whose keys become the columns."""
        lines = itertools.islice(enumerate(self.head.text().encode().splitlines(), 1), count)
        flaws: Flaws = {}
        wanted = ((row, line) for row, line in lines if line.strip() and not self.options.skips(row))
        objects = objects_in(wanted, flaws)
        if flaws and not objects and count is None:
            raise SourceError(flaws[min(flaws)][1], None, min(flaws), self.origin)
        keys = list(dict.fromkeys(itertools.chain.from_iterable(objects.values())))
        self.names = respelt(keys, self._wanted)
        self._keys = dict(zip(self.names, keys, strict=True))
        return objects

    def schema(self, names: Collection[str], whole: bool) -> ColumnTypes:
        sample = list(self._look_at(None).values())[:SAMPLE_ROWS]
        keys = self._keys if whole else {name: self._keys[name] for name in names}
        return {name: content_in((row.get(keys[name]) for row in sample), self.options) for name in keys}

    def cut(self, data: bytes, is_unended: bool) -> tuple[int, Parser]:
        length = line_end(data)
        return length, partial(self._parse, data[:length])

    def _parse(self, block: bytes, decoder: Decoder, is_first: bool) -> FilePart:
        names = {self._keys[name]: name for name in decoder.columns if name in self._keys}
        columns = {key: decoder.columns[name] for key, name in names.items()}
        numbers = [self._keys[name] for name in decoder.likely_numbers() if name in self._keys]
        count, flaws = line_breaks(block), Flaws()
        if count and (cells := quick_cells(block, columns, numbers)) is not None:
            if cells.height == count:
                return FilePart(numbered(cells.rename(names)), count)
            rows = [row for row, line in enumerate(block.split(b"\n")) if line.strip()]
            return FilePart(cells.rename(names).hstack([pl.Series(ROW, rows, pl.Int64)]), count)
        decoded(block, self.origin)
        lines = block.splitlines()
        objects = objects_in(((row, line) for row, line in enumerate(lines) if line.strip()), flaws)
        return FilePart(cells_of(objects, columns).rename(names), len(lines), flaws)
