"""Spark DataFrames, through the DataFrame API alone, which Spark Connect also has."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice

import pyarrow as pa
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import functions, types

from ...data.tables import STATE
from ...data.values import Data
from ...errors import StreamolsError
from ..column_names import require
from ..source import (
    NUMBERS,
    REPEATED,
    TEXT,
    TIMES,
    Columns,
    ColumnTypes,
    Engine,
    SourceBatch,
    SourceError,
    Summable,
    partition_bytes,
    sum_of,
)
from . import TIES, KeyedJob, PathJob, Predictor
from .spark_paths import ROWS_OUT, Batches, mapped, paths

_ORIGIN = "the Spark frame"
_RESULTS = "branch int, result binary"
_REFUSAL = "streamols refused the data: "
_TIMES = (types.DateType, types.TimestampType, types.TimestampNTZType, types.DayTimeIntervalType)


class SparkFrame(Engine):
    can_be_read_again, keeps_order = True, False

    def __init__(self, frame: Data) -> None:
        self._frame = frame
        self._types = {field.name: field.dataType for field in frame.schema}

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        require(names, self._frame.columns, _ORIGIN)
        counts = Counter(self._frame.columns)
        return {name: REPEATED if counts[name] > 1 else _content(kind) for name, kind in self._types.items()}

    def _rows(self, columns: Columns) -> tuple[Data, Callable[[int, Batches], Iterator[SourceBatch]]]:
        """A frame of these columns, and the way to read a partition of it."""
        self.schema(columns)
        if self._frame.isStreaming:
            raise StreamolsError("a streaming frame has no end; use fit_paths, or fit in foreachBatch")
        # The JVM's conversion to Arrow is most of the job, and is quicker for one array than for its columns.
        packed = [n for n in columns if (columns[n], self._types[n]) == ("number", types.DoubleType())]
        apart = [name for name in columns if name not in packed]
        rows = self._frame.select(
            functions.array(*map(_quoted, packed)).cast("array<double>"), *map(_quoted, apart)
        )
        return rows.toDF(*map(str, range(1 + len(apart)))), partial(_unpacked, packed, apart)

    def first_rows(self, names: Collection[str], count: int) -> Data:
        rows = self._frame.select(*map(_quoted, names)).take(count)
        return {name: [row[i] for row in rows] for i, name in enumerate(names)}

    def total(self, blank: Summable) -> bytes:
        rows, read = self._rows(blank.columns)
        scan = partial(_task, lambda number, parts: partition_bytes(blank, read(number, parts)))
        merge = partial(_task, partial(_merge, blank))
        results = rows.mapInArrow(scan, _RESULTS)
        # Spark fits the number of middle tasks to the results' size. Unlike dealing them out in turn,
        # hashing sends each to the same task when a stage is run again.
        middle = results.repartition("branch").mapInArrow(merge, _RESULTS)
        try:
            total = middle.repartition(1).mapInArrow(merge, _RESULTS).collect()
        except PySparkException as error:
            if refusal := re.search(rf"{_REFUSAL}(\[.*\])", str(error)):
                arguments = json.loads(refusal[1])
                raise (SourceError if len(arguments) > 1 else StreamolsError)(*arguments) from None
            raise
        return bytes(total[0].result if total else blank.to_bytes())

    def by_key(self, job: KeyedJob) -> Data:
        rows, read = self._rows(job.columns)
        keys = [types.StructField(name, self._types[name]) for name in job.keys]
        kinds = {"int64": types.LongType(), "float64": types.DoubleType()}
        numbers = [types.StructField(name, kinds[kind]) for name, kind in job.numbers.items()]
        state = types.StructField(STATE, types.BinaryType())

        def states(parts: Batches) -> Batches:
            batches = read(_partition(), parts)
            for first in islice(batches, 1):
                yield from _keyed_as(job.states(chain([first], batches)), job.keys, first.frame)

        def results(parts: Batches) -> Batches:
            for first in islice(parts, 1):
                yield from _keyed_as(job.results(map(pa.table, chain([first], parts))), job.keys, first)

        shuffled = rows.mapInArrow(states, types.StructType([*keys, state])).repartition(
            *map(_quoted, job.keys)
        )
        return mapped(shuffled, results, types.StructType([*keys, *numbers, state]))

    def paths(self, job: PathJob, starts: list[bytes]) -> Data:
        # A stream's rows have no numbers. A hash of their values at least breaks ties alike when a batch is replayed.
        hashed = (_quoted(name) for name in job.columns if "map<" not in self._types[name].simpleString())
        ties = (
            functions.xxhash64(*hashed)
            if self._frame.isStreaming
            else functions.monotonically_increasing_id()
        )
        return paths(self._frame.select(*map(_quoted, job.columns), ties.alias(TIES)), job, starts)

    def predict(self, model: Predictor, inputs: list[str], name: str) -> Data:
        self.schema(inputs)
        if name.lower() in map(str.lower, self._types):
            raise StreamolsError(f"{_ORIGIN} already has a column {name!r}; choose another with name=")

        def scored(batches: Batches) -> Batches:
            for rows in batches:
                values = model.predict_many(rows.select(inputs)).to_numpy()
                # NaN becomes null.
                yield pa.record_batch(
                    [*rows.columns, pa.array(values, from_pandas=True)], [*rows.schema.names, name]
                )

        schema = types.StructType([*self._frame.schema, types.StructField(name, types.DoubleType())])
        return mapped(self._frame, scored, schema)


def _quoted(name: str) -> str:
    """Exactly this column, dots and all. `functions.col` would cost milliseconds for each."""
    return f"`{name.replace('`', '``')}`"


def _content(kind: types.DataType) -> str:
    if isinstance(kind, types.NumericType | types.BooleanType):
        return NUMBERS
    if isinstance(kind, _TIMES):
        return TIMES
    return TEXT if isinstance(kind, types.StringType) else f"of type {kind.typeName()}"


def _keyed_as(table: pa.Table, keys: list[str], rows: Data) -> Batches:
    """A table that starts with its keys, which get back the types that they have in the rows."""
    for place, name in enumerate(keys):
        table = table.set_column(place, name, table[name].cast(rows[name].type))
    return iter(table.to_batches(ROWS_OUT))


def _partition() -> int:
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def _task(work: Callable[[int, Batches], bytes], batches: Batches) -> Batches:
    try:
        result = work(_partition(), batches)
    except StreamolsError as error:
        # Spark hands the driver only the text of an error, so the text holds what is needed to make it again.
        arguments = error.args if isinstance(error, SourceError) else [str(error)]
        raise StreamolsError(_REFUSAL + json.dumps(arguments, default=str)) from None
    yield pa.record_batch({"branch": pa.array([_partition()], pa.int32()), "result": [result]})


def _unpacked(packed: list[str], apart: list[str], number: int, parts: Batches) -> Iterator[SourceBatch]:
    row = 0
    for part in parts:
        numbers = part.column(0).flatten().to_numpy(zero_copy_only=False).reshape(len(part), len(packed))
        columns = dict(zip(packed + apart, [*numbers.T, *part.columns[1:]], strict=True))
        yield SourceBatch(columns, f"{_ORIGIN}, partition {number}", range(row, row := row + len(part)))


def _merge(blank: Summable, _: int, batches: Batches) -> bytes:
    return sum_of(blank, (result.as_py() for batch in batches for result in batch["result"]))
