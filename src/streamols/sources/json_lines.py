"""JSON Lines. polars reads clean blocks; `json` reads the others, and knows NaN and the line at fault."""

import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ..errors import StreamolsError
from . import cells
from .names import require, respelt
from .options import ReadOptions
from .table import SAMPLE_ROWS, Columns, Flaw, Piece, typed_piece
from .text import Head, TextTable, decoded, line_end

_LINES_GLANCED = 16


class JsonLines(TextTable):
    def __init__(self, head: Head, wanted: Collection[str], options: ReadOptions) -> None:
        super().__init__(head, options, head.start, 1)
        self._wanted = wanted
        self._first_objects(_LINES_GLANCED)
        if not set(wanted) <= set(self.names):
            self._first_objects(None)
        require(wanted, self.names, self.origin)

    def _first_objects(self, count: int | None) -> list[dict[str, Any]]:
        """Read from the head, and take the columns' names from the keys that are there."""
        lines = itertools.islice(enumerate(self.head.lines()[self.head.start :].splitlines(), 1), count)
        objects, flaws = self._objects(line for line in lines if line[0] not in self.options.skip_rows)
        if flaws and not objects and count is None:
            raise StreamolsError(f"{self.origin}, row {min(flaws)}: {flaws[min(flaws)][1]}")
        keys = list(dict.fromkeys(itertools.chain.from_iterable(objects.values())))
        self.names = respelt(keys, self._wanted)
        self._keys = dict(zip(self.names, keys, strict=True))
        return list(objects.values())

    @cached_property
    def sample(self) -> pl.DataFrame:
        objects = self._first_objects(None)[:SAMPLE_ROWS]
        return cells.all_present(as_text_frame(objects, self._keys), self.options)

    def record_end(self, data: bytes) -> int:
        return line_end(data)

    def parse(self, block: bytes, columns: Columns) -> Piece:
        keys = {name: self._keys[name] for name in columns}
        count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) + (block[-1:] != b"\n")
        as_text: dict[str, pl.DataType] = dict.fromkeys(keys.values(), cells.TEXT)
        native = {keys[name]: dtype for name, (_, dtype) in columns.items() if dtype == cells.NUMBER}
        for schema in [as_text] if self.options.na_values else [as_text | native, as_text]:
            try:
                frame = pl.read_ndjson(block, schema=schema)
            except pl.exceptions.PolarsError:
                continue
            frame.columns = list(keys)
            rows: Sequence[int] = range(count)
            if frame.height != count:
                rows = [row for row, line in enumerate(block.split(b"\n")) if line.strip()]
            return typed_piece(frame, rows, count, columns, self.options)
        lines = block.splitlines()
        objects, flaws = self._objects(enumerate(lines))
        rows = sorted([*objects, *flaws])
        frame = as_text_frame([objects.get(row, {}) for row in rows], keys)
        piece = typed_piece(frame, rows, len(lines), columns, self.options)
        return replace(piece, flaws={**piece.flaws, **flaws})

    def _objects(
        self, lines: Iterable[tuple[int, bytes]]
    ) -> tuple[dict[int, dict[str, Any]], dict[int, Flaw]]:
        objects: dict[int, dict[str, Any]] = {}
        flaws: dict[int, Flaw] = {}
        for row, line in lines:
            if text := decoded(line, self.origin).strip():
                try:
                    value = json.loads(text)
                except (ValueError, RecursionError) as error:
                    value = error
                if isinstance(value, dict):
                    objects[row] = value
                else:
                    reason = f" ({value.msg.lower()})" if isinstance(value, json.JSONDecodeError) else ""
                    flaws[row] = (None, f"{text[:40]!r} is not one whole JSON object{reason}")
        return objects, flaws


def as_text_frame(objects: list[dict[str, Any]], keys: Mapping[str, str]) -> pl.DataFrame:
    def text(value: object) -> str | None:
        if isinstance(value, str):
            return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
        return repr(value) if type(value) is float else json.dumps(value)

    columns = {name: [text(record.get(key)) for record in objects] for name, key in keys.items()}
    return pl.DataFrame(columns, schema=dict.fromkeys(keys, cells.TEXT))
