"""Which combinations of the effects' dummies are 0 in every row. Each costs the effects one of their parameters.

Two effects have one for each connected component of their levels, and no others. More effects have those of the links
of a tree over them, and perhaps others, as age, period and cohort do. Those are found by projecting random vectors on
the null space, until more vectors find no more.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..kernels.incidence import connect_partners
from .equations import Equations, not_converged
from .level_sums import LevelSums, PairTable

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
