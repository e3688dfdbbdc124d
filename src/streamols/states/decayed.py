"""The state of rows whose weights halve as they age."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import DataError, StateError
from ..inputs.batch import Batch
from ..inputs.times import AWARE, FARTHEST, NAIVE, Zone, common_zone
from ..inputs.values import Name
from ..kernels.blocks import scratch_block
from ..kernels.fading import NEVER, accumulate_fading, age_state
from ..threads import Ranges, share_rows
from .state import NO_GAPS, Gaps, State

_NO_TIMES = np.empty(0, np.int64)
_SMALLEST_PEAK = 1e-50  # of √w·|x|, so that a column has a hundred half-lives before it nears underflow


def _aged(state: State, halvings: float) -> State:
    if not halvings:
        return state
    matrix = new_matrices(state.size)
    age_state(matrix, state.matrix, halvings)
    return State(state.names, matrix, state.gaps)


@dataclass(frozen=True, eq=False)
class Decayed:
    """An immutable value. With d the decay of a row as of `clock`, `state` weighs it by w·d and counts it as d;
    `squared` has d² for both. The clock and the half-life are in nanoseconds, or else in rows.

    `peaks` holds the largest magnitudes ever seen, which tell a feature that has faded from one always tiny.
    """

    half_life: float
    timed: bool
    state: State
    squared: State
    clock: int
    zone: Zone = None
    peaks: Mapping[tuple[Name, ...], float] = field(default_factory=dict)  # keyed (name,), and () for y
    gaps: Gaps = NO_GAPS

    @staticmethod
    def empty(half_life: float, timed: bool) -> Decayed:
        return Decayed(half_life, timed, State.empty(), State.empty(), NEVER if timed else 0)

    @property
    def names(self) -> tuple[Name, ...]:
        return self.state.names

    @property
    def weight(self) -> float:
        return self.state.weight

    def of(self, batch: Batch, times: np.ndarray | None, zone: Zone) -> Decayed:
        """The summary of a batch alone, with this one's half-life."""
        size = len(batch.names) + 2

        def learn(ranges: Ranges) -> Decayed:
            state, squared, work = (new_matrices(size) for _ in range(3))
            block, missing = scratch_block(size), batch.new_counts()
            clock, peaks = np.array([NEVER if self.timed else 0]), np.zeros(size)
            for start, stop in ranges:
                piece, stamps = batch.piece(start, stop), _NO_TIMES if times is None else times[start:stop]
                rows = piece.table, piece.length, block, missing, stamps
                batch.vet(
                    piece,
                    accumulate_fading(state, squared, work, *rows, self.half_life, clock, peaks),
                    missing,
                )
            scaled = np.where(peaks[1:] > 0, np.maximum(peaks[1:] * np.sqrt(peaks[0]), 1e-300), 0).tolist()
            by_name = dict(zip([*((name,) for name in batch.names), ()], scaled, strict=True))
            states = State(batch.names, state), State(batch.names, squared)
            return Decayed(
                self.half_life,
                self.timed,
                *states,
                int(clock[0]),
                zone,
                by_name,
                Gaps.counted(batch.labels, missing),
            )

        return reduce(Decayed.__add__, share_rows(learn, batch.length, batch.step, size * (1.5 + size / 15)))

    def __add__(self, other: Decayed) -> Decayed:
        """In time, both on the later clock. In rows, `other` comes after this one."""
        zone, gaps = common_zone(self.zone, other.zone), self.gaps + other.gaps
        if not self.weight or not other.weight:
            return replace(other if other.weight else self, zone=zone, gaps=gaps)
        clock = max(self.clock, other.clock) if self.timed else self.clock + other.clock
        ours, theirs = (
            (clock - self.clock) / self.half_life,
            (clock - other.clock) / self.half_life * self.timed,
        )
        names = tuple(dict.fromkeys(self.names + other.names))
        gaps += Gaps.between(self.names, other.names)
        state = _aged(self.state, ours).select(names) + _aged(other.state, theirs).select(names)
        squared = _aged(self.squared, 2 * ours).select(names) + _aged(other.squared, 2 * theirs).select(names)
        peaks = {
            **self.peaks,
            **{key: max(peak, self.peaks.get(key, 0.0)) for key, peak in other.peaks.items()},
        }
        return Decayed(self.half_life, self.timed, state, squared, clock, zone, peaks, gaps)

    @cached_property
    def fittable(self) -> State:
        """The state with its gaps, unless a column is too small to tell from one that has faded."""
        for key, peak in self.peaks.items():
            if 0 < peak < _SMALLEST_PEAK:
                problem = (
                    f"under decay, values under {_SMALLEST_PEAK:g} underflow; rescale them or the weights"
                )
                raise DataError(problem, key[0] if key else "y")
        return replace(self.state, gaps=self.gaps)

    def export(self) -> dict[str, Any]:
        states = {"state": self.state.export(), "squared": self.squared.export()}
        return states | {
            "clock": self.clock,
            "zone": self.zone,
            "peaks": list(self.peaks.items()),
            "gaps": self.gaps.export(),
        }

    def restore(self, saved: dict[str, Any]) -> Decayed:
        clock, zone = saved["clock"], saved["zone"]
        if not isinstance(clock, int) or abs(clock) > FARTHEST or zone not in (None, NAIVE, AWARE):
            raise StateError("the state's clock is not valid")
        states = State.restore(saved["state"]), State.restore(saved["squared"])
        peaks = {tuple(key): float(peak) for key, peak in saved["peaks"]}
        return Decayed(self.half_life, self.timed, *states, clock, zone, peaks, Gaps.restore(saved["gaps"]))
