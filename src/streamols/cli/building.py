"""The model and the reader that the options ask for."""

import dataclasses
import os
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import streamols

from ..errors import StreamolsError
from ..sources.options import ReadOptions
from ..sources.plan import Plan
from ..sources.prepare import Describe, prepare
from ..spec import DEFAULT_MAX_FEATURES


def read_options(arguments: Namespace) -> ReadOptions:
    return ReadOptions(
        **{field.name: getattr(arguments, field.name) for field in dataclasses.fields(ReadOptions)}
    )


def group_keys(arguments: Namespace) -> list[str]:
    """The columns by which states are kept apart, for whichever reason."""
    named = [*(arguments.by or ()), *(arguments.fixed_effects or ()), *(arguments.cluster or ())]
    return list(dict.fromkeys(named))


def keeps_fourth_moments(arguments: Namespace) -> bool:
    return bool(arguments.fourth_moments or arguments.assumptions or arguments.cov in ("HC0", "HC1"))


def max_features(arguments: Namespace) -> int:
    return DEFAULT_MAX_FEATURES if arguments.max_features is None else int(arguments.max_features)


def blank_model(arguments: Namespace) -> Any:
    settings = {
        "fit_intercept": not arguments.no_intercept,
        "l2": arguments.l2,
        "missing": "drop",
        "weighting": arguments.weighting,
        "max_features": max_features(arguments),
    }
    model: Any
    if arguments.window is None and arguments.half_life is None:
        if keeps_fourth_moments(arguments):
            settings["fourth_moments"] = True
        model = streamols.OLS(**settings)
    elif keeps_fourth_moments(arguments):
        raise StreamolsError("robust errors and --assumptions are not available with --window or --half-life")
    elif arguments.window is not None:
        model = streamols.RollingOLS(arguments.window, **settings)
    else:
        model = streamols.DecayingOLS(arguments.half_life, **settings)
    keys = group_keys(arguments)
    return streamols.Grouped(model, by=keys if len(keys) > 1 else keys[0]) if keys else model


def prepared(arguments: Namespace, describe: Describe, resumed: Any = None) -> tuple[Plan, Any]:
    """The plan and the model of a run. A resumed model keeps the features that it started with."""
    if arguments.weighting == "frequency" and arguments.weights is None:
        raise StreamolsError("--weighting frequency needs --weights")
    return prepare(
        describe,
        blank_model(arguments) if resumed is None else resumed,
        target=arguments.target,
        formula=arguments.formula,
        features=arguments.features,
        exclude=arguments.exclude if resumed is None else (),
        weights=arguments.weights,
        time=arguments.time,
    )


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str] = ()) -> None:
    """Refuse now what would otherwise destroy an input, or fail only at the end of a long run."""
    taken = {os.path.realpath(path) for path in inputs}
    for path in filter(None, outputs):
        real = os.path.realpath(path)
        if real in taken:
            raise StreamolsError(f"{path} is an input, and will not be overwritten")
        if os.path.exists(real) and not os.path.isfile(real):
            raise StreamolsError(f"cannot write {path}: it is not an ordinary file")
        if not os.access(os.path.dirname(real), os.W_OK):
            raise StreamolsError(f"cannot write {path}: its folder is missing or read-only")
