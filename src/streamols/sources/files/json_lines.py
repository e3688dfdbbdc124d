"""JSON Lines."""

import itertools
from collections.abc import Collection

import polars as pl

from ..column_names import respelt
from ..decoder import ROW, Decoder, Flaws, numbered
from ..json_cells import Objects, cells_of, line_breaks, objects_in, quick_cells
from ..read_options import ReadOptions
from ..source import ColumnTypes, SourceError
from ..spellings import SAMPLE_ROWS, Form, content_in
from .text_file import FilePart, Head, Parser, TextFile, decoded, line_end

_LINES_GLANCED = 16


class JsonLines(TextFile):
    form: Form = "json"
    has_rows = True

    def __init__(self, head: Head, wanted: Collection[str], options: ReadOptions) -> None:
        super().__init__(head, options, head.start, 1)
        self._wanted = wanted
        self._name_columns(self._objects(_LINES_GLANCED))
        if not set(self._wanted) <= set(self.names):
            self._name_columns(self._objects(None))

    def _objects(self, count: int | None) -> Objects:
        lines = itertools.islice(enumerate(self.head.text().encode().splitlines(), 1), count)
        flaws: Flaws = {}
        objects = objects_in(
            ((n, line) for n, line in lines if line.strip() and not self.options.skips(n)), flaws
        )
        if flaws and not objects and count is None:
            raise SourceError(flaws[min(flaws)][1], None, min(flaws), self.origin)
        return objects

    def _name_columns(self, objects: Objects) -> None:
        keys = list(dict.fromkeys(itertools.chain.from_iterable(objects.values())))
        self.names = respelt(keys, self._wanted)
        self._keys = dict(zip(self.names, keys, strict=True))

    def schema(self, names: Collection[str], whole: bool) -> ColumnTypes:
        self._name_columns(objects := self._objects(None))
        sample = list(objects.values())[:SAMPLE_ROWS]
        return {
            name: content_in((fields.get(self._keys[name]) for fields in sample), self.options)
            for name in (self.names if whole else names)
        }

    def cut(self, data: bytes, is_unended: bool) -> tuple[int, Parser]:
        return line_end(data), self._parse

    def _parse(self, block: bytes, decoder: Decoder, is_first: bool) -> FilePart:
        names = {self._keys[name]: name for name in decoder.columns if name in self._keys}
        columns = {key: decoder.columns[name] for key, name in names.items()}
        numbers = [self._keys[name] for name in decoder.likely_numbers() if name in self._keys]
        count, flaws = line_breaks(block), Flaws()
        if count and (cells := quick_cells(block, columns, numbers)) is not None:
            if cells.height == count:
                return FilePart(numbered(cells.rename(names)), count)
            rows = pl.Series(
                ROW, [row for row, line in enumerate(block.split(b"\n")) if line.strip()], pl.Int64
            )
            return FilePart(cells.rename(names).hstack([rows]), count)
        decoded(block, self.origin)
        lines = block.splitlines()
        objects = objects_in(((row, line) for row, line in enumerate(lines) if line.strip()), flaws)
        return FilePart(cells_of(objects, columns).rename(names), len(lines), flaws)
