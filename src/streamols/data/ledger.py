"""What is known of some rows besides their numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import StateError
from .categories import Orders, joined_orders
from .times import AWARE, NAIVE, TIME, Zone, common_zone
from .values import Name, Saved


def _added(ours: Mapping[Name, int], theirs: Mapping[Name, int]) -> dict[Name, int]:
    total = {**ours, **{name: ours.get(name, 0) + count for name, count in theirs.items()}}
    return {name: count for name, count in total.items() if count > 0}


@dataclass(frozen=True)
class Ledger:
    """An immutable value; `+` gives the ledger of both sets of rows."""

    n_missing: int = 0  # rows dropped for a missing value
    missing: Mapping[Name, int] = field(default_factory=dict, hash=False)  # their cells, by column
    n_late: int = 0  # rows that came too late for their window or half-life
    n_stray: int = 0  # rows set aside for a time far ahead of their neighbours'
    filled: frozenset[Name] = frozenset()  # features that some rows lacked, and that are 0 there
    order: tuple[Name, ...] = ()  # of the features, as tables had them
    orders: Orders = field(default_factory=dict, hash=False)  # of the levels of ordered categories
    target: Name = None  # the name that y came with
    zone: Zone = None
    n_outliers: int = 0  # rows set aside for their values
    invalid: Mapping[Name, int] = field(default_factory=dict, hash=False)  # unlearnable rows, by column

    @staticmethod
    def counted(labels: Sequence[Name], missing: np.ndarray) -> Ledger:
        """From a batch's labels and the counts that its kernels kept."""
        if not missing[0]:
            return NO_ENTRIES
        cells = zip(labels, missing[1:].tolist(), strict=True)
        return Ledger(int(missing[0]), {label: count for label, count in cells if count})

    @staticmethod
    def of_row(absent: Iterable[Name]) -> Ledger:
        return Ledger(1, dict.fromkeys(absent, 1))

    @property
    def n_invalid(self) -> int:
        return sum(self.invalid.values())

    @property
    def n_dropped(self) -> int:
        return self.n_missing + self.n_late + self.n_stray + self.n_outliers + self.n_invalid

    @property
    def dropped(self) -> dict[Name, int]:
        """The cells at fault, by column."""
        return _added(_added(self.missing, self.invalid), {TIME: self.n_late + self.n_stray})

    def without_counts(self) -> Ledger:
        return replace(self, n_missing=0, missing={}, n_late=0, n_stray=0, n_outliers=0, invalid={})

    def __add__(self, other: Ledger) -> Ledger:
        """Returns this very ledger if the other adds nothing to it."""
        if other is NO_ENTRIES or ((other is self or other == self) and not other.n_dropped):
            return self
        if self is NO_ENTRIES:
            return other
        total = Ledger(
            self.n_missing + other.n_missing,
            _added(self.missing, other.missing) if other.missing else self.missing,
            self.n_late + other.n_late,
            self.n_stray + other.n_stray,
            self.filled | other.filled if other.filled else self.filled,
            self.order if other.order in ((), self.order) else tuple(dict.fromkeys(self.order + other.order)),
            joined_orders(self.orders, other.orders) if other.orders else self.orders,
            other.target if self.target is None else self.target,
            common_zone(self.zone, other.zone),
            self.n_outliers + other.n_outliers,
            _added(self.invalid, other.invalid) if other.invalid else self.invalid,
        )
        return total if other.n_missing or total != self else self

    def export(self) -> Saved:
        saved: Saved = vars(self) | {"filled": sorted(self.filled, key=repr)}
        saved |= {name: list(saved[name].items()) for name in ("missing", "orders", "invalid")}
        return {name: cell for name, cell in saved.items() if cell or name not in ("n_outliers", "invalid")}

    @staticmethod
    def restore(saved: Saved) -> Ledger:
        hash((saved["target"], *saved["order"]))
        if saved["zone"] not in (None, NAIVE, AWARE):
            raise StateError("the state's time zone is not valid")
        return Ledger(
            int(saved["n_missing"]),
            {name: int(count) for name, count in saved["missing"]},
            int(saved["n_late"]),
            int(saved["n_stray"]),
            frozenset(saved["filled"]),
            tuple(saved["order"]),
            {str(label): tuple(dict.fromkeys(levels)) for label, levels in saved["orders"]},
            saved["target"],
            saved["zone"],
            int(saved.get("n_outliers", 0)),
            {name: int(count) for name, count in saved.get("invalid", ())},
        )


NO_ENTRIES = Ledger()
