"""Learning by row and by batch into a summary that merges."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..inputs.batch import Batch
from ..inputs.intake import Intake
from ..inputs.rows import WEIGHT, Layout, Packer, never
from ..inputs.values import Name
from ..packed import Packed
from ..state import NO_GAPS, Gaps, State
from .stored import Stored

BUFFER_ROWS = 1024


class Buffer:
    """A summary, and the rows that came singly since.

    A model changes only by appending a row here or by taking a new buffer. Each is one step, so an interrupt
    leaves it whole.
    """

    def __init__(self, summary: Any, layout: Layout, pack: Packer = never, stamped: bool = False) -> None:
        self.summary, self.layout, self.pack = summary, layout, pack
        self.stamped = stamped  # whether each row starts with its time
        self.rows = bytearray()
        self.row_bytes = layout.row_bytes + 8 * stamped
        self.capacity = BUFFER_ROWS * self.row_bytes
        self.narrower: tuple[np.ndarray, ...] = ()  # rows from before the latest new features
        self.tracker: Any = None  # a cache for predictions

    @cached_property
    def unfilled(self) -> set[Name]:
        return set(self.layout.names) - self.summary.gaps.filled

    def table(self) -> np.ndarray:
        return np.frombuffer(self.rows.copy()).reshape(-1, self.row_bytes // 8)

    def packed(self) -> Packed:
        rows = self.table()
        if self.narrower:
            parts, at = (*self.narrower, rows), 0
            rows = np.zeros((sum(map(len, parts)), rows.shape[1]))
            for part in parts:
                rows[at : at + len(part), : part.shape[1]] = part
                at += len(part)
        times, rows = (rows[:, 0].view(np.int64).copy(), rows[:, 1:]) if self.stamped else (None, rows)
        return Packed(self.layout, rows, times, weighted=bool((rows[:, WEIGHT] != 1.0).any()))

    def after(self, summary: Any) -> Buffer:
        """An empty buffer for the same kind of row."""
        return Buffer(summary, self.layout, self.pack, self.stamped)

    def successor(self, layout: Layout, gaps: Gaps, **changes: Any) -> Buffer:
        """A buffer of the same rows, with more features, or with more gaps or other changes to the summary."""
        same, summary = layout is self.layout, replace(self.summary, gaps=self.summary.gaps + gaps, **changes)
        buffer = Buffer(summary, layout, self.pack if same else never, self.stamped)
        buffer.narrower = self.narrower
        if same:
            buffer.rows, buffer.tracker = self.rows, self.tracker
        elif self.rows:
            buffer.narrower += (self.table(),)
        buffer.capacity -= sum(map(len, buffer.narrower)) * buffer.row_bytes
        return buffer


def learn_packer(holder: Any, intake: Intake, x: Any, y: Any = 0.0) -> None:
    """Give a buffer or a window its quick way to pack, once a whole row has passed the full check."""
    if holder.pack is never and (not intake.design.direct or len(x) >= len(holder.layout.names)):
        holder.pack = intake.packer(holder.layout, x, y)


class Accumulator(Stored):
    """The summary is a `State` unless a subclass says otherwise: any immutable value with `names`, `weight`,
    `gaps`, `+`, `export` and `restore`."""

    _intake: Intake

    def _start(self, summary: Any) -> None:
        self._intake.admit(summary.names)
        self._buffer = Buffer(summary, self._layout_of(summary), stamped=getattr(summary, "timed", False))

    def _layout_of(self, summary: Any) -> Layout:
        return Layout(summary.names)

    def _extended(self, summary: Any, packed: Packed) -> Any:
        return summary + self._summarise(packed.batch())

    def _summarise(self, batch: Batch) -> Any:
        return State.of(batch)

    def _summary(self) -> Any:
        """All that has been learned. Reading drains the buffer."""
        with self._lock:
            buffer = self._buffer
            if buffer.rows or buffer.narrower:
                self._buffer = buffer.after(self._extended(buffer.summary, buffer.packed()))
            return self._buffer.summary

    def _learn_row(self, x: Any, y: Any, w: Any, stamp: bytes = b"", **changes: Any) -> None:
        """Learn any row; the caller holds the lock. Ordinary rows go straight to the buffer instead."""
        values, y_value, weight, absent = self._intake.row(x, y, w)
        if absent:
            self._buffer = self._buffer.successor(self._buffer.layout, Gaps(1, dict.fromkeys(absent, 1)))
        elif weight:
            buffer = self._buffer_for(values)
            if changes:
                buffer = buffer.successor(buffer.layout, NO_GAPS, **changes)
            learn_packer(buffer, self._intake, x, y)
            buffer.rows += stamp + buffer.layout.pack(values, y_value, weight)
            self._buffer = buffer

    def _buffer_for(self, values: dict[Name, float]) -> Buffer:
        """A buffer with room for a row of these features. It may be new, and is then not yet the model's."""
        if len(self._buffer.rows) >= self._buffer.capacity:
            self._summary()
        buffer, layout = self._buffer, self._buffer.layout
        filled = buffer.unfilled.difference(values)
        if not values.keys() <= layout.places.keys():
            new = [name for name in values if name not in layout.places]
            self._intake.admit(names := (*layout.names, *new))
            layout = Layout(names)
            if buffer.rows or buffer.narrower or buffer.summary.weight:
                filled.update(new)
        if filled or layout is not buffer.layout:
            return buffer.successor(layout, Gaps(filled=frozenset(filled)))
        return buffer

    def _add(self, summary: Any) -> None:
        with self._lock:
            current = self._summary()
            if summary.names != current.names and summary.weight:
                self._intake.admit(dict.fromkeys(current.names + summary.names))
            self._commit(current + summary)

    def _commit(self, summary: Any) -> None:
        """Replace a drained buffer's summary."""
        buffer = self._buffer
        if summary.names == buffer.layout.names:
            self._buffer = buffer.after(summary)
        else:
            self._start(summary)

    def _absorb(self, other: Self) -> None:
        self._add(other._summary())

    def _export(self) -> dict[str, Any]:
        return dict(self._summary().export())

    def _restore(self, saved: dict[str, Any]) -> None:
        self._start(self._buffer.summary.restore(saved))
