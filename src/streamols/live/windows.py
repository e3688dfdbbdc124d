"""The learner of sliding windows, one or many. `live.window_kernels` describes its arrays.

Each key's row of the table has marks that point into one pool of rows. A window without times numbers its rows as
they come. The stacks of partial sums are worked out from the rows when they are needed, and may always be dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from ..compiler.grids import matrix_stack, new_lane_matrices, new_matrices
from ..core.decay_kernels import NEVER
from ..core.groups import Fits, StateRows
from ..core.lanes import WORK_MATRICES
from ..core.state import State, state_of
from ..data.batch import NO_INTS, Batch
from ..data.blocks import LIMIT
from ..data.key_index import KeyIndex
from ..data.keys import Key
from ..data.ledger import Ledger
from ..data.packed import WEIGHT, Layout, Packed
from ..data.times import FARTHEST
from ..data.values import Name, Saved
from ..errors import StateError
from ..store.buffers import Reader
from ..store.schema import Schema
from ..store.table import Codes, Column, Names, Owners, Segments, StateTable, ranges, stretches_of
from ..store.walk_kernels import running_maximum
from ..store.walks import lanes_pay, path_arrays, step_cost, walk_in_lanes
from ..threads import Ranges, refuse_past_memory, share_rows, share_work
from . import window_kernels
from .window_kernels import DEPTH, FACTORED, LATE, OUT_OF_ORDER, SLOTS, START, STOP, TOO_LATE, WindowArrays

_MOST_OUT_OF_ORDER = 128  # rows of one window to insert singly; with more, it is sorted afresh

MARKS = Column("marks", (0,) * window_kernels.MARKS)
_LATE_ROWS = Column("late")  # how the marks' counts of late rows are saved
_LENGTHS = Column("lengths", is_valid=lambda lengths: (lengths >= 0) & (lengths < 2**40))


class WindowTable(StateTable):
    sums = (MARKS,)
    _derived = *StateTable._derived, "_arrays", "_insert_row", "_reader", "_last_read"
    _changes = 0  # rows learned, and anything else that makes a reading stale
    _last_read: tuple[int, int, State | None] = 0, -1, None  # the changes by then, the code and the state

    def __init__(self, schema: Schema, keys: KeyIndex | None = None) -> None:
        super().__init__(schema, keys)
        self._pool = Packed(schema.layout, np.empty((0, schema.layout.width)), np.empty(0, np.int64))
        self._shared = np.array([0, schema.spec.span, 4 if self.is_keyed else 256, 4, -1])

    # The pool of rows, and the stacks of sums.

    def _new_spare(self) -> np.ndarray:
        return new_matrices(self.schema.layout.width, window_kernels.SPARE_MATRICES)

    def _new_arrays(self, slots: int = 0) -> WindowArrays:
        """With empty stacks, which have room for so many sums."""
        half_life, marks = self.schema.method.half_life, self[MARKS]
        marks[:, SLOTS] = marks[:, DEPTH] = self._used_slots = 0
        # In a large fleet a stack outweighs more rows.
        self._shared[window_kernels.UNSTACKED] = 4 if self.capacity < 10_000 else 32
        sums = matrix_stack(self.schema.layout.width, max(slots * (2 if half_life else 1), 1))[0]
        slabs = self._pool.rows, self._pool.times, marks, self._shared
        return WindowArrays(*slabs, sums, np.zeros(slots, np.int64), self._new_spare(), half_life)

    _arrays = cached_property(_new_arrays)

    def arrays_for(self, names: Names) -> WindowArrays:
        """For one thread to fit these features."""
        spare = self._new_spare()
        return self._arrays._replace(spare=spare, columns=State(self.names, spare).columns(names))

    def _give_stacks(self, codes: np.ndarray, arrivals: np.ndarray | int = 0) -> None:
        """To those of these windows that lack one, and hold more than a few rows or are about to."""
        arrays, marks = self._arrays, self[MARKS]
        if not (lacks := marks[codes, SLOTS] == 0).any():
            return None
        needing = codes[lacks & (self._lengths(codes) + arrivals > arrays.shared[window_kernels.UNSTACKED])]
        capacities = marks[needing, window_kernels.END] - marks[needing, window_kernels.BEGIN]
        fans = np.ceil(capacities ** (1 / window_kernels.LEVELS)).astype(np.int64)
        slots = window_kernels.LEVELS * (fans - 1) + 3
        if (wanted := self._used_slots + int(slots.sum())) > len(arrays.edges):
            wanted = int(marks[:, SLOTS].sum() + slots.sum())
            refuse_past_memory(wanted * arrays.spare.nbytes, f"the sums of {len(codes):,} windows")
            self.forget()
            self._arrays = self._new_arrays(wanted * min(len(marks), 2))
            return self._give_stacks(codes, arrivals)
        marks[needing, window_kernels.SUMS] = self._used_slots + np.cumsum(slots) - slots
        self._used_slots = wanted
        marks[needing, window_kernels.FAN], marks[needing, DEPTH], marks[needing, SLOTS] = fans, 0, slots
        return None

    def _lengths(self, codes: Codes) -> np.ndarray:
        return self[MARKS][codes, STOP] - self[MARKS][codes, START]

    def clocks(self, codes: np.ndarray) -> np.ndarray:
        """Each window's latest time."""
        clocks, used = np.full(len(codes), NEVER), self._lengths(codes) > 0
        clocks[used] = self._pool.times[self[MARKS][codes[used], STOP] - 1]
        return clocks

    def _held(self, codes: np.ndarray) -> tuple[Packed, Owners]:
        """The rows of some windows, one after another."""
        return stretches_of(self._pool, self[MARKS][codes, START], self[MARKS][codes, STOP], codes)

    def held_bytes(self, code: int) -> tuple[bytes, bytes]:
        """The times and the rows of one window."""
        rows = slice(self[MARKS].item(code, START), self[MARKS].item(code, STOP))
        return self._pool.times[rows].tobytes(), self._pool.rows[rows].tobytes()

    def _capacities(self, arrivals: np.ndarray | int) -> np.ndarray:
        lengths, slack = self._lengths(slice(None)), self._shared[window_kernels.SLACK]
        return window_kernels.capacity_for(lengths, arrivals, slack) * (lengths + arrivals > 0)

    def _repack(self, codes: np.ndarray = NO_INTS, arrivals: np.ndarray | int = 0) -> None:
        """Move to a new pool with no gaps, in which these windows have room for so many more rows. It is one step."""
        wanted, layout = np.zeros(self.capacity, np.int64), self.schema.layout
        wanted[codes] = arrivals
        capacities, marks, shared = self._capacities(wanted), self[MARKS].copy(), self._shared.copy()
        total, shared[window_kernels.USED] = int(capacities.sum()), 0
        total += (total // 2 + 1024) * (len(capacities) > 1)  # for slabs to move to as they grow
        refuse_past_memory(total * layout.row_bytes, f"the windows' {total:,} rows")
        pool = Packed(layout, np.empty((total, layout.width)), np.empty(total, np.int64))
        window_kernels.repack(WindowArrays(pool.rows, pool.times, marks, shared), self._arrays, capacities)
        self.forget()
        vars(self).update(_pool=pool, _shared=shared, columns=self.columns | {MARKS: marks})

    def _detach(self, source: Self, codes: np.ndarray) -> None:
        self._pool = source._pool
        self._repack()

    def set_schema(self, schema: Schema) -> None:
        super().set_schema(schema)
        if schema.layout is not self._pool.layout:
            self._pool = self._pool.laid_out(schema.layout)

    def _touch(self, changes: int = 1) -> None:
        self._changes += changes
        self._shared[FACTORED] = -1

    def clear(self, codes: Codes, columns: Collection[Column] | None = None) -> None:
        super().clear(codes, columns)
        self._touch()

    def empty(self, codes: np.ndarray) -> None:
        late = self[MARKS][codes, LATE]
        super().empty(codes)
        self[MARKS][codes, LATE] = late

    # Learning.

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        schema = self.schema
        if schema.optional and not schema.layout.places.keys() >= set(names):
            # Drop the columns that have left every window, or else names that come and go would reach the limit.
            held = self._held(np.arange(self.count))[0]
            departed = {name for name in schema.optional.difference(names) if not held.column(name).any()}
            schema = schema.narrowed(tuple(name for name in schema.layout.names if name not in departed))
        return schema.joined(names, ledger, self.has_rows, lenient)

    @cached_property
    def _insert_row(self) -> Callable[[int, bytes], bool]:
        return window_kernels.insert_row.bound(self._arrays)

    def append(self, code: int, row: bytes, levels: Sequence[Key] = ()) -> None:
        if self.snapshot:  # the quick way may move rows that the snapshot's marks point to
            packed = Packed.of_bytes(self.schema.layout, row, self.schema.spec.counts_time)
            return self.learn_packed(packed, Owners(np.array([code])))
        self._changes, self.has_rows = self._changes + 1, True
        while not self._insert_row(code, row):
            self._repack(np.array([code]), 1)
        return None

    def learn(self, batch: Batch, owners: Owners) -> None:
        # A lone window needs no more memory for a batch than it may come to hold.
        most_rows = 0 if self.is_keyed else max(int(self._lengths(owners.targets)[0]), batch.length // 64, 1)
        for packed, rows in self.packed_parts(batch, most_rows):
            self.learn_packed(packed, owners.of_rows(rows))

    def _survey(self, stamps: np.ndarray, owners: Owners) -> np.ndarray:
        """`survey_rows`. The stored rows that late ones will push along go in the snapshot."""
        survey, ticks = np.zeros((len(owners.targets), 4), np.int64), not self.schema.spec.counts_time
        window_kernels.survey_rows(survey, stamps, ticks, self._arrays, *owners)
        if self.snapshot and (pushed := survey[:, window_kernels.PUSHED]).any():
            stops = self[MARKS][owners.targets, STOP]
            for stored in (self._pool.rows, self._pool.times):
                self.snapshot.keep(stored, ranges(stops - pushed, stops))
        return survey

    def make_room(self, targets: np.ndarray, arrivals: np.ndarray, with_stacks: bool = False) -> None:
        """Prepare for a kernel that will insert so many rows in each window, and `with_stacks` sum it after each."""
        self._touch((total := int(arrivals.sum())) + 1)
        self.has_rows |= total > 0
        if not window_kernels.make_room(self._arrays, targets, arrivals):
            self._repack(targets, arrivals)
        if with_stacks:
            self._give_stacks(targets, arrivals)

    def learn_packed(self, packed: Packed, owners: Owners) -> None:
        targets, ticks, span = owners.targets, not self.schema.spec.counts_time, self.schema.spec.span
        if ticks and len(targets) == 1:
            packed, owners = packed[max(len(packed) - span, 0) :], Owners(targets)
        rows, codes = np.require(packed.rows, None, ["C", "W"]), owners.all_codes(len(packed))
        stamps: np.ndarray = np.empty(len(rows), np.int64) if ticks else packed.times
        survey, marks = self._survey(stamps, owners), self[MARKS]
        if not ticks:
            marks[targets, LATE] += survey[:, TOO_LATE]
        if not (stays := stamps > (survey[:, window_kernels.CLOCK] - span)[codes]).all():
            rows, codes, stamps = rows.compress(stays, axis=0), codes[stays], stamps[stays]
        if survey[:, OUT_OF_ORDER].max(initial=0) > _MOST_OUT_OF_ORDER:
            held, holders = self._held(targets)
            codes, stamps = np.append(holders.all_codes(len(held)), codes), np.append(held.times, stamps)
            order = np.argsort(stamps, kind="stable")
            codes, rows, stamps = codes[order], np.concatenate([held.rows, rows])[order], stamps[order]
            marks[targets, START], marks[targets, DEPTH] = marks[targets, STOP], 0
        self.make_room(targets, np.bincount(codes, minlength=len(targets)))
        window_kernels.insert_rows(self._arrays, targets[codes], rows, stamps)
        self.trim(len(rows))

    def trim(self, rows: int) -> None:
        """After so many rows, give back the pool's memory if most of it is idle."""
        if rows > 256 + self.count / 8 and len(self._pool) > 3 * self._capacities(0).sum():
            self._repack()

    def _merge_sums(self, other: Self, targets: np.ndarray) -> None:
        held, holders = other._held(np.arange(other.count))
        (distinct, places), late = np.unique(targets, return_inverse=True), self[MARKS][:, LATE].copy()
        np.add.at(late, targets, other[MARKS][: other.count, LATE])
        self.learn_packed(held.laid_out(self.schema.layout), Owners(distinct, places[holders.codes]))
        self[MARKS][:, LATE] = late  # a row that leaves a window in a merge did not come late

    def _export_sums(self) -> Saved:
        held = self._held(codes := np.arange(self.count))[0]
        times = held.times.copy() if self.schema.spec.counts_time else None
        late = self[MARKS][codes, LATE]
        return {"rows": held.rows.copy(), "times": times, "lengths": self._lengths(codes), "late": late}

    def _restore_sums(self, saved: Saved, names: Names) -> None:
        lengths, late = (column.restore(saved[column.name], self, names) for column in (_LENGTHS, _LATE_ROWS))
        rows, codes = saved["rows"], np.arange(self.count)
        times = saved["times"] if self.schema.spec.counts_time else np.zeros(len(rows), np.int64)
        shapes = (lengths.sum(), len(names) + 2), (len(rows),), np.int64
        is_valid = (rows.shape, times.shape, times.dtype) == shapes and (np.abs(rows) <= LIMIT).all()
        if not (is_valid and ((rows[:, WEIGHT] > 0) & (times > -FARTHEST) & (times < FARTHEST)).all()):
            raise StateError("the window's rows are not valid")
        held = Packed(Layout(names), np.asarray(rows, np.float64), np.require(times, None, ["C", "W"]))
        self.learn_packed(held.laid_out(self.schema.layout), Owners(codes, np.repeat(codes, lengths)))
        self[MARKS][:, LATE] = late

    # Paths.

    def is_in_order(self, segments: Segments) -> bool:
        """Whether no row of a path is late. It also readies the snapshot for a kernel that will insert them."""
        packed, targets, bounds = segments
        if not (self.schema.spec.counts_time and len(packed.times)):
            return True
        packed.times[bounds[:-1]] = self.clocks(targets)
        codes = np.repeat(np.arange(len(targets)), segments.lengths) if len(targets) > 1 else NO_INTS
        return not self._survey(packed.times, Owners(targets, codes))[:, [OUT_OF_ORDER, TOO_LATE]].any()

    def walk(self, segments: Segments, names: Names, fits: Fits) -> None:
        """Many rows in order go through the lanes. Any others follow one another through the windows."""
        (packed, targets, bounds), spec = segments, self.schema.spec
        rows, held = path_arrays(self.schema, packed, names, fits), self[MARKS][targets, START : STOP + 1]
        is_plain = self.is_in_order(segments) and not spec.half_life
        if is_plain and lanes_pay(segments, held[:, 1] - held[:, 0], spec.span, len(names)):
            walk_in_lanes(rows, bounds, self._pool, held, spec.span)
            starts = np.maximum(bounds[:-1] + 1, 0 if spec.counts_time else bounds[1:] - spec.span)
            return self.learn_packed(*stretches_of(packed, starts, bounds[1:], targets))
        self.make_room(targets, segments.lengths - 1, with_stacks=True)

        def follow(share: slice) -> None:
            memory = new_lane_matrices(len(names) + 2, WORK_MATRICES)[0]
            edges = bounds[share.start : share.stop + 1]
            window_kernels.follow_windows(memory, rows, self.arrays_for(names), targets[share], edges)

        if len(targets) == 1:
            follow(slice(0, 1))
        else:
            share_work(follow, segments.lengths * 2 * step_cost(len(names)))
        return self.trim(len(packed))

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        (packed, targets, bounds), spec = segments, self.schema.spec
        clocks = np.arange(len(packed))  # of a window of rows: the places, which held rows come just before
        (held, holders), offsets = self._held(targets), bounds[:-1] - self.clocks(targets)
        if spec.counts_time and len(packed.times):
            clocks, offsets = packed.times.copy(), 0 * offsets
            clocks[bounds[:-1]] = self.clocks(targets)
        last_used = np.where(packed.column(name) != 0, clocks, 2 * NEVER)
        keys = holders.all_codes(len(held))[used := held.column(name) != 0]
        np.maximum.at(last_used, bounds[keys], held.times[used] + offsets[keys])
        running_maximum(last_used, bounds)
        if spec.counts_time:
            running_maximum(clocks, bounds)
        return last_used > clocks - spec.span

    # Reading.

    def holds_rows(self, codes: Codes) -> np.ndarray:
        return self._lengths(slice(*codes.indices(self.count)) if isinstance(codes, slice) else codes) > 0

    def late(self, codes: Codes) -> int:
        return int(self[MARKS][codes, LATE].sum())

    def cells(self, names: Names, codes: Codes) -> StateRows:
        codes = np.arange(self.count)[codes] if isinstance(codes, slice) else codes
        self._give_stacks(codes)
        cells = StateRows.room_for(len(codes), len(names), bool(self.schema.spec.half_life))

        def fill(parts: Ranges) -> None:
            work = new_matrices(len(names) + 2, 2), self.arrays_for(names)
            for start, stop in parts:
                window_kernels.sum_windows(*cells.chosen(slice(start, stop)), *work, codes[start:stop])

        share_rows(fill, len(codes), 2**14, 400)
        return cells

    def state(self, code: int) -> State:
        changes, last_code, state = self._last_read
        if state is None or (changes, last_code) != (self._changes, code):
            held = self._held(codes := np.array([code]))[0]
            # The block kernel is far quicker for each row, so after a large change it sums them all again.
            is_large = self._changes - changes >= len(held) / 16 and not self[MARKS][code, DEPTH]
            if is_large and not self.schema.spec.half_life:
                state = state_of(held.batch())[0]
            else:
                state = self._state_of(self.cells(self.names, codes), int(self.clocks(codes)[0]))
            self._last_read = self._changes, code, state
        return state

    @cached_property
    def _reader(self) -> Reader:
        reader = Reader(self.schema)

        def prepare(codes: np.ndarray) -> None:
            self._give_stacks(codes)
            arrays = self._arrays._replace(columns=reader.columns)
            reader.kernel = window_kernels.predict_in_window.bound(*reader.arguments, arrays)
            self._shared[FACTORED], self._reader = -1, reader  # moving the stacks forgets the reader

        reader.prepare, reader.version = lambda code: prepare(np.array([code])), lambda: self._changes
        prepare(NO_INTS)
        return reader

    def reader(self, code: int, for_reading: bool = False) -> Reader | None:
        if code < 0 or self.schema.has_levels:  # the levels in a window decide its columns
            return None
        is_read_often = "_reader" in self.__dict__ or self._changes - self._last_read[0] <= 1
        return self._reader if not for_reading or (is_read_often and not self.schema.optional) else None
