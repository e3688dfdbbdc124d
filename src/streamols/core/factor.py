"""Least squares from a state, by U'DU factorisation in double-double; for one state or LANES at once.

The factored matrix is the Gram matrix of (1, x, y). Eliminating the ones is centring, which the state has
done already, so row 0 of U is the means. U has a unit diagonal and zeros under it. The pivots D sit in the
tally row: each is a column's residual sum of squares on the columns before it, so the last is the RSS.
An aliased column has a pivot of 0 and a row of zeros.
"""

from typing import Any

import numpy as np

from ..compiler.double_double import exact_product, exact_sum, high, low, rounded, running_sum
from ..compiler.grids import (
    Grid,
    highs,
    magnitudes,
    matrix,
    nth,
    scratch,
    size_of,
    span_columns,
    span_range,
    span_total,
    spans,
    tallies,
)
from ..compiler.grids import tallies as pivots
from ..compiler.jit import Floats, Floats3D, helper, inlined, kernel
from ..compiler.vectors import any_lane, biased_exponent, larger, smaller, splat, sqrt, where
from .update import COUNT, rows_in

Rule = Floats
ONES, L2, FREQUENCY, LEAST_ROWS, HALF_LIFE = range(5)  # ONES is 1.0 with an intercept; no decay is 0.0
INPUT_PRECISION, STATE_PRECISION, SMALLEST_PIVOT, SMALLEST_SQUARES, SMALLEST_TYPICAL = range(5, 10)
_BY_FEATURE = 10  # from here on, two numbers for each feature


@inlined
def prior(rule: Rule, column: int) -> float:
    """The slope that the penalty shrinks toward."""
    return rule[_BY_FEATURE + 2 * column - 2]


@inlined
def hidden_norm(rule: Rule, column: int) -> float:
    """The norm that the column had before effects were taken out of it, or 0."""
    return rule[_BY_FEATURE + 2 * column - 1]


@inlined
def set_hidden_norm(rule: Rule, column: int, norm: float) -> None:
    rule[_BY_FEATURE + 2 * column - 1] = norm


@inlined
def observations(state: Grid, rule: Rule) -> Any:
    return state[0, 0] if rule[FREQUENCY] else tallies(state)[0, COUNT]


@inlined
def lacks_rows(state: Grid, rule: Rule) -> Any:
    """Whether the state has fewer rows than `min_periods`."""
    return larger(rows_in(state), high(state[0, 0]) * rule[FREQUENCY]) < rule[LEAST_ROWS]


FACTOR_MATRICES = 2  # a factor is followed by the matrix in which its tolerances are worked out


@helper
def tolerances(factor: Grid) -> Grid:
    """Row 0 holds, for each column, a pivot at or below which it is aliased."""
    return highs(pivots(nth(factor, 1)))


@helper
def _begin(factor: Grid, state: Grid, rule: Rule, l2: float) -> None:
    """Copy in the matrix to be factored, and put each feature's own noise in place of its tolerance."""
    size, weight = size_of(state), state[0, 0]
    intercept = where(lacks_rows(state, rule), 1.0, rule[ONES])  # a cold fit predicts the target's mean
    for j in span_range(state, 0, size):
        spans(factor)[0, j] = spans(state)[0, j] * intercept
    factor[0, 0], pivots(factor)[0, 0] = intercept, weight * intercept
    for i in range(1, size):
        for j in span_range(state, i, size):
            spans(factor)[i, j] = spans(state)[i, j]
        if not rule[ONES]:
            for j in span_range(state, i, size):
                spans(factor)[i, j] += state[0, i] * weight * spans(state)[0, j]
    for i in range(1, size - 1):
        norm = sqrt(high(state[i, i]) + high(weight) * high(state[0, i]) * high(state[0, i]))
        norm = larger(norm, hidden_norm(rule, i))
        # A block is summed about a point no further from its mean than 64 times its spread.
        summed_norm = smaller(norm, 64.0 * sqrt(high(factor[i, i])))
        tolerances(factor)[0, i] = rule[INPUT_PRECISION] * norm + rule[STATE_PRECISION] * summed_norm
        if l2:
            pull = exact_product(l2, prior(rule, i))
            factor[i, i] += l2
            factor[i, size - 1] += pull
            factor[size - 1, size - 1] += pull * prior(rule, i)


@helper
def eliminate_rows(
    factor: Grid, state: Grid, rule: Rule, l2: float, careful: bool, start: int, stop: int
) -> Any:
    """Finish the factor's rows from `start` to `stop`, from which all the earlier ones have been taken out.

    Returns the rank that they add, and whether that is in doubt, which it never is if `careful`. Then row i of `noise`
    holds the terms of column i's noise, as elimination finds them. Otherwise row 0 holds a bound on what the earlier
    columns add to each, which takes O(k²) and settles all but close calls.
    """
    size, noise, unscaled = size_of(state), highs(nth(factor, 1)), scratch(factor)
    if start == 0:
        _begin(factor, state, rule, l2)
        for i in range(size if careful else 1):
            for j in span_range(state, 0, size):
                spans(noise)[i, j] = 0.0
    rank = where(high(pivots(factor)[0, 0]) > 0.0, 0.0 if start else 1.0, 0.0)
    is_uncertain, warm, last = rank < 0.0, ~lacks_rows(state, rule), min(stop, size - 1)
    for p in range(max(start, 1), last):
        column_noise, pivot = tolerances(factor)[0, p], factor[p, p]
        spread = column_noise + noise[0, p]
        if careful:
            noise[p, p], terms = column_noise, splat(0.0)
            for j in span_range(state, 1, p + 1):
                terms += abs(spans(noise)[p, j])
            column_noise = spread = span_total(state, terms)
        tolerances(factor)[0, p] = tolerance = larger(column_noise * column_noise, rule[SMALLEST_PIVOT])
        kept = warm & (high(pivot) > larger(spread * spread, tolerance))
        is_uncertain |= warm & ~kept & (high(pivot) > tolerance)
        reciprocal = where(kept, 1.0 / pivot, 0.0)
        for j in span_range(state, p, size):
            spans(unscaled)[0, j] = entry = spans(factor)[p, j]
            spans(factor)[p, j] = entry = where(span_columns(state, j) > p, entry * reciprocal, 0.0)
            spans(noise)[0, j] += abs(high(entry)) * spread
        for i in range(p + 1, stop):
            share = factor[p, i]
            for j in span_range(state, i, size):
                spans(factor)[i, j] -= share * spans(unscaled)[0, j]
        for i in range(p + 1, last if careful else 0):
            for j in span_range(state, 1, p + 1):
                spans(noise)[i, j] -= high(factor[p, i]) * spans(noise)[p, j]
        factor[p, p], pivots(factor)[0, p] = where(kept, 1.0, 0.0), where(kept, pivot, 0.0)
        rank += where(kept, 1.0, 0.0)
    rss = factor[size - 1, size - 1]
    pivots(factor)[0, size - 1] = where(high(rss) > 0.0, rss, 0.0)
    return rank, is_uncertain


@helper
def factorize(factor: Grid, state: Grid, rule: Rule, l2: float) -> Any:
    """Factor the state with `l2` added to the features' diagonal, and return the rank.

    A column is aliased when its residual is no larger than the noise in it: its own, and that of each earlier
    column times its coefficient on that column.
    """
    rank, is_uncertain = eliminate_rows(factor, state, rule, l2, False, 0, size_of(state))
    return (
        eliminate_rows(factor, state, rule, l2, True, 0, size_of(state))[0]
        if any_lane(is_uncertain)
        else rank
    )


@helper
def back_substitute(coefficients: Grid, factor: Grid) -> None:
    """Put the intercept and the slopes in row 0 of `coefficients`; an aliased column gets 0."""
    target = size_of(factor) - 1
    for p in range(target - 1, -1, -1):
        total = factor[p, target]
        for j in range(target - 1, p, -1):
            total = running_sum(total, -(factor[p, j] * coefficients[0, j]))
        coefficients[0, p] = exact_sum(high(total), low(total))


@inlined
def fit(factor: Grid, state: Grid, rule: Rule) -> Any:
    """Factor the state, leave the coefficients in the factor's scratch row, and return the rank and the RSS.

    The rank is that of the data, whatever the penalty.
    """
    rank = factorize(factor, state, rule, 0.0)
    if rule[L2]:
        factorize(factor, state, rule, rule[L2])
    return rank, solve_factored(factor, rule)


@helper
def solve_factored(factor: Grid, rule: Rule) -> Any:
    """Leave the coefficients in the factor's scratch row, and return the RSS."""
    l2, target, coefficients = rule[L2], size_of(factor) - 1, scratch(factor)
    back_substitute(coefficients, factor)
    rss = pivots(factor)[0, target]
    if l2:
        for p in range(1, target):
            shrunk = coefficients[0, p] - prior(rule, p)
            rss -= shrunk * shrunk * l2
    return where(high(rss) > 0.0, rss, 0.0)


@helper
def fitted_value(factor: Grid, row: Grid) -> Any:
    """The prediction for a row's features, from the coefficients in the factor's scratch row."""
    total = scratch(factor)[0, 0]
    for j in range(1, size_of(factor) - 1):
        total = running_sum(total, scratch(factor)[0, j] * high(row[0, j]))
    return rounded(total)


@helper
def eliminate(row: Grid, factor: Grid, p: int) -> None:
    """Take column p's share out of the later columns of a row (1, x, y)."""
    value = row[0, p]
    for j in span_range(factor, p, size_of(factor)):
        spans(row)[0, j] -= value * spans(factor)[p, j]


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
