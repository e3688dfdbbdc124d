"""One fit from all the groups' states: pooled or with fixed effects, with ordinary or clustered errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..compiler.grids import new_matrices
from ..core.algebra import ExactMatrix
from ..core.groups import merge_into, select_cells, sum_cells
from ..core.residual_sums import Anchored, anchor_of, anchored
from ..core.solve import Solution
from ..core.state import State
from ..covariance.cluster_grams import ClusterGrams, lies_within
from ..covariance.kernels import UNSEEN, find_homes, score_groups
from ..covariance.kinds import BY_CLUSTER, Covariance, Rows, covariance_of
from ..covariance.sums import Meat, Ways, clustered_meat, columns_alone, levels_ranked, partialling, summed_by
from ..data.key_index import Levels, key_columns
from ..data.keys import factorize_integers, factorize_keys, key_sets, refuse_twins_among
from ..data.tables import Table
from ..data.values import Cell, Name, one_of
from ..effects.demean import demean_groups
from ..errors import StreamolsError
from ..store.schema import Schema
from ..threads import refuse_past_memory
from .regression import Regression

KeyColumns = Cell  # one or a list: each is a key column, or several joined by ^; None is the whole key
_BY_ROWS = (
    "use streamols.regress on rows that can be read twice, or move the effects from the formula to `within`"
)


class Panel(NamedTuple):
    """The groups of a `Grouped` as of one moment."""

    schema: Schema
    pooled: State  # the statistic of all the rows
    keys: Table  # a row for each group
    cells: np.ndarray  # each group's state, in the schema's layout
    rows: Rows

    def refuse_effects(self, what: str, remedy: str = _BY_ROWS) -> None:
        if self.schema.spec.effects:
            reason = "since the terms have fixed effects that cut across them"
            raise StreamolsError(f"the groups' states cannot give {what}, {reason}; {remedy}")


def _named(panel: Panel, given: KeyColumns) -> list[tuple[Name, ...]]:
    """The key columns of each effect or way of clustering."""
    by, named = list(panel.keys.names), dict[frozenset[Name], tuple[Name, ...]]()
    for name in given if isinstance(given, list | tuple) and given not in by else [given]:
        for parts in [by] if name is None else [[name]] if name in by else key_sets(name):
            if not set(parts) <= set(by):
                raise StreamolsError(f"clusters and effects must be among the key columns {by}, not {name!r}")
            named.setdefault(frozenset(parts), tuple(parts))
    for part in {part for parts in named for part in parts}:
        refuse_twins_among(panel.keys.column(part), part)
    if not named:
        raise StreamolsError(f"clusters and effects must name one of the key columns {by}")
    return list(named.values())


def _codes(panel: Panel, given: KeyColumns, groups: np.ndarray) -> dict[str, np.ndarray]:
    """For each of the given columns, a code from 0 up for each of these groups."""
    codes = dict[str, np.ndarray]()
    for parts in _named(panel, given):
        is_whole = len(parts) == len(panel.keys.names)
        keys = groups if is_whole else factorize_keys(panel.keys, parts, False).codes[groups]
        codes["^".join(map(str, parts))] = factorize_integers(keys)[0]
    return codes


@dataclass(frozen=True, eq=False)
class GroupStates(Rows):
    """The groups' own states, from which each cluster's score follows whatever the coefficients."""

    names: tuple[Name, ...]  # the states' features
    homes: np.ndarray  # as in `ClusterIndex`
    cells: np.ndarray  # a state for each group, with any fixed effects taken out
    clusters: dict[str, np.ndarray]  # for each clustering, every group's cluster
    keys: Table  # of all the panel's groups
    groups: np.ndarray  # which of those these are
    columns: tuple[Name, ...]  # the keys of the first clustering
    levels: np.ndarray  # (effects, groups)
    effect_parameters: int = 0  # what those effects add to K

    def meats(self, covariance: Covariance, fits: Mapping[Solution, Rows]) -> list[Meat]:
        if covariance.name == "CR3":
            return [self.cluster_grams(covariance, s).jackknife(s, *self.clusters) for s in fits]
        if covariance.name != "cluster":
            return super().meats(covariance, fits)
        return list(map(self._meat, fits))

    def cluster_grams(self, covariance: Covariance, solution: Solution) -> ClusterGrams:
        levels, mixing = Levels(self.columns), solution.score_columns @ anchor_of(solution)
        cluster = levels_ranked(levels, levels.add(key_columns(self.keys, self.columns))[self.groups])
        count, size = int(cluster.max(initial=-1)) + 1, mixing.shape[1]
        refuse_past_memory(64 * count * size * size, f"the Gram matrices of {count:,} clusters")
        merge_into(states := np.zeros((count, self.cells.shape[1])), self.names, cluster, self.cells)
        # A cluster's Gram matrix is its co-moments, mixed on both sides, plus its weight times its means' products.
        (i, j), comoments = np.triu_indices(size - 1), np.empty((size - 1, 2, size - 1, count))
        pairs = states[:, 2 * size :][:, : 2 * len(i)].T.reshape(len(i), 2, count)
        comoments[i, :, j] = comoments[j, :, i] = pairs
        for other in size - 1, len(mixing):
            mixed = mixing[:, 1:] @ ExactMatrix(comoments.reshape(size - 1, 2, other * count))
            comoments = mixed.cells.reshape(len(mixing), 2, other, count).swapaxes(0, 2)
        means, weights = _means(states, mixing), self.cells[:, :1]
        products = comoments.sum(axis=1).T + states[:, :1, None] * means[:, None] * means[:, :, None]
        totals = np.hstack([weights, weights * _means(self.cells, mixing)])
        return ClusterGrams.of(products, cluster, self.levels, totals)

    def _meat(self, solution: Solution) -> Meat:
        mixing, k = solution.score_columns @ anchor_of(solution), len(solution.labels)
        partial, size = (ExactMatrix.of(partialling(solution)) @ mixing[:-1]).rounded(), mixing.shape[1]
        sums = np.empty((len(self.cells), k + len(partial)))
        score_groups(sums, self.cells, mixing.cells, new_matrices(size))
        # A group's Σ w·x̃² is its weight times its squared mean, plus a quadratic form in its co-moments.
        (i, j), slopes = np.triu_indices(size - 1), partial.T[1:]
        means = self.cells[:, 2 : 2 * size] @ slopes.repeat(2, axis=0) + partial[:, 0]
        form = (slopes[i] * slopes[j] * np.where(i == j, 1, 2)[:, None]).repeat(2, axis=0)
        sums[:, k:] = self.cells[:, :1] * means**2 + self.cells[:, 2 * size : 2 * size + len(form)] @ form
        codes = list(self.clusters.values())

        def sums_by(ways: Ways) -> np.ndarray:
            are_distinct = any(codes[way].max(initial=-1) + 1 == len(sums) for way in ways)
            needed = sums if len(ways) == 1 else sums[:, :k]
            return needed if are_distinct else summed_by([codes[way] for way in ways], needed)[1]

        meat = clustered_meat(list(self.clusters), sums_by, slice(0, k))
        alone = columns_alone(solution, self.names, self.homes)
        return meat._replace(effect_parameters=self.effect_parameters, alone=alone)


def _means(cells: np.ndarray, mixing: ExactMatrix) -> np.ndarray:
    """(states, rows of `mixing`): each state's mean of each combination of (1, x, y)."""
    means = cells[:, : 2 * mixing.shape[1]].T.copy()
    means[0], means[1] = 1.0, 0.0
    return (mixing @ ExactMatrix(means.reshape(mixing.shape[1], 2, len(cells)))).rounded().T


def _homes(features: int, cells: np.ndarray, clusters: dict[str, np.ndarray]) -> np.ndarray:
    """For each clustering and feature, the one cluster in which a group has a mean or a spread that is not 0."""
    homes, (i, j) = np.full((len(clusters), features), UNSEEN), np.triu_indices(features + 2)
    means, squares = 2 * np.arange(1, features + 1), 2 * np.flatnonzero(i == j)[1:-1]
    for known, codes in zip(homes, clusters.values(), strict=True):
        for starts in means, squares:
            find_homes(known, codes, np.ones(len(cells)), cells.ravel(), starts, cells.shape[1])
    return homes


def _group_states(
    panel: Panel, cluster: KeyColumns, names: tuple[Name, ...], groups: np.ndarray, cells: np.ndarray
) -> GroupStates:
    """Of some groups, which have these states, before any effects are taken out."""
    clusters, columns = _codes(panel, cluster, groups), _named(panel, cluster)[0]
    homes, levels = _homes(len(names), cells, clusters), np.empty((0, len(groups)), np.int64)
    keys, where = panel.keys, panel.rows.where
    return GroupStates(names, homes, cells, clusters, keys, groups, columns, levels, where=where)


def pooled(panel: Panel, cov_type: str | None, cluster: KeyColumns, df: str | None = None) -> Regression:
    covariance, state, rows = covariance_of(cov_type, cluster, df=df), panel.pooled, panel.rows
    if covariance.name in BY_CLUSTER:
        groups = np.flatnonzero(panel.cells[:, 0])
        cells = panel.cells if len(groups) == len(panel.cells) else panel.cells[groups]
        cells = select_cells(cells, panel.schema.layout.names, state.names)
        state, rows = anchored(state.plain)[0], _group_states(panel, cluster, state.names, groups, cells)
        panel.refuse_effects("clustered errors")
    return Regression.of(panel.schema.solve(state), panel.schema, covariance, rows)


def within(
    panel: Panel, cov_type: str | None, cluster: KeyColumns, effects: KeyColumns, df: str | None = None
) -> Regression:
    """The fit with a constant for each level of some key columns."""
    covariance, rows = covariance_of(cov_type, cluster, df=df), panel.rows
    one_of("cov_type", covariance.name, "nonrobust", *BY_CLUSTER)
    panel.refuse_effects("a within fit")
    schema, groups = panel.schema, np.flatnonzero(panel.cells[:, 0])
    keys = {name: column.take(groups) for name, column in key_columns(panel.keys, panel.keys.names).items()}
    cells = panel.cells[groups]
    fit = demean_groups(schema.layout.names, cells, keys, _named(panel, effects), schema.method)
    if covariance.name in BY_CLUSTER:
        rows = _group_states(panel, cluster, schema.layout.names, groups[fit.kept], cells[fit.kept])
        levels = np.ascontiguousarray(fit.levels, np.int64)
        nested = [
            any(lies_within(effect, codes) for codes in rows.clusters.values()) if known is None else known
            for effect, known in zip(levels, fit.absorbed.nesting(_named(panel, cluster)), strict=True)
        ]
        parameters = fit.absorbed.parameters(nested)
        rows = replace(rows, cells=fit.cells, levels=levels, effect_parameters=parameters)
    state = sum_cells(schema.layout.names, fit.cells)
    state.matrix[0, :, 1:] = 0.0  # the means, of which only rounding is left
    state = Anchored(state.names, state.matrix, ExactMatrix.of(np.eye(state.size)), (fit.absorbed,))
    return Regression.of(schema.solve(state), schema, covariance, rows)
