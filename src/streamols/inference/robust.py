"""Covariances that allow each row its own error variance."""

from dataclasses import replace

import numpy as np

from ..errors import DataError, StreamolsError
from ..inputs.values import one_of
from ..kernels.algebra import Pairs
from ..residuals.fourth_moments import FourthMoments
from ..solve import Solution
from .uncertainty import Uncertainty

COV_TYPES = ("nonrobust", "HC0", "HC1")


def fourth_state(solution: Solution, what: str) -> FourthMoments:
    """The solution's state, if it has fourth moments that can be trusted."""
    state = solution.state
    if not isinstance(state, FourthMoments):
        raise StreamolsError(f"{what} needs fourth moments: learn the rows with OLS(fourth_moments=True)")
    if not np.isfinite(state.sums.cells).all():
        raise StreamolsError(f"{what} needs fourth powers, and these overflow: rescale the largest column")
    if state.weight:
        lightness = min(state.weight / state.count, 1.0)
        labels, squares = (
            ("w", *solution.labels[1:], solution.method.target),
            [state.weight, *solution.pivots[1:], solution.rss],
        )
        for label, total in zip(labels, squares, strict=True):
            if total and total / state.weight * lightness < 1e-135:
                raise DataError(f"{what} needs its fourth powers, and they underflow; rescale it", label)
    return state


def with_cov_type(solution: Solution, uncertainty: Uncertainty, cov_type: str) -> Uncertainty:
    """The classical uncertainty itself, or White's (1980) sandwich in its place."""
    if cov_type in ("HC2", "HC3"):
        raise StreamolsError(f"{cov_type} needs each row's leverage, and so a second pass; use 'HC1'")
    if one_of("cov_type", cov_type, *COV_TYPES) == "nonrobust":
        return uncertainty
    state, terms = fourth_state(solution, f"cov_type={cov_type!r}"), solution.state.size - 1
    middle = np.full((terms, terms), np.nan)
    if uncertainty.df_resid > 0:
        whitened = solution.exact_root @ Pairs.of(np.eye(terms, terms + 1))
        upper = np.triu_indices(terms)
        middle[upper] = middle.T[upper] = state.products(4, solution.residuals[-1:], whitened).rounded()[0]
        if cov_type == "HC1":
            middle *= uncertainty.nobs / uncertainty.df_resid
    return replace(uncertainty, middle=middle, cov_type=cov_type)
