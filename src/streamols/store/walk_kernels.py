"""The fit after every row. Each lane walks its own stretch of the rows, with a state of its own.

A lane whose stretch is over stays on its last row with a weight of 0, and so writes the same answers again.
"""

from typing import Any

from ..compiler.double_double import high, rounded
from ..compiler.grids import Grid, below, floats, gather, matrix, nth
from ..compiler.jit import LANES, Floats2D, Floats4D, Ints, helper, inlined, kernel
from ..compiler.vectors import any_lane, counting, lane_max, smaller, splat, where
from ..core.decay_kernels import add_faded_row, age_states, fade
from ..core.factor import HALF_LIFE, Rule
from ..core.lanes import (
    ROWS,
    SQUARED,
    WORK_MATRICES,
    Outputs,
    load_lanes,
    tables_of,
    unpack,
    write_fits,
    write_forecasts,
)
from ..core.update import add_row, clear, merge

# Of a stretch: its rows in the table, and from a row to its place in the outputs.
FIRST, LAST, SHIFT = range(3)


@inlined
def _add_where(out: Grid, state: Grid, row: Grid, wanted: Any) -> None:
    """out = state + row in the lanes where `wanted` holds, and out = state in the others."""
    weight = where(wanted, high(row[0, 0]), 0.0)
    row[0, 0] = weight
    add_row(out, state, row, where(weight > 0.0, 1.0, 0.0))


@helper
def _reach_back(out: Grid, state: Grid, row: Grid, rows: Grid, places: Ints, start: Any, stop: Any) -> None:
    """out = state + the rows from `start` up to `stop`, in each lane."""
    while True:
        wanted = stop > start
        stop = where(wanted, stop - 1.0, stop)
        load_lanes(row, rows, stop, places)
        _add_where(out, state, row, wanted)
        state = out
        if not any_lane(stop > start):
            return


@helper
def _stretches_from(group: int, stretches: Floats2D) -> Any:
    """For the LANES stretches from number `group` on: their numbers, first rows, last rows and shifts."""
    stretch, plan = smaller(counting(group), len(stretches) - 1.0), floats(stretches)
    return stretch, gather(plan, stretch, FIRST), gather(plan, stretch, LAST), gather(plan, stretch, SHIFT)


@inlined
def record(
    out: tuple[Grid, ...],
    place: Any,
    work: Grid,
    fitted: Grid,
    rows: Grid,
    following: Any,
    places: Ints,
    rule: Rule,
) -> None:
    """Write a fit, and at the next place what it foresees of the following row, which is left in the work area."""
    spoiled = write_fits(out, place, work, fitted, rule)
    load_lanes(nth(work, ROWS), rows, following, places)
    write_forecasts(out, place + 1.0, work, rule, spoiled)


@kernel
def walk_on(
    memory: Floats4D,
    stretches: Floats2D,
    cells: Floats2D,
    squared_cells: Floats2D,
    steps: Floats2D,
    table: Floats2D,
    places: Ints,
    rule: Rule,
    out: Outputs,
) -> None:
    """The expanding or decaying fit after each row, and the prediction of the next.

    memory: laned work matrices. stretches: (stretches, 3), FIRST, LAST and SHIFT.
    cells, squared_cells: (stretches, cell_count), the packed state before each stretch; the second only under decay.
    steps: (rows, 2), under decay the half-lives that pass before each row, and the row's age.
    table: (rows, width), packed as (w, y, x...). places: (size,), where each column of the state lies in such a row.
    """
    state = matrix(memory)
    squared, row = nth(state, SQUARED), nth(state, ROWS)
    for group in range(0, len(stretches), LANES):
        stretch, first, last, shift = _stretches_from(group, stretches)
        unpack(state, floats(cells), stretch)
        if rule[HALF_LIFE]:
            unpack(squared, floats(squared_cells), stretch)
        load_lanes(row, floats(table), first, places)
        for step in range(int(lane_max(last - first)) + 1):
            index, active = smaller(first + step, last), first + step <= last
            if rule[HALF_LIFE]:
                age_states(state, squared, fade(where(active, gather(floats(steps), index, 0), 0.0)))
                row[0, 0] = where(active, row[0, 0], 0.0)
                add_faded_row(state, squared, row, rounded(fade(gather(floats(steps), index, 1))))
            else:
                _add_where(state, state, row, active)
            following = smaller(index + 1.0, len(table) - 1.0)
            record(tables_of(out), index + shift, state, state, floats(table), following, places, rule)


@kernel
def walk_windows(
    memory: Floats4D,
    stretches: Floats2D,
    starts: Floats2D,
    chunk: int,
    table: Floats2D,
    places: Ints,
    rule: Rule,
    out: Outputs,
) -> None:
    """The rolling fit after each row, for stretches in which every row's window begins at or before the stretch.

    A window is then the stretch so far plus some earlier rows, which are summed backwards, `chunk` steps at a time.
    starts: (rows, 1), the first row of each row's window. The other arrays are those of `walk_on`.
    """
    state, rows = matrix(memory), floats(table)
    window, row, older_row = nth(state, SQUARED), nth(state, ROWS), below(nth(state, ROWS), 1)
    checkpoints = nth(state, WORK_MATRICES)
    for group in range(0, len(stretches), LANES):
        _, first, last, shift = _stretches_from(group, stretches)
        length = int(lane_max(last - first)) + 1
        chunks = (length + chunk - 1) // chunk
        sums = nth(checkpoints, chunks)
        # Checkpoint c sums the rows before the stretch that the last window of chunk c holds.
        clear(state)
        later, stop = state, first
        for c in range(chunks - 1, -1, -1):
            start = gather(floats(starts), smaller(first + ((c + 1) * chunk - 1), last), 0)
            _reach_back(nth(checkpoints, c), later, older_row, rows, places, start, stop)
            later, stop = nth(checkpoints, c), start
        load_lanes(row, rows, first, places)
        for step in range(length):
            _add_where(state, state, row, first + step <= last)
            if step % chunk == 0:
                later, stop = nth(checkpoints, step // chunk), splat(-1.0)
                for s in range(min(chunk, length - step) - 1, -1, -1):
                    start = gather(floats(starts), smaller(first + (step + s), last), 0)
                    stop = where(stop < 0.0, start, stop)
                    _reach_back(nth(sums, s), later, older_row, rows, places, start, stop)
                    later, stop = nth(sums, s), start
            merge(window, state, nth(sums, step % chunk))
            index = smaller(first + step, last)
            following = smaller(index + 1.0, len(table) - 1.0)
            record(tables_of(out), index + shift, state, window, rows, following, places, rule)


@kernel
def plan_windows(
    starts: Floats2D, stretches: Floats2D, times: Ints, edges: Ints, bounds: Ints, span: int, longest: int
) -> int:
    """Find each row's window, and cut the rows into stretches of at most `longest`. Returns their number.

    starts, stretches: as `walk_windows` takes them; filled here. times: (rows,), in order within each key.
    edges: (keys + 1,), where each key's rows lie, stored ones first. bounds: (keys + 1,), where its new rows' fits go.
    """
    count = 0
    for s in range(len(edges) - 1):
        start, shift = edges[s], bounds[s + 1] - edges[s + 1]
        first = begun = bounds[s] - shift
        for i in range(first, edges[s + 1]):
            while times[start] <= times[i] - span:
                start += 1
            starts[i, 0] = start
            if i == first or start > begun or i - begun == longest:
                begun, stretches[count, FIRST], stretches[count, SHIFT] = i, i, shift
                count += 1
            stretches[count - 1, LAST] = i
    return count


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
