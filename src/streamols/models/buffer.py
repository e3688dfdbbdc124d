"""Rows that came singly, waiting to be summed as a batch."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..inputs.rows import WEIGHT, Layout, Packer, never
from ..inputs.values import Name
from ..states.packed import Packed
from ..states.state import Gaps

BUFFER_ROWS = 2048


class Buffer:
    """A summary, and the rows that came singly since.

    A model changes only by appending a row here or by taking a new buffer. Each is one step, so an interrupt
    leaves it whole. Appending takes no lock, which would cost a quarter of a row's time: whoever holds the
    model's lock closes the buffer before reading it, and a row that finds it closed waits for the lock.
    """

    def __init__(self, summary: Any, layout: Layout, pack: Packer = never, stamped: bool = False) -> None:
        self.summary, self.layout, self.pack = summary, layout, pack
        self.stamped = stamped  # whether each row starts with its time
        self.rows, self.capacity = bytearray(), 0  # in bytes; a buffer starts closed
        self.narrower: tuple[np.ndarray, ...] = ()  # rows from before the latest new features
        self.tracker: Any = None  # a cache for predictions
        self._seals: list[memoryview] = []

    @cached_property
    def unfilled(self) -> set[Name]:
        return set(self.layout.names) - self.summary.gaps.filled

    @property
    def _row_bytes(self) -> int:
        return self.layout.row_bytes + 8 * self.stamped

    def close(self) -> None:
        if self.capacity:
            self._seals.append(memoryview(self.rows))  # a bytearray that is being viewed cannot grow
            self.capacity = 0

    def _table(self) -> np.ndarray:
        self.close()
        return np.frombuffer(self.rows).reshape(-1, self._row_bytes // 8)

    def packed(self) -> Packed:
        rows = self._table()
        if self.narrower:
            parts, at = (*self.narrower, rows), 0
            rows = np.zeros((sum(map(len, parts)), rows.shape[1]))
            for part in parts:
                rows[at : at + len(part), : part.shape[1]] = part
                at += len(part)
        times, rows = (rows[:, 0].view(np.int64).copy(), rows[:, 1:]) if self.stamped else (None, rows)
        return Packed(self.layout, rows, times, weighted=bool((rows[:, WEIGHT] != 1.0).any()))

    def after(self, summary: Any) -> Buffer:
        """An empty, closed buffer for the same kind of row."""
        return Buffer(summary, self.layout, self.pack, self.stamped)

    def reopened(self) -> Buffer:
        """An open buffer in place of this empty one."""
        buffer = self.after(self.summary)
        buffer.capacity = BUFFER_ROWS * self._row_bytes
        return buffer

    def amended(self, gaps: Gaps, **changes: Any) -> Buffer:
        """A buffer that shares these rows, with more gaps or other changes to the summary."""
        buffer = self.after(replace(self.summary, gaps=self.summary.gaps + gaps, **changes))
        buffer.rows, buffer.capacity, buffer._seals = self.rows, self.capacity, self._seals
        buffer.narrower, buffer.tracker = self.narrower, self.tracker
        if gaps.filled:
            buffer.pack = never
        return buffer

    def widened(self, layout: Layout) -> Buffer:
        """An open buffer of these rows, and for rows of more features."""
        buffer, table = Buffer(self.summary, layout, never, self.stamped), self._table()
        buffer.narrower = (*self.narrower, table) if len(table) else self.narrower
        buffer.capacity = (BUFFER_ROWS - sum(map(len, buffer.narrower))) * buffer._row_bytes
        return buffer
