"""Taking one state out of another, with a bound on what that costs.

A subtraction keeps the rounding errors of the larger sums. A column's *wear* bounds them: its sum of squares is
off by at most ROUNDING times its wear, and the total weight by ROUNDING times the wear of column 0.
"""

import math

from ..compiler.grids import Grid, floats, highs, magnitudes, matrix, nth, scratch, size_of, tallies
from ..compiler.jit import Floats, Floats2D, Floats3D, Ints, helper, kernel
from ..compiler.pairs import exact, high, low, pair, rounded
from .factor import FACTOR_MATRICES, back_substitute, factorize, pivots, tolerances
from .lanes import pack, unpack
from .rule import FREQUENCY, INPUT_PRECISION, Rule, set_hidden_norm
from .update import COUNT, clear, merge, rows_in, scale

SUBTRACTION_MATRICES = 2 + FACTOR_MATRICES
DONE, NEGATIVE, INACCURATE = range(3)
ROUNDING = 2.0**-104
_SUMMING = 64.0  # roundings that a state has from being summed
_MARGIN = 16.0  # a sum of squares within this many times its error is 0
_DIGITS = 1e13
_CONSTANT = (
    1e-20  # a column counts as constant only if its error is under this share of its uncentred squares
)


@helper
def _wear_out(wear: Floats, state: Grid, part: Grid, pull: float) -> None:
    """`pull` is what a gap between the means is multiplied by, in the update of the co-moments."""
    weight = high(state[0, 0])
    wear[0] = max(wear[0], _SUMMING * weight) + weight
    for j in range(1, size_of(state)):
        squares, mean = high(state[j, j]), abs(high(state[0, j]))
        summed = _SUMMING * squares + 4.0 * math.sqrt(squares * weight) * mean
        mean_error = (mean + math.sqrt(squares / weight)) * wear[0] / (_SUMMING * weight)
        wear[j] = (
            max(wear[j], summed) + squares + 4.0 * abs(rounded(part[0, j] - state[0, j])) * pull * mean_error
        )


@helper
def _same_rows(state: Grid, part: Grid, wear: Floats) -> int:
    """The first column that differs between two states by more than its errors, or -1."""
    for j in range(1, size_of(state)):
        mean_error = abs(high(state[0, j])) * wear[0] + math.sqrt(wear[j]) * math.sqrt(wear[0])
        if abs(rounded(state[0, j] - part[0, j])) * high(state[0, 0]) > _DIGITS * ROUNDING * mean_error:
            return j
        for i in range(1, j + 1):
            if abs(rounded(state[i, j] - part[i, j])) > _DIGITS * ROUNDING * math.sqrt(wear[i]) * math.sqrt(
                wear[j]
            ):
                return j
    return -1


@helper
def _settle_column(state: Grid, j: int, wear: Floats, mean_before: float) -> int:
    """Make exact a column that is left constant, or 0, to within its errors."""
    weight, mean, squares = high(state[0, 0]), abs(high(state[0, j])), high(state[j, j])
    error = _MARGIN * ROUNDING * wear[j]
    mean_error = (
        _MARGIN * ROUNDING * (abs(mean_before) * wear[0] + math.sqrt(wear[j]) * math.sqrt(wear[0])) / weight
    )
    if squares < -error:
        return NEGATIVE
    if squares > error:
        return (
            DONE if mean_error * _DIGITS <= _MARGIN * max(mean, math.sqrt(squares / weight)) else INACCURATE
        )
    # Its products with the other columns can still show values whose squares are lost.
    for i in range(1, size_of(state)):
        if abs(high(state[min(i, j), max(i, j)])) > _MARGIN * ROUNDING * math.sqrt(wear[i]) * math.sqrt(
            wear[j]
        ):
            return INACCURATE
        state[min(i, j), max(i, j)] = exact(0.0)
    if mean <= mean_error:
        state[0, j] = magnitudes(state)[0, j] = exact(0.0)
        return DONE
    is_constant = rows_in(state) <= 1.0 or error <= _CONSTANT * weight * mean * mean
    return DONE if is_constant and mean_error * _DIGITS <= _MARGIN * mean else INACCURATE


@helper
def _rank_within(factor: Grid, state: Grid, rule: Rule, wear: Floats, times: float) -> float:
    """Factor the state, with so many times its errors as noise."""
    for j in range(1, size_of(state) - 1):
        set_hidden_norm(rule, j, math.sqrt(times * ROUNDING * wear[j]) / rule[INPUT_PRECISION])
    return factorize(factor, state, rule, 0.0)


@helper
def _settle_fit(state: Grid, factor: Grid, rule: Rule, wear: Floats) -> tuple[int, int]:
    """Check that each pivot either keeps its digits or is 0 within its errors, and make those that are 0 exact."""
    target, accurate_rank = size_of(state) - 1, _rank_within(factor, state, rule, wear, _DIGITS)
    rank, noise = _rank_within(factor, state, rule, wear, _MARGIN), highs(nth(factor, 1))
    if rank != accurate_rank:
        return INACCURATE, 0
    back_substitute(scratch(factor), factor)
    spread = math.sqrt(ROUNDING * wear[target])
    for j in range(1, target):
        spread += abs(high(scratch(factor)[0, j])) * math.sqrt(ROUNDING * wear[j])
    rss, error = high(factor[target, target]), spread * spread
    if abs(rss) <= _MARGIN * error:
        pivots(factor)[0, target] = exact(0.0)
    elif rss < _DIGITS * error:
        return NEGATIVE if rss < 0.0 else INACCURATE, target
    elif not rule[FREQUENCY] and rank >= high(tallies(state)[0, COUNT]):
        return NEGATIVE, target  # so few rows cannot leave a residual
    factor[target, target] = exact(1.0)
    for j in range(1, target + 1):
        noise[0, j] = math.sqrt(tolerances(factor)[0, j]) if j < target else 0.0
        for p in range(1, j):
            noise[0, j] += abs(high(factor[p, j])) * noise[0, p]
        for i in range(1, target + 1 if high(pivots(factor)[0, j]) == 0.0 else 1):
            first, second, product = min(i, j), max(i, j), exact(0.0)
            for p in range(1, first + 1):
                product += factor[p, first] * pivots(factor)[0, p] * factor[p, second]
            if i == j < target and rounded(product - state[j, j]) > _MARGIN * noise[0, j] * noise[0, j]:
                return NEGATIVE, j
            moved, state[first, second] = abs(rounded(product - state[first, second])) / ROUNDING, product
            if moved:  # it may be further from the truth than before
                wear[j] = (
                    wear[j] + moved if i == j else (math.sqrt(wear[j]) + moved / math.sqrt(wear[i])) ** 2
                )
    return DONE, 0


@helper
def _subtract(work: Grid, rule: Rule, wear: Floats) -> tuple[int, int]:
    """Take the work area's second state from its first. Returns the verdict, and the column that it is about."""
    state, part, factor, size = work, nth(work, 1), nth(work, 2), size_of(work)
    weight, left = high(state[0, 0]), rounded(state[0, 0] - part[0, 0])
    count = rounded(tallies(state)[0, COUNT] - tallies(part)[0, COUNT])
    if not weight:
        return NEGATIVE, 0
    is_all = abs(left) <= _MARGIN * ROUNDING * max(wear[0], _SUMMING * weight)
    _wear_out(wear, state, part, 0.0 if is_all or left < 0.0 else weight * high(part[0, 0]) / left)
    if is_all and (rule[FREQUENCY] or not count):
        column = _same_rows(state, part, wear)
        clear(state)
        for j in range(size):
            wear[j] = 0.0
        return DONE if column < 0 else NEGATIVE, column
    if (not rule[FREQUENCY] and count <= 0.0) or (left < 0.0 and not is_all):
        return NEGATIVE, 0
    if left < _DIGITS * ROUNDING * wear[0]:
        return INACCURATE, 0
    rows = max(count, math.ceil(left) if rule[FREQUENCY] else 0.0)
    share, before = rows / rows_in(state), highs(factor)
    for j in range(size):
        before[0, j] = high(state[0, j])
        magnitudes(part)[0, j] = exact(0.0)
        magnitudes(state)[0, j] = pair(
            high(magnitudes(state)[0, j]) * share, low(magnitudes(state)[0, j]) * share
        )
    scale(part, part, -1.0)
    merge(state, state, part)
    magnitudes(state)[0, 0], tallies(state)[0, COUNT] = pair(0.0, rows), exact(max(count, 1.0))
    for j in range(1, size):
        verdict = _settle_column(state, j, wear, before[0, j])
        if verdict != DONE:
            return verdict, j
    return _settle_fit(state, factor, rule, wear)


@kernel
def subtract_states(
    cells: Floats2D, parts: Floats2D, wear: Floats2D, work: Floats3D, rule: Rule, fault: Ints
) -> int:
    """Take each of `parts` from its row of `cells`. On any verdict but DONE, `fault` has the row and the column."""
    state = matrix(work)
    for row in range(len(cells)):
        if parts[row, 0]:
            unpack(state, floats(cells), row)
            unpack(nth(state, 1), floats(parts), row)
            verdict, fault[1] = _subtract(state, rule, wear[row])
            if verdict != DONE:
                fault[0] = row
                return verdict
            pack(floats(cells), row, state)
    return DONE
