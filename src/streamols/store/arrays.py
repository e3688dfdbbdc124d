"""The learner of groups that each have a plain or a decayed state, as the rows of one array."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..compiler.grids import new_lane_matrices, new_matrices
from ..compiler.jit import LANES
from ..core.decay_kernels import NEVER, decay_by_key
from ..core.group_kernels import add_to_each, add_to_fading_group, add_to_group, predict_in_group
from ..core.groups import StateRows, age_cells, merge_into, select_cells, sum_by_code, sum_cells
from ..core.lanes import ROWS
from ..core.state import State, cell_count, state_of
from ..core.update import rows_place
from ..data.batch import NO_INTS, Batch
from ..data.key_index import KeyIndex
from ..data.keys import Key
from ..data.packed import Packed, packed_places
from ..data.times import FARTHEST
from ..threads import refuse_past_memory
from .buffers import Reader
from .group_sums import fold_cells, group_states, repays_dealing, repays_scatter
from .schema import Schema
from .table import Codes, Column, Names, Owners, StateTable
from .walks import walk_from_states

_TICK_ROWS = 2 * LANES  # fewer rows do not repay a kernel of their own

CELLS = Column("cells", 0.0, is_valid=lambda cells: cells[:, 0] >= 0, width=cell_count, select=select_cells)
SQUARED = replace(CELLS, name="squared")  # the state whose weights have the square of the decay
ROW_CLOCK = Column("clock", is_valid=lambda clocks: (clocks >= NEVER) & (clocks <= FARTHEST))
TIME_CLOCK = replace(ROW_CLOCK, blank=NEVER)


class ArrayTable(StateTable):
    _derived = *StateTable._derived, "_add_row", "_reader", "_total"

    def __init__(self, schema: Schema, keys: KeyIndex | None = None) -> None:
        super().__init__(schema, keys)
        self._half_life = schema.method.half_life
        self._clock = TIME_CLOCK if schema.spec.counts_time else ROW_CLOCK
        self.sums = (CELLS, SQUARED, self._clock) if self._half_life else (CELLS,)

    def _admit(self, capacity: int, schema: Schema) -> None:
        features = len(schema.layout.names)
        needed = capacity * 8 * cell_count(features) * (2 if self._half_life else 1)
        refuse_past_memory(needed, f"{capacity:,} groups of {features:,} columns")

    @property
    def _cells(self) -> StateRows:
        return StateRows(self[CELLS], self[SQUARED] if self._half_life else self[CELLS][:0])

    def clocks(self, codes: np.ndarray) -> np.ndarray:
        return self[self._clock][codes] if self._half_life else NO_INTS

    @cached_property
    def _total(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix of the state that stands in; and 0 if it is stale, 1 if kept up to date, or 2 for one use."""
        return new_matrices(self.schema.layout.width), np.zeros(1, np.int64)

    def _add_to_total(self, added: Callable[[], State]) -> None:
        total, is_kept = self._total
        if is_kept[0]:
            total[:] = (State(self.names, total) + added()).select(self.names).matrix

    def stand_in(self) -> State:
        if not self.schema.spec.keeps_total:
            return super().stand_in()
        return State(self.names, self._kept_total().copy())

    def _kept_total(self, code: int = -1) -> np.ndarray:
        total, is_kept = self._total
        if not is_kept[0]:
            total[:] = sum_cells(self.names, self[CELLS][self._standing_in()]).matrix
            is_kept[0] = 1 if self.schema.spec.keeps_total else 2
        return total

    def clear(self, codes: Codes, columns: Collection[Column] | None = None) -> None:
        super().clear(codes, columns)
        if columns is None or CELLS in columns:
            self._total[1][0] = False

    @cached_property
    def _add_row(self) -> Callable[[int, bytes], None]:
        layout = self.schema.layout
        work = new_matrices(layout.width, ROWS + 1), packed_places(layout, layout.names)
        if self._half_life:
            return add_to_fading_group.bound(*work, *self._cells, self[self._clock], self._half_life)
        return add_to_group.bound(*work, self[CELLS], self._total[0])

    def append(self, code: int, row: bytes, levels: Sequence[Key] = ()) -> None:
        self.has_rows = True
        self._add_row(code, row)

    def learn(self, batch: Batch, owners: Owners) -> None:
        """A batch with many rows for each key is summed where it lies. Any other is packed and sorted."""
        targets, spec = owners.targets, self.schema.spec
        deals = repays_dealing(batch, len(targets)) and not self._half_life
        if not (deals or repays_scatter(batch, len(targets))):
            return super().learn(batch, owners)
        joined, codes = self.schema_for(batch.names, batch.ledger), owners.all_codes(batch.length)
        if deals:
            cells, dropped = fold_cells(batch, codes, len(targets))
            added, clocks = StateRows(cells, cells[:0]), NO_INTS
        else:
            batch = batch if spec.counts_time else replace(batch, times=NO_INTS)
            clocks = self.clocks(targets)
            added, clocks, dropped = group_states(batch, codes, len(targets), clocks, self._half_life)
        used = np.flatnonzero(added.plain[:, rows_place(len(batch.names) + 2)])
        self.set_schema((joined if len(used) else self.schema).noted(dropped))
        added = (added if len(used) == len(targets) else added.chosen(used)).select(batch.names, self.names)
        return self._add(added, targets[used], clocks[used] if len(clocks) else clocks)

    def learn_packed(self, packed: Packed, owners: Owners) -> None:
        targets, codes = owners.targets, owners.all_codes(len(packed))
        if _TICK_ROWS <= len(codes) <= len(targets) and (codes[1:] > codes[:-1]).all():
            return self._tick(packed, targets[codes])
        if not self._half_life:
            added, places = sum_by_code(packed, codes, len(targets))
            return self._add(added, targets[places], NO_INTS)
        clocks, decays = self.clocks(targets), np.zeros(len(packed) + LANES)
        times = packed.times if self.schema.spec.counts_time else NO_INTS
        decay_by_key(decays, clocks, codes, times, self._half_life)
        added, places = sum_by_code(packed, codes, len(targets), decays)
        return self._add(added, targets[places], clocks[places])

    def _tick(self, packed: Packed, targets: np.ndarray) -> None:
        """Learn rows that are each of a different group, which leaves nothing to sum."""
        steps, self.has_rows = np.empty((0, 2)), True
        self.note_size(np.abs(packed.rows).max() ** 2)
        if self._half_life:
            clocks = self.clocks(targets)
            elapsed = packed.times - clocks if self.schema.spec.counts_time else np.ones_like(clocks)
            self[self._clock][targets] = clocks + np.maximum(elapsed, 0)
            steps = np.maximum(np.column_stack([elapsed, -elapsed]), 0) / self._half_life
        memory = new_lane_matrices(len(self.names) + 2, ROWS + 1)[0]
        places = packed_places(packed.layout, self.names)
        add_to_each(*self._cells, memory, packed.rows, places, targets.astype(np.float64), steps)
        self._add_to_total(lambda: state_of(packed.batch())[0])

    def _add(self, added: StateRows, targets: np.ndarray, clocks: np.ndarray) -> None:
        """Merge states into their targets. A repeated target's are adjacent, and under decay as of one new clock."""
        if not len(targets):
            return
        names, self.has_rows = self.names, True
        means = added.plain[:, 2 : 2 * len(names) + 2 : 2]
        self.note_size(max(added.plain.max(), np.abs(means).max(initial=0.0) ** 2))
        if self._half_life:
            firsts = np.flatnonzero(np.append(True, targets[1:] != targets[:-1]))
            elapsed = clocks[firsts] - self.clocks(targets[firsts])
            age_cells(self._cells, names, targets[firsts], elapsed / self._half_life)
            self[self._clock][targets] = clocks
            merge_into(self[SQUARED], names, targets, added.squared)
        merge_into(self[CELLS], names, targets, added.plain)
        self._add_to_total(lambda: sum_cells(names, added.plain))

    def _merge_sums(self, other: ArrayTable, targets: np.ndarray) -> None:
        if not other.has_rows:
            return None
        if not self._half_life:
            return self._add(other.cells(self.names, slice(None)), targets, NO_INTS)
        used = np.flatnonzero(other.holds_rows(slice(None)))
        used = used[np.argsort(targets[used], kind="stable")]
        added, theirs, latest = other.cells(self.names, used), other.clocks(used), self[self._clock].copy()
        np.maximum.at(latest, targets := targets[used], theirs)
        age_cells(added, self.names, np.arange(len(used)), (latest[targets] - theirs) / self._half_life)
        return self._add(added, targets, latest[targets])

    def put(self, codes: np.ndarray, cells: np.ndarray) -> None:
        self[CELLS][codes], self._total[1][0] = cells, False

    walk = walk_from_states

    def holds_rows(self, codes: Codes) -> np.ndarray:
        return self[CELLS][: self.count, 0][codes] > 0

    def cells(self, names: Names, codes: Codes) -> StateRows:
        return self._cells.chosen(slice(self.count)).chosen(codes).select(self.names, names)

    def state(self, code: int) -> State:
        clock = int(self[self._clock][code]) if self._half_life else 0
        return self._state_of(self._cells.chosen(slice(code, code + 1)), clock)

    @cached_property
    def _reader(self) -> Reader | None:
        if self.schema.has_levels:  # each group's levels decide its columns
            return None
        reader = Reader(self.schema)
        fixed = *reader.arguments, reader.columns, new_matrices(self.schema.layout.width)
        reader.kernel = predict_in_group.bound(*fixed, *self._cells, *self._total)
        reader.prepare = self._kept_total
        return reader

    def reader(self, code: int, for_reading: bool = False) -> Reader | None:
        return self._reader
