"""Each cluster's X'WX and X'We, which are all that the jackknife and the wild bootstrap need of the rows.

The columns are whitened, so the clusters' Gram matrices add up to the identity. An effect that is nested in the
clusters stays out, since no other cluster bears on it. Any other effect comes back in as dummies.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..core.solve import Solution
from ..effects.absorbed import absorbed_in
from ..errors import StreamolsError
from ..threads import refuse_past_memory
from .kernels import UNSEEN, add_columns_by_code, add_products_by_code, is_nested
from .sums import ByCell, ClusterIndex, Clustering, Meat, Scores, effective_clusters, partialling

_MOST_DUMMIES = 500
_SINGULAR = 1e-9  # an eigenvalue of a whitened Gram matrix that is under this is 0


class ClusterGrams(NamedTuple):
    """The clusters are in the order of their keys. The fit's k whitened columns come first, and then any dummies."""

    grams: np.ndarray  # (clusters, columns, columns)
    scores: np.ndarray  # (clusters, columns)

    @staticmethod
    def of(products: np.ndarray, cluster: np.ndarray, levels: np.ndarray, totals: np.ndarray) -> ClusterGrams:
        """From each cluster's Gram matrix (k + 1, k + 1) of the whitened columns u and the residual e.

        With effects, it needs the cells, which are the combinations of a cluster and a level of each effect:
        cluster: (cells,). levels: (effects, cells). totals: (cells, k + 2), the sums of w, w·u and w·e.
        """
        grams, scores = products[:, :-1, :-1], products[:, :-1, -1]
        effects = [np.unique(codes, return_inverse=True)[1] for codes in levels]
        nested = [n for n, codes in enumerate(effects) if lies_within(codes, cluster)]
        if len(nested) == len(effects):
            return ClusterGrams(grams, scores)
        largest = effects.pop(max(nested, key=lambda n: effects[n].max())) if nested else None
        among, across = _dummies(len(products), cluster, effects, largest, totals)
        grams = np.block([[grams, across[:, :, :-1].swapaxes(1, 2)], [across[:, :, :-1], among]])
        return ClusterGrams(grams, np.hstack([scores, across[:, :, -1]]))

    def jackknife(self, solution: Solution, name: str) -> Meat:
        """Σ d·d' over the changes d = (I − gram)⁻¹·score in the coefficients when a cluster is left out."""
        size, (values, axes) = len(solution.labels), np.linalg.eigh(self.grams)
        is_singular = 1 - values < _SINGULAR  # along these axes, no other cluster has a say
        along = np.einsum("gij,gi->gj", axes, self.scores) / np.where(is_singular, np.inf, 1 - values)
        changes = np.einsum("gij,gj->gi", axes[:, :size], along)
        null = axes.swapaxes(1, 2)[is_singular][:, :size]
        squares, directions = np.linalg.eigh(null.T @ null)
        partial = partialling(solution)
        shares = ((partial @ self.grams[:, :size, :size]) * partial).sum(axis=2)
        unidentified, effective = directions.T[squares > _SINGULAR].tolist(), effective_clusters(shares)
        return Meat(changes.T @ changes, {name: len(changes)}, {name: effective}, unidentified=unidentified)


def lies_within(levels: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether each level, of codes from 0 up, is in one cluster."""
    unseen = np.full(levels.max(initial=-1) + 1, UNSEEN)
    return bool(is_nested(unseen, levels, clusters, np.ones(len(levels), np.int8)))


def _dummies(
    count: int, cluster: np.ndarray, effects: list[np.ndarray], nested: np.ndarray | None, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the effects' dummies D, less their means within the levels of `nested` and then whitened: each cluster's
    D'WD, and its D'W(u, e). Those means have no product with u or e in any cluster."""
    from scipy import sparse

    starts = np.cumsum([0, *(codes.max() + 1 for codes in effects)])
    if (width := int(starts[-1])) > _MOST_DUMMIES:
        raise StreamolsError(
            "CR3 and the wild bootstrap take fixed effects that are nested in the clusters, or that have few levels; "
            f"these would need {width:,} dummies, past the limit of {_MOST_DUMMIES}"
        )
    refuse_past_memory(
        32 * count * (width + totals.shape[1]) ** 2, f"the Gram matrices of {count:,} clusters"
    )
    weights, places = totals[:, 0], np.array(effects) + starts[:-1, None]

    def indicators(columns: np.ndarray, values: np.ndarray | float, size: int) -> sparse.csr_array:
        """A row for each cell, with its value in each of its columns."""
        rows, columns, values = np.broadcast_arrays(np.arange(len(weights)), columns, values)
        return sparse.csr_array((values.ravel(), (rows.ravel(), columns.ravel())), (len(weights), size))

    weighted = indicators(places, weights, width)
    by_cluster = indicators(places + cluster * width, 1.0, count * width).T
    among = by_cluster @ weighted
    if nested is not None:
        level_weights = np.bincount(nested, weights)
        means = indicators(nested, 1 / level_weights[nested], len(level_weights)).T @ weighted
        among -= by_cluster @ indicators(nested, weights, len(level_weights)) @ means
    among, scales = among.toarray().reshape(count, width, width), weighted.sum(axis=0) ** -0.5
    values, axes = np.linalg.eigh(among.sum(axis=0) * scales * scales[:, None])
    whitening = axes[:, values > _SINGULAR] * scales[:, None] / np.sqrt(values[values > _SINGULAR])
    across = (by_cluster @ totals[:, 1:]).reshape(count, width, -1)
    return whitening.T @ among @ whitening, whitening.T @ across


class ClusterProducts(ByCell):
    """What `ClusterGrams.of` needs, from a second pass."""

    spare_rows = 1  # which keeps the columns

    def __init__(self, solution: Solution, clustering: Clustering) -> None:
        super().__init__(solution)
        absorbed, size = absorbed_in(solution.state), len(self.columns)
        effects = [tuple(map(str, levels.columns)) for levels in absorbed.levels] if absorbed else []
        self.clusterings, self.all_ways = [clustering, *effects], tuple(range(1 + len(effects)))
        # Whole vectors on any processor, since an engine's tasks may differ in that.
        self.stride = -(-size // 8) * 8
        self.widths = {self.all_ways: 1 + size} | {(0,): (1 + size) * self.stride}

    def add(self, piece: Scores) -> None:
        size = len(self.columns)
        values = piece.memory[1 + size : 1 + 2 * size]  # the whitened columns and the residual
        add_products_by_code(*self.room_for((0,), piece), values, piece.weights, np.zeros(self.stride))
        if len(self.all_ways) > 1:
            piece.memory[1 : 1 + size] = np.where(piece.weights > 0, values, 0.0) * piece.weights
            add_columns_by_code(*self.room_for(self.all_ways, piece), piece.memory)

    def grams(self, index: ClusterIndex) -> ClusterGrams:
        ((codes,), packed), (cells, totals) = self.cells((0,)), self.cells(self.all_ways)
        ranks, (i, j) = index.ranks(codes), np.triu_indices(len(self.columns))
        products = np.empty((len(codes), len(self.columns), len(self.columns)))
        products[ranks[:, None], i, j] = products[ranks[:, None], j, i] = packed[:, (1 + i) * self.stride + j]
        return ClusterGrams.of(products, index.ranks(cells[0]), cells[1:], totals)
