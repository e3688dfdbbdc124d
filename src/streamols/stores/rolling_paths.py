"""Paths of windows. Many rows in order go through the lanes; any others follow one another through the windows."""

import math

import numpy as np

from ..compiler.grids import EXTRA_ROWS, new_lane_matrices
from ..compiler.jit import LANES
from ..inputs.values import Name
from ..kernels.hashing import deal_rows
from ..kernels.lanes import WORK_MATRICES
from ..kernels.rule import Rule
from ..kernels.sliding import SPAN, follow_windows
from ..kernels.walk import FIRST, LAST, plan_windows, walk_windows
from ..states.cells import Fits
from ..states.packed import packed_places
from ..states.state import State
from ..threads import share_work, threads_for
from .backend import Segments, ranges
from .expanding import step_cost
from .slabs import Slabs

_LANE_MEMORY = 2**28  # bytes for one thread
_CACHED_BYTES = 2**20  # of sums kept for one chunk of a stretch


def _matrix_bytes(features: int) -> int:
    return 16 * LANES * (features + 2) * (features + 2 + EXTRA_ROWS)


def _chunk(features: int, length: int) -> int:
    return min(length, max(math.isqrt(length) + 1, _CACHED_BYTES // _matrix_bytes(features)))


def lanes_pay(slabs: Slabs, segments: Segments, features: int) -> bool:
    """Each lane first sums the window before its stretch, which a few rows do not repay."""
    rows, held = len(segments.table) - len(segments.targets), slabs.lengths(segments.targets)
    if rows <= 2 * LANES + held.sum() / min(len(held), LANES):
        return False
    longest = min(int(segments.lengths.max()), int(slabs.shared[SPAN]))
    memory = (WORK_MATRICES + 2 * _chunk(features, longest) + 2) * _matrix_bytes(features)
    return memory <= _LANE_MEMORY


def _after_held(
    slabs: Slabs, segments: Segments, stamps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The segments' rows and times, each after those of its window, and the edges between them."""
    held, lengths = slabs.held(segments.targets)[0], slabs.lengths(segments.targets)
    if not len(held):
        return segments.table.rows, stamps, segments.bounds
    edges = segments.bounds + np.append(0, np.cumsum(lengths))
    rows, times = np.empty((edges[-1], slabs.layout.width)), np.empty(edges[-1], np.int64)
    middles = edges[:-1] + lengths
    for places, new_rows, new_times in (
        (ranges(edges[:-1], middles), held.rows, held.times),
        (ranges(middles, edges[1:]), segments.table.rows, stamps),
    ):
        deal_rows(rows, places, new_rows)
        times[places] = new_times
    return rows, times, edges


def walk_in_lanes(
    slabs: Slabs, segments: Segments, stamps: np.ndarray, names: tuple[Name, ...], rule: Rule, fits: Fits
) -> None:
    """Write the path, and leave the windows as they are."""
    (table, times, edges), count, cost = (
        _after_held(slabs, segments, stamps),
        len(stamps),
        step_cost(len(names)),
    )
    starts, stretches = np.empty((len(table), 1)), np.empty((count, 3))
    longest = -(-count // (LANES * threads_for(count * cost / (2 * LANES))))
    stretches = stretches[
        : plan_windows(starts, stretches, times, edges, segments.bounds, slabs.shared[SPAN], longest)
    ]
    if len(segments.targets) > 1:  # so that lanes end together
        stretches = stretches[np.argsort(stretches[:, FIRST] - stretches[:, LAST], kind="stable")]
    lengths = stretches[:, LAST] - stretches[:, FIRST] + 1
    chunk, rest = (
        _chunk(len(names), int(lengths.max())),
        (table, packed_places(slabs.layout, names), rule, tuple(fits)),
    )

    def walk(own: slice) -> None:
        memory = new_lane_matrices(len(names) + 2, WORK_MATRICES + -(-int(lengths.max()) // chunk) + chunk)[0]
        walk_windows(memory, stretches[own], starts, chunk, *rest)

    share_work(walk, lengths * cost / LANES, LANES)


def follow_rows(
    slabs: Slabs, segments: Segments, stamps: np.ndarray, names: tuple[Name, ...], rule: Rule, fits: Fits
) -> None:
    """Write the path while inserting its rows, for which the windows must have room and stacks."""
    columns = State(slabs.layout.names, slabs.spare).columns(names)
    rest = (
        columns,
        stamps,
        segments.table.rows,
        packed_places(slabs.layout, names),
        rule,
        tuple(fits),
    )

    def follow(own: slice) -> None:
        memory, bounds = (
            new_lane_matrices(len(columns), WORK_MATRICES)[0],
            segments.bounds[own.start : own.stop + 1],
        )
        follow_windows(
            memory, slabs.new_spare(), segments.targets[own], bounds, slabs.arrays, slabs.stacks, *rest
        )

    if len(segments.targets) == 1:
        return follow(slice(0, 1))
    return share_work(follow, segments.lengths * 2 * step_cost(len(names)))
