"""How far a fit's coefficients can be trusted."""

import math
from dataclasses import dataclass

import numpy as np

from ..solve import Solution


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The coefficients' covariance is R'·middle·R for the solution's root R.

    Kept so, rather than multiplied out, it gives intervals and tests with all their digits even where the
    intercept and a timestamp's slope are almost perfectly correlated.
    """

    nobs: float
    df_resid: float
    sigma2: float
    df_inference: float  # of the t and F distributions
    middle: np.ndarray | None = None  # None stands for sigma2 times the identity
    cov_type: str = "nonrobust"
    log_weight: float = math.nan  # the weights' term in the likelihood; NaN where there is no likelihood


def classical(solution: Solution, weighting: str, absorbed: int = 0) -> Uncertainty:
    """For independent errors of one variance. `absorbed` counts effects that were fitted and taken out."""
    state, frequency = solution.state, weighting == "frequency"
    nobs = state.weight if frequency else int(state.count)
    df_resid = max(nobs - solution.rank - absorbed, 0)
    sigma2 = solution.rss / df_resid if df_resid > 0 else math.nan
    middle = sigma2 * solution.whiten(state) if solution.method.l2 else None
    return Uncertainty(
        nobs, df_resid, sigma2, df_resid, middle, log_weight=0.0 if frequency else state.log_weight
    )
