"""Dask and Spark: a state for each partition, then a tree of merges."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ...errors import StreamolsError
from ...extras import required
from ...models.model import from_bytes
from ..plan import Plan
from ..prepare import prepare
from ..regressors import Regression, check_regressor, input_columns, regressor_of


class Engine(Protocol):
    def describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        """As a `RowSource` does, from the schema alone."""

    def state(self, plan: Plan, blank: Any) -> bytes:
        """Run the job: the saved form of a model like `blank` that has learned every row."""

    def predict(self, model: Any, inputs: list[str], name: str) -> Any:
        """Predictions from the columns `inputs`, not yet computed."""


def _library(data: Any) -> str | None:
    libraries = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((library for library in libraries if library in ("dask", "pyspark")), None)


def is_distributed(data: Any) -> bool:
    return _library(data) is not None


def _is_array(data: Any) -> bool:
    return _library(data) == "dask" and hasattr(type(data), "map_blocks")


def _frame_engine(data: Any) -> Engine:
    if _library(data) == "pyspark" and hasattr(type(data), "mapInArrow"):
        required("spark", "pandas", "pyarrow")
        from .spark import SparkFrame

        return SparkFrame(data)
    if _library(data) == "dask" and hasattr(type(data), "map_partitions") and getattr(data, "ndim", 0) == 2:
        from .dask_frames import DaskFrame

        return DaskFrame(data)
    kind = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
    raise StreamolsError(f"give a Dask DataFrame, a Dask array or a pyspark.sql DataFrame, not a {kind}")


def fit_distributed(source: Any, model: Regression, request: dict[str, Any]) -> Any:
    """A model like `model` of the source's rows alone. `request` holds the keywords of `prepare`."""
    model.check_mergeable()
    engine: Engine
    if _is_array(source):
        from .dask_arrays import DaskArrays

        engine, request = DaskArrays.for_fit(source, regressor_of(model), request)
    elif any(map(is_distributed, request.values())):
        raise StreamolsError("with a frame, the target and the weights are named, as in fit(frame, 'y')")
    else:
        engine = _frame_engine(source)
    plan, working = prepare(engine.describe, model, **request)
    return from_bytes(engine.state(plan, working.clone()))


def predict(model: Any, data: Any, name: str = "prediction") -> Any:
    """Predictions on Dask or Spark from the model as it is now. Nothing is computed until you ask for it.

    A Dask DataFrame gives a Series called `name`, a Dask array gives an array, and a Spark DataFrame gives
    itself with the further column `name`. Data in memory go straight to `model.predict_many`.
    """
    check_regressor(model)
    if not is_distributed(data):
        return model.predict_many(data)
    inputs = list(input_columns(model))
    engine: Engine
    if _is_array(data):
        from .dask_arrays import DaskArrays

        engine = DaskArrays(data, inputs)
    else:
        engine = _frame_engine(data)
    engine.describe(inputs)
    return engine.predict(model.clone(include_attributes=True), inputs, name)
