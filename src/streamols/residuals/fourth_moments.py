"""A state that holds fourth moments too, for robust errors and for tests of the residuals.

The moments are those of anchored columns: each column's residual on the ones and the columns before it, in a
fit to the data or to something near it. About a point alone, the fourth power of a tight fit's residual would
cancel all 31 digits; about these planes there is nothing to cancel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StateError
from ..inputs.batch import Batch
from ..inputs.ledger import Ledger
from ..inputs.values import Name, Saved
from ..kernels.algebra import Pairs
from ..solve import Method, Solution, inverse_of
from ..states.state import State, state_of
from .tensors import rebased, remix, sum_quartics

POWERS = (0, 1, 2, 3, 4)  # of √w, all of which a fit with precision weights needs
_ANCHORING = Method(strict=False)
_DRIFT = 1.25  # an anchor is kept while its residuals' sums of squares are within this of the least


def _inverse(anchor: Pairs) -> Pairs:
    size = len(anchor)
    factor = new_matrices(size)
    factor[:size, :, :size] = anchor.T.cells
    return inverse_of(factor)


def _anchor_for(state: State, candidates: Iterable[Pairs]) -> Pairs:
    """The first candidate that is near the state's own fit, or else that fit. Moving moments is slow."""
    own = Solution(state, _ANCHORING)
    least = np.append(own.pivots, own.rss)
    allowed = _DRIFT * least + 1e-30 * np.append(0.0, state.squares(centred=False))
    for anchor in candidates:
        if np.array_equal(np.triu(anchor.rounded()), np.eye(state.size)):
            with np.errstate(over="ignore", invalid="ignore"):
                if ((_inverse(anchor) @ own.loadings).rounded() ** 2 @ least <= allowed).all():
                    return anchor
    return own.loadings


@dataclass(frozen=True, eq=False)
class FourthMoments(State):
    anchor: Pairs  # row i makes the state's column i from the anchored columns
    sums: Pairs  # packed moments: a row for each of POWERS, or one row if they would all be the same
    frequency: bool

    @staticmethod
    def blank(frequency: bool) -> FourthMoments:
        sums = Pairs.of(np.zeros((1, math.comb(5, 4))))
        return FourthMoments((), State.empty().matrix, Pairs.of(np.eye(2)), sums, frequency)

    def _upon(self, state: State, anchor: Pairs, sums: Pairs) -> FourthMoments:
        return FourthMoments(state.names, state.matrix, anchor, sums, self.frequency)

    def of(self, batch: Batch) -> tuple[FourthMoments, Ledger]:
        """Anchored where its total with this one will be."""
        state, ledger = state_of(batch)
        if not state.weight:
            return self.blank(self.frequency), ledger
        if state.names == self.names and self.weight:
            anchor = _anchor_for(self.plain + state, [self.anchor])
        else:
            anchor = _anchor_for(state, [])
        powers = (0,) if not batch.weighted else (2,) if self.frequency else POWERS
        return self._upon(state, anchor, sum_quartics(batch, anchor, powers)), ledger

    def select(self, names: tuple[Name, ...], columns: Sequence[int] | None = None) -> FourthMoments:
        if columns is None and names == self.names:
            return self
        rows = self.columns(names).tolist() if columns is None else [0, *columns]
        anchor = Pairs.stacked(self.anchor, Pairs.of(np.zeros((1, self.anchor.shape[1]))))[rows]
        return self._upon(super().select(names, columns), anchor, self.sums)

    def combined(self, names: tuple[Name, ...], mixing: Pairs) -> FourthMoments:
        anchor = Pairs.stacked(self.anchor[:1], mixing @ self.anchor)
        return self._upon(super().combined(names, mixing), anchor, self.sums)

    def __add__(self, other: State) -> State:
        if not self.weight or not other.weight:
            return super().__add__(other)
        total = self.plain + other.plain
        if not isinstance(other, FourthMoments):
            return total
        parts = sorted((part.select(total.names) for part in (self, other)), key=lambda part: -part.weight)
        anchor = _anchor_for(total, [part.anchor for part in parts])
        a, b = (p.sums if p.anchor is anchor else rebased(p.sums, _inverse(anchor) @ p.anchor) for p in parts)
        if len(a) != len(b):
            a, b = (sums if len(sums) > 1 else sums[[0] * len(POWERS)] for sums in (a, b))
        return self._upon(total, anchor, a + b)

    def products(self, power: int, left: Pairs, right: Pairs) -> Pairs:
        """Sums over the rows of √w^power times (two of left's columns) times (two of right's).

        Each row of `left` and `right` makes a column from (1, x, y). Frequency weights count rows at any
        power. With an odd power, only the products that include the ones are known.
        """
        row = min(power, len(self.sums) - 1)
        return remix(self.sums[row : row + 1], left @ self.anchor, right @ self.anchor)

    def export(self) -> Saved:
        return super().export() | {"anchor": self.anchor.cells, "fourth": self.sums.cells}

    def restore(self, saved: Saved) -> FourthMoments:
        state, anchor, sums = self.plain.restore(saved), saved["anchor"], saved["fourth"]
        shapes = [(rows, 2, math.comb(state.size + 3, 4)) for rows in (1, len(POWERS))]
        if anchor.shape != (state.size, 2, state.size) or sums.shape not in shapes:
            raise StateError("the state's fourth moments do not match its names")
        return self._upon(state, *(Pairs(np.array(cells, np.float64)) for cells in (anchor, sums)))
