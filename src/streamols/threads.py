"""What this process may use of the machine, and sharing a batch's rows between its cores."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from .errors import StreamolsError

CGROUP = Path("/sys/fs/cgroup")
_ALWAYS_AFFORDABLE = 2**28  # bytes
_SHARE_OF_MEMORY = 3  # growing an array, or changing it so that the change can be taken back, needs copies


def _container_limit(*files: str) -> float:
    """A container's limit: the first number in these files, over the second if there is one."""
    with suppress(OSError, ValueError):  # "max" is no limit
        amount, *period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
        return amount / math.prod(period) if amount > 0 else math.inf
    return math.inf


@cache
def _cpu_quota() -> float:
    return min(_container_limit("cpu.max"), _container_limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, _cpu_quota()))


def _memory() -> float:
    if os.name != "posix":
        return math.inf
    import resource

    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        address_space if address_space > 0 else math.inf,
        _container_limit("memory.max"),
        _container_limit("memory/memory.limit_in_bytes"),
    )


def refuse_past_memory(size: float, what: str) -> None:
    """Refuse a state of so many bytes if it is past a third of the memory."""
    if size > _ALWAYS_AFFORDABLE and size > (limit := _memory() / _SHARE_OF_MEMORY):
        raise StreamolsError(
            f"{what} would take {size / 1e9:,.1f} GB, past the limit of a third of the memory ({limit / 1e9:,.1f} GB)"
        )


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
    return core_count()


def threads_for(nanoseconds: float) -> int:
    """How many threads a piece of work repays."""
    affordable = int(nanoseconds / _WORTH_A_THREAD)
    return min(thread_count(), affordable) if affordable > 1 else 1


def run_together(
    tasks: Sequence[Callable[[], Part]], abandon: Callable[[], object] = lambda: None
) -> list[Part]:
    """Run each task in a thread, the first in this one. If several fail, the earliest one's error is raised."""
    others = []
    with suppress(RuntimeError):  # the pool takes no work once the main thread has returned
        for task in tasks[1:]:
            others.append(_pool.submit(task))
    try:
        calls = tasks[0], *(future.result for future in others), *tasks[1 + len(others) :]
        return [call() for call in calls]
    except BaseException:
        abandon()
        wait(others)  # they may be changing what the caller is about to put back
        raise


def share_rows(task: Callable[[Ranges], Part], length: int, step: int, row_cost: float) -> list[Part]:
    """Run `task` on consecutive stretches of rows, one for each thread, and return its results in order.

    A task gets its stretch as ranges of at most `step` rows, between which an error or an interrupt stops it.
    `row_cost` is a rough time for one row, in nanoseconds.
    """
    row_cost = min(row_cost, _WORTH_A_THREAD / 64)
    count = threads_for(length * row_cost)
    if count == 1:
        return [task((at, min(at + step, length)) for at in range(0, length, step))]
    abandoned = threading.Event()
    lead = int(_WORTH_A_THREAD / 2 / row_cost)  # rows that this thread does while the others wake
    edges = [0, *(lead + (length - lead) * part // count for part in range(1, count + 1))]

    def run(part: int) -> Part:
        start, stop = edges[part : part + 2]
        return task((at, min(at + step, stop)) for at in range(start, stop, step) if not abandoned.is_set())

    return run_together([partial(run, part) for part in range(count)], abandoned.set)


def share_work(task: Callable[[slice], None], costs: np.ndarray, multiple: int = 1) -> None:
    """Run `task` on consecutive slices of items that cost these nanoseconds, cut at multiples of `multiple`."""
    spent = np.cumsum(costs)
    count = threads_for(spent[-1])
    evenly = np.searchsorted(spent, spent[-1] * np.arange(1, count) / count) + 1
    cuts = (evenly + multiple // 2) // multiple * multiple
    edges = sorted({0, *np.minimum(cuts, len(costs)).tolist(), len(costs)})
    run_together([partial(task, slice(*ends)) for ends in pairwise(edges)])


class Guarded:
    """An object with a lock that a forked child never inherits in its held state."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _guarded.add(self)

    def recover(self) -> None:
        """Mend, in a forked child, what another thread was in the middle of."""


def _start_afresh() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "streamols", partial(_alone.set, True))  # no waiting on itself
    for owner in list(_guarded):
        if owner.lock.acquire(blocking=False):
            owner.lock.release()
        else:
            owner.lock = threading.RLock()
            owner.recover()


_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
