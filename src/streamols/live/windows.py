"""The learner of sliding windows, one or many. `live.window_kernels` describes its arrays.

Each key's row of the table has marks that point into one pool of rows. A window without times numbers its rows as
they come. The stacks of partial sums are worked out from the rows when they are needed, and may always be dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise, starmap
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
from ..data.packed import Packed, packed_places
from ..data.rows import WEIGHT, Layout
from ..data.times import FARTHEST
from ..data.values import Name, Saved
from ..errors import StateError
from ..store.buffers import Reader
from ..store.schema import Schema
from ..store.table import Codes, Column, Names, Owners, Segments, StateTable, ranges, stretches_of
from ..store.walk_kernels import running_maximum
from ..store.walks import lanes_pay, step_cost, walk_in_lanes
from ..threads import Ranges, refuse_past_memory, run_together, share_rows, share_work, thread_count
from . import window_kernels
from .window_kernels import DEPTH, FACTORED, LATE, OUT_OF_ORDER, SLOTS, START, STOP, TOO_LATE

_MANY_ROWS = 50_000
_MOST_OUT_OF_ORDER = 128  # rows of one window to insert singly; with more, it is sorted afresh

MARKS = Column("marks", (0,) * window_kernels.MARKS)
_LATE_ROWS = Column("late")  # how the marks' counts of late rows are saved
_LENGTHS = Column("lengths", is_valid=lambda lengths: (lengths >= 0) & (lengths < 2**40))


class WindowTable(StateTable):
    sums = (MARKS,)
    _derived = *StateTable._derived, "_slabs", "_spare", "_stacks", "_insert_row", "_reader", "_last_read"
    _changes = 0  # rows learned, and anything else that makes a reading stale
    _last_read: tuple[int, int, State | None] = 0, -1, None  # the changes by then, the code and the state

    def __init__(self, schema: Schema, keys: KeyIndex | None = None) -> None:
        super().__init__(schema, keys)
        self._pool = Packed(schema.layout, np.empty((0, schema.layout.width)), np.empty(0, np.int64))
        self._shared = np.array([0, schema.spec.span, 4 if self.is_keyed else 256, 4, -1])

    # The pool of rows, and the stacks of sums.

    @cached_property
    def _slabs(self) -> tuple[np.ndarray, ...]:
        self._shared[window_kernels.UNSTACKED] = (
            4 if self.capacity < 10_000 else 32
        )  # a stack outweighs so many rows
        return self._pool.rows, self._pool.times, self[MARKS], self._shared

    def new_spare(self) -> np.ndarray:
        return new_matrices(self.schema.layout.width, window_kernels.SPARE_MATRICES)

    _spare = cached_property(new_spare)

    def _new_stacks(self, slots: int = 0) -> tuple[np.ndarray, np.ndarray, float]:
        """Empty ones, with room for so many sums."""
        half_life = self.schema.method.half_life
        self[MARKS][:, SLOTS] = self[MARKS][:, DEPTH] = self._used_slots = 0
        sums = matrix_stack(self.schema.layout.width, max(slots * (2 if half_life else 1), 1))
        return sums[0], np.zeros(slots, np.int64), half_life

    _stacks = cached_property(_new_stacks)

    def _give_stacks(self, codes: np.ndarray, arrivals: np.ndarray | int = 0) -> None:
        """To those of these windows that lack one, and hold more than a few rows or are about to."""
        room, (_, _, marks, shared) = len(self._stacks[1]), self._slabs
        needing = codes[
            (marks[codes, SLOTS] == 0) & (self._lengths(codes) + arrivals > shared[window_kernels.UNSTACKED])
        ]
        if not len(needing):
            return
        capacities = marks[needing, window_kernels.END] - marks[needing, window_kernels.BEGIN]
        fans = np.ceil(capacities ** (1 / window_kernels.LEVELS)).astype(np.int64)
        slots = window_kernels.LEVELS * (fans - 1) + 3
        if (wanted := self._used_slots + int(slots.sum())) > room:
            wanted = int(marks[:, SLOTS].sum() + slots.sum())
            refuse_past_memory(wanted * self._spare.nbytes, f"the sums of {len(codes):,} windows")
            self.forget()
            self._stacks = self._new_stacks(wanted * min(len(marks), 2))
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
        lengths = self._lengths(slice(None))
        return window_kernels.capacity_for(lengths, arrivals, self._shared[window_kernels.SLACK]) * (
            lengths + arrivals > 0
        )

    def _repack(self, codes: np.ndarray = NO_INTS, arrivals: np.ndarray | int = 0) -> None:
        """Move to a new pool with no gaps, in which these windows have room for so many more rows. It is one step."""
        wanted, layout = np.zeros(self.capacity, np.int64), self.schema.layout
        wanted[codes] = arrivals
        capacities, marks, shared = self._capacities(wanted), self[MARKS].copy(), self._shared.copy()
        total, shared[window_kernels.USED] = int(capacities.sum()), 0
        total += (total // 2 + 1024) * (len(capacities) > 1)  # for slabs to move to as they grow
        refuse_past_memory(total * layout.row_bytes, f"the windows' {total:,} rows")
        pool = Packed(layout, np.empty((total, layout.width)), np.empty(total, np.int64))
        window_kernels.repack((pool.rows, pool.times, marks, shared), self._slabs, capacities)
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
        return window_kernels.insert_row.bound(self._spare, self._slabs, self._stacks)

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

    def _survey(self, stamps: np.ndarray, owners: Owners, ticks: bool) -> np.ndarray:
        survey = np.zeros((len(owners.targets), 5), np.int64)
        window_kernels.survey_rows(survey, stamps, ticks, self._slabs, *owners)
        return survey

    def _make_ready(self, targets: np.ndarray, arrivals: np.ndarray, survey: np.ndarray) -> None:
        """Make room for new rows, and put in the snapshot the rows that late ones will push along."""
        self._touch(int(arrivals.sum()) + 1)
        self.has_rows |= bool(arrivals.any())
        if not window_kernels.make_room(self._slabs, targets, arrivals):
            self._repack(targets, arrivals)
        if self.snapshot and len(disturbed := np.flatnonzero(survey[:, OUT_OF_ORDER])):
            starts = np.empty(len(disturbed), np.int64)
            window_kernels.find_later(
                starts, self._slabs, targets[disturbed], survey[disturbed, window_kernels.EARLIEST]
            )
            moved = ranges(starts, self[MARKS][targets[disturbed], STOP])
            self.snapshot.keep(self._pool.rows, moved)
            self.snapshot.keep(self._pool.times, moved)

    def learn_packed(self, packed: Packed, owners: Owners, count_late: bool = True) -> None:
        targets, ticks, span = owners.targets, not self.schema.spec.counts_time, self.schema.spec.span
        if not len(packed):
            return
        if ticks and len(targets) == 1:
            packed, owners = packed[max(len(packed) - span, 0) :], Owners(targets)
        stamps: np.ndarray = np.empty(len(packed), np.int64) if ticks else packed.times
        survey, marks = self._survey(stamps, owners, ticks), self[MARKS]
        if count_late and not ticks:
            marks[targets, LATE] += survey[:, TOO_LATE]
        staying = stamps > (survey[:, window_kernels.CLOCK] - span)[owners.codes if len(owners.codes) else 0]
        packed, arrivals = replace(packed, times=stamps), survey[:, window_kernels.ARRIVALS].copy()
        if not staying.all():
            packed, owners = packed[(rows := np.flatnonzero(staying))], owners.of_rows(rows)
            arrivals = np.bincount(owners.all_codes(len(packed)), minlength=len(targets))
        codes, stamps = owners.all_codes(len(packed)), packed.times
        rows = np.require(packed.rows, None, ["C", "W"])
        if survey[:, OUT_OF_ORDER].max(initial=0) > _MOST_OUT_OF_ORDER:
            held, holders = self._held(targets)
            arrivals += self._lengths(targets)
            codes, stamps = np.append(holders.all_codes(len(held)), codes), np.append(held.times, stamps)
            order = np.argsort(stamps, kind="stable")
            codes, rows, stamps = codes[order], np.concatenate([held.rows, rows])[order], stamps[order]
            marks[targets, START], marks[targets, DEPTH] = marks[targets, STOP], 0
        self._make_ready(targets, arrivals, survey)
        windows, cuts = targets[codes], [0, len(rows)]
        if len(rows) > _MANY_ROWS and (codes[1:] >= codes[:-1]).all():  # then threads can take whole windows
            cuts = [*np.searchsorted(codes, codes[:: -(-len(rows) // thread_count())]).tolist(), len(rows)]
        arrays = self._slabs, self._stacks
        shares = ((windows[share], rows[share], stamps[share]) for share in starmap(slice, pairwise(cuts)))
        run_together(
            [partial(window_kernels.insert_rows, self.new_spare(), *arrays, *share) for share in shares]
        )
        self._trim(len(rows))

    def _trim(self, rows: int) -> None:
        """After so many rows, give back the pool's memory if most of it is idle."""
        if rows > 256 + self.count / 8 and len(self._pool) > 3 * self._capacities(0).sum():
            self._repack()

    def _merge_sums(self, other: Self, targets: np.ndarray) -> None:
        (held, owners), (distinct, places) = (
            other._held(np.arange(other.count)),
            np.unique(targets, return_inverse=True),
        )
        owners = Owners(distinct, places[owners.codes])
        self.learn_packed(held.laid_out(self.schema.layout), owners, count_late=False)
        np.add.at(self[MARKS][:, LATE], targets, other[MARKS][: other.count, LATE])

    def _export_sums(self) -> Saved:
        held = self._held(codes := np.arange(self.count))[0]
        times = held.times.copy() if self.schema.spec.counts_time else None
        late = self[MARKS][codes, LATE]
        return {"rows": held.rows.copy(), "times": times, "lengths": self._lengths(codes), "late": late}

    def _restore_sums(self, saved: Saved, names: Names) -> None:
        lengths, late = (column.restore(saved[column.name], self, names) for column in (_LENGTHS, _LATE_ROWS))
        rows, codes = saved["rows"], np.arange(self.count)
        times = saved["times"] if self.schema.spec.counts_time else np.zeros(len(rows), np.int64)
        if (
            (rows.shape, times.shape, times.dtype)
            != ((lengths.sum(), len(names) + 2), (len(rows),), np.int64)
            or not ((np.abs(rows) <= LIMIT).all() and (rows[:, WEIGHT] > 0).all())
            or not ((times > -FARTHEST) & (times < FARTHEST)).all()
        ):
            raise StateError("the window's rows are not valid")
        held = Packed(
            Layout(names), np.require(rows, np.float64, ["C", "W"]), np.require(times, None, ["C", "W"])
        )
        self.learn_packed(held.laid_out(self.schema.layout), Owners(codes, np.repeat(codes, lengths)), False)
        self[MARKS][:, LATE] = late

    # Paths.

    def _stamps(self, segments: Segments) -> np.ndarray:
        """The time of each place, the first of a segment having its window's clock."""
        clocks, firsts, times = self.clocks(segments.targets), segments.bounds[:-1], segments.packed.times
        if not self.schema.spec.counts_time or not len(times):
            return np.arange(len(segments.packed)) + np.repeat(
                np.maximum(clocks, 0) - firsts, segments.lengths
            )
        times[firsts] = clocks
        return times

    def opened(self, owners: Owners, times: np.ndarray, arrivals: np.ndarray, names: Names) -> tuple:
        """The slabs, the stacks and these features' columns, for a kernel that will insert so many rows in each window.

        `owners` and `times` are of those rows, if they have times.
        """
        self._make_ready(owners.targets, arrivals, self._survey(times, owners, False))
        self._give_stacks(owners.targets, arrivals)
        return self._slabs, self._stacks, State(self.names, self._spare).columns(names)

    def walk(self, segments: Segments, names: Names, fits: Fits) -> None:
        """Many rows in order go through the lanes. Any others follow one another through the windows."""
        (packed, targets, bounds), schema, stamps = segments, self.schema, self._stamps(segments)
        spec, arrivals, survey = schema.spec, segments.lengths - 1, np.zeros((len(targets), 5), np.int64)
        if spec.counts_time:
            codes = np.repeat(np.arange(len(targets)), arrivals + 1) if len(targets) > 1 else NO_INTS
            survey = self._survey(stamps, Owners(targets, codes), False)
        in_order, lengths = (
            not (spec.counts_time and survey[:, [OUT_OF_ORDER, TOO_LATE]].any()),
            self._lengths(targets),
        )
        if in_order and not spec.half_life and lanes_pay(segments, lengths, spec.span, len(names)):
            walk_in_lanes(schema, segments, stamps, self._held(targets)[0], lengths, names, fits)
            starts = (
                bounds[:-1] + 1 if spec.counts_time else np.maximum(bounds[:-1] + 1, bounds[1:] - spec.span)
            )
            return self.learn_packed(*stretches_of(packed, starts, bounds[1:], targets))
        self._make_ready(targets, arrivals, survey)
        self._give_stacks(targets, arrivals)
        columns, places = State(self.names, self._spare).columns(names), packed_places(schema.layout, names)
        rest = (
            self._slabs,
            self._stacks,
            columns,
            stamps,
            packed.rows,
            places,
            schema.method.rule(names),
            tuple(fits),
        )

        def follow(share: slice) -> None:
            memory, edges = (
                new_lane_matrices(len(columns), WORK_MATRICES)[0],
                bounds[share.start : share.stop + 1],
            )
            window_kernels.follow_windows(memory, self.new_spare(), targets[share], edges, *rest)

        if len(targets) == 1:
            follow(slice(0, 1))
        else:
            share_work(follow, segments.lengths * 2 * step_cost(len(names)))
        return self._trim(len(packed))

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        (held, owners), clocks = self._held(segments.targets), self._stamps(segments)
        last_used = np.where(segments.packed.column(name) != 0, clocks, 2 * NEVER)
        if len(held):
            used = held.column(name) != 0
            np.maximum.at(last_used, segments.bounds[owners.all_codes(len(held))[used]], held.times[used])
        running_maximum(last_used, segments.bounds)
        if self.schema.spec.counts_time:
            running_maximum(clocks := clocks.copy(), segments.bounds)
        return last_used > clocks - self.schema.spec.span

    # Reading.

    def holds_rows(self, codes: Codes) -> np.ndarray:
        return self._lengths(slice(*codes.indices(self.count)) if isinstance(codes, slice) else codes) > 0

    def late(self, codes: Codes) -> int:
        return int(self[MARKS][codes, LATE].sum())

    def cells(self, names: Names, codes: Codes) -> StateRows:
        codes = np.arange(self.count)[codes] if isinstance(codes, slice) else codes
        self._give_stacks(codes)
        cells = StateRows.room_for(len(codes), len(names), bool(self.schema.spec.half_life))
        columns, arrays = State(self.names, self._spare).columns(names), (self._slabs, self._stacks)

        def fill(parts: Ranges) -> None:
            work = new_matrices(len(columns), 2), columns, self.new_spare()
            for share in starmap(slice, parts):
                window_kernels.sum_windows(*cells.chosen(share), codes[share], *work, *arrays)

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
        def prepare(code: int) -> None:
            self._give_stacks(np.array([code]))
            self._reader = bound(reader)  # the stacks may have moved

        def bound(reader: Reader) -> Reader:
            self._shared[FACTORED] = -1
            fixed = *reader.arguments, reader.columns, self._spare, self._slabs, self._stacks
            reader.kernel = window_kernels.predict_in_window.bound(*fixed)
            return reader

        reader = Reader(self.schema)
        reader.prepare, reader.version = prepare, lambda: self._changes
        return bound(reader)

    def reader(self, code: int, for_reading: bool = False) -> Reader | None:
        if code < 0 or self.schema.has_levels:  # the levels in a window decide its columns
            return None
        if for_reading:
            is_read_often = "_reader" in self.__dict__ or self._changes - self._last_read[0] <= 1
            return self._reader if is_read_often and not self.schema.optional else None
        return self._reader
