"""`learn_path` and recursive residuals, for every regressor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from struct import Struct
from typing import Any

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StreamolsError
from ..inference.path import Path
from ..inputs.batch import Batch
from ..inputs.rows import Layout
from ..inputs.times import Times, Zone, many_times, one_time
from ..inputs.values import Name
from ..kernels.spread import recursive_residual_of
from ..solve import Solution
from ..states.packed import Packed, pack
from ..states.state import Gaps, State
from .recorder import Recorder
from .regressor import LinearModel

_pack_time = Struct("q").pack


class PathModel(LinearModel):
    def _learn_packed(self, packed: Packed) -> None:
        raise NotImplementedError

    def _learn_batch(self, batch: Batch, times: Times | None) -> None:
        raise NotImplementedError

    def _note(self, gaps: Gaps) -> None:
        raise NotImplementedError

    def _learn_recording(self, recorder: Recorder) -> None:
        """Learn the recorder's rows, and fill in every place after the first."""
        raise NotImplementedError

    def _way_back(self, packed: Packed) -> Callable[[], None]:
        """A function that undoes the learning of some or all of these rows."""
        raise NotImplementedError

    def _presence(self, name: Name, packed: Packed) -> np.ndarray:
        """Whether the model has a row where this feature is not 0: now, and after each of these rows."""
        now = name in self._intake.design.held(self._state())
        return np.logical_or.accumulate(np.append(now, packed.column(name) != 0))

    def _score_state(self, solution: Solution) -> State | None:
        """The state whose Gram matrix is the variance of X'Wy over σ², unless that is the factored matrix."""
        return solution.state if self.l2 else None

    def _times(self, t: Any, length: int) -> Times | None:
        if not self.timed and t is not None:
            raise self._untimed()
        return many_times(t, length) if self.timed else None

    def _time(self, t: Any) -> tuple[bytes, Zone]:
        """One row's time as the bytes of an int64, or no bytes if the model counts rows."""
        if self.timed:
            nanoseconds, zone = one_time(t)
            return _pack_time(nanoseconds), zone
        if t is not None:
            raise self._untimed()
        return b"", None

    def _untimed(self) -> StreamolsError:
        return StreamolsError(
            "this model counts rows and takes no t=; a timedelta window or half-life counts time"
        )

    def _layout_with(self, layout: Layout, names: tuple[Name, ...]) -> Layout:
        if layout.places.keys() >= set(names):
            return layout
        self._intake.admit(union := tuple(dict.fromkeys(layout.names + names)))
        return Layout(union)

    def _layout_for(self, names: tuple[Name, ...]) -> Layout:
        """The layout in which to pack a batch of these features."""
        return self._layout_with(Layout(self._state().names), names)

    def learn_many(self, X: Any, y: Any, w: Any = None, t: Any = None) -> None:
        """Learn a pandas, polars or pyarrow table, or an array, as if row by row. `t` is for a model that
        counts time. After an error the model is as it was."""
        batch = self._intake.batch(X, y, w)
        self._learn_batch(batch, self._times(t, batch.length))

    def learn_path(
        self, X: Any, y: Any, w: Any = None, t: Any = None, *, bse: bool = False, residuals: bool = False
    ) -> Path:
        """Learn a batch, and return the fit after each row and the prediction made before it.

        `bse` adds standard errors and `residuals` recursive residuals. Calls carry on from one another.
        """
        batch, design = self._intake.batch(X, y, w), self._intake.design
        times = self._times(t, batch.length)
        with self._lock:
            before = self._state()
            packed, origins, gaps = pack(batch, self._layout_for(batch.names), times)
            if len(packed) and before.weight:
                gaps += Gaps.between(before.names, batch.names)
            names = packed.layout.names if design.direct else design.held(before + State.of(packed.batch()))
            presence = {name: self._presence(name, packed) for name in design.levels(names)}
            recorder = Recorder(self, packed, design.fitted(names), bse, residuals)
            undo = self._way_back(packed)
            try:
                self._learn_packed(packed[:0])
                self._note(gaps)
                recorder.record(0)
                self._learn_recording(recorder)
                self._solution()  # raises if a column underflows
                if presence:
                    recorder.blank_for_levels(presence, names)
                return recorder.path(origins, batch.length)
            except BaseException:
                undo()
                raise

    def _residual(self, solution: Solution, row: np.ndarray) -> float:
        scores = self._score_state(solution)
        middle = solution.factor if scores is None else solution.residual_moments(scores)
        work = new_matrices(solution.state.size)
        return float(recursive_residual_of(work, row, solution.factor, middle, scores is not None))

    def recursive_residual(self, x: Mapping[Name, Any], y: Any, w: float = 1.0) -> float:
        """The error of predicting a row not yet learned, scaled to have the variance σ² of any other.

        NaN where the fit cannot yet foresee the row, or the row would not count.
        """
        values, y_value, weight, absent = self._intake.row(x, y, w)
        with self._lock:
            solution = self._solution()
            if (
                absent
                or not weight
                or any(value and name not in solution.known for name, value in values.items())
            ):
                return math.nan
            features = (values.get(name, 0.0) for name in solution.state.names)
            return self._residual(solution, np.array([weight, *features, y_value]))
