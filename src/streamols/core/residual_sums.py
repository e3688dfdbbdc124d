"""A state with further sums beside it, from which its residuals can be judged.

The sums are those of anchored columns: each column's residual on the ones and the columns before it, in a fit to
the data or to something near it. About a point alone, the fourth power of a tight fit's residual would cancel all
31 digits; about these planes there is nothing to cancel. Other features or another target change only the anchor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from ..compiler.grids import new_matrices
from ..data.batch import Batch
from ..data.ledger import Ledger
from ..data.values import Name, Saved
from ..errors import StateError, StreamolsError
from .algebra import ExactMatrix
from .solve import Method, Solution, inverted
from .state import State, state_of

_ANCHORING = Method(strict=False)
_DRIFT = 1.25  # an anchor is kept while its residuals' sums of squares are within this of the least


class Part(Protocol):
    """Something that a covariance or a test needs besides the state."""

    remedy: ClassVar[str]  # what it is and how to get it, for an error


class Sums(Part, Protocol):
    """A part that is learned in the one pass. Its methods are those of a `Statistic`."""

    def of(self, batch: Batch, anchor: ExactMatrix) -> Self: ...

    def rebased(self, mixing: ExactMatrix) -> Self:
        """The sums of new columns, each made from the old ones by a row of `mixing`."""

    def __add__(self, other: Self) -> Self: ...

    def export(self) -> Saved: ...

    def restore(self, saved: Saved, size: int) -> Self: ...


Kind = TypeVar("Kind", bound=Part)


@dataclass(frozen=True, eq=False)
class Anchored(State, Generic[Kind]):
    anchor: ExactMatrix  # row i makes the state's column i from the anchored columns
    parts: tuple[Kind, ...]

    def _upon(self, state: State, anchor: ExactMatrix, parts: Iterable[Kind]) -> Self:
        return replace(self, names=state.names, matrix=state.matrix, anchor=anchor, parts=tuple(parts))

    def select(self, names: tuple[Name, ...], columns: Sequence[int] | None = None) -> Self:
        if columns is None and names == self.names:
            return self
        rows = self.columns(names).tolist() if columns is None else [0, *columns]
        anchor = ExactMatrix.stacked(self.anchor, ExactMatrix.of(np.zeros((1, self.anchor.shape[1]))))[rows]
        return self._upon(self.plain.select(names, columns), anchor, self.parts)

    def combined(self, names: tuple[Name, ...], mixing: ExactMatrix) -> Self:
        anchor = ExactMatrix.stacked(self.anchor[:1], mixing @ self.anchor)
        return self._upon(self.plain.combined(names, mixing), anchor, self.parts)


def has_part(solution: Solution, kind: type[Part]) -> bool:
    return any(isinstance(part, kind) for part in getattr(solution.state, "parts", ()))


def part_of(solution: Solution, kind: type[Kind], what: str) -> tuple[Kind, ExactMatrix]:
    """The part of a solution's state that something needs, and the anchor."""
    for part in getattr(solution.state, "parts", ()):
        if isinstance(part, kind):
            return part, anchor_of(solution)
    raise StreamolsError(f"{what} needs {kind.remedy}")


def _inverse(anchor: ExactMatrix) -> ExactMatrix:
    size = len(anchor)
    factor = new_matrices(size)
    factor[:size, :, :size] = anchor.T.cells
    return inverted(factor)


def _is_invertible(anchor: ExactMatrix) -> bool:
    """Whether it is still the unit lower triangle that it was made as."""
    return np.array_equal(np.triu(anchor.rounded()), np.eye(len(anchor)))


def anchored(state: State) -> tuple[Anchored[Any], ExactMatrix]:
    """The state with an anchor, and the matrix that makes each anchored column from those that were learned."""
    if isinstance(state, ResidualSums):
        state = state if _is_invertible(state.anchor) else state.restore(state.export())
        return Anchored(state.names, state.matrix, state.anchor, state.parts), _inverse(state.anchor)
    if isinstance(state, Anchored):
        return state, ExactMatrix.of(np.eye(state.anchor.shape[1]))
    return Anchored(state.names, state.matrix, identity := ExactMatrix.of(np.eye(state.size)), ()), identity


def anchor_of(solution: Solution) -> ExactMatrix:
    assert isinstance(solution.state, Anchored)
    return solution.state.anchor


def _anchor_for(state: State, candidates: Iterable[ExactMatrix]) -> ExactMatrix:
    """The first candidate that is near the state's fit, or else that fit. Moving sums is slow."""
    fit = Solution(state, _ANCHORING)
    least = np.append(fit.pivots, fit.rss)
    allowed = _DRIFT * least + 1e-30 * np.append(0.0, state.squares(centred=False))
    for anchor in filter(_is_invertible, candidates):
        with np.errstate(over="ignore", invalid="ignore"):
            if ((_inverse(anchor) @ fit.loadings).rounded() ** 2 @ least <= allowed).all():
                return anchor
    return fit.loadings


class ResidualSums(Anchored[Sums]):
    """The `Statistic` of a model that keeps fourth moments, lags or both."""

    @classmethod
    def blank(cls, parts: Sequence[Sums]) -> Self:
        return cls((), State.empty().matrix, ExactMatrix.of(np.eye(2)), tuple(parts))

    def without(self, kind: type[Sums]) -> Self:
        return self._upon(self, self.anchor, [part for part in self.parts if type(part) is not kind])

    def of(self, batch: Batch) -> tuple[Self, Ledger]:
        """The statistic of a batch, with the anchor that its sum with this one will have."""
        state, ledger = state_of(batch)
        if not state.weight:  # a sum ignores a side that has no rows, and so its parts
            return self.blank(self.parts), ledger
        goes_on = state.names == self.names and self.weight
        anchor = _anchor_for(self.plain + state, [self.anchor]) if goes_on else _anchor_for(state, [])
        return self._upon(state, anchor, (part.of(batch, anchor) for part in self.parts)), ledger

    def _parts_at(self, anchor: ExactMatrix) -> Sequence[Sums]:
        if anchor is self.anchor:
            return self.parts
        mixing = _inverse(anchor) @ self.anchor
        return [part.rebased(mixing) for part in self.parts]

    def __add__(self, other: Self) -> Self:  # type: ignore[override]
        if not self.weight or not other.weight:
            return other if other.weight else self
        total = self.plain + other.plain
        sides = [side.select(total.names) for side in (self, other)]
        anchor = _anchor_for(total, [side.anchor for side in sorted(sides, key=lambda side: -side.weight)])
        ours, theirs = (side._parts_at(anchor) for side in sides)
        return self._upon(total, anchor, (a + b for a, b in zip(ours, theirs, strict=True)))

    def export(self) -> Saved:
        anchor = self.anchor if _is_invertible(self.anchor) else _anchor_for(self.plain, [])
        saved = super().export() | {"anchor": anchor.cells}
        for part in self._parts_at(anchor):
            saved |= part.export()
        return saved

    def restore(self, saved: Saved) -> Self:
        state = self.plain.restore(saved)
        anchor = saved_pairs(saved["anchor"], [state.size], state.size, "anchors")
        return self._upon(state, anchor, (part.restore(saved, state.size) for part in self.parts))


def saved_pairs(cells: np.ndarray, rows: Iterable[int], columns: int, what: str) -> ExactMatrix:
    if cells.shape not in [(count, 2, columns) for count in rows]:
        raise StateError(f"the state's {what} do not match its names")
    return ExactMatrix(np.array(cells, np.float64))
