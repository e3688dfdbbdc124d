"""What every model is: fixed settings and a store, which can be counted, copied, merged and saved."""

from __future__ import annotations

import copy
import importlib
import inspect
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import ClassVar, Self, TypeVar, cast

import numpy as np
from river import base

from ..data.formulas.formula import Formula
from ..data.keys import Key, factorize_keys
from ..data.ledger import Ledger
from ..data.tables import Table
from ..data.values import Cell, Data, Name, Saved
from ..effects.effect_sums import EffectSums
from ..errors import DataError, MergeError, StateError, StreamolsError
from ..store import provenance, storage
from ..store.buffers import Buffer
from ..store.objects import LoneTable
from ..store.spec import Spec
from ..store.table import DROPPED, Snapshot
from . import migration
from .drift import ResidualDrift
from .store import Store
from .unlearning import check_subtractable, subtract

Kind = TypeVar("Kind", bound="Model")
KINDS = ("Moments", "OLS", "RollingOLS", "DecayingOLS", "Grouped")
_IN_STATE = {"notes", "_store", "_template"}  # the attributes that `to_bytes` covers


def fixed(name: str, read: Callable[[Cell], Cell]) -> Cell:
    """A setting of a model, as an attribute that cannot be assigned to."""

    def refuse(model: Model, value: object) -> None:
        if hasattr(model, "_store"):  # a subclass may note its arguments before it passes them on
            advice = f"use clone({{{name!r}: ...}}), or for l2 mutate"
            raise AttributeError(f"{name} is fixed when the model is made; {advice}")

    return property(read, refuse)


def key_names(model: Model) -> Sequence[Name]:
    return model._store.by


def known_levels(model: Model) -> dict[Name, list[Key]]:
    """The keys that each column of the fixed effects, or of a category, has had."""
    with model._store.lock:
        table = model._store.table
        levels = cast(EffectSums, table.pooled()).sums.levels if model.spec.effects else ()
        cells: Data = table.schema.design.levels(table.held_columns())
    keys = {name: part.keys() for each in levels for name, part in zip(each.columns, each.parts, strict=True)}
    for factor in Formula(model.spec.terms, sided=False).factors if cells and model.spec.terms else ():
        if factor.direct:
            found = [cell[labels.index(factor.label)] for _, labels, cell in cells if factor.label in labels]
            keys.setdefault(factor.columns[0], found)
    return keys


def with_store(model: Kind, store: Store) -> Kind:
    """A model of the same kind that has another store, and that store's settings."""
    twin = type(model).__new__(type(model))
    vars(twin).update(vars(model), _store=store, notes={})
    return twin


def ledger_of(model: Model) -> Ledger:
    return model._store.ledger()


def note_dropped(model: Model, rows: Table, cells: dict[Name, int]) -> None:
    """Count rows that were dropped before they came to the model, and their missing `cells` by column."""
    with (store := model._store).lock, Snapshot(store.table) as table:
        table.note(Ledger(rows.length, cells))
        if store.by:
            codes, keys = factorize_keys(rows, store.by, drop=True)
            counts = {key: n for key, n in zip(keys, np.bincount(codes), strict=True) if key is not None}
            entered = table.enter(list(counts), store.key_label)
            table[DROPPED][entered] += np.fromiter(counts.values(), np.int64)


class Model(base.Base):
    """Each argument of a model's constructor is an attribute, as river expects."""

    _kind: ClassVar[str]  # the public class that this is, or that it derives from
    _defaults: ClassVar[Saved]  # of that class's settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__name__ in KINDS and cls.__module__.startswith("streamols."):
            cls._kind = cls.__name__
            cls._defaults = {name: given.default for name, given in inspect.signature(cls).parameters.items()}
            for name in cls._defaults.keys() - vars(cls).keys():
                setattr(cls, name, fixed(name, attrgetter(f"_store.spec.{name}")))

    def __init__(self, store: Store) -> None:
        self._store = store
        self.notes: Saved = {}
        """Anything that JSON can hold, saved in the same atomic write. A sum keeps its left model's."""

    def _settings(self) -> Saved:
        return {name: getattr(self, name) for name in self._defaults}

    @property
    def spec(self) -> Spec:
        """The settings, checked and frozen."""
        return self._store.spec

    @property
    def nobs(self) -> float:
        """The rows that count, or with frequency weights their total. Under decay, each counts as its decay."""
        with self._store.lock:
            state = self._store.table.total(()) if self._store.by else self._store.state(0)
        return state.nobs(self.spec.method.frequency)

    @property
    def n_dropped(self) -> int:
        """The rows that were skipped: for a missing value, as too late, for a stray time, or as outliers."""
        return self._store.ledger().n_dropped

    @property
    def dropped(self) -> dict[Name, int]:
        """The cells at fault in those rows, by column."""
        return self._store.ledger().dropped

    @property
    def feature_names(self) -> list[Name]:
        """The features learned or declared, in the order in which they are fitted."""
        with self._store.lock:
            return list(self._store.table.schema.design.fitted(self._store.table.held_columns()).values())

    @property
    def is_blank(self) -> bool:
        """Whether the model has seen no row at all."""
        store = self._store
        with store.lock:
            return not (store.compact().count if store.by else store.table.has_rows) and not self.n_dropped

    def check_mergeable(self) -> None:
        """Raise `MergeError`, with the reason, if a model with these settings cannot be learned in shards."""
        self.spec.check_mergeable()

    def differences(self, other: Model) -> Iterator[str]:
        """The ways in which another model's kind or settings keep it from being added to this one."""
        if self._kind != other._kind:
            yield f"kind: {self._kind} with {other._kind}"
            return
        for name, ours in self._settings().items():
            theirs = getattr(other, name)
            if isinstance(ours, Model):
                yield from ours.differences(theirs)
            elif name == "features" and ours and theirs and set(ours) == set(theirs):
                continue  # columns are matched by name, and the left model's order holds
            elif ours != theirs:
                yield f"{name}: {ours!r} and {theirs!r}"

    def _copy(self) -> Self:
        """The rows and the notes, as of one moment."""
        with self._store.lock:
            twin = with_store(self, self._store.copy())
            twin.notes = copy.deepcopy(self.notes) if self.notes else {}
        return twin

    def _copy_of(self, other: Self, verb: str) -> Self:
        if other.spec != self.spec or type(other) is not type(self) or other._store.by != self._store.by:
            for difference in self.differences(other):
                raise MergeError(f"cannot {verb} models that differ in {difference}")
        return other._copy()

    def __iadd__(self, other: Self) -> Self:
        if not isinstance(other, Model):
            return NotImplemented
        if type(other) is type(self) and not other.notes and self._store.add_sums(other._store):
            return self
        other = self._copy_of(other, "merge")
        with self._store.lock:
            gained = provenance.joined(self.notes, other.notes) if provenance.is_tracked(other.notes) else {}
            self._store.merge(other._store)
            self.notes.update(gained)
        return self

    def __add__(self, other: Self) -> Self:
        return self._copy().__iadd__(other) if isinstance(other, Model) else NotImplemented

    def __isub__(self, other: Self) -> Self:
        """Take back the rows of a model that was added to this one, or that learned some of its rows."""
        if not isinstance(other, Model):
            return NotImplemented
        other = self._copy_of(other, "subtract")
        with self._store.lock:
            changed = provenance.without(self.notes, other.notes)
            subtract(self._store, other._store)
            self.notes.update(changed)
        return self

    def __sub__(self, other: Self) -> Self:
        return self._copy().__isub__(other) if isinstance(other, Model) else NotImplemented

    @contextmanager
    def _taking_back(self) -> Iterator[Self]:
        """A blank model, whose rows are then taken from this one."""
        check_subtractable(self.spec)
        yield (part := with_store(self, Store(self.spec, self._store.by)))
        subtract(self._store, part._store)

    def __radd__(self, other: int) -> Self:
        """`sum` starts from 0."""
        return self._copy() if isinstance(other, int) and other == 0 else NotImplemented

    def clone(self, new_params: Saved | None = None, include_attributes: bool = False) -> Self:
        """A model with the same settings, but for `new_params`, that has learned nothing unless asked.

        The settings of a `Grouped`'s model change as in `clone({"model": {"l2": 1.0}})`.
        """
        settings, changes, kind = self._settings(), dict(new_params or {}), type(self)
        if isinstance(inner := changes.get("model"), dict) and "model" in settings:
            changes["model"] = settings["model"].clone(inner)
        # river's own way costs far more, but knows a subclass's arguments and its (class, settings) pairs.
        is_plain = kind.__module__.startswith("streamols.") and not isinstance(inner, tuple)
        clone = kind(**settings | changes) if is_plain else super().clone(changes)
        if include_attributes:
            with self._store.lock:
                clone.notes = copy.deepcopy(self.notes)
                if not changes:
                    clone._store = self._store.copy()
                elif not self.is_blank:
                    self._check_rows_suit(clone)
                    clone._store = self._store.copy(clone.spec)
        return clone

    def _check_rows_suit(self, clone: Self) -> None:
        """Refuse settings that ask for something of the learned rows which was not kept."""
        ours, theirs, schema = self.spec, clone.spec, self._store.table.schema
        kept = {
            "by": self._store.by == clone._store.by,
            "terms": ours.terms == theirs.terms or not self.nobs,
            "fit_intercept": ours.fit_intercept == theirs.fit_intercept or not schema.has_levels,
            "fourth_moments": ours.fourth_moments == theirs.fourth_moments,
            "lags": ours.lags == theirs.lags,
            "window": bool(ours.window) == bool(theirs.window),
            "half_life": ours.window or bool(ours.half_life) == bool(theirs.half_life),
            "unit of window or half_life": ours.unit == theirs.unit,
        }
        for name in (name for name, is_kept in kept.items() if not is_kept):
            raise StreamolsError(f"the rows that were learned do not carry over to another {name}")
        if self.nobs and theirs.features != ours.features:
            for feature in (name for name in theirs.features or () if name not in schema.always_present):
                raise DataError("rows that were learned lack it, so it is missing there", feature)

    def adopt(self, learn: Callable[[], Self], replacing: bool = False) -> None:
        """Take the settings, the new notes and the rows of the model that `learn` makes, as `fit` does.

        Its rows are added to all that this model has by then. With `replacing`, it holds this model's rows
        already, so other threads wait until it is done. After an error nothing has been taken.
        """
        store = self._store
        with store.lock if replacing else nullcontext():
            # Reading the rows also closes the buffer, to which `learn_one` appends without the lock.
            notes, rows = copy.deepcopy(self.notes), storage.encode(store.export()) if replacing else None
            taught = learn()
            with store.lock:
                if replacing and rows != storage.encode(store.export()):
                    problem = "the source itself taught the model during the fit, so its rows have no order"
                    raise MergeError(problem)
                news = {name: note for name, note in taught.notes.items() if note != notes.get(name)}
                total = taught._store
                if not (replacing or self.is_blank):
                    self._check_settled_alike(taught)
                    (total := store.copy(taught.spec)).merge(taught._store)
                store.become(total)
                self.notes |= news

    def _check_settled_alike(self, taught: Self) -> None:
        """A fit may have settled features that this model left open."""
        ours, theirs = self.spec.design, taught.spec.design
        is_settled = self.nobs and type(ours) is not type(theirs)
        if is_settled and not (theirs.direct and set(self.feature_names) == set(taught.feature_names)):
            raise MergeError(
                f"during the fit the model learned rows of {self.feature_names}, "
                f"which cannot join the source's rows of {taught.feature_names}"
            )

    def to_bytes(self) -> bytes:
        """The model as `streamols.from_bytes` reads it: the contents of a state file."""
        with self._store.lock:
            content = description_of(self) | {"notes": _as_json(self.notes), "learned": self._store.export()}
        return storage.encode(content)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `streamols.load` reads. A failure leaves the old file whole."""
        storage.write(path, self.to_bytes())

    def __getstate__(self) -> tuple[bytes, Saved]:
        # Attributes that a subclass or a caller added are theirs to pickle.
        return self.to_bytes(), {name: value for name, value in vars(self).items() if name not in _IN_STATE}

    def __setstate__(self, state: tuple[bytes, Saved]) -> None:
        _open(*storage.unpack(state[0]), self)
        vars(self).update(state[1])


def _as_json(notes: Saved) -> str:
    try:
        return json.dumps(notes) if notes != {} else "{}"
    except (TypeError, ValueError) as error:
        raise StateError(f"the model's notes cannot be saved as JSON: {error}") from error


def description_of(model: Model) -> Saved:
    """The kind and the settings other than defaults, from which `described` makes a blank model."""
    defaults = model._defaults.items()
    settings = {name: value for name, default in defaults if (value := getattr(model, name)) != default}
    if isinstance(inner := settings.get("model"), Model):
        settings["model"] = description_of(inner)
    if drift := settings.get("drift"):
        settings["drift"] = [float(drift.false_alarm_every), float(drift.shift)]
    if settings.get("prior") is not None:
        settings["prior"] = list(settings["prior"].items())
    return {"kind": model._kind, "settings": settings}


def described(description: Saved, into: Model | None = None) -> Model:
    if description["kind"] not in KINDS:
        raise StateError(f"the state holds an unknown kind of model, {description['kind']!r}")
    kind = getattr(importlib.import_module("streamols"), description["kind"])
    settings = dict(description["settings"])
    if "model" in settings:
        settings["model"] = described(settings["model"])
    if "drift" in settings:
        settings["drift"] = ResidualDrift(*settings["drift"])
    if settings.get("prior") is not None:
        settings["prior"] = dict(settings["prior"])
    model: Model = kind.__new__(kind) if into is None else into
    kind.__init__(model, **settings)
    return model


@contextmanager
def refusing_damage(but: type[StreamolsError] = StateError) -> Iterator[None]:
    """Whatever goes wrong in opening a state is the state's fault."""
    try:
        yield
    except (StateError, but):
        raise
    except StreamolsError as error:
        raise StateError(f"the state is not valid: {error}") from error
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise StateError(f"the state's contents are malformed ({error!r:.200})") from error


def _open(manifest: bytes, arrays: dict[str, np.ndarray], into: Model | None = None) -> Model:
    version, content = storage.decode(manifest, arrays)
    with refusing_damage():
        model = described(content, into)
        model.notes = dict(json.loads(content["notes"]))
        migration.update_notes(model.notes, migration.restore(model._store, content["learned"], version))
    return model


_plain_models: dict[bytes, Model] = {}  # the last that was opened, by its manifest


def from_bytes(data: bytes) -> Cell:
    """The model that `to_bytes` wrote. Nothing in the data is ever run."""
    manifest, arrays = storage.unpack(data)
    # The shards of one job differ only in their numbers, and reading a manifest takes longer than the rest.
    if arrays.keys() == {"0"} and (like := _plain_models.get(manifest)):
        table, state = LoneTable(like._store.table.schema), like._store.state(0)
        with refusing_damage():
            table.buffer = Buffer(state.restore({"names": state.names, "cells": arrays["0"]}), table.schema)
        table.has_rows = table.buffer.statistic.weight > 0
        return with_store(like, Store(like.spec, (), table))
    is_one_array, model = len(arrays) == 1, _open(manifest, arrays)
    if is_one_array and model.spec.is_plain_sum and not (model.notes or model._store.by):
        _plain_models.clear()
        _plain_models[manifest] = model._copy()
    return model


def load(path: str | os.PathLike[str]) -> Cell:
    """The model that `save` wrote. Nothing in the file is ever run."""
    try:
        return from_bytes(storage.read(path))
    except StateError as error:
        raise StateError(f"{os.fspath(path)}: {error}") from error
