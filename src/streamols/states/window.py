"""The rows of a sliding window, in order of time, and their state."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StateError
from ..inputs.rows import FEATURES, TARGET, WEIGHT, Layout, Packer, never
from ..inputs.times import AWARE, FARTHEST, NAIVE, common_zone
from ..inputs.values import Name
from ..kernels import window as kernels
from ..kernels.screening import LIMIT
from ..kernels.window import DEPTH, FAN, LATE, LEVELS, OLDER, SPAN, STACK, STAGE, START, STOP
from .packed import Packed
from .state import NO_GAPS, Gaps, State


class Window:
    """The rows later than `span` before the latest. Without times of their own, rows are numbered as they come.

    It changes in one step, by a kernel's insertion; whatever needs more than that makes a new window.
    """

    def __init__(self, span: int, held: Packed, gaps: Gaps = NO_GAPS, pack: Packer = never) -> None:
        """`held` must be in order, and all within the window."""
        self.span, self.layout, self.zone, self.timed = span, held.layout, held.zone, held.times is not None
        self.pack, self._gaps = pack, gaps
        count = len(held)
        capacity, size = count + max(count // 2, 256), len(self.layout.names) + 2
        self._rows, self._times = np.empty((capacity, size)), np.empty(capacity, np.int64)
        self._rows[:count], self._times[:count] = (
            held.rows,
            np.arange(count) if held.times is None else held.times,
        )
        fan = math.ceil(capacity ** (1 / LEVELS))
        depth = LEVELS * (fan - 1) + 2
        self._sums, self._marks = new_matrices(size, OLDER + depth), np.zeros(STACK + depth, np.int64)
        self._marks[[STOP, SPAN, FAN]] = count, span, fan
        self.insert = kernels.insert_rows.bound(self._sums, self._rows, self._times, self._marks)
        self.arrays = self._sums, self._rows, self._marks
        self.predictor: Callable[[bytes], float] | None = None  # a cache
        self._read: tuple[tuple[int, int], State] | None = None

    @staticmethod
    def empty(span: int, timed: bool) -> Window:
        return Window(
            span, Packed(Layout(()), np.empty((0, FEATURES)), np.empty(0, np.int64) if timed else None)
        )

    def held(self) -> Packed:
        """A view of the rows, which a late row's insertion would change."""
        rows = slice(*self._marks[[START, STOP]].tolist())
        return Packed(self.layout, self._rows[rows], self._times[rows] if self.timed else None, self.zone)

    @property
    def gaps(self) -> Gaps:
        late = int(self._marks[LATE])
        return self._gaps + Gaps(late, {"t": late}) if late else self._gaps

    def noted(self, gaps: Gaps) -> None:
        self._read = None
        self._gaps += gaps
        if gaps.filled:
            self.pack = never

    def without_departed(self, wanted: tuple[Name, ...]) -> Window:
        """The window less the features that only rows now gone had, unless they are wanted again."""
        held, gaps = self.held(), self.gaps
        departed = {name for name in gaps.filled.difference(wanted) if not held.column(name).any()}
        if not departed:
            return self
        layout = Layout(tuple(name for name in self.layout.names if name not in departed))
        rows = held.rows[:, [WEIGHT, TARGET, *map(self.layout.places.__getitem__, layout.names)]]
        return Window(
            self.span, replace(held, layout=layout, rows=rows), replace(gaps, filled=gaps.filled - departed)
        )

    def _inserted(self, new: Packed, gaps: Gaps) -> bool:
        """Take the rows and the gaps if there is room, and otherwise neither."""
        marks, before = self._marks[[STOP, LATE]].sum(), self._gaps
        try:
            self.noted(gaps)
            return bool(self.insert(new.rows.tobytes(), b"" if new.times is None else new.times.tobytes()))
        finally:
            if self._marks[[STOP, LATE]].sum() == marks:
                self._gaps = before

    def forget_sums(self) -> None:
        self._marks[[DEPTH, STAGE]] = 0

    def extended(self, new: Packed, gaps: Gaps = NO_GAPS, count_late: bool = True) -> Window:
        """The window after more rows, whose layout may have more features: this one where that is cheap."""
        held, zone = self.held(), common_zone(self.zone, new.zone)
        alike = new.layout is self.layout and zone == self.zone and count_late
        if (
            alike
            and 0 < len(new) < len(held) / 4
            and _moves(held, new) < 4 * len(held)
            and self._inserted(new, gaps)
        ):
            return self
        if new.times is None:
            new = new[max(len(new) - self.span, 0) :]
            held = held[max(len(held) + len(new) - self.span, 0) :]
        rows = np.zeros((len(held) + len(new), new.rows.shape[1]))
        rows[: len(held), : held.rows.shape[1]], rows[len(held) :] = held.rows, new.rows
        joined = Packed(new.layout, rows, None, zone)
        if new.times is not None and held.times is not None:
            times = np.concatenate([held.times, new.times])
            clocks = np.maximum.accumulate(times)
            if count_late and (late := int((times <= clocks - self.span).sum())):
                gaps += Gaps(late, {"t": late})
            order = np.flatnonzero(times > clocks[-1:] - self.span)
            order = order[np.argsort(times[order], kind="stable")]
            joined = Packed(new.layout, rows[order], times[order], zone)
        return Window(
            self.span,
            joined,
            self.gaps + gaps,
            self.pack if new.layout is self.layout and not gaps.filled else never,
        )

    def state(self) -> State:
        stop, late = self._marks[[STOP, LATE]].tolist()
        if self._read is None or self._read[0] != (stop, late):
            held, last_stop = self.held(), self._read[0][0] if self._read else 0
            # The block kernel is far quicker for each row, so after a large change it sums them all again.
            if stop - last_stop >= len(held) / 16 and not self._marks[DEPTH]:
                matrix = State.of(held.batch()).matrix
            else:
                kernels.sum_window(*self.arrays)
                matrix = new_matrices(self._rows.shape[1])
                matrix[:] = self._sums
            self._read = (stop, late), _without_absent(State(self.layout.names, matrix, self.gaps))
        return self._read[1]

    def export(self) -> dict[str, Any]:
        held = self.held()
        times = None if held.times is None else held.times.copy()
        return {
            "names": list(self.layout.names),
            "rows": held.rows.copy(),
            "times": times,
            "zone": self.zone,
            "gaps": self.gaps.export(),
        }

    def restore(self, saved: dict[str, Any], layout: Layout) -> Window:
        rows, times, zone = saved["rows"], saved["times"], saved["zone"]
        valid = rows.shape[1:] == (FEATURES + len(layout.places),) and zone in (None, NAIVE, AWARE)
        valid = valid and (np.abs(rows) <= LIMIT).all() and (rows[:, WEIGHT] > 0).all()
        if self.timed:
            valid = valid and times.dtype == np.int64 and times.shape == (len(rows),)
            valid = valid and ((times > -FARTHEST) & (times < FARTHEST)).all()
        if not valid or len(layout.places) < len(layout.names):
            raise StateError("the window's rows are not valid")
        held = Packed(layout, rows, times if self.timed else None, zone)
        return Window.empty(self.span, self.timed).extended(held, Gaps.restore(saved["gaps"]))


def _without_absent(state: State) -> State:
    """Leave out the features that only rows now gone had, as a fresh fit would."""
    if not state.gaps.filled:
        return state
    used = (state.means != 0) | (state.squares(centred=True) != 0)
    absent = state.gaps.filled.difference(compress(state.names, used))
    kept = tuple(name for name in state.names if name not in absent)
    return replace(state.select(kept), gaps=replace(state.gaps, filled=state.gaps.filled - absent))


def _moves(held: Packed, new: Packed) -> int:
    """A bound on the rows that inserting one by one would move."""
    if held.times is None or new.times is None:
        return 0
    late = new.times[new.times < np.maximum(np.maximum.accumulate(new.times), held.times[-1])]
    return int((len(held) + len(new) - np.searchsorted(held.times, late, "right")).sum())
