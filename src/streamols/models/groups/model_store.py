"""Groups that each need a model of their own: windows, decay and fourth moments."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from ...errors import StateError, StreamolsError
from ...inputs.tables import Table
from ...inputs.times import Times
from ...inputs.values import Name
from ...solve import Solution
from ...states.packed import Packed
from ...states.state import Gaps
from ..ols import OLS
from ..paths import PathModel
from .cells import cell_count
from .store import Store, Undo, predict_each, rows_by_code


class ModelStore(Store):
    def __init__(self, template: PathModel) -> None:
        super().__init__(template)
        self.models: list[Any] = []

    def _make_room(self, undo: Undo) -> None:
        undo.callback(self.models.__delitem__, slice(len(self.models), None))
        self.models += [self.template._blank() for _ in range(len(self.keys) - len(self.models))]

    def learn_quickly(self, code: int, x: Mapping[Name, Any], y: Any, w: Any, t: Any) -> bool:
        if self.template.timed:
            self.models[code].learn_one(x, y, w, t)
        else:
            self.template._time(t)  # refuses a time
            self.models[code].learn_one(x, y, w)
        return True

    def learn_row(self, code: int, x: Mapping[Name, Any], y: Any, w: Any, t: Any, undo: Undo) -> None:
        self._make_room(undo)
        self.learn_quickly(code, x, y, w, t)

    def learn_rows(self, packed: Packed, codes: np.ndarray, targets: np.ndarray, undo: Undo) -> None:
        self._make_room(undo)
        for target, rows in zip(targets.tolist(), rows_by_code(codes, len(targets)), strict=False):
            if len(rows):
                own, model = packed[rows], self.models[target]
                undo.callback(model._way_back(own))
                model._learn_batch(own.batch(), None if own.times is None else Times(own.times, own.zone))

    def absorb(self, other: ModelStore, targets: np.ndarray, undo: Undo) -> None:
        self._make_room(undo)
        for target, model in zip(targets.tolist(), other.models, strict=True):
            undo.callback(self.models.__setitem__, target, self.models[target])
            self.models[target] = self.models[target] + model

    def model(self, code: int) -> Any:
        model = self.models[code].clone(include_attributes=True)
        model._note(Gaps(self.dropped.get(code, 0)))
        return model

    def all_gaps(self) -> Gaps:
        return sum((model._state().gaps for model in self.models), self.gaps)

    def selected(self, names: tuple[Name, ...]) -> np.ndarray:
        return np.array([m._state().select(names).cells for m in self.models]).reshape(-1, cell_count(names))

    def pooled_model(self) -> Any:
        if not isinstance(self.template, OLS):
            raise StreamolsError(
                "each group's window or decay has a clock of its own, so they have no pooled fit"
            )
        pooled = reduce(iadd, self.models, self.template._blank())
        pooled._note(self.gaps)
        return pooled

    def _model_for(self, code: int) -> Any:
        if code >= 0 and (not isinstance(self.template, OLS) or self.models[code]._state().weight):
            return self.models[code]
        return self.pooled_model() if isinstance(self.template, OLS) else self.template

    def predict_row(self, code: int, x: Mapping[Name, Any]) -> float:
        return float(self._model_for(code).predict_one(x))

    def predict_rows(self, table: Table, codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        fallback: Any = self._model_for(-1) if (targets < 0).any() else None
        models = {
            i: self._model_for(code) if code >= 0 else fallback for i, code in enumerate(targets.tolist())
        }
        known = frozenset().union(*(model._solution().known for model in models.values()))
        batch = self.template._intake.query_batch(table, known)
        predictions = self.template._solution().predict(batch)  # zeros, after a check of the values
        predict_each(predictions, table, codes, models)
        return predictions

    def nobs(self) -> float:
        return sum(model.nobs for model in self.models)

    def known(self) -> tuple[Name, ...]:
        return tuple(
            {name: None for model in self.models for name in model._intake.design.held(model._state())}
        )

    def fits(self, labels: Mapping[Name, Name]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shape = len(self.models), len(labels) + self.template._method.intercept
        params, bse, figures = np.empty(shape), np.empty(shape), np.empty((len(self.models), 2))
        for code, model in enumerate(self.models):
            result = model._result(Solution(model._state(), model._method, labels))
            params[code], bse[code] = list(result.params.values()), list(result.bse.values())
            figures[code] = result.sigma2, result.nobs
        return params, bse, figures

    def export_groups(self) -> dict[str, Any]:
        return {"models": [model._export() for model in self.models]}

    def restore_groups(self, saved: dict[str, Any]) -> None:
        if len(saved["models"]) != len(self.keys):
            raise StateError("the groups' models do not match their keys")
        for learned in saved["models"]:
            self.models.append(self.template._blank())
            self.models[-1]._restore(learned)
