"""Predictions between single rows in O(k²), from a factor that follows the rows as they come.

The work area holds a copy of the state, then its factor, then a matrix for a row and its leftovers.
Rows are packed as (w, y, x...). The factor is made afresh whenever the rank may have changed.
"""

import numpy as np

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
from ..compiler.jit import ByteArray, Bytes, Floats3D, Ints, helper, row_kernel
from ..compiler.pairs import high, pair_lane, rounded
from ..compiler.vectors import as_integer
from .factor import (
    FACTOR_MATRICES,
    L2,
    SMALLEST_SQUARES,
    Rule,
    back_substitute,
    eliminate,
    factorize,
    first_underflow,
    fitted_value,
    tolerances,
)
from .halving import fade
from .update import add_row, scale

TRACK_MATRICES = FACTOR_MATRICES + 2
# Progress: rows followed, how far the factor has got, the time now and when the factor was made, and
# whether each row starts with its time.
SEEN, STAGE, CLOCK, FACTORED_AT, STAMPED = range(5)
STALE, FACTORED, SOLVED = range(3)
FADED = 4.0  # half-lives that a factor may last
# A row with more leverage than this changes the scale of the data, and with it what counts as collinear.
LEVERAGE = 1e4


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
def load_row(row: Grid, packed: Grid, columns: Ints, skip: int) -> None:
    for j in range(len(columns)):
        row[0, j] = packed[0, skip + columns[j]] if columns[j] >= 0 else 0.0


@helper
def predict_from_factor(factor: Grid, row: Grid) -> float:
    """Forward substitution on (1, x, 0) leaves minus the prediction in the last place."""
    target = size_of(factor) - 1
    row[0, 0], row[0, target] = 1.0, 0.0
    for p in range(target):
        eliminate(row, factor, p)
    return 0.0 - rounded(row[0, target])


@helper
def _fade_by(halvings: float, state: Grid, factor: Grid, row: Grid) -> None:
    """Let time pass; or if the row is late, and the half-lives negative, age it instead."""
    decay = pair_lane(fade(abs(halvings)), 0)
    if halvings < 0.0:
        row[0, 0] = row[0, 0] * decay
        return
    scale(state, state, decay)
    for j in span_range(state, 0, size_of(state)):
        spans(tallies(factor))[0, j] *= decay


@row_kernel
def follow_and_predict(
    work: Floats3D,
    progress: Ints,
    columns: Ints,
    rule: Rule,
    half_life: float,
    rows: ByteArray,
    query: Bytes,
) -> float:
    """Catch up with `rows` and predict for `query`; NaN if a column has underflowed.

    `columns` gives the place in a packed row of each column of the state. A half-life of 0 means no decay.
    """
    state, width, stamped = matrix(work), len(query) // 8, progress[STAMPED]
    factor, row = nth(state, 1), nth(state, TRACK_MATRICES - 1)
    leftovers, packed = highs(below(row, 1)), packed_rows(rows, width + stamped)
    seen, count, stage = progress[SEEN], len(rows) // (8 * (width + stamped)), progress[STAGE]
    for r in range(seen, count):
        load_row(row, below(packed, r), columns, stamped)
        if half_life:
            time = as_integer(packed[r, 0]) if stamped else progress[CLOCK] + 1
            _fade_by((time - progress[CLOCK]) / half_life, state, factor, row)
            progress[CLOCK] = max(time, progress[CLOCK])
            # A penalty must not fade with the pivots, and nor do the tolerances.
            if rule[L2] or progress[CLOCK] - progress[FACTORED_AT] > FADED * half_life:
                stage = STALE
        add_row(state, state, row, 1.0)
        stage = FACTORED if stage != STALE and update_factor(factor, row, leftovers) else STALE
    progress[SEEN], progress[STAGE] = count, stage
    if stage == STALE:
        if first_underflow(state, rule[SMALLEST_SQUARES]):
            return np.nan
        factorize(factor, state, rule, rule[L2])
        for j in span_range(state, 0, size_of(state)):
            spans(leftovers)[0, j] = 0.0
        progress[STAGE], progress[FACTORED_AT] = FACTORED, progress[CLOCK]
    load_row(row, packed_rows(query, width), columns, 0)
    if seen < count:
        return predict_from_factor(factor, row)
    # A second prediction from the same rows: more will follow, and with the coefficients each is O(k).
    if stage != SOLVED:
        back_substitute(scratch(factor), factor)
        progress[STAGE] = SOLVED
    return fitted_value(factor, row)
