"""Several targets in one model, which holds all but the first as features; and a model for each, made from that."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.scatter import zero_sums
from ..core.state import State
from ..data.values import Name
from ..effects.effect_sums import EffectSums
from ..store.spec import Spec
from .model import Model
from .store import Store

# The state has a sum for every pair of a block's targets, so their cost is linear only over blocks of a fixed size.
BLOCK_TARGETS = 32


def can_share(spec: Spec) -> bool:
    """Whether `share_out` serves a model with these settings: its state is a plain sum, and only a gap drops a row."""
    return spec.is_plain_sum and not (spec.screens or spec.invalid == "drop")


def share_out(shared: Model, carried: Sequence[Name], models: Sequence[Model]) -> None:
    """Add the rows of `shared` to a model for each target: its target first, then the features `carried`."""
    if not carried:
        return models[0]._store.merge(shared._store)
    table, by = shared._store.table, shared._store.by
    names = tuple(name for name in table.names if name not in carried)
    states = [table.state(code) for code in range(table.count)]
    saved = shared._store.export() | {"names": names}
    for model, target in zip(models, [None, *carried], strict=True):
        parts = [_of_target(state, names, target) for state in states]
        if "statistics" in saved:
            saved["statistics"] = [part.export() for part in parts]
        else:
            saved["cells"] = np.array([part.cells.ravel() for part in parts])
        model._store.merge(Store(model.spec, by).restored(saved))
    return None


def _of_target(state: State, names: tuple[Name, ...], target: Name) -> State:
    """The state of these features, and of the target in the feature `target`; None keeps the state's target."""
    columns = [*state.positions(names), state.size - 1 if target is None else state.positions([target])[0]]
    plain = state.plain.select(names, columns)
    if not isinstance(state, EffectSums):
        return plain
    sums = state.sums
    totals, held = zero_sums(len(sums.totals), len(names) + 3), np.array([0, *columns, state.size])
    totals[:, :, np.flatnonzero(held >= 0)] = sums.totals[:, :, held[held >= 0]]
    return EffectSums(names, plain.matrix, state.effects, [replace(sums, names=names, totals=totals)])
