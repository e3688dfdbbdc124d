"""A model's front door: its settings applied to rows and batches."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..errors import DataError, StreamolsError
from ..formulas.terms import Terms
from .batch import Batch, constant
from .design import Declared, Design
from .rows import Layout, Packer, never
from .tables import Table, target_source
from .values import PLAIN_NUMBERS, Name, checked, checked_weight, missing_value

INTERCEPT = "Intercept"
DEFAULT_MAX_FEATURES = 4096


def one_of(setting: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise StreamolsError(f"{setting} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


class Holder(Protocol):
    layout: Layout
    pack: Packer


class Intake:
    def __init__(
        self,
        features: Sequence[Name] | None,
        missing: str,
        max_features: int,
        terms: str | None = None,
        target: Name = None,
        intercept: bool = False,
    ) -> None:
        if not isinstance(max_features, int | np.integer) or max_features < 1:
            raise StreamolsError(f"max_features must be a positive integer, not {max_features!r}")
        if not isinstance(target, Hashable) or target == ():
            raise StreamolsError(f"target must be the name of y, not a {type(target).__name__}")
        self.drop = one_of("missing", missing, "raise", "drop") == "drop"
        self.target, self.intercept = "y" if target is None else target, intercept
        self.named_target = target
        self.max_features, self.declared = max_features, features is not None
        self._advice = "Is an ID column used as a category? If not, raise max_features"
        self.design = Design(self.drop) if features is None else Declared(tuple(features), self.drop)
        self._fixed = features or ()
        if terms is not None:
            if features is not None:
                raise StreamolsError("give features or terms, not both: the terms say which columns are used")
            self.design = Terms(terms, intercept, self.drop)
            self.intercept = self.design.intercept
        self.admit(self._fixed)

    def cap(self, limit: int, advice: str) -> None:
        """Lower the limit on features, with what to tell a user who passes it."""
        if limit < self.max_features:
            self.max_features, self._advice = limit, advice
            self.admit(self._fixed)

    def admit(self, names: Collection[Name]) -> None:
        """Refuse a set of features that the model may not hold."""
        if self.design.direct and self.named_target is not None and self.target in names:
            raise DataError("it is the target, so it cannot also be a feature", self.target)
        self.design.admit(names, self.max_features, self._advice)
        if len(names) > self.max_features:
            raise StreamolsError(
                f"{len(names):,} features, the last of them {list(names)[-1]!r}, are more than the limit of "
                f"{self.max_features:,}. {self._advice}"
            )
        if self.intercept and INTERCEPT in names:
            raise DataError(
                "this is the model's own name for its constant; rename or leave out the column", INTERCEPT
            )

    def batch(self, X: Any, y: Any, w: Any = None) -> Batch:
        """The batch to learn. X may be a `Table` already."""
        table = X if isinstance(X, Table) else Table(X)
        beside = [target_source(y, self.target, table.length)]
        if w is not None:
            lone = isinstance(w, PLAIN_NUMBERS) or getattr(w, "ndim", 1) == 0
            beside.append(constant(checked_weight(w)) if lone else target_source(w, "w", table.length))
        return self.design.batch(table, beside, self.target, self.admit)

    def query_batch(self, table: Table, known: Collection[Name]) -> Batch:
        """The batch to predict for, of features alone."""
        return self.design.query_batch(table, known)

    def _values(self, x: Any, known: Collection[Name] | None) -> tuple[dict[Name, float], list[Name]]:
        if not isinstance(x, Mapping):
            raise StreamolsError(f"a row must be a dict from names to values, not a {type(x).__name__}")
        values = self.design.row(x, known)
        total = sum(values.values())
        return values, [name for name, value in values.items() if value != value] if total != total else []

    def row(self, x: Any, y: Any, w: Any) -> tuple[dict[Name, float], float, float, list[Name]]:
        """A row checked in full: its columns, target and weight, and which of those are missing."""
        values, absent = self._values(x, None)
        y, w = checked(y, self.target), checked_weight(w)
        if math.isnan(y + w):
            absent += [label for label, value in ((self.target, y), ("w", w)) if math.isnan(value)]
        if absent and not self.drop:
            raise missing_value(absent[0])
        return values, y, w, absent

    def equip(self, holder: Holder, filled: frozenset[Name]) -> None:
        """Give whatever holds packed rows its quick way to pack them, if it has none."""
        if holder.pack is never:
            holder.pack = self.design.packer(holder.layout, filled)

    def query(self, x: Any, known: Collection[Name]) -> dict[Name, float] | None:
        """A row to predict for, or None if it lacks a value and may, or has a level that is not known."""
        values, absent = self._values(x, known)
        if absent and not self.drop:
            raise missing_value(absent[0])
        unseen = not self.design.direct and any(name not in known for name in values)
        return None if absent or unseen else values
