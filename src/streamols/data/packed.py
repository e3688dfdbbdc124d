"""Checked rows as (w, y, x...): one at a time as bytes, in full or sparse, and many in one array for the work that
must keep rows or visit them out of order."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cache
from math import hypot
from operator import invert, itemgetter
from struct import Struct, error

import numpy as np

from .batch import NO_INTS, Batch, Piece
from .blocks import copy_rows, scratch_block
from .ledger import Ledger
from .sparse import SparseSource, compressed_source
from .values import Cell, Name

WEIGHT, TARGET, FEATURES = 0, 1, 2  # places in a packed row
Packer = Callable[[Cell, Cell, Cell], bytes | None]


def never(x: Cell, y: Cell, w: Cell) -> None:
    """The packer of a layout whose rows all need the full check."""


class Layout:
    """The place of each feature in a packed row. A row above the `ceiling` is not ordinary: see `models.invalid`."""

    def __init__(self, names: tuple[Name, ...], ceiling: float = 2.0**26) -> None:
        self.names, self.ceiling = names, ceiling
        self.places = dict(zip(names, range(FEATURES, FEATURES + len(names)), strict=True))
        self.width = FEATURES + len(names)
        self.row_bytes = 8 * self.width

    def pack(self, values: Mapping[Name, float], y: float, w: float) -> bytes:
        """Pack checked values, with 0 for those that are absent."""
        row, places = array("d", bytes(self.row_bytes)), self.places
        row[WEIGHT], row[TARGET] = w, y
        for name, value in values.items():
            row[places[name]] = value
        return row.tobytes()


def quick_packer(layout: Layout, extra_keys: bool, optional: frozenset[Name]) -> Packer:
    """A function that packs an ordinary row in a few calls to C, and returns None for any other.

    A row may lack the `optional` features, and with `extra_keys` may have others than the layout's.
    """
    names, count, ceiling = layout.names, len(layout.names), layout.ceiling
    pack, required = Struct(f"{count + FEATURES}d").pack, layout.places.keys() - optional
    take: Cell = itemgetter(*names) if count > 1 else None

    def packer(x: Cell, y: Cell, w: Cell) -> bytes | None:
        try:
            # Exactly a dict: looking a key up in a defaultdict would add it.
            if type(x) is dict and w > 0.0:
                if whole := extra_keys or len(x) == count:
                    values = (w, y) + take(x) if take else (w, y, x[names[0]])  # noqa: RUF005
                else:
                    values = (w, y, *x.values())
                # numpy's nanosecond times and complex numbers would pass for floats, but not in a sum.
                if not sum(values, 0.0).imag and hypot(*values) <= ceiling:
                    return pack(*values) if whole else layout.pack(x, y, w) if required <= x.keys() else None
        except (KeyError, TypeError, ValueError, OverflowError, error):
            pass
        return None

    return packer if names else never


# A sparse row is the places of (w, y) and of its features, and then their values. A place p is held as the integer ~p,
# whose bits are those of a NaN, so that any run of such rows parts into all its places and all its values.
@cache
def _packing(count: int) -> Callable[..., bytes]:
    """The function that packs the places of so many values, and then those."""
    return Struct(f"{count}q{count}d").pack


def sparse_packer(place_of: Callable[[Name], int], required: Set[Name], ceiling: float) -> Packer:
    """`quick_packer`, at a cost in the row's keys alone. `place_of` raises KeyError for a feature with no place."""

    def packer(x: Cell, y: Cell, w: Cell) -> bytes | None:
        try:
            if isinstance(x, dict) and w > 0.0 and x.keys() >= required:
                values = (w, y, *x.values())
                if not sum(values, 0.0).imag and hypot(*values) <= ceiling:
                    return _packing(len(values))(~WEIGHT, ~TARGET, *map(place_of, x), *values)
        except (KeyError, TypeError, ValueError, OverflowError, error):
            pass
        return None

    return packer


def sparse_of_places(row: dict[int, float]) -> bytes:
    """From values by place, of which the weight and the target come first."""
    return _packing(len(row))(*map(invert, row), *row.values())


def sparse_of_packed(rows: bytes, layout: Layout) -> bytes:
    table = np.frombuffer(rows).reshape(-1, layout.width)
    kept = table != 0
    kept[:, :FEATURES] = True
    return (~kept.nonzero()[1].astype(np.int64)).tobytes() + table[kept].tobytes()


def sparse_columns(rows: bytes, layout: Layout) -> tuple[SparseSource, np.ndarray, np.ndarray]:
    """The features, targets and weights of sparse rows."""
    cells = np.frombuffer(rows)
    is_place = np.isnan(cells)
    places, values = ~cells.view(np.int64)[is_place], cells[~is_place]
    firsts, is_entry = np.flatnonzero(places == WEIGHT), (places >= FEATURES) & (values != 0)
    starts = np.cumsum(is_entry)[np.append(firsts, -1)]
    features = compressed_source(starts, places[is_entry] - FEATURES, values[is_entry], len(layout.names))
    return features, values[firsts + TARGET], values[firsts + WEIGHT]


@dataclass(frozen=True)
class Packed:
    """The rows that count, as (w, y, x...) in a layout, with their times or with none."""

    layout: Layout
    rows: np.ndarray
    times: np.ndarray = field(default_factory=lambda: NO_INTS)
    weighted: bool = True

    @staticmethod
    def of_bytes(layout: Layout, data: bytes | bytearray, stamped: bool) -> Packed:
        """From rows that were packed singly, each after its time if `stamped`."""
        return Packed.of_table(layout, np.frombuffer(data).reshape(-1, layout.width + stamped), stamped)

    @staticmethod
    def of_table(layout: Layout, table: np.ndarray, stamped: bool) -> Packed:
        times, rows = (table[:, 0].view(np.int64).copy(), table[:, 1:]) if stamped else (NO_INTS, table)
        return Packed(layout, rows, times, bool((rows[:, WEIGHT] != 1.0).any()))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> Packed:
        chosen = self.rows[rows] if isinstance(rows, slice) else self.rows.take(rows, axis=0)
        return replace(self, rows=chosen, times=self.times[rows] if len(self.times) else self.times)

    def column(self, name: Name) -> np.ndarray:
        place = self.layout.places.get(name)
        return np.zeros(len(self)) if place is None else self.rows[:, place]

    def laid_out(self, layout: Layout) -> Packed:
        """The same rows in another layout, with 0 for the features that they lack."""
        if layout.names == self.layout.names:
            return replace(self, layout=layout)
        places = np.array([WEIGHT, TARGET, *(self.layout.places.get(name, -1) for name in layout.names)])
        rows = self.rows.take(places, axis=1)
        rows[:, places < 0] = 0.0
        return replace(self, layout=layout, rows=rows)

    def batch(self) -> Batch:
        arrays = [self.rows[:, FEATURES:], self.rows[:, TARGET], *[self.rows[:, WEIGHT]] * self.weighted]
        return Batch.of_arrays(self.layout.names, arrays, self.weighted, self.times)


def packed_places(layout: Layout, names: tuple[Name, ...]) -> np.ndarray:
    """Where a packed row has each column of a state; -1 for a feature that it lacks."""
    return np.array([WEIGHT, *(layout.places.get(name, -1) for name in names), TARGET], np.int64)


def pack(
    batch: Batch, layout: Layout, rows: range | None = None, lead: int = 0
) -> tuple[Packed, np.ndarray | slice, Ledger]:
    """Pack a batch, or a range of it, after `lead` rows of zeros. Also returns which rows counted, and the ledger
    of those that did not."""
    rows = range(batch.length) if rows is None else rows
    allocate = np.empty if len(layout.names) == len(batch.names) else np.zeros
    whole = allocate((lead + len(rows), layout.width))
    whole[:lead], table = 0.0, whole[lead:]
    origins = np.empty(len(rows) * (batch.drop or batch.weighted), np.int64)
    places = np.array([*map(layout.places.__getitem__, batch.names), TARGET], np.int64)

    def fill(pieces: Iterator[Piece], missing: np.ndarray) -> list[slice]:
        block, filled = scratch_block(len(places) + 1), []
        for piece in pieces:
            at = piece.start - rows.start
            count = copy_rows(table[at:], origins[at:], places, piece.table, piece.length, block, missing)
            batch.vet(piece, count, missing)
            origins[at : at + count] += piece.start
            filled.append(slice(at, at + count))
        return filled

    total, (stretches, ledger) = 0, batch.shared_out(fill, len(places) + 2, rows)
    for part in (part for filled in stretches for part in filled):
        count = part.stop - part.start
        if part.start > total:
            table[total : total + count], origins[total : total + count] = table[part], origins[part]
        total += count
    counted = slice(rows.start, rows.stop) if total == len(rows) else origins[:total]
    times = batch.times[counted] if len(batch.times) else NO_INTS
    if lead and len(batch.times):
        times = np.concatenate([np.zeros(lead, np.int64), times])
    return Packed(layout, whole[: lead + total], times, batch.weighted), counted, ledger
