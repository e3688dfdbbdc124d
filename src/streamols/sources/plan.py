"""From what the user asked for to the columns to read, and a model with those columns fixed."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DataError, StreamolsError
from ..inputs.design import declared_features
from ..inputs.tables import Table
from ..models.ols import OLS
from .batch import Role, log
from .names import is_index, listed

Describe = Callable[[Sequence[str]], Mapping[str, str | None]]


@dataclass(frozen=True)
class Plan:
    """`inputs` are the columns that the model takes as X; `columns` are all that must be read."""

    inputs: Mapping[str, Role]
    target: str
    weights: str | None = None
    time: str | None = None

    @property
    def columns(self) -> dict[str, Role]:
        others: dict[str | None, Role] = {self.weights: "number", self.time: "time"}
        return {**self.inputs, self.target: "number", **{k: v for k, v in others.items() if k is not None}}

    def learn(self, model: Any, frame: Any) -> None:
        """Learn a frame of any library that has `columns`. After an error the model is as it was."""
        table = Table(frame)
        extras = {key: name for key, name in (("w", self.weights), ("t", self.time)) if name is not None}
        X = {name: table.column(name) for name in self.inputs} if self.inputs else frame
        try:
            model.learn_many(X, table.column(self.target), **{k: table.column(n) for k, n in extras.items()})
        except DataError as error:
            if error.column in extras and error.column not in self.columns:
                raise DataError(error.problem, extras[str(error.column)], error.row) from None
            raise


def regressor_of(model: Any) -> Any:
    """The model that holds the settings: a `Grouped` has it as its template."""
    return model.model if hasattr(model, "by") else model


def keys_of(model: Any) -> list[str]:
    by = getattr(model, "by", [])
    return list(by) if isinstance(by, list | tuple) else [by]


def input_columns(model: Any) -> dict[str, Role]:
    """The columns that a model's features or terms are made from, and its keys."""
    regressor = regressor_of(model)
    features = regressor.features if regressor.features is not None else getattr(model, "weights", ())
    inputs: dict[str, Role] = dict.fromkeys(features, "number")
    return inputs | dict.fromkeys(keys_of(model), "label")


def prepare(
    describe: Describe,
    model: Any = None,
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
    regressor = regressor_of(model)
    if not hasattr(regressor, "terms"):
        raise StreamolsError(f"model must be one of streamols' regressors, not {type(model).__name__}")
    _check_clock(regressor, time)
    target = regressor.target if target is None else target
    if target is None:
        raise StreamolsError("name the column to explain with target=, or give a formula=")
    settings: dict[str, Any] = {"target": target, "features": declared_features(features), "missing": missing}
    is_blank = model.clone(include_attributes=True).to_bytes() == model.clone().to_bytes()
    used = [name for name in (target, weights, time, *keys_of(model)) if name is not None]
    if features is None and regressor.features is None and regressor.terms is None and is_blank:
        settings["features"] = _numeric_columns(describe([*used, *exclude]), {*used, *exclude})
    elif exclude:
        raise StreamolsError("columns can be excluded only where the features are not named")
    working = _configured(model, settings, is_blank)
    plan = Plan(input_columns(working), target, weights, time)
    if target in plan.inputs:
        raise StreamolsError(f"{target!r} is the target, so it cannot also be a feature or a key")
    described = describe(list(plan.columns))
    for name, role in plan.columns.items():
        if role == "number" and described[name] == "text":
            advice = f"; to use it as a category, write C({name}) in a formula" * (name in plan.inputs)
            raise StreamolsError(f"the column {name!r} holds text, not numbers{advice}")
    return plan, working


def _check_clock(regressor: Any, time: str | None) -> None:
    is_timed = getattr(regressor, "timed", False)
    if is_timed and time is None:
        raise StreamolsError("a window or half-life in time needs the column of times, as in `time='when'`")
    if time is not None and not is_timed:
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


def _configured(model: Any, settings: Mapping[str, Any], is_blank: bool) -> Any:
    regressor = regressor_of(model)
    changes = {
        name: value for name, value in settings.items() if value not in (None, getattr(regressor, name))
    }
    for name, value in changes.items():
        ours = getattr(regressor, name)
        if name != "missing" and (ours is not None or not (is_blank or name == "target")):
            raise StreamolsError(f"the model already has {name}={ours!r}, so it cannot take {value!r}")
    if not changes:
        return copy.deepcopy(model)
    if regressor is not model:
        changes = {"model": regressor.clone(changes)}
    working = model.clone(changes, include_attributes=not is_blank)
    working.notes = copy.deepcopy(model.notes)
    return working


def adopt(model: Any, working: Any) -> Any:
    """Make the caller's model the one that `prepare` gave, once all has gone well."""
    if model is None:
        return working
    with model._lock:
        vars(model).update(vars(working), _lock=model._lock)
    return model
