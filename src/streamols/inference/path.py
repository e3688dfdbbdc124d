"""The fit after each row of a batch."""

from dataclasses import dataclass

import numpy as np

from ..errors import StreamolsError
from ..inputs.outputs import frame_of, named_columns
from ..inputs.values import Data, Name
from .cusum import Cusum, cusum_test


@dataclass(frozen=True, eq=False)
class Path:
    """One entry for each row of the batch. A row that was skipped repeats the fit and has no prediction,
    unless all that it lacks is its label."""

    names: list[Name]
    params: np.ndarray  # (rows, terms), after the row; NaN where aliased
    sigma2: np.ndarray  # after the row
    prediction: np.ndarray  # made before the row
    bse: np.ndarray | None = None  # like params, if asked for
    residuals: np.ndarray | None = None  # recursive residuals, if asked for
    index: Data = None  # X's, if it has one
    is_expanding: bool = True  # whether it is of one model that never forgets

    def cusum(self, alpha: float = 0.05) -> Cusum:
        """The CUSUM test of the recursive residuals, for the path of an `OLS`."""
        if self.residuals is None:
            raise StreamolsError("the CUSUM test needs learn_path(..., residuals=True)")
        if not self.is_expanding:
            raise StreamolsError(
                "the CUSUM test is for the path of one OLS: a window or a half-life follows a break, and so hides "
                "it. Use learn_path on a plain OLS, or ResidualDrift"
            )
        return cusum_test(self.residuals, alpha)

    def to_frame(self, library: str = "polars") -> Data:
        """The path as a table of "polars", "pandas" or "pyarrow", with columns such as "params.x"."""
        columns = named_columns(self.names, params=self.params, bse=self.bse)
        columns |= {"sigma2": self.sigma2, "prediction": self.prediction}
        frame = frame_of(
            library, {}, columns if self.residuals is None else columns | {"residuals": self.residuals}
        )
        return frame.set_axis(self.index) if library == "pandas" and self.index is not None else frame
