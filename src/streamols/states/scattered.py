"""Sums by code, straight from a batch and with no sort. `kernels.scatter` says how."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..compiler.grids import new_lane_matrices
from ..compiler.jit import LANES
from ..inputs.batch import NO_INTS, Batch, Piece
from ..inputs.ledger import Ledger
from ..kernels.blocks import scratch_block
from ..kernels.keyed import advance_clocks, centre_groups, scatter_groups, term_count
from ..kernels.scatter import new_lines
from .cells import StateRows, merge_into
from .state import cell_count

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
        work, block = new_lines(size + terms + LANES, LANES), scratch_block(size)
        for _ in range(_MOST_PASSES):
            lines, done = (new_lines(count + 1, terms), new_lines(count + 1, terms)), []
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
