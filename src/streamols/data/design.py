"""Which columns a model makes of its input, and in what order it fits them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from ..errors import DataError, StreamolsError
from .batch import Batch, constant
from .ledger import Ledger
from .packed import FEATURES, Layout, Packer, quick_packer, sparse_packer
from .tables import ColumnReader, Table
from .values import Name, Row, checked

Admit = Callable[[Collection[Name]], None]


def name_order(name: Name) -> tuple[object, ...]:
    """The fixed order of names: numbers, then text with x2 before x10, then anything else."""
    if isinstance(name, int | float | np.integer):
        return 0, name
    text = name if isinstance(name, str) else repr(name)
    parts = re.split(r"([0-9]{1,18})", text)
    return 1 + (not isinstance(name, str)), [int(p) if i % 2 else p for i, p in enumerate(parts)], text


@lru_cache(maxsize=32, typed=True)  # one model's feature 1 is equal to another's 1.0
def _in_order(first: tuple[Name, ...], *names: Name) -> dict[Name, Name]:
    rest = {name: name for name in names}
    ordered = [rest.pop(name) for name in first if name in rest]
    return {name: name for name in (*ordered, *sorted(rest, key=name_order))}


@lru_cache(maxsize=32)
def _ledger_of_table(names: tuple[Name, ...]) -> Ledger:
    return Ledger(order=names)


def _is_numbered(names: Collection[Name]) -> bool:
    return all(type(name) is int and name < len(names) for name in names)


def _listed(names: Collection[Name]) -> str:
    return f"{sorted(names, key=name_order)!s:.80}"


def refuse_renaming(known: Collection[Name], absent: Collection[Name], names: Collection[Name]) -> None:
    """Refuse `names` that look like other spellings of the known features that are absent from them."""
    new = [name for name in names if name not in known]
    if absent and new and len(new) == len(names) and _is_numbered(known) != _is_numbered(new):
        raise StreamolsError(
            f"the columns are {_listed(names)}, but the model's features are {_listed(known)}: an array's columns are "
            "named 0, 1, ...; to use arrays and names together, list the features in features="
        )
    spellings = {name.strip().casefold(): name for name in absent if isinstance(name, str)}
    for name in new:
        if isinstance(name, str) and (meant := spellings.get(name.strip().casefold())) is not None:
            raise DataError(f"the model's feature is spelt {meant!r}", name)


class Design:
    """Features as they come: each key or column is a column of the model, and an absent one is 0."""

    direct = True  # a row's values are the columns' values, so a row of plain numbers needs no translation
    open = True  # every column of the input is a feature

    def __init__(self, drop: bool, order: tuple[Name, ...] = ()) -> None:
        self._drop, self._order = drop, order

    def arranged(self, ledger: Ledger) -> Design:
        """The design with the order of columns or of levels that its tables have had."""
        return Design(self._drop, ledger.order) if self.open and ledger.order else self

    def row(self, x: Row, known: Collection[Name] | None = None) -> dict[Name, float]:
        """A row's columns, NaN where missing. To predict, pass the columns that the model has as `known`."""
        return {name: checked(value, name) for name, value in x.items() if known is None or name in known}

    def admit(self, names: Collection[Name], limit: int, advice: str) -> None:
        """Refuse columns that this design cannot fit together."""

    def packer(self, layout: Layout, filled: frozenset[Name], sparse: bool) -> Packer:
        """The quick way to pack ordinary rows, in full or as sparse ones. Features noted as `filled` may be absent."""
        if not sparse:
            return quick_packer(layout, not self.open, filled)
        places = dict(zip(layout.names, range(~FEATURES, ~layout.width, -1), strict=True))
        return sparse_packer(places.__getitem__, places.keys() - filled, layout.ceiling)

    def batch(self, table: Table, beside: Sequence[ColumnReader], admit: Admit) -> Batch:
        """The batch to learn. `beside` gives the target, and then the weights if there are any."""
        admit(table.names)
        batch = Batch(table.names, [*table.sources(table.names), *beside], table.length)
        if table.library != "numpy":
            batch.ledger = _ledger_of_table(table.names)
        return batch

    def query_batch(self, table: Table, known: Collection[Name], needed: Collection[Name]) -> Batch:
        """The batch to predict for, of features alone. It must have those that are `needed`."""
        names = tuple(name for name in table.names if name in known)
        if len(names) < len(known) or (known and table.library == "numpy" and names != table.names):
            present = set(names)
            absent = [name for name in needed if name not in present]
            refuse_renaming(known, absent, table.names)
            if not names or table.library == "numpy":
                theirs, ours = _listed(table.names), _listed(known)
                hint = " (an array's columns are named 0, 1, ...)" * (table.library == "numpy")
                raise StreamolsError(f"X has the columns {theirs}{hint}, but the model's features are {ours}")
            if absent:
                raise DataError("every learned row had this feature, but X has no such column", absent[0])
        return Batch(names, table.sources(names), table.length, drop=self._drop)

    def fitted(self, names: tuple[Name, ...]) -> Mapping[Name, Name]:
        """The columns to fit, given those that a state holds, in order, each with its coefficient's name."""
        return _in_order(self._order, *names)

    def terms_of(self, known: Collection[Name]) -> Mapping[Name, Name]:
        """The term that each fitted column belongs to, such as C(city) for its dummies."""
        return self.fitted(tuple(known))

    def levels(self, known: Collection[Name]) -> list[Name]:
        """The columns that stand for the levels of categories. Such a column exists only while a row has it."""
        return []

    def baselines(self, known: Collection[Name]) -> tuple[list[Name], set[Name]]:
        """The columns of the baseline levels, and the fitted columns whose meaning rests on those."""
        return [], set()

    def notes(self, known: Collection[Name]) -> list[str]:
        """What a summary should say about the fit of these columns."""
        return []

    def refuse_absent_baselines(self, known: Collection[Name]) -> None:
        """For a fit that has seen all its rows, so that a baseline which was named can no longer come."""


class DeclaredDesign(Design):
    """A fixed list of features: other keys are ignored, and an absent one is missing."""

    open = False

    def __init__(self, features: tuple[Name, ...], drop: bool) -> None:
        self._labels, self._features, self._drop = {name: name for name in features}, features, drop

    def row(self, x: Row, known: Collection[Name] | None = None) -> dict[Name, float]:
        return {name: checked(x.get(name), name) for name in self._features}

    def _sources(self, table: Table) -> list[ColumnReader]:
        absent = [name for name in self._features if name not in table.positions]
        if not absent:
            return table.sources(self._features)
        if table.library == "numpy":
            if len(table.names) != len(self._features):
                raise StreamolsError(f"X has {len(table.names)} columns for {len(self._features)} features")
            return table.sources(table.names)
        refuse_renaming(self._features, absent, table.names)
        if not self._drop:
            raise DataError("it is a declared feature, but X has no such column", absent[0])
        return [constant(np.nan) if name in absent else table.sources([name])[0] for name in self._features]

    def batch(self, table: Table, beside: Sequence[ColumnReader], admit: Admit) -> Batch:
        return Batch(self._features, [*self._sources(table), *beside], table.length)

    def query_batch(self, table: Table, known: Collection[Name], needed: Collection[Name]) -> Batch:
        return Batch(self._features, self._sources(table), table.length, drop=self._drop)

    def fitted(self, names: tuple[Name, ...]) -> Mapping[Name, Name]:
        return self._labels


def blank_without_baselines(
    design: Design,
    known: tuple[Name, ...],
    present: Callable[[Name], np.ndarray],
    tables: Iterable[np.ndarray],
) -> None:
    """In tables with a row for each of many fits, put NaN for what is relative to a baseline that a fit lacks.

    `present` says which of the fits have rows of a level. A table's last columns are the fitted ones.
    """
    baselines, resting = design.baselines(known)
    if baselines:
        lacking = ~np.logical_and.reduce(list(map(present, baselines)))
        relative = np.array([True, *(name in resting for name in design.fitted(known))])
        for table in tables:
            table[np.ix_(lacking, relative[len(relative) - table.shape[1] :])] = np.nan


def declared_features(features: Iterable[Name] | None) -> Sequence[Name] | None:
    """The `features` setting as it is kept: a list, since river cannot clone an empty tuple."""
    if features is None:
        return None
    if isinstance(features, str | bytes | set | frozenset) or not isinstance(features, Iterable):
        raise StreamolsError(f"features must be a list of names, not a {type(features).__name__}")
    names = [name.item() if isinstance(name, np.generic) else name for name in features]
    if len(set(names)) < len(names):
        raise StreamolsError(f"features names {max(names, key=names.count)!r} twice")
    return names
