"""Products in double-double, for what is read from a state: of two matrices, and of a matrix and a batch's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..compiler.double_double import high, rounded, running_sum
from ..compiler.grids import below, floats, integer_at, matrix, moved, paired, prefetch, scratch, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, kernel
from ..compiler.vectors import any_lane, counting, splat
from ..data.blocks import ADDRESS, BLOCK, STRIDE, TYPE, load_block, pad
from ..data.sparse import entries_of, value_of
from .accumulate import LISTED, SPARE_AHEAD, list_ahead, nothing_ahead

IN_ORDER = np.empty(0, np.int64)  # as the `places` of `add_rows`


@kernel
def add_product(out: Floats3D, a: Floats3D, b: Floats3D) -> None:
    """out += a·b in double-double. The zeros of a cost nothing.

    out: (m, 2, n). a: (m, 2, p). b: (p, 2, n). The middle axis holds the high and the low parts.
    """
    total, left, right, columns = paired(floats(out)), paired(floats(a)), paired(floats(b)), out.shape[2]
    for start in range(0, columns, 512):  # a stretch of b stays in the cache
        stop = min(start + 512, columns)
        for i in range(len(out)):
            for p in range(len(b)):
                share = left[i, p]
                if high(share) != 0.0:
                    for j in range(start, stop & -LANES, LANES):
                        spans(total)[i, j] += share * spans(right)[p, j]
                    for j in range(stop & -LANES, stop):
                        total[i, j] += share * right[p, j]


@kernel
def add_rows(out: Floats3D, places: Ints, rows: Floats3D) -> None:
    """out[places[i]] += rows[i] in double-double. out: (any, 2, n). places: (m,), or IN_ORDER. rows: (m, 2, n)."""
    total, added, columns = paired(floats(out)), paired(floats(rows)), out.shape[2]
    for i in range(len(rows)):
        place = places[i] if len(places) else i
        for j in range(0, columns & -LANES, LANES):
            spans(total)[place, j] += spans(added)[i, j]
        for j in range(columns & -LANES, columns):
            total[place, j] += added[i, j]


class ExactMatrix:
    """A matrix of double-double numbers. `cells[i]` holds row i's high parts, then its low parts."""

    def __init__(self, cells: np.ndarray) -> None:
        self.cells = np.ascontiguousarray(cells)

    @staticmethod
    def of(values: Any) -> ExactMatrix:
        """A matrix of floats, exactly."""
        rows, columns = np.shape(values)
        cells = np.zeros((rows, 2, columns))
        cells[:, 0] = values
        return ExactMatrix(cells)

    @staticmethod
    def stacked(*parts: ExactMatrix) -> ExactMatrix:
        return ExactMatrix(np.concatenate([part.cells for part in parts]))

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.cells), self.cells.shape[2]

    def __getitem__(self, index: Any) -> ExactMatrix:
        """Rows, or rows and columns, each chosen by a slice, a list or a mask."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return ExactMatrix(self.cells[rows][:, :, columns])

    @property
    def T(self) -> ExactMatrix:
        return ExactMatrix(self.cells.T)

    def rounded(self) -> np.ndarray:
        return self.cells[:, 0] + self.cells[:, 1]

    def __matmul__(self, other: ExactMatrix) -> ExactMatrix:
        if self.shape[1] != len(other):
            raise ValueError(f"cannot multiply {self.shape} by {other.shape}")
        product = np.zeros((len(self), *other.cells.shape[1:]))
        add_product(product, self.cells, other.cells)
        return ExactMatrix(product)

    def __add__(self, other: ExactMatrix) -> ExactMatrix:
        if self.shape != other.shape:
            raise ValueError(f"cannot add {other.shape} to {self.shape}")
        total = self.cells.copy()
        add_rows(total, IN_ORDER, other.cells)
        return ExactMatrix(total)

    def __neg__(self) -> ExactMatrix:
        return ExactMatrix(-self.cells)

    def __sub__(self, other: ExactMatrix) -> ExactMatrix:
        return self + -other

    def scaled(self, factors: np.ndarray) -> ExactMatrix:
        """Each row times a float."""
        return ExactMatrix.of(np.diag(factors)) @ self


@kernel
def combine_columns(out: Floats2D, mixing: Floats3D, table: Ints2D, length: int, memory: Floats2D) -> None:
    """out[:, r] = mixing·(1, x_r) for each row r of a piece, summed in double-double and rounded once.

    out: (m, length rounded up to LANES). mixing: (m, 2, columns + 1). table, length, memory: as in `accumulate`.
    """
    block, shares = floats(memory), paired(floats(mixing))
    totals = spans(paired(below(block, len(table) + 1)))
    for start in range(0, length, BLOCK):
        rows = min(BLOCK, length - start)
        load_block(block, table, start, rows, length)
        pad(block, len(table), rows)
        for i in range(len(mixing)):
            for r in range(0, rows, LANES):
                totals[0, r] = shares[i, 0]
            for j in range(1, len(table) + 1):
                share = shares[i, j]
                if high(share) != 0.0:
                    for r in range(0, rows, LANES):
                        totals[0, r] = running_sum(totals[0, r], share * spans(block)[j, r])
            for r in range(0, rows, LANES):
                spans(floats(out))[i, start + r] = rounded(totals[0, r])


@kernel
def predict_rows(
    out: Floats,
    table: Ints2D,
    memory: Floats2D,
    factor: Floats3D,
    columns: Ints,
    starts: Ints,
    entries: Ints,
    values: Floats,
    entry_columns: Ints,
) -> bool:
    """out[r] = β·(1, x_r), summed in double-double and rounded once. Returns whether all are finite.

    out: (rows,). table, memory: the dense features, as in `accumulate`. factor: a matrix with β in its scratch row.
    columns: (dense features,), each one's column in the factor, or -1 if it has none.
    starts, entries, values: the sparse features, as `Entries`. entry_columns: (features,), like `columns` for those.
    """
    block, coefficients, length = floats(memory), scratch(matrix(factor)), len(out)
    sums = paired(below(block, len(table) + 1))
    totals = spans(sums)
    ahead = np.empty(len(table) + SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    plain = True  # whole float64 columns are read where they lie, since each value is used only once
    for j in range(len(table)):
        plain &= table[j, STRIDE] == 8 and table[j, TYPE] == 0
    spoiled = splat(0.0) > 0.0
    for start in range(0, length, BLOCK):
        rows = min(BLOCK, length - start)
        in_place = plain and rows == BLOCK
        if not in_place:
            load_block(block, table, start, rows, length)
        list_ahead(ahead, table, start + rows)
        for r in range(0, rows, LANES):
            totals[0, r] = coefficients[0, 0]
        for j in range(len(table)):
            slope = coefficients[0, max(columns[j], 0)] * (1.0 if columns[j] > 0 else 0.0)
            following = ahead[LISTED + j]
            column = moved(block, table[j, ADDRESS] + 8 * start) if in_place else below(block, j + 1)
            for r in range(0, rows, LANES):
                prefetch(following + 8 * r)
                totals[0, r] = running_sum(totals[0, r], slope * spans(column)[0, r])
        for r in range(rows if len(entries) else 0):
            entry, stop, step = entries_of(start + r, length, starts, entries)
            while entry < stop:
                column = integer_at(entries, entry)
                place = integer_at(entry_columns, column) if column >= 0 else 0
                if place > 0:
                    sums[0, r] = running_sum(sums[0, r], coefficients[0, place] * value_of(entry, values))
                entry += step
        for r in range(0, rows, LANES):
            prediction = rounded(totals[0, r])
            spoiled |= ~(abs(prediction) < np.inf) & (counting(r) < rows)
            if r + LANES <= rows:
                spans(floats(out))[0, start + r] = prediction
            else:
                spans(block)[0, r] = prediction
        for r in range(rows & -LANES, rows):
            out[start + r] = block[0, r]
    return not any_lane(spoiled)
