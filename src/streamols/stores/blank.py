"""Which statistic a spec calls for."""

import math

from ..residuals.anchored import ResidualSums, Sums
from ..residuals.fourth_moments import FourthMoments
from ..residuals.lags import Lags
from ..spec import Spec
from ..states.decayed import Decayed
from ..states.state import State
from ..states.statistic import Statistic


def blank_statistic(spec: Spec) -> Statistic:
    if spec.half_life:
        return Decayed.blank(spec.method.half_life, spec.counts_time)
    parts: list[Sums] = [FourthMoments(spec.method.frequency)] if spec.fourth_moments else []
    parts += [Lags.blank(spec.lags, with_bartlett=spec.fourth_moments)] if spec.lags else []
    return ResidualSums.blank(parts) if parts else State.empty()


def residual_bytes(spec: Spec, size: int) -> int:
    """The least that the sums for the residuals take, beside a state of so many columns."""
    fourth = math.comb(size + 3, 4) + bool(spec.lags) * math.comb(size + 1, 2) ** 2
    return 16 * (spec.fourth_moments * fourth + spec.lags * size * size)
