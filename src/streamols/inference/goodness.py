"""How well a model fits: sums of squares, the overall F test and the likelihood."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..inputs.outputs import term_frame
from ..inputs.values import Name
from .distributions import FTest, ratio
from .estimates import Estimates


class Goodness(Estimates):
    @property
    def _slopes(self) -> np.ndarray:
        """The places of the estimated slopes in the solution's arrays."""
        return np.flatnonzero(self._solution.kept[1:]) + 1

    @property
    def _constants(self) -> int:
        """The degrees of freedom that the total sum of squares has lost."""
        return self.absorbed + int(self._solution.kept[0])

    @property
    def _tss(self) -> float:
        return self._solution.tss

    @property
    def df_model(self) -> int:
        """The coefficients and absorbed effects, less one for the constant."""
        return self.rank + self.absorbed - bool(self._constants)

    @property
    def ssr(self) -> float:
        """The residual sum of squares."""
        return self._solution.rss

    @property
    def ess(self) -> float:
        """The explained sum of squares: about the mean with an intercept, and about 0 without."""
        if self.l2 or not self._least_squares:
            return self._tss - self.ssr
        return float((self._solution.effects[1:] ** 2).sum())

    @property
    def sigma2_ml(self) -> float:
        """The maximum likelihood estimate of the error variance, RSS / n."""
        return self.ssr / self.nobs if self.nobs else math.nan

    @property
    def rsquared(self) -> float:
        """Uncentred without an intercept, and within the groups where effects were absorbed."""
        if not self._tss > 0:
            return math.nan
        unexplained = self.ssr / self._tss
        return 1 - unexplained if unexplained < 0.9 else self.ess / self._tss

    @property
    def rsquared_adj(self) -> float:
        if self.l2 or not self.df_resid > 0:
            return math.nan
        spent = self.nobs - self._constants - self.df_resid
        return self.rsquared - float(ratio(self.ssr, self._tss)) * spent / self.df_resid

    @property
    def _overall(self) -> FTest:
        slopes, uncertainty = self._slopes, self._uncertainty
        effects = self._solution.effects[slopes]
        if self.l2:
            return FTest(math.nan, math.nan, len(slopes), self.df_inference)
        if uncertainty.middle is None:
            return FTest.of(
                ratio(effects @ effects, len(slopes) * self.sigma2), len(slopes), self.df_inference
            )
        return FTest.wald(effects, uncertainty.middle[np.ix_(slopes, slopes)], self.df_inference)

    @property
    def fvalue(self) -> float:
        """The F statistic that all slopes are 0, from the result's own covariance."""
        return self._overall.fvalue

    @property
    def f_pvalue(self) -> float:
        return self._overall.pvalue

    @property
    def llf(self) -> float:
        """The normal log-likelihood at the coefficients and `sigma2_ml`."""
        with np.errstate(divide="ignore"):
            per_row = float(np.log(2 * math.pi * self.sigma2_ml)) + 1
        return (self._uncertainty.log_weight - self.nobs * per_row) / 2 if self.df_resid > 0 else math.nan

    def _criterion(self, price: float) -> float:
        return math.nan if self.l2 else price * (self.rank + self.absorbed) - 2 * self.llf

    @property
    def aic(self) -> float:
        return self._criterion(2.0)

    @property
    def bic(self) -> float:
        return self._criterion(math.log(self.nobs) if self.nobs else math.nan)

    def anova(self, library: str = "polars") -> Any:
        """The analysis of variance: what each term explains after those before it, then the residual."""
        self._require("the analysis of variance", "nonrobust")
        self._refuse_penalty("the analysis of variance")
        squares: dict[Name, list[float]] = {}
        solution = self._solution
        terms, effects = self._schema.design.terms_of(solution.known), solution.effects
        for place in self._slopes:
            term = terms.get(solution.state.names[place - 1], solution.labels[place])
            squares.setdefault(term, []).append(effects[place] ** 2)
        df = [*map(len, squares.values()), self.df_resid]
        sums = [*map(sum, squares.values()), self.ssr]
        tests = [FTest.of_squares(sum(s), len(s), self.ssr, self.df_resid) for s in squares.values()]
        columns = {
            "df": df,
            "sum_sq": sums,
            "mean_sq": [*ratio(sums[:-1], df[:-1]), self.sigma2],
            "F": [*(test.fvalue for test in tests), math.nan],
            "PR(>F)": [*(test.pvalue for test in tests), math.nan],
        }
        return term_frame([*squares, "Residual"], columns, library)
