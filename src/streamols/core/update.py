"""Chan's update, and the other ways to change a state. Each serves one state or LANES of them side by side.

A state is a `matrix`: an array (size + 3, 2, stride) of double-doubles over the columns (1, x, y), so that size is the
number of features plus 2. The other kernels' docstrings call that shape "a matrix".

    row 0           the total weight, and then the means
    rows 1..size-1  the centred co-moments, in the upper triangle; what lies under the diagonal means nothing
    tallies         the count of rows, and the sum of their weights' logarithms
    magnitudes      for each column, the sum of its values' binary exponents and the number that are not 0. Their ratio
                    is the column's typical size, which no extreme value can hide. Column 0 so counts the rows.
    scratch         work space

A single row (w, x, y) is a state's row 0 and no more.
"""

from typing import Any

from ..compiler.double_double import exact, high, low, pair
from ..compiler.grids import Grid, magnitudes, matrix, scratch, size_of, span_range, spans, tallies
from ..compiler.jit import Floats3D, Ints, helper, kernel
from ..compiler.vectors import biased_exponent, where

COUNT, LOG_WEIGHT = 0, 1  # the tallies: rows, and the sum of their weights' logarithms


@helper
def _pool_means(out: Grid, a: Grid, b: Grid) -> Any:
    """Set out's weight and means, leave b's means less a's in its scratch row, and return w_a·w_b / w."""
    a_weight, b_weight = a[0, 0], b[0, 0]
    weight = a_weight + b_weight
    # Moving from the heavier side keeps a far, light state from leaving its rounding error in the mean.
    from_a = high(a_weight) >= high(b_weight)
    share = where(from_a, b_weight, -a_weight) / where(high(weight) > 0.0, weight, 1.0)
    for j in span_range(out, 1, size_of(out)):
        a_mean, b_mean = spans(a)[0, j], spans(b)[0, j]
        gap = b_mean - a_mean
        spans(scratch(out))[0, j] = gap
        spans(out)[0, j] = where(from_a, a_mean, b_mean) + share * gap
    out[0, 0] = weight
    return where(from_a, a_weight, -b_weight) * share


@helper
def merge(out: Grid, a: Grid, b: Grid) -> None:
    """out = a + b, by the update of Chan, Golub and LeVeque. out may be a.

    The co-moments are C = Ca + Cb + δδ'·pull, where δ is the gap between the means and pull = Wa·Wb / (Wa + Wb).
    """
    pull, gaps = _pool_means(out, a, b), scratch(out)
    for i in range(1, size_of(out)):
        pulled = gaps[0, i] * pull
        for j in span_range(out, i, size_of(out)):
            spans(out)[i, j] = spans(a)[i, j] + spans(b)[i, j] + pulled * spans(gaps)[0, j]
    for j in span_range(out, COUNT, LOG_WEIGHT + 1):
        spans(tallies(out))[0, j] = spans(tallies(a))[0, j] + spans(tallies(b))[0, j]
    for j in span_range(out, 0, size_of(out)):
        ours, theirs = spans(magnitudes(a))[0, j], spans(magnitudes(b))[0, j]
        spans(magnitudes(out))[0, j] = pair(high(ours) + high(theirs), low(ours) + low(theirs))


@helper
def add_row(out: Grid, state: Grid, row: Grid, count: Any) -> None:
    """out = state + row: a merge with a state that has no co-moments. LOG_WEIGHT is left to the caller."""
    counts = high(row[0, 0]) > 0.0
    for j in span_range(out, 0, size_of(out)):
        seen, value = spans(magnitudes(state))[0, j], where(counts, abs(high(spans(row)[0, j])), 0.0)
        nonzero = where(value > 0.0, 1.0, 0.0)
        spans(magnitudes(out))[0, j] = pair(high(seen) + biased_exponent(value), low(seen) + nonzero)
    pull, gaps = _pool_means(out, state, row), scratch(out)
    for i in range(1, size_of(out)):
        pulled = gaps[0, i] * pull
        for j in span_range(out, i, size_of(out)):
            spans(out)[i, j] = spans(state)[i, j] + pulled * spans(gaps)[0, j]
    tallies(out)[0, COUNT] = tallies(state)[0, COUNT] + count


@helper
def add_aged_row(out: Grid, state: Grid, row: Grid, decay: Any) -> None:
    """out = state + row, whose weight and count are first multiplied by `decay`. If that is 0, it is still a row."""
    is_row, rows = high(row[0, 0]) > 0.0, rows_in(state)
    row[0, 0] = row[0, 0] * decay
    add_row(out, state, row, where(is_row, decay, 0.0))
    set_rows(out, rows + where(is_row, 1.0, 0.0))


@helper
def scale(out: Grid, state: Grid, factor: Any) -> None:
    """out = state with every weight, and so the count, times `factor`. A factor of 1 copies."""
    weight = state[0, 0] * factor
    for j in span_range(out, 1, size_of(out)):
        spans(out)[0, j] = spans(state)[0, j]
    out[0, 0] = weight
    for i in range(1, size_of(out)):
        for j in span_range(out, i, size_of(out)):
            spans(out)[i, j] = spans(state)[i, j] * factor
    for j in span_range(out, COUNT, LOG_WEIGHT + 1):
        spans(tallies(out))[0, j] = spans(tallies(state))[0, j] * factor
    rows = magnitudes(state)[0, 0]
    for j in span_range(out, 1, size_of(out)):
        seen = spans(magnitudes(state))[0, j]
        spans(magnitudes(out))[0, j] = pair(high(seen) * high(factor), low(seen) * high(factor))
    magnitudes(out)[0, 0] = rows


@helper
def rows_in(state: Grid) -> Any:
    """How many rows a state holds, whatever their weights or their decay."""
    return low(magnitudes(state)[0, 0])


@helper
def set_rows(state: Grid, rows: Any) -> None:
    magnitudes(state)[0, 0] = pair(high(magnitudes(state)[0, 0]), rows)


@helper
def rows_place(size: int) -> int:
    """Where `rows_in` lies in a packed state, from its end."""
    return 1 - 2 * size


@helper
def clear(state: Grid) -> None:
    for i in range(size_of(state) + 2):
        for j in span_range(state, 0, size_of(state)):
            spans(state)[i, j] = 0.0


@helper
def select(out: Grid, state: Grid, columns: Ints) -> None:
    """Make column j of out the state's column `columns[j]`; -1 stands for a column of zeros."""
    for i in range(len(columns)):
        for j in range(i, len(columns)):
            first, second = min(columns[i], columns[j]), max(columns[i], columns[j])
            out[i, j] = state[first, second] if first >= 0 else exact(0.0)
        magnitudes(out)[0, i] = magnitudes(state)[0, columns[i]] if columns[i] >= 0 else exact(0.0)
    for j in range(LOG_WEIGHT + 1):
        tallies(out)[0, j] = tallies(state)[0, j]


@kernel
def merge_states(out: Floats3D, a: Floats3D, b: Floats3D) -> None:
    """out = a + b. All are matrices of one size, and out may be a."""
    merge(matrix(out), matrix(a), matrix(b))


@kernel
def select_columns(out: Floats3D, state: Floats3D, columns: Ints) -> None:
    """Copy some columns of a state; -1 stands for a column of zeros.

    out, state: matrices. columns: (size of out,), the state's column for each of out's.
    """
    select(matrix(out), matrix(state), columns)
