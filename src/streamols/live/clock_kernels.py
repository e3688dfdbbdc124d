"""Telling a stray time from a real gap, by the rows that come next. `live.clocks` gives the rule.

all_marks: (keys, MARKS), and marks: one row of it. spare: (MARKS,), work space. rule: (4,): the memory, which is
about how long a row counts for, and the age at which a row is too late, both in nanoseconds; whether a gate may set
aside the rows after a gap, so that the state's clock stays behind; and whether no row may step back, as with lags.
"""

from typing import Any

import numpy as np

from ..compiler.grids import packed_rows
from ..compiler.jit import Bytes, Int8s, Ints, Ints2D, helper, inlined, kernel, row_kernel
from ..compiler.vectors import as_integer
from ..core.decay_kernels import NEVER
from ..data.times import FARTHEST

PATIENCE = 8  # rows in doubt, for a key whose rows come in order; any other has one
# A key's marks: the range of its trusted times; its latest time, trusted or not; the earliest that is set aside; the
# last that came too late; a score of how well in order its rows come; how many on end came too late, net of those
# that stepped back; and how many are in doubt, and their times.
EARLIEST, TRUSTED, LATEST, WAITING, LAST_LATE, ORDER, LATE_STREAK, DOUBTS, DOUBTFUL = range(9)
MARKS = DOUBTFUL + PATIENCE + 1
# The bits of a row's verdict: it came too late; its key has or had rows in doubt; it shows some of those to be stray;
# it clears some that were set aside; it ends a streak that deserves a warning; it is late only if the state
# has crossed the last gap too, or steps back and may not; it has taken some rows out of its stretch.
IS_LATE, IN_DOUBT, REFUTES, CLEARS, WARNS, CHECKS, SPLITS = 1, 2, 4, 8, 16, 32, 64
EVENT = REFUTES | CLEARS | CHECKS  # the key's state must be seen to before the row is recorded
# What becomes of a row of a batch. It is learned with the others; has no key; is in doubt when its stretch ends; has
# proved stray within the stretch; or must wait for an event of its key.
SETTLED, KEYLESS, LOGGED, STRAY, DEFERRED = range(5)
UNCHECKED = FARTHEST  # in LAST_LATE: no row has come late since a gap that the state may not have crossed
IN_ORDER, _MOST_ORDER = 4, 256  # a row in order scores 1, and any other loses IN_ORDER
LONG_STREAK = 20
_FAR_MEMORIES, _FAR_RANGES = 1000.0, 4.0
_BLOCK = 256


@helper
def reach(earliest: Any, trusted: Any, order: Any, memory: int) -> float:
    """How far ahead of a key's trusted times another may lie without doubt. Rows in no order may leap far."""
    if order >= IN_ORDER:
        return float(memory)
    return max(_FAR_MEMORIES * memory, _FAR_RANGES * (trusted - earliest))


@helper
def _is_leap(marks: Ints, memory: int, step: int) -> bool:
    return step > reach(marks[EARLIEST], marks[TRUSTED], marks[ORDER], memory)


@helper
def _trust(marks: Ints, rule: Ints, time: int) -> None:
    """Take a time into the key's range. One wrong clock in the past must not widen that, or it would excuse one in
    the future. So a row that is too late for a steady stream waits in LAST_LATE for `_widen`. So does a first row that
    is left as far behind, unless the row set aside and the latest both lie somewhere else again."""
    memory, too_late, extent, behind = (
        rule[0],
        rule[1],
        marks[TRUSTED] - marks[EARLIEST],
        marks[TRUSTED] - time,
    )
    is_odd = behind >= too_late and marks[ORDER] > 1 and extent // marks[ORDER] <= memory
    if marks[TRUSTED] == NEVER or (time < marks[EARLIEST] and not is_odd):
        marks[EARLIEST] = time
    elif not extent and -behind >= too_late and marks[LAST_LATE] == NEVER:
        nearest = min(abs(marks[WAITING] - time), marks[LATEST] - time)
        if marks[WAITING] == NEVER or nearest < too_late:
            marks[LAST_LATE], marks[EARLIEST] = marks[EARLIEST], time
    in_order = behind <= min(extent >> 3, memory)
    marks[ORDER] = min(marks[ORDER] + 1, _MOST_ORDER) if in_order else max(marks[ORDER] - IN_ORDER, 0)
    marks[TRUSTED] = max(marks[TRUSTED], time)


@inlined
def _widen(marks: Ints, memory: int, time: int) -> None:
    """A row that steps back, and not to where the stream left off, shows that the last late one was no lone error."""
    if time < marks[LATEST] and marks[LAST_LATE] != NEVER and not 0 <= time - marks[TRUSTED] <= memory:
        marks[EARLIEST] = min(marks[EARLIEST], marks[LAST_LATE], time)


@helper
def _fall_back(marks: Ints, memory: int, time: int) -> int:
    """Drop the times in doubt that lie a leap ahead of this one, unless this one would be late even without them."""
    doubts, marks[DOUBTS], marks[LATEST] = marks[DOUBTS], 0, marks[TRUSTED]
    has_say = marks[ORDER] < IN_ORDER or marks[TRUSTED] - time < memory
    for place in range(DOUBTFUL, DOUBTFUL + doubts):
        doubtful, marks[place] = marks[place], 0
        if not (has_say and _is_leap(marks, memory, doubtful - max(time, marks[TRUSTED]))):
            marks[DOUBTFUL + marks[DOUBTS]], marks[LATEST] = doubtful, max(marks[LATEST], doubtful)
            marks[DOUBTS] += 1
    return REFUTES if marks[DOUBTS] < doubts else 0


@helper
def _lateness(marks: Ints, too_late: int, time: int) -> int:
    """Move the clock. Late rows that go on rising are a stream which is being ignored, and not rows in no order."""
    marks[LATEST] = max(marks[LATEST], time)
    if marks[LATEST] - time < too_late:
        marks[LATE_STREAK] = 0
        return 0
    verdict = IS_LATE | CHECKS * (marks[LAST_LATE] == UNCHECKED)
    rises, marks[LAST_LATE] = time >= marks[LAST_LATE], time
    marks[LATE_STREAK] = marks[LATE_STREAK] + 1 if rises else max(marks[LATE_STREAK] - IN_ORDER, 0)
    return verdict | WARNS * (marks[LATE_STREAK] == LONG_STREAK)


@helper
def _advance(marks: Ints, rule: Ints, time: int) -> int:
    """Record a row's time, and return its verdict."""
    memory, had_doubts = rule[0], marks[DOUBTS] > 0 and marks[TRUSTED] != NEVER
    _widen(marks, memory, time)
    verdict, is_gap = _fall_back(marks, memory, time) if time < marks[LATEST] else 0, False
    verdict |= _lateness(marks, rule[1], time)
    marks[DOUBTFUL + marks[DOUBTS]] = time
    marks[DOUBTS] += 1
    while marks[DOUBTS]:
        if _is_leap(marks, memory, marks[DOUBTFUL] - marks[TRUSTED]):
            if marks[DOUBTS] <= (PATIENCE if marks[ORDER] >= IN_ORDER else 1):
                break
            is_gap = True
            if rule[2] and marks[ORDER] >= IN_ORDER:
                marks[LAST_LATE] = UNCHECKED
        _trust(marks, rule, marks[DOUBTFUL])
        marks[DOUBTS] -= 1
        for place in range(DOUBTFUL, DOUBTFUL + marks[DOUBTS]):
            marks[place] = marks[place + 1]
        marks[DOUBTFUL + marks[DOUBTS]] = 0
    may_clear = marks[WAITING] != NEVER and not marks[DOUBTS] and (is_gap or marks[ORDER] < IN_ORDER)
    verdict |= CLEARS * (may_clear and not _is_leap(marks, memory, marks[WAITING] - marks[TRUSTED]))
    return verdict | IN_DOUBT * (had_doubts or (marks[DOUBTS] > 0 and marks[TRUSTED] != NEVER))


@inlined
def _is_calm(marks: Ints) -> bool:
    """Whether a row that does not leap can be no event."""
    return not marks[DOUBTS] and (marks[WAITING] == NEVER or marks[ORDER] >= 2 * IN_ORDER)


@helper
def _try_row(marks: Ints, spare: Ints, rule: Ints, time: int, unlearned: int) -> int:
    """`_advance`, except that a row which is an EVENT is not recorded.

    The key's last few rows may be `unlearned` as yet. Refuting only those is no event, and SPLITS the stretch.
    """
    steps_back = time < marks[LATEST]
    if steps_back and rule[3]:
        return CHECKS
    if (
        time - marks[TRUSTED] <= rule[0]
        and _is_calm(marks)
        and not (steps_back and marks[LAST_LATE] == UNCHECKED)
    ):
        _widen(marks, rule[0], time)
        _trust(marks, rule, time)
        return _lateness(marks, rule[1], time)
    if not steps_back and marks[WAITING] == NEVER:  # it can be no event
        return _advance(marks, rule, time)
    for place in range(MARKS):
        spare[place] = marks[place]
    verdict = _advance(marks, rule, time)
    if verdict & EVENT == REFUTES and spare[DOUBTS] <= unlearned:
        return verdict ^ REFUTES | SPLITS
    for place in range(MARKS if verdict & EVENT else 0):
        marks[place] = spare[place]
    return verdict


@row_kernel
def time_row(all_marks: Ints2D, spare: Ints, rule: Ints, code: int, stamp: Bytes) -> int:
    """`_try_row` for the bytes of a time."""
    return _try_row(all_marks[code], spare, rule, as_integer(packed_rows(stamp, 1)[0, 0]), 0)


@kernel
def time_events(verdicts: Int8s, all_marks: Ints2D, rule: Ints, codes: Ints, times: Ints) -> None:
    """Record rows that are events. verdicts, codes, times: (rows,)."""
    for r in range(len(times)):
        verdicts[r] = _advance(all_marks[codes[r]], rule, times[r])


@helper
def _trust_block(marks: Ints, memory: int, times: Ints) -> bool:
    """Record some of one key's times in a vectorised pass, if they rise with no leap."""
    least = most = times[0] - marks[TRUSTED]
    for r in range(len(times) - 1):
        least, most = min(least, times[r + 1] - times[r]), max(most, times[r + 1] - times[r])
    if least < 0 or most > memory or marks[TRUSTED] == NEVER or not _is_calm(marks):
        return False
    marks[TRUSTED] = marks[LATEST] = times[-1]
    marks[ORDER], marks[LATE_STREAK] = min(marks[ORDER] + len(times), _MOST_ORDER), 0
    return True


@helper
def _withdraw(fates: Int8s, previous: Ints, times: Ints, marks: Ints, row: int, doubts: int) -> int:
    """Mark as STRAY those of a key's last `doubts` rows, up to `row`, that are ahead of its clock. Returns how many."""
    strays = 0
    while doubts:
        doubts -= fates[row] != STRAY
        if fates[row] != STRAY and times[row] > marks[LATEST]:
            fates[row], strays = STRAY, strays + 1
            marks[WAITING] = times[row] if marks[WAITING] == NEVER else min(marks[WAITING], times[row])
        row = previous[row]
    return strays


@kernel
def time_rows(
    verdicts: Int8s,
    fates: Int8s,
    counts: Ints,
    all_marks: Ints2D,
    rule: Ints,
    targets: Ints,
    codes: Ints,
    times: Ints,
    may_split: bool,
) -> Any:
    """`_try_row` for a stretch of rows, in which an event is the only row of its key to be learned.

    verdicts, fates, times: (rows,); the fates come as SETTLED or KEYLESS. codes: (rows,), or empty for one target.
    Row r is of key `targets[codes[r]]`. counts: like `targets`, gains each key's rows to be learned, or is -1 for an
    event. If `may_split`, rows may be STRAY, and a few keys' rows are DEFERRED rather than end the stretch.
    Returns the length of the stretch, and the union of its verdicts.
    """
    spare, stop, union, deferred = np.empty(MARKS, np.int64), 0, 0, 0
    # Each key's rows that have been in doubt, as a linked list; and which keys can take no more rows.
    last, previous = np.empty(len(targets), np.int64), np.empty(len(times), np.int64)
    is_stopped = np.zeros(len(targets), np.int8)
    while stop < len(times):
        r, key = stop, codes[stop] if len(codes) else 0
        marks, block = all_marks[targets[key]], times[r : r + _BLOCK]
        if not (len(codes) or r % _BLOCK or is_stopped[0]) and _trust_block(marks, rule[0], block):
            counts[0], stop = counts[0] + len(block), stop + len(block)
            continue
        if fates[r] == KEYLESS:
            stop += 1
            continue
        verdict = 0 if is_stopped[key] else _try_row(marks, spare, rule, times[r], counts[key] * may_split)
        if is_stopped[key] or (verdict & EVENT and counts[key]):
            if not may_split or len(targets) == 1 or 2 * deferred > r:
                break
            fates[r], is_stopped[key], deferred, verdict = DEFERRED, True, deferred + 1, SPLITS
        elif verdict & EVENT:
            counts[key], is_stopped[key] = -1, True
        else:
            if verdict & SPLITS:
                counts[key] -= _withdraw(fates, previous, times, marks, last[key], spare[DOUBTS])
            counts[key] += 1
            if marks[DOUBTS]:
                previous[r], last[key] = last[key], r
        verdicts[r], union, stop = verdict, union | verdict, stop + 1
    for key in range(len(targets) if union & IN_DOUBT else 0):
        marks, row = all_marks[targets[key]], last[key]
        doubts = min(marks[DOUBTS], counts[key]) * (marks[TRUSTED] != NEVER)
        union |= SPLITS * (0 < doubts < counts[key])
        while doubts > 0:
            if fates[row] != STRAY:
                fates[row], doubts = LOGGED, doubts - 1
            row = previous[row]
    return stop, union
