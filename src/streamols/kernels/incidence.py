"""The kernels that sum rows by the levels of fixed effects, and count the pairs of levels.

`totals` are (levels, 2, width) double-doubles: each level's sums of w·(1, x, y), and then its count of rows.

A table of pairs is a sparse matrix in compressed rows. Left level a has the pairs from `starts[a]` to `starts[a + 1]`.
starts: (left levels + 1,). partners: (pairs,), the right levels. sums: (pairs, 1), the count of rows; or, where the
rows have weights, (pairs, 3), with the two parts of the total weight after that.
"""

import numpy as np

from ..compiler.grids import floats, integer_at, paired, prefetch, spans
from ..compiler.jit import LANES, Floats2D, Floats3D, Int32s, Int32s2D, Ints, Ints2D, helper, inlined, kernel
from ..compiler.pairs import exact_product, high, low, pair
from .blocks import BLOCK, load_block
from .scatter import AHEAD, SETTLING, fetch_line, scatter_rows, settle, settling_row
from .screening import screen

ROWS, HIGH, LOW = range(3)  # of a pair's sums
_LISTED = BLOCK + SETTLING + AHEAD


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
            for r in range(rows):
                row = first + start + (r if rows == loaded else integer_at(kept, r))
                levels[np.uint64(e * _LISTED + r)] = bounds[e] + codes[e, np.uint64(row)]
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
def add_totals(out: Floats3D, places: Ints, totals: Floats3D) -> None:
    """out[places[i]] += totals[i], or out[i] if `places` is empty. totals: (levels, 2, width). places: (levels,)."""
    total, added = spans(paired(floats(out))), spans(paired(floats(totals)))
    for level in range(len(totals)):
        place = integer_at(places, level) if len(places) else level
        for t in range(0, out.shape[2], LANES):
            total[place, t] += added[level, t]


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


@inlined
def _is_singleton(totals: Floats3D, level: int, size: int, heaviest: float) -> bool:
    return totals[level, 0, size] == 1.0 and totals[level, 0, 0] <= heaviest


@kernel
def peel_singletons(
    totals: Floats3D,
    taken: Floats3D,
    codes: Int32s2D,
    others: Ints2D,
    bounds: Ints,
    size: int,
    heaviest: float,
) -> int:
    """Take each row that is the only one of some level out of the totals, until there is none.

    others: (effects, levels), from `sum_partners`. Each such row's totals go to `taken`, (levels, 2, width), and its
    levels to `codes`, (effects, levels). Returns their number, or -1 if the sums are not those of any rows.
    """
    sums, out, count = spans(paired(floats(totals))), spans(paired(floats(taken))), 0
    waiting, top = np.empty(len(totals), np.int64), 0
    for level in range(len(totals)):
        waiting[top] = level
        top += _is_singleton(totals, level, size, heaviest)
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
            if _is_singleton(totals, other, size, heaviest):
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
