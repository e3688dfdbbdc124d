"""The error variance and the covariance of a fit whose weights decay. The formulas are in docs/live.md."""

import math

from ..kernels.spread import faded_df_of
from ..solve import Solution
from ..states.state import State
from .uncertainty import Uncertainty


def decayed(solution: Solution, squared: State, weighting: str) -> Uncertainty:
    """`squared` holds the same rows as the solution's state, with the square of each one's decay."""
    state, frequency = solution.state, weighting == "frequency"
    nobs, nobs_squared = state.nobs(weighting), squared.nobs(weighting)
    df_resid = faded_df_of(solution.factor, solution.residual_moments(squared), state.matrix, frequency)
    sigma2 = solution.rss / df_resid if df_resid > 0 else math.nan
    # Satterthwaite: a sum of squares with unequal weights varies as one of (Σd)²/Σd² equal terms would.
    df_inference = df_resid * nobs / nobs_squared if df_resid > 0 else 0.0
    return Uncertainty(nobs, df_resid, sigma2, df_inference, sigma2 * solution.whiten(squared), "decay")
