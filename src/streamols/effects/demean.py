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
from operator import sub
from typing import NamedTuple

import numpy as np

from ..compiler.grids import aligned_zeros, new_matrices
from ..core.algebra import IN_ORDER, ExactMatrix, add_rows
from ..core.factor import TEN_DIGITS
from ..core.groups import select_cells, sum_cells
from ..core.residual_sums import Anchored
from ..core.scatter import zero_sums
from ..core.solve import Method, Solution, refuse_underflow
from ..core.state import State
from ..core.update import COUNT, LOG_WEIGHT
from ..data.key_index import KeyColumns, Levels
from ..data.values import Name
from ..errors import DataError
from .absorbed import WITHIN, Absorbed
from .equations import Equations, Redundancy, not_converged
from .kernels import HIGH, LOW, ROWS, add_cross_products, multiply_exactly, remainders
from .level_sums import LevelSums, PairList, bounds_of, mixed, padded_rows, tabulated, without_singletons

MOST_ROUNDS = 8
_ERROR = 2e-11  # allowed in each column less its effects, as a share of what the earlier columns leave of it
_NOISE_SHARE = 1e-8  # or of its rounding errors, where they leave nothing
_MARGIN = 4.0  # a solve aims this much lower, since the effects will explain some of what it is a share of


def _products(left: np.ndarray, right: np.ndarray, size: int) -> ExactMatrix:
    """The upper triangle of left' · right for their first `size` columns, without the constant's row."""
    add_cross_products(gram := zero_sums(size, left.shape[2]), left, right)
    return ExactMatrix(gram[:, :, :size])


def _between(totals: np.ndarray, origin: np.ndarray, size: int) -> tuple[ExactMatrix, np.ndarray]:
    """The Gram matrix of some levels' means about an origin, and those means. totals, origin: (any, 2, width)."""
    remainders(sums := np.zeros_like(totals), means := np.empty_like(totals), totals, origin)
    return _products(sums, means, size), means


def _state(like: State, top: np.ndarray, gram: ExactMatrix) -> State:
    """A state with the tallies of `like`. top: (2, size), its weight and means. `gram` has its co-moments."""
    matrix, size = new_matrices(like.size), like.size
    matrix[1:size, :, :size], matrix[0, :, :size], matrix[size:] = gram.cells[1:], top, like.matrix[size:]
    for lost in (gram.cells[1:, 0].diagonal(1) <= 0).nonzero()[0] + 1:
        matrix[lost], matrix[1:size, :, lost] = 0.0, 0.0
    return State(like.names, matrix) if like.count else State.empty(like.names)


def _residual(
    sums: LevelSums, equations: Equations, origin: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, list[ExactMatrix]]:
    """B − AC in double-double, for the columns less the origin and the effects that are not eliminated.

    coefficients: (levels, 2, width), C. The eliminated effect's rows are set to the best given the others. While the
    others are 0, the second result lists the terms of the Gram matrix that the eliminated effect explains.
    """
    totals, largest, between = sums.totals[equations.span], coefficients[equations.span], {}
    vector = coefficients[equations.others]
    is_zero = not vector.any()

    def eliminated(start: int, stop: int) -> np.ndarray:
        shape = largest[start:stop].shape
        rest = aligned_zeros(*shape) if is_zero else equations.gathered(vector, start, stop)
        remainders(rest, largest[start:stop], totals[start:stop], origin)
        if is_zero:
            between[start] = _products(rest, largest[start:stop], sums.size)
        return largest[start:stop]

    out, *terms = equations.off_diagonal(vector, eliminated)
    for term in terms:
        add_rows(out, IN_ORDER, term)
    add_rows(vector, IN_ORDER, origin.repeat(len(vector), axis=0))
    remainders(out, np.empty_like(out), sums.totals[equations.others], vector)
    return out, [between[start] for start in sorted(between)]


def _noise_norms(whole: State) -> np.ndarray:
    """For each column, the norm of an input whose rounding errors are as large as those of its values and sums."""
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
        gram -= _between(left_out, padded, size)[0]
        overall = _of_the_rest(whole, sums, left_out, gram, padded)
    top = np.zeros((2, size))
    top[:, 0] = overall.matrix[0, :, 0]

    equations = Equations(sums, sums.tables, sums.totals[:, 0, 0])
    coefficients = zero_sums(len(sums.totals), width)
    hidden = dict(zip(whole.names, norms.tolist(), strict=False))
    right, between = _residual(sums, equations, padded, coefficients)
    residual, rule = right, Method(intercept=False, precision=WITHIN, hidden_norms=hidden, strict=False)
    within = _state(overall, top, gram := reduce(sub, between, gram))
    for _ in range(MOST_ROUNDS):
        if not len(residual):
            break
        # The columns made orthogonal, each in units of the error that it is allowed. The constant's has no error.
        fit = Solution(within, rule)
        orthogonal = fit.residual_map[1:]
        noise = WITHIN.inputs * np.abs(orthogonal.rounded()[:, 1:]) @ norms
        units = (_ERROR * np.sqrt(np.append(fit.pivots[1:], fit.rss)) + _NOISE_SHARE * noise) / _MARGIN
        errors = mixed(residual, orthogonal) / np.where(units > 0, units, math.inf)
        if (equations.errors(equations.padded(errors)) <= _MARGIN**2).all():
            break
        step = ExactMatrix.of(equations.solve_and_probe(errors) * units)
        add_rows(coefficients, equations.others, padded_rows(step @ fit.loadings.T[1:], width))
        residual, vector = _residual(sums, equations, padded, coefficients)[0], coefficients[equations.others]
        explained = _products(right, vector, size) + _products(vector, residual, size)
        within = _state(overall, top, gram - explained)
    else:
        raise not_converged()
    absorbed = Absorbed(
        sums.levels,
        sums.counts > 0,
        coefficients,
        origin,
        Redundancy.of(sums, equations),
        overall,
        len(left_out),
        hidden | {method.target: float(norms[-1])},
        tuple(dict.fromkeys(name for effect in sums.levels for name in effect.columns)),
    )
    return Anchored(whole.names, within.matrix, ExactMatrix.of(np.eye(size)), (absorbed,))


def _of_the_rest(
    whole: State, sums: LevelSums, left_out: np.ndarray, gram: ExactMatrix, origin: np.ndarray
) -> State:
    """The state of the rows that are not singletons, from their `sums` and their Gram matrix about an origin.

    A feature that only the singletons had, such as their level of a category, is made 0.
    """
    size, total = whole.size, np.zeros_like(origin)
    add_rows(total, np.zeros(sums.sizes[0], np.int64), sums.totals[sums.spans[0]])
    between, means = _between(total, origin, size)
    add_rows(means, IN_ORDER, origin)
    means[0, :, 0], counted = total[0, :, 0], whole.matrix.copy()
    counted[size, 0, COUNT] -= len(left_out)
    counted[size + 1, 1, 0] -= len(left_out)
    counted[size, 0, LOG_WEIGHT] -= np.log(left_out[:, 0, 0]).sum()
    state = _state(State(whole.names, counted), means[0, :, :size], gram - between)
    is_real = np.sqrt(state.squares(centred=False)) > WITHIN.inputs * _noise_norms(whole)
    return state.select(state.names, np.where(is_real, np.arange(1, size), -1).tolist())


def refuse_lost_digits(whole: State, within: State, target: Name) -> None:
    """Refuse a column of which the effects leave more than its rounding errors, and yet too little to keep ten digits
    in sums over all the levels. What they leave of a column with a few extreme values may be hidden altogether."""
    left = within.squares(centred=True)
    is_faint = left < TEN_DIGITS * whole.squares(centred=True)
    if not (within.weight and is_faint.any()):
        return
    if (fit := Solution(whole, Method(target=target, strict=False))).extreme[is_faint].any():
        raise fit.swamping(is_faint)
    for place in np.flatnonzero(is_faint & (np.sqrt(left) > WITHIN.inputs * _noise_norms(whole))):
        raise DataError(
            "it varies so much more between the effects' levels than within them that the fit would not keep ten "
            "digits; take it from an origin within each level, or use Grouped.within",
            (*whole.names, target)[place],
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
    tables = tabulated([PairList(dict(enumerate(codes)), tallies)], list(map(len, levels)))
    return LevelSums(names, levels, totals, tables), codes, means


def demean_groups(
    names: tuple[Name, ...],
    cells: np.ndarray,
    keys: KeyColumns,
    effects: Sequence[tuple[Name, ...]],
    method: Method,
) -> AbsorbedGroups:
    """Each group keeps its co-moments, so however far apart the levels lie, nothing cancels.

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
