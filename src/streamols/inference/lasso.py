"""The lasso, the elastic net and non-negative least squares, from a state.

They minimise RSS + l1·Σ s·|b| + l2·Σ s²·(b − prior)², where a slope's scale s is 1 or its feature's standard
deviation. Once the slopes' signs are known, that is least squares on a state whose co-moments are shifted.
"""

from collections.abc import Mapping

import numpy as np

from ..compiler.grids import new_matrices
from ..core.algebra import ExactMatrix
from ..core.solve import Method, Solution
from ..core.state import State
from ..data.values import Name
from ..errors import StreamolsError
from .lasso_kernels import DEPENDENT, GRADIENT_NOISE, LEADING, NOISE, SCALE, SIGN, follow_path
from .regression import Penalty


def moments_of(state: State) -> tuple[ExactMatrix, ExactMatrix]:
    """The means of (x, y) as a row, and their co-moments."""
    upper = state.matrix[1 : state.size, :, 1 : state.size]
    comoments = np.where(np.tri(len(upper), dtype=bool)[:, None], upper.T, upper)
    return ExactMatrix(state.matrix[:1, :, 1 : state.size]), ExactMatrix(comoments)


class PenalisedProblem:
    """A state's sums of products of (x, y), about the means if there is an intercept, and the slopes' scales."""

    def __init__(self, state: State, method: Method, labels: tuple[Name, ...], penalty: Penalty) -> None:
        self.state, self.method, self.penalty = state, method, penalty
        self.means, self.gram = moments_of(state)
        if not method.intercept:
            self.gram += self.means.T @ (ExactMatrix(state.matrix[:1, :, :1]) @ self.means)
        self.norms = np.sqrt(state.squares(centred=method.intercept))
        hidden = [method.hidden_norms.get(label, 0.0) for label in labels]
        sizes, precision = np.maximum(np.sqrt(state.squares(centred=False))[:-1], hidden), method.precision
        self.noise = precision.inputs * sizes + precision.state * np.minimum(sizes, 64 * self.norms[:-1])
        self.scales = np.ones(len(labels))
        if penalty.standardize:
            varies = self.norms[:-1] > self.noise
            self.scales[varies] = self.norms[:-1][varies] / np.sqrt(state.weight)
        self.prior = np.array([method.prior.get(label, 0.0) for label in labels])

    def gradients(self, slopes: np.ndarray, l2: float | np.ndarray) -> np.ndarray:
        """For each row of slopes, X'We less the ridge's pull. It is ±l1·s/2 where a slope is not 0."""
        residuals = ExactMatrix.of(np.column_stack([-slopes, np.ones(len(slopes))]))
        return (residuals @ self.gram).rounded()[:, :-1] - l2 * self.scales**2 * (slopes - self.prior)

    def shift(self, l2: float, pull: float | np.ndarray = 0.0) -> ExactMatrix:
        """What the ridge, and a pull on each slope, add to the sums of products."""
        ridge = l2 * self.scales**2
        shift = np.diag(np.append(ridge, 0.0))
        shift[:-1, -1] = shift[-1, :-1] = ridge * self.prior - pull
        return ExactMatrix.of(shift)

    def path(self, l1: np.ndarray, l2: float) -> tuple[np.ndarray, np.ndarray]:
        """The slopes at each of some falling values of l1, and the kernel's facts of the columns at the last."""
        count, gram = len(self.scales), (self.gram + self.shift(l2) if l2 else self.gram).cells
        tableau, features = new_matrices(LEADING + count), slice(LEADING, LEADING + count)
        tableau[0, :, features], tableau[features, :, features] = gram[-1, :, :-1], gram[:-1, :, :-1]
        slopes, facts = np.empty((len(l1), count)), np.zeros((DEPENDENT + 1, count))
        facts[SCALE] = self.scales
        facts[NOISE] = np.maximum(self.noise, self.method.precision.smallest_pivot**0.5)
        facts[GRADIENT_NOISE] = 1e-27 * self.norms[:-1] * self.norms[-1]
        if not follow_path(slopes, l1 / 2, tableau, facts, self.penalty.nonnegative):
            raise _too_collinear()
        return slopes, facts

    def shifted(self, l2: float, active: np.ndarray, pull: float | np.ndarray = 0.0) -> State:
        """The state whose least squares fit is the penalised one, with zeros for the features that are not active."""
        state, shift = self.state, self.shift(l2, pull)
        # The target's own entry bears on no slope, and this keeps its pivot from looking lost.
        shift.cells[-1, 0, -1] = self.norms[-1] ** 2 + 2 * l2 * np.sum((self.scales * self.prior) ** 2)
        matrix, inner = new_matrices(state.size), np.s_[1 : state.size, :, 1 : state.size]
        matrix[:] = state.matrix
        matrix[inner] = (ExactMatrix(matrix[inner]) + shift).cells
        places = np.where(active, np.arange(1, state.size - 1), -1)
        return State(state.names, matrix).select(state.names, [*places.tolist(), state.size - 1])


def _too_collinear() -> StreamolsError:
    return StreamolsError("the features are too nearly collinear to find the exact optimum; add a little l2")


class PenalisedSolution(Solution):
    """The factor is that of the shifted state. The state, the method and the RSS are the true ones."""

    def __init__(self, state: State, method: Method, labels: Mapping[Name, Name], penalty: Penalty) -> None:
        plain = Solution(state, method._replace(l2=0.0), labels)
        problem = PenalisedProblem(plain.state, method, plain.labels[1:], penalty)
        facts = problem.path(np.array([penalty.l1]), method.l2)[1] if penalty.selects else None
        signs = np.ones(len(labels)) if facts is None else facts[SIGN]
        bounds = penalty.l1 / 2 * problem.scales
        super().__init__(problem.shifted(method.l2, signs != 0, signs * bounds), plain.method, labels)
        residual = self.residual_map[-1:, 1:]
        products = residual @ problem.gram
        self.learned, self.known, self.state, self.method = state, plain.known, plain.state, method
        self.rank, self.rss = min(self.rank, plain.rank), max((products @ residual.T).rounded().item(), 0.0)
        if facts is not None:  # the conditions of Karush, Kuhn and Tucker, apart from the path that was taken
            gradient = products.rounded()[0, :-1] + method.l2 * problem.scales**2 * problem.prior
            excess = (gradient if penalty.nonnegative else np.abs(gradient)) - bounds * (1 + 1e-14)
            is_left_out = (signs == 0) & (facts[DEPENDENT] == 0)
            if (excess > 1e6 * facts[GRADIENT_NOISE])[is_left_out].any() or (
                signs * self.coefficients[1:] < 0
            ).any():
                raise _too_collinear()
