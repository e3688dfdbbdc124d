"""States whose weights decay."""

from typing import Any

import numpy as np

from .accumulate import fold_weighted, shift_columns
from .blocks import BLOCK, REFUSED, list_ahead, load_block, screen
from .compile import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from .gram import nothing_ahead
from .grids import Grid, below, floats, matrix, size_of, spans
from .halving import fade
from .pairs import pair_lane, rounded
from .update import scale
from .vectors import lane_max, lane_sum, larger, splat, where

NEVER = -(2**62)  # the clock of a model with no rows


@helper
def age_states(state: Grid, squared: Grid, factor: Any) -> None:
    """`squared` is the state whose weights have the square of the decay."""
    scale(state, state, factor)
    scale(squared, squared, factor * factor)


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
    ahead = nothing_ahead(len(table))
    weights_row = size if len(table) == size else 0
    decays, weights = below(block, size + 1), below(block, size + 2)
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        list_ahead(ahead, table, start + loaded)
        rows = screen(block, len(table), weights_row, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        if rows == 0:
            continue
        if len(times):
            now = clock[0]
            for r in range(rows):
                kept[r] = times[start + (r if rows == loaded else kept[r])]
                now = max(now, kept[r])
            for r in range(rows):
                decays[0, r] = float(now - kept[r])
        else:
            now = clock[0] + rows
            for r in range(rows):
                decays[0, r] = float(rows - 1 - r)
        age_states(state, squared, pair_lane(fade((now - clock[0]) / half_life), 0))
        clock[0] = now
        for j in range(size):
            peak = splat(peaks[j])
            for r in range(0, rows, LANES):
                peak = larger(peak, abs(spans(block)[j or weights_row, r]))
            peaks[j] = lane_max(peak)
        shift_columns(block, rows, gram)
        for r in range(0, rows, LANES):
            decay = rounded(fade(spans(decays)[0, r] / half_life))
            spans(decays)[0, r] = where(spans(block)[0, r] > 0.0, decay, 0.0)
        for power in range(2):
            count = splat(0.0)
            for r in range(0, rows, LANES):
                decay = spans(decays)[0, r] * (spans(decays)[0, r] if power else splat(1.0))
                spans(weights)[0, r] = decay * spans(block)[weights_row, r]
                count += decay
            fold_weighted(squared if power else state, gram, block, weights, rows, lane_sum(count), ahead)
    return 0
