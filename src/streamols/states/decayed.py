"""The state of rows whose weights halve as they age."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StateError
from ..inputs.batch import NO_INTS, Batch, Piece
from ..inputs.ledger import Ledger
from ..inputs.times import FARTHEST
from ..inputs.values import Name, Saved
from ..kernels.algebra import Pairs
from ..kernels.blocks import scratch_block
from ..kernels.fading import NEVER, accumulate_fading, age_state
from .state import State


def _aged(state: State, halvings: float) -> State:
    matrix = new_matrices(state.size) if halvings else state.matrix
    if halvings:
        age_state(matrix, state.matrix, halvings)
    return State(state.names, matrix)


@dataclass(frozen=True, eq=False)
class Decayed(State):
    """With d the decay of a row as of `clock`, the state weighs it by w·d and counts it as d; `squared` has d²
    for both. The clock and the half-life are in nanoseconds if `timed`, and else in rows."""

    squared: State
    clock: int
    half_life: float
    timed: bool

    @staticmethod
    def blank(half_life: float, timed: bool) -> Decayed:
        empty = State.empty()
        return Decayed((), empty.matrix, empty, NEVER if timed else 0, half_life, timed)

    def holding(self, state: State, squared: State, clock: int) -> Self:
        return replace(self, names=state.names, matrix=state.matrix, squared=squared, clock=clock)

    def of(self, batch: Batch) -> tuple[Decayed, Ledger]:
        size = len(batch.names) + 2

        def learn(pieces: Iterator[Piece], missing: np.ndarray) -> Decayed:
            state, squared, work = (new_matrices(size) for _ in range(3))
            block, clock = scratch_block(size), np.array([NEVER if self.timed else 0])
            for piece in pieces:
                times = batch.times[piece.rows] if self.timed else NO_INTS
                rows = piece.table, piece.length, block, missing, times
                batch.vet(
                    piece, accumulate_fading(state, squared, work, *rows, self.half_life, clock), missing
                )
            return self.holding(State(batch.names, state), State(batch.names, squared), int(clock[0]))

        parts, ledger = batch.shared_out(learn, size * (1.5 + size / 15))
        return reduce(add, parts), ledger

    def __add__(self, other: Decayed) -> Decayed:  # type: ignore[override]
        """In time, both on the later clock. In rows, `other` comes after this one."""
        if not self.weight or not other.weight:
            return other if other.weight else self
        clock = max(self.clock, other.clock) if self.timed else self.clock + other.clock
        ours, theirs = (
            (clock - self.clock) / self.half_life,
            (clock - other.clock) / self.half_life * self.timed,
        )
        names = tuple(dict.fromkeys(self.names + other.names))
        state = _aged(self, ours).select(names) + _aged(other, theirs).select(names)
        squared = _aged(self.squared, 2 * ours).select(names) + _aged(other.squared, 2 * theirs).select(names)
        return self.holding(state, squared, clock)

    def select(self, names: tuple[Name, ...], columns: Sequence[int] | None = None) -> Self:
        if columns is None and names == self.names:
            return self
        return self.holding(
            self.plain.select(names, columns), self.squared.select(names, columns), self.clock
        )

    def combined(self, names: tuple[Name, ...], mixing: Pairs) -> Self:
        return self.holding(
            self.plain.combined(names, mixing), self.squared.combined(names, mixing), self.clock
        )

    def export(self) -> Saved:
        return super().export() | {"squared": self.squared.cells, "clock": self.clock}

    def restore(self, saved: Saved) -> Self:
        clock, plain = saved["clock"], self.plain
        if not isinstance(clock, int) or abs(clock) > FARTHEST:
            raise StateError("the state's clock is not valid")
        return self.holding(plain.restore(saved), plain.restore(saved | {"cells": saved["squared"]}), clock)
