"""The normal equations of the dummies, D'WD·C = B, in float64; and their null space, the redundant effects.

The effect that has most levels is eliminated exactly, and conjugate gradients solve for the others. They start with
each level's weight as the preconditioner, which is all that a well connected panel needs. Where that is slow, each two
effects get an approximate Cholesky factor of their graph.

Two effects have one redundancy for each connected component of their levels, and no others. More effects have those of
the links of a tree over them, and perhaps others, as age, period and cohort do. Those are found by projecting random
vectors on the null space, until more vectors find no more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..errors import StreamolsError
from ..threads import Ranges, share_rows
from .kernels import HIGH, connect_partners, factor_graph, multiply, multiply_exactly, solve_graph
from .level_sums import LevelSums, PairTable

MOST_STEPS = 2000
_PLAIN_STEPS = 48  # that cost as much as making the factors and solving with them
_REDUCTION = 1e-24  # of a residual's square, which float64 can make in one solve
_UNEVEN_REDUCTION = 1e-14  # where a light bridge magnifies the rounding of the residual
_UNEVEN = 1e-6  # a pair this much lighter than the mean could be a bridge that no plain residual shows
_PAIRS_AT_ONCE = 2**17
MOST_PROBES, _MOST_PROBED_CELLS = 256, 2**26
# A null vector's share of a probe is about 1. What the solve leaves of the rest is its error over the root of the least
# eigenvalue, so a quick first look is good only for saying that there is nothing.
_QUICK, _THOROUGH = 1e-8, 1e-12
_NOTHING = 1e-4
_MOST_PASSES = 10


def not_converged() -> StreamolsError:
    return StreamolsError(
        "the solve for the fixed effects does not converge: some levels are joined to the rest too weakly, as by "
        "rows of almost no weight"
    )


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _add_product(
    out: np.ndarray, table: PairTable, values: np.ndarray, transposed: bool, start: int = 0
) -> None:
    """out += T · values, or T' · values, where T is a table's rows from `start` on; of floats or double-doubles."""
    starts = table.starts[start : start + len(values if transposed else out) + 1]
    (multiply if out.ndim == 2 else multiply_exactly)(out, starts, *table[3:], values, transposed)


class Equations:
    """The system that is left for the other effects once the largest is eliminated: its Schur complement.

    A vector is an array (levels of the other effects, width); `spans` says where each effect lies in it, and `others`
    which of all the levels it has. `span` is where the largest effect lies among all the levels.
    """

    def __init__(self, sums: LevelSums, tables: Sequence[PairTable], weights: np.ndarray) -> None:
        """tables, weights: the blocks of D'WD off its diagonal, and that diagonal (levels,)."""
        sizes, self._tables = sums.sizes, tables
        self.largest = largest = sizes.index(max(sizes))
        ends = accumulate(size * (effect != largest) for effect, size in enumerate(sizes))
        self.spans = {e: slice(end - sizes[e], end) for e, end in enumerate(ends) if e != largest}
        self.span = span = sums.spans[largest]
        self.others = np.concatenate([np.arange(span.start), np.arange(span.stop, len(weights))])
        self._through = [table for table in tables if table.left == largest]
        self._among = [table for table in tables if table.left != largest]
        self._pairs = 1 + sizes[largest] + sum(len(table.partners) for table in self._through)
        inverses = 1 / np.where(weights > 0, weights, np.inf)[:, None]
        self.weights, self._inverses = weights[self.others, None], inverses[self.others]
        self._negative_inverses = -inverses[span]
        weighted = [table.sums[:, HIGH] for table in tables if table.sums[:, HIGH:].size]
        self.is_weighted = bool(weighted)
        self._is_uneven = self._is_factored = any(each.min() < _UNEVEN * each.mean() for each in weighted)
        self.probes = np.empty((0, 0))  # see `solve_and_probe`

    def padded(self, columns: np.ndarray) -> np.ndarray:
        """A vector that has these columns, and then zeros up to the width that the kernels need."""
        vector = aligned_zeros(len(columns), -(-columns.shape[1] // LANES) * LANES)
        vector[:, : columns.shape[1]] = columns
        return vector

    def gathered(self, vector: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Some of the largest effect's rows of D'WD, times the other effects' `vector`."""
        values = aligned_zeros(stop - start, *vector.shape[1:])
        for table in self._through:
            _add_product(values, table, vector[self.spans[table.right]], False, start)
        return values

    def eliminated(self, vector: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The coefficients of some of the largest effect's levels that best cancel the other effects' `vector`."""
        values = self.gathered(vector, start, stop)
        return np.multiply(values, self._negative_inverses[start:stop], out=values)

    def off_diagonal(self, vector: np.ndarray, largest: Callable[[int, int], np.ndarray]) -> list[np.ndarray]:
        """The other effects' rows of D'WD without its diagonal, times all the coefficients: a term for each thread.

        `largest(start, stop)` gives the largest effect's coefficients a range at a time, which stays in the cache.
        """

        def through(ranges: Ranges) -> np.ndarray:
            out = aligned_zeros(*vector.shape)
            for start, stop in ranges:
                values = largest(start, stop)
                for table in self._through:
                    _add_product(out[self.spans[table.right]], table, values, True, start)
            return out

        levels, pairs = len(self._negative_inverses), self._pairs
        cost = pairs * min(vector.shape[-1] * 4 ** (vector.ndim - 3), 25_000 / (len(vector) + 1))
        terms = share_rows(through, levels, _PAIRS_AT_ONCE * levels // pairs + 1, cost / (levels + 1))
        for table in self._among:
            left, right = self.spans[table.left], self.spans[table.right]
            _add_product(terms[0][left], table, vector[right], False)
            _add_product(terms[0][right], table, vector[left], True)
        return terms

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The product of the Schur complement and a vector."""
        return sum(self.off_diagonal(vector, partial(self.eliminated, vector)), self.weights * vector)

    @cached_property
    def _factors(self) -> list[tuple[PairTable, np.ndarray, tuple[np.ndarray, ...]]]:
        """For each table, its right levels in the order of elimination, fewest pairs first; and its graph's factor."""
        factors, random = [], np.random.default_rng(0)
        for table in self._tables:
            masses = self.weights[self.spans[table.right], 0]
            order = np.argsort(np.bincount(table.partners, None, len(masses)) + random.random(len(masses)))
            factors.append((table, order, factor_graph(*table[2:], np.argsort(order), masses[order])))
        return factors

    def _preconditioned(self, residual: np.ndarray) -> np.ndarray:
        scaled = self._inverses * residual
        if not self._is_factored:
            return scaled
        out = np.zeros_like(residual)
        for table, order, factor in self._factors:
            left, right = self.spans.get(table.left), self.spans[table.right]
            values = residual[right].copy()
            if left:
                _add_product(values, table, -scaled[left], True)
            solve_graph(in_turn := values[order], *factor)
            values[order] = in_turn
            out[right] += values
            if left:
                _add_product(rest := residual[left].copy(), table, -values, False)
                out[left] += self._inverses[left] * rest
        return out

    def errors(self, residual: np.ndarray) -> np.ndarray:
        """For each column, about the sum of squares by which the rows' fitted values are off."""
        return _dot(residual, self._preconditioned(residual))

    def solve(self, right: np.ndarray) -> np.ndarray:
        """A solution whose `errors` are under 1, or as far under those of 0 as float64 can make them."""
        vector, residual = np.zeros_like(right), right.copy()
        direction = self.padded(self._preconditioned(residual))  # changed in place, so that it stays aligned
        first = errors = _dot(residual, direction)
        goal = np.maximum(1.0, (_UNEVEN_REDUCTION if self._is_uneven else _REDUCTION) * first)
        pace = (goal / np.maximum(first, 1.0)) ** (1 / _PLAIN_STEPS)
        for step in range(MOST_STEPS):
            if not np.count_nonzero(active := errors > goal):
                return vector
            if step > 4 and not self._is_factored and (errors > first * pace ** (step - 4))[active].any():
                self._is_factored = True
                return self.solve(right)
            image = self.times(direction)
            # With no curvature only rounding is left, which the caller's exact residual will judge.
            active &= (curvature := _dot(direction, image)) > 0
            length = errors / np.where(active, curvature, np.inf)
            vector += length * direction
            residual -= length * image
            scaled, before = self._preconditioned(residual), np.where(active, errors, np.inf)
            errors = _dot(residual, scaled) * active
            np.add(scaled, errors / before * direction, out=direction)
        raise not_converged()

    def drawn(self, columns: int, random: np.random.Generator) -> np.ndarray:
        """A random vector, in which each level has about the same weighted square."""
        scales = np.where(self.weights > 0, np.maximum(self.weights, 1) ** -0.5, 0.0)
        return self.padded(scales * random.standard_normal((len(scales), columns)))

    def solve_and_probe(self, right: np.ndarray) -> np.ndarray:
        """`solve` for columns that are not padded. With three effects or more and no weights, the first call also
        projects two random `probes` on the null space, since each step costs little more for two more columns."""
        columns = right.shape[1]
        if self.probes.size or self.is_weighted or len(self.spans) < 2:
            return self.solve(self.padded(right))[:, :columns]
        self.probes = self.drawn(2, np.random.default_rng(0))
        solved = self.solve(self.padded(np.hstack([right, self.times(self.probes)[:, :2] / _QUICK])))
        self.probes[:, :2] -= _QUICK * solved[:, columns : columns + 2]
        return solved[:, :columns]


class Link(NamedTuple):
    """The components of two effects: adding a number to one's levels in a component and taking it from the other's
    changes no row. A level of no rows has the number `components`."""

    parent: int
    child: int
    parents: np.ndarray  # each level's component
    children: np.ndarray
    components: int


def _components(sums: LevelSums, table: PairTable) -> Link:
    """The connected components of the graph that two effects' pairs of levels make."""
    left, right, starts, partners, _ = table
    roots, has_rows = np.arange(sums.sizes[right]), sums.counts[sums.spans[right]] > 0
    connect_partners(roots, starts, partners, np.count_nonzero(has_rows))
    is_first = has_rows & (roots == np.arange(len(roots)))
    count = int(np.count_nonzero(is_first))
    labels = np.where(has_rows, (is_first.cumsum() - 1)[roots], count)
    left_labels = np.full(sums.sizes[left], count)
    occupied = starts[1:] > starts[:-1]
    left_labels[occupied] = labels[partners[starts[:-1][occupied]]] if count > 1 else 0
    return Link(left, right, left_labels, labels, count)


def _tree(links: Sequence[Link], root: int) -> tuple[Link, ...]:
    """The links with most components that join every effect to the root, each after its parent's link."""
    links = [*links, *(Link(k.child, k.parent, k.children, k.parents, k.components) for k in links)]
    tree, joined = [], {root}
    while leaving := [link for link in links if link.parent in joined and link.child not in joined]:
        tree.append(max(leaving, key=lambda link: link.components))
        joined.add(tree[-1].child)
    return tuple(tree)


def levelled(
    links: Sequence[Link], spans: dict[int, slice], values: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Other values for the levels that give every row the same sum. values: (levels, columns). shares: (levels, 1).

    In these, every effect but the links' root has a mean of 0 over each component, when weighted by the shares.
    `spans` says where each effect lies among the levels, and may leave out the root.
    """
    values = values.copy()
    for parent, child, parents, children, count in reversed(links):
        child_values, weights = values[spans[child]], shares[spans[child], 0]
        totals = np.maximum(np.bincount(children, weights, count + 1), 1)
        sums = [np.bincount(children, weights * column, count + 1) for column in child_values.T]
        means = (sums / totals).T
        child_values -= means[children]
        if parent in spans:
            values[spans[parent]] += means[parents]
    return values


@dataclass(frozen=True, eq=False)
class Redundancy:
    """How many of the dummies are redundant, and which sums of effects the data therefore leave open."""

    spans: list[slice]
    links: tuple[Link, ...]
    others: int = 0  # redundancies that the links do not give
    is_complete: bool = True  # else there may be more of those
    witness: np.ndarray | None = None  # random combinations of those, as columns

    @staticmethod
    def of(sums: LevelSums, equations: Equations) -> Redundancy:
        known = Redundancy(sums.spans, _tree([_components(sums, table) for table in sums.tables], 0))
        if len(sums.levels) < 3 or not sums.counts.any():
            return known
        if equations.is_weighted:  # the null space is that of the counts, which are more even
            unweighted = [table._replace(sums=table.sums[:, :HIGH].copy()) for table in sums.tables]
            equations = Equations(sums, unweighted, sums.counts)
        # A null vector is fixed by its values for the effects that are not eliminated, so only those are searched.
        random, counts = np.random.default_rng(1), equations.weights
        unlinked = partial(levelled, _tree(known.links, equations.largest), equations.spans, shares=counts)

        def projected(columns: int) -> np.ndarray:
            """In easy steps, between which the links' null vectors go: a solve that is pushed to the limit of float64
            inflates those, and their rounding then passes for other null vectors."""
            probes, before = equations.drawn(columns, random), np.zeros((len(counts), columns))
            for _ in range(_MOST_PASSES):
                residual, squares = equations.times(probes), (counts * probes**2).sum(axis=0).max()
                size = abs(equations.errors(residual)).max() ** 0.5
                error = max(_QUICK * size, _THOROUGH * (1 + squares) ** 0.5)
                after = unlinked((probes - error * equations.solve(residual / error))[:, :columns])
                if (counts * (after - before) ** 2).sum() < (_NOTHING / 10) ** 2:
                    return after
                probes[:, :columns] = before = after
            raise not_converged()

        if not equations.probes.size:
            equations.solve_and_probe(counts[:, :0])
        if (counts * unlinked(equations.probes[:, :2]) ** 2).sum() < _NOTHING**2:
            return known
        nulls, most = counts[:, :0], min(MOST_PROBES, max(_MOST_PROBED_CELLS // len(sums.counts), 8))
        while True:
            nulls = np.hstack([nulls, projected(min(max(nulls.shape[1], 8), most - nulls.shape[1]))])
            rank = int((np.linalg.svd(np.sqrt(counts) * nulls, compute_uv=False) > _NOTHING).sum())
            if rank < nulls.shape[1] or rank >= most:
                largest = equations.eliminated(equations.padded(nulls[:, :2]), 0, max(sums.sizes))
                whole = np.insert(nulls[:, :2], equations.span.start, largest[:, :2], axis=0)
                witness = whole / np.abs(whole).max() if rank else None
                return replace(known, others=rank, is_complete=rank < most, witness=witness)

    @property
    def count(self) -> int:
        return sum(link.components for link in self.links) + self.others

    def determines(self, levels: np.ndarray) -> np.ndarray:
        """Whether the data fix the sum of each row's effects. levels: (effects, rows), counted over all the effects."""
        fixed = np.ones(levels.shape[1], bool)
        for parent, child, parents, children, count in self.links:
            if count > 1:
                ours, theirs = (levels[effect] - self.spans[effect].start for effect in (parent, child))
                fixed &= parents[ours] == children[theirs]
        if self.witness is not None:
            fixed &= np.abs(self.witness[levels].sum(axis=0)).max(axis=1) < 1e-8
        return fixed
