"""A table's columns under a formula. They are computed for one stretch of rows at a time, to bound the memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from ...errors import DataError
from ..batch import NO_INTS, Batch
from ..blocks import LIMIT
from ..categories import level_source
from ..design import Admit
from ..keys import Key, KeyColumn
from ..sparse import Entries, SparseSource
from ..tables import ColumnReader, Table, series_source
from ..values import Name, checked, missing_value
from .coding import Block, Coding
from .factors import Factor, Product, undefined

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
    """A column's levels, which remembers the codes of its first rows, since a batch is surveyed and then read.

    For those rows it gives the list of all their levels, whichever stretch is asked for.
    """

    def __init__(self, source: Callable[[int, int], KeyColumn], length: int) -> None:
        self._source, self._codes, self._done = source, np.empty(min(length, _REMEMBERED_ROWS), np.uint16), 0
        self._known: dict[Key, int] = {}

    def remember(self, start: int, stop: int) -> None:
        if start == self._done and stop <= len(self._codes):
            codes, levels = self._source(start, stop)
            if len(self._known) + len(levels) <= 2**16:
                new_codes = np.array(
                    [self._known.setdefault(level, len(self._known)) for level in levels], np.uint16
                )
                new_codes.take(codes, out=self._codes[start:stop], mode="clip")
                self._done = stop

    def __call__(self, start: int, stop: int) -> KeyColumn:
        if stop > self._done:
            return self._source(start, stop)
        return KeyColumn(self._codes[start:stop].astype(np.int64), list(self._known))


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
    """The factors' values in some consecutive rows. Each is computed and checked once, when first needed."""

    marks_invalid = False  # whether an invalid row is not refused, but is infinite, for a model to skip

    def __init__(self, inputs: Inputs, start: int, stop: int) -> None:
        self._inputs, self.start, self.stop = inputs, start, stop
        self._numbers: dict[Name, np.ndarray] = {}
        self._keys: dict[Name, KeyColumn] = {}
        self._parts: dict[tuple[Factor, str], np.ndarray] = {}
        self._missing: dict[Name, np.ndarray] = {}

    def _number(self, name: Name) -> np.ndarray:
        if name not in self._numbers:
            values = self._inputs.numbers[name](self.start, self.stop).astype(np.float64, copy=False)
            if not _within_limit(values):
                row = int((np.abs(values) > LIMIT).argmax())
                if not self.marks_invalid:
                    checked(values[row], name, self.start + row)
                self._missing[name] = np.isnan(values)
            self._numbers[name] = values
        return self._numbers[name]

    def _key(self, name: Name) -> KeyColumn:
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
        if self.marks_invalid:
            huge = (np.abs(self._numbers[name]) > LIMIT for name in columns if name in self._numbers)
            values = np.where(reduce(np.logical_or, huge, np.isnan(values)), np.inf, values)
        elif not _within_limit(values):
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

    def _levels(self, factor: Factor) -> KeyColumn:
        if factor.direct:
            return self._key(factor.columns[0])
        values, codes = np.unique(self.part(factor, factor.label), return_inverse=True)
        return KeyColumn(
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


_SURVEY_ROWS = 2**17
_PIECE_CELLS = 2**20
_UNFITTED, _UNSEEN = -1, -2
LevelTuple = tuple[Name, ...]  # a level of each of a block's categories


@dataclass
class TermsBatch(Batch):
    """Its column j is NaN where input j is missing, so that kernels count gaps by the user's own columns."""

    inputs: tuple[Name, ...] = ()

    @property
    def labels(self) -> tuple[Name, ...]:
        return *self.inputs, *super().labels[len(self.inputs) :]

    @property
    def step(self) -> int:
        return max(512, min(2**16, _PIECE_CELLS // (len(self.names) + 1)))


class Columns:
    """The model's columns for one table: `survey` finds which dummies it has, and `source` computes them."""

    def __init__(self, coding: Coding, inputs: Inputs, order: tuple[Name, ...], drop: bool) -> None:
        self._coding, self._inputs, self._order, self._drop = coding, inputs, order, drop
        self._whole: Stretch | None = None  # of a small table, kept from the survey

    def _counted(self, stretch: Stretch, beside: Sequence[ColumnReader]) -> np.ndarray | bool:
        """The rows that will be learned, unless there is an error."""
        counted: np.ndarray | bool = True
        if self._drop:
            gaps = [*stretch.missing().values(), np.isnan(beside[0](stretch.start, stretch.stop))]
            counted = ~np.logical_or.reduce(gaps)
        return counted & (beside[1](stretch.start, stretch.stop) > 0) if len(beside) > 1 else counted

    def survey(self, length: int, beside: Sequence[ColumnReader], admit: Admit) -> tuple[Name, ...]:
        """The names of the columns: those of numbers, and the dummies that some learned row makes nonzero.

        `beside` gives the target, and then the weights if there are any.
        """
        blocks = self._coding.blocks
        names = dict.fromkeys(
            block.name(n, ()) for block in blocks if not block.labels for n in block.products
        )
        admit(names)
        last_seen: dict[tuple[Block, str], list[LevelTuple]] = {}
        for stretch in self._inputs.surveyed(length if self._coding.coded else 0, _SURVEY_ROWS):
            counted, before = self._counted(stretch, beside), len(names)
            for block in (block for block in blocks if block.labels):
                codes, cells = stretch.cells(block.categories)
                for numbers, product in block.products.items():
                    rows = counted & (stretch.product(numbers, product) != 0) if product else counted
                    seen = cells if rows is True else _occurring(cells, codes[rows])
                    if seen != last_seen.get((block, numbers)):
                        names.update((block.name(numbers, cell), None) for cell in seen if None not in cell)
                        last_seen[block, numbers] = seen
            if len(names) > before:
                admit(names)
            self._whole = stretch if length <= _SURVEY_ROWS else None
        return tuple(names)

    def source(self, names: tuple[Name, ...], known: Collection[Name] | None = None) -> ColumnReader:
        """The named columns, side by side. With `known`, a row that needs a dummy outside it is NaN."""
        if known is None:
            columns, default = {}, _UNFITTED
        else:
            columns, default = dict.fromkeys(known, _UNFITTED), _UNSEEN
        columns |= {name: n for n, name in enumerate(names) if known is None or name in known}
        blocks = self._coding.blocks
        plain = [
            (columns.get(n, _UNFITTED), n, p) for b in blocks if not b.labels for n, p in b.products.items()
        ]
        dummies = _Dummies([block for block in blocks if block.labels], columns, default)
        # The first columns show which rows lack an input or need an unseen level.
        crowded = np.arange(len(names)) < (len(self._order) * self._drop if known is None else 1)
        crowded[[column for column, *_ in plain if column >= 0]] = True
        is_dummy = np.array([type(name) is tuple for name in names], bool)

        def parts(start: int, stop: int, places: np.ndarray) -> tuple[np.ndarray, Callable[[], Entries]]:
            stretch = self._whole
            if stretch is None or (stretch.start, stretch.stop) != (start, stop):
                stretch = self._inputs.stretch(start, stop)
            missing = stretch.missing()
            if missing and not self._drop:
                row, n = min((int(missing[c].argmax()), n) for n, c in enumerate(self._order) if c in missing)
                raise missing_value(self._order[n], start + row)
            out, entries = (
                np.zeros((places.max(initial=-1) + 1, stop - start)),
                cache(partial(dummies.entries, stretch)),
            )
            for column, numbers, product in plain:
                values = stretch.product(numbers, product)
                if column >= 0:
                    out[places[column]] = values
            if dummies.count and (places[is_dummy] >= 0).any():
                entries().spread(out, places)
            if (absent := any_of(missing.values())) is not None:
                out[:, absent] = 0.0
                for n, name in enumerate(self._order):
                    if name in missing:
                        out[n if known is None else 0, missing[name]] = np.nan
            if known is not None and dummies.count and entries().columns.min() == _UNSEEN:
                unseen = entries().columns == _UNSEEN
                unseen &= entries().values != 0 if len(entries().values) else True
                out[0, unseen.reshape(dummies.count, -1).any(axis=0)] = np.nan
            return out.T, entries

        return SparseSource(parts, crowded, dummies.count, single=dummies.count < 2)


class _Dummies:
    """The blocks that have categories. Each of their products has one entry in a row."""

    def __init__(self, blocks: list[Block], columns: dict[Name, int], default: int) -> None:
        self._blocks, self._columns, self._default = blocks, columns, default
        self.count = sum(len(block.products) for block in blocks)
        self._have_values = any(product for block in blocks for product in block.products.values())
        self._last: dict[Block, tuple[list[LevelTuple], list[np.ndarray]]] = {}

    def _columns_of(self, block: Block, cells: list[LevelTuple]) -> list[np.ndarray]:
        """For each product, the column of each cell. One stretch often has the cells of the last."""
        if (last := self._last.get(block)) is None or last[0] != cells:
            names = ([block.name(numbers, cell) for cell in cells] for numbers in block.products)
            columns = [
                np.array([self._columns.get(name, self._default) for name in of_product], np.int64)
                for of_product in names
            ]
            self._last[block] = last = cells, columns
        return last[1]

    def entries(self, stretch: Stretch) -> Entries:
        shape, entry = (self.count, stretch.stop - stretch.start), 0
        columns, values = np.empty(shape, np.int64), np.empty(shape if self._have_values else 0)
        for block in self._blocks:
            codes, cells = stretch.cells(block.categories)
            for (numbers, product), of_cell in zip(
                block.products.items(), self._columns_of(block, cells), strict=True
            ):
                of_cell.take(codes, out=columns[entry], mode="clip")
                if self._have_values:
                    values[entry] = stretch.product(numbers, product) if product else 1.0
                entry += 1
        return Entries(NO_INTS, columns.ravel(), values.ravel())


def _occurring(cells: list[tuple[Name, ...]], codes: np.ndarray) -> list[tuple[Name, ...]]:
    return [cells[n] for n in np.flatnonzero(np.bincount(codes)).tolist()]
