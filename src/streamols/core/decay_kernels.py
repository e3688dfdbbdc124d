"""Kernels for states whose weights halve as they age."""

import math
from typing import Any

import numpy as np

from ..compiler.double_double import DoubleDouble, exact_sum, high, pair_lane, rounded
from ..compiler.grids import Grid, below, floats, matrix, size_of, spans
from ..compiler.jit import LANES, Floats, Floats2D, Floats3D, Ints, Ints2D, helper, kernel
from ..compiler.macros import macro
from ..compiler.vectors import counting, fma, lane_sum, larger, power_of_two, splat, where
from ..data.blocks import BLOCK, REFUSED, SPARE_ROWS, load_block, screen
from .accumulate import (
    SPARE_AHEAD,
    fold_weighted,
    list_ahead,
    nothing_ahead,
    sample_magnitudes,
    shift_columns,
)
from .update import add_aged_row, add_row, scale

_TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(13, 0, -1)]
_ROUNDER = 1.5 * 2.0**52


@macro
def fade(halvings: Any) -> DoubleDouble:
    """2^−halvings in each lane, or 0 after a thousand.

    A pair, whose error is relative to its distance from 1: a million small steps add up as one large one.
    """
    exponent = larger(-splat(halvings), -1001.0)
    whole = (exponent + _ROUNDER) - _ROUNDER
    fraction, series = exponent - whole, _TAYLOR[0]
    for coefficient in _TAYLOR[1:]:
        series = fma(series, fraction, coefficient)
    near_one, power = exact_sum(series * fraction, 1.0), where(exponent < -1000.0, 0.0, power_of_two(whole))
    return DoubleDouble(near_one.high * power, near_one.low * power)


NEVER = -(2**62)  # the clock of a model with no rows


@helper
def age_states(state: Grid, squared: Grid, factor: Any) -> None:
    """Multiply the weights of `state` by `factor`, and those of `squared` by its square."""
    scale(state, state, factor)
    scale(squared, squared, factor * factor)


@helper
def add_faded_row(state: Grid, squared: Grid, row: Grid, decay: Any) -> None:
    """Add a row that has already decayed. `row` is left with its decayed weight."""
    weight = row[0, 0]
    count = where(high(weight) > 0.0, decay, 0.0)
    row[0, 0] = weight * decay * decay
    add_row(squared, squared, row, count * decay)
    row[0, 0] = weight
    add_aged_row(state, state, row, decay)


@helper
def decay_over(elapsed: int, half_life: float) -> Any:
    """2^−(elapsed / half_life), as a double-double."""
    return pair_lane(fade(elapsed / half_life), 0)


@helper
def add_timed_row(state: Grid, squared: Grid, row: Grid, clock: int, time: int, half_life: float) -> None:
    """Let time pass and add the row; or if it is late, age it instead."""
    if time > clock:
        age_states(state, squared, decay_over(time - clock, half_life))
    add_faded_row(state, squared, row, decay_over(max(clock - time, 0), half_life))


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
    """out = state with every weight times 2^−halvings. Both are matrices."""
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
) -> int:
    """`accumulate`, with each row's weight w times its decay d = 2^−(age / half_life).

    state_array, squared_array: matrices, of the weights w·d and w·d². clock: (1,), the time that both are as of;
    updated.
    times: (rows,), or empty if each row that counts is one tick of the clock.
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
        age_states(state, squared, decay_over(now - clock[0], half_life))
        clock[0] = now
        sample_magnitudes(gram, block, rows)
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


@kernel
def decay_by_key(decays: Floats, clocks: Ints, codes: Ints, times: Ints, half_life: float) -> None:
    """Move each key's clock to its latest row, and give each row its decay as of then.

    decays: (rows rounded up to LANES,), filled here. clocks: (keys,). codes: (rows,). times: (rows,), or empty for
    ticks.
    """
    stamps = times if len(times) else np.empty(len(codes), np.int64)
    for r in range(len(codes)):
        if not len(times):
            stamps[r] = clocks[codes[r]] + 1
        clocks[codes[r]] = max(clocks[codes[r]], stamps[r])
    for r in range(len(codes)):
        decays[r] = clocks[codes[r]] - stamps[r]
    for r in range(0, len(codes), LANES):  # `decays` has room for whole spans
        spans(floats(decays))[0, r] = rounded(fade(spans(floats(decays))[0, r] / half_life))
