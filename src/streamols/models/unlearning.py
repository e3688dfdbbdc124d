"""Taking rows back out of a store."""

from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np

from ..compiler.grids import new_matrices
from ..core.groups import select_cells
from ..core.solve import Method
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.values import Name
from ..errors import MergeError
from ..live.delays import PENDING
from ..store.schema import Schema
from ..store.spec import Spec
from ..store.subtraction import DONE, NEGATIVE, SUBTRACTION_MATRICES, subtract_states
from ..store.table import DROPPED, Column, Names, Snapshot, StateTable, declare
from .store import Store


def _select_bounds(bounds: np.ndarray, names: Names, wanted: Names) -> np.ndarray:
    known = dict(zip(names, range(1, len(names) + 1), strict=True))
    places = np.array([0, *(known.get(name, -1) for name in wanted), len(names) + 1])
    return bounds.take(places, axis=1) * (places >= 0)


# What subtractions have cost a state's weight, each feature and the target. `store.subtraction` says what they bound.
ERROR_BOUNDS = declare(Column("error_bounds", 0.0, width=lambda count: count + 2, select=_select_bounds))

_REFUSED = "rows cannot be taken back with"
_NOT_LEARNED = "so the model did not learn these very rows"
_TOO_MANY_GAPS = (
    f"more of these rows have missing or invalid values than the model has dropped, {_NOT_LEARNED}"
)


def check_subtractable(spec: Spec) -> None:
    if spec.forgets:
        raise MergeError("a window or a half-life never subtracts: its rows leave in their own time")
    if spec.is_watched:
        raise MergeError(f"{_REFUSED} outliers or drift, since later rows were judged by them")
    if spec.effects or spec.fourth_moments or spec.lags:
        setting = "fixed effects" if spec.effects else "fourth_moments or lags"
        raise MergeError(f"{_REFUSED} {setting}, whose sums keep no bound on the cost")


def _refusal(store: Store, verdict: int, code: int, column: Name) -> MergeError:
    where = f" in the group {store.table.keys.keys()[code]!r}" * bool(store.by)
    outcome = f"the fit{where} under 13 digits; learn the others afresh instead"
    if verdict == NEGATIVE:
        negative = "count or weight" if column is None else "sum of squares"
        outcome = f"a negative {negative}{where}, {_NOT_LEARNED}"
    problem = f"taking these rows back would leave {outcome}"
    return MergeError(problem if column is None else f"column {column!r}: {problem}")


def _without_dropped(ours: Ledger, theirs: Ledger) -> Ledger:
    if not theirs.n_dropped:
        return ours
    if (left := ours.n_missing - theirs.n_missing) < 0 or Counter(theirs.invalid) - Counter(ours.invalid):
        raise MergeError(_TOO_MANY_GAPS)
    missing = dict(Counter(ours.missing) - Counter(theirs.missing)) if left else {}
    invalid = dict(Counter(ours.invalid) - Counter(theirs.invalid))
    return replace(ours, n_missing=left, missing=missing, invalid=invalid)


def _matched(table: StateTable, part: StateTable) -> tuple[np.ndarray, np.ndarray]:
    """The part's codes and the table's for the keys that both have. Any other key of the part must be empty."""
    codes = table.keys.find(part.keys.keys())
    found, dropped = np.flatnonzero(codes >= 0), part.read(DROPPED, slice(None))
    if dropped[codes < 0].any() or (dropped[found] > table.read(DROPPED, codes[found])).any():
        raise MergeError(_TOO_MANY_GAPS)
    for place in np.flatnonzero((codes < 0) & part.holds_rows(slice(None))).tolist():
        raise MergeError(f"the model has no group {part.keys.keys()[place]!r}, {_NOT_LEARNED}")
    if part.has_rows:
        filled = table.schema_for(part.names, NO_ENTRIES).ledger.filled
        for name in (filled - table.schema.ledger.filled).intersection(table.names):
            raise MergeError(f"column {name!r}: every learned row had it and these lack it, {_NOT_LEARNED}")
    return found, codes[found]


def subtract(store: Store, other: Store) -> None:
    """Take back the rows of a store that no other thread can reach. After an error nothing has been taken."""
    check_subtractable(spec := store.spec)
    with store.lock, Snapshot(store.table) as table:
        places, codes = _matched(table, part := other.compact())
        schema, names = table.schema, tuple(dict.fromkeys(table.names + part.names))
        cells, parts = table.cells(names, codes).plain, part.cells(names, places).plain
        bounds = _select_bounds(table.read(ERROR_BOUNDS, codes), table.names, names)
        bounds += _select_bounds(part.read(ERROR_BOUNDS, places), part.names, names)
        work, fault = new_matrices(len(names) + 2, SUBTRACTION_MATRICES), np.zeros(2, np.int64)
        rule = Method(frequency=spec.method.frequency).rule(names)
        if (verdict := subtract_states(cells, parts, bounds, work, rule, fault)) != DONE:
            raise _refusal(store, verdict, codes[fault[0]], (None, *names, schema.target)[fault[1]])
        table.keep(codes)
        table.set_schema(Schema(spec, schema.layout, _without_dropped(schema.ledger, part.schema.ledger)))
        table.put(codes, select_cells(cells, names, table.names))
        table[ERROR_BOUNDS][codes] = _select_bounds(bounds, names, table.names)
        table.clear(codes[parts[:, 0] > 0], [PENDING])
        if store.by:
            table[DROPPED][codes] -= part.read(DROPPED, places)
            table.remove(codes[(cells[:, 0] == 0) & (table[DROPPED][codes] == 0)])
        means = slice(2, 2 * len(names) + 2, 2)
        emptied = ((cells[:, means] == 0) & ((parts[:, means] != 0) | (not store.by))).any(axis=0)
        if not cells[:, 0].all() or (schema.optional | schema.ledger.filled) & set(compress(names, emptied)):
            _drop_what_has_gone(table)


def _drop_what_has_gone(table: StateTable) -> None:
    """Forget the sparse features and the levels that no row has any longer, and everything once no row is left."""
    schema, total = table.schema, table.total(table.names)
    optional = schema.optional | schema.ledger.filled
    gone = optional.intersection(compress(total.names, ~total.nonzero)) if total.weight else table.names
    table.has_rows = bool(total.weight)
    is_blank = not (total.weight or schema.ledger.n_dropped)
    table.set_schema(Schema(schema.spec) if is_blank else schema.without_trace_of(gone))
    if not total.weight:
        table.clear(slice(None), [*table.sums, ERROR_BOUNDS])
