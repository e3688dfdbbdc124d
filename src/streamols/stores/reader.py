"""Reading a fit between single rows, in a kernel call or two."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ..compiler.grids import matrix_stack
from ..kernels.lanes import WORK_MATRICES
from ..kernels.track import FIGURES, describe
from ..schema import Schema
from ..states.packed import packed_places
from ..states.state import State


class Reader:
    """A work area for one layout, and the learner's `kernel`, which brings a state into it and predicts.

    That takes a key's code and a packed row. It gives NaN if the state cannot be fitted, and infinity if
    `prepare` must be called first.
    """

    kernel: Callable[[int, bytes], float]

    def __init__(self, schema: Schema) -> None:
        self.prepare: Callable[[int], object] = lambda code: None
        self.version: Callable[[], object] = object  # changes whenever the states do
        self.can_describe = True
        labels = schema.design.fitted(schema.layout.names)
        self.names, self.labels = tuple(labels), tuple(labels.values())
        self.matrices = matrix_stack(len(labels) + 2, WORK_MATRICES)
        self.arguments = (
            self.matrices[0],
            packed_places(schema.layout, self.names),
            schema.method.rule(self.names),
        )
        # In a state of the whole layout.
        self.columns = State(schema.layout.names, self.matrices).columns(self.names)
        self._zeros, self._figures = schema.layout.pack({}, 0.0, 1.0), np.empty(FIGURES + len(labels) + 1)
        self._last: tuple[object, list[float] | None] = None, None

    @cached_property
    def _describe(self) -> Callable[[bytes], bool]:
        return describe.bound(*self.arguments, self._figures)

    def predict(self, code: int, query: bytes) -> float:
        if (prediction := self.kernel(code, query)) != math.inf:
            return prediction
        self.prepare(code)
        return self.kernel(code, query)

    def figures(self) -> list[float] | None:
        """What `kernels.track.describe` gives for the first state, unless some of it is not a number."""
        if (version := self.version()) != self._last[0]:
            is_fitted = (zero := self.predict(0, self._zeros)) == zero and self._describe(b"")
            self._last = version, self._figures.tolist() if is_fitted else None
        return self._last[1]

    def distribution(self, code: int, query: bytes) -> tuple[float, float, float] | None:
        """The location, scale and degrees of freedom of a new observation, unless one is not a number."""
        if (mean := self.predict(code, query)) == mean and self._describe(query):
            return mean, self._figures.item(2), self._figures.item(1)
        return None
