"""Sums over a sparse matrix D, such as the dummies of a category or of an effect, at the cost of its entries."""

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..inputs.batch import NO_INTS, Piece
from ..inputs.sparse import Entries
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.entries import MAGNITUDE, add_crossed, scatter_entries
from ..kernels.scatter import RECENT, SETTLED, new_lines


class SparseSums:
    """D'W(1, Z − origin) and D'WD for the `count` columns of D, to about 30 digits. One thread fills it.

    For each level's sums, give each row one entry, its level. For the table of pairs of levels, where most pairs never
    occur, number those that do and make that the row's entry: their weights are then the `squares`.
    """

    def __init__(self, count: int, origin: np.ndarray, products: bool = True, crossed: bool = False) -> None:
        """`origin` has a value for each column of Z, best near its mean. What is not asked for costs nothing."""
        self._origin, self._terms = origin, (len(origin) + 1) * products
        self._lines = new_lines(count, self._terms), new_lines(count, self._terms)
        self._diagonal = aligned_zeros(count, 2, 4)
        self._crossed = aligned_zeros(count * (count - 1) // 2 * crossed, 2, 2)

    def add(self, piece: Piece, entries: Entries, missing: np.ndarray, skipped: np.ndarray = NO_INTS) -> int:
        """Add the rows that count, of a piece that holds Z and any weights. `missing` and the result are for
        `Batch.vet`. The columns of D that have places in `skipped` are left out."""
        size = len(self._origin) + 1
        work = new_lines(size + LANES, LANES), new_lines(LANES, self._terms)
        rows = piece.table, piece.length, scratch_block(size), missing
        return int(
            scatter_entries(
                *self._lines, self._diagonal, self._crossed, self._origin, *work, *rows, *entries, skipped
            )
        )

    @property
    def products(self) -> Pairs:
        """D'W(1, Z − origin): a row for each column of D."""
        recent, settled = self._lines
        return (Pairs(settled) + Pairs(recent))[:, : self._terms]

    @property
    def squares(self) -> Pairs:
        """The diagonal of D'WD, as a column."""
        return Pairs(self._diagonal[:, :, [SETTLED]]) + Pairs(self._diagonal[:, :, [RECENT]])

    @property
    def magnitudes(self) -> np.ndarray:
        """As a state has them: a row of each column's sum of exponents, and a row of its count of entries."""
        return self._diagonal[:, :, MAGNITUDE].T

    def add_crossed_to(self, matrix: np.ndarray) -> None:
        """Add the rest of D'WD to a state's matrix, whose features are the columns of D."""
        if len(self._crossed):
            add_crossed(matrix, self._crossed)
