"""Paths of states that only grow or fade. Long segments are cut into stretches, whose first states are found by
learning the rows in the ordinary way; the lanes then walk all the stretches at once."""

import math
from collections.abc import Callable

import numpy as np

from ..compiler.grids import new_lane_matrices
from ..compiler.jit import LANES
from ..inputs.batch import NO_INTS
from ..inputs.values import Name
from ..kernels.fading import plan_fading
from ..kernels.lanes import WORK_MATRICES
from ..kernels.walk import running_maximum, walk_on
from ..states.cells import Cells, Fits, has_nonzero
from ..states.packed import Packed, packed_places
from ..threads import share_work, thread_count
from .backend import Backend, Owners, Segments
from .undo import Undo

_STRETCH_COST = 60_000  # nanoseconds to find the states from which one more round of stretches starts


def step_cost(features: int) -> float:
    """Nanoseconds for a row in every lane."""
    return 100 + (features + 2) ** 3 / 2


def walk_from_states(
    backend: Backend,
    learn: Callable[[Packed, Owners, Undo], None],
    clocks: np.ndarray,
    segments: Segments,
    names: tuple[Name, ...],
    fits: Fits,
    undo: Undo,
) -> None:
    """`Backend.walk`, given the way to learn packed rows and, under decay, each segment's clock."""
    table, bounds, schema = segments.table, segments.bounds, backend.schema
    cost, half_life = step_cost(len(names)), schema.method.half_life
    rounds = max(1, min(math.isqrt(int(len(table) * cost / _STRETCH_COST)), LANES * thread_count()))
    longest = -(-len(table) // rounds)
    starts = bounds[:-1] + np.arange(0, segments.lengths.max(), longest)[:, None]  # by round and segment
    stops, origins = np.minimum(starts + longest, bounds[1:]), []
    stretches = np.stack([starts, stops - 1, np.zeros(starts.shape)], axis=-1)[starts < stops]
    starts[0] += 1  # past the rows of weight 0
    for turn, (first, stop) in enumerate(zip(starts, stops, strict=True)):
        chosen = np.flatnonzero(first < stop) if turn else np.arange(len(first))
        origins.append(backend.cells(names, segments.targets[chosen]))
        if len((rows := segments.rows_between(first[chosen], stop[chosen], chosen))[0]):
            learn(*rows, undo)
    order = np.argsort(stretches[:, 0] - stretches[:, 1], kind="stable")  # so that lanes end together
    stretches, cells = stretches[order], Cells(*map(np.concatenate, zip(*origins, strict=True))).chosen(order)
    steps = np.empty((len(table) * bool(half_life), 2))
    if half_life:
        plan_fading(steps, table.times if schema.spec.counts_time else NO_INTS, bounds, clocks, half_life)
    rule = schema.method.rule(names)
    rest = steps, table.rows, packed_places(table.layout, names), rule, tuple(fits)

    def walk(own: slice) -> None:
        walk_on(
            new_lane_matrices(len(names) + 2, WORK_MATRICES)[0], stretches[own], *cells.chosen(own), *rest
        )

    share_work(walk, (stretches[:, 1] - stretches[:, 0] + 1) * cost / LANES, LANES)


def presence_so_far(backend: Backend, segments: Segments, name: Name) -> np.ndarray:
    """`Backend.presence`, where no row ever leaves."""
    used = (segments.table.column(name) != 0).astype(np.int64)
    used[segments.bounds[:-1]] = has_nonzero(backend.cells((name,), segments.targets).plain)
    running_maximum(used, segments.bounds)
    return used > 0
