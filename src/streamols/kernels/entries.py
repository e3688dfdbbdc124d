"""Sums over the nonzero entries of a sparse matrix D, given as the three arrays of `Entries`."""

import numpy as np

from ..compiler.grids import below, floats, integer_at, matrix, paired, size_of, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, inlined, kernel
from ..compiler.pairs import exact_product, exact_sum, high, low, pair
from ..compiler.vectors import biased_exponent
from .blocks import BLOCK, load_block
from .scatter import RECENT, SETTLED, SETTLING, add_to_cell, add_to_line, settle, settling_row, turn
from .screening import REFUSED, screen

MAGNITUDE = 2  # the pair that follows a column's two sums of squares


@inlined
def entries_of(row: int, length: int, starts: Ints, columns: Ints) -> tuple[int, int, int]:
    """The start, stop and step of a row's positions in `columns` and `values`."""
    if len(starts):
        return integer_at(starts, row), integer_at(starts, row + 1), 1
    return row, len(columns), length


@inlined
def value_of(entry: int, values: Floats) -> float:
    return floats(values)[0, entry] if len(values) else 1.0


@inlined
def _crossed_cell(i: int, j: int, count: int) -> int:
    """The position of (i, j), for i < j, in a strict upper triangle that is packed by rows."""
    return (i * (2 * count - i - 3) >> 1) + j - 1


@kernel
def spread_entries(out: Floats2D, starts: Ints, columns: Ints, values: Floats, places: Ints) -> None:
    """Write some columns of D out in full: column c goes to `out[places[c]]`, unless that place is -1.

    out: (chosen columns, rows), of zeros. starts, columns, values: `Entries`. places: (columns of D,).
    """
    for row in range(out.shape[1] if len(out) else 0):
        entry, stop, step = entries_of(row, out.shape[1], starts, columns)
        while entry < stop:
            column = integer_at(columns, entry)
            if column >= 0 and integer_at(places, column) >= 0:
                floats(out)[integer_at(places, column), row] = value_of(entry, values)
            entry += step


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
    missing: Ints,
    starts: Ints,
    columns: Ints,
    values: Floats,
    places: Ints,
) -> int:
    """Add a piece's rows to D'W(1, Z − origin) and D'WD, where Z is its dense columns. Returns REFUSED or 0.

    recent_sums, settled_sums: (columns of D, 2, terms), whose total is D'W(1, Z − origin); with no terms it is skipped.
    diagonal_cells: (columns of D, 2, 4), the recent and settled parts of the diagonal of D'WD, and the magnitudes.
    crossed_cells: (pairs of columns, 2, 2), both parts of the rest of D'WD; if empty it is skipped.
    origin: (columns of Z,). work, row_terms: work space. table, length, memory, missing: as in `accumulate`.
    starts, columns, values: `Entries`. places: (columns of D,) or empty; a column whose place is not -1 is skipped.
    """
    block, size, terms, turned = (
        floats(memory),
        len(origin) + 1,
        spans(paired(floats(work))),
        paired(floats(row_terms)),
    )
    recent, settled = paired(floats(recent_sums)), paired(floats(settled_sums))
    diagonal, crossed = paired(floats(diagonal_cells)), paired(floats(crossed_cells))
    weights, kept = size if len(table) == size else 0, np.empty(BLOCK, np.int64)
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        for first in range(0, rows, LANES):
            terms[0, 0] = spans(block)[weights, first]
            for j in range(1, size):
                terms[j, 0] = exact_sum(spans(block)[j, first], -origin[j - 1]) * spans(block)[weights, first]
            turn(turned, terms)
            settling = (first & -SETTLING) + settling_row(start + (first & -SETTLING))
            for r in range(first, min(first + LANES, rows)):
                entry, stop, step = entries_of(
                    start + (r if rows == loaded else integer_at(kept, r)), length, starts, columns
                )
                while entry < stop:
                    i, value = integer_at(columns, entry), value_of(entry, values)
                    entry += step
                    if i < 0 or value == 0.0 or (len(places) and integer_at(places, i) >= 0):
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
                        if j >= 0 and not (len(places) and integer_at(places, j) >= 0):
                            cell = _crossed_cell(min(i, j), max(i, j), len(diagonal_cells))
                            add_to_cell(crossed, cell, weighted * value_of(later, values), r == settling)
                        later += step
    return 0


@kernel
def add_crossed(gram: Floats3D, crossed_cells: Floats3D) -> None:
    """Add `crossed_cells` of `scatter_entries`, the off-diagonal of D'WD, to the features' part of a matrix."""
    features, crossed, cell = below(matrix(gram), 1), paired(floats(crossed_cells)), 0
    for i in range(size_of(features) - 2):
        for j in range(i + 2, size_of(features) - 1):
            if high(crossed[cell, RECENT]) or high(crossed[cell, SETTLED]) or low(crossed[cell, RECENT]):
                features[i, j] += crossed[cell, SETTLED] + crossed[cell, RECENT]
            cell += 1
