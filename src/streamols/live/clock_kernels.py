"""Telling a stray time from a real gap, by the rows that come next. `live.clocks` gives the rule.

all_marks: (keys, MARKS), and marks: one row of it. spare: (MARKS,), work space. rule: (4,): the memory, which is
about how long a row counts for, and the age at which a row is too late, both in nanoseconds; whether a gate may set
aside the rows after a gap, so that the state's clock stays behind; and whether no row may step back, as with lags.
"""

from typing import Any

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
_RUN = 64  # a lone key's rows between tries at a run


@helper
def reach(earliest: Any, trusted: Any, order: Any, memory: int) -> float:
    """How far a time must lie ahead of a key's others to be stray. Rows in no order may leap far."""
    if order >= IN_ORDER:
        return float(memory)
    return max(_FAR_MEMORIES * memory, _FAR_RANGES * (trusted - earliest))


@inlined
def _stands_out(marks: Ints, memory: int, step: int) -> bool:
    return step > reach(marks[EARLIEST], marks[TRUSTED], marks[ORDER], memory)


@inlined
def _proves_order(marks: Ints, memory: int, time: int) -> bool:
    """Whether a key's times lie far apart, and yet this one follows closely on another.

    Rows in no order hardly ever do that, so a wrong clock among a key's first rows need not wait for its score.
    """
    other = marks[WAITING] if marks[EARLIEST] == marks[LATEST] else marks[LATEST]
    is_close = 0 < time - marks[TRUSTED] <= memory or 0 < time - other <= memory
    return is_close and max(marks[LATEST], marks[WAITING]) - marks[EARLIEST] > _FAR_MEMORIES * memory


@inlined
def _slack(marks: Ints, memory: int) -> int:
    """How far a row may step back and still be in order."""
    return min((marks[TRUSTED] - marks[EARLIEST]) >> 3, memory - 1)


@inlined
def _trust(marks: Ints, memory: int, time: int) -> None:
    """Take a time into the key's range, and score its order.

    One that lies far before rows in order is a wrong clock too. To count it would excuse one in the future.
    """
    if marks[ORDER] > 1 and marks[EARLIEST] - time > reach(marks[EARLIEST], marks[TRUSTED], 0, memory):
        marks[ORDER] -= 1
        return
    in_order = marks[TRUSTED] - time <= _slack(marks, memory)
    marks[ORDER] = min(marks[ORDER] + 1, _MOST_ORDER) if in_order else max(marks[ORDER] - IN_ORDER, 0)
    marks[EARLIEST] = time if marks[TRUSTED] == NEVER else min(marks[EARLIEST], time)
    marks[TRUSTED] = max(marks[TRUSTED], time)


@helper
def _fall_back(marks: Ints, memory: int, time: int) -> int:
    """Set aside the times in doubt that stand out ahead of this one, unless it would be late even without them."""
    doubts, marks[DOUBTS], marks[LATEST] = marks[DOUBTS], 0, marks[TRUSTED]
    has_say = marks[ORDER] < IN_ORDER or marks[TRUSTED] - time < memory
    for place in range(DOUBTFUL, DOUBTFUL + doubts):
        doubtful, marks[place] = marks[place], 0
        if has_say and _stands_out(marks, memory, doubtful - max(time, marks[TRUSTED])):
            marks[WAITING] = doubtful if marks[WAITING] == NEVER else min(marks[WAITING], doubtful)
        else:
            marks[DOUBTFUL + marks[DOUBTS]], marks[LATEST] = doubtful, max(marks[LATEST], doubtful)
            marks[DOUBTS] += 1
    return REFUTES if marks[DOUBTS] < doubts else 0


@inlined
def _lateness(marks: Ints, too_late: int, time: int) -> int:
    """Move the clock. Late rows that go on rising are a stream which is being ignored, and not rows in no order."""
    marks[LATEST] = max(marks[LATEST], time)
    if marks[LATEST] - time < too_late:
        marks[LATE_STREAK] = 0
        return 0
    verdict = IS_LATE | CHECKS * (marks[LAST_LATE] == UNCHECKED)
    rises, marks[LAST_LATE] = time >= marks[LAST_LATE], time
    marks[LATE_STREAK] = max(marks[LATE_STREAK] + (1 if rises else -IN_ORDER), 0)
    return verdict | WARNS * (marks[LATE_STREAK] == LONG_STREAK)


@inlined
def _is_leap(marks: Ints, memory: int, time: int) -> bool:
    return time - marks[TRUSTED] > (1.0 if marks[ORDER] >= IN_ORDER else _FAR_MEMORIES) * memory


@helper
def _join_queue(marks: Ints, rule: Ints, time: int, is_patient: bool) -> bool:
    """Put a time behind those in doubt. Trust the first of them while it is no leap, or has waited long enough.

    Returns whether a leap was trusted, as a real gap.
    """
    marks[DOUBTFUL + marks[DOUBTS]], is_gap = time, False
    marks[DOUBTS] += 1
    while marks[DOUBTS]:
        if _is_leap(marks, rule[0], marks[DOUBTFUL]):
            if is_patient and marks[DOUBTS] <= (PATIENCE if marks[ORDER] >= IN_ORDER else 1):
                break
            is_gap = True
            if rule[2] and marks[ORDER] >= IN_ORDER:
                marks[LAST_LATE] = UNCHECKED
        _trust(marks, rule[0], marks[DOUBTFUL])
        for place in range(DOUBTFUL, DOUBTFUL + PATIENCE):
            marks[place] = marks[place + 1]
        marks[DOUBTS], marks[DOUBTFUL + PATIENCE] = marks[DOUBTS] - 1, 0
    return is_gap


@inlined
def _advance(marks: Ints, rule: Ints, time: int) -> int:
    """Record a row's time, and return its verdict."""
    memory, doubts, is_new, is_gap = rule[0], marks[DOUBTS], marks[TRUSTED] == NEVER, False
    if marks[ORDER] < 2 * IN_ORDER and not is_new and _proves_order(marks, memory, time):
        marks[ORDER] = 3 * IN_ORDER
    verdict = _fall_back(marks, memory, time) if doubts and time < marks[LATEST] else 0
    if marks[DOUBTS] or _is_leap(marks, memory, time):
        # Only a key's very first row is doubted with nothing before it, or rows that come newest first all would be.
        is_gap = _join_queue(marks, rule, time, not (is_new and verdict))
    else:
        _trust(marks, memory, time)
    if marks[WAITING] != NEVER and not marks[DOUBTS] and (is_gap or marks[ORDER] < IN_ORDER):
        verdict |= CLEARS * (not _stands_out(marks, memory, marks[WAITING] - marks[TRUSTED]))
    is_logged = (doubts > 0 and not is_new) or (marks[DOUBTS] > 0 and marks[TRUSTED] != NEVER)
    return verdict | _lateness(marks, rule[1], time) | IN_DOUBT * is_logged


@inlined
def _try_row(marks: Ints, spare: Ints, rule: Ints, time: int, unlearned: int) -> int:
    """`_advance`, except that a row which is an EVENT is not recorded.

    The key's last few rows may be `unlearned` as yet. Refuting only those is no event, and SPLITS the stretch.
    """
    if (
        0 <= time - marks[TRUSTED] <= rule[0] and marks[ORDER] >= 2 * IN_ORDER and not marks[DOUBTS]
    ):  # most rows
        marks[TRUSTED] = marks[LATEST] = time
        marks[ORDER], marks[LATE_STREAK] = min(marks[ORDER] + 1, _MOST_ORDER), 0
        return 0
    if time < marks[LATEST] and rule[3]:
        return CHECKS
    may_clear = marks[WAITING] != NEVER and marks[ORDER] < 2 * IN_ORDER
    if marks[DOUBTS] or may_clear or marks[LAST_LATE] == UNCHECKED:  # or else it can be no event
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
def _trust_run(marks: Ints, rule: Ints, times: Ints) -> int:
    """Record the first of a steady key's times, as far as PATIENCE rows in order follow them. Returns how many."""
    if marks[ORDER] < 2 * IN_ORDER:
        return 0
    longest = rule[0] if marks[WAITING] != NEVER or rule[2] else FARTHEST  # a gap may then need seeing to
    if marks[LATEST] - marks[TRUSTED] > longest:
        return 0
    slack, count = _slack(marks, rule[0]) * (not rule[3]), -PATIENCE - 1
    trusted = latest = marks[LATEST]
    for r in range(len(times)):
        if not -slack <= times[r] - latest <= longest:
            break
        latest, count = max(latest, times[r]), count + 1
        trusted = max(trusted, times[max(count - 1, 0)])
    if count <= 0:
        return 0
    marks[TRUSTED] = marks[LATEST] = trusted
    marks[ORDER] = min(marks[ORDER] + marks[DOUBTS] + count, _MOST_ORDER)
    marks[LATE_STREAK:] = 0
    return count


@helper
def _withdraw(fates: Int8s, previous: Ints, times: Ints, clock: int, row: int, doubts: int) -> int:
    """Mark as STRAY those of a key's last `doubts` rows, up to `row`, that are ahead of its clock. Returns how many."""
    strays = 0
    while doubts:
        doubts -= fates[row] != STRAY
        if fates[row] != STRAY and times[row] > clock:
            fates[row], strays = STRAY, strays + 1
        row = previous[row]
    return strays


@row_kernel
def time_rows(
    verdicts: Int8s,
    fates: Int8s,
    previous: Ints,
    tallies: Ints2D,
    all_marks: Ints2D,
    spare: Ints,
    rule: Ints,
    targets: Ints,
    codes: Ints,
    times: Ints,
    may_split: bool,
) -> Any:
    """`_try_row` for a stretch of rows, in which an event is the only row of its key to be learned.

    verdicts, fates, previous, times: (rows,). The fates come as SETTLED or KEYLESS; `previous` is work space, which
    links each key's rows that have been in doubt. codes: (rows,), or empty for one target; row r is of key
    `targets[codes[r]]`. tallies: (3, targets), from 0: how many rows each has to learn, or -1 for an event; its last
    link; and whether it can take no more rows.
    If `may_split`, rows may be STRAY, and a few keys' rows are DEFERRED rather than end the stretch.
    Returns the length of the stretch, and the union of its verdicts.
    """
    counts, last, is_stopped = tallies[0], tallies[1], tallies[2]
    stop = union = deferred = 0
    while stop < len(times):
        r, key = stop, codes[stop] if len(codes) else 0
        marks = all_marks[targets[key]]
        if not (len(codes) or r % _RUN or is_stopped[0]):
            union |= IN_DOUBT * (marks[DOUBTS] > 0)
            run = _trust_run(marks, rule, times[r:])
            r, counts[0] = r + run, counts[0] + run
        if fates[r] == KEYLESS:
            stop += 1
            continue
        verdict = 0 if is_stopped[key] else _try_row(marks, spare, rule, times[r], counts[key] * may_split)
        if is_stopped[key] or (verdict & EVENT and counts[key]):
            if not may_split or len(targets) == 1 or 2 * deferred > r:
                stop = r
                break
            fates[r], is_stopped[key], deferred, verdict = DEFERRED, True, deferred + 1, SPLITS
        elif verdict & EVENT:
            counts[key], is_stopped[key] = -1, True
        else:
            if verdict & SPLITS:
                counts[key] -= _withdraw(fates, previous, times, marks[LATEST], last[key], spare[DOUBTS])
            counts[key] += 1
            if marks[DOUBTS]:
                previous[r], last[key] = last[key], r
        verdicts[r], union, stop = verdict, union | verdict, r + 1
    for key in range(len(targets) if union & IN_DOUBT else 0):
        marks, row = all_marks[targets[key]], last[key]
        doubts = min(marks[DOUBTS], counts[key]) * (marks[TRUSTED] != NEVER)
        union |= SPLITS * (0 < doubts < counts[key])
        while doubts > 0:
            if fates[row] != STRAY:
                fates[row], doubts = LOGGED, doubts - 1
            row = previous[row]
    return stop, union
