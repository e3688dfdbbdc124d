"""Sharing a batch's rows between threads."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from .errors import StreamolsError

Part = TypeVar("Part")
Ranges = Iterator[tuple[int, int]]

_WORTH_A_THREAD = 100_000  # nanoseconds of work; waking a thread takes about half of that
_limit: int | None = None
_alone = ContextVar("alone", default=False)
_pool: ThreadPoolExecutor
_guarded: "weakref.WeakSet[Guarded]" = weakref.WeakSet()


def set_threads(count: int | None) -> None:
    """Limit the threads that one call may use. None restores the default.

    The default is `OMP_NUM_THREADS`, which Dask, Spark and joblib set in their workers, or else every core.
    """
    global _limit
    if count is not None and (not isinstance(count, int) or count < 1):
        raise StreamolsError(f"the number of threads must be a positive integer or None, not {count!r}")
    _limit = count


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep this thread's calls to itself, as a task must when its engine already runs one on every core."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def thread_count() -> int:
    if _alone.get():
        return 1
    if _limit:
        return _limit
    if (outermost := os.environ.get("OMP_NUM_THREADS", "").split(",")[0]).isdigit():
        return max(1, int(outermost))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(nanoseconds: float) -> int:
    """How many threads a piece of work repays."""
    affordable = int(nanoseconds / _WORTH_A_THREAD)
    return min(thread_count(), affordable) if affordable > 1 else 1


def run_together(tasks: Sequence[Callable[[], Part]]) -> list[Part]:
    """Run each task in a thread, the first in this one. If several fail, the earliest one's error is raised."""
    others = [_pool.submit(task) for task in tasks[1:]]
    return [tasks[0](), *(future.result() for future in others)]


def share_rows(task: Callable[[Ranges], Part], length: int, step: int, row_cost: float) -> list[Part]:
    """Run `task` on consecutive stretches of rows, one for each thread, and return its results in order.

    A task gets its stretch as ranges of at most `step` rows, between which an error or an interrupt stops it.
    `row_cost` is a rough time for one row, in nanoseconds.
    """
    count = threads_for(length * min(row_cost, _WORTH_A_THREAD / 64))
    if count == 1:
        return [task((at, min(at + step, length)) for at in range(0, length, step))]
    abandoned = False

    def run(part: int) -> Part:
        start, stop = length * part // count, length * (part + 1) // count
        return task((at, min(at + step, stop)) for at in range(start, stop, step) if not abandoned)

    try:
        return run_together([partial(run, part) for part in range(count)])
    finally:
        abandoned = True


class Guarded:
    """An object with a lock that a forked child never inherits in its held state."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _guarded.add(self)

    def _recover(self) -> None:
        """Mend, in a forked child, what another thread was in the middle of."""


def _start_afresh() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "streamols", partial(_alone.set, True))  # no waiting on itself
    for owner in list(_guarded):
        if owner._lock.acquire(blocking=False):
            owner._lock.release()
        else:
            owner._lock = threading.RLock()
            owner._recover()


_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
