"""Keeping outliers out of a live fit, and watching it for drift. The fit stays the exact fit of the rows that are kept.

Each row is judged before it is learned, by its prediction error and by how far its features lie from the learned ones.
Each row that is set aside widens both limits, and each ordinary row narrows them again, so the stranger a change is,
the more rows it takes to be believed. Each feature also has a gate of its own for the error, which only the rows where
it is not 0 move or use, so that the rows between those of a rare dummy do not shut it out.

A key's first rows, and those after a long gap, have no fit to be judged by. They are learned as they come, and reviewed
together after the last of them; if any is wild, the key's state is made afresh from the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ..compiler.grids import new_lane_matrices
from ..compiler.jit import LANES
from ..core.decay_kernels import NEVER
from ..core.factor import LEAST_ROWS
from ..core.groups import Fits, StateRows
from ..core.lanes import WORK_MATRICES
from ..data.batch import NO_INTS, Batch
from ..data.packed import Packed, packed_places
from ..data.rows import FEATURES, WEIGHT, Layout
from ..data.times import FARTHEST
from ..data.values import Cell
from ..errors import StreamolsError
from ..store.arrays import CELLS, SQUARED, ArrayTable
from ..store.buffers import Reader
from ..store.schema import Schema
from ..store.table import Codes, Column, Names, Owners, Segments, Snapshot, StateTable, declare, ranges
from ..store.walks import step_cost
from ..threads import share_work
from . import gate_kernels
from .gate_kernels import (
    CLOCK,
    CODE,
    FIRST,
    FIRST_ROWS,
    LAST,
    RECALLS,
    SEEN,
    SET_ASIDE,
    SOURCE,
    TICKS,
    UNDECIDED,
    WIDENED,
)
from .segments import segments_of
from .windows import WindowTable

_PART_CELLS = 2**22  # of a batch, judged at once
_LONG_GAP = 20  # in half-lives, after which the earlier rows have under a millionth of their weight
_TIME = 2  # floats before each of the first rows


def _merge_gates(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    """The counts add, and the wider gate holds. First rows from two sides are kept, with no review."""
    most = ours.copy()
    np.maximum.at(most, targets, theirs)
    np.add.at(ours, targets, theirs)
    ours[ours[:, SEEN] > most[:, SEEN], SEEN] = FIRST_ROWS
    ours[:, [WIDENED, CLOCK]] = most[:, [WIDENED, CLOCK]]


def _merge_alarms(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    """Two series of residuals have no common order, so the one that is added goes on."""
    ours[targets[theirs.any(axis=1)]] = theirs[theirs.any(axis=1)]


def _select_first(held: np.ndarray, names: Names, wanted: Names) -> np.ndarray:
    known, lead = Layout(names).places, _TIME + FEATURES
    places = np.array([*range(lead), *(known.get(name, -1 - _TIME) + _TIME for name in wanted)])
    rows = held.reshape(len(held), FIRST_ROWS, lead + len(names)).take(places, axis=2) * (places >= 0)
    return rows.reshape(len(held), FIRST_ROWS * len(places))


def _is_gate(gates: np.ndarray) -> bool:
    counts, clocks = gates[:, :CLOCK], gates[:, CLOCK]
    return bool((counts >= 0).all() and (clocks >= NEVER).all() and (clocks <= FARTHEST).all())


# `live.gate_kernels` names their members.
GATE = declare(Column("gate", (0, 0, 0, 0, NEVER), _merge_gates, _is_gate))
FIRST_ROWS_HELD = declare(
    Column(
        "first_rows",
        0.0,
        is_valid=np.isfinite,
        width=lambda features: FIRST_ROWS * (_TIME + FEATURES + features),
        select=_select_first,
    )
)
ALARM = declare(Column("alarm", (0.0,) * 7, _merge_alarms))
COLUMNS = GATE, FIRST_ROWS_HELD, ALARM
_NO_ROWS = np.empty((0, 0))


def count_outliers(table: StateTable, codes: Codes) -> int:
    return int(table.read(GATE, codes)[:, gate_kernels.OUTLIERS].sum()) if GATE in table.columns else 0


def saved(table: StateTable, code: int) -> bytes:
    """A key's gate and alarm as floats, for `put_back`; nothing if the model has neither."""
    columns = COLUMNS * table.schema.spec.is_watched
    return b"".join(table.read(column, np.array([code])).astype(np.float64).tobytes() for column in columns)


def saved_floats(features: Cell) -> Cell:
    return len(GATE.blank) + FIRST_ROWS * (_TIME + FEATURES + features) + len(ALARM.blank)


def put_back(table: StateTable, code: int, names: Names, data: bytes) -> None:
    """Give a key the gate and the alarm that were `saved` when its features were `names`."""
    if data and table.schema.spec.is_watched:
        gate, first, alarm = np.split(np.frombuffer(data)[None], [len(GATE.blank), -len(ALARM.blank)], axis=1)
        table[GATE][code], table[ALARM][code] = gate, alarm
        table[GATE][code, CLOCK] = table.clocks(np.array([code]))[0]
        if table.schema.spec.screens:
            table[FIRST_ROWS_HELD][code] = _select_first(first, names, table.names)


def _gates(table: StateTable) -> tuple:
    """A watched model's columns and settings, as the kernels take them."""
    spec = table.schema.spec
    chart = spec.drift.chart if spec.drift else (0.0, 0.0)
    gap = min(_LONG_GAP * spec.method.half_life, FARTHEST) if spec.counts_time and not spec.window else 0.0
    settings = np.array([spec.outlier_limit * spec.screens, *chart, gap, spec.weighting != "frequency"])
    first, alarms = (
        table[FIRST_ROWS_HELD] if spec.screens else _NO_ROWS,
        table[ALARM] if spec.drift else _NO_ROWS,
    )
    return table[GATE], first, alarms, settings, spec.span * spec.counts_time


def _open_gates(count: int) -> tuple:
    """Gates that keep every row, for a model that only wants the scores."""
    return GATE.new(count, 0), _NO_ROWS, _NO_ROWS, np.zeros(5), 0


class Judged(NamedTuple):
    """What was found of the row at each place. `live.gate_kernels` names a verdict's bits, and the figures."""

    verdicts: np.ndarray  # (places,)
    figures: np.ndarray  # (places + 1, as many as are wanted)

    @staticmethod
    def room_for(places: int, figures: int) -> Judged:
        return Judged(np.zeros(places, np.int8), np.empty((places + 1, figures)))


def _arguments(schema: Schema, packed: Packed, names: Names, judged: Judged) -> tuple:
    if schema.spec.l2 and schema.has_levels:
        raise StreamolsError(
            "scores, outliers and drift do not go with both l2 and categories: the ridge depends on the baseline, "
            "which a later row may change; give each level a term of its own, as in I(1 * (g == 7))"
        )
    rule = schema.method.rule(names)
    warm_rule = rule.copy()
    warm_rule[LEAST_ROWS] = 0.0
    times = packed.times if schema.spec.counts_time else NO_INTS
    return packed.rows, times, packed_places(packed.layout, names), rule, warm_rule, *judged


def _in_lanes(judge: Callable[..., None], stretches: np.ndarray, features: int, *rest: tuple) -> None:
    def run(share: slice) -> None:
        judge(new_lane_matrices(features + 2, WORK_MATRICES)[0], stretches[share], *rest)

    share_work(run, (stretches[:, LAST] - stretches[:, FIRST] + 1) * 2 * step_cost(features) / LANES, LANES)


def _of_states(cells: StateRows, updates: bool = False) -> Callable[..., None]:
    return lambda memory, *rest: gate_kernels.judge_states(memory, *cells, updates, *rest)


def _no_fits(schema: Schema, names: Names) -> Fits:
    return Fits.room_for(0, len(names), schema.method.rule(names), set())


def foresee(table: StateTable, packed: Packed, names: Names, cells: StateRows, sources: np.ndarray) -> Judged:
    """All the figures of each packed row but the first, by the state `cells[sources[row - 1]]`. Nothing is learned."""
    stretches, judged = np.zeros((len(sources), TICKS + 1)), Judged.room_for(len(packed), 6)
    stretches[:, FIRST], stretches[:, SOURCE] = np.arange(len(sources)), sources
    stretches[:, LAST] = stretches[:, FIRST] + 1
    rows, no_fits = _arguments(table.schema, packed, names, judged), tuple(_no_fits(table.schema, names))
    _in_lanes(_of_states(cells), stretches, len(names), rows, _open_gates(1), no_fits)
    return judged


class Round(NamedTuple):
    """The rows that one round of judging has kept, for states that are as `before`."""

    before: StateTable  # with a row for each of the segments
    kept: Segments
    places: np.ndarray  # of the round, in the whole path
    fit_at: np.ndarray  # for each of those, the place in `kept` of the fit after it
    is_kept: np.ndarray


def _round(
    before: StateTable, packed: Packed, starts: np.ndarray, stops: np.ndarray, verdicts: np.ndarray
) -> Round:
    places, firsts = ranges(starts, stops), np.cumsum(stops - starts) - (stops - starts)
    is_kept = verdicts[places] & (SET_ASIDE | RECALLS) == 0
    is_kept[firsts] = True
    fit_at, kept = np.cumsum(is_kept) - 1, packed[places[is_kept]]
    kept.rows[fit_at[firsts]] = 0.0
    segments = Segments(kept, np.arange(len(starts)), np.append(fit_at[firsts], len(kept)))
    is_kept[firsts] = False
    return Round(before, segments, places, fit_at, is_kept)


def _judge_states(
    table: StateTable,
    packed: Packed,
    names: Names,
    stretches: np.ndarray,
    targets: np.ndarray,
    rest: tuple,
    verdicts: np.ndarray,
) -> None:
    """Judge the stretches on copies of their states, and give the table the rows that are kept."""
    cells, spec, stretches[:, SOURCE] = (
        table.cells(names, targets),
        table.schema.spec,
        np.arange(len(targets)),
    )
    # Under decay the copies end with all that such a table keeps, so the rows need not be summed again.
    are_whole = isinstance(table, ArrayTable) and bool(spec.half_life) and set(names) == set(table.names)
    _in_lanes(_of_states(cells, are_whole), stretches, len(names), *rest)
    starts, lasts, codes, ticks = stretches[:, [FIRST, LAST, CODE, TICKS]].astype(np.int64).T
    if are_whole:
        table[CELLS][targets], table[SQUARED][targets] = cells.select(names, table.names)
        table[table.sums[-1]][targets] = (
            rest[1][0][codes, CLOCK] if spec.counts_time else table.clocks(targets) + ticks
        )
        table.has_rows |= bool(ticks.any())
    elif ticks.any():
        places = ranges(starts + 1, lasts + 1)
        kept = packed[places[verdicts[places] & (SET_ASIDE | RECALLS) == 0]]
        table.learn_packed(kept, Owners(targets, np.repeat(np.arange(len(targets)), ticks)))


def _judge_windows(
    table: WindowTable, packed: Packed, names: Names, stretches: np.ndarray, targets: np.ndarray, rest: tuple
) -> None:
    """Judge the stretches on their windows, which take the rows that are kept."""
    (starts, lasts), stretches[:, SOURCE] = stretches[:, [FIRST, LAST]].astype(np.int64).T, targets
    owners, times = Owners(targets), NO_INTS
    if table.schema.spec.counts_time:
        owners = Owners(targets, np.repeat(np.arange(len(targets)), lasts - starts))
        times = packed.times[ranges(starts + 1, lasts + 1)]
    arrays = table.opened(owners, times, lasts - starts, names)

    def judge(memory: np.ndarray, *more: Cell) -> None:
        gate_kernels.judge_windows(memory, table.new_spare(), *arrays, *more)

    _in_lanes(judge, stretches, len(names), *rest)
    table._trim(len(packed))


def _start_again(table: StateTable, codes: np.ndarray) -> None:
    """Make these keys' states afresh, from those of their first rows that the review has left a weight."""
    held = table[FIRST_ROWS_HELD][codes].reshape(len(codes) * FIRST_ROWS, -1)
    is_kept, table[FIRST_ROWS_HELD][codes] = held[:, _TIME + WEIGHT] > 0, 0.0
    high, low = held[is_kept, :_TIME].astype(np.int64).T
    times = high << 32 | low if table.schema.spec.counts_time else NO_INTS
    table.empty(codes)
    if is_kept.any():
        packed = Packed(table.schema.layout, np.ascontiguousarray(held[is_kept, _TIME:]), times)
        table.learn_packed(packed, Owners(codes, np.flatnonzero(is_kept) // FIRST_ROWS))


def walk(
    table: StateTable, segments: Segments, names: Names, fits: Fits, judged: Judged, with_rounds: bool = False
) -> list[Round]:
    """`StateTable.walk` through the gates, which also fills `judged`. A row that is set aside repeats the fit.

    A key's round ends where a review recalls some of its first rows, and its next round starts from that place.
    """
    spec, rounds = table.schema.spec, []
    rows = _arguments(table.schema, segments.packed, names, judged)
    starts, ends, targets = segments.bounds[:-1], segments.bounds[1:], segments.targets
    while len(targets):
        order = np.argsort(starts - ends, kind="stable")  # so that lanes end together
        starts, ends, targets, stretches = (
            starts[order],
            ends[order],
            targets[order],
            np.zeros((len(order), TICKS + 1)),
        )
        gates, codes = (_gates(table), targets) if spec.is_watched else (_open_gates(len(order)), order)
        stretches[:, FIRST], stretches[:, LAST], stretches[:, CODE] = starts, ends - 1, codes
        if spec.counts_time:
            gates[0][codes, CLOCK] = table.clocks(targets)
        before, rest = table.take(targets, ()) if with_rounds else None, (rows, gates, tuple(fits))
        if isinstance(table, WindowTable):
            _judge_windows(table, segments.packed, names, stretches, targets, rest)
        else:
            _judge_states(table, segments.packed, names, stretches, targets, rest, judged.verdicts)
        lasts = stretches[:, LAST].astype(np.int64)
        if before:
            rounds.append(_round(before, segments.packed, starts, lasts + 1, judged.verdicts))
        again = (judged.verdicts[lasts] & RECALLS > 0) & (lasts > starts)
        starts, ends, targets = lasts[again], ends[again], targets[again]
        if len(targets):
            _start_again(table, targets)
    return rounds


def learn(table: StateTable, batch: Batch, owners: Owners) -> None:
    """`table.learn`, through the gates if the model has them."""
    if not table.schema.spec.is_watched:
        return table.learn(batch, owners)
    for packed, rows in table.packed_parts(batch, _PART_CELLS // (len(batch.names) + 2), lead=1):
        segments = segments_of(packed, slice(None), owners.of_rows(rows), len(packed) - 1)[0]
        names = tuple(table.schema.design.fitted(table.names))
        walk(table, segments, names, _no_fits(table.schema, names), Judged.room_for(len(segments.packed), 0))
    return None


def _reader_of(table: StateTable, schema: Schema, code: int, query: bytes) -> Reader | None:
    """A reader whose work area holds the key's state, if there is one for a row that is packed by this schema."""
    reader = None if table.snapshot else table.reader(code, not schema.spec.window)
    if not reader or (schema.optional and table.schema.layout is not schema.layout):  # a level has just gone
        return None
    is_ready = math.isfinite(reader.kernel(code, query)) or math.isfinite(reader.predict(code, query))
    return reader if is_ready else None


def append(table: StateTable, code: int, stamp: bytes, row: bytes) -> None:
    """`table.append` through the key's gate. `stamp` is empty unless the model counts time."""
    schema, verdict, row_with_time = table.schema, UNDECIDED, stamp + row
    if reader := _reader_of(table, schema, code, row):
        if (bound := table.kernels.get(GATE)) is None or vars(bound)["reader"] is not reader:
            bound = table.kernels[GATE] = gate_kernels.judge_row.bound(
                *reader.arguments, _gates(table), schema.layout.width
            )
            vars(bound)["reader"] = reader
        verdict = bound(code, row_with_time)
    if verdict == UNDECIDED:
        with nullcontext() if table.snapshot else Snapshot(table):
            table.keep(codes := np.array([code]))
            learn(table, Packed.of_bytes(schema.layout, row_with_time, bool(stamp)).batch(), Owners(codes))
    elif not verdict & SET_ASIDE:
        table.append(code, row_with_time)


def score(table: StateTable, code: int, row: bytes) -> float:
    """The score of a packed row, which is not learned."""
    schema = table.schema
    if table.holds_rows(np.array([code]))[0] and (reader := _reader_of(table, schema, code, row)):
        return gate_kernels.score_row(*reader.arguments, row)
    names, packed = (
        tuple(schema.design.fitted(schema.layout.names)),
        Packed.of_bytes(schema.layout, bytearray(row * 2), False),
    )
    judged = foresee(table, packed, names, table.cells(names, np.array([code])), np.zeros(1))
    return judged.figures.item(1, gate_kernels.SCORE)
