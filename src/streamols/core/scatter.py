"""Scatter-add: a group-by sum in double-double, with no sort.

A table of sums has a *line* for each code: (codes, 2, terms). Each row of data has some terms, such as w·x and w·x·y,
which are added to the line of its code. Terms are made for LANES rows at once and then transposed, so that a row's
terms lie side by side and are added a vector at a time. Groups' states, categories, sparse rows and fixed effects
differ only in their terms and their codes.

There are two tables, since the rounding errors of a million like terms would add up to several digits. Rows go to the
recent one, and about one row in SETTLING then moves its line from there to the settled one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..compiler.double_double import DoubleDouble, running_sum
from ..compiler.grids import Grid, aligned_zeros, below, integer_at, prefetch, spans
from ..compiler.jit import LANES, inlined
from ..compiler.macros import Array, macro
from ..compiler.vectors import Int, steps, transposed

SETTLING = 32
AHEAD = 2 * LANES  # rows whose lines are fetched before they are needed


def zero_sums(count: int, terms: int) -> np.ndarray:
    """Zero lines of pairs. A line holds its high parts and then its low parts, each in whole spans."""
    return aligned_zeros(count, 2, -(-terms // LANES) * LANES)


def _turned(terms: Grid, width: Int) -> Iterator[tuple[Int, list[DoubleDouble]]]:
    """Transpose the terms, LANES at a time. Yields the first one's place, and a vector for each of LANES rows."""
    for t in steps(width, LANES):
        square = [spans(terms)[t + n, 0] for n in range(LANES)]
        highs, lows = transposed([term.high for term in square]), transposed([term.low for term in square])
        yield t, list(map(DoubleDouble, highs, lows))


def _add(recent: Grid, code: Int, t: Int, terms: Any) -> None:
    spans(recent)[code, t] = running_sum(spans(recent)[code, t], terms)


def _fetch(lines: Grid, code: Int, t: Int) -> None:
    for part in (0, lines.stride):
        prefetch(below(lines, code).address + t * 8 + part)


@macro
def fetch_line(lines: Grid, code: Int) -> None:
    """Prefetch a code's line."""
    for t in steps(lines.size, LANES):
        _fetch(lines, code, t)


@macro
def scatter_rows(recent: Grid, codes: Array, first: Int, terms: Grid) -> None:
    """Add LANES rows, whose codes are listed from `first` on; AHEAD more must follow. `terms` has a line a term."""
    for t, rows in _turned(terms, recent.size):
        for row, row_terms in enumerate(rows):
            _fetch(recent, integer_at(codes, first + (row + AHEAD)), t)
            _add(recent, integer_at(codes, first + row), t, row_terms)


@macro
def turn(turned: Grid, terms: Grid) -> None:
    """Transpose (terms, LANES) into (LANES, terms), for rows that are added to several lines each."""
    for t, rows in _turned(terms, turned.size):
        for row, row_terms in enumerate(rows):
            spans(turned)[row, t] = row_terms


@macro
def add_to_line(recent: Grid, code: Int, turned: Grid, row: Int, factor: Any) -> None:
    """recent[code] += turned[row]·factor."""
    for t in steps(recent.size, LANES):
        _add(recent, code, t, spans(turned)[row, t] * factor)


@macro
def settle(settled: Grid, recent: Grid, code: Int) -> None:
    """Move a code's recent sums to the settled table."""
    for t in steps(recent.size, LANES):
        spans(settled)[code, t] += spans(recent)[code, t]
        spans(recent)[code, t] = 0.0


@inlined
def settling_row(first: int) -> int:
    """Which of the SETTLING rows from `first` on settles: by a hash, since keys often come round in a cycle."""
    return ((first * first * 0x61C8864680B583EB) >> 59) & (SETTLING - 1)
