"""What the two ways of keeping groups share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ...errors import StateError
from ...inputs.batch import Batch
from ...inputs.design import blank_without_baselines
from ...inputs.frames import named_columns
from ...inputs.intake import INTERCEPT
from ...inputs.rows import Layout
from ...inputs.tables import Table
from ...inputs.times import Times
from ...inputs.values import Name
from ...states.packed import Packed, pack
from ...states.state import NO_GAPS, Gaps
from ..decaying import DecayingOLS
from ..paths import PathModel
from .cells import sort_rows
from .keys import Keys

Undo = ExitStack  # each change first adds the callback that takes it back, whether or not it was made
_PACKED_CELLS = 2**25  # of a batch, copied at once: 256 MB. Smaller parts would each touch most groups again


class Store(ABC):
    """Groups are known by their codes. In a batch, row i belongs to the group `targets[codes[i]]`."""

    def __init__(self, template: PathModel) -> None:
        self.template, self.keys = template, Keys([])
        self.gaps = NO_GAPS  # of all the rows, with a key or not
        self.dropped: dict[int, int] = {}  # rows, by group

    @property
    def layout(self) -> Layout:
        return Layout(())

    @property
    def weight(self) -> float:
        return 0.0

    def layout_with(self, names: tuple[Name, ...], undo: Undo) -> Layout:
        """The layout for new rows of these features, noting any that those rows or earlier ones lack."""
        old = self.layout
        if self.weight:
            self.note_dropped(Gaps.between(old.names, names), {}, undo)
        return self.template._layout_with(old, names)

    def note_dropped(self, gaps: Gaps, by_group: Mapping[int, int], undo: Undo) -> None:
        before = {code: self.dropped.get(code, 0) for code in by_group}
        undo.callback(setattr, self, "gaps", self.gaps)
        undo.callback(self.dropped.update, before)
        self.gaps += gaps
        self.dropped.update({code: before[code] + count for code, count in by_group.items()})

    @abstractmethod
    def learn_quickly(self, code: int, x: Mapping[Name, Any], y: Any, w: Any, t: Any) -> bool:
        """Learn a row of a known group in one step, if that can be done."""

    @abstractmethod
    def learn_row(self, code: int, x: Mapping[Name, Any], y: Any, w: Any, t: Any, undo: Undo) -> None: ...

    @abstractmethod
    def learn_rows(self, packed: Packed, codes: np.ndarray, targets: np.ndarray, undo: Undo) -> None: ...

    @abstractmethod
    def absorb(self, other: Any, targets: np.ndarray, undo: Undo) -> None: ...

    @abstractmethod
    def model(self, code: int) -> Any:
        """A copy of a group's model."""

    def learn_batch(
        self,
        batch: Batch,
        times: Times | None,
        codes: np.ndarray,
        targets: np.ndarray,
        key_label: Name,
        undo: Undo,
    ) -> None:
        """A target of -1 is the missing key, whose rows are dropped."""
        layout, gaps, keyless = self.layout_with(batch.names, undo), NO_GAPS, targets < 0
        step = max(batch.step, _PACKED_CELLS // (len(layout.names) + 2))
        for start in range(0, batch.length, step):
            rows = range(start, min(start + step, batch.length))
            packed, origins, more = pack(batch, layout, times, rows)
            own = codes[start : rows.stop] if origins is None else codes[origins]
            if keyless.any():
                keyed = np.flatnonzero(~keyless[own])
                packed, own = packed[keyed], own[keyed]
            self.learn_rows(packed, own, targets, undo)
            gaps += more
        if gaps.n_dropped or keyless.any():
            counts = np.bincount(codes[batch.incomplete_rows()], minlength=len(targets))
            if lacking := int(keyless[codes].sum()):
                gaps += Gaps(lacking - int(counts[keyless].sum()), {key_label: lacking})
            some = np.flatnonzero(counts * ~keyless)
            self.note_dropped(
                gaps, dict(zip(targets[some].tolist(), counts[some].tolist(), strict=True)), undo
            )

    @abstractmethod
    def nobs(self) -> float: ...

    def all_gaps(self) -> Gaps:
        return self.gaps

    @abstractmethod
    def selected(self, names: tuple[Name, ...]) -> np.ndarray:
        """Every group's state of these features, as cells."""

    @abstractmethod
    def pooled_model(self) -> Any: ...

    @abstractmethod
    def predict_row(self, code: int, x: Mapping[Name, Any]) -> float: ...

    @abstractmethod
    def predict_rows(self, table: Table, codes: np.ndarray, targets: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def known(self) -> tuple[Name, ...]:
        """The columns that any group has."""

    @abstractmethod
    def fits(self, labels: Mapping[Name, Name]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each group's coefficients on these columns, their standard errors, and (sigma2, nobs)."""

    def figures(self) -> dict[str, np.ndarray]:
        """The columns of numbers in the table of results."""
        template, known = self.template, self.known()
        labels = template._intake.design.fitted(known)
        params, bse, figures = self.fits(labels)
        blank_without_baselines(template._intake.design, known, self._has, (params, bse))
        names = [INTERCEPT, *labels.values()][not template._method.intercept :]
        whole = template.weighting == "precision" and not isinstance(template, DecayingOLS)
        nobs = figures[:, 1].astype(np.int64) if whole else figures[:, 1]
        return {"nobs": nobs, "sigma2": figures[:, 0], **named_columns(names, params=params, bse=bse)}

    def _has(self, name: Name) -> np.ndarray:
        """Which groups have a row where this feature is not 0."""
        mean, squares = self.selected((name,))[:, [2, 6]].T
        return (mean != 0) | (squares != 0)

    @abstractmethod
    def export_groups(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore_groups(self, saved: dict[str, Any]) -> None: ...

    def export(self) -> dict[str, Any]:
        dropped = np.array([item for item in sorted(self.dropped.items()) if item[1]], np.int64).reshape(
            -1, 2
        )
        return {
            "keys": list(self.keys.list),
            "gaps": self.gaps.export(),
            "dropped": dropped,
        } | self.export_groups()

    def restore(self, saved: dict[str, Any]) -> None:
        self.keys, self.gaps = Keys(list(saved["keys"])), Gaps.restore(saved["gaps"])
        self.dropped = dict(saved["dropped"].astype(np.int64).tolist())
        if len(self.keys.codes) < len(self.keys):
            raise StateError("the groups' keys are not distinct")
        if not all(0 <= code < len(self.keys) for code in self.dropped):
            raise StateError("the state counts dropped rows for a group that it lacks")
        self.restore_groups(saved)


def rows_by_code(codes: np.ndarray, count: int) -> list[np.ndarray]:
    order, totals = sort_rows(codes, count)
    return np.split(order.astype(np.int64), np.cumsum(totals)[:-1])


def predict_each(predictions: np.ndarray, table: Table, codes: np.ndarray, models: Mapping[int, Any]) -> None:
    """Overwrite the predictions of each code that has a model of its own."""
    rows = rows_by_code(codes, int(codes.max(initial=0)) + 1)
    for code, model in models.items():
        predictions[rows[code]] = model._predictions(table.take(rows[code]))
