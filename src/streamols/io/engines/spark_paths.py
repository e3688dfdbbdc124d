"""`fit_paths` on Spark. Rows travel as parcels of Arrow bytes, one from each task to each shard.

So Spark shuffles and sorts few values, and no column goes through pandas, which would change its type.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import pandas as pd
import pyarrow as pa
from pyspark.sql import types
from pyspark.sql.pandas.types import to_arrow_schema

from ...data.tables import STATE
from ...data.values import Data
from ...errors import StreamolsError
from ..source import changed_setting
from . import TIES, PathJob

Batches = Iterator[pa.RecordBatch]

_PARCELS = "shard int, parcel binary"
# A shard's state, and in JSON the job's settings and the schema of the table of states.
_STORED = "fleet binary, settings string, columns string"
_TYPES = {float: "double", int: "long", bool: "boolean"}
_BATCHES_AT_ONCE = 100  # of Spark's, which have 10,000 rows by default
ROWS_OUT = 10_000


def mapped(frame: Data, task: Callable[[Batches], Batches], schema: Data) -> Data:
    """`mapInArrow`, which by itself takes a dot in a column's name for a field of a struct."""
    names = frame.columns
    numbered = frame.toDF(*map(str, range(len(names))))
    return numbered.mapInArrow(lambda parts: task(part.rename_columns(names) for part in parts), schema)


def paths(rows: Data, job: PathJob, starts: list[bytes]) -> Data:
    """rows: a Spark frame of the job's columns and TIES. starts: each shard's first state."""
    if job.time is None:
        raise StreamolsError("Spark's rows have no order, so name the model's time, as in OLS(time='ts')")
    shards = mapped(rows, partial(_parcels, job), _PARCELS).groupBy("shard")
    if rows.isStreaming:
        columns = types.StructType([rows.schema[name] for name in job.keys]).add(STATE, "binary").json()
        step = partial(_step, job, starts, columns)
        parcels = shards.applyInPandasWithState(step, _PARCELS, _STORED, "append", "NoTimeout")
    else:

        def backtest(key: tuple[int], group: pd.DataFrame) -> pd.DataFrame:
            return _learned(job, job.fleet(starts[key[0]]), group.parcel.dropna())

        parcels = shards.applyInPandas(backtest, _PARCELS)
    schema = types.StructType([types.StructField(name, rows.schema[name].dataType) for name in job.kept])
    for name, kind in job.fields.items():
        schema.add(name, _TYPES[kind.to_python()])
    return parcels.mapInArrow(_unpacked, schema)


def _packed(rows: pa.Table | pa.RecordBatch) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
        writer.write(rows)
    return bytes(sink.getvalue())


def _unpacked(batches: Batches) -> Batches:
    for batch in batches:
        for parcel in batch["parcel"]:
            yield from pa.ipc.open_stream(parcel.as_py())


def _parcels(job: PathJob, batches: Batches) -> Batches:
    """A shard with no rows gets a null, so that a stream's first batch stores every shard, and later ones check it."""
    while some := list(islice(batches, _BATCHES_AT_ONCE)):
        table = pa.Table.from_batches(some).combine_chunks()
        parcels = [_packed(table.take(rows)) if len(rows) else None for rows in job.rows_by_shard(table)]
        shards = pa.array(range(job.shards), pa.int32())
        yield pa.record_batch({"shard": shards, "parcel": pa.array(parcels, pa.binary())})


def _learned(job: PathJob, fleet: Data, parcels: Iterable[bytes]) -> pd.DataFrame:
    """The parcels of output, once a shard's fleet has learned these parcels of input."""
    if not (tables := [pa.ipc.open_stream(parcel).read_all() for parcel in parcels]):
        return pd.DataFrame()
    table = pa.concat_tables(tables).combine_chunks()
    table, path = job.learn(fleet, table, table[TIES].to_numpy())
    output = pa.table([*table.select(job.kept), *path.fill_nan(None).to_arrow()], [*job.kept, *job.fields])
    return pd.DataFrame({"shard": 0, "parcel": list(map(_packed, output.to_batches(ROWS_OUT)))})


def _step(
    job: PathJob, starts: list[bytes], columns: str, key: tuple[int], groups: Iterable[Data], stored: Data
) -> Iterator[pd.DataFrame]:
    """One shard's part of a micro-batch. Spark commits the new state together with the batch's offsets."""
    settings = json.dumps(job.settings)
    state, before, _ = stored.get if stored.exists else (starts[key[0]], settings, columns)
    if cause := changed_setting(json.loads(before), job.settings):
        raise StreamolsError(f"cannot go on from the checkpoint: {cause}")
    parcels = [parcel for group in groups for parcel in group.parcel.dropna()]
    if parcels or not stored.exists:
        output = _learned(job, fleet := job.fleet(state), parcels)
        stored.update((fleet.to_bytes(), settings, columns))
        yield output


def states_in(stored: Data, table_of: Callable[[bytes], pa.Table]) -> Data:
    """The table of states of the shards that Spark's state source has read."""
    shards = stored.select("value.groupState.*")
    if shards.columns != ["fleet", "settings", "columns"] or not (first := shards.select("columns").first()):
        raise StreamolsError("the checkpoint holds no fleet: no batch of fit_paths has been committed there")
    arrow = to_arrow_schema(schema := types.StructType.fromJson(json.loads(first[0])))

    def tables(batches: Batches) -> Batches:
        for table in (table_of(state.as_py()) for batch in batches for state in batch["fleet"]):
            yield from table.cast(arrow).to_batches(ROWS_OUT) if len(table) else ()

    return shards.select("fleet").mapInArrow(tables, schema)
