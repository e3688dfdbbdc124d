"""The keys of the groups, numbered in order of first appearance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from operator import itemgetter

import numpy as np

from ..errors import StateError
from ..inputs.keys import Key, plain_key
from ..inputs.twins import refuse_twins
from ..inputs.values import Cell, Name, Saved
from .undo import Undo


class Keys:
    """A key that has been removed leaves None in the list, until the store is next compacted."""

    def __init__(self, keys: list[Key], dropped: dict[int, int] | None = None) -> None:
        self.list, self.removed = keys, 0
        self.dropped = dropped or {}  # rows that had a missing value, by code

    def __len__(self) -> int:
        return len(self.list) - self.removed

    @cached_property
    def codes(self) -> dict[Key, int]:
        """Made when first needed: one large batch and its results never look a key up."""
        codes = dict(zip(self.list, range(len(self.list)), strict=True))
        codes.pop(None, None)
        return codes

    def find(self, keys: Sequence[Key]) -> np.ndarray:
        """The keys' codes, with -1 for those not known."""
        if not self.list:
            return np.full(len(keys), -1)
        if keys == self.list and not self.removed:  # as in each tick of a live fleet
            return np.arange(len(keys))
        return np.fromiter(map(self.codes.get, keys, [-1] * len(keys)), np.int64, len(keys))

    def enter(self, keys: list[Key], undo: Undo, column: Name = None) -> np.ndarray:
        """The codes of distinct keys, of which any new ones are added."""
        codes, known = self.find(keys), len(self.list)
        if len(new := np.flatnonzero(codes < 0)):
            keys = keys if len(new) == len(keys) else list(map(keys.__getitem__, new.tolist()))
            if known and column is not None:
                refuse_twins(keys, self.codes, column, times_only=True)  # JSON tells 7 from "7"
            undo.call(partial(self._truncate, known))
            codes[new] = np.arange(known, known + len(new))
            self.list.extend(keys)
            if "codes" in vars(self):
                self.codes.update(zip(self.list[known:], range(known, len(self.list)), strict=True))
        return codes

    def _truncate(self, count: int) -> None:
        for key in self.list[count:] if "codes" in vars(self) else ():
            self.codes.pop(key, None)
        del self.list[count:]

    def remove(self, codes: np.ndarray, undo: Undo) -> None:
        keys = {self.list[code]: code for code in codes.tolist()}

        def put_back() -> None:
            self.codes.update(keys)
            for key, code in keys.items():
                self.list[code] = key

        undo.call(put_back)
        undo.keep(self, "removed")
        for key, code in keys.items():
            del self.codes[key]
            self.list[code] = None
        self.removed += len(keys)

    def columns(self, by: Sequence[Name]) -> dict[Name, list[Cell]]:
        """The keys, of which none has been removed, as a column for each of their parts."""
        if len(by) == 1:
            return {by[0]: list(self.list)}
        keys: list[Cell] = self.list
        return {name: list(map(itemgetter(place), keys)) for place, name in enumerate(by)}

    def live(self) -> np.ndarray:
        return (
            np.flatnonzero([key is not None for key in self.list])
            if self.removed
            else np.arange(len(self.list))
        )

    def count_dropped(self, counts: Mapping[int, int], undo: Undo) -> None:
        before = {code: self.dropped.get(code, 0) for code in counts}
        undo.call(partial(self.dropped.update, before))
        self.dropped.update({code: before[code] + count for code, count in counts.items()})

    def take(self, codes: np.ndarray) -> Keys:
        chosen = codes.tolist()
        dropped = {
            place: self.dropped[code]
            for place, code in enumerate(chosen if self.dropped else ())
            if code in self.dropped
        }
        return Keys(list(map(self.list.__getitem__, chosen)), dropped)

    def export(self) -> Saved:
        dropped = np.array([item for item in sorted(self.dropped.items()) if item[1]], np.int64)
        return {"keys": list(self.list), "dropped": dropped.reshape(-1, 2)}

    @staticmethod
    def restore(saved: Saved, by: Sequence[Name]) -> Keys:
        keys = Keys(list(saved["keys"]), dict(saved["dropped"].astype(np.int64).tolist()))
        if isinstance(saved["keys"], range):
            return keys
        if len(keys.codes) < len(keys):
            raise StateError("the groups' keys are not distinct, or one is missing")
        if len(by) > 1 and not all(
            type(key) is tuple and len(key) == len(by) and None not in key for key in keys.list
        ):
            raise StateError("the groups' keys do not match the key columns")
        if not set(map(type, keys.list)) <= {str, int} and any(
            plain_key(key, by[0]) != key for key in keys.list
        ):
            raise StateError("a group's key is missing")
        if not all(0 <= code < len(keys) for code in keys.dropped):
            raise StateError("the state counts dropped rows for a group that it lacks")
        return keys
