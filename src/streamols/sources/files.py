"""Files and pipes as one source of batches, with columns matched by name and places to resume from."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import polars as pl

from ..errors import StreamolsError
from . import cells, contents
from .batch import Position, Role, SourceBatch
from .delimited import Delimited
from .json_lines import JsonLines
from .lookalikes import Lookalikes
from .names import is_index, require
from .open_file import ColumnTypes, OpenFile
from .options import ReadOptions
from .parquet import Parquet
from .paths import expand
from .screening import screened
from .streams import Stream, is_pipe
from .text import Head

TEXT_NOTE = "streamols.text"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"ARROW1": "an Arrow file; save it as Parquet",
}


def open_file(stream: Stream, wanted: Collection[str], options: ReadOptions) -> OpenFile:
    """The content decides the format, since pipes have no names and files often have wrong ones."""
    if stream.magic.startswith(b"PAR1"):
        return Parquet(stream, wanted, options)
    for magic, description in _OTHER_FORMATS.items():
        if stream.magic.startswith(magic):
            raise StreamolsError(f"{stream.name} is {description}")
    head = Head(stream, options.encoding)
    start = head.lines()[head.start : 4096]
    if re.match(rb'\s*(\[\s*\{|\{\s*[\r\n]\s*")', start):
        raise StreamolsError(
            f"{stream.name} is one JSON document, but JSON Lines has one object on each line"
        )
    is_json = re.match(rb'(\s*(//|#|```).*)*\s*\{\s*["}]', start)
    return (JsonLines if is_json else Delimited)(head, wanted, options)


class Files:
    """CSV, TSV, JSON Lines and Parquet, in any mix. The first file with rows settles each column's type."""

    def __init__(
        self, patterns: Iterable[str | os.PathLike[str]], options: ReadOptions | None = None
    ) -> None:
        self.paths, self.options = expand(patterns), options or ReadOptions()
        self.can_resume = not any(map(is_pipe, self.paths))
        self._open: dict[int, tuple[Stream, OpenFile]] = {}
        self._described: dict[str, str | None] = {}
        self._text_keys: list[str] = []

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def describe(self, names: Sequence[str]) -> dict[str, str | None]:
        file = self._first(names)
        described = self._described = self._described or {
            c.name: _description(c, file.options) for c in file.sample
        }
        for name, count in Counter(file.names).items():
            if count > 1 and not is_index(name):
                described[name] = contents.REPEATED
        return described

    def batches(
        self, columns: Mapping[str, Role], start: Position | None = None
    ) -> Iterator[SourceBatch | None]:
        typed = self._typed(columns)
        sizes = (os.path.getsize(path) if self.can_resume else 0 for path in self.paths)
        before = [0, *itertools.accumulate(sizes)]
        lookalikes = Lookalikes(name for name, (_, dtype) in typed.items() if dtype == cells.TEXT)
        with closing(self):
            for index in range(start["file"] if start else 0, len(self.paths)):
                stream, file = self._file(index, columns)
                resume = start if start and index == start["file"] else None
                for part, sums in screened(file, typed, resume, stream):
                    if part is None:
                        yield None
                        continue
                    lookalikes.watch(part.frame)
                    batch = SourceBatch(part.frame, stream.name, part.rows)
                    if self.can_resume:
                        place = {"file": index, "offset": part.next_offset, "row": part.next_row}
                        progress = (before[index] + part.bytes_read) / before[-1]
                        batch = replace(batch, position=place | {"sums": sums.state}, progress=progress)
                    yield batch
                self._open.pop(index)[0].close()

    def agree_on_keys(self, columns: Mapping[str, Role], notes: dict[str, Any]) -> None:
        """Read as text the keys that were text in a model's earlier files ("7" is not 7), and note any more."""
        self._text_keys = notes.get(TEXT_NOTE, [])
        if keys := [name for name, (_, dtype) in self._typed(columns).items() if dtype == cells.TEXT]:
            notes[TEXT_NOTE] = keys

    def _typed(self, columns: Mapping[str, Role]) -> ColumnTypes:
        first = self._first(columns)
        return {
            name: (
                role,
                cells.TEXT if role == "label" and name in self._text_keys else first.dtype(name, role),
            )
            for name, role in columns.items()
        }

    def _first(self, wanted: Collection[str]) -> OpenFile:
        for index in range(len(self.paths)):
            file = self._file(index, wanted)[1]
            if file.sample.height:
                break
        return file

    def _file(self, index: int, wanted: Collection[str]) -> tuple[Stream, OpenFile]:
        if index not in self._open:
            stream = Stream(self.paths[index])
            try:
                self._open[index] = stream, open_file(stream, wanted, self.options)
            except BaseException:
                stream.close()
                raise
        require(wanted, self._open[index][1].names, self._open[index][0].name)
        return self._open[index]


def _description(column: pl.Series, options: ReadOptions) -> str | None:
    if column.name in options.text:
        return contents.TEXT
    dtype = cells.content(column, options) if column.dtype == cells.TEXT else column.dtype
    if dtype is None or dtype == pl.Null:
        return f"empty in the first {len(column):,} rows"
    return cells.description(dtype)
