"""From what the user asked for to a plan, and a model with the plan's columns fixed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from ..errors import StreamolsError
from ..formulas.formula import Formula
from ..inputs.design import declared_features
from ..models.ols import OLS
from ..models.regressor import Regressor
from . import contents
from .batch import log
from .names import is_index, listed
from .plan import Plan
from .regressors import Regression, check_regressor, copy_with, input_columns, keys_of, regressor_of

Describe = Callable[[Sequence[str]], Mapping[str, str | None]]


def prepare(
    describe: Describe,
    model: Regression | None = None,
    *,
    target: str | None = None,
    formula: str | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
    time: str | None = None,
    missing: str | None = None,
) -> tuple[Plan, Any]:
    """A plan, and a copy of `model` to carry it out on, which holds whatever `model` has learned.

    `describe` is a source's method of that name.
    """
    model = OLS() if model is None else model
    check_regressor(model)
    regressor = regressor_of(model)
    _check_clock(regressor, time)
    settings: dict[str, Any] = {"features": declared_features(features), "missing": missing}
    if formula is not None:
        if target is not None or features is not None:
            raise StreamolsError("a formula names the target and the features, so give neither beside it")
        target, settings["terms"] = cast("str", Formula(formula).target), Formula(formula).terms
    elif target is None:
        target, formula = cast("str | None", regressor.target), _own_formula(regressor)
    if target is None:
        raise StreamolsError("name the column to explain with target=, or give a formula=")
    is_blank = model.is_blank
    used = [name for name in (target, weights, time, *keys_of(model)) if name is not None]
    if is_blank and all(named is None for named in (features, formula, regressor.features, regressor.terms)):
        settings["features"] = _numeric_columns(describe([*used, *exclude]), {*used, *exclude})
    elif exclude:
        raise StreamolsError("columns can be excluded only where the features are not named")
    working = _configured(model, settings | {"target": target}, is_blank)
    plan = Plan(input_columns(working), target, formula, weights, time)
    if target in plan.inputs:
        raise StreamolsError(f"{target!r} is the target, so it cannot also be a feature or a key")
    described = describe(list(plan.columns))
    for name, role in plan.columns.items():
        if role == "number" and described[name] == contents.TEXT:
            advice = f"; to use it as a category, write C({name}) in a formula" * (name in plan.inputs)
            raise StreamolsError(f"the column {name!r} holds text, not numbers{advice}")
    return plan, working


def _own_formula(regressor: Regressor) -> str | None:
    """The formula of a model whose target is an expression, such as log(y), and not a column."""
    if regressor.terms is None:
        return None
    formula = f"{regressor.target} ~ {regressor.terms}"
    try:
        return formula if Formula(formula).target == regressor.target else None
    except StreamolsError:
        return None


def _check_clock(regressor: Regressor, time: str | None) -> None:
    if regressor.timed and time is None:
        raise StreamolsError("a window or half-life in time needs the column of times, as in `time='when'`")
    if time is not None and not regressor.timed:
        raise StreamolsError("a column of times is used only by a window or half-life in time, such as 1h")


def _numeric_columns(described: Mapping[str, str | None], taken: set[str]) -> list[str]:
    features: list[str] = []
    left_out: dict[str, list[str]] = defaultdict(list)
    for name, content in described.items():
        if name not in taken:
            reason = "an index" if content is None and is_index(name) else content
            (left_out[reason] if reason else features).append(name)
    notes = "; ".join(f"{listed(names, None)} ({reason})" for reason, names in left_out.items())
    if not features:
        raise StreamolsError(
            "no numeric column is left to be a feature" + f"; left out: {notes}" * bool(notes)
        )
    if notes:
        log.warning(f"left out of the fit: {notes}")
    return features


def _configured(model: Regression, settings: Mapping[str, Any], is_blank: bool) -> Regression:
    regressor = regressor_of(model)
    changes = {
        name: value for name, value in settings.items() if value not in (None, getattr(regressor, name))
    }
    for name, value in changes.items():
        ours = getattr(regressor, name)
        if name != "missing" and (ours is not None or not (is_blank or name == "target")):
            raise StreamolsError(f"the model already has {name}={ours!r}, so it cannot take {value!r}")
    return copy_with(model, changes, with_rows=not is_blank)
