"""Least squares from a state, by U'DU factorisation in double-double; for one state or LANES at once.

The factored matrix is the Gram matrix of (1, x, y). Eliminating the ones is centring, which the state has
done already, so row 0 of U is the means. U has a unit diagonal and zeros under it. The pivots D sit in the
tally row: each is a column's residual sum of squares on the columns before it, so the last is the RSS.
An aliased column has a pivot of 0 and a row of zeros.
"""

from typing import Any

from ..compiler.grids import (
    Grid,
    highs,
    nth,
    scratch,
    size_of,
    span_columns,
    span_range,
    span_total,
    spans,
)
from ..compiler.grids import tallies as pivots
from ..compiler.jit import helper, inlined
from ..compiler.pairs import exact_product, exact_sum, high, low, rounded, running_sum
from ..compiler.vectors import any_lane, larger, smaller, splat, sqrt, where
from .rule import (
    INPUT_PRECISION,
    L2,
    ONES,
    SMALLEST_PIVOT,
    STATE_PRECISION,
    Rule,
    hidden_norm,
    lacks_rows,
    prior,
)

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
