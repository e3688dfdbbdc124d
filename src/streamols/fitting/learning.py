"""A model as the consumer of a scan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from ..errors import DataError
from ..formulas.formula import Formula
from ..inputs.tables import Table
from ..inputs.values import Data
from ..models.model import from_bytes
from ..provenance import Notes
from ..sources.source import Columns, Role, SourceBatch
from .regressors import Regression, regressor_of

Outcome = TypeVar("Outcome")


@dataclass
class Learning:
    """X is the columns `inputs`, and y is the column `target` or else the left side of `formula`.

    The position is kept in the model's notes, so that one atomic write of the model is a checkpoint.
    """

    model: Regression
    inputs: Columns
    target: str
    formula: str | None = None
    weights: str | None = None
    time: str | None = None

    @property
    def columns(self) -> dict[str, Role]:
        formula = None if self.formula is None else Formula(self.formula)
        targets, texts = (formula.target_columns, formula.target_texts) if formula else ((self.target,), ())
        roles: list[tuple[Data, Role]] = [(name, "label" if name in texts else "number") for name in targets]
        roles += (self.weights, "weight"), (self.time, "time")
        return {**self.inputs, **{name: role for name, role in roles if name is not None}}

    @property
    def position(self) -> Notes:
        return self.model.notes

    def take(self, batch: SourceBatch) -> None:
        self.call(self.model.learn_many, batch.frame)  # type: ignore[union-attr, unused-ignore]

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
