"""The groups of an `OLS`, as the rows of one array."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ...compiler.grids import new_matrices
from ...errors import StateError
from ...inputs.rows import Layout, Packer, never
from ...inputs.tables import Table
from ...inputs.values import Name
from ...kernels.factor import FACTOR_MATRICES
from ...kernels.groups import add_to_group, predict_by_group, predict_in_group
from ...solve import Solution
from ...states.packed import Packed, packed_places
from ...states.state import NO_GAPS, Gaps, State
from ..ols import OLS
from .cells import cell_count, fit_cells, merge_into, select_cells, sum_by_code, sum_cells
from .store import Store, Undo, predict_each


class Cells:
    """The states of one layout. New features or more room make a new one, so the kernels can stay bound."""

    def __init__(self, layout: Layout, rows: np.ndarray, total: State, pack: Packer = never) -> None:
        self.layout, self.rows, self.pack = layout, rows, pack
        self.total = new_matrices(len(layout.names) + 2)  # of all the groups
        self.total[:] = total.select(layout.names).matrix
        self.predictor: Callable[[int, bytes], float] | None = None

    @cached_property
    def add(self) -> Callable[[int, bytes], None]:
        names = self.layout.names
        return add_to_group.bound(
            self.rows, self.total, new_matrices(len(names) + 2, 2), packed_places(self.layout, names)
        )

    def pooled(self, gaps: Gaps) -> State:
        return State(self.layout.names, self.total.copy(), gaps)


class ArrayStore(Store):
    template: OLS

    def __init__(self, template: OLS) -> None:
        super().__init__(template)
        self.cells = Cells(Layout(()), np.zeros((0, cell_count(()))), State.empty())

    @property
    def layout(self) -> Layout:
        return self.cells.layout

    def pooled(self) -> State:
        return self.cells.pooled(self.gaps)

    def selected(self, names: tuple[Name, ...], codes: Any = slice(None)) -> np.ndarray:
        return select_cells(self.cells.rows[: len(self.keys)][codes], self.layout.names, names)

    def _make_room(self, layout: Layout) -> None:
        old, needed = self.cells, len(self.keys)
        if layout is old.layout and needed <= len(old.rows):
            return
        rows = np.zeros((max(needed + len(old.rows) // 8, len(old.rows)), cell_count(layout.names)))
        rows[: len(old.rows)] = select_cells(old.rows, old.layout.names, layout.names)
        self.cells = Cells(layout, rows, old.pooled(self.gaps), old.pack if layout is old.layout else never)

    def _prepare(self, layout: Layout, targets: np.ndarray, undo: Undo) -> None:
        """Get ready to change some groups and the total."""
        old = self.cells
        before = targets[targets < len(old.rows)]
        saved, saved_total = old.rows[before], old.total.copy()

        def restore() -> None:
            old.rows[before], old.total[:], self.cells = saved, saved_total, old

        undo.callback(restore)
        self._make_room(layout)

    def _merge(
        self, layout: Layout, targets: np.ndarray, added: np.ndarray, total: State, undo: Undo
    ) -> None:
        self._prepare(layout, targets, undo)
        merge_into(self.cells.rows, layout.names, targets, added)
        self.cells.total[:] = (self.pooled() + total).select(layout.names).matrix

    def learn_quickly(self, code: int, x: Mapping[Name, Any], y: Any, w: Any, t: Any) -> bool:
        cells = self.cells
        if t is not None or (row := cells.pack(x, y, w)) is None:
            return False
        cells.add(code, row)
        return True

    def learn_row(self, code: int, x: Mapping[Name, Any], y: Any, w: Any, t: Any, undo: Undo) -> None:
        self.template._time(t)
        values, y_value, weight, absent = self.template._intake.row(x, y, w)
        if absent:
            self.note_dropped(Gaps.of_row(absent), {code: 1}, undo)
        filled = self.gaps.filled
        layout = self.layout if absent or not weight else self.layout_with(tuple(values), undo)
        self._prepare(layout, np.array([code]), undo)
        if weight and not absent:
            if self.gaps.filled != filled:
                self.cells.pack = never
            self.template._intake.equip(self.cells, self.gaps.filled)
            self.cells.add(code, layout.pack(values, y_value, weight))

    def learn_rows(self, packed: Packed, codes: np.ndarray, targets: np.ndarray, undo: Undo) -> None:
        added, owners = sum_by_code(packed, codes, len(targets))
        few = len(added) < len(packed) / 50  # then merging them is quicker than summing the rows again
        total = sum_cells(packed.layout.names, added) if few else State.of(packed.batch())
        self._merge(packed.layout, targets[owners], added, total, undo)

    def absorb(self, other: ArrayStore, targets: np.ndarray, undo: Undo) -> None:
        layout = self.layout_with(other.layout.names, undo) if other.weight else self.layout
        self._merge(layout, targets, other.selected(layout.names), other.pooled(), undo)

    @property
    def weight(self) -> float:
        return float(self.cells.total[0, 0, 0])

    def model(self, code: int) -> OLS:
        dropped = self.dropped.get(code, 0)
        state = State.of_cells(
            self.layout.names, self.cells.rows[code], Gaps(dropped, filled=self.gaps.filled)
        )
        return self._model_of(state)

    def _model_of(self, state: State) -> OLS:
        model = self.template._blank()
        model._start(state)
        return model

    def pooled_model(self) -> OLS:
        return self._model_of(self.pooled())

    def _pooled_solution(self) -> Solution:
        return self.pooled_model()._solution()

    def predict_row(self, code: int, x: Mapping[Name, Any]) -> float:
        cells, template = self.cells, self.template
        if not template._intake.design.direct:  # the levels that the group has decide its columns
            return (
                self.model(code) if code >= 0 and cells.rows[code, 0] else self.pooled_model()
            ).predict_one(x)
        query = cells.pack(x, 0.0, 1.0) or template._query(x, cells, self.gaps)
        if query is None:
            return math.nan
        if cells.predictor is None:
            self._pooled_solution()  # raises if a column underflows
            names, total = tuple(template._intake.design.fitted(cells.layout.names)), self.pooled()
            columns = total.columns(names)
            work = new_matrices(total.size), new_matrices(len(columns), 1 + FACTOR_MATRICES)
            places, rule = packed_places(cells.layout, names), template._method.rule
            cells.predictor = predict_in_group.bound(cells.rows, cells.total, *work, columns, places, rule)
        return cells.predictor(code, query)

    def predict_rows(self, table: Table, codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        solution, intake = self._pooled_solution(), self.template._intake
        batch = intake.query_batch(table, solution.known)
        predictions = solution.predict(batch)
        found = np.flatnonzero(targets >= 0)
        found = found[self.cells.rows[targets[found], 0] > 0]
        if not intake.design.direct:
            predict_each(predictions, table, codes, {i: self.model(targets[i]) for i in found.tolist()})
            return predictions
        names, local = solution.state.names, np.full(len(targets), -1)
        exact = fit_cells(
            self.selected(names, targets[found]), len(names) + 2, solution.method, False, True
        ).exact
        local[found] = np.arange(len(found))
        for start in range(0, batch.length, batch.step):
            stop = min(start + batch.step, batch.length)
            features = batch.features(names, start, stop)
            predict_by_group(predictions[start:stop], features, local[codes[start:stop]], exact)
        return predictions

    def nobs(self) -> float:
        return self.pooled().nobs(self.template.weighting)

    def known(self) -> tuple[Name, ...]:
        return self.template._intake.design.held(self.pooled())

    def fits(self, labels: Mapping[Name, Name]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        frequency = self.template.weighting == "frequency"
        return fit_cells(self.selected(tuple(labels)), len(labels) + 2, self.template._method, frequency)[:3]

    def export_groups(self) -> dict[str, Any]:
        return {
            "total": self.cells.pooled(NO_GAPS).export(),
            "cells": self.selected(self.layout.names).copy(),
        }

    def restore_groups(self, saved: dict[str, Any]) -> None:
        total, rows = State.restore(saved["total"]), saved["cells"]
        self.template._intake.admit(total.names)
        if (
            rows.shape != (len(self.keys), cell_count(total.names))
            or not np.isfinite(rows).all()
            or (rows[:, 0] < 0).any()
        ):
            raise StateError("the groups' numbers do not match their keys and names")
        self.cells = Cells(Layout(total.names), np.require(rows, np.float64, ["C", "W"]), total)
