"""Which levels of fixed effects the rows have: each level's sums, and the tables of pairs of levels.

A level's line holds the sums of w·(1, x, y), and then its count of rows. A table of pairs is compressed by rows: level
a of one effect has the `partners` from `starts[a]` up to the next start. Each pair has a row of `sums`: its count of
rows and, where the rows have weights, the two parts of their total.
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
    recent_lines: Floats3D,
    settled_lines: Floats3D,
    work: Floats3D,
    size: int,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    codes: Int32s2D,
    first: int,
    bounds: Ints,
) -> None:
    """Add checked rows to their levels' lines. Row r has the line `bounds[e] + codes[e, first + r]` of effect e."""
    block, terms, weights = floats(memory), spans(paired(floats(work))), size if len(table) == size else 0
    recent, settled = paired(floats(recent_lines)), paired(floats(settled_lines))
    kept, missing = np.empty(BLOCK, np.int64), np.zeros(len(table) + 1, np.int64)
    own, settling = np.zeros(len(codes) * _LISTED, np.int64), np.zeros(len(codes), np.int64)
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        for e in range(len(codes)):  # what pads the last span is 0, and so may go to any line
            for r in range(rows):
                row = first + start + (r if rows == loaded else integer_at(kept, r))
                own[np.uint64(e * _LISTED + r)] = bounds[e] + codes[e, np.uint64(row)]
        for r in range(0, rows, LANES):
            terms[0, 0] = weight = spans(block)[weights, r]
            for j in range(1, size):
                terms[j, 0] = exact_product(spans(block)[j, r], weight)
            terms[size, 0] = spans(block)[0, r]
            for e in range(len(codes)):
                scatter_rows(recent, own, e * _LISTED + r, terms)
                if r % SETTLING == 0:
                    settle(settled, recent, settling[e])
                    settling[e] = integer_at(own, e * _LISTED + r + settling_row(start + r))
                    fetch_line(settled, settling[e])


@kernel
def add_lines(out: Floats3D, places: Ints, lines: Floats3D) -> None:
    """Add each line to the one at its place; or, with no places, to the one where it stands."""
    total, added = spans(paired(floats(out))), spans(paired(floats(lines)))
    for line in range(len(lines)):
        place = integer_at(places, line) if len(places) else line
        for t in range(0, out.shape[2], LANES):
            total[place, t] += added[line, t]


@kernel
def count_pairs(counts: Ints, levels: Int32s) -> None:
    for level in levels:
        counts[np.uint32(level)] += 1


@kernel
def place_pairs(
    partners: Int32s, sums: Floats2D, cursors: Ints, left: Int32s, right: Int32s, given: Floats2D
) -> None:
    """The last pass of a counting sort. A pair with no sums is one row, and one with no weight has its count."""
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
    """Close up sorted pairs, so that none comes twice, and return their number. `totals` may be the `sums`.

    `seen` has a -1 for each level of the partners' effect.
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
    """For each level of both effects, sum the other's codes over its rows. Of one row, that is its level."""
    for level in range(len(starts) - 1):
        for p in range(starts[level], starts[level + 1]):
            rows = np.int64(sums[p, ROWS])
            of_left[level] += rows * partners[p]
            of_right[partners[p]] += rows * level


@inlined
def _is_singleton(lines: Floats3D, line: int, size: int, heaviest: float) -> bool:
    return lines[line, 0, size] == 1.0 and lines[line, 0, 0] <= heaviest


@kernel
def peel_singletons(
    lines: Floats3D,
    taken: Floats3D,
    codes: Int32s2D,
    others: Ints2D,
    bounds: Ints,
    size: int,
    heaviest: float,
) -> int:
    """Take out of the lines each row that is the only one of some level, until there is none.

    `others[e]` has, for every line, what `sum_partners` gives of effect e. The rows' own lines go to `taken`, and their
    levels to `codes`. Returns how many there were, or -1 if the sums are not those of any rows.
    """
    own, out, count = spans(paired(floats(lines))), spans(paired(floats(taken))), 0
    waiting, top = np.empty(len(lines), np.int64), 0
    for line in range(len(lines)):
        waiting[top] = line
        top += _is_singleton(lines, line, size, heaviest)
    while top:
        top -= 1
        line = waiting[top]
        if lines[line, 0, size] != 1.0:
            continue
        for t in range(0, lines.shape[2], LANES):
            out[count, t] = own[line, t]
        for e in range(len(codes)):
            code = line - bounds[e] if bounds[e] <= line < bounds[e + 1] else others[e, line]
            if not 0 <= code < bounds[e + 1] - bounds[e] or lines[bounds[e] + code, 0, size] < 1.0:
                return -1
            codes[e, count] = code
        for e in range(len(codes)):
            other = bounds[e] + codes[e, count]
            is_emptied = lines[other, 0, size] == 1.0
            for t in range(0, lines.shape[2], LANES):
                own[other, t] = (own[other, t] - out[count, t]) * (0.0 if is_emptied else 1.0)
            for f in range(len(codes)):
                others[f, other] -= codes[f, count]
            if _is_singleton(lines, other, size, heaviest):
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
    """Give one parent to partners that a chain of pairs joins. Each is its own at first, and `apart` have rows."""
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
