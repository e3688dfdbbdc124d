"""Rows that no model can learn: refusing one whose values would swamp a fit for good, and going on past any."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ..core.state import State
from ..data.batch import Batch
from ..data.blocks import LIMIT
from ..data.keys import Key, KeyColumn
from ..data.packed import FEATURES, Layout, Packed, pack
from ..data.tables import Table, series_source, take_rows
from ..data.times import TIME
from ..data.values import Data, Name
from ..errors import DataError, StreamolsError
from ..store.buffers import with_rows
from ..store.schema import Schema
from ..store.spec import Spec
from ..store.table import Owners, StateTable

Outcome = TypeVar("Outcome")
Faults = dict[int, Name]  # by row, the column at fault
_TRIAL_ROWS = 1024
_EXTREME = 2.0**20  # times a column's typical size: no smaller value can swamp the others
_LEAST_CODE = 2.0**64  # past any integer, such as a timestamp, that two columns may well share
_HEADROOM = 2.0**10  # of a layout's ceiling, over the largest typical size


def _raise_ceiling(table: StateTable, ceiling: float) -> None:
    if (ceiling := min(ceiling, LIMIT)) > (schema := table.schema).layout.ceiling:
        table.set_schema(Schema(schema.spec, Layout(table.names, ceiling), schema.ledger))


def _typical_sizes(table: StateTable, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For some states, the size of each feature; and whether they have too few rows to leave a residual.

    The layout's ceiling rises above them all. So few rows may be the extreme ones, so they vouch for no code.
    """
    exponents, counts = cells.reshape(len(cells), -1, 2)[:, -len(table.names) - 1 :].T
    is_young = counts.max(axis=0) <= len(table.names) + 1
    typical = np.exp2(exponents / np.maximum(counts, 1e-200) - 1023).T
    typical[is_young] = np.minimum(typical[is_young], _LEAST_CODE / _EXTREME)
    _raise_ceiling(table, _HEADROOM * float(typical.max()))
    return typical[:, :-1], is_young


def _refuse_lost_fit(table: StateTable, state: State, is_young: bool, row: Packed, place: int | None) -> None:
    """Refuse an extreme row if the state that has it cannot be fitted, or will not be once it has other rows."""
    _, y, *features = row.rows[0].tolist()
    values, largest = (
        zip((*row.layout.names, table.schema.target), (*features, y), strict=True),
        max(features, key=abs),
    )
    columns, refusal = (
        [name for name, value in values if value == largest],
        f"{largest:g} cannot be learned, since",
    )
    if is_young and abs(largest) > _LEAST_CODE and len(columns) > 1:
        problem = f"{refusal} such values in {columns[0]!r} and {columns[1]!r} swamp the later rows"
        raise DataError(f"{problem}; make a code for missing NaN", columns[0], place, is_invalid=True)
    try:
        table.schema.solve(state)
    except DataError as error:
        raise DataError(f"{refusal} {error.problem}", error.column, place, is_invalid=True) from None


def refuse_swamping(table: StateTable, batch: Batch, owners: Owners) -> None:
    """Refuse a batch that has been learned, if an extreme row has left its key with no fit.

    A code for missing in two columns does that. Only sums that are large for the layout's ceiling are looked into.
    """
    table.has_huge_sums, codes = False, owners.all_codes(batch.length)
    if table.schema.spec.screens or not len(owners.targets):
        return
    typical, is_young = _typical_sizes(table, table.cells(table.names, owners.targets).plain)
    for start in range(0, batch.length, batch.step):
        rows = slice(start, min(start + batch.step, batch.length))
        sizes = np.abs(batch.features(table.names, start, rows.stop))
        is_extreme = (sizes > _EXTREME * typical[codes[rows]]) & ~batch.rows(rows).idle_rows()[:, None]
        sizes = sizes.max(axis=1, initial=0.0, where=is_extreme)
        extreme = start + np.argsort(-sizes)[: np.count_nonzero(sizes)]
        for place in extreme[np.unique(codes[extreme], return_index=True)[1]].tolist():  # each key's largest
            row, key = pack(batch, Layout(batch.names), range(place, place + 1))[0], codes[place]
            _refuse_lost_fit(table, table.state(owners.targets[key]), is_young[key], row, place)


def refuse_swamping_row(table: StateTable, code: int, row: bytes, levels: dict[Name, Key]) -> None:
    """The same for a row above the ceiling, before it is learned. A window heals, and a gate sees to its own rows."""
    if (spec := table.schema.spec).window or spec.screens:
        return _raise_ceiling(table, LIMIT)
    packed = Packed.of_bytes(table.schema.layout, row, spec.counts_time)
    keys = {name: KeyColumn.of([level], name) for name, level in levels.items()}
    state = with_rows(table.state(code), packed.batch(), keys)[0]
    typical, is_young = _typical_sizes(table, state.plain.select(table.names).cells[None])
    if (np.abs(packed.rows[:, FEATURES:]) > _EXTREME * typical).any():
        _refuse_lost_fit(table, state, is_young[0], packed, None)
    return None


def _is_column(data: Data) -> bool:
    return hasattr(data, "__len__") and not isinstance(data, str) and getattr(data, "ndim", 1) > 0


def _others_like(error: DataError, spec: Spec, table: Table, beside: tuple[Data, ...]) -> list[int]:
    """In one pass, the rows whose value in the column at fault is infinite, or is a time and missing."""
    given = dict(zip((spec.method.target, "w", TIME), beside, strict=False))
    column = table.column(error.column) if error.column in table.positions else given.get(error.column)
    with suppress(StreamolsError):
        values = series_source(column, error.column)(0, table.length)
        is_time = column is given.get(TIME) or error.column == spec.time
        is_bad = ~np.isfinite(values) if is_time else np.isinf(values)
        return np.flatnonzero(is_bad).tolist() * bool(error.row is not None and is_bad[error.row])
    return []


def skipping(
    spec: Spec, action: Callable[..., Outcome], trial: Callable[..., object], table: Table, *beside: Data
) -> tuple[Outcome, Faults]:
    """`action(table, *beside)`, which changes nothing if it fails; with `invalid="drop"`, of the valid rows alone.

    `beside` is y, w and t, or nothing for a prediction. `trial` takes the same, and checks it and changes nothing.
    """
    try:
        return action(table, *beside), {}
    except DataError as error:
        if not spec.skips(error):
            raise
        faults = dict.fromkeys(_others_like(error, spec, table, beside), error.column)
    is_valid = np.ones(table.length, bool)
    is_valid[list(faults)] = False

    def attempt(call: Callable[..., Data], start: int, stop: int) -> list[Outcome]:
        """The outcome for a stretch's rows that may be valid, or else none and one more fault."""
        rows = start + np.flatnonzero(is_valid[start:stop])
        parts: list[Data] = [
            take_rows(data, rows) if _is_column(data) else data if len(rows) or data is None else []
            for data in beside
        ]
        try:
            return [call(table.take(rows), *parts)]
        except DataError as error:
            if not (error.is_invalid and len(rows)):
                raise error.at(error.column, None if error.row is None else int(rows[error.row])) from None
            bad = rows if error.row is None else rows[[error.row]]  # all may share one weight or time
            is_valid[bad] = False
            faults.update(dict.fromkeys(bad.tolist(), error.column))
            return []

    if outcome := attempt(action, 0, table.length):
        return outcome[0], faults
    for start in range(0, table.length, _TRIAL_ROWS):  # lest each bad row cost a pass over the whole table
        while not attempt(trial, start, start + _TRIAL_ROWS):
            pass
    while not (outcome := attempt(action, 0, table.length)):
        pass
    return outcome[0], faults


def spread(values: np.ndarray, faults: Faults) -> np.ndarray:
    """Values for the valid rows, with NaN put in for the others, or else 0."""
    if not faults:
        return values
    places = np.sort(np.fromiter(faults, np.int64)) - np.arange(len(faults))
    return np.insert(values, places, np.nan if values.dtype.kind == "f" else 0, axis=0)
