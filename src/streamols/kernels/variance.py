"""Variances read from a factor X'WX + l2·P = U'DU, for one state or LANES at once.

`meat` holds U⁻ᵀGU⁻¹, where σ²G is the variance of X'Wy. It is read only if `sandwiched`; otherwise G is U'DU.
factor, meat: (size, size) for the columns (1, x, y). A row has those columns too.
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
def variance(residuals: Grid, factor: Grid, meat: Grid, sandwiched: bool) -> Any:
    """Var(a'β) / σ², given a row of floats that holds U⁻ᵀa. It is overwritten with D⁻¹U⁻ᵀa."""
    terms, total = size_of(factor) - 1, 0.0 * residuals[0, 0]
    for p in range(terms):
        pivot, residual = high(tallies(factor)[0, p]), residuals[0, p]
        residuals[0, p] = where(pivot > 0.0, residual / pivot, 0.0)
        total += residuals[0, p] * residual
    if sandwiched:
        total = 0.0 * total
        for p in range(terms):
            across = 0.5 * high(meat[p, p]) * residuals[0, p]
            for j in range(p + 1, terms):
                across += high(meat[p, j]) * residuals[0, j]
            total += 2.0 * across * residuals[0, p]
    return total


@helper
def ridge_bias(row: Grid, factor: Grid, l2: float) -> Any:
    """The expected squared bias of a'β, over σ², if the slopes' prior has the variance σ² / l2.

    That is l2·‖b‖² for the slopes' part b of (X'WX + l2·P)⁻¹a. `row` is as `variance` leaves it, and gets b.
    """
    terms, total = size_of(factor) - 1, 0.0
    for p in range(terms - 1, 0, -1):
        for j in range(p + 1, terms):
            row[0, p] -= high(factor[p, j]) * row[0, j]
        total += row[0, p] * row[0, p]
    return l2 * total


@helper
def faded_df(factor: Grid, meat: Grid, nobs: Any) -> Any:
    """Σd − tr((X'WX)⁻¹X'WDX): the expected weighted RSS, over σ²."""
    for p in range(size_of(factor) - 1):
        pivot = tallies(factor)[0, p]
        nobs -= where(high(pivot) > 0.0, meat[p, p] / pivot, 0.0)
    return where(high(nobs) > LEAST_DF, rounded(nobs), 0.0)


@helper
def foresee(row: Grid, spare: Grid, factor: Grid, meat: Grid, sandwiched: bool) -> Any:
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
    spread = 1.0 / weight + variance(spare, factor, meat, sandwiched)
    error = rounded(row[0, target])
    is_rounding = high(tallies(factor)[0, target]) + error * error / spread < noise
    return where(is_rounding, 0.0, error), where(unforeseen, np.nan, spread)


@kernel
def faded_df_of(factor: Floats3D, meat: Floats3D, state: Floats3D, rule: Rule) -> float:
    """`faded_df` of one state."""
    return faded_df(matrix(factor), matrix(meat), observations(matrix(state), rule))


@kernel
def recursive_residual_of(
    work: Floats3D, values: Floats, factor: Floats3D, meat: Floats3D, sandwiched: bool
) -> float:
    """A new row's prediction error, scaled to have the variance σ². values: (size,), holding (w, x..., y)."""
    row = matrix(work)
    for j in range(len(values)):
        row[0, j] = values[j]
    error, spread = foresee(row, highs(scratch(row)), matrix(factor), matrix(meat), sandwiched)
    return error / sqrt(spread)
