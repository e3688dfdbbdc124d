"""Each key's latest time, and the defence against wrong ones, which would make every later row too late.

A row that leaps ahead is learned at once, since the gap may be real, and so no fit depends on a later row. But it is
in doubt for a few rows, and meanwhile the key has a log: its sums from before, and the rows since. If the stream falls
back, the sums are made again from the log without the strays, which are set aside and counted. They are learned after
all if the stream later leaps to them for good, or proves to be in no order.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise, repeat
from operator import itemgetter
from struct import Struct

import numpy as np

from ..core.decay_kernels import NEVER
from ..core.state import cell_count
from ..data.batch import Batch
from ..data.blocks import LIMIT
from ..data.key_index import KeyIndex
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.packed import Packed, pack
from ..data.rows import WEIGHT, Layout
from ..data.times import FARTHEST, out_of_order
from ..data.values import Cell, Saved
from ..errors import StateError
from ..store.arrays import CELLS, SQUARED, TIME_CLOCK, ArrayTable
from ..store.schema import Schema
from ..store.table import LATE, Codes, Column, Names, Owners, StateTable, declare
from . import clock_kernels, gate, window_kernels, windows
from .clock_kernels import (
    DOUBTFUL,
    DOUBTS,
    EARLIEST,
    EVENT,
    IN_ORDER,
    LAST_LATE,
    LATEST,
    ORDER,
    PATIENCE,
    TRUSTED,
    WAITING,
)
from .segments import bounds_of, numbered
from .windows import WindowTable

# A log's entry: the features, and the bytes of some times and of their packed rows. Under decay a log's first entry,
# which is the key's sums, has the bytes of its clock and of its two states instead. The sums end with any gate's.
Entry = tuple[Names, bytes, bytes]
Foresee = Callable[
    [slice, np.ndarray, np.ndarray], None
]  # takes the part, a mask of those rows, and their keys
_MOST_WAITING = 1000  # for one key; any more stay counted, and are not kept
_read_time = Struct("q").unpack


def _time_of(entry: Entry) -> int:
    return _read_time(entry[1])[0]


def _set_aside(entries: Sequence[Entry]) -> tuple[Entry, ...] | None:
    return tuple(sorted(entries, key=_time_of)[:_MOST_WAITING]) or None


def _merge_times(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    """Where two sides have rows, those in doubt count as trusted."""
    is_moved = (ours[targets, LATEST] == NEVER) & (np.bincount(targets)[targets] == 1)
    ours[targets[is_moved]] = theirs[is_moved]
    is_joined = ~is_moved & (theirs[:, LATEST] != NEVER)
    targets, theirs = targets[is_joined], theirs[is_joined]
    marks, targets = np.concatenate([ours[targets], theirs]), np.tile(targets, 2)
    marks[:, EARLIEST] = np.where(marks[:, TRUSTED] == NEVER, marks[:, LATEST], marks[:, EARLIEST])
    marks[:, TRUSTED] = marks[:, LATEST]
    np.maximum.at(ours[:, :DOUBTS], targets, marks[:, :DOUBTS])
    ours[targets, DOUBTS:] = 0
    for least in (EARLIEST, WAITING):
        known = marks[:, least] != NEVER
        np.minimum.at(ours[:, least], targets[known], marks[known, least])


def _merge_entries(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    """`after_merge` puts them right."""
    for place in np.flatnonzero(theirs).tolist():
        ours[targets[place]] = (*(ours[targets[place]] or ()), *theirs[place])


def encode(column: np.ndarray) -> Saved:
    codes = np.flatnonzero(column)
    entries = list(chain.from_iterable(column[codes]))
    names, times, values = (list(map(itemgetter(part), entries)) for part in range(3))
    kinds = {kind: place for place, kind in enumerate(dict.fromkeys(names))}
    index: list[Cell] = [np.repeat(codes, list(map(len, column[codes]))), list(map(kinds.get, names))]
    index += [np.fromiter(map(len, part), np.int64) // 8 for part in (times, values)]
    return {
        "names": list(map(list, kinds)),
        "index": np.column_stack(index),
        "times": np.frombuffer(b"".join(times), np.int64),
        "values": np.frombuffer(b"".join(values)),
    }


def _decode(saved: Saved, table: StateTable) -> Iterator[tuple[int, object]]:
    kinds, (codes, kind, n_times, n_values) = list(map(tuple, saved["names"])), saved["index"].T
    features = np.array(list(map(len, kinds)))[kind]
    extra = n_values - np.array([n_times * (features + 2), 2 * cell_count(features)])
    is_sized = ((extra == 0) | (extra == gate.saved_floats(features))).any(axis=0)
    if not (is_sized.all() and _is_time(saved["times"]).all() and np.isfinite(saved["values"]).all()):
        raise StateError("the rows that the state has in doubt or has set aside are not valid")
    times, values = (
        [data[start:stop] for start, stop in pairwise((8 * bounds_of(lengths)).tolist())]
        for data, lengths in ((saved["times"].tobytes(), n_times), (saved["values"].tobytes(), n_values))
    )
    entries = tuple(zip(map(kinds.__getitem__, kind.tolist()), times, values, strict=True))
    codes, firsts = np.unique(codes, return_index=True)
    return zip(codes.tolist(), (entries[a:b] for a, b in pairwise([*firsts.tolist(), None])), strict=True)


def _is_time(times: np.ndarray) -> np.ndarray:
    return (times >= NEVER) & (times <= FARTHEST)


def _are_marks(marks: np.ndarray) -> Cell:
    return _is_time(marks).all() and np.isin(marks[:, DOUBTS], range(PATIENCE + 1)).all()


BLANK_MARKS = (NEVER,) * ORDER + (0,) * (clock_kernels.MARKS - ORDER)
KEY_TIMES = declare(Column("key_times", BLANK_MARKS, _merge_times, _are_marks))
STRAYS = declare(Column("strays"))  # the count of a key's rows that were set aside
# A key that leaps again and again is never out of doubt, so its log starts afresh every few rows, and the last is kept.
LOG, LAST_LOG, SET_ASIDE = (
    declare(Column(name, None, _merge_entries, encode=encode, decode=_decode))
    for name in ("log", "last_log", "set_aside")
)
COLUMNS = KEY_TIMES, STRAYS, LOG, LAST_LOG, SET_ASIDE


def latest(table: StateTable, codes: Codes) -> np.ndarray:
    """These keys' last times in nanoseconds, or NEVER."""
    return table.read(KEY_TIMES, codes)[:, LATEST]


# Logs.


def sums_of(table: StateTable, code: int) -> Entry:
    if isinstance(table, WindowTable):
        times, sums = table.held_bytes(code)
    elif isinstance(table, ArrayTable):
        times = table[TIME_CLOCK][code : code + 1].tobytes()
        sums = table[CELLS][code].tobytes() + table[SQUARED][code].tobytes()
    else:
        state: Cell = table.state(code).select(table.names)
        times, sums = np.int64(state.clock).tobytes(), state.cells.tobytes() + state.squared.cells.tobytes()
    return table.names, times, sums + gate.saved(table, code)


def _open_log(table: StateTable, code: int) -> None:
    table[LAST_LOG][code], table[LOG][code] = table[LOG][code], (sums_of(table, code),)


def _by_names(
    entries: Sequence[tuple[int, Entry]],
) -> Iterator[tuple[Layout, np.ndarray, np.ndarray, np.ndarray]]:
    """Keys' entries, of like features together: their layout, and a code, a time and a row for each time."""
    alike = defaultdict(list)
    for code, entry in entries:
        if entry[1]:
            alike[entry[0]].append((code, *entry[1:]))
    for names, members in alike.items():
        codes, times, values = zip(*members, strict=True)
        stamps = np.frombuffer(bytearray().join(times), np.int64)
        rows = np.frombuffer(bytearray().join(values)).reshape(len(stamps), -1)
        yield Layout(names), np.repeat(codes, [len(part) // 8 for part in times]), stamps, rows


def _learn(table: StateTable, entries: Sequence[tuple[int, Entry]], is_judged: bool = False) -> None:
    for layout, codes, times, rows in _by_names(entries):
        if rows.shape[1] != layout.width or not (np.abs(rows).max() <= LIMIT and rows[:, WEIGHT].min() > 0):
            raise StateError("the rows that the state has in doubt or has set aside are not valid")
        packed = Packed(layout, rows, times)
        names = tuple(
            dict.fromkeys([*table.names, *(name for name in layout.names if packed.column(name).any())])
        )
        batch, owners = packed.laid_out(Layout(names)).batch(), Owners(*np.unique(codes, return_inverse=True))
        table.learn(batch, owners) if is_judged else gate.learn(table, batch, owners)


def _put_back(
    table: StateTable, codes: np.ndarray, sums: Sequence[tuple[int, Entry]], rows: Sequence[tuple[int, Entry]]
) -> None:
    """Make these keys' states again, from their earlier sums and some rows."""
    is_window, states, gates = isinstance(table, WindowTable), [], []
    for code, (names, times, values) in sums:
        size = len(times) * (len(names) + 2) if is_window else 16 * cell_count(len(names))
        states.append((code, (names, times, values[:size])))
        gates.append((code, names, values[size:]))
    table.empty(codes)
    table.clear(codes, gate.COLUMNS)
    if is_window:
        _learn(table, states, is_judged=True)
    for layout, targets, clocks, cells in () if is_window else _by_names(states):
        earlier = ArrayTable(Schema(table.schema.spec, layout), KeyIndex(list(range(len(targets)))))
        earlier[CELLS][:], earlier[SQUARED][:] = np.split(cells, 2, axis=1)
        earlier[TIME_CLOCK][:], earlier.has_rows = clocks, True
        table.merge(earlier, targets, NO_ENTRIES)
    for saved in gates:
        gate.put_back(table, *saved)
    late = table[windows.MARKS][codes, window_kernels.LATE] if is_window else None
    _learn(table, rows)
    if is_window:  # it counted the late rows when they first came
        table[windows.MARKS][codes, window_kernels.LATE] = late


# Events.


def _only_row(table: StateTable, code: int, time: int) -> list[Entry]:
    """A key's first row is in doubt too. It needs no log, since the means of its state are its values."""
    state = table.state(code).select(table.names)
    weight, *x, y = state.matrix[0, 0, : state.size]
    return [(table.names, np.int64(time).tobytes(), np.array([weight, y, *x]).tobytes())] if weight else []


def keep_aside(table: StateTable, code: int, rows: Sequence[Entry], gained: int) -> None:
    table[SET_ASIDE][code] = waiting = _set_aside(rows)
    table[KEY_TIMES][code, WAITING] = _time_of(waiting[0]) if waiting else NEVER
    table[STRAYS][code] += gained


def _refute(table: StateTable, codes: np.ndarray, before: np.ndarray) -> None:
    """Take out of these keys the rows that are now ahead of their clocks. `before` has their earlier marks."""
    rebuilt, sums, kept, count = [], [], list[tuple[int, Entry]](), 0
    for code, now, marks in zip(codes.tolist(), latest(table, codes).tolist(), before.tolist(), strict=True):
        logs = [log for log in (table[LAST_LOG][code], table[LOG][code]) if log]
        rows = [row for log in logs for row in log[1:]]
        if not logs and marks[TRUSTED] == NEVER:
            rows = _only_row(table, code, marks[LATEST])
        if strays := [row for row in rows if _time_of(row) > now]:
            rows, count = [row for row in rows if _time_of(row) <= now], count + len(strays)
            rebuilt.append(code)
            sums += [(code, log[0]) for log in logs[:1]]
            kept += zip(repeat(code), rows)
            table[LAST_LOG][code], table[LOG][code] = None, (logs[0][0], *rows) if logs else None
            keep_aside(table, code, [*(table[SET_ASIDE][code] or ()), *strays], len(strays))
    _put_back(table, np.array(rebuilt, np.int64), sums, kept)
    table.note(Ledger(n_stray=count))


def _clear(table: StateTable, codes: np.ndarray, arrivals: np.ndarray) -> None:
    """Learn the rows that were set aside and are now within reach. A stream in order has passed for good those that
    lie well before the time at which it has arrived."""
    freed, memory = list[tuple[int, Entry]](), table.schema.spec.clock_rule[0].item()
    for code, arrival in zip(codes.tolist(), arrivals.tolist(), strict=True):
        marks, waiting = table[KEY_TIMES][code], list(_set_aside(table[SET_ASIDE][code] or ()) or ())
        count = len(freed)
        while waiting and (time := _time_of(waiting[0])) - marks[TRUSTED] <= clock_kernels.reach(
            marks[EARLIEST], marks[TRUSTED], marks[ORDER], memory
        ):
            row = waiting.pop(0)
            if marks[ORDER] < IN_ORDER or time >= arrival - memory:
                marks[TRUSTED] = marks[LATEST] = max(marks[LATEST], time)
                freed.append((code, row))
        keep_aside(table, code, waiting, count - len(freed))
    _learn(table, freed)
    table.note(Ledger(n_stray=-len(freed)))


def _rule(table: StateTable) -> np.ndarray:
    spec = table.schema.spec
    return np.array([*spec.clock_rule, bool(spec.screens and not spec.window)])


def _rewind(table: StateTable, codes: np.ndarray) -> None:
    """Put these keys' clocks back to their states' own, since rows that a gate has set aside make no other late."""
    marks = table[KEY_TIMES]
    if len(
        codes := codes[(marks[codes, LAST_LATE] == clock_kernels.UNCHECKED) & (marks[codes, DOUBTS] == 0)]
    ):
        own = np.clip(table.clocks(codes), marks[codes, EARLIEST], marks[codes, TRUSTED])
        marks[codes, TRUSTED], marks[codes, LATEST], marks[codes, LAST_LATE] = own, own, NEVER


def _settle(table: StateTable, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Record rows that are events, each of another key, and do all that comes before learning them. Returns their
    final verdicts."""
    _rewind(table, codes)
    before, verdicts = table[KEY_TIMES][codes], np.zeros(len(codes), np.int8)
    clock_kernels.time_events(verdicts, table[KEY_TIMES], _rule(table), codes, times)
    if (chosen := verdicts & clock_kernels.REFUTES > 0).any():
        _refute(table, codes[chosen], before[chosen])
    if (chosen := verdicts & clock_kernels.CLEARS > 0).any():
        _clear(table, codes[chosen], before[chosen, DOUBTFUL])
    return verdicts


def _warn(table: StateTable, code: int) -> None:
    if not table.has_warned:
        table.has_warned, clock = True, table.schema.spec.true_times(latest(table, np.array([code])))
        logging.getLogger("streamols").warning(
            f"{f'the key {table.keys.values[code]!r}' if table.is_keyed else 'the model'} is ignoring its rows: "
            f"the last {clock_kernels.LONG_STREAK} came too late for its clock, which stands at "
            f"{clock.view('M8[ns]').astype('M8[s]')[0]}"
        )


def after_merge(table: StateTable, codes: np.ndarray) -> None:
    codes = codes[table[KEY_TIMES][codes, DOUBTS] == 0]
    table.clear(codes, [LOG, LAST_LOG])
    if len(codes := np.unique(codes[table[KEY_TIMES][codes, WAITING] != NEVER])):
        _clear(table, codes, np.full(len(codes), FARTHEST))


# New rows.


def bind(table: StateTable) -> Callable[[int, bytes], int]:
    """A kernel that takes a key's code and a row's time. It records the time unless its verdict is an EVENT."""
    fixed = table[KEY_TIMES], np.empty(clock_kernels.MARKS, np.int64), _rule(table)
    return table.kernels.setdefault(KEY_TIMES, clock_kernels.time_row.bound(*fixed))


def record(table: StateTable, code: int, stamp: bytes) -> int:
    """Record any row's time, under a snapshot. Returns its verdict, for `ready`."""
    if (verdict := (table.kernels.get(KEY_TIMES) or bind(table))(code, stamp)) & EVENT:
        return _settle(table, np.array([code]), np.array(_read_time(stamp))).item()
    return verdict


def ready(table: StateTable, code: int, verdict: int, stamp: bytes, row: bytes | None) -> None:
    """Ready a key for a packed row whose time is recorded, or for None if the row does not count."""
    if verdict & clock_kernels.IN_DOUBT:
        logs, doubts = table[LOG], table[KEY_TIMES].item(code, DOUBTS)
        if doubts <= 1:
            logs[code] = table[LAST_LOG][code] = None
        if doubts and row:
            if not logs[code] or len(logs[code]) > PATIENCE:
                _open_log(table, code)
            logs[code] += ((table.names, stamp, row),)
    if verdict & clock_kernels.WARNS:
        _warn(table, code)
    if verdict & clock_kernels.IS_LATE and row and not table.schema.spec.window:
        table[LATE][code] += 1


def refuse_step_back(table: StateTable, code: int, stamp: bytes) -> None:
    if _read_time(stamp)[0] < table[KEY_TIMES][code, LATEST]:
        raise out_of_order("a model with lags", None)


def _refuse_disorder(table: StateTable, times: np.ndarray, owners: Owners) -> None:
    codes = owners.targets[owners.all_codes(len(times))]
    rows = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    codes, times = codes[rows], times[rows]
    before = np.where(np.diff(codes, prepend=-1), latest(table, codes), np.roll(times, 1))
    if (times < before).any():
        raise out_of_order("a model with lags", int(rows[times < before].min()))


def _log_stretch(table: StateTable, batch: Batch, owners: Owners, counts: np.ndarray) -> None:
    """Bring the logs to where they will stand once the batch is learned. `counts` has each target's rows."""
    targets, codes, marks = owners.targets, owners.all_codes(batch.length), table[KEY_TIMES]
    doubts = marks[targets, DOUBTS] * (marks[targets, TRUSTED] != NEVER) * (counts > 0)
    table.clear(targets[(counts > 0) & (counts >= doubts)], [LOG, LAST_LOG])
    if not len(rows := np.flatnonzero(doubts[codes])):
        return
    in_doubt, logs = np.zeros(batch.length, bool), table[LOG]
    in_doubt[rows] = numbered(codes[rows], doubts - counts) > 0
    partly = np.flatnonzero((doubts > 0) & (counts > doubts))  # whose sums have yet to reach the leap
    if len(partly):
        earlier, places = table.take(targets[partly], gate.COLUMNS), np.full(len(targets), -1)
        places[partly] = np.arange(len(partly))
        others = in_doubt | (places[codes] < 0)
        gate.learn(earlier, batch.without(others), Owners(places[partly], np.maximum(places[codes], 0)))
        for place, code in enumerate(targets[partly].tolist()):
            logs[code] = (sums_of(earlier, place),)
    packed, counted, _ = pack(batch.without(~in_doubt), Layout(batch.names))
    times, values = packed.times.view("V8"), packed.rows.view(f"V{packed.layout.row_bytes}")[:, 0]
    for code, log in zip((keys := targets[doubts > 0]).tolist(), logs[keys].tolist(), strict=True):
        if not log or len(log) > PATIENCE:
            _open_log(table, code)
    entries = zip(zip(repeat(batch.names), times.tolist(), values.tolist()), strict=True)
    np.add.at(logs, targets[codes[counted]], np.fromiter(entries, object, len(packed)))


def stretches(
    table: StateTable, batch: Batch, owners: Owners, foresee: Foresee | None
) -> Iterator[tuple[slice, Batch]]:
    """The batch in parts, which are most often one. Each must be learned before the next is asked for.

    A target of -1 owns rows that have no key. `foresee` is called before any rows of a part change their keys' past.
    """
    spec, targets, start = table.schema.spec, owners.targets, 0
    verdicts = np.zeros(batch.length, np.int8)
    if spec.lags:
        _refuse_disorder(table, batch.times, owners)
    while start < batch.length:
        counts, fixed = np.zeros(len(targets), np.int64), (table[KEY_TIMES], _rule(table), targets)
        length, union = clock_kernels.time_rows(
            verdicts[start:], counts, *fixed, owners.codes[start:], batch.times[start:]
        )
        rows, start = slice(start, start + length), start + length
        if not rows.start and length < batch.length:  # so that an error names the row in the whole batch
            for piece in batch.pieces():
                batch.refuse_bad_value(piece)
        part = batch if length == batch.length else batch.rows(rows)
        if union:
            codes = targets[owners.of_rows(rows).all_codes(length)]
            if union & EVENT:
                events = verdicts[rows] & EVENT > 0
                if foresee:
                    foresee(rows, events, codes[events])
                verdicts[rows][events] = _settle(table, codes[events], part.times[events])
                union = np.bitwise_or.reduce(verdicts[rows])
            if union & clock_kernels.IN_DOUBT:
                _log_stretch(table, part, owners.of_rows(rows), np.abs(counts))
            if union & clock_kernels.WARNS:
                _warn(table, codes[np.argmax(verdicts[rows] & clock_kernels.WARNS)])
            if union & clock_kernels.IS_LATE and not spec.window:
                is_late = (verdicts[rows] & clock_kernels.IS_LATE > 0) & ~part.idle_rows()
                table[LATE][:] += np.bincount(codes[is_late], minlength=table.capacity)
        yield rows, part
