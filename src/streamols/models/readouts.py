"""What is read from a store through `inference`: predictions, paths, and the table of all the groups' fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from ..core.group_kernels import predict_by_group
from ..core.groups import Fits, fit_cells, rows_by_code
from ..core.state import State
from ..data.batch import Batch
from ..data.design import blank_without_baselines
from ..data.keys import Key, KeyColumn
from ..data.tables import Table, named_columns
from ..data.values import Data, Name, Row
from ..effects.effect_sums import EffectSums
from ..errors import StreamolsError
from ..inference.path import Path
from ..inference.prediction import predict_batch, predict_row, predict_table
from ..inference.result import result_of
from ..live.delays import Delay
from ..live.paths import PathRequest
from ..store.schema import Schema
from ..store.spec import Span
from .store import Store

_ALL, _FIGURES = slice(None), {"params", "bse", "sigma2", "nobs"}


def predict_one(store: Store, key: Key, x: Row) -> float:
    x = x if store.spec.time is None else store.spec.without_time(x)
    with store.lock:
        table = store.table
        if (code := table.keys.codes.get(key, -1)) < 0:
            store.refuse_twins([key])
        reader, schema = table.reader(code), table.schema
        if reader:
            if not (query := schema.pack(x, 0.0, 1.0) or schema.packed_query(x)):
                return math.nan
            if math.isfinite(prediction := reader.kernel(code, query)):
                return prediction
            if not math.isnan(prediction := reader.predict(code, query)):
                return prediction
        solution = store.solution(code)  # raises if that is why there was no prediction
        return predict_row(solution, schema, solution.known, x)


def learn_path(
    store: Store,
    table: Table,
    beside: tuple[Data, Data, Data],
    coded: KeyColumn | None,
    bse: bool,
    residuals: bool,
    delay: Span | None,
) -> Path:
    """`learn_path` of any model. `beside` is y, w and t."""
    wait, spec = None if delay is None else Delay.of(delay), store.spec
    if spec.effects:
        raise StreamolsError(
            "a model with fixed effects has no path, since each row would need a solve for them all"
        )
    if wait and residuals:
        raise StreamolsError(
            "recursive residuals are errors of the very next prediction, so they take no delay"
        )
    batch = spec.batch(table, *beside, store.by, timed=bool(wait and wait.in_time))
    if wait and not spec.drop:  # the last rows of a backtest have no label yet, which is no mistake
        batch.allow_unlabelled()

    def queries(schema: Schema, known: Collection[Name]) -> Batch:
        needed = [name for name in known if name in batch.names or not schema.design.direct]
        return schema.query_batch(table, known, needed, store.by)

    path = store.learn_path(batch, PathRequest(bse, residuals, wait, queries), coded)
    return Path(*path, table.index, is_expanding=not (spec.forgets or store.by))


# All the groups at once. The caller holds the store's lock.


def _absorbed_fits(store: Store, known: tuple[Name, ...]) -> tuple[Fits, Callable[[Name], np.ndarray]]:
    """The figures of groups that have fixed effects; and which groups have a level, in rows that are no singletons."""
    schema, count, held = store.table.schema, store.table.count, []
    labels = schema.design.fitted(known)
    fits = Fits.room_for(count, len(labels), schema.method.rule(labels), _FIGURES)
    for code in range(count):
        state = store.table.state(code)
        try:
            result, columns = result_of(schema.solve(state, known), schema), schema.held(state)
            numbers = [list(result.params.values()), list(result.bse.values()), result.sigma2, result.nobs]
        except StreamolsError:  # no group stops another
            numbers, columns = [np.nan, np.nan, np.nan, state.nobs(schema.method.frequency)], ()
        fits.params[code], fits.bse[code], fits.sigma2[code], fits.nobs[code] = numbers
        held.append(set(columns))
    return fits, lambda name: np.array([name in columns for columns in held], bool)


def figures(store: Store) -> dict[str, np.ndarray]:
    """The columns of numbers in the table of results."""
    schema, known = store.table.schema, store.table.held_columns()
    labels = schema.design.fitted(known)
    if store.spec.effects:
        fits, present = _absorbed_fits(store, known)
    else:
        cells = store.table.cells(tuple(labels), _ALL)
        fits = fit_cells(cells, len(labels), schema.method.rule(labels), _FIGURES)
        present = lambda name: store.table.cells((name,), _ALL).has_nonzero  # noqa: E731
    blank_without_baselines(schema.design, known, present, (fits.params, fits.bse))
    names = schema.method.coefficient_names(labels.values())
    nobs = (
        fits.nobs[:, 0]
        if schema.method.frequency or store.spec.half_life
        else fits.nobs[:, 0].astype(np.int64)
    )
    return {
        "nobs": nobs,
        "sigma2": fits.sigma2[:, 0],
        **named_columns(names, params=fits.params, bse=fits.bse),
    }


def predictions(store: Store, table: Table, coded: KeyColumn) -> np.ndarray:
    """Each row's prediction by its key's fit, or by the one that stands in for a key with no rows."""
    (codes, keys), schema = coded, store.table.schema
    targets = store.table.keys.find(keys)
    store.refuse_twins([keys[place] for place in np.flatnonzero(targets < 0).tolist()])
    known = store.table.held_columns() if schema.has_levels else schema.layout.names
    names = tuple(schema.design.fitted(known))
    found = np.flatnonzero(targets >= 0)
    is_all = np.array_equal(targets, np.arange(len(store.table.keys)))  # which spares a copy
    # The levels that a group has decide its columns.
    is_coded_by_group = schema.has_levels or bool(store.spec.effects)
    cells = store.table.cells(() if is_coded_by_group else names, _ALL if is_all else targets[found])
    if not (has_rows := cells.plain[:, 0] > 0).all():
        found, cells = found[has_rows], cells.chosen(np.flatnonzero(has_rows))
    batch = schema.query_batch(table, known, names, store.by)
    # Where every key has a fit, a blank one only checks the values.
    blank = EffectSums.blank(store.spec.effects) if store.spec.effects else State.empty()
    stand_in = store.solution(-1) if len(found) < len(keys) else schema.solve(blank, ())
    values = predict_batch(stand_in, batch, table, store.spec.drop)
    if is_coded_by_group:
        rows = rows_by_code(codes, len(keys))
        for place in found.tolist():
            solution = store.solution(int(targets[place]))
            values[rows[place]] = predict_table(
                solution, schema, solution.known, table.take(rows[place]), store.by
            )
    else:
        exact, places = (
            fit_cells(cells, len(names), schema.method.rule(names), {"exact"}).exact,
            np.full(len(keys), -1),
        )
        places[found] = np.arange(len(found))
        for start in range(0, batch.length, batch.step):
            stop = min(start + batch.step, batch.length)
            predict_by_group(
                values[start:stop], batch.features(names, start, stop), places[codes[start:stop]], exact
            )
    if store.spec.drop and None in keys:
        values[codes == keys.index(None)] = np.nan
    return values
