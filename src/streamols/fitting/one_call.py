"""One call from any source of rows to a fitted model."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import StreamolsError
from ..inputs.values import Data, whole_number
from ..models.grouped import Grouped
from ..models.ols import OLS
from ..models.rolling import RollingOLS
from ..sources.engines import is_distributed
from ..sources.files.file_source import Files
from ..sources.opening import open_source, read_options_of, refuse_file_options, scan_chosen, settled
from ..sources.read_options import ReadOptions
from ..sources.scan import Engine
from ..sources.source import Source, StartAgain
from .distributed import engine_for
from .fold_dealing import FOLD
from .preparation import Request, prepare
from .regressors import AnyRegressor, checked_regression, copy_with, is_mergeable, key_kinds, regressor_of
from .topic import KafkaTopic, topic_source

_MOST_FOLDS = 1000


def fit(
    source: Data,
    target: Data = None,
    *,
    formula: str | None = None,
    model: AnyRegressor | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: Data = None,
    time: Data = None,
    missing: str | None = None,
    where: str | None = None,
    folds: int | None = None,
    **read_options: Any,
) -> Any:
    """Fit a model to all the rows of a source, in bounded memory, and return it.

    Parameters
    ----------
    source
        A path, glob or folder, or a list of them (CSV, JSON Lines, Parquet, Arrow, Excel or Stata); a
        frame or a polars lazy frame; an Arrow reader or a DuckDB query; an iterable of batches; a Dask
        or Spark frame; a Dask array, for which `target`, `weights` and `time` are arrays too; or a
        `KafkaTopic`.
    target
        The column to explain.
    formula
        Such as "log(y) ~ x + C(city)", in place of `target` and `features`.
    model
        The model to teach, such as `OLS(l2=1.0)` or `Grouped(OLS(), by="store")`. It keeps what it has
        learned, and after an error it is as it was. The settings that the call settles, such as
        `features` and `missing`, stay with it. By default, a new `OLS`.
    features, exclude
        The features. By default they are the model's, or else all the other numeric columns but `exclude`.
    weights, time
        The columns that hold each row's weight and, for a window or half-life in time, its time.
    missing
        "drop" skips and counts the rows that lack a value. By default the model's own setting holds.
    where
        Only the rows for which this SQL condition holds, such as "year >= 2020 and city <> 'Oslo'".
    folds
        Deal the rows to this many folds by a hash of their values, and return a `Grouped` by "fold" of `model`,
        for `cross_validate`.
    read_options
        For files that need them: `sheet`, `separator`, `decimal`, `thousands`, `encoding`, `names`, `skip_rows`,
        `na_values`, `text`, `time_format` and `keep_totals`.

    Examples
    --------
    >>> batches = [{"x": [0, 1, 2], "y": [1, 3, 2]}, {"y": [5, 4], "x": [3, 4.0]}]
    >>> fit(batches, target="y").result().params
    {'Intercept': 1.4, 'x': 0.8}
    """
    options = read_options_of("fit", where, read_options)
    if isinstance(source, KafkaTopic) and model is None:
        missing = missing or "drop"
    request = Request(target, formula, features, exclude, weights, time, missing, (), folds)
    if folds is not None:
        model = folded(OLS() if model is None else model, folds)
    learned = partial(learned_from, settled(source), request, options)
    if model is None:
        return learned(OLS(), with_rows=False)
    goes_on = _needs_earlier_rows(source, checked_regression(model))
    model.adopt(partial(learned, model, goes_on), replacing=goes_on)
    return model


def folded(model: AnyRegressor, folds: int) -> Grouped:
    """A model of folds: this one, if it is that already."""
    if whole_number("folds", folds, 1, _MOST_FOLDS) < 2 or not isinstance(regressor_of(model), OLS):
        raise StreamolsError("cross-validation needs an OLS, and two folds or more")
    if isinstance(model, Grouped) and model.by != FOLD:
        raise StreamolsError("a Grouped has its own groups to leave out, so it takes no folds")
    return model if isinstance(model, Grouped) else Grouped(model, FOLD)


def _needs_earlier_rows(source: Data, model: AnyRegressor) -> bool:
    """Whether the source must be learned on top of the model's rows, and not apart from them and then added."""
    # What a model holds decides which messages are new or malformed, and which rows are too late for a window.
    has_window = isinstance(regressor_of(model), RollingOLS) and not model.is_blank
    return not is_distributed(source) and (
        isinstance(source, KafkaTopic) or has_window or not is_mergeable(model)
    )


def learned_from(
    data: Data, request: Request, options: ReadOptions, model: AnyRegressor, with_rows: bool
) -> Any:
    """A new model of the source's rows, which `with_rows` come after those of `model`."""
    source, request = _source(data, request, options, model)
    with closing(source):
        prepared = prepare(source, model, request)
        if isinstance(source, Files):
            prepared.position.update(key_kinds(model))
        while True:
            with suppress(StartAgain):
                learning = replace(prepared, model=copy_with(prepared.model, {}, with_rows))
                scan_chosen(source, learning, options.where)
                return learning.model


def _source(
    data: Data, request: Request, options: ReadOptions, model: AnyRegressor
) -> tuple[Source | Engine, Request]:
    if is_distributed(data):
        refuse_file_options(options)
        model.check_mergeable()
        return engine_for(data, model, request)
    if isinstance(data, KafkaTopic):
        refuse_file_options(options)
        return topic_source(data, True, options.where), request
    return open_source(data, options), request
