"""The path of a rolling fit: rows that come in order go through the lanes, and late ones singly."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..compiler.grids import new_lane_matrices
from ..compiler.jit import LANES
from ..kernels.path import PATH_MATRICES, ROLLING
from ..kernels.window import plan_stretches
from ..states.window import Window
from ..threads import run_together, threads_for
from .paths import Recorder

_ROW_COST = 100_000  # nanoseconds for a row that goes singly
_CACHED_BYTES = 2**19  # of sums kept for one chunk of a stretch


def learn_recording(recorder: Recorder, window: Callable[[], Window]) -> None:
    """`window` gives the model's window as it is at the time."""
    times, held_times = recorder.packed.times, window().held().times
    late = []
    if times is not None and held_times is not None:
        clocks = np.maximum.accumulate(np.append(held_times[-1:], times))[len(held_times[-1:]) :]
        late = np.flatnonzero(times < clocks).tolist()
    start = 0
    for stop in (*late, len(recorder.packed)):
        _learn_in_order(recorder, window(), start, stop)
        start = min(stop + 1, len(recorder.packed))
        recorder.by_row(stop, start)


def _learn_in_order(recorder: Recorder, window: Window, start: int, stop: int) -> None:
    held, run, count = window.held(), recorder.packed[start:stop], stop - start
    # Each lane first sums the window before its stretch, which a few rows do not repay.
    if (
        (count - 2) * _ROW_COST < len(held) * recorder.step_cost / 4
        or not count
        or not recorder.fits_in_lanes(2 * _chunk(recorder, count) + 2)
    ):
        return recorder.by_row(start, stop)
    old_times = np.arange(-len(held), 0) if held.times is None else held.times
    times = np.arange(count) if run.times is None else run.times
    # Only the rows whose windows reach back into the old one need a table joined to it.
    head = int(np.searchsorted(times, old_times[-1] + window.span)) if len(held) else 0
    if head:
        table = np.concatenate([held.rows, recorder.packed.rows[start : start + head + 1]])
        _walk(recorder, table, np.append(old_times, times[:head]), len(held), len(held) - start, window.span)
    if head < count:
        _walk(recorder, recorder.packed.rows[start:], times, head, -start, window.span)
    recorder.model._learn_packed(run)


def _chunk(recorder: Recorder, length: int) -> int:
    return min(length, max(math.isqrt(length) + 1, 2 * _CACHED_BYTES // recorder.lane_bytes))


def _walk(
    recorder: Recorder, table: np.ndarray, times: np.ndarray, first: int, offset: int, span: int
) -> None:
    count = len(times) - first
    threads = threads_for(count * recorder.step_cost / (2 * LANES))
    starts, stretches = np.empty((len(times), 1)), np.empty((count, 2))
    stretches = stretches[
        : plan_stretches(starts, stretches, times, first, span, -(-count // (LANES * threads)))
    ]
    longest = int((stretches[:, 1] - stretches[:, 0]).max()) + 1
    chunk, walks = _chunk(recorder, longest), []
    for own in np.array_split(stretches, min(threads, len(stretches))):
        memory = new_lane_matrices(recorder.size, PATH_MATRICES + -(-longest // chunk) + chunk)[0]
        walks.append(partial(recorder.walk, memory, table, offset, own, starts, ROLLING, chunk))
    run_together(walks)
