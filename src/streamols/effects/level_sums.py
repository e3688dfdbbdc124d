"""The sums that fixed effects need. With Z = (1, x, y) and D the dummies of all the effects, they are D'WZ and D'WD.

Both add over any split of the rows. D'WZ is the `totals`: an array (levels, 2, width) of double-doubles, with the
levels of one effect after another and the width padded to whole vectors. D'WD is sparse, and is kept as a
`PairTable` for each two effects.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, combinations, pairwise, starmap
from typing import NamedTuple

import numpy as np

from ..compiler.jit import LANES
from ..core.algebra import IN_ORDER, ExactMatrix, add_product, add_rows
from ..core.scatter import zero_sums
from ..core.state import State
from ..data.batch import Batch, Piece
from ..data.blocks import scratch_block
from ..data.key_index import Levels
from ..data.keys import KeyColumn
from ..data.values import Name, Saved
from ..errors import StateError, StreamolsError
from ..threads import Ranges, refuse_past_memory, run_together, share_rows, threads_for
from . import kernels
from .kernels import HIGH, LOW, ROWS

MOST_LEVELS = 2**31 - 1
_ROWS_PER_LEVEL = 4  # each thread has a copy of the totals, so it must have this many rows for each level
_LIST_COST = 256  # a list of pairs costs as much as so many of its entries
_LEVEL_COST = 16  # and a level's totals as much as so many


def padded_rows(pairs: ExactMatrix, width: int = 0) -> np.ndarray:
    """A matrix of double-doubles as an array (rows, 2, width), padded as the kernels need."""
    rows = zero_sums(len(pairs), max(width, pairs.shape[1]))
    rows[:, :, : pairs.shape[1]] = pairs.cells
    return rows


def mixed(rows: np.ndarray, mixing: ExactMatrix) -> np.ndarray:
    """rows · mixing', rounded to float64. rows: (levels, 2, width). mixing: (combinations, columns)."""
    out, shares = np.empty((len(rows), len(mixing))), padded_rows(mixing.T)

    def mix(ranges: Ranges) -> None:
        for start, stop in ranges:
            add_product(product := zero_sums(stop - start, len(mixing)), rows[start:stop], shares)
            np.add(product[:, 0, : len(mixing)], product[:, 1, : len(mixing)], out=out[start:stop])

    share_rows(mix, len(rows), 2**11, shares.size / 4)
    return out


class PairList(NamedTuple):
    """Pairs of levels in any order, with repeats, that are not yet in a table.

    `codes` has, by effect, the level of each entry. `sums` are as in a table; with no columns, each entry is one row.
    """

    codes: Mapping[int, np.ndarray]
    sums: np.ndarray


class PairTable(NamedTuple):
    """The block of D'WD for two effects, as compressed sparse rows. The left effect has no fewer levels."""

    left: int
    right: int
    starts: np.ndarray
    partners: np.ndarray
    sums: np.ndarray

    def as_list(self) -> PairList:
        left_levels = np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), np.diff(self.starts))
        return PairList({self.left: left_levels, self.right: self.partners}, self.sums)

    def occupied(self) -> PairTable:
        """Without the pairs that have no rows left."""
        kept = self.sums[:, ROWS] > 0
        starts = np.append(0, np.cumsum(kept))[self.starts]
        return PairTable(self.left, self.right, starts, self.partners[kept], self.sums[kept])


def sides(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Each two effects, with the one that has more levels first."""
    return [(a, b) if sizes[a] >= sizes[b] else (b, a) for a, b in combinations(range(len(sizes)), 2)]


def _tabulated(lists: Sequence[PairList], sizes: Sequence[int], left: int, right: int) -> PairTable:
    """The table of two effects, from lists of their pairs, by a counting sort."""
    lists = [pairs for pairs in lists if left in pairs.codes and right in pairs.codes]
    starts = np.zeros(sizes[left] + 1, np.int64)
    for pairs in lists:
        kernels.count_pairs(starts[1:], pairs.codes[left])
    cursors = starts.cumsum(out=starts).copy()
    length, width = starts[-1], max((pairs.sums.shape[1] for pairs in lists), default=0)
    partners, sums = np.empty(length, np.int32), np.empty((length, width))
    for pairs in lists:
        kernels.place_pairs(partners, sums, cursors, pairs.codes[left], pairs.codes[right], pairs.sums)
    totals = sums if width else np.empty((length, 1))
    used = kernels.join_pairs(starts, partners, totals, sums, np.full(sizes[right], -1))
    trimmed = (array[:used].copy() if used < 0.8 * length else array[:used] for array in (partners, totals))
    return PairTable(left, right, starts, *trimmed)


def tabulated(lists: Sequence[PairList], sizes: Sequence[int]) -> tuple[PairTable, ...]:
    """A table for each two effects, which have so many levels, from lists of their pairs."""
    effects, table = sides(sizes), partial(_tabulated, lists, sizes)
    count = min(threads_for(5 * sum(len(pairs.sums) for pairs in lists)), len(effects) or 1)
    shares = (effects[len(effects) * n // count : len(effects) * (n + 1) // count] for n in range(count))
    return tuple(chain(*run_together([partial(list, starmap(table, share)) for share in shares])))


def bounds_of(levels: Sequence[Levels]) -> np.ndarray:
    """Where each effect's levels start in the totals, and where the last one's stop."""
    return np.array([0, *accumulate(map(len, levels))])


def refuse_past_limits(levels: int, size: float) -> None:
    if levels > MOST_LEVELS:
        raise StreamolsError(f"{levels:,} levels of fixed effects are past the limit of {MOST_LEVELS:,}")
    refuse_past_memory(size, f"the sums of {levels:,} levels of fixed effects, and of their pairs,")


@dataclass(frozen=True, eq=False)
class LevelSums:
    """The levels of all the effects, with D'WZ and D'WD; immutable. `names` are the features.

    New pairs wait in lists until they outnumber those in the tables, so that they are seldom sorted.
    """

    names: tuple[Name, ...]
    levels: tuple[Levels, ...]
    totals: np.ndarray
    tables: tuple[PairTable, ...] = ()
    waiting: tuple[PairList, ...] = ()
    n_waiting: int = 0

    @staticmethod
    def blank(effects: Sequence[tuple[Name, ...]]) -> LevelSums:
        return LevelSums((), tuple(map(Levels, effects)), zero_sums(0, 3))

    @property
    def size(self) -> int:
        """The columns of Z. The count of rows follows them."""
        return len(self.names) + 2

    @cached_property
    def sizes(self) -> list[int]:
        return list(map(len, self.levels))

    @cached_property
    def bounds(self) -> np.ndarray:
        return bounds_of(self.levels)

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.bounds.tolist())]

    @cached_property
    def counts(self) -> np.ndarray:
        """A copy, since each pass over a column of the totals reads a cache line for each level."""
        return self.totals[:, 0, self.size].copy()

    @property
    def n_pairs(self) -> int:
        """Those that wait, and those of the longest table."""
        return self.n_waiting + max((len(table.partners) for table in self.tables), default=0)

    @property
    def nbytes(self) -> int:
        """An estimate of the memory held."""
        tables = sum(table.partners.nbytes + table.sums.nbytes for table in self.tables)
        return self.totals.nbytes + tables + 12 * self.n_waiting

    def lists(self) -> list[PairList]:
        return [*(table.as_list() for table in self.tables), *self.waiting]

    def _totals_of(self, names: tuple[Name, ...]) -> np.ndarray:
        """The totals, laid out for a list of features that includes these."""
        if names == self.names:
            return self.totals
        totals, places = zero_sums(len(self.totals), len(names) + 3), {n: j for j, n in enumerate(names, 1)}
        columns = [0, *map(places.__getitem__, self.names), len(names) + 1, len(names) + 2]
        totals[:, :, columns] = self.totals[:, :, : self.size + 1]
        return totals

    def _room_for(self, levels: Sequence[Levels], names: tuple[Name, ...]) -> np.ndarray:
        """A copy of the totals, with room for more levels and features."""
        bounds, pairs = bounds_of(levels).tolist(), self.nbytes - self.totals.nbytes
        refuse_past_limits(bounds[-1], bounds[-1] * zero_sums(1, len(names) + 3).nbytes + pairs)
        totals, old = zero_sums(bounds[-1], len(names) + 3), self._totals_of(names)
        for start, span in zip(bounds, self.spans, strict=False):
            totals[start : start + span.stop - span.start] = old[span]
        return totals

    def _with_pairs(self, lists: Sequence[PairList]) -> LevelSums:
        if len(sizes := self.sizes) < 2:
            return self
        count = self.n_waiting + sum(len(pairs.sums) + _LIST_COST for pairs in lists)
        most = sum(min(count, a * b) for a, b in combinations(sizes, 2))  # that the waiting ones may add
        refuse_past_memory(self.nbytes + 12 * most, f"the pairs of the levels of {len(sizes)} fixed effects")
        sums = replace(self, waiting=(*self.waiting, *lists), n_waiting=count)
        is_due = count > self.n_pairs - self.n_waiting + _LEVEL_COST * (sum(sizes) + _LIST_COST)
        return sums.settled(self.names) if is_due else sums

    def with_rows(self, batch: Batch, keys: dict[Name, KeyColumn], counted: np.ndarray | None) -> LevelSums:
        """With a checked batch that has these features. `counted` lists the rows that count, unless all do."""
        keys = keys if counted is None else {name: column.take(counted) for name, column in keys.items()}
        levels = tuple(effect.copy() for effect in self.levels)
        rows = slice(None) if counted is None else counted
        codes = np.zeros((len(levels), batch.length), np.int32)
        for effect_codes, effect in zip(codes, levels, strict=True):
            effect_codes[rows] = effect.add(keys)
        sums = replace(self, names=batch.names, levels=levels, totals=self._room_for(levels, batch.names))
        _scatter(sums.totals, batch, codes, sums.bounds)
        listed = {effect: effect_codes[rows] for effect, effect_codes in enumerate(codes)}
        tallies = np.empty((len(listed[0]), 0))
        weights = batch.sources[-1](0, batch.length)[rows] if batch.weighted and len(levels) > 1 else None
        if weights is not None and (weights != 1).any():
            tallies = np.column_stack([np.ones(len(weights)), weights, np.zeros(len(weights))])
        return sums._with_pairs([PairList(listed, tallies)])

    def __add__(self, other: LevelSums) -> LevelSums:
        """It costs a copy of this one's totals, and a look-up of each of the other's levels."""
        names = tuple(dict.fromkeys(self.names + other.names))
        levels = tuple(effect.copy() for effect in self.levels)
        places = [ours.add(theirs.as_columns()) for ours, theirs in zip(levels, other.levels, strict=True)]
        sums = replace(self, names=names, levels=levels, totals=self._room_for(levels, names))
        add_rows(sums.totals, np.concatenate(list(map(np.add, places, sums.bounds))), other._totals_of(names))
        narrow = [codes.astype(np.int32) for codes in places]
        return sums._with_pairs(
            [PairList({e: narrow[e][old] for e, old in codes.items()}, rest) for codes, rest in other.lists()]
        )

    def settled(self, names: tuple[Name, ...]) -> LevelSums:
        """With these features in this order, and no pairs waiting."""
        tables = self.tables if self.tables and not self.waiting else tabulated(self.lists(), self.sizes)
        return LevelSums(names, self.levels, self._totals_of(names), tables)

    def export(self) -> Saved:
        """Of settled sums."""
        return {
            "levels": [effect.export() for effect in self.levels],
            "lines": self.totals[:, :, : self.size + 1],
            "pairs": [[table.starts, table.partners, table.sums] for table in self.tables],
        }

    @staticmethod
    def restore(saved: Saved, effects: Sequence[tuple[Name, ...]], state: State) -> LevelSums:
        """Kernels check no index, so all that they rely on is checked here."""
        levels = tuple(starmap(Levels.restore, zip(saved["levels"], effects, strict=True)))
        names, sizes, given = state.names, list(map(len, levels)), saved["lines"]
        if given.shape != (sum(sizes), 2, len(names) + 3) or not np.isfinite(given).all():
            raise StateError("the sums of the fixed effects do not match their levels")
        tables = []
        for (left, right), arrays in zip(sides(sizes), saved["pairs"], strict=True):
            typed = zip(arrays, (np.int64, np.int32, np.float64), strict=True)
            tables.append(PairTable(left, right, *(a.astype(kind, "C", "equiv") for a, kind in typed)))
        sums = LevelSums(names, levels, padded_rows(ExactMatrix(given)), tuple(tables))
        if not sums._adds_up_to(state):
            raise StateError("the sums of the fixed effects are not those of the state's rows")
        if len({table.sums.shape[1:] for table in tables}) > 1 or not all(map(sums._is_consistent, tables)):
            raise StateError("the pairs of the fixed effects' levels do not match those levels")
        return sums

    def _adds_up_to(self, state: State) -> bool:
        """Whether the counts are whole, and each effect's totals add up to the state's."""
        counts, size, weights = self.counts, self.size, self.totals[:, 0, 0]
        if not ((counts >= 1) & (counts % 1 == 0) & (self.totals[:, 1, size] == 0) & (weights > 0)).all():
            return False
        expected = state.weight * np.append(1.0, state.means)
        slack = 1e-9 * np.sqrt(state.weight) * np.sqrt(np.append(state.weight, state.squares(centred=False)))
        return all(
            counts[span].sum() == state.count
            and (np.abs(self.totals[span, :, :size].sum(axis=(0, 1)) - expected) <= slack + 1e-140).all()
            for span in self.spans
        )

    def _is_consistent(self, table: PairTable) -> bool:
        """Whether a table is well formed, and adds up to the levels' counts and weights."""
        left, right, starts, partners, sums = table
        is_well_formed = (
            starts.shape == (self.sizes[left] + 1,)
            and (starts[0], starts[-1]) == (0, len(partners))
            and (starts[1:] > starts[:-1]).all()
            and sums.shape in ((*partners.shape, ROWS + 1), (*partners.shape, LOW + 1))
            and partners.ndim == 1
            and np.isfinite(sums).all()
            and ((sums[:, : HIGH + 1] > 0).all() and not (sums[:, ROWS] % 1).any())
            and ((partners >= 0) & (partners < self.sizes[right])).all()
        )
        if not is_well_formed:
            return False
        listed = table.as_list().codes
        weights = sums[:, HIGH:].sum(axis=1) if sums.shape[1] > 1 else sums[:, ROWS]
        pairs = np.sort(listed[left].astype(np.int64) << 32 | partners)
        return bool((pairs[1:] > pairs[:-1]).all()) and all(
            np.array_equal(np.bincount(codes, sums[:, ROWS], self.sizes[e]), self.counts[self.spans[e]])
            and np.allclose(np.bincount(codes, weights), self.totals[self.spans[e], :, 0].sum(1), 1e-6, 0)
            for e, codes in listed.items()
        )


def _scatter(totals: np.ndarray, batch: Batch, codes: np.ndarray, bounds: np.ndarray) -> None:
    """Add a batch's rows to their levels' totals, in place. codes: (effects, rows)."""
    size = len(batch.names) + 2

    def scatter(pieces: Iterator[Piece], _: np.ndarray) -> np.ndarray:
        # The first stretch of rows has the totals themselves, so that the sum has one order.
        first, recent = next(pieces), zero_sums(len(totals), size + 1)
        settled = zero_sums(len(totals), size + 1) if first.start else totals
        work, block = zero_sums(totals.shape[2], LANES), scratch_block(size)
        for piece in chain([first], pieces):
            rows = piece.table, piece.length, block, codes, piece.start
            kernels.scatter_levels(recent, settled, work, size, *rows, bounds)
        add_rows(settled, IN_ORDER, recent)
        return settled

    row_cost = min(len(codes) * size / 2, 100_000 / (_ROWS_PER_LEVEL * len(totals)))
    for part in batch.shared_out(scatter, row_cost)[0][1:]:
        add_rows(totals, IN_ORDER, part)


def without_singletons(sums: LevelSums, frequency: bool) -> tuple[LevelSums, np.ndarray]:
    """The sums without each row that is the only one of some level, and the totals of each such row.

    That level's totals are the row itself, and the tables of pairs say which other levels it has. Taking it out of
    their totals may make further singletons. A level that is left with no rows keeps its place.
    """
    if not (sums.counts == 1).any():
        return sums, sums.totals[:0]
    totals, taken, spans = sums.totals.copy(), np.empty_like(sums.totals), sums.spans
    codes, partners = (np.zeros((len(spans), len(totals)), kind) for kind in (np.int32, np.int64))
    for left, right, *table in sums.tables:
        kernels.sum_partners(partners[right, spans[left]], partners[left, spans[right]], *table)
    heaviest = 1.0 if frequency else np.inf  # a row of frequency 2 is two rows
    count = kernels.peel_singletons(totals, taken, codes, partners, sums.bounds, sums.size, heaviest)
    if count < 0:
        raise StateError("the pairs of the fixed effects' levels are not those of any rows")
    width = sums.tables[0].sums.shape[1] if sums.tables else 0
    negative = -np.column_stack([np.ones(count), taken[:count, :, 0]])[:, :width].copy()
    tables = tabulated([*sums.lists(), PairList(dict(enumerate(codes[:, :count])), negative)], sums.sizes)
    return replace(sums, totals=totals, tables=tuple(table.occupied() for table in tables)), taken[:count]
