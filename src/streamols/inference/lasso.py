"""The lasso, the elastic net and non-negative least squares, from a state.

They minimise RSS + l1·Σ s·|b| + l2·Σ s²·(b − prior)², where a slope's scale s is 1 or its feature's standard
deviation. Once the slopes' signs are known, that is least squares on a state whose co-moments are shifted.

The signs come from the homotopy of Osborne, Presnell and Turlach (2000), on a tableau that is swept in double-double.
That minimises ½b'Gb − c'b + λ·Σ scale·|b|. The tableau is the upper triangle of a symmetric matrix: row 0 starts as
c, row 1 as 0, and the rest as G. While the signs stay as they are, row 0 less λ times row 1 gives the coefficients
of the swept columns, and c − Gb for the others. So the path is straight until one of those meets its bound.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..compiler.double_double import exact_product, high, rounded
from ..compiler.grids import Grid, matrix, new_matrices, scratch, size_of, span_range, spans
from ..compiler.jit import Floats, Floats2D, Floats3D, helper, kernel
from ..compiler.vectors import sqrt
from ..core.algebra import ExactMatrix
from ..core.solve import Method, Solution
from ..core.state import State, mirrored
from ..data.values import Name
from ..errors import StreamolsError

Labels = Mapping[Name, Name]  # for the fitted columns, their coefficients' names
LEADING = 2  # rows of the tableau before G
# Rows of the table of the columns' facts. The noise is that in a column's norm, and then in its entry of c − Gb.
# A column is dependent while the swept ones explain it, which keeps it within its bound.
SCALE, NOISE, GRADIENT_NOISE, SIGN, DEPENDENT = range(5)
_TIE = 1e-13
_TOO_COLLINEAR = "the features are too nearly collinear to find the exact optimum; add a little l2"


@helper
def _sweep(tableau: Grid, p: int, direction: float) -> None:
    """Bring column p into the fit, or with a direction of −1 take it out."""
    size, column = size_of(tableau), scratch(tableau)
    reciprocal = 1.0 / tableau[p, p]
    for j in range(size):
        column[0, j] = tableau[min(p, j), max(p, j)]
    for i in range(size):
        share = column[0, i] * reciprocal
        if high(share) != 0.0:
            for j in span_range(tableau, i, size):
                spans(tableau)[i, j] -= share * spans(column)[0, j]
            tableau[min(p, i), max(p, i)] = share * direction
    for j in range(p + 1, size):
        tableau[p, j] = column[0, j] * reciprocal * direction + 0.0
    tableau[p, p] = -reciprocal


@helper
def _value(tableau: Grid, j: int, level: float) -> Any:
    return tableau[0, LEADING + j] - tableau[1, LEADING + j] * level


@helper
def _slack(tableau: Grid, facts: Floats2D, j: int, sign: float, level: float) -> float:
    """How far a column is within its bound, in the units of the gradient."""
    if facts[SIGN, j]:
        return sign * rounded(_value(tableau, j, level)) / abs(high(tableau[LEADING + j, LEADING + j]))
    return rounded(exact_product(level, facts[SCALE, j]) - _value(tableau, j, level) * sign)


@helper
def _next_event(tableau: Grid, facts: Floats2D, level: float, goal: float, nonnegative: bool) -> Any:
    """The column that first meets its bound on the way down to the goal, or −1; its sign; and the level there.

    Of several at once it takes the first, which rules out cycles (Murty, 1974).
    """
    chosen, chosen_sign, highest = -1, 0.0, -1.0
    for j in range(facts.shape[1]):
        sign, noise = facts[SIGN, j], facts[GRADIENT_NOISE, j]
        margin = 0.5 * noise if sign else -noise
        if not sign:
            sign = 1.0 if nonnegative or high(_value(tableau, j, goal)) > 0.0 else -1.0
        then = _slack(tableau, facts, j, sign, goal)
        if then < margin and not facts[DEPENDENT, j]:
            now, at = _slack(tableau, facts, j, sign, level), level
            if now > _TIE * level * facts[SCALE, j] + noise:
                at = goal + (level - goal) * max(then / (then - now), 0.0)
            if at > highest:
                chosen, chosen_sign, highest = j, sign, at
    return chosen, chosen_sign, highest


@helper
def _is_dependent(tableau: Grid, facts: Floats2D, j: int) -> bool:
    """As the solver decides it: the column's residual is within its noise and that of the swept columns."""
    noise = facts[NOISE, j]
    for i in range(facts.shape[1]):
        if facts[SIGN, i]:
            noise += abs(high(tableau[LEADING + min(i, j), LEADING + max(i, j)])) * facts[NOISE, i]
    return not sqrt(high(tableau[LEADING + j, LEADING + j])) > noise


@kernel
def follow_path(slopes: Floats2D, levels: Floats, work: Floats3D, facts: Floats2D, nonnegative: bool) -> bool:
    """Write the slopes at each of the falling levels of λ. False if it finds no end.

    slopes: (levels, k). work: the tableau, of size k + 2. facts: (5, k), whose SIGN and DEPENDENT are filled in here.
    """
    tableau, count, level = matrix(work), facts.shape[1], levels[0]
    for j in range(count):
        level = max(level, 2.0 * abs(high(tableau[0, LEADING + j])) / facts[SCALE, j])
    steps_left = 1000 + 100 * count
    for place in range(len(levels)):
        while True:
            j, sign, at = _next_event(tableau, facts, level, levels[place], nonnegative)
            if j < 0:
                break
            if facts[SIGN, j]:
                _sweep(tableau, LEADING + j, -1.0)
                tableau[1, LEADING + j] -= sign * facts[SCALE, j]
                facts[SIGN, j], facts[DEPENDENT], level = 0.0, 0.0, at
                steps_left -= 1
            elif _is_dependent(tableau, facts, j):
                facts[DEPENDENT, j] = 1.0
            else:
                tableau[1, LEADING + j] += sign * facts[SCALE, j]
                _sweep(tableau, LEADING + j, 1.0)
                facts[SIGN, j], level = sign, at
            if not steps_left:
                return False
        level = levels[place]
        for j in range(count):
            slopes[place, j] = rounded(_value(tableau, j, level)) if facts[SIGN, j] else 0.0
    return True


def moments_of(state: State) -> tuple[ExactMatrix, ExactMatrix]:
    """The means of (x, y) as a row, and their co-moments."""
    comoments = mirrored(state.matrix[1 : state.size, :, 1 : state.size])
    return ExactMatrix(state.matrix[:1, :, 1 : state.size]), ExactMatrix(comoments)


class PenalisedProblem:
    """A state's sums of products of (x, y), about the means if there is an intercept, and the slopes' scales.

    Those are 1, or if `scaled` the features' standard deviations.
    """

    def __init__(self, state: State, method: Method, labels: Labels, nonnegative: bool, scaled: bool) -> None:
        self.state, self.method, self.nonnegative = state, method, nonnegative
        self.means, self.gram = moments_of(state)
        if not method.intercept:
            self.gram += self.means.T @ (ExactMatrix(state.matrix[:1, :, :1]) @ self.means)
        self.norms = np.sqrt(state.squares(centred=method.intercept))
        hidden = [method.hidden_norms.get(label, 0.0) for label in labels.values()]
        sizes, precision = np.maximum(np.sqrt(state.squares(centred=False))[:-1], hidden), method.precision
        self.noise = precision.inputs * sizes + precision.state * np.minimum(sizes, 64 * self.norms[:-1])
        self.scales = np.ones(len(labels))
        if scaled:
            varies = self.norms[:-1] > self.noise
            self.scales[varies] = self.norms[:-1][varies] / np.sqrt(state.weight)
        self.prior = np.array([method.prior.get(label, 0.0) for label in labels.values()])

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
        if not follow_path(slopes, l1 / 2, tableau, facts, self.nonnegative):
            raise StreamolsError(_TOO_COLLINEAR)
        return slopes, facts

    def shifted(self, l2: float, active: np.ndarray, pull: float | np.ndarray = 0.0) -> State:
        """The state whose least squares fit is the penalised one, with zeros for the features that are not active."""
        state, shift = self.state, self.shift(l2, pull)
        # The target's own entry bears on no slope, and this keeps its pivot from looking lost.
        shift.cells[-1, 0, -1] = self.norms[-1] ** 2 + 2 * l2 * np.sum((self.scales * self.prior) ** 2)
        sums, inner = new_matrices(state.size), np.s_[1 : state.size, :, 1 : state.size]
        sums[:] = state.matrix
        sums[inner] = (ExactMatrix(sums[inner]) + shift).cells
        places = np.where(active, np.arange(1, state.size - 1), -1)
        return State(state.names, sums).select(state.names, [*places.tolist(), state.size - 1])


class PenalisedSolution(Solution):
    """The factor is that of the shifted state. The state, the method and the RSS are the true ones."""

    def __init__(self, state: State, method: Method, labels: Labels, l1: float, *switches: bool) -> None:
        """`switches` are the last arguments of `PenalisedProblem`."""
        plain = Solution(state, method._replace(l2=0.0), labels)
        problem = PenalisedProblem(plain.state, method, labels, *switches)
        facts = problem.path(np.array([l1]), method.l2)[1] if l1 or problem.nonnegative else None
        signs = np.ones(len(labels)) if facts is None else facts[SIGN]
        bounds = l1 / 2 * problem.scales
        super().__init__(problem.shifted(method.l2, signs != 0, signs * bounds), plain.method, labels)
        residual = self.residual_map[-1:, 1:]
        products = residual @ problem.gram
        self.learned, self.known, self.state, self.method = state, plain.known, plain.state, method
        self.rank, self.rss = min(self.rank, plain.rank), max((products @ residual.T).rounded().item(), 0.0)
        if facts is not None:  # the conditions of Karush, Kuhn and Tucker, apart from the path that was taken
            gradient = products.rounded()[0, :-1] + method.l2 * problem.scales**2 * problem.prior
            excess = (gradient if problem.nonnegative else np.abs(gradient)) - bounds * (1 + 1e-14)
            is_left_out = (signs == 0) & (facts[DEPENDENT] == 0)
            has_wrong_sign = (signs * self.coefficients[1:] < 0).any()
            if has_wrong_sign or (excess > 1e6 * facts[GRADIENT_NOISE])[is_left_out].any():
                raise StreamolsError(_TOO_COLLINEAR)
