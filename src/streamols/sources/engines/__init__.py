"""Dask and Spark: a result for each partition, then a tree of merges."""

from typing import TYPE_CHECKING

from ...errors import StreamolsError
from ...extras import required
from ...inputs.values import Data
from ..preparation import Request
from ..regressors import Regression, checked_regression, input_columns, regressor_of
from ..scan import Engine

if TYPE_CHECKING:
    from .dask_frames import DaskFrame
    from .spark import SparkFrame


def _library(data: object) -> str | None:
    libraries = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((library for library in libraries if library in ("dask", "pyspark")), None)


def is_distributed(data: object) -> bool:
    return _library(data) is not None


def _is_array(data: object) -> bool:
    return _library(data) == "dask" and hasattr(type(data), "map_blocks")


def _frame_engine(data: Data) -> "DaskFrame | SparkFrame":
    if _library(data) == "pyspark" and hasattr(type(data), "mapInArrow"):
        required("spark", "pandas", "pyarrow")
        from .spark import SparkFrame

        return SparkFrame(data)
    if _library(data) == "dask" and hasattr(type(data), "map_partitions") and getattr(data, "ndim", 0) == 2:
        from .dask_frames import DaskFrame

        return DaskFrame(data)
    kind = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
    raise StreamolsError(f"give a Dask DataFrame, a Dask array or a pyspark.sql DataFrame, not a {kind}")


def engine_for(data: Data, model: Regression, request: Request) -> tuple[Engine, Request]:
    """The engine, and the request with names in place of any arrays."""
    if _is_array(data):
        from .dask_arrays import DaskArrays

        return DaskArrays.for_fit(data, regressor_of(model), request)
    if any(map(is_distributed, vars(request).values())):
        raise StreamolsError("with a frame, the target and the weights are named, as in fit(frame, 'y')")
    return _frame_engine(data), request


def predict(model: Regression, data: Data, name: str = "prediction") -> Data:
    """Predictions on Dask or Spark from the model as it is now. Nothing is computed until you ask for it.

    A Dask DataFrame gives a Series called `name`, a Dask array gives an array, and a Spark DataFrame gives
    itself with the further column `name`. Data in memory go straight to `model.predict_many`.
    """
    checked_regression(model)
    if not is_distributed(data):
        return model.predict_many(data)
    inputs, model = list(input_columns(model)), model.clone(include_attributes=True)
    if _is_array(data):
        from .dask_arrays import DaskArrays

        return DaskArrays(data, inputs).predict(model, inputs)
    return _frame_engine(data).predict(model, inputs, name)
