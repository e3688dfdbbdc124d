"""Goodness of fit, collinearity, tests of the residuals, and the rows that pull hardest on a fit.

With weights, the residuals that are tested are √w·e.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.higher_moments import Lags, Products, fourth_products
from ..core.residual_sums import anchor_of, has_part, part_of
from ..core.solve import Method, Precision, Solution
from ..core.state import State
from ..core.variance import error_variance
from ..covariance.kinds import Allowance
from ..covariance.sums import Influence, Residuals
from ..data.tables import frame_of
from ..data.values import Data, Name, whole_number
from ..errors import StreamolsError
from .distributions import ChiSquareTest, FTest, ratio
from .regression import Regression


class JarqueBera(NamedTuple):
    statistic: float
    pvalue: float
    skew: float
    kurtosis: float  # 3 for a normal distribution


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


def variance_inflation(regression: Regression) -> dict[Name, float]:
    """As in statsmodels, a column is taken about its mean if the other columns hold a constant."""
    solution = regression.unpenalised
    state, is_centred = solution.state, np.array(regression.has_constant)
    uncentred = state.squares(centred=False)[:-1]
    if regression.has_constant and regression.first:
        with_intercept = regression.with_intercept
        relations = with_intercept.residual_map[1:-1].rounded()[~with_intercept.kept[1:]]
        shares = np.abs(relations[:, 1:-1]) * np.sqrt(uncentred)
        with_ones = np.abs(relations[:, 0]) * math.sqrt(state.weight) > 1e-12 * shares.sum(axis=1)
        is_centred = ~(shares > 1e-12 * shares.sum(axis=1, keepdims=True))[with_ones][:1].any(axis=0)
    scaled = solution.root[:, 1:] * np.sqrt(np.where(is_centred, state.squares(centred=True)[:-1], uncentred))
    factors = np.where(solution.kept[1:], (scaled * scaled).sum(axis=0), np.inf if solution.rank else np.nan)
    return dict(zip(regression.solution.labels[1:], factors.tolist(), strict=True))


def condition_number(regression: Regression) -> float:
    solution = regression.unpenalised
    if not (solution.nobs and regression.names) or solution.lacks_rows:
        return math.nan
    if not solution.kept[regression.first :].all():
        return math.inf
    design = solution.loadings.rounded()[:-1, :-1] * np.sqrt(solution.pivots)
    return float(np.linalg.norm(design, 2) * np.linalg.norm(solution.root, 2))


def standardised_residual(solution: Solution) -> ExactMatrix | None:
    """The residual over sigma, as a combination of (1, x, y); or None if nothing is left of it but rounding."""
    terms = np.abs(solution.residual_map.rounded()[-1, 1:]) @ np.sqrt(solution.state.squares(centred=False))
    if not solution.df_resid > 0 or math.sqrt(solution.rss) <= 2.0**-53 * terms:
        return None
    return solution.residual_map[-1:].scaled(np.array([1 / math.sqrt(solution.sigma2)]))


def _moments(regression: Regression, test: str) -> tuple[Products, ExactMatrix | None]:
    if regression.absorbed:
        raise StreamolsError(f"{test} is not available with fixed effects; write them as C(...) to have it")
    regression.require(test, ~Allowance.CLUSTERING)
    return fourth_products(regression.with_moments, test), standardised_residual(regression.solution)


def _standardised(solution: Solution) -> ExactMatrix:
    """The estimated columns made orthogonal, with a mean square of 1, as combinations of (1, x, y)."""
    kept = np.flatnonzero(solution.kept)
    return solution.residual_map[kept].scaled(np.sqrt(solution.state.weight / solution.pivots[kept]))


def _auxiliary_fit(gram: ExactMatrix, total: float) -> Solution:
    """Regress the last column on the others, which are products of standardised columns over `total` rows."""
    # Products repeat one another, as a dummy does its square, but only as closely as the inputs were rounded.
    precision = Precision(inputs=1e-8, smallest_pivot=1e-18 * total, smallest_squares=0.0)
    return Solution(State.of_comoments(gram), Method(intercept=False, precision=precision))


def variance_test(regression: Regression, with_products: bool) -> ChiSquareTest:
    """n·R² of the squared residual on a constant and the features, and perhaps their products."""
    test = "White's test" if with_products else "the Breusch-Pagan test"
    (products, residual), nobs = _moments(regression, test), regression.solution.nobs
    if residual is None:
        return ChiSquareTest.of(math.nan, 0)
    basis = _standardised(regression.with_intercept)
    used = slice(None if with_products else len(basis))
    among, across = products(0, basis, basis)[used, used], products(2, residual, basis)[:, used]
    last = ExactMatrix.stacked(across.T, products(4, residual, residual)).T
    fit = _auxiliary_fit(ExactMatrix.stacked(ExactMatrix.stacked(among, across).T, last), nobs)
    level, explained = fit.whitened_target[1] ** 2, (fit.whitened_target[2:] ** 2).sum()
    defined = nobs > fit.rank and explained + fit.rss > 1e-24 * level
    return ChiSquareTest.of(nobs * explained / (explained + fit.rss) if defined else math.nan, fit.rank - 1)


def jarque_bera(regression: Regression) -> JarqueBera:
    (products, residual), nobs = _moments(regression, "the Jarque-Bera test"), regression.solution.nobs
    if residual is None:
        return JarqueBera(math.nan, math.nan, math.nan, math.nan)
    both = ExactMatrix.stacked(ExactMatrix.of(np.eye(1, residual.shape[1])), residual)  # by twos: 1, e and e²
    sums = (products(p, both, both).rounded()[p // 2, p - p // 2] for p in (1, 2, 3, 4))
    mean, m2, m3, m4 = (total / nobs for total in sums)
    variance = m2 - mean**2 if m2 - mean**2 > 1e-12 * m2 else math.nan
    skew = float(ratio(m3 - 3 * mean * m2 + 2 * mean**3, variance**1.5))
    kurtosis = float(ratio(m4 - 4 * mean * m3 + 6 * mean**2 * m2 - 3 * mean**4, variance**2))
    test = ChiSquareTest.of(nobs / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4), 2)
    return JarqueBera(test.statistic, test.pvalue, skew, kurtosis)


def linear_reset(regression: Regression) -> FTest:
    (products, residual), solution = _moments(regression, "the RESET test"), regression.centred.solution
    slopes = np.flatnonzero(solution.kept[1:]) + 1
    df = max(solution.df_resid - 1, 0)
    weight = solution.state.weight
    explained = (solution.whitened_target[slopes] ** 2).sum()
    if residual is None or explained <= 1e-28 * solution.rss:
        return FTest.of(math.nan, 0, df)
    # With an intercept this is the fitted value less its mean, whose square adds the same to the model.
    fitted = solution.loadings[-1:, slopes] @ solution.residual_map[slopes]
    fitted = fitted.scaled(np.array([math.sqrt(weight / explained)]))
    ones = ExactMatrix.of(np.eye(1, residual.shape[1]))
    columns = ExactMatrix.stacked(ones, residual, _standardised(solution), fitted)
    used = [*range(2, len(columns) - 1), -1, 1]  # of the products by twos: the model, fitted², the residual
    fit = _auxiliary_fit(products(2, columns, columns)[used, used], weight)
    return FTest.of_squares(fit.whitened_target[-1] ** 2, int(fit.kept[-1]), error_variance(fit.rss, df), df)


def influential_rows(regression: Regression, count: int, library: str) -> Data:
    regression.require("a row's influence")
    if regression.solution.method.absorbed:
        raise StreamolsError("a row's influence needs its leverage, which fixed effects hide")
    solution = regression.solution
    top = Influence(solution, whole_number("count", count, 1))
    rows = regression.rows.add_up(solution, top, "a row's influence") or []
    pulls, e, leverage, squares = np.array([row[:4] for row in rows]).reshape(-1, 4).T
    with np.errstate(divide="ignore", invalid="ignore"):
        sigma2_without = (solution.rss - squares / (1 - leverage)) / (solution.df_resid - 1)
        figures = {
            "cooks_d": pulls / (solution.rank * solution.sigma2),
            "leverage": leverage,
            "resid": e,
            "student_resid": np.sign(e) * np.sqrt(squares / (sigma2_without * (1 - leverage))),
        }
    return frame_of(library, {"origin": [r[4] for r in rows], "row": [r[5] for r in rows]}, figures)


def residuals_and_fitted(regression: Regression) -> tuple[np.ndarray, np.ndarray]:
    total, instruments = Residuals(regression.solution), regression.instruments
    if regression.rows.can_be_read_again:  # a second stage's own target is not y
        total.target = anchor_of((instruments.source if instruments else regression).solution)[-1:]
    parts = regression.rows.add_up(regression.solution, total, "a residual")
    residuals, fitted = np.hstack(parts or [np.empty((2, 0))])
    return residuals, fitted


def keeps_order(regression: Regression) -> bool:
    return has_part(regression.solution, Lags) and not regression.is_penalised


def _residual_sums(regression: Regression, what: str) -> Lags:
    """The sums of the residual over sigma, whose squares add up to `df_resid`; NaN if there is no residual."""
    regression.require(what, instruments=True)
    (lags, anchor) = part_of(regression.solution, Lags, what)
    residual = standardised_residual(regression.solution)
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
    squares = squares if squares > 1e-12 * solution.df_resid else math.nan
    return (1 - np.append(0.0, ends + sums.squared_differences()) / (2 * squares)).tolist()


def ljung_box(regression: Regression, lags: int | None = None) -> ChiSquareTest:
    correlations, nobs = autocorrelations(regression, "the Ljung-Box test")[1:], regression.solution.nobs
    most = len(correlations)
    if lags is not None and lags not in range(1, most + 1):
        raise StreamolsError(f"lags must be a whole number from 1 to the model's {most}, not {lags!r}")
    count = most if lags is None else int(lags)
    terms = ratio(np.square(correlations[:count]), nobs - np.arange(1, count + 1))
    return ChiSquareTest.of(nobs * (nobs + 2) * terms.sum(), count)
