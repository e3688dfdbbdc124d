"""Each key's latest time, and the defence against a stray one, which would make every later row too late.

A time that leaps far ahead is learned at once, since the gap may be real, but the key's earlier state is kept until
its next row comes. If that falls back, the leap was stray: the earlier state returns, and the row is set aside and
counted. It is learned after all once it no longer stands out, as happens when the rows come in no order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import StateError
from ..inputs.batch import Batch
from ..inputs.ledger import NO_ENTRIES, Ledger
from ..inputs.rows import FEATURES, TARGET, WEIGHT, Layout
from ..inputs.times import FARTHEST, out_of_order
from ..inputs.values import Name, Saved, checked
from ..kernels.fading import NEVER
from ..kernels.strays import (
    EARLIEST,
    IN_DOUBT,
    LATEST,
    LEAP,
    MEMORY,
    ORDER,
    STRAY,
    WAITING,
    sift_times,
    stands_out,
    trust_row,
)
from ..states.packed import Packed, pack
from .backend import Backend, Owners, absorb
from .undo import Undo

_BLANK_MARKS = NEVER, NEVER, 0, NEVER, NEVER
_MOST_WAITING = 1000  # for one key; any more stay counted, and are not kept


class Leap(NamedTuple):
    """A row whose time is or was in doubt."""

    time: int
    values: list[tuple[Name, float]]
    y: float
    w: float


class Doubt(NamedTuple):
    """A leap, unless its row did not count, and the state from before it."""

    leap: Leap | None
    earlier: Backend
    place: int


def _leaps_in(batch: Batch, chosen: np.ndarray) -> dict[int, Leap]:
    """Those of the rows of a mask that count, by their place in the batch."""
    packed, counted, _ = pack(batch.without(~chosen), Layout(batch.names))
    rows = zip(
        np.arange(batch.length)[counted].tolist(), packed.times.tolist(), packed.rows.tolist(), strict=True
    )
    return {
        at: Leap(time, list(zip(batch.names, row[FEATURES:], strict=True)), row[TARGET], row[WEIGHT])
        for at, time, row in rows
    }


def _count_strays(backend: Backend, count: int, undo: Undo) -> None:
    if count:
        backend.set_schema(backend.schema.noted(Ledger(n_stray=count)), undo)


class Clocks:
    def __init__(self, memory: int, count: int = 0) -> None:
        self.marks, self.shared = np.tile(_BLANK_MARKS, (count, 1)), np.array([memory, NEVER, NEVER])
        self._doubts: dict[int, Doubt] = {}
        self._waiting: dict[int, list[Leap]] = {}

    @cached_property
    def trust(self) -> Callable[[int, bytes], bool]:
        """Takes a key's code and a row's time. Unless it gives True, the row must go through `screen`."""
        return trust_row.bound(self.marks, self.shared)

    def with_room(self, count: int) -> Clocks:
        if count <= len(self.marks):
            return self
        larger = Clocks(0, count + len(self.marks) // 4)
        larger.marks[: len(self.marks)], larger.shared[:] = self.marks, self.shared
        larger._doubts, larger._waiting = self._doubts, self._waiting
        return larger

    def latest(self, codes: np.ndarray | slice) -> np.ndarray:
        """In nanoseconds, or NEVER."""
        return np.maximum(self.marks[codes, LATEST], self.marks[codes, LEAP])

    def keep(self, codes: np.ndarray | int, undo: Undo) -> None:
        undo.keep_rows(self.marks, codes)
        undo.keep_rows(self.shared)

    def _editing(self, undo: Undo) -> None:
        undo.keep(self, "_doubts", "_waiting")
        self._doubts, self._waiting = dict(self._doubts), dict(self._waiting)

    def refuse_step_back(self, code: int, stamp: bytes) -> None:
        if memoryview(stamp).cast("q")[0] < self.marks[code, LATEST]:
            raise out_of_order("a model with lags", None)

    def _refuse_disorder(self, times: np.ndarray, owners: Owners) -> None:
        codes = owners.targets[owners.all_codes(len(times))]
        rows = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
        codes, times = codes[rows], times[rows]
        before = np.where(np.diff(codes, prepend=-1), self.latest(codes), np.roll(times, 1))
        if (times < before).any():
            raise out_of_order("a model with lags", int(rows[times < before].min()))

    def screen(self, backend: Backend, batch: Batch, owners: Owners, undo: Undo) -> Batch:
        """The batch without its strays, for the backend to learn next. A target of -1 owns rows that have no key."""
        if backend.schema.spec.lags:
            self._refuse_disorder(batch.times, owners)
        targets = owners.targets
        known = np.flatnonzero(targets >= 0)
        self.keep(targets[known], undo)
        doubted = known[self.marks[targets[known], LEAP] != NEVER] if self._doubts else known[:0]
        verdicts, refuted = np.zeros(batch.length, np.int8), np.zeros(len(targets), np.int8)
        leaps = sift_times(verdicts, refuted, self.marks, self.shared, *owners, batch.times)
        if not (leaps or len(doubted) or self._waiting):
            return batch
        self._editing(undo)
        for code, is_stray in zip(targets[doubted].tolist(), refuted[doubted].tolist(), strict=True):
            doubt = self._doubts.pop(code, None)
            if is_stray and doubt:
                backend.clear(np.array([code]), undo)
                absorb(
                    backend, doubt.earlier.take(np.array([doubt.place])), np.array([code]), NO_ENTRIES, undo
                )
                self._set_aside(backend, code, [doubt.leap] if doubt.leap else [], undo)
        codes = owners.all_codes(batch.length)
        if (strays := verdicts == STRAY).any():
            for row, leap in _leaps_in(batch, strays).items():
                self._set_aside(backend, int(targets[codes[row]]), [leap], undo)
            batch = batch.without(strays)
        self.release(backend, targets[known], undo)
        if (in_doubt := verdicts == IN_DOUBT).any():
            self._doubt(backend, batch, Owners(targets, codes), in_doubt)
        return batch

    def _doubt(self, backend: Backend, batch: Batch, owners: Owners, in_doubt: np.ndarray) -> None:
        """Keep, for each row in doubt, the state that its key will have just before it."""
        rows, places = np.flatnonzero(in_doubt), np.full(len(owners.targets), -1)
        places[owners.codes[rows]] = np.arange(len(rows))
        codes, places = owners.targets[owners.codes[rows]], places[owners.codes]
        earlier, leaps = backend.take(codes), _leaps_in(batch, in_doubt)
        if not (others := (places < 0) | in_doubt).all():
            earlier.learn(batch.without(others), Owners(np.arange(len(rows)), np.maximum(places, 0)), Undo())
        for place, (row, code) in enumerate(zip(rows.tolist(), codes.tolist(), strict=True)):
            self._doubts[code] = Doubt(leaps.get(row), earlier, place)

    def _wait(self, code: int, leaps: Iterable[Leap]) -> None:
        self._waiting[code] = waiting = sorted(leaps, key=lambda leap: leap.time)[:_MOST_WAITING]
        self.marks[code, WAITING] = waiting[0].time if waiting else NEVER
        if not waiting:
            del self._waiting[code]

    def _set_aside(self, backend: Backend, code: int, leaps: list[Leap], undo: Undo) -> None:
        _count_strays(backend, len(leaps), undo)
        self._wait(code, [*self._waiting.get(code, ()), *leaps])

    def _stand_out(self, times: np.ndarray | int, codes: np.ndarray | int) -> np.ndarray:
        marks = self.marks[codes].T
        return stands_out(times, marks[EARLIEST], marks[LATEST], marks[ORDER], self.shared[MEMORY])

    def release(self, backend: Backend, codes: np.ndarray, undo: Undo) -> None:
        """Learn the rows of these keys that were set aside, and no longer stand out."""
        codes = codes[self.marks[codes, WAITING] != NEVER]
        for code in codes[~self._stand_out(self.marks[codes, WAITING], codes)].tolist():
            waiting, freed = list(self._waiting.get(code, ())), list[Leap]()
            while waiting and not self._stand_out(waiting[0].time, code):
                freed.append(waiting.pop(0))
                self.marks[code, LATEST] = max(self.marks[code, LATEST], freed[-1].time)
            self._wait(code, waiting)
            _count_strays(backend, -len(freed), undo)
            layout = Layout(tuple({name: None for leap in freed for name, _ in leap.values}))
            rows = b"".join(
                np.int64(time).tobytes() + layout.pack(dict(values), y, w) for time, values, y, w in freed
            )
            backend.learn(Packed.of_bytes(layout, rows, stamped=True).batch(), Owners(np.array([code])), undo)

    def waiting(self, code: int) -> int:
        return len(self._waiting.get(code, ()))

    def take(self, codes: np.ndarray, with_doubts: bool = True) -> Clocks:
        taken = Clocks(0)
        taken.marks, taken.shared = self.marks[codes], self.shared.copy()
        for place in np.flatnonzero((taken.marks[:, [LEAP, WAITING]] != NEVER).any(axis=1)).tolist():
            taken._wait(place, self._waiting.get(int(codes[place]), ()))
            if with_doubts and (doubt := self._doubts.get(int(codes[place]))):
                taken._doubts[place] = doubt
        if not with_doubts:
            taken._settle(np.arange(len(codes)))
        return taken

    def _settle(self, codes: np.ndarray) -> None:
        """Trust the leaps that are in doubt."""
        codes = codes[self.marks[codes, LEAP] != NEVER]
        earliest, leaps = self.marks[codes, EARLIEST], self.marks[codes, LEAP]
        self.marks[codes, EARLIEST] = np.where(earliest == NEVER, leaps, earliest)
        self.marks[codes, LATEST], self.marks[codes, LEAP] = self.latest(codes), NEVER
        for code in codes.tolist():
            self._doubts.pop(code, None)

    def merge(self, other: Clocks, targets: np.ndarray, undo: Undo) -> None:
        other = other.take(np.arange(len(targets)), with_doubts=False)
        self.keep(targets, undo)
        self._editing(undo)
        self._settle(targets)
        ours, theirs = self.marks[targets], other.marks
        merged = np.maximum(ours, theirs)
        both = np.minimum(ours[:, EARLIEST], theirs[:, EARLIEST])
        merged[:, EARLIEST] = np.where(both == NEVER, merged[:, EARLIEST], both)
        self.marks[targets], self.shared[:] = merged, np.maximum(self.shared, other.shared)
        for place, leaps in other._waiting.items():
            self._wait(code := int(targets[place]), [*self._waiting.get(code, ()), *leaps])

    def export(self, count: int) -> Saved:
        doubts = sorted(self._doubts.items(), key=lambda item: item[0])
        return {
            "marks": self.marks[:count, :WAITING].copy(),
            "shared": self.shared[1:].copy(),
            "waiting": [[code, list(map(list, leaps))] for code, leaps in sorted(self._waiting.items())],
            "doubts": [
                [code, leap and list(leap), earlier.take(np.array([place])).export()]
                for code, (leap, earlier, place) in doubts
            ],
        }

    def restore(self, saved: Saved, count: int, opened: Callable[[Saved], Backend]) -> Clocks:
        """`opened` makes a backend of one state."""
        clocks, marks, shared = Clocks(int(self.shared[MEMORY]), count), saved["marks"], saved["shared"]
        in_range = all(a.dtype == np.int64 and ((a >= NEVER) & (a < FARTHEST)).all() for a in (marks, shared))
        codes = [entry[0] for entry in (*saved["waiting"], *saved["doubts"])]
        if (
            not in_range
            or (marks.shape, shared.shape) != ((count, WAITING), (2,))
            or not all(c in range(count) for c in codes)
        ):
            raise StateError("the state's clocks are not valid")
        clocks.marks[:, :WAITING], clocks.shared[1:] = marks, shared
        for code, leaps in saved["waiting"]:
            clocks._wait(int(code), map(_restored, leaps))
        for code, leap, earlier in saved["doubts"]:
            clocks._doubts[int(code)] = Doubt(leap and _restored(leap), opened(earlier), 0)
        return clocks


def _restored(saved: list[Saved]) -> Leap:
    time, values, y, w = Leap(*saved)  # type: ignore[arg-type]
    if not abs(time) < FARTHEST or not w > 0:
        raise StateError("a row that the state has set aside is not valid")
    return Leap(
        int(time),
        [(name, checked(value, name)) for name, value in dict(values).items()],
        checked(y, "y"),
        checked(w, "w"),
    )
