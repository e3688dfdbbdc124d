"""Finding the separator and the header of a delimited file, below any title rows."""

import csv
import io
import itertools
import re
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from ...errors import StreamolsError
from ..column_names import folded
from ..read_options import ReadOptions
from .text_file import MAX_RECORD_BYTES, Head

_SEPARATORS = "\t;|,"
_ROWS_GLANCED, ROWS_SEARCHED = 4, 200
_CELL_LIMIT_LOCK = threading.Lock()
is_number = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*").fullmatch


class Record(NamedTuple):
    """The cells of row `row`, counted from 1, which ends at character `end`."""

    cells: tuple[str, ...]  # tuples of text, unlike lists, cost the garbage collector nothing
    row: int
    end: int

    @property
    def width(self) -> int:
        return sum(map(bool, map(str.strip, self.cells)))


def records(
    text: str, separator: str, most: int | None = None, skips: Callable[[int], bool] | None = None
) -> list[Record]:
    """Given `skips`, without those rows and the empty ones. `csv` takes a quote in a cell as people mean it."""
    lines = io.StringIO(text, newline="")
    # Between columns that are aligned with spaces, any run of spaces and tabs is one separator.
    fed = (line.replace("\t", " ").rstrip() + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(fed, delimiter=separator, skipinitialspace=True)
    found = (Record(tuple(cells), row, lines.tell()) for row, cells in enumerate(reader, 1))
    if skips:
        found = (record for record in found if not skips(record.row) and any(map(str.strip, record.cells)))
    with _CELL_LIMIT_LOCK:  # csv has one limit for the whole process, so we only borrow it
        limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        try:
            return list(itertools.islice(found, most))
        finally:
            csv.field_size_limit(limit)


class _Candidate(NamedTuple):
    matches: int
    words: int
    is_settled: bool  # whether more of the file could not change it
    separator: str
    header: Record


def find_header(head: Head, wanted: Collection[str], options: ReadOptions) -> tuple[Record, str]:
    """The header and the separator. Where the user has given the names, the header is row 0."""
    keys = {folded(name) for name in wanted}
    searched = _ROWS_GLANCED
    while True:
        text = head.text()
        marks = (
            options.separator
            or [mark for mark in _SEPARATORS if mark in text]
            or (", " if options.names else ",")
        )
        tables = {mark: rows for mark in marks if (rows := records(text, mark, searched, options.skips))}
        if tables and options.names:
            widths = {mark: {len(row.cells) for row in rows} for mark, rows in tables.items()}
            mark = max(tables, key=lambda mark: (len(options.names) in widths[mark], max(widths[mark])))
            return Record(tuple(options.names), 0, 0), mark
        best = max((_best(rows, mark, keys) for mark, rows in tables.items()), default=None)
        if best and not best.matches and not options.separator:  # the columns may be aligned with spaces
            spaced = _best(rows := records(text, " ", searched, options.skips), " ", keys)
            is_table = any(row.width == spaced.header.width for row in rows if row.row > spaced.header.row)
            best = spaced if spaced.matches and is_table else best
        if (best and best.is_settled) or (searched == ROWS_SEARCHED and not head.grow()):
            break
        searched = ROWS_SEARCHED
    if best is None:
        raise StreamolsError(f"{head.stream.name} is empty")
    if not best.matches and any(map(is_number, best.header.cells)):
        raise StreamolsError(
            f"{head.stream.name} has no header with the column {next(iter(wanted))!r}; "
            "if it has no header at all, name its columns, as in `names=['x', 'y']`"
        )
    return best.header, best.separator


def _best(rows: list[Record], separator: str, keys: set[str]) -> _Candidate:
    """The first row with the most of the wanted names, or a wider one that comes before the numbers begin."""
    likeness, widest = [], 0
    for row in rows:
        words = sum(
            not is_number(cell) and not cell.lstrip()[0].isdigit() for cell in row.cells if cell.strip()
        )
        # A row of numbers is data, whatever names it happens to spell, unless the table starts with it.
        matches = len(keys.intersection(map(folded, row.cells))) if words or row.width > widest else 0
        likeness.append((matches, words))
        widest = max(widest, row.width)
    first = max(range(len(rows)), key=lambda i: (likeness[i][0], rows[i].width > 1))
    data = next((i for i in range(first + 1, len(rows)) if any(map(is_number, rows[i].cells))), None)
    best = max(
        range(first, data or len(rows)) if likeness[first][0] else range(len(rows)), key=likeness.__getitem__
    )
    is_settled = (data is not None and likeness[best][0] == len(keys)) or len(rows) == ROWS_SEARCHED
    return _Candidate(*likeness[best], is_settled, separator, rows[best])
