"""Tests and intervals for linear combinations of the coefficients, from the fit's own covariance."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import StreamolsError
from ..inputs.values import Name
from ..kernels.algebra import Pairs
from ..solve import Method, Solution
from ..states.state import State
from .distributions import FTest, TTest, ratio, t_critical, t_pvalue
from .regression import Regression
from .restrictions import Restrictions, read_restrictions


class Ratio(NamedTuple):
    """`sd` is the delta method's. The interval is Fieller's, and is infinite if the denominator may be 0."""

    estimate: float
    sd: float
    ci_lower: float
    ci_upper: float


def combinations(solution: Solution, rows: Pairs) -> tuple[Pairs, Pairs]:
    """For a matrix A: its rows whitened, and the estimates Aβ."""
    return rows @ solution.exact_root.T, rows @ -solution.residual_map[-1:, :-1].T


def _restricted(regression: Regression, given: Restrictions, values: ArrayLike) -> tuple[Pairs, Pairs, Pairs]:
    """For Aβ = q: the whitened rows of A, the estimates Aβ, and q."""
    regression.require("a test", instruments=True)
    regression.require_rows("a test")
    solution, aliased = regression.solution, set(regression.aliased)
    terms = {term: [n for n in own.values() if n not in aliased] for term, own in regression.terms.items()}
    weights, values = read_restrictions(given, values, regression.names, terms)
    weights = np.pad(weights, [(0, 0), (regression.first, 0)])
    for place in np.flatnonzero(weights.any(axis=0) & ~solution.kept):
        raise StreamolsError(f"{solution.labels[place]!r} is aliased, so it has no coefficient to test")
    return *combinations(solution, Pairs.of(weights)), Pairs.of(values[:, None])


def t_test(regression: Regression, restriction: Restrictions, value: float, alpha: float) -> TTest:
    whitened, effect, values = _restricted(regression, restriction, value)
    if len(values) != 1:
        raise StreamolsError(f"t_test takes one restriction, not {len(values)}; f_test takes several")
    sd, df = regression.uncertainty.standard_errors(whitened.rounded().T).item(), regression.df_tests
    t = float(ratio((effect - values).rounded().item(), sd))
    estimate, margin = effect.rounded().item(), t_critical(alpha, df) * sd
    return TTest(estimate, sd, t, float(t_pvalue(t, df)), df, estimate - margin, estimate + margin)


def f_test(regression: Regression, restrictions: Restrictions, values: ArrayLike = 0.0) -> FTest:
    whitened, effects, wanted = _restricted(regression, restrictions, values)
    # Orthonormal restrictions first: those on an intercept and on a timestamp are all but parallel.
    padded = Pairs.stacked(whitened, Pairs.of(np.zeros((1, whitened.shape[1]))))
    overlap = Solution(State.of_comoments(padded @ padded.T), Method(intercept=False))
    if overlap.rank < len(wanted):
        raise StreamolsError("the restrictions repeat or contradict one another")
    root, uncertainty = overlap.exact_root[1:, 1:], regression.uncertainty
    gaps, covariance = root @ (effects - wanted), uncertainty.covariance((root @ whitened).rounded().T)
    return FTest.wald(gaps.rounded()[:, 0], covariance, uncertainty.df, uncertainty.floor)


def joint_test(regression: Regression, labels: Iterable[Name]) -> FTest:
    """That these coefficients are 0, leaving out those that are aliased."""
    aliased = set(regression.aliased)
    rows = [{label: 1.0} for label in labels if label not in aliased]
    return f_test(regression, rows) if rows else FTest.of(math.nan, 0, regression.uncertainty.df)


def ratio_of(
    regression: Regression, numerator: Restrictions, denominator: Restrictions, alpha: float
) -> Ratio:
    sides = [_restricted(regression, side, 0.0) for side in (numerator, denominator)]
    if any(len(values) != 1 for _, _, values in sides):
        raise StreamolsError("a ratio takes one combination of coefficients above the line, and one below")
    above, below = ((effect - values).rounded().item() for _, effect, values in sides)
    if not below:
        return Ratio(math.nan, math.nan, -math.inf, math.inf)
    # With r the estimate, the interval is the r + d for which (above − r·below) − d·below is not significant.
    estimate, critical = above / below, t_critical(alpha, regression.df_tests)
    whitened = (
        Pairs.of([[1.0, -estimate], [0.0, 1.0]]) @ Pairs.stacked(sides[0][0], sides[1][0])
    ).rounded().T / below
    sd = regression.uncertainty.standard_errors(whitened).item(0)
    shared, relative = critical**2 * regression.uncertainty.covariance(whitened)[1]
    if relative >= 1:
        return Ratio(estimate, sd, -math.inf, math.inf)
    reach = math.sqrt(shared**2 + (1 - relative) * (critical * sd) ** 2)
    return Ratio(
        estimate, sd, *(float(estimate + (side - shared) / (1 - relative)) for side in (-reach, reach))
    )
