"""All that is known of earlier versions of the state format. Each is turned into the next."""

import re

import numpy as np

from ..core.decay_kernels import NEVER
from ..core.groups import fit_cells
from ..data.formulas.formula import Formula
from ..data.key_index import KeyIndex
from ..data.ledger import Ledger
from ..data.packed import Layout
from ..data.times import TIME
from ..data.values import INTERCEPT, Cell, Saved
from ..live import clock_kernels, clocks
from ..live.delays import IN_TIME, PENDING, PendingFits
from ..store.provenance import CLOSED, Notes
from ..store.schema import Schema
from ..store.spec import Spec
from ..store.table import DROPPED, StateTable
from .store import Store
from .unlearning import ERROR_BOUNDS


def restore(store: Store, learned: Saved, version: int) -> Store:
    """A blank store, once it holds what some version of the format has saved."""
    if version == 1 and "models" in learned:
        return _restore_models(store, learned)
    learned = _from_version_1(learned, store) if version == 1 else learned
    store.restored(_from_version_2(learned, store) if version < 3 else learned)
    if version < 3 and store.has_clocks:
        _restore_strays(store, learned)
    if version == 2 and "backlog" in learned:
        _drop_stale_fits(store.table)
    return store


def table_fields(header: Saved) -> list[Cell]:
    """The name, type and shape of each field of a table of states. Its first version gave a dict of shapes."""
    fields, floats = header["fields"], ("cells", "squared", "wear")
    if not isinstance(fields, dict):
        return fields
    return [[name, "<f8" if name in floats else "<i8", shape] for name, shape in fields.items()]


def table_columns(header: Saved, fields: dict[str, np.ndarray]) -> Saved:
    """The columns of a table of states, with those that its first version held in another form."""
    if "marks" in fields:
        fields["key_times"] = _key_times(fields["marks"])
    if "wear" in fields:
        fields["error_bounds"] = ERROR_BOUNDS.laid_out(fields["wear"], header["worn"], header["names"])
    return fields


# Version 2 kept each thing that a key has in a form of its own.


def _sums(saved: Saved, store: Store) -> Saved:
    return saved if store.by or store.spec.window or store.spec.effects else saved | {"statistics": [saved]}


def _dropped(learned: Saved) -> np.ndarray:
    """Each key's count of dropped rows, from pairs of a code and a count."""
    (codes, counts), dropped = learned["dropped"].astype(np.int64).T, np.zeros(len(learned["keys"]), np.int64)
    dropped[codes] = counts
    return dropped


def _from_version_2(learned: Saved, store: Store) -> Saved:
    saved = _sums(learned, store) | ({"dropped": _dropped(learned)} if store.by else {})
    if store.has_clocks:
        saved["key_times"] = _key_times(learned["clocks"]["marks"])
    if wear := learned.get("wear"):
        saved["error_bounds"] = ERROR_BOUNDS.laid_out(wear["table"], wear["names"], learned["names"])
    if backlog := learned.get("backlog"):
        in_time = [IN_TIME, np.full(len(backlog["codes"]), float(backlog["in_time"]))]
        saved["pending"] = backlog | {"columns": [*backlog["columns"], in_time]}
    return saved


def _key_times(old: np.ndarray) -> np.ndarray:
    """Version 2 had the range of a key's trusted times, a score of 8 or more if in order, and one time in doubt."""
    (earliest, trusted, order, leap), marks = old.T, clocks.KEY_TIMES.new(len(old), 0)
    marks[:, : clock_kernels.WAITING] = np.column_stack([earliest, trusted, np.maximum(trusted, leap)])
    marks[:, clock_kernels.ORDER], marks[:, clock_kernels.DOUBTS] = order // 2, leap != NEVER
    marks[:, clock_kernels.DOUBTFUL] = np.where(leap != NEVER, leap, 0)
    return marks


def _restore_strays(store: Store, learned: Saved) -> None:
    def entry(time: int, values: Cell, y: float, w: float) -> clocks.Entry:
        named = dict(values)
        return tuple(named), np.int64(time).tobytes(), Layout(tuple(named)).pack(named, y, w)

    for code, rows in learned["clocks"]["waiting"]:
        clocks.keep_aside(store.table, code, [entry(*row) for row in rows])
        store.table[clocks.KEY_TIMES][code, clock_kernels.WAITING] = min(row[0] for row in rows)
        store.table.note(Ledger(n_stray=-len(rows)))  # it counted them in the ledger
    for code, row, saved in learned["clocks"]["doubts"]:
        saved = _sums(saved, store) | {"ledger": learned["ledger"], "keys": [0]}
        if row:
            earlier = Store(store.spec, store.by).restored(saved).table
            store.table[clocks.LOG][code] = *clocks.sums_of(earlier, np.array([0])), entry(*row)


def _drop_stale_fits(table: StateTable) -> None:
    """Version 2 kept a key's pending fits after it had changed, which shows in its coefficients alone."""
    codes = np.flatnonzero(table[PENDING])
    pending, labels = PendingFits.of(table[PENDING][codes]), table.schema.design.fitted(table.names)
    cells, rule = table.cells(tuple(labels), codes), table.schema.method.rule(labels)
    fitted, ends = fit_cells(cells, len(labels), rule, {"exact"}).exact, np.cumsum(pending.lengths) - 1
    last = np.column_stack([pending.figure(("exact", name, 0))[ends] for name in (INTERCEPT, *labels)])
    is_same = np.isclose(last, fitted[:, ::2], rtol=1e-6, atol=1e-12, equal_nan=True)
    table.clear(codes[~is_same.all(axis=1)], [PENDING])


# Version 1 kept a model for each group, and no magnitudes.


def update_notes(notes: Notes, store: Store) -> None:
    """Version 1 kept a topic's keys true and 2.5 as text, and noted no kinds. New rows would not join those groups.

    It read true and false in other columns as numbers, and must go on doing so.
    """
    if "streamols.kafka" in notes and "streamols.columns" not in notes:
        table, terms = store.table, store.spec.terms
        numbers = table.names if terms is None else Formula(terms, sided=False).numbers
        notes["streamols.columns"] = dict.fromkeys(map(str, numbers), "numbers")
        names = repr([table.keys.keys(), list(table.schema.design.fitted(table.held_columns()).values())])
        if key := re.search(r"(?:'|\[(?:T\.)?)(true|false|-?\d+\.\d+|-?\d{19,})['\]]", names):
            notes[CLOSED] = f"the model holds the key {key[1]} as text, but a key now keeps its JSON type"


def _restore_models(store: Store, learned: Saved) -> Store:
    """Groups of windows, decay or fourth moments, each of which was a model with its own columns."""
    table, parts = store.table, [restore(Store(store.spec), model, 1) for model in learned["models"]]
    names = {name: None for part in parts for name in part.table.names}
    table.set_schema(Schema.of_names(store.spec, tuple(names), _ledger(learned, store.spec)[0]))
    codes = table.enter(KeyIndex.restore(learned["keys"], store.by).keys())
    for code, part in zip(codes, parts, strict=True):
        store.merge(part, np.array([code]))
        table[DROPPED][code] = part.table.schema.ledger.n_missing
    table[DROPPED][: len(codes)] += _dropped(learned)
    return store


def _from_version_1(learned: Saved, store: Store) -> Saved:
    spec, (ledger, late) = store.spec, _ledger(learned, store.spec)
    saved = learned | {"ledger": ledger.export()}
    if spec.counts_time:
        last = learned["times"].max(initial=NEVER) if spec.window else learned["clock"]
        saved["clocks"] = {"marks": np.array([[last, last, 0, NEVER]], np.int64), "waiting": [], "doubts": []}
    if store.by:
        names = learned["total"]["names"]
        return saved | {"names": names, "cells": _with_magnitudes(learned["cells"], len(names))}
    if spec.window:
        return saved | {"lengths": np.array([len(learned["rows"])]), "late": np.array([late])}
    if not spec.half_life:
        return saved | {"cells": _cells(learned)}
    names, cells = learned["state"]["names"], _cells(learned["state"])
    peaks = {tuple(key): float(peak) for key, peak in learned["peaks"]}
    for row, key in enumerate([*((name,) for name in names), ()], len(cells) - len(names) - 1):
        if 0 < peaks.get(key, 0.0) < 1e-50:  # a column too small to fit must stay so
            cells[row] = np.log2(peaks[key]) + 1023, 1.0
    return saved | {"names": names, "cells": cells, "squared": _cells(learned["squared"])}


def _ledger(learned: Saved, spec: Spec) -> tuple[Ledger, int]:
    """Version 1 counted late rows as missing their time. Returns the ledger without them, and their number."""
    n_dropped, cells, filled = learned["gaps"]
    missing = {name: int(count) for name, count in cells}
    is_timed_window = "rows" in learned and spec.counts_time and TIME not in learned["names"]
    late = missing.pop(TIME, 0) if is_timed_window else 0
    ledger = Ledger(int(n_dropped) - late, missing, filled=frozenset(filled), zone=learned.get("zone"))
    return ledger, late


def _with_magnitudes(cells: np.ndarray, features: int) -> np.ndarray:
    """Version 1 kept no magnitudes. Those of the columns stay unknown, and the rows are taken to be the count."""
    magnitudes = np.zeros((len(cells), 2 * features + 4))
    magnitudes[:, 1] = cells[:, -4]
    return np.hstack([cells, magnitudes])


def _cells(state: Saved) -> np.ndarray:
    return _with_magnitudes(state["cells"].reshape(1, -1), len(state["names"])).reshape(-1, 2)
