"""The columns that a model has met. This is the one place that deals with a new or an absent feature."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain

from ..core.solve import Method, Solution
from ..core.state import State
from ..data.batch import Batch
from ..data.design import refuse_renaming
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.packed import Layout, Packer
from ..data.tables import Table
from ..data.values import Cell, Name, Row
from ..effects.absorbed import absorbed_in
from ..effects.effect_sums import EffectSums
from .spec import Spec

Names = Collection[Name]
_NO_COLUMNS = Layout(())
# What a schema works out from its layout and its filled features alone.
_OF_COLUMNS = {"pack", "pack_sparse", "always_present", "has_levels", "optional"}


def levels_in(name: Cell) -> list[tuple[str, Cell]]:
    """The levels whose product a column is, each after its category's label; see `data.formulas.coding`."""
    return list(zip(name[1], name[2], strict=True)) if type(name) is tuple else []


class Schema:
    """An immutable value: a spec, the layout of the columns so far, and the ledger of the rows so far."""

    def __init__(self, spec: Spec, layout: Layout = _NO_COLUMNS, ledger: Ledger = NO_ENTRIES) -> None:
        # A feature with a prior has a slope before it has a row.
        self._given = tuple(spec.design.fitted(tuple(spec.prior) * spec.design.open)) if spec.prior else ()
        if not layout.places.keys() >= set(self._given):
            layout = Layout(tuple(dict.fromkeys(layout.names + self._given)))
        self.spec, self.layout, self.ledger, self.design = spec, layout, ledger, spec.design.arranged(ledger)

    def __reduce__(self) -> tuple[type, tuple[Spec, Layout, Ledger]]:
        return Schema, (self.spec, self.layout, self.ledger)

    @staticmethod
    def of_names(spec: Spec, names: Names, ledger: Ledger) -> Schema:
        spec.admit(names)
        return Schema(spec, Layout(tuple(names)), ledger)

    @cached_property
    def pack(self) -> Packer:
        """Packs an ordinary row quickly, and gives None for one that needs the full check."""
        return self.design.packer(self.layout, self.ledger.filled, sparse=False)

    @cached_property
    def pack_sparse(self) -> Packer:
        return self.design.packer(self.layout, self.ledger.filled, sparse=True)

    @property
    def is_sparse(self) -> bool:
        """Whether rows have lacked some of the columns."""
        return bool(self.ledger.filled) if self.design.open else self.has_levels

    @cached_property
    def always_present(self) -> set[Name]:
        return set(self.layout.names) - self.ledger.filled

    @cached_property
    def has_levels(self) -> bool:
        return bool(self.design.levels(self.layout.names))

    @cached_property
    def optional(self) -> frozenset[Name]:
        """The columns that exist only while a row has them: levels, and in a window sparse features."""
        if self.spec.window and self.design.open:
            return self.ledger.filled
        return frozenset(self.design.levels(self.layout.names))

    @property
    def target(self) -> Name:
        return self.method.target

    @cached_property
    def method(self) -> Method:
        """With the name that y came with, unless the settings give one."""
        method, target = self.spec.method, self.ledger.target
        return method if target is None or self.spec.target is not None else method._replace(target=target)

    def noted(self, ledger: Ledger) -> Schema:
        total = self.ledger + ledger
        if total is self.ledger:
            return self
        schema = Schema(self.spec, self.layout, total)
        if total.filled is self.ledger.filled:
            vars(schema).update({name: vars(self)[name] for name in vars(self).keys() & _OF_COLUMNS})
        return schema

    def joined(self, names: Names, ledger: Ledger, has_rows: bool, lenient: bool = False) -> Schema:
        """The schema after rows of these features. A lone row is `lenient`: sparse keys may differ by case alone."""
        if names == self.layout.names:
            return self.noted(ledger)
        if self.layout is _NO_COLUMNS and not has_rows and type(names) is tuple:
            return _first_schema(self, names, ledger, repr(names))
        old, places, new = self.layout.names, self.layout.places, []
        absent = self.always_present.difference(names)
        if not places.keys() >= set(names):
            new = [name for name in names if name not in places]
            if self.design.open and not (lenient and (self.ledger.filled or len(absent) != len(new))):
                refuse_renaming(places, absent, names)
            self.spec.admit((*old, *new))
        if self.design.open and (filled := absent.union(new * has_rows)):
            ledger += Ledger(filled=frozenset(filled))
        if not new:
            return self.noted(ledger)
        return Schema(self.spec, Layout((*old, *new), self.layout.ceiling), self.ledger + ledger)

    def narrowed(self, names: tuple[Name, ...]) -> Schema:
        """The schema without the columns that no row has any longer."""
        if names == self.layout.names:
            return self
        ledger = replace(self.ledger, filled=self.ledger.filled.intersection(names))
        return Schema(self.spec, Layout(names, self.layout.ceiling), ledger)

    def without_trace_of(self, gone: Names) -> Schema:
        """`narrowed`, and without these columns' names or their levels' in the ledger."""
        names = tuple(name for name in self.layout.names if name not in gone)
        schema = self.narrowed(names)
        lost = {*chain(*map(levels_in, gone))}.difference(*map(levels_in, names))
        orders = {
            label: tuple(level for level in levels if (label, level) not in lost)
            for label, levels in self.ledger.orders.items()
        }
        order = tuple(name for name in self.ledger.order if name not in gone)
        return Schema(self.spec, schema.layout, replace(schema.ledger, order=order, orders=orders))

    def held(self, state: State) -> tuple[Name, ...]:
        """The columns that a state's rows have. With fixed effects, those of singletons do not count."""
        if isinstance(state, EffectSums):
            absorbed = absorbed_in(within := state.within(self.method))
            state = absorbed.overall if absorbed else within
        names = state.names if state.weight or self.design.direct else ()
        if (optional := self.optional) and names:
            is_used = state.nonzero.tolist()
            names = tuple(n for n, used in zip(names, is_used, strict=True) if used or n not in optional)
        return tuple(dict.fromkeys(names + self._given)) if self._given else names

    def solve(self, state: State, known: tuple[Name, ...] | None = None) -> Solution:
        """`known` are the columns to code the terms by, if not the state's own."""
        method = self.method
        within = state.within(method) if isinstance(state, EffectSums) else state
        held, absorbed = within.select(self.held(state) if known is None else known), absorbed_in(within)
        labels = self.design.fitted(held.names)
        return Solution(held, absorbed.method(method, labels) if absorbed else method, labels)

    def query(self, x: Row, known: Names) -> Mapping[Name, float] | None:
        """A row to predict for, or None if it lacks a value and may, or has a level that is not known."""
        values, absent = self.spec.values(x, known)
        if self.design.open and len(values) < len(x):
            lacking = [name for name in self.always_present if name in known and name not in x]
            refuse_renaming(known, lacking, x)
        unseen = not self.design.direct and any(name not in known for name in values)
        return None if absent or unseen else values

    def packed_query(self, x: Row) -> bytes | None:
        """`query`, packed in the layout."""
        places = self.layout.places
        if (values := self.query(x, places)) is None:
            return None
        return self.layout.pack({name: value for name, value in values.items() if name in places}, 0.0, 1.0)

    def query_batch(self, table: Table, known: Names, fitted: Names, keys: Names = ()) -> Batch:
        """The batch to predict for, of features alone."""
        filled = self.ledger.filled if self.design.open else ()
        needed = [name for name in fitted if name not in filled] if filled else fitted
        return self.design.query_batch(self.spec.features_in(table, keys), known, needed)


@lru_cache(maxsize=8)
def _first_schema(blank: Schema, names: Names, ledger: Ledger, spelling: str) -> Schema:
    """The schema of a first batch, which is often that of the last new model. `spelling` tells True from 1."""
    return Schema.of_names(blank.spec, names, blank.ledger + ledger)
