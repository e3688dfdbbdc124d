"""`learn_path` and recursive residuals, for every regressor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from struct import Struct
from typing import Any

import numpy as np

from ..errors import StreamolsError
from ..inference.path import Path
from ..inputs.batch import Batch
from ..inputs.rows import Layout
from ..inputs.times import Times, Zone, many_times, one_time
from ..inputs.values import Name
from ..kernels.compile import LANES
from ..kernels.grids import new_matrices
from ..kernels.path import PATH_MATRICES, walk
from ..kernels.spread import recursive_residual_of
from ..solve import Solution
from ..states.packed import Packed, pack, packed_places
from ..states.state import Gaps, State
from .regressor import LinearModel

LANE_MEMORY = 2**28  # bytes for one thread; a model too wide for that goes row by row
_pack_time = Struct("q").pack


class Recorder:
    """A path being filled in. Place 0 is the fit before the batch, and place i + 1 that after packed row i."""

    def __init__(
        self, model: PathModel, packed: Packed, labels: Mapping[Name, Name], bse: bool, residuals: bool
    ):
        self.model, self.packed, self.labels, self.names = model, packed, labels, tuple(labels)
        self.places, self.first_term = (
            packed_places(packed.layout, self.names),
            int(not model._method.intercept),
        )
        self.size = len(labels) + 2
        self.lane_bytes = 16 * LANES * self.size * (self.size + 2)  # of one matrix
        self.step_cost = 100 + self.size**3 / 2  # nanoseconds for a row in every lane
        length, terms = len(packed) + 2, self.size - 1 - self.first_term
        self.params, self.bse = np.empty((length, terms)), np.empty((length * bse, terms))
        self.sigma2, self.prediction, self.residuals = (
            np.empty((n, 1)) for n in (length, length, length * residuals)
        )

    def fits_in_lanes(self, more_matrices: int = 0) -> bool:
        return self.lane_bytes * (PATH_MATRICES + more_matrices) <= LANE_MEMORY

    def record(self, place: int) -> None:
        """Write the model's present fit at `place`, and what it foresees of the next row."""
        model = self.model
        solution = Solution(model._state(), model._method, self.labels)
        result = model._result(solution)
        self.params[place], self.sigma2[place] = list(result.params.values()), result.sigma2
        if len(self.bse):
            self.bse[place] = list(result.bse.values())
        if place < len(self.packed):
            row = np.append(self.packed.rows[place], 0.0)[self.places]
            self.prediction[place + 1] = solution.predict_rows(row[None, 1:-1])
            if len(self.residuals):
                self.residuals[place + 1] = model._residual(solution, row)

    def by_row(self, start: int, stop: int) -> None:
        for row in range(start, stop):
            self.model._learn_packed(self.packed[row : row + 1])
            self.record(row + 1)

    def walk(self, memory: np.ndarray, table: np.ndarray, offset: int, *plan: Any) -> None:
        """Run the lanes over a table whose row i + offset is packed row i. See `kernels.path.walk`."""
        settings = self.model._method.rule, self.model.weighting == "frequency", offset - 1
        outputs = self.params, self.bse, self.sigma2, self.prediction, self.residuals
        walk(memory, table, self.places, *plan, *settings, *outputs)

    def path(self, origins: np.ndarray, length: int) -> Path:
        """The path over all `length` rows of the batch, of which `origins` were packed."""
        after: Any = slice(1, -1)
        foreseen = [self.prediction[1:-1, 0], self.residuals[1:-1, 0]]
        if len(origins) < length:
            after = np.searchsorted(origins, np.arange(length), "right")
            for i, values in enumerate(foreseen):
                foreseen[i] = np.full(length, np.nan)
                foreseen[i][origins[: len(values)]] = values
        names = ["Intercept", *self.labels.values()][self.first_term :]
        bse, residuals = (
            self.bse[after] if len(self.bse) else None,
            foreseen[1] if len(self.residuals) else None,
        )
        return Path(names, self.params[after], self.sigma2[after, 0], foreseen[0], bse, residuals)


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

    def _layout(self) -> Layout:
        return Layout(self._state().names)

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
            packed, origins, gaps = pack(batch, self._layout_with(self._layout(), batch.names), times)
            if (
                len(packed)
                and before.weight
                and (unshared := frozenset(before.names) ^ frozenset(batch.names))
            ):
                gaps += Gaps(filled=unshared)
            names = packed.layout.names if design.direct else design.held(before + State.of(packed.batch()))
            recorder, undo = (
                Recorder(self, packed, design.fitted(names), bse, residuals),
                self._way_back(packed),
            )
            try:
                self._learn_packed(packed[:0])
                self._note(gaps)
                recorder.record(0)
                self._learn_recording(recorder)
                self._solution()  # the lanes do not look for underflow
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
