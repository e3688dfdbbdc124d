"""Features that are mostly 0, given by their entries: those of categories, sparse matrices and sparse rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..compiler.grids import floats, integer_at
from ..compiler.jit import Floats, Floats2D, Ints, inlined, kernel
from .blocks import LIMIT

_SAMPLED_ROWS = 4096


class Entries(NamedTuple):
    """The values of some rows that may be other than 0. A row has no column twice, and a negative one is ignored.

    Row r has the entries from `starts[r]` up to the next start. With no `starts`, every row has as many: entry r, and
    each that is a whole number of rows further on. With no `values`, all are 1.
    """

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def spread(self, out: np.ndarray, places: np.ndarray) -> None:
        """Write column c along `out[places[c]]`, unless that place is -1."""
        spread_entries(out, *self, places)


ALL_ZEROS = Entries(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
# From a range of rows and each column's place, or -1: the columns that have places, and the way to the entries.
Parts = Callable[[int, int, np.ndarray], tuple[np.ndarray, Callable[[], Entries]]]


@dataclass(frozen=True)
class SparseSource:
    """A source of all a batch's features. Called as any other, it gives them in full; what can gain asks for parts.

    The entries hold all but the `crowded` columns, which must be given places: they are seldom 0, or they show which
    rows are bad.
    """

    parts: Parts
    crowded: np.ndarray  # a mask
    per_row: float  # about how many entries a row has
    single: bool = False  # whether none has two

    def __call__(self, start: int, stop: int) -> np.ndarray:
        return self.parts(start, stop, np.arange(len(self.crowded)))[0]


def places_of(chosen: np.ndarray) -> np.ndarray:
    """Each column's place among those of a mask, or -1."""
    return np.where(chosen, np.cumsum(chosen) - 1, -1)


def compressed_source(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int
) -> SparseSource:
    """A source for rows in the compressed form of `Entries`, whose arrays may be of any numeric type."""
    rows = min(len(starts) - 1, _SAMPLED_ROWS)
    counts = np.bincount(columns[: starts[rows]], minlength=width)
    crowded = counts > rows / 2
    if (
        values.dtype.kind == "f"
        and not -LIMIT <= float(values.min(initial=0)) <= float(values.max(initial=0)) <= LIMIT
    ):
        crowded[columns[~(np.abs(values) <= np.float64(LIMIT))]] = True

    def parts(start: int, stop: int, places: np.ndarray) -> tuple[np.ndarray, Callable[[], Entries]]:
        stretch = slice(starts[start], starts[stop])
        entries = Entries(
            starts[start : stop + 1].astype(np.int64) - stretch.start,
            np.require(columns[stretch], np.int64, ["C", "W"]),
            np.require(values[stretch], np.float64, ["C", "W"]),
        )
        out = np.zeros((places.max(initial=-1) + 1, stop - start))
        entries.spread(out, places)
        return out.T, lambda: entries

    return SparseSource(parts, crowded, counts[~crowded].sum() / max(rows, 1))


def compressed_rows(matrix: Any) -> Any:
    """A scipy.sparse matrix as checked compressed rows, with no column twice in one."""
    rows = matrix.tocsr()
    rows.check_format()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


@inlined
def entries_of(row: int, length: int, starts: Ints, columns: Ints) -> tuple[int, int, int]:
    """The start, stop and step of a row's positions in `columns` and `values`."""
    if len(starts):
        return integer_at(starts, row), integer_at(starts, row + 1), 1
    return row, len(columns), length


@inlined
def value_of(entry: int, values: Floats) -> float:
    return floats(values)[0, entry] if len(values) else 1.0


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
