"""Many states, plain or decayed, as the rows of one array."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from ..compiler.grids import new_lane_matrices, new_matrices
from ..compiler.jit import LANES
from ..errors import StateError, StreamolsError
from ..inputs.batch import NO_INTS, Batch
from ..inputs.ledger import Ledger
from ..inputs.rows import Layout
from ..inputs.times import FARTHEST
from ..inputs.values import Name, Saved
from ..kernels.fading import NEVER, decay_by_key
from ..kernels.groups import add_to_each, add_to_fading_group, add_to_group, predict_in_group
from ..kernels.lanes import ROWS
from ..machine import refuse_past_memory
from ..schema import Schema
from ..spec import Spec
from ..states.cells import Cells, Fits, age_cells, merge_into, select_cells, sum_by_code, sum_cells
from ..states.decayed import Decayed
from ..states.folds import fold_cells, repays_dealing
from ..states.packed import Packed, packed_places
from ..states.scattered import group_states, repays_scatter
from ..states.state import State, cell_count, checked_cells, state_of
from .backend import Owners, Segments, packed_parts
from .blank import residual_bytes
from .buffered import Buffered
from .expanding import presence_so_far, walk_from_states
from .reader import Reader
from .undo import Undo

_TICK_ROWS = 2 * LANES  # fewer rows do not repay a kernel of their own


class StateTable:
    """The arrays of one layout. New features or more room make a new one, so that kernels can stay bound."""

    def __init__(self, spec: Spec, layout: Layout, capacity: int) -> None:
        width, fades = cell_count(len(layout.names)), bool(spec.half_life)
        each = 8 * width * (1 + fades) + residual_bytes(spec, layout.width)
        refuse_past_memory(capacity * each, f"{capacity:,} groups of {len(layout.names):,} columns")
        self.layout, self._half_life = layout, spec.method.half_life
        self.cells = Cells(np.zeros((capacity, width)), np.zeros((capacity * fades, width)))
        self._blank_clock = NEVER if spec.counts_time else 0
        self.clocks = np.full(capacity * fades, self._blank_clock)
        # Of all the groups, once wanted.
        self.total, self.has_total = (
            new_matrices(layout.width),
            np.zeros(1, np.int64),
        )

    def fill(self, source: StateTable, codes: np.ndarray | slice) -> Self:
        for ours, theirs in zip(self.cells, source.cells.chosen(codes), strict=True):
            ours[: len(theirs)] = select_cells(theirs, source.layout.names, self.layout.names)
        if len(source.clocks):
            self.clocks[: len(source.clocks[codes])] = source.clocks[codes]
        return self

    @cached_property
    def add(self) -> Callable[[int, bytes], None]:
        work = new_matrices(self.layout.width, ROWS + 1), packed_places(self.layout, self.layout.names)
        if self._half_life:
            return add_to_fading_group.bound(*work, *self.cells, self.clocks, self._half_life)
        return add_to_group.bound(*work, self.cells.plain, self.total)

    def keep(self, codes: np.ndarray | int, undo: Undo) -> None:
        for array in (*self.cells, self.clocks):
            if len(array):
                undo.keep_rows(array, codes)
        undo.keep_rows(self.total)
        undo.keep_rows(self.has_total)

    def clear(self, codes: np.ndarray | int) -> None:
        self.cells.plain[codes], self.has_total[0] = 0.0, False
        if len(self.clocks):
            self.cells.squared[codes], self.clocks[codes] = 0.0, self._blank_clock


class Arrays:
    """The `Backend` of groups that have no window."""

    needs_rows = False  # whether every row must pass through `learn_packed`

    def __init__(self, schema: Schema) -> None:
        self.schema, self.count = schema, 0
        self.table, self._has_rows = StateTable(schema.spec, schema.layout, 0), False
        self._reader: Reader | None = None

    def _forget_reader(self) -> None:
        self._reader = None

    def _move(self, layout: Layout, capacity: int, undo: Undo) -> None:
        old = self.table
        undo.call(self._forget_reader)
        undo.keep(self, "table")
        self._forget_reader()
        self.table = StateTable(self.schema.spec, layout, capacity).fill(
            old, slice(self.count * self._has_rows)
        )
        if old.has_total[0]:
            self.table.total[:] = State(old.layout.names, old.total).select(layout.names).matrix
            self.table.has_total[0] = True

    def set_schema(self, schema: Schema, undo: Undo) -> None:
        if schema.layout is not self.table.layout:
            self._move(schema.layout, len(self.table.cells.plain), undo)
        elif schema.ledger.order != self.schema.ledger.order:
            undo.call(self._forget_reader)
            self._forget_reader()
        undo.keep(self, "schema")
        self.schema = schema

    def resize(self, count: int, undo: Undo) -> None:
        if count > (capacity := len(self.table.cells.plain)):
            self._move(self.table.layout, count + capacity // 8, undo)
        undo.keep(self, "count")
        self.count = count

    def has_rows(self) -> bool:
        return self._has_rows

    def schema_for(self, names: Collection[Name], ledger: Ledger, lenient: bool = False) -> Schema:
        return self.schema.joined(names, ledger, self._has_rows, lenient)

    def _changing(self, codes: np.ndarray | int, undo: Undo) -> StateTable:
        if self._has_rows:
            self.table.keep(codes, undo)
        else:
            undo.call(partial(self.table.clear, codes))
        undo.keep(self, "_has_rows")
        self._has_rows = True
        return self.table

    def append(self, code: int, row: bytes, undo: Undo | None = None) -> None:
        table = self.table if undo is None else self._changing(code, undo)
        self._has_rows = True
        table.add(code, row)

    def learn(self, batch: Batch, owners: Owners, undo: Undo) -> None:
        if not self.needs_rows and (repays_scatter(batch, len(owners.targets)) or self._deals(batch, owners)):
            self._learn_unsorted(batch, owners, undo)
        else:
            for packed, own in packed_parts(self, batch, owners, undo):
                self.learn_packed(packed, own, undo)

    def _deals(self, batch: Batch, owners: Owners) -> bool:
        return repays_dealing(batch, len(owners.targets)) and not self.schema.spec.half_life

    def _learn_unsorted(self, batch: Batch, owners: Owners, undo: Undo) -> None:
        spec, targets, joined = self.schema.spec, owners.targets, self.schema_for(batch.names, batch.ledger)
        codes = owners.all_codes(batch.length)
        if self._deals(batch, owners):
            cells, dropped = fold_cells(batch, codes, len(targets))
            added, clocks = Cells(cells, cells[:0]), NO_INTS
        else:
            batch = batch if spec.counts_time else replace(batch, times=NO_INTS)
            added, clocks, dropped = group_states(
                batch, codes, len(targets), self._clocks(targets), spec.method.half_life
            )
        used = np.flatnonzero(added.plain[:, 0])
        self.set_schema((joined if len(used) else self.schema).noted(dropped), undo)
        if len(used):
            added = added if len(used) == len(targets) else added.chosen(used)
            added = Cells(*(select_cells(cells, batch.names, joined.layout.names) for cells in added))
            self._add(added, targets[used], clocks[used] if len(clocks) else clocks, undo)

    def _clocks(self, targets: np.ndarray) -> np.ndarray:
        return self.table.clocks[targets] if len(self.table.clocks) else NO_INTS

    def learn_packed(self, packed: Packed, owners: Owners, undo: Undo) -> None:
        targets, codes, spec = owners.targets, owners.all_codes(len(packed)), self.schema.spec
        if _TICK_ROWS <= len(codes) <= len(targets) and (codes[1:] > codes[:-1]).all():
            return self._tick(packed, targets[codes], undo)
        if not spec.half_life:
            added, places = sum_by_code(packed, codes, len(targets))
            return self._add(added, targets[places], NO_INTS, undo)
        clocks, decays = self.table.clocks[targets], np.zeros(len(packed) + LANES)
        decay_by_key(
            decays, clocks, codes, packed.times if spec.counts_time else NO_INTS, spec.method.half_life
        )
        added, places = sum_by_code(packed, codes, len(targets), decays)
        return self._add(added, targets[places], clocks[places], undo)

    def _tick(self, packed: Packed, targets: np.ndarray, undo: Undo) -> None:
        """Learn rows that are each of a different group, which leaves nothing to sum."""
        table, spec, steps = self._changing(targets, undo), self.schema.spec, np.empty((0, 2))
        if spec.half_life:
            clocks = table.clocks[targets]
            elapsed = packed.times - clocks if spec.counts_time else np.ones_like(clocks)
            table.clocks[targets] = clocks + np.maximum(elapsed, 0)
            steps = np.maximum(np.column_stack([elapsed, -elapsed]), 0) / spec.method.half_life
        memory, names = new_lane_matrices(table.layout.width, ROWS + 1)[0], table.layout.names
        places = packed_places(packed.layout, names)
        add_to_each(*table.cells, memory, packed.rows, places, targets.astype(np.float64), steps)
        if table.has_total[0]:
            table.total[:] = (State(names, table.total) + state_of(packed.batch())[0]).select(names).matrix

    def _add(self, added: Cells, targets: np.ndarray, clocks: np.ndarray, undo: Undo) -> None:
        """Merge states into their targets, which may repeat. Under decay they are as of clocks no earlier."""
        table, names = self._changing(targets, undo), self.table.layout.names
        if len(clocks):
            firsts = np.flatnonzero(np.append(True, targets[1:] != targets[:-1]))
            elapsed = clocks[firsts] - table.clocks[targets[firsts]]
            age_cells(table.cells, names, targets[firsts], elapsed / self.schema.method.half_life)
            table.clocks[targets] = clocks
            merge_into(table.cells.squared, names, targets, added.squared)
        merge_into(table.cells.plain, names, targets, added.plain)
        if table.has_total[0]:
            table.total[:] = (State(names, table.total) + sum_cells(names, added.plain)).matrix

    def walk(self, segments: Segments, names: tuple[Name, ...], fits: Fits, undo: Undo) -> None:
        walk_from_states(self, self.learn_packed, self._clocks(segments.targets), segments, names, fits, undo)

    def presence(self, segments: Segments, name: Name) -> np.ndarray:
        return presence_so_far(self, segments, name)

    def state(self, code: int) -> State:
        table, spec = self.table, self.schema.spec
        state = State.of_cells(table.layout.names, table.cells.plain[code])
        if not spec.half_life:
            return state
        squared = State.of_cells(state.names, table.cells.squared[code])
        return Decayed.blank(spec.method.half_life, spec.counts_time).holding(
            state, squared, int(table.clocks[code])
        )

    def total(self) -> State:
        """The plain state of all the groups' rows."""
        table = self.table
        if not table.has_total[0]:
            table.total[:] = sum_cells(table.layout.names, table.cells.plain[: self.count]).matrix
            table.has_total[0] = True
        return State(table.layout.names, table.total.copy())

    def pooled(self) -> State:
        """The statistic of all the groups' rows."""
        if self.schema.spec.half_life:
            raise no_pooled_fit()
        return self.total()

    def cells(self, names: tuple[Name, ...], codes: np.ndarray | slice) -> Cells:
        chosen = self.table.cells.chosen(slice(self.count)).chosen(codes)
        return Cells(*(select_cells(cells, self.table.layout.names, names) for cells in chosen))

    def late(self, codes: np.ndarray | slice) -> int:
        return 0

    def reader(self, for_reading: bool = False) -> Reader | None:
        if self._reader is None and not self.schema.has_levels:  # else each group's levels decide its columns
            table = self.table
            reader = Reader(self.schema, table.layout.names)
            fixed = *reader.arguments, reader.columns, new_matrices(table.layout.width)
            reader.kernel = predict_in_group.bound(*fixed, *table.cells, table.total, table.has_total)
            reader.prepare, self._reader = lambda code: self.total(), reader
        return self._reader

    def take(self, codes: np.ndarray) -> Self:
        taken = type(self)(self.schema)
        taken.table, taken.count = (
            StateTable(self.schema.spec, self.table.layout, len(codes)).fill(self.table, codes),
            len(codes),
        )
        taken._has_rows = bool(taken.table.cells.plain[:, 0].any())
        return taken

    def alone(self, code: int) -> Buffered:
        state = self.state(code)
        schema = self.schema.narrowed(self.schema.held(state))
        return Buffered(schema, state.select(schema.layout.names))

    def clear(self, codes: np.ndarray, undo: Undo) -> None:
        self.table.keep(codes, undo)
        self.table.clear(codes)

    def merge(self, other: Self, targets: np.ndarray, undo: Undo) -> None:
        names, table = self.table.layout.names, self.table
        used = np.flatnonzero(other.table.cells.plain[: other.count, 0])
        added, targets, clocks = (
            other.cells(names, used if len(used) < other.count or len(table.clocks) else slice(None)),
            targets[used],
            NO_INTS,
        )
        if self.schema.spec.order_matters and table.cells.plain[targets, 0].any():
            self.schema.spec.check_mergeable()
        if len(table.clocks) and len(used):
            theirs = other.table.clocks[used]
            clocks = np.maximum(table.clocks[targets], theirs)
            age_cells(added, names, np.arange(len(used)), (clocks - theirs) / self.schema.method.half_life)
        if len(used):
            self._add(added, targets, clocks, undo)

    def export(self) -> Saved:
        table, used = self.table, slice(self.count)
        arrays = {"cells": table.cells.plain, "squared": table.cells.squared, "clock": table.clocks}
        return {"names": list(table.layout.names)} | {
            name: array[used].copy() for name, array in arrays.items()
        }

    def restore(self, saved: Saved, count: int, ledger: Ledger) -> None:
        names, spec, clocks = tuple(saved["names"]), self.schema.spec, saved["clock"]
        fading = count * bool(spec.half_life)
        cells = checked_cells(saved["cells"], count, names), checked_cells(saved["squared"], fading, names)
        if (
            clocks.shape != (fading,)
            or clocks.dtype != np.int64
            or ((clocks < NEVER) | (clocks > FARTHEST)).any()
        ):
            raise StateError("the groups' clocks are not valid")
        self.schema, self.count = Schema.of_names(spec, names, ledger), count
        loaded = StateTable(spec, Layout(names), 0)
        loaded.cells, loaded.clocks = Cells(*cells), clocks.copy()
        if self.schema.layout.names != names:
            loaded = StateTable(spec, self.schema.layout, count).fill(loaded, slice(None))
        loaded.layout = self.schema.layout
        self.table, self._has_rows = loaded, bool(cells[0][:, 0].any())


def no_pooled_fit() -> StreamolsError:
    return StreamolsError("each group's window or decay has a clock of its own, so they have no pooled fit")
