"""What is read from a store through `inference`: predictions, paths, and the table of all the groups' fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from ..core.group_kernels import predict_by_group
from ..core.groups import Fits, StateRows, fit_cells, rows_by_code
from ..core.state import Decayed, State
from ..data.batch import Batch
from ..data.design import blank_without_baselines
from ..data.keys import Key, KeyColumn, factorize_keys
from ..data.packed import Packed
from ..data.rows import FEATURES, WEIGHT, Layout
from ..data.tables import Table, named_columns
from ..data.times import AWARE
from ..data.values import Cell, Data, Name, Row
from ..effects.effect_sums import EffectSums
from ..errors import DataError, StreamolsError
from ..inference.distributions import ratio, t_critical, t_pvalue
from ..inference.path import Path
from ..inference.prediction import (
    Prediction,
    bounds_of,
    predict_batch,
    predict_row,
    predict_table,
    weights_of,
)
from ..inference.result import result_of
from ..live import gate
from ..live.delays import Delay
from ..live.gate_kernels import ALARMS, DF, LEVERAGE, MEAN_SE, NOISE, OUTLIERS
from ..live.paths import PathRequest, PathTables
from ..store.schema import Schema
from ..store.spec import Span, Spec
from .invalid import Faults, Outcome, skipping, spread
from .store import Store

_ALL, _FIGURES = slice(None), {"params", "bse", "sigma2", "nobs", "statistics"}


def predict_one(store: Store, key: Key, x: Row) -> float:
    x = x if store.spec.time is None else store.spec.without_time(x)
    with store.lock:
        table = store.table
        if (code := table.keys.codes.get(key, -1)) < 0:
            store.refuse_twins([key])
        reader, schema = table.reader(code), table.schema
        try:
            if reader:
                if not (query := schema.pack(x, 0.0, 1.0) or schema.packed_query(x)):
                    return math.nan
                if math.isfinite(prediction := reader.kernel(code, query)):
                    return prediction
                if not math.isnan(prediction := reader.predict(code, query)):
                    return prediction
            solution = store.solution(code)  # raises if that is why there was no prediction
            return predict_row(solution, schema, solution.known, x)
        except DataError as error:
            if store.spec.skips(error):
                return math.nan
            raise


def _keys_in(store: Store, table: Table) -> KeyColumn | None:
    return factorize_keys(table, store.by, store.spec.drop) if store.by else None


def predict_many(store: Store, table: Table) -> Data:
    def predict(part: Table) -> np.ndarray:
        with store.lock:
            if coded := _keys_in(store, part):
                return predictions(store, part, coded)
            solution, schema = store.solution(0), store.table.schema
        return predict_table(solution, schema, solution.known, part)

    return table.series_like(spread(*skipping(store.spec, predict, predict, table)), store.spec.target)


def _learn_valid(
    store: Store, learn: Callable[..., Outcome], table: Table, *beside: Data
) -> tuple[Outcome, Faults]:
    """`skipping`, with the skipped rows counted."""

    def check(part: Table, y: Data, w: Data, t: Data) -> None:
        batch = store.spec.batch(part, y, w, t, store.by, timed=t is not None)
        batch.drop = True
        for piece in batch.pieces():
            batch.refuse_bad_value(piece)

    with store.lock:
        outcome, faults = skipping(store.spec, learn, check, table, *beside)
        store.count_invalid(faults.values())
    return outcome, faults


def learn_many(store: Store, table: Table, y: Data, w: Data, t: Data) -> None:
    def learn(part: Table, y: Data, w: Data, t: Data) -> None:
        coded = _keys_in(store, part) if store.by else None
        store.learn_many(store.spec.batch(part, y, w, t, store.by), coded)

    if store.spec.invalid == "drop":
        _learn_valid(store, learn, table, y, w, t)
    else:
        learn(table, y, w, t)


def learn_path(
    store: Store,
    table: Table,
    beside: tuple[Data, Data, Data],
    bse: bool,
    residuals: bool,
    delay: Span | None,
    scores: bool,
    statistics: bool,
) -> Path:
    """`learn_path` of any model. `beside` is y, w and t."""
    wait, spec = None if delay is None else Delay.of(delay), store.spec
    if spec.effects:
        raise StreamolsError(
            "a model with fixed effects has no path, since each row would need a solve for them all"
        )
    if wait and (residuals or scores):
        raise StreamolsError(
            "scores and recursive residuals are errors of the very next prediction, so they take no delay"
        )
    if statistics:
        _check_statistics(spec)

    def learn(part: Table, y: Data, w: Data, t: Data) -> PathTables:
        coded, in_time = _keys_in(store, part), bool(wait and wait.in_time)
        batch = spec.batch(part, y, w, t, store.by, timed=in_time)
        if in_time and spec.months and batch.ledger.zone == AWARE:
            raise StreamolsError(
                "a window in months goes by the clocks of the times' time zone, which may jump; give the delay in rows"
            )
        if wait and not spec.drop:  # the last rows of a backtest have no label yet, which is no mistake
            batch.allow_unlabelled()

        def queries(schema: Schema, known: Collection[Name]) -> Batch:
            needed = [name for name in known if name in batch.names or not schema.design.direct]
            return schema.query_batch(part, known, needed, store.by)

        return store.learn_path(
            batch, PathRequest(bse or statistics, residuals, wait, queries, scores, statistics), coded
        )

    path, faults = _learn_valid(store, learn, table, *beside)
    fields = path._asdict()
    if faults:
        fields |= {
            name: spread(values, faults) for name, values in fields.items() if isinstance(values, np.ndarray)
        }
    if (table_of_statistics := fields.pop("statistics")) is not None:
        fields |= _statistics(spec, fields["params"], fields["bse"], table_of_statistics)
    return Path(**fields, index=table.index, is_expanding=not (spec.forgets or store.by))


def _check_statistics(spec: Spec) -> None:
    if spec.l2 and not spec.method.intercept and not spec.effects:
        raise StreamolsError(
            "statistics need an intercept under l2, which hides whether the terms hold a constant"
        )


def _row_counts(spec: Spec, nobs: np.ndarray) -> np.ndarray:
    return nobs if spec.method.frequency or spec.half_life else np.nan_to_num(nobs).astype(np.int64)


def _statistics(spec: Spec, params: np.ndarray, bse: np.ndarray, table: np.ndarray) -> dict[str, np.ndarray]:
    """From many fits' coefficients and errors, and the table (fits, 3) of their nobs, R² and degrees of freedom."""
    tvalues = ratio(params, bse * (np.nan if spec.l2 else 1.0))  # a ridge's coefficients are biased
    pvalues = t_pvalue(tvalues, table[:, 2:])
    return {
        "nobs": _row_counts(spec, table[:, 0]),
        "rsquared": table[:, 1],
        "tvalues": tvalues,
        "pvalues": pvalues,
    }


def score_one(store: Store, key: Key, x: Row, y: Cell, w: Cell) -> float:
    """`score_one` of any model."""
    spec = store.spec
    if spec.effects:
        raise StreamolsError(
            "a model with fixed effects has no scores, since the effects have no standard errors"
        )
    x = spec.without_time(x)
    with store.lock:
        table = store.table
        if (code := table.keys.codes.get(key, -1)) < 0:
            store.refuse_twins([key])
        is_news = False
        if not (row := table.schema.pack(x, y, w)):
            (values, y, w, absent), layout = spec.row(x, y, w), table.schema.layout
            if absent or not w:
                return math.nan
            is_news = any(value for name, value in values.items() if name not in layout.places)
            row = layout.pack({name: values[name] for name in values.keys() & layout.places.keys()}, y, w)
        score = math.nan if code < 0 else gate.score(table, code, row)
        return 0.0 if is_news and score >= 0 else score


# All the groups at once. The caller holds the store's lock.


def _fits_in_turn(
    store: Store, known: tuple[Name, ...], cov_type: str
) -> tuple[Fits, Callable[[Name], np.ndarray]]:
    """The figures of groups that have fixed effects or robust errors; and which groups have a level, in rows that are
    no singletons."""
    schema, count, held = store.table.schema, store.table.count, []
    labels = schema.design.fitted(known)
    fits = Fits.room_for(count, len(labels), schema.method.rule(labels), _FIGURES)
    for code in range(count):
        state = store.table.state(code)
        try:
            result, columns = result_of(schema.solve(state, known), schema, cov_type), schema.held(state)
            statistics = result.nobs, result.rsquared, result.df_inference
            numbers = [list(result.params.values()), list(result.bse.values()), result.sigma2, statistics]
        except StreamolsError:  # no group stops another
            numbers, columns = (
                [np.nan, np.nan, np.nan, (state.nobs(schema.method.frequency), np.nan, np.nan)],
                (),
            )
        fits.params[code], fits.bse[code], fits.sigma2[code], fits.nobs[code] = numbers
        held.append(set(columns))
    return fits, lambda name: np.array([name in columns for columns in held], bool)


def figures(store: Store, statistics: bool, cov_type: str) -> dict[str, np.ndarray]:
    """The columns of numbers in the table of results."""
    schema, known = store.table.schema, store.table.held_columns()
    labels = schema.design.fitted(known)
    if store.spec.effects or cov_type != "nonrobust":
        fits, present = _fits_in_turn(store, known, cov_type)
    else:
        cells, wanted = (
            store.table.cells(tuple(labels), _ALL),
            _FIGURES if statistics else _FIGURES - {"statistics"},
        )
        fits = fit_cells(cells, len(labels), schema.method.rule(labels), wanted)
        present = lambda name: store.table.cells((name,), _ALL).has_nonzero  # noqa: E731
    blank_without_baselines(schema.design, known, present, (fits.params, fits.bse))
    names = schema.method.coefficient_names(labels.values())
    numbers = {"nobs": _row_counts(store.spec, fits.nobs[:, 0]), "sigma2": fits.sigma2[:, 0]}
    numbers |= named_columns(names, params=fits.params, bse=fits.bse)
    if statistics:
        _check_statistics(store.spec)
        more = _statistics(store.spec, fits.params, fits.bse, fits.nobs)
        numbers |= named_columns(names, tvalues=more["tvalues"], pvalues=more["pvalues"]) | {
            "rsquared": more["rsquared"]
        }
    counts = ("n_outliers", OUTLIERS, store.spec.screens), ("n_alarms", ALARMS, store.spec.drift)
    return numbers | {
        name: store.table.read(gate.GATE, _ALL)[:, at].copy() for name, at, is_kept in counts if is_kept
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


def intervals(store: Store, table: Table, coded: KeyColumn, alpha: float, w: Data) -> Data:
    """`Result.predict_interval_many`, with each row by the fit that `predictions` uses."""
    if store.spec.effects:
        raise StreamolsError(
            "a model with fixed effects has no intervals, since the effects have no standard errors"
        )
    (codes, keys), schema, means = coded, store.table.schema, predictions(store, table, coded)
    names, targets = tuple(schema.design.fitted(schema.layout.names)), store.table.keys.find(keys)
    found = np.flatnonzero(targets >= 0)
    found = found[store.table.holds_rows(targets[found])]
    cells, sources = store.table.cells(names, targets[found]), np.full(len(keys), len(found))
    sources[found] = np.arange(len(found))
    if len(found) < len(keys):
        state = store.table.stand_in()
        plain = np.vstack([cells.plain, state.plain.select(names).cells.ravel()])
        cells = StateRows(
            plain,
            np.vstack([cells.squared, state.squared.select(names).cells.ravel()])
            if isinstance(state, Decayed)
            else cells.squared,
        )
    rows, figures = np.zeros((table.length + 1, FEATURES + len(names))), np.empty((0, 6))
    if table.length:
        batch = schema.query_batch(table, schema.layout.names, names, store.by)
        rows[:, WEIGHT], rows[1:, FEATURES:] = 1.0, batch.features(names, 0, table.length)
        figures = gate.foresee(
            store.table, Packed(Layout(names), rows), names, cells, sources[codes]
        ).figures[1:-1]
    figures[np.isnan(means)] = np.nan
    degrees, places = np.unique(figures[:, DF], return_inverse=True)
    critical = t_critical(alpha, degrees)[places]
    columns: Data = bounds_of(
        means, figures[:, MEAN_SE], figures[:, LEVERAGE], critical, figures[:, NOISE], weights_of(w, table)
    )
    return table.like(dict(zip(Prediction._fields, columns, strict=True)))
