"""Choosing a penalty by leaving out one group at a time, from the groups' states alone."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from types import EllipsisType

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.groups import select_cells
from ..core.solve import Solution
from ..core.state import State
from ..data.values import Name
from ..errors import StreamolsError
from ..store.spec import checked_penalty, switch
from ..threads import share_work
from .lasso import PenalisedProblem, moments_of
from .pooling import Panel, pooled
from .refits import refit
from .regression import listed
from .result import Result

Penalties = float | Iterable[float] | None  # one, a path of them, or a path that suits the data
_PATH_LENGTH = 100


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """An entry for each penalty, from the heaviest to the lightest."""

    l1: np.ndarray
    l2: np.ndarray
    names: list[Name]
    params: np.ndarray  # (penalties, names): the fits of all the rows
    mse_path: np.ndarray  # (penalties, groups): each group's mean squared error, predicted from the others
    best: Result  # the fit of all the rows at the least `mse`

    @property
    def mse(self) -> np.ndarray:
        """The mean over the groups."""
        return self.mse_path.mean(axis=1)

    @property
    def mse_se(self) -> np.ndarray:
        """The standard error of that mean."""
        return self.mse_path.std(axis=1, ddof=1) / np.sqrt(self.mse_path.shape[1])


def _ridge_path(problem: PenalisedProblem, l2: np.ndarray) -> np.ndarray:
    """From one eigendecomposition, refined in double-double; or from the solver, where that would lose digits."""
    scales = problem.scales
    values, axes = np.linalg.eigh(problem.gram.rounded()[:-1, :-1] / scales / scales[:, None])
    is_quick = values.min(initial=np.inf) + l2 > 1e-7 * values.max(initial=0.0)
    slopes, quick = np.zeros((len(l2), len(scales))), l2[is_quick, None]
    for _ in range(2):
        step = problem.gradients(slopes[is_quick], quick) / scales @ axes / (values + quick)
        slopes[is_quick] += step @ axes.T / scales
    for place in np.flatnonzero(~is_quick):
        state = problem.shifted(l2[place], scales > 0)
        slopes[place] = Solution(state, problem.method._replace(l2=0.0)).coefficients[1:]
    return slopes


def _residuals(problem: PenalisedProblem, l1: np.ndarray, l2: np.ndarray) -> ExactMatrix:
    """For each pair of penalties, (−β, 1)."""
    if not (l1.any() or problem.nonnegative):
        slopes = _ridge_path(problem, l2)
    elif l2[0] == l2[-1]:
        slopes = problem.path(l1, l2[0])[0]
    else:
        slopes = np.concatenate([problem.path(l1[:1], each)[0] for each in l2])
    residuals = ExactMatrix.of(np.column_stack([np.zeros(len(l1)), -slopes, np.ones(len(l1))]))
    if problem.method.intercept:
        residuals.cells[:, :, :1] = -(residuals[:, 1:] @ problem.means.T).cells
    return residuals


def _given(setting: str, penalties: Penalties) -> np.ndarray:
    if not (values := listed(penalties)):
        raise StreamolsError(f"{setting} must hold at least one penalty")
    return np.array(sorted((checked_penalty(setting, value) for value in values), reverse=True))


def _paths(problem: PenalisedProblem, l1: Penalties, l2: Penalties) -> np.ndarray:
    """(2, steps): l1 and l2 at each step. It is l2 that varies unless it is one number."""
    if not isinstance(l2, numbers.Real):
        if not (l1 is None or isinstance(l1, numbers.Real)):
            raise StreamolsError("the path is of l1 or of l2, so the other must be one number")
        squares = (problem.norms[:-1] / problem.scales)[problem.norms[:-1] > problem.noise] ** 2
        most, least = (squares.max(), squares.min()) if len(squares) else (1.0, 1.0)
        l2s = np.geomspace(100 * most, 1e-6 * least, _PATH_LENGTH) if l2 is None else _given("l2", l2)
        return np.array(np.broadcast_arrays(_given("l1", l1 or 0.0), l2s))
    l2s = _given("l2", l2)
    # From just past where every slope is 0, as scikit-learn does.
    pulls = problem.gradients(np.zeros((1, len(problem.scales))), l2s[0]) / problem.scales
    heaviest = (2 * np.max(pulls if problem.nonnegative else np.abs(pulls), initial=0) or 1) * (1 + 2.0**-50)
    l1s = heaviest * np.geomspace(1, 1e-3, _PATH_LENGTH) if l1 is None else _given("l1", l1)
    return np.array(np.broadcast_arrays(l1s, l2s))


def cross_validate(
    panel: Panel, l1: Penalties, l2: Penalties | EllipsisType, nonnegative: bool, standardize: bool
) -> CrossValidation:
    panel.refuse_effects("held-out errors", "write them as C(...)")
    whole = pooled(panel, "nonrobust", None)
    whole.require_rows("cross-validation")
    state, method, labels = whole.solution.state.plain, whole.solution.method, whole.labels
    cells = select_cells(panel.cells[panel.cells[:, 0] > 0], panel.schema.layout.names, state.names)
    if len(cells) < 2:
        raise StreamolsError(f"cross-validation needs at least two groups with rows, not {len(cells)}")
    switches = switch("nonnegative", nonnegative), switch("standardize", standardize)
    problem = PenalisedProblem(state, method, labels, *switches)
    l1s, l2s = _paths(problem, l1, method.l2 if l2 is ... else l2)
    # Sums from each end, so that no group's state is ever subtracted.
    groups, empty = [State.of_cells(state.names, row) for row in cells], State.empty(state.names)
    before, after = (list(accumulate(order, initial=empty)) for order in (groups[:-1], groups[:0:-1]))
    errors, params = np.empty((len(l1s), len(groups))), np.empty((len(l1s), len(whole.names)))

    def leave_out(share: slice) -> None:
        for place in range(len(groups) + 1)[share]:
            if place == len(groups):
                params[:] = 0.0 - _residuals(problem, l1s, l2s).rounded()[:, whole.first : -1]
                continue
            others, group = before[place] + after[-1 - place], groups[place]
            # A group fewer brings l1 down in step with the RSS, as in scikit-learn's LassoCV.
            fold_l1 = l1s * others.weight / state.weight
            residuals = _residuals(PenalisedProblem(others, method, labels, *switches), fold_l1, l2s)
            errors[:, place] = _mean_squares(group, residuals)

    share_work(leave_out, np.full(len(groups) + 1, state.size**3 / 8))
    best = int(errors.mean(axis=1).argmin())
    fit = refit(whole, l1=l1s[best], l2=l2s[best], nonnegative=nonnegative, standardize=standardize)
    return CrossValidation(l1s, l2s, whole.names, params, errors, Result(fit))


def _mean_squares(state: State, residuals: ExactMatrix) -> np.ndarray:
    """Of each of these combinations of (1, x, y). What cancels does so in double-double."""
    (means, comoments), shares = moments_of(state), residuals[:, 1:]
    spread = ((shares @ comoments).rounded() * shares.rounded()).sum(axis=1)
    return np.maximum(spread, 0.0) / state.weight + (residuals[:, :1] + shares @ means.T).rounded()[:, 0] ** 2
