"""Judging each row by the fit before it. `live.gate` gives the rule.

`_measure` compares a row with a fit, for one state or LANES of them, and `_decide` keeps or sets aside one row. A key's
rows must be judged one after another, so here the lanes hold different keys.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import typeof

from ..compiler.double_double import high, rounded
from ..compiler.grids import (
    Grid,
    below,
    floats,
    gather,
    highs,
    matrix,
    nth,
    one_lane,
    packed_rows,
    scatter,
    size_of,
    tallies,
)
from ..compiler.jit import (
    LANES,
    Bytes,
    Floats,
    Floats2D,
    Floats3D,
    Floats4D,
    Int8s,
    Ints,
    helper,
    inlined,
    kernel,
    row_kernel,
)
from ..compiler.macros import macro
from ..compiler.vectors import any_lane, as_integer, counting, lane, larger, smaller, sqrt, where
from ..core.decay_kernels import NEVER
from ..core.factor import FREQUENCY, HALF_LIFE, L2, Rule, lacks_rows, observations
from ..core.lanes import FACTOR, ROWS, SIGMA2, SQUARED, df_of_tests, foresee_row, load_row, pack, solve_work
from ..core.update import rows_in
from ..core.variance import ridge_bias
from ..store.walk_kernels import FIRST, LAST, SOURCE, Rows, advance, load_states, record
from .window_kernels import Windows, insert_place, load_window

FIRST_ROWS = 20  # of a key, which have no fit to be judged by
_AFTER_GAP = 2 * FIRST_ROWS  # where the count of first rows starts after a long gap under decay
_GROWTH = 1.15  # of both limits, for each row that is set aside
_FIRST_LIMIT = 10.0  # of a target from the median of the first rows, in their standard deviations
_DISTANCE_LIMIT = 30.0  # of the features from the learned ones, in their standard deviations
_TARGET_LIMIT = 1000.0  # of a target that no fit can foresee, in its usual sizes
_USUAL_LEVERAGE = 4.0  # a row like one that was learned has about 1 at most, however rare that was
_LONE_WEIGHT = 1.5  # in usual rows: a dummy that has less rests on one row, which nothing has confirmed
_RESOLUTION = 1e-9  # the least noise that a target is taken to have, as a share of its size

# Of a key's gate: how many first rows it has seen, by how many steps it is widened, its counts, and its latest time.
SEEN, WIDENED, OUTLIERS, ALARMS, CLOCK = range(5)
# Of an alarm: the count and the norm of the residuals, three CUSUM charts, one for a fall in spread, and its flag.
COUNT, NORM, CHARTS, FALL, RINGS = 0, 1, 2, 5, 6
# The settings: the limit of a score, and the alarm's allowance and threshold; the time that is a long gap under
# decay; and 1 if the weights are precisions. Each is 0 if it is not used.
LIMIT, ALLOWANCE, THRESHOLD, LONG_GAP, PRECISIONS = range(5)
KEPT, SET_ASIDE, ALARMED, RECALLS, UNDECIDED = 0, 1, 2, 4, 8  # the bits of a verdict
# Of a stretch, after the places of its first fit and its last row, and its state or window: its gate; whether its
# present row is kept, and how long after the clock that comes; and how many of its rows have been kept.
CODE, IS_KEPT, ELAPSED, TICKS = range(SOURCE + 1, SOURCE + 5)
TIME = 2  # floats before each of the first rows
# What is foreseen of a row. A table may have only the first few of these.
SCORE, PREDICTION_SE, MEAN_SE, LEVERAGE, DF, NOISE = range(6)

# The mean and standard deviation of √|z| for a standard normal z, which is itself close to normal.
_ROOT_MEAN = 2**0.25 * math.gamma(0.75) / math.sqrt(math.pi)
_ROOT_SPREAD = math.sqrt(math.sqrt(2 / math.pi) - _ROOT_MEAN**2)
# With this threshold the chart for a fall is crossed by chance less than once in ten million rows.
_FALL_ALLOWANCE, _FALL_THRESHOLD = 0.5, 15.0


class GateArrays(NamedTuple):
    """Every key's gate, first rows and alarm. With the defaults all rows are kept.

    A first row is its time, in two halves, and then the packed row. The last of them is held only during a review.
    Otherwise its place has the steps by which the gates of `_widen` are widened.
    """

    gates: np.ndarray = np.empty((0, 0), np.int64)  # (keys, 5)
    first_rows: np.ndarray = np.empty((0, 0))  # (keys, FIRST_ROWS · (TIME + width))
    alarms: np.ndarray = np.empty((0, 0))  # (keys, 7)
    settings: np.ndarray = np.zeros(5)
    span: int = 0  # the window, if that is a time


Gates = Annotated[GateArrays, typeof(GateArrays())]


@helper
def _normal_score(t: float, df: float) -> float:
    """The normal deviate whose tail is that of Student's t, by the expansion of Hill (1970)."""
    b = 48.0 * (df - 0.5) ** 2
    y = (df - 0.5) * math.log1p(min(t * t / df, 1e300))
    series = (((-0.4 * y - 3.3) * y - 24.0) * y - 85.5) / (0.8 * y * y + 100.0 + b) + y + 3.0
    return (series / b + 1.0) * math.sqrt(y)


@helper
def _watch(alarm: Floats, settings: Floats, residual: float) -> bool:
    """Give an alarm the next recursive residual, or NaN for none. Returns whether it rings."""
    count, rings = alarm[COUNT], False
    if not abs(residual) < np.inf:
        return False
    if count and (residual or alarm[NORM]):
        if alarm[NORM]:
            size = _normal_score(residual * math.sqrt(count) / alarm[NORM], count)
        else:  # after nothing but zeros, all that is known is that anything else has a chance of about 1 / count
            size = _normal_score(count, 1.0)
        score, spread = math.copysign(size, residual), (math.sqrt(size) - _ROOT_MEAN) / _ROOT_SPREAD
        for chart, step in enumerate((score, -score, spread)):
            alarm[CHARTS + chart] = max(0.0, alarm[CHARTS + chart] + step - settings[ALLOWANCE])
            rings |= alarm[CHARTS + chart] > settings[THRESHOLD]
        alarm[FALL] = max(0.0, alarm[FALL] - spread - _FALL_ALLOWANCE)
    if rings or alarm[FALL] > _FALL_THRESHOLD:
        for j in range(RINGS):
            alarm[j] = 0.0
    if not rings:
        alarm[COUNT], alarm[NORM] = alarm[COUNT] + 1.0, math.hypot(alarm[NORM], residual)
    return rings


@row_kernel
def watch_residual(alarm: Floats, settings: Floats, residual: float) -> bool:
    """`_watch`, for a detector on its own. alarm: (7,). settings: (3,)."""
    return _watch(alarm, settings, residual)


@helper
def _ranked(first: Grid, j: int, centre: float, folded: bool, rank: int) -> float:
    """The value that has this rank, from 0, in a column of the first rows less `centre`; if `folded`, without signs."""
    found = np.inf
    for a in range(FIRST_ROWS):
        value, no_larger = abs(first[a, j] - centre) if folded else first[a, j], 0
        for b in range(FIRST_ROWS if value < found else 0):
            no_larger += (abs(first[b, j] - centre) if folded else first[b, j]) <= value
        found = value if no_larger > rank else found
    return found


@helper
def _is_news(first: Grid, r: int, median: float, limit: float) -> bool:
    """Whether a first row has a feature, such as a rare dummy, of whose rows at least half have a far target."""
    for j in range(4, size_of(first)):
        votes = 0
        for other in range(FIRST_ROWS):
            if first[other, j]:
                votes += 1 if abs(first[other, 3] - median) > limit else -1
        if first[r, j] and votes >= 0:
            return True
    return False


@helper
def _review(first: Grid, has_precisions: bool) -> int:
    """Give a weight of 0 to each of the first rows that has a value far from its column's median, and count them.

    The spread comes from the third quartile of the distances, so a column with two usual values keeps both. A column
    that has no spread, or more than a quarter of wild values, is still judged by its size. A target may be further off
    if its row is less precise than most, or is news.
    first: (FIRST_ROWS, 2 + width), each as (time, time, w, y, x...).
    """
    count, usual_weight = 0, _ranked(first, 2, 0.0, False, FIRST_ROWS // 2)
    for j in range(3, size_of(first)):
        median = _ranked(first, j, 0.0, False, FIRST_ROWS // 2)
        spread = _ranked(first, j, median, True, 3 * FIRST_ROWS // 4) / 1.15
        size = abs(median) + _ranked(first, j, median, True, FIRST_ROWS // 2)
        spreads = _FIRST_LIMIT if j == 3 else _DISTANCE_LIMIT
        limit = spread * spreads if spread > _RESOLUTION * size > 0.0 else np.inf
        limit = min(limit, _DISTANCE_LIMIT * max(size, 1.0)) if size else limit
        for r in range(FIRST_ROWS):
            away = abs(first[r, j] - median)
            if j == 3 and has_precisions:
                away *= math.sqrt(min(first[r, 2] / usual_weight, 1.0))
            may_be_news = j == 3 and away <= _TARGET_LIMIT * max(size, 1.0)
            if first[r, 2] and away > limit and not (may_be_news and _is_news(first, r, median, limit)):
                first[r, 2], count = 0.0, count + 1
    return count


@helper
def _hold(gate: Ints, held: Floats, row: Grid, time: int, has_precisions: bool) -> int:
    """Note one of a key's first rows, and after the last of them review them all. Returns the verdict."""
    first, seen = packed_rows(held, size_of(row) + 2), gate[SEEN] % FIRST_ROWS
    first[seen, 0], first[seen, 1] = float(time >> 32), float(time & 0xFFFFFFFF)
    for j in range(size_of(row)):
        first[seen, 2 + j] = row[0, j]
    if seen < FIRST_ROWS - 1:
        gate[SEEN] += 1
        return KEPT
    count, gate[SEEN] = _review(first, has_precisions), FIRST_ROWS
    if count:
        gate[OUTLIERS] += count
        return RECALLS if first[seen, 2] else RECALLS | SET_ASIDE
    for j in range(len(held)):
        held[j] = 0.0
    return KEPT


@helper
def _widen(steps: Floats, row: Grid, change: float) -> float:
    """Move the gates for the error that a packed row uses, and return the steps of the widest.

    It uses that of each feature that is not 0, and that of the number of such features, by which a case that is coded
    only by zeros differs from the rest. steps: (4 + features,), for that number modulo 4 and then for each feature.
    """
    widest, nonzero = 0.0, 0
    for j in range(2, size_of(row)):
        if row[0, j]:
            steps[TIME + j] = max(steps[TIME + j] + change, 0.0)
            widest, nonzero = max(widest, steps[TIME + j]), nonzero + 1
    steps[nonzero % 4] = max(steps[nonzero % 4] + change, 0.0)
    return max(widest, steps[nonzero % 4])


@inlined
def _admits(gate: Ints, steps: Floats, row: Grid, limit: float, evidence: Any) -> bool:
    """Whether a key's gates let a packed row through. They widen if not, and narrow if it is an ordinary row."""
    t, df, far, lone = evidence[0], evidence[1], evidence[2], int(evidence[3])
    is_near = far <= 1.0  # wild features move, and use, only the key's main gate
    if t > limit:  # under that it is within Student's limit too; this inverts Wallace's (1959) bound
        normal = limit * (8.0 * df + 3.0) / (8.0 * df + 1.0)
        far = max(far, t / math.sqrt(df * math.expm1(normal * normal / df)))
    if far <= 1.0:
        gate[WIDENED] = max(gate[WIDENED] - 1, 0)
        _widen(steps, row, -1.0)
    is_wild = far > 1.0 and far > _GROWTH ** max(float(gate[WIDENED]), _widen(steps, row, 0.0) * is_near)
    if is_wild:
        gate[WIDENED], gate[OUTLIERS] = gate[WIDENED] + 1, gate[OUTLIERS] + 1
        _widen(steps, row, 1.0 * is_near)
    if lone > 0 and is_near:  # of two rows that disagree either may be wrong, so the next may side with this
        steps[TIME + lone] = 1.0 + math.log(far) / math.log(_GROWTH) if far > 1.0 else 0.0
    return not is_wild


@inlined
def _decide(gates: Gates, code: int, row: Grid, time: int, evidence: Any, residual: float) -> int:
    """The verdict on one packed row, from what `_measure` found. The alarm gets the recursive residual."""
    gate, settings, span, verdict = gates.gates[code], gates.settings, gates.span, KEPT
    if settings[THRESHOLD]:
        gates.alarms[code, RINGS] = 0.0
    if span and time <= gate[CLOCK] - span:  # too late for the window, which counts it
        return KEPT
    if span and time >= gate[CLOCK] + span:  # it empties the window
        gate[SEEN] = gate[WIDENED] = 0
    elif gate[SEEN] < min(evidence[4], FIRST_ROWS):
        gate[SEEN] = FIRST_ROWS  # some came by another way, and could not be learned again
    has_fit = gate[SEEN] >= FIRST_ROWS
    if settings[LIMIT] and has_fit:
        if not _admits(gate, gates.first_rows[code, -TIME - size_of(row) :], row, settings[LIMIT], evidence):
            return SET_ASIDE
        if settings[LONG_GAP] and time >= gate[CLOCK] + int(settings[LONG_GAP]):
            gate[SEEN] = _AFTER_GAP
    if settings[LIMIT] and gate[SEEN] != FIRST_ROWS:
        verdict = _hold(gate, gates.first_rows[code], row, time, settings[PRECISIONS] > 0.0)
        residual = residual if has_fit and verdict == KEPT else np.nan
    gate[CLOCK] = max(gate[CLOCK], time)
    if settings[THRESHOLD] and _watch(gates.alarms[code], settings, residual):
        gate[ALARMS], gates.alarms[code, RINGS] = gate[ALARMS] + 1, 1.0
        return ALARMED
    return verdict


@helper
def _measure(work: Grid, columns: Ints, rule: Rule, solved: Any) -> Any:
    """Compare the work area's row with the fit that `solve_work` has made, and has described by `solved`.

    Returns the evidence for the gate, the recursive residual, and the figures from SCORE to NOISE, which is sigma2.
    The evidence is: the error in standard errors; its degrees of freedom; the features' distance as a share of its
    limit; where a packed row has a dummy of this row that rests on one learned row, or 0; and the state's rows.
    """
    factor, row, target, sigma2 = nth(work, FACTOR), nth(work, ROWS), size_of(work) - 1, solved[2]
    weight, total, df = high(row[0, 0]), high(work[0, 0]), df_of_tests(work, work, rule, solved[1])
    unit = rounded(observations(work, rule)) / total  # 1 / the mean weight
    # A row that the fit cannot foresee is news, and is judged only by its values' sizes. A column of zeros has none.
    square = size = by_size = features = leverage = lone = 0.0 * weight
    error, spread = foresee_row(work, rule)
    is_foreseen, noise, spare = spread > 0.0, 1.0 / weight, highs(below(row, 1))
    is_news = ~(sigma2 >= 0.0) | (df < 1.0) | ~is_foreseen
    for j in range(1, target + 1):
        mean, value = high(work[0, j]), high(row[0, j])
        limit = _DISTANCE_LIMIT if j < target else _TARGET_LIMIT
        square, away = high(work[j, j]) / total + mean * mean, abs(value - mean)
        size = where(square > 0.0, away / (limit * sqrt(larger(square, 1.0))), 0.0)
        by_size = larger(by_size, size)
        is_news |= (square <= 0.0) & (away > 0.0)
        if j < target:
            is_dummy = abs(value * mean - square) < _RESOLUTION * square  # it has only 0 and this value
            is_lone = is_dummy & (square * total * unit < _LONE_WEIGHT * value * value)
            lone = where(is_lone, float(columns[j]), lone)
    for j in range(target):
        pivot = high(tallies(factor)[0, j])
        leverage += spare[0, j] * spare[0, j] * pivot
        features += where((pivot > 0.0) & (high(work[j, j]) > 0.0), 1.0 if j else 0.0, 0.0)
    variance = where(is_foreseen, larger(spread - noise, 0.0), np.inf)
    usual = larger(_DISTANCE_LIMIT**2 * larger(features, 1.0) / (df + features + 1.0), _USUAL_LEVERAGE)
    far = where(is_news, by_size, larger(sqrt(variance / (unit * usual)), where(lone > 0.0, size, 0.0)))
    if rule[L2]:
        variance += ridge_bias(spare, factor, rule[L2])
    if rule[FREQUENCY]:  # each of the rows that a weight counts has the whole noise
        noise = 1.0 + 0.0 * weight
    # Wild features must not excuse a wild error, and a fit with no noise must not make every error infinite.
    least = larger(sigma2, _RESOLUTION**2 * square / unit)
    t = where(is_news, 0.0, abs(error) / sqrt(least * (noise + smaller(variance, _USUAL_LEVERAGE * unit))))
    unknown = where(sigma2 >= 0.0, np.inf, np.nan)
    prediction_se = where(is_foreseen, sqrt(sigma2 * (noise + variance)), unknown)
    mean_se = where(is_foreseen, sqrt(sigma2 * variance), unknown)
    score = where((abs(error) > 0.0) | ~(sigma2 >= 0.0), abs(error) / prediction_se, 0.0)
    figures = score, prediction_se, mean_se, where(is_foreseen, leverage, unknown), df, sigma2
    return (t, df, far, lone, rows_in(work)), where(solved[0], np.nan, error / sqrt(spread)), figures


@helper
def _measure_row(work: Grid, columns: Ints, rule: Rule, row: Grid) -> Any:
    """`_measure` of a packed row, by the state in a `Reader`'s work area."""
    load_row(nth(work, ROWS), row, 0, columns)
    return _measure(work, columns, rule, solve_work(work, work, rule, True))


@row_kernel
def score_row(memory: Floats3D, columns: Ints, rule: Rule, packed: Bytes) -> float:
    """The score of a packed row. The other arguments are a `Reader`'s."""
    return _measure_row(matrix(memory), columns, rule, packed_rows(packed, 1))[2][SCORE]


@row_kernel
def judge_row(memory: Floats3D, columns: Ints, rule: Rule, gates: Gates, code: int, packed: Bytes) -> int:
    """The verdict on a packed row that is followed by its time, by the state in a `Reader`'s work area.

    UNDECIDED, with nothing changed, where it takes `judge_stretches`.
    """
    work, seen, row = matrix(memory), gates.gates[code, SEEN], packed_rows(packed, len(packed) // 8 - 1)
    is_last_first_row = seen % FIRST_ROWS == FIRST_ROWS - 1
    if not seen or (gates.settings[LIMIT] and (is_last_first_row or lacks_rows(work, rule))):
        return UNDECIDED
    evidence, residual, _ = _measure_row(work, columns, rule, row)
    return _decide(gates, code, row, as_integer(row[1, 0]), evidence, residual)


@macro
def _in_lane(vectors: tuple[Any, ...], index: Any) -> tuple[Any, ...]:
    return tuple(lane(vector, index) for vector in vectors)


@inlined
def _step(work: Grid, group: Floats2D, step: int, rows: Rows, gates: Gates, more: Any) -> bool:
    """Write the fit of each lane's state, then judge the next row of its stretch and add it. False if none has one.

    group: up to LANES stretches. more: the last three arguments of `judge_stretches`.
    """
    (warm_rule, verdicts, figures), members = more, smaller(counting(0), len(group) - 1.0)
    place, last = gather(floats(group), members, FIRST) + step, gather(floats(group), members, LAST)
    if not (any_lane(place < last) or rows.out[SIGMA2].size):
        return False
    solved = record(rows, smaller(place, last), work, work, True)
    if not any_lane(place < last):
        return False
    evidence, residual, found = _measure(work, rows.columns, rows.rule, solved)
    for j in range(figures.shape[1]):
        scatter(floats(figures), smaller(place, last) + 1.0, j, found[j])
    # `min_periods` hides the fit, but not from the gate.
    if gates.settings[LIMIT] and any_lane(lacks_rows(work, rows.rule)):
        evidence = _measure(work, rows.columns, warm_rule, solve_work(work, work, warm_rule, True))[0]
    for i in range(len(group)):
        stretch, r = group[i], int(lane(place, i)) + 1
        stretch[IS_KEPT] = 0.0
        if r <= stretch[LAST]:
            code, time = int(stretch[CODE]), rows.times[r] if len(rows.times) else NEVER
            stretch[ELAPSED] = time - gates.gates[code, CLOCK] if len(rows.times) else 1
            row = below(floats(rows.table), r)
            verdicts[r] = _decide(gates, code, row, time, _in_lane(evidence, i), lane(residual, i))
            if verdicts[r] & RECALLS:  # the state must be made afresh before it goes on
                stretch[LAST] = r
            elif not verdicts[r] & SET_ASIDE:
                stretch[IS_KEPT], stretch[TICKS] = 1.0, stretch[TICKS] + 1.0
    is_kept = gather(floats(group), members, IS_KEPT) > 0.0
    advance(work, is_kept, gather(floats(group), members, ELAPSED), rows.rule[HALF_LIFE])
    return True


@inlined
def _slide_windows(work: Grid, group: Floats2D, step: int, rows: Rows, windows: Windows) -> None:
    """Insert the rows that the step before has kept. Sum each window at first, and again whenever it loses a row."""
    for i in range(len(group)):
        marks, r = windows.marks[int(group[i, SOURCE])], int(group[i, FIRST]) + step
        if not step or (group[i, IS_KEPT] and not insert_place(windows, marks, rows, r)):
            load_window(work, i, i == len(group) - 1, windows, marks)


@kernel
def judge_stretches(
    memory: Floats4D,
    stretches: Floats2D,
    rows: Rows,
    windows: Windows,
    cells: Floats2D,
    squared_cells: Floats2D,
    updates: bool,
    gates: Gates,
    warm_rule: Rule,
    verdicts: Int8s,
    figures: Floats2D,
) -> None:
    """Judge each stretch's rows in turn, on its window or else on its packed state in `cells`.

    A window must have room for the rows, and takes those that are kept. So do states under decay, with `updates`.
    stretches: (count, 7). warm_rule: the rule without `min_periods`. verdicts: (places,) and figures: (places + 1,
    up to 6) are filled here.
    """
    work = matrix(memory)
    for first in range(0, len(stretches), LANES):
        group, step = stretches[first : first + LANES], 0
        if len(cells):
            sources = gather(floats(group), smaller(counting(0), len(group) - 1.0), SOURCE)
            load_states(work, cells, squared_cells, sources)
        while True:
            if not len(cells):
                _slide_windows(work, group, step, rows, windows)
            if not _step(work, group, step, rows, gates, (warm_rule, verdicts, figures)):
                break
            step += 1
        for i in range(len(group) if updates else 0):
            pack(floats(cells), int(group[i, SOURCE]), one_lane(work, i))
            pack(floats(squared_cells), int(group[i, SOURCE]), one_lane(nth(work, SQUARED), i))
