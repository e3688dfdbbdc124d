"""The model, the request and the reading that the options ask for."""

import dataclasses
import datetime as dt
import os
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import streamols

from .. import storage
from ..errors import StreamolsError
from ..fitting.one_call import folded
from ..fitting.preparation import Request
from ..fitting.regressors import AnyRegressor
from ..formulas.plan import Plan
from ..sources.read_options import ReadOptions
from .choices import columns_in


def read_options(arguments: Namespace) -> ReadOptions:
    names = (field.name for field in dataclasses.fields(ReadOptions))
    return ReadOptions(**{name: getattr(arguments, name) for name in names if name in arguments})


def request(arguments: Namespace) -> Request:
    if arguments.weighting == "frequency" and arguments.weights is None:
        raise StreamolsError("--weighting frequency needs --weights")
    names = (field.name for field in dataclasses.fields(Request))
    asked = Request(**{name: getattr(arguments, name) for name in names if name in arguments})
    if asked.formula is None:
        return asked
    if not (plan := Plan(asked.formula)).is_plain and arguments.command == "path":
        raise StreamolsError("a path has one target and no instruments")
    return dataclasses.replace(asked, formula=plan.learned)


def blank_model(arguments: Namespace, in_one_pass: bool = True) -> AnyRegressor:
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
    fourth_moments = bool(arguments.fourth_moments or asked("assumptions"))
    lags = (asked("lags") or 0) * in_one_pass
    fourth_moments |= in_one_pass and (asked("cov") in ("HC0", "HC1", "HAC") or bool(lags))
    model: AnyRegressor
    if arguments.window is None and arguments.half_life is None:
        model = streamols.OLS(fourth_moments=fourth_moments, lags=lags, **settings)
    elif fourth_moments:
        raise StreamolsError("robust errors and --assumptions are not available with --window or --half-life")
    elif arguments.window is not None:
        model = streamols.RollingOLS(arguments.window, half_life=arguments.half_life, **settings)
    else:
        model = streamols.DecayingOLS(arguments.half_life, **settings)
    # States are kept apart by key for any of three reasons.
    keys = [*(arguments.by or ()), *columns_in(asked("fixed_effects")), *columns_in(asked("cluster"))]
    model = streamols.Grouped(model, by=list(dict.fromkeys(keys))) if keys and in_one_pass else model
    return folded(model, arguments.folds) if asked("folds") else model


def check_outputs(arguments: Namespace, inputs: Iterable[str | None] = ()) -> None:
    """Refuse now what would otherwise destroy data, or fail only at the end of a long run."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for option in "save", "checkpoint", "plot":
        if not (path := getattr(arguments, option, None)):
            continue
        real = os.path.realpath(path)
        if real in taken:
            raise StreamolsError(f"{path} is an input, and will not be overwritten")
        if os.path.exists(real) and not os.path.isfile(real):
            raise StreamolsError(f"cannot write {path}: it is not an ordinary file")
        if not os.access(os.path.dirname(real), os.W_OK):
            raise StreamolsError(f"cannot write {path}: its folder is missing or read-only")
        if option == "save" and os.path.exists(real):
            with open(real, "rb") as file:
                if (start := file.read(9)) and not storage.starts_as_state(start):
                    raise StreamolsError(f"{path} is not a saved model, and will not be overwritten")
