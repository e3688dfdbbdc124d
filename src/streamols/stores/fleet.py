"""Reading all the groups of a store at once. The caller holds its lock."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..effects.effect_sums import EffectSums
from ..errors import StreamolsError
from ..inference.prediction import predict_batch, predict_table
from ..inference.result import result_of
from ..inputs.design import blank_without_baselines
from ..inputs.keys import Coded
from ..inputs.outputs import named_columns
from ..inputs.tables import Table
from ..inputs.values import Name
from ..kernels.groups import predict_by_group
from ..states.cells import Fits, fit_cells, has_nonzero, rows_by_code, sum_cells
from ..states.state import State
from .store import Store

_ALL, _FIGURES = slice(None), {"params", "bse", "sigma2", "nobs"}


def total_of(store: Store, names: tuple[Name, ...]) -> State:
    """The sum of every group's state of these features, each as of its own clock."""
    return sum_cells(names, store.backend.cells(names, _ALL).plain)


def known_columns(store: Store) -> tuple[Name, ...]:
    """The columns that any group has."""
    schema = store.backend.schema
    return schema.held(total_of(store, schema.layout.names)) if schema.optional else schema.layout.names


def _has_rows_of(store: Store, name: Name) -> np.ndarray:
    return has_nonzero(store.backend.cells((name,), _ALL).plain)


def _absorbed_fits(store: Store, known: tuple[Name, ...]) -> tuple[Fits, Callable[[Name], np.ndarray]]:
    """The figures of groups that have fixed effects; and which groups have a level, in rows that are no singletons."""
    schema, count, held = store.backend.schema, len(store.keys), []
    labels = schema.design.fitted(known)
    fits = Fits.room_for(count, len(labels), schema.method.rule(labels), _FIGURES)
    for code in range(count):
        try:
            solution, own = schema.solve(store.state(code), known), store.solution(code).known
            result = result_of(solution, schema)
            numbers = [list(result.params.values()), list(result.bse.values()), result.sigma2, result.nobs]
        except StreamolsError:  # no group stops another
            numbers, own = (
                [np.nan, np.nan, np.nan, store.state(code).nobs(schema.method.frequency)],
                frozenset(),
            )
        fits.params[code], fits.bse[code], fits.sigma2[code], fits.nobs[code] = numbers
        held.append(own)
    return fits, lambda name: np.array([name in own for own in held], bool)


def figures(store: Store) -> dict[str, np.ndarray]:
    """The columns of numbers in the table of results."""
    schema, known = store.backend.schema, known_columns(store)
    labels = schema.design.fitted(known)
    if store.spec.effects:
        fits, present = _absorbed_fits(store, known)
    else:
        cells = store.backend.cells(tuple(labels), _ALL)
        fits = fit_cells(cells, len(labels), schema.method.rule(labels), _FIGURES)
        present = partial(_has_rows_of, store)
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


def predictions(store: Store, table: Table, coded: Coded) -> np.ndarray:
    """Each row's prediction by its key's fit, or by the one that stands in for a key with no rows."""
    (codes, keys), schema = coded, store.backend.schema
    targets = store.keys.find(keys)
    store.refuse_twins([keys[place] for place in np.flatnonzero(targets < 0).tolist()])
    known = known_columns(store) if schema.has_levels else schema.layout.names
    names = tuple(schema.design.fitted(known))
    found = np.flatnonzero(targets >= 0)
    is_all = np.array_equal(targets, np.arange(len(store.keys.list)))  # which spares a copy
    # The levels that a group has decide its columns.
    is_each_own = schema.has_levels or bool(store.spec.effects)
    cells = store.backend.cells(() if is_each_own else names, _ALL if is_all else targets[found])
    if not (has_rows := cells.plain[:, 0] > 0).all():
        found, cells = found[has_rows], cells.chosen(np.flatnonzero(has_rows))
    batch = schema.query_batch(table, known, names, store.by)
    # Where every key has a fit, a blank one only checks the values.
    blank = EffectSums.blank(store.spec.effects) if store.spec.effects else State.empty()
    stand_in = store.solution(-1) if len(found) < len(keys) else schema.solve(blank, ())
    values = predict_batch(stand_in, batch, table, store.spec.drop)
    if is_each_own:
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
