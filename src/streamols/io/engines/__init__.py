"""Dask and Spark: a result for each partition, then a tree of merges.

This file has what an engine asks of its work, and picks the engine. Each engine imports its own library.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ...data.values import Data
from ...errors import StreamolsError, required
from ..source import Columns, SourceBatch

if TYPE_CHECKING:
    from .dask_frames import DaskFrame
    from .spark import SparkFrame

TIES = "streamols_ties"  # a column that orders the rows of one key and time


class Predictor(Protocol):
    def predict_many(self, X: Data) -> Data: ...


class KeyedJob(Protocol):
    """Its tables are pyarrow's. They start with the keys, and end with the column STATE."""

    columns: Columns
    keys: list[str]
    numbers: dict[str, str]  # the columns of results, with their numpy types

    def states(self, batches: Iterable[SourceBatch]) -> Data:
        """A partition's table of states."""

    def results(self, tables: Iterable[Data]) -> Data:
        """The results and the states of some keys, from all their states."""


class PathJob(Protocol):
    """A fleet's path, in shards that each have some of the keys. Its frames are of any library."""

    columns: Columns
    keys: list[str]
    time: str | None
    kept: list[str]  # the columns that go to the output
    fields: dict[str, Data]  # the path's columns, with their polars types
    shards: int
    settings: dict[str, object]  # those besides the model's that a stream must keep

    def shard_of_rows(self, frame: Data) -> np.ndarray: ...

    def rows_by_shard(self, frame: Data) -> list[np.ndarray]: ...

    def fleet(self, state: bytes) -> Data:
        """A shard's model."""

    def learn(self, fleet: Data, frame: Data, ties: np.ndarray) -> tuple[Data, Data]:
        """Teach a shard its rows, in order of time and then of `ties`. Gives them in that order, and their path."""


def _library(data: object) -> str | None:
    libraries = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((library for library in libraries if library in ("dask", "pyspark")), None)


def is_distributed(data: object) -> bool:
    return _library(data) is not None


def is_array(data: object) -> bool:
    return _library(data) == "dask" and hasattr(type(data), "map_blocks")


def frame_engine(data: Data) -> "DaskFrame | SparkFrame":
    if _library(data) == "pyspark" and hasattr(type(data), "mapInArrow"):
        required("spark", "pandas", "pyarrow")
        from .spark import SparkFrame

        return SparkFrame(data)
    if _library(data) == "dask" and hasattr(type(data), "map_partitions") and getattr(data, "ndim", 0) == 2:
        from .dask_frames import DaskFrame

        return DaskFrame(data)
    kind = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
    raise StreamolsError(f"give a Dask DataFrame, a Dask array or a pyspark.sql DataFrame, not a {kind}")
