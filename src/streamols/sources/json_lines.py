"""JSON Lines. polars reads clean blocks; `json` reads the others, and knows NaN and the line at fault."""

import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ..errors import StreamolsError
from . import cells
from .names import require, respelt
from .open_file import SAMPLE_ROWS, ColumnTypes, FilePart, Flaw, typed_part
from .options import ReadOptions
from .text import Head, TextFile, decoded, line_end

_LINES_GLANCED = 16


class JsonLines(TextFile):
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

    def parse(self, block: bytes, columns: ColumnTypes) -> FilePart:
        keys = {name: self._keys[name] for name in columns}
        count = line_breaks(block) + (block[-1:] != b"\n")
        numbers = [keys[name] for name, (_, dtype) in columns.items() if dtype == cells.NUMBER]
        if (frame := read_quickly(block, keys.values(), numbers, self.options)) is not None:
            frame.columns = list(keys)
            rows: Sequence[int] = range(count)
            if frame.height != count:
                rows = [row for row, line in enumerate(block.split(b"\n")) if line.strip()]
            return typed_part(frame, rows, count, columns, self.options)
        lines = block.splitlines()
        objects, flaws = self._objects(enumerate(lines))
        rows = sorted([*objects, *flaws])
        frame = as_text_frame([objects.get(row, {}) for row in rows], keys)
        part = typed_part(frame, rows, len(lines), columns, self.options)
        return replace(part, flaws={**part.flaws, **flaws})

    def _objects(
        self, lines: Iterable[tuple[int, bytes]]
    ) -> tuple[dict[int, dict[str, Any]], dict[int, Flaw]]:
        texts = {row: text for row, line in lines if (text := decoded(line, self.origin).strip())}
        objects, reasons = json_objects(texts.items())
        return objects, {
            row: (None, f"{texts[row][:40]!r} is not one whole JSON object{reason}")
            for row, reason in reasons.items()
        }


def line_breaks(block: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # bytes.count is far slower


def read_quickly(
    block: bytes, keys: Iterable[str], numbers: Iterable[str], options: ReadOptions
) -> pl.DataFrame | None:
    """polars' reading of `keys`, as text but for `numbers` if these are all clean; None if it refuses a line."""
    as_text: dict[str, pl.DataType] = dict.fromkeys(keys, cells.TEXT)
    native = as_text | dict.fromkeys(numbers, cells.NUMBER)
    for schema in [as_text] if options.na_values else [native, as_text]:
        with suppress(pl.exceptions.PolarsError):
            return pl.read_ndjson(block, schema=schema)
    return None


def json_objects(
    texts: Iterable[tuple[int, str | bytes]],
) -> tuple[dict[int, dict[str, Any]], dict[int, str]]:
    """By number: the texts that are objects, and for each other the parser's reason in brackets, if it has one."""
    objects, reasons = {}, {}
    for number, text in texts:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            value = error
        if isinstance(value, dict):
            objects[number] = value
        else:
            reasons[number] = f" ({value.msg.lower()})" if isinstance(value, json.JSONDecodeError) else ""
    return objects, reasons


def as_text_frame(objects: list[dict[str, Any]], keys: Mapping[str, str]) -> pl.DataFrame:
    def text(value: object) -> str | None:
        if isinstance(value, str):
            return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
        return repr(value) if type(value) is float else json.dumps(value)

    columns = {name: [text(record.get(key)) for record in objects] for name, key in keys.items()}
    return pl.DataFrame(columns, schema=dict.fromkeys(keys, cells.TEXT))
