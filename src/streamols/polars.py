"""A model's path as a polars expression."""

import math

import polars as pl

from .data.formulas.formula import Formula
from .data.tables import as_texts
from .data.values import Data, refuse_values
from .errors import DataError, StreamolsError
from .models.grouped import Grouped
from .models.model import key_names
from .models.regressor import Regressor
from .store.spec import Span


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
    bse: bool = False,
    residuals: bool = False,
    delay: Span | None = None,
) -> pl.Expr:
    """`model.learn_path` as a struct column called "path", with the fields of `Path.to_frame`.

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

    # polars wants the fields before the rows. Where the input's schema decides them, it finds them by a trial run.
    names = start.spec.method.coefficient_names(start.feature_names)
    fields = [f"{kind}.{name}" for kind in ("params", "bse")[: 1 + bse] for name in as_texts(names)]
    fields += ["sigma2", "prediction", *["residuals"] * residuals]
    fields *= bool(start.feature_names or not start.spec.design.open)

    def run(rows: pl.Series) -> pl.Series:
        frame = rows.struct.unnest()
        y, w, t = (None if name is None else frame[name] for name in (target, weights, time))
        X: Data = frame.drop(beside) if start.spec.design.open else frame
        try:
            copy = start.clone(include_attributes=True)
            table = copy.learn_path(X, y, w, t, bse=bse, residuals=residuals, delay=delay).to_frame()
        except DataError as error:  # polars raises each error anew, from its text alone
            raise StreamolsError(str(error)) from None
        if fields and not start.is_blank and (new := [name for name in table.columns if name not in fields]):
            raise StreamolsError(
                f"the rows have a level that the model has not learned, so {new[0]!r} has no field and the baseline "
                "may move; call learn_path instead"
            )
        if fields:
            table = table.select(
                name if name in table.columns else pl.lit(math.nan).alias(name) for name in fields
            )
        return table.to_struct("path")

    struct = pl.Struct(dict.fromkeys(fields, pl.Float64)) if fields else None
    return _inputs(model, beside).map_batches(run, struct).alias("path")
