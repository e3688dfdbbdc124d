"""Kernels for fixed effects: each level's sums, the tables of pairs of levels, and products with those tables.

`totals` are (levels, 2, width) double-doubles: each level's sums of w·(1, x, y), and then its count of rows.

A table of pairs is a sparse matrix T in compressed rows: its rows are the left effect's levels, and its columns the
right one's. Left level a has the pairs from `starts[a]` to `starts[a + 1]`. starts: (left levels + 1,). partners:
(pairs,), the right levels. sums: (pairs, 1), the count of rows; or, where the rows have weights, (pairs, 3), with the
two parts of the total weight after that. Every width is padded to whole vectors.
"""

from typing import Any

import numpy as np

from ..compiler.double_double import DoubleDouble, exact_product, high, low, pair
from ..compiler.grids import Grid, floats, integer_at, paired, prefetch, size_of, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Int32s, Int32s2D, Ints, Ints2D, helper, kernel
from ..compiler.macros import macro
from ..compiler.vectors import Int, fma, smaller, splat, where
from ..core.scatter import AHEAD, SETTLING, fetch_line, scatter_rows, settle, settling_row
from ..data.blocks import BLOCK, load_block, screen

ROWS, HIGH, LOW = range(3)  # of a pair's sums
_LISTED = BLOCK + SETTLING + AHEAD
_STRETCH = 256  # levels whose products are summed apart, so that rounding errors do not pile up


@kernel
def scatter_levels(
    recent_totals: Floats3D,
    settled_totals: Floats3D,
    work: Floats3D,
    size: int,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    codes: Int32s2D,
    first: int,
    bounds: Ints,
) -> None:
    """Add a piece of a batch to its levels' totals. Row r has level `bounds[e] + codes[e, first + r]` of effect e.

    recent_totals, settled_totals: (levels, 2, width); rows go to the first, which is folded into the second now and
    then. table: the addresses of the piece's `length` rows. size: the columns of (1, x, y). codes: (effects, rows).
    bounds: (effects + 1,). work, memory: scratch.
    """
    block, terms, weights = floats(memory), spans(paired(floats(work))), size if len(table) == size else 0
    recent, settled = paired(floats(recent_totals)), paired(floats(settled_totals))
    kept, missing = np.empty(BLOCK, np.int64), np.zeros(len(table) + 1, np.int64)
    levels, settling = np.zeros(len(codes) * _LISTED, np.int64), np.zeros(len(codes), np.int64)
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        for e in range(len(codes)):  # what pads the last span is 0, and so may go to any level
            listed, given, bound = levels[e * _LISTED :], codes[e, first + start :], bounds[e]
            for r in range(min(_LISTED, len(given))):  # past the block too, for the prefetches
                listed[r] = bound + given[r]
            for r in range(rows if rows < loaded else 0):
                listed[r] = listed[kept[r]]
        for r in range(0, rows, LANES):
            terms[0, 0] = weight = spans(block)[weights, r]
            for j in range(1, size):
                terms[j, 0] = exact_product(spans(block)[j, r], weight)
            terms[size, 0] = spans(block)[0, r]
            for e in range(len(codes)):
                scatter_rows(recent, levels, e * _LISTED + r, terms)
                if r % SETTLING == 0:
                    settle(settled, recent, settling[e])
                    settling[e] = integer_at(levels, e * _LISTED + r + settling_row(start + r))
                    fetch_line(settled, settling[e])


@kernel
def count_pairs(counts: Ints, levels: Int32s) -> None:
    """counts[levels[i]] += 1. counts: (levels,). levels: (entries,)."""
    for level in levels:
        counts[np.uint32(level)] += 1


@kernel
def place_pairs(
    partners: Int32s, sums: Floats2D, cursors: Ints, left: Int32s, right: Int32s, given: Floats2D
) -> None:
    """Copy entries to a table in order of their left level: the last pass of a counting sort.

    left, right: (entries,). given: (entries, 0, 1 or 3); an entry with no sums is one row, and one with no weight has
    its count. cursors: (left levels,), the next free place of each.
    """
    for r in range(len(left)):
        prefetch(partners.ctypes.data + 4 * cursors[np.uint32(left[min(r + 16, len(left) - 1)])])
        at = np.uint64(cursors[np.uint32(left[r])])
        cursors[np.uint32(left[r])] += 1
        partners[at] = right[r]
        if sums.shape[1]:
            sums[at, ROWS] = rows = given[r, ROWS] if given.shape[1] else 1.0
            if sums.shape[1] > 1:
                sums[at, HIGH] = given[r, HIGH] if given.shape[1] > 1 else rows
                sums[at, LOW] = given[r, LOW] if given.shape[1] > 1 else 0.0


@kernel
def join_pairs(starts: Ints, partners: Int32s, totals: Floats2D, sums: Floats2D, seen: Ints) -> int:
    """Add up the entries of a table that are the same pair, in place, and return the number of pairs.

    totals: (entries, 1 or 3), for the result; it may be `sums`. seen: (right levels,), filled with -1.
    """
    used = begin = 0
    for level in range(len(starts) - 1):
        first, end = used, starts[level + 1]
        for p in range(begin, end):
            partner = np.uint32(partners[np.uint64(p)])
            rows, at = floats(sums)[p, ROWS] if sums.shape[1] else 1.0, seen[partner]
            if at < first:
                partners[np.uint64(used)], seen[partner], floats(totals)[used, ROWS] = partner, used, rows
                if sums.shape[1] > 1:
                    totals[used, HIGH], totals[used, LOW] = sums[p, HIGH], sums[p, LOW]
                used += 1
            else:
                floats(totals)[at, ROWS] += rows
                if sums.shape[1] > 1:
                    weight = pair(totals[at, HIGH], totals[at, LOW]) + pair(sums[p, HIGH], sums[p, LOW])
                    totals[at, HIGH], totals[at, LOW] = high(weight), low(weight)
        starts[level + 1], begin = used, end
    return used


@kernel
def sum_partners(of_left: Ints, of_right: Ints, starts: Ints, partners: Int32s, sums: Floats2D) -> None:
    """For each level of two effects, add up the other effect's codes over its rows. With one row, that is its level.

    of_left: (left levels,). of_right: (right levels,).
    """
    for level in range(len(starts) - 1):
        for p in range(starts[level], starts[level + 1]):
            rows = np.int64(sums[p, ROWS])
            of_left[level] += rows * partners[p]
            of_right[partners[p]] += rows * level


@helper
def _is_singleton(totals: Floats3D, level: int, size: int, most: float) -> bool:
    return totals[level, 0, size] == 1.0 and totals[level, 0, 0] <= most


@kernel
def peel_singletons(
    totals: Floats3D, taken: Floats3D, codes: Int32s2D, others: Ints2D, bounds: Ints, size: int, most: float
) -> int:
    """Take each row that is the only one of some level out of the totals, until there is none.

    others: (effects, levels), from `sum_partners`. Each such row's totals go to `taken`, (levels, 2, width), and its
    levels to `codes`, (effects, levels). A row that weighs over `most` stays. Returns the number taken, or -1 if the
    sums are not those of any rows.
    """
    sums, out, count = spans(paired(floats(totals))), spans(paired(floats(taken))), 0
    waiting, top = np.empty(len(totals), np.int64), 0
    for level in range(len(totals)):
        waiting[top] = level
        top += _is_singleton(totals, level, size, most)
    while top:
        top -= 1
        level = waiting[top]
        if totals[level, 0, size] != 1.0:
            continue
        for t in range(0, totals.shape[2], LANES):
            out[count, t] = sums[level, t]
        for e in range(len(codes)):
            code = level - bounds[e] if bounds[e] <= level < bounds[e + 1] else others[e, level]
            if not 0 <= code < bounds[e + 1] - bounds[e] or totals[bounds[e] + code, 0, size] < 1.0:
                return -1
            codes[e, count] = code
        for e in range(len(codes)):
            other = bounds[e] + codes[e, count]
            is_emptied = totals[other, 0, size] == 1.0
            for t in range(0, totals.shape[2], LANES):
                sums[other, t] = (sums[other, t] - out[count, t]) * (0.0 if is_emptied else 1.0)
            for f in range(len(codes)):
                others[f, other] -= codes[f, count]
            if _is_singleton(totals, other, size, most):
                waiting[top] = other
                top += 1
        count += 1
    return count


@helper
def _root(parents: Ints, partner: int) -> int:
    level = np.int64(partner)
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return int(level)


@kernel
def connect_partners(parents: Ints, starts: Ints, partners: Int32s, apart: int) -> None:
    """Union-find: give one parent to the right levels that a chain of pairs joins.

    parents: (right levels,), at first 0, 1, 2, ... apart: how many of those have rows.
    """
    for level in range(len(starts) - 1):
        for p in range(starts[level] + 1, starts[level + 1]):
            first, second = _root(parents, partners[p - 1]), _root(parents, partners[p])
            if first != second:
                parents[max(first, second)] = min(first, second)
                apart -= 1
        if apart <= 1:
            break
    for level in range(len(parents)):
        parents[level] = parents[parents[level]]


@macro
def _add_weighted(total: Any, value: Any, sums: Grid, p: Int) -> Any:
    """total + value times the weight of pair p, in the precision of `value`."""
    weight = sums[p, smaller(sums.size - 1, HIGH)]
    if not isinstance(value, DoubleDouble):
        return fma(weight, value, total)
    return total + value * pair(weight, where(sums.size < LOW, 0.0, sums[p, sums.size - 1]))


@helper
def _multiply(
    out: Grid, starts: Ints, partners: Int32s, sums: Floats2D, values: Grid, transposed: bool
) -> None:
    total, given, weights = spans(out), spans(values), floats(sums)
    for t in range(0, size_of(out), LANES):
        for level in range(len(starts) - 1):
            begin, end = integer_at(starts, level), integer_at(starts, level + 1)
            if transposed:
                row = given[level, t]
                for p in range(begin, end):
                    partner = np.int64(partners[np.uint64(p)])
                    total[partner, t] = _add_weighted(total[partner, t], row, weights, p)
            else:
                row = total[level, t]
                for p in range(begin, end):
                    row = _add_weighted(row, given[np.int64(partners[np.uint64(p)]), t], weights, p)
                total[level, t] = row


@kernel
def multiply(
    out: Floats2D, starts: Ints, partners: Int32s, sums: Floats2D, values: Floats2D, transposed: bool
) -> None:
    """out += T · values, or T' · values, where T holds the pairs' weights.

    out: (left levels, width). values: (right levels, width). If `transposed`, the other way round.
    """
    _multiply(floats(out), starts, partners, sums, floats(values), transposed)


@kernel
def multiply_exactly(
    out: Floats3D, starts: Ints, partners: Int32s, sums: Floats2D, values: Floats3D, transposed: bool
) -> None:
    """`multiply` in double-double. out, values: (levels, 2, width)."""
    _multiply(paired(floats(out)), starts, partners, sums, paired(floats(values)), transposed)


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


@kernel
def factor_graph(starts: Ints, partners: Int32s, sums: Floats2D, turns: Ints, masses: Floats) -> Any:
    """An approximate Cholesky factor of the Laplacian that a table of pairs makes among its right levels.

    The left levels are eliminated, and then each right level in its turn. That joins all a vertex's neighbours to one
    another. In place of that clique goes a random tree that equals it on average (Gao, Kyng and Spielman, 2023), so the
    graph never gains edges. Nothing is subtracted, so a light edge between heavy parts keeps its digits.

    turns: (right levels,). masses: (right levels,), their weights by turn. Returns the factor in compressed rows by
    turn: where each vertex's neighbours start, those neighbours, their shares, and the inverse pivots.
    """
    count, room, column = len(turns), len(partners) + 1, min(sums.shape[1] - 1, HIGH)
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
            past = np.searchsorted(totals[i + 1 : degree - 1], totals[i] + chance * heavier, "right")
            lighter, other = neighbours[i], neighbours[i + 1 + past]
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
