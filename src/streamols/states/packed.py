"""Checked rows in one array, for the work that must keep rows or visit them out of order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..inputs.batch import Batch
from ..inputs.rows import FEATURES, TARGET, WEIGHT, Layout
from ..inputs.times import Times, Zone
from ..inputs.values import Name
from ..kernels.blocks import scratch_block
from ..kernels.screening import copy_rows
from ..threads import Ranges, share_rows
from .state import NO_GAPS, Gaps


@dataclass(frozen=True)
class Packed:
    """The rows that count, as (w, y, x...) in a layout, with their times if they have any."""

    layout: Layout
    rows: np.ndarray
    times: np.ndarray | None = None
    zone: Zone = None
    weighted: bool = True

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> Packed:
        return replace(self, rows=self.rows[rows], times=None if self.times is None else self.times[rows])

    def column(self, name: Name) -> np.ndarray:
        place = self.layout.places.get(name)
        return np.zeros(len(self)) if place is None else self.rows[:, place]

    def batch(self) -> Batch:
        arrays = [self.rows[:, FEATURES:], self.rows[:, TARGET], *[self.rows[:, WEIGHT]] * self.weighted]
        return Batch.of_arrays(self.layout.names, arrays, self.weighted)


def packed_places(layout: Layout, names: tuple[Name, ...]) -> np.ndarray:
    """Where a packed row has each column of a state; -1 for a feature that it lacks."""
    return np.array([WEIGHT, *(layout.places.get(name, -1) for name in names), TARGET], np.int64)


def pack(
    batch: Batch, layout: Layout, times: Times | None = None, rows: range | None = None
) -> tuple[Packed, np.ndarray | None, Gaps]:
    """Pack a batch, or a range of it. Also returns where each row stood, unless all count, and the gaps."""
    rows = range(batch.length) if rows is None else rows
    allocate = np.empty if len(layout.names) == len(batch.names) else np.zeros
    table, origins = (
        allocate((len(rows), FEATURES + len(layout.names))),
        np.empty(len(rows) * (batch.drop or batch.weighted), np.int64),
    )
    places = np.array([*map(layout.places.__getitem__, batch.names), TARGET], np.int64)

    def fill(ranges: Ranges) -> tuple[list[slice], np.ndarray]:
        block, missing, filled = scratch_block(len(places) + 1), batch.new_counts(), []
        for start, stop in ranges:
            piece = batch.piece(rows.start + start, rows.start + stop)
            outputs = table[start:], origins[start:], places
            count = copy_rows(*outputs, piece.table, piece.start, piece.length, block, missing)
            batch.vet(piece, count, missing)
            filled.append(slice(start, start + count))
        return filled, missing

    total, gaps = 0, NO_GAPS
    for filled, missing in share_rows(fill, len(rows), batch.step, len(places) + 2):
        gaps += Gaps.counted(batch.labels, missing)
        for part in filled:
            count = part.stop - part.start
            if part.start > total:
                table[total : total + count], origins[total : total + count] = table[part], origins[part]
            total += count
    stood = None if total == len(rows) else origins[:total]
    if times is None:
        return Packed(layout, table[:total], weighted=batch.weighted), stood, gaps
    stamps = times.nanoseconds[rows.start : rows.stop] if stood is None else times.nanoseconds[stood]
    return Packed(layout, table[:total], stamps, times.zone, batch.weighted), stood, gaps
