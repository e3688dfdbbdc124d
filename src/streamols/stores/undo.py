"""The one way in which a change is taken back."""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np


class Undo:
    """A journal. Before each step of a change, what it will overwrite is kept here; an error or an interrupt inside
    the `with` block puts it all back, latest first."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def call(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def keep(self, owner: object, *attributes: str) -> None:
        for name in attributes:
            self._steps.append(partial(setattr, owner, name, getattr(owner, name)))

    def keep_rows(self, array: np.ndarray, rows: np.ndarray | slice | int = slice(None)) -> None:
        if isinstance(rows, np.ndarray) and len(rows) > len(array):
            rows = slice(None)
        saved = array.take(rows, axis=0) if isinstance(rows, np.ndarray) else array[rows].copy()
        self._steps.append(partial(array.__setitem__, rows, saved))

    def roll_back(self) -> None:
        while self._steps:
            self._steps.pop()()

    def __enter__(self) -> Self:
        self._steps = []
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self.roll_back()
        self._steps = []
