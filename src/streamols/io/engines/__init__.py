"""Dask and Spark: a result for each partition, then a tree of merges; or a shuffle by key.

This file picks the engine. Each engine imports its library, and fitting/distributed.py has the work that they run.
"""

from typing import TYPE_CHECKING

from ...data.values import Data
from ...errors import StreamolsError, required

if TYPE_CHECKING:
    from .dask import DaskFrame
    from .spark import SparkFrame

TIES = "streamols_ties"  # a column that orders the rows of one key and time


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
        from .dask import DaskFrame

        return DaskFrame(data)
    kind = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
    raise StreamolsError(f"give a Dask DataFrame, a Dask array or a pyspark.sql DataFrame, not a {kind}")
