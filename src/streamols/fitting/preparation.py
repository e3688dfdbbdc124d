"""From what the user asked for to a `Learning`: a model with its columns fixed, fresh or from a checkpoint."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from .. import provenance
from ..errors import StreamolsError
from ..formulas.formula import Formula
from ..inputs.design import declared_features
from ..inputs.keys import key_parts
from ..inputs.values import Name, refuse_values
from ..models.model import load
from ..sources.column_names import is_index, listed
from ..sources.roles import input_roles, target_formula
from ..sources.scan import Engine
from ..sources.source import NUMBERS, TEXT, ColumnTypes, Resumable, Source, log
from .fold_dealing import FOLD
from .learning import Learning
from .regressors import (
    AnyRegressor,
    checked_regression,
    copy_with,
    input_columns,
    keys_of,
    refuse_respelt_keys,
    regressor_of,
)

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """The keywords of `fit` that say what to learn."""

    target: str | None = None
    formula: str | None = None
    features: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    weights: str | None = None
    time: str | None = None
    missing: str | None = None
    required: Sequence[str] = ()
    folds: int | None = None
    effects: Sequence[str] = ()  # to add to the formula


def prepare(source: Source | Engine, model: AnyRegressor, request: Request, check: bool = True) -> Learning:
    """A learning on a copy of `model`, which holds whatever `model` has learned."""
    regressor, is_blank = regressor_of(model), model.is_blank
    refuse_respelt_keys(model)
    for name in request.target, request.weights, request.time:
        refuse_values("target, weights and time", name)
    request = replace(request, time=cast("str | None", regressor.time)) if request.time is None else request
    if regressor.timed and request.time is None:
        raise StreamolsError("a window or half-life in time needs the column of times, as in `time='when'`")
    if request.time is not None and not regressor.timed:
        raise StreamolsError("a column of times is used only by a window or half-life in time, such as 1h")
    target, formula = _target(model, request)
    terms = None if request.formula is None else Formula(request.formula).terms
    features, schema = declared_features(request.features), None
    if is_blank and all(named is None for named in (features, terms, regressor.features, regressor.terms)):
        used = (
            target,
            request.weights,
            request.time,
            *keys_of(model) * (not request.folds),
            *request.exclude,
        )
        used += (
            *request.required,
            *(part for effect in request.effects for part in key_parts(effect)),
        )
        taken = [name for name in used if name is not None]
        features = _numeric_columns(schema := source.schema(taken, whole=True), taken)
    elif request.exclude:
        raise StreamolsError("columns can be excluded only where the features are not named")
    if request.effects:
        terms, features = _with_effects(terms, features or (), request.effects), None
    settings = {"features": features, "terms": terms, "target": target, "missing": request.missing}
    changes = {name: new for name, new in settings.items() if new not in (None, getattr(regressor, name))}
    for name, new in changes.items():
        ours = getattr(regressor, name)
        if name != "missing" and (ours is not None or not (is_blank or name == "target")):
            raise StreamolsError(f"the model already has {name}={ours!r}, so it cannot take {new!r}")
    working = copy_with(model, changes, with_rows=not is_blank)
    learning = Learning(
        working,
        input_columns(working),
        target,
        formula,
        request.weights,
        request.time,
        request.required,
        request.folds or 0,
    )
    if request.weights is not None:
        working.notes[provenance.WEIGHTS] = request.weights
    if request.folds and FOLD in (target, *input_roles(working.spec, ())):
        raise StreamolsError(
            f"the folds are kept under the name {FOLD!r}, so the fit cannot use such a column"
        )
    if target in learning.inputs:
        raise StreamolsError(f"{target!r} is the target, so it cannot also be a feature or a key")
    if check and not provenance.recorded(model.notes):  # a topic that was begun may have no messages now
        _refuse_text(schema or source.schema(learning.columns), learning)
    return learning


def resume(source: Resumable, model: AnyRegressor, request: Request, checkpoint: FilePath | None) -> Learning:
    """`prepare`, but going on from a checkpoint if that exists and was made in just this way."""
    if checkpoint is None or not os.path.exists(checkpoint):
        return prepare(source, model, request)
    saved = checked_regression(load(checkpoint))
    regressor, features = regressor_of(model), regressor_of(saved).features
    named = (request.features, request.formula, regressor.features, regressor.terms)
    if not source.can_be_read_again and features is not None and all(name is None for name in named):
        # The rows that chose the features are gone.
        request = replace(
            request, features=[str(f) for f in features if f not in request.exclude], exclude=()
        )
    learning = prepare(source, model, request, check=False)
    differences = (f"its model and this one differ in {d}" for d in saved.differences(learning.model))
    if cause := source.mismatch(learning.columns, saved.notes) or next(differences, None):
        raise StreamolsError(
            f"cannot resume from {checkpoint}: {cause}. To start afresh, delete it or name another"
        )
    refuse_respelt_keys(saved)
    return replace(learning, model=saved)


def _target(model: AnyRegressor, request: Request) -> tuple[str, str | None]:
    """The target's name, and the formula if that is an expression, such as log(y), and not a column."""
    if request.formula is not None:
        if request.target is not None or request.features is not None:
            raise StreamolsError("a formula names the target and the features, so give neither beside it")
        return cast("str", Formula(request.formula).target), request.formula
    if request.target is not None:
        return request.target, None
    target, terms = cast("str | None", regressor_of(model).target), regressor_of(model).terms
    if target is None:
        raise StreamolsError("name the column to explain with target=, or give a formula=")
    return target, target_formula(target, terms)


def _with_effects(terms: str | None, features: Sequence[Name], effects: Sequence[str]) -> str:
    named = ("^".join(f"`{part}`" for part in key_parts(effect)) for effect in effects)
    terms = terms or " + ".join(f"`{name}`" for name in features) or "1"
    return f"{terms} {'+' if Formula(terms, sided=False).effects else '|'} {' + '.join(named)}"


def _numeric_columns(schema: ColumnTypes, taken: list[str]) -> list[str]:
    columns: dict[str, list[str]] = defaultdict(list)
    for name, content in schema.items():
        if name not in taken:
            columns["an index" if content == NUMBERS and is_index(name) else content].append(name)
    features = columns.pop(NUMBERS, [])
    notes = "; ".join(f"{listed(names, 100)} ({reason})" for reason, names in columns.items())
    if not features:
        raise StreamolsError(
            "no numeric column is left to be a feature" + f"; left out: {notes}" * bool(notes)
        )
    if notes:
        log.warning(f"left out of the fit: {notes}")
    return features


def _refuse_text(schema: ColumnTypes, learning: Learning) -> None:
    for name, role in learning.columns.items():
        if role in ("number", "weight") and schema[name] == TEXT:
            advice = f"; to use it as a category, write C({name}) in a formula" * (name in learning.inputs)
            raise StreamolsError(f"the column {name!r} holds text, not numbers{advice}")
