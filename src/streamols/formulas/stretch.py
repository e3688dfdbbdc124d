"""The values of factors over a stretch of a table's rows."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..errors import DataError
from ..inputs.keys import Coded, Key
from ..inputs.levels import level_source
from ..inputs.tables import Table, series_source
from ..inputs.values import Name, checked
from ..kernels.screening import LIMIT
from .factors import Factor, undefined

Product = tuple[tuple[Factor, str], ...]  # numeric factors, each with the label of one of its parts
_REMEMBERED_ROWS = 2**21  # 4 MB for each category


def require_columns(table: Table, factors: Iterable[Factor]) -> None:
    for name in (name for factor in factors for name in factor.columns if name not in table.positions):
        hint = "; a formula calls an array's columns Q(0), Q(1), ..." * (table.library == "numpy")
        raise DataError(f"the formula uses it, but the data has no such column{hint}", name)


def _within_limit(values: np.ndarray) -> bool:
    """False too if there is a NaN."""
    return bool(values.min(initial=0.0) >= -LIMIT and values.max(initial=0.0) <= LIMIT)


def any_of(masks: Iterable[np.ndarray]) -> np.ndarray | None:
    masks = list(masks)
    return reduce(np.logical_or, masks) if masks else None


class _Remembered:
    """A source of levels whose first rows are coded only once. Those are given the levels of all of them."""

    def __init__(self, source: Callable[[int, int], Coded], length: int) -> None:
        self._source, self._codes, self._done = source, np.empty(min(length, _REMEMBERED_ROWS), np.uint16), 0
        self._known: dict[Key, int] = {}

    def remember(self, start: int, stop: int) -> None:
        if start == self._done and stop <= len(self._codes):
            codes, levels = self._source(start, stop)
            if len(self._known) + len(levels) <= 2**16:
                own = np.array(
                    [self._known.setdefault(level, len(self._known)) for level in levels], np.uint16
                )
                own.take(codes, out=self._codes[start:stop], mode="clip")
                self._done = stop

    def __call__(self, start: int, stop: int) -> Coded:
        if stop > self._done:
            return self._source(start, stop)
        return Coded(self._codes[start:stop].astype(np.int64), list(self._known))


class Inputs:
    """The columns of a table that some factors read, as numbers or as levels."""

    def __init__(self, table: Table, factors: Sequence[Factor], categories: Collection[str]) -> None:
        require_columns(table, factors)
        keys = {f.columns[0] for f in factors if f.direct and f.label in categories}
        keys.update(name for factor in factors for name in factor.texts)
        numbers = [name for f in factors if not (f.direct and f.label in categories) for name in f.numbers]
        self.levels = {name: level_source(table.column(name), name) for name in keys}
        self.numbers = {name: series_source(table.column(name), name) for name in dict.fromkeys(numbers)}

    def surveyed(self, length: int, step: int) -> Iterator["Stretch"]:
        """The stretches of all the rows, whose levels are kept for those that come after."""
        kept = {
            name: _Remembered(source, length) for name, source in self.levels.items() if length > step // 8
        }
        self.levels |= kept
        for start in range(0, length, step):
            stop = min(start + step, length)
            for source in kept.values():
                source.remember(start, stop)
            yield self.stretch(start, stop)

    def stretch(self, start: int, stop: int) -> "Stretch":
        return Stretch(self, start, stop)


class Stretch:
    """It reads, checks and computes each thing once, when first asked. One thread uses it."""

    def __init__(self, inputs: Inputs, start: int, stop: int) -> None:
        self._inputs, self.start, self.stop = inputs, start, stop
        self._numbers: dict[Name, np.ndarray] = {}
        self._keys: dict[Name, Coded] = {}
        self._parts: dict[tuple[Factor, str], np.ndarray] = {}
        self._missing: dict[Name, np.ndarray] = {}

    def _number(self, name: Name) -> np.ndarray:
        if name not in self._numbers:
            values = self._inputs.numbers[name](self.start, self.stop).astype(np.float64, copy=False)
            if not _within_limit(values):
                row = int((np.abs(values) > LIMIT).argmax())
                checked(values[row], name, self.start + row)
                self._missing[name] = np.isnan(values)
            self._numbers[name] = values
        return self._numbers[name]

    def _key(self, name: Name) -> Coded:
        if name not in self._keys:
            codes, levels = self._keys[name] = self._inputs.levels[name](self.start, self.stop)
            if None in levels and (absent := codes == levels.index(None)).any():
                self._missing[name] = absent
        return self._keys[name]

    def missing(self) -> dict[Name, np.ndarray]:
        """For each column that lacks values, the rows that do."""
        for name in self._inputs.numbers:
            self._number(name)
        for name in self._inputs.levels:
            self._key(name)
        return self._missing

    def _vetted(self, values: np.ndarray, label: str, columns: Sequence[Name]) -> np.ndarray:
        """A term's values: NaN where an input is missing, and an error where they are otherwise unfit."""
        absent = any_of(self._missing[name] for name in columns if name in self._missing)
        if not _within_limit(values):
            bad = ~(np.abs(values) <= LIMIT)
            if (bad := bad if absent is None else bad & ~absent).any():
                row = int(bad.argmax())
                levels = {name: keys[codes[row]] for name, (codes, keys) in self._keys.items()}
                inputs = {n: self._numbers[n][row] if n in self._numbers else levels[n] for n in columns}
                raise undefined(label, values[row], inputs, self.start + row)
        return values if absent is None else np.where(absent, np.nan, values)

    def part(self, factor: Factor, label: str) -> np.ndarray:
        if factor.direct:
            return self._number(factor.columns[0])
        if (factor, label) not in self._parts:
            inputs = {n: self._key(n) if n in factor.texts else self._number(n) for n in factor.columns}
            with np.errstate(all="ignore"):
                values = factor.parts[label](inputs)
            self._parts[factor, label] = self._vetted(values, factor.label, factor.columns)
        return self._parts[factor, label]

    def product(self, label: str, product: Product) -> np.ndarray:
        parts = [self.part(*part) for part in product]
        if len(parts) == 1:
            return parts[0]
        with np.errstate(all="ignore"):
            values = reduce(np.multiply, parts)
        return self._vetted(values, label, [name for factor, _ in product for name in factor.columns])

    def _levels(self, factor: Factor) -> Coded:
        if factor.direct:
            return self._key(factor.columns[0])
        values, codes = np.unique(self.part(factor, factor.label), return_inverse=True)
        return Coded(
            codes, [factor.computed_level(value) if value == value else None for value in values.tolist()]
        )

    def cells(self, categories: Sequence[Factor]) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
        """The combinations of levels that occur, and each row's place among them."""
        codes, levels = self._levels(categories[0])
        cells = [(level,) for level in levels]
        for factor in categories[1:]:
            more, levels = self._levels(factor)
            pairs, codes = _distinct(codes * len(levels) + more, len(cells) * len(levels))
            cells = [(*cells[pair // len(levels)], levels[pair % len(levels)]) for pair in pairs.tolist()]
        return codes, cells


def _distinct(codes: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, by counting where that is quicker than sorting."""
    if bound > 4 * len(codes):
        return np.unique(codes, return_inverse=True)
    present = np.bincount(codes, minlength=bound) > 0
    return np.flatnonzero(present), (present.cumsum() - 1)[codes]
