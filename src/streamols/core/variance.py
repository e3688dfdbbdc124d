"""What is read from a factor U'DU: its inverse, the bread and meat of a covariance, σ² and a prediction's variance.

`meat` holds U⁻ᵀGU⁻¹, where σ²G is the variance of X'Wy. It is read only if `sandwiched`; otherwise G is U'DU.
factor, meat: (size, size) for the columns (1, x, y). A row has those columns too.
"""

from typing import Any

import numpy as np

from ..compiler.double_double import high, rounded
from ..compiler.grids import Grid, highs, matrix, scratch, size_of, span_columns, span_range, spans, tallies
from ..compiler.jit import Floats, Floats2D, Floats3D, helper, inlined, kernel
from ..compiler.macros import macro
from ..compiler.vectors import sqrt, where
from .factor import Rule, eliminate, observations, pivots, tolerances


@inlined
def substitute(
    inverse: Grid, factor: Grid, start: int, stop: int, first_column: int, end_column: int
) -> None:
    """Forward substitution among the inverse's rows `start` to `stop`, in a range of its columns.

    The rows before `start` must have been subtracted from them already.
    """
    for p in range(start, stop - 1):
        for i in range(p + 1, stop):
            share = factor[p, i]
            for j in span_range(factor, first_column, min(p + 1, end_column)):
                spans(inverse)[i, j] -= share * spans(inverse)[p, j]


@helper
def invert(inverse: Grid, factor: Grid) -> None:
    """Set `inverse` to the inverse of U', which is lower triangular.

    Its row i combines the columns (1, x, y) into column i's residual on the columns before it.
    """
    size = size_of(factor)
    for i in range(size):
        for j in span_range(factor, 0, size):
            spans(inverse)[i, j] = where(abs(span_columns(factor, j) - i) < 0.5, 1.0, 0.0)
    substitute(inverse, factor, 0, size, 0, size)


@helper
def residual_moments(out: Grid, factor: Grid, other: Grid) -> None:
    """Set the upper triangle of `out` to another state's Gram matrix of the factor's residual columns.

    That is U⁻ᵀ G U⁻¹, the meat of a sandwich covariance. The elimination runs on the centred co-moments and
    on the means apart, so that a large mean costs no digits.
    """
    size, means, halfway = size_of(factor), pivots(out), scratch(out)
    for i in range(size):
        for j in span_range(factor, i, size):
            spans(out)[i, j] = where(i > 0, spans(other)[i, j], 0.0)
    for j in span_range(factor, 0, size):
        spans(means)[0, j] = spans(other)[0, j]
    means[0, 0] = 1.0
    for p in range(size - 1):
        value = means[0, p]
        eliminate(means, factor, p)
        means[0, p] = value
        if p == 0:
            continue
        for q in range(1, p):
            value = out[q, p]
            for j in span_range(factor, p, size):
                spans(out)[q, j] -= value * spans(factor)[p, j]
            out[q, p] = value
        diagonal = out[p, p]
        for j in span_range(factor, p, size):
            spans(halfway)[0, j] = spans(out)[p, j]
            spans(out)[p, j] -= diagonal * spans(factor)[p, j]
        for i in range(p + 1, size):
            share, crossed = factor[p, i], out[p, i]
            for j in span_range(factor, i, size):
                spans(out)[i, j] -= share * spans(halfway)[0, j] + crossed * spans(factor)[p, j]
        out[p, p] = diagonal
    for i in range(size):
        weighted = means[0, i] * other[0, 0]
        for j in span_range(factor, i, size):
            spans(out)[i, j] += weighted * spans(means)[0, j]


@kernel
def invert_factor(inverse: Floats3D, factor: Floats3D) -> None:
    """inverse = U⁻ᵀ, which is lower triangular. Both are matrices of one size."""
    invert(matrix(inverse), matrix(factor))


@kernel
def covariance_root(root: Floats2D, squares: Floats, inverse: Floats3D, factor: Floats3D) -> None:
    """root = D^-½·U⁻ᵀ, so that root'·root = (X'WX)⁻¹; an aliased column's row stays 0.

    root: (size - 1, size - 1), of zeros. squares: (size - 1,), gains the diagonal of root'·root. inverse, factor:
    matrices.
    """
    for i in range(len(root)):
        pivot = high(pivots(matrix(factor))[0, i])
        for j in range(i + 1 if pivot > 0.0 else 0):
            root[i, j] = inverse[i, 0, j] / sqrt(pivot)
            squares[j] += root[i, j] * root[i, j]


@kernel
def residual_moments_of(out: Floats3D, factor: Floats3D, other: Floats3D) -> None:
    """out = U⁻ᵀ·G·U⁻¹ in the upper triangle, where G is Z'WZ of the state `other`. All are matrices."""
    residual_moments(matrix(out), matrix(factor), matrix(other))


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
    terms, total = size_of(factor) - 1, 0.0 * row[0, 0]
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
