"""The fit after every row, in vector lanes: the rows are cut into stretches, and each lane walks one."""

import math

import numpy as np

from ..compiler.grids import EXTRA_ROWS, new_lane_matrices
from ..compiler.jit import LANES
from ..core.decay_kernels import plan_fading
from ..core.groups import Fits, StateRows
from ..core.lanes import WORK_MATRICES
from ..data.batch import NO_INTS
from ..data.key_kernels import deal_rows
from ..data.packed import Packed, packed_places
from ..threads import share_work, thread_count, threads_for
from .schema import Schema
from .table import Names, Segments, StateTable, ranges
from .walk_kernels import FIRST, LAST, plan_windows, walk_on, walk_windows

_LANE_MEMORY = 2**28  # bytes for one thread
_CACHED_BYTES = 2**20  # of sums kept for one chunk of a stretch
_STRETCH_COST = 60_000  # nanoseconds to find the states from which one more round of stretches starts


def step_cost(features: int) -> float:
    """Nanoseconds for a row in every lane."""
    return 100 + (features + 2) ** 3 / 2


def walk_from_states(
    states: StateTable,
    clocks: np.ndarray,
    segments: Segments,
    names: Names,
    fits: Fits,
) -> None:
    """`StateTable.walk` for states that only grow or fade. Under decay, `clocks` has each segment's.

    Long segments are cut into stretches, whose first states are found by learning the rows in the ordinary way.
    """
    table, bounds, schema = segments.packed, segments.bounds, states.schema
    cost, half_life = step_cost(len(names)), schema.method.half_life
    rounds = max(1, min(math.isqrt(int(len(table) * cost / _STRETCH_COST)), LANES * thread_count()))
    longest = -(-len(table) // rounds)
    starts = bounds[:-1] + np.arange(0, segments.lengths.max(), longest)[:, None]  # by round and segment
    stops, origins = np.minimum(starts + longest, bounds[1:]), []
    stretches = np.stack([starts, stops - 1, np.zeros(starts.shape)], axis=-1)[starts < stops]
    starts[0] += 1  # past the rows of weight 0
    for turn, (first, stop) in enumerate(zip(starts, stops, strict=True)):
        chosen = np.flatnonzero(first < stop) if turn else np.arange(len(first))
        origins.append(states.cells(names, segments.targets[chosen]))
        if len((rows := segments.rows_between(first[chosen], stop[chosen], chosen))[0]):
            states.learn_packed(*rows)
    cells = StateRows(*map(np.concatenate, zip(*origins, strict=True))) if len(origins) > 1 else origins[0]
    if len(segments.targets) > 1 and np.ptp(lengths := stretches[:, 1] - stretches[:, 0]):
        order = np.argsort(-lengths, kind="stable")  # so that lanes end together
        stretches, cells = stretches[order], cells.chosen(order)
    steps = np.empty((len(table) * bool(half_life), 2))
    if half_life:
        plan_fading(steps, table.times if schema.spec.counts_time else NO_INTS, bounds, clocks, half_life)
    rule = schema.method.rule(names)
    rest = steps, table.rows, packed_places(table.layout, names), rule, tuple(fits)

    def walk(share: slice) -> None:
        walk_on(
            new_lane_matrices(len(names) + 2, WORK_MATRICES)[0], stretches[share], *cells.chosen(share), *rest
        )

    share_work(walk, (stretches[:, 1] - stretches[:, 0] + 1) * cost / LANES, LANES)


def _matrix_bytes(features: int) -> int:
    return 16 * LANES * (features + 2) * (features + 2 + EXTRA_ROWS)


def _chunk(features: int, length: int) -> int:
    return min(length, max(math.isqrt(length) + 1, _CACHED_BYTES // _matrix_bytes(features)))


def lanes_pay(segments: Segments, held: np.ndarray, span: int, features: int) -> bool:
    """Each lane first sums the window before its stretch, which a few rows do not repay.

    `held` has the number of rows in each segment's window.
    """
    rows = len(segments.packed) - len(segments.targets)
    if rows <= 2 * LANES + held.sum() / min(len(held), LANES):
        return False
    longest = min(int(segments.lengths.max()), span)
    memory = (WORK_MATRICES + 2 * _chunk(features, longest) + 2) * _matrix_bytes(features)
    return memory <= _LANE_MEMORY


def _after_held(
    segments: Segments, stamps: np.ndarray, held: Packed, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The segments' rows and times, each after those of its window, and the edges between them."""
    if not len(held):
        return segments.packed.rows, stamps, segments.bounds
    edges = segments.bounds + np.append(0, np.cumsum(lengths))
    rows, times = np.empty((edges[-1], held.layout.width)), np.empty(edges[-1], np.int64)
    middles = edges[:-1] + lengths
    for places, new_rows, new_times in (
        (ranges(edges[:-1], middles), held.rows, held.times),
        (ranges(middles, edges[1:]), segments.packed.rows, stamps),
    ):
        deal_rows(rows, places, new_rows)
        times[places] = new_times
    return rows, times, edges


def walk_in_lanes(
    schema: Schema,
    segments: Segments,
    stamps: np.ndarray,
    held: Packed,
    lengths: np.ndarray,
    names: Names,
    fits: Fits,
) -> None:
    """Write the path of windows whose rows come in order, and leave the windows as they are.

    `stamps` has the time of each place. `held` has the windows' rows end to end, and `lengths` how many each has.
    """
    table, times, edges = _after_held(segments, stamps, held, lengths)
    count, cost = len(stamps), step_cost(len(names))
    starts, stretches = np.empty((len(table), 1)), np.empty((count, 3))
    longest = -(-count // (LANES * threads_for(count * cost / (2 * LANES))))
    planned = plan_windows(starts, stretches, times, edges, segments.bounds, schema.spec.span, longest)
    stretches = stretches[:planned]
    if len(segments.targets) > 1:  # so that lanes end together
        stretches = stretches[np.argsort(stretches[:, FIRST] - stretches[:, LAST], kind="stable")]
    steps = stretches[:, LAST] - stretches[:, FIRST] + 1
    chunk = _chunk(len(names), int(steps.max()))
    rest = table, packed_places(schema.layout, names), schema.method.rule(names), tuple(fits)

    def walk(share: slice) -> None:
        memory = new_lane_matrices(len(names) + 2, WORK_MATRICES + -(-int(steps.max()) // chunk) + chunk)[0]
        walk_windows(memory, stretches[share], starts, chunk, *rest)

    share_work(walk, steps * cost / LANES, LANES)
