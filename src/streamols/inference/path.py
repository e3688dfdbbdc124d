"""The fit after each row of a batch, and the CUSUM test of its stability (Brown, Durbin and Evans, 1975)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..data.tables import frame_of, named_columns
from ..data.values import Data, Name
from ..errors import StreamolsError

_BY_COEFFICIENT = "params", "bse", "tvalues", "pvalues"
_OF_FIT = "sigma2", "nobs", "rsquared"
_OF_ROW = "prediction", "residuals", "prediction_se", "score", "outlier", "drift"


@dataclass(frozen=True, eq=False)
class Cusum:
    """The scaled running sum of recursive residuals, with bounds that a stable relation crosses at rate alpha."""

    rows: np.ndarray  # the row of each residual
    cusum: np.ndarray
    bounds: np.ndarray  # the band is ±bounds
    statistic: float
    pvalue: float
    alpha: float
    first_crossing: int | None  # the row at which the sum first leaves the band


def crossing_probability(height: float) -> float:
    """The chance that Brownian motion on [0, 1] meets either of the lines ±height·(1 + 2t), to first order."""
    one_line = math.erfc(3 * height / 2**0.5) + math.exp(-4 * height**2) * math.erfc(-height / 2**0.5)
    return min(one_line, 1.0)


def cusum_test(residuals: ArrayLike, alpha: float = 0.05) -> Cusum:
    """Test recursive residuals, such as a `Path`'s, for a shift. NaNs, where there was no fit yet, are skipped."""
    from scipy.optimize import brentq

    if not 1e-12 <= alpha <= 0.5:
        raise StreamolsError(f"alpha is the chance of a false alarm, such as 0.05, not {alpha!r}")
    values = np.asarray(residuals, np.float64)
    rows = np.flatnonzero(~np.isnan(values))
    if values.ndim != 1 or len(rows) < 2 or not 0 < (spread := values[rows].std(ddof=1)) < math.inf:
        raise StreamolsError("the CUSUM test needs a series of at least two finite residuals that differ")
    cusum = np.cumsum(values[rows]) / spread
    shape = math.sqrt(len(rows)) + 2 * np.arange(1, len(rows) + 1) / math.sqrt(len(rows))
    bounds = brentq(lambda height: crossing_probability(height) - alpha, 0.1, 10) * shape
    statistic, outside = float(np.max(np.abs(cusum) / shape)), rows[np.abs(cusum) > bounds]
    first_crossing = int(outside[0]) if len(outside) else None
    return Cusum(rows, cusum, bounds, statistic, crossing_probability(statistic), alpha, first_crossing)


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
    # With `scores`, of each row before it was learned:
    score: np.ndarray | None = None  # the size of its prediction error, in standard errors
    prediction_se: np.ndarray | None = None  # that standard error, with the row's own noise
    outlier: np.ndarray | None = None  # whether it was set aside
    drift: np.ndarray | None = None  # whether it raised the alarm
    # With `statistics`, of the fit after each row:
    nobs: np.ndarray | None = None
    rsquared: np.ndarray | None = None
    tvalues: np.ndarray | None = None  # like params
    pvalues: np.ndarray | None = None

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
        columns = named_columns(self.names, **{name: getattr(self, name) for name in _BY_COEFFICIENT})
        columns |= {name: values for name in _OF_FIT + _OF_ROW if (values := getattr(self, name)) is not None}
        frame = frame_of(library, {}, columns)
        return frame.set_axis(self.index) if library == "pandas" and self.index is not None else frame
