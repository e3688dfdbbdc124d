"""What every public object shares: fixed settings, and saving and loading."""

from __future__ import annotations

import copy
import importlib
import inspect
import json
import os
from functools import cache
from typing import Any, Self

from river import base

from .. import storage
from ..errors import StateError, StreamolsError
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
    """A subclass gives `_export` and `_restore` for what it has learned."""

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

    def _export(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, saved: dict[str, Any]) -> None:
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
