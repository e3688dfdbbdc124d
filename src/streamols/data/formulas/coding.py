"""Which dummies a state holds, and which of them are fitted under what names.

A state holds a column for every level, since the baseline is known only once all rows are in. A column of
numbers alone is named by its label. One with categories is named (label of the numbers, labels of the
categories, levels).

The coding and the order are patsy's, which statsmodels uses:
https://patsy.readthedocs.io/en/latest/formulas.html#redundancy-and-categorical-factors
"""

import ast
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, combinations, compress, product
from operator import eq, not_
from typing import Any

from ...errors import DataError, StreamolsError
from ..categories import Orders, in_order
from ..values import Name
from .factors import MAX_TERMS, Factor, Product, Term, columns_read, compared_with_text, term_label

Levels = Mapping[str, Sequence[Any]]  # by category, in order


def padding(count: int) -> tuple[Name, ...]:
    """Names for columns of zeros, which are never fitted."""
    return tuple(("", (), (n,)) for n in range(count))


class Block:
    """The product of some numbers and some categories. The categories in `full` keep their baselines."""

    def __init__(
        self, term: Term, factors: Term, categories: Collection[str], full: Collection[Factor]
    ) -> None:
        self.term, self.factors, self.full = term_label(term), factors, full
        self.categories = tuple(factor for factor in factors if factor.label in categories)
        self.labels = tuple(factor.label for factor in self.categories)
        self.term_labels = tuple(factor.label for factor in term if factor.label in categories)
        choices = [[(f, part) for part in f.parts] for f in factors if f.label not in categories]
        self.products: dict[str, Product] = {
            ":".join(part for _, part in choice): choice for choice in product(*choices)
        }

    def name(self, numbers: str, levels: tuple[Any, ...]) -> Name:
        return (numbers, self.labels, levels) if self.labels else numbers

    def width(self, levels: Levels) -> int:
        counts = (max(len(levels[f.label]) - (f not in self.full), 0) for f in self.categories)
        return len(self.products) * math.prod(counts)

    def _choices(self, factor: Factor, levels: Sequence[Any]) -> list[tuple[Any, str]]:
        """A category's fitted levels, each with its label."""
        # 1 and 1.0 are one level, shown as in a column that held them all.
        floats = any(type(level) is float for level in levels)
        shown = {level: float(level) if floats and isinstance(level, int) else level for level in levels}
        baseline = None if factor in self.full else baseline_among(factor, levels)
        if factor.is_indicator:
            return [(level, f"{factor.plain_label}::{shown[level]}") for level in levels if level != baseline]
        if factor in self.full:
            return [(level, f"{factor.label}[{shown[level]}]") for level in levels]
        # Contrasts with another level must not pass for contrasts with the one that was named.
        is_absent = factor.baseline is not None and named_baseline(factor, levels) is None
        label = factor.plain_label if is_absent else factor.label
        return [(level, f"{label}[T.{shown[level]}]") for level in levels if level != baseline]

    def fitted(self, levels: Levels) -> list[tuple[Name, str]]:
        """Each fitted column's name and label. The first factor changes fastest.

        An interaction that keeps a named baseline's columns has them last, since the last of some collinear columns
        is the one that is aliased. So period 2 is the reference in `C(period, Treatment(2)):treat | id + period`.
        """
        coded = [factor in self.categories for factor in self.factors]
        choices = [
            self._choices(factor, levels[factor.label]) if is_coded else [(p, p) for p in factor.parts]
            for factor, is_coded in zip(self.factors, coded, strict=True)
        ]
        columns: list[tuple[Any, str]] = []
        for backwards in product(*reversed(choices)):
            picks, labels = zip(*reversed(backwards), strict=True)
            name = self.name(":".join(compress(picks, map(not_, coded))), tuple(compress(picks, coded)))
            columns.append((name, ":".join(labels)))
        if len(self.factors) > 1 and any(factor.baseline is not None for factor in self.full):
            baselines = [named_baseline(factor, levels[factor.label]) for factor in self.categories]
            columns.sort(key=lambda column: any(map(eq, column[0][2], baselines)))
        return columns


def named_baseline(factor: Factor, levels: Sequence[Any]) -> Any:
    """The level that `Treatment` names, or None if there is no such level. ISO text names a date or a time."""
    if factor.baseline is None or factor.baseline in levels:
        return factor.baseline
    with suppress(StreamolsError):
        is_named = compared_with_text(ast.Eq, str(factor.baseline), False, factor.label)
        return next(filter(is_named, levels), None)
    return None


def baseline_among(factor: Factor, levels: Sequence[Any]) -> Any:
    """The named level, or else the first."""
    named = named_baseline(factor, levels)
    return next(iter(levels), None) if named is None else named


def _merged(subsets: Iterable[frozenset[Factor]]) -> list[tuple[frozenset[Factor], frozenset[Factor]]]:
    """Sets of categories without baselines, as fewer sets that span the same: (categories, the full ones).

    A set absorbs an earlier one that lacks only one of its categories, which then keeps its baseline.
    """
    sets = [(subset, frozenset[Factor]()) for subset in subsets]
    while True:
        for short, long in combinations(range(len(sets)), 2):
            (few, full), (many, also_full) = sets[short], sets[long]
            if len(many) == len(few) + 1 and few < many and full == also_full:
                sets[long] = many, full | (many - few)
                del sets[short]
                break
        else:
            return sets


def _blocks(
    terms: Sequence[Term], categories: Collection[str], spanned: set[frozenset[Factor]]
) -> list[Block]:
    """Blocks that span these terms, beyond the products of factors that are `spanned`, which it adds to."""
    by_numbers: dict[frozenset[Factor], list[Term]] = {frozenset(): []}
    for term in terms:
        by_numbers.setdefault(frozenset(f for f in term if f.label not in categories), []).append(term)
    blocks = []
    for numbers, alike in by_numbers.items():
        for term in sorted(alike, key=len):
            coded = [factor for factor in term if factor not in numbers]
            subsets = (frozenset(c) for size in range(len(coded) + 1) for c in combinations(coded, size))
            # i(...) leaves out its reference whatever the other terms, so no block that lacks it may absorb that.
            pinned = {factor for factor in coded if factor.is_indicator and factor.baseline is not None}
            new = [subset for subset in subsets if pinned <= subset and subset | numbers not in spanned]
            spanned.update(subset | numbers for subset in new)
            if len(spanned) > MAX_TERMS + (frozenset() in spanned):
                raise StreamolsError(
                    f"the formula's interactions imply more than the limit of {MAX_TERMS:,} terms"
                )
            for kept, full in _merged(new):
                factors = tuple(factor for factor in term if factor in numbers | kept)
                blocks.append(Block(term, factors, categories, full))
    return blocks


def blocks_of(
    terms: Sequence[Term], categories: Collection[str], intercept: bool, *later: Sequence[Term]
) -> list[Block]:
    """Blocks that span a formula's terms, given which factors are categories.

    The terms are coded alone, with nothing redundant, and each `later` stage as if it alone came after them.
    """
    spanned = {frozenset[Factor]()} if intercept else set()
    blocks = _blocks(terms, categories, spanned)
    for stage in later:
        earlier = {frozenset(block.factors) for block in blocks}
        for block in _blocks(stage, categories, spanned.copy()):
            if frozenset(block.factors) in earlier:
                raise StreamolsError(
                    f"the endogenous terms and the instruments both hold {term_label(block.factors)}; "
                    "name it among the controls"
                )
            blocks.append(block)
    return blocks


def recoded(
    names: Collection[Any], terms: Sequence[Term], intercept: bool, *later: Sequence[Term]
) -> dict[Name, list[Name]]:
    """The columns that a model of these terms would hold, each as a sum of those held for a formula that has them.

    Every term has a block of all its categories, whose columns add up to those of any block of fewer.
    """
    held: dict[tuple[str, tuple[str, ...]], list[Any]] = {}
    for name in names:
        held.setdefault(name[:2] if type(name) is tuple else (name, ()), []).append(name)
    categories = {label for _, labels in held for label in labels}
    categories.update(factor.label for term in chain(terms, *later) for factor in term if factor.category)
    sums: dict[Name, list[Name]] = {}
    for block in blocks_of(terms, categories, intercept, *later):
        for numbers in block.products:
            for name in held.get((numbers, block.labels)) or held.get((numbers, block.term_labels), []):
                levels = dict(zip(*name[1:], strict=True)) if type(name) is tuple else {}
                sums.setdefault(block.name(numbers, tuple(map(levels.get, block.labels))), []).append(name)
    return sums


class Coding:
    """The blocks of a formula whose categories are known."""

    def __init__(self, blocks: list[Block], factors: Sequence[Factor], categories: frozenset[str]) -> None:
        self.blocks, self.categories = blocks, categories
        self.coded = [factor for factor in factors if factor.label in categories]
        self.columns, self.number_columns, self.level_columns = columns_read(factors, categories)
        products = [(block, *item) for block in blocks for item in block.products.items()]
        # A product of numbers alone is one column. One with categories is many, of which a row has one.
        self.plain = {numbers: product for block, numbers, product in products if not block.labels}
        self.dummies = [entry for entry in products if entry[0].labels]
        self._kinds = {(numbers, block.labels) for block, numbers, _ in products} | {("", ())}

    def levels(self, names: Iterable[Any], orders: Orders) -> Levels:
        """The levels that a state's names hold. Refuses names that cannot be fitted together."""
        found: dict[str, dict[Any, None]] = {factor.label: {} for factor in self.coded}
        for name in names:
            numbers, labels, cell = name if type(name) is tuple else (name, (), ())
            if (numbers, labels) not in self._kinds:
                raise self._conflict(numbers)
            for label, level in zip(labels, cell, strict=False):
                found[label][level] = None
        return {f.label: in_order(found[f.label], f.label, f.columns[0], orders) for f in self.coded}

    def _conflict(self, stray: Name) -> StreamolsError:
        for factor in self.coded:
            if f":{factor.label}:" in f":{stray}:":
                return DataError(
                    "it has come both as numbers and as a category (categorical, enum or Boolean); "
                    f"write C({factor.label}) or I({factor.label}) to say which it is",
                    factor.columns[0],
                )
        return StreamolsError(f"the column {stray!r} is not one of the formula's")
