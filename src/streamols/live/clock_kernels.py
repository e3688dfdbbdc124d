"""Telling a stray time from a real gap, by the row that comes next. `live.clocks` gives the rule.

all_marks: (keys, 5), and marks: one row of it. shared: (2,). memory: about how long a row counts for, in nanoseconds.
"""

from typing import Any

import numpy as np

from ..compiler.grids import packed_rows
from ..compiler.jit import Bytes, Int8s, Ints, Ints2D, helper, kernel, row_kernel
from ..compiler.vectors import as_integer
from ..core.decay_kernels import NEVER

# A key's marks: the range of its trusted times, how well in order they come, the time of a leap in doubt, and the
# earliest time that has been set aside.
EARLIEST, LATEST, ORDER, LEAP, WAITING = range(5)
# What all keys share: the latest trusted time, and that of the row before.
NEWEST, PREVIOUS = range(2)
TRUSTED, STRAY, IN_DOUBT = range(3)
LEAPS, FAR_LEAPS, FAR_RANGES = 10.0, 1000.0, 4.0  # in memories, and in ranges of the key's other times
IN_ORDER, _MOST_ORDER, _ADVANCE = 8, 64, 4  # a row that advances the clock gains this, and any other loses 1


@helper
def stands_out(time: Any, earliest: Any, latest: Any, order: Any, memory: int) -> Any:
    """Whether a time is too far ahead of a key's others to trust, for one key or for arrays of them."""
    far = time - latest > np.maximum(FAR_LEAPS * memory, FAR_RANGES * (latest - earliest))
    return (time - latest > LEAPS * memory) & (far | (order >= IN_ORDER))


@helper
def _may_be_stray(marks: Ints, shared: Ints, memory: int, time: int) -> bool:
    if not memory:
        return False
    if marks[LATEST] == NEVER:
        return time - shared[PREVIOUS] > FAR_LEAPS * memory
    return time - shared[NEWEST] > LEAPS * memory and stands_out(
        time, marks[EARLIEST], marks[LATEST], marks[ORDER], memory
    )


@helper
def _trust(marks: Ints, shared: Ints, time: int) -> None:
    marks[ORDER] = (
        min(marks[ORDER] + _ADVANCE, _MOST_ORDER) if time >= marks[LATEST] else max(marks[ORDER] - 1, 0)
    )
    marks[EARLIEST] = time if marks[LATEST] == NEVER else min(marks[EARLIEST], time)
    marks[LATEST], shared[NEWEST] = max(marks[LATEST], time), max(shared[NEWEST], time)


@row_kernel
def trust_row(all_marks: Ints2D, shared: Ints, memory: int, code: int, stamp: Bytes) -> bool:
    """Record a time, unless it or the key's last is in doubt, or it may clear one that was set aside."""
    marks, time = all_marks[code], as_integer(packed_rows(stamp, 1)[0, 0])
    if marks[LEAP] != NEVER or _may_be_stray(marks, shared, memory, time):
        return False
    earliest, latest = min(marks[EARLIEST], time), max(marks[LATEST], time)
    if marks[WAITING] != NEVER and not stands_out(marks[WAITING], earliest, latest, marks[ORDER] - 1, memory):
        return False
    _trust(marks, shared, time)
    shared[PREVIOUS] = time
    return True


@helper
def _trust_at_once(marks: Ints, shared: Ints, memory: int, times: Ints) -> int:
    """Record all but the last of one key's times in a vectorised pass, if none leaps. Returns how many."""
    count = len(times) - _MOST_ORDER
    if (
        count < 1
        or marks[LEAP] != NEVER
        or (marks[LATEST] != NEVER and _may_be_stray(marks, shared, memory, times[0]))
    ):
        return 0
    earliest, latest, step = times[0], times[0], 0
    for r in range(count):
        earliest, latest = min(earliest, times[r + 1]), max(latest, times[r + 1])
        step = max(step, abs(times[r + 1] - times[r]))
    if memory and step > LEAPS * memory:
        return 0
    _trust(marks, shared, earliest)
    _trust(marks, shared, latest)
    return count


@kernel
def sift_times(
    verdicts: Int8s,
    refuted: Int8s,
    all_marks: Ints2D,
    shared: Ints,
    memory: int,
    targets: Ints,
    codes: Ints,
    times: Ints,
) -> int:
    """Give each row its verdict, and mark the keys whose leap from an earlier call proves stray.

    verdicts, times: (rows,). refuted, targets: (keys of the batch,). codes: (rows,), or empty.
    Row r is of key `targets[codes[r]]`, or with no `codes` of the one target. Returns how many rows leapt.
    """
    leaping_row, leaps = np.full(len(targets), -1), 0
    for r in range(
        0 if len(codes) else _trust_at_once(all_marks[targets[0]], shared, memory, times), len(times)
    ):
        key, time = codes[r] if len(codes) else 0, times[r]
        if targets[key] < 0:
            continue
        marks = all_marks[targets[key]]
        if marks[LEAP] != NEVER:
            stray = marks[LEAP] - time > (LEAPS if marks[LATEST] != NEVER else FAR_LEAPS) * memory
            if leaping_row[key] >= 0:
                verdicts[leaping_row[key]] = STRAY if stray else TRUSTED
            else:
                refuted[key] = stray
            if not stray:
                _trust(marks, shared, marks[LEAP])
            marks[LEAP] = NEVER
        if _may_be_stray(marks, shared, memory, time):
            marks[LEAP], leaping_row[key], verdicts[r] = time, r, IN_DOUBT
            leaps += 1
        else:
            _trust(marks, shared, time)
        shared[PREVIOUS] = time
    return leaps
