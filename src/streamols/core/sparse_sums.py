"""Sums over a sparse matrix D, such as a category's dummies, at the cost of its nonzero `Entries`."""

import numpy as np

from ..compiler.double_double import exact_product, exact_sum, high, low, pair
from ..compiler.grids import aligned_zeros, below, floats, integer_at, matrix, paired, size_of, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, inlined, kernel
from ..compiler.vectors import biased_exponent
from ..data.batch import NO_INTS, Piece
from ..data.blocks import BLOCK, REFUSED, load_block, scratch_block, screen
from ..data.sparse import Entries, entries_of, value_of
from .algebra import ExactMatrix
from .scatter import (
    RECENT,
    SETTLED,
    SETTLING,
    add_to_cell,
    add_to_line,
    settle,
    settling_row,
    turn,
    zero_sums,
)

MAGNITUDE = 2  # the pair that follows a column's two sums of squares


@inlined
def _crossed_cell(i: int, j: int, count: int) -> int:
    """The position of (i, j), for i < j, in a strict upper triangle that is packed by rows."""
    return (i * (2 * count - i - 3) >> 1) + j - 1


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


class SparseSums:
    """D'W(1, Z − origin) and D'WD for the `count` columns of D, to about 30 digits. One thread fills it.

    For each level's sums, give each row one entry, its level. For the table of pairs of levels, where most pairs never
    occur, number those that do and make that the row's entry: their weights are then the `squares`.
    """

    def __init__(self, count: int, origin: np.ndarray, products: bool = True, crossed: bool = False) -> None:
        """`origin` has a value for each column of Z, best near its mean. What is not asked for costs nothing."""
        self._origin, self._terms = origin, (len(origin) + 1) * products
        self._lines = zero_sums(count, self._terms), zero_sums(count, self._terms)
        self._diagonal = aligned_zeros(count, 2, 4)
        self._crossed = aligned_zeros(count * (count - 1) // 2 * crossed, 2, 2)

    def add(self, piece: Piece, entries: Entries, missing: np.ndarray, skipped: np.ndarray = NO_INTS) -> int:
        """Add the rows that count, of a piece that holds Z and any weights. `missing` and the result are for
        `Batch.vet`. The columns of D that have places in `skipped` are left out."""
        size = len(self._origin) + 1
        work = zero_sums(size + LANES, LANES), zero_sums(LANES, self._terms)
        rows = piece.table, piece.length, scratch_block(size), missing
        return int(
            scatter_entries(
                *self._lines, self._diagonal, self._crossed, self._origin, *work, *rows, *entries, skipped
            )
        )

    @property
    def products(self) -> ExactMatrix:
        """D'W(1, Z − origin): a row for each column of D."""
        recent, settled = self._lines
        return (ExactMatrix(settled) + ExactMatrix(recent))[:, : self._terms]

    @property
    def squares(self) -> ExactMatrix:
        """The diagonal of D'WD, as a column."""
        return ExactMatrix(self._diagonal[:, :, [SETTLED]]) + ExactMatrix(self._diagonal[:, :, [RECENT]])

    @property
    def magnitudes(self) -> np.ndarray:
        """As a state has them: a row of each column's sum of exponents, and a row of its count of entries."""
        return self._diagonal[:, :, MAGNITUDE].T

    def add_crossed_to(self, matrix: np.ndarray) -> None:
        """Add the rest of D'WD to a state's matrix, whose features are the columns of D."""
        if len(self._crossed):
            add_crossed(matrix, self._crossed)
