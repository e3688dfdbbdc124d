"""Predictions between single rows in O(k²), from a factor that follows the rows as they come.

The work area holds a copy of the state, then its factor, then a matrix whose rows are used as noted below.
Rows are packed as (w, y, x...). The factor is made afresh whenever the rank may have changed.
"""

import numpy as np

from .compile import ByteArray, Bytes, Floats3D, Ints, helper, row_kernel
from .factor import FACTOR_MATRICES, Rule, back_substitute, eliminate, factorize, first_underflow, tolerances
from .grids import Grid, below, highs, matrix, nth, packed_rows, scratch, size_of, span_range, spans, tallies
from .pairs import high, rounded
from .update import add_row

TRACK_MATRICES = FACTOR_MATRICES + 2
# Progress, in the last matrix's tally row: rows followed, and how far the factor and coefficients have got.
SEEN, STAGE = 0, 1
STALE, FACTORED, SOLVED = 0.0, 1.0, 2.0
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
def load_row(row: Grid, packed: Grid, columns: Ints) -> None:
    for j in range(len(columns)):
        row[0, j] = packed[0, columns[j]] if columns[j] >= 0 else 0.0


@helper
def predict_from_factor(factor: Grid, row: Grid) -> float:
    """Forward substitution on (1, x, 0) leaves minus the prediction in the last place."""
    target = size_of(factor) - 1
    row[0, 0], row[0, target] = 1.0, 0.0
    for p in range(target):
        eliminate(row, factor, p)
    return 0.0 - rounded(row[0, target])


@row_kernel
def follow_and_predict(
    work: Floats3D, columns: Ints, rule: Rule, smallest: float, rows: ByteArray, query: Bytes
) -> float:
    """Catch up with `rows` and predict for `query`; NaN if a column has underflowed.

    `columns` gives the place in a packed row of each column of the state.
    """
    state = matrix(work)
    factor, row = nth(state, 1), nth(state, TRACK_MATRICES - 1)
    leftovers, progress = highs(below(row, 1)), highs(tallies(row))
    width = len(query) // 8
    seen, count, stage = int(progress[0, SEEN]), len(rows) // len(query), progress[0, STAGE]
    for r in range(seen, count):
        load_row(row, below(packed_rows(rows, width), r), columns)
        add_row(state, state, row, 1.0)
        stage = FACTORED if stage != STALE and update_factor(factor, row, leftovers) else STALE
    progress[0, SEEN] = float(count)
    if stage == STALE:
        progress[0, STAGE] = STALE
        if first_underflow(state, smallest):
            return np.nan
        factorize(factor, state, rule, rule[1])
        for j in span_range(state, 0, size_of(state)):
            spans(leftovers)[0, j] = 0.0
        stage = FACTORED
    load_row(row, packed_rows(query, width), columns)
    if seen < count:
        progress[0, STAGE] = stage
        return predict_from_factor(factor, row)
    # A second prediction from the same rows: more will follow, and with the coefficients each is O(k).
    if stage != SOLVED:
        back_substitute(scratch(factor), factor)
        progress[0, STAGE] = SOLVED
    prediction = scratch(factor)[0, 0]
    for j in range(1, size_of(state) - 1):
        prediction += scratch(factor)[0, j] * high(row[0, j])
    return rounded(prediction)
