"""Learning by row and by batch into a summary that merges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from ..inputs.batch import Batch
from ..inputs.rows import Layout
from ..inputs.values import Name
from ..states.packed import Packed
from ..states.state import NO_GAPS, Gaps, State
from .buffer import Buffer
from .learner import Learner

_FEW_ROWS = 128


class Accumulator(Learner):
    """The summary is a `State` unless a subclass says otherwise: any immutable value with `names`, `weight`,
    `gaps`, `+`, `export` and `restore`."""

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
        """All that has been learned. Reading drains the buffer, and leaves it closed."""
        with self._lock:
            buffer = self._buffer
            buffer.close()
            if buffer.rows or buffer.narrower:
                self._buffer = buffer.after(self._extended(buffer.summary, buffer.packed()))
            return self._buffer.summary

    def _state(self) -> State:
        state: State = self._summary()
        return state

    def _with_room(self) -> Buffer:
        """The buffer, open. The caller holds the lock."""
        if len(self._buffer.rows) >= self._buffer.capacity:
            self._summary()
            self._buffer = self._buffer.reopened()
        return self._buffer

    def _add_batch(self, batch: Batch) -> None:
        """A batch of a few ordinary rows joins the buffer, which costs less than a state of its own."""
        few = 0 < batch.length <= _FEW_ROWS and batch.names == self._buffer.layout.names
        if few and (rows := batch.as_packed_rows()):
            with self._lock:
                if (buffer := self._with_room()).layout.names == batch.names:
                    return buffer.rows.extend(rows)
        return self._add(self._summarise(batch))

    def _learn_one(self, x: Mapping[Name, Any], y: Any, w: float = 1.0) -> None:
        """Learn one row. After an error the model is as it was."""
        buffer = self._buffer
        if (row := buffer.pack(x, y, w)) and len(buffer.rows) < buffer.capacity:
            try:
                return buffer.rows.extend(row)
            except BufferError:
                pass  # another thread has just closed it
        return self._learn_row(x, y, w)

    def _learn_row(self, x: Any, y: Any, w: Any, stamp: bytes = b"", **changes: Any) -> None:
        """Learn any row. Ordinary ones go straight to the buffer instead, while it is open."""
        with self._lock:
            buffer = self._with_room()
            if not (row := buffer.pack(x, y, w)):
                values, y_value, weight, absent = self._intake.row(x, y, w)
                if absent:
                    self._buffer = buffer.amended(Gaps.of_row(absent))
                if absent or not weight:
                    return
                buffer = self._buffer_for(values)
                self._intake.equip(buffer, buffer.summary.gaps.filled)
                row = buffer.layout.pack(values, y_value, weight)
            if changes:
                buffer = buffer.amended(NO_GAPS, **changes)
            buffer.rows += stamp + row
            self._buffer = buffer

    def _buffer_for(self, values: dict[Name, float]) -> Buffer:
        """A buffer for a row of these features. It may be new, and is then not yet the model's."""
        buffer, layout = self._buffer, self._buffer.layout
        filled = buffer.unfilled.difference(values)
        if not values.keys() <= layout.places.keys():
            new = [name for name in values if name not in layout.places]
            self._intake.admit(names := (*layout.names, *new))
            buffer = buffer.widened(Layout(names))
            if buffer.narrower or buffer.summary.weight:
                filled.update(new)
        return buffer.amended(Gaps(filled=frozenset(filled))) if filled else buffer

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
