"""The fit after each row of a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import StreamolsError
from ..inputs.frames import frame_of, named_columns
from ..inputs.values import Name
from .cusum import Cusum, cusum_test


@dataclass(frozen=True, eq=False)
class Path:
    """One entry for each row of the batch. A row that was skipped repeats the fit and has no prediction."""

    names: list[Name]
    params: np.ndarray  # (rows, terms), after the row; NaN where aliased
    sigma2: np.ndarray  # after the row
    prediction: np.ndarray  # made before the row
    bse: np.ndarray | None = None  # like params, if asked for
    residuals: np.ndarray | None = None  # recursive residuals, if asked for

    def cusum(self, alpha: float = 0.05) -> Cusum:
        """The CUSUM test of the recursive residuals. Its level holds for the path of an `OLS`."""
        if self.residuals is None:
            raise StreamolsError("the CUSUM test needs learn_path(..., residuals=True)")
        return cusum_test(self.residuals, alpha)

    def to_frame(self, library: str = "polars") -> Any:
        """The path as a table of "polars", "pandas" or "pyarrow", with columns such as "params.x"."""
        columns = named_columns(self.names, params=self.params, bse=self.bse)
        columns |= {"sigma2": self.sigma2, "prediction": self.prediction}
        return frame_of(
            library, {}, columns if self.residuals is None else columns | {"residuals": self.residuals}
        )
