"""The design that a formula describes: from a row or a table to the model's columns."""

import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial, reduce
from operator import is_, itemgetter, mul
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, StreamolsError
from ..batch import Batch
from ..blocks import LIMIT
from ..categories import Orders, holds_categories, orders_in
from ..design import Admit, Design
from ..keys import plain_key
from ..ledger import Ledger
from ..packed import TARGET, WEIGHT, Layout, Packer, never, sparse_of_places
from ..tables import ColumnReader, Table
from ..values import Name, Row, checked
from .batches import Columns
from .coding import Block, Coding, baseline_among, blocks_of, named_baseline, padding
from .factors import Evaluate, Factor, Product, applied, undefined
from .formula import Formula, require_columns


@lru_cache(maxsize=64)
def _coding(formula: Formula, categories: frozenset[str], intercept: bool) -> Coding:
    first, *later = formula.right.stages
    return Coding(blocks_of(first, categories, intercept, *later), formula.factors, categories)


class _Held:
    """Some columns of a model, with their coding and their categories' levels."""

    def __init__(self, names: tuple[Name, ...], coding: Coding, orders: Orders) -> None:
        self.names, self.coding, self.levels = names, coding, coding.levels(names, orders)
        self.width = sum(block.width(self.levels) for block in coding.blocks)  # of the fit
        named = (f for f in coding.coded if f.baseline is not None and self.levels[f.label])
        self.lacking_baselines = [f for f in named if named_baseline(f, self.levels[f.label]) is None]

    @cached_property
    def fitted(self) -> Mapping[Name, Name]:
        return {name: label for block in self.coding.blocks for name, label in block.fitted(self.levels)}


class Periods(NamedTuple):
    """The levels of an event study's term."""

    category: Name
    columns: dict[Any, Name]  # for each level, in order
    reference: Any


class FormulaDesign(Design):
    """It has no state: all that it knows of levels, it reads from the names of the columns that it is given."""

    direct = open = False

    def __init__(self, text: str, intercept: bool, drop: bool, orders: Orders | None = None) -> None:
        self._formula = formula = Formula(text, sided=False)
        self._text, self._drop, self._orders, self._last = text, drop, orders or {}, list[_Held]()
        self.effects, self.effect_columns = formula.effects, formula.effect_columns
        terms = formula.right.terms
        self.intercept = bool(self.effects) or (intercept and formula.right.intercept)  # or what spans it
        self._always = frozenset(factor.label for factor in formula.factors if factor.category)
        self._bare = [factor for factor in formula.factors if factor.direct and not factor.category]
        self._least = sum(math.prod(len(factor.parts) for factor in term) for term in terms)
        # If each term is a column of the table as it stands, and so needs no copy, the model's names for them.
        lone = [term[0] for term in terms if len(term) == 1 and not term[0].category]
        unchanged: tuple[Name, ...] = tuple(f.label for f in lone if f.direct or f.numeric)
        self._unchanged = unchanged if len(unchanged) == len(terms) == len(formula.feature_columns) else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return FormulaDesign, (self._text, self.intercept, self._drop, self._orders)

    def arranged(self, ledger: Ledger) -> Design:
        return FormulaDesign(self._text, self.intercept, self._drop, ledger.orders) if ledger.orders else self

    def _coding(self, categories: Collection[str]) -> Coding:
        return _coding(self._formula, self._always.union(categories), self.intercept)

    def _coding_of(self, names: Collection[Any]) -> Coding:
        kinds = {name[1] for name in names if type(name) is tuple} if self._bare else ()
        return self._coding([label for labels in kinds for label in labels])

    def _held(self, names: Collection[Name]) -> _Held:
        """The last few are kept, since a window or a group is solved again and again. They are matched by identity:
        models share a design, and one's level 1 is equal to another's True."""
        for held in self._last:
            if len(held.names) == len(names) and all(map(is_, held.names, names)):
                return held
        held = _Held(tuple(names), self._coding_of(names), self._orders)
        self._last = [held, *self._last[:3]]
        return held

    def admit(self, names: Collection[Name], limit: int, advice: str) -> None:
        """Refuse columns that cannot be fitted together, or that are or would be fitted as too many."""
        # With too many terms, the coding is too large even to list.
        held = self._held(names) if self._least <= limit else None
        if (count := max(self._least, len(names), held.width) if held else self._least) > limit:
            sizes = [(len(levels), label) for label, levels in held.levels.items()] if held and names else []
            cause = ", with {:,} levels of {},".format(*max(sizes, key=itemgetter(0))) if sizes else ""
            raise StreamolsError(
                f"the formula{cause} has {count:,} columns or more, past the limit of {limit:,}. {advice}"
            )

    def fitted(self, names: tuple[Name, ...]) -> Mapping[Name, Name]:
        return self._held(names).fitted

    def terms_of(self, known: Collection[Name]) -> Mapping[Name, Name]:
        held = self._held(known)
        return {name: block.term for block in held.coding.blocks for name, _ in block.fitted(held.levels)}

    def levels(self, known: Collection[Name]) -> list[Name]:
        return [name for name in known if type(name) is tuple]

    def baselines(self, known: Collection[Name]) -> tuple[list[Name], set[Name]]:
        fitted = self.fitted(tuple(known))
        levels: list[Any] = self.levels(known)
        unfitted = [name for name in levels if name not in fitted and len(name[1]) == 1]
        numbers = {name[0] for name in unfitted}
        return unfitted, {name for name in fitted if type(name) is tuple or name in numbers}

    def event_studies(self, known: Collection[Name]) -> dict[Name, Periods]:
        """By term: those that have a column for each level of one category, whose baseline is named."""
        held, studies = self._held(known), dict[Name, Periods]()
        for block, numbers, _ in held.coding.dummies:
            factor, levels = block.categories[0], held.levels[block.labels[0]]
            if len(block.term_labels) == len(block.products) == 1 and factor.baseline is not None:
                columns = {level: block.name(numbers, (level,)) for level in levels}
                studies[block.term] = Periods(factor.columns[0], columns, baseline_among(factor, levels))
        return studies

    def notes(self, known: Collection[Name]) -> list[str]:
        held = self._held(known)
        return [
            f"No row has the baseline of {f.label}, so {f.plain_label} has {held.levels[f.label][0]!r} instead."
            for f in held.lacking_baselines
        ]

    def refuse_absent_baselines(self, known: Collection[Name]) -> None:
        for factor in (held := self._held(known)).lacking_baselines:
            problem = f"no fitted row has {factor.baseline!r}, the baseline of {factor.label}"
            levels = held.levels[factor.label]
            raise DataError(f"{problem}; the levels are {levels!s:.200}", factor.columns[0])

    def packer(self, layout: Layout, filled: frozenset[Name], sparse: bool) -> Packer:
        coding = self._coding_of(layout.names)
        return terms_packer(coding, layout, sparse) if coding.plain.keys() <= layout.places.keys() else never

    def row(self, x: Row, known: Collection[Name] | None = None) -> dict[Name, float]:
        """A row's columns; or, if it lacks any inputs, NaN under the name of each."""
        if known is not None and not known:
            return {}
        truths = [f.label for f in self._bare if isinstance(x.get(f.columns[0]), bool | np.bool_)]
        coding = self._coding(truths) if known is None else self._coding_of(known)
        numbers = {name: checked(x.get(name), name) for name in coding.number_columns}
        levels = {name: plain_key(x.get(name), name) for name in coding.level_columns}
        absent = {name for name, value in (levels | numbers).items() if value is None or value != value}
        parts: dict[tuple[Factor, str], Any] = {}
        for factor in self._formula.factors:
            if absent.isdisjoint(factor.columns):
                parts |= _evaluate(factor, factor.label in coding.categories, numbers, levels)
        if absent:
            return {name: math.nan for name in coding.columns if name in absent}
        values: dict[Name, float] = {}
        for block in coding.blocks:
            cell = tuple(parts[factor, factor.label] for factor in block.categories)
            for label, product in block.products.items():
                if not abs(value := math.prod([parts[part] for part in product], start=1.0)) <= LIMIT:
                    inputs = {name: (levels | numbers)[name] for f, _ in product for name in f.columns}
                    raise undefined(label, value, inputs)
                if value or not cell:
                    values[block.name(label, cell)] = value
        return values

    def batch(self, table: Table, beside: Sequence[ColumnReader], admit: Admit) -> Batch:
        """The batch to learn. `beside` gives the target, and then the weights if there are any."""
        require_columns(table, inputs := self._formula.feature_columns)
        categories = [f.label for f in self._bare if holds_categories(table.column(f.columns[0]))]
        if (names := self._unchanged) and not categories:
            admit(names)
            return Batch(names, [*table.sources(inputs), *beside], table.length, inputs=inputs)
        columns = Columns(coding := self._coding(categories), table, self._drop, will_survey=True)
        names, inputs = columns.survey(beside, admit), inputs if self._drop else ()
        names += padding(len(inputs) - len(names))
        batch = Batch(names, [columns.source(names), *beside], table.length, inputs=inputs)
        if orders := orders_in(table, {f.label: f.columns[0] for f in coding.coded if f.direct}):
            batch.ledger = Ledger(orders=orders)
        return batch

    def query_batch(self, table: Table, known: Collection[Name], needed: Collection[Name]) -> Batch:
        """The batch to predict for. Its source refuses missing values itself, so NaN can mean unseen."""
        if not known:
            return Batch((), [], table.length)
        require_columns(table, self._formula.feature_columns)
        columns = Columns(self._coding_of(known), table, self._drop, will_survey=False)
        names = tuple(needed) or padding(1)
        return Batch(names, [columns.source(names, known)], table.length, drop=True)


def _evaluate(factor: Factor, is_coded: bool, numbers: Row, levels: Row) -> dict[tuple[Factor, str], Any]:
    """A factor's level, or the number of each of its parts, in a row that has all its inputs."""
    if factor.direct:
        return {(factor, factor.label): (levels if is_coded else numbers)[factor.columns[0]]}
    inputs = {n: levels[n] if n in factor.texts else np.float64(numbers[n]) for n in factor.columns}
    with np.errstate(all="ignore"):
        values = {(factor, label): float(evaluate(inputs)) for label, evaluate in factor.parts.items()}
    for value in values.values():
        if not abs(value) <= LIMIT:
            raise undefined(factor.label, value, inputs)
    return {part: factor.computed_level(value) for part, value in values.items()} if is_coded else values


_NUMBERS = {float, int, np.float64, np.float32, np.int64, np.int32}


def _product(product: Product) -> Evaluate:
    return reduce(partial(applied, mul), (factor.parts[label] for factor, label in product))


def _cell(block: Block) -> Evaluate:
    """A function from a row to its level, or to the tuple of them if the block has several categories.

    A computed level equals the one that the full check made: True is 1.0.
    """
    levels = [factor.parts[factor.label] for factor in block.categories]
    return applied(lambda *cell: cell, *levels) if len(levels) > 1 else levels[0]


def terms_packer(coding: Coding, layout: Layout, sparse: bool) -> Packer:
    """A function that packs a row of plain numbers and known levels, and returns None for any other."""
    truths = [factor.columns[0] for factor in coding.coded if factor.direct and not factor.category]
    places: dict[Any, dict[Any, int]] = {}
    for name, place in layout.places.items():
        if type(name) is tuple:
            places.setdefault(name[:2], {})[name[2][0] if len(name[2]) == 1 else name[2]] = place
    plain = {layout.places[numbers]: product for numbers, product in coding.plain.items()}
    # An input that is a column as it stands goes to its place, and any other to one that is then overwritten.
    copied = {f.columns[0]: place for place, ((f, _), *others) in plain.items() if f.direct and not others}
    inputs = [(name, copied.get(name, TARGET)) for name in coding.number_columns]
    computed = [(place, _product(plain[place])) for place in plain.keys() - copied.values()]
    coded = [
        (places.get((numbers, block.labels), {}), _cell(block), _product(product) if product else None)
        for block, numbers, product in coding.dummies
    ]
    start: Any = {WEIGHT: 0.0, TARGET: 0.0}.copy if sparse else array("d", bytes(layout.row_bytes)).__copy__
    finish: Callable[[Any], bytes] = sparse_of_places if sparse else array.tobytes

    def packer(x: Any, y: Any, w: Any) -> bytes | None:
        try:
            if type(x) is not dict or type(y) not in _NUMBERS or not w > 0.0:
                return None
            row, size = start(), math.hypot(w, y)
            for name, place in inputs:
                if type(value := x[name]) is not float:
                    if type(value) not in _NUMBERS or name in coding.level_columns:
                        return None
                    x = {**x, name: (value := float(value))}
                row[place] = value
                size += abs(value)
            for name in truths:
                if type(x[name]) is not bool:
                    return None
            row[WEIGHT], row[TARGET] = w, y
            for place, evaluate in computed:
                row[place] = value = evaluate(x)
                size += abs(value)
            for cells, cell, factor in coded:
                if factor is None:
                    row[cells[cell(x)]] = 1.0
                else:
                    row[cells[cell(x)]] = value = factor(x)
                    size += abs(value)
            return finish(row) if size <= layout.ceiling else None
        except (KeyError, TypeError, ValueError, ArithmeticError):
            return None

    is_direct = all(factor.direct for block in coding.blocks for factor in block.factors)
    return packer if is_direct else np.errstate(all="ignore")(packer)
