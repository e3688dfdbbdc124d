"""The fit after every row, in vector lanes.

A batch's rows are sorted by key into segments. Those are cut into stretches, and each lane walks one.
"""

import math
from collections.abc import Callable

import numpy as np

from ..compiler.grids import EXTRA_ROWS, new_lane_matrices
from ..compiler.jit import LANES
from ..core.groups import Fits, StateRows
from ..core.lanes import WORK_MATRICES
from ..data.batch import NO_INTS, Batch
from ..data.key_kernels import deal_rows, number_rows
from ..data.packed import Packed, pack, packed_places
from ..threads import Ranges, one_thread, share_rows, share_work, threads_for
from .schema import Schema
from .table import Codes, Names, Owners, Segments, StateTable, stretches_of
from .walk_kernels import FIRST, LAST, PathArrays, find_elapsed, plan_windows, walk_on, walk_windows

_LANE_MEMORY = 2**28  # bytes for one thread
_CACHED_BYTES = 2**20  # of sums kept for one chunk of a stretch
PART = 2**15  # rows of a long batch that a thread packs and walks at once
_STRETCH_COST = 60_000  # nanoseconds to find the states from which one more round of stretches starts
_ALL_COUNT = np.empty(0, np.int8)


def bounds_of(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(counts))


def numbered(codes: np.ndarray, cursors: np.ndarray, counts: np.ndarray = _ALL_COUNT) -> np.ndarray:
    """For each row, its code's cursor plus the rows of that code which have counted so far."""
    places = np.empty(len(codes), np.int64)
    number_rows(places, cursors.copy(), codes, counts)
    return places


def segments_of(packed: Packed, counted: Codes, owners: Owners, length: int) -> tuple[Segments, Codes]:
    """The packed rows, which start with a spare one, sorted by key; and the place of the fit after each row."""
    if len(owners.targets) == 1 and isinstance(counted, slice):
        return Segments(packed, owners.targets, np.array([0, len(packed)])), slice(1, len(packed))
    codes, counts = owners.all_codes(length), np.zeros(0 if isinstance(counted, slice) else length, np.int8)
    counts[counted] = 1
    bounds = bounds_of(np.bincount(codes[counted], minlength=len(owners.targets)) + 1)
    after = numbered(codes, bounds[:-1], counts)
    if len(owners.targets) > 1:
        rows, places, given = np.empty((bounds[-1], packed.layout.width)), after[counted], packed[1:]
        rows[bounds[:-1]] = 0.0

        def deal(parts: Ranges) -> None:
            for start, stop in parts:
                deal_rows(rows, places[start:stop], given.rows[start:stop])

        share_rows(deal, len(given), 2**20, 10)
        times = np.zeros(len(rows) * bool(len(packed.times)), np.int64)
        if len(times):
            times[places] = given.times
        packed = Packed(packed.layout, rows, times, packed.weighted)
    return Segments(packed, owners.targets, bounds), after


def step_cost(features: int) -> float:
    """Nanoseconds for a row in every lane."""
    return 100 + (features + 2) ** 3 / 2


def path_arrays(schema: Schema, packed: Packed, names: Names, fits: Fits) -> PathArrays:
    times = packed.times if schema.spec.counts_time else NO_INTS
    columns = packed_places(packed.layout, names)
    return PathArrays(packed.rows, times, columns, schema.method.rule(names), tuple(fits))


def in_lanes(
    kernel: Callable[..., None], stretches: np.ndarray, rows: PathArrays, *rest: object, sums: int = 0
) -> None:
    """Share the stretches among threads, each of which calls `kernel(memory, its stretches, rows, *rest)`.

    The memory has so many `sums` after the work matrices. The kernel may change its stretches.
    """
    size, steps = len(rows.columns), stretches[:, LAST] - stretches[:, FIRST] + 1
    ordered = stretches.take(order := np.argsort(-steps, kind="stable"), axis=0)  # so that lanes end together

    def walk(share: slice) -> None:
        kernel(new_lane_matrices(size, WORK_MATRICES + sums)[0], ordered[share], rows, *rest)

    share_work(walk, steps[order] * (2 * step_cost(size - 2) / LANES), LANES)
    stretches[order] = ordered


def walk_from_states(self: StateTable, segments: Segments, names: Names, fits: Fits) -> None:
    """`StateTable.walk` for states that only grow or fade.

    Long segments are cut into stretches, whose first states are found by learning the rows in the ordinary way.
    """
    (packed, targets, bounds), clocks = segments, self.clocks(segments.targets)
    cost = len(packed) * step_cost(len(names))
    rounds = min(math.isqrt(int(cost / _STRETCH_COST)), LANES * threads_for(cost))
    longest = -(-len(packed) // max(rounds, 1))
    starts = bounds[:-1] + np.arange(0, segments.lengths.max(), longest)[:, None]  # by round and segment
    stops, origins = np.minimum(starts + longest, bounds[1:]), []
    firsts = starts[exists := starts < stops]
    stretches = np.column_stack([firsts, stops[exists] - 1, np.arange(len(firsts), dtype=float)])
    starts[0] += 1  # past the rows of weight 0
    for first, stop, chosen in zip(starts, stops, exists, strict=True):
        origins.append(self.cells(names, targets[chosen]))
        if (first < stop).any():
            self.learn_packed(*stretches_of(packed, first[chosen], stop[chosen], targets[chosen]))
    cells = StateRows(*map(np.concatenate, zip(*origins, strict=True))) if len(origins) > 1 else origins[0]
    rows = path_arrays(self.schema, packed, names, fits)
    if len(elapsed := np.empty(len(packed) if len(cells.squared) else 0)):
        find_elapsed(elapsed, rows.times, bounds, clocks)
    in_lanes(walk_on, stretches, rows, *cells, elapsed)


def _matrix_bytes(features: int) -> int:
    return 16 * LANES * (features + 2) * (features + 2 + EXTRA_ROWS)


def _chunk(features: int, length: int) -> int:
    """How many of a stretch's backward sums are kept at once."""
    return min(length, max(math.isqrt(length) + 1, _CACHED_BYTES // _matrix_bytes(features)))


def lanes_fit(features: int, longest: int) -> bool:
    """Whether a thread can afford the sums for stretches of this length."""
    return (WORK_MATRICES + 2 * _chunk(features, longest) + 2) * _matrix_bytes(features) <= _LANE_MEMORY


def lanes_pay(segments: Segments, held: np.ndarray, span: int, features: int) -> bool:
    """Each lane first sums the window before its stretch, which a few rows do not repay.

    `held` has the number of rows in each segment's window.
    """
    is_long = len(segments.packed) - len(held) > 2 * LANES + held.sum() / min(len(held), LANES)
    return is_long and lanes_fit(features, min(int(segments.lengths.max()), span))


def walk_in_lanes(rows: PathArrays, bounds: np.ndarray, stored: Packed, held: np.ndarray, span: int) -> None:
    """Write the path of windows whose rows come in order, and leave the windows as they are.

    bounds: (keys + 1,), of the segments. held: (keys, 2), the range of `stored` that each window holds.
    """
    count, features = len(rows.table), len(rows.columns) - 2
    starts, cuts = np.empty((count, 1)), np.zeros(count, np.int8)
    longest = -(-count // (LANES * threads_for(count * step_cost(features) / (2 * LANES))))
    plan_windows(starts, cuts, rows.times, bounds, stored.times, held, np.array([span, longest]))
    firsts = np.flatnonzero(cuts.view(bool))
    stops, keys = np.append(firsts[1:], count), np.searchsorted(bounds, firsts, "right") - 1
    stretches = np.column_stack([firsts, stops - 1.0, bounds[keys], held[keys, 1] - bounds[keys]])
    chunk = _chunk(features, steps := int((stops - firsts).max()))
    in_lanes(walk_windows, stretches, rows, stored.rows, starts, chunk, sums=-(-steps // chunk) + chunk)


def walk_in_parts(schema: Schema, batch: Batch, names: Names, fits: Fits) -> Packed:
    """Write the path of a lone window of rows, from where the batch has filled it. Returns the last window's rows.

    Every row must count. Each thread then packs a part and the window before it, and walks that, so the path needs
    little memory beside its output.
    """
    layout, span = schema.layout, schema.spec.span

    def walk(parts: Ranges) -> None:
        with one_thread():
            for start, stop in parts:
                window = pack(batch, layout, range(start, start + span))[0]
                packed = pack(batch, layout, range(start + span, stop + span), lead=1)[0]
                rows = path_arrays(schema, packed, names, Fits(*(values[start + span :] for values in fits)))
                walk_in_lanes(rows, np.array([0, len(packed)]), window, np.array([[0, span]]), span)

    places = -(-PART // (LANES * span)) * LANES * span  # which fill every lane
    share_rows(walk, batch.length - span, places - 1, step_cost(len(names)) / LANES)
    return pack(batch, layout, range(batch.length - span, batch.length))[0]
