"""How far a fit's coefficients can be trusted."""

import math
from dataclasses import dataclass

import numpy as np

from ..kernels.variance import satterthwaite_df
from ..solve import Solution
from ..states.decayed import Decayed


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
    absorbed: int = 0  # effects that were fitted and taken out before the solution; they span the constant
    notes: tuple[str, ...] = ()  # lines for the summary

    def standard_errors(self, whitened: np.ndarray, squares: np.ndarray | None = None) -> np.ndarray:
        """Of the linear combinations whose whitened forms are the columns, with these sums of squares."""
        if squares is None:
            squares = np.einsum("ij,ij->j", whitened, whitened)
        if self.middle is None:
            return math.sqrt(self.sigma2) * np.sqrt(squares)
        # Two-way clustering can make a variance negative by more than rounding. It then has no root.
        variances = np.einsum("ij,ij->j", whitened, self.middle @ whitened)
        rounding = 1e-14 * np.abs(self.middle).max() * squares
        return np.sqrt(np.where(variances >= -rounding, np.maximum(variances, 0.0), np.nan))

    def covariance(self, whitened: np.ndarray) -> np.ndarray:
        product = whitened.T @ (self.sigma2 * whitened if self.middle is None else self.middle @ whitened)
        return (product + product.T) / 2


def classical(solution: Solution) -> Uncertainty:
    """For independent errors of one variance. Under decay, the formulas are in docs/live.md."""
    state, sigma2, df, scores = solution.state, solution.sigma2, solution.df_resid, solution.score_state
    middle = None if scores is None else sigma2 * solution.whiten(scores)
    if isinstance(state, Decayed):
        df_inference = satterthwaite_df(df, solution.nobs, state.squared.nobs(solution.method.frequency))
        return Uncertainty(solution.nobs, df, sigma2, df_inference, middle, "decay")
    log_weight = 0.0 if solution.method.frequency else state.log_weight
    return Uncertainty(
        solution.nobs, df, sigma2, df, middle, "nonrobust", log_weight, solution.method.absorbed
    )
