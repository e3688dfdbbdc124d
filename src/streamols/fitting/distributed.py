"""Models on Dask and Spark: the engine for a fit, fits by key, and predictions."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import StreamolsError
from ..inputs.design import declared_features
from ..inputs.values import Data
from ..models.grouped import Grouped
from ..models.regressor import Regressor
from ..sources.engines import frame_engine, is_array, is_distributed
from ..sources.row_filter import Where
from ..sources.scan import Engine
from .by_key import ByKey
from .preparation import Request, prepare
from .regressors import AnyRegressor, checked_regression, input_columns, regressor_of


def _array_engine(X: Data, regressor: Regressor, request: Request) -> tuple[Engine, Request]:
    from ..sources.engines.dask_arrays import DaskArrays

    if request.target is None or isinstance(request.target, str):
        raise StreamolsError("with a Dask array, the target is an array too, as in fit(X, y)")
    features: Data = declared_features(request.features)
    engine = DaskArrays(X, regressor.features if features is None else features)
    names: Data = {"target": regressor.target or "y", "weights": "w", "time": "t"}
    names = {keyword: name for keyword, name in names.items() if getattr(request, keyword) is not None}
    for keyword, name in names.items():
        engine.add_column(name, keyword, getattr(request, keyword))
    return engine, replace(request, features=features, **names)


def engine_for(data: Data, model: AnyRegressor, request: Request) -> tuple[Engine, Request]:
    """The engine, and the request with names in place of any arrays."""
    if is_array(data):
        return _array_engine(data, regressor_of(model), request)
    if any(map(is_distributed, vars(request).values())):
        raise StreamolsError("with a frame, the target and the weights are named, as in fit(frame, 'y')")
    return frame_engine(data), request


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
    if not is_distributed(frame) or is_array(frame):
        raise StreamolsError(
            "fit_groups takes a Dask or Spark frame; for any other source, use fit(...).results()"
        )
    model.check_mergeable()
    engine = frame_engine(frame)
    learning = prepare(engine, model, Request(target, formula, features, exclude, weights, time, missing))
    condition = None if where is None else Where(where)
    return engine.by_key(ByKey.of(learning, condition, engine.schema(learning.inputs)))


def predict(model: AnyRegressor, data: Data, name: str = "prediction") -> Data:
    """Predictions on Dask or Spark from the model as it is now. Nothing is computed until you ask for it.

    A Dask DataFrame gives a Series called `name`, a Dask array gives an array, and a Spark DataFrame gives
    itself with the further column `name`. Data in memory go straight to `model.predict_many`.
    """
    checked_regression(model)
    if not is_distributed(data):
        return model.predict_many(data)
    inputs, model = list(input_columns(model)), model.clone(include_attributes=True)
    if is_array(data):
        from ..sources.engines.dask_arrays import DaskArrays

        return DaskArrays(data, inputs).predict(model, inputs)
    return frame_engine(data).predict(model, inputs, name)
