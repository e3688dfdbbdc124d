"""Matrix products in double-double, for what is read from a state. Learning and solving do not need them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..compiler.double_double import high
from ..compiler.grids import floats, paired, spans
from ..compiler.jit import LANES, Floats3D, Ints, kernel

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
