"""One call from any source of rows to a fitted model."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ..errors import DataError, MergeError, StreamolsError
from ..models.ols import OLS
from ..models.rolling import RollingOLS
from .batch import RowSource, SourceBatch
from .engines import fit_distributed, is_distributed
from .frames import Frames
from .kafka import KafkaTopic
from .options import ReadOptions
from .prepare import prepare
from .regressors import Regression, check_regressor, copy_with, regressor_of


def fit(
    source: Any,
    target: str | None = None,
    *,
    formula: str | None = None,
    model: Any = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
    time: str | None = None,
    missing: str | None = None,
    **read_options: Any,
) -> Any:
    """Fit a model to all the rows of a source, in bounded memory, and return it.

    Parameters
    ----------
    source
        A path, glob or folder, or a list of them (CSV, TSV, JSON Lines or Parquet, compressed or not); a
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
    read_options
        For files that need them: `separator`, `decimal`, `thousands`, `encoding`, `names`, `skip_rows`,
        `na_values`, `text`, `time_format` and `keep_totals`.

    Examples
    --------
    >>> batches = [{"x": [0, 1, 2], "y": [1, 3, 2]}, {"y": [5, 4], "x": [3, 4.0]}]
    >>> fit(batches, target="y").result().params
    {'Intercept': 1.4, 'x': 0.8}
    """
    request: dict[str, Any] = {"target": target, "formula": formula, "features": features, "exclude": exclude}
    request |= {"weights": weights, "time": time, "missing": missing}
    if model is None:
        return _learned(source, None, request, read_options, with_rows=False)
    check_regressor(model)
    goes_on = _needs_earlier_rows(source, model)
    model.adopt(partial(_learned, source, model, request, read_options, goes_on), replacing=goes_on)
    return model


def _needs_earlier_rows(source: Any, model: Regression) -> bool:
    """Whether the source must be learned on top of the model's rows, and not apart from them and then added."""
    if is_distributed(source):
        return False
    try:
        model.check_mergeable()
    except MergeError:
        return True
    # What a model holds decides which messages are new or malformed, and which rows are too late for a window.
    return isinstance(source, KafkaTopic) or (
        isinstance(regressor_of(model), RollingOLS) and not model.is_blank
    )


def _learned(
    source: Any,
    model: Regression | None,
    request: dict[str, Any],
    read_options: dict[str, Any],
    with_rows: bool,
) -> Any:
    """A new model of the source's rows, which `with_rows` come after those of `model`."""
    if is_distributed(source) and not read_options:
        return fit_distributed(source, OLS() if model is None else model, request)
    if isinstance(source, KafkaTopic) and not read_options:
        [working] = source.follow(model=model, every=math.inf, to_end=True, **request)
        return working
    with closing(_source(source, read_options)) as rows:
        plan, working = prepare(rows.describe, model, **request)
        if not with_rows:
            working = copy_with(working, {}, with_rows=False)
        rows.agree_on_keys(plan.columns, working.notes)
        for batch in filter(None, rows.batches(plan.columns)):
            learn_batch(plan.learn, working, batch)
    return working


def learn_batch(learn: Callable[[Any, Any], Any], model: Any, batch: SourceBatch) -> None:
    """Learn a batch with a plan's `learn`, naming a bad value by its place in the source."""
    try:
        learn(model, batch.frame)
    except DataError as error:
        raise batch.locate(error) from None


def _source(source: Any, read_options: dict[str, Any]) -> RowSource:
    if unknown := read_options.keys() - ReadOptions.__annotations__.keys():
        raise TypeError(f"fit() got an unexpected keyword argument {min(unknown)!r}")
    if isinstance(source, Iterator) and not hasattr(source, "__arrow_c_stream__"):
        first = list(itertools.islice(source, 1))  # Path.glob() gives paths; other generators give frames
        source = [*first, *source] if first and _is_path(first[0]) else itertools.chain(first, source)
    paths = source if isinstance(source, list | tuple) else [source]
    if paths and all(map(_is_path, paths)):
        from .files import Files

        return Files(paths, ReadOptions(**read_options))
    if read_options:
        raise StreamolsError(
            f"{min(read_options)} is an option for reading files, and the source is not a file"
        )
    return Frames(source)


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)
