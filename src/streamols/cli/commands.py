"""Each command: its options become a job or a readout, which is then run and printed."""

import dataclasses
import hashlib
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import streamols

from ..errors import MergeError, StreamolsError
from ..fitting.job import Job, source_of
from ..fitting.learning import AnyRegressor, Request, copy_with, keys_by_column
from ..fitting.readout import Choice, Readout
from ..io.files.file_source import BOOKMARK, Files, is_unfinished
from ..io.files.finding import find
from ..io.source import ReadOptions, Source
from ..models.regressor import Regressor
from ..store import provenance, storage
from . import long_run, report, row_output

# The options that are a model's keywords as they stand.
_SETTINGS = ["l2", "weighting", "max_features", "min_periods", "prior", "window", "half_life"]
_SETTINGS += ["invalid", "outliers", "outlier_limit"]


def fit(arguments: Namespace) -> int:
    options = _read_options(arguments)
    with closing(Files(arguments.inputs, options, bookmarked=True)) as files:
        _check_outputs(arguments, files.paths)
        job = _job(files, options, arguments, arguments.inputs)
        if arguments.influential and not job.has_second_pass:
            remedy = "so it is for one plain fit of files, without --every"
            raise StreamolsError(f"--influential needs a second pass, {remedy}")
        return long_run.run(job, arguments)


def kafka(arguments: Namespace) -> int:
    _check_outputs(arguments, [arguments.client_config])
    if arguments.emit and (arguments.every or arguments.csv or arguments.plot):
        raise StreamolsError("--emit has standard output to itself; for the fit, run show on the checkpoint")
    has_line_options = arguments.keep or row_output.path_options(arguments)
    if has_line_options and not (arguments.emit or arguments.emit_topic):
        raise StreamolsError("the options of each message's line need --emit or --emit-topic")
    if not (arguments.every or arguments.to_end or arguments.emit):
        arguments.every = timedelta(seconds=5)
    topic, options = _topic(arguments), ReadOptions(where=arguments.where)
    with closing(cast(Source, source_of(topic, options, arguments.to_end))) as source:
        return long_run.run(_job(source, options, arguments, topic), arguments)


def path(arguments: Namespace) -> int:
    options = _read_options(arguments)
    with closing(Files(arguments.inputs, options, every_row=True)) as files:
        _check_outputs(arguments, files.paths)
        row_output.check_has_path(arguments)
        [learning] = Job(files, options, _blank_model(arguments), _request(arguments)).blocks
        row_output.print_path(files, learning, arguments)
    report.check_has_rows(learning.model, arguments)
    report.warn_of_dropped(learning.model)
    if arguments.save:
        learning.model.save(arguments.save)
    return 0


def show(arguments: Namespace) -> int:
    _check_outputs(arguments, [arguments.state])
    readout = Readout.remembered(_load(arguments.state), _choice(arguments))
    report.check_options(readout, arguments)
    report.print_final([readout], arguments)
    return 0


def merge(arguments: Namespace) -> int:
    _check_outputs(arguments)
    first, *others = dict.fromkeys(place.path for place in find(arguments.states))
    total, key_types = _tracked(first), defaultdict[str, set[bool]](set)
    readout = Readout.remembered(total, _choice(arguments))
    report.check_options(readout, arguments)
    _check_keys(total, key_types)
    for state in others:
        _check_keys(model := _tracked(state), key_types)
        try:
            total += model  # type: ignore[operator]
        except MergeError as error:
            before = first if state == others[0] else "the states before it"
            raise MergeError(f"{before} and {state}: {error}") from None
    if arguments.save:
        readout.remember()
        total.save(arguments.save)
    report.print_final([readout], arguments)
    return 0


def predict(arguments: Namespace) -> int:
    model = _load(arguments.state)
    report.warn_if_unfinished(model)
    if not model.spec.drop:  # a row with a missing cell is left empty
        model = copy_with(model, {"missing": "drop"}, with_rows=True)
    # Predictions with fixed effects have no intervals, so they need no errors from a second pass.
    readout = Readout.remembered(model, Choice(cov="nonrobust" if model.spec.effects else arguments.cov))
    with closing(Files(arguments.inputs, _read_options(arguments), every_row=True)) as files:
        row_output.print_predictions(files, readout, arguments)
    return 0


def warm_up(arguments: Namespace) -> int:
    streamols.warm_up(progress=not arguments.quiet, all_cpus=arguments.all_cpus)
    return 0


def _job(source: Source, options: ReadOptions, arguments: Namespace, data: object) -> Job:
    job = Job(
        source,
        options,
        _blank_model(arguments),
        _request(arguments),
        _choice(arguments),
        data=data,
        checkpoint=arguments.checkpoint,
        is_saved=bool(arguments.save or arguments.checkpoint or arguments.topic),
        is_live=bool(arguments.every),
        needs_rows=bool(arguments.influential),
    )
    report.check_options(job.readouts()[0], arguments, len(job.blocks))
    return job


def _given(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The options of these names that the command has, and that have a value."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _read_options(arguments: Namespace) -> ReadOptions:
    return ReadOptions(**_given(arguments, (field.name for field in dataclasses.fields(ReadOptions))))


def _request(arguments: Namespace) -> Request:
    if arguments.weighting == "frequency" and arguments.weights is None:
        raise StreamolsError("--weighting frequency needs --weights")
    request = Request(**_given(arguments, Request._fields))
    return request if arguments.lags is None else request._replace(time=None)  # which then orders the rows


def _choice(arguments: Namespace) -> Choice:
    if arguments.pooled and arguments.fixed_effects:
        raise StreamolsError("--pooled and --fixed-effects ask for different fits")
    return Choice(**_given(arguments, Choice._fields))._replace(
        by=[] if arguments.pooled else arguments.by,
        time=None if arguments.lags is None else arguments.time,
        cross_validated=bool(arguments.folds),
    )


def _blank_model(arguments: Namespace) -> AnyRegressor:
    settings = _given(arguments, _SETTINGS)
    settings.update(fit_intercept=not arguments.no_intercept, missing="drop")
    if arguments.drift is not None:
        settings["drift"] = streamols.ResidualDrift(arguments.drift)
    if isinstance(arguments.delay, timedelta):
        if arguments.time is None:
            raise StreamolsError("a --delay in time needs --time")
        settings["time"] = arguments.time
    fourth_moments = bool(arguments.fourth_moments or arguments.assumptions)
    if arguments.window is None and arguments.half_life is None:
        model: Regressor = streamols.OLS(fourth_moments=fourth_moments, **settings)
    elif fourth_moments:
        raise StreamolsError("robust errors and --assumptions are not available with --window or --half-life")
    else:
        model = (streamols.DecayingOLS if arguments.window is None else streamols.RollingOLS)(**settings)
    return streamols.Grouped(model, by=list(dict.fromkeys(arguments.by))) if arguments.by else model


def _check_outputs(arguments: Namespace, inputs: Iterable[str | None] = ()) -> None:
    """Refuse now what would otherwise destroy data, or fail only at the end of a long run."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, (arguments.save, arguments.checkpoint, arguments.plot)):
        if (real := os.path.realpath(path)) in taken:
            raise StreamolsError(f"{path} is an input, and will not be overwritten")
        if os.path.exists(real) and not os.path.isfile(real):
            raise StreamolsError(f"cannot write {path}: it is not an ordinary file")
        if not os.access(os.path.dirname(real), os.W_OK):
            raise StreamolsError(f"cannot write {path}: its folder is missing or read-only")
        if path == arguments.save and os.path.exists(real):
            with open(real, "rb") as file:
                if (start := file.read(9)) and not storage.starts_as_state(start):
                    raise StreamolsError(f"{path} is not a saved model, and will not be overwritten")


def _load(path: str) -> AnyRegressor:
    if not isinstance(model := streamols.load(path), AnyRegressor):
        raise StreamolsError(f"{path} holds {type(model).__name__}, not a regression")
    return model


def _tracked(path: str) -> AnyRegressor:
    """A state that does not say which rows it holds is known by its bytes."""
    model = _load(path)
    model.notes[provenance.UNFINISHED] = is_unfinished(model.notes)
    model.notes.pop(BOOKMARK, None)  # a total is no longer any one run's place to resume
    if model.notes.keys().isdisjoint((provenance.OFFSETS, provenance.INPUTS)) and not model.is_blank:
        model.notes[provenance.INPUTS] = [hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]]
    return model


def _check_keys(model: AnyRegressor, key_types: dict[str, set[bool]]) -> None:
    """A day whose keys were all digits has the number 7 where another day has the text "7"."""
    for name, keys in keys_by_column(model).items():
        if len(are_text := {isinstance(key, str) for key in keys}) == 1:
            key_types[name] |= are_text
        if len(key_types[name]) > 1:
            raise MergeError(f"{name!r} is text in some states and not in others; fit all with --text {name}")


def _topic(arguments: Namespace) -> object:
    settings: dict[str, str] = {}
    if path := arguments.client_config:
        try:
            settings |= _properties(Path(path).read_text("utf-8-sig").splitlines(), f"{path}, line")
        except UnicodeDecodeError:
            raise StreamolsError(f"{path} is not UTF-8 text") from None
    settings |= _properties(arguments.set, "--set number")
    if arguments.brokers:
        settings["bootstrap.servers"] = arguments.brokers
    if "bootstrap.servers" not in settings:
        raise StreamolsError("name a broker with --brokers, or with bootstrap.servers in --client-config")
    options = _given(arguments, ("partitions", "share", "skip_lost", "time_format", "na_values"))
    options["timeout"] = arguments.timeout.total_seconds()
    return streamols.KafkaTopic(arguments.topic, settings, **options)


def _properties(lines: Iterable[str], origin: str) -> dict[str, str]:
    """Settings as librdkafka's tools read them. A bad line is never shown, since it may hold a secret."""
    settings = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            name, equals, value = map(str.strip, line.partition("="))
            if not equals or not name.replace(".", "").replace("_", "").isalnum():
                raise StreamolsError(f"{origin} {number} is not of the form name=value")
            settings[name] = value
    return settings
