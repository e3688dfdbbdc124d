"""Reading all the groups of a store at once. The caller holds its lock."""

from __future__ import annotations

import numpy as np

from ..inputs.design import blank_without_baselines
from ..inputs.keys import Coded
from ..inputs.outputs import named_columns
from ..inputs.tables import Table
from ..inputs.values import INTERCEPT, Name
from ..kernels.groups import predict_by_group
from ..solve import Solution
from ..states.cells import fit_cells, has_nonzero, rows_by_code, sum_cells
from ..states.state import State
from .store import Store

_ALL = slice(None)


def total_of(store: Store, names: tuple[Name, ...]) -> State:
    """The sum of every group's state of these features, each as of its own clock."""
    return sum_cells(names, store.backend.cells(names, _ALL).plain)


def known_columns(store: Store) -> tuple[Name, ...]:
    """The columns that any group has."""
    schema = store.backend.schema
    return schema.held(total_of(store, schema.layout.names)) if schema.optional else schema.layout.names


def figures(store: Store) -> dict[str, np.ndarray]:
    """The columns of numbers in the table of results."""
    schema, known = store.backend.schema, known_columns(store)
    labels = schema.design.fitted(known)
    cells = store.backend.cells(tuple(labels), _ALL)
    fits = fit_cells(cells, len(labels), schema.method.rule(labels), {"params", "bse", "sigma2", "nobs"})
    blank_without_baselines(
        schema.design,
        known,
        lambda name: has_nonzero(store.backend.cells((name,), _ALL).plain),
        (fits.params, fits.bse),
    )
    names = [INTERCEPT, *labels.values()][not schema.method.intercept :]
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
    known = known_columns(store) if schema.has_levels else schema.layout.names
    names = tuple(schema.design.fitted(known))
    found = np.flatnonzero(targets >= 0)
    is_all = np.array_equal(targets, np.arange(len(store.keys.list)))  # which spares a copy
    cells = store.backend.cells(() if schema.has_levels else names, _ALL if is_all else targets[found])
    if not (has_rows := cells.plain[:, 0] > 0).all():
        found, cells = found[has_rows], cells.chosen(np.flatnonzero(has_rows))
    batch = schema.query_batch(table, known, names, store.by)
    # Where every key has a fit, a blank one only checks the values.
    stand_in = store.solution(-1) if len(found) < len(keys) else Solution(State.empty(), schema.method)
    values = stand_in.predict(batch)
    if schema.has_levels:  # the levels that a group has decide its columns
        rows = rows_by_code(codes, len(keys))
        for place in found.tolist():
            solution = store.solution(int(targets[place]))
            own = schema.query_batch(table.take(rows[place]), solution.known, solution.state.names, store.by)
            values[rows[place]] = solution.predict(own)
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
