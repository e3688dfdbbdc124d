"""Taking one state out of another, with a bound on what that costs.

A subtraction keeps the rounding errors of the larger sums, so each column carries an error bound: its sum of squares
is off by at most ROUNDING·bounds[j], and the total weight by ROUNDING·bounds[0]. What is left must either keep 13
digits, or be 0 with errors that are negligible beside what remains. Being 0 within large errors proves nothing.
"""

import math

from ..compiler.double_double import exact, high, low, pair, rounded
from ..compiler.grids import Grid, floats, highs, magnitudes, matrix, nth, scratch, size_of, tallies
from ..compiler.jit import Floats, Floats2D, Floats3D, Ints, helper, kernel
from ..core.factor import (
    FACTOR_MATRICES,
    FREQUENCY,
    INPUT_PRECISION,
    Rule,
    back_substitute,
    factorize,
    pivots,
    set_hidden_norm,
    tolerances,
    typical_exponent,
)
from ..core.lanes import pack, unpack
from ..core.update import COUNT, clear, merge, rows_in, scale

SUBTRACTION_MATRICES = 2 + FACTOR_MATRICES
DONE, NEGATIVE, INACCURATE = range(3)
ROUNDING = 2.0**-104
_SUMMING = 64.0  # roundings that a state has from being summed
_MARGIN = 16.0  # a sum of squares within this many times its error is 0
_DIGITS = 1e13
# Shares of a column's sum of squares. Under the first, errors hide no spread that the inputs' digits could show.
# The second is for what is 0 by structure, such as the pivot of a category's last dummy, through many subtractions.
_UNSEEN, _NEGLIGIBLE = 1e-25, 1e-20
_SAMPLING_BITS = 8.0  # by which two estimates of one column's typical exponent may differ


@helper
def _error(bounds: Floats, i: int, j: int) -> float:
    """The bound on the error of the co-moment of columns i and j."""
    return ROUNDING * math.sqrt(bounds[i]) * math.sqrt(bounds[j])


@helper
def _widen_bounds(bounds: Floats, state: Grid, part: Grid, pull: float) -> None:
    """Add the cost of one subtraction to the bounds. `pull` is the factor of δδ' in the update of the co-moments."""
    weight = high(state[0, 0])
    bounds[0] = max(bounds[0], _SUMMING * weight) + weight
    for j in range(1, size_of(state)):
        squares, mean = high(state[j, j]), abs(high(state[0, j]))
        summed = _SUMMING * squares + 4.0 * math.sqrt(squares * weight) * mean
        mean_error = (mean + math.sqrt(squares / weight)) * bounds[0] / (_SUMMING * weight)
        shift = abs(rounded(part[0, j] - state[0, j]))
        bounds[j] = max(bounds[j], summed) + squares + 4.0 * shift * pull * mean_error


@helper
def _same_rows(state: Grid, part: Grid, bounds: Floats) -> int:
    """The first column that differs between two states by more than its errors, or -1."""
    for j in range(1, size_of(state)):
        total_error = ROUNDING * abs(high(state[0, j])) * bounds[0] + _error(bounds, 0, j)
        if abs(rounded(state[0, j] - part[0, j])) * high(state[0, 0]) > _DIGITS * total_error:
            return j
        for i in range(1, j + 1):
            if abs(rounded(state[i, j] - part[i, j])) > _DIGITS * _error(bounds, i, j):
                return j
    return -1


@helper
def _settle_column(state: Grid, part: Grid, j: int, bounds: Floats, mean_before: float) -> int:
    """Check that column j keeps its digits, or else make it exactly constant if the evidence allows."""
    weight, mean, squares = high(state[0, 0]), abs(high(state[0, j])), high(state[j, j])
    error = _MARGIN * ROUNDING * bounds[j]
    mean_error = _MARGIN * (ROUNDING * abs(mean_before) * bounds[0] + _error(bounds, 0, j)) / weight
    if squares < -error:
        return NEGATIVE
    if squares > error:
        size = max(mean, math.sqrt(squares / weight))
        return DONE if mean_error * _DIGITS <= _MARGIN * size else INACCURATE
    # Its products with the other columns can still show values whose squares are lost.
    for i in range(1, size_of(state)):
        if abs(high(state[min(i, j), max(i, j)])) > _MARGIN * _error(bounds, i, j):
            return INACCURATE
        state[min(i, j), max(i, j)] = exact(0.0)
    if mean <= mean_error:
        # Values far under the part's vanish from the sums, but not from the column's typical size.
        if typical_exponent(state, j) < typical_exponent(part, j) - _SAMPLING_BITS:
            return INACCURATE
        state[0, j] = magnitudes(state)[0, j] = exact(0.0)
        return DONE
    share = _NEGLIGIBLE if high(tallies(state)[0, COUNT]) <= 1.0 else _UNSEEN
    is_constant = rows_in(state) <= 1.0 or error <= share * weight * mean * mean
    return DONE if is_constant and mean_error * _DIGITS <= _MARGIN * mean else INACCURATE


@helper
def _factor_within(factor: Grid, state: Grid, rule: Rule, bounds: Floats, times: float) -> tuple[float, int]:
    """Factor the state with so many times its errors as noise. Returns the rank and the sum of the kept columns'
    places, which together change whenever more noise aliases another column."""
    target, places = size_of(state) - 1, 0
    for j in range(1, target):
        set_hidden_norm(rule, j, math.sqrt(times * ROUNDING * bounds[j]) / rule[INPUT_PRECISION])
    rank = factorize(factor, state, rule, 0.0)
    for j in range(1, target):
        places += j if high(pivots(factor)[0, j]) > 0.0 else 0
    return rank, places


@helper
def _settle_fit(state: Grid, factor: Grid, rule: Rule, bounds: Floats) -> tuple[int, int]:
    """Check that each pivot either keeps its digits or is 0 within its errors, and make those that are 0 exact."""
    target, noise = size_of(state) - 1, highs(nth(factor, 1))
    accurate_rank, accurate_places = _factor_within(factor, state, rule, bounds, _DIGITS)
    rank, places = _factor_within(factor, state, rule, bounds, _MARGIN)
    if rank != accurate_rank or places != accurate_places:
        return INACCURATE, 0
    back_substitute(scratch(factor), factor)
    spread = math.sqrt(ROUNDING * bounds[target])
    for j in range(1, target):
        spread += abs(high(scratch(factor)[0, j])) * math.sqrt(ROUNDING * bounds[j])
    rss, error = high(factor[target, target]), spread * spread
    is_saturated = rank >= high(tallies(state)[0, COUNT])  # so few rows leave no residual
    if abs(rss) <= _MARGIN * error:
        allowed = high(state[target, target]) * (_NEGLIGIBLE if is_saturated else _UNSEEN)
        if 0.0 < allowed < _MARGIN * error:
            return INACCURATE, target
        pivots(factor)[0, target] = exact(0.0)
    elif rss < _DIGITS * error:
        return NEGATIVE if rss < 0.0 else INACCURATE, target
    elif is_saturated and not rule[FREQUENCY]:
        return NEGATIVE, target
    factor[target, target] = exact(1.0)
    for j in range(1, target + 1):
        noise[0, j] = math.sqrt(tolerances(factor)[0, j]) if j < target else 0.0
        for p in range(1, j):
            noise[0, j] += abs(high(factor[p, j])) * noise[0, p]
        if high(pivots(factor)[0, j]) > 0.0:
            continue
        if j < target and 0.0 < _NEGLIGIBLE * high(state[j, j]) < ROUNDING * bounds[j]:
            return INACCURATE, j
        for i in range(1, target + 1):  # rebuild the column from the earlier ones
            first, second, product = min(i, j), max(i, j), exact(0.0)
            for p in range(1, first + 1):
                product += factor[p, first] * pivots(factor)[0, p] * factor[p, second]
            if i == j < target and rounded(product - state[j, j]) > _MARGIN * noise[0, j] * noise[0, j]:
                return NEGATIVE, j
            moved, state[first, second] = abs(rounded(product - state[first, second])) / ROUNDING, product
            if i == j:  # it may be further from the truth than before
                bounds[j] += moved
            elif moved:
                bounds[j] = (math.sqrt(bounds[j]) + moved / math.sqrt(bounds[i])) ** 2
    return DONE, 0


@helper
def _subtract(work: Grid, rule: Rule, bounds: Floats) -> tuple[int, int]:
    """Take the work area's second state from its first. Returns the verdict, and the column that it is about."""
    state, part, factor, size = work, nth(work, 1), nth(work, 2), size_of(work)
    weight, left = high(state[0, 0]), rounded(state[0, 0] - part[0, 0])
    count = rounded(tallies(state)[0, COUNT] - tallies(part)[0, COUNT])
    if not weight:
        return NEGATIVE, 0
    is_all = abs(left) <= _MARGIN * ROUNDING * max(bounds[0], _SUMMING * weight)
    _widen_bounds(bounds, state, part, 0.0 if is_all or left < 0.0 else weight * high(part[0, 0]) / left)
    # Frequencies may leave in other rows than they came in, so there the weight is the count, if it is exact.
    if is_all and (not count or (rule[FREQUENCY] and _DIGITS * ROUNDING * bounds[0] < 1.0)):
        column = _same_rows(state, part, bounds)
        clear(state)
        for j in range(size):
            bounds[j] = 0.0
        return DONE if column < 0 else NEGATIVE, column
    if (not rule[FREQUENCY] and count <= 0.0) or (left < 0.0 and not is_all):
        return NEGATIVE, 0
    if left < _DIGITS * ROUNDING * bounds[0]:
        return INACCURATE, 0
    rows = max(count, math.ceil(left) if rule[FREQUENCY] else 0.0)
    share, before = rows / rows_in(state), highs(factor)
    for j in range(size):
        before[0, j] = high(state[0, j])
        # Magnitudes are sampled, and their difference would be noise, so they shrink with the rows.
        seen = magnitudes(state)[0, j]
        magnitudes(factor)[0, j] = pair(high(seen) * share, low(seen) * share)
    scale(nth(work, 3), part, -1.0)
    merge(state, state, nth(work, 3))
    for j in range(size):
        magnitudes(state)[0, j] = magnitudes(factor)[0, j]
    magnitudes(state)[0, 0], tallies(state)[0, COUNT] = pair(0.0, rows), exact(max(count, 1.0))
    for j in range(1, size):
        verdict = _settle_column(state, part, j, bounds, before[0, j])
        if verdict != DONE:
            return verdict, j
    return _settle_fit(state, factor, rule, bounds)


@kernel
def subtract_states(
    cells: Floats2D, parts: Floats2D, bounds: Floats2D, work: Floats3D, rule: Rule, fault: Ints
) -> int:
    """Take each state of `parts` from the same row of `cells`, and return the verdict.

    cells, parts: (keys, cell_count), packed states. bounds: (keys, size), the error bounds, updated here.
    work: the first of SUBTRACTION_MATRICES. fault: (2,), the key and the column of any verdict but DONE.
    """
    state = matrix(work)
    for row in range(len(cells)):
        if parts[row, 0]:
            unpack(state, floats(cells), row)
            unpack(nth(state, 1), floats(parts), row)
            verdict, fault[1] = _subtract(state, rule, bounds[row])
            if verdict != DONE:
                fault[0] = row
                return verdict
            pack(floats(cells), row, state)
    return DONE
