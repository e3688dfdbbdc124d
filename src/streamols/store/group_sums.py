"""The states of a batch's groups, with no sort: by the scatter, or for a few wide groups by a block for each.

In the scatter, a group's line holds the sums of w·d·d' for d = (1, x, y) less the group's origin, as the upper triangle
by rows. Then come the magnitudes of x and y; and where the rows differ in weight, their number, count and log weight.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..compiler import grids, vectors
from ..compiler.double_double import exact_sum, high, low, pair, rounded
from ..compiler.grids import Grid, below, floats, gather, integer_at, matrix, nth, paired, spans, tallies
from ..compiler.jit import LANES, Floats2D, Floats3D, Floats4D, Ints, Ints2D, helper, kernel
from ..compiler.vectors import any_lane, splat, where
from ..core.accumulate import LISTED, NEGLIGIBLE, SPARE_AHEAD, centre, fold, list_ahead, nothing_ahead
from ..core.decay_kernels import fade
from ..core.groups import StateRows, merge_into
from ..core.lanes import pack
from ..core.scatter import AHEAD, SETTLING, fetch_line, scatter_rows, settle, settling_row, zero_sums
from ..core.state import State, cell_count
from ..core.update import COUNT, LOG_WEIGHT
from ..data.batch import NO_INTS, Batch, Piece
from ..data.blocks import BLOCK, REFUSED, SPARE_ROWS, load_block, scratch_block, screen
from ..data.ledger import Ledger

_MOST_PASSES = 12  # each brings an origin 30 digits nearer to the mean, which crosses the range of floats
_NONZERO = 2.0**52  # above any sum of exponents, so that one pair holds that sum and the count exactly
_ROUNDER = 2.0**52
_ROWS, _COUNT, _LOG_WEIGHT = range(3)
# The rule for rank takes the sums' error to be relative to a column's norm. The origin's distance from the mean may
# add this many times its square; but less past so many rows, as the error grows with the root of their number.
_FAR_ORIGIN, _FEW_ROWS = 2.0**8, 2.0**11


def term_count(size: int, uneven: bool) -> int:
    return size * (size + 1) // 2 + size - 1 + 3 * uneven


@kernel
def advance_clocks(clocks: Ints, stamps: Ints, codes: Ints, ticks: bool) -> None:
    """Set each group's clock to its latest row's time.

    clocks: (groups,). codes: (rows,). stamps: (rows,), the times; with `ticks` filled here, one after the group's
    clock.
    """
    for r in range(len(codes)):
        code = np.uint64(codes[r])
        if ticks:
            stamps[r] = clocks[code] + 1
        clocks[code] = max(clocks[code], stamps[r])


@helper
def _list_codes(block_codes: Ints, codes: Ints, kept: Ints, rows: int, loaded: int, spare: int) -> None:
    """The codes of a block's rows, and then that of the spare line."""
    whole = rows & -LANES if rows == loaded else 0
    for r in range(0, whole, LANES):
        spans(floats(block_codes))[0, r] = spans(floats(codes))[0, r]
    for r in range(whole, rows):
        block_codes[r] = integer_at(codes, r if rows == loaded else integer_at(kept, r))
    for r in range(rows, rows + SETTLING + AHEAD):
        block_codes[r] = spare


@helper
def _choose_origins(origins: Grid, block_codes: Ints, block: Grid, first: int, j: int) -> None:
    """Give column j of each of LANES rows' groups an origin, if it has none: the row's value."""
    for r in range(first, first + LANES):
        if np.isnan(origins[block_codes[r], j]):
            origins[block_codes[r], j] = block[j, r]


@kernel
def scatter_groups(
    sums: Floats4D,
    origins: Floats2D,
    work: Floats3D,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    missing: Ints,
    codes: Ints,
    clocks: Ints,
    stamps: Ints,
    half_life: float,
    power: int,
) -> int:
    """Add each row's weighted products, about its group's origin, to the group's sums. Returns REFUSED or 0.

    sums: (2, groups + 1, 2, terms), the two tables of `scatter`; a last line takes the padding.
    origins: (groups + 1, size); a NaN becomes the group's first value. table, length, memory, missing: as in
    `accumulate`.
    codes, stamps: (rows,). clocks: (groups + 1,). With a `power`, each weight is multiplied by that power of its decay.
    """
    block, size, gaps = floats(memory), origins.shape[1], spans(paired(floats(work)))
    recent, settled = paired(floats(sums[0])), paired(floats(sums[1]))
    terms, weights = below(gaps, size), size if len(table) == size else 0
    tallied, ages = below(terms, size * (size + 1) // 2 - 1), below(block, size + 1)
    kept, block_codes = np.empty(BLOCK, np.int64), np.empty(BLOCK + SETTLING + AHEAD, np.int64)
    ahead, settling = np.empty(len(table) + SPARE_AHEAD, np.int64), 0
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        list_ahead(ahead, table, start + loaded)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        _list_codes(block_codes, codes[start:], kept, rows, loaded, len(origins) - 1)
        for r in range(rows if power else 0):
            stamp = integer_at(stamps, start + (r if rows == loaded else integer_at(kept, r)))
            ages[0, r] = integer_at(clocks, integer_at(block_codes, r)) - stamp
        for r in range(0, rows, LANES):
            for j in range(len(table)):
                grids.prefetch(integer_at(ahead, LISTED + j) + 8 * r)
            grids.prefetch(codes.ctypes.data + 8 * (start + BLOCK + r))
            decay = splat(1.0)
            if power:
                decay = rounded(fade(where(spans(block)[0, r] > 0.0, spans(ages)[0, r], 0.0) / half_life))
                decay *= decay if power > 1 else splat(1.0)
            terms[0, 0] = weight = spans(block)[weights, r] * decay
            for j in range(1, size):
                value, origin = spans(block)[j, r], grids.gather_lanes(floats(origins), block_codes, r, j)
                if any_lane(~(origin <= origin)):
                    _choose_origins(floats(origins), block_codes, block, r, j)
                    origin = grids.gather_lanes(floats(origins), block_codes, r, j)
                gaps[j, 0] = gap = exact_sum(value, -origin)
                terms[j, 0] = gap * weight
                tallied[j, 0] = pair(where(abs(value) > 0.0, _NONZERO, 0.0), vectors.biased_exponent(value))
            at = size
            for i in range(1, size):
                for j in range(i, size):
                    terms[at, 0] = terms[i, 0] * gaps[j, 0]
                    at += 1
            if weights or power:
                tallied[size + _ROWS, 0], tallied[size + _COUNT, 0] = 1.0, decay
                tallied[size + _LOG_WEIGHT, 0] = splat(0.0) if power else vectors.logarithm(weight)
            for i in range(LANES):
                coming = below(floats(origins), integer_at(block_codes, r + i + AHEAD))
                grids.prefetch(grids.address_of(coming) + 8)
            scatter_rows(recent, block_codes, r, terms)
            if r % SETTLING == 0:
                settle(settled, recent, settling)
                settling = integer_at(block_codes, r + settling_row(start + r))
                fetch_line(settled, settling)
    return 0


@helper
def _total(recent: Grid, settled: Grid, groups: Any, term: int) -> Any:
    return gather(settled, groups, term) + gather(recent, groups, term)


@kernel
def centre_groups(cells: Floats2D, memory: Floats4D, sums: Floats4D, origins: Floats2D, uneven: bool) -> bool:
    """Turn the sums of `scatter_groups` into states, and say whether all kept their digits.

    cells: (groups, cell_count), filled here. memory: a laned matrix. uneven: whether the rows had weights or decay.
    """
    state, accurate = matrix(memory), True
    size, recent, settled = grids.size_of(state), paired(floats(sums[0])), paired(floats(sums[1]))
    for first in range(0, len(cells), LANES):
        groups, at = vectors.smaller(vectors.counting(first), len(cells) - 1.0), 0
        for i in range(size):
            for j in range(i, size):
                state[i, j] = _total(recent, settled, groups, at)
                at += 1
        weight = high(state[0, 0])
        for j in range(1, size):
            both = _total(recent, settled, groups, at + j - 1)
            nonzero = (high(both) / _NONZERO + _ROUNDER) - _ROUNDER
            exponents = vectors.fma(-nonzero, _NONZERO, high(both)) + low(both)
            grids.magnitudes(state)[0, j] = pair(exponents, nonzero)
            grids.highs(tallies(state))[0, j] = where(weight > 0.0, gather(floats(origins), groups, j), 0.0)
        kept, at = centre(state), at + size - 1
        rows = high(_total(recent, settled, groups, (at + _ROWS) * uneven))
        farthest = 1.0 + _FAR_ORIGIN / vectors.sqrt(1.0 + rows / _FEW_ROWS)
        for j in range(1, size):
            mean, origin = high(state[0, j]), grids.highs(tallies(state))[0, j]
            squares = high(state[j, j]) + weight * mean * mean
            kept &= weight * (mean - origin) * (mean - origin) <= farthest * squares + NEGLIGIBLE
        accurate &= not any_lane(~kept)
        grids.magnitudes(state)[0, 0] = pair(0.0, rows)
        tallies(state)[0, COUNT] = _total(recent, settled, groups, (at + _COUNT) * uneven)
        log_weight = _total(recent, settled, groups, (at + _LOG_WEIGHT) * uneven)
        tallies(state)[0, LOG_WEIGHT] = log_weight * (1.0 * uneven)
        for i in range(min(LANES, len(cells) - first)):
            pack(floats(cells), first + i, grids.one_lane(state, i))
    return accurate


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


def _added(batch: Batch, shares: list[np.ndarray], ledger: Ledger) -> tuple[np.ndarray, Ledger]:
    """The total of the threads' shares, each (groups, cell_count)."""
    for cells in shares[1:]:
        merge_into(shares[0], batch.names, np.arange(len(cells)), cells)
    return shares[0], ledger


def _group_cells(batch: Batch, codes: np.ndarray, count: int, decay: _Decay) -> tuple[np.ndarray, Ledger]:
    size, uneven = len(batch.names) + 2, batch.weighted or decay.power > 0
    terms = term_count(size, uneven)

    def learn(pieces: Iterator[Piece], missing: np.ndarray) -> np.ndarray:
        cells, origins = np.empty((count, cell_count(size - 2))), np.full((count + 1, size), np.nan)
        work, block = zero_sums(size + terms + LANES, LANES), scratch_block(size)
        for _ in range(_MOST_PASSES):
            lines, done = zero_sums(2 * (count + 1), terms).reshape(2, count + 1, 2, -1), []
            for piece in pieces:
                rows = piece.table, piece.length, block, missing, codes[piece.rows]
                piece_decay = decay._replace(stamps=decay.stamps[piece.rows])
                batch.vet(piece, scatter_groups(lines, origins, work, *rows, *piece_decay), missing)
                done.append(piece.rows)
            if centre_groups(cells, grids.new_lane_matrices(size)[0], lines, origins, uneven):
                break
            # Some group's first row was light or far. No value is nearer to its mean than the rounded mean is.
            origins[:count], missing = cells[:, : 2 * size : 2], missing.copy()
            pieces = (batch.piece(rows.start, rows.stop) for rows in done)
        return cells

    return _added(batch, *batch.shared_out(learn, terms / 2))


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
    plain, ledger = _group_cells(batch, codes, count, _Decay(clocks, stamps, half_life, 1))
    squared, _ = _group_cells(batch, codes, count, _Decay(clocks, stamps, half_life, 2))
    return StateRows(plain, squared), clocks[:count], ledger


_LEAST_FEATURES, _MOST_COLUMNS = 14, 2**14  # all the groups' columns together: 64 MB of blocks for a thread


def repays_dealing(batch: Batch, count: int) -> bool:
    features = len(batch.names)
    return features >= _LEAST_FEATURES and count * features <= _MOST_COLUMNS and batch.length >= BLOCK * count


@kernel
def deal_and_fold(
    states: Floats3D,
    blocks: Floats3D,
    waiting: Ints,
    table: Ints2D,
    codes: Ints,
    memory: Floats2D,
    missing: Ints,
) -> int:
    """Copy each row to its group's block, and sum a block into the group's state when it is full. Returns REFUSED or 0.

    states: a matrix for each group, and one to work in. blocks: (groups, ...), a `scratch_block` each.
    waiting: (groups,), the rows in each block. codes: (rows,); if empty, every block is summed.
    table, memory, missing: as in `accumulate`.
    """
    source, group_blocks = floats(memory), floats(blocks)
    count, size = len(blocks), grids.size_of(matrix(states))
    columns, height, stride = len(table), blocks.shape[1], blocks.shape[2]
    weights, gram = size if columns == size else 0, nth(matrix(states), count)
    kept, places = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    coming, ahead = np.empty(count, np.int64), np.empty(columns + SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for start in range(0, max(len(codes), 1), BLOCK):
        loaded = min(BLOCK, len(codes) - start)
        load_block(source, table, start, loaded, len(codes))
        rows = screen(source, columns, weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        coming[:] = 0 if loaded else BLOCK
        for r in range(rows):
            places[r] = group = codes[start + (r if rows == loaded else kept[r])]
            coming[group] += 1
        list_ahead(ahead, table, start + loaded)
        for group in range(count):
            if waiting[group] + coming[group] > BLOCK:
                group_block = below(group_blocks, group * height)
                screen(group_block, columns, weights, waiting[group], missing, kept)
                fold(nth(matrix(states), group), gram, group_block, waiting[group], weights > 0, ahead)
                waiting[group] = 0
        for r in range(rows):
            group = places[r]
            places[r] = group * height * stride + waiting[group]
            waiting[group] += 1
        for j in range(1, columns + 1):
            for r in range(rows):
                group_blocks[j, places[r]] = source[j, r]
    return 0


def fold_cells(batch: Batch, codes: np.ndarray, count: int) -> tuple[np.ndarray, Ledger]:
    """The cells of each of `count` codes' states, and the count of the rows that were dropped."""
    size = len(batch.names) + 2

    def learn(pieces: Iterator[Piece], missing: np.ndarray) -> np.ndarray:
        states, block = grids.matrix_stack(size, count + 1), scratch_block(size)
        blocks = grids.aligned_zeros(count, 1 + size + SPARE_ROWS, block.shape[1])
        held = states[0], blocks, np.zeros(count, np.int64)
        for piece in pieces:
            batch.vet(piece, deal_and_fold(*held, piece.table, codes[piece.rows], block, missing), missing)
        deal_and_fold(*held, np.zeros((size - 1 + batch.weighted, 3), np.int64), NO_INTS, block, missing)
        return np.array([State(batch.names, sums).cells.ravel() for sums in states[:-1]])

    return _added(batch, *batch.shared_out(learn, size * (1 + size / 40)))
