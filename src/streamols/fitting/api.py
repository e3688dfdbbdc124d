"""`fit`, `regress` and `KafkaTopic`: the job, as Python calls it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from os import PathLike
from typing import Any, cast

from ..covariance.kinds import covariance_of
from ..data.values import Data, Saved
from ..errors import MergeError, StreamolsError
from ..inference.results import Results
from ..io.engines import is_distributed
from ..io.files.file_source import Files
from ..io.kafka import Subscription
from ..io.opening import read_options_of, settled
from ..io.source import ReadOptions, Source, log, scan
from ..models.grouped import Grouped
from ..models.ols import OLS
from ..store import provenance
from ..store.provenance import Notes
from ..store.spec import DEFAULT_MAX_FEATURES
from .distributed import engine_for
from .job import Job, source_of
from .learning import AnyRegressor, Request, checked_regression, folded, keys_of
from .readout import Choice, fits_in
from .small_frames import regress_at_once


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
    where: Data = None,
    folds: int | None = None,
    batch_id: int | tuple[str, int] | None = None,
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
        `features` and `missing`, stay with it. It remembers its files, and refuses to count one twice.
        By default, a new `OLS`.
    features, exclude
        The features. By default they are the model's, or else all the other numeric columns but `exclude`.
    weights, time
        The columns that hold each row's weight and, for a window or half-life in time, its time.
    missing
        "drop" skips and counts the rows that lack a value. By default the model's own setting holds.
    where
        Only the rows for which this SQL condition holds, such as "year >= 2020 and city <> 'Oslo'"; or a polars
        expression that depends on one row alone.
    folds
        Deal the rows at random to this many folds, and return a `Grouped` by "fold" of `model`,
        for `cross_validate`.
    batch_id
        The number of this batch in its stream, such as Spark's `foreachBatch` gives; or the stream's name and that
        number. The model saves the numbers that it has counted, and skips a batch that comes again.
    read_options
        For files that need them: `sheet`, `separator`, `decimal`, `thousands`, `encoding`, `names`, `skip_rows`,
        `na_values`, `text`, `time_format` and `keep_totals`.

    Examples
    --------
    >>> batches = [{"x": [0, 1, 2], "y": [1, 3, 2]}, {"y": [5, 4], "x": [3, 4.0]}]
    >>> fit(batches, target="y").result().params
    {'Intercept': 1.4, 'x': 0.8}
    """
    options, data = read_options_of("fit", where, read_options), settled(source)
    if model is None:
        model = OLS(missing="drop" if isinstance(data, KafkaTopic) else "raise")
    total = checked_regression(model) if folds is None else folded(model, folds)
    request = Request(target, formula, features, exclude, weights, time, missing, folds)
    goes_on = _needs_earlier_rows(data, total)
    batch = {} if batch_id is None else provenance.of_batch(batch_id)
    if batch and isinstance(data, KafkaTopic):
        raise StreamolsError("a topic's messages are known by their offsets, so it takes no batch_id")
    if provenance.has_counted(total.notes, batch):
        log.warning(f"skipped batch {batch_id!r}, which the model has counted already")
        return total

    def learned() -> Any:
        opened, named = engine_for(data, options, total, request) or (source_of(data, options), request)
        with closing(opened):
            record: Callable[[], Notes] = opened.record if isinstance(opened, Files) else dict
            # To refuse what it can before any row is read.
            provenance.joined(total.notes, record() | batch, "fit")
            job = Job(opened, options, total, named, with_rows=goes_on)
            job.learn()
        job.blocks.position.update(provenance.joined(total.notes, record() | batch, "fit"))
        return job.blocks[0].model

    total.adopt(learned, replacing=goes_on)
    return total


def _needs_earlier_rows(data: Data, model: AnyRegressor) -> bool:
    """Whether the source must be learned on top of the model's rows, and not apart from them and then added."""
    try:
        model.check_mergeable()
    except MergeError:
        if is_distributed(data):
            raise
        return True
    # What a model holds decides which messages are new or malformed, and which rows are late or stray.
    has_clock = model.spec.forgets and not model.is_blank
    return isinstance(data, KafkaTopic) or (has_clock and not is_distributed(data))


def regress(
    source: Data,
    formula: str,
    *,
    by: str | Sequence[str] | None = None,
    cov_type: str | None = None,
    cluster: str | Sequence[str] | None = None,
    lags: int | str | None = None,
    time: str | None = None,
    unit: str | None = None,
    df: str | None = None,
    weights: str | None = None,
    weighting: str = "precision",
    missing: str = "raise",
    max_features: int = DEFAULT_MAX_FEATURES,
    where: Data = None,
    **read_options: Data,
) -> Data:
    """The `Result` of a formula on a source; with `by` or several targets, a dict of them that has `to_frame`.

    Parameters
    ----------
    source
        Whatever `fit` takes. For any errors but the classical ones it is read twice; a stream gets those that one
        pass can give.
    formula
        Such as "y ~ x + C(city)"; "y ~ x | firm + year" with fixed effects; "y ~ x | firm | d ~ z" where z is an
        instrument for d; or "a + b ~ x" with several targets, each of which keeps its own rows.
    by
        A key column, or a list of them, for a fit of each key's rows. The dict is then by key, or with several
        targets by (key, target). The source is still read twice in all.
    cov_type
        "nonrobust", "HC0" to "HC3", "cluster", "CR3" (the cluster jackknife), "HAC" (Newey-West) or "DK"
        (Driscoll-Kraay). `cluster` and `lags` imply theirs.
    cluster
        The column of clusters, or a list of them for several ways. "a^b" is the pair.
    lags, time
        For "HAC" and "DK": the longest lag or "auto", and the column that puts the rows in order of time.
    unit
        For "HAC" in a panel: the column of units, within which the lags are taken.
    df
        For clusters and "DK". By default a coefficient that rests on few clusters is tested on their effective
        number; "clusters" gives fixest's p-values.

    The other arguments are those of `OLS` and `fit`.

    Examples
    --------
    >>> rows = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 5, 4]}
    >>> round(regress(rows, "y ~ x", cov_type="HC3").bse["x"], 4)
    0.4153
    """
    covariance = covariance_of(cov_type, cluster, lags, time, df, unit)
    settings: Saved = {"missing": missing, "weighting": weighting, "max_features": max_features}
    is_plain = by is None and where is None and not read_options
    if is_plain and (result := regress_at_once(source, formula, covariance, weights=weights, **settings)):
        return result
    options, data = read_options_of("regress", where, read_options), settled(source)
    model: AnyRegressor = OLS(**settings) if by is None else Grouped(OLS(**settings), by)
    request, keys = Request(formula=formula, weights=weights), keys_of(model)
    choice = Choice(keys or None, cov=cov_type, cluster=cluster, lags=lags, time=time, df=df, unit=unit)
    if keys and choice.joins_groups and not cluster:
        raise StreamolsError(f"cov_type={cov_type!r} needs the column of clusters, as in `cluster='firm'`")
    for name in set(keys).intersection(covariance.columns):
        raise StreamolsError(
            f"{name!r} is one value within each key, so it cannot cluster or order the rows there"
        )
    with closing(source_of(data, options)) as opened:
        job = Job(opened, options, model, request, choice, data=data, needs_rows=True)
        job.learn()
    fits, has_targets = fits_in(job.readouts()), job.has_several_targets
    return Results.of(fits, has_targets) if keys or has_targets else fits[0].result


class KafkaTopic(Subscription):
    """A topic whose messages are JSON objects. `fit` reads it up to its present end, and `follow` for ever.

    Both go on from the offsets that the model has already counted.

    Parameters
    ----------
    name
        The topic.
    settings
        librdkafka's settings: "bootstrap.servers", and any for TLS or SASL. They are never saved or shown.
    partitions, share
        The partitions to read: those listed, or with `share=(i, n)` those whose number leaves the remainder
        i when divided by n. By default all of them.
    skip_lost
        Whether to go on, with a warning, if retention has deleted messages that were not yet counted.
    timeout
        The seconds that the brokers may stay out of reach.
    decode
        For messages that are not JSON: one of confluent-kafka's deserialisers, or any function from a
        message's bytes to a dict.
    time_format, na_values
        As for files: the format or unit of the time, and further marks for missing.
    """

    def offsets(self, model: AnyRegressor) -> dict[int, int]:
        """For each partition, the offset that follows those which the model has counted."""
        recorded = provenance.recorded(model.notes, self.name)
        return {log.partition: spans[-1].stop for log, spans in recorded.items()}

    def malformed(self, model: AnyRegressor) -> int:
        """How many of the messages that the model has been through could not be learned."""
        return sum(span.malformed for span in provenance.spans(model.notes, self.name))

    def tombstones(self, model: AnyRegressor) -> int:
        """How many of those messages had no value. Such a message deletes its key, but takes no row back."""
        return sum(span.tombstones for span in provenance.spans(model.notes, self.name))

    def follow(
        self,
        target: str | None = None,
        *,
        model: AnyRegressor | None = None,
        checkpoint: str | PathLike[str] | None = None,
        every: float = 1.0,
        to_end: bool = False,
        where: Data = None,
        **request: Any,
    ) -> Iterator[Any]:
        """Learn messages as they come, and yield a copy of the model at most once in `every` seconds.

        Each copy is saved to `checkpoint` before it is yielded, and a run starts from that file if it exists.
        With `to_end`, the run stops at the topic's present end. The other keywords are those of `fit`, but
        `model` itself is left as it is.
        """
        model = OLS(missing="drop") if model is None else checked_regression(model)
        options = ReadOptions(where=where)
        with closing(cast(Source, source_of(self, options, to_end))) as source:
            [learning] = Job(source, options, model, Request(target, **request), checkpoint=checkpoint).blocks

            def snapshot() -> AnyRegressor:
                if checkpoint is not None:
                    learning.model.save(checkpoint)
                return learning.model.clone(include_attributes=True)

            due, has_news = time.monotonic() + every, True
            for batch in scan(source, learning):
                has_news |= batch.frame is not None
                if has_news and time.monotonic() >= due:
                    yield snapshot()
                    due, has_news = time.monotonic() + every, False
            if has_news:
                yield snapshot()
