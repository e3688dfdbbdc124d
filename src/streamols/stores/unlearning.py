"""Taking rows back out of a store."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import MergeError, StreamolsError
from ..inputs.batch import NO_INTS
from ..inputs.ledger import NO_ENTRIES, Ledger
from ..inputs.values import Name, Saved
from ..kernels.subtraction import DONE, NEGATIVE, SUBTRACTION_MATRICES, subtract_states
from ..schema import Schema
from ..solve import Method
from ..spec import Spec
from ..states.cells import select_cells
from ..states.state import cell_count
from .backend import absorb
from .fleet import total_of
from .store import Store, backend_for

_NOT_LEARNED = "so the model did not learn these very rows"
_TOO_MANY_GAPS = f"more of these rows have missing values than the model has dropped, {_NOT_LEARNED}"


def check_subtractable(spec: Spec) -> None:
    if spec.window or spec.half_life:
        raise MergeError("a window or a half-life never subtracts: its rows leave in their own time")
    if spec.effects:
        raise MergeError("rows cannot be taken back with fixed effects, whose sums keep no bound on the cost")
    if spec.fourth_moments or spec.lags:
        raise MergeError(
            "rows cannot be taken back with fourth_moments or lags, whose sums keep no bound on the cost"
        )


def _refusal(store: Store, verdict: int, code: int, column: Name) -> StreamolsError:
    where = f" in the group {store.keys.list[code]!r}" * bool(store.by)
    if verdict != NEGATIVE:
        problem = f"taking these rows back would leave the fit{where} under 13 digits; learn the others afresh instead"
        return MergeError(problem if column is None else f"column {column!r}: {problem}")
    if column is None:
        return MergeError(
            f"taking these rows back would leave a negative count or weight{where}, {_NOT_LEARNED}"
        )
    return MergeError(
        f"column {column!r}: taking these rows back would leave a negative sum of squares{where}, {_NOT_LEARNED}"
    )


def _without_dropped(ours: Ledger, theirs: Ledger) -> Ledger:
    if not theirs.n_missing:
        return ours
    if theirs.n_missing > ours.n_missing:
        raise MergeError(_TOO_MANY_GAPS)
    left = ours.n_missing - theirs.n_missing
    return replace(
        ours, n_missing=left, missing=dict(Counter(ours.missing) - Counter(theirs.missing)) if left else {}
    )


def _saved(store: Store, cells: np.ndarray, names: tuple[Name, ...], kept: tuple[Name, ...]) -> Saved:
    """Some columns of plain states, as the store's backend exports them."""
    cells = select_cells(cells.reshape(-1, cell_count(len(names))), names, kept)
    return {"names": kept, "cells": cells if store.by else cells[0], "squared": cells[:0], "clock": NO_INTS}


def _matched(store: Store, part: Store) -> tuple[Store, np.ndarray]:
    """The part without its keys that hold nothing and that the store lacks, and the codes of the others."""
    part.compact()
    codes, schema = store.keys.find(part.keys.list), store.backend.schema
    for place, count in part.keys.dropped.items():
        if count > store.keys.dropped.get(int(codes[place]), 0):
            raise MergeError(_TOO_MANY_GAPS)
    for place in np.flatnonzero(codes < 0).tolist():
        if part.backend.state(place).weight:
            raise MergeError(f"the model has no group {part.keys.list[place]!r}, {_NOT_LEARNED}")

    if part.backend.has_rows():
        filled = store.backend.schema_for(part.backend.schema.layout.names, NO_ENTRIES).ledger.filled
        for name in (filled - schema.ledger.filled).intersection(schema.layout.names):
            raise MergeError(f"column {name!r}: every learned row had it and these lack it, {_NOT_LEARNED}")
    if (codes < 0).any():
        part = part.take(np.flatnonzero(codes >= 0)).rekeyed(part.by, [], part.backend.schema.ledger)
    return part, codes[codes >= 0]


def subtract(store: Store, part: Store) -> None:
    """Take back the rows of a store that no other thread can reach. After an error nothing has been taken."""
    check_subtractable(spec := store.spec)
    with store.lock, store.undo as undo:
        part, codes = _matched(store, part)
        backend, schema = store.backend, store.backend.schema
        names = tuple(dict.fromkeys(schema.layout.names + part.backend.schema.layout.names))
        cells = np.array(backend.cells(names, codes).plain)
        parts = np.array(part.backend.cells(names, slice(None)).plain)
        wear = store.wear.of(codes, names) + part.wear.of(np.arange(len(codes)), names)
        work, fault = new_matrices(len(names) + 2, SUBTRACTION_MATRICES), np.zeros(2, np.int64)
        rule = Method(frequency=spec.method.frequency).rule(names)
        if (verdict := subtract_states(cells, parts, wear, work, rule, fault)) != DONE:
            raise _refusal(store, verdict, codes[fault[0]], (None, *names, schema.target)[fault[1]])
        ledger = _without_dropped(schema.ledger, part.backend.schema.ledger)
        left, saved = (
            backend_for(Schema(spec), bool(store.by)),
            _saved(store, cells, names, schema.layout.names),
        )
        left.restore(saved, len(codes), schema.ledger.without_counts())
        backend.clear(codes, undo)
        backend.set_schema(Schema(spec, schema.layout, ledger), undo)
        absorb(backend, left, codes, NO_ENTRIES, undo)
        undo.keep(store, "wear")
        store.wear = store.wear.having(codes, names, wear, undo)
        store.keys.count_dropped({int(codes[at]): -count for at, count in part.keys.dropped.items()}, undo)
        if store.by:
            empty = [code for code in codes[cells[:, 0] == 0].tolist() if not store.keys.dropped.get(code)]
            store.keys.remove(np.array(empty, np.int64), undo)
        _drop_what_has_gone(store, names, cells, parts)


def _drop_what_has_gone(store: Store, names: tuple[Name, ...], cells: np.ndarray, parts: np.ndarray) -> None:
    """Forget the sparse features and the levels that no row has any longer, and everything once no row is left."""
    schema = store.backend.schema
    emptied = ((cells[:, 2 : 2 * len(names) + 2 : 2] == 0) & (parts[:, 2 : 2 * len(names) + 2 : 2] != 0)).any(
        axis=0
    )
    optional = schema.optional | schema.ledger.filled
    suspects = (
        optional.intersection(names)
        if not store.by
        else [n for n, gone in zip(names, emptied, strict=True) if gone]
    )
    if cells[:, 0].all() and not optional.intersection(suspects):
        return
    total = total_of(store, schema.layout.names)
    kept = tuple(
        name for name, used in zip(total.names, total.nonzero, strict=True) if used or name not in optional
    )
    if not total.weight and not schema.ledger.n_missing:
        store.become(Store(store.spec, store.by))
    elif (kept := kept if total.weight else ()) != total.names:
        saved = store.export()
        saved |= _saved(store, saved["cells"], total.names, kept) | {
            "ledger": schema.narrowed(kept).ledger.export()
        }
        store.become(Store(store.spec, store.by).restored(saved))
