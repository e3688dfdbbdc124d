"""Predictions between single rows, for a model that buffers them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..inputs.rows import TARGET, WEIGHT, Layout, never
from ..inputs.values import Name
from ..kernels.grids import new_matrices
from ..kernels.track import TRACK_MATRICES, follow_and_predict
from .accumulator import Accumulator
from .regressor import LinearModel


def packed_places(layout: Layout, names: tuple[Name, ...]) -> np.ndarray:
    """Where a packed row has each column of a state; -1 for a feature that it lacks."""
    return np.array([WEIGHT, *(layout.places.get(name, -1) for name in names), TARGET], np.int64)


class TrackingModel(Accumulator, LinearModel):
    def _tracker(self) -> Callable[[bytes], float]:
        """A function from a packed row to its prediction, which follows the rows of the current buffer."""
        state, buffer = self._state(), self._buffer
        state = state.select(tuple(self._intake.design.fitted(state.names)))
        work = new_matrices(state.size, TRACK_MATRICES)
        work[:] = state.matrix
        settings = self._method.rule, self._method.precision.smallest_squares
        places = packed_places(buffer.layout, state.names)
        buffer.tracker = partial(follow_and_predict.unchecked, work, places, *settings, buffer.rows)
        return buffer.tracker

    def predict_one(self, x: Mapping[Name, Any]) -> float:
        """The prediction for one row; 0.0 before any has been learned."""
        with self._lock:
            buffer = self._buffer
            query = buffer.pack(x, 0.0, 1.0)
            if query is None:
                query = self._query(x, buffer.layout)
                if query is None:
                    return math.nan
                if buffer.pack is never and len(x) >= len(buffer.layout.names):
                    buffer.pack = self._intake.packer(buffer.layout, x)
            prediction = (buffer.tracker or self._tracker())(query)
            if prediction != prediction:
                self._solve(self._state())  # raises, naming the column that underflowed
            return prediction
