"""Which statistic a spec calls for."""

from ..residuals.anchored import ResidualSums
from ..residuals.fourth_moments import FourthMoments
from ..spec import Spec
from ..states.decayed import Decayed
from ..states.state import State
from ..states.statistic import Statistic


def blank_statistic(spec: Spec) -> Statistic:
    if spec.half_life:
        return Decayed.blank(spec.method.half_life, spec.counts_time)
    return (
        ResidualSums.blank([FourthMoments(spec.method.frequency)]) if spec.fourth_moments else State.empty()
    )
