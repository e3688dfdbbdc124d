"""The states of a batch's groups, with no sort: by the scatter, or for a few wide groups by a block for each."""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ..compiler.grids import aligned_zeros, matrix_stack, new_lane_matrices
from ..compiler.jit import LANES
from ..core.groups import StateRows, merge_into
from ..core.scatter import zero_sums
from ..core.state import State, cell_count
from ..data.batch import NO_INTS, Batch, Piece
from ..data.blocks import BLOCK, SPARE_ROWS, scratch_block
from ..data.ledger import Ledger
from .group_sum_kernels import advance_clocks, centre_groups, deal_and_fold, scatter_groups, term_count

_MOST_PASSES = (
    12  # each brings an origin 30 digits nearer to the mean, which crosses the whole range of values
)


def repays_scatter(batch: Batch, count: int) -> bool:
    """Whether the scatter beats a sort for so many groups: their lines must be short, fit in the cache, and each
    get many rows."""
    terms = term_count(len(batch.names) + 2, batch.weighted)
    return terms <= 128 and count * terms <= 2**20 and batch.length >= max(6 * terms * count, 1024)


class _Decay(NamedTuple):
    """A row has the weight 2^−(power·age / half_life), where its age is its group's clock less its stamp."""

    clocks: np.ndarray = NO_INTS
    stamps: np.ndarray = NO_INTS
    half_life: float = 0.0
    power: int = 0


def _group_cells(batch: Batch, codes: np.ndarray, count: int, decay: _Decay) -> tuple[np.ndarray, Ledger]:
    size, uneven = len(batch.names) + 2, batch.weighted or decay.power > 0
    terms = term_count(size, uneven)

    def learn(pieces: Iterator[Piece], missing: np.ndarray) -> np.ndarray:
        cells, origins = np.empty((count, cell_count(size - 2))), np.full((count + 1, size), np.nan)
        work, block = zero_sums(size + terms + LANES, LANES), scratch_block(size)
        for _ in range(_MOST_PASSES):
            lines, done = (zero_sums(count + 1, terms), zero_sums(count + 1, terms)), []
            for piece in pieces:
                rows = piece.table, piece.length, block, missing, codes[piece.rows]
                piece_decay = decay._replace(stamps=decay.stamps[piece.rows])
                batch.vet(piece, scatter_groups(*lines, origins, work, *rows, *piece_decay), missing)
                done.append(piece.rows)
            if centre_groups(cells, new_lane_matrices(size)[0], *lines, origins, uneven):
                break
            # Some group's first row was light or far. No value is nearer to its mean than the rounded mean is.
            origins[:count], missing = cells[:, : 2 * size : 2], missing.copy()
            pieces = (batch.piece(rows.start, rows.stop) for rows in done)
        return cells

    (total, *others), ledger = batch.shared_out(learn, terms / 2)
    for cells in others:
        merge_into(total, batch.names, np.arange(count), cells)
    return total, ledger


def group_states(
    batch: Batch, codes: np.ndarray, count: int, clocks: np.ndarray = NO_INTS, half_life: float = 0.0
) -> tuple[StateRows, np.ndarray, Ledger]:
    """The state of each of `count` codes, its clock, and the count of the rows that were dropped.

    Under decay, `clocks` are the groups' before the batch, and each state is as of its last row that counts. Without
    times in the batch, each such row is a tick.
    """
    if not half_life:
        cells, ledger = _group_cells(batch, codes, count, _Decay())
        return StateRows(cells, cells[:0]), NO_INTS, ledger
    clocks, stamps = np.append(clocks, 0), batch.times if len(batch.times) else np.empty(len(codes), np.int64)
    counting = np.where(batch.idle_rows(), count, codes) if batch.drop or batch.weighted else codes
    advance_clocks(clocks, stamps, counting, not len(batch.times))
    (plain, ledger), (squared, _) = (
        _group_cells(batch, codes, count, _Decay(clocks, stamps, half_life, power)) for power in (1, 2)
    )
    return StateRows(plain, squared), clocks[:count], ledger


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
