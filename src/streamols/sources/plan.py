"""The columns that a fit reads, and how a frame of them is learned."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import DataError
from ..formulas.formula import Formula
from ..inputs.tables import Table
from .batch import Role
from .regressors import regressor_of


@dataclass(frozen=True)
class Plan:
    """`inputs` are the columns that the model takes as X; `columns` are all that must be read.

    y is the column `target`, or else the left side of `formula`.
    """

    inputs: Mapping[str, Role]
    target: str
    formula: str | None = None
    weights: str | None = None
    time: str | None = None

    @property
    def columns(self) -> dict[str, Role]:
        numbers = [self.target] if self.formula is None else Formula(self.formula).target_columns
        others: dict[Any, Role] = {self.weights: "number", **dict.fromkeys(numbers, "number")}
        others[self.time] = "time"
        return {**self.inputs, **{name: role for name, role in others.items() if name is not None}}

    def response(self, table: Table) -> Any:
        return table.column(self.target) if self.formula is None else Formula(self.formula).response(table)

    def learn(self, model: Any, frame: Any, path: Mapping[str, bool] | None = None) -> Any:
        """Learn a frame of any library that has `columns`. After an error the model is as it was.

        Given the options of `learn_path` as `path`, this returns the path.
        """
        table = Table(frame)
        extras = {key: name for key, name in (("w", self.weights), ("t", self.time)) if name is not None}
        is_declared = regressor_of(model).features is not None or regressor_of(model).terms is not None
        X = frame if is_declared else {name: table.column(name) for name in self.inputs}
        y, learn = (
            self.response(table),
            model.learn_many if path is None else partial(model.learn_path, **path),
        )
        try:
            return learn(X, y, **{key: table.column(name) for key, name in extras.items()})
        except DataError as error:
            if error.column in extras and error.column not in self.columns:
                raise DataError(error.problem, extras[str(error.column)], error.row) from None
            raise
