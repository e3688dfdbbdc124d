"""A table's columns under a formula. They are computed for one stretch of rows at a time, to bound the memory."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from functools import cache, partial, reduce
from itertools import compress

import numpy as np

from ..batch import NO_INTS
from ..blocks import LIMIT
from ..design import Admit
from ..keys import KeyColumn, crossed, factorize_column
from ..sparse import Entries, SparseSource
from ..tables import ColumnReader, Table, series_source
from ..values import Name, checked, missing_value
from .coding import Coding
from .factors import Factor, Names, Product, columns_read, undefined

_REMEMBERED_ROWS = 2**21  # the longest table whose levels are coded once, and not to survey and again to read
_SURVEY_ROWS = 2**17
_UNFITTED, _UNSEEN = -1, -2


def _within_limit(values: np.ndarray) -> bool:
    """False too if there is a NaN."""
    return bool(values.min(initial=0.0) >= -LIMIT and values.max(initial=0.0) <= LIMIT)


def _level_source(table: Table, name: Name, is_remembered: bool) -> Callable[[int, int], KeyColumn]:
    """From a range of a column's rows to their levels. If it `is_remembered`, the list is that of all its rows."""
    series = table.column(name)
    if not is_remembered:
        rows = series.iloc if hasattr(series, "iloc") else series
        return lambda start, stop: factorize_column(rows[start:stop], name)
    codes, levels = factorize_column(series, name)
    codes = codes.astype(np.min_scalar_type(len(levels)))
    return lambda start, stop: KeyColumn(codes[start:stop].astype(np.int64), levels)


class Inputs:
    """Some columns of a table, each to be read as numbers, as levels or as both."""

    def __init__(self, table: Table, numbers: Names, levels: Names, remembers: bool = False) -> None:
        self.numbers = {name: series_source(table.column(name), name) for name in numbers}
        self.levels = {name: _level_source(table, name, remembers) for name in levels}


class Stretch:
    """The factors' values in some consecutive rows. Each is computed and checked once, when first needed.

    With `marks_invalid` an invalid row is not refused, but is infinite, for a model to skip.
    """

    def __init__(self, inputs: Inputs, start: int, stop: int, marks_invalid: bool = False) -> None:
        self.start, self.stop, self._marks_invalid = start, stop, marks_invalid
        self._keys = {name: read(start, stop) for name, read in inputs.levels.items()}
        self._numbers: dict[Name, np.ndarray] = {}
        self._parts: dict[tuple[Factor, str], np.ndarray] = {}
        self.missing: dict[Name, np.ndarray] = {}  # for each column that lacks values, the rows that do
        for name, read in inputs.numbers.items():
            self._numbers[name] = values = read(start, stop).astype(np.float64, copy=False)
            if not _within_limit(values):
                row = int((np.abs(values) > LIMIT).argmax())
                if not marks_invalid:
                    checked(values[row], name, start + row)
                self.missing[name] = np.isnan(values)
        for name, keys in self._keys.items():
            if (absent := keys.missing) is not None and absent.any():
                self.missing[name] = absent

    def _vetted(self, values: np.ndarray, label: str, columns: Sequence[Name]) -> np.ndarray:
        """A term's values: NaN where an input is missing, and an error where they are otherwise unfit."""
        gaps = [self.missing[name] for name in columns if name in self.missing]
        absent = np.logical_or.reduce(gaps)
        if self._marks_invalid:
            huge = (np.abs(self._numbers[name]) > LIMIT for name in columns if name in self._numbers)
            values = np.where(reduce(np.logical_or, huge, np.isnan(values)), np.inf, values)
        elif not _within_limit(values) and (bad := ~((np.abs(values) <= LIMIT) | absent)).any():
            row = int(bad.argmax())
            levels = {name: keys[codes[row]] for name, (codes, keys) in self._keys.items()}
            inputs = {n: self._numbers[n][row] if n in self._numbers else levels[n] for n in columns}
            raise undefined(label, values[row], inputs, self.start + row)
        return np.where(absent, np.nan, values) if gaps else values

    def part(self, factor: Factor, label: str) -> np.ndarray:
        if factor.direct:
            return self._numbers[factor.columns[0]]
        if (factor, label) not in self._parts:
            inputs = {n: self._keys[n] if n in factor.texts else self._numbers[n] for n in factor.columns}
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
            return self._keys[factor.columns[0]]
        values, codes = np.unique(self.part(factor, factor.label), return_inverse=True)
        levels = [None if np.isnan(value) else factor.computed_level(value) for value in values]
        return KeyColumn(codes, levels)

    def cells(self, categories: Sequence[Factor]) -> tuple[np.ndarray, list[tuple[Name, ...]]]:
        """Each row's place in a list of combinations of the categories' levels, and that list."""
        columns = list(map(self._levels, categories))
        if len(columns) == 1:
            return columns[0].codes, list(zip(columns[0].keys))
        codes, firsts = crossed([column.codes for column in columns])
        levels = (KeyColumn.chosen(keys, rows[firsts]) for rows, keys in columns)
        return codes, list(zip(*levels, strict=True))


class Columns:
    """The model's columns for one table: `survey` finds which dummies it has, and `source` computes them."""

    def __init__(self, coding: Coding, table: Table, drop: bool, will_survey: bool) -> None:
        self._coding, self._length, self._drop = coding, table.length, drop
        remembers = will_survey and table.length <= _REMEMBERED_ROWS
        self._inputs = Inputs(table, coding.number_columns, coding.level_columns, remembers)

    def _counted(self, stretch: Stretch, beside: Sequence[ColumnReader]) -> np.ndarray | bool:
        """The rows that will be learned, unless there is an error."""
        counted: np.ndarray | bool = True
        if self._drop:
            gaps = [*stretch.missing.values(), np.isnan(beside[0](stretch.start, stretch.stop))]
            counted = ~np.logical_or.reduce(gaps)
        return counted & (beside[1](stretch.start, stretch.stop) > 0) if len(beside) > 1 else counted

    def survey(self, beside: Sequence[ColumnReader], admit: Admit) -> tuple[Name, ...]:
        """The names of the columns: those of numbers, and the dummies that some learned row makes nonzero.

        `beside` gives the target, and then the weights if there are any.
        """
        names: dict[Name, None] = dict.fromkeys(self._coding.plain)
        admit(names)
        inputs = copy(self._inputs)
        if not self._drop:  # so only the dummies' inputs say which of them there are
            read = columns_read(factor for block, *_ in self._coding.dummies for factor in block.factors)[0]
            inputs.numbers = {name: source for name, source in inputs.numbers.items() if name in read}
        for start in range(0, self._length if self._coding.dummies else 0, _SURVEY_ROWS):
            stretch = Stretch(inputs, start, min(start + _SURVEY_ROWS, self._length))
            counted, before = self._counted(stretch, beside), len(names)
            cells_of = cache(stretch.cells)
            for block, numbers, product in self._coding.dummies:
                codes, cells = cells_of(block.categories)
                rows = counted & (stretch.product(numbers, product) != 0) if product else counted
                seen = cells if rows is True else compress(cells, np.bincount(codes[rows]))
                names.update(((numbers, block.labels, cell), None) for cell in seen if None not in cell)
            if len(names) > before:
                admit(names)
        return tuple(names)

    def _entries(self, stretch: Stretch, columns: dict[Name, int], default: int) -> Entries:
        """Each row's one entry for each of the coding's `dummies`. A name that `columns` lacks has the `default`."""
        dummies, cells_of = self._coding.dummies, cache(stretch.cells)
        places = np.empty((len(dummies), stretch.stop - stretch.start), np.int64)
        values = np.empty(places.shape if any(product for *_, product in dummies) else 0)
        for entry, (block, numbers, product) in enumerate(dummies):
            codes, cells = cells_of(block.categories)
            of_cell = [columns.get((numbers, block.labels, cell), default) for cell in cells]
            np.array(of_cell, np.int64).take(codes, out=places[entry], mode="clip")
            if len(values):
                values[entry] = stretch.product(numbers, product) if product else 1.0
        return Entries(NO_INTS, places.ravel(), values.ravel())

    def source(self, names: tuple[Name, ...], known: Collection[Name] | None = None) -> ColumnReader:
        """The named columns, side by side. With `known`, a row that needs a dummy outside it is NaN."""
        inputs, plain, per_row = self._coding.columns, self._coding.plain, len(self._coding.dummies)
        columns, default = dict.fromkeys(known or (), _UNFITTED), _UNFITTED if known is None else _UNSEEN
        columns |= {name: n for n, name in enumerate(names) if known is None or name in known}
        is_dummy = np.array([type(name) is tuple for name in names], bool)
        # The first columns show which rows lack an input or need an unseen level.
        crowded = ~is_dummy | (np.arange(len(names)) < (len(inputs) * self._drop if known is None else 1))

        def parts(start: int, stop: int, places: np.ndarray) -> tuple[np.ndarray, Callable[[], Entries]]:
            stretch = Stretch(self._inputs, start, stop)
            missing = {n: stretch.missing[name] for n, name in enumerate(inputs) if name in stretch.missing}
            if missing and not self._drop:
                row, n = min((int(rows.argmax()), n) for n, rows in missing.items())
                raise missing_value(inputs[n], start + row)
            out = np.zeros((places.max(initial=-1) + 1, stop - start))
            entries = cache(partial(self._entries, stretch, columns, default))
            for name, product in plain.items():
                values = stretch.product(name, product)
                if columns.get(name, _UNFITTED) >= 0:
                    out[places[columns[name]]] = values
            if per_row and (places[is_dummy] >= 0).any():
                entries().spread(out, places)
            for rows in missing.values():
                out[:, rows] = 0.0
            for n, rows in missing.items():
                out[n if known is None else 0, rows] = np.nan
            if known is not None and per_row and entries().columns.min() == _UNSEEN:
                unseen = entries().columns == _UNSEEN
                unseen &= entries().values != 0 if len(entries().values) else True
                out[0, unseen.reshape(per_row, -1).any(axis=0)] = np.nan
            return out.T, entries

        return SparseSource(parts, crowded, per_row, single=per_row < 2)
