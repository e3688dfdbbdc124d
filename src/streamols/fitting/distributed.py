"""Models on Dask and Spark: the engine for a fit; and the fits by key, paths and predictions that stay there."""

import datetime as dt
import zlib
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, cast

import numpy as np

from ..core.groups import rows_by_code
from ..data.design import declared_features
from ..data.formulas.formula import Formula
from ..data.keys import Key, factorize_keys
from ..data.tables import STATE, Table, named_columns
from ..data.times import many_times
from ..data.values import Data, whole_number
from ..errors import DataError, StateError, StreamolsError
from ..io.engines import TIES, frame_engine, is_array, is_distributed
from ..io.opening import refuse_file_options
from ..io.row_filter import Filtered, Where
from ..io.source import NUMBERS, TIMES, ColumnTypes, Engine, ReadOptions, SourceBatch, SourceError, feed
from ..models.grouped import Grouped, subsets_of
from ..models.invalid import skipping, spread
from ..models.model import from_bytes
from ..threads import one_thread
from .job import Job
from .learning import AnyRegressor, Learning, Request, checked_regression, input_columns, keys_of
from .path_rows import PathRows

_MOST_SHARDS = 2**20


def engine_for(
    data: Data, options: ReadOptions, model: AnyRegressor, request: Request
) -> tuple[Engine, Request] | None:
    """If `data` is a Dask array: its engine, and the request with names in place of the other arrays."""
    if not is_array(data):
        if any(map(is_distributed, request)):
            raise StreamolsError("with a frame, the target and the weights are named, as in fit(frame, 'y')")
        return None
    from ..io.engines.dask import DaskArrays

    refuse_file_options(options)
    if request.target is None or isinstance(request.target, str):
        raise StreamolsError("with a Dask array, the target is an array too, as in fit(X, y)")
    features: Data = declared_features(request.features)
    engine = DaskArrays(data, model.spec.features if features is None else features)
    names: Data = {"target": model.spec.target or "y", "weights": "w", "time": "t"}
    names = {keyword: name for keyword, name in names.items() if getattr(request, keyword) is not None}
    for keyword, name in names.items():
        engine.add_column(name, keyword, getattr(request, keyword))
    return engine, request._replace(features=features, **names)


def _undeclared(column: str, kind: str) -> StreamolsError:
    """For a column of results, such as params.x, that a lazy frame's schema could not foresee."""
    return StreamolsError(f"{column.partition('.')[2]} turns out to be a {kind}; write it within C()")


class ByKey:
    """What the tasks of `fit_groups` do before the shuffle, and after it.

    Its tables are pyarrow's. They start with the keys, and end with the column STATE. `numbers` are the columns of
    results, with their types.
    """

    def __init__(self, learning: Learning, where: Data, schema: ColumnTypes) -> None:
        self._blank = Filtered(learning, None if where is None else Where(where), ReadOptions(), ())
        self._model, spec = cast(Grouped, learning.model), learning.model.spec
        self.keys, self.columns = keys_of(learning.model), self._blank.columns
        # A lazy frame cannot have a column for each level that a category may turn out to have.
        categories = {name for name, content in schema.items() if content not in (NUMBERS, TIMES)}
        names = [n for n in learning.model.feature_names if categories.isdisjoint((n, *str(n).split(":")))]
        names = spec.method.coefficient_names(names)
        figures = ["sigma2", *named_columns(names, params=(room := np.empty((0, len(names)))), bse=room)]
        self.numbers: dict[str, type] = {"nobs": float if spec.method.frequency or spec.half_life else int}
        self.numbers |= dict.fromkeys(figures, float)
        for name in {*self.numbers, STATE}.intersection(self.keys):
            raise StreamolsError(f"the key column {name!r} has the name of one of the results")

    def states(self, batches: Iterable[SourceBatch]) -> Data:
        [learning] = filtered = self._blank.blank()
        for batch in batches:
            feed(filtered, batch)
        return cast(Any, learning).model.to_table("pyarrow")

    def results(self, tables: Iterable[Data]) -> Data:
        total = self._model.clone()
        for table in filter(len, tables):
            total += Grouped.from_table(table)
        results, states = total.results("pyarrow"), total.to_table("pyarrow")
        for name, kind in self.numbers.items():
            if name not in results.column_names and total.nobs:
                raise _undeclared(name, "category")
            values = results[name] if name in results.column_names else [np.full(len(total), np.nan, kind)]
            states = states.add_column(states.num_columns - 1, name, values)
        return states


def fit_groups(
    frame: Data,
    target: str | None = None,
    *,
    model: Grouped,
    formula: str | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
    time: str | None = None,
    missing: str | None = None,
    where: Data = None,
) -> Data:
    """A lazy Dask or Spark frame with a row for each key: that of `Grouped.results`, and its "state".

    Only states are shuffled, and nothing comes to the driver. `model` gives the keys and the settings, and learns
    nothing. The other arguments are those of `fit`.
    """
    if not isinstance(model, Grouped) or not model.is_blank:
        raise StreamolsError("model must be a Grouped that has learned nothing, such as Grouped(OLS(), 'id')")
    if not is_distributed(frame) or is_array(frame):
        raise StreamolsError("fit_groups takes a Dask or Spark frame; for other data, use fit(...).results()")
    model.check_mergeable()
    engine = frame_engine(frame)
    request = Request(target, formula, features, exclude, weights, time, missing)
    [learning] = Job(engine, ReadOptions(where=where), model, request).blocks
    return engine.by_key(ByKey(learning, where, engine.schema(learning.inputs)))


def predict(model: AnyRegressor, data: Data, name: str = "prediction") -> Data:
    """Predictions on Dask or Spark from the model as it is now. Nothing is computed until you ask for it.

    A Dask DataFrame gives a Series called `name`, a Dask array gives an array, and a Spark DataFrame gives
    itself with the further column `name`. Data in memory go straight to `model.predict_many`.
    """
    checked_regression(model)
    if not is_distributed(data):
        return model.predict_many(data)
    inputs, model = list(input_columns(model, model.feature_names)), model.clone(include_attributes=True)
    if is_array(data):
        from ..io.engines.dask import DaskArrays

        return DaskArrays(data, inputs).predict(model, inputs)
    return frame_engine(data).predict(model, inputs, name)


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


def _stored_fleet(state: bytes) -> Grouped:
    try:
        return cast(Grouped, from_bytes(state))
    except StateError as error:
        raise StateError(f"a shard's state in the checkpoint: {error}") from None


class ShardedPaths:
    """What the tasks of `fit_paths` do. Keys are dealt to shards by a hash, and each shard is a fleet.

    It holds a blank model, so it is small whatever the fleet's size, and its frames are of any library. `kept` are the
    columns that go to the output, `fields` and `types` give the path's in polars' types and Python's, and `settings`
    are those besides the model's that a stream must keep.
    """

    def __init__(self, rows: PathRows, schema: ColumnTypes, shards: int) -> None:
        model, self.time = rows.learning.model, rows.learning.request.time
        self._rows, self.shards = rows.on(model.clone()), shards
        self.keys, self.kept, self.columns = keys_of(model), list(rows.kept), rows.columns
        self.settings: Data = {"shards": shards, "time": self.time, "weights": rows.learning.request.weights}
        formula = Formula(model.spec.terms or "1", sided=False)
        texts = {name for name, content in schema.items() if content not in (NUMBERS, TIMES)}
        numeric = [f for f in formula.factors if not (f.category or (f.direct and f.columns[0] in texts))]
        self._has_levels = len(numeric) < len(formula.factors)
        self.fields = rows.fields()
        if self._has_levels:
            # A shard meets only some levels, so a coefficient that rests on a baseline would vary with the sharding.
            is_additive = all(len(term) == 1 for term in formula.right.terms)
            slopes = {part for factor in numeric if is_additive for part in factor.parts}
            self.fields = {n: kind for n, kind in self.fields.items() if n.partition(".")[2] in ("", *slopes)}
        self.types = {name: kind.to_python() for name, kind in self.fields.items()}

    def shard_of_rows(self, frame: Data) -> np.ndarray:
        codes, keys = factorize_keys(Table(frame), self.keys, drop=True)  # the model sees to a missing key
        return shards_of(keys, self.shards)[codes]

    def rows_by_shard(self, frame: Data) -> list[np.ndarray]:
        return rows_by_code(self.shard_of_rows(frame), self.shards)

    def fleet(self, state: bytes) -> Grouped:
        """A shard's model."""
        fleet = _stored_fleet(state)
        for difference in fleet.differences(self._rows.learning.model):
            raise StreamolsError(f"the checkpoint's model and this one differ in {difference}")
        return fleet

    def _times(self, table: Table) -> np.ndarray:
        try:
            return many_times(table.column(self.time), table.length).nanoseconds
        except DataError as error:
            raise error.at(self.time, error.row) from None

    def learn(self, fleet: Grouped, frame: Data) -> tuple[Data, Data]:
        """Teach a shard its rows, in order of time and then of TIES. Gives them in that order, and their path.

        A row whose time is invalid sorts as 1970, if the model is to drop it.
        """
        table = Table(frame)
        try:
            times = [spread(*skipping(fleet.spec, self._times, self._times, table))] if self.time else []
            table = table.take(np.lexsort([np.asarray(table.column(TIES)), *times]))
            with one_thread():
                path = self._rows.on(fleet).path(table.data, self.fields)
        except DataError as error:
            if error.row is None:
                raise
            # After a shuffle a row has no number, so it is named by its key and its time.
            row, names = table.take(np.array([error.row])), [*self.keys, *filter(None, [self.time])]
            cells = ", ".join(f"{name} = {next(iter(row.column(name)))}" for name in names)
            raise SourceError(error.problem, error.column, None, f"the row with {cells}") from None
        if not self._has_levels and (new := set(path.columns) - set(self.fields)):
            raise _undeclared(min(new), "level")
        return table.data, path.select(list(self.fields))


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
    from ..io.engines.spark import states_in

    return states_in(spark.read.load(str(checkpoint), "statestore", **options), _stored_fleet)
