"""The statistic of a model that has fixed effects, and the batches that it learns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Self

import numpy as np

from ..core.residual_sums import Anchored
from ..core.solve import Method
from ..core.state import State, state_of
from ..data.batch import Batch
from ..data.key_index import key_columns
from ..data.keys import KeyColumn
from ..data.ledger import NO_ENTRIES, Ledger
from ..data.tables import Table
from ..data.values import Name, Saved, missing_value
from .absorbed import Absorbed
from .demean import demean, refuse_lost_digits
from .level_sums import LevelSums, refuse_past_limits


@dataclass
class EffectsBatch(Batch):
    """A batch with its effects' keys. A row that lacks one has a weight of 0, and is counted in `gaps`."""

    keys: dict[Name, KeyColumn] = field(default_factory=dict)
    keyless: np.ndarray | None = None
    gaps: Ledger = NO_ENTRIES

    @staticmethod
    def of(batch: Batch, table: Table, columns: Sequence[Name]) -> Batch:
        keys = key_columns(table, columns)
        keyed = EffectsBatch(**{entry.name: getattr(batch, entry.name) for entry in fields(batch)}, keys=keys)
        missing = {name: rows for name, column in keys.items() if (rows := column.missing) is not None}
        if not missing:
            return keyed
        if not batch.drop:
            name = min(missing, key=lambda name: missing[name].argmax())
            raise missing_value(name, int(missing[name].argmax()))
        keyed.keyless = np.logical_or.reduce(list(missing.values()))
        cells = {name: int(rows.sum()) for name, rows in missing.items() if name not in keyed.inputs}
        keyed.gaps = Ledger(int((keyed.keyless & ~batch.incomplete_rows()).sum()), cells)
        return keyed.without(keyed.keyless)

    def incomplete_rows(self) -> np.ndarray:
        return super().incomplete_rows() | (False if self.keyless is None else self.keyless)


def _work(sums: LevelSums) -> float:
    """The cost of adding these sums to others, counted in levels."""
    return len(sums.totals) + sums.n_pairs / 4


def _repays(work: float, larger: LevelSums) -> bool:
    """Whether so much work is worth a copy of the larger sums."""
    return 4 * work + 4096 >= len(larger.totals)


def _stacked(parts: Iterable[LevelSums]) -> list[LevelSums]:
    """The same sums in few parts, largest first."""
    stack: list[LevelSums] = []
    for part in sorted((part for part in parts if len(part.totals)), key=_work, reverse=True):
        while stack and _repays(_work(part), stack[-1]):
            part = stack.pop() + part
        stack.append(part)
    refuse_past_limits(sum(len(part.totals) for part in stack), sum(part.nbytes for part in stack))
    return stack


@dataclass(frozen=True, eq=False)
class EffectSums(State):
    """A state, with its levels' sums in parts of falling size. A small batch or shard joins a small part, so that
    it costs no copy of all the levels."""

    effects: tuple[tuple[Name, ...], ...]
    _parts: list[LevelSums]

    @staticmethod
    def blank(effects: tuple[tuple[Name, ...], ...]) -> EffectSums:
        return EffectSums((), State.empty().matrix, effects, [])

    def _having(self, state: State, parts: Iterable[LevelSums]) -> Self:
        return type(self)(state.names, state.matrix, self.effects, _stacked(parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    @property
    def sums(self) -> LevelSums:
        """All the parts as one, which then takes their place."""
        parts = self._parts or [LevelSums.blank(self.effects)]
        total = reduce(lambda smaller, larger: larger + smaller, reversed(parts)).settled(self.names)
        vars(self)["_parts"] = [total]
        return total

    def within(self, method: Method) -> Anchored[Absorbed]:
        """The demeaned state. It is cached for as long as the target and the kind of weights are the same."""
        asked, (known, state) = (method.target, method.frequency), vars(self).get("_within", (None, None))
        if asked != known:
            sums = self.sums
            for levels in sums.levels:
                levels.refuse_twins()
            state = demean(self.plain, sums, method)
            refuse_lost_digits(self.plain, state, method.target)
            vars(self)["_within"] = asked, state
        return state

    def with_rows(self, batch: Batch, keys: dict[Name, KeyColumn]) -> tuple[Self, Ledger]:
        """The statistic with a batch's rows too, and the count of those that were dropped."""
        state, dropped = state_of(batch)
        if not state.weight:
            return self, dropped
        counted = None if state.count == batch.length else np.flatnonzero(~batch.idle_rows())
        parts = self._parts  # read once, since another thread's `sums` may replace them
        suitable = (part for part in parts if part.names == batch.names and _repays(state.count, part))
        start = next(suitable, None) or LevelSums.blank(self.effects)
        parts = [*(part for part in parts if part is not start), start.with_rows(batch, keys, counted)]
        return self._having(self.plain + state, parts), dropped

    def __add__(self, other: Self) -> Self:  # type: ignore[override]
        if not self.weight or not other.weight:
            return other if other.weight else self
        return self._having(self.plain + other.plain, self._parts + other._parts)

    def export(self) -> Saved:
        return super().export() | self.sums.export()

    def restore(self, saved: Saved) -> Self:
        state = self.plain.restore(saved)
        return self._having(state, [LevelSums.restore(saved, self.effects, state)])
