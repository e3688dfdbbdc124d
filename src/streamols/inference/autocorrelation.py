"""Whether each residual is related to those just before it. With weights, the residuals are √w·e."""

import math
from dataclasses import replace

import numpy as np

from ..errors import StreamolsError
from ..residuals.anchored import has_part, part_of
from ..residuals.lags import Lags
from .diagnostics import standardised_residual
from .distributions import ChiSquareTest, ratio
from .regression import Regression


def keeps_order(regression: Regression) -> bool:
    return has_part(regression.solution, Lags) and not regression.is_penalised


def _residual_sums(regression: Regression, what: str) -> Lags:
    """The sums of the residual over sigma, whose squares add up to `df_resid`; NaN if there is no residual."""
    regression.require(what, instruments=True)
    (lags, anchor), residual = (
        part_of(regression.solution, Lags, what),
        standardised_residual(regression.solution),
    )
    mixing = anchor[:1].scaled(np.array([math.nan])) if residual is None else residual @ anchor
    return replace(lags, bartlett=None).rebased(mixing)


def durbin_watson(regression: Regression) -> float:
    sums = _residual_sums(regression, "the Durbin-Watson statistic")
    return float(ratio(sums.squared_differences()[0], regression.solution.df_resid))


def autocorrelations(regression: Regression, what: str = "acf") -> list[float]:
    """From lag 0 on, about the residuals' mean. Twice a product is two squares less a squared difference."""
    sums, solution = _residual_sums(regression, what), regression.solution
    mean = ratio(sums.totals.rounded().item(), solution.nobs)
    squares = solution.df_resid - solution.nobs * mean * mean
    ends = np.cumsum((sums.head.rounded()[0] - mean) ** 2 + (sums.tail.rounded()[0, ::-1] - mean) ** 2)
    ends = np.append(ends[: max(int(solution.nobs) - 1, 0)], [math.nan] * sums.longest)[: sums.longest]
    varies = squares > 1e-12 * solution.df_resid
    return (
        1 - np.append(0.0, ends + sums.squared_differences()) / (2 * squares if varies else math.nan)
    ).tolist()


def ljung_box(regression: Regression, lags: int | None = None) -> ChiSquareTest:
    correlations, nobs = autocorrelations(regression, "the Ljung-Box test")[1:], regression.solution.nobs
    if lags is not None and lags not in range(1, len(correlations) + 1):
        raise StreamolsError(
            f"lags must be a whole number from 1 to the model's {len(correlations)}, not {lags!r}"
        )
    count = len(correlations) if lags is None else int(lags)
    terms = ratio(np.square(correlations[:count]), nobs - np.arange(1, count + 1))
    return ChiSquareTest.of(nobs * (nobs + 2) * terms.sum(), count)
