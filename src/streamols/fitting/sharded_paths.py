"""`fit_paths`: keys are dealt to shards by a hash, and each shard is a fleet that learns its rows in order."""

import datetime as dt
import zlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, cast

import numpy as np

from ..core.groups import rows_by_code
from ..data.formulas.formula import Formula
from ..data.keys import Key, factorize_keys
from ..data.tables import Table
from ..data.times import many_times
from ..data.values import Data, whole_number
from ..errors import DataError, StreamolsError
from ..io.engines import frame_engine, is_array, is_distributed
from ..io.source import NUMBERS, TIMES, ColumnTypes, ReadOptions, SourceError
from ..models.grouped import Grouped, subsets_of
from ..models.model import from_bytes
from ..threads import one_thread
from .job import Job
from .learning import Request, keys_of
from .path_rows import PathRows

_MOST_SHARDS = 2**20


def _spelling(key: Key) -> str:
    """Text that is the same for equal keys. Checkpoints rest on it, so it must never change.

    7 and "7" are spelt alike too, so that they meet in one shard and are refused there.
    """
    if isinstance(key, tuple):
        return "\0".join(map(_spelling, key))
    if isinstance(key, dt.datetime) and key.tzinfo:
        return str(key.astimezone(dt.UTC).replace(tzinfo=None))
    if isinstance(key, bool | float | Decimal):
        return str(int(key) if float(key).is_integer() else float(key))
    return str(key)


def shards_of(keys: Sequence[Key], count: int) -> np.ndarray:
    """Each key's shard, the same in every process."""
    spell: Data = str if set(map(type, keys)) <= {str, int} else _spelling
    return np.fromiter(map(zlib.crc32, map(str.encode, map(spell, keys))), np.int64, len(keys)) % count


class ShardedPaths:
    """The `PathJob` of `fit_paths`. It holds a blank model, so it is small whatever the fleet's size."""

    def __init__(self, rows: PathRows, schema: ColumnTypes, shards: int) -> None:
        model, self.time = rows.learning.model, rows.learning.request.time
        self._rows, self.shards = rows.on(model.clone()), shards
        self.keys, self.kept, self.columns = keys_of(model), list(rows.kept), rows.columns
        self.settings: Data = {"shards": shards, "time": self.time, "weights": rows.learning.request.weights}
        formula = Formula(model.spec.terms or "1", sided=False)
        texts = {
            f.label for f in formula.factors if f.direct and schema[str(f.columns[0])] not in (NUMBERS, TIMES)
        }
        self._has_levels = bool(texts) or any(factor.category for factor in formula.factors)
        self.fields = rows.fields()
        if self._has_levels:
            # A shard meets only some levels, so a coefficient that rests on a baseline would vary with the sharding.
            additive = formula.factors if all(len(term) == 1 for term in formula.right.terms) else ()
            slopes = {part for f in additive if not f.category and f.label not in texts for part in f.parts}
            self.fields = {n: kind for n, kind in self.fields.items() if n.partition(".")[2] in ("", *slopes)}

    def shard_of_rows(self, frame: Data) -> np.ndarray:
        codes, keys = factorize_keys(Table(frame), self.keys, drop=True)  # the model sees to a missing key
        return shards_of(keys, self.shards)[codes]

    def rows_by_shard(self, frame: Data) -> list[np.ndarray]:
        return rows_by_code(self.shard_of_rows(frame), self.shards)

    def fleet(self, state: bytes) -> Grouped:
        fleet = cast(Grouped, from_bytes(state))
        for difference in fleet.differences(self._rows.learning.model):
            raise StreamolsError(f"the checkpoint's model and this one differ in {difference}")
        return fleet

    def learn(self, fleet: Grouped, frame: Data, ties: np.ndarray) -> tuple[Data, Data]:
        table = Table(frame)
        try:
            times = [many_times(table.column(self.time), table.length).nanoseconds] if self.time else []
            table = table.take(np.lexsort([ties, *times]))
            with one_thread():
                path = self._rows.on(fleet).path(table.data, self.fields)
        except DataError as error:
            raise self._located(error, table) from None
        if not self._has_levels and (new := set(path.columns) - set(self.fields)):
            raise StreamolsError(f"{min(new).partition('.')[2]} turns out to be a level; write it within C()")
        return table.data, path.select(list(self.fields))

    def _located(self, error: DataError, table: Table) -> DataError:
        """After a shuffle a row has no number, so it is named by its key and its time."""
        if error.row is None:
            return error
        row, names = table.take(np.array([error.row])), [*self.keys, *filter(None, [self.time])]
        cells = ", ".join(f"{name} = {next(iter(row.column(name)))}" for name in names)
        return SourceError(error.problem, error.column, None, f"the row with {cells}")


def fit_paths(
    frame: Data,
    target: str | None = None,
    *,
    model: Grouped,
    keep: Sequence[str] = (),
    shards: int = 64,
    formula: str | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
    time: str | None = None,
    missing: str | None = None,
    **path_options: Any,
) -> Data:
    """A lazy Dask or Spark frame with a row for each row: its key, its time, and its line of `learn_path`.

    Each key learns its rows in order of time. On a streaming Spark frame, the fleet lives in Spark's state store.

    Parameters
    ----------
    model
        The fleet to start from, blank or not. It learns nothing itself.
    keep
        Further input columns to copy to the output.
    shards
        The number of groups that the keys are dealt to. A task holds one shard's rows and states at a time. A stream
        keeps the number that it started with.
    path_options
        Those of `learn_path`, such as `delay`, `bse` and `scores`.

    The other arguments are those of `fit`.
    """
    if not isinstance(model, Grouped):
        raise StreamolsError("model must be a Grouped, such as Grouped(OLS(time='ts'), by='user')")
    if not is_distributed(frame) or is_array(frame):
        raise StreamolsError("fit_paths takes a Dask or Spark frame; for one in memory, use model.learn_path")
    if isinstance(keep, str):
        raise StreamolsError(f"keep takes a list, such as [{keep!r}]")
    engine, shards = frame_engine(frame), whole_number("shards", shards, 1, _MOST_SHARDS)
    request = Request(target, formula, features, exclude, weights, time, missing)
    [learning] = Job(engine, ReadOptions(), model, request).blocks
    kept = dict.fromkeys([*keys_of(model), *filter(None, [learning.request.time]), *keep])
    rows, fleet = PathRows(learning, path_options, list(kept)), cast(Grouped, learning.model)
    job = ShardedPaths(rows, engine.schema(rows.columns), shards)
    starts = subsets_of(fleet, rows_by_code(shards_of(fleet.keys(), shards), shards))
    return engine.paths(job, [start.to_bytes() for start in starts])


def read_states(spark: Data, checkpoint: str, **options: Any) -> Data:
    """The fleet that a streaming `fit_paths` keeps in this checkpoint, as a lazy Spark frame of keys and states.

    `options` are those of Spark's "statestore" source, such as `batchId`. It needs Spark 4.
    """
    from ..io.engines.spark_paths import states_in

    stored = spark.read.format("statestore").options(**options).load(str(checkpoint))
    return states_in(stored, lambda state: from_bytes(state).to_table("pyarrow"))
