"""The scatter: each row's terms are added to the line of a table that its code names, with no sort.

Terms are made for LANES rows at once, as the rows lie in a block. They are then turned, so that each row has its own
side by side, and added to its line a span at a time. A group's state, a category's columns, a sparse row and an
effect's levels differ only in their terms and their codes.

Sums are kept in two tables, since the rounding errors of a million like terms would add up to several digits. Rows
go to the recent one, and about one row in SETTLING then moves its line from there to the settled one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..compiler.grids import Grid, aligned_zeros, below, integer_at, prefetch, spans
from ..compiler.jit import LANES, inlined
from ..compiler.macros import Array, macro
from ..compiler.pairs import Pair, running_sum
from ..compiler.vectors import Int, steps, transposed

SETTLING = 32
RECENT, SETTLED = 0, 1  # of a cell, which holds both sums of a single term
AHEAD = 2 * LANES  # rows whose lines are fetched before they are needed


def new_lines(count: int, terms: int) -> np.ndarray:
    """Zero lines of pairs. A line holds its high parts and then its low parts, each in whole spans."""
    return aligned_zeros(count, 2, -(-terms // LANES) * LANES)


def _turned(terms: Grid, width: Int) -> Iterator[tuple[Int, list[Pair]]]:
    """For each span of the terms, where it starts and what each row has there."""
    for t in steps(width, LANES):
        square = [spans(terms)[t + n, 0] for n in range(LANES)]
        highs, lows = transposed([term.high for term in square]), transposed([term.low for term in square])
        yield t, list(map(Pair, highs, lows))


def _add(recent: Grid, code: Int, t: Int, terms: Any) -> None:
    spans(recent)[code, t] = running_sum(spans(recent)[code, t], terms)


def _fetch(lines: Grid, code: Int, t: Int) -> None:
    for part in (0, lines.stride):
        prefetch(below(lines, code).address + t * 8 + part)


@macro
def fetch_line(lines: Grid, code: Int) -> None:
    for t in steps(lines.size, LANES):
        _fetch(lines, code, t)


@macro
def scatter_rows(recent: Grid, codes: Array, first: Int, terms: Grid) -> None:
    """Add LANES rows, whose codes are listed from `first` on; AHEAD more must follow. `terms` has a line a term."""
    for t, rows in _turned(terms, recent.size):
        for row, own in enumerate(rows):
            _fetch(recent, integer_at(codes, first + (row + AHEAD)), t)
            _add(recent, integer_at(codes, first + row), t, own)


@macro
def turn(turned: Grid, terms: Grid) -> None:
    """From a line for each term to a line for each of LANES rows, for rows that go to several lines."""
    for t, rows in _turned(terms, turned.size):
        for row, own in enumerate(rows):
            spans(turned)[row, t] = own


@macro
def add_to_line(recent: Grid, code: Int, turned: Grid, row: Int, factor: Any) -> None:
    for t in steps(recent.size, LANES):
        _add(recent, code, t, spans(turned)[row, t] * factor)


@inlined
def add_to_cell(cells: Grid, code: int, term: Any, settles: bool) -> None:
    cells[code, RECENT] = total = running_sum(cells[code, RECENT], term)
    if settles:
        cells[code, SETTLED] += total
        cells[code, RECENT] = 0.0


@macro
def settle(settled: Grid, recent: Grid, code: Int) -> None:
    for t in steps(recent.size, LANES):
        spans(settled)[code, t] += spans(recent)[code, t]
        spans(recent)[code, t] = 0.0


@inlined
def settling_row(first: int) -> int:
    """Which of the SETTLING rows from `first` on settles: by a hash, since keys often come round in a cycle."""
    return ((first * first * 0x61C8864680B583EB) >> 59) & (SETTLING - 1)
