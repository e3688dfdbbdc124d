"""A path while it is being filled in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..compiler.jit import LANES
from ..inference.path import Path
from ..inputs.design import blank_without_baselines
from ..inputs.intake import INTERCEPT
from ..inputs.values import Name
from ..kernels.path import PATH_MATRICES, walk
from ..solve import Solution
from ..states.packed import Packed, packed_places

if TYPE_CHECKING:
    from .paths import PathModel

LANE_MEMORY = 2**28  # bytes for one thread; a model too wide for that goes row by row


class Recorder:
    """A path being filled in. Place 0 is the fit before the batch, and place i + 1 that after packed row i."""

    def __init__(
        self, model: PathModel, packed: Packed, labels: Mapping[Name, Name], bse: bool, residuals: bool
    ):
        self.model, self.packed, self.labels, self.names = model, packed, labels, tuple(labels)
        self.places = packed_places(packed.layout, self.names)
        self.first_term = int(not model._method.intercept)
        self.size = len(labels) + 2
        self.lane_bytes = 16 * LANES * self.size * (self.size + 2)  # of one matrix
        self.step_cost = 100 + self.size**3 / 2  # nanoseconds for a row in every lane
        length, terms = len(packed) + 2, self.size - 1 - self.first_term
        self.params, self.bse = np.empty((length, terms)), np.empty((length * bse, terms))
        self.sigma2, self.prediction, self.residuals = (
            np.empty((n, 1)) for n in (length, length, length * residuals)
        )

    def fits_in_lanes(self, more_matrices: int = 0) -> bool:
        return self.lane_bytes * (PATH_MATRICES + more_matrices) <= LANE_MEMORY

    def record(self, place: int) -> None:
        """Write the model's present fit at `place`, and what it foresees of the next row."""
        model = self.model
        solution = Solution(model._state(), model._method, self.labels)
        result = model._result(solution)
        self.params[place], self.sigma2[place] = list(result.params.values()), result.sigma2
        if len(self.bse):
            self.bse[place] = list(result.bse.values())
        if place < len(self.packed):
            row = np.append(self.packed.rows[place], 0.0)[self.places]
            self.prediction[place + 1] = solution.predict_rows(row[None, 1:-1])
            if len(self.residuals):
                self.residuals[place + 1] = model._residual(solution, row)

    def by_row(self, start: int, stop: int) -> None:
        for row in range(start, stop):
            self.model._learn_packed(self.packed[row : row + 1])
            self.record(row + 1)

    def walk(self, memory: np.ndarray, table: np.ndarray, offset: int, *plan: Any) -> None:
        """Run the lanes over a table whose row i + offset is packed row i. See `kernels.path.walk`."""
        settings = self.model._method.rule, self.model.weighting == "frequency", offset - 1
        outputs = self.params, self.bse, self.sigma2, self.prediction, self.residuals
        walk(memory, table, self.places, *plan, *settings, *outputs)

    def blank_for_levels(self, presence: Mapping[Name, np.ndarray], known: tuple[Name, ...]) -> None:
        """Given at which places the model holds each level, blank what would rest on one that it lacks."""
        started = np.logical_or.reduce(list(presence.values()))[:-1]
        for name, present in presence.items():
            unseen = started & ~present[:-1] & (self.packed.column(name) != 0)
            self.prediction[1:-1][unseen] = np.nan
        tables = [table[:-1] for table in (self.params, self.bse) if len(table)]
        blank_without_baselines(self.model._intake.design, known, presence.__getitem__, tables)

    def path(self, origins: np.ndarray | None, length: int) -> Path:
        """The path over all `length` rows of the batch, of which `origins` were packed."""
        after: Any = slice(1, -1)
        foreseen = [self.prediction[1:-1, 0], self.residuals[1:-1, 0]]
        if origins is not None:
            after = np.searchsorted(origins, np.arange(length), "right")
            for i, values in enumerate(foreseen):
                foreseen[i] = np.full(length, np.nan)
                foreseen[i][origins[: len(values)]] = values
        names = [INTERCEPT, *self.labels.values()][self.first_term :]
        bse, residuals = (
            self.bse[after] if len(self.bse) else None,
            foreseen[1] if len(self.residuals) else None,
        )
        return Path(names, self.params[after], self.sigma2[after, 0], foreseen[0], bse, residuals)
