"""The inverse of a factor U'DU, and the bread and meat of a covariance from it."""

from ..compiler.grids import Grid, matrix, scratch, size_of, span_columns, span_range, spans
from ..compiler.jit import Floats, Floats2D, Floats3D, helper, inlined, kernel
from ..compiler.pairs import high
from ..compiler.vectors import sqrt, where
from .factor import eliminate, pivots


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
