"""Judging each row by the fit before it. `live.gate` gives the rule.

`_measure` compares a row with a fit, for one state or LANES of them, and `_decide` keeps or sets aside one row. A key's
rows must be judged one after another, so here the lanes hold different keys.
"""

import math
from typing import Annotated, Any

import numpy as np
from numba import types

from ..compiler.double_double import high, rounded
from ..compiler.grids import (
    Grid,
    address_of,
    below,
    floats,
    gather,
    highs,
    matrix,
    moved,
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
    Ints,
    helper,
    inlined,
    kernel,
    row_kernel,
)
from ..compiler.vectors import any_lane, as_integer, counting, lane, larger, smaller, sqrt, where
from ..core.decay_kernels import NEVER, add_faded_row, age_states, fade
from ..core.factor import FREQUENCY, HALF_LIFE, L2, Rule, fitted_value, lacks_rows, observations
from ..core.lanes import (
    FACTOR,
    MEAT,
    PREDICTION,
    RESIDUAL,
    ROWS,
    SIGMA2,
    SQUARED,
    Outputs,
    df_of_tests,
    load_lanes,
    pack,
    solve_work,
    tables_of,
    unpack,
    write_solved,
)
from ..core.tracking import load_row
from ..core.update import add_row, rows_in
from ..core.variance import foresee, ridge_bias
from .window_kernels import ROW, Slabs, Stacks, _insert, _next_tick, _select_sum, _sum_window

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
# Every key's gate (keys, 5), first rows (keys, FIRST_ROWS · (2 + width)) and alarm (keys, 7); the settings; and the
# window if that is a time, or else 0. A first row is its time, in two halves, and then the packed row. The last first
# row is held only during a review. Otherwise its place has the steps by which each feature's own gate is widened.
Gates = Annotated[
    tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int],
    types.Tuple(
        (types.int64[:, ::1], types.float64[:, ::1], types.float64[:, ::1], types.float64[::1], types.int64)
    ),
]
KEPT, SET_ASIDE, ALARMED, RECALLS, UNDECIDED = 0, 1, 2, 4, 8  # the bits of a verdict
# Of a stretch: the places of its first fit and its last row; its key's code and state; whether its present row is
# kept, and how long after the clock that comes; and how far the clock has moved, if it counts rows.
FIRST, LAST, CODE, SOURCE, IS_KEPT, ELAPSED, TICKS = range(7)
# What is foreseen of a row. A table may have only the first few of these.
SCORE, PREDICTION_SE, MEAN_SE, LEVERAGE, DF, NOISE = range(6)

# The mean and standard deviation of √|z| for a standard normal z, which is itself close to normal.
_ROOT_MEAN = 2**0.25 * math.gamma(0.75) / math.sqrt(math.pi)
_ROOT_SPREAD = math.sqrt(math.sqrt(2 / math.pi) - _ROOT_MEAN**2)
# With this threshold the chart for a fall is crossed by chance less than once in ten million rows.
_FALL_ALLOWANCE, _FALL_THRESHOLD = 0.5, 15.0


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
        limit = (
            spread * (_FIRST_LIMIT if j == 3 else _DISTANCE_LIMIT)
            if spread > _RESOLUTION * size > 0.0
            else np.inf
        )
        limit = min(limit, _DISTANCE_LIMIT * max(size, 1.0)) if size else limit
        for r in range(FIRST_ROWS):
            away = abs(first[r, j] - median)
            if j == 3 and has_precisions:
                away *= math.sqrt(min(first[r, 2] / usual_weight, 1.0))
            if (
                j == 3
                and limit < away <= _TARGET_LIMIT * max(size, 1.0)
                and _is_news(first, r, median, limit)
            ):
                continue
            if first[r, 2] and away > limit:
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
def _widen_own(held: Floats, row: Grid, steps: float) -> float:
    """Widen, or narrow, the gate of each feature that is not 0 in a packed row. Returns the steps of the widest."""
    first, widest = packed_rows(held, size_of(row) + 2), 0.0
    for j in range(2, size_of(row)):
        if row[0, j]:
            first[FIRST_ROWS - 1, 2 + j] = max(first[FIRST_ROWS - 1, 2 + j] + steps, 0.0)
            widest = max(widest, first[FIRST_ROWS - 1, 2 + j])
    return widest


@inlined
def _decide(
    gates: Gates,
    code: int,
    row: Grid,
    time: int,
    rows: float,
    t: float,
    df: float,
    far: float,
    residual: float,
    is_lone: bool,
) -> int:
    """Judge one packed row, for a state that has so many `rows`, from what `_measure` found. Returns the verdict."""
    gate, settings, span, verdict = gates[0][code], gates[3], gates[4], KEPT
    limit = settings[LIMIT]
    if settings[THRESHOLD]:
        gates[2][code, RINGS] = 0.0
    if span and time <= gate[CLOCK] - span:  # too late for the window, which counts it
        return KEPT
    if span and time >= gate[CLOCK] + span:  # it empties the window
        gate[SEEN] = gate[WIDENED] = 0
    elif gate[SEEN] < min(rows, FIRST_ROWS):  # some came by another way, and could not be learned again
        gate[SEEN] = FIRST_ROWS
    has_fit = gate[SEEN] >= FIRST_ROWS
    if limit and has_fit:
        held, is_near = gates[1][code], far <= 1.0  # wild features have no gates of their own
        if t > limit:  # under that it is within Student's limit too; this inverts Wallace's (1959) bound
            normal = limit * (8.0 * df + 3.0) / (8.0 * df + 1.0)
            far = max(far, t / math.sqrt(df * math.expm1(normal * normal / df)))
        if far <= 1.0:
            gate[WIDENED] = max(gate[WIDENED] - 1, 0)
            _widen_own(held, row, -1.0)
        elif (
            is_lone and is_near
        ):  # either row may be the wrong one, so both are kept and the gate admits their like
            steps = math.log(min(far, _TARGET_LIMIT)) / math.log(_GROWTH)
            _widen_own(held, row, max(steps - _widen_own(held, row, 0.0), 0.0))
        elif far > _GROWTH ** max(float(gate[WIDENED]), _widen_own(held, row, 0.0) * is_near):
            _widen_own(held, row, 1.0 * is_near)
            gate[WIDENED], gate[OUTLIERS] = gate[WIDENED] + 1, gate[OUTLIERS] + 1
            return SET_ASIDE
        if settings[LONG_GAP] and time >= gate[CLOCK] + int(settings[LONG_GAP]):
            gate[SEEN] = _AFTER_GAP
    if limit and gate[SEEN] != FIRST_ROWS:
        verdict = _hold(gate, gates[1][code], row, time, settings[PRECISIONS] > 0.0)
        residual = residual if has_fit and verdict == KEPT else np.nan
    gate[CLOCK] = max(gate[CLOCK], time)
    if settings[THRESHOLD] and _watch(gates[2][code], settings, residual):
        gate[ALARMS], gates[2][code, RINGS] = gate[ALARMS] + 1, 1.0
        return ALARMED
    return verdict


@helper
def _solve(work: Grid, rule: Rule) -> Any:
    return solve_work(work, work, rule, True)


@helper
def _measure(work: Grid, rule: Rule, df: Any, sigma2: Any) -> Any:
    """Compare the work area's row, which is used up, with the fit that `_solve` has made.

    Returns, for the gate: the error in standard errors, and the features' distance as a share of its limit. Then the
    recursive residual; the figures from SCORE to NOISE, which is sigma2; and 1 if the row has a dummy that rests on
    one row.
    """
    factor, row, target = nth(work, FACTOR), nth(work, ROWS), size_of(work) - 1
    weight, total, spare = high(row[0, 0]), high(work[0, 0]), highs(below(row, 1))
    unit, df = (
        rounded(observations(work, rule)) / total,
        df_of_tests(work, work, rule, df),
    )  # 1 / the mean weight
    # A row that the fit cannot foresee is news, and is judged only by its values' sizes. A column of zeros has none.
    square = size = by_size = features = leverage = 0.0 * weight
    is_lone = weight < 0.0
    is_news = ~(sigma2 >= 0.0) | (df < 1.0)
    for j in range(1, target + 1):
        mean, limit = high(work[0, j]), _DISTANCE_LIMIT if j < target else _TARGET_LIMIT
        square, away = high(work[j, j]) / total + mean * mean, abs(high(row[0, j]) - mean)
        size = where(square > 0.0, away / (limit * sqrt(larger(square, 1.0))), 0.0)
        by_size = larger(by_size, size)
        is_news |= (square <= 0.0) & (away > 0.0)
        if (
            j < target
        ):  # a dummy has only 0 and this value, and one row of it cannot say that another is wrong
            value = high(row[0, j])
            is_dummy = abs(value * mean - square) < _RESOLUTION * square
            is_lone |= is_dummy & (square * total * unit < _LONE_WEIGHT * value * value)
    error, spread = foresee(row, spare, factor, nth(work, MEAT), rule[HALF_LIFE] + rule[L2] > 0.0)
    for j in range(target):
        pivot = high(tallies(factor)[0, j])
        leverage += spare[0, j] * spare[0, j] * pivot
        features += where((pivot > 0.0) & (high(work[j, j]) > 0.0), 1.0 if j else 0.0, 0.0)
    is_foreseen, noise = spread > 0.0, 1.0 / weight
    variance = where(is_foreseen, larger(spread - noise, 0.0), np.inf)
    usual = larger(_DISTANCE_LIMIT**2 * larger(features, 1.0) / (df + features + 1.0), _USUAL_LEVERAGE)
    far = sqrt(variance / (unit * usual))
    if rule[L2]:
        variance += ridge_bias(spare, factor, rule[L2])
    if rule[FREQUENCY]:  # each of the rows that a weight counts has the whole noise
        noise = 1.0 + 0.0 * weight
    # Wild features must not excuse a wild error, and a fit with no noise must not make every error infinite.
    least = larger(sigma2, _RESOLUTION**2 * square / unit)
    t = abs(error) / sqrt(least * (noise + smaller(variance, _USUAL_LEVERAGE * unit)))
    is_news |= ~is_foreseen
    unknown = where(sigma2 >= 0.0, np.inf, np.nan)
    prediction_se = where(is_foreseen, sqrt(sigma2 * (noise + variance)), unknown)
    return (
        where(is_news, 0.0, t),
        where(is_news, by_size, where(is_lone, larger(far, size), far)),
        error / sqrt(spread),
        where((abs(error) > 0.0) | ~(sigma2 >= 0.0), abs(error) / prediction_se, 0.0),
        prediction_se,
        where(is_foreseen, sqrt(sigma2 * variance), unknown),
        where(is_foreseen, leverage, unknown),
        df,
        sigma2,
        where(is_lone, 1.0, 0.0),
    )


@row_kernel
def score_row(memory: Floats3D, places: Ints, rule: Rule, packed: Bytes) -> float:
    """The score of a packed row, by the state in a `Reader`'s work area."""
    work = matrix(memory)
    _, df, sigma2 = _solve(work, rule)
    load_row(nth(work, ROWS), packed_rows(packed, 1), places, 0)
    return _measure(work, rule, df, sigma2)[3]


@row_kernel
def judge_row(
    memory: Floats3D, places: Ints, rule: Rule, gates: Gates, width: int, code: int, packed: Bytes
) -> int:
    """The verdict on a packed row of `width` floats, which may follow its time, by the state in a `Reader`'s work area.

    UNDECIDED, with nothing changed, where it takes `judge_states` or `judge_windows`.
    """
    work, seen, stamped = matrix(memory), gates[0][code, SEEN], len(packed) // 8 - width
    if not seen or (gates[3][LIMIT] and (seen % FIRST_ROWS == FIRST_ROWS - 1 or lacks_rows(work, rule))):
        return UNDECIDED
    _, df, sigma2 = _solve(work, rule)
    row = moved(packed_rows(packed, width), address_of(packed_rows(packed, 1)) + 8 * stamped)
    load_row(nth(work, ROWS), row, places, 0)
    found = _measure(work, rule, df, sigma2)
    time = as_integer(packed_rows(packed, 1)[0, 0]) if stamped else NEVER
    return _decide(
        gates, code, row, time, rows_in(work), found[0], found[7], found[1], found[2], found[9] > 0.0
    )


# Rows to judge: (places, width) packed; their times, or none; where a packed row has each column of the state; the
# rule, and that rule without `min_periods`; and the verdicts (places,) and figures (places + 1, up to 6) to write.
Rows = Annotated[
    tuple[np.ndarray, ...],
    types.Tuple(
        (
            types.float64[:, ::1],
            types.int64[::1],
            types.int64[::1],
            types.float64[::1],
            types.float64[::1],
            types.int8[::1],
            types.float64[:, ::1],
        )
    ),
]


@helper
def _step(
    work: Grid, stretches: Floats2D, step: int, rows: Rows, gates: Gates, out: tuple[Grid, ...]
) -> bool:
    """Write the fit of each lane's state, and judge the next row of its stretch. False once there are none.

    stretches: (up to LANES, 7). The row is left in the work area, and its verdict in IS_KEPT and ELAPSED.
    """
    table, times, places, rule, warm_rule, verdicts, figures = rows
    own, plan = smaller(counting(0), len(stretches) - 1.0), floats(stretches)
    place, last = gather(plan, own, FIRST) + step, gather(plan, own, LAST)
    active, index, writes_fits = place < last, smaller(place + 1.0, last), size_of(out[SIGMA2]) > 0
    if not (writes_fits or any_lane(active)):
        return False
    spoiled, df, sigma2 = _solve(work, rule)
    if writes_fits:
        write_solved(out, smaller(place, last), work, work, rule, spoiled, df, sigma2)
    if not any_lane(active):
        return False
    row, written = nth(work, ROWS), where(active, index, float(len(table)))
    load_lanes(row, floats(table), index, places)
    if size_of(out[PREDICTION]):
        scatter(out[PREDICTION], written, 0, where(spoiled, np.nan, fitted_value(nth(work, FACTOR), row)))
    found = _measure(work, rule, df, sigma2)
    residual = where(spoiled, np.nan, found[2])
    if size_of(out[RESIDUAL]):
        scatter(out[RESIDUAL], written, 0, residual)
    for j in range(figures.shape[1]):
        scatter(floats(figures), written, j, found[3 + j])
    if gates[3][LIMIT] and any_lane(
        lacks_rows(work, rule)
    ):  # `min_periods` hides the fit, but not from the gate
        _, df, sigma2 = _solve(work, warm_rule)
        load_lanes(row, floats(table), index, places)
        found = _measure(work, warm_rule, df, sigma2)
    for i in range(len(stretches)):
        stretch, r = stretches[i], int(lane(index, i))
        stretch[IS_KEPT] = stretch[ELAPSED] = 0.0
        if lane(active, i):
            code, time = int(stretch[CODE]), times[r] if len(times) else NEVER
            elapsed = time - gates[0][code, CLOCK] if len(times) else 1
            t, far, held = lane(found[0], i), lane(found[1], i), lane(rows_in(work), i)
            packed, is_lone = below(floats(table), r), lane(found[9], i) > 0.0
            verdicts[r] = _decide(
                gates, code, packed, time, held, t, lane(found[7], i), far, lane(residual, i), is_lone
            )
            if verdicts[r] & RECALLS:  # the state must be made afresh before it goes on
                stretch[LAST] = r
            elif not verdicts[r] & SET_ASIDE:
                stretch[IS_KEPT], stretch[ELAPSED], stretch[TICKS] = 1.0, elapsed, stretch[TICKS] + 1.0
    load_lanes(row, floats(table), index, places)
    return True


@kernel
def judge_states(
    memory: Floats4D,
    cells: Floats2D,
    squared_cells: Floats2D,
    updates: bool,
    stretches: Floats2D,
    rows: Rows,
    gates: Gates,
    out: Outputs,
) -> None:
    """Judge each stretch of rows, starting from its row of `cells`. stretches: (count, 7).

    With `updates`, which is for states under decay, the cells gain the rows that are kept.
    """
    state, half_life = matrix(memory), rows[3][HALF_LIFE]
    squared, row = nth(state, SQUARED), nth(state, ROWS)
    for first in range(0, len(stretches), LANES):
        group, step = stretches[first : first + LANES], 0
        own = smaller(counting(0), len(group) - 1.0)
        unpack(state, floats(cells), gather(floats(group), own, SOURCE))
        if half_life:
            unpack(squared, floats(squared_cells), gather(floats(group), own, SOURCE))
        while _step(state, group, step, rows, gates, tables_of(out)):
            kept, step = gather(floats(group), own, IS_KEPT), step + 1
            row[0, 0] = high(row[0, 0]) * kept
            if half_life:
                halvings = gather(floats(group), own, ELAPSED) / half_life
                age_states(state, squared, fade(larger(halvings, 0.0)))
                add_faded_row(state, squared, row, rounded(fade(larger(-halvings, 0.0))))
            else:
                add_row(state, state, row, kept)
        for i in range(len(group) if updates else 0):
            pack(floats(cells), int(group[i, SOURCE]), one_lane(state, i))
            pack(floats(squared_cells), int(group[i, SOURCE]), one_lane(squared, i))


@kernel
def judge_windows(
    memory: Floats4D,
    spare: Floats3D,
    slabs: Slabs,
    stacks: Stacks,
    columns: Ints,
    stretches: Floats2D,
    rows: Rows,
    gates: Gates,
    out: Outputs,
) -> None:
    """Judge each stretch of rows, and insert those that are kept in its window, which must have room for them."""
    work, table, times = matrix(memory), floats(rows[0]), rows[1]
    for first in range(0, len(stretches), LANES):
        group, step = stretches[first : first + LANES], 0
        while not step or _step(work, group, step - 1, rows, gates, tables_of(out)):
            for i in range(len(group)):
                marks, r = slabs[2][int(group[i, SOURCE])], int(group[i, FIRST]) + step
                if step and not group[i, IS_KEPT]:
                    continue
                if step:
                    time = times[r] if len(times) else _next_tick(slabs, marks)
                    _insert(nth(matrix(spare), ROW), slabs, stacks, marks, below(table, r), time)
                _sum_window(matrix(spare), slabs, stacks, marks)
                for own in range(i, LANES if i == len(group) - 1 else i + 1):  # spare lanes repeat the last
                    squared = one_lane(nth(work, SQUARED), own)
                    _select_sum(one_lane(work, own), squared, matrix(spare), columns, stacks[2])
            step += 1
