"""Moving rows into the lanes, and each lane's answers out to its own row of a table."""

from typing import Any

import numpy as np

from ..compiler.grids import Grid, floats, gather, highs, scatter, scratch, size_of, tallies
from ..compiler.jit import Floats2D, Ints, helper
from ..compiler.pairs import high, rounded
from ..compiler.vectors import splat, sqrt, where
from .factor import SMALLEST_SQUARES, Rule
from .inverse import invert
from .spread import variance


@helper
def load_lanes(row: Grid, rows: Grid, index: Any, places: Ints) -> None:
    """Give each lane the packed row at its index. A place of -1 is a column of zeros."""
    for j in range(len(places)):
        row[0, j] = gather(rows, index, places[j]) if places[j] >= 0 else splat(0.0)


@helper
def underflows(state: Grid, rule: Rule) -> Any:
    """The lanes in which some column is not 0, and yet too small to be fitted."""
    weight = high(state[0, 0])
    tiny = weight < 0.0
    for j in range(1, size_of(state)):
        mean, squares = high(state[0, j]), high(state[j, j])
        tiny |= (squares + weight * mean * mean < rule[SMALLEST_SQUARES]) & (abs(mean) + squares > 0.0)
    return tiny


@helper
def write_errors(
    bse: Floats2D, index: Any, factor: Grid, middle: Grid, inverse: Grid, sigma2: Any, sandwiched: bool
) -> None:
    """`inverse` is scratch."""
    terms, spare = size_of(factor) - 1, highs(scratch(inverse))
    invert(inverse, factor)
    for j in range(terms - bse.shape[1], terms):
        for p in range(terms):
            spare[0, p] = high(inverse[p, j])
        error = sqrt(sigma2) * sqrt(variance(spare, factor, middle, sandwiched))
        kept = high(tallies(factor)[0, j]) > 0.0
        scatter(floats(bse), index, j - terms + bse.shape[1], where(kept, error, np.nan))


@helper
def write_coefficients(params: Floats2D, index: Any, factor: Grid, spoiled: Any) -> None:
    """NaN where aliased. `params` has no column for an intercept that is not fitted."""
    terms = size_of(factor) - 1
    for j in range(terms - params.shape[1], terms):
        coefficient = where(high(tallies(factor)[0, j]) > 0.0, rounded(scratch(factor)[0, j]), np.nan)
        scatter(floats(params), index, j - terms + params.shape[1], where(spoiled, np.nan, coefficient))
