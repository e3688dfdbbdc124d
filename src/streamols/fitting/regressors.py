"""All that the sources know of models: a regressor and a `Grouped` of them alike."""

import copy
import re
from collections.abc import Mapping
from typing import cast

from ..errors import MergeError, StreamolsError
from ..models.grouped import Grouped
from ..models.model import effect_keys
from ..models.regressor import Regressor
from ..provenance import Notes
from ..sources.decoder import KINDS
from ..sources.key_cells import VALUES, VERBATIM
from ..sources.read_options import MISSING
from ..sources.roles import input_roles
from ..sources.source import TEXT, Role

AnyRegressor = Regressor | Grouped


def checked_regression(model: object) -> AnyRegressor:
    if not isinstance(model, AnyRegressor):
        raise StreamolsError(f"the model must be one of streamols' regressors, not {type(model).__name__}")
    return model


def regressor_of(model: AnyRegressor) -> Regressor:
    """The model that holds the settings: a `Grouped` has it as its template."""
    return model.model if isinstance(model, Grouped) else model


def keys_of(model: AnyRegressor) -> list[str]:
    by = model.by if isinstance(model, Grouped) else []
    return cast("list[str]", list(by) if isinstance(by, list) else [by])


def keys_by_column(model: AnyRegressor) -> dict[str, tuple[object, ...]]:
    by, keys = (
        keys_of(model),
        cast("list[tuple[object, ...]]", model.keys() if isinstance(model, Grouped) else []),
    )
    return dict(zip(by, zip(*keys, strict=True) if len(by) > 1 else [tuple(keys)], strict=False))


def input_columns(model: AnyRegressor) -> dict[str, Role]:
    """The columns that a model's features or terms are made from, and its keys."""
    if not (inputs := input_roles(model.spec, model.feature_names)) and model.spec.design.open:
        raise StreamolsError("the model has neither declared nor learned any feature, so it names no columns")
    return inputs | dict.fromkeys(keys_of(model), "label")


def key_kinds(model: AnyRegressor) -> Notes:
    """The note by which a file's cells become the keys that the model already has, wherever it got them."""
    kinds = dict.fromkeys(model.notes.get("streamols.text", ()), TEXT)  # the note of format version 1
    for name, keys in (*effect_keys(model).items(), *keys_by_column(model).items()):
        if keys and all(isinstance(key, str) for key in keys):
            kinds[name] = TEXT if set(MISSING[1:]).isdisjoint(keys) else VERBATIM
        elif keys:
            kinds[name] = VALUES
    kinds |= model.notes.get(KINDS, {})
    return {KINDS: kinds} if kinds else {}


def refuse_respelt_keys(model: AnyRegressor) -> None:
    """In format version 1, a topic's keys true and 2.5 were text. New rows would not join those groups."""
    if "streamols.kafka" in model.notes and KINDS not in model.notes:
        names = repr([keys_by_column(model), model.feature_names])
        if key := re.search(r"(?:'|\[(?:T\.)?)(true|false|-?\d+\.\d+|-?\d{19,})['\]]", names):
            raise StreamolsError(
                f"cannot resume: the model holds the key {key[1]} as text, but a key now keeps its JSON type"
            )


def is_mergeable(model: AnyRegressor) -> bool:
    try:
        model.check_mergeable()
    except MergeError:
        return False
    return True


def copy_with(model: AnyRegressor, changes: Mapping[str, object], with_rows: bool) -> AnyRegressor:
    """A copy with these of the regressor's settings changed. It has the model's notes."""
    if isinstance(model, Grouped):
        changes = {"model": model.model.clone(dict(changes))}
    copied = model.clone(dict(changes), include_attributes=with_rows)
    copied.notes = copy.deepcopy(model.notes)
    return copied
