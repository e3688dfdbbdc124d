"""For each two effects, the rows and the weight of every pair of their levels that occurs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..kernels.incidence import HIGH, LOW, ROWS, count_pairs, join_pairs, place_pairs
from ..machine import refuse_past_memory
from ..threads import run_together, threads_for

_LISTING = 256  # a list costs as much as so many of its pairs
_LINE = 16  # and a level's line as much as so many


class Listed(NamedTuple):
    """Pairs in any order and with repeats: the codes of two effects or more, and sums as `kernels.incidence` has them.
    With no sums, each is one row."""

    codes: Mapping[int, np.ndarray]
    sums: np.ndarray

    @staticmethod
    def of_rows(codes: np.ndarray, weights: np.ndarray | None) -> Listed:
        sums = np.zeros((codes.shape[1], 0 if weights is None else LOW + 1))
        if weights is not None:
            sums[:, ROWS], sums[:, HIGH] = 1.0, weights
        return Listed(dict(enumerate(codes)), sums)

    def recoded(self, places: Sequence[np.ndarray]) -> Listed:
        return Listed({effect: places[effect][codes] for effect, codes in self.codes.items()}, self.sums)


class Crossing(NamedTuple):
    """The table of two effects, compressed by the levels of the left one, which has no fewer."""

    left: int
    right: int
    starts: np.ndarray
    partners: np.ndarray
    sums: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """Each pair's left level."""
        return np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), np.diff(self.starts))

    def listed(self) -> Listed:
        return Listed({self.left: self.owners, self.right: self.partners}, self.sums)

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Some of the left levels, as the kernels take them."""
        return self.starts[start : stop + 1], self.partners, self.sums

    def occupied(self) -> Crossing:
        """Without the pairs that have no rows left."""
        kept = self.sums[:, ROWS] > 0
        starts = np.append(0, np.cumsum(kept))[self.starts]
        return Crossing(self.left, self.right, starts, self.partners[kept], self.sums[kept])


def sides(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Each two effects, with the one that has more levels first."""
    return [(a, b) if sizes[a] >= sizes[b] else (b, a) for a, b in combinations(range(len(sizes)), 2)]


def _crossed(lists: Sequence[Listed], sizes: Sequence[int], left: int, right: int) -> Crossing:
    lists = [own for own in lists if left in own.codes and right in own.codes]
    starts = np.zeros(sizes[left] + 1, np.int64)
    for own in lists:
        count_pairs(starts[1:], own.codes[left])
    np.cumsum(starts, out=starts)
    length, width, cursors = starts[-1], max((own.sums.shape[1] for own in lists), default=0), starts.copy()
    partners, sums = np.empty(length, np.int32), np.empty((length, width))
    for own in lists:
        place_pairs(partners, sums, cursors, own.codes[left], own.codes[right], own.sums)
    totals = sums if width else np.empty((length, 1))
    used = join_pairs(starts, partners, totals, sums, np.full(sizes[right], -1))
    partners, totals = (
        array[:used].copy() if used < 0.8 * length else array[:used] for array in (partners, totals)
    )
    return Crossing(left, right, starts, partners, totals)


@dataclass(frozen=True, eq=False)
class PairTables:
    """An immutable value. New pairs wait until they are as many as the old, so each is sorted only a few times."""

    crossings: tuple[Crossing, ...] = ()
    waiting: tuple[Listed, ...] = ()
    n_waiting: int = 0

    @property
    def longest(self) -> int:
        return max((len(crossing.partners) for crossing in self.crossings), default=0)

    @property
    def nbytes(self) -> int:
        """About."""
        return sum(own.partners.nbytes + own.sums.nbytes for own in self.crossings) + 12 * self.n_waiting

    def lists(self) -> list[Listed]:
        return [*(crossing.listed() for crossing in self.crossings), *self.waiting]

    def plus(self, lists: Sequence[Listed], sizes: Sequence[int]) -> PairTables:
        if len(sizes) < 2:
            return self
        count = self.n_waiting + sum(len(own.sums) + _LISTING for own in lists)
        most = sum(min(count, a * b) for a, b in combinations(sizes, 2))  # that the waiting ones may add
        refuse_past_memory(self.nbytes + 12 * most, f"the pairs of the levels of {len(sizes)} fixed effects")
        tables = PairTables(self.crossings, (*self.waiting, *lists), count)
        return tables.joined(sizes) if count > self.longest + _LINE * (sum(sizes) + _LISTING) else tables

    def joined(self, sizes: Sequence[int]) -> PairTables:
        """With none waiting."""
        if self.crossings and not self.waiting:
            return self
        lists = self.lists()
        tasks = [partial(_crossed, lists, sizes, *own) for own in sides(sizes)]
        is_shared = tasks and threads_for(5 * (self.n_waiting + self.longest)) > 1
        return PairTables(tuple(run_together(tasks) if is_shared else (task() for task in tasks)))
