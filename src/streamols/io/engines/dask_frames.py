"""Dask DataFrames."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from ...data.tables import STATE, Table
from ...data.values import Data
from ...threads import one_thread
from ..column_names import require
from ..opening import schema_of
from ..source import ColumnTypes, Engine, SourceBatch, Summable, partition_bytes
from . import TIES, KeyedJob, PathJob, Predictor
from .dask_arrays import boxed, shared, tree_total

_ORIGIN = "the Dask frame"
_SHARD = "streamols_shard"


class DaskFrame(Engine):
    can_be_read_again = True

    def __init__(self, frame: Data) -> None:
        require(frame.columns, frame.columns, _ORIGIN)
        self._frame = frame

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        return schema_of(Table(make_meta(self._frame)), names, whole, _ORIGIN)

    def _with(self, names: Collection[str]) -> Data:
        require(names, self._frame.columns, _ORIGIN)
        return self._frame[list(names)]  # Dask pushes the choice of columns into the reader

    def first_rows(self, names: Collection[str], count: int) -> Data:
        """From the first partition that has any."""
        parts = self._with(names).partitions
        heads = (
            parts[i].map_partitions(pd.DataFrame.head, count).compute()
            for i in range(self._frame.npartitions)
        )
        return next(filter(len, heads), {})

    def total(self, blank: Summable) -> bytes:
        results = self._with(blank.columns).map_partitions(
            partial(_scan_partition, blank), meta=(None, object), enforce_metadata=False
        )
        return tree_total(blank, results.to_delayed())

    def by_key(self, job: KeyedJob) -> Data:
        # A partition's categories are its own, so its keys travel as their values.
        kinds = {
            name: getattr(kind, "categories", pd.Series([], dtype=kind)).dtype
            for name, kind in make_meta(self._frame)[job.keys].dtypes.items()
        }
        before, after = _typed(kinds | {STATE: object}), _typed(kinds | job.numbers | {STATE: object})
        states = self._with(job.columns).map_partitions(_states, job, before, meta=before)
        return states.shuffle(job.keys, ignore_index=True).map_partitions(_results, job, after, meta=after)

    def paths(self, job: PathJob, starts: list[bytes]) -> Data:
        rows = self._with(job.columns)
        dealt = rows.map_partitions(_dealt, job, meta=make_meta(rows).assign(**{_SHARD: 0, TIES: 0}))
        kinds = {name: kind.to_python() for name, kind in job.fields.items()}
        like = make_meta(rows)[job.kept].assign(**dict.fromkeys(kinds, 0)).astype(kinds)
        return dealt.shuffle(_SHARD).map_partitions(_paths, job, shared(starts), like, meta=like)

    def predict(self, model: Predictor, inputs: list[str], name: str) -> Data:
        return self._with(inputs).map_partitions(_predict_partition, shared(model), name, meta=(name, float))


def _batches(frame: pd.DataFrame) -> list[SourceBatch]:
    # Dask's optimiser joins partitions, so a place within one would mean nothing to the user.
    return [SourceBatch(frame, _ORIGIN, frame.index, unit="index")]


def _scan_partition(blank: Summable, frame: pd.DataFrame) -> pd.Series:
    with one_thread():
        return pd.Series(boxed(partition_bytes(blank, _batches(frame))), dtype=object)


def _typed(kinds: Mapping[str, object]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series([], dtype=kind) for name, kind in kinds.items()})


def _states(frame: pd.DataFrame, job: KeyedJob, like: pd.DataFrame) -> pd.DataFrame:
    with one_thread():
        return job.states(_batches(frame)).to_pandas().astype(like.dtypes)


def _results(states: pd.DataFrame, job: KeyedJob, like: pd.DataFrame) -> pd.DataFrame:
    with one_thread():
        return job.results([states]).to_pandas().astype(like.dtypes)


def _dealt(frame: pd.DataFrame, job: PathJob, partition_info: Data = None) -> pd.DataFrame:
    """The rows with their shards and their places in the whole frame, since a shuffle does not keep their order."""
    places = (partition_info["number"] << 40) + np.arange(len(frame))
    return frame.assign(**{_SHARD: job.shard_of_rows(frame), TIES: places})


def _paths(frame: pd.DataFrame, job: PathJob, starts: list[bytes], like: pd.DataFrame) -> pd.DataFrame:
    parts = []
    for shard, own in frame.groupby(_SHARD):
        rows, path = job.learn(job.fleet(starts[shard]), own, own[TIES].to_numpy())
        parts.append(pd.concat([rows[job.kept], path.to_pandas().set_axis(rows.index)], axis=1))
    return pd.concat(parts) if parts else like


def _predict_partition(frame: pd.DataFrame, model: Predictor, name: str) -> pd.Series:
    with one_thread():
        return pd.Series(model.predict_many(frame) if len(frame) else [], frame.index, float, name)
