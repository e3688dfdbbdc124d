"""The model, the request and the reading that the options ask for."""

import dataclasses
import datetime as dt
import os
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import streamols

from ..errors import StreamolsError
from ..fitting.preparation import Request
from ..fitting.regressors import Regression
from ..sources.read_options import ReadOptions


def read_options(arguments: Namespace) -> ReadOptions:
    names = (field.name for field in dataclasses.fields(ReadOptions))
    return ReadOptions(**{name: getattr(arguments, name) for name in names if name in arguments})


def request(arguments: Namespace) -> Request:
    if arguments.weighting == "frequency" and arguments.weights is None:
        raise StreamolsError("--weighting frequency needs --weights")
    names = (field.name for field in dataclasses.fields(Request))
    return Request(**{name: getattr(arguments, name) for name in names if name in arguments})


def blank_model(arguments: Namespace) -> Regression:
    settings: dict[str, Any] = {"fit_intercept": not arguments.no_intercept, "missing": "drop"}
    settings |= {
        name: getattr(arguments, name)
        for name in ("l2", "weighting", "max_features", "min_periods", "prior")
        if getattr(arguments, name) is not None
    }
    asked = vars(arguments).get  # not every command has every option
    if isinstance(asked("delay"), dt.timedelta):
        if arguments.time is None:
            raise StreamolsError("a --delay in time needs --time")
        settings["time"] = arguments.time
    fourth_moments = bool(arguments.fourth_moments or asked("assumptions") or asked("cov") in ("HC0", "HC1"))
    model: Regression
    if arguments.window is None and arguments.half_life is None:
        model = streamols.OLS(fourth_moments=fourth_moments, **settings)
    elif fourth_moments:
        raise StreamolsError("robust errors and --assumptions are not available with --window or --half-life")
    elif arguments.window is not None:
        model = streamols.RollingOLS(arguments.window, half_life=arguments.half_life, **settings)
    else:
        model = streamols.DecayingOLS(arguments.half_life, **settings)
    # States are kept apart by key for any of three reasons.
    keys = [*(arguments.by or ()), *(asked("fixed_effects") or ()), *(asked("cluster") or ())]
    return streamols.Grouped(model, by=list(dict.fromkeys(keys))) if keys else model


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None] = ()) -> None:
    """Refuse now what would otherwise destroy an input, or fail only at the end of a long run."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        real = os.path.realpath(path)
        if real in taken:
            raise StreamolsError(f"{path} is an input, and will not be overwritten")
        if os.path.exists(real) and not os.path.isfile(real):
            raise StreamolsError(f"cannot write {path}: it is not an ordinary file")
        if not os.access(os.path.dirname(real), os.W_OK):
            raise StreamolsError(f"cannot write {path}: its folder is missing or read-only")
