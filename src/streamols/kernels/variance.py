"""Variances read from a factor, for one state or LANES at once.

With `sandwiched` false, `middle` is not read. Otherwise it holds `residual_moments` of the state whose Gram
matrix is the variance of X'Wy.
"""

from typing import Any

import numpy as np

from ..compiler.grids import Grid, highs, matrix, scratch, size_of, tallies
from ..compiler.jit import Floats, Floats3D, helper, kernel
from ..compiler.macros import macro
from ..compiler.pairs import high, rounded
from ..compiler.vectors import sqrt, where
from .factor import eliminate, tolerances
from .rule import Rule, observations

# Degrees of freedom under decay are a difference of sums of rounded weights, and mean nothing under this.
LEAST_DF = 1e-6


@macro
def error_variance(rss: Any, df_resid: Any) -> Any:
    """sigma2 = RSS / (n − k − 1), the unbiased estimate; NaN until there are more rows than coefficients."""
    return rss / where(df_resid > 0.0, df_resid, np.nan)


@macro
def satterthwaite_df(df_resid: Any, nobs: Any, nobs_squared: Any) -> Any:
    """A sum of squares with unequal weights d varies as one of (Σd)²/Σd² equal terms would."""
    return df_resid * nobs / where(df_resid > 0.0, nobs_squared, 1.0)


@helper
def variance(residuals: Grid, factor: Grid, middle: Grid, sandwiched: bool) -> Any:
    """Var(a'β) / σ², given floats that hold U⁻ᵀa. They are overwritten."""
    terms, total = size_of(factor) - 1, 0.0 * residuals[0, 0]
    for p in range(terms):
        pivot, residual = high(tallies(factor)[0, p]), residuals[0, p]
        residuals[0, p] = where(pivot > 0.0, residual / pivot, 0.0)
        total += residuals[0, p] * residual
    if sandwiched:
        total = 0.0 * total
        for p in range(terms):
            across = 0.5 * high(middle[p, p]) * residuals[0, p]
            for j in range(p + 1, terms):
                across += high(middle[p, j]) * residuals[0, j]
            total += 2.0 * across * residuals[0, p]
    return total


@helper
def faded_df(factor: Grid, middle: Grid, nobs: Any) -> Any:
    """Σd − tr((X'WX)⁻¹X'WDX): the expected weighted RSS, over σ²."""
    for p in range(size_of(factor) - 1):
        pivot = tallies(factor)[0, p]
        nobs -= where(high(pivot) > 0.0, middle[p, p] / pivot, 0.0)
    return where(high(nobs) > LEAST_DF, rounded(nobs), 0.0)


@helper
def foresee(row: Grid, spare: Grid, factor: Grid, middle: Grid, sandwiched: bool) -> Any:
    """For a new row (w, x, y): its prediction error, and the variance of that over σ².

    The variance is NaN if the row would raise the rank. The error is 0 if, with the row, the features would still
    explain the target to within their own noise.
    """
    target, weight = size_of(factor) - 1, high(row[0, 0])
    row[0, 0] = factor[0, 0]
    unforeseen, level = weight < 0.0, high(scratch(factor)[0, 0])
    noise = 2.0**-102 * level * level * high(tallies(factor)[0, 0])
    for p in range(target):
        residual = spare[0, p] = high(row[0, p])
        unforeseen |= (high(tallies(factor)[0, p]) <= 0.0) & (
            weight * residual * residual > tolerances(factor)[0, p]
        )
        eliminate(row, factor, p)
    for p in range(1, target):
        slope = high(scratch(factor)[0, p])
        noise += slope * slope * tolerances(factor)[0, p]
    spread = 1.0 / weight + variance(spare, factor, middle, sandwiched)
    error = rounded(row[0, target])
    is_rounding = high(tallies(factor)[0, target]) + error * error / spread < noise
    return where(is_rounding, 0.0, error), where(unforeseen, np.nan, spread)


@kernel
def faded_df_of(factor: Floats3D, middle: Floats3D, state: Floats3D, rule: Rule) -> float:
    return faded_df(matrix(factor), matrix(middle), observations(matrix(state), rule))


@kernel
def recursive_residual_of(
    work: Floats3D, values: Floats, factor: Floats3D, middle: Floats3D, sandwiched: bool
) -> float:
    """`values` is (w, x..., y)."""
    row = matrix(work)
    for j in range(len(values)):
        row[0, j] = values[j]
    error, spread = foresee(row, highs(scratch(row)), matrix(factor), matrix(middle), sandwiched)
    return error / sqrt(spread)
