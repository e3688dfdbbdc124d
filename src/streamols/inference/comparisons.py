"""Tests between two fits: of nested models to the same rows, and of one model to different rows."""

import math

import numpy as np

from ..errors import StreamolsError
from ..kernels.variance import error_variance
from ..solve import Solution
from .covariance import Allowance
from .distributions import FTest
from .regression import Regression
from .wald import combinations, joint_test


def _rss_excess(larger: Solution, *smaller: Solution) -> float:
    """One residual sum of squares less some others, subtracted before rounding."""
    return math.fsum([*larger.exact_rss, *(-part for solution in smaller for part in solution.exact_rss)])


def _are_of_the_same_rows(large: Regression, small: Regression) -> bool:
    """Whether the counts agree, and so do the mean and the spread of the target and of each shared feature."""
    theirs, figures = set(large.names), []
    shared = [label for label in small.labels.values() if label in theirs]
    for regression in (large, small):
        solution = regression.solution
        state = solution.state.plain.select(tuple(regression.columns(shared)))
        spreads = np.sqrt(state.squares(centred=True))
        figures.append([solution.nobs, state.weight, *state.means, *spreads])
    noise = 1e-20 * np.sqrt(state.squares(centred=False) / (state.weight or 1.0))
    return bool(np.allclose(figures[0], figures[1], rtol=1e-12, atol=[0, 0, *noise, *noise]))


def compare_f_test(large: Regression, small: Regression) -> FTest:
    for regression in (large, small):
        regression.require("an F test between models")
        regression.require_rows("an F test between models")
    if large.solution.method.absorbed != small.solution.method.absorbed:
        raise StreamolsError("the two fits must absorb the same effects; to test one, write it as C(...)")
    if not _are_of_the_same_rows(large, small):
        raise StreamolsError("the two fits are not of the same rows, weights and target")
    larger = set(large.names)
    if extra := [name for name in small.names if name not in larger]:
        raise StreamolsError(f"the restricted fit is not nested in this one, which lacks {extra[0]!r}")
    ours, gained = large.solution, large.solution.rank - small.solution.rank
    if not large.covariance.allows or not gained:
        return FTest.of_squares(_rss_excess(small.solution, ours), gained, ours.sigma2, large.uncertainty.df)
    dropped = larger.difference(small.names)
    test = joint_test(large, [name for name in large.names if name in dropped])
    if test.df_num != gained:
        raise StreamolsError("the two fits alias different columns; leave the aliased ones out of both")
    return test


def chow_test(*fits: Regression) -> FTest:
    for fit in fits:
        # Rows of one cluster, or neighbours in time, could lie on both sides.
        fit.require("the Chow test", Allowance.DECAY | Allowance.HETEROSKEDASTICITY)
        fit.require_rows("the Chow test")
        if fit.absorbed:
            raise StreamolsError("the Chow test is not available for fits with absorbed effects")
    a, b = (fit.solution for fit in fits)
    total = a.learned.plain + b.learned.plain
    # The pooled rows may have more features or levels than either side, and another baseline.
    ours, theirs = (fit.schema.design.fitted(total.names) if fit.is_whole else fit.labels for fit in fits)
    if ours != theirs or a.method.intercept != b.method.intercept:
        raise StreamolsError(f"the Chow test needs one model, not {fits[0].names} and {fits[1].names}")
    pooled = Solution(total, a.method, ours)
    if any(fit.covariance.allows for fit in fits):
        return _wald_chow_test(pooled, fits)
    gain, df = _rss_excess(pooled, a, b), a.df_resid + b.df_resid
    return FTest.of_squares(gain, a.rank + b.rank - pooled.rank, error_variance(a.rss + b.rss, df), df)


def _wald_chow_test(pooled: Solution, fits: tuple[Regression, ...]) -> FTest:
    """From the gap between the coefficients and the sum of their covariances, on the pooled fit's orthonormal axes."""
    axes = pooled.loadings[:-1, :-1].T.scaled(np.sqrt(pooled.pivots))[pooled.kept]
    places = {label: place for place, label in enumerate(pooled.labels)}
    estimated = {label for label, place in places.items() if pooled.kept[place]}
    effects, covariance = [], np.zeros((len(axes),) * 2)
    for fit in fits:
        if set(fit.names).difference(fit.aliased) != estimated:
            raise StreamolsError(
                "with robust or decayed errors, both sides must estimate the same coefficients"
            )
        own = axes[:, [places.get(label, 0) for label in fit.solution.labels]]
        whitened, effect = combinations(fit.solution, own)
        effects.append(effect)
        covariance += fit.uncertainty.covariance(whitened.rounded().T)
    df, floor = sum(fit.uncertainty.df for fit in fits), sum(fit.uncertainty.floor for fit in fits)
    return FTest.wald((effects[0] - effects[1]).rounded()[:, 0], covariance, df, floor)
