"""Dask DataFrames."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd
from dask.dataframe.utils import make_meta

from ...errors import StreamolsError
from ...threads import one_thread
from ..batch import SourceError
from ..contents import description
from ..names import require
from ..plan import Plan
from .dask_tree import boxed, shared, tree_total
from .shards import state_of

_ORIGIN = "the Dask frame"


class DaskFrame:
    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        require(names, self._frame.columns, _ORIGIN)
        if len(repeated := self._frame.columns[self._frame.columns.duplicated()]):
            raise StreamolsError(f"{_ORIGIN} has more than one column called {repeated[0]!r}")
        schema = nw.from_native(make_meta(self._frame), eager_only=True).schema
        return {name: description(dtype) for name, dtype in schema.items()}

    def state(self, plan: Plan, blank: Any) -> bytes:
        # Dask pushes the choice of columns into the reader, and fuses the reading with this step.
        states = self._frame[list(plan.columns)].map_partitions(
            partial(_learn_partition, plan, blank), meta=(None, object), enforce_metadata=False
        )
        return tree_total(states.to_delayed())

    def predict(self, model: Any, inputs: list[str], name: str) -> Any:
        return self._frame[inputs].map_partitions(_predict_partition, shared(model), name, meta=(name, float))


def _learn_partition(plan: Plan, blank: Any, frame: pd.DataFrame) -> pd.Series:
    try:
        with one_thread():
            return pd.Series(boxed(state_of(plan, blank, [(frame, len(frame))], _ORIGIN)), dtype=object)
    except SourceError as error:
        if error.row is None:
            raise
        # Dask's optimiser joins partitions, so a place within one would mean nothing to the user.
        origin = f"{_ORIGIN}, index {frame.index[error.row]}"
        raise SourceError(error.problem, error.column, None, origin) from None


def _predict_partition(frame: pd.DataFrame, model: Any, name: str) -> pd.Series:
    with one_thread():
        return pd.Series(model.predict_many(frame) if len(frame) else [], frame.index, float, name)
