"""From a state to its least squares fit. The rule that decides the rank is set here and nowhere else."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .compiler.grids import EXTRA_ROWS, new_matrices
from .compiler.jit import LANES
from .errors import DataError, StreamolsError
from .inputs.batch import Batch, Piece
from .inputs.intake import INTERCEPT
from .inputs.values import Name
from .kernels.algebra import Pairs
from .kernels.blocks import scratch_block
from .kernels.combine import combine_columns
from .kernels.factor import FACTOR_MATRICES, Rule, find_underflow, fit_state
from .kernels.inverse import covariance_root, invert_factor, residual_moments_of
from .kernels.predict import predict_rows
from .kernels.screening import LIMIT
from .states.state import State
from .threads import Ranges, share_rows


class Precision(NamedTuple):
    """What is noise. A column is aliased when the columns before it explain it to within that."""

    inputs: float = 2.0**-51  # relative error of a value that took a few float64 operations to make
    state: float = 2.0**-47  # square root of the co-moments' relative error, with a wide margin
    smallest_pivot: float = 1e-280  # under it, the low halves of pairs underflow
    smallest_squares: float = 1e-248  # a column under this could be aliased for its size alone: an error


class Method(NamedTuple):
    """How to fit."""

    intercept: bool = True
    l2: float = 0.0
    precision: Precision = Precision()
    target: Name = "y"  # for errors

    @property
    def rule(self) -> Rule:
        return float(self.intercept), self.l2, *self.precision


def checked_l2(l2: float) -> float:
    if not isinstance(l2, numbers.Real) or not 0 <= float(l2) <= LIMIT:
        raise StreamolsError(f"l2 must be a finite number, 0 or more, not {l2!r}")
    return float(l2)


def refuse_underflow(state: State, method: Method) -> None:
    if column := find_underflow(state.matrix, method.precision.smallest_squares):
        problem = "its values, or the weights, are so small that their squares underflow; rescale them"
        raise DataError(problem, (*state.names, method.target)[column - 1])


def inverse_of(factor: np.ndarray) -> Pairs:
    """The inverse of the transpose of a factor's unit upper triangle."""
    size = len(factor) - EXTRA_ROWS
    inverse = new_matrices(size)
    invert_factor(inverse, factor)
    return Pairs(inverse[:size, :, :size])


class Solution:
    """The fit of a state's target on its features, in the state's order.

    Arrays have a place for the intercept first, whether or not there is one.
    """

    def __init__(self, state: State, method: Method, labels: Mapping[Name, Name] | None = None) -> None:
        """`labels` picks the features to fit, in order, and names their coefficients; the default is all."""
        self.learned = state
        self.state = state = state if labels is None else state.select(tuple(labels))
        self.method = method
        self.labels = (INTERCEPT, *(state.names if labels is None else labels.values()))
        self.factor = new_matrices(state.size, FACTOR_MATRICES)
        self.coefficients = np.empty(state.size - 1)  # 0 where aliased
        refuse_underflow(state, method)
        rank, rss = fit_state(self.factor, self.coefficients, state.matrix, method.rule)
        self.rank, self.rss = int(rank), float(rss)

    @cached_property
    def known(self) -> frozenset[Name]:
        """The columns learned: those fitted, and others such as the baselines of categories."""
        return frozenset(self.learned.names)

    @property
    def pivots(self) -> np.ndarray:
        """Each column's residual sum of squares on the columns before it, or 0 if it is aliased."""
        size = self.state.size
        return self.factor[size, 0, : size - 1]

    @cached_property
    def kept(self) -> np.ndarray:
        """Which coefficients are estimated."""
        return self.pivots > 0

    @property
    def tss(self) -> float:
        """The target's sum of squares: about its mean with an intercept, and about 0 without."""
        target = self.state.size - 1
        centred, mean = self.state.matrix[[target, 0], 0, target].tolist()
        return centred if self.method.intercept else centred + self.state.weight * mean * mean

    @cached_property
    def scales(self) -> np.ndarray:
        return 1 / np.sqrt(np.where(self.kept, self.pivots, np.inf))

    @cached_property
    def root(self) -> np.ndarray:
        """R with R'R = (X'WX + l2·I)⁻¹, lower triangular; X R' has orthonormal columns when l2 is 0."""
        root = np.zeros((len(self.labels),) * 2)
        covariance_root(root, np.empty_like(self.factor), self.factor)
        return root

    def residual_moments(self, other: State) -> np.ndarray:
        """Another state's Gram matrix of this fit's residual columns: the upper triangle, as pairs."""
        out = new_matrices(self.state.size)
        residual_moments_of(out, self.factor, other.select(self.state.names).matrix)
        return out

    def whiten(self, other: State) -> np.ndarray:
        """R G R' for the Gram matrix G of another state's (1, x): the middle of a sandwich R'(R G R')R."""
        terms, out = self.state.size - 1, self.residual_moments(other)
        upper = np.triu(out[:terms, 0, :terms]) * self.scales * self.scales[:, None]
        return upper + np.triu(upper, 1).T

    @property
    def effects(self) -> np.ndarray:
        """The target in whitened terms: each square is what a column explains after those before it."""
        target = self.state.size - 1
        return self.factor[:target, 0, target] * np.sqrt(self.pivots)

    @cached_property
    def residuals(self) -> Pairs:
        """Row i combines (1, x, y) into column i's residual on the earlier ones; the last is (−β, 1)."""
        return inverse_of(self.factor)

    @cached_property
    def loadings(self) -> Pairs:
        """The inverse of `residuals`: its row i makes column i from those residuals."""
        size = self.state.size
        cells = np.where(np.tri(size, k=-1, dtype=bool)[:, None, :], self.factor[:size, :, :size].T, 0.0)
        cells[:, 0] += np.eye(size)
        return Pairs(cells)

    @property
    def exact_rss(self) -> list[float]:
        """The two parts of the RSS, if there is no penalty."""
        return self.factor[self.state.size, :, self.state.size - 1].tolist()

    @cached_property
    def exact_root(self) -> Pairs:
        return self.residuals[:-1, :-1].scaled(self.scales)

    def whiten_rows(self, names: tuple[Name, ...], piece: Piece) -> np.ndarray:
        """A column R (1, x) for each row x of these features. Its squared norm is the row's leverage."""
        places = np.array([0, *self.state.positions(names)])
        mixing = np.ascontiguousarray(self.exact_root.cells[:, :, places] * (places >= 0))
        out = np.empty((len(mixing), -(-piece.length // LANES) * LANES))
        combine_columns(out, mixing, piece.table, piece.length, scratch_block(len(names)))
        return out[:, : piece.length]

    def predict_rows(self, rows: np.ndarray) -> np.ndarray:
        """Predictions for a float64 array of all the features."""
        return self.predict(Batch.of_arrays(self.state.names, [rows], weighted=False))

    def predict(self, batch: Batch) -> np.ndarray:
        """Predictions for a batch of features alone; NaN for a missing value if the batch allows those."""
        columns = np.array(self.state.positions(batch.names), np.int64)
        predictions = np.empty(batch.length)

        def fill(ranges: Ranges) -> None:
            block = scratch_block(len(columns))
            for start, stop in ranges:
                piece = batch.piece(start, stop)
                if not predict_rows(predictions[start:stop], piece.table, block, self.factor, columns):
                    batch.refuse_bad_value(piece)

        share_rows(fill, batch.length, batch.step, 0.5 * (len(columns) + 2))
        return predictions
