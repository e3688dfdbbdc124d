"""An immutable snapshot of a fit. Each member is a line or two over the plain functions beside this file."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..core.residual_sums import part_of
from ..data.keys import Key
from ..data.values import Data, Name, Row, Saved, shown
from ..effects.absorbed import Absorbed
from ..errors import StreamolsError
from . import diagnostics, hypotheses, prediction, refits, summary, two_stage
from .assumptions import Assumptions, check_assumptions
from .bootstrap import WildBootstrap, wild_bootstrap
from .distributions import ChiSquareTest, FTest, TTest, t_pvalue
from .hypotheses import Restrictions
from .regression import Names, Regression, gather
from .summary import Summary, notes_on, summarise

if TYPE_CHECKING:
    from .student import StudentT


class Fitted(Protocol):
    def result(self) -> Result: ...


def fits_behind(fit: Regression) -> list[Regression]:
    """Those whose meats a result's summary needs."""
    if not fit.needs_meat:
        return []
    auxiliary = two_stage.auxiliary_fits(fit).values() if fit.instruments else ()
    return list(dict.fromkeys([fit, fit.centred, *auxiliary]))


@dataclass(frozen=True, eq=False)
class Result:
    """A fit as it stood when it was asked for. Names and definitions are statsmodels'.

    What the data leave undefined is NaN. A method that does not apply to the fit raises `StreamolsError`.

    Examples
    --------
    >>> from streamols import OLS
    >>> model = OLS()
    >>> model.learn_many({"x": [0, 1, 2, 3, 4]}, [1, 3, 2, 5, 4])
    >>> result = model.result()
    >>> result.params
    {'Intercept': 1.4, 'x': 0.8}
    >>> round(result.pvalues["x"], 4), result.rsquared
    (0.1041, 0.64)
    """

    _fit: Regression

    def __post_init__(self) -> None:
        """A snapshot takes what it needs of the rows at once, and so outlives them."""
        if self._fit.covariance.uses_scores:
            gather(fits_behind(self._fit))
        self._fit.uncertainty  # noqa: B018

    def __reduce__(self) -> tuple[type, tuple[Regression]]:
        return Result, (self._fit,)

    def __deepcopy__(self, memo: object) -> Result:
        return self

    def __repr__(self) -> str:
        return f"<Result of {shown(self.target)}: {len(self.names)} coefficients, nobs={self.nobs:.12g}>"

    # The coefficients

    @property
    def names(self) -> list[Name]:
        """The coefficients' names, in order."""
        return self._fit.names

    @property
    def params(self) -> dict[Name, float]:
        """The coefficients; NaN for an aliased one."""
        return self._fit.by_name(self._fit.solution.coefficients)

    @property
    def bse(self) -> dict[Name, float]:
        """The coefficients' standard errors."""
        return self._fit.by_name(self._fit.standard_errors)

    @property
    def tvalues(self) -> dict[Name, float]:
        return self._fit.by_name(self._fit.tvalues)

    @property
    def pvalues(self) -> dict[Name, float]:
        """Two-sided, from Student's t on `df_inference` degrees of freedom, or fewer: see `effective_clusters`."""
        # maketables takes whatever has this for a result of statsmodels, and then never reads the plug-in attributes.
        if sys._getframe(1).f_globals.get("__name__") == "maketables.extractors":
            raise AttributeError("pvalues")
        return self._fit.by_name(t_pvalue(self._fit.tvalues, self._fit.df_tests))

    def conf_int(self, alpha: float = 0.05) -> dict[Name, tuple[float, float]]:
        """The bounds of each coefficient's 1 − alpha confidence interval."""
        lower, upper = map(self._fit.by_name, self._fit.bounds(alpha))
        return {name: (lower[name], upper[name]) for name in lower}

    def cov_params(self) -> dict[Name, dict[Name, float]]:
        """The coefficients' covariance, by name and name."""
        fit = self._fit
        covariance = fit.uncertainty.covariance(fit.solution.root)
        unknown = ~fit.solution.kept | np.isnan(fit.standard_errors)
        covariance[unknown] = covariance[:, unknown] = np.nan
        return dict(zip(fit.names, map(fit.by_name, covariance[fit.first :]), strict=True))

    @property
    def cov_type(self) -> str:
        return self._fit.covariance.name

    @property
    def aliased(self) -> list[Name]:
        """The features that earlier ones explain, and that have no coefficient of their own."""
        return self._fit.aliased

    def effects(self, name: Name) -> dict[Key, float]:
        """A fixed effect's constant for each level, such as effects("firm") or effects("region^year").

        The first effect holds the intercept. Each other has 0 at its first level, in each connected part of the data.
        """
        return part_of(self._fit.solution, Absorbed, "effects")[0].by_level(self._fit.solution, name)

    @property
    def l1(self) -> float:
        return self._fit.penalty.l1

    @property
    def l2(self) -> float:
        return self._fit.solution.method.l2

    # The rows

    @property
    def target(self) -> Name:
        return self._fit.schema.target

    @property
    def nobs(self) -> float:
        """The number of rows, or with frequency weights their total."""
        return self._fit.solution.nobs

    @property
    def n_dropped(self) -> int:
        """The rows that were not learned: `n_missing`, `n_invalid`, `n_late`, `n_stray` and `n_outliers` together."""
        return self._fit.schema.ledger.n_dropped

    @property
    def n_missing(self) -> int:
        """The rows that lacked a value."""
        return self._fit.schema.ledger.n_missing

    @property
    def n_invalid(self) -> int:
        """The rows that `invalid="drop"` has skipped."""
        return self._fit.schema.ledger.n_invalid

    @property
    def n_late(self) -> int:
        """The rows that came too late for their window, or to matter under decay."""
        return self._fit.schema.ledger.n_late

    @property
    def n_stray(self) -> int:
        """The rows set aside for a time far ahead of their neighbours'."""
        return self._fit.schema.ledger.n_stray

    @property
    def n_outliers(self) -> int:
        """The rows that `outliers="drop"` has set aside."""
        return self._fit.schema.ledger.n_outliers

    @property
    def n_singletons(self) -> int:
        """The rows that were learned, but left out of this fit as the only ones of their fixed effect."""
        return absorbed.singletons if (absorbed := self._fit.absorbed) else 0

    @property
    def dropped(self) -> dict[Name, int]:
        """The cells at fault in the dropped rows, by column."""
        return self._fit.schema.ledger.dropped

    @property
    def filled(self) -> list[Name]:
        """The features that were absent from some rows, and were taken as 0 there."""
        return self._fit.filled

    # Degrees of freedom, and goodness of fit

    @property
    def rank(self) -> int:
        """How many coefficients the data determine, counting the intercept."""
        return self._fit.solution.rank

    @property
    def absorbed(self) -> int:
        """How many parameters the fixed effects have: their levels, less those that are redundant."""
        return self._fit.solution.method.absorbed

    @property
    def df_resid(self) -> float:
        return self._fit.solution.df_resid

    @property
    def df_inference(self) -> float:
        """The degrees of freedom of tests and intervals: `df_resid`, but for clusters and decay."""
        return self._fit.uncertainty.df

    @property
    def effective_clusters(self) -> dict[Name, float]:
        """G* for each coefficient that rests on few clusters. Its tests have G* − 1 degrees of freedom."""
        return self._fit.effective_clusters

    @property
    def sigma2(self) -> float:
        """The unbiased estimate of the error variance; NaN until there are more rows than coefficients."""
        return self._fit.solution.sigma2

    @property
    def ssr(self) -> float:
        """The residual sum of squares."""
        return self._fit.solution.rss

    @cached_property
    def _statistics(self) -> diagnostics.FitStatistics:
        return diagnostics.fit_statistics(self._fit)

    @property
    def df_model(self) -> int:
        """The coefficients and absorbed effects, less one for the constant."""
        return self._statistics.df_model

    @property
    def ess(self) -> float:
        """The explained sum of squares: about the mean if the model holds a constant, and otherwise about 0."""
        return self._statistics.ess

    @property
    def sigma2_ml(self) -> float:
        """The maximum likelihood estimate of the error variance, RSS / n."""
        return self._statistics.sigma2_ml

    @property
    def rsquared(self) -> float:
        """Uncentred if the model holds no constant, and of what the fixed effects leave if it has those."""
        return self._statistics.rsquared

    @property
    def rsquared_adj(self) -> float:
        return self._statistics.rsquared_adj

    @property
    def rsquared_overall(self) -> float:
        """The share that the features and any fixed effects explain together, as a fit on dummies would give it."""
        return self._statistics.rsquared_overall

    @property
    def rsquared_overall_adj(self) -> float:
        return self._statistics.rsquared_overall_adj

    @property
    def llf(self) -> float:
        """The normal log-likelihood at the coefficients and `sigma2_ml`."""
        return self._statistics.llf

    @property
    def aic(self) -> float:
        return self._statistics.aic

    @property
    def bic(self) -> float:
        return self._statistics.bic

    @property
    def fvalue(self) -> float:
        """The F statistic that a constant would do as well, from the result's own covariance."""
        return hypotheses.overall_test(self._fit).fvalue

    @property
    def f_pvalue(self) -> float:
        return hypotheses.overall_test(self._fit).pvalue

    # Predictions

    def predict_one(self, x: Row) -> float:
        return prediction.predict_one(self._fit, x)

    def predict_many(self, X: Data) -> Data:
        """Predictions for a batch, as a series of X's library."""
        return prediction.predict_many(self._fit, X)

    def predict_dist_one(self, x: Row) -> StudentT:
        """Student's t distribution of a new observation at x, of weight 1."""
        from .student import StudentT

        mean, error, _ = prediction.mean_and_spread(self._fit, x)
        return StudentT(mean, float(np.hypot(error, self.sigma2**0.5)), self.df_inference)

    def predict_interval_one(self, x: Row, alpha: float = 0.05, w: float = 1.0) -> prediction.Prediction:
        """The prediction at x with its 1 − alpha intervals. w is the new observation's precision weight."""
        return prediction.interval_one(self._fit, x, alpha, w)

    def predict_interval_many(self, X: Data, alpha: float = 0.05, w: Data = 1.0) -> Data:
        """`predict_interval_one` for a batch: a frame of X's library, or a dict of arrays for an array."""
        return prediction.interval_many(self._fit, X, alpha, w)

    # Tests of the coefficients

    def t_test(self, restriction: Restrictions, value: float = 0.0, alpha: float = 0.05) -> TTest:
        """Test one restriction: an equation such as "a - b = 1", or weights and their sum's value."""
        return hypotheses.t_test(self._fit, restriction, value, alpha)

    def f_test(self, restrictions: Restrictions, values: ArrayLike = 0.0) -> FTest:
        """Test several at once: "a = b = 0", a term such as "C(city)", a list, or a matrix and its values."""
        return hypotheses.f_test(self._fit, restrictions, values)

    def wild_bootstrap(
        self,
        restriction: Restrictions,
        value: float = 0.0,
        alpha: float = 0.05,
        reps: int = 9999,
        seed: int = 0,
    ) -> WildBootstrap:
        """`t_test` by the wild cluster bootstrap, with the null imposed. It needs errors clustered in one way.

        If the clusters have no more than `reps` patterns of signs, it takes each once.
        """
        return wild_bootstrap(self._fit, restriction, value, reps, seed, alpha)

    def ratio(
        self, numerator: Restrictions, denominator: Restrictions, alpha: float = 0.05
    ) -> hypotheses.Ratio:
        """The ratio of two combinations of coefficients, as in ratio("treated", "Intercept"), with its interval."""
        return hypotheses.ratio_of(self._fit, numerator, denominator, alpha)

    def compare_f_test(self, restricted: Result | Fitted) -> FTest:
        """Test this fit against one of the same rows that lacks some of its coefficients."""
        return hypotheses.compare_f_test(self._fit, regression_in(restricted))

    def chow_test(self, other: Result | Fitted) -> FTest:
        """Test that another fit of the same model, to other rows, has the same coefficients.

        With classical errors, either may have too few rows to be fitted alone, and both must have one variance.
        """
        return hypotheses.chow_test(self._fit, regression_in(other))

    # Other models of the same rows

    def refit(
        self,
        features: Names = None,
        *,
        target: Name = None,
        fit_intercept: bool | None = None,
        l1: float | None = None,
        l2: float | None = None,
        nonnegative: bool | None = None,
        standardize: bool | None = None,
        cov_type: str | None = None,
    ) -> Result:
        """Another model of the same rows, with no second pass. What is not given stays as it is.

        `features` names coefficients or terms. `target` may be any feature, which then leaves the features; the
        old target may be listed among them. The fit minimises RSS + l1·‖slopes‖₁ + l2·‖slopes‖², with no slope
        under 0 if `nonnegative`. With `standardize`, the penalties are on the slopes per standard deviation.
        """
        penalty = {"l1": l1, "l2": l2, "nonnegative": nonnegative, "standardize": standardize}
        return Result(
            refits.refit(self._fit, features, target, cov_type, fit_intercept=fit_intercept, **penalty)
        )

    def two_stage(self, endogenous: Names, instruments: Names) -> Result:
        """Two-stage least squares. The instruments are features of this fit, which the new one lacks."""
        return Result(two_stage.two_stage(self._fit, endogenous, instruments))

    @property
    def first_stage(self) -> dict[Name, Result]:
        """After `two_stage`: the fit of each endogenous feature on the exogenous ones and the instruments."""
        return {name: Result(fit) for name, fit in two_stage.first_stages(self._fit).items()}

    @property
    def first_stage_f(self) -> dict[Name, FTest]:
        """After `two_stage`: for each endogenous feature, the test that the instruments explain none of it."""
        return two_stage.first_stage_tests(self._fit)

    def wu_hausman(self) -> FTest:
        """After `two_stage`: test that the endogenous features are exogenous, so that least squares would do."""
        return two_stage.wu_hausman(self._fit)

    def sargan(self) -> ChiSquareTest:
        """After `two_stage`: test that the instruments agree. Under robust or clustered errors it is Hansen's J."""
        return two_stage.sargan(self._fit)

    # The rows again. These need a result from `regress`, or from `result(data=...)`.

    @cached_property
    def _by_row(self) -> tuple[np.ndarray, np.ndarray]:
        return diagnostics.residuals_and_fitted(self._fit)

    @property
    def resid(self) -> np.ndarray:
        """Each row's residual, in the source's order; NaN for a row that the fit leaves out."""
        return self._by_row[0].copy()

    @property
    def fittedvalues(self) -> np.ndarray:
        """y less `resid`, with instruments too."""
        return self._by_row[1].copy()

    def influential(self, count: int = 10, library: str = "polars") -> Data:
        """The rows with the largest Cook's distances, by file and row, with their leverage and residuals."""
        return diagnostics.influential_rows(self._fit, count, library)

    # Assumptions

    def assumptions(self, alpha: float = 0.05) -> Assumptions:
        """Check each of the classical assumptions that can be checked, and say what to do about it."""
        return check_assumptions(self._fit, alpha)

    @property
    def vif(self) -> dict[Name, float]:
        """How many times the other features inflate each slope's variance; infinite for an aliased one."""
        return diagnostics.variance_inflation(self._fit)

    @property
    def condition_number(self) -> float:
        """The ratio of the design's largest singular value to its smallest. It depends on the units."""
        return diagnostics.condition_number(self._fit)

    def het_breuschpagan(self) -> ChiSquareTest:
        """Koenker's Breusch-Pagan test that the error variance does not move with the features."""
        return diagnostics.variance_test(self._fit, with_products=False)

    def het_white(self) -> ChiSquareTest:
        """White's test that the error variance moves with neither the features nor their products."""
        return diagnostics.variance_test(self._fit, with_products=True)

    def jarque_bera(self) -> diagnostics.JarqueBera:
        """The test that the residuals have the skewness and kurtosis of a normal distribution."""
        return diagnostics.jarque_bera(self._fit)

    def linear_reset(self) -> FTest:
        """Ramsey's RESET: the F test that the square of the fitted value adds nothing to the model."""
        return diagnostics.linear_reset(self._fit)

    @property
    def durbin_watson(self) -> float:
        """Near 2 for independent errors, and lower if each is like the one before. It needs `OLS(lags=...)`."""
        return diagnostics.durbin_watson(self._fit)

    @property
    def acf(self) -> list[float]:
        """The residuals' autocorrelations, from lag 0 to the model's `lags`."""
        return diagnostics.autocorrelations(self._fit)

    def acorr_ljungbox(self, lags: int | None = None) -> ChiSquareTest:
        """The Ljung-Box test that the autocorrelations are 0 up to `lags`, by default the model's."""
        return diagnostics.ljung_box(self._fit, lags)

    # Tables

    def summary(self, alpha: float = 0.05, hide: Names = None) -> Summary:
        """The table of coefficients, with 1 − alpha intervals: text, which a notebook shows as HTML.

        `hide` names terms or coefficients to keep out of it, such as a long list of dummies.
        """
        return summarise(self._fit, alpha, hide)

    @property
    def notes(self) -> list[str]:
        """The remarks under the summary's table."""
        return notes_on(self._fit)

    def anova(self, library: str = "polars") -> Data:
        """The analysis of variance: what each term explains after those before it, then the residual."""
        return hypotheses.anova(self._fit, library)

    def to_frame(self, library: str = "polars", alpha: float = 0.05) -> Data:
        """The table of coefficients as a "polars", "pandas" or "pyarrow" frame."""
        return summary.as_frame(self._fit, library, alpha)

    def to_dict(self, alpha: float = 0.05) -> Saved:
        """The summary's numbers for JSON, under their attributes' names: names are text, and NaN is None."""
        return summary.as_json(self, self._fit, alpha)

    @property
    def __maketables_coef_table__(self) -> Data:
        return summary.maketables_coefficients(self._fit)

    def __maketables_stat__(self, key: str) -> float | str | None:
        return summary.maketables_statistic(self, self._fit, key)

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        return ["N", "r2", *["r2_within"] * bool(self._fit.absorbed)]

    @property
    def __maketables_depvar__(self) -> str:
        return str(self.target)

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(self._fit.absorbed.effects) if self._fit.absorbed else None


def regression_in(other: Result | Fitted) -> Regression:
    result = other.result() if hasattr(other, "result") else other
    if not isinstance(result, Result):
        raise StreamolsError(f"a fit is compared with a model or a result, not a {type(other).__name__}")
    return result._fit
