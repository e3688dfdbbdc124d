"""The classical assumptions, checked and put in plain words."""

import math
import textwrap
from typing import NamedTuple

from ..core.higher_moments import Lags
from ..core.residual_sums import has_part
from ..covariance.kinds import Allowance
from ..data.values import Saved, shown, some
from ..errors import StreamolsError
from . import diagnostics
from .distributions import FTest, checked_alpha
from .regression import Regression
from .summary import escaped, number, probability

HIGH_VIF = 10.0
_VERDICTS = {True: "no sign of trouble", False: "in doubt", None: "not checked"}
_UNTESTABLE = None, "There are too few rows or distinct values for the test, or the fit is exact.", ""
_CAVEAT = (
    "No test can show that the features are uncorrelated with the error. With very many rows, a departure too "
    "small to matter can still be significant."
)
_UNORDERED = " Independence is checked only for rows in order of time, with OLS(lags=...)."
_VARIANCE_TESTS = "Breusch-Pagan", "White"
Verdict = tuple[bool | None, str, str]


class Finding(NamedTuple):
    holds: bool | None  # None if it could not be checked
    evidence: str
    advice: str  # empty if it holds


class Assumptions(dict[str, Finding]):
    """A finding for each assumption. It prints as a report."""

    @property
    def _caveat(self) -> str:
        return _CAVEAT + _UNORDERED * ("independence" not in self)

    def __repr__(self) -> str:
        def section(name: str, holds: bool | None, *texts: str) -> str:
            paragraphs = "\n".join(textwrap.fill(text, 98, break_long_words=False) for text in texts if text)
            return f"{name.capitalize()}: {_VERDICTS[holds]}\n{textwrap.indent(paragraphs, '  ')}\n\n"

        return "".join(section(name, *self[name]) for name in self) + textwrap.fill(self._caveat, 100)

    def _repr_html_(self) -> str:
        sections = (
            f"<dt>{name.capitalize()}: {_VERDICTS[holds]}</dt><dd>{escaped(' '.join(texts))}</dd>"
            for name, (holds, *texts) in self.items()
        )
        return f"<dl>{''.join(sections)}</dl><p>{self._caveat}</p>"

    def to_dict(self) -> Saved:
        """The findings, for JSON."""
        return {name: finding._asdict() for name, finding in self.items()}


def _p(pvalue: float) -> str:
    return "p < 1e-300" if pvalue < 1e-300 else f"p = {probability(pvalue)}"


def _linearity(regression: Regression, alpha: float) -> Verdict:
    test = diagnostics.linear_reset(regression)
    if math.isnan(test.pvalue):
        return _UNTESTABLE
    p = _p(test.pvalue)
    if test.pvalue >= alpha:
        return True, f"The residuals show no curve against the fitted values (RESET, {p}).", ""
    if _constant_variance(regression, alpha)[0] is False:
        # Unequal variances multiply F by n·Σz²e² / (Σz²·Σe²), where z is the added square. That needs sixth moments,
        # but by Cauchy and Schwarz it is at most √(n·K), for the residuals' kurtosis K.
        inflation = math.sqrt(regression.solution.nobs * diagnostics.jarque_bera(regression).kurtosis)
        if not FTest.of(test.fvalue / inflation, 1, test.df_denom).pvalue < alpha:
            evidence = f"RESET finds a curve ({p}), but the changing variance alone could explain that."
            return None, evidence, "Add a square, as in I(x**2), and test it with robust errors."
    share = 100 / (1 + test.df_denom / test.fvalue)
    evidence = f"A curve in the fitted values explains {share:.2g}% of the residual variance (RESET, {p})."
    remedy = 'Add squares, interactions or logarithms, as in terms="x + I(x**2) + x:z"'
    warning = "A missing curve can also fail the checks of variance and normality."
    return False, evidence, f"{remedy}, or transform the target. {warning}"


def _collinearity(regression: Regression, alpha: float) -> Verdict:
    factors = diagnostics.variance_inflation(regression)
    if not regression.solution.df_resid > 0:
        return None, "There are too few rows to tell.", ""
    if repeated := [name for name, factor in factors.items() if math.isinf(factor)]:
        evidence = f"These are constant, or exact combinations of other features: {some(repeated)}."
        return False, evidence, "Leave them out. Predictions will not change."
    if inflated := [f"{name} ({number(factor, 3)})" for name, factor in factors.items() if factor > HIGH_VIF]:
        evidence = f"These have variance inflation factors above {HIGH_VIF:g}: {some(inflated)}."
        advice = "Predictions and p-values are still valid, but these slopes are imprecise one by one. "
        return False, evidence, advice + "Test them together with f_test, drop or combine some, or set l2."
    largest = max(factors.values(), default=1)
    return True, f"The largest variance inflation factor is {number(largest, 3)}.", ""


def _constant_variance(regression: Regression, alpha: float) -> Verdict:
    tests = {name: diagnostics.variance_test(regression, name == "White") for name in _VARIANCE_TESTS}
    pvalues = {name: test.pvalue for name, test in tests.items() if not math.isnan(test.pvalue)}
    if not pvalues:
        return _UNTESTABLE
    figures = "; ".join(f"{name}, {_p(pvalue)}" for name, pvalue in pvalues.items())
    if min(pvalues.values()) >= alpha / len(pvalues):  # two tests share the chance of a false alarm
        return True, f"The residuals' spread shows no link to the features ({figures}).", ""
    advice = 'The estimates are unbiased, but their standard errors are wrong: use result(cov_type="HC1").'
    if Allowance.HETEROSKEDASTICITY in regression.covariance.allows:
        advice = f"The {regression.covariance.name} standard errors allow for this."
    advice += " Prediction intervals stay unreliable; weights or a logarithm of the target may mend them."
    return False, f"The residuals' spread changes with the features ({figures}).", advice


def _normality(regression: Regression, alpha: float) -> Verdict:
    test = diagnostics.jarque_bera(regression)
    if math.isnan(test.pvalue):
        return _UNTESTABLE
    shape = f"The residuals have skewness {test.skew:z.2f} and kurtosis {test.kurtosis:.2f}"
    evidence = f"{shape}, where a normal distribution has 0 and 3 (Jarque-Bera, {_p(test.pvalue)})."
    if test.pvalue >= alpha:
        return True, evidence, ""
    advice = "Prediction intervals are unreliable, and so are p-values unless there are many rows. "
    return False, evidence, advice + "Look for outliers, or transform the target."


def _independence(regression: Regression, alpha: float) -> Verdict:
    test = diagnostics.ljung_box(regression)
    if math.isnan(test.pvalue):
        return _UNTESTABLE
    statistic = diagnostics.durbin_watson(regression)
    figures = f"up to lag {test.df} (Ljung-Box, {_p(test.pvalue)}; Durbin-Watson {statistic:.2f})"
    if test.pvalue >= alpha:
        return True, f"The residuals show no autocorrelation {figures}.", ""
    if Allowance.AUTOCORRELATION in regression.covariance.allows:
        advice = f"The {regression.covariance.name} standard errors allow for this, if it dies out within the lags."
    else:
        advice = 'The standard errors are wrong, and usually too small: with fourth_moments=True, use cov_type="HAC".'
    advice += " A missing trend, season or lagged feature is a common cause."
    return False, f"The residuals are autocorrelated {figures}.", advice


def check_assumptions(regression: Regression, alpha: float) -> Assumptions:
    findings, alpha = Assumptions(), checked_alpha(alpha)
    checks = {"linearity": _linearity, "no collinearity": _collinearity}
    checks |= {"constant variance": _constant_variance, "normality": _normality}
    if has_part(regression.solution, Lags):
        checks["independence"] = _independence
    for name, check in checks.items():
        try:
            findings[name] = Finding(*check(regression, alpha))
        except StreamolsError as error:
            reason = shown(error)
            findings[name] = Finding(None, f"{reason[0].upper()}{reason[1:]}.", "")
    return findings
