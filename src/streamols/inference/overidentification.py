"""The test that instruments which are more than enough agree with one another."""

import copy
import math

import numpy as np

from ..errors import StreamolsError
from ..kernels.algebra import Pairs
from ..solve import Solution
from .distributions import ChiSquareTest
from .refits import method_for
from .regression import Regression


def is_overidentified(regression: Regression) -> bool:
    return bool((made_from := regression.instruments) and len(made_from.excluded) > len(made_from.endogenous))


def sargan(regression: Regression) -> ChiSquareTest:
    """The score test that the residual has no part along the instruments, beyond the features' projections."""
    if not (made_from := regression.instruments) or not is_overidentified(regression):
        raise StreamolsError(
            "the test of over-identification needs more instruments than endogenous features"
        )
    source, fit = made_from.source.solution.state, regression.solution
    columns, given = np.eye(source.size), len(fit.labels)
    excluded, (target, features) = (
        Pairs.of(columns[source.positions(made_from.excluded)]),
        (Pairs.of(columns[places]) for places in ([-1], [0, *source.positions(regression.labels)])),
    )
    residual, labels = (
        fit.residual_map[-1:] @ Pairs.stacked(features, target),
        regression.labels | made_from.excluded,
    )
    state = source.combined(tuple(labels), Pairs.stacked(made_from.projected, excluded, residual))
    wider = Solution(state, method_for(regression, labels), labels)
    extra = given + np.flatnonzero(wider.kept[given:])
    parts = wider.whitened_target[extra]
    if not len(extra) or not wider.df_resid:
        return ChiSquareTest.of(math.nan, len(extra))
    if not regression.covariance.allows:
        return ChiSquareTest.of(fit.nobs * (parts @ parts) / fit.rss if fit.rss else math.nan, len(extra))
    at_null = copy.copy(wider)
    at_null.score_columns = Pairs.stacked(wider.score_columns[:-1], Pairs.of(np.eye(state.size)[-1:]))
    middle = np.asarray(regression.covariance.estimate(at_null).middle)[np.ix_(extra, extra)]
    is_known = np.isfinite(middle).all() and np.linalg.matrix_rank(middle) == len(extra)
    return ChiSquareTest.of(parts @ np.linalg.solve(middle, parts) if is_known else math.nan, len(extra))
