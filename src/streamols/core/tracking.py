"""Predictions between single rows in O(k²), from a factor that follows the rows as they come.

The work area is laid out as in `lanes`, for one state. Rows are packed as (w, y, x...). The factor is made afresh
whenever the rank may have changed.
"""

import numpy as np

from ..compiler.double_double import exact, high, rounded
from ..compiler.grids import (
    Grid,
    below,
    highs,
    matrix,
    nth,
    packed_rows,
    scratch,
    size_of,
    span_range,
    spans,
    tallies,
)
from ..compiler.jit import ByteArray, Bytes, Floats, Floats3D, Ints, helper, row_kernel
from ..compiler.vectors import as_integer, sqrt
from .decay_kernels import add_timed_row, decay_over
from .factor import HALF_LIFE, L2, LEAST_ROWS, Rule, back_substitute, eliminate, fitted_value, tolerances
from .lanes import FACTOR, ROWS, SQUARED, df_of_tests, foresee_row, load_row, refactor, solve_work
from .update import add_aged_row, add_row, rows_in, scale
from .variance import ridge_bias

# Progress: rows that the factor has followed, and that the state has; how far the factor has got; the time now and when
# the factor was made; whether each row starts with its time; and whether the states are kept ready for `describe`.
SEEN, ADDED, STAGE, CLOCK, FACTORED_AT, STAMPED, DESCRIBED = range(7)
STALE, FACTORED, SOLVED = range(3)
FADED = 4.0  # half-lives that a factor may last
# A row with more leverage than this changes the scale of the data, and with it what counts as collinear.
LEVERAGE = 1e4
FIGURES = 3  # that `describe` gives before the coefficients


@helper
def update_factor(factor: Grid, row: Grid, leftovers: Grid) -> bool:
    """Add a row to the factor by square-root-free rotations (Gentleman, 1973); false if the rank is in doubt.

    `leftovers` sums the squared residuals that aliased columns have had since the factor was made.
    """
    weight, pivots = row[0, 0], tallies(factor)
    least = high(weight) / LEVERAGE
    row[0, 0] = factor[0, 0]
    for p in range(size_of(factor) - 1):
        value, pivot = row[0, p], pivots[0, p]
        weighted = weight * value
        if high(pivot) == 0.0:
            leftovers[0, p] += high(weighted) * high(value)
            if leftovers[0, p] > tolerances(factor)[0, p]:
                return False
            continue
        grown = pivot + weighted * value
        gain, weight = weighted / grown, weight * pivot / grown
        pivots[0, p] = grown
        for j in span_range(factor, p, size_of(factor)):
            residual = spans(row)[0, j] - value * spans(factor)[p, j]
            spans(row)[0, j] = residual
            spans(factor)[p, j] += gain * residual
    return high(weight) > least


@helper
def predict_query(work: Grid, places: Ints, query: Bytes) -> float:
    """The factor's prediction for a packed row: forward substitution on (1, x, 0) leaves minus that at the end."""
    row, target = nth(work, ROWS), size_of(work) - 1
    load_row(row, packed_rows(query, 1), 0, places)
    row[0, 0], row[0, target] = 1.0, 0.0
    for p in range(target):
        eliminate(row, nth(work, FACTOR), p)
    return 0.0 - rounded(row[0, target])


@helper
def _follow_fading(work: Grid, progress: Ints, time: int, half_life: float) -> None:
    """Add the work area's row to its state, and let the pivots fade with the state."""
    clock, row = progress[CLOCK], nth(work, ROWS)
    decay = decay_over(abs(time - clock), half_life)
    if progress[DESCRIBED]:
        add_timed_row(work, nth(work, SQUARED), row, clock, time, half_life)
    else:
        if time > clock:
            scale(work, work, decay)
        add_aged_row(work, work, row, exact(1.0) if time > clock else decay)
    for j in span_range(work, 0, size_of(work) if time > clock else 0):
        spans(tallies(nth(work, FACTOR)))[0, j] *= decay
    progress[CLOCK] = max(time, clock)


@row_kernel
def follow_and_predict(
    memory: Floats3D, places: Ints, rule: Rule, progress: Ints, rows: ByteArray, query: Bytes
) -> float:
    """Update the factor by the rows that it has not seen, and predict for `query`; NaN if the state cannot be fitted.

    memory: the work matrices of `lanes`. places: (size,), where each column of the state lies in a packed row.
    progress: (7,), indexed as above. rows: the row buffer's bytes. query: one packed row.
    """
    state, stamped, half_life = matrix(memory), progress[STAMPED], rule[HALF_LIFE]
    factor, row, width = nth(state, FACTOR), nth(state, ROWS), len(query) // 8 + stamped
    leftovers, values = highs(below(row, 2)), packed_rows(rows, 1)
    seen, count, stage = progress[SEEN], len(rows) // (8 * width), progress[STAGE]
    for r in range(seen, count):
        load_row(row, values, r * width + stamped, places)
        if rows_in(state) <= max(rule[LEAST_ROWS], 2.0):  # too few yet to judge the fit by
            stage = STALE
        if half_life:
            time = as_integer(values[r * width, 0]) if stamped else progress[CLOCK] + 1
            _follow_fading(state, progress, time, half_life)
            # A penalty must not fade with the pivots, and nor do the tolerances.
            if rule[L2] or progress[CLOCK] - progress[FACTORED_AT] > FADED * half_life:
                stage = STALE
        stage = FACTORED if stage != STALE and update_factor(factor, row, leftovers) else STALE
    progress[SEEN], progress[STAGE] = count, stage
    if not half_life and (stage == STALE or progress[DESCRIBED]):  # most rows never need to reach the state
        for r in range(progress[ADDED], count):
            load_row(row, values, r * width + stamped, places)
            add_row(state, state, row, 1.0)
        progress[ADDED] = count
    if stage == STALE:
        if not refactor(state, rule):
            return np.nan
        for j in span_range(state, 0, size_of(state)):
            spans(leftovers)[0, j] = 0.0
        progress[STAGE], progress[FACTORED_AT] = FACTORED, progress[CLOCK]
    if seen < count:
        return predict_query(state, places, query)
    # A second prediction from the same rows: more will follow, and with the coefficients each is O(k).
    if stage != SOLVED:
        back_substitute(scratch(factor), factor)
        progress[STAGE] = SOLVED
    load_row(row, packed_rows(query, 1), 0, places)
    return fitted_value(factor, row)


@row_kernel
def describe(memory: Floats3D, places: Ints, rule: Rule, out: Floats, query: Bytes) -> bool:
    """Fit the work area's state in full. False unless every answer is an ordinary number.

    `out` gets sigma2, the degrees of freedom of tests, the scale of a new observation at `query` if that is not
    empty, and then the coefficients.
    """
    state = matrix(memory)
    factor, row = nth(state, FACTOR), nth(state, ROWS)
    _, df, out[0] = solve_work(state, state, rule, len(query) > 0)
    out[1], out[2] = df_of_tests(state, state, rule, df), 0.0
    if len(query):
        load_row(row, packed_rows(query, 1), 0, places)
        spread = foresee_row(state, rule)[1]
        bias = ridge_bias(highs(below(row, 1)), factor, rule[L2]) if rule[L2] else 0.0
        out[2] = sqrt(out[0]) * sqrt(spread + bias)
    for j in range(size_of(state) - 1):
        out[FIGURES + j] = rounded(scratch(factor)[0, j])
    return out[0] + out[2] >= 0.0
