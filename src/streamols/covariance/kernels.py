"""Scores, the products w·u·e of a row's weight, a column and its residual, and their sums by cluster and over lags.

A piece of a batch is held transposed, with one column of the data in each row of the array. Its length is padded to
a multiple of LANES, written `padded` below. A table by level or cluster has rows of such a length too.
"""

from ..compiler.double_double import high, rounded
from ..compiler.grids import (
    Grid,
    below,
    floats,
    integer_at,
    matrix,
    paired,
    prefetch,
    scratch,
    size_of,
    spans,
)
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Int8s, Ints, kernel
from ..compiler.macros import Array, macro
from ..compiler.vectors import Int, fma, lane_sum, smaller, splat, steps, transposed, where
from ..core.lanes import unpack

UNSEEN, SEVERAL = -1, -2  # in place of the one cluster in which a column is nonzero
_AHEAD = 24  # how many rows ahead a table's row is prefetched
_STRETCH = 512  # rows that stay in the cache from one column to the next


def _table_rows(table: Grid, codes: Array, first: Int, last: Int) -> list[Grid]:
    """table[codes[r]] for the LANES rows from `first`. A row past `last` counts as that, and a negative code as 0."""
    found = (integer_at(codes, smaller(first + row, last)) for row in range(LANES))
    return [below(table, where(code < 0, code * 0, code)) for code in found]


@macro
def _subtract_table(columns: Grid, table: Grid, codes: Array, first: Int, last: Int) -> None:
    """columns[:, r] −= table[codes[r]] for the LANES rows from `first`."""
    rows, later = _table_rows(table, codes, first, last), _table_rows(table, codes, first + _AHEAD, last)
    for t in steps(table.size, LANES):
        for j, vector in enumerate(transposed([spans(row)[0, t] for row in rows])):
            prefetch(later[j].address + t * 8)
            spans(columns)[t + j, first] -= vector


@macro
def _add_to_table(table: Grid, columns: Grid, codes: Array, first: Int, last: Int) -> None:
    """table[codes[r]] += columns[:, r] for the LANES rows from `first`."""
    rows, later = _table_rows(table, codes, first, last), _table_rows(table, codes, first + _AHEAD, last)
    for t in steps(table.size, LANES):
        for j, vector in enumerate(transposed([spans(columns)[t + j, first] for j in range(LANES)])):
            prefetch(later[j].address + t * 8)
            spans(rows[j])[0, t] += vector


@kernel
def demean(columns: Floats2D, weights: Floats, levels: Ints, effects: Floats2D) -> None:
    """columns[:, r] −= effects[levels[r]]. A row whose level is negative gets a weight of 0.

    columns: (at least width, padded). weights: (padded,). levels: (rows,). effects: (levels, width).
    """
    for r in range(0, len(levels), LANES):
        _subtract_table(floats(columns), floats(effects), levels, r, len(levels) - 1)
    for r in range(len(levels)):
        if integer_at(levels, r) < 0:
            floats(weights)[0, r] = 0.0


@kernel
def score_rows(scores: Floats2D, columns: Floats2D, weights: Floats, checks: Floats2D) -> None:
    """scores[j] = w·u[j]·e. A row with a missing value gets a weight of 0, and with that scores and e of 0.

    scores: (k, padded), which may be the first k rows of `columns`. weights: (padded,).
    columns: (k + 2, padded): the columns u, the residual e, and a row that is NaN where a value is missing and e is
    not NaN. That row is overwritten with Σⱼ u[j]².
    checks: (2, k + 1). For each v of u and e, it gains Σ w·v² and Σ w·v·e.
    """
    out, values, w, k = spans(floats(scores)), spans(floats(columns)), spans(floats(weights)), len(scores)
    for start in range(0, len(weights), _STRETCH):
        stop = min(start + _STRETCH, len(weights))
        for r in range(start, stop, LANES):
            total = values[k, r] + values[k + 1, r]
            w[0, r] = weight = where(total <= total, w[0, r], 0.0)
            values[k, r], values[k + 1, r] = where(weight > 0.0, values[k, r], 0.0), 0.0
        for j in range(k + 1):
            squares = products = splat(0.0)
            for r in range(start, stop, LANES):
                column = where(w[0, r] > 0.0, values[j, r], 0.0)
                weighted = column * w[0, r]
                score = weighted * values[k, r]
                squares, products = fma(weighted, column, squares), products + score
                if j < k:
                    out[j, r], values[k + 1, r] = score, fma(column, column, values[k + 1, r])
            checks[0, j] += lane_sum(squares)
            checks[1, j] += lane_sum(products)


@kernel
def square_combinations(squares: Floats2D, mixing: Floats2D, columns: Floats2D, weights: Floats) -> None:
    """squares = weights · (mixing @ columns)², and 0 where the weight is.

    squares: (m, padded). mixing: (m, k). columns: (k, padded). weights: (padded,).
    """
    out, values, w = spans(floats(squares)), spans(floats(columns)), spans(floats(weights))
    shares, last = floats(mixing), len(mixing) - 1
    for r in range(0, len(weights), 2 * LANES):
        s = min(r + LANES, len(weights) - LANES)
        for j in range(0, len(mixing), 4):  # eight sums at once, so that none waits on its last multiply-add
            j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0)
            for i in range(len(columns)):
                a, b = values[i, r], values[i, s]
                m0 = splat(shares[j, i])
                m1 = splat(shares[j1, i])
                m2 = splat(shares[j2, i])
                m3 = splat(shares[j3, i])
                a0, a1, a2, a3 = fma(m0, a, a0), fma(m1, a, a1), fma(m2, a, a2), fma(m3, a, a3)
                b0, b1, b2, b3 = fma(m0, b, b0), fma(m1, b, b1), fma(m2, b, b2), fma(m3, b, b3)
            for place, a, b in (j, a0, b0), (j1, a1, b1), (j2, a2, b2), (j3, a3, b3):
                out[place, r] = where(w[0, r] > 0.0, w[0, r] * a * a, 0.0)
                out[place, s] = where(w[0, s] > 0.0, w[0, s] * b * b, 0.0)


@kernel
def add_columns_by_code(totals: Floats2D, codes: Ints, columns: Floats2D) -> None:
    """totals[codes[r]] += columns[:width, r].

    totals: (clusters, width). codes: (rows,). columns: (at least width, padded).
    """
    for r in range(0, len(codes), LANES):
        _add_to_table(floats(totals), floats(columns), codes, r, len(codes) - 1)


@kernel
def add_products_by_code(
    totals: Floats2D, codes: Ints, columns: Floats2D, weights: Floats, row: Floats
) -> None:
    """totals[codes[r]] is a matrix (1 + k, width). Its first cell gains w, and the rows after the first gain the
    upper triangle of w·v·v', for v = columns[:, r].

    codes: (rows,). columns: (k, padded). weights: (padded,). row: (width,) zeros, for a padded width of at least k.
    """
    out, values = spans(floats(totals)), spans(floats(row))
    for r in range(len(codes)):
        if weights[r] > 0.0:
            totals[codes[r], 0] += weights[r]
            for i in range(len(columns)):
                row[i] = columns[i, r]
            for i in range(len(columns)):
                code, start, weighted = integer_at(codes, r), (1 + i) * len(row), splat(weights[r] * row[i])
                for j in range(i & -LANES, len(row), LANES):
                    out[code, start + j] = fma(weighted, values[0, j], out[code, start + j])


@kernel
def add_rows_by_code(totals: Floats2D, codes: Ints, rows: Floats2D) -> None:
    """totals[codes[r]] += rows[r, :width].

    totals: (clusters, width). codes: (count,). rows: (count, at least width).
    """
    for r in range(len(codes)):
        for j in range(totals.shape[1]):
            totals[codes[r], j] += rows[r, j]


@kernel
def is_nested(cluster_of_level: Ints, level: Ints, cluster: Ints, is_counted: Int8s) -> bool:
    """Whether every level of an effect lies within one cluster.

    level, cluster, is_counted: (rows,). cluster_of_level: (levels,), UNSEEN at first; filled in here, as far as
    the first level that is in SEVERAL.
    """
    for r in range(len(level)):
        if is_counted[r]:
            if cluster_of_level[level[r]] != UNSEEN and cluster_of_level[level[r]] != cluster[r]:
                cluster_of_level[level[r]] = SEVERAL
                return False
            cluster_of_level[level[r]] = cluster[r]
    return True


@kernel
def find_homes(homes: Ints, cluster: Ints, weights: Floats, values: Floats, starts: Ints, step: int) -> None:
    """Note the one cluster in which each column is nonzero. Column j has values[starts[j] + r·step] in row r.

    homes, starts: (columns,); a home is UNSEEN at first, and ends as SEVERAL. cluster, weights: (rows,).
    """
    for j in range(len(homes)):
        for r in range(len(cluster)):
            if homes[j] == SEVERAL:
                break
            if weights[r] > 0.0 and values[starts[j] + r * step] != 0.0 and homes[j] != cluster[r]:
                homes[j] = cluster[r] if homes[j] == UNSEEN else SEVERAL


@kernel
def add_products(total: Floats2D, columns: Floats2D, count: int) -> None:
    """total += columns @ columns.T, in the upper triangle. total: (count + 1, count + 2). columns: (count, padded).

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
    """sums[:, r] = columns[:, r − window + 1] + ... + columns[:, r], with zeros outside the first `length`.

    sums: (k, at least length + window − 1). columns: (k, at least length).
    """
    out, values = floats(sums), floats(columns)
    for j in range(len(sums)):
        total = 0.0
        for r in range(length + window - 1):
            total += (values[j, r] if r < length else 0.0) - (values[j, r - window] if r >= window else 0.0)
            out[j, r] = total
        for r in range(length + window - 1, sums.shape[1]):
            out[j, r] = 0.0


@kernel
def score_groups(scores: Floats2D, cells: Floats2D, mixing: Floats3D, work: Floats3D) -> None:
    """scores[g, j] = Σ w·u[j]·e over the rows of group g, from its state and in double-double.

    scores: (groups, at least k). cells: (groups, cells of a state). work: room for one state.
    mixing: (k + 1, 2, size): the pairs that make the columns u, and last the residual e, from (1, x, y).
    """
    state, shares = matrix(work), paired(floats(mixing))
    products, size, residual = scratch(state), size_of(state), len(mixing) - 1
    for group in range(len(cells)):
        unpack(state, floats(cells), group)
        mean = shares[residual, 0]
        for j in range(1, size):
            mean += shares[residual, j] * state[0, j]
        products[0, 0] = total = mean * state[0, 0]
        for i in range(1, size):
            product = total * state[0, i]
            for j in range(1, size):
                product += shares[residual, j] * state[min(i, j), max(i, j)]
            products[0, i] = product
        for p in range(residual):
            score = shares[p, 0] * total
            for j in range(1, size):
                if high(shares[p, j]) != 0.0:
                    score += shares[p, j] * products[0, j]
            scores[group, p] = rounded(score)
