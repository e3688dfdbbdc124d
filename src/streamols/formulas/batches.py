"""A table's columns under a formula, made a piece at a time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ..inputs.batch import NO_INTS, Batch
from ..inputs.design import Admit
from ..inputs.sparse import Entries, SparseSource
from ..inputs.tables import ColumnReader
from ..inputs.values import Name, missing_value
from .coding import Block, Coding
from .stretch import Inputs, Stretch, any_of

_SURVEY_ROWS = 2**17
_PIECE_CELLS = 2**20
_UNFITTED, _UNSEEN = -1, -2
Cells = tuple[Name, ...]  # a level of each of a block's categories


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
    """The model's columns for one table."""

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
        last_seen: dict[tuple[Block, str], list[Cells]] = {}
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
        self._last: dict[Block, tuple[list[Cells], list[np.ndarray]]] = {}

    def _columns_of(self, block: Block, cells: list[Cells]) -> list[np.ndarray]:
        """For each product, the column of each cell. One stretch often has the cells of the last."""
        if (last := self._last.get(block)) is None or last[0] != cells:
            names = ([block.name(numbers, cell) for cell in cells] for numbers in block.products)
            columns = [
                np.array([self._columns.get(name, self._default) for name in own], np.int64) for own in names
            ]
            self._last[block] = last = cells, columns
        return last[1]

    def entries(self, stretch: Stretch) -> Entries:
        shape, line = (self.count, stretch.stop - stretch.start), 0
        columns, values = np.empty(shape, np.int64), np.empty(shape if self._have_values else 0)
        for block in self._blocks:
            codes, cells = stretch.cells(block.categories)
            for (numbers, product), own in zip(
                block.products.items(), self._columns_of(block, cells), strict=True
            ):
                own.take(codes, out=columns[line], mode="clip")
                if self._have_values:
                    values[line] = stretch.product(numbers, product) if product else 1.0
                line += 1
        return Entries(NO_INTS, columns.ravel(), values.ravel())


def _occurring(cells: list[tuple[Name, ...]], codes: np.ndarray) -> list[tuple[Name, ...]]:
    return [cells[n] for n in np.flatnonzero(np.bincount(codes)).tolist()]
