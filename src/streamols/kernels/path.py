"""The fit after every row. Each lane walks its own stretch of the rows, with a state of its own.

A lane whose stretch is over stays on its last row with a weight of 0, and so writes the same answers again.
"""

from typing import Any

import numpy as np

from ..compiler.grids import Grid, below, floats, gather, highs, matrix, nth, scatter, size_of
from ..compiler.jit import LANES, Floats2D, Floats4D, Ints, helper, kernel
from ..compiler.pairs import rounded
from ..compiler.vectors import any_lane, counting, lane_max, smaller, splat, where
from .factor import FACTOR_MATRICES, L2, Rule, fit, fitted_value
from .fading import age_states
from .halving import fade
from .inverse import residual_moments
from .lanes import load_lanes, underflows, write_coefficients, write_errors
from .spread import faded_df, observations, recursive_residual
from .update import add_row, clear, merge

# The work area's matrices. A window's checkpoints follow these, and then the sums of one chunk.
STATE, SQUARED, WINDOW, ROWS, MIDDLE, INVERSE, FACTOR = range(7)
PATH_MATRICES = FACTOR + FACTOR_MATRICES
EXPANDING, ROLLING, FADING = range(3)


@helper
def _reach_back(out: Grid, state: Grid, row: Grid, rows: Grid, places: Ints, start: Any, stop: Any) -> None:
    """out = state + the rows from `start` up to `stop`, in each lane."""
    while True:
        wanted = stop > start
        stop = where(wanted, stop - 1.0, stop)
        load_lanes(row, rows, stop, places)
        row[0, 0] = where(wanted, row[0, 0], 0.0)
        add_row(out, state, row, where(wanted, 1.0, 0.0))
        state = out
        if not any_lane(stop > start):
            return


@kernel
def walk(
    memory: Floats4D,
    table: Floats2D,
    places: Ints,
    stretches: Floats2D,
    steps: Floats2D,
    mode: int,
    chunk: int,
    rule: Rule,
    frequency: bool,
    offset: int,
    params: Floats2D,
    bse: Floats2D,
    sigma2: Floats2D,
    prediction: Floats2D,
    residuals: Floats2D,
) -> None:
    """Walk `stretches`, each (first row, last row) of the packed `table`, LANES at a time.

    Expanding and fading lanes start from the states in `memory`. For a rolling one, `steps` holds each row's
    window's first row. For a fading one it holds the half-lives that pass before each row, and the row's age.
    The fit after row i goes to place i − offset of the outputs, and what it foresees of the next row to the
    place after. An output with no rows is not wanted.
    """
    work, rows, size = matrix(memory), floats(table), size_of(matrix(memory))
    state, squared, factor, middle = (
        nth(work, STATE),
        nth(work, SQUARED),
        nth(work, FACTOR),
        nth(work, MIDDLE),
    )
    row, older_row, spare = nth(work, ROWS), below(nth(work, ROWS), 1), highs(below(nth(work, ROWS), 2))
    sandwiched = mode == FADING or (rule[L2] > 0.0 and len(bse) + len(residuals) > 0)
    for group in range(0, len(stretches), LANES):
        own = smaller(counting(group), len(stretches) - 1.0)
        first, last = gather(floats(stretches), own, 0), gather(floats(stretches), own, 1)
        length = int(lane_max(last - first)) + 1
        checkpoints, chunks = nth(work, PATH_MATRICES), (length + chunk - 1) // chunk
        sums = nth(checkpoints, chunks)
        if mode == ROLLING:
            # Checkpoint c sums the rows before the stretch that the last window of chunk c holds.
            clear(state)
            later, stop = state, first
            for c in range(chunks - 1, -1, -1):
                start = gather(floats(steps), smaller(first + ((c + 1) * chunk - 1), last), 0)
                _reach_back(nth(checkpoints, c), later, older_row, rows, places, start, stop)
                later, stop = nth(checkpoints, c), start
        load_lanes(row, rows, first, places)
        for step in range(length):
            index, active, fitted = smaller(first + step, last), first + step <= last, state
            count, weight = where(active, 1.0, 0.0), where(active, row[0, 0], 0.0)
            if mode == FADING:
                age_states(state, squared, fade(where(active, gather(floats(steps), index, 0), 0.0)))
                decay = rounded(fade(gather(floats(steps), index, 1)))
                row[0, 0] = weight * decay * decay
                add_row(squared, squared, row, count * decay * decay)
                count, weight = count * decay, weight * decay
            row[0, 0] = weight
            add_row(state, state, row, count)
            if mode == ROLLING:
                if step % chunk == 0:
                    later, stop = nth(checkpoints, step // chunk), splat(-1.0)
                    for s in range(min(chunk, length - step) - 1, -1, -1):
                        start = gather(floats(steps), smaller(first + (step + s), last), 0)
                        _reach_back(
                            nth(sums, s),
                            later,
                            older_row,
                            rows,
                            places,
                            start,
                            where(stop < 0.0, start, stop),
                        )
                        later, stop = nth(sums, s), start
                fitted = nth(work, WINDOW)
                merge(fitted, state, nth(sums, step % chunk))
            rank, rss = fit(factor, fitted, rule)
            if sandwiched:
                residual_moments(middle, factor, squared if mode == FADING else fitted)
            nobs = observations(fitted, frequency)
            df = faded_df(factor, middle, nobs) if mode == FADING else rounded(nobs) - rank
            spoiled = underflows(fitted, rule)
            error_variance, place = where((df > 0.0) & ~spoiled, rounded(rss) / df, np.nan), index - offset
            write_coefficients(params, place, factor, spoiled)
            scatter(floats(sigma2), place, 0, error_variance)
            if len(bse):
                write_errors(bse, place, factor, middle, nth(work, INVERSE), error_variance, sandwiched)
            load_lanes(row, rows, smaller(index + 1.0, len(table) - 1.0), places)
            scatter(floats(prediction), place + 1.0, 0, fitted_value(factor, row))
            if len(residuals):
                for j in range(size):
                    older_row[0, j] = row[0, j]
                residual = recursive_residual(older_row, spare, factor, middle, sandwiched)
                scatter(floats(residuals), place + 1.0, 0, residual)
