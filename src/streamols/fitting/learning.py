"""A model as the consumer of a scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from ..errors import DataError
from ..formulas.formula import Formula
from ..inputs.keys import missing_rows
from ..inputs.ledger import Ledger
from ..inputs.tables import Table
from ..inputs.values import Data, missing_value
from ..models.model import from_bytes, note_dropped
from ..provenance import Notes
from ..sources.roles import target_roles
from ..sources.source import Columns, Role, SourceBatch
from .fold_dealing import FOLD, folds_of
from .regressors import AnyRegressor, regressor_of

Outcome = TypeVar("Outcome")


@dataclass
class Learning:
    """X is the columns `inputs`, and y is the column `target` or else the left side of `formula`.

    The position is kept in the model's notes, so that one atomic write of the model is a checkpoint.
    """

    model: AnyRegressor
    inputs: Columns
    target: str
    formula: str | None = None
    weights: str | None = None
    time: str | None = None
    required: Sequence[str] = ()  # columns that a row must have, though the model does not read them
    folds: int = 0  # if the model's key is a fold that is dealt here

    @property
    def columns(self) -> dict[str, Role]:
        read = {name: role for name, role in self.inputs.items() if name != FOLD or not self.folds}
        read |= target_roles(self.target, self.formula, self.weights, self.time)
        return {**dict.fromkeys(self.required, "label"), **read}

    @property
    def position(self) -> Notes:
        return self.model.notes

    def take(self, batch: SourceBatch) -> None:
        frame, table = batch.frame, Table(batch.frame)
        if self.folds:
            frame = {name: table.column(name) for name in self.columns} | {
                FOLD: folds_of(table, self.columns, self.folds)
            }
        gaps = {
            name: rows for name in self.required if (rows := missing_rows(table.column(name), name)).any()
        }
        if not gaps:
            return self.call(self.model.learn_many, frame)
        if not self.model.spec.drop:
            raise missing_value(name := next(iter(gaps)), int(gaps[name].argmax()))
        kept = np.flatnonzero(~np.logical_or.reduce(list(gaps.values())))
        try:
            self.call(self.model.learn_many, Table(frame).take(kept).data)
        except DataError as error:
            raise DataError(
                error.problem, error.column, None if error.row is None else kept[error.row]
            ) from None
        return note_dropped(
            self.model, Ledger(table.length - len(kept), {n: int(r.sum()) for n, r in gaps.items()})
        )

    def call(self, learn: Callable[..., Outcome], frame: Data) -> Outcome:
        """Give a frame's X, y, w and t to one of the model's methods."""
        table, regressor = Table(frame), regressor_of(self.model)
        extras = {key: name for key, name in (("w", self.weights), ("t", self.time)) if name is not None}
        is_declared = regressor.features is not None or regressor.terms is not None
        X = frame if is_declared else {name: table.column(name) for name in self.inputs}
        try:
            return learn(X, self.response(table), **{key: table.column(name) for key, name in extras.items()})
        except DataError as error:
            if error.column in extras and error.column not in self.columns:
                raise DataError(error.problem, extras[str(error.column)], error.row) from None
            raise

    def response(self, table: Table) -> Data:
        return table.column(self.target) if self.formula is None else Formula(self.formula).response(table)

    def blank(self) -> Self:
        return replace(self, model=self.model.clone())

    def to_bytes(self) -> bytes:
        return self.model.to_bytes()

    def add(self, result: bytes) -> None:
        self.model += from_bytes(result)
