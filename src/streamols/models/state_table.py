"""A `Grouped` as a table: its key columns, and one binary column of states."""

from collections.abc import Sequence

import numpy as np

from ..errors import DataError, MergeError, StateError, StreamolsError
from ..inputs.keys import code_keys
from ..inputs.outputs import STATE
from ..inputs.tables import Table, library_of
from ..inputs.values import Cell, Data, Name, Saved
from ..stores.rollup import rolled_up
from ..stores.store import Store
from .cell_format import stores_in
from .model import Model, described, key_names, refusing_damage, with_store


def _values(table: Table) -> list[Cell]:
    if STATE not in table.positions:
        raise DataError("it holds the states, but the table has no such column", STATE)
    column = table.column(STATE)
    return (
        column.to_pylist()
        if library_of(column) == "pyarrow"
        else column.to_list()
        if hasattr(column, "to_list")
        else list(column)
    )


def model_of(data: Data, by: Sequence[Name] | None) -> Model:
    """The `Grouped` of a table's states, keyed by these of its columns, or else by those that it was made with."""
    if not hasattr(data, "__getitem__") or isinstance(data, str | list) or hasattr(type(data), "explain"):
        raise StreamolsError(
            f"from_table takes one table in memory, not a {type(data).__name__}; read, collect or concatenate it first"
        )
    table, models = Table(data), list[Model]()
    values = _values(table)

    def blank(header: Saved) -> Store:
        with refusing_damage():
            models.append(model := described(header))
        for difference in models[0].differences(model):
            raise MergeError(f"the table has states of models that differ in {difference}")
        return Store(models[0].spec, [STATE])

    with refusing_damage(but=MergeError):
        parts = list(stores_in(values, blank))
    if not parts:
        raise StateError("the table has no rows, so nothing says what model its states are of")
    (rows, store), *others = parts
    for more, other in others:
        store.merge(other.rekeyed([STATE], list(range(len(rows), len(rows) + len(more)))))
        rows += more
    columns = by or [name if name in table.positions else str(name) for name in key_names(models[0])]
    codes, keys = code_keys(table, columns, drop=False)
    by = by or key_names(models[0])
    if len(keys) == len(rows) and not others:
        return with_store(models[0], store.rekeyed(by, keys))
    return with_store(models[0], rolled_up(store, codes[np.array(rows)], keys, by))
