"""A hash of each row's values that depends on no machine, library or order of columns."""

import numpy as np

from ..compiler.grids import floats
from ..compiler.jit import Floats2D, Ints, Ints2D, helper, kernel
from .blocks import BLOCK, load_block


@helper
def _mixed(value: int) -> np.uint64:
    """The finaliser of SplitMix64."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _add_hashes(hashes: Ints, bits: Ints, salt: int) -> None:
    for r in range(len(hashes)):
        hashes[r] += np.int64(_mixed((bits[r] if bits[r] << 1 else 0) + salt))  # −0.0 is 0.0


@kernel
def hash_rows(hashes: Ints, table: Ints2D, salts: Ints, memory: Floats2D, bits: Ints2D) -> None:
    """Add a hash of each column's salted value. `bits` is the block's memory, as integers."""
    for start in range(0, len(hashes), BLOCK):
        rows = min(BLOCK, len(hashes) - start)
        load_block(floats(memory), table, start, rows, len(hashes))
        for j in range(len(table)):
            _add_hashes(hashes[start : start + rows], bits[j + 1], salts[j])
