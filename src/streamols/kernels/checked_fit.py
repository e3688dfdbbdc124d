"""The fit of one state, and the checks for digits that the arithmetic has lost: by underflow, or because a few extreme
values swamp the other rows. Such a fit is refused. The checks serve one state or LANES at once.
"""

from typing import Any

import numpy as np

from ..compiler.grids import Grid, magnitudes, matrix, scratch, size_of, tallies
from ..compiler.jit import Floats, Floats3D, helper, inlined, kernel
from ..compiler.pairs import high, low, rounded
from ..compiler.vectors import any_lane, biased_exponent, larger, where
from .factor import fit, pivots, solve_factored
from .rule import ONES, SMALLEST_SQUARES, SMALLEST_TYPICAL, Rule
from .update import COUNT, rows_in

TEN_DIGITS = 1e-21  # the least share of its sum of squares at which a pivot keeps that many
# Binary digits by which a column's mean square exceeds its typical square, if a few values swamp the rest.
# A target can bear more before it spoils the slopes as well as the RSS.
_SWAMPING, _SWAMPING_TARGET = 40.0, 100.0


@helper
def typical_exponent(state: Grid, j: int) -> Any:
    """The mean binary exponent of a column's values but 0; or NaN, which passes every test, if there are none."""
    seen = magnitudes(state)[0, j]
    return high(seen) / where(low(seen) > 1e-200, low(seen), np.nan) - 1023.0


@helper
def underflowed(state: Grid, rule: Rule) -> Any:
    """The first column that is not all zeros, and yet too small to be fitted; or 0."""
    weight = high(state[0, 0])
    first = 0.0 * weight
    for j in range(size_of(state) - 1, 0, -1):
        mean, centred = high(state[0, j]), high(state[j, j])
        squares = centred + weight * mean * mean
        if any_lane(squares < larger(rule[SMALLEST_SQUARES], rule[SMALLEST_TYPICAL] * rows_in(state))):
            tiny = (squares < rule[SMALLEST_SQUARES]) & (
                abs(mean) + centred + low(magnitudes(state)[0, j]) > 0.0
            )
            # Under decay an idle column fades to nothing, so what counts is the size at which it came.
            row_weight = biased_exponent(weight) - biased_exponent(high(tallies(state)[0, COUNT]))
            came_at = 2.0 * typical_exponent(state, j) + row_weight + 1023.0
            tiny |= (came_at < biased_exponent(rule[SMALLEST_TYPICAL])) & (rule[SMALLEST_TYPICAL] > 0.0)
            first = where(tiny, float(j), first)
    return first


@helper
def swamping(state: Grid, j: int, rule: Rule) -> Any:
    """A column's sum of squares, and the binary digits by which that exceeds what its typical values give."""
    weight, mean = high(state[0, 0]), high(state[0, j])
    squares = high(state[j, j]) + (1.0 - rule[ONES]) * weight * mean * mean
    return squares, biased_exponent(squares) - biased_exponent(weight) - 2.0 * typical_exponent(state, j)


@helper
def swamped(factor: Grid, state: Grid, rule: Rule, rank: Any) -> Any:
    """Whether a few extreme values have spoiled the coefficients, and whether they have spoiled the RSS.

    They make a column look explained by the others to more digits than the state holds. True collinearity looks
    the same, but its columns are of their typical size.
    """
    target, spare_rows = size_of(state) - 1, rows_in(state) > rank
    coefficients = residuals = rank < 0.0
    for j in range(1, target + 1):
        squares, excess = swamping(state, j, rule)
        lost = spare_rows & (high(pivots(factor)[0, j]) < TEN_DIGITS * squares)
        residuals |= lost & (excess > _SWAMPING)
        coefficients |= lost & (excess > (_SWAMPING if j < target else _SWAMPING_TARGET))
    return coefficients, residuals


@inlined
def faults_of(factor: Grid, state: Grid, rule: Rule, rank: Any) -> Any:
    """Whether the coefficients cannot be trusted, and whether the RSS cannot. Most fits pass one quick test."""
    weight, least = high(state[0, 0]), larger(rule[SMALLEST_SQUARES], rule[SMALLEST_TYPICAL] * rows_in(state))
    suspect = rank < 0.0
    for j in range(1, size_of(state)):
        squares = high(state[j, j]) + weight * high(state[0, j]) * high(state[0, j])
        suspect |= (squares < least) | (high(pivots(factor)[0, j]) < TEN_DIGITS * squares)
    if not any_lane(suspect):
        return suspect, suspect
    coefficients, residuals = swamped(factor, state, rule, rank)
    return coefficients | (underflowed(state, rule) > 0.0), residuals


@kernel
def fit_state(
    factor: Floats3D, coefficients: Floats, extreme: Floats, state: Floats3D, rule: Rule, known_rank: float
) -> Any:
    """Solve a state. Returns the rank, the RSS, and the answers of `underflowed` and `swamped`.

    factor: the first of FACTOR_MATRICES, filled here unless `known_rank` >= 0 says that it has been. state: a matrix.
    coefficients: (size - 1,), gains the intercept and the slopes. extreme: (size - 1,), gains 1 for each feature, and
    then the target, that has values which swamp the rest.
    """
    if known_rank < 0.0:
        rank, rss = fit(matrix(factor), matrix(state), rule)
    else:
        rank, rss = known_rank, solve_factored(matrix(factor), rule)
    for p in range(len(coefficients)):
        coefficients[p] = rounded(scratch(matrix(factor))[0, p])
        extreme[p] = swamping(matrix(state), p + 1, rule)[1] > _SWAMPING
    lost = swamped(matrix(factor), matrix(state), rule, rank)
    return rank, rounded(rss), underflowed(matrix(state), rule), lost[0], lost[1]


@kernel
def find_underflow(state: Floats3D, rule: Rule) -> float:
    """The first column of a state (a matrix) that is not all zeros and yet too small to be fitted; or 0."""
    return underflowed(matrix(state), rule)
