"""How well a model fits: sums of squares, the likelihood, the overall F test and the analysis of variance."""

import math
from typing import NamedTuple

import numpy as np

from ..covariance.kinds import Allowance
from ..data.tables import term_frame
from ..data.values import Data, Name
from .distributions import FTest
from .regression import Regression


class FitStatistics(NamedTuple):
    df_model: int
    ess: float
    sigma2_ml: float
    rsquared: float
    rsquared_adj: float
    rsquared_overall: float
    rsquared_overall_adj: float
    llf: float
    aic: float
    bic: float


def _log_likelihood(regression: Regression, sigma2_ml: float) -> float:
    solution = regression.solution
    if regression.instruments or Allowance.DECAY in regression.covariance.allows or not solution.df_resid:
        return math.nan
    log_weight = 0.0 if solution.method.frequency else solution.state.log_weight
    per_row = math.log(2 * math.pi * sigma2_ml) + 1 if sigma2_ml else -math.inf
    return (log_weight - solution.nobs * per_row) / 2


def fit_statistics(regression: Regression) -> FitStatistics:
    solution, instruments = regression.centred.solution, regression.instruments
    nobs, rss, df_resid = solution.nobs, solution.rss, solution.df_resid
    parameters = solution.rank + solution.method.absorbed
    constants = solution.method.absorbed + int(regression.has_constant and solution.rank > 0)
    observed = instruments.source.solution if instruments else solution
    tss = float(observed.state.squares(centred=regression.has_constant)[-1])
    is_projection = not (regression.is_penalised or instruments)
    ess = float((solution.whitened_target[1:] ** 2).sum()) if is_projection else tss - rss
    unexplained = rss / tss if tss > 0 and not solution.lacks_rows else math.nan
    rsquared = ess / tss if unexplained >= 0.9 else 1 - unexplained  # whichever keeps its digits
    sigma2_ml = rss / nobs if nobs and not solution.lacks_rows else math.nan
    llf = _log_likelihood(regression, sigma2_ml)
    df = df_resid if df_resid > 0 and not regression.is_penalised else math.nan
    overall = rsquared
    overall_adj = adjusted = rsquared - unexplained * (nobs - constants - df) / df
    prices = (math.nan, math.nan) if math.isnan(df) else (2.0, math.log(nobs))
    aic, bic = (price * parameters - 2 * llf for price in prices)
    if absorbed := regression.absorbed:
        total = absorbed.total_squares(observed)
        overall = 1 - rss / total if total > 0 and not solution.lacks_rows else math.nan
        overall_adj = 1 - (1 - overall) * (nobs - 1) / df
    df_model = parameters - bool(constants)
    return FitStatistics(df_model, ess, sigma2_ml, rsquared, adjusted, overall, overall_adj, llf, aic, bic)


def overall_test(regression: Regression) -> FTest:
    """The F test that every slope is 0."""
    solution, uncertainty = regression.centred.solution, regression.centred.uncertainty
    slopes = np.flatnonzero(solution.kept[1:]) + 1
    effects = solution.whitened_target[slopes]
    if regression.is_penalised or uncertainty.is_blind_to(solution.root)[slopes].any():
        return FTest(math.nan, math.nan, len(slopes), uncertainty.df)
    if isinstance(uncertainty.meat, float):
        return FTest.of_squares(effects @ effects, len(slopes), solution.sigma2, uncertainty.df)
    meat, df = uncertainty.meat[np.ix_(slopes, slopes)], uncertainty.df_of(slopes)
    return FTest.wald(effects, meat, df, uncertainty.floor)


def anova(regression: Regression, library: str) -> Data:
    regression.require("the analysis of variance", Allowance.NONE)
    solution = regression.solution
    places = dict(zip(solution.state.names, range(1, solution.state.size), strict=False))
    rows: dict[Name, tuple[float, ...]] = {}
    for term, columns in regression.terms.items():
        if kept := [places[name] for name in columns if solution.kept[places[name]]]:
            squares = (solution.whitened_target[kept] ** 2).sum()
            test = FTest.of_squares(squares, len(kept), solution.sigma2, solution.df_resid)
            rows[term] = len(kept), squares, squares / len(kept), test.fvalue, test.pvalue
    residual = solution.df_resid, solution.rss, solution.sigma2, math.nan, math.nan
    headings, table = ("df", "sum_sq", "mean_sq", "F", "PR(>F)"), zip(*rows.values(), residual, strict=True)
    return term_frame([*rows, "Residual"], dict(zip(headings, table, strict=True)), library)
