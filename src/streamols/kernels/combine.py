"""Linear combinations of a batch's columns, each rounded once."""

from ..compiler.grids import below, floats, paired, spans
from ..compiler.jit import LANES, Floats2D, Floats3D, Ints2D, kernel
from ..compiler.pairs import high, rounded, running_sum
from .blocks import BLOCK, load_block
from .screening import pad


@kernel
def combine_columns(out: Floats2D, mixing: Floats3D, table: Ints2D, length: int, memory: Floats2D) -> None:
    """out[:, r] = mixing·(1, x_r) for each row r of a piece, summed in double-double and rounded once.

    out: (m, length rounded up to LANES). mixing: (m, 2, columns + 1). table, length, memory: as in `accumulate`.
    """
    block, shares = floats(memory), paired(floats(mixing))
    totals = spans(paired(below(block, len(table) + 1)))
    for start in range(0, length, BLOCK):
        rows = min(BLOCK, length - start)
        load_block(block, table, start, rows, length)
        pad(block, len(table), rows)
        for i in range(len(mixing)):
            for r in range(0, rows, LANES):
                totals[0, r] = shares[i, 0]
            for j in range(1, len(table) + 1):
                share = shares[i, j]
                if high(share) != 0.0:
                    for r in range(0, rows, LANES):
                        totals[0, r] = running_sum(totals[0, r], share * spans(block)[j, r])
            for r in range(0, rows, LANES):
                spans(floats(out))[i, start + r] = rounded(totals[0, r])
