"""The root of the coefficients' covariance in one call, since most reads of a result start from it."""

from .compile import Floats2D, Floats3D, kernel
from .factor import invert, pivots
from .grids import matrix
from .pairs import high
from .vectors import sqrt


@kernel
def covariance_root(root: Floats2D, work: Floats3D, factor: Floats3D) -> None:
    """Fill the lower triangle of D^-½·U⁻ᵀ, but for the rows of aliased columns."""
    inverse = matrix(work)
    invert(inverse, matrix(factor))
    for i in range(len(root)):
        pivot = high(pivots(matrix(factor))[0, i])
        if pivot > 0.0:
            for j in range(i + 1):
                root[i, j] = high(inverse[i, j]) / sqrt(pivot)
