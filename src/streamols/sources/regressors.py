"""A regressor and a `Grouped` of them alike: their settings, and the columns that they read."""

import copy
from typing import Any

from ..errors import StreamolsError
from ..formulas.formula import Formula
from ..models.grouped import Grouped
from ..models.regressor import Regressor
from .batch import Role

Regression = Regressor | Grouped


def check_regressor(model: object) -> None:
    if not isinstance(model, Regression):
        raise StreamolsError(f"model must be one of streamols' regressors, not {type(model).__name__}")


def regressor_of(model: Regression) -> Regressor:
    """The model that holds the settings: a `Grouped` has it as its template."""
    return model.model if isinstance(model, Grouped) else model


def keys_of(model: Regression) -> list[Any]:
    if not isinstance(model, Grouped):
        return []
    return list(model.by) if isinstance(model.by, list) else [model.by]


def input_columns(model: Regression) -> dict[str, Role]:
    """The columns that a model's features or terms are made from, and its keys."""
    regressor = regressor_of(model)
    inputs: dict[Any, Role]
    if regressor.terms is not None:
        terms = Formula(regressor.terms, sided=False)
        inputs = {name: "number" if name in terms.numbers else "label" for name in terms.columns}
    elif regressor.features is not None:
        inputs = dict.fromkeys(regressor.features, "number")
    elif not (inputs := dict.fromkeys(model.feature_names, "number")):
        raise StreamolsError("the model has neither declared nor learned any feature, so it names no columns")
    return inputs | dict.fromkeys(keys_of(model), "label")


def copy_with(model: Regression, changes: dict[str, Any], with_rows: bool) -> Regression:
    """A copy with these of the regressor's settings changed. It has the model's notes."""
    if isinstance(model, Grouped):
        changes = {"model": model.model.clone(changes)}
    copied = model.clone(changes, include_attributes=with_rows)
    copied.notes = copy.deepcopy(model.notes)
    return copied
