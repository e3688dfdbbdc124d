"""What this process may use of the machine."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from .errors import StreamolsError

CGROUP = Path("/sys/fs/cgroup")
_ALWAYS_AFFORDABLE = 2**28  # bytes
_SHARE_OF_MEMORY = 3  # growing an array, or changing it so that the change can be taken back, needs copies


def _limit(*files: str) -> float:
    """A container's limit: the first number in these files, over the second if there is one."""
    with suppress(OSError, ValueError):  # "max" is no limit
        amount, *period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
        return amount / math.prod(period) if amount > 0 else math.inf
    return math.inf


@cache
def _cpu_quota() -> float:
    return min(_limit("cpu.max"), _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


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
        _limit("memory.max"),
        _limit("memory/memory.limit_in_bytes"),
    )


def refuse_past_memory(size: float, what: str) -> None:
    """Refuse a state of so many bytes if it is past a third of the memory."""
    if size > _ALWAYS_AFFORDABLE and size > (limit := _memory() / _SHARE_OF_MEMORY):
        raise StreamolsError(
            f"{what} would take {size / 1e9:,.1f} GB, past the limit of a third of the memory ({limit / 1e9:,.1f} GB)"
        )
