"""The states of a few wide groups, such as the folds of a cross-validation, at the speed of one state."""

from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np

from ..compiler.grids import aligned_zeros, matrix_stack
from ..inputs.batch import NO_INTS, Batch, Piece
from ..inputs.ledger import Ledger
from ..kernels.blocks import BLOCK, SPARE_ROWS, scratch_block
from ..kernels.dealing import deal_and_fold
from .state import State

_LEAST_FEATURES, _MOST_COLUMNS = 14, 2**14  # all the groups' columns together: 64 MB of blocks for a thread


def repays_dealing(batch: Batch, count: int) -> bool:
    features = len(batch.names)
    return features >= _LEAST_FEATURES and count * features <= _MOST_COLUMNS and batch.length >= BLOCK * count


def fold_cells(batch: Batch, codes: np.ndarray, count: int) -> tuple[np.ndarray, Ledger]:
    """The cells of each of `count` codes' states, and the count of the rows that were dropped."""
    size = len(batch.names) + 2

    def learn(pieces: Iterator[Piece], missing: np.ndarray) -> np.ndarray:
        states, block = matrix_stack(size, count + 1), scratch_block(size)
        held = (
            states[0],
            aligned_zeros(count, 1 + size + SPARE_ROWS, block.shape[1]),
            np.zeros(count, np.int64),
        )
        for piece in pieces:
            batch.vet(piece, deal_and_fold(*held, piece.table, codes[piece.rows], block, missing), missing)
        deal_and_fold(*held, np.zeros((size - 1 + batch.weighted, 3), np.int64), NO_INTS, block, missing)
        return states[:-1]

    parts, ledger = batch.shared_out(learn, size * (1 + size / 40))
    totals = (reduce(add, (State(batch.names, matrix) for matrix in own)) for own in zip(*parts, strict=True))
    return np.array([total.cells.ravel() for total in totals]), ledger
