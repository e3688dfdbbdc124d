"""Measures of collinearity, and tests of the residuals from the fourth moments."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..inputs.values import Name
from ..kernels.algebra import Pairs
from ..residuals.fourth_moments import FourthMoments
from ..solve import Method, Precision, Solution
from ..states.state import State
from .distributions import ChiSquareTest, FTest, ratio
from .estimates import Estimates
from .robust import COV_TYPES, fourth_state


class JarqueBera(NamedTuple):
    statistic: float
    pvalue: float
    skew: float
    kurtosis: float  # 3 for a normal distribution


def _standardised(solution: Solution) -> Pairs:
    """The estimated columns made orthogonal, with a mean square of 1, as combinations of (1, x, y)."""
    kept = np.flatnonzero(solution.kept)
    return solution.residuals[kept].scaled(np.sqrt(solution.state.weight / solution.pivots[kept]))


def _auxiliary_fit(gram: Pairs, total: float) -> Solution:
    """Regress the last column on the others, which are products of standardised columns over `total` rows."""
    # Products repeat one another, as a dummy does its square, but only as closely as the inputs were rounded.
    precision = Precision(inputs=1e-8, smallest_pivot=1e-18 * total, smallest_squares=0.0)
    return Solution(State.of_comoments(gram), Method(intercept=False, precision=precision))


class Diagnostics(Estimates):
    @cached_property
    def _unpenalised(self) -> Solution:
        solution = self._solution
        return Solution(solution.state, solution.method._replace(l2=0.0)) if self.l2 else solution

    @property
    def vif(self) -> dict[Name, float]:
        """How many times the other features inflate each slope's variance; infinite for an aliased one."""
        solution = self._unpenalised
        scaled = solution.root[:, 1:] * np.sqrt(solution.state.squares(solution.method.intercept)[:-1])
        factors = np.where(solution.kept[1:], (scaled * scaled).sum(axis=0), np.inf if self.nobs else np.nan)
        return dict(zip(self._solution.labels[1:], factors.tolist(), strict=True))

    @property
    def condition_number(self) -> float:
        """The ratio of the design's largest singular value to its smallest. It depends on the units."""
        solution = self._unpenalised
        if not (self.nobs and self.names):
            return math.nan
        if not solution.kept[self._first :].all():
            return math.inf
        design = solution.loadings.rounded()[:-1, :-1] * np.sqrt(solution.pivots)
        return float(np.linalg.norm(design, 2) * np.linalg.norm(solution.root, 2))

    def _residual(self, test: str) -> tuple[FourthMoments, Pairs | None]:
        """The state and the residual, which is None if nothing is left of it but rounding."""
        self._require(test, *COV_TYPES)
        self._refuse_penalty(test)
        solution = self._solution
        state = fourth_state(solution, test)
        terms = np.abs(solution.residuals.rounded()[-1, 1:]) @ np.sqrt(state.squares(centred=False))
        if not self.df_resid > 0 or math.sqrt(solution.rss) <= 2.0**-53 * terms:
            return state, None
        return state, solution.residuals[-1:].scaled(np.array([1 / math.sqrt(self.sigma2)]))

    def _variance_test(self, test: str, products: bool) -> ChiSquareTest:
        """n·R² of the squared residual on a constant and the features, and perhaps their products."""
        state, residual = self._residual(test)
        if residual is None:
            return ChiSquareTest.of(math.nan, 0)
        basis = _standardised(Solution(state, self._solution.method._replace(intercept=True)))
        used = slice(None if products else len(basis))
        among, across = (
            state.products(0, basis, basis)[used, used],
            state.products(2, residual, basis)[:, used],
        )
        last = Pairs.stacked(across.T, state.products(4, residual, residual)).T
        fit = _auxiliary_fit(Pairs.stacked(Pairs.stacked(among, across).T, last), self.nobs)
        level, explained = fit.effects[1] ** 2, (fit.effects[2:] ** 2).sum()
        defined = self.nobs > fit.rank and explained + fit.rss > 1e-24 * level
        return ChiSquareTest.of(
            self.nobs * explained / (explained + fit.rss) if defined else math.nan, fit.rank - 1
        )

    def het_breuschpagan(self) -> ChiSquareTest:
        """Koenker's Breusch-Pagan test that the error variance does not move with the features."""
        return self._variance_test("the Breusch-Pagan test", products=False)

    def het_white(self) -> ChiSquareTest:
        """White's test that the error variance moves with neither the features nor their products."""
        return self._variance_test("White's test", products=True)

    def jarque_bera(self) -> JarqueBera:
        """The test that the residuals have the skewness and kurtosis of a normal distribution."""
        state, residual = self._residual("the Jarque-Bera test")
        if residual is None:
            return JarqueBera(math.nan, math.nan, math.nan, math.nan)
        both = Pairs.stacked(Pairs.of(np.eye(1, state.size)), residual)  # by twos: 1, e and e²
        mean, m2, m3, m4 = (
            state.products(power, both, both).rounded()[power // 2, power - power // 2] / self.nobs
            for power in (1, 2, 3, 4)
        )
        variance = m2 - mean**2 if m2 - mean**2 > 1e-12 * m2 else math.nan
        skew = float(ratio(m3 - 3 * mean * m2 + 2 * mean**3, variance**1.5))
        kurtosis = float(ratio(m4 - 4 * mean * m3 + 6 * mean**2 * m2 - 3 * mean**4, variance**2))
        test = ChiSquareTest.of(self.nobs / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4), 2)
        return JarqueBera(test.statistic, test.pvalue, skew, kurtosis)

    def linear_reset(self) -> FTest:
        """Ramsey's RESET: the F test that the square of the fitted value adds nothing to the model."""
        state, residual = self._residual("the RESET test")
        solution, slopes = self._solution, np.flatnonzero(self._solution.kept[1:]) + 1
        explained = (solution.effects[slopes] ** 2).sum()
        if residual is None or explained <= 1e-28 * solution.rss:
            return FTest.of(math.nan, 0, max(self.df_resid - 1, 0))
        # With an intercept this is the fitted value less its mean, whose square adds the same to the model.
        fitted = solution.loadings[-1:, slopes] @ solution.residuals[slopes]
        fitted = fitted.scaled(np.array([math.sqrt(state.weight / explained)]))
        columns = Pairs.stacked(Pairs.of(np.eye(1, state.size)), residual, _standardised(solution), fitted)
        used = [
            *range(2, len(columns) - 1),
            -1,
            1,
        ]  # of the products by twos: the model, fitted², the residual
        fit = _auxiliary_fit(state.products(2, columns, columns)[used, used], state.weight)
        return FTest.of_squares(fit.effects[-1] ** 2, int(fit.kept[-1]), fit.rss, self.df_resid - 1)
