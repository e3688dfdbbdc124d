"""Each group's score, from its state."""

from ..compiler.grids import floats, matrix, paired, scratch, size_of
from ..compiler.jit import Floats2D, Floats3D, kernel
from ..compiler.pairs import high, rounded
from .lanes import unpack


@kernel
def sum_scores(scores: Floats2D, cells: Floats2D, mixing: Floats3D, work: Floats3D) -> None:
    """Set each group's sums of w·column·residual. The rows of `mixing` make the columns, and its last the
    residual, from (1, x, y)."""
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
