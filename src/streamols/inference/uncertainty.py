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


def classical(solution: Solution, weighting: str, absorbed: int = 0) -> Uncertainty:
    """For independent errors of one variance. `absorbed` counts effects that were fitted and taken out."""
    state = solution.state
    return of_rows(
        solution, state.nobs(weighting), 0.0 if weighting == "frequency" else state.log_weight, absorbed
    )


def of_rows(solution: Solution, nobs: float, log_weight: float, absorbed: int) -> Uncertainty:
    """`classical`, for rows that have been counted."""
    df_resid = max(nobs - solution.rank - absorbed, 0)
    sigma2 = solution.rss / df_resid if df_resid > 0 else math.nan
    middle = sigma2 * solution.whiten(solution.state) if solution.method.l2 else None
    return Uncertainty(nobs, df_resid, sigma2, df_resid, middle, "nonrobust", log_weight, absorbed)
