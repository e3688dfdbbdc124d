"""Dask arrays: X, with the target, weights and times as further arrays."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np

from ...errors import StreamolsError
from ...inputs.design import declared_features
from ...threads import one_thread
from ..names import require
from ..plan import Plan
from .dask_tree import boxed, shared, tree_total
from .shards import state_of

_ORIGIN = "the Dask array"


class DaskArrays:
    """X's columns are named 0, 1, ..., unless `features` gives each of them another name, in order."""

    def __init__(self, X: Any, features: Sequence[Any] | None) -> None:
        if X.ndim not in (1, 2):
            raise StreamolsError(f"X must have rows and columns, but its shape is {X.shape}")
        self._X = X[:, None] if X.ndim == 1 else X.rechunk({1: -1})
        self._names: Sequence[Any] = range(self._X.shape[1])
        if features is not None and not set(features) <= set(self._names):
            if len(features) != len(self._names):
                raise StreamolsError(f"X has {len(self._names)} columns for {len(features)} features")
            self._names = features
        self._beside: dict[str, Any] = {}

    @classmethod
    def for_fit(cls, X: Any, regressor: Any, request: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The engine, and the request with names in place of its arrays."""
        if request["target"] is None or isinstance(request["target"], str):
            raise StreamolsError("with a Dask array, the target is an array too, as in fit(X, y)")
        features = declared_features(request["features"])
        engine = cls(X, regressor.features if features is None else features)
        names = {"target": regressor.target or "y", "weights": "w", "time": "t"}
        names = {keyword: name for keyword, name in names.items() if request[keyword] is not None}
        for keyword, name in names.items():
            if name in engine._names:
                raise StreamolsError(f"{name!r} is the name of the {keyword}, so it cannot also be a feature")
            engine._beside[name] = engine._aligned(keyword, da.asarray(request[keyword]))
        return engine, request | names | {"features": features}

    def _aligned(self, keyword: str, column: Any) -> Any:
        """A column cut into the same blocks as X."""
        if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
            raise StreamolsError(f"the {keyword} must be one column, but its shape is {column.shape}")
        X, column = self._X, column[:, None] if column.ndim == 1 else column
        if math.isnan(X.shape[0] + column.shape[0]):
            if column.numblocks[0] != X.numblocks[0]:
                raise StreamolsError(
                    f"X and the {keyword} have different blocks of unknown size; call compute_chunk_sizes()"
                )
            return column
        if len(column) != len(X):
            raise StreamolsError(f"X has {len(X)} rows, but the {keyword} has {len(column)}")
        return column.rechunk((X.chunks[0], 1))

    def describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        described = dict.fromkeys([*self._names, *self._beside])
        require(names, described, _ORIGIN)
        return described

    def state(self, plan: Plan, blank: Any) -> bytes:
        first_rows = da.from_array(np.cumsum([0, *self._X.chunks[0][:-1]])[:, None], chunks=1)
        learn = partial(_learn_block, plan, blank, [*self._names, *self._beside])
        blocks = first_rows, self._X, *self._beside.values()
        states = da.map_blocks(learn, *blocks, chunks=(1, 1), meta=boxed(b"", 2))
        return tree_total(list(states.to_delayed().ravel()))

    def predict(self, model: Any, inputs: list[str], name: str) -> Any:
        guess = partial(_predict_block, self._names)
        return self._X.map_blocks(guess, shared(model), drop_axis=1, meta=np.empty(0))


def _learn_block(
    plan: Plan,
    blank: Any,
    names: list[Any],
    first_row: np.ndarray,
    *blocks: np.ndarray,
    block_id: tuple[int, int],
) -> np.ndarray:
    columns = dict(zip(names, (column for block in blocks for column in block.T), strict=True))
    row = first_row.item()
    origin, row = (f"{_ORIGIN}, block {block_id[0]}", 0) if math.isnan(row) else (_ORIGIN, int(row))
    with one_thread():
        return boxed(state_of(plan, blank, [(columns, max(map(len, blocks)))], origin, row), 2)


def _predict_block(names: Sequence[Any], block: np.ndarray, model: Any) -> Any:
    with one_thread():
        return model.predict_many(dict(zip(names, block.T, strict=True)))
