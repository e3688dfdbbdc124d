"""From a state to its least squares fit. The rule that decides the rank is set here and nowhere else."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..compiler.grids import EXTRA_ROWS, new_matrices
from ..compiler.jit import LANES
from ..data.batch import NO_INTS, Batch, Piece, Split
from ..data.blocks import scratch_block
from ..data.sparse import ALL_ZEROS
from ..data.values import INTERCEPT, Name
from ..errors import DataError
from ..threads import Ranges, share_rows
from . import variance
from .algebra import ExactMatrix, combine_columns, predict_rows
from .factor import FACTOR_MATRICES, L2, Rule, find_underflow, fit_state
from .state import Decayed, State, mirrored, upper_mask
from .wide import WIDE, factorize_wide, invert_wide

_FEW_CELLS = 2**15  # a sparse batch of no more is quicker to write out in full


class Precision(NamedTuple):
    """What is noise. A column is aliased when the columns before it explain it to within that."""

    inputs: float = 2.0**-51  # relative error of a value that took a few float64 operations to make
    state: float = 2.0**-47  # square root of the co-moments' relative error, with a wide margin
    smallest_pivot: float = 1e-280  # under it, the low halves of pairs underflow
    smallest_squares: float = 1e-248  # a column under this could be aliased for its size alone: an error
    smallest_typical: float = 0.0  # so is one whose typical square, times its weight, is under this


# Decay leads any feature, in time, through every degree of near-collinearity, so it is aliased while it still has
# about ten digits. The smallest pivot leaves room for its square in the covariance, and the smallest typical square
# leaves a column a hundred half-lives before it comes to that.
UNDER_DECAY = Precision(state=2.0**-37, smallest_pivot=1e-130, smallest_squares=0.0, smallest_typical=1e-100)


class Method(NamedTuple):
    """How to fit."""

    intercept: bool = True
    l2: float = 0.0
    precision: Precision = Precision()
    target: Name = "y"  # for errors
    frequency: bool = False  # whether a weight is a count of rows
    min_periods: int = 0
    half_life: float = 0.0
    prior: Mapping[Name, float] = {}  # by label
    absorbed: int = 0  # effects that were fitted and taken out of the state; they span the constant
    hidden_norms: Mapping[Name, float] = {}  # by label: the norms that the columns had before that
    strict: bool = True  # whether a column whose digits are lost is an error

    def coefficient_names(self, labels: Iterable[Name]) -> list[Name]:
        """The features' labels, after the intercept's if there is one."""
        return [INTERCEPT, *labels] if self.intercept else list(labels)

    def rule(self, labels: Collection[Name]) -> Rule:
        """As the kernels take it, for the features that have these labels."""
        settings = self.intercept, self.l2, self.frequency, self.min_periods, self.half_life, *self.precision
        rule = np.zeros((first := len(settings)) + 2 * len(labels))
        rule[:first] = settings
        if self.prior or self.hidden_norms:
            rule[first::2] = [self.prior.get(label, 0.0) for label in labels]
            rule[first + 1 :: 2] = [self.hidden_norms.get(label, 0.0) for label in labels]
        return rule


def _underflow(column: Name) -> DataError:
    problem = "its values, or the weights, are so small that their squares underflow; rescale them"
    return DataError(problem, column)


def refuse_underflow(state: State, method: Method) -> None:
    if column := int(find_underflow(state.matrix, method.rule(state.names))):
        raise _underflow((*state.names, method.target)[column - 1])


def inverted(factor: np.ndarray) -> ExactMatrix:
    """The inverse of the transpose of a factor's unit upper triangle."""
    inverse = new_matrices(size := len(factor) - EXTRA_ROWS)
    if size > WIDE:
        invert_wide(inverse, factor, size)
    else:
        variance.invert_factor(inverse, factor)
    return ExactMatrix(inverse[:size, :, :size])


class Solved(NamedTuple):
    """What `fit_state` finds, besides the factor."""

    coefficients: np.ndarray  # 0 where aliased
    extreme: np.ndarray  # which columns have values that swamp the others
    rank: float
    rss: float
    tiny: float  # the first column that underflows, or 0
    swamped: bool
    rss_is_lost: bool


def fit_into(factor: np.ndarray, state: State, rule: Rule) -> Solved:
    """Fit a state, in a factor that is the first of FACTOR_MATRICES."""
    size = state.size
    coefficients, extreme, rank = np.empty(size - 1), np.empty(size - 1), -1.0
    if size > WIDE:
        rank = factorize_wide(factor, state.matrix, size, rule, 0.0)
        if rule[L2]:
            factorize_wide(factor, state.matrix, size, rule, rule[L2])
    return Solved(coefficients, extreme, *fit_state(factor, coefficients, extreme, state.matrix, rule, rank))


class Solution:
    """The fit of a state's target on its features, in the state's order.

    Arrays have a place for the intercept first, whether or not there is one.
    """

    def __init__(self, state: State, method: Method, labels: Mapping[Name, Name] | None = None) -> None:
        """`labels` picks the features to fit, in order, and names their coefficients; the default is all."""
        self.learned = state
        self.known = frozenset(state.names)  # those fitted, and others such as the baselines of categories
        self.state = state = state if labels is None else state.select(tuple(labels))
        self.method = method
        self.labels = (INTERCEPT, *(state.names if labels is None else labels.values()))
        self.factor = new_matrices(state.size, FACTOR_MATRICES)
        self._rule = method.rule(self.labels[1:])
        solved = fit_into(self.factor, state, self._rule)
        self.coefficients, self.extreme, rank, self.rss, tiny, swamped, self._rss_is_lost = solved
        least = method.min_periods
        self.lacks_rows = bool(least) and max(state.rows, state.weight * method.frequency) < least
        self.rank = 0 if self.lacks_rows else int(rank)
        if tiny and method.strict:
            raise _underflow((*self.labels, method.target)[int(tiny)])
        if swamped and method.strict:
            raise self.swamping()

    def swamping(self, among: np.ndarray | bool = True) -> DataError:
        """The error that names the columns, `among` the features and the target, that have extreme values."""
        columns = list(compress((*self.labels[1:], self.method.target), self.extreme * among))
        return DataError(
            f"a few extreme values in {' and '.join(map(repr, columns[:8]))} swamp the other rows, which leaves the "
            "fit under ten digits; if they are a code for missing, make them NaN",
            columns[0],
        )

    @property
    def nobs(self) -> float:
        return self.state.nobs(self.method.frequency)

    @cached_property
    def df_resid(self) -> float:
        """n − k − 1: the rows less the coefficients. Under decay, the expected weighted RSS over σ²."""
        if self.lacks_rows:
            return 0
        if isinstance(self.state, Decayed):
            meat = self.residual_moments(self.state.squared)
            return float(variance.faded_df_of(self.factor, meat, self.state.matrix, self._rule))
        return max(self.nobs - self.rank - self.method.absorbed, 0)

    @property
    def sigma2(self) -> float:
        """RSS / (n − k − 1)."""
        if self._rss_is_lost and self.method.strict:
            raise self.swamping()
        return float(variance.error_variance(self.rss, self.df_resid))

    @property
    def score_state(self) -> State | None:
        """The state whose Gram matrix is the variance of X'Wy over σ², unless that is the factored matrix."""
        penalised = self.state if self.method.l2 else None
        return self.state.squared if isinstance(self.state, Decayed) else penalised

    def recursive_residual(self, values: Mapping[Name, float], y: float, w: float) -> float:
        """The error of predicting a new row, scaled to have the variance σ²; NaN if the fit cannot foresee it."""
        if self.lacks_rows or any(value and name not in self.known for name, value in values.items()):
            return math.nan
        row = np.array([w, *(values.get(name, 0.0) for name in self.state.names), y])
        scores, work = self.score_state, new_matrices(self.state.size)
        meat = self.factor if scores is None else self.residual_moments(scores)
        return float(variance.recursive_residual_of(work, row, self.factor, meat, scores is not None))

    @property
    def pivots(self) -> np.ndarray:
        """Each column's residual sum of squares on the columns before it, or 0 if it is aliased."""
        size = self.state.size
        return self.factor[size, 0, : size - 1]

    @cached_property
    def kept(self) -> np.ndarray:
        """Which coefficients are estimated."""
        return (self.pivots > 0) & (not self.lacks_rows)

    @property
    def tss(self) -> float:
        """The target's sum of squares: about its mean with an intercept, and about 0 without."""
        target = self.state.size - 1
        centred, mean = self.state.matrix[[target, 0], 0, target].tolist()
        return centred if self.method.intercept else centred + self.state.weight * mean * mean

    @cached_property
    def scales(self) -> np.ndarray:
        return 1 / np.sqrt(np.where(self.kept, self.pivots, np.inf))

    @property
    def root(self) -> np.ndarray:
        """R with R'R = (X'WX + l2·I)⁻¹, lower triangular; X R' has orthonormal columns when l2 is 0."""
        return self.root_and_squares[0]

    @cached_property
    def root_and_squares(self) -> tuple[np.ndarray, np.ndarray]:
        """R, and the diagonal of R'R."""
        terms = len(self.labels)
        root, squares = np.zeros((terms, terms)), np.zeros(terms)
        variance.covariance_root(root, squares, self.residual_map.cells, self.factor)
        return root, squares

    def residual_moments(self, other: State) -> np.ndarray:
        """Another state's Gram matrix of this fit's residual columns: the upper triangle, as pairs."""
        out = new_matrices(self.state.size)
        variance.residual_moments_of(out, self.factor, other.select(self.state.names).matrix)
        return out

    def whiten(self, other: State) -> np.ndarray:
        """R G R' for the Gram matrix G of another state's (1, x): the meat of the sandwich R'(R G R')R."""
        terms, out = self.state.size - 1, self.residual_moments(other)
        return mirrored(mirrored(out[:terms, 0, :terms]) * self.scales * self.scales[:, None])

    @property
    def whitened_target(self) -> np.ndarray:
        """The target in whitened terms: each square is what a column explains after those before it."""
        target = self.state.size - 1
        return self.factor[:target, 0, target] * np.sqrt(self.pivots)

    @cached_property
    def residual_map(self) -> ExactMatrix:
        """Row i combines (1, x, y) into column i's residual on the earlier ones; the last is (−β, 1)."""
        return inverted(self.factor)

    @cached_property
    def loadings(self) -> ExactMatrix:
        """The inverse of `residual_map`: its row i makes column i from those residuals."""
        size = self.state.size
        identity = ExactMatrix.of(np.eye(size)).cells
        return ExactMatrix(np.where(upper_mask(size, 3), identity, self.factor[:size, :, :size].T))

    @property
    def exact_rss(self) -> list[float]:
        """The two parts of the RSS, if there is no penalty."""
        return self.factor[self.state.size, :, self.state.size - 1].tolist()

    @cached_property
    def exact_root(self) -> ExactMatrix:
        return self.residual_map[:-1, :-1].scaled(self.scales)

    @cached_property
    def score_columns(self) -> ExactMatrix:
        """The whitened columns and then the residual, as combinations of (1, x, y). A score is their product."""
        return self.residual_map.scaled(np.append(self.scales, 1.0))

    def whiten_rows(self, names: tuple[Name, ...], piece: Piece) -> np.ndarray:
        """A column R (1, x) for each row x of these features. Its squared norm is the row's leverage."""
        places = np.array([0, *self.state.positions(names)])
        mixing = np.ascontiguousarray(self.exact_root.cells[:, :, places] * (places >= 0))
        out = np.empty((len(mixing), -(-piece.length // LANES) * LANES))
        combine_columns(out, mixing, piece.table, piece.length, scratch_block(len(names)))
        return out[:, : piece.length]

    def row_batch(self, values: Mapping[Name, float]) -> Batch:
        """A batch of one checked row of features."""
        row = np.array([[values.get(name, 0.0) for name in self.state.names]])
        return Batch.of_arrays(self.state.names, [row], False)

    def predict_row(self, values: Mapping[Name, float]) -> float:
        return float(self.predict(self.row_batch(values))[0])

    def predict(self, batch: Batch, intercept: ExactMatrix | None = None) -> np.ndarray:
        """Predictions for a batch of features alone; NaN for a missing value if the batch allows those.

        An `intercept` that is given takes the place of the fit's.
        """
        factor = self.factor
        if intercept is not None:
            factor = factor.copy()
            factor[-1, :, :1] = intercept.cells[0]  # the scratch row holds the coefficients
        columns, predictions = np.array(self.state.positions(batch.names), np.int64), np.empty(batch.length)
        split, others, cost = None, NO_INTS, 0.0
        if (source := batch.sparse) and batch.length * len(columns) > _FEW_CELLS:
            split, others = Split(batch, source, source.crowded), np.where(source.crowded, -1, columns)
            batch, columns, cost = split.dense, columns[source.crowded], 3 * source.per_row

        def fill(ranges: Ranges) -> None:
            block = scratch_block(len(columns))
            for start, stop in ranges:
                piece, entries = split.piece(start, stop) if split else (batch.piece(start, stop), ALL_ZEROS)
                out = predictions[start:stop]
                if not predict_rows(out, piece.table, block, factor, columns, *entries, others):
                    batch.refuse_bad_value(piece)

        share_rows(fill, batch.length, (split or batch).step, cost + 0.5 * (len(columns) + 2))
        return predictions
