"""One call from any source of rows to a fitted model."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

from ..errors import StreamolsError
from ..inputs.values import Data
from ..models.ols import OLS
from ..models.rolling import RollingOLS
from .engines import engine_for, is_distributed
from .files.file_source import Files
from .in_memory import Frames
from .kafka.topic import KafkaTopic, topic_source
from .preparation import Request, prepare
from .read_options import ReadOptions
from .regressors import Regression, checked_regression, copy_with, is_mergeable, key_kinds, regressor_of
from .row_filter import Filtered, Where
from .scan import Engine, scan_all
from .source import Source, StartAgain


def fit(
    source: Data,
    target: Data = None,
    *,
    formula: str | None = None,
    model: Regression | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: Data = None,
    time: Data = None,
    missing: str | None = None,
    where: str | None = None,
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
    read_options
        For files that need them: `sheet`, `separator`, `decimal`, `thousands`, `encoding`, `names`, `skip_rows`,
        `na_values`, `text`, `time_format` and `keep_totals`.

    Examples
    --------
    >>> batches = [{"x": [0, 1, 2], "y": [1, 3, 2]}, {"y": [5, 4], "x": [3, 4.0]}]
    >>> fit(batches, target="y").result().params
    {'Intercept': 1.4, 'x': 0.8}
    """
    if unknown := read_options.keys() - {option.name for option in fields(ReadOptions)}:
        raise TypeError(f"fit() got an unexpected keyword argument {min(unknown)!r}")
    if isinstance(source, KafkaTopic) and model is None:
        missing = missing or "drop"
    request = Request(target, formula, features, exclude, weights, time, missing)
    learned = partial(_learned, source, request, ReadOptions(where=where, **read_options))
    if model is None:
        return learned(OLS(), with_rows=False)
    goes_on = _needs_earlier_rows(source, checked_regression(model))
    model.adopt(partial(learned, model, goes_on), replacing=goes_on)
    return model


def _needs_earlier_rows(source: Data, model: Regression) -> bool:
    """Whether the source must be learned on top of the model's rows, and not apart from them and then added."""
    # What a model holds decides which messages are new or malformed, and which rows are too late for a window.
    has_window = isinstance(regressor_of(model), RollingOLS) and not model.is_blank
    return not is_distributed(source) and (
        isinstance(source, KafkaTopic) or has_window or not is_mergeable(model)
    )


def _learned(data: Data, request: Request, options: ReadOptions, model: Regression, with_rows: bool) -> Any:
    """A new model of the source's rows, which `with_rows` come after those of `model`."""
    source, request = _source(data, request, options, model)
    with closing(source):
        prepared = prepare(source, model, request)
        if isinstance(source, Files):
            prepared.position.update(key_kinds(model))
        while True:
            with suppress(StartAgain):
                learning = replace(prepared, model=copy_with(prepared.model, {}, with_rows))
                is_frames = options.where is not None and isinstance(source, Frames | Engine)
                scan_all(source, Filtered(learning, Where(options.where or "")) if is_frames else learning)
                return learning.model


def _source(
    data: Data, request: Request, options: ReadOptions, model: Regression
) -> tuple[Source | Engine, Request]:
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        first = list(itertools.islice(data, 1))  # Path.glob() gives paths; other generators give frames
        data = [*first, *data] if first and _is_path(first[0]) else itertools.chain(first, data)
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(map(_is_path, paths)):
        return Files(paths, options), request
    for option in fields(options):
        if option.name != "where" and getattr(options, option.name) != option.default:
            raise StreamolsError(
                f"{option.name} is an option for reading files, and the source is not a file"
            )
    if is_distributed(data):
        model.check_mergeable()
        return engine_for(data, model, request)
    return topic_source(data, True, options.where) if isinstance(data, KafkaTopic) else Frames(data), request


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)
