"""Test statistics and their tail probabilities. scipy is imported when the first is asked for."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import StreamolsError


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Division that gives infinity or NaN in place of an error or a warning."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.divide(numerator, denominator)


def checked_alpha(alpha: float) -> float:
    if not isinstance(alpha, numbers.Real) or not 0 < alpha < 1:
        raise StreamolsError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}")
    return float(alpha)


def t_pvalue(t: ArrayLike, df: ArrayLike) -> np.ndarray:
    """The two-sided p-value from Student's t."""
    from scipy import special

    return 2 * special.stdtr(df, -np.abs(t))


def t_critical(alpha: float, df: ArrayLike) -> Any:
    """The half-width of a 1 − alpha interval, in standard errors."""
    from scipy import special

    return -special.stdtrit(df, checked_alpha(alpha) / 2)


class TTest(NamedTuple):
    """A test that `effect` has a stated value. `ci_lower` and `ci_upper` bound the effect."""

    effect: float
    sd: float
    tvalue: float
    pvalue: float
    df: float
    ci_lower: float
    ci_upper: float


class FTest(NamedTuple):
    fvalue: float
    pvalue: float
    df_num: int
    df_denom: float

    @staticmethod
    def of(fvalue: float, df_num: int, df_denom: float) -> FTest:
        from scipy import special

        if not (df_num > 0 and df_denom > 0):
            return FTest(math.nan, math.nan, df_num, df_denom)
        return FTest(float(fvalue), float(special.fdtrc(df_num, df_denom, fvalue)), df_num, df_denom)

    @staticmethod
    def of_squares(gain: float, df_num: int, sigma2: float, df_denom: float) -> FTest:
        """From what the larger of two nested models explains beyond the smaller, and its error variance."""
        return FTest.of(float(ratio(max(gain, 0.0), df_num * sigma2)), df_num, df_denom)

    @staticmethod
    def wald(effects: np.ndarray, covariance: np.ndarray, df_denom: float, floor: float) -> FTest:
        """Test that orthonormal effects are 0. NaN if their covariance is singular, as with too few clusters."""
        count, fvalue = len(effects), math.nan
        if count and np.isfinite(covariance).all():
            variances, axes = np.linalg.eigh(covariance)
            if variances[0] > 1e-14 * count * variances[-1] + floor or not (floor or covariance.any()):
                fvalue = ratio((effects @ axes) ** 2, variances).mean()
        return FTest.of(fvalue, count, df_denom)


class ChiSquareTest(NamedTuple):
    statistic: float
    pvalue: float
    df: int

    @staticmethod
    def of(statistic: float, df: int) -> ChiSquareTest:
        from scipy import special

        if df < 1:
            return ChiSquareTest(math.nan, math.nan, df)
        return ChiSquareTest(float(statistic), float(special.chdtrc(df, statistic)), df)
