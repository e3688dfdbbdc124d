"""Spark DataFrames, through the DataFrame API alone, which Spark Connect also has.

For `fit_paths`, rows travel as parcels of Arrow bytes, one from each task to each shard. So Spark shuffles and sorts
few values, and no column goes through pandas, which would change its type.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import functions, types
from pyspark.sql.pandas.types import to_arrow_schema

from ...data.tables import STATE
from ...data.values import Data
from ...errors import StreamolsError
from .. import source
from ..column_names import require
from ..source import Columns, ColumnTypes, SourceBatch, SourceError, Summable
from . import TIES

if TYPE_CHECKING:
    from ...fitting.distributed import ByKey, ShardedPaths

Batches = Iterator[pa.RecordBatch]

_ORIGIN = "the Spark frame"
_RESULTS, _PARCELS = "branch int, result binary", "shard int, parcel binary"
# A shard's state, the schema of the table of states in JSON, and the job's settings.
_STORED = "fleet binary, columns string, shards int, time string, weights string"
_REFUSAL = "streamols refused the data: "
_TIMES = (types.DateType, types.TimestampType, types.TimestampNTZType, types.DayTimeIntervalType)
_TYPES = {float: types.DoubleType(), int: types.LongType(), bool: types.BooleanType()}
_BATCHES_AT_ONCE = 100  # of Spark's, which have 10,000 rows by default
_ROWS_OUT = 10_000


class SparkFrame(source.Engine):
    keeps_order = False

    def __init__(self, frame: Data) -> None:
        self._frame = frame
        self._types = {field.name: field.dataType for field in frame.schema}

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        require(names, self._frame.columns, _ORIGIN)
        repeated = {name: source.REPEATED for name, n in Counter(self._frame.columns).items() if n > 1}
        return {name: _content(kind) for name, kind in self._types.items()} | repeated

    def _struct(self, names: Iterable[str], more: dict[str, type]) -> Data:
        """The Spark schema of some of the frame's columns, and then of columns of these Python types."""
        kinds = {name: self._types[name] for name in names} | {name: _TYPES[more[name]] for name in more}
        return types.StructType([types.StructField(name, kind) for name, kind in kinds.items()])

    def _select(self, names: Iterable[str], *first: Data) -> Data:
        if self._frame.isStreaming:
            raise StreamolsError("a streaming frame has no end; use fit_paths, or fit in foreachBatch")
        return self._frame.select(*first, *map(_quoted, names))

    def _rows(self, columns: Columns) -> tuple[Data, Callable[[Batches], Iterator[SourceBatch]]]:
        """A frame of these columns, and the way to read a partition of it."""
        self.schema(columns)
        # The JVM's conversion to Arrow is most of the job, and is quicker for one array than for its columns.
        packed = [n for n in columns if (columns[n], self._types[n]) == ("number", types.DoubleType())]
        apart = [name for name in columns if name not in packed]
        rows = self._select(apart, functions.array(*map(_quoted, packed)).cast("array<double>"))
        return rows.toDF(*map(str, range(1 + len(apart)))), partial(_unpacked, packed, apart)

    def first_rows(self, names: Collection[str], count: int) -> Data:
        rows = self._select(names).take(count)
        return {name: [row[i] for row in rows] for i, name in enumerate(names)}

    def total(self, blank: Summable) -> bytes:
        rows, read = self._rows(blank.columns)
        scan = partial(_task, lambda parts: source.partition_bytes(blank, read(parts)))
        merge = partial(_task, lambda parts: source.sum_of(blank, _values(parts, "result")))
        # Spark fits the number of middle tasks to the results' size. Unlike dealing them out in turn,
        # hashing sends each to the same task when a stage is run again.
        middle = rows.mapInArrow(scan, _RESULTS).repartition("branch").mapInArrow(merge, _RESULTS)
        try:
            total = middle.repartition(1).mapInArrow(merge, _RESULTS).collect()
        except PySparkException as error:
            if refusal := re.search(rf"{_REFUSAL}(\[.*\])", str(error)):
                arguments = json.loads(refusal[1])
                raise (SourceError if len(arguments) > 1 else StreamolsError)(*arguments) from None
            raise
        return bytes(total[0].result if total else blank.to_bytes())

    def by_key(self, job: "ByKey") -> Data:
        rows, read = self._rows(job.columns)

        def states(parts: Batches) -> Batches:
            for first in islice(batches := read(parts), 1):
                yield from _keyed_as(job.states(chain([first], batches)), job.keys, first.frame)

        def results(parts: Batches) -> Batches:
            for first in islice(parts, 1):
                yield from _keyed_as(job.results(map(pa.table, chain([first], parts))), job.keys, first)

        before, after = (self._struct(job.keys, more).add(STATE, "binary") for more in ({}, job.numbers))
        return mapped(rows.mapInArrow(states, before).repartition(*map(_quoted, job.keys)), results, after)

    def paths(self, job: "ShardedPaths", starts: list[bytes]) -> Data:
        """starts: each shard's first state."""
        if job.time is None:
            raise StreamolsError("Spark's rows have no order, so name the model's time, as in OLS(time='ts')")

        def by_shard(ties: Data) -> Data:
            rows = self._frame.select(*map(_quoted, job.columns), ties.alias(TIES))
            return mapped(rows, partial(_parcels, job), _PARCELS).groupBy("shard")

        def backtest(key: tuple[int], group: pd.DataFrame) -> pd.DataFrame:
            return _learned(job, job.fleet(starts[key[0]]), group.parcel.dropna())

        if self._frame.isStreaming:
            # A stream's rows have no numbers. A hash of their values breaks ties alike when a batch is replayed.
            hashed = (_quoted(name) for name in job.columns if "map<" not in self._types[name].simpleString())
            shards = by_shard(functions.xxhash64(*hashed))
            step = partial(_step, job, starts, self._struct(job.keys, {}).add(STATE, "binary").json())
            parcels = shards.applyInPandasWithState(step, _PARCELS, _STORED, "append", "NoTimeout")
        else:
            parcels = by_shard(functions.monotonically_increasing_id()).applyInPandas(backtest, _PARCELS)
        return parcels.mapInArrow(_opened, self._struct(job.kept, job.types))

    def predict(self, model: Data, inputs: list[str], name: str) -> Data:
        self.schema(inputs)
        if name.lower() in map(str.lower, self._types):
            raise StreamolsError(f"{_ORIGIN} already has a column {name!r}; choose another with name=")

        def scored(batches: Batches) -> Batches:
            for rows in batches:
                values = model.predict_many(rows.select(inputs)).to_numpy()
                yield rows.append_column(name, pa.array(values, from_pandas=True))  # NaN becomes null

        return mapped(self._frame, scored, types.StructType([*self._frame.schema]).add(name, "double"))


def mapped(frame: Data, task: Callable[[Batches], Batches], schema: Data) -> Data:
    """`mapInArrow`, which by itself takes a dot in a column's name for a field of a struct."""
    names = frame.columns
    numbered = frame.toDF(*map(str, range(len(names))))
    return numbered.mapInArrow(lambda parts: task(part.rename_columns(names) for part in parts), schema)


def _quoted(name: str) -> str:
    """Exactly this column, dots and all. `functions.col` would cost milliseconds for each."""
    return f"`{name.replace('`', '``')}`"


def _content(kind: types.DataType) -> str:
    if isinstance(kind, types.NumericType | types.BooleanType):
        return source.NUMBERS
    if isinstance(kind, _TIMES):
        return source.TIMES
    return source.TEXT if isinstance(kind, types.StringType) else f"of type {kind.typeName()}"


def _keyed_as(table: pa.Table, keys: list[str], rows: Data) -> Batches:
    """A table that starts with its keys, which get back the types that they have in the rows."""
    for place, name in enumerate(keys):
        table = table.set_column(place, name, table[name].cast(rows[name].type))
    return iter(table.to_batches(_ROWS_OUT))


def _values(batches: Batches, column: str) -> Iterator[bytes]:
    return (value.as_py() for batch in batches for value in batch[column])


def _partition() -> int:
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def _task(work: Callable[[Batches], bytes], batches: Batches) -> Batches:
    try:
        result = work(batches)
    except StreamolsError as error:
        # Spark hands the driver only the text of an error, so the text holds what is needed to make it again.
        arguments = error.args if isinstance(error, SourceError) else [str(error)]
        raise StreamolsError(_REFUSAL + json.dumps(arguments, default=str)) from None
    yield pa.record_batch({"branch": pa.array([_partition()], pa.int32()), "result": [result]})


def _unpacked(packed: list[str], apart: list[str], parts: Batches) -> Iterator[SourceBatch]:
    origin, row = f"{_ORIGIN}, partition {_partition()}", 0
    for part in parts:
        numbers = part.column(0).flatten().to_numpy(zero_copy_only=False).reshape(len(part), len(packed))
        columns = dict(zip(packed + apart, [*numbers.T, *part.columns[1:]], strict=True))
        yield SourceBatch(columns, origin, range(row, row := row + len(part)))


def _parcel(rows: pa.Table | pa.RecordBatch) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
        writer.write(rows)
    return bytes(sink.getvalue())


def _opened(batches: Batches) -> Batches:
    return chain.from_iterable(map(pa.ipc.open_stream, _values(batches, "parcel")))


def _parcels(job: "ShardedPaths", batches: Batches) -> Batches:
    """A shard with no rows gets a null, so that a stream's first batch stores every shard, and later ones check it."""
    while some := list(islice(batches, _BATCHES_AT_ONCE)):
        table = pa.Table.from_batches(some).combine_chunks()
        parcels = [_parcel(table.take(rows)) if len(rows) else None for rows in job.rows_by_shard(table)]
        shards = pa.array(range(job.shards), pa.int32())
        yield pa.record_batch({"shard": shards, "parcel": pa.array(parcels, pa.binary())})


def _learned(job: "ShardedPaths", fleet: Data, parcels: Iterable[bytes]) -> pd.DataFrame:
    """The parcels of output, once a shard's fleet has learned these parcels of input."""
    if not (tables := [pa.ipc.open_stream(parcel).read_all() for parcel in parcels]):
        return pd.DataFrame()
    table, path = job.learn(fleet, pa.concat_tables(tables).combine_chunks())
    output = pa.table([*table.select(job.kept), *path.fill_nan(None).to_arrow()], [*job.kept, *job.fields])
    return pd.DataFrame({"shard": 0, "parcel": list(map(_parcel, output.to_batches(_ROWS_OUT)))})


def _step(job: "ShardedPaths", starts: list[bytes], columns: str, key: Data, rows: Data, store: Data) -> Data:
    """One shard's part of a micro-batch. Spark commits the new state together with the batch's offsets."""
    first: Data = starts[key[0]], columns, *job.settings.values()
    state, _, *settings = store.get if store.exists else first
    if cause := source.changed_setting(dict(zip(job.settings, settings, strict=True)), job.settings):
        raise StreamolsError(f"cannot go on from the checkpoint: {cause}")
    parcels = [parcel for group in rows for parcel in group.parcel.dropna()]
    if parcels or not store.exists:
        output = _learned(job, fleet := job.fleet(state), parcels)
        store.update((fleet.to_bytes(), columns, *settings))
        yield output


def states_in(stored: Data, fleet_of: Callable[[bytes], Data]) -> Data:
    """The table of states of the shards that Spark's state source has read."""
    shards = stored.select("value.groupState.*")
    if shards.columns[:2] != ["fleet", "columns"] or not (first := shards.select("columns").first()):
        raise StreamolsError("the checkpoint holds no fleet: no batch of fit_paths has been committed there")
    arrow = to_arrow_schema(schema := types.StructType.fromJson(json.loads(first[0])))

    def tables(batches: Batches) -> Batches:
        for table in (fleet_of(state).to_table("pyarrow") for state in _values(batches, "fleet")):
            yield from table.cast(arrow).to_batches(_ROWS_OUT) if len(table) else ()

    return shards.select("fleet").mapInArrow(tables, schema)
