"""With Z = (1, x, y) and D the dummies of all the effects: D'WZ and D'WD, which add over any split of the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..compiler.jit import LANES
from ..errors import StateError, StreamolsError
from ..inputs.batch import NO_INTS, Batch, Piece
from ..inputs.key_index import Levels
from ..inputs.keys import Coded
from ..inputs.values import Name, Saved
from ..kernels.blocks import scratch_block
from ..kernels.incidence import HIGH, LOW, ROWS, add_lines, scatter_levels
from ..kernels.scatter import new_lines
from ..machine import refuse_past_memory
from ..states.state import State
from .pair_tables import Crossing, Listed, PairTables, sides

MOST_LEVELS = 2**31 - 1
_ROWS_TO_A_LINE = 4  # a thread has lines of its own, so it must have this many rows for each


def bounds_of(levels: Sequence[Levels]) -> np.ndarray:
    """Where each effect's lines start, and where the last one's stop."""
    return np.cumsum([0, *map(len, levels)])


def refuse_past_limits(levels: int, size: float) -> None:
    if levels > MOST_LEVELS:
        raise StreamolsError(f"{levels:,} levels of fixed effects are past the limit of {MOST_LEVELS:,}")
    refuse_past_memory(size, f"the sums of {levels:,} levels of fixed effects, and of their pairs,")


@dataclass(frozen=True, eq=False)
class LevelSums:
    """An immutable value. The lines are as `kernels.incidence` has them, one effect after another."""

    names: tuple[Name, ...]
    levels: tuple[Levels, ...]
    lines: np.ndarray
    pairs: PairTables

    @staticmethod
    def blank(effects: Sequence[tuple[Name, ...]]) -> LevelSums:
        return LevelSums((), tuple(map(Levels, effects)), new_lines(0, 3), PairTables())

    @property
    def size(self) -> int:
        """The columns of Z. The count of rows follows them."""
        return len(self.names) + 2

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.levels))

    @cached_property
    def bounds(self) -> np.ndarray:
        return bounds_of(self.levels)

    @property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.bounds.tolist())]

    @property
    def counts(self) -> np.ndarray:
        return self.lines[:, 0, self.size]

    @property
    def nbytes(self) -> int:
        return self.lines.nbytes + self.pairs.nbytes

    def _lines_of(self, names: tuple[Name, ...]) -> np.ndarray:
        """With other features, which include these."""
        if names == self.names:
            return self.lines
        places, lines = (
            dict(zip(names, range(1, len(names) + 1), strict=True)),
            new_lines(len(self.lines), len(names) + 3),
        )
        columns = [0, *map(places.__getitem__, self.names), len(names) + 1, len(names) + 2]
        lines[:, :, columns] = self.lines[:, :, : self.size + 1]
        return lines

    def _room_for(self, levels: Sequence[Levels], names: tuple[Name, ...]) -> np.ndarray:
        """A copy of the lines, with room for more levels and features."""
        bounds = bounds_of(levels).tolist()
        refuse_past_limits(bounds[-1], bounds[-1] * new_lines(1, len(names) + 3).nbytes + self.pairs.nbytes)
        lines, own = new_lines(bounds[-1], len(names) + 3), self._lines_of(names)
        for start, span in zip(bounds, self.spans, strict=False):
            lines[start : start + span.stop - span.start] = own[span]
        return lines

    def with_rows(self, batch: Batch, keys: dict[Name, Coded], counted: np.ndarray | None) -> LevelSums:
        """With a checked batch that has these features. `counted` lists the rows that count, unless all do."""
        if counted is not None:
            keys = {name: column.take(counted) for name, column in keys.items()}
        levels = [effect.copy() for effect in self.levels]
        codes = np.empty((len(levels), batch.length if counted is None else len(counted)), np.int32)
        for effect_codes, effect in zip(codes, levels, strict=True):
            effect_codes[:] = effect.add(keys)
        lines, everyone = self._room_for(levels, batch.names), codes
        if counted is not None:
            everyone = np.zeros((len(codes), batch.length), np.int32)
            everyone[:, counted] = codes
        _scatter(lines, batch, everyone, bounds_of(levels))
        weights = None
        if batch.weighted and len(levels) > 1:
            weights = batch.sources[-1](0, batch.length)[slice(None) if counted is None else counted]
        listed = Listed.of_rows(codes, None if weights is None or (weights == 1).all() else weights)
        return LevelSums(batch.names, tuple(levels), lines, self.pairs.plus([listed], list(map(len, levels))))

    def __add__(self, other: LevelSums) -> LevelSums:
        """It costs this one's levels, and all of the other."""
        names = tuple(dict.fromkeys(self.names + other.names))
        levels = tuple(effect.copy() for effect in self.levels)
        places = [ours.add(theirs.as_columns()) for ours, theirs in zip(levels, other.levels, strict=True)]
        lines, starts = self._room_for(levels, names), bounds_of(levels)
        add_lines(lines, np.concatenate(list(map(np.add, places, starts))), other._lines_of(names))
        narrow = [own.astype(np.int32) for own in places]
        lists = [own.recoded(narrow) for own in other.pairs.lists()]
        return LevelSums(names, levels, lines, self.pairs.plus(lists, list(map(len, levels))))

    def settled(self, names: tuple[Name, ...]) -> LevelSums:
        """With these features in this order, and no pairs waiting."""
        return replace(self, names=names, lines=self._lines_of(names), pairs=self.pairs.joined(self.sizes))

    def export(self) -> Saved:
        """Of settled sums."""
        return {
            "levels": [own.export() for own in self.levels],
            "lines": self.lines[:, :, : self.size + 1],
            "pairs": [[own.starts, own.partners, own.sums] for own in self.pairs.crossings],
        }

    def restore(self, saved: Saved, state: State) -> LevelSums:
        """Kernels check no index, so all that they rely on is checked here."""
        levels = tuple(
            Levels.restore(keys, own.columns) for own, keys in zip(self.levels, saved["levels"], strict=True)
        )
        names, sizes, given = state.names, list(map(len, levels)), saved["lines"]
        if given.shape != (sum(sizes), 2, len(names) + 3) or not np.isfinite(given).all():
            raise StateError("the sums of the fixed effects do not match their levels")
        lines = new_lines(len(given), len(names) + 3)
        lines[:, :, : given.shape[2]] = given
        crossings = (
            Crossing(
                *own,
                *(np.array(a.astype(kind, casting="equiv")) for a, kind in zip(arrays, _KINDS, strict=True)),
            )
            for own, arrays in zip(sides(sizes), saved["pairs"], strict=True)
        )
        sums = LevelSums(names, levels, lines, PairTables(tuple(crossings)))
        if not sums._adds_up_to(state):
            raise StateError("the sums of the fixed effects are not those of the state's rows")
        if len({own.sums.shape[1:] for own in sums.pairs.crossings}) > 1 or not all(
            map(sums._bears_out, sums.pairs.crossings)
        ):
            raise StateError("the pairs of the fixed effects' levels do not match those levels")
        return sums

    def _adds_up_to(self, state: State) -> bool:
        counts, size = self.counts, self.size
        totals = state.weight * np.append(1.0, state.means)
        slack = 1e-9 * np.sqrt(state.weight) * np.sqrt(np.append(state.weight, state.squares(centred=False)))
        return bool(
            (
                (counts >= 1) & (counts % 1 == 0) & (self.lines[:, 1, size] == 0) & (self.lines[:, 0, 0] > 0)
            ).all()
        ) and all(
            counts[span].sum() == state.count
            and (np.abs(self.lines[span, :, :size].sum(axis=(0, 1)) - totals) <= slack + 1e-140).all()
            for span in self.spans
        )

    def _bears_out(self, crossing: Crossing) -> bool:
        """Whether a table is well formed, and adds up to the levels' own counts and weights."""
        left, right, starts, partners, sums = crossing
        if (
            starts.shape != (self.sizes[left] + 1,)
            or (starts[0], starts[-1]) != (0, len(partners))
            or not (starts[1:] > starts[:-1]).all()
            or partners.ndim != 1
            or sums.shape not in ((len(partners), ROWS + 1), (len(partners), LOW + 1))
            or not (
                np.isfinite(sums).all() and (sums[:, : HIGH + 1] > 0).all() and not (sums[:, ROWS] % 1).any()
            )
            or not ((partners >= 0) & (partners < self.sizes[right])).all()
        ):
            return False
        owners, weights = crossing.owners, sums[:, HIGH:].sum(axis=1) if sums.shape[1] > 1 else sums[:, ROWS]
        pairs = np.sort(owners.astype(np.int64) << 32 | partners)
        return bool((pairs[1:] > pairs[:-1]).all()) and all(
            np.array_equal(
                np.bincount(codes, sums[:, ROWS], self.sizes[effect]), self.counts[self.spans[effect]]
            )
            and np.allclose(
                np.bincount(codes, weights), self.lines[self.spans[effect], :, 0].sum(axis=1), 1e-6, 0
            )
            for effect, codes in ((left, owners), (right, partners))
        )


_KINDS = np.int64, np.int32, np.float64  # of a table's starts, partners and sums


def _scatter(lines: np.ndarray, batch: Batch, codes: np.ndarray, bounds: np.ndarray) -> None:
    size = len(batch.names) + 2

    def scatter(pieces: Iterator[Piece], _: np.ndarray) -> np.ndarray:
        recent, settled = new_lines(len(lines), size + 1), None
        work, block = new_lines(lines.shape[2], LANES), scratch_block(size)
        for piece in pieces:
            if settled is None:  # the first stretch has the lines themselves, so that the sum has one order
                settled = lines if piece.start == 0 else new_lines(len(lines), size + 1)
            scatter_levels(
                recent, settled, work, size, piece.table, piece.length, block, codes, piece.start, bounds
            )
        if settled is None:
            return recent
        add_lines(settled, NO_INTS, recent)
        return settled

    row_cost = min(len(codes) * size / 2, 100_000 / (_ROWS_TO_A_LINE * len(lines)))
    for part in batch.shared_out(scatter, row_cost)[0][1:]:
        add_lines(lines, NO_INTS, part)
