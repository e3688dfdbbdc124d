"""An alarm for a relation that has broken."""

import math

import numpy as np
from river import base

from ..errors import StreamolsError
from ..live.gate import ALARM
from ..live.gate_kernels import watch_residual

_CHARTS = 3


class ResidualDrift(base.DriftDetector):
    """Watches recursive residuals for a shift in their mean or a rise in their spread.

    Each residual is scaled by those before it and turned into a normal score, so nothing has to be known about
    the noise, and there is no warm-up. Three CUSUM charts run on the scores. After an alarm it starts afresh.
    It does so too, with no alarm, when the spread falls: else one wild early residual would hide every later shift.

    Give it to a model as `drift=`, and each key has an alarm with these settings, which is saved with the state.

    Parameters
    ----------
    false_alarm_every
        The mean number of rows between false alarms that is wanted, with independent normal errors.
    shift
        The change, in standard deviations, to detect soonest.

    Examples
    --------
    >>> from streamols import OLS
    >>> model, detector = OLS(), ResidualDrift()
    >>> for i in range(300):
    ...     x, y = {"x": i % 7}, 2 * (i % 7) + math.sin(i * i) + 3 * (i >= 200)
    ...     detector.update(model.recursive_residual(x, y))
    ...     if detector.drift_detected:
    ...         break
    ...     model.learn_one(x, y)
    >>> i
    202

    References
    ----------
    Hawkins (1987), Self-starting CUSUM charts for location and scale. Siegmund (1985), Sequential Analysis,
    for the run length. Hill (1970), Algorithm 395, for the normal score.
    """

    def __init__(self, false_alarm_every: float = 10_000.0, shift: float = 1.0) -> None:
        super().__init__()
        if not 100 <= false_alarm_every <= 1e15 or not 0.1 <= shift <= 3:
            raise StreamolsError("false_alarm_every must be from 100 to 1e15, and shift from 0.1 to 3")
        self.false_alarm_every, self.shift = false_alarm_every, shift
        # One chart's mean run is (eᵃ − a − 1)·2/shift², where a = shift·(threshold + 1.166).
        wanted, a = _CHARTS * false_alarm_every * shift**2 / 2, 0.0
        for _ in range(30):
            a = math.log(wanted + a + 1)
        self.chart = shift / 2, a / shift - 1.166  # each chart's allowance and threshold
        self._alarm = ALARM.new(1, 0)[0]

    def __eq__(self, other: object) -> bool:
        """Equal settings, after equal residuals."""
        if not isinstance(other, ResidualDrift):
            return NotImplemented
        return self.chart == other.chart and all(self._alarm == other._alarm)

    def __hash__(self) -> int:
        return hash(self.chart)

    def update(self, x: float) -> None:
        """Take the next recursive residual. NaN, as a model gives before it has a fit, is skipped."""
        if x is None or math.isinf(x):
            raise StreamolsError("a residual must be finite, or NaN to be skipped")
        self._drift_detected = watch_residual(self._alarm, np.array([0.0, *self.chart]), float(x))


def checked_drift(drift: object) -> ResidualDrift:
    """The setting `drift` as a model keeps it: a detector that has seen nothing."""
    if not isinstance(drift, ResidualDrift):
        raise StreamolsError(f"drift must be a ResidualDrift or None, not a {type(drift).__name__}")
    return drift.clone()
