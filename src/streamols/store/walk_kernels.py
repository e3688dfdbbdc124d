"""The fit after every row. Each lane walks its own stretch of the rows, with a state of its own.

A lane whose stretch is over stays on its last row with a weight of 0, and so writes the same answers again.
memory: the laned work matrices of `core.lanes`. stretches: (count, 3 or more), whose columns are named below.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import typeof

from ..compiler.double_double import high, rounded
from ..compiler.grids import Grid, below, floats, gather, matrix, nth, packed_rows
from ..compiler.jit import LANES, Floats, Floats2D, Floats4D, Int8s, Ints, Ints2D, helper, inlined, kernel
from ..compiler.vectors import any_lane, counting, lane_max, larger, smaller, where
from ..core.decay_kernels import add_faded_row, age_states, fade
from ..core.factor import HALF_LIFE
from ..core.lanes import ROWS, SQUARED, WORK_MATRICES, load_row, unpack, write_fits, write_forecasts
from ..core.update import add_row, clear, merge

# Of a stretch: its first and last places, and the number of the state that it starts from.
FIRST, LAST, SOURCE = range(3)
# Of a window's stretch: its segment's first place, and from an earlier place to the stored row that it stands for.
ORIGIN, SHIFT = 2, 3


class PathArrays(NamedTuple):
    """What every walk reads and writes."""

    table: np.ndarray = np.empty((0, 0))  # (places, width), packed as (w, y, x...)
    times: np.ndarray = np.empty(0, np.int64)  # (places,), or empty if the model counts rows
    columns: np.ndarray = np.empty(0, np.int64)  # (size,), where each column of a state lies in a packed row
    rule: np.ndarray = np.empty(0)
    out: tuple[np.ndarray, ...] = (np.empty((0, 0)),) * 7  # `lanes.Outputs`, each (places + 1, figures)


Rows = Annotated[PathArrays, typeof(PathArrays())]


@inlined
def record(rows: Rows, place: Any, work: Grid, state: Grid, with_spread: bool) -> Any:
    """Write a state's fit, and at the next place what it foresees of that row, which is left in the work area.

    Returns what `solve_work` does.
    """
    solved = write_fits(rows.out, place, work, state, rows.rule, with_spread)
    load_row(nth(work, ROWS), floats(rows.table), smaller(place + 1.0, len(rows.table) - 1.0), rows.columns)
    # After the table's last place may come another thread's. The outputs' last row is spare.
    following = where(place + 1.0 < len(rows.table), place + 1.0, len(rows.out[0]) - 1.0)
    write_forecasts(rows.out, following, work, rows.rule, solved[0])
    return solved


@inlined
def load_states(work: Grid, cells: Floats2D, squared_cells: Floats2D, sources: Any) -> None:
    """Give each lane the packed state `cells[source]`, and under decay `squared_cells[source]`."""
    unpack(work, floats(cells), sources)
    if len(squared_cells):
        unpack(nth(work, SQUARED), floats(squared_cells), sources)


@inlined
def _add_where(out: Grid, state: Grid, row: Grid, wanted: Any) -> None:
    """out = state + row in the lanes where `wanted` holds, and out = state in the others."""
    row[0, 0] = weight = where(wanted, high(row[0, 0]), 0.0)
    add_row(out, state, row, where(weight > 0.0, 1.0, 0.0))


@inlined
def advance(work: Grid, wanted: Any, elapsed: Any, half_life: float) -> None:
    """Add the work area's row to its state where `wanted`. It is `elapsed` after the clock; if late, that is < 0."""
    squared, row = nth(work, SQUARED), nth(work, ROWS)
    if half_life:
        halvings, row[0, 0] = where(wanted, elapsed / half_life, 0.0), where(wanted, row[0, 0], 0.0)
        age_states(work, squared, fade(larger(halvings, 0.0)))
        add_faded_row(work, squared, row, rounded(fade(larger(-halvings, 0.0))))
    else:
        _add_where(work, work, row, wanted)


@kernel
def find_elapsed(elapsed: Floats, times: Ints, bounds: Ints, clocks: Ints) -> None:
    """For each place, its time less the latest before it in its segment; 0 for a segment's first.

    elapsed: (places,), filled here. times: (places,), or empty for ticks. bounds: (keys + 1,). clocks: (keys,).
    """
    for s in range(len(clocks)):
        clock, elapsed[bounds[s]] = clocks[s], 0.0
        for r in range(bounds[s] + 1, bounds[s + 1]):
            time = times[r] if len(times) else clock + 1
            elapsed[r], clock = time - clock, max(clock, time)


@kernel
def walk_on(
    memory: Floats4D, stretches: Floats2D, rows: Rows, cells: Floats2D, squared: Floats2D, elapsed: Floats
) -> None:
    """The expanding or decaying fit after each row, and the prediction of the next.

    cells, squared: (count, cell_count), the packed states before the stretches. elapsed: as `find_elapsed` gives it.
    The last two are empty without decay.
    """
    work, plan, half_life = matrix(memory), floats(stretches), rows.rule[HALF_LIFE]
    for group in range(0, len(stretches), LANES):
        members = smaller(counting(group), len(stretches) - 1.0)
        first, last = gather(plan, members, FIRST), gather(plan, members, LAST)
        load_states(work, cells, squared, gather(plan, members, SOURCE))
        load_row(nth(work, ROWS), floats(rows.table), first, rows.columns)
        for step in range(int(lane_max(last - first)) + 1):
            place = smaller(first + step, last)
            gap = gather(packed_rows(elapsed, 1), place, 0) if half_life else 0.0 * place
            advance(work, first + step <= last, gap, half_life)
            record(rows, place, work, work, False)


@helper
def _sum_backwards(
    sums: Grid, later: Grid, row: Grid, older: Any, stop: Any, wanted: tuple[Any, int, int]
) -> None:
    """sums[s] = later + the rows from the start of the window of place p + s·spacing up to `stop`, for s < count.

    wanted: p, spacing and count. older: what `walk_windows` knows of the rows before each lane's stretch.
    """
    (table, stored, columns, starts, origin, shift, last), (place, spacing, count) = older, wanted
    for s in range(count - 1, -1, -1):
        start, is_done = gather(starts, smaller(place + s * spacing, last), 0), False
        while not is_done:
            is_short = stop > start
            stop = where(is_short, stop - 1.0, stop)
            load_row(row, table, larger(stop, origin), columns)
            if any_lane(stop < origin):
                load_row(below(row, 1), stored, where(stop < origin, stop + shift, 0.0), columns)
                for j in range(len(columns)):
                    row[0, j] = where(stop < origin, row[1, j], row[0, j])
            _add_where(nth(sums, s), later, row, is_short)
            later, is_done = nth(sums, s), not any_lane(stop > start)


@kernel
def walk_windows(
    memory: Floats4D, stretches: Floats2D, rows: Rows, stored: Floats2D, starts: Floats2D, chunk: int
) -> None:
    """The rolling fit after each row, for stretches in which every row's window begins at or before the stretch.

    A window is then the stretch so far plus some earlier rows, which are summed backwards, `chunk` steps at a time.
    stored: (capacity, width), the rows that the windows held before. starts: as `plan_windows` gives them.
    """
    state, plan, table = matrix(memory), floats(stretches), floats(rows.table)
    window, row, spare_row = nth(state, SQUARED), nth(state, ROWS), below(nth(state, ROWS), 1)
    for group in range(0, len(stretches), LANES):
        members = smaller(counting(group), len(stretches) - 1.0)
        first, last = gather(plan, members, FIRST), gather(plan, members, LAST)
        origin, shift = gather(plan, members, ORIGIN), gather(plan, members, SHIFT)
        older = table, floats(stored), rows.columns, floats(starts), origin, shift, last
        length = int(lane_max(last - first)) + 1
        chunks = (length + chunk - 1) // chunk
        # Checkpoint c sums the rows before the stretch that the last window of chunk c holds.
        checkpoints, sums = nth(state, WORK_MATRICES), nth(state, WORK_MATRICES + chunks)
        clear(state)
        _sum_backwards(checkpoints, state, spare_row, older, first, (first + (chunk - 1), chunk, chunks))
        load_row(row, table, first, rows.columns)
        for c in range(chunks):
            place, count = first + c * chunk, min(chunk, length - c * chunk)
            stop = gather(floats(starts), smaller(place + (chunk - 1), last), 0)
            _sum_backwards(sums, nth(checkpoints, c), spare_row, older, stop, (place, 1, count))
            for s in range(count):
                _add_where(state, state, row, place + s <= last)
                merge(window, state, nth(sums, s))
                record(rows, smaller(place + s, last), state, window, False)


@kernel
def plan_windows(
    starts: Floats2D, cuts: Int8s, times: Ints, bounds: Ints, stored_times: Ints, held: Ints2D, limits: Ints
) -> None:
    """Find where each place's window starts, and cut the places into stretches.

    starts: (places, 1), filled here; the places just before a segment's first stand for the rows that its window holds.
    cuts: (places,), of zeros; gains 1 where a stretch begins. times: (places,), in order within a key, or empty.
    bounds: (keys + 1,). held: (keys, 2), each window's range of `stored_times`. limits: the span, and the most places
    in a stretch.
    """
    span, longest = limits[0], limits[1]
    for s in range(len(held)):
        origin, shift = bounds[s], held[s, 1] - bounds[s]
        start, begun, cuts[origin] = held[s, 0] - shift, origin, 1
        for i in range(origin, bounds[s + 1]):
            if len(times):
                while (times[start] if start >= origin else stored_times[start + shift]) <= times[i] - span:
                    start += 1
            else:  # the segment's first place has no row, and so does not count
                start = max(start, i - span + (i - span >= origin))
            starts[i, 0] = start
            if start > begun or i - begun == longest:
                begun, cuts[i] = i, 1


@kernel
def running_maximum(values: Ints, bounds: Ints) -> None:
    """A cumulative maximum in place, which restarts at each bound. values: (rows,). bounds: (keys + 1,)."""
    for s in range(len(bounds) - 1):
        for place in range(bounds[s] + 1, bounds[s + 1]):
            values[place] = max(values[place], values[place - 1])


@kernel
def find_known(known: Ints, due: Ints, now: Ints, bounds: Ints) -> None:
    """For each row, the last earlier row of its key whose label is due by then, or else the key's first place.

    known: (rows,), filled here. due: (rows,), ascending within each key. now: (rows,). bounds: (keys + 1,).
    """
    for s in range(len(bounds) - 1):
        for place in range(bounds[s], bounds[s + 1]):
            low, high = bounds[s], place - 1
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if due[middle] <= now[place] else (low, middle - 1)
            known[place] = low
