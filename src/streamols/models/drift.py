"""An alarm for a relation that has broken."""

import math

from river import base
from scipy import special

from ..errors import StreamolsError

# The mean and standard deviation of √|z| for a standard normal z, which is itself close to normal.
_ROOT_MEAN = 2**0.25 * math.gamma(0.75) / math.sqrt(math.pi)
_ROOT_SPREAD = math.sqrt(math.sqrt(2 / math.pi) - _ROOT_MEAN**2)
_CHARTS = 3
# A chart for a fall in spread. With this threshold it is crossed by chance less than once in ten million rows.
_FALL_ALLOWANCE, _FALL_THRESHOLD = 0.5, 15.0


class ResidualDrift(base.DriftDetector):
    """Watches recursive residuals for a shift in their mean or a rise in their spread.

    Each residual is scaled by those before it and turned into a normal score, so nothing has to be known about
    the noise, and there is no warm-up. Three CUSUM charts run on the scores. After an alarm it starts afresh.
    It does so too, with no alarm, when the spread falls: else one wild early residual would hide every later shift.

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
    for the run length.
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
        self._threshold = a / shift - 1.166
        self._reset()

    def _reset(self) -> None:
        super()._reset()
        self._count, self._norm, self._sums, self._fall = 0, 0.0, (0.0,) * _CHARTS, 0.0

    def update(self, x: float) -> None:
        """Take the next recursive residual. NaN, as a model gives before it has a fit, is skipped."""
        if x is None or math.isinf(x):
            raise StreamolsError("a residual must be finite, or NaN to be skipped")
        if self.drift_detected:
            self._reset()
        if math.isnan(x):
            return
        if self._count and (x or self._norm):
            # After nothing but zeros there is no scale, and all that is known is how rare anything else has been.
            ratio = abs(x) * math.sqrt(self._count) / self._norm if self._norm else None
            tail = 0.5 / (self._count + 1) if ratio is None else special.stdtr(self._count, -ratio)
            size = -float(special.ndtri(tail))
            score, spread = math.copysign(size, x), (math.sqrt(abs(size)) - _ROOT_MEAN) / _ROOT_SPREAD
            steps = zip(self._sums, (score, -score, spread), strict=True)
            self._sums = tuple(max(0.0, total + step - self.shift / 2) for total, step in steps)
            self._drift_detected = max(self._sums) > self._threshold
            self._fall = max(0.0, self._fall - spread - _FALL_ALLOWANCE)
            if self._fall > _FALL_THRESHOLD:
                self._reset()
        self._count, self._norm = self._count + 1, math.hypot(self._norm, x)
