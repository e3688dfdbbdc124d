"""Checked rows in one array, for the work that must keep rows or visit them out of order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from .batch import NO_INTS, Batch, Piece
from .blocks import copy_rows, scratch_block
from .ledger import Ledger
from .rows import FEATURES, TARGET, WEIGHT, Layout
from .values import Name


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
    whole = (np.empty if len(layout.names) == len(batch.names) else np.zeros)(
        (lead + len(rows), layout.width)
    )
    whole[:lead], table = 0.0, whole[lead:]
    origins = np.empty(len(rows) * (batch.drop or batch.weighted), np.int64)
    places = np.array([*map(layout.places.__getitem__, batch.names), TARGET], np.int64)

    def fill(pieces: Iterator[Piece], missing: np.ndarray) -> list[slice]:
        block, filled = scratch_block(len(places) + 1), []
        for piece in pieces:
            at = piece.start - rows.start
            count = copy_rows(
                table[at:], origins[at:], places, piece.table, piece.start, piece.length, block, missing
            )
            batch.vet(piece, count, missing)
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
