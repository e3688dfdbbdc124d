"""The kernels of the solve for fixed effects: products with a table of pairs, and a preconditioner made from one.

`kernels.incidence` describes the arrays `starts`, `partners` and `sums` of such a table T, whose rows are the left
effect's levels and whose columns are the right one's. Every width is padded to whole vectors.
"""

from typing import Any

import numpy as np

from ..compiler.grids import floats, integer_at, paired, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Int32s, Ints, helper, inlined, kernel
from ..compiler.pairs import high, pair, rounded, running_sum
from ..compiler.vectors import fma, lane, splat
from .incidence import HIGH, LOW, ROWS

_STRETCH = 256  # levels whose products are summed apart, so that rounding errors do not pile up


@kernel
def multiply(
    out: Floats2D,
    starts: Ints,
    partners: Int32s,
    sums: Floats2D,
    column: int,
    values: Floats2D,
    transposed: bool,
) -> None:
    """out += T · values, or T' · values, where T holds that `column` of the sums.

    out: (left levels, width). values: (right levels, width). If `transposed`, the other way round.
    """
    total, given, shares = spans(floats(out)), spans(floats(values)), floats(sums)
    for t in range(0, out.shape[1], LANES):
        for level in range(len(starts) - 1):
            begin, end = integer_at(starts, level), integer_at(starts, level + 1)
            if transposed:
                row = given[level, t]
                for p in range(begin, end):
                    partner = np.int64(partners[np.uint64(p)])
                    total[partner, t] = fma(shares[p, column], row, total[partner, t])
            else:
                row = total[level, t]
                for p in range(begin, end):
                    row = fma(shares[p, column], given[np.int64(partners[np.uint64(p)]), t], row)
                total[level, t] = row


@inlined
def _weighted(value: Any, sums: Floats2D, p: int) -> Any:
    shares = floats(sums)
    return value * pair(shares[p, HIGH], shares[p, LOW]) if sums.shape[1] > 1 else value * shares[p, ROWS]


@kernel
def multiply_exactly(
    out: Floats3D, starts: Ints, partners: Int32s, sums: Floats2D, values: Floats3D, transposed: bool
) -> None:
    """`multiply` by the pairs' weights, in double-double. out, values: (levels, 2, width)."""
    total, given = spans(paired(floats(out))), spans(paired(floats(values)))
    for t in range(0, out.shape[2], LANES):
        for level in range(len(starts) - 1):
            begin, end = integer_at(starts, level), integer_at(starts, level + 1)
            if transposed:
                row = given[level, t]
                for p in range(begin, end):
                    total[np.int64(partners[np.uint64(p)]), t] += _weighted(row, sums, p)
            else:
                row = total[level, t]
                for p in range(begin, end):
                    row += _weighted(given[np.int64(partners[np.uint64(p)]), t], sums, p)
                total[level, t] = row


@kernel
def remainders(sums: Floats3D, means: Floats3D, totals: Floats3D, origin: Floats3D) -> None:
    """sums = totals − weight · origin − sums, and means = sums / weight; both are 0 for a level of no weight.

    sums, means, totals: (levels, 2, width); the weight is the totals' first column. origin: (1 or levels, 2, width).
    """
    left, shares, given = spans(paired(floats(sums))), spans(paired(floats(means))), paired(floats(totals))
    for level in range(len(totals)):
        weight, at = given[level, 0], level if len(origin) > 1 else 0
        has_rows = 1.0 if high(weight) > 0.0 else 0.0
        inverse = has_rows / (weight + (1.0 - has_rows))
        for t in range(0, totals.shape[2], LANES):
            rest = spans(given)[level, t] - spans(paired(floats(origin)))[at, t] * weight - left[level, t]
            left[level, t], shares[level, t] = rest * has_rows, rest * inverse


@kernel
def add_cross_products(gram: Floats3D, left: Floats3D, right: Floats3D) -> None:
    """gram += left' · right, on and above the diagonal. gram: (size, 2, width). left, right: (levels, 2, width)."""
    total, first, second = spans(paired(floats(gram))), paired(floats(left)), spans(paired(floats(right)))
    for start in range(0, len(left), _STRETCH):
        for i in range(1, len(gram)):
            for t in range(i & -LANES, gram.shape[2], LANES):
                even = odd = pair(splat(0.0), splat(0.0))  # two sums, since one would wait on each addition
                for level in range(start, min(start + _STRETCH, len(left))):
                    even, odd = odd, even + first[level, i] * second[level, t]
                total[i, t] += even + odd


@kernel
def mix_columns(out: Floats2D, values: Floats3D, mixing: Floats3D) -> None:
    """out = values · mixing, rounded once.

    out: (levels, combinations). values: (levels, 2, width). mixing: (columns, 2, combinations, padded).
    """
    given, shares = paired(floats(values)), spans(paired(floats(mixing)))
    for level in range(len(values)):
        for t in range(0, out.shape[1], LANES):
            total = given[level, 0] * shares[0, t]
            for j in range(1, len(mixing)):
                total = running_sum(total, given[level, j] * shares[j, t])
            for j in range(min(LANES, out.shape[1] - t)):
                floats(out)[level, t + j] = lane(rounded(total), j)


# A pivot is raised by this share of the weight that has flowed into it, under which float64 sees only rounding.
_DAMPING = 1e-13


@helper
def _sort(neighbours: Ints, pulls: Floats, count: int) -> None:
    """Shell's sort of the first `count` neighbours by their pulls, lightest first."""
    gap = count
    while gap > 1:
        gap = gap // 3 + 1
        for i in range(gap, count):
            vertex, j = neighbours[i], i
            while j >= gap and pulls[neighbours[j - gap]] > pulls[vertex]:
                neighbours[j] = neighbours[j - gap]
                j -= gap
            neighbours[j] = vertex


@helper
def _first_past(totals: Floats, low: int, high: int, value: float) -> int:
    """Binary search: the first place from low to high whose total is past the value."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if totals[middle] > value else (middle + 1, high)
    return low


@kernel
def factor_graph(
    starts: Ints, partners: Int32s, sums: Floats2D, column: int, turns: Ints, masses: Floats
) -> Any:
    """An approximate Cholesky factor of the Laplacian that a table of pairs makes among its right levels.

    The left levels are eliminated, and then each right level in its turn. That joins all a vertex's neighbours to one
    another. In place of that clique goes a random tree that equals it on average (Gao, Kyng and Spielman, 2023), so the
    graph never gains edges. Nothing is subtracted, so a light edge between heavy parts keeps its digits.

    turns: (right levels,). masses: (right levels,), their weights by turn. Returns the factor in compressed rows by
    turn: where each vertex's neighbours start, those neighbours, their shares, and the inverse pivots.
    """
    count, room = len(turns), len(partners) + 1
    # Each edge is in the list of the end that goes first, or in the list of free ones.
    heads, nexts, ends = np.full(count, -1), np.arange(1, room + 1), np.empty(room, np.int32)
    weights, free, random = np.empty(room), 0, 1
    neighbours, pulls, totals = np.empty(count, np.int64), np.zeros(count), np.empty(count)
    bounds, inverses, used = np.zeros(count + 1, np.int64), np.zeros(count), 0
    later, shares = np.empty(2 * count, np.int32), np.empty(2 * count)
    for vertex in range(1 - len(starts), count):
        degree = 0
        for p in range(starts[vertex - 1], starts[vertex]) if vertex < 0 else range(0, 0):
            if sums[p, column] > 0.0:
                neighbours[degree], pulls[turns[partners[p]]] = turns[partners[p]], sums[p, column]
                degree += 1
        while vertex >= 0 and heads[vertex] >= 0:
            edge = heads[vertex]
            if not pulls[ends[edge]]:
                neighbours[degree] = ends[edge]
                degree += 1
            pulls[ends[edge]] += weights[edge]
            heads[vertex], nexts[edge], free = nexts[edge], free, edge
        _sort(neighbours, pulls, degree)
        pivot = 0.0
        for i in range(degree):
            totals[i] = pivot = pivot + pulls[neighbours[i]]
        if vertex >= 0:
            if used + degree > len(later):
                later, shares = np.concatenate((later, later)), np.concatenate((shares, shares))
            for i in range(degree):
                later[used], shares[used] = neighbours[i], pulls[neighbours[i]] / pivot
                masses[neighbours[i]] += shares[used] * masses[vertex]
                used += 1
            bounds[vertex + 1] = used
            inverses[vertex] = 1.0 / (pivot + _DAMPING * masses[vertex]) if degree else 0.0
        for i in range(degree - 1):
            random = random * 6364136223846793005 + 1442695040888963407
            heavier, chance = pivot - totals[i], ((random >> 11) & (2**53 - 1)) / 2.0**53
            lighter = neighbours[i]
            other = neighbours[_first_past(totals, i + 1, degree - 1, totals[i] + chance * heavier)]
            edge, first = free, min(lighter, other)
            ends[edge], weights[edge] = max(lighter, other), pulls[lighter] * (heavier / pivot)
            if weights[edge] > 0.0:
                free, nexts[edge], heads[first] = nexts[edge], heads[first], edge
        for i in range(degree):
            pulls[neighbours[i]] = 0.0
    return bounds, later, shares, inverses


@kernel
def solve_graph(vectors: Floats2D, bounds: Ints, later: Int32s, shares: Floats, inverses: Floats) -> None:
    """Apply the inverse of `factor_graph`'s factor, in place. vectors: (right levels, width), by turn."""
    values = spans(floats(vectors))
    for t in range(0, vectors.shape[1], LANES):
        for vertex in range(len(vectors)):
            for p in range(bounds[vertex], bounds[vertex + 1]):
                values[np.int64(later[p]), t] += shares[p] * values[vertex, t]
        for vertex in range(len(vectors) - 1, -1, -1):
            total = inverses[vertex] * values[vertex, t]
            for p in range(bounds[vertex], bounds[vertex + 1]):
                total += shares[p] * values[np.int64(later[p]), t]
            values[vertex, t] = total
