"""Demeaning: taking the fixed effects out of a state, or out of the states of groups whose keys are the effects.

With G = Z'WZ, B = D'WZ and A = D'WD, the matrix G − B'C − C'B + C'AC is the Gram matrix of Z − DC. Where C is near a
solution of AC = B, it is off by only the square of C's error. So C is found in float64, and its residual and that
matrix in double-double; and C is refined until it is good enough for every combination of the columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ..compiler.grids import new_matrices
from ..core.algebra import ExactMatrix
from ..core.factor import FACTOR_MATRICES, TEN_DIGITS
from ..core.groups import select_cells, sum_cells
from ..core.residual_sums import Anchored
from ..core.scatter import zero_sums
from ..core.solve import Method, Solution, fit_into, refuse_underflow
from ..core.state import State
from ..core.update import COUNT, LOG_WEIGHT
from ..data.batch import NO_INTS
from ..data.key_index import KeyColumns, Levels
from ..data.values import Name
from ..errors import DataError
from ..threads import Ranges
from .absorbed import WITHIN, Absorbed
from .equations import Equations, Redundancy, not_converged
from .kernels import HIGH, LOW, ROWS, add_totals, multiply_exactly, remainders
from .level_sums import (
    LevelSums,
    PairList,
    PairTables,
    bounds_of,
    centred,
    mixed,
    padded_rows,
    products,
    without_singletons,
)

MOST_ROUNDS = 8
_ERROR = 2e-11  # allowed in each column less its effects, as a share of what the earlier columns leave of it
_NOISE_SHARE = 1e-8  # or of its rounding errors, where they leave nothing
_MARGIN = 4.0  # a solve aims this much lower, since the effects will explain some of what it is a share of


def _state(like: State, top: ExactMatrix, gram: ExactMatrix, left_out: np.ndarray) -> State:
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
        self.coefficients = zero_sums(len(sums.totals), sums.totals.shape[2])

    def residual(self, vector: np.ndarray | None) -> tuple[np.ndarray, ExactMatrix]:
        """B − AC for the effects that are not eliminated, where they have the coefficients `vector`.

        The eliminated effect takes the coefficients that are best given those. With no vector the others have 0, and
        the second result is the part of the Gram matrix that the eliminated effect explains.
        """
        equations, size, width = self._equations, self._equations.sums.size, self._totals.shape[2]
        totals, largest, spans = self._totals[self._span], self.coefficients[self._span], equations.spans

        def through(ranges: Ranges) -> tuple[np.ndarray, ExactMatrix]:
            out, between = zero_sums(equations.length, width), ExactMatrix.of(np.zeros((size, size)))
            for start, stop in ranges:
                sums, means = zero_sums(stop - start, width), largest[start:stop]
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
    origin, gram = ExactMatrix(whole.matrix[:1, :, :size].copy()), ExactMatrix(whole.matrix[:size, :, :size])
    origin.cells[0, :, 0] = 1.0, 0.0
    padded, overall = padded_rows(origin, width), whole.plain
    if len(left_out):
        gram -= products(*centred(left_out, padded), size)
        total = zero_sums(1, width)
        add_totals(total, np.zeros(sums.sizes[0], np.int64), sums.totals[sums.spans[0]])
        gaps = centred(total, padded)
        top = origin + ExactMatrix(gaps[1][:, :, :size])
        top.cells[0, :, 0] = total[0, :, 0]
        overall = _without_noise(_state(whole, top, gram - products(*gaps, size), left_out), norms)
    top = ExactMatrix.of(np.zeros((1, size)))
    top.cells[0, :, 0] = overall.matrix[0, :, 0]

    equations = Equations(sums, by_weight=True)
    projection, vector = _Projection(equations, padded), zero_sums(equations.length, width)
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
        add_totals(
            vector, NO_INTS, (ExactMatrix.of(step) @ ExactMatrix(padded_rows(fit.loadings.T, width))).cells
        )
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
    return Anchored(whole.names, within.matrix, ExactMatrix.of(np.eye(size)), (absorbed,))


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


_COUNT = 6  # where the cells of a state without features have its count of rows


class AbsorbedGroups(NamedTuple):
    absorbed: Absorbed
    kept: np.ndarray  # which groups are not singletons
    cells: np.ndarray  # of those, with the effects taken out of their means
    levels: np.ndarray  # of those, for each effect


def _level_sums(
    names: tuple[Name, ...], cells: np.ndarray, keys: KeyColumns, effects: Sequence[tuple[Name, ...]]
) -> tuple[LevelSums, np.ndarray, np.ndarray]:
    """The groups' sums by level, each group's level of each effect, and each group's (1, means)."""
    size, levels = len(names) + 2, tuple(map(Levels, effects))
    codes, bounds = np.array([effect.add(keys) for effect in levels], np.int32), bounds_of(levels)
    tallies = np.empty((len(cells), LOW + 1))
    tallies[:, ROWS], tallies[:, HIGH:] = select_cells(cells, names, ())[:, _COUNT], cells[:, :2]
    means, totals = zero_sums(len(cells), size + 1), zero_sums(bounds[-1], size + 1)
    means[:, 0, 0], means[:, :, 1:size] = 1.0, cells[:, 2 : 2 * size].reshape(-1, size - 1, 2).swapaxes(1, 2)
    for places in codes + bounds[:-1, None].astype(np.int32):
        multiply_exactly(totals, np.arange(len(cells) + 1), places, tallies, means, True)
        totals[:, 0, size] += np.bincount(places, tallies[:, ROWS], len(totals))
    if (tallies[:, ROWS] == tallies[:, HIGH]).all() and not tallies[:, LOW].any():
        tallies = tallies[:, :HIGH].copy()
    pairs = PairTables((), (PairList(dict(enumerate(codes)), tallies),), len(cells)).joined(
        list(map(len, levels))
    )
    return LevelSums(names, levels, totals, pairs), codes, means


def demean_groups(
    names: tuple[Name, ...],
    cells: np.ndarray,
    keys: KeyColumns,
    effects: Sequence[tuple[Name, ...]],
    method: Method,
) -> AbsorbedGroups:
    """Each group keeps its own co-moments, so however far apart the levels lie, nothing cancels.

    The singletons are left out before anything is summed, so that their values leave no rounding errors behind.
    """
    size, (sums, codes, means) = len(names) + 2, _level_sums(names, cells, keys, effects)
    has_rows = without_singletons(sums, method.frequency)[0].counts > 0
    kept = has_rows[codes + sums.bounds[:-1, None]].all(axis=0)
    if not kept.all():
        keys = {name: column.take(np.flatnonzero(kept)) for name, column in keys.items()}
        sums, codes, means = _level_sums(names, cells[kept], keys, effects)
    overall = sum_cells(names, cells := cells[kept])
    absorbed = demean(overall, sums, method).parts[0]
    coefficients, minus = padded_rows(absorbed.coefficients, size + 1), np.full((len(cells), 1), -1.0)
    for places in codes + sums.bounds[:-1, None].astype(np.int32):
        multiply_exactly(means, np.arange(len(cells) + 1), places, minus, coefficients, False)
    cells[:, 2 : 2 * size] = means[:, :, 1:size].swapaxes(1, 2).reshape(-1, 2 * size - 2)
    norms = dict(zip((*names, method.target), np.sqrt(overall.squares(centred=False)).tolist(), strict=True))
    absorbed = replace(absorbed, singletons=int((~kept).sum()), norms=norms, keys=tuple(keys))
    return AbsorbedGroups(absorbed, kept, cells, codes)
