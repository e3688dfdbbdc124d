"""The keys of the groups, numbered in order of first appearance."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...inputs.keys import Key


class Keys:
    def __init__(self, keys: list[Key]) -> None:
        self.list = keys

    def __len__(self) -> int:
        return len(self.list)

    @cached_property
    def codes(self) -> dict[Key, int]:
        """Made when first needed: one large batch and its results never look a key up."""
        return dict(zip(self.list, range(len(self.list)), strict=True))

    def find(self, keys: Sequence[Key]) -> np.ndarray:
        """The keys' codes, with -1 for those not known."""
        if not self.list:
            return np.full(len(keys), -1)
        return np.fromiter(map(self.codes.get, keys, [-1] * len(keys)), np.int64, len(keys))

    def enter(self, keys: list[Key]) -> np.ndarray:
        """The codes of distinct keys, of which any new ones are added."""
        codes, known = self.find(keys), len(self.list)
        new = np.flatnonzero(codes < 0)
        codes[new] = np.arange(known, known + len(new))
        self.list.extend(keys if len(new) == len(keys) else map(keys.__getitem__, new.tolist()))
        if "codes" in vars(self):
            self.codes.update(zip(self.list[known:], range(known, len(self.list)), strict=True))
        return codes

    def truncate(self, count: int) -> None:
        vars(self).pop("codes", None)
        del self.list[count:]
