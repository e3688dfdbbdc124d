"""Least squares that forgets."""

import numbers
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Self

import numpy as np

from ..errors import MergeError, StreamolsError
from ..inference.decay import decayed
from ..inference.uncertainty import Uncertainty
from ..inputs.batch import Batch
from ..inputs.intake import DEFAULT_MAX_FEATURES
from ..inputs.times import Times, common_zone, duration, nanoseconds_in
from ..inputs.values import Name
from ..kernels.path import FADING
from ..solve import Precision, Solution
from ..states.decayed import Decayed
from ..states.packed import Packed
from ..states.state import State
from .tracking import TrackingModel

# Decay leads any feature, in time, through every degree of near-collinearity, so it is aliased while it
# still has about ten digits. The smallest pivot leaves room for its square in the covariance.
PRECISION = Precision(state=2.0**-37, smallest_pivot=1e-130, smallest_squares=0.0)


class DecayingOLS(TrackingModel):
    """Exact least squares in which a row's weight halves with each half-life of its age.

    `sigma2` is unbiased under that decay, and the standard errors allow for it. A feature that has been idle
    for so long that its rows have faded away is aliased until it moves again.

    Parameters
    ----------
    half_life
        A number of rows, or a `timedelta`; rows then come with their times, as `t=`, in any order.

    The other parameters are those of `OLS`.

    Examples
    --------
    >>> model = DecayingOLS(half_life=10)
    >>> for i in range(400):
    ...     model.learn_one({"x": i % 5}, (2 if i < 100 else -1) * (i % 5))
    >>> round(model.weights["x"], 6)
    -1.0
    """

    def __init__(
        self,
        half_life: float | timedelta = 100,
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
        length = duration(half_life, "half_life")
        if length is None and not (isinstance(half_life, numbers.Real) and 1e-3 <= float(half_life) <= 1e18):
            raise StreamolsError(
                f"half_life must be a positive number of rows or a timedelta, not {half_life!r}"
            )
        self.half_life, self.timed = length or half_life, length is not None
        self._configure(
            features, fit_intercept, l2, missing, terms, target, weighting, max_features, PRECISION
        )
        self._start(Decayed.empty(float(nanoseconds_in(length) if length else half_life), self.timed))  # type: ignore[arg-type]

    def learn_one(self, x: Mapping[Name, Any], y: Any, w: float = 1.0, t: Any = None) -> None:
        """Learn one row. After an error the model is as it was."""
        time, zone = self._time(t)
        if not time:
            return self._learn_one(x, y, w)
        with self._lock:
            ours = self._buffer.summary.zone
            if zone and zone != ours:
                return self._learn_row(x, y, w, time, zone=common_zone(ours, zone))
            return self._learn_row(x, y, w, time)

    def _learn_batch(self, batch: Batch, times: Times | None) -> None:
        self._add(self._buffer.summary.of(batch, *(times or (None, None))))

    def _extended(self, summary: Decayed, packed: Packed) -> Decayed:
        return summary + summary.of(packed.batch(), packed.times, packed.zone)

    def check_mergeable(self) -> None:
        if not self.timed:
            raise MergeError(
                "models that decay by rows cannot be merged, since their rows have no common order; "
                "give half_life as a timedelta and pass t="
            )

    def _absorb(self, other: Self) -> None:
        theirs = other._summary()
        with self._lock:
            if theirs.weight and self._summary().weight:
                self.check_mergeable()
            self._add(theirs)

    def _state(self) -> State:
        summary: Decayed = self._summary()
        return summary.fittable

    def _score_state(self, solution: Solution) -> State:
        summary: Decayed = self._summary()
        return summary.squared

    def _uncertainty(self, solution: Solution) -> Uncertainty:
        return decayed(solution, self._score_state(solution), self.weighting)

    def _clock(self) -> tuple[int, float]:
        summary: Decayed = self._summary()
        return summary.clock, summary.half_life

    def _lane_states(self, summary: Decayed) -> list[State]:
        return [summary.state, summary.squared]

    def _lane_steps(self, packed: Packed) -> tuple[np.ndarray, int]:
        clock, half_life = self._clock()
        steps = np.zeros((len(packed), 2))
        if packed.times is None:
            steps[:, 0] = 1 / half_life
        else:
            clocks = np.maximum.accumulate(np.append(clock, packed.times))
            steps[:, 0], steps[:, 1] = np.diff(clocks) / half_life, (clocks[1:] - packed.times) / half_life
        return steps, FADING
