"""The design that a formula describes: from a row or a table to the model's columns."""

import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from math import hypot
from operator import itemgetter, mul
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, StreamolsError
from ..batch import Batch
from ..blocks import LIMIT
from ..categories import Orders, holds_categories, is_truth, orders_in
from ..design import Admit, Design
from ..keys import plain_key
from ..ledger import Ledger
from ..rows import TARGET, WEIGHT, Layout, Packer, sparse_of_places
from ..tables import ColumnReader, Table
from ..values import Name, checked
from .batches import Columns, Inputs, TermsBatch, require_columns
from .coding import Block, Coding, baseline_among, blocks_of, named_baseline, padding
from .factors import Evaluate, Factor, Product, applied, undefined
from .formula import Formula
from .grammar import Side


@lru_cache(maxsize=64)
def _coding(side: Side, factors: tuple[Factor, ...], categories: frozenset[str], intercept: bool) -> Coding:
    return Coding(blocks_of(side.stages[0], categories, intercept, *side.stages[1:]), factors, categories)


class Periods(NamedTuple):
    """The levels of an event study's term."""

    category: Name
    columns: dict[Any, Name]  # for each level, in order
    reference: Any


class FormulaDesign(Design):
    """It has no state: all that it knows of levels, it reads from the names of the columns that it is given."""

    direct = open = False

    def __init__(self, text: str, intercept: bool, drop: bool, orders: Orders | None = None) -> None:
        self._orders = orders or {}
        formula = Formula(text, sided=False)
        self._side, self._factors, self._inputs = formula.right, formula.factors, formula.feature_columns
        self.effects, self.effect_columns = formula.effects, formula.effect_columns
        self._text, self._drop = text, drop
        self.intercept = bool(self.effects) or (intercept and self._side.intercept)  # or what spans it
        self._always = frozenset(factor.label for factor in self._factors if factor.category)
        self._bare = [factor for factor in self._factors if factor.direct and not factor.category]
        # The names that the model's columns have if they are the table's own, and so need no copy.
        unchanged = [f.label for f in self._factors if (f.direct or f.numeric) and not f.category]
        self._unchanged = (
            tuple(unchanged) if len(unchanged) == len(self._factors) == len(self._inputs) else ()
        )
        self._fitted = lru_cache(maxsize=4)(self._pick)  # a window or a group is solved again and again
        self._least = sum(math.prod(len(factor.parts) for factor in term) for term in self._side.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return FormulaDesign, (self._text, self.intercept, self._drop, self._orders)

    def arranged(self, ledger: Ledger) -> Design:
        return FormulaDesign(self._text, self.intercept, self._drop, ledger.orders) if ledger.orders else self

    def _coding(self, categories: Collection[str]) -> Coding:
        return _coding(self._side, self._factors, self._always.union(categories), self.intercept)

    def _coding_of(self, names: Collection[Any]) -> Coding:
        kinds = {name[1] for name in names if type(name) is tuple} if self._bare else ()
        return self._coding([label for labels in kinds for label in labels])

    def admit(self, names: Collection[Name], limit: int, advice: str) -> None:
        """Refuse columns that cannot be fitted together, or that are or would be fitted as too many."""
        count, cause = self._least, ""
        if count <= limit:  # else the coding is too large even to list
            coding = self._coding_of(names)
            levels = coding.levels(names, self._orders)
            count = max(count, len(names), sum(block.width(levels) for block in coding.blocks))
            if names and (largest := max(levels, key=lambda label: len(levels[label]), default=None)):
                cause = f", with {len(levels[largest]):,} levels of {largest},"
        if count > limit:
            raise StreamolsError(
                f"the formula{cause} has {count:,} columns or more, past the limit of {limit:,}. {advice}"
            )

    def fitted(self, names: tuple[Name, ...]) -> Mapping[Name, Name]:
        return self._fitted(names)

    def _pick(self, names: tuple[Name, ...]) -> Mapping[Name, Name]:
        coding = self._coding_of(names)
        levels = coding.levels(names, self._orders)
        return {name: label for block in coding.blocks for name, label in block.fitted(levels)}

    def terms_of(self, known: Collection[Name]) -> Mapping[Name, Name]:
        coding = self._coding_of(known)
        levels = coding.levels(known, self._orders)
        return {name: block.term for block in coding.blocks for name, _ in block.fitted(levels)}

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
        coding, studies = self._coding_of(known), dict[Name, Periods]()
        levels = coding.levels(known, self._orders)
        for block in coding.blocks:
            if len(block.term_labels) == len(block.labels) == len(block.products) == 1:
                (factor,), (numbers,) = block.categories, block.products
                if factor.baseline is not None:
                    columns = {level: block.name(numbers, (level,)) for level in levels[factor.label]}
                    studies[block.term] = Periods(
                        factor.columns[0], columns, baseline_among(factor, list(columns))
                    )
        return studies

    def absent_baselines(self, known: Collection[Name]) -> list[tuple[Factor, Sequence[Any]]]:
        """The categories whose `Treatment` names none of their levels, each with the levels that it has."""
        coding = self._coding_of(known)
        named = [factor for factor in coding.coded if factor.baseline is not None]
        levels = coding.levels(known, self._orders) if named else {}
        return [
            (f, levels[f.label])
            for f in named
            if levels[f.label] and named_baseline(f, levels[f.label]) is None
        ]

    def notes(self, known: Collection[Name]) -> list[str]:
        return [
            f"No row has the baseline of {factor.label}, so {factor.plain_label} has {levels[0]!r} instead."
            for factor, levels in self.absent_baselines(known)
        ]

    def refuse_absent_baselines(self, known: Collection[Name]) -> None:
        for factor, levels in self.absent_baselines(known):
            raise DataError(
                f"no fitted row has {factor.baseline!r}, the baseline of {factor.label}; "
                f"the levels are {levels!s:.200}",
                factor.columns[0],
            )

    def packer(self, layout: Layout, filled: frozenset[Name]) -> Packer:
        return terms_packer(self._coding_of(layout.names), layout, sparse=False)

    def sparse_packer(self, layout: Layout, filled: frozenset[Name]) -> Packer:
        return terms_packer(self._coding_of(layout.names), layout, sparse=True)

    def row(self, x: Mapping[Name, Any], known: Collection[Name] | None = None) -> dict[Name, float]:
        """A row's columns; or, if it lacks any inputs, NaN under the name of each."""
        if known is None:
            coding = self._coding([f.label for f in self._bare if is_truth(x.get(f.columns[0]))])
        elif known:
            coding = self._coding_of(known)
        else:
            return {}
        parts: dict[tuple[Factor, str], Any] = {}
        absent: dict[Name, float] = {}
        for factor in self._factors:
            parts |= _evaluate(factor, x, factor.label in coding.categories, absent)
        if absent:
            return absent
        values: dict[Name, float] = {}
        for block in coding.blocks:
            cell = tuple(parts[factor, factor.label] for factor in block.categories)
            for numbers, product in block.products.items():
                value = math.prod([parts[part] for part in product], start=1.0)
                if not abs(value) <= LIMIT:
                    inputs = {name: _input(f, x, name) for f, _ in product for name in f.columns}
                    raise undefined(numbers, value, inputs)
                if value or not cell:
                    values[block.name(numbers, cell)] = value
        return values

    def _columns(self, table: Table, coding: Coding) -> Columns:
        return Columns(coding, Inputs(table, self._factors, coding.categories), self._inputs, self._drop)

    def batch(self, table: Table, beside: Sequence[ColumnReader], admit: Admit) -> Batch:
        """The batch to learn. `beside` gives the target, and then the weights if there are any."""
        require_columns(table, self._factors)
        coding = self._coding([f.label for f in self._bare if holds_categories(table.column(f.columns[0]))])
        columns = self._columns(table, coding)
        names = columns.survey(table.length, beside, admit)
        if names and names == self._inputs == self._unchanged:
            return Batch(names, [*table.sources(names), *beside], table.length)
        if names and names == self._unchanged:
            return TermsBatch(
                names, [*table.sources(self._inputs), *beside], table.length, inputs=self._inputs
            )
        inputs = self._inputs if self._drop else ()
        names += padding(len(inputs) - len(names))
        sources = [columns.source(names), *beside]
        batch = TermsBatch(names, sources, table.length, inputs=inputs)
        coded = {f.label: f.columns[0] for f in coding.coded if f.direct}
        if orders := orders_in(table, coded):
            batch.ledger = Ledger(orders=orders)
        return batch

    def query_batch(self, table: Table, known: Collection[Name], needed: Collection[Name]) -> Batch:
        """The batch to predict for. Its source refuses missing values itself, so NaN can mean unseen."""
        if not known:
            return Batch((), [], table.length)
        names = tuple(needed) or padding(1)
        source = self._columns(table, self._coding_of(known)).source(names, known)
        return TermsBatch(names, [source], table.length, drop=True)


def _input(factor: Factor, x: Mapping[Name, Any], name: Name) -> Any:
    return plain_key(x.get(name), name) if name in factor.texts else np.float64(checked(x.get(name), name))


def _evaluate(
    factor: Factor, x: Mapping[Name, Any], coded: bool, absent: dict[Name, float]
) -> dict[tuple[Factor, str], Any]:
    """A factor's level or numbers in one row. The inputs that the row lacks are added to `absent`."""
    if factor.direct:
        name = factor.columns[0]
        value = plain_key(x.get(name), name) if coded else checked(x.get(name), name)
        if value is None or value != value:
            absent[name] = math.nan
        return {(factor, factor.label): value}
    inputs = {name: _input(factor, x, name) for name in factor.columns}
    if lacking := {name: math.nan for name, value in inputs.items() if value is None or value != value}:
        absent |= lacking
        return {}
    with np.errstate(all="ignore"):
        values = {(factor, label): float(evaluate(inputs)) for label, evaluate in factor.parts.items()}
    for value in values.values():
        if not abs(value) <= LIMIT:
            raise undefined(factor.label, value, inputs)
    return {part: factor.computed_level(value) for part, value in values.items()} if coded else values


_NUMBERS = {float, int, np.float64, np.float32, np.int64, np.int32}


def _product(product: Product) -> Evaluate:
    total, *others = (factor.parts[label] for factor, label in product)
    for other in others:
        total = applied(mul, total, other)
    return total


def _cell(block: Block) -> Callable[[Mapping[Name, Any]], Any]:
    """A function from a row to its level, or to the tuple of them if the block has several categories."""
    if all(factor.direct for factor in block.categories):
        return itemgetter(*(factor.columns[0] for factor in block.categories))
    # A computed level equals the one that the full check made: True is 1.0.
    levels = [factor.parts[factor.label] for factor in block.categories]
    if len(levels) == 1:
        return lambda x: float(levels[0](x))
    direct = [factor.direct for factor in block.categories]
    return lambda x: tuple(f(x) if d else float(f(x)) for f, d in zip(levels, direct, strict=True))


def terms_packer(coding: Coding, layout: Layout, sparse: bool) -> Packer:
    """A function that packs a row of plain numbers and known levels, and returns None for any other."""
    factors = dict.fromkeys(factor for block in coding.blocks for factor in block.factors)
    keys = [factor for factor in coding.coded if factor.direct]
    truths = [factor.columns[0] for factor in keys if not factor.category]
    inputs = tuple(dict.fromkeys(name for factor in factors if factor not in keys for name in factor.numbers))
    places: dict[Any, dict[Any, int]] = {}
    for name, place in layout.places.items():
        if type(name) is tuple:
            places.setdefault(name[:2], {})[name[2][0] if len(name[2]) == 1 else name[2]] = place
    plain, coded = [], []
    for block in coding.blocks:
        for numbers, product in block.products.items():
            if block.labels:
                cells = places.get((numbers, block.labels), {})
                coded.append((cells, _cell(block), _product(product) if product else None))
            else:
                plain.append((numbers, _product(product)))
    place_of, zeros = layout.places, array("d", bytes(layout.row_bytes))
    finish: Callable[[Any], bytes] = sparse_of_places if sparse else array.tobytes

    def packer(x: Any, y: Any, w: Any) -> bytes | None:
        try:
            if type(x) is not dict or type(y) not in _NUMBERS or not w > 0.0:
                return None
            size = hypot(w, y)
            for name in inputs:
                if type(value := x[name]) is not float:
                    if type(value) not in _NUMBERS or name in key_columns:
                        return None
                    x = {**x, name: float(value)}
                size += abs(x[name])
            for name in truths:
                if type(x[name]) is not bool:
                    return None
            row: Any = {} if sparse else zeros[:]
            row[WEIGHT], row[TARGET] = w, y
            for name, evaluate in plain:
                row[place_of[name]] = value = evaluate(x)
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

    key_columns = {factor.columns[0] for factor in keys}
    return packer if all(factor.direct for factor in factors) else np.errstate(all="ignore")(packer)
