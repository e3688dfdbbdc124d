"""Least squares over a sliding window."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Self

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import MergeError, StreamolsError
from ..inputs.batch import Batch
from ..inputs.intake import DEFAULT_MAX_FEATURES
from ..inputs.rows import Layout
from ..inputs.times import FARTHEST, Times, Zone, duration, nanoseconds_in
from ..inputs.values import Name
from ..kernels.window import FIT_MATRICES, predict_in_window
from ..states.packed import Packed, pack, packed_places
from ..states.state import NO_GAPS, Gaps, State
from ..states.window import Window
from .paths import PathModel, Recorder
from .rolling_path import learn_recording


class RollingOLS(PathModel):
    """Exact least squares on the latest rows. Each window's fit is that of a fresh `OLS` on its rows.

    Parameters
    ----------
    window
        A number of rows, or a `timedelta`. Rows then come with their times, as `t=`, and the window holds those
        later than the latest time less `window`. A late row takes its place; one already outside is dropped.

    The other parameters are those of `OLS`.

    Examples
    --------
    >>> model = RollingOLS(window=3)
    >>> for x, y in [(1e12, -1e12), (0, 1), (1, 3), (2, 2)]:
    ...     model.learn_one({"x": x}, y)
    >>> model.intercept, model.weights, model.sigma2
    (1.5, {'x': 0.5}, 1.5)

    References
    ----------
    Tangwongsan, Hirzel and Schneider (2017), Low-latency sliding-window aggregation in worst-case constant
    time, for the two-stack method.
    """

    def __init__(
        self,
        window: int | timedelta = 100,
        features: Iterable[Name] | None = None,
        fit_intercept: bool = True,
        l2: float = 0.0,
        missing: str = "raise",
        *,
        terms: str | None = None,
        target: Name = None,
        weighting: str = "precision",
        max_features: int = DEFAULT_MAX_FEATURES,
    ) -> None:
        super().__init__()
        length = duration(window, "window")
        if length is None and not (isinstance(window, numbers.Integral) and 0 < int(window) < FARTHEST):
            raise StreamolsError(
                f"window must be a positive whole number of rows or a timedelta, not {window!r}"
            )
        self.window, self.timed = length or window, length is not None
        self._configure(features, fit_intercept, l2, missing, terms, target, weighting, max_features)
        self._window = Window.empty(nanoseconds_in(length) if length else int(window), self.timed)  # type: ignore[arg-type]

    def learn_one(self, x: Mapping[Name, Any], y: Any, w: float = 1.0, t: Any = None) -> None:
        """Learn one row. After an error the model is as it was."""
        time, zone = self._time(t)
        with self._lock:
            window = self._window
            row = window.pack(x, y, w)
            if not (row and (not zone or zone == window.zone) and window.insert(row, time)):
                self._learn_row(x, y, w, time, zone)

    def _learn_row(self, x: Any, y: Any, w: Any, time: bytes, zone: Zone) -> None:
        values, y_value, weight, absent = self._intake.row(x, y, w)
        if absent:
            self._window.noted(Gaps.of_row(absent))
        elif weight:
            window, layout, gaps = self._prepared(tuple(values))
            row = layout.pack(values, y_value, weight)
            if layout is window.layout:
                self._intake.equip(window, window.gaps.filled)
            usual = layout is window.layout and gaps is NO_GAPS and (not zone or zone == window.zone)
            if not (usual and window.insert(row, time)):
                times = np.frombuffer(time, np.int64) if time else None
                self._window = window.extended(Packed(layout, np.frombuffer(row)[None], times, zone), gaps)

    def _prepared(self, names: tuple[Name, ...]) -> tuple[Window, Layout, Gaps]:
        """For new rows of these features: the window to extend, their layout, and the features left 0."""
        window = self._window
        if not window.layout.places.keys() >= set(names):
            window = window.without_departed(names)  # or keys that come and go would reach the limit
        layout = self._layout_with(window.layout, names)
        filled = layout.places.keys() - names
        if layout is not window.layout and len(window.held()):
            filled |= layout.places.keys() - window.layout.places.keys()
        return window, layout, NO_GAPS if filled <= window.gaps.filled else Gaps(filled=frozenset(filled))

    def _learn_batch(self, batch: Batch, times: Times | None) -> None:
        with self._lock:
            window, layout, filled = self._prepared(batch.names)
            step = max(batch.step, len(window.held()))
            if batch.length > step:  # several steps, so they must not change the model's own window
                window = Window(window.span, window.held(), window.gaps, window.pack)
            start = 0
            while start < batch.length:
                packed, _, gaps = pack(batch, layout, times, range(start, min(start + step, batch.length)))
                if len(packed):
                    window = window.extended(packed, gaps + filled)
                else:
                    window.noted(gaps)
                start, step = start + step, max(step, len(window.held()))
            self._window = window

    def _predictor(self) -> Callable[[bytes], float]:
        window = self._window
        names = tuple(self._intake.design.fitted(window.layout.names))
        columns, work = (
            State.empty(window.layout.names).columns(names),
            new_matrices(len(names) + 2, FIT_MATRICES),
        )
        places = packed_places(window.layout, names)
        window.predictor = predict_in_window.bound(*window.arrays, work, columns, places, self._method.rule)
        return window.predictor

    def predict_one(self, x: Mapping[Name, Any]) -> float:
        """The prediction for one row, from the window as it stands; 0.0 before any row has been learned."""
        if not self._intake.design.direct:  # the levels that are in the window decide the columns
            return self.result().predict_one(x)
        with self._lock:
            window = self._window
            query = window.pack(x, 0.0, 1.0) or self._query(x, window, window.gaps)
            if query is None:
                return math.nan
            prediction = (window.predictor or self._predictor())(query)
            if prediction != prediction:
                self._solution()  # raises, naming the column that underflowed
            return prediction

    def _recover(self) -> None:
        self._window.forget_sums()

    def _state(self) -> State:
        with self._lock:
            return self._window.state()

    def _presence(self, name: Name, packed: Packed) -> np.ndarray:
        held, span = self._window.held(), self._window.span
        untimed = held.times is None or packed.times is None
        times = np.arange(len(held) + len(packed)) if untimed else np.append(held.times, packed.times)  # type: ignore[arg-type]
        used = np.append(held.column(name), packed.column(name)) != 0
        last_used = np.maximum.accumulate(np.where(used, times, -2 * FARTHEST))
        return np.append(False, last_used > np.maximum.accumulate(times) - span)[len(held) :]

    def _layout_for(self, names: tuple[Name, ...]) -> Layout:
        self._window, layout, _ = self._prepared(names)
        return layout

    def _learn_packed(self, packed: Packed) -> None:
        if len(packed) or packed.layout is not self._window.layout:
            self._window = self._window.extended(packed)

    def _note(self, gaps: Gaps) -> None:
        self._window.noted(gaps)

    def _learn_recording(self, recorder: Recorder) -> None:
        learn_recording(recorder, lambda: self._window)

    def _way_back(self, packed: Packed) -> Callable[[], None]:
        window, held = self._window, self._window.held()
        if (
            packed.times is not None
            and held.times is not None
            and len(held)
            and (packed.times < held.times[-1]).any()
        ):
            held = replace(held, rows=held.rows.copy(), times=held.times.copy())  # late rows would move them
        restore = partial(Window, window.span, held, window.gaps)
        return lambda: setattr(self, "_window", restore())

    def check_mergeable(self) -> None:
        if not self.timed:
            raise MergeError(
                "windows of rows cannot be merged, since their rows have no common order; "
                "give window as a timedelta and pass t="
            )

    def _absorb(self, other: Self) -> None:
        with other._lock:
            saved = other._window.export()
        with self._lock:
            names = tuple(saved["names"])
            window, layout, filled = self._prepared(names)
            if len(window.held()) and len(saved["rows"]):
                self.check_mergeable()
            rows = np.zeros((len(saved["rows"]), layout.row_bytes // 8))
            rows[:, [0, 1, *map(layout.places.__getitem__, names)]] = saved["rows"]
            gaps = Gaps.restore(saved["gaps"]) + (filled if len(rows) else NO_GAPS)
            self._window = window.extended(
                Packed(layout, rows, saved["times"], saved["zone"]), gaps, count_late=False
            )

    def _export(self) -> dict[str, Any]:
        return self._window.export()

    def _restore(self, saved: dict[str, Any]) -> None:
        self._intake.admit(names := tuple(saved["names"]))
        self._window = self._window.restore(saved, Layout(names))
