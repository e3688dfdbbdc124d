"""Each key's latest time, and the defence against wrong ones, which would make every later row too late.

A row that leaps ahead is learned at once, since the gap may be real, and so no fit depends on a later row. But it is
in doubt for a few rows, and meanwhile the key has a log: its sums from before, and the rows since. If the stream falls
back, the sums are made again from the log without the strays, which are set aside and counted. They are learned after
all if the stream later leaps to them for good, or proves to be in no order.

A batch's times are judged before any of its rows is learned, so only the rows still in doubt at its end are logged.
A path must give what a live run would, so it learns its strays, and ends a stretch wherever one is taken out.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, islice, pairwise, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..core.decay_kernels import NEVER
from ..core.state import cell_count
from ..data.batch import Batch
from ..data.blocks import LIMIT
from ..data.key_index import KeyIndex
from ..data.ledger import NO_ENTRIES
from ..data.packed import FEATURES, WEIGHT, Layout, Packed, pack
from ..data.times import FARTHEST, out_of_order
from ..data.values import Cell, Saved
from ..errors import StateError
from ..store.arrays import CELLS, SQUARED, TIME_CLOCK, ArrayTable
from ..store.schema import Schema
from ..store.table import LATE, Codes, Column, Names, Owners, StateTable, declare, split_bytes
from . import clock_kernels, gate, window_kernels, windows
from .clock_kernels import DOUBTS, EARLIEST, EVENT, LAST_LATE, LATEST, ORDER, PATIENCE, TRUSTED, WAITING
from .windows import WindowTable

# A log's entry: the features, and the bytes of some times and of their packed rows. Under decay a log's first entry,
# which is the key's sums, has the bytes of its clock and of its two states instead. The sums end with any gate's.
Entry = tuple[Names, bytes, bytes]
Keyed = list[tuple[int, Entry]]  # each entry after its key's code
# It takes a stretch's rows, a mask of those that are events, and their keys.
Foresee = Callable[[slice, np.ndarray, np.ndarray], None]
_MOST_WAITING = 1000  # for one key; any more stay counted, and are not kept
_DAMAGED = "the rows that the state has in doubt or has set aside are not valid"


def _time_of(entry: Entry) -> int:
    return memoryview(entry[1]).cast("q")[0]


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


def _decode(has_sums: bool, saved: Saved, table: StateTable) -> Iterator[tuple[int, object]]:
    kinds, (codes, kind, n_times, n_values) = list(map(tuple, saved["names"])), saved["index"].T
    features, is_window = np.array(list(map(len, kinds)))[kind], isinstance(table, WindowTable)
    is_sums = has_sums & (np.diff(codes, prepend=-1) != 0)
    extra = n_values - np.where(is_sums & (not is_window), 2 * cell_count(features), n_times * (features + 2))
    is_sized = (extra == 0) | (is_sums & (extra == gate.saved_floats(features)))
    is_sized &= (n_times == 1) | (is_sums & is_window & (n_times >= 0))
    is_sized &= (n_times.sum(), n_values.sum()) == (saved["times"].size, saved["values"].size)
    if not (is_sized.all() and _is_time(saved["times"]).all() and np.isfinite(saved["values"]).all()):
        raise StateError(_DAMAGED)
    times, values = split_bytes(saved["times"], n_times), split_bytes(saved["values"], n_values)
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
    declare(Column(name, None, _merge_entries, encode=encode, decode=partial(_decode, name != "set_aside")))
    for name in ("log", "last_log", "set_aside")
)
COLUMNS = KEY_TIMES, STRAYS, LOG, LAST_LOG, SET_ASIDE


def latest(table: StateTable, codes: Codes) -> np.ndarray:
    """These keys' last times in nanoseconds, or NEVER."""
    return table.read(KEY_TIMES, codes)[:, LATEST]


# Logs.


def _entries(names: Names, times: np.ndarray, values: np.ndarray) -> Iterator[Entry]:
    """One for each time, and row of `values`."""
    rows = values.view(f"V{8 * values.shape[1]}")[:, 0]
    return zip(repeat(names), times.view("V8").tolist(), rows.tolist())


def sums_of(table: StateTable, codes: np.ndarray) -> Iterable[Entry]:
    """Each key's first entry in a new log."""
    if isinstance(table, WindowTable):
        sums: Iterable[Entry] = [(table.names, *table.held_bytes(code)) for code in codes.tolist()]
    else:
        sums = _entries(table.names, table.clocks(codes), np.hstack(table.cells(table.names, codes)))
    if not table.schema.spec.is_watched:
        return sums
    gates = map(np.ndarray.tobytes, gate.saved(table, codes))
    return [(names, times, values + more) for (names, times, values), more in zip(sums, gates, strict=True)]


def _open_logs(table: StateTable, codes: np.ndarray, sums: Iterable[Entry]) -> None:
    table[LAST_LOG][codes], table[LOG][codes] = table[LOG][codes], np.fromiter(zip(sums), object, len(codes))


def _log(table: StateTable, packed: Packed, codes: np.ndarray) -> None:
    """Add rows in doubt to their keys' logs, before they are learned."""
    logs = table[LOG]
    if (is_full := np.array([not log or len(log) > PATIENCE for log in logs[codes].tolist()])).any():
        _open_logs(table, keys := np.unique(codes[is_full]), sums_of(table, keys))
    entries = _entries(packed.layout.names, packed.times, packed.rows)
    np.add.at(logs, codes, np.fromiter(zip(entries), object, len(codes)))


def _by_names(entries: Keyed) -> Iterator[tuple[Layout, np.ndarray, np.ndarray, np.ndarray]]:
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


def _learn(table: StateTable, entries: Keyed, is_judged: bool = False) -> None:
    for layout, codes, times, rows in _by_names(entries):
        if not (np.abs(rows).max() <= LIMIT and rows[:, WEIGHT].min() > 0):
            raise StateError(_DAMAGED)
        used = compress(layout.names, np.count_nonzero(rows[:, FEATURES:], axis=0))
        wanted = Layout(tuple(dict.fromkeys([*table.names, *used])))
        batch, owners = Packed(layout, rows, times).laid_out(wanted).batch(), Owners.of(codes)
        table.learn(batch, owners) if is_judged else gate.learn(table, batch, owners)


def _put_back(table: StateTable, codes: np.ndarray, sums: Keyed, rows: Keyed) -> None:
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


def keep_aside(table: StateTable, code: int, strays: Sequence[Entry]) -> None:
    """Count these rows of a key, and keep them with its other strays, in order of time."""
    waiting = sorted([*(table[SET_ASIDE][code] or ()), *strays], key=_time_of)
    table[SET_ASIDE][code] = tuple(waiting[:_MOST_WAITING])
    table[STRAYS][code] += len(strays)


def _refute(table: StateTable, codes: np.ndarray, before: np.ndarray) -> None:
    """Take out of these keys the rows that are now ahead of their clocks. `before` has their earlier marks."""
    rebuilt, sums, kept = [], [], Keyed()
    for code, now, marks in zip(codes.tolist(), latest(table, codes).tolist(), before.tolist(), strict=True):
        logs = [log for log in (table[LAST_LOG][code], table[LOG][code]) if log]
        rows = [row for log in logs for row in log[1:]]
        if not logs and marks[TRUSTED] == NEVER:
            rows = _only_row(table, code, marks[LATEST])
        if strays := [row for row in rows if _time_of(row) > now]:
            rows = [row for row in rows if _time_of(row) <= now]
            rebuilt.append(code)
            sums += [(code, log[0]) for log in logs[:1]]
            kept += zip(repeat(code), rows)
            table[LAST_LOG][code], table[LOG][code] = None, (logs[0][0], *rows) if logs else None
            keep_aside(table, code, strays)
    _put_back(table, np.array(rebuilt, np.int64), sums, kept)


def _clear(table: StateTable, codes: np.ndarray, arrivals: np.ndarray) -> None:
    """Learn the rows that were set aside and are now within reach. A stream in order has passed for good those that
    lie well before the time at which it has arrived."""
    freed, memory = Keyed(), table.schema.spec.clock_rule[0].item()
    for code, arrival in zip(codes.tolist(), arrivals.tolist(), strict=True):
        marks, waiting = table[KEY_TIMES][code], sorted(table[SET_ASIDE][code] or (), key=_time_of)
        while waiting and (time := _time_of(waiting[0])) - marks[TRUSTED] <= clock_kernels.reach(
            marks[EARLIEST], marks[TRUSTED], marks[ORDER], memory
        ):
            row = waiting.pop(0)
            if marks[ORDER] < clock_kernels.IN_ORDER or time >= arrival - memory:
                marks[TRUSTED] = marks[LATEST] = max(marks[LATEST], time)
                freed.append((code, row))
                table[STRAYS][code] -= 1
        table[SET_ASIDE][code], marks[WAITING] = (tuple(waiting), time) if waiting else (None, NEVER)
    _learn(table, freed)


def _arguments(table: StateTable) -> tuple[np.ndarray, ...]:
    """The kernels' `all_marks`, `spare` and `rule`."""
    spec = table.schema.spec
    rule = np.array([*spec.clock_rule.tolist(), spec.screens and not spec.window, spec.lags], np.int64)
    return table[KEY_TIMES], np.empty(clock_kernels.MARKS, np.int64), rule


def _settle(table: StateTable, codes: np.ndarray, times: np.ndarray, row: int | None = None) -> np.ndarray:
    """Record rows that are events, each of another key, and do all that comes before learning them.

    Returns their final verdicts. `row` is the place of the first in its batch.
    """
    if table.schema.spec.lags:
        raise out_of_order("a model with lags", row)
    (marks, _, rule), verdicts = _arguments(table), np.zeros(len(codes), np.int8)
    # Rows that a gate has set aside make no other late, so the clock goes back to the state's.
    gated = codes[(marks[codes, LAST_LATE] == clock_kernels.UNCHECKED) & (marks[codes, DOUBTS] == 0)]
    if len(gated):
        clock = np.clip(table.clocks(gated), marks[gated, EARLIEST], marks[gated, TRUSTED])
        marks[gated, TRUSTED], marks[gated, LATEST], marks[gated, LAST_LATE] = clock, clock, NEVER
    before = marks[codes]
    clock_kernels.time_events(verdicts, marks, rule, codes, times)
    if (chosen := verdicts & clock_kernels.REFUTES > 0).any():
        _refute(table, codes[chosen], before[chosen])
    if (chosen := verdicts & clock_kernels.CLEARS > 0).any():
        _clear(table, codes[chosen], before[chosen, clock_kernels.DOUBTFUL])
    return verdicts


def _warn(table: StateTable, code: int) -> None:
    if not table.has_warned:
        table.has_warned, clock = True, table.schema.spec.true_times(latest(table, np.array([code])))
        logging.getLogger("streamols").warning(
            f"{f'the key {table.keys.values[code]!r}' if table.is_keyed else 'the model'} is ignoring its rows: "
            f"the last {clock_kernels.LONG_STREAK} came too late for its clock, which stands at "
            f"{clock.view('M8[ns]').astype('M8[s]')[0]}; if that is wrong, "
            f"{'pop the key' if table.is_keyed else 'go on with a clone'} to start again"
        )


def after_merge(table: StateTable, codes: np.ndarray) -> None:
    codes = codes[table[KEY_TIMES][codes, DOUBTS] == 0]
    table.clear(codes, [LOG, LAST_LOG])
    if len(codes := np.unique(codes[table[KEY_TIMES][codes, WAITING] != NEVER])):
        _clear(table, codes, np.full(len(codes), FARTHEST))


# New rows.


def recorder(table: StateTable) -> Callable[[int, bytes], int]:
    """A kernel that takes a key's code and a row's time. It records the time unless its verdict is an EVENT."""
    if not (bound := table.kernels.get(KEY_TIMES)):
        bound = table.kernels[KEY_TIMES] = clock_kernels.time_row.bound(*_arguments(table))
    return bound


def record(table: StateTable, code: int, stamp: bytes) -> int:
    """Record any row's time, under a snapshot. Returns its verdict, for `ready`."""
    if (verdict := recorder(table)(code, stamp)) & EVENT:
        return _settle(table, np.array([code]), np.frombuffer(bytearray(stamp), np.int64)).item()
    return verdict


def ready(table: StateTable, code: int, verdict: int, stamp: bytes, row: bytes | None) -> None:
    """Ready a key for a packed row whose time is recorded, or for None if the row does not count."""
    if verdict & clock_kernels.IN_DOUBT:
        logs, doubts = table[LOG], table[KEY_TIMES].item(code, DOUBTS)
        if doubts <= 1:
            logs[code] = table[LAST_LOG][code] = None
        if doubts and row:
            if not logs[code] or len(logs[code]) > PATIENCE:
                _open_logs(table, codes := np.array([code]), sums_of(table, codes))
            logs[code] += ((table.names, stamp, row),)
    if verdict & clock_kernels.WARNS:
        _warn(table, code)
    if verdict & clock_kernels.IS_LATE and row and not table.schema.spec.window:
        table[LATE][code] += 1


class _Stretch(NamedTuple):
    """Some rows of a batch, whose times have been recorded. `live.clock_kernels` names their fates."""

    rows: slice
    batch: Batch
    owners: Owners
    fates: np.ndarray
    is_split: bool  # whether the SETTLED rows must be learned first; if not, any others have been logged

    def unsettled(self) -> tuple[Packed, np.ndarray, np.ndarray]:
        """Those rows, with a weight of 0 if they do not count; and their keys' codes, and their fates."""
        places = np.flatnonzero(is_wanted := self.fates > clock_kernels.KEYLESS)
        batch = self.batch if len(places) == self.batch.length else self.batch.without(~is_wanted)
        span = range(places[0], places[-1] + 1) if len(places) else range(0)
        packed, counted, _ = pack(batch, Layout(batch.names), span)
        if len(packed) < len(places):
            rows = np.zeros((len(places), packed.layout.width))
            rows[np.searchsorted(places, np.r_[counted])] = packed.rows
            packed = Packed(packed.layout, rows, batch.times[places])
        return packed, self.owners.keys_of(places), self.fates[places]


def _log_unsettled(table: StateTable, packed: Packed, codes: np.ndarray, fates: np.ndarray) -> None:
    counts = packed.rows[:, WEIGHT] > 0
    if len(rows := np.flatnonzero(counts & (fates == clock_kernels.LOGGED))):
        _log(table, packed if len(rows) == len(codes) else packed[rows], codes[rows])
    if len(rows := np.flatnonzero(counts & (fates == clock_kernels.STRAY))):
        rows = rows[np.argsort(codes[rows], kind="stable")]
        entries = _entries(packed.layout.names, packed.times[rows], packed.rows[rows])
        for code, count in zip(*np.unique(codes[rows], return_counts=True), strict=True):
            keep_aside(table, code, list(islice(entries, count)))


def _stretches(
    table: StateTable, batch: Batch, owners: Owners, keyless: np.ndarray | None, foresee: Foresee | None
) -> Iterator[_Stretch]:
    """The batch in stretches, which are most often one. Each must be learned before the next is asked for."""
    spec, targets, start = table.schema.spec, owners.targets, 0
    all_verdicts, previous = np.zeros(batch.length, np.int8), np.empty(batch.length, np.int64)
    all_fates = np.zeros_like(all_verdicts) if keyless is None else keyless * np.int8(clock_kernels.KEYLESS)
    while start < batch.length:
        tallies, marks = np.zeros((3, len(targets)), np.int64), table[KEY_TIMES]
        outcomes = all_verdicts[start:], all_fates[start:], previous, tallies
        given = targets, owners.codes[start:], batch.times[start:], not (foresee or spec.lags)
        length, union = clock_kernels.time_rows(*outcomes, *_arguments(table), *given)
        rows, start = slice(start, start + length), start + length
        part, its_owners, verdicts, fates = batch, owners, all_verdicts[rows], all_fates[rows]
        if length < batch.length:
            for piece in () if rows.start else batch.pieces():  # so that an error names the row in the batch
                batch.refuse_bad_value(piece)
            part = batch.rows(rows)
            its_owners = Owners.of(targets[owners.codes[rows]]) if len(owners.codes) else owners
        if union & EVENT:
            events = np.flatnonzero(verdicts & EVENT)
            codes = its_owners.keys_of(events)
            if foresee:
                foresee(rows, verdicts & EVENT > 0, codes)
            verdicts[events] = _settle(table, codes, part.times[events], rows.start + events.item(0))
            fates[events[(marks[codes, DOUBTS] > 0) & (marks[codes, TRUSTED] != NEVER)]] = (
                clock_kernels.LOGGED
            )
            union |= np.bitwise_or.reduce(verdicts[events])
        if union & clock_kernels.WARNS:
            _warn(table, its_owners.keys_of(np.flatnonzero(verdicts & clock_kernels.WARNS)).item(0))
        if union & clock_kernels.IS_LATE and not spec.window:
            late = np.flatnonzero((verdicts & clock_kernels.IS_LATE > 0) & ~part.idle_rows())
            np.add.at(table[LATE], its_owners.keys_of(late), 1)
        stretch = _Stretch(rows, part, its_owners, fates, bool(union & clock_kernels.SPLITS))
        if union & clock_kernels.IN_DOUBT:  # a log ends once its key has no earlier row in doubt
            table.clear(targets[np.abs(tallies[0]) >= np.maximum(marks[targets, DOUBTS], 1)], [LOG, LAST_LOG])
            if not stretch.is_split:
                _log_unsettled(table, *stretch.unsettled())
        yield stretch


def learn(table: StateTable, batch: Batch, owners: Owners, keyless: np.ndarray | None = None) -> None:
    """`gate.learn`, by the clocks. Each row is learned once, and a stray that the batch itself shows up is never."""
    for stretch in _stretches(table, batch, owners, keyless, None):
        if not stretch.is_split:
            gate.learn(table, stretch.batch, stretch.owners)
            continue
        gate.learn(table, stretch.batch.without(stretch.fates > 0), stretch.owners)
        packed, codes, fates = stretch.unsettled()
        _log_unsettled(table, packed, codes, fates)
        for fate, learner in (clock_kernels.LOGGED, gate.learn), (clock_kernels.DEFERRED, learn):
            if len(rows := np.flatnonzero(fates == fate)):
                learner(table, replace(packed[rows].batch(), ledger=batch.ledger), Owners.of(codes[rows]))


def path_parts(
    table: StateTable, batch: Batch, owners: Owners, keyless: np.ndarray | None, foresee: Foresee
) -> Iterator[tuple[slice, Batch, Owners]]:
    """The batch in parts that are each learned whole, with its strays, before the next is asked for.

    `foresee` is called before any rows of a part change their keys' past.
    """
    for stretch in _stretches(table, batch, owners, keyless, foresee):
        if stretch.is_split:  # a copy of the keys in doubt is brought as far as their leaps
            packed, codes, fates = stretch.unsettled()
            keys = np.unique(codes[~table[LOG][codes].astype(bool)])
            earlier, targets = table.take(keys, gate.COLUMNS), stretch.owners.targets
            places = np.where(np.isin(targets, keys), np.searchsorted(keys, targets), -1)
            places = places[stretch.owners.all_codes(stretch.batch.length)]
            settled = stretch.batch.without((places < 0) | (stretch.fates > 0))
            gate.learn(earlier, settled, Owners(np.arange(len(keys)), np.maximum(places, 0)))
            _open_logs(table, keys, sums_of(earlier, np.arange(len(keys))))
            _log_unsettled(table, packed, codes, fates)
        yield stretch[:3]
