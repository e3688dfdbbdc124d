"""What subtractions have cost each key's state. `kernels.subtraction` says what the numbers bound."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..errors import StateError
from ..inputs.values import Name, Saved
from .undo import Undo


class Wear(NamedTuple):
    """A row for each key up to the last that has any wear, and a column for the weight, each name and the target."""

    names: tuple[Name, ...] = ()
    table: np.ndarray = np.zeros((0, 2))

    def of(self, codes: np.ndarray, names: tuple[Name, ...]) -> np.ndarray:
        """The rows of these keys, for these features."""
        wear, worn = np.zeros((len(codes), len(names) + 2)), np.flatnonzero(codes < len(self.table))
        if len(worn):
            known = dict(zip(self.names, range(1, len(self.names) + 1), strict=True))
            places = np.array([0, *(known.get(name, -1) for name in names), len(self.names) + 1])
            wear[worn] = self.table[codes[worn]][:, places] * (places >= 0)
        return wear

    def take(self, codes: np.ndarray) -> Wear:
        return Wear(self.names, self.of(codes, self.names)) if len(self.table) else self

    def having(self, codes: np.ndarray, names: tuple[Name, ...], rows: np.ndarray, undo: Undo) -> Wear:
        """With new rows for these keys, of features that include all those that matter. It may be this one, changed."""
        wear, count = self, int(codes.max(initial=-1)) + 1
        if names != self.names or count > len(self.table):
            wear = Wear(names, self.of(np.arange(max(count, len(self.table)) + len(self.table) // 4), names))
        undo.keep_rows(wear.table, codes)
        wear.table[codes] = rows
        return wear

    def export(self, count: int) -> Saved:
        return {"names": list(self.names), "table": self.of(np.arange(count), self.names)}

    @staticmethod
    def restore(saved: Saved) -> Wear:
        names, table = tuple(dict.fromkeys(saved["names"])), np.array(saved["table"], np.float64)
        if table.shape[1:] != (len(names) + 2,) or not (np.isfinite(table) & (table >= 0)).all():
            raise StateError("the state's record of subtractions is not valid")
        return Wear(names, table)
