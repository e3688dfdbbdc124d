"""A fit for each key that stays on the cluster: what the tasks do before the shuffle, and after it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from ..errors import StreamolsError
from ..inputs.outputs import STATE, named_columns
from ..inputs.values import Data
from ..models.grouped import Grouped
from ..sources.row_filter import Filtered, Where
from ..sources.scan import feed
from ..sources.source import NUMBERS, TIMES, Columns, ColumnTypes, SourceBatch
from .learning import Learning
from .regressors import keys_of


@dataclass(frozen=True)
class ByKey:
    """A `KeyedJob`."""

    learning: Learning
    where: Where | None
    numbers: dict[str, str]

    @staticmethod
    def of(learning: Learning, where: Where | None, schema: ColumnTypes) -> "ByKey":
        spec, names = learning.model.spec, learning.model.feature_names
        # A lazy frame cannot have a column for each level that a category may turn out to have.
        categories = {name for name, content in schema.items() if content not in (NUMBERS, TIMES)}
        names = [name for name in names if categories.isdisjoint((name, *str(name).split(":")))]
        names = spec.method.coefficient_names(names)
        figures = ["sigma2", *named_columns(names, params=(room := np.empty((0, len(names)))), bse=room)]
        numbers = {"nobs": "float64" if spec.method.frequency or spec.half_life else "int64"}
        numbers |= dict.fromkeys(figures, "float64")
        for name in {*numbers, STATE}.intersection(keys_of(learning.model)):
            raise StreamolsError(f"the key column {name!r} has the name of one of the results")
        return ByKey(learning, where, numbers)

    @property
    def keys(self) -> list[str]:
        return keys_of(self.learning.model)

    @property
    def columns(self) -> Columns:
        return (Filtered(self.learning, self.where) if self.where else self.learning).columns

    def states(self, batches: Iterable[SourceBatch]) -> Data:
        learning = self.learning.blank()
        for batch in batches:
            feed(Filtered(learning, self.where) if self.where else learning, batch)
        return cast(Grouped, learning.model).to_table("pyarrow")

    def results(self, tables: Iterable[Data]) -> Data:
        total = cast(Grouped, self.learning.model.clone())
        for table in tables:
            if len(table):
                total += Grouped.from_table(table)
        results, states = total.results("pyarrow"), total.to_table("pyarrow")
        for name, kind in self.numbers.items():
            if name not in results.column_names and total.nobs:
                raise StreamolsError(
                    f"{name.partition('.')[2]} turns out to be a category; write it within C()"
                )
            values = results[name] if name in results.column_names else [np.full(len(total), np.nan, kind)]
            states = states.add_column(states.num_columns - 1, name, values)
        return states
