"""Models on Dask and Spark: the engine for a fit, and the fits by key and predictions that stay on the cluster."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from ..data.design import declared_features
from ..data.tables import STATE, named_columns
from ..data.values import Data
from ..errors import StreamolsError
from ..io.engines import frame_engine, is_array, is_distributed
from ..io.opening import refuse_file_options
from ..io.row_filter import Filtered, Where
from ..io.source import NUMBERS, TIMES, ColumnTypes, Engine, ReadOptions, SourceBatch, Summable, feed
from ..models.grouped import Grouped
from .job import Job
from .learning import AnyRegressor, Learning, Request, checked_regression, input_columns, keys_of


def engine_for(
    data: Data, options: ReadOptions, model: AnyRegressor, request: Request
) -> tuple[Engine, Request] | None:
    """If `data` is a Dask array: its engine, and the request with names in place of the other arrays."""
    if not is_array(data):
        if any(map(is_distributed, request)):
            raise StreamolsError("with a frame, the target and the weights are named, as in fit(frame, 'y')")
        return None
    from ..io.engines.dask_arrays import DaskArrays

    refuse_file_options(options)
    if request.target is None or isinstance(request.target, str):
        raise StreamolsError("with a Dask array, the target is an array too, as in fit(X, y)")
    features: Data = declared_features(request.features)
    engine = DaskArrays(data, model.spec.features if features is None else features)
    names: Data = {"target": model.spec.target or "y", "weights": "w", "time": "t"}
    names = {keyword: name for keyword, name in names.items() if getattr(request, keyword) is not None}
    for keyword, name in names.items():
        engine.add_column(name, keyword, getattr(request, keyword))
    return engine, request._replace(features=features, **names)


class ByKey:
    """The `KeyedJob` of `fit_groups`: what the tasks do before the shuffle, and after it."""

    def __init__(self, learning: Learning, where: Where | None, schema: ColumnTypes) -> None:
        self._learning, self._where, spec = learning, where, learning.model.spec
        self.keys, self.columns = keys_of(learning.model), self._filtered(learning).columns
        # A lazy frame cannot have a column for each level that a category may turn out to have.
        categories = {name for name, content in schema.items() if content not in (NUMBERS, TIMES)}
        names = [n for n in learning.model.feature_names if categories.isdisjoint((n, *str(n).split(":")))]
        names = spec.method.coefficient_names(names)
        figures = ["sigma2", *named_columns(names, params=(room := np.empty((0, len(names)))), bse=room)]
        self.numbers = {"nobs": "float64" if spec.method.frequency or spec.half_life else "int64"}
        self.numbers |= dict.fromkeys(figures, "float64")
        for name in {*self.numbers, STATE}.intersection(self.keys):
            raise StreamolsError(f"the key column {name!r} has the name of one of the results")

    def _filtered(self, learning: Learning) -> Summable:
        return Filtered(learning, self._where) if self._where else learning

    def states(self, batches: Iterable[SourceBatch]) -> Data:
        learning = self._learning.blank()
        for batch in batches:
            feed(self._filtered(learning), batch)
        return cast(Grouped, learning.model).to_table("pyarrow")

    def results(self, tables: Iterable[Data]) -> Data:
        total = cast(Grouped, self._learning.model.clone())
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
    where: Data = None,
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
    request = Request(target, formula, features, exclude, weights, time, missing)
    [learning] = Job(engine, ReadOptions(where=where), model, request).blocks
    condition = None if where is None else Where(where)
    return engine.by_key(ByKey(learning, condition, engine.schema(learning.inputs)))


def predict(model: AnyRegressor, data: Data, name: str = "prediction") -> Data:
    """Predictions on Dask or Spark from the model as it is now. Nothing is computed until you ask for it.

    A Dask DataFrame gives a Series called `name`, a Dask array gives an array, and a Spark DataFrame gives
    itself with the further column `name`. Data in memory go straight to `model.predict_many`.
    """
    checked_regression(model)
    if not is_distributed(data):
        return model.predict_many(data)
    inputs, model = list(input_columns(model, model.feature_names)), model.clone(include_attributes=True)
    if is_array(data):
        from ..io.engines.dask_arrays import DaskArrays

        return DaskArrays(data, inputs).predict(model, inputs)
    return frame_engine(data).predict(model, inputs, name)
