"""Learning by row and by batch into a summary that merges."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..inputs.batch import Batch
from ..inputs.intake import Intake
from ..inputs.rows import FEATURES, TARGET, WEIGHT, Layout, Packer, never
from ..inputs.values import Name
from ..state import Gaps, State
from .stored import Stored

BUFFER_ROWS = 1024


class Buffer:
    """A summary, and the rows that came singly since.

    A model changes only by appending a row here or by taking a new buffer. Each is one step, so an interrupt
    leaves it whole.
    """

    def __init__(self, summary: Any, layout: Layout, pack: Packer = never) -> None:
        self.summary, self.layout, self.pack = summary, layout, pack
        self.rows = bytearray()
        self.capacity = BUFFER_ROWS * layout.row_bytes
        self.narrower: tuple[np.ndarray, ...] = ()  # rows from before the latest new features
        self.unfilled = set(layout.names) - summary.gaps.filled
        self.tracker: Any = None  # a cache for predictions

    def table(self) -> np.ndarray:
        return np.frombuffer(bytes(self.rows)).reshape(-1, self.layout.row_bytes // 8)

    def batch(self) -> Batch:
        rows = self.table()
        if self.narrower:
            parts, at = (*self.narrower, rows), 0
            rows = np.zeros((sum(map(len, parts)), rows.shape[1]))
            for part in parts:
                rows[at : at + len(part), : part.shape[1]] = part
                at += len(part)
        weighted = bool((rows[:, WEIGHT] != 1.0).any())
        arrays = [rows[:, FEATURES:], rows[:, TARGET], *[rows[:, WEIGHT]] * weighted]
        return Batch.of_arrays(self.layout.names, arrays, weighted)

    def successor(self, layout: Layout, gaps: Gaps) -> Buffer:
        """A buffer of the same rows, with more features or more gaps."""
        same = layout is self.layout
        buffer = Buffer(
            replace(self.summary, gaps=self.summary.gaps + gaps), layout, self.pack if same else never
        )
        buffer.narrower = self.narrower
        if same:
            buffer.rows, buffer.tracker = self.rows, self.tracker
        elif self.rows:
            buffer.narrower += (self.table(),)
        buffer.capacity -= sum(map(len, buffer.narrower)) * layout.row_bytes
        return buffer


class Accumulator(Stored):
    """The summary is a `State` unless a subclass says otherwise: any immutable value with `names`, `weight`,
    `gaps`, `+`, `export` and `restore`."""

    _intake: Intake

    def _start(self, summary: Any) -> None:
        self._intake.admit(summary.names)
        self._buffer = Buffer(summary, Layout(summary.names))

    def _extended(self, summary: Any, batch: Batch) -> Any:
        """The summary after a batch of buffered rows."""
        return summary + self._summarise(batch)

    def _summarise(self, batch: Batch) -> Any:
        return State.of(batch)

    def _summary(self) -> Any:
        """All that has been learned. Reading drains the buffer."""
        with self._lock:
            buffer = self._buffer
            if buffer.rows or buffer.narrower:
                self._buffer = Buffer(
                    self._extended(buffer.summary, buffer.batch()), buffer.layout, buffer.pack
                )
            return self._buffer.summary

    def _learn_row(self, x: Any, y: Any, w: Any) -> None:
        """Learn any row; the caller holds the lock. Ordinary rows go straight to the buffer instead."""
        values, y_value, weight, absent = self._intake.row(x, y, w)
        if absent:
            self._buffer = self._buffer.successor(self._buffer.layout, Gaps(1, dict.fromkeys(absent, 1)))
        elif weight:
            buffer = self._buffer_for(values)
            if buffer.pack is never and len(values) == len(buffer.layout.names):
                buffer.pack = self._intake.packer(buffer.layout, x, y)
            buffer.rows += buffer.layout.pack(values, y_value, weight)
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
            self._buffer = Buffer(summary, buffer.layout, buffer.pack)
        else:
            self._start(summary)

    def _absorb(self, other: Self) -> None:
        self._add(other._summary())

    def _export(self) -> dict[str, Any]:
        return dict(self._summary().export())

    def _restore(self, saved: dict[str, Any]) -> None:
        self._start(self._buffer.summary.restore(saved))
