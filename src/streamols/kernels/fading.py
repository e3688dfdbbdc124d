"""States whose weights decay."""

from typing import Any

import numpy as np

from ..compiler.grids import Grid, below, floats, matrix, size_of, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from ..compiler.pairs import pair_lane, rounded
from ..compiler.vectors import counting, lane_max, lane_sum, larger, splat, where
from .accumulate import fold_weighted, shift_columns
from .blocks import BLOCK, SPARE_ROWS, list_ahead, load_block
from .gram import SPARE_AHEAD, nothing_ahead
from .halving import fade
from .screening import REFUSED, screen
from .update import scale

NEVER = -(2**62)  # the clock of a model with no rows


@helper
def age_states(state: Grid, squared: Grid, factor: Any) -> None:
    """`squared` is the state whose weights have the square of the decay."""
    scale(state, state, factor)
    scale(squared, squared, factor * factor)


# These two use no macro, and so are left for numba to vectorise.
@helper
def _latest(stamps: Ints) -> int:
    latest = NEVER
    for r in range(len(stamps)):
        latest = max(latest, stamps[r])
    return latest


@helper
def _ages(ages: Floats, stamps: Ints, now: int) -> None:
    for r in range(len(stamps)):
        ages[r] = now - stamps[r]


@kernel
def age_state(out: Floats3D, state: Floats3D, halvings: float) -> None:
    scale(matrix(out), matrix(state), pair_lane(fade(halvings), 0))


@kernel
def accumulate_fading(
    state_array: Floats3D,
    squared_array: Floats3D,
    work: Floats3D,
    table: Ints2D,
    length: int,
    memory: Floats2D,
    missing: Ints,
    times: Ints,
    half_life: float,
    clock: Ints,
    peaks: Floats,
) -> int:
    """`accumulate` with decay. With no `times`, each row that counts is one tick of the clock.

    `peaks` keeps the largest weight, and then each column's largest magnitude.
    """
    state, squared, gram, block = matrix(state_array), matrix(squared_array), matrix(work), floats(memory)
    size, kept = size_of(state), np.empty(BLOCK, np.int64)
    ahead = np.empty(len(table) + SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    weights_row = size if len(table) == size else 0
    # The decays take the last spare row, which loading a block does not reach.
    decays, weights, decayed_rows = below(block, size + SPARE_ROWS), below(block, size + 2), 0
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        list_ahead(ahead, table, start + loaded)
        rows = screen(block, len(table), weights_row, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        if rows == 0:
            continue
        now = clock[0] + rows
        if len(times):
            stamps = times[start : start + rows] if rows == loaded else kept[:rows]
            for r in range(rows if rows < loaded else 0):
                stamps[r] = times[start + kept[r]]
            now = max(clock[0], _latest(stamps))
            _ages(memory[size + SPARE_ROWS], stamps, now)
        age_states(state, squared, pair_lane(fade((now - clock[0]) / half_life), 0))
        clock[0] = now
        for j in range(size):
            peak = splat(peaks[j])
            for r in range(0, rows, LANES):
                peak = larger(peak, abs(spans(block)[j or weights_row, r]))
            peaks[j] = lane_max(peak)
        shift_columns(block, rows, gram)
        if len(times) or rows != decayed_rows:  # in rows, every full block has the same decays
            decayed_rows = rows
            for r in range(0, rows, LANES):
                age = spans(decays)[0, r] if len(times) else rows - 1.0 - counting(r)
                spans(decays)[0, r] = where(spans(block)[0, r] > 0.0, rounded(fade(age / half_life)), 0.0)
        for power in range(2):
            count = splat(0.0)
            for r in range(0, rows, LANES):
                decay = spans(decays)[0, r] * (spans(decays)[0, r] if power else splat(1.0))
                spans(weights)[0, r] = decay * spans(block)[weights_row, r]
                count += decay
            fold_weighted(squared if power else state, gram, block, weights, rows, lane_sum(count), ahead)
    return 0
