"""An approximate Cholesky factor of the graph that a table of pairs makes among the partners.

Eliminating a vertex joins all its neighbours to one another. In place of that clique goes a random tree that equals it
on average (Gao, Kyng and Spielman, 2023), so the graph never gains edges. Nothing is subtracted, so a light edge
between heavy parts keeps its digits.
"""

from typing import Any

import numpy as np

from ..compiler.grids import floats, spans
from ..compiler.jit import LANES, Floats, Floats2D, Int32s, Ints, helper, kernel

# A pivot is raised by this share of the weight that has flowed into it, under which float64 sees only rounding.
_DAMPING = 1e-13


@helper
def _sort(neighbours: Ints, pulls: Floats, count: int) -> None:
    """Shell's sort, lightest first."""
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
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if totals[middle] > value else (middle + 1, high)
    return low


@kernel
def factor_graph(
    starts: Ints, partners: Int32s, sums: Floats2D, column: int, turns: Ints, masses: Floats
) -> Any:
    """Eliminate the table's own levels, and then each partner in its turn. `masses` are their weights, by turn.

    Returns the factor by turns: where each vertex's neighbours start, they and their shares, and the inverse pivots.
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
            own = neighbours[i]
            other = neighbours[_first_past(totals, i + 1, degree - 1, totals[i] + chance * heavier)]
            edge, first = free, min(own, other)
            ends[edge], weights[edge] = max(own, other), pulls[own] * (heavier / pivot)
            if weights[edge] > 0.0:
                free, nexts[edge], heads[first] = nexts[edge], heads[first], edge
        for i in range(degree):
            pulls[neighbours[i]] = 0.0
    return bounds, later, shares, inverses


@kernel
def solve_graph(lines: Floats2D, bounds: Ints, later: Int32s, shares: Floats, inverses: Floats) -> None:
    """Apply the factor's inverse to lines that are in the order of the turns."""
    values = spans(floats(lines))
    for t in range(0, lines.shape[1], LANES):
        for vertex in range(len(lines)):
            for p in range(bounds[vertex], bounds[vertex + 1]):
                values[np.int64(later[p]), t] += shares[p] * values[vertex, t]
        for vertex in range(len(lines) - 1, -1, -1):
            total = inverses[vertex] * values[vertex, t]
            for p in range(bounds[vertex], bounds[vertex + 1]):
                total += shares[p] * values[np.int64(later[p]), t]
            values[vertex, t] = total
