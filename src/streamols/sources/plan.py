"""From what the user asked for to the columns to read, and a model with those columns fixed."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
    """`inputs` are the columns that the model takes as X; `columns` are all that must be read.

    y is the column `target`, or else the left side of `formula`.
    """

    inputs: Mapping[str, Role]
    target: str
    formula: str | None = None
    weights: str | None = None
    time: str | None = None

    @property
    def columns(self) -> dict[str, Role]:
        numbers = [self.target] if self.formula is None else _parsed(self.formula).target_columns
        others: dict[str | None, Role] = {self.weights: "number", **dict.fromkeys(numbers, "number")}
        others[self.time] = "time"
        return {**self.inputs, **{name: role for name, role in others.items() if name is not None}}

    def response(self, table: Table) -> Any:
        return table.column(self.target) if self.formula is None else _parsed(self.formula).response(table)

    def learn(self, model: Any, frame: Any, path: Mapping[str, bool] | None = None) -> Any:
        """Learn a frame of any library that has `columns`. After an error the model is as it was.

        Given the options of `learn_path` as `path`, this returns the path.
        """
        table = Table(frame)
        extras = {key: name for key, name in (("w", self.weights), ("t", self.time)) if name is not None}
        is_declared = regressor_of(model).features is not None or regressor_of(model).terms is not None
        X = frame if is_declared else {name: table.column(name) for name in self.inputs}
        y, learn = (
            self.response(table),
            model.learn_many if path is None else partial(model.learn_path, **path),
        )
        try:
            return learn(X, y, **{key: table.column(name) for key, name in extras.items()})
        except DataError as error:
            if error.column in extras and error.column not in self.columns:
                raise DataError(error.problem, extras[str(error.column)], error.row) from None
            raise


def _parsed(text: str, sided: bool = True) -> Any:
    from ..inputs.terms.formula import Formula  # its parser is slow to import

    return Formula(text, sided)


def regressor_of(model: Any) -> Any:
    """The model that holds the settings: a `Grouped` has it as its template."""
    return model.model if hasattr(model, "by") else model


def keys_of(model: Any) -> list[str]:
    by = getattr(model, "by", [])
    return list(by) if isinstance(by, list | tuple) else [by]


def input_columns(model: Any) -> dict[str, Role]:
    """The columns that a model's features or terms are made from, and its keys."""
    regressor = regressor_of(model)
    inputs: dict[str, Role]
    if regressor.terms is not None:
        terms = _parsed(regressor.terms, sided=False)
        inputs = {name: "number" if name in terms.numbers else "label" for name in terms.columns}
    else:
        features = _learned_features(model) if regressor.features is None else regressor.features
        inputs = dict.fromkeys(features, "number")
    return inputs | dict.fromkeys(keys_of(model), "label")


def _learned_features(model: Any) -> list[str]:
    features = list(model._store.known() if keys_of(model) else model.weights)
    if not features:
        raise StreamolsError("the model has neither declared nor learned any feature, so it names no columns")
    return features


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
    settings: dict[str, Any] = {"features": declared_features(features), "missing": missing}
    if formula is not None:
        if target is not None or features is not None:
            raise StreamolsError("a formula names the target and the features, so give neither beside it")
        target, settings["terms"] = _parsed(formula).target, _parsed(formula).terms
    elif target is None:
        target, formula = regressor.target, _own_formula(regressor)
    if target is None:
        raise StreamolsError("name the column to explain with target=, or give a formula=")
    is_blank = _is_blank(model)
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
        if role == "number" and described[name] == "text":
            advice = f"; to use it as a category, write C({name}) in a formula" * (name in plan.inputs)
            raise StreamolsError(f"the column {name!r} holds text, not numbers{advice}")
    return plan, working


def _own_formula(regressor: Any) -> str | None:
    """The formula of a model whose target is an expression, such as log(y), and not a column."""
    if regressor.terms is None:
        return None
    formula = f"{regressor.target} ~ {regressor.terms}"
    try:
        return formula if _parsed(formula).target == regressor.target else None
    except StreamolsError:
        return None


def _is_blank(model: Any) -> bool:
    blank = model.clone()
    blank.notes = model.notes
    return bool(blank.to_bytes() == model.to_bytes())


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
