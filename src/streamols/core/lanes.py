"""The work area in which one state, or LANES of them, are fitted: moving rows and states in, and the answers out."""

from typing import Annotated, Any

import numpy as np
from numba import types

from ..compiler.double_double import high, low, pair, rounded
from ..compiler.grids import Grid, below, floats, gather, highs, nth, scatter, scratch, size_of, tallies
from ..compiler.jit import Ints, helper, inlined
from ..compiler.vectors import sqrt, where
from .factor import (
    FACTOR_MATRICES,
    HALF_LIFE,
    L2,
    ONES,
    TEN_DIGITS,
    Rule,
    eliminate,
    factorize,
    faults_of,
    fit,
    fitted_value,
    lacks_rows,
    observations,
    solve_factored,
)
from .update import COUNT, LOG_WEIGHT
from .variance import error_variance, faded_df, foresee, invert, residual_moments, satterthwaite_df, variance

# A work area's first matrices. SQUARED is the state whose weights have the square of the decay.
STATE, SQUARED, ROWS, MEAT, INVERSE, FACTOR = range(6)
WORK_MATRICES = FACTOR + FACTOR_MATRICES
# Tables with a row for each fit; one with no columns is not wanted. EXACT holds the coefficients as pairs, with
# 0 where aliased, and the last two are what the fit before foresaw of the row. NOBS may go on with R², and
# the degrees of freedom of t.
Outputs = Annotated[tuple[np.ndarray, ...], types.UniTuple(types.float64[:, ::1], 7)]
PARAMS, BSE, SIGMA2, NOBS, EXACT, PREDICTION, RESIDUAL = range(7)


@helper
def kept_columns(state: Grid, i: int) -> tuple[int, int]:
    """The columns of a state's row i that mean something: the upper triangle, the tallies and the magnitudes."""
    size = size_of(state)
    return (i, size) if i < size else (COUNT, LOG_WEIGHT + 1) if i == size else (0, size)


@helper
def unpack(state: Grid, cells: Grid, index: Any) -> None:
    """Copy row `index` of packed states (keys, cell_count) into a matrix; or a row into each lane."""
    at = 0
    for i in range(size_of(state) + 2):
        for j in range(*kept_columns(state, i)):
            state[i, j] = pair(gather(cells, index, at), gather(cells, index, at + 1))
            at += 2


@helper
def pack(cells: Grid, index: int, state: Grid) -> None:
    """Copy a matrix into row `index` of packed states (keys, cell_count)."""
    at = 0
    for i in range(size_of(state) + 2):
        for j in range(*kept_columns(state, i)):
            cells[index, at], cells[index, at + 1] = high(state[i, j]), low(state[i, j])
            at += 2


@inlined
def load_row(row: Grid, rows: Grid, index: Any, places: Ints) -> None:
    """row[j] = rows[index, places[j]], with an index for each lane or one for a lone state. A place of -1 gives 0."""
    for j in range(len(places)):
        row[0, j] = where(places[j] >= 0, gather(rows, index, max(places[j], 0)), 0.0)


@inlined
def refactor(work: Grid, rule: Rule) -> bool:
    """Factor the work area's lone state. False if it cannot be fitted."""
    factor = nth(work, FACTOR)
    return not faults_of(factor, work, rule, factorize(factor, work, rule, rule[L2]))[0]


@inlined
def solve_work(work: Grid, state: Grid, rule: Rule, with_spread: bool) -> Any:
    """Fit a state, or LANES of them, into the work area's factor, and with `with_spread` its middle matrix.

    Returns whether the coefficients are spoiled, the residual degrees of freedom and sigma2.
    """
    factor, meat = nth(work, FACTOR), nth(work, MEAT)
    rank, rss = fit(factor, state, rule)
    nobs = observations(state, rule)
    if rule[HALF_LIFE] or (rule[L2] and with_spread):
        residual_moments(meat, factor, nth(work, SQUARED) if rule[HALF_LIFE] else state)
    df = faded_df(factor, meat, nobs) if rule[HALF_LIFE] else rounded(nobs) - rank
    spoiled, lost_rss = faults_of(factor, state, rule, rank)
    undefined = spoiled | lost_rss | lacks_rows(state, rule)
    return spoiled, df, where(undefined, np.nan, error_variance(rounded(rss), df))


@inlined
def df_of_tests(work: Grid, state: Grid, rule: Rule, df: Any) -> Any:
    """The degrees of freedom of t, given the residual ones."""
    if not rule[HALF_LIFE]:
        return df
    nobs, squared = observations(state, rule), observations(nth(work, SQUARED), rule)
    return satterthwaite_df(df, rounded(nobs), rounded(squared))


@helper
def _rsquared(work: Grid, state: Grid, rule: Rule) -> Any:
    """1 − RSS / TSS. The total is centred if the fit has an intercept, or columns that add up to a constant."""
    factor, means, target = nth(work, FACTOR), nth(work, INVERSE), size_of(state) - 1
    total = state[target, target]
    if not rule[ONES]:
        unexplained = state[0, 0]  # the squares that a regression of ones on the features leaves
        for j in range(1, target + 1):
            means[0, j] = state[0, j] * state[0, 0]
        for p in range(1, target):
            value, pivot = means[0, p], tallies(factor)[0, p]
            unexplained -= where(high(pivot) > 0.0, value * (value / pivot), 0.0)
            eliminate(means, factor, p)
        has_constant = high(unexplained) < TEN_DIGITS * high(state[0, 0])
        total += where(has_constant, 0.0, state[0, target] * state[0, target] * state[0, 0])
    return where(high(total) > 0.0, rounded((total - solve_factored(factor, rule)) / total), np.nan)


@helper
def _write_errors(bse: Grid, place: Any, work: Grid, sigma2: Any, sandwiched: bool) -> None:
    """Write each coefficient's standard error, √(σ²·variance), in row `place` of `bse`; NaN if it is aliased."""
    factor, inverse = nth(work, FACTOR), nth(work, INVERSE)
    terms, spare = size_of(factor) - 1, highs(scratch(inverse))
    invert(inverse, factor)
    for j in range(terms - size_of(bse), terms):
        for p in range(terms):
            spare[0, p] = high(inverse[p, j])
        error = sqrt(sigma2) * sqrt(variance(spare, factor, nth(work, MEAT), sandwiched))
        scatter(bse, place, j - terms + size_of(bse), where(high(tallies(factor)[0, j]) > 0.0, error, np.nan))


@inlined
def write_fits(out: Outputs, place: Any, work: Grid, state: Grid, rule: Rule, spread: bool = False) -> Any:
    """Fit each lane's state, and write the answers at its place. `spread` and the result are `solve_work`'s."""
    params, bse, nobs, exact = floats(out[PARAMS]), floats(out[BSE]), floats(out[NOBS]), floats(out[EXACT])
    spoiled, df, sigma2 = solve_work(work, state, rule, spread or out[BSE].size + out[RESIDUAL].size > 0)
    factor, terms, blank = nth(work, FACTOR), size_of(work) - 1, spoiled | lacks_rows(state, rule)
    first = terms - size_of(params)  # there is no column for an intercept that is not fitted
    for j in range(first, terms):
        kept = (high(tallies(factor)[0, j]) > 0.0) & ~blank
        scatter(params, place, j - first, where(kept, rounded(scratch(factor)[0, j]), np.nan))
    if out[SIGMA2].size:
        scatter(floats(out[SIGMA2]), place, 0, sigma2)
    if size_of(nobs):
        scatter(nobs, place, 0, rounded(observations(state, rule)))
    if size_of(nobs) > 1:
        scatter(nobs, place, 1, where(blank, np.nan, _rsquared(work, state, rule)))
        scatter(nobs, place, 2, df_of_tests(work, state, rule, df))
    for j in range(size_of(exact) // 2):
        scatter(exact, place, 2 * j, where(spoiled, np.nan, high(scratch(factor)[0, j])))
        scatter(exact, place, 2 * j + 1, low(scratch(factor)[0, j]))
    if size_of(bse):
        _write_errors(bse, place, work, sigma2, rule[HALF_LIFE] + rule[L2] > 0.0)
    return spoiled, df, sigma2


@inlined
def foresee_row(work: Grid, rule: Rule) -> Any:
    """`foresee` of the work area's row, which stays as it is. Under it is left D⁻¹U⁻ᵀx, in the high parts."""
    row, copy = nth(work, ROWS), below(nth(work, ROWS), 3)
    for j in range(size_of(row)):
        copy[0, j] = row[0, j]
    sandwiched = rule[HALF_LIFE] + rule[L2] > 0.0
    return foresee(copy, highs(below(row, 1)), nth(work, FACTOR), nth(work, MEAT), sandwiched)


@inlined
def write_forecasts(out: Outputs, place: Any, work: Grid, rule: Rule, spoiled: Any) -> None:
    """Write the prediction and the recursive residual of each lane's next row, from the fits just made."""
    if out[PREDICTION].size:
        prediction = fitted_value(nth(work, FACTOR), nth(work, ROWS))
        scatter(floats(out[PREDICTION]), place, 0, where(spoiled, np.nan, prediction))
    if out[RESIDUAL].size:
        error, spread = foresee_row(work, rule)
        scatter(floats(out[RESIDUAL]), place, 0, where(spoiled, np.nan, error / sqrt(spread)))
