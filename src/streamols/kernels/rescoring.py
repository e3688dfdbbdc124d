"""Each row's score in a second pass, and the sums of scores by cluster and over neighbouring rows."""

from ..compiler.grids import address_of, below, floats, integer_at, prefetch, spans
from ..compiler.jit import LANES, Floats, Floats2D, Int8s, Ints, Ints2D, kernel
from ..compiler.vectors import fma, lane_sum, splat, where

_AHEAD = 16  # rows whose lines are fetched before they are needed
_STRETCH = 512  # rows that stay in the cache from one column to the next


@kernel
def take_out_levels(
    columns: Floats2D, weights: Floats, levels: Ints2D, first: int, length: int, lines: Floats2D
) -> None:
    """Subtract from each row the lines of its levels, which are listed from `first` on. A level under 0 voids it."""
    values, table = floats(columns), floats(lines)
    for effect in range(len(levels)):
        own = levels[effect, first:]
        for r in range(length):
            prefetch(address_of(below(table, integer_at(own, min(r + _AHEAD, length - 1)))))
            level = integer_at(own, r)
            if level < 0:
                weights[r] = 0.0
            else:
                for j in range(lines.shape[1]):
                    values[j, r] -= table[level, j]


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
def add_by_code(lines: Floats2D, codes: Ints, columns: Floats2D, weights: Floats) -> None:
    """Add each row's weight to the first place of its code's line, and its first columns to the others."""
    table, values = floats(lines), floats(columns)
    for r in range(len(codes)):
        prefetch(address_of(below(table, integer_at(codes, min(r + _AHEAD, len(codes) - 1)))))
        line = below(table, integer_at(codes, r))
        line[0, 0] += weights[r]
        for j in range(1, lines.shape[1]):
            line[0, j] += values[j - 1, r]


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
