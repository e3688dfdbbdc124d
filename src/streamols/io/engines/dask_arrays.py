"""Dask arrays: X, with the target, weights and times as further arrays. Frames share their tree of merges."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import dask
import dask.array as da
import numpy as np

from ...data.values import Data
from ...errors import StreamolsError
from ...threads import one_thread
from ..column_names import require
from ..source import NUMBERS, ColumnTypes, Engine, SourceBatch, Summable, partition_bytes, sum_of
from . import Predictor

_ORIGIN = "the Dask array"
FAN_IN = 16


def shared(model: object) -> Data:
    """A model as one node of the graph, so that it goes to each worker once and not with every task."""
    return dask.delayed(model, traverse=False)


def boxed(result: bytes, ndim: int = 1) -> np.ndarray:
    """A result as the one item of an array, which can be a block of a Dask collection."""
    return np.array(result, dtype=object, ndmin=ndim)


def _merge(blank: Summable, *boxes: Data) -> np.ndarray:
    return boxed(sum_of(blank, (box.item() for box in boxes)))


def tree_total(blank: Summable, boxes: Sequence[Data]) -> bytes:
    """Compute the sum of delayed results. Only that sum comes back to the caller's process."""
    merge = dask.delayed(partial(_merge, blank))
    while len(boxes) > 1:
        boxes = [merge(*boxes[at : at + FAN_IN]) for at in range(0, len(boxes), FAN_IN)]
    return bytes(boxes[0].compute().item())


class DaskArrays(Engine):
    """X's columns are named 0, 1, ..., unless `features` gives each of them another name, in order."""

    can_be_read_again = True

    def __init__(self, X: Data, features: Sequence[Data] | None) -> None:
        if X.ndim not in (1, 2):
            raise StreamolsError(f"X must have rows and columns, but its shape is {X.shape}")
        self._X = X[:, None] if X.ndim == 1 else X.rechunk({1: -1})
        self._names: Sequence[Data] = range(self._X.shape[1])
        if features is not None and not set(features) <= set(self._names):
            if len(features) != len(self._names):
                raise StreamolsError(f"X has {len(self._names)} columns for {len(features)} features")
            self._names = features
        self._beside: dict[str, Data] = {}

    def add_column(self, name: str, keyword: str, column: Data) -> None:
        if name in self._names:
            raise StreamolsError(f"{name!r} is the name of the {keyword}, so it cannot also be a feature")
        self._beside[name] = self._aligned(keyword, da.asarray(column))

    def _aligned(self, keyword: str, column: Data) -> Data:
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

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        require(names, [*self._names, *self._beside], _ORIGIN)
        return dict.fromkeys([*self._names, *self._beside], NUMBERS)

    def total(self, blank: Summable) -> bytes:
        first_rows = da.from_array(np.cumsum([0, *self._X.chunks[0][:-1]])[:, None], chunks=1)
        task = partial(_scan_block, blank, list(self.schema(blank.columns)))
        blocks = first_rows, self._X, *self._beside.values()
        results = da.map_blocks(task, *blocks, chunks=(1, 1), meta=boxed(b"", 2))
        return tree_total(blank, list(results.to_delayed().ravel()))

    def predict(self, model: Predictor, inputs: list[str]) -> Data:
        task = partial(_predict_block, list(self.schema(inputs)))
        return self._X.map_blocks(task, shared(model), drop_axis=1, meta=np.empty(0))


def _scan_block(
    blank: Summable, names: list[str], first_row: np.ndarray, *blocks: np.ndarray, block_id: tuple[int, int]
) -> np.ndarray:
    columns = dict(zip(names, (column for block in blocks for column in block.T), strict=True))
    row = first_row.item()
    origin, row = (f"{_ORIGIN}, block {block_id[0]}", 0) if math.isnan(row) else (_ORIGIN, int(row))
    batch = SourceBatch(columns, origin, range(row, row + max(map(len, blocks))))
    with one_thread():
        return boxed(partition_bytes(blank, [batch]), 2)


def _predict_block(names: list[str], block: np.ndarray, model: Predictor) -> Data:
    with one_thread():
        return model.predict_many(dict(zip(names, block.T, strict=True)))
