"""A model's front door: its settings applied to rows and batches."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import DataError, StreamolsError
from .batch import Batch, constant
from .design import Declared, Design
from .rows import Layout, Packer, never, quick_packer
from .tables import Table, target_source
from .values import PLAIN_NUMBERS, Name, checked, checked_weight, missing_value

INTERCEPT = "Intercept"


def one_of(setting: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise StreamolsError(f"{setting} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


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
        if not isinstance(max_features, int) or max_features < 1:
            raise StreamolsError(f"max_features must be a positive integer, not {max_features!r}")
        self.drop = one_of("missing", missing, "raise", "drop") == "drop"
        self.target, self.intercept = "y" if target is None else target, intercept
        self.max_features, self.declared = max_features, features is not None
        self.design = Design() if features is None else Declared(tuple(features), self.drop)
        if features is not None:
            self.admit(features)

    def admit(self, names: Collection[Name]) -> None:
        """Refuse a set of features that the model may not hold."""
        if len(names) > self.max_features:
            raise StreamolsError(
                f"{len(names):,} features, the last of them {list(names)[-1]!r}, are more than the limit of "
                f"{self.max_features:,}. Is an ID column used as a category? If not, raise max_features"
            )
        if self.intercept and INTERCEPT in names:
            raise DataError(
                "this is the model's own name for its constant; rename or leave out the column", INTERCEPT
            )

    def batch(self, X: Any, y: Any, w: Any = None) -> Batch:
        """The batch to learn. X may be a `Table` already."""
        table = X if isinstance(X, Table) else Table(X)
        if self.design.direct and not self.declared:
            self.admit(table.names)
        names, sources = self.design.columns(table)
        self.admit(names)
        sources.append(target_source(y, self.target, table.length))
        if w is not None:
            lone = isinstance(w, PLAIN_NUMBERS) or getattr(w, "ndim", 1) == 0
            sources.append(constant(checked_weight(w)) if lone else target_source(w, "w", table.length))
        return Batch(names, sources, table.length, self.target, w is not None, self.drop)

    def query_batch(self, table: Table, known: Collection[Name]) -> Batch:
        """The batch to predict for, of features alone."""
        return Batch(*self.design.columns(table, known), table.length, drop=self.drop)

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

    def query(self, x: Any, known: Collection[Name]) -> dict[Name, float] | None:
        """A row to predict for, or None if it lacks a value and may."""
        values, absent = self._values(x, known)
        if absent and not self.drop:
            raise missing_value(absent[0])
        return None if absent else values

    def packer(self, layout: Layout, x: Mapping[Name, Any], y: Any = 0.0) -> Packer:
        """The quick way to pack rows like this one, which passed the full check."""
        # numpy's nanosecond times pass for numbers in C, where they would not be turned into seconds.
        if not self.design.direct or not layout.names:
            return never
        kinds = {type(y), *map(type, map(x.get, layout.names))}
        return never if kinds & {np.datetime64, np.timedelta64} else quick_packer(layout.names, self.declared)
