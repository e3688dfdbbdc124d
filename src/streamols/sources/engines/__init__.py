"""Dask and Spark: a result for each partition, then a tree of merges."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...errors import StreamolsError
from ...extras import required
from ...inputs.values import Data
from ...models.grouped import Grouped
from ..preparation import Request, prepare
from ..regressors import Regression, checked_regression, input_columns, regressor_of
from ..row_filter import Where
from ..scan import Engine
from .by_key import ByKey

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


def fit_groups(
    frame: Data,
    target: str | None = None,
    *,
    model: Grouped,
    formula: str | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
    time: str | None = None,
    missing: str | None = None,
    where: str | None = None,
) -> Data:
    """A lazy Dask or Spark frame with a row for each key: that of `Grouped.results`, and its "state".

    Only states are shuffled, and nothing comes to the driver. `model` gives the keys and the settings, and learns
    nothing. The other arguments are those of `fit`.
    """
    if not isinstance(model, Grouped) or not model.is_blank:
        raise StreamolsError(
            "model must be a Grouped that has learned nothing, such as Grouped(OLS(), by='user')"
        )
    if not is_distributed(frame) or _is_array(frame):
        raise StreamolsError(
            "fit_groups takes a Dask or Spark frame; for any other source, use fit(...).results()"
        )
    model.check_mergeable()
    engine = _frame_engine(frame)
    learning = prepare(engine, model, Request(target, formula, features, exclude, weights, time, missing))
    condition = None if where is None else Where(where)
    return engine.by_key(ByKey.of(learning, condition, engine.schema(learning.inputs)))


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
