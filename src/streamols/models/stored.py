"""What every public object shares: fixed settings, saving and loading, and the operators that merge."""

from __future__ import annotations

import copy
import importlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, Self

from river import base

from .. import coverage, storage
from ..errors import MergeError, StateError, StreamolsError
from ..inputs.intake import Intake
from ..inputs.values import Name
from ..states.state import Gaps, State
from ..threads import Guarded

KINDS = ("Moments", "OLS", "RollingOLS", "DecayingOLS", "Grouped")


@cache
def _setting_names(kind: type) -> tuple[str, ...]:
    return tuple(inspect.signature(kind).parameters)


def _as_json(notes: dict[str, Any]) -> str:
    try:
        return json.dumps(notes)
    except (TypeError, ValueError) as error:
        raise StateError(f"the model's notes cannot be saved as JSON: {error}") from error


def kind_named(name: str) -> Any:
    if name not in KINDS:
        raise StateError(f"the state holds an unknown kind of model, {name!r}")
    return getattr(importlib.import_module("streamols"), name)


class Stored(Guarded, base.Base):
    """A subclass gives `_export` and `_restore` for what it has learned, and `_absorb` to merge."""

    weighting: str
    _intake: Intake

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[str, Any] = {}
        """Anything that JSON can hold, saved in the same atomic write. A sum keeps its left model's."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and name in self.__dict__ and name in _setting_names(self._kind()):
            raise AttributeError(f"{name} is fixed when the model is made; use clone({{{name!r}: ...}})")
        super().__setattr__(name, value)

    @classmethod
    @cache
    def _kind(cls) -> Any:
        """The public class that this is, or that it derives from."""
        return next(k for k in cls.__mro__ if k.__name__ in KINDS and k.__module__.startswith("streamols."))

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _setting_names(self._kind())}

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

    def _export(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def _absorb(self, other: Self) -> None:
        """Add what a model with the same settings has learned."""
        raise NotImplementedError

    def _description(self) -> dict[str, Any]:
        """The kind and the settings, from which `_described` makes a model that has learned nothing."""
        settings = self._settings()
        models = {name: value._description() for name, value in settings.items() if isinstance(value, Stored)}
        return {"kind": self._kind().__name__, "settings": settings | models}

    def to_bytes(self) -> bytes:
        """The model as `streamols.from_bytes` reads it: the contents of a state file."""
        with self._lock:
            content = self._description() | {"notes": _as_json(self.notes), "learned": self._export()}
        return storage.encode(content)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `streamols.load` reads. A failure leaves the old file whole."""
        storage.write(path, self.to_bytes())

    def __getstate__(self) -> tuple[bytes, dict[str, Any]]:
        # Attributes that a subclass or a caller added are theirs to pickle.
        ours = {*_setting_names(self._kind()), "notes"}
        return self.to_bytes(), {k: v for k, v in vars(self).items() if k not in ours and k[0] != "_"}

    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        _open(state[0], self)
        vars(self).update(state[1])

    def clone(self, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Self:
        """A model with the same settings, but for `new_params`, that has learned nothing unless asked."""
        clone = super().clone(new_params)
        if include_attributes:
            with self._lock:
                clone._restore(self._export())
                clone.notes = copy.deepcopy(self.notes)
        return clone

    def check_mergeable(self) -> None:
        """Raise `MergeError`, with the reason, if models with these settings cannot be added."""

    def differences(self, other: Stored) -> Iterator[str]:
        """The ways in which another model's kind or settings keep it from being added to this one."""
        if other._kind() is not self._kind():
            yield f"kind: {self._kind().__name__} with {other._kind().__name__}"
            return
        for name, ours in self._settings().items():
            theirs = getattr(other, name)
            if isinstance(ours, Stored):
                yield from ours.differences(theirs)
            elif name == "features" and ours and theirs and set(ours) == set(theirs):
                continue  # columns are matched by name, and the left model's order holds
            elif ours != theirs:
                yield f"{name}: {ours!r} and {theirs!r}"

    def __iadd__(self, other: Self) -> Self:
        if not isinstance(other, Stored):
            return NotImplemented
        if difference := next(self.differences(other), None):
            raise MergeError(f"cannot merge models that differ in {difference}")
        if coverage.NOTE not in other.notes:
            self._absorb(other)
            return self
        other = other.clone(include_attributes=True)  # its rows and its offsets, as of one moment
        with self._lock:
            offsets = coverage.noted_with(self.notes, coverage.recorded(other.notes))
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
        if not isinstance(other, Stored):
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


def _described(description: dict[str, Any], into: Stored | None = None) -> Any:
    kind = kind_named(description["kind"])
    settings = {k: _described(v) if isinstance(v, dict) else v for k, v in description["settings"].items()}
    model = kind.__new__(kind) if into is None else into
    kind.__init__(model, **settings)
    return model


def _open(data: bytes, into: Stored | None = None) -> Any:
    content = storage.decode(data)
    try:
        model = _described(content, into)
        model.notes = dict(json.loads(content["notes"]))
        model._restore(content["learned"])
    except StateError:
        raise
    except StreamolsError as error:
        raise StateError(f"the state is not valid: {error}") from error
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise StateError(f"the state's contents are malformed ({error!r:.200})") from error
    return model


def from_bytes(data: bytes) -> Any:
    """The model that `to_bytes` wrote. Nothing in the data is ever run."""
    return _open(data)


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote. Nothing in the file is ever run."""
    try:
        return from_bytes(storage.read(path))
    except StateError as error:
        raise StateError(f"{os.fspath(path)}: {error}") from error
