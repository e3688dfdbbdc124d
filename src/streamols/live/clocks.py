"""Each key's latest time, and the defence against a stray one, which would make every later row too late.

A time that leaps far ahead is learned at once, since the gap may be real, but the key's earlier state is kept until
its next row comes. If that falls back, the leap was stray: the earlier state returns, and the row is set aside and
counted. It is learned after all once it no longer stands out, as happens when the rows come in no order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..core.decay_kernels import NEVER
from ..data.batch import Batch
from ..data.key_index import KeyIndex
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.packed import Packed, pack
from ..data.rows import FEATURES, TARGET, WEIGHT, Layout
from ..data.times import FARTHEST, out_of_order
from ..data.values import Cell, Name, checked
from ..errors import StateError
from ..store.table import Codes, Column, Owners, StateTable, declare
from . import clock_kernels
from .clock_kernels import EARLIEST, LATEST, LEAP, ORDER, WAITING

_MOST_WAITING = 1000  # for one key; any more stay counted, and are not kept


class TimedRow(NamedTuple):
    time: int
    values: list[tuple[Name, float]]
    y: float
    w: float

    @staticmethod
    def restore(saved: Cell) -> TimedRow:
        time, values, y, w = saved
        if not abs(time) < FARTHEST or not w > 0:
            raise StateError("a row that the state has set aside is not valid")
        values = [(name, checked(value, name)) for name, value in dict(values).items()]
        return TimedRow(int(time), values, checked(y, "y"), checked(w, "w"))


class Leap(NamedTuple):
    """A row whose time is in doubt, unless it did not count; and its key's state before it, as a row of a table."""

    row: TimedRow | None
    earlier: StateTable
    place: int


def _objects_in(column: np.ndarray) -> Iterator[tuple[int, Cell]]:
    return ((code, column[code]) for code in np.flatnonzero(column).tolist())


def _in_order(rows: Iterable[TimedRow]) -> list[TimedRow] | None:
    return sorted(rows, key=lambda row: row.time)[:_MOST_WAITING] or None


def _merge_times(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    """A leap that is in doubt on either side counts as trusted."""
    marks, targets = np.concatenate([ours[targets], theirs]), np.tile(targets, 2)
    marks[:, EARLIEST] = np.where(marks[:, EARLIEST] == NEVER, marks[:, LEAP], marks[:, EARLIEST])
    marks[:, LATEST], marks[:, LEAP] = np.maximum(marks[:, LATEST], marks[:, LEAP]), NEVER
    ours[targets, LEAP] = NEVER
    np.maximum.at(ours, targets, marks)
    for least in (EARLIEST, WAITING):
        known = marks[:, least] != NEVER
        np.minimum.at(ours[:, least], targets[known], marks[known, least])


def _merge_set_aside(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    for place, rows in _objects_in(theirs):
        ours[targets[place]] = _in_order([*(ours[targets[place]] or ()), *rows])


def _encode_leaps(leaps: np.ndarray) -> Cell:
    return [
        [code, row and list(row), earlier.take(np.array([place])).export()]
        for code, (row, earlier, place) in _objects_in(leaps)
    ]


def _decode_leaps(saved: Cell, table: StateTable) -> Iterator[tuple[int, Leap]]:
    for code, row, state in saved:
        earlier = type(table)(table.schema, KeyIndex([0]) if table.is_keyed else None).restored(state)
        yield code, Leap(row and TimedRow.restore(row), earlier, 0)


def _is_time(times: np.ndarray) -> np.ndarray:
    return (times >= NEVER) & (times <= FARTHEST)


# `live.clock_kernels` names the members of the first two.
KEY_TIMES = declare(Column("key_times", (NEVER, NEVER, 0, NEVER, NEVER), _merge_times, _is_time))
STREAM_TIMES = declare(Column("stream_times", (NEVER, NEVER), np.maximum.at, _is_time, is_shared=True))
SET_ASIDE = declare(
    Column(
        "set_aside",
        None,
        _merge_set_aside,
        encode=lambda column: [[code, list(map(list, rows))] for code, rows in _objects_in(column)],
        decode=lambda saved, table: ((code, _in_order(map(TimedRow.restore, rows))) for code, rows in saved),
    )
)
LEAPS = declare(
    Column(
        "leaps",
        None,
        lambda ours, targets, _: ours.__setitem__(targets, None),
        encode=_encode_leaps,
        decode=_decode_leaps,
    )
)
COLUMNS = KEY_TIMES, STREAM_TIMES, SET_ASIDE, LEAPS


def latest(table: StateTable, codes: Codes) -> np.ndarray:
    """These keys' last times in nanoseconds, or NEVER."""
    marks = table.read(KEY_TIMES, codes)
    return np.maximum(marks[:, LATEST], marks[:, LEAP])


def count_set_aside(table: StateTable, codes: np.ndarray) -> int:
    return (
        sum(len(rows) for _, rows in _objects_in(table.read(SET_ASIDE, codes)))
        if SET_ASIDE in table.columns
        else 0
    )


def bind_trust(table: StateTable) -> Callable[[int, bytes], bool]:
    """A kernel that takes a key's code and a row's time. Unless it gives True, the row must go through `screen`."""
    fixed = table[KEY_TIMES], table[STREAM_TIMES][0], table.schema.spec.memory
    return table.kernels.setdefault(KEY_TIMES, clock_kernels.trust_row.bound(*fixed))


def refuse_step_back(table: StateTable, code: int, stamp: bytes) -> None:
    if memoryview(stamp).cast("q")[0] < table[KEY_TIMES][code, LATEST]:
        raise out_of_order("a model with lags", None)


def _refuse_disorder(table: StateTable, times: np.ndarray, owners: Owners) -> None:
    codes = owners.targets[owners.all_codes(len(times))]
    rows = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    codes, times = codes[rows], times[rows]
    before = np.where(np.diff(codes, prepend=-1), latest(table, codes), np.roll(times, 1))
    if (times < before).any():
        raise out_of_order("a model with lags", int(rows[times < before].min()))


def _rows_in(batch: Batch, chosen: np.ndarray) -> dict[int, TimedRow]:
    """Those of the rows of a mask that count, by their place in the batch."""
    packed, counted, _ = pack(batch.without(~chosen), Layout(batch.names))
    rows = zip(
        np.arange(batch.length)[counted].tolist(), packed.times.tolist(), packed.rows.tolist(), strict=True
    )
    return {
        at: TimedRow(time, list(zip(batch.names, row[FEATURES:], strict=True)), row[TARGET], row[WEIGHT])
        for at, time, row in rows
    }


def screen(table: StateTable, batch: Batch, owners: Owners) -> Batch:
    """The batch without its strays, for the table to learn next. A target of -1 owns rows that have no key."""
    spec, targets, marks = table.schema.spec, owners.targets, table[KEY_TIMES]
    if spec.lags:
        _refuse_disorder(table, batch.times, owners)
    known = np.flatnonzero(targets >= 0)
    doubted = known[marks[targets[known], LEAP] != NEVER] if LEAPS in table.columns else known[:0]
    verdicts, refuted = np.zeros(batch.length, np.int8), np.zeros(len(targets), np.int8)
    leapt = clock_kernels.sift_times(
        verdicts, refuted, marks, table[STREAM_TIMES][0], spec.memory, *owners, batch.times
    )
    if not (leapt or len(doubted) or SET_ASIDE in table.columns):
        return batch
    for code, is_stray in zip(targets[doubted].tolist(), refuted[doubted].tolist(), strict=True):
        leap, table[LEAPS][code] = table[LEAPS][code], None
        if is_stray and leap:
            table.clear(np.array([code]), table.sums)
            table.merge(leap.earlier.take(np.array([leap.place])), np.array([code]), NO_ENTRIES)
            _set_aside(table, code, [leap.row] if leap.row else [])
    codes = owners.all_codes(batch.length)
    if (is_stray := verdicts == clock_kernels.STRAY).any():
        for place, row in _rows_in(batch, is_stray).items():
            _set_aside(table, int(targets[codes[place]]), [row])
        batch = batch.without(is_stray)
    release(table, targets[known])
    if (in_doubt := verdicts == clock_kernels.IN_DOUBT).any():
        _keep_leaps(table, batch, Owners(targets, codes), in_doubt)
    return batch


def _keep_leaps(table: StateTable, batch: Batch, owners: Owners, in_doubt: np.ndarray) -> None:
    """Keep, for each row in doubt, the state that its key will have just before it."""
    rows, places = np.flatnonzero(in_doubt), np.full(len(owners.targets), -1)
    places[owners.codes[rows]] = np.arange(len(rows))
    codes, places = owners.targets[owners.codes[rows]], places[owners.codes]
    earlier, leaping = table.take(codes, columns=()), _rows_in(batch, in_doubt)
    if not (others := (places < 0) | in_doubt).all():
        earlier.learn(batch.without(others), Owners(np.arange(len(rows)), np.maximum(places, 0)))
    for place, (row, code) in enumerate(zip(rows.tolist(), codes.tolist(), strict=True)):
        table[LEAPS][code] = Leap(leaping.get(row), earlier, place)


def _set_aside(table: StateTable, code: int, rows: list[TimedRow], freed: int = 0) -> None:
    """Add these to a key's rows that are set aside, less the first so many."""
    table.note(Ledger(n_stray=len(rows) - freed))
    table[SET_ASIDE][code] = waiting = _in_order([*(table[SET_ASIDE][code] or ())[freed:], *rows])
    table[KEY_TIMES][code, WAITING] = waiting[0].time if waiting else NEVER


def release(table: StateTable, codes: np.ndarray) -> None:
    """Learn the rows of these keys that were set aside, and no longer stand out."""
    marks, memory = table[KEY_TIMES], table.schema.spec.memory

    def stand_out(times: np.ndarray | int, codes: np.ndarray | int) -> np.ndarray:
        return clock_kernels.stands_out(
            times, marks[codes, EARLIEST], marks[codes, LATEST], marks[codes, ORDER], memory
        )

    codes = codes[marks[codes, WAITING] != NEVER]
    for code in codes[~stand_out(marks[codes, WAITING], codes)].tolist():
        freed: list[TimedRow] = []
        for row in table[SET_ASIDE][code] or ():
            if stand_out(row.time, code):
                break
            freed.append(row)
            table[KEY_TIMES][code, LATEST] = max(marks[code, LATEST], row.time)
        _set_aside(table, code, [], len(freed))
        layout = Layout(tuple({name: None for row in freed for name, _ in row.values}))
        rows = b"".join(
            np.int64(time).tobytes() + layout.pack(dict(values), y, w) for time, values, y, w in freed
        )
        table.learn(Packed.of_bytes(layout, rows, stamped=True).batch(), Owners(np.array([code])))
