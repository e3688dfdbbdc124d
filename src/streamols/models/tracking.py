"""Predictions and paths for a model that buffers its rows."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..compiler.grids import new_lane_matrices, new_matrices
from ..compiler.jit import LANES
from ..inputs.batch import Batch
from ..inputs.rows import Layout
from ..inputs.times import Times
from ..inputs.values import Name
from ..kernels.path import EXPANDING, PATH_MATRICES
from ..kernels.track import CLOCK, STAMPED, TRACK_MATRICES, follow_and_predict
from ..states.packed import Packed, packed_places
from ..states.state import Gaps, State
from ..threads import run_together, thread_count
from .accumulator import Accumulator
from .buffer import Buffer
from .paths import PathModel, Recorder

_STRETCH_COST = 60_000  # nanoseconds to find the state from which a stretch starts


class TrackingModel(Accumulator, PathModel):
    def _clock(self) -> tuple[int, float]:
        """The time now and the half-life, which is 0 where nothing decays."""
        return 0, 0.0

    def _tracked(self) -> Buffer:
        """The buffer, with a tracker: a function from a packed row to its prediction, which follows its rows."""
        if self._buffer.tracker is None:
            state, design, progress = self._state(), self._intake.design, np.zeros(5, np.int64)
            work = state.select(tuple(design.fitted(design.held(state))))
            matrices = new_matrices(work.size, TRACK_MATRICES)
            matrices[:], progress[STAMPED] = work.matrix, self.timed
            progress[CLOCK], half_life = self._clock()
            settings = self._method.rule, half_life
            buffer = self._buffer.reopened()
            places = packed_places(buffer.layout, work.names)
            buffer.tracker = follow_and_predict.bound(matrices, progress, places, *settings, buffer.rows)
            self._buffer = buffer
        return self._buffer

    def _layout_of(self, summary: Any) -> Layout:
        # A level that no row has yet must come as a new feature, since it may change the baseline.
        return Layout(self._intake.design.held(getattr(summary, "state", summary)))

    def predict_one(self, x: Mapping[Name, Any]) -> float:
        """The prediction for one row; 0.0 before any has been learned."""
        buffer = self._buffer
        # No lock: the tracker's kernel holds the GIL, and a buffer agrees with itself even once replaced.
        if not (buffer.tracker and (query := buffer.pack(x, 0.0, 1.0))):
            with self._lock:
                buffer = self._tracked()
                query = self._query(x, buffer, buffer.summary.gaps)
            if query is None:
                return math.nan
        prediction: float = buffer.tracker(query)
        if prediction != prediction:
            self._solution()  # raises, naming the column that underflowed
        return prediction

    def _learn_batch(self, batch: Batch, times: Times | None) -> None:
        self._add_batch(batch)

    def _learn_packed(self, packed: Packed) -> None:
        self._commit(self._extended(self._summary(), packed))

    def _note(self, gaps: Gaps) -> None:
        self._buffer = self._buffer.amended(gaps)

    def _way_back(self, packed: Packed) -> Callable[[], None]:
        buffer = self._buffer
        buffer.close()
        return lambda: setattr(self, "_buffer", buffer)

    def _lane_states(self, summary: Any) -> list[State]:
        return [summary]

    def _lane_steps(self, packed: Packed) -> tuple[np.ndarray, int]:
        return np.empty((0, 1)), EXPANDING

    def _learn_recording(self, recorder: Recorder) -> None:
        packed, summary = recorder.packed, self._summary()
        if len(packed) < 2 or not recorder.fits_in_lanes():
            return recorder.by_row(0, len(packed))
        balanced = math.isqrt(int(len(packed) * recorder.step_cost / _STRETCH_COST))
        count = max(1, min(balanced, len(packed), LANES * thread_count()))
        edges, (steps, mode), walks = (
            np.arange(count + 1) * len(packed) // count,
            self._lane_steps(packed),
            [],
        )
        for group in range(0, count, LANES):
            memory, own = new_lane_matrices(recorder.size, PATH_MATRICES), edges[group : group + LANES + 1]
            for lane in range(len(own) - 1):
                for n, state in enumerate(self._lane_states(summary)):
                    # Spare lanes repeat the last stretch.
                    memory[n, ..., lane:] = state.select(recorder.names).matrix[..., : recorder.size, None]
                summary = self._extended(summary, packed[own[lane] : own[lane + 1]])
            stretches = np.column_stack([own[:-1], own[1:] - 1]).astype(np.float64)
            walks.append(partial(recorder.walk, memory[0], packed.rows, 0, stretches, steps, mode, 1))
        run_together(walks)
        self._commit(summary)
