"""Dask DataFrames."""

from collections.abc import Collection
from functools import partial

import pandas as pd
from dask.dataframe.utils import make_meta

from ...inputs.tables import Table
from ...inputs.values import Data
from ...threads import one_thread
from ..column_names import require
from ..in_memory import schema_of
from ..regressors import Regression
from ..scan import Engine, Summable, result_of
from ..source import Schema, SourceBatch
from .dask_tree import boxed, shared, tree_total

_ORIGIN = "the Dask frame"


class DaskFrame(Engine):
    can_be_read_again = True

    def __init__(self, frame: Data) -> None:
        require(frame.columns, frame.columns, _ORIGIN)
        self._frame = frame

    def schema(self, names: Collection[str], whole: bool = False) -> Schema:
        return schema_of(Table(make_meta(self._frame)), names, whole, _ORIGIN)

    def _with(self, names: Collection[str]) -> Data:
        require(names, self._frame.columns, _ORIGIN)
        return self._frame[list(names)]  # Dask pushes the choice of columns into the reader

    def total(self, blank: Summable) -> bytes:
        results = self._with(blank.columns).map_partitions(
            partial(_scan_partition, blank), meta=(None, object), enforce_metadata=False
        )
        return tree_total(blank, results.to_delayed())

    def predict(self, model: Regression, inputs: list[str], name: str) -> Data:
        return self._with(inputs).map_partitions(_predict_partition, shared(model), name, meta=(name, float))


def _scan_partition(blank: Summable, frame: pd.DataFrame) -> pd.Series:
    # Dask's optimiser joins partitions, so a place within one would mean nothing to the user.
    batch = SourceBatch(frame, _ORIGIN, frame.index, unit="index")
    with one_thread():
        return pd.Series(boxed(result_of(blank, [batch])), dtype=object)


def _predict_partition(frame: pd.DataFrame, model: Regression, name: str) -> pd.Series:
    with one_thread():
        return pd.Series(model.predict_many(frame) if len(frame) else [], frame.index, float, name)
