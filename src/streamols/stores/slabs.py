"""The memory of many windows: a slab of rows for each, and a stack of sums for those that have been read."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from ..compiler.grids import matrix_stack, new_matrices
from ..inputs.rows import Layout
from ..kernels import sliding
from ..kernels.fading import NEVER
from ..kernels.sliding import (
    BEGIN,
    DEPTH,
    END,
    FAN,
    LEVELS,
    MARKS,
    SLACK,
    SLOTS,
    START,
    STOP,
    SUMS,
    UNSTACKED,
    USED,
)
from ..machine import refuse_past_memory
from ..states.packed import Packed
from .backend import Owners, ranges


class Slabs:
    """The arrays that `kernels.sliding` describes. More room makes a new one, so that kernels can stay bound."""

    def __init__(
        self,
        layout: Layout,
        rows: np.ndarray,
        times: np.ndarray,
        marks: np.ndarray,
        shared: np.ndarray,
        half_life: float,
    ) -> None:
        self.layout, self.rows, self.times, self.marks, self.shared = layout, rows, times, marks, shared
        self.arrays, self._half_life = (rows, times, marks, shared), half_life
        self.spare = self.new_spare()
        self.forget_sums()

    @staticmethod
    def empty(layout: Layout, span: int, half_life: float, alone: bool) -> Slabs:
        shared = np.array([0, span, 256 if alone else 4, 4, -1])
        return Slabs(
            layout,
            np.empty((0, layout.width)),
            np.empty(0, np.int64),
            np.zeros((0, MARKS), np.int64),
            shared,
            half_life,
        )

    def new_spare(self) -> np.ndarray:
        return new_matrices(self.layout.width, sliding.SPARE_MATRICES)

    def forget_sums(self, slots: int = 0) -> None:
        """Start again with room for so many sums."""
        self.marks[:, SLOTS] = self.marks[:, DEPTH] = self._used_slots = 0
        sums = matrix_stack(self.layout.width, max(slots * (1 + bool(self._half_life)), 1))
        self.stacks = sums[0], np.zeros(slots, np.int64), self._half_life
        vars(self).pop("insert_row", None)

    @cached_property
    def insert_row(self) -> Callable[[int, bytes], bool]:
        return sliding.insert_row.bound(self.spare, self.arrays, self.stacks)

    def lengths(self, codes: np.ndarray | slice) -> np.ndarray:
        return self.marks[codes, STOP] - self.marks[codes, START]

    def clocks(self, codes: np.ndarray) -> np.ndarray:
        """Each window's latest time."""
        clocks, used = np.full(len(codes), NEVER), self.lengths(codes) > 0
        clocks[used] = self.times[self.marks[codes[used], STOP] - 1]
        return clocks

    def held(self, codes: np.ndarray) -> tuple[Packed, Owners]:
        """The rows of some windows, one after another. Those of a lone window are a view."""
        starts, stops = self.marks[codes, START], self.marks[codes, STOP]
        stored = Packed(self.layout, self.rows, self.times)
        if len(codes) == 1:
            return stored[int(starts[0]) : int(stops[0])], Owners(codes)
        return stored[ranges(starts, stops)], Owners(codes, np.repeat(np.arange(len(codes)), stops - starts))

    def with_windows(self, count: int) -> Slabs:
        marks = np.zeros((count, MARKS), np.int64)
        marks[: len(self.marks)], shared = self.marks, self.shared.copy()
        shared[UNSTACKED] = 4 if count < 10_000 else 32  # a stack takes more memory than so many rows
        return Slabs(self.layout, self.rows, self.times, marks, shared, self._half_life)

    def laid_out(self, layout: Layout) -> Slabs:
        rows = Packed(self.layout, self.rows).laid_out(layout).rows
        return Slabs(layout, rows, self.times.copy(), self.marks.copy(), self.shared.copy(), self._half_life)

    def _capacities(self, arrivals: np.ndarray | int) -> np.ndarray:
        lengths = self.lengths(slice(None))
        return sliding.capacity_for(lengths, arrivals, self.shared[SLACK]) * (lengths + arrivals > 0)

    def is_roomy(self) -> bool:
        return bool(len(self.times) > 3 * self._capacities(0).sum())

    def repacked(self, codes: np.ndarray, arrivals: np.ndarray) -> Slabs:
        """New arrays with no gaps, in which these windows have room for so many more rows."""
        wanted = np.zeros(len(self.marks), np.int64)
        wanted[codes] = arrivals
        capacities, shared = self._capacities(wanted), self.shared.copy()
        total, shared[USED] = int(capacities.sum()), 0
        total += (total // 2 + 1024) * (len(capacities) > 1)  # for slabs to move to as they grow
        refuse_past_memory(total * self.layout.row_bytes, f"the windows' {total:,} rows")
        arrays = np.empty((total, self.layout.width)), np.empty(total, np.int64), self.marks.copy(), shared
        sliding.repack(arrays, self.arrays, capacities)
        return Slabs(self.layout, *arrays, self._half_life)

    def give_stacks(self, codes: np.ndarray, arrivals: np.ndarray | int = 0) -> None:
        """To those of these windows that lack one, and hold more than a few rows or are about to."""
        needing = codes[
            (self.marks[codes, SLOTS] == 0) & (self.lengths(codes) + arrivals > self.shared[UNSTACKED])
        ]
        if not len(needing):
            return
        fans = np.ceil((self.marks[needing, END] - self.marks[needing, BEGIN]) ** (1 / LEVELS)).astype(
            np.int64
        )
        slots = LEVELS * (fans - 1) + 3
        if (wanted := self._used_slots + int(slots.sum())) > len(self.stacks[1]):
            wanted = int(self.marks[:, SLOTS].sum() + slots.sum())
            refuse_past_memory(wanted * self.spare.nbytes, f"the sums of {len(codes):,} windows")
            self.forget_sums(wanted * min(len(self.marks), 2))
            return self.give_stacks(codes, arrivals)
        self.marks[needing, SUMS] = self._used_slots + np.cumsum(slots) - slots
        self._used_slots = wanted
        self.marks[needing, FAN], self.marks[needing, DEPTH], self.marks[needing, SLOTS] = fans, 0, slots
        return None
