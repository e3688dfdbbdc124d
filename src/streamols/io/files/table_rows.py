"""The rows of a spreadsheet's table that are no data: titles, the header, and totals.

A row of totals is left out only if both its label and its numbers say so.
"""

import csv
import io
import itertools
import math
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from ...errors import StreamolsError
from ...store.provenance import Notes
from ..column_names import folded
from ..source import ReadOptions, log
from ..spellings import ROW, Flaws
from .text_file import MAX_RECORD_BYTES, Head, Mark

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
        seen = [mark for mark in _SEPARATORS if mark in text]
        marks = options.separator or seen or (", " if options.names else ",")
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
        problem = f"{head.stream.name} has no header with the column {next(iter(wanted))!r}"
        raise StreamolsError(f"{problem}; if it has none at all, name its columns, as in `names=['x', 'y']`")
    return best.header, best.separator


def _best(rows: list[Record], separator: str, keys: set[str]) -> _Candidate:
    """The first row with the most of the wanted names, or a wider one that comes before the numbers begin."""
    likeness, widest = [], 0
    for row in rows:
        cells = filter(None, map(str.strip, row.cells))
        words = sum(not is_number(cell) and not cell[0].isdigit() for cell in cells)
        # A row of numbers is data, whatever names it happens to spell, unless the table starts with it.
        matches = len(keys.intersection(map(folded, row.cells))) if words or row.width > widest else 0
        likeness.append((matches, words))
        widest = max(widest, row.width)
    first = max(range(len(rows)), key=lambda i: (likeness[i][0], rows[i].width > 1))
    data = next((i for i in range(first + 1, len(rows)) if any(map(is_number, rows[i].cells))), None)
    candidates = range(first, data or len(rows)) if likeness[first][0] else range(len(rows))
    best = max(candidates, key=likeness.__getitem__)
    is_settled = (data is not None and likeness[best][0] == len(keys)) or len(rows) == ROWS_SEARCHED
    return _Candidate(*likeness[best], is_settled, separator, rows[best])


_COLUMNS = 3  # proof enough
_TOLERANCE = 1e-3  # a spreadsheet adds the unrounded values, and saves the rounded ones
_TAIL_ROWS = 20  # notes may follow the totals
_FEWEST_TERMS = 4  # 1, 1, 2, 4 is a series
_START_BYTES, _END_BYTES, _LAST_LINES_BYTES = 1 << 16, 1 << 13, 1 << 9
_WORDS = "totals?|totale|totaal|totalt|sum|summe|somme|gesamt|gesamtsumme|gesamtergebnis|Итого|合計|合计|总计"
_TOTAL = re.compile(rf"(?i:(grand |sub-? ?)?({_WORDS})( for .*| of .*| ?\(.*\)|:)?)|.+ T(otal|OTAL)")
_AVERAGE = re.compile(r"(?i:average|mean):?")
_TOTAL_HINT, _AVERAGE_HINT = re.compile(rf"({_WORDS})(?![a-z_])".encode()), re.compile(b"average|mean")
_ADVICE = "leave it out with `skip_rows=[{}]`, or fit it with `keep_totals=True`"


def total_hints(block: bytes, is_first: bool) -> list[int]:
    """Where such labels may stand. Totals and subtotals show near the start or at the end, if anywhere."""
    end, last_lines = (max(len(block) - size, 0) for size in (_END_BYTES, _LAST_LINES_BYTES))
    spans = [(_TOTAL_HINT, end, len(block)), (_AVERAGE_HINT, last_lines, len(block))]
    spans += [(_TOTAL_HINT, 0, _START_BYTES)] * is_first
    return [at + found.start() for hint, at, stop in spans for found in hint.finditer(block[at:stop].lower())]


def label_among(cells: list[str]) -> Mark | None:
    if any(map(_TOTAL.fullmatch, cells)):
        return "total"
    return "average" if any(map(_AVERAGE.fullmatch, cells)) else None


class Totals:
    """The running count, sums and largest sizes of a file's last few numeric columns. `state` is JSON-able."""

    def __init__(self, names: Iterable[str], origin: str, state: Notes | None) -> None:
        self._names, self._origin = list(names)[-_COLUMNS:], origin
        zeros = [0.0] * len(self._names)
        self.state = state or {"count": 0, "sums": zeros, "peaks": zeros}

    def screen(self, frame: pl.DataFrame, marks: Mapping[int, Mark], flaws: Flaws) -> pl.DataFrame:
        """The frame without the rows that are surely totals. The first that only may be one is a flaw."""
        if not frame.height or not self._names:
            return frame
        columns, rows, start = [frame[name].cast(pl.Float64) for name in self._names], frame[ROW], 0
        last_first = range(len(rows) - 1, max(len(rows) - _TAIL_ROWS, -1), -1)
        last = next((i for i in last_first if any(column[i] is not None for column in columns)), 0)
        labelled, totals = rows.is_in(list(marks)).arg_true() if marks else (), []
        for i in sorted({last, columns[-1].arg_max() or 0, *labelled}):
            self._add([column[start:i] for column in columns])
            row, start = rows[i], i
            verdict = self._verdict([column[i] for column in columns], marks.get(row))
            if verdict == "sure":
                note = f"row {row} holds the column totals and is not fitted; `keep_totals=True` fits it"
                log.warning(f"{self._origin}: {note}")
                flaws.pop(row, None)
                totals.append(row)
                start += 1
            elif verdict:
                flaws[row] = None, f"{verdict}; {_ADVICE.format(row)}"
                break
        self._add([column[start:] for column in columns])
        return frame.filter(~pl.col(ROW).is_in(totals)) if totals else frame

    def _add(self, columns: list[pl.Series]) -> None:
        sums, peaks = list(self.state["sums"]), list(self.state["peaks"])
        for i, column in enumerate(columns):
            if not math.isfinite(total := float(column.sum())):
                total = float((column := column.filter(column.is_finite())).sum())
            sums[i] += total
            peaks[i] = max(peaks[i], *(abs(cast("float", end or 0)) for end in (column.min(), column.max())))
        self.state = {"count": self.state["count"] + len(columns[0]), "sums": sums, "peaks": peaks}

    def _verdict(self, cells: list[float | None], mark: Mark | None) -> str | None:
        count, triples = self.state["count"], zip(cells, self.state["sums"], self.state["peaks"], strict=True)
        present = [triple for triple in triples if triple[0] is not None and math.isfinite(triple[0])]
        values, sums, peaks = np.array(present, float).reshape(-1, 3).T
        is_sum = np.abs(values - sums) <= _TOLERANCE * np.maximum(np.abs(sums), peaks)
        is_mean = np.abs(values * count - sums) <= 10 * _TOLERANCE * np.abs(sums)
        if mark == "total":
            is_sure = count > 1 and is_sum.any() and (is_sum | is_mean).all()
            return "sure" if is_sure else "it is labelled as a total, but is not the sum of the rows above"
        if mark == "average" and count > 1 and len(values) and is_mean.all():
            return "it holds the averages of the rows above"
        is_above_all = (np.abs(values) > 1.01 * peaks).any()
        if count >= _FEWEST_TERMS and len(values) > 1 and is_sum.all() and is_above_all:
            return "it holds the sums of the rows above"
        return None
