"""What every model counts, and the operators that merge."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Self

from .. import provenance, storage
from ..errors import MergeError
from ..inputs.intake import Intake
from ..inputs.values import Name
from ..states.state import Gaps, State
from .saving import Stored


class Learner(Stored):
    weighting: str
    _intake: Intake

    def _state(self) -> State:
        raise NotImplementedError

    def _gaps(self) -> Gaps:
        return self._state().gaps

    @property
    def nobs(self) -> float:
        """The rows that count, or with frequency weights their total. Under decay, each counts as its decay."""
        return self._state().nobs(self.weighting)

    @property
    def n_dropped(self) -> int:
        return self._gaps().n_dropped

    @property
    def dropped(self) -> dict[Name, int]:
        """Missing cells, by column."""
        return dict(self._gaps().dropped)

    @property
    def feature_names(self) -> list[Name]:
        """The features learned or declared, in the order in which they are fitted."""
        design = self._intake.design
        return list(design.fitted(design.held(self._state())).values())

    @property
    def is_blank(self) -> bool:
        """Whether the model has seen no row at all."""
        return not self._state().weight and not self.n_dropped

    def _absorb(self, other: Self) -> None:
        """Add what a model with the same settings has learned."""
        raise NotImplementedError

    def check_mergeable(self) -> None:
        """Raise `MergeError`, with the reason, if models with these settings cannot be added."""

    def differences(self, other: Learner) -> Iterator[str]:
        """The ways in which another model's kind or settings keep it from being added to this one."""
        if other._kind() is not self._kind():
            yield f"kind: {self._kind().__name__} with {other._kind().__name__}"
            return
        for name, ours in self._settings().items():
            theirs = getattr(other, name)
            if isinstance(ours, Learner):
                yield from ours.differences(theirs)
            elif name == "features" and ours and theirs and set(ours) == set(theirs):
                continue  # columns are matched by name, and the left model's order holds
            elif ours != theirs:
                yield f"{name}: {ours!r} and {theirs!r}"

    def __iadd__(self, other: Self) -> Self:
        if not isinstance(other, Learner):
            return NotImplemented
        if difference := next(self.differences(other), None):
            raise MergeError(f"cannot merge models that differ in {difference}")
        if not provenance.is_tracked(other.notes):
            self._absorb(other)
            return self
        other = other.clone(include_attributes=True)  # its rows and its offsets, as of one moment
        with self._lock:
            offsets = provenance.joined(self.notes, other.notes)
            self._absorb(other)
            self.notes |= offsets
        return self

    def adopt(self, learn: Callable[[], Self], replacing: bool = False) -> None:
        """Take the settings, the new notes and the rows of the model that `learn` makes, as `fit` does.

        Its rows are added to all that this model has by then. With `replacing`, it holds this model's rows
        already, so other threads wait until it is done. After an error nothing has been taken.
        """
        with self._lock if replacing else nullcontext():
            # Reading the rows also closes the buffer, to which `learn_one` appends without the lock.
            notes, rows = copy.deepcopy(self.notes), storage.encode(self._export()) if replacing else None
            taught = learn()
            with self._lock:
                if replacing and rows != storage.encode(self._export()):
                    raise MergeError(
                        "the source itself taught the model during the fit, so its rows have no order"
                    )
                news = {name: note for name, note in taught.notes.items() if note != notes.get(name)}
                if replacing or self.is_blank:
                    self._become(taught)
                elif any(self.differences(taught)):
                    self._become(self._added_to(taught))
                else:
                    self._absorb(taught)
                self.notes |= news

    def _added_to(self, taught: Self) -> Self:
        """Both models' rows under the other's settings, which may have settled what ours left open."""
        ours, theirs = self._intake.design, taught._intake.design
        is_settled = self.nobs and type(ours) is not type(theirs)
        if is_settled and not (theirs.direct and set(self.feature_names) == set(taught.feature_names)):
            raise MergeError(
                f"during the fit the model learned rows of {self.feature_names}, "
                f"which cannot join the source's rows of {taught.feature_names}"
            )
        total = taught._blank()
        total._restore(self._export())
        total._absorb(taught)
        return total

    def _become(self, other: Self) -> None:
        """In one step, for readers that take no lock. The lock and what a caller has attached stay."""
        insides = {name: value for name, value in vars(other).items() if name[0] == "_"}
        vars(self).update(insides | other._settings(), _lock=self._lock)

    def _blank(self) -> Self:
        """`clone()` without its inspection of signatures, which costs more than a merge."""
        return type(self)(**self._settings()) if type(self) is self._kind() else self.clone()

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, Learner):
            return NotImplemented
        total = self._blank()
        total += self
        total.notes = copy.deepcopy(self.notes)
        total += other
        return total

    def __radd__(self, other: int) -> Self:
        """`sum` starts from 0."""
        return (
            self.clone(include_attributes=True) if isinstance(other, int) and other == 0 else NotImplemented
        )
