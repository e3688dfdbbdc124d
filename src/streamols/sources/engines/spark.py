"""Spark DataFrames, through the DataFrame API alone, which Spark Connect also has."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import functions, types

from ...errors import StreamolsError
from .. import contents
from ..batch import SourceError
from ..names import require
from ..plan import Plan
from .shards import merged, state_of

Batches = Iterator[pa.RecordBatch]

_ORIGIN = "the Spark frame"
_STATES = "branch int, state binary"
_REFUSAL = "streamols refused the data: "
_TIMES = (types.DateType, types.TimestampType, types.TimestampNTZType, types.DayTimeIntervalType)


class SparkFrame:
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._types = {field.name: field.dataType for field in frame.schema}

    def describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        require(names, self._types, _ORIGIN)
        described = {name: _description(kind) for name, kind in self._types.items()}
        for name in described:
            if self._frame.columns.count(name) > 1:
                if name in names:
                    raise StreamolsError(f"{_ORIGIN} has more than one column called {name!r}")
                described[name] = contents.REPEATED
        return described

    def state(self, plan: Plan, blank: Any) -> bytes:
        if self._frame.isStreaming:
            raise StreamolsError("a streaming frame has no end; call fit on each batch, in foreachBatch")
        # The JVM's conversion to Arrow is most of the job, and is quicker for one array than for its columns.
        packed = [
            n for n, role in plan.columns.items() if (role, self._types[n]) == ("number", types.DoubleType())
        ]
        apart = [name for name in plan.columns if name not in packed]
        rows = self._frame.select(
            functions.array(*map(_quoted, packed)).cast("array<double>"), *map(_quoted, apart)
        )
        states = rows.toDF(*map(str, range(1 + len(apart)))).mapInArrow(
            partial(_learn_partition, plan, blank, packed, apart), _STATES
        )
        # Spark fits the number of middle tasks to the states' size. Unlike dealing them out in turn,
        # hashing sends each to the same task when a stage is run again.
        middle = states.repartition("branch").mapInArrow(_merge_states, _STATES)
        try:
            total = middle.repartition(1).mapInArrow(_merge_states, _STATES).collect()
        except PySparkException as error:
            if refusal := re.search(rf"{_REFUSAL}(\[.*\])", str(error)):
                arguments = json.loads(refusal[1])
                raise (SourceError if len(arguments) > 1 else StreamolsError)(*arguments) from None
            raise
        return bytes(total[0].state if total else blank.to_bytes())

    def predict(self, model: Any, inputs: list[str], name: str) -> Any:
        if name.lower() in map(str.lower, self._types):
            raise StreamolsError(f"{_ORIGIN} already has a column {name!r}; choose another with name=")

        def predictions(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            for rows in batches:
                values = model.predict_many(pa.RecordBatch.from_struct_array(rows)).to_numpy()
                yield pa.array(values, from_pandas=True)  # NaN becomes null

        columns: list[Any] = list(map(_quoted, inputs)) or [functions.lit(0)]
        udf = functions.arrow_udf(predictions, "double")  # type: ignore[call-overload, unused-ignore]
        return self._frame.withColumn(name, udf(functions.struct(*columns)))


def _quoted(name: str) -> str:
    """Exactly this column, dots and all. `functions.col` would cost milliseconds for each."""
    return f"`{name.replace('`', '``')}`"


def _description(kind: types.DataType) -> str | None:
    if isinstance(kind, types.NumericType | types.BooleanType):
        return None
    if isinstance(kind, _TIMES):
        return contents.TIMES
    return contents.TEXT if isinstance(kind, types.StringType) else f"of type {kind.typeName()}"


def _partition() -> int:
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def _as_batch(state: bytes) -> pa.RecordBatch:
    return pa.record_batch({"branch": pa.array([_partition()], pa.int32()), "state": [state]})


def _refusal(error: StreamolsError) -> StreamolsError:
    """Spark hands the driver only the text of an error, so the text holds what is needed to make it again."""
    arguments = error.args if isinstance(error, SourceError) else [str(error)]
    return StreamolsError(_REFUSAL + json.dumps(arguments, default=str))


def _learn_partition(
    plan: Plan, blank: Any, packed: list[str], apart: list[str], batches: Batches
) -> Batches:
    def unpacked(batch: pa.RecordBatch) -> tuple[dict[str, Any], int]:
        numbers = batch.column(0).flatten().to_numpy(zero_copy_only=False).reshape(len(batch), len(packed))
        return dict(zip(packed + apart, [*numbers.T, *batch.columns[1:]], strict=True)), len(batch)

    try:
        yield _as_batch(state_of(plan, blank, map(unpacked, batches), f"{_ORIGIN}, partition {_partition()}"))
    except StreamolsError as error:
        raise _refusal(error) from None


def _merge_states(batches: Batches) -> Batches:
    states = (state.as_py() for batch in batches for state in batch["state"])
    try:
        if first := next(states, None):
            yield _as_batch(merged(itertools.chain([first], states)))
    except StreamolsError as error:
        raise _refusal(error) from None
