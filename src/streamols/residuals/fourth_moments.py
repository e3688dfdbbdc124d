"""Fourth moments, for robust errors and for tests of the residuals."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from ..errors import DataError, StreamolsError
from ..inputs.batch import Batch
from ..inputs.values import Saved
from ..kernels.algebra import Pairs
from ..solve import Solution
from .anchored import part_of, saved_pairs
from .tensors import packing, remix, sum_quartics

POWERS = (0, 1, 2, 3, 4)  # of √w, all of which a fit with precision weights needs
Products = Callable[[int, Pairs, Pairs], Pairs]


@dataclass(frozen=True, eq=False)
class FourthMoments:
    frequency: bool
    # Packed: a row for each of POWERS, or one row if they would all be the same.
    sums: Pairs = field(default_factory=lambda: Pairs.of(np.zeros((1, math.comb(5, 4)))))
    remedy: ClassVar[str] = (
        "fourth moments: learn the rows with OLS(fourth_moments=True). A clustered or within fit has none"
    )

    def emptied(self) -> FourthMoments:
        return FourthMoments(self.frequency)

    def of(self, batch: Batch, anchor: Pairs) -> Self:
        powers = (0,) if not batch.weighted else (2,) if self.frequency else POWERS
        return replace(self, sums=sum_quartics(batch, anchor, powers))

    def gram(self, power: int, size: int) -> Pairs:
        """Of the columns' products by twos."""
        return Pairs(self.sums.cells[min(power, len(self.sums) - 1)][:, packing(size).places].swapaxes(0, 1))

    def rebased(self, mixing: Pairs) -> Self:
        rows, columns = packing(len(mixing)).distinct
        grams = (remix(self.gram(p, mixing.shape[1]), mixing, mixing) for p in range(len(self.sums)))
        return replace(self, sums=Pairs(np.stack([gram.cells[rows, :, columns].T for gram in grams])))

    def __add__(self, other: Self) -> Self:
        a, b = self.sums, other.sums
        if len(a) != len(b):
            a, b = (sums if len(sums) > 1 else sums[[0] * len(POWERS)] for sums in (a, b))
        return replace(self, sums=a + b)

    def export(self) -> Saved:
        return {"fourth": self.sums.cells}

    def restore(self, saved: Saved, size: int) -> Self:
        sums = saved_pairs(saved["fourth"], (1, len(POWERS)), math.comb(size + 3, 4), "fourth moments")
        return replace(self, sums=sums)


def fourth_products(solution: Solution, what: str) -> Products:
    """A function of (power, left, right): the sums of √w^power times two of left's columns times two of right's.

    Each row of `left` and `right` makes a column from (1, x, y). Frequency weights count rows at any power. With
    an odd power, only the products that include the ones are known.
    """
    (moments, anchor), state = part_of(solution, FourthMoments, what), solution.state
    if not np.isfinite(moments.sums.cells).all():
        raise StreamolsError(f"{what} needs fourth powers, and these overflow: rescale the largest column")
    labels = "w", *solution.labels[1:], solution.method.target
    for label, total in zip(labels, [state.weight, *solution.pivots[1:], solution.rss], strict=True):
        if total and state.weight and total / max(state.weight, state.count) < 1e-135:
            raise DataError(f"{what} needs its fourth powers, and they underflow; rescale it", label)
    size = anchor.shape[1]
    return lambda power, left, right: remix(moments.gram(power, size), left @ anchor, right @ anchor)
