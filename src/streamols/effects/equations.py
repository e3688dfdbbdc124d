"""The normal equations of the dummies, D'WD·C = B, in float64; and their null space, the redundant effects.

The effect that has most levels is eliminated exactly, and conjugate gradients solve for the others. They start with
each level's weight as the preconditioner, which is all that a well connected panel needs. Where that is slow, each two
effects get an approximate Cholesky factor of their graph.

Two effects have one for each connected component of their levels, and no others. More effects have those of the links
of a tree over them, and perhaps others, as age, period and cohort do. Those are found by projecting random vectors on
the null space, until more vectors find no more.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..errors import StreamolsError
from ..threads import Ranges, share_rows
from .kernels import HIGH, ROWS, connect_partners, factor_graph, multiply, solve_graph
from .level_sums import LevelSums, PairTable

Part = TypeVar("Part")
MOST_STEPS = 2000
_PLAIN_STEPS = 48  # that cost as much as the factors and their own steps
_REDUCTION = 1e-24  # of a residual's square, which float64 can make in one solve
_UNEVEN_REDUCTION = 1e-14  # where a light bridge magnifies the residual's own rounding
_UNEVEN = 1e-6  # a pair this much lighter than the mean could be a bridge that no plain residual shows
_PAIRS_AT_ONCE = 2**17


def not_converged() -> StreamolsError:
    return StreamolsError(
        "the solve for the fixed effects does not converge: some levels are joined to the rest too weakly, as by "
        "rows of almost no weight"
    )


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


class Equations:
    """The system that is left for the other effects once the largest is eliminated: its Schur complement.

    A vector is an array (levels of the other effects, columns). `through` are the tables of pairs that have the
    largest effect, and `among` the rest.
    """

    def __init__(self, sums: LevelSums, by_weight: bool) -> None:
        """Unless `by_weight`, every row weighs 1."""
        self.sums, sizes, tables = sums, sums.sizes, sums.pairs.tables
        self.largest = largest = sizes.index(max(sizes))
        ends = np.cumsum([size * (effect != largest) for effect, size in enumerate(sizes)]).tolist()
        self.spans = {e: slice(end - sizes[e], end) for e, end in enumerate(ends) if e != largest}
        self.length = ends[-1]
        self.through = [table for table in tables if table.left == largest]
        self.among = [table for table in tables if table.left != largest]
        self.is_weighted = by_weight and any(table.sums.shape[1] > HIGH for table in tables)
        self._column = HIGH if self.is_weighted else ROWS
        weights = (sums.totals[:, 0, 0] if self.is_weighted else sums.counts)[:, None]
        inverses = 1 / np.where(weights > 0, weights, np.inf)
        self.weights, self._inverses = (
            np.delete(a, sums.spans[largest], axis=0) for a in (weights, inverses)
        )
        self._negative_inverses = -inverses[sums.spans[largest]]
        self._is_uneven = self._is_factored = self.is_weighted and any(
            table.sums[:, HIGH].min() < _UNEVEN * table.sums[:, HIGH].mean()
            for table in tables
            if len(table.sums)
        )

    def zeros(self, columns: int) -> np.ndarray:
        return aligned_zeros(self.length, -(-columns // LANES) * LANES)

    def shared_out(self, task: Callable[[Ranges], Part], pair_cost: float) -> list[Part]:
        """Run a task on each thread's ranges of the largest effect's levels. Each thread has a vector of its table."""
        levels = len(self._negative_inverses)
        pairs = levels + sum(len(table.partners) for table in self.through)
        cost = min(pairs * pair_cost, 25_000 * pairs / (self.length + 1))
        return share_rows(task, levels, _PAIRS_AT_ONCE * levels // (pairs + 1) + 1, cost / (levels + 1))

    def _add(
        self, out: np.ndarray, table: PairTable, values: np.ndarray, transposed: bool = False, start: int = 0
    ) -> None:
        """out += T · values, or T' · values, where T is a table's left levels from `start` on."""
        stop = start + len(values if transposed else out)
        multiply(out, *table.between(start, stop), self._column, values, transposed)

    def eliminated(self, vector: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The coefficients of some of the largest effect's levels that best cancel the other effects' `vector`."""
        values = aligned_zeros(stop - start, vector.shape[1])
        for table in self.through:
            self._add(values, table, vector[self.spans[table.right]], start=start)
        values *= self._negative_inverses[start:stop]
        return values

    def times(self, vector: np.ndarray) -> np.ndarray:
        """The product of the Schur complement and a vector."""

        def through(ranges: Ranges) -> np.ndarray:
            out = self.zeros(vector.shape[1])
            for start, stop in ranges:
                values = self.eliminated(vector, start, stop)
                for table in self.through:
                    self._add(out[self.spans[table.right]], table, values, True, start)
            return out

        out = sum(self.shared_out(through, vector.shape[1] / 4), self.weights * vector)
        for table in self.among:
            left, right = self.spans[table.left], self.spans[table.right]
            self._add(out[left], table, vector[right])
            self._add(out[right], table, vector[left], True)
        return out

    @cached_property
    def _factors(self) -> list[tuple[PairTable, np.ndarray, tuple[np.ndarray, ...]]]:
        factors, random = [], np.random.default_rng(0)
        for table in self.sums.pairs.tables:
            masses = self.weights[self.spans[table.right], 0]
            order = np.argsort(
                np.bincount(table.partners, minlength=len(masses)) + random.random(len(masses))
            )
            factors.append(
                (table, order, factor_graph(*table[2:], self._column, np.argsort(order), masses[order]))
            )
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
                self._add(values, table, -scaled[left], True)
            solve_graph(in_turn := values[order], *factor)
            values[order] = in_turn
            out[right] += values
            if left:
                self._add(rest := residual[left].copy(), table, -values)
                out[left] += self._inverses[left] * rest
        return out

    def errors(self, residual: np.ndarray) -> np.ndarray:
        """For each column, about the sum of squares by which the rows' fitted values are off."""
        return _dot(residual, self._preconditioned(residual))

    def solve(self, right: np.ndarray) -> np.ndarray:
        """A solution whose `errors` are under 1, or as far under those of 0 as float64 can make them."""
        vector, residual = np.zeros_like(right), right.copy()
        direction = self._preconditioned(residual)
        first = errors = _dot(residual, direction)
        goal = np.maximum(1.0, (_UNEVEN_REDUCTION if self._is_uneven else _REDUCTION) * first)
        for step in range(MOST_STEPS):
            if not (active := errors > goal).any():
                return vector
            on_time = first * (goal / np.maximum(first, 1.0)) ** ((step - 4) / _PLAIN_STEPS)
            if not self._is_factored and (errors > on_time)[active].any():
                self._is_factored = True
                return self.solve(right)
            image = self.times(direction)
            curvature = _dot(direction, image)
            # Else only rounding is left, which the caller's exact residual will judge.
            active &= curvature > 0
            length = errors / np.where(active, curvature, np.inf)
            vector += length * direction
            residual -= length * image
            scaled, before = self._preconditioned(residual), np.where(active, errors, np.inf)
            errors = _dot(residual, scaled) * active
            direction = scaled + errors / before * direction
        raise not_converged()


MOST_PROBES, _MOST_PROBED_CELLS = 256, 2**26
# A null vector's share of a probe is about 1. What the solve leaves of the rest is its error over the root of the least
# eigenvalue, so a quick first look is good only for saying that there is nothing.
_QUICK, _THOROUGH = 1e-8, 1e-12
_NOTHING = 1e-4
_MOST_PASSES = 10


class Link(NamedTuple):
    """The components of two effects: adding a number to one's levels in a component and taking it from the other's
    changes no row. A level of no rows has the number `components`."""

    parent: int
    child: int
    parents: np.ndarray  # each level's component
    children: np.ndarray
    components: int

    def flipped(self) -> Link:
        return Link(self.child, self.parent, self.children, self.parents, self.components)


def _components(sums: LevelSums, table: PairTable) -> Link:
    """The connected components of the graph that two effects' pairs of levels make."""
    left, right, starts, partners, _ = table
    roots, has_rows = np.arange(sums.sizes[right]), sums.counts[sums.spans[right]] > 0
    connect_partners(roots, starts, partners, int(has_rows.sum()))
    is_first = has_rows & (roots == np.arange(len(roots)))
    count = int(is_first.sum())
    labels, left_labels = (
        np.where(has_rows, (np.cumsum(is_first) - 1)[roots], count),
        np.full(sums.sizes[left], count),
    )
    occupied = starts[1:] > starts[:-1]
    left_labels[occupied] = labels[partners[starts[:-1][occupied]]] if count > 1 else 0
    return Link(left, right, left_labels, labels, count)


def _tree(sums: LevelSums) -> tuple[Link, ...]:
    """The links with most components that join every effect to the first, each after its parent's own."""
    links = [_components(sums, table) for table in sums.pairs.tables]
    links, tree, joined = links + [link.flipped() for link in links], [], {0}
    while len(joined) < len(sums.levels):
        tree.append(
            max(
                (k for k in links if k.parent in joined and k.child not in joined), key=lambda k: k.components
            )
        )
        joined.add(tree[-1].child)
    return tuple(tree)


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
        known = Redundancy(sums.spans, _tree(sums))
        if len(sums.levels) < 3 or not sums.counts.any():
            return known
        equations = Equations(sums, by_weight=False) if equations.is_weighted else equations
        random, counts = np.random.default_rng(0), sums.counts[:, None]
        scales = np.where(equations.weights > 0, np.maximum(equations.weights, 1) ** -0.5, 0.0)

        span = sums.spans[equations.largest]

        def drawn(columns: int) -> np.ndarray:
            probes = equations.zeros(columns)
            probes[:, :columns] = scales * random.standard_normal((len(probes), columns))
            return probes

        def whole(probes: np.ndarray, columns: int) -> np.ndarray:
            largest = equations.eliminated(probes, 0, span.stop - span.start)
            values = np.concatenate([probes[: span.start], largest, probes[span.start :]])
            return known.levelled(values[:, :columns], counts)

        def projected(columns: int) -> np.ndarray:
            """In easy steps, between which the links' null vectors go: a solve that is pushed to the limit of float64
            inflates those, and their rounding then passes for other null vectors."""
            probes, before = drawn(columns), np.zeros((len(counts), columns))
            for _ in range(_MOST_PASSES):
                residual, squares = equations.times(probes), (equations.weights * probes**2).sum(axis=0).max()
                error = max(
                    _QUICK * abs(equations.errors(residual)).max() ** 0.5, _THOROUGH * (1 + squares) ** 0.5
                )
                after = whole(probes - error * equations.solve(residual / error), columns)
                if (counts * (after - before) ** 2).sum() < (_NOTHING / 10) ** 2:
                    return after
                probes[:, :columns], before = np.delete(after, span, axis=0), after
            raise not_converged()

        first = drawn(2)
        first -= _QUICK * equations.solve(equations.times(first) / _QUICK)
        if (counts * whole(first, 2) ** 2).sum() < _NOTHING**2:
            return known
        nulls, most = np.empty((len(counts), 0)), min(MOST_PROBES, max(_MOST_PROBED_CELLS // len(counts), 8))
        while True:
            nulls = np.hstack([nulls, projected(min(max(nulls.shape[1], 8), most - nulls.shape[1]))])
            rank = int((np.linalg.svd(np.sqrt(counts) * nulls, compute_uv=False) > _NOTHING).sum())
            if rank < nulls.shape[1] or rank >= most:
                witness = nulls[:, :2] / np.abs(nulls[:, :2]).max() if rank else None
                return replace(known, others=rank, is_complete=rank < most, witness=witness)

    @property
    def count(self) -> int:
        return sum(link.components for link in self.links) + self.others

    def levelled(self, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Other values for the levels that give every row the same sum. values: (levels, columns). shares: (levels, 1).

        In these, every effect but the first has a mean of 0 over each component, when weighted by the shares.
        """
        values = values.copy()
        for parent, child, parents, children, count in reversed(self.links):
            child_values, weights = values[self.spans[child]], shares[self.spans[child], 0]
            totals = np.maximum(np.bincount(children, weights, count + 1), 1)
            means = np.array(
                [np.bincount(children, weights * column, count + 1) / totals for column in child_values.T]
            ).T
            child_values -= means[children]
            values[self.spans[parent]] += means[parents]
        return values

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
