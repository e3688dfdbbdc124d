"""A model's path as a polars expression."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from .data.formulas.formula import Formula
from .data.values import refuse_values
from .errors import DataError, StreamolsError
from .fitting.learning import Learning, Request, input_columns
from .fitting.path_rows import PathRows
from .models.grouped import Grouped
from .models.model import key_names
from .models.regressor import Regressor


def _inputs(model: Regressor | Grouped, beside: list[str]) -> pl.Expr:
    spec = model.spec
    if spec.terms is not None:
        named = list(Formula(spec.terms, sided=False).columns)
    else:
        named = list(spec.features or model.feature_names)
    routing = [*key_names(model), *[spec.time] * (spec.time is not None), *beside]
    exact = pl.selectors.by_name(*dict.fromkeys(map(str, [*named, *routing])))
    if named or spec.terms is not None:
        return pl.struct(exact)
    return pl.struct(exact | pl.selectors.numeric() | pl.selectors.boolean())


def path(
    model: Regressor | Grouped,
    target: str,
    *,
    weights: str | None = None,
    time: str | None = None,
    **path_options: Any,
) -> pl.Expr:
    """`model.learn_path`, with any of its options, as a struct column "path" that has the fields of `Path.to_frame`.

    polars may run an expression any number of times, so each run starts from a copy of the model as it is now, and
    the model itself learns nothing. Unless the model names or knows its features, they are all the other numbers.
    A level of a category has a field only if the model has learned it; a model that has rows refuses any other.

    Examples
    --------
    >>> from streamols import OLS
    >>> frame = pl.DataFrame({"x": [0, 1, 2], "y": [1, 3, 2]})
    >>> frame.with_columns(path(OLS(), "y")).unnest("path")["prediction"].to_list()
    [0.0, 1.0, 5.0]
    """
    if not isinstance(model, Regressor | Grouped):
        raise StreamolsError(f"model must be one of streamols' regressors, not {type(model).__name__}")
    for name in target, weights, time:
        refuse_values("target, weights and time", name)
    start = model.clone(include_attributes=True)
    beside = [name for name in (target, weights, time) if name is not None]

    def path_rows(fleet: Regressor | Grouped, inputs: Iterable[str]) -> PathRows:
        request = Request(target, weights=weights, time=time)
        return PathRows(Learning(fleet, dict.fromkeys(inputs, "number"), request), path_options)

    # polars wants the fields before the rows. Where the input's schema decides them, it finds them by a trial run.
    fields, names = {}, start.feature_names
    if names or not start.spec.design.open:
        inputs = [*input_columns(start, names), *filter(None, [start.spec.time])]
        fields = path_rows(start, map(str, inputs)).fields()

    def run(rows: pl.Series) -> pl.Series:
        frame = rows.struct.unnest()
        try:
            fleet = start.clone(include_attributes=True)
            table = path_rows(fleet, frame.drop(beside).columns).path(frame, fields)
        except DataError as error:  # polars raises each error anew, from its text alone
            raise StreamolsError(str(error)) from None
        if fields and not start.is_blank and (new := [name for name in table.columns if name not in fields]):
            raise StreamolsError(
                f"the rows have a level that the model has not learned, so {new[0]!r} has no field and the baseline "
                "may move; call learn_path instead"
            )
        return table.select(list(fields or table.columns)).to_struct("path")

    return _inputs(model, beside).map_batches(run, pl.Struct(fields) if fields else None).alias("path")
