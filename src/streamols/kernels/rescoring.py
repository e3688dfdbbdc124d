"""Each row's score in a second pass, and the sums of scores by cluster and over neighbouring rows."""

from ..compiler.grids import Grid, below, floats, integer_at, prefetch, spans
from ..compiler.jit import LANES, Floats, Floats2D, Int8s, Ints, kernel
from ..compiler.macros import Array, macro
from ..compiler.vectors import Int, fma, lane_sum, smaller, splat, steps, transposed, where

_AHEAD = 24  # rows whose lines are fetched before they are needed
_STRETCH = 512  # rows that stay in the cache from one column to the next


def _line_of(lines: Grid, codes: Array, row: Int, last: Int) -> Grid:
    """A row past the last has the last one's, and a code under 0 has line 0."""
    return below(lines, where((code := integer_at(codes, smaller(row, last))) < 0, code * 0, code))


@macro
def _subtract_lines(columns: Grid, lines: Grid, codes: Array, first: Int, last: Int) -> None:
    for t in steps(lines.size, LANES):
        for row in range(LANES):
            prefetch(_line_of(lines, codes, first + (row + _AHEAD), last).address + t * 8)
        square = transposed([spans(_line_of(lines, codes, first + row, last))[0, t] for row in range(LANES)])
        for j, vector in enumerate(square):
            spans(columns)[t + j, first] -= vector


@macro
def _add_to_lines(lines: Grid, columns: Grid, codes: Array, first: Int, last: Int) -> None:
    for t in steps(lines.size, LANES):
        for row, vector in enumerate(transposed([spans(columns)[t + j, first] for j in range(LANES)])):
            prefetch(_line_of(lines, codes, first + (row + _AHEAD), last).address + t * 8)
            spans(_line_of(lines, codes, first + row, last))[0, t] += vector


@kernel
def take_out_levels(columns: Floats2D, weights: Floats, levels: Ints, lines: Floats2D) -> None:
    """Subtract from each row its level's line, which is in whole spans. A level under 0 voids the row."""
    for r in range(0, len(levels), LANES):
        _subtract_lines(floats(columns), floats(lines), levels, r, len(levels) - 1)
    for r in range(len(levels)):
        if integer_at(levels, r) < 0:
            floats(weights)[0, r] = 0.0


@kernel
def score_rows(columns: Floats2D, weights: Floats, sums: Floats2D) -> None:
    """The rows of `columns`, in whole spans, are k columns u, the residual e, and one that is NaN where a value is
    missing. They become the scores w·u·e, e, and the sum of u². A row that does not count gets 0 throughout.

    `sums` gains, for each of u and e, the weighted sums of its square and of its product with e.
    """
    values, w, k = spans(floats(columns)), spans(floats(weights)), len(columns) - 2
    for start in range(0, len(weights), _STRETCH):
        stop = min(start + _STRETCH, len(weights))
        for r in range(start, stop, LANES):
            w[0, r] = weight = where(values[k + 1, r] <= values[k + 1, r], w[0, r], 0.0)
            values[k, r], values[k + 1, r] = where(weight > 0.0, values[k, r], 0.0), 0.0
        for j in range(k + 1):
            squares = products = splat(0.0)
            for r in range(start, stop, LANES):
                column = where(w[0, r] > 0.0, values[j, r], 0.0)
                weighted = column * w[0, r]
                score = weighted * values[k, r]
                squares, products = fma(weighted, column, squares), products + score
                if j < k:
                    values[j, r], values[k + 1, r] = score, fma(column, column, values[k + 1, r])
            sums[0, j] += lane_sum(squares)
            sums[1, j] += lane_sum(products)


@kernel
def add_by_code(lines: Floats2D, codes: Ints, columns: Floats2D) -> None:
    """Add each row's first columns to its code's line, which is in whole spans."""
    for r in range(0, len(codes), LANES):
        _add_to_lines(floats(lines), floats(columns), codes, r, len(codes) - 1)


@kernel
def stays_within(owners: Ints, levels: Ints, cells: Ints, clusters: Ints, counted: Int8s) -> bool:
    """Whether each level's rows that count have just one cluster, which is noted in `owners`. A row has its cell's."""
    for r in range(len(levels)):
        if counted[r]:
            if owners[levels[r]] >= 0 and owners[levels[r]] != clusters[cells[r]]:
                return False
            owners[levels[r]] = clusters[cells[r]]
    return True


@kernel
def add_products(total: Floats2D, columns: Floats2D, count: int) -> None:
    """Add to the upper triangle the products of the first `count` rows of `columns`, which are in whole spans.

    BLAS would start threads of its own beside ours, and on busy cores is then fifty times slower.
    """
    values, last = spans(floats(columns)), count - 1
    for start in range(0, columns.shape[1], _STRETCH):
        for i in range(0, count, 2):
            for j in range(i, count, 3):
                i1, j1, j2 = min(i + 1, last), min(j + 1, last), min(j + 2, last)
                a0 = a1 = a2 = b0 = b1 = b2 = splat(0.0)
                for r in range(start, min(start + _STRETCH, columns.shape[1]), LANES):
                    a, b, x0, x1, x2 = values[i, r], values[i1, r], values[j, r], values[j1, r], values[j2, r]
                    a0, a1, a2 = fma(a, x0, a0), fma(a, x1, a1), fma(a, x2, a2)
                    b0, b1, b2 = fma(b, x0, b0), fma(b, x1, b1), fma(b, x2, b2)
                for n, (upper, lower) in enumerate(((a0, b0), (a1, b1), (a2, b2))):
                    total[i, j + n] += lane_sum(upper)
                    total[i + 1, j + n] += lane_sum(lower)


@kernel
def sum_windows(sums: Floats2D, columns: Floats2D, length: int, window: int) -> None:
    """Each place of `sums` gets the total of the `window` values that end there, of the first `length`."""
    out, values = floats(sums), floats(columns)
    for j in range(len(sums)):
        total = 0.0
        for r in range(length + window - 1):
            total += (values[j, r] if r < length else 0.0) - (values[j, r - window] if r >= window else 0.0)
            out[j, r] = total
        for r in range(length + window - 1, sums.shape[1]):
            out[j, r] = 0.0
