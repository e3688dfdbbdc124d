"""Products with a table of pairs of levels, in float64 and in double-double. `kernels.incidence` gives its form.

The other factor has a line for each level, of whole spans.
"""

from typing import Any

import numpy as np

from ..compiler.grids import floats, integer_at, paired, spans
from ..compiler.jit import LANES, Floats2D, Floats3D, Int32s, Ints, inlined, kernel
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
    lines: Floats2D,
    transposed: bool,
) -> None:
    """out += T·lines or T'·lines, where T holds that column of the sums."""
    total, given, shares = spans(floats(out)), spans(floats(lines)), floats(sums)
    for t in range(0, out.shape[1], LANES):
        for level in range(len(starts) - 1):
            begin, end = integer_at(starts, level), integer_at(starts, level + 1)
            if transposed:
                own = given[level, t]
                for p in range(begin, end):
                    partner = np.int64(partners[np.uint64(p)])
                    total[partner, t] = fma(shares[p, column], own, total[partner, t])
            else:
                own = total[level, t]
                for p in range(begin, end):
                    own = fma(shares[p, column], given[np.int64(partners[np.uint64(p)]), t], own)
                total[level, t] = own


@inlined
def _weighted(value: Any, sums: Floats2D, p: int) -> Any:
    shares = floats(sums)
    return value * pair(shares[p, HIGH], shares[p, LOW]) if sums.shape[1] > 1 else value * shares[p, ROWS]


@kernel
def multiply_exactly(
    out: Floats3D, starts: Ints, partners: Int32s, sums: Floats2D, lines: Floats3D, transposed: bool
) -> None:
    """`multiply` by the pairs' weights, in double-double."""
    total, given = spans(paired(floats(out))), spans(paired(floats(lines)))
    for t in range(0, out.shape[2], LANES):
        for level in range(len(starts) - 1):
            begin, end = integer_at(starts, level), integer_at(starts, level + 1)
            if transposed:
                own = given[level, t]
                for p in range(begin, end):
                    total[np.int64(partners[np.uint64(p)]), t] += _weighted(own, sums, p)
            else:
                own = total[level, t]
                for p in range(begin, end):
                    own += _weighted(given[np.int64(partners[np.uint64(p)]), t], sums, p)
                total[level, t] = own


@kernel
def remainders(sums: Floats3D, means: Floats3D, lines: Floats3D, origin: Floats3D) -> None:
    """From the levels' lines take what `sums` holds and their weights times the origin: one line, or one each.

    What is left goes to `sums`, and over the weight to `means`. It is 0 for a level of no weight.
    """
    left, shares, own = spans(paired(floats(sums))), spans(paired(floats(means))), paired(floats(lines))
    for level in range(len(lines)):
        weight, at = own[level, 0], level if len(origin) > 1 else 0
        has_rows = 1.0 if high(weight) > 0.0 else 0.0
        inverse = has_rows / (weight + (1.0 - has_rows))
        for t in range(0, lines.shape[2], LANES):
            rest = spans(own)[level, t] - spans(paired(floats(origin)))[at, t] * weight - left[level, t]
            left[level, t], shares[level, t] = rest * has_rows, rest * inverse


@kernel
def add_line_products(gram: Floats3D, left: Floats3D, right: Floats3D) -> None:
    """gram += left'·right, from each row's diagonal span on."""
    total, first, second = spans(paired(floats(gram))), paired(floats(left)), spans(paired(floats(right)))
    for start in range(0, len(left), _STRETCH):
        for i in range(1, len(gram)):
            for t in range(i & -LANES, gram.shape[2], LANES):
                even = odd = pair(splat(0.0), splat(0.0))  # two sums, since one would wait on each addition
                for level in range(start, min(start + _STRETCH, len(left))):
                    even, odd = odd, even + first[level, i] * second[level, t]
                total[i, t] += even + odd


@kernel
def mix_lines(out: Floats2D, lines: Floats3D, mixing: Floats3D) -> None:
    """out = lines·mixing, rounded once. The rows of `mixing` are lines, and `out` may have fewer columns than they."""
    own, shares = paired(floats(lines)), spans(paired(floats(mixing)))
    for level in range(len(lines)):
        for t in range(0, out.shape[1], LANES):
            total = own[level, 0] * shares[0, t]
            for j in range(1, len(mixing)):
                total = running_sum(total, own[level, j] * shares[j, t])
            for j in range(min(LANES, out.shape[1] - t)):
                floats(out)[level, t + j] = lane(rounded(total), j)
