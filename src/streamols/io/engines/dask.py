"""Dask DataFrames; and Dask arrays, where the target, weights and times are further arrays."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from ...data.tables import STATE, Table
from ...data.values import Data
from ...errors import StreamolsError
from ...threads import one_thread
from ..column_names import require
from ..opening import schema_of
from ..source import NUMBERS, ColumnTypes, Engine, SourceBatch, Summable, partition_bytes, sum_of
from . import TIES

if TYPE_CHECKING:
    from ...fitting.distributed import ByKey, ShardedPaths

_FRAME, _ARRAY = "the Dask frame", "the Dask array"
_SHARD = "streamols_shard"
_FAN_IN = 16


def _shared(model: object) -> Data:
    """A model as one node of the graph, so that it goes to each worker once and not with every task."""
    return dask.delayed(model, traverse=False)


def _boxed(result: bytes, ndim: int = 1) -> np.ndarray:
    """A result as the one item of an array, which can be a block of a Dask collection."""
    return np.array(result, dtype=object, ndmin=ndim)


def _merge(blank: Summable, *boxes: Data) -> np.ndarray:
    return _boxed(sum_of(blank, (box.item() for box in boxes)))


def _tree_total(blank: Summable, boxes: Sequence[Data]) -> bytes:
    """Compute the sum of delayed results. Only that sum comes back to the caller's process."""
    merge = dask.delayed(partial(_merge, blank))
    while len(boxes) > 1:
        boxes = [merge(*boxes[at : at + _FAN_IN]) for at in range(0, len(boxes), _FAN_IN)]
    return bytes(boxes[0].compute().item())


class DaskFrame(Engine):
    def __init__(self, frame: Data) -> None:
        require(frame.columns, frame.columns, _FRAME)
        self._frame = frame

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        return schema_of(Table(make_meta(self._frame)), names, whole, _FRAME)

    def _with(self, names: Collection[str]) -> Data:
        require(names, self._frame.columns, _FRAME)
        return self._frame[list(names)]  # Dask pushes the choice of columns into the reader

    def first_rows(self, names: Collection[str], count: int) -> Data:
        """From the first partition that has any."""
        heads = self._with(names).map_partitions(pd.DataFrame.head, count).to_delayed()
        return next(filter(len, (head.compute() for head in heads)), {})

    def total(self, blank: Summable) -> bytes:
        rows, scan = self._with(blank.columns), partial(_scan_partition, blank)
        results = rows.map_partitions(scan, meta=(None, object), enforce_metadata=False)
        return _tree_total(blank, results.to_delayed())

    def by_key(self, job: "ByKey") -> Data:
        rows = self._with(job.columns)
        # A partition's categories are its own, so its keys travel as their values.
        keys = {name: getattr(rows[name].dtype, "categories", rows[name]).dtype for name in job.keys}
        states = _tables(rows, lambda part: job.states(_batches(part)), keys | {STATE: object})
        shuffled = states.shuffle(job.keys, ignore_index=True)
        return _tables(shuffled, lambda part: job.results([part]), keys | job.numbers | {STATE: object})

    def paths(self, job: "ShardedPaths", starts: list[bytes]) -> Data:
        rows = self._with(job.columns)
        dealt = rows.map_partitions(_dealt, job, meta=make_meta(rows).assign(**{_SHARD: 0, TIES: 0}))
        like = make_meta(rows)[job.kept].assign(**dict.fromkeys(job.fields, 0)).astype(job.types)
        return dealt.shuffle(_SHARD).map_partitions(_paths, job, _shared(starts), like, meta=like)

    def predict(self, model: object, inputs: list[str], name: str) -> Data:
        return self._with(inputs).map_partitions(_predict_partition, _shared(model), name, meta=(name, float))


def _batches(frame: pd.DataFrame) -> list[SourceBatch]:
    # Dask's optimiser joins partitions, so a place within one would mean nothing to the user.
    return [SourceBatch(frame, _FRAME, frame.index, unit="index")]


def _scan_partition(blank: Summable, frame: pd.DataFrame) -> pd.Series:
    with one_thread():
        return pd.Series(_boxed(partition_bytes(blank, _batches(frame))), dtype=object)


def _tables(frame: Data, work: Callable[[pd.DataFrame], Data], types: Mapping[str, object]) -> Data:
    """A lazy frame, with columns of these types, of the Arrow table that `work` makes of each partition."""

    def task(part: pd.DataFrame) -> pd.DataFrame:
        with one_thread():
            return work(part).to_pandas().astype(types)

    return frame.map_partitions(task, meta=pd.DataFrame(columns=list(types)).astype(types))


def _dealt(frame: pd.DataFrame, job: "ShardedPaths", partition_info: Data = None) -> pd.DataFrame:
    """The rows with their shards and their places in the whole frame, since a shuffle does not keep their order."""
    places = (partition_info["number"] << 40) + np.arange(len(frame))
    return frame.assign(**{_SHARD: job.shard_of_rows(frame), TIES: places})


def _paths(frame: pd.DataFrame, job: "ShardedPaths", starts: list[bytes], like: pd.DataFrame) -> pd.DataFrame:
    parts = []
    for shard, rows in frame.groupby(_SHARD):
        rows, path = job.learn(job.fleet(starts[shard]), rows)
        parts.append(pd.concat([rows[job.kept], path.to_pandas().set_axis(rows.index)], axis=1))
    return pd.concat(parts) if parts else like


def _predict_partition(frame: pd.DataFrame, model: Data, name: str) -> pd.Series:
    with one_thread():
        return pd.Series(model.predict_many(frame) if len(frame) else [], frame.index, float, name)


class DaskArrays(Engine):
    """X's columns are named 0, 1, ..., unless `features` gives each of them another name, in order."""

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
        """The array that was given as `keyword`, which is cut into the same blocks as X."""
        X, column = self._X, da.asarray(column)
        if name in self._names:
            raise StreamolsError(f"{name!r} is the name of the {keyword}, so it cannot also be a feature")
        if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
            raise StreamolsError(f"the {keyword} must be one column, but its shape is {column.shape}")
        column = column[:, None] if column.ndim == 1 else column
        if not math.isnan(X.shape[0] + column.shape[0]):
            if len(column) != len(X):
                raise StreamolsError(f"X has {len(X)} rows, but the {keyword} has {len(column)}")
            column = column.rechunk((X.chunks[0], 1))
        if column.numblocks[0] != X.numblocks[0]:
            problem = f"X and the {keyword} have different blocks of unknown size"
            raise StreamolsError(f"{problem}; call compute_chunk_sizes()")
        self._beside[name] = column

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        require(names, [*self._names, *self._beside], _ARRAY)
        return dict.fromkeys([*self._names, *self._beside], NUMBERS)

    def total(self, blank: Summable) -> bytes:
        first_rows = da.from_array(np.cumsum([0, *self._X.chunks[0][:-1]])[:, None], chunks=1)
        task = partial(_scan_block, blank, list(self.schema(blank.columns)))
        blocks = first_rows, self._X, *self._beside.values()
        results = da.map_blocks(task, *blocks, chunks=(1, 1), meta=_boxed(b"", 2))
        return _tree_total(blank, list(results.to_delayed().ravel()))

    def predict(self, model: object, inputs: list[str]) -> Data:
        task = partial(_predict_block, list(self.schema(inputs)))
        return self._X.map_blocks(task, _shared(model), drop_axis=1, meta=np.empty(0))


def _scan_block(blank: Summable, names: list[str], first_row: Data, *blocks: Data, block_id: Data) -> Data:
    """first_row: (1, 1), NaN if the blocks' sizes are unknown. blocks: (rows, columns), of X and the other arrays."""
    columns = dict(zip(names, (column for block in blocks for column in block.T), strict=True))
    row = first_row.item()
    origin, row = (f"{_ARRAY}, block {block_id[0]}", 0) if math.isnan(row) else (_ARRAY, int(row))
    batch = SourceBatch(columns, origin, range(row, row + max(map(len, blocks))))
    with one_thread():
        return _boxed(partition_bytes(blank, [batch]), 2)


def _predict_block(names: list[str], block: np.ndarray, model: Data) -> Data:
    with one_thread():
        return model.predict_many(dict(zip(names, block.T, strict=True)))
