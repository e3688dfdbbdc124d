"""Keeping outliers out of a live fit, and watching it for drift. The fit stays the exact fit of the rows that are kept.

Each row is judged before it is learned, by its prediction error and by how far its features lie from the learned ones.
Each row that is set aside widens both limits, and each ordinary row narrows them again, so the stranger a change is,
the more rows it takes to be believed. The error also has a gate for each feature, which only the rows where that is not
0 move or use, and one for each number of such features. So the usual rows do not shut out a rare case.

A key's first rows, and those after a long gap, have no fit to be judged by. They are learned as they come, and reviewed
together after the last of them; if any is wild, the key's state is made afresh from the others.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ..core.decay_kernels import NEVER
from ..core.factor import LEAST_ROWS
from ..core.groups import Fits, StateRows
from ..data.batch import NO_INTS, Batch
from ..data.packed import FEATURES, WEIGHT, Layout, Packed
from ..data.times import FARTHEST
from ..data.values import Cell
from ..errors import StreamolsError
from ..store.arrays import CELLS, SQUARED, ArrayTable
from ..store.buffers import Reader
from ..store.schema import Schema
from ..store.table import Codes, Column, Names, Owners, Segments, Snapshot, StateTable, declare, ranges
from ..store.walk_kernels import FIRST, LAST, SOURCE, PathArrays
from ..store.walks import in_lanes, path_arrays, segments_of
from . import gate_kernels
from .gate_kernels import CLOCK, CODE, FIRST_ROWS, RECALLS, SEEN, SET_ASIDE, TICKS, TIME, WIDENED, GateArrays
from .window_kernels import WindowArrays
from .windows import WindowTable

_PART_CELLS = 2**22  # of a batch, judged at once
_LONG_GAP = 20  # in half-lives, after which the earlier rows have under a millionth of their weight
_NO_TIME = np.int64(NEVER).tobytes()
_NO_FITS = Fits(*PathArrays().out)
Round = tuple[StateTable, np.ndarray, np.ndarray]  # of judging: the states before, and ranges of places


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


def _first_floats(features: Cell) -> Cell:
    return FIRST_ROWS * (TIME + FEATURES + features)


def _select_first(held: np.ndarray, names: Names, wanted: Names) -> np.ndarray:
    known, lead = Layout(names).places, TIME + FEATURES
    places = np.array([*range(lead), *(known.get(name, -1 - TIME) + TIME for name in wanted)])
    rows = held.reshape(len(held), FIRST_ROWS, lead + len(names)).take(places, axis=2) * (places >= 0)
    return rows.reshape(len(held), FIRST_ROWS * len(places))


def _is_gate(gates: np.ndarray) -> bool:
    counts, clocks = gates[:, :CLOCK], gates[:, CLOCK]
    return bool((counts >= 0).all() and (clocks >= NEVER).all() and (clocks <= FARTHEST).all())


def _is_reviewed(held: np.ndarray) -> np.ndarray:
    return held[:, TIME + WEIGHT] == 0


# `live.gate_kernels` names their members.
GATE = declare(Column("gate", (0, 0, 0, 0, NEVER), _merge_gates, _is_gate))
FIRST_ROWS_HELD = declare(
    Column("first_rows", 0.0, np.add.at, np.isfinite, _first_floats, _select_first, is_checked=_is_reviewed)
)
ALARM = declare(Column("alarm", (0.0,) * 7, _merge_alarms))
COLUMNS = GATE, FIRST_ROWS_HELD, ALARM


def count_outliers(table: StateTable, codes: Codes) -> int:
    return int(table.read(GATE, codes)[:, gate_kernels.OUTLIERS].sum()) if GATE in table.columns else 0


def saved(table: StateTable, codes: np.ndarray) -> np.ndarray:
    """For each key of a watched model, its gate and alarm as a row of floats, for `put_back`."""
    return np.hstack([table.read(column, codes) for column in COLUMNS], dtype=np.float64)


def saved_floats(features: Cell) -> Cell:
    return len(GATE.blank) + _first_floats(features) + len(ALARM.blank)


def put_back(table: StateTable, code: int, names: Names, data: bytes) -> None:
    """Give a key the gate and the alarm that were `saved` when its features were `names`."""
    if data and table.schema.spec.is_watched:
        gate, first, alarm = np.split(np.frombuffer(data)[None], [len(GATE.blank), -len(ALARM.blank)], axis=1)
        table[GATE][code], table[ALARM][code] = gate, alarm
        table[GATE][code, CLOCK] = table.clocks(np.array([code]))[0]
        if table.schema.spec.screens:
            table[FIRST_ROWS_HELD][code] = _select_first(first, names, table.names)


def _gates(table: StateTable) -> GateArrays:
    """A watched model's columns and settings."""
    spec, blank = table.schema.spec, GateArrays()
    chart = spec.drift.chart if spec.drift else (0.0, 0.0)
    gap = min(_LONG_GAP * spec.method.half_life, FARTHEST) if spec.counts_time and not spec.window else 0.0
    settings = np.array([spec.outlier_limit * spec.screens, *chart, gap, spec.weighting != "frequency"])
    first_rows = table[FIRST_ROWS_HELD] if spec.screens else blank.first_rows
    alarms = table[ALARM] if spec.drift else blank.alarms
    return GateArrays(table[GATE], first_rows, alarms, settings, spec.span * spec.counts_time)


class Judged(NamedTuple):
    """What was found of the row at each place. `live.gate_kernels` names a verdict's bits, and the figures."""

    verdicts: np.ndarray  # (places,)
    figures: np.ndarray  # (places + 1, as many as are wanted)

    @staticmethod
    def room_for(places: int, figures: int) -> Judged:
        return Judged(np.zeros(places, np.int8), np.empty((places + 1, figures)))

    def is_kept(self, places: np.ndarray) -> np.ndarray:
        return self.verdicts[places] & (SET_ASIDE | RECALLS) == 0


def _arguments(schema: Schema, packed: Packed, names: Names, fits: Fits) -> tuple[PathArrays, np.ndarray]:
    """The `rows` and the `warm_rule` of `judge_stretches`."""
    if schema.spec.l2 and schema.has_levels:
        raise StreamolsError(
            "scores, outliers and drift do not go with both l2 and categories: the ridge depends on the baseline, "
            "which a later row may change; give each level a term of its own, as in I(1 * (g == 7))"
        )
    warm_rule = (rows := path_arrays(schema, packed, names, fits)).rule.copy()
    warm_rule[LEAST_ROWS] = 0.0
    return rows, warm_rule


def _stretches(firsts: np.ndarray, lasts: np.ndarray, sources: np.ndarray, codes: Cell) -> np.ndarray:
    stretches = np.zeros((len(firsts), TICKS + 1))
    stretches[:, FIRST], stretches[:, LAST] = firsts, lasts
    stretches[:, SOURCE], stretches[:, CODE] = sources, codes
    return stretches


def foresee(table: StateTable, packed: Packed, names: Names, cells: StateRows, sources: np.ndarray) -> Judged:
    """All the figures of each packed row but the first, by the state `cells[sources[row - 1]]`. Nothing is learned."""
    rows, warm_rule = _arguments(table.schema, packed, names, _NO_FITS)
    places, judged = np.arange(len(sources)), Judged.room_for(len(packed), 6)
    rest = WindowArrays(), *cells, False, GateArrays(GATE.new(1, 0)), warm_rule, *judged
    in_lanes(gate_kernels.judge_stretches, _stretches(places, places + 1, sources, 0), rows, *rest)
    return judged


def _judge_round(
    table: StateTable, stretches: np.ndarray, packed: Packed, names: Names, fits: Fits, judged: Judged
) -> None:
    """Judge the stretches, whose sources and gates are the keys' codes, and learn the rows that are kept."""
    firsts, lasts, targets = stretches[:, [FIRST, LAST, CODE]].T.astype(np.int64, "C")
    rows, warm_rule = _arguments(table.schema, packed, names, fits)
    spec, numbers = table.schema.spec, np.arange(len(targets))
    gates = _gates(table) if spec.is_watched else GateArrays(GATE.new(len(targets), 0))
    codes = targets if spec.is_watched else numbers
    stretches[:, CODE], rest = codes, (gates, warm_rule, *judged)
    if spec.counts_time:
        gates.gates[codes, CLOCK] = table.clocks(targets)
    if isinstance(table, WindowTable):

        def judge(*share: np.ndarray) -> None:
            no_cells = StateRows.room_for(0, len(names), False)
            gate_kernels.judge_stretches(*share, table.arrays_for(names), *no_cells, False, *rest)

        table.make_room(targets, lasts - firsts, with_stacks=True)
        in_lanes(judge, stretches, rows)
        table.trim(len(packed))
        return
    # Under decay the copies end with all that such a table keeps, so the rows need not be summed again.
    are_whole = isinstance(table, ArrayTable) and bool(spec.half_life) and set(names) == set(table.names)
    cells, stretches[:, SOURCE] = table.cells(names, targets), numbers
    in_lanes(gate_kernels.judge_stretches, stretches, rows, WindowArrays(), *cells, are_whole, *rest)
    lasts, ticks = stretches[:, [LAST, TICKS]].astype(np.int64).T
    if are_whole:
        table[CELLS][targets], table[SQUARED][targets] = cells.select(names, table.names)
        clocks = gates.gates[codes, CLOCK] if spec.counts_time else table.clocks(targets) + ticks
        table[table.sums[-1]][targets] = clocks
        table.has_rows |= bool(ticks.any())
    elif ticks.any():
        places = ranges(firsts + 1, lasts + 1)
        table.learn_packed(packed[places[judged.is_kept(places)]], Owners(targets, np.repeat(numbers, ticks)))


def _start_again(table: StateTable, codes: np.ndarray) -> None:
    """Make these keys' states afresh, from those of their first rows that the review has left a weight."""
    held = table[FIRST_ROWS_HELD][codes].reshape(len(codes) * FIRST_ROWS, -1)
    is_kept, table[FIRST_ROWS_HELD][codes] = held[:, TIME + WEIGHT] > 0, 0.0
    high, low = held[is_kept, :TIME].astype(np.int64).T
    times = high << 32 | low if table.schema.spec.counts_time else NO_INTS
    table.empty(codes)
    if is_kept.any():
        packed = Packed(table.schema.layout, np.ascontiguousarray(held[is_kept, TIME:]), times)
        table.learn_packed(packed, Owners(codes, np.flatnonzero(is_kept) // FIRST_ROWS))


def walk(
    table: StateTable, segments: Segments, names: Names, fits: Fits, judged: Judged, with_rounds: bool = False
) -> list[Round]:
    """`StateTable.walk` through the gates, which also fills `judged`. A row that is set aside repeats the fit.

    A key's round ends where a review recalls some of its first rows, and its next round starts from that place.
    """
    firsts, ends, targets, rounds = segments.bounds[:-1], segments.bounds[1:], segments.targets, []
    if isinstance(table, WindowTable):
        table.is_in_order(segments)
    while len(targets):
        before = table.take(targets, ()) if with_rounds else None
        stretches = _stretches(firsts, ends - 1, targets, targets)
        _judge_round(table, stretches, segments.packed, names, fits, judged)
        lasts = stretches[:, LAST].astype(np.int64)
        rounds += [(before, firsts, lasts + 1)] if before else []
        again = (judged.verdicts[lasts] & RECALLS > 0) & (lasts > firsts)
        firsts, ends, targets = lasts[again], ends[again], targets[again]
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
        walk(table, segments, names, _NO_FITS, Judged.room_for(len(segments.packed), 0))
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
    schema, verdict = table.schema, gate_kernels.UNDECIDED
    if reader := _reader_of(table, schema, code, row):
        if (bound := table.kernels.get(GATE)) is None or vars(bound)["reader"] is not reader:
            bound = table.kernels[GATE] = gate_kernels.judge_row.bound(*reader.arguments, _gates(table))
            vars(bound)["reader"] = reader
        verdict = bound(code, row + (stamp or _NO_TIME))
    if verdict == gate_kernels.UNDECIDED:
        with nullcontext() if table.snapshot else Snapshot(table):
            table.keep(codes := np.array([code]))
            learn(table, Packed.of_bytes(schema.layout, stamp + row, bool(stamp)).batch(), Owners(codes))
    elif not verdict & SET_ASIDE:
        table.append(code, stamp + row)


def score(table: StateTable, code: int, row: bytes) -> float:
    """The score of a packed row, which is not learned."""
    schema, codes = table.schema, np.array([code])
    if table.holds_rows(codes)[0] and (reader := _reader_of(table, schema, code, row)):
        return gate_kernels.score_row(*reader.arguments, row)
    names = tuple(schema.design.fitted(schema.layout.names))
    packed = Packed.of_bytes(schema.layout, bytearray(row * 2), False)
    judged = foresee(table, packed, names, table.cells(names, codes), np.zeros(1))
    return judged.figures.item(1, gate_kernels.SCORE)
