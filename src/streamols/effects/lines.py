"""Tables that have a line of pairs for each level, in whole spans, as the scatter makes them."""

import numpy as np

from ..kernels.algebra import Pairs
from ..kernels.projection import add_line_products, mix_lines, remainders
from ..kernels.scatter import new_lines
from ..threads import Ranges, share_rows


def as_lines(pairs: Pairs, width: int = 0) -> np.ndarray:
    lines = new_lines(len(pairs), max(width, pairs.shape[1]))
    lines[:, :, : pairs.shape[1]] = pairs.cells
    return lines


def mixed(lines: np.ndarray, mixing: Pairs) -> np.ndarray:
    """A column of floats for each row of `mixing`, which combines the lines' first columns."""
    out, shares = np.empty((len(lines), len(mixing))), as_lines(mixing.T)

    def mix(ranges: Ranges) -> None:
        for start, stop in ranges:
            mix_lines(out[start:stop], lines[start:stop], shares)

    share_rows(mix, len(lines), 2**14, shares.size / 8)
    return out


def products(left: np.ndarray, right: np.ndarray, size: int) -> Pairs:
    """The upper triangle of left'·right for their first columns, but for the ones' row."""
    gram = new_lines(size, left.shape[2])
    add_line_products(gram, left, right)
    return Pairs(gram[:, :, :size])


def centred(lines: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sums and the means about an origin, of lines that start with their weight."""
    sums, means = np.zeros_like(lines), np.empty_like(lines)
    remainders(sums, means, lines, origin)
    return sums, means
