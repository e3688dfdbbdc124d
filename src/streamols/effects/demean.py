"""Demeaning: taking the fixed effects out of a state, or out of the states of groups.

With G = Z'WZ, B = D'WZ and A = D'WD, the matrix G − B'C − C'B + C'AC is the Gram matrix of Z − DC. Where C is near a
solution of AC = B, it is off by only the square of C's error. So C is found in float64, and its residual and that
matrix in double-double; and C is refined until it is good enough for every combination of the columns.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import DataError
from ..inputs.batch import NO_INTS
from ..inputs.values import Name
from ..kernels.algebra import Pairs
from ..kernels.checked_fit import TEN_DIGITS
from ..kernels.factor import FACTOR_MATRICES
from ..kernels.incidence import add_totals
from ..kernels.projection import multiply_exactly, remainders
from ..kernels.scatter import new_lines
from ..kernels.update import COUNT, LOG_WEIGHT
from ..residuals.anchored import Anchored
from ..solve import Method, Solution, fit_into, refuse_underflow
from ..states.state import State
from ..threads import Ranges
from .absorbed import WITHIN, Absorbed
from .equations import Equations, not_converged
from .level_sums import LevelSums, centred, mixed, padded_rows, products, without_singletons
from .redundancy import Redundancy

MOST_ROUNDS = 8
_ERROR = 2e-11  # allowed in each column less its effects, as a share of what the earlier columns leave of it
_NOISE_SHARE = 1e-8  # or of its rounding errors, where they leave nothing
_MARGIN = 4.0  # a solve aims this much lower, since the effects will explain some of what it is a share of


def _state(like: State, top: Pairs, gram: Pairs, left_out: np.ndarray) -> State:
    """The state of `like`'s rows less those left out. `top` has its weight and means, and `gram` its co-moments."""
    matrix, size = new_matrices(like.size), like.size
    matrix[:] = like.matrix
    matrix[1:size, :, :size], matrix[0, :, :size] = gram.cells[1:], top.cells[0]
    places = np.arange(1, size)
    lost = places[matrix[places, 0, places] <= 0]
    matrix[lost], matrix[1:size, :, lost] = 0.0, 0.0
    matrix[size, 0, COUNT] -= len(left_out)
    matrix[size + 1, 1, 0] -= len(left_out)
    matrix[size, 0, LOG_WEIGHT] -= np.log(left_out[:, 0, 0]).sum()
    return State(like.names, matrix) if len(left_out) < like.count else State.empty(like.names)


class _Projection:
    """The coefficients C of the centred columns on the dummies, and the residual B − AC, in double-double."""

    def __init__(self, equations: Equations, origin: np.ndarray) -> None:
        self._equations, self._origin, sums = equations, origin, equations.sums
        self._totals, self._span = sums.totals, sums.spans[equations.largest]
        self._others = np.delete(sums.totals, self._span, axis=0)
        self.coefficients = new_lines(len(sums.totals), sums.totals.shape[2])

    def residual(self, vector: np.ndarray | None) -> tuple[np.ndarray, Pairs]:
        """B − AC for the effects that are not eliminated, where they have the coefficients `vector`.

        The eliminated effect takes the coefficients that are best given those. With no vector the others have 0, and
        the second result is the part of the Gram matrix that the eliminated effect explains.
        """
        equations, size, width = self._equations, self._equations.sums.size, self._totals.shape[2]
        totals, largest, spans = self._totals[self._span], self.coefficients[self._span], equations.spans

        def through(ranges: Ranges) -> tuple[np.ndarray, Pairs]:
            out, between = new_lines(equations.length, width), Pairs.of(np.zeros((size, size)))
            for start, stop in ranges:
                sums, means = new_lines(stop - start, width), largest[start:stop]
                if vector is not None:
                    for table in equations.through:
                        multiply_exactly(sums, *table.between(start, stop), vector[spans[table.right]], False)
                remainders(sums, means, totals[start:stop], self._origin)
                for table in equations.through:
                    multiply_exactly(out[spans[table.right]], *table.between(start, stop), means, True)
                if vector is None:
                    between += products(sums, means, size)
            return out, between

        (out, *others), betweens = zip(*equations.shared_out(through, width), strict=True)
        for other in others:
            add_totals(out, NO_INTS, other)
        shifted = np.repeat(self._origin, equations.length, axis=0)
        if vector is not None:
            add_totals(shifted, NO_INTS, vector)
            self.coefficients[: self._span.start], self.coefficients[self._span.stop :] = np.split(
                vector, [self._span.start]
            )
            for left, right, *arrays in equations.among:
                multiply_exactly(out[spans[left]], *arrays, vector[spans[right]], False)
                multiply_exactly(out[spans[right]], *arrays, vector[spans[left]], True)
        remainders(out, np.empty_like(out), self._others, shifted)
        return out, reduce(add, betweens)


def _noise_norms(whole: State) -> np.ndarray:
    """For each column, the norm of an input whose rounding errors are as large as its own and those of its sums."""
    return np.sqrt(whole.squares(False)) + WITHIN.state / WITHIN.inputs * np.sqrt(whole.squares(True))


def demean(whole: State, sums: LevelSums, method: Method) -> Anchored[Absorbed]:
    """The state of the columns less their effects, without the singletons. `sums` are the settled sums of its rows."""
    refuse_underflow(whole, method)
    sums, left_out = without_singletons(sums, method.frequency)
    size, width, norms = whole.size, sums.totals.shape[2], _noise_norms(whole)
    origin, gram = Pairs(whole.matrix[:1, :, :size].copy()), Pairs(whole.matrix[:size, :, :size])
    origin.cells[0, :, 0] = 1.0, 0.0
    padded, overall = padded_rows(origin, width), whole.plain
    if len(left_out):
        gram -= products(*centred(left_out, padded), size)
        total = new_lines(1, width)
        add_totals(total, np.zeros(sums.sizes[0], np.int64), sums.totals[sums.spans[0]])
        gaps = centred(total, padded)
        top = origin + Pairs(gaps[1][:, :, :size])
        top.cells[0, :, 0] = total[0, :, 0]
        overall = _without_noise(_state(whole, top, gram - products(*gaps, size), left_out), norms)
    top = Pairs.of(np.zeros((1, size)))
    top.cells[0, :, 0] = overall.matrix[0, :, 0]

    equations = Equations(sums, by_weight=True)
    projection, vector = _Projection(equations, padded), new_lines(equations.length, width)
    right, between = projection.residual(None)
    hidden = dict(zip(whole.names, norms.tolist(), strict=False))
    residual, rule = right, Method(intercept=False, precision=WITHIN, hidden_norms=hidden, strict=False)
    for _ in range(MOST_ROUNDS):
        explained = between + products(right, vector, size) + products(vector, residual, size)
        within = _state(whole, top, gram - explained, left_out)
        if not equations.length:
            break
        # The columns made orthogonal, each in units of the error that it is allowed.
        fit = Solution(within, rule)
        noise = WITHIN.inputs * np.abs(fit.residual_map.rounded()[:, 1:]) @ norms
        units = (_ERROR * np.sqrt(np.append(fit.pivots, fit.rss)) + _NOISE_SHARE * noise) / _MARGIN
        units[units == 0] = math.inf
        errors = equations.zeros(size)
        errors[:, :size] = mixed(residual, fit.residual_map) / units
        if (equations.errors(errors) <= _MARGIN**2).all():
            break
        step = equations.solve(errors)[:, :size] * np.where(units < math.inf, units, 0.0)
        add_totals(vector, NO_INTS, (Pairs.of(step) @ Pairs(padded_rows(fit.loadings.T, width))).cells)
        residual = projection.residual(vector)[0]
    else:
        raise not_converged()
    absorbed = Absorbed(
        sums.levels,
        sums.counts > 0,
        projection.coefficients,
        origin,
        Redundancy.of(sums, equations),
        overall,
        len(left_out),
        hidden | {method.target: float(norms[-1])},
        tuple(dict.fromkeys(name for effect in sums.levels for name in effect.columns)),
    )
    return Anchored(whole.names, within.matrix, Pairs.of(np.eye(size)), (absorbed,))


def _without_noise(state: State, norms: np.ndarray) -> State:
    """With 0 for the features that only the singletons had, such as their own levels of a category."""
    is_real = np.sqrt(state.squares(centred=False)) > WITHIN.inputs * norms
    places = np.where(is_real, np.arange(1, state.size), -1)
    return state.select(state.names, places.tolist())


def refuse_lost_digits(whole: State, within: State, target: Name) -> None:
    """Refuse a column of which the effects leave more than its rounding errors, and yet too little to keep ten digits
    in sums over all the levels. What they leave of a column with a few extreme values may be hidden altogether."""
    left, rule = within.squares(centred=True), Method(strict=False).rule(whole.names)
    is_faint = left < TEN_DIGITS * whole.squares(centred=True)
    if not (within.weight and is_faint.any()):
        return
    is_extreme = fit_into(new_matrices(whole.size, FACTOR_MATRICES), whole, rule).extreme > 0
    labels = *whole.names, target
    for place in np.flatnonzero(is_faint & is_extreme):
        raise DataError(
            "a few extreme values swamp the other rows, which leaves the fit under ten digits; if they are a code "
            "for missing, make them NaN",
            labels[place],
        )
    for place in np.flatnonzero(is_faint & (np.sqrt(left) > WITHIN.inputs * _noise_norms(whole))):
        raise DataError(
            "it varies so much more between the effects' levels than within them that the fit would not keep ten "
            "digits; take it from an origin within each level, or use Grouped.within",
            labels[place],
        )
