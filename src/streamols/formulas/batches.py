"""A table's columns under a formula, made a piece at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ..inputs.batch import Batch
from ..inputs.design import Admit
from ..inputs.tables import Source
from ..inputs.values import Name, missing_value
from .coding import Coding
from .stretch import Inputs, Stretch, any_of

_SURVEY_ROWS = 2**17
_PIECE_CELLS = 2**20
_UNFITTED, _UNSEEN = -1, -2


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

    def _counted(self, stretch: Stretch, beside: Sequence[Source]) -> np.ndarray | bool:
        """The rows that will be learned, unless there is an error."""
        counted: np.ndarray | bool = True
        if self._drop:
            gaps = [*stretch.missing().values(), np.isnan(beside[0](stretch.start, stretch.stop))]
            counted = ~np.logical_or.reduce(gaps)
        return counted & (beside[1](stretch.start, stretch.stop) > 0) if len(beside) > 1 else counted

    def survey(self, length: int, beside: Sequence[Source], admit: Admit) -> tuple[Name, ...]:
        """The names of the columns: those of numbers, and the dummies that some learned row makes nonzero.

        `beside` gives the target, and then the weights if there are any.
        """
        blocks = self._coding.blocks
        names = dict.fromkeys(
            block.name(n, ()) for block in blocks if not block.labels for n in block.products
        )
        admit(names)
        for start in range(0, length if self._coding.coded else 0, _SURVEY_ROWS):
            stretch = self._inputs.stretch(start, min(start + _SURVEY_ROWS, length))
            counted, before = self._counted(stretch, beside), len(names)
            for block in (block for block in blocks if block.labels):
                codes, cells = stretch.cells(block.categories)
                for numbers, product in block.products.items():
                    rows = counted & (stretch.product(numbers, product) != 0) if product else counted
                    seen = cells if rows is True else _occurring(cells, codes[rows])
                    names.update((block.name(numbers, cell), None) for cell in seen if None not in cell)
            if len(names) > before:
                admit(names)
            self._whole = stretch if length <= _SURVEY_ROWS else None
        return tuple(names)

    def source(self, names: tuple[Name, ...], known: Collection[Name] | None = None) -> Source:
        """The named columns, side by side. With `known`, a row that needs a dummy outside it is NaN."""
        if known is None:
            places, default = {}, _UNFITTED
        else:
            places, default = dict.fromkeys(known, _UNFITTED), _UNSEEN
        places |= {name: n for n, name in enumerate(names) if known is None or name in known}

        def source(start: int, stop: int) -> np.ndarray:
            stretch = self._whole
            if stretch is None or (stretch.start, stretch.stop) != (start, stop):
                stretch = self._inputs.stretch(start, stop)
            missing = stretch.missing()
            if missing and not self._drop:
                row, n = min((int(missing[c].argmax()), n) for n, c in enumerate(self._order) if c in missing)
                raise missing_value(self._order[n], start + row)
            # Two spare lines take the values of the cells that are unfitted and unseen.
            out = np.zeros((len(names) + 2, stop - start))
            self._fill(out, stretch, places, default)
            if (absent := any_of(missing.values())) is not None:
                out[:, absent] = 0.0
                for n, name in enumerate(self._order):
                    if name in missing:
                        out[n if known is None else 0, missing[name]] = np.nan
            if known is not None:
                out[0, out[_UNSEEN] != 0] = np.nan
            return out[:-2].T

        return source

    def _fill(self, out: np.ndarray, stretch: Stretch, places: dict[Name, int], default: int) -> None:
        rows = np.arange(out.shape[1])
        for block in self._coding.blocks:
            if not block.labels:
                for numbers, product in block.products.items():
                    out[places.get(numbers, _UNFITTED)] = stretch.product(numbers, product)
                continue
            codes, cells = stretch.cells(block.categories)
            for numbers, product in block.products.items():
                lines = np.array([places.get(block.name(numbers, cell), default) for cell in cells], np.intp)
                spots = (lines % len(out) * len(rows))[codes] + rows
                if not product:
                    out.reshape(-1)[spots] = 1.0
                    continue
                values = stretch.product(numbers, product)
                if _UNSEEN in lines:  # a 0 must not erase another block's mark
                    spots, values = spots[values != 0], values[values != 0]
                out.reshape(-1)[spots] = values


def _occurring(cells: list[tuple[Name, ...]], codes: np.ndarray) -> list[tuple[Name, ...]]:
    return [cells[n] for n in np.flatnonzero(np.bincount(codes)).tolist()]
