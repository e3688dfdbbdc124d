"""Scatter-add: a group-by sum in double-double, with no sort.

A table of sums has a *line* for each code: (codes, 2, terms). Each row of data has some terms, such as w·x and w·x·y,
which are added to the line of its code. Terms are made for LANES rows at once and then transposed, so that a row's
terms lie side by side and are added a vector at a time. Groups' states, categories, sparse rows and fixed effects
differ only in their terms and their codes. The sums over a sparse matrix D, such as a category's dummies, are here: the
codes of a row are the columns of its nonzero `Entries`.

There are two tables, since the rounding errors of a million like terms would add up to several digits. Rows go to the
recent one, and about one row in SETTLING then moves its line from there to the settled one.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import numpy as np

from ..compiler.double_double import DoubleDouble, exact_product, exact_sum, high, low, pair, running_sum
from ..compiler.grids import (
    Grid,
    aligned_zeros,
    below,
    floats,
    integer_at,
    magnitudes,
    matrix,
    new_matrices,
    paired,
    prefetch,
    spans,
)
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, inlined, kernel
from ..compiler.macros import Array, macro
from ..compiler.vectors import Int, biased_exponent, steps, transposed
from ..data.batch import Split
from ..data.blocks import BLOCK, load_block, scratch_block, screen
from ..data.sparse import SparseSource, entries_of, value_of
from ..threads import Ranges, share_rows

SETTLING = 32
AHEAD = 2 * LANES  # rows whose lines are fetched before they are needed
RECENT, SETTLED = 0, 1  # of a cell, which holds both sums of a single term
MAGNITUDE = 2  # the pair that follows a column's two sums of squares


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


@inlined
def _crossed_cell(i: int, j: int, count: int) -> int:
    """The position of (i, j), for i < j, in a strict upper triangle that is packed by rows."""
    return (i * (2 * count - i - 3) >> 1) + j - 1


@inlined
def add_to_cell(cells: Grid, code: int, term: Any, settles: bool) -> None:
    """Add to a single sum, whose recent and settled parts lie side by side in `cells[code]`."""
    cells[code, RECENT] = total = running_sum(cells[code, RECENT], term)
    if settles:
        cells[code, SETTLED] += total
        cells[code, RECENT] = 0.0


@kernel
def scatter_entries(
    recent_sums: Floats3D,
    settled_sums: Floats3D,
    diagonal_cells: Floats3D,
    crossed_cells: Floats3D,
    origin: Floats,
    work: Floats3D,
    row_terms: Floats3D,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    starts: Ints,
    columns: Ints,
    values: Floats,
    places: Ints,
) -> None:
    """Add a piece's rows to D'W(1, Z − origin) and D'WD, where Z is its dense columns, which are checked.

    recent_sums, settled_sums: (columns of D, 2, terms), whose total is D'W(1, Z − origin).
    diagonal_cells: (columns of D, 2, 4), the recent and settled parts of the diagonal of D'WD, and the magnitudes.
    crossed_cells: (pairs of columns, 2, 2), both parts of the rest of D'WD; if empty it is skipped.
    origin: (columns of Z,). work, row_terms: work space. table, length, memory: as in `accumulate`.
    starts, columns, values: `Entries`. places: (columns of D,); a column whose place is not -1 is skipped.
    """
    block, size = floats(memory), len(origin) + 1
    terms, turned = spans(paired(floats(work))), paired(floats(row_terms))
    recent, settled = paired(floats(recent_sums)), paired(floats(settled_sums))
    diagonal, crossed = paired(floats(diagonal_cells)), paired(floats(crossed_cells))
    weights = size if len(table) == size else 0
    kept, missing = np.empty(BLOCK, np.int64), np.zeros(size + 1, np.int64)
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        for first in range(0, rows, LANES):
            terms[0, 0] = spans(block)[weights, first]
            for j in range(1, size):
                terms[j, 0] = exact_sum(spans(block)[j, first], -origin[j - 1]) * spans(block)[weights, first]
            turn(turned, terms)
            settling = (first & -SETTLING) + settling_row(start + (first & -SETTLING))
            for r in range(first, min(first + LANES, rows)):
                row = start + (r if rows == loaded else integer_at(kept, r))
                entry, stop, step = entries_of(row, length, starts, columns)
                while entry < stop:
                    i, value = integer_at(columns, entry), value_of(entry, values)
                    entry += step
                    if i < 0 or value == 0.0 or integer_at(places, i) >= 0:
                        continue
                    add_to_line(recent, i, turned, r - first, value)
                    weighted, seen = exact_product(block[weights, r], value), diagonal[i, MAGNITUDE]
                    diagonal[i, MAGNITUDE] = pair(high(seen) + biased_exponent(value), low(seen) + 1.0)
                    add_to_cell(diagonal, i, weighted * value, r == settling)
                    if r == settling:
                        settle(settled, recent, i)
                    later = entry if len(crossed_cells) else stop
                    while later < stop:
                        j = integer_at(columns, later)
                        if j >= 0 and integer_at(places, j) < 0:
                            cell = _crossed_cell(min(i, j), max(i, j), len(diagonal_cells))
                            add_to_cell(crossed, cell, weighted * value_of(later, values), r == settling)
                        later += step


@kernel
def add_entry_sums(
    gram: Floats3D, dense: Ints, recent: Floats3D, settled: Floats3D, diagonal: Floats3D, crossed: Floats3D
) -> None:
    """Add the four arrays of `scatter_entries` to the upper triangle and the magnitudes of a matrix.

    gram: a matrix whose features are the columns of D. dense: (terms,), its columns for (1, Z).
    """
    out, squares, pairs, cell = matrix(gram), paired(floats(diagonal)), paired(floats(crossed)), 0
    for i in range(1, len(diagonal) + 1):
        for t, j in enumerate(dense):
            out[min(i, j), max(i, j)] += paired(floats(settled))[i - 1, t] + paired(floats(recent))[i - 1, t]
        out[i, i] += squares[i - 1, SETTLED] + squares[i - 1, RECENT]
        before, added = magnitudes(out)[0, i], squares[i - 1, MAGNITUDE]
        magnitudes(out)[0, i] = pair(high(before) + high(added), low(before) + low(added))
        for j in range(i + 1, len(diagonal) + 1 if len(crossed) else 0):
            if high(pairs[cell, RECENT]) or high(pairs[cell, SETTLED]) or low(pairs[cell, RECENT]):
                out[i, j] += pairs[cell, SETTLED] + pairs[cell, RECENT]
            cell += 1


def entries_cost(source: SparseSource) -> float:
    """About how many nanoseconds a row takes when it is summed by its nonzero entries."""
    return 8 + source.per_row * (6 + 2 * source.per_row) + source.crowded.sum() * (2 + source.per_row / 4)


def gram_of_entries(split: Split, source: SparseSource, dense: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """A matrix of D'W(1, Z − origin) and D'WD, to about 30 digits, for a checked batch.

    dense: (1 + columns of Z,), where the ones and Z go in the matrix. origin: (columns of Z,), best near the means.
    """
    count, terms = len(split.places), len(dense)

    def scatter(ranges: Ranges) -> tuple[np.ndarray, ...]:
        crossed = aligned_zeros(0 if source.single else count * (count - 1) // 2, 2, 2)
        sums = zero_sums(count, terms), zero_sums(count, terms), aligned_zeros(count, 2, 4), crossed
        work, block = (zero_sums(terms + LANES, LANES), zero_sums(LANES, terms)), scratch_block(terms)
        for piece, entries in starmap(split.piece, ranges):
            scatter_entries(*sums, origin, *work, piece.table, piece.length, block, *entries, split.places)
        return sums

    gram = new_matrices(count + 2)
    for sums in share_rows(scatter, split.dense.length, split.step, entries_cost(source)):
        add_entry_sums(gram, dense, *sums)
    return gram
