"""Sliding windows, one or many. Without times of their own, a window's rows are numbered as they come."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap
from typing import Self

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StateError
from ..inputs.batch import NO_INTS, Batch
from ..inputs.ledger import Ledger
from ..inputs.rows import WEIGHT, Layout
from ..inputs.times import FARTHEST
from ..inputs.values import Name, Saved
from ..kernels import sliding
from ..kernels.fading import NEVER
from ..kernels.screening import LIMIT
from ..kernels.sliding import (
    ARRIVALS,
    CLOCK,
    DEPTH,
    EARLIEST,
    FACTORED,
    LATE,
    OUT_OF_ORDER,
    START,
    STOP,
    TOO_LATE,
)
from ..kernels.walk import running_maximum
from ..schema import Schema
from ..states.cells import Cells, Fits
from ..states.decayed import Decayed
from ..states.packed import Packed
from ..states.state import State, cell_count, state_of
from ..threads import Ranges, run_together, share_rows, thread_count
from .backend import Owners, Segments, packed_parts, ranges
from .reader import Reader, unbound
from .rolling_paths import follow_rows, lanes_pay, walk_in_lanes
from .slabs import Slabs
from .undo import Undo

_MANY_ROWS = 50_000
_MOST_OUT_OF_ORDER = 128  # rows of one window to insert singly; with more, it is sorted afresh


class Windows:
    """The `Backend` of `RollingOLS`, alone or in groups."""

    def __init__(self, schema: Schema, alone: bool = False) -> None:
        self.schema, self.count, spec = schema, int(alone), schema.spec
        self.slabs = Slabs.empty(schema.layout, spec.span, spec.method.half_life, alone).with_windows(
            self.count
        )
        self._alone, self._has_rows = alone, False
        self._changes = 0  # rows learned, and anything else that makes a reading stale
        self._reader: Reader | None = None
        self._read: tuple[int, int, State | None] = 0, -1, None

    def _touch(self, changes: int = 1) -> None:
        self._changes += changes
        self.slabs.shared[FACTORED] = -1

    def _use(self, slabs: Slabs, undo: Undo) -> None:
        undo.call(self.recover)
        undo.keep(self, "slabs")
        if self._reader:
            self._reader.kernel = unbound
        self.slabs = slabs
        self._touch()

    def recover(self) -> None:
        """Forget all that was worked out from the rows."""
        self.slabs.forget_sums()
        self._reader = None
        self._touch()

    def set_schema(self, schema: Schema, undo: Undo) -> None:
        if schema.layout is not self.schema.layout or schema.ledger.order != self.schema.ledger.order:
            self._use(self.slabs.laid_out(schema.layout), undo)
            self._reader = None
        undo.keep(self, "schema")
        self.schema = schema

    def resize(self, count: int, undo: Undo) -> None:
        if count > (capacity := len(self.slabs.marks)):
            self._use(self.slabs.with_windows(count + capacity // 4), undo)
        undo.keep(self, "count")
        self.count = count

    def has_rows(self) -> bool:
        return self._has_rows

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        schema = self.schema
        if schema.optional and not schema.layout.places.keys() >= set(names):
            # Or keys that come and go would reach the limit.
            held = self.slabs.held(np.arange(self.count))[0]
            departed = {name for name in schema.optional.difference(names) if not held.column(name).any()}
            schema = schema.narrowed(tuple(name for name in schema.layout.names if name not in departed))
        return schema.joined(names, ledger, self._has_rows, lenient)

    def append(self, code: int, row: bytes, undo: Undo | None = None) -> None:
        if undo is None and self._has_rows:
            self._changes += 1
            if self.slabs.insert_row(code, row):
                return
        with Undo() as own:
            packed = Packed.of_bytes(self.schema.layout, row, self.schema.spec.counts_time)
            self._insert(packed, Owners(np.array([code])), undo or own)

    def learn(self, batch: Batch, owners: Owners, undo: Undo) -> None:
        most_rows = (lambda: int(self.slabs.lengths(owners.targets)[0])) if self._alone else None
        for packed, own in packed_parts(self, batch, owners, undo, most_rows):
            self._insert(packed, own, undo)

    def _survey(self, stamps: np.ndarray, owners: Owners, ticks: bool) -> np.ndarray:
        survey = np.zeros((len(owners.targets), 5), np.int64)
        sliding.survey_rows(survey, stamps, ticks, self.slabs.arrays, *owners)
        return survey

    def _make_ready(self, targets: np.ndarray, arrivals: np.ndarray, survey: np.ndarray, undo: Undo) -> None:
        """Make room for new rows, and keep all that inserting them will overwrite."""
        if not sliding.make_room(self.slabs.arrays, targets, arrivals):
            self._use(self.slabs.repacked(targets, arrivals), undo)
        if len(disturbed := np.flatnonzero(survey[:, OUT_OF_ORDER])):
            starts = np.empty(len(disturbed), np.int64)
            sliding.find_later(starts, self.slabs.arrays, targets[disturbed], survey[disturbed, EARLIEST])
            moved = ranges(starts, self.slabs.marks[targets[disturbed], STOP])
            undo.keep_rows(self.slabs.rows, moved)
            undo.keep_rows(self.slabs.times, moved)

    def _changing(self, targets: np.ndarray, rows: int, undo: Undo) -> np.ndarray:
        undo.call(self.recover)
        undo.keep_rows(self.slabs.marks, targets)
        undo.keep(self, "_has_rows")
        self._has_rows |= rows > 0
        self._touch(rows + 1)
        return self.slabs.marks

    def _insert(self, packed: Packed, owners: Owners, undo: Undo, count_late: bool = True) -> None:
        targets, ticks, span = owners.targets, not self.schema.spec.counts_time, self.schema.spec.span
        if not len(packed):
            return
        if ticks and len(targets) == 1:
            packed, owners = packed[max(len(packed) - span, 0) :], Owners(targets)
        stamps: np.ndarray = np.empty(len(packed), np.int64) if ticks else packed.times
        survey, marks = self._survey(stamps, owners, ticks), self._changing(targets, len(packed), undo)
        if count_late and not ticks:
            marks[targets, LATE] += survey[:, TOO_LATE]
        staying = stamps > (survey[:, CLOCK] - span)[owners.codes if len(owners.codes) else 0]
        packed, arrivals = replace(packed, times=stamps), survey[:, ARRIVALS].copy()
        if not staying.all():
            packed, owners = packed[(rows := np.flatnonzero(staying))], owners.of_rows(rows)
            arrivals = np.bincount(owners.all_codes(len(packed)), minlength=len(targets))
        codes, rows, stamps = (
            owners.all_codes(len(packed)),
            np.require(packed.rows, None, ["C", "W"]),
            packed.times,
        )
        if survey[:, OUT_OF_ORDER].max(initial=0) > _MOST_OUT_OF_ORDER:
            held, holders = self.slabs.held(targets)
            arrivals += self.slabs.lengths(targets)
            codes, stamps = np.append(holders.all_codes(len(held)), codes), np.append(held.times, stamps)
            order = np.argsort(stamps, kind="stable")
            codes, rows, stamps = codes[order], np.concatenate([held.rows, rows])[order], stamps[order]
            marks[targets, START], marks[targets, DEPTH] = marks[targets, STOP], 0
        self._make_ready(targets, arrivals, survey, undo)
        slabs = self.slabs
        windows, cuts = targets[codes], [0, len(rows)]
        if len(rows) > _MANY_ROWS and (codes[1:] >= codes[:-1]).all():  # then threads can take whole windows
            cuts = [*np.searchsorted(codes, codes[:: -(-len(rows) // thread_count())]).tolist(), len(rows)]
        run_together(
            [
                partial(
                    sliding.insert_rows,
                    slabs.new_spare(),
                    slabs.arrays,
                    slabs.stacks,
                    windows[own],
                    rows[own],
                    stamps[own],
                )
                for own in starmap(slice, pairwise(cuts))
            ]
        )
        self._trim(len(rows), undo)

    def _trim(self, rows: int, undo: Undo) -> None:
        if rows > 256 + self.count / 8 and self.slabs.is_roomy():
            self._use(self.slabs.repacked(NO_INTS, NO_INTS), undo)

    def _stamps(self, segments: Segments) -> np.ndarray:
        """The time of each place, the first of a segment having its window's clock."""
        clocks, firsts, times = (
            self.slabs.clocks(segments.targets),
            segments.bounds[:-1],
            segments.table.times,
        )
        if not self.schema.spec.counts_time or not len(times):
            return np.arange(len(segments.table)) + np.repeat(
                np.maximum(clocks, 0) - firsts, segments.lengths
            )
        times[firsts] = clocks
        return times

    def walk(self, segments: Segments, names: tuple[Name, ...], fits: Fits, undo: Undo) -> None:
        (table, targets, bounds), spec, stamps = segments, self.schema.spec, self._stamps(segments)
        arrivals, survey = segments.lengths - 1, np.zeros((len(targets), 5), np.int64)
        if spec.counts_time:
            codes = np.repeat(np.arange(len(targets)), arrivals + 1) if len(targets) > 1 else NO_INTS
            survey = self._survey(stamps, Owners(targets, codes), False)
        rule, in_order = (
            self.schema.method.rule(names),
            not (spec.counts_time and survey[:, [OUT_OF_ORDER, TOO_LATE]].any()),
        )
        if in_order and not spec.half_life and lanes_pay(self.slabs, segments, len(names)):
            walk_in_lanes(self.slabs, segments, stamps, names, rule, fits)
            starts = (
                bounds[:-1] + 1 if spec.counts_time else np.maximum(bounds[:-1] + 1, bounds[1:] - spec.span)
            )
            return self._insert(*segments.rows_between(starts, bounds[1:], np.arange(len(targets))), undo)
        self._changing(targets, int(arrivals.sum()), undo)
        self._make_ready(targets, arrivals, survey, undo)
        self._give_stacks(targets, arrivals)
        follow_rows(self.slabs, segments, stamps, names, rule, fits)
        return self._trim(len(table), undo)

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        (held, owners), clocks = self.slabs.held(segments.targets), self._stamps(segments).copy()
        last_used, used = (
            np.where(segments.table.column(name) != 0, clocks, 2 * NEVER),
            held.column(name) != 0,
        )
        np.maximum.at(
            last_used, segments.bounds[owners.all_codes(len(held))[used]], held[used.nonzero()[0]].times
        )
        for times in (last_used, clocks):
            running_maximum(times, segments.bounds)
        return last_used > clocks - self.schema.spec.span

    def _give_stacks(self, codes: np.ndarray, arrivals: np.ndarray | int = 0) -> None:
        stacks = self.slabs.stacks
        self.slabs.give_stacks(codes, arrivals)
        if self._reader and stacks is not self.slabs.stacks:
            self._reader.kernel = unbound

    def cells(self, names: tuple[Name, ...], codes: np.ndarray | slice) -> Cells:
        codes = np.arange(self.count)[codes] if isinstance(codes, slice) else codes
        self._give_stacks(codes)
        slabs, width = self.slabs, cell_count(len(names))
        cells = Cells(
            np.empty((len(codes), width)), np.empty((len(codes) * bool(self.schema.spec.half_life), width))
        )
        columns = State(slabs.layout.names, slabs.spare).columns(names)

        def fill(parts: Ranges) -> None:
            work = new_matrices(len(columns), 2), columns, slabs.new_spare()
            for own in (slice(*ends) for ends in parts):
                sliding.sum_windows(*cells.chosen(own), codes[own], *work, slabs.arrays, slabs.stacks)

        share_rows(fill, len(codes), 2**14, 400)
        return cells

    def state(self, code: int) -> State:
        changes, read_code, state = self._read
        if state is None or (changes, read_code) != (self._changes, code):
            codes, spec, names = np.array([code]), self.schema.spec, self.schema.layout.names
            held = self.slabs.held(codes)[0]
            # The block kernel is far quicker for each row, so after a large change it sums them all again.
            if (
                self._changes - changes >= len(held) / 16
                and not self.slabs.marks[code, DEPTH]
                and not spec.half_life
            ):
                state = state_of(held.batch())[0]
            else:
                cells = self.cells(names, codes)
                state = State.of_cells(names, cells.plain)
                if spec.half_life:
                    blank = Decayed.blank(spec.method.half_life, spec.counts_time)
                    state = blank.holding(
                        state, State.of_cells(names, cells.squared), int(self.slabs.clocks(codes)[0])
                    )
            self._read = self._changes, code, state
        return state

    def late(self, codes: np.ndarray | slice) -> int:
        return int(self.slabs.marks[codes, LATE].sum())

    def reader(self, for_reading: bool = False) -> Reader | None:
        if for_reading and (self.schema.optional or (not self._reader and self._changes - self._read[0] > 1)):
            return None
        if (
            self._reader is None and not self.schema.has_levels
        ):  # else the levels in a window decide its columns
            reader = Reader(self.schema, self.schema.layout.names)
            reader.prepare, reader.version, self._reader = self._prepare, lambda: self._changes, reader
        return self._reader

    def _prepare(self, code: int) -> None:
        self._give_stacks(np.array([code]))
        slabs, reader = self.slabs, self._reader
        if reader and reader.kernel is unbound:
            slabs.shared[FACTORED] = -1
            fixed = *reader.arguments, reader.columns, slabs.spare, slabs.arrays, slabs.stacks
            reader.kernel = sliding.predict_in_window.bound(*fixed)

    def take(self, codes: np.ndarray, alone: bool | None = None) -> Self:
        taken, undo = type(self)(self.schema, self._alone if alone is None else alone), Undo()
        taken.resize(len(codes), undo)
        taken._add(self, codes, np.arange(len(codes)), undo)
        return taken

    def alone(self, code: int) -> Self:
        return self.take(np.array([code]), alone=True)

    def clear(self, codes: np.ndarray, undo: Undo) -> None:
        marks = self._changing(codes, 0, undo)
        marks[codes, START], marks[codes, DEPTH], marks[codes, LATE] = marks[codes, STOP], 0, 0

    def merge(self, other: Self, targets: np.ndarray, undo: Undo) -> None:
        if (self.slabs.lengths(targets) * other.slabs.lengths(slice(other.count))).any():
            self.schema.spec.check_mergeable()
        self._add(other, np.arange(other.count), targets, undo)

    def _add(self, other: Self, codes: np.ndarray, targets: np.ndarray, undo: Undo) -> None:
        held, owners = other.slabs.held(codes)
        self._insert(held.laid_out(self.schema.layout), Owners(targets, owners.codes), undo, count_late=False)
        undo.keep_rows(self.slabs.marks, targets)
        self.slabs.marks[targets, LATE] += other.slabs.marks[codes, LATE]

    def export(self) -> Saved:
        codes = np.arange(self.count)
        held = self.slabs.held(codes)[0]
        return {
            "names": list(self.schema.layout.names),
            "rows": held.rows.copy(),
            "times": held.times.copy() if self.schema.spec.counts_time else None,
            "lengths": self.slabs.lengths(codes),
            "late": self.slabs.marks[codes, LATE],
        }

    def restore(self, saved: Saved, count: int, ledger: Ledger) -> None:
        names, rows, lengths, late = tuple(saved["names"]), saved["rows"], saved["lengths"], saved["late"]
        times = saved["times"] if self.schema.spec.counts_time else np.zeros(len(rows), np.int64)
        valid = all(array.dtype == np.int64 for array in (times, lengths, late)) and len(set(names)) == len(
            names
        )
        valid = (
            valid
            and lengths.shape == late.shape == (count,)
            and ((lengths >= 0) & (lengths <= len(rows))).all()
        )
        valid = valid and rows.shape == (lengths.sum(), len(names) + 2) and times.shape == (len(rows),)
        valid = valid and (np.abs(rows) <= LIMIT).all() and (rows[:, WEIGHT] > 0).all()
        if not valid or not ((times > -FARTHEST) & (times < FARTHEST)).all():
            raise StateError("the window's rows are not valid")
        codes, undo = np.arange(count), Undo()
        self.set_schema(Schema.of_names(self.schema.spec, names, ledger), undo)
        self.resize(count, undo)
        held = Packed(
            Layout(names), np.require(rows, np.float64, ["C", "W"]), np.require(times, None, ["C", "W"])
        )
        self._insert(
            held.laid_out(self.schema.layout),
            Owners(codes, np.repeat(codes, lengths)),
            undo,
            count_late=False,
        )
        self.slabs.marks[codes, LATE] = late
