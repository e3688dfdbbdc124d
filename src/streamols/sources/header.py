"""Finding the separator and the header of a delimited file, below any title rows."""

import csv
import io
import itertools
import re
import threading
from collections.abc import Collection
from dataclasses import dataclass

from ..errors import StreamolsError
from .names import folded
from .options import ReadOptions
from .text import MAX_RECORD_BYTES, Head

_SEPARATORS = "\t;|,"
_ROWS_GLANCED, _ROWS_SEARCHED = 16, 200
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_CELL_LIMIT_LOCK = threading.Lock()


@dataclass(frozen=True)
class Header:
    """The names, which stand in row `row` (0 where the user gave them) and end at character `end`."""

    names: list[str]
    separator: str
    row: int
    end: int


def records(text: str, separator: str, most: int | None = None) -> list[tuple[tuple[str, ...], int]]:
    """Each record, and where it ends. Unlike polars, `csv` takes a quote inside a cell as people mean it."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    with _CELL_LIMIT_LOCK:  # csv has one limit for the whole process, so we only borrow it
        limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        try:
            # Tuples of text, unlike lists, cost the garbage collector nothing.
            return [(tuple(record), lines.tell()) for record in itertools.islice(reader, most)]
        finally:
            csv.field_size_limit(limit)


def find_header(head: Head, wanted: Collection[str], options: ReadOptions) -> Header:
    """The first row that has most of the wanted names, and among such rows the most names."""
    keys = {folded(name) for name in wanted}
    searched = _ROWS_GLANCED
    while True:
        text = head.text()
        separators = options.separator or [mark for mark in _SEPARATORS if mark in text] or ","
        rows = [
            Header(list(record), separator, row, end)
            for separator in separators
            for row, (record, end) in enumerate(records(text, separator, searched), 1)
            if row not in options.skip_rows and any(map(str.strip, record))
        ]
        if rows and options.names:
            fitting = max(rows, key=lambda row: len(row.names) == len(options.names))
            return Header(list(options.names), fitting.separator, 0, 0)
        if rows:
            best = max(rows, key=lambda row: _likeness(row, keys))
            has_rows = any(any(map(_NUMBER.fullmatch, row.names)) for row in rows if row.row > best.row)
            is_sure = _likeness(best, keys)[0] == len(keys) or searched == _ROWS_SEARCHED
            if (has_rows and is_sure) or rows[-1].row == _ROWS_SEARCHED:
                break
        if searched == _ROWS_SEARCHED and not head.grow():
            break
        searched = _ROWS_SEARCHED
    if not rows:
        raise StreamolsError(f"{head.stream.name} is empty")
    if not _likeness(best, keys)[0] and any(map(_NUMBER.fullmatch, best.names)):
        raise StreamolsError(
            f"{head.stream.name} has no header with the column {next(iter(wanted))!r}; "
            "if it has no header at all, name its columns, as in `names=['x', 'y']`"
        )
    if len(best.names) == 1 and not _likeness(best, keys)[0] and keys.intersection(map(folded, text.split())):
        raise StreamolsError(f"{head.stream.name} seems to be separated by spaces; use `separator=' '`")
    return best


def _likeness(row: Header, keys: set[str]) -> tuple[int, int]:
    matches = len(keys.intersection(map(folded, row.names)))
    words = [name for name in row.names if name.strip() and not _NUMBER.fullmatch(name)]
    # Failing a match, a row cut by the wrong separator must not win by the pieces of its numbers.
    return matches, len(row.names) if matches else sum(not word.lstrip()[0].isdigit() for word in words)
