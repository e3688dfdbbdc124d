"""One fit from all the groups' states: pooled or with fixed effects, with ordinary or clustered errors."""

from typing import NamedTuple

import numpy as np

from ..errors import StreamolsError
from ..inputs.keys import code_integers, code_keys
from ..inputs.tables import Table
from ..inputs.values import Name, one_of
from ..kernels.algebra import Pairs
from ..residuals.anchored import Anchored
from ..residuals.clusters import Clusters
from ..schema import Schema
from ..solve import Precision, Solution, refuse_underflow
from ..states.cells import Cells, fit_cells, merge_into, select_cells, sum_cells
from ..states.state import State
from .covariance import Classical, Clustered, covariance_for
from .regression import Effects, Regression

KeyColumns = Name | list[Name]  # each is a key column, or several joined by ^; None is the whole key


class Panel(NamedTuple):
    """The groups of a `Grouped` as of one moment."""

    schema: Schema
    pooled: State  # the statistic of all the rows
    keys: Table  # a row for each group
    cells: np.ndarray  # each group's state, in the schema's layout


def _codes(panel: Panel, given: KeyColumns, groups: np.ndarray) -> dict[Name, np.ndarray]:
    """For each of the given columns, a code from 0 up for each of these groups."""
    by, codes = list(panel.keys.names), dict[Name, np.ndarray]()
    for name in given if isinstance(given, list | tuple) and given not in by else [given]:
        parts = by if name is None else [name] if name in by else [p.strip() for p in str(name).split("^")]
        if not set(parts) <= set(by):
            raise StreamolsError(f"clusters and effects must be among the key columns {by}, not {name!r}")
        own = groups if set(parts) == set(by) else code_keys(panel.keys, parts, False).codes[groups]
        codes["^".join(map(str, parts))] = code_integers(own)[0]
    if not codes:
        raise StreamolsError(f"clusters and effects must name one of the key columns {by}")
    return codes


def _ways(panel: Panel, cov_type: str, cluster: KeyColumns, groups: np.ndarray) -> dict[Name, np.ndarray]:
    if cov_type != Clustered.name and cluster is not None:
        raise StreamolsError("cluster= needs cov_type='cluster'")
    return _codes(panel, cluster, groups) if cov_type == Clustered.name else {}


def _with_clusters(state: State, clusters: Clusters) -> State:
    return Anchored(state.names, state.matrix, Pairs.of(np.eye(state.size)), (clusters,))


def pooled(panel: Panel, cov_type: str, cluster: KeyColumns) -> Regression:
    state, schema, groups = panel.pooled, panel.schema, np.flatnonzero(panel.cells[:, 0])
    if ways := _ways(panel, cov_type, cluster, groups):
        cells = select_cells(panel.cells[groups], schema.layout.names, state.names)
        state = _with_clusters(state, Clusters(cells, ways, cells[:0], groups[:0]))
    solution = schema.solve(state)
    return Regression(solution, schema, covariance_for(solution, cov_type), solution.known)


def within(panel: Panel, cov_type: str, cluster: KeyColumns, effects: KeyColumns) -> Regression:
    """The fit with a constant for each effect. An effect's only row would be fitted exactly, and is left out."""
    one_of("cov_type", cov_type, Classical.name, Clustered.name)
    schema, names, groups = panel.schema, panel.schema.layout.names, np.flatnonzero(panel.cells[:, 0])
    (effect, owners), *others = _codes(panel, effects, groups).items()
    if others:
        raise StreamolsError(
            f"within absorbs one effect. For {effect} and {others[0][0]} added together, absorb one and put "
            f"the other in terms, as C(...); for a constant for each pair, write effects='{effect}^{others[0][0]}'"
        )
    counts = select_cells(panel.cells, names, ())[groups]
    sizes = fit_cells(Cells(counts, counts[:0]), 0, schema.method.rule(()), {"nobs"}).nobs[:, 0]
    has_company = np.bincount(owners, sizes)[owners] != 1
    groups, (owners, firsts) = groups[has_company], code_integers(owners[has_company])
    cells = panel.cells[groups]
    means = np.zeros((len(firsts), cells.shape[1]))
    merge_into(means, names, owners, cells)
    whole, centred = sum_cells(names, means), means.copy()
    centred[:, 2 : 2 * (len(names) + 2)] = 0.0
    state = sum_cells(names, centred)
    if ways := _ways(panel, cov_type, cluster, groups):
        state = _with_clusters(state, Clusters(cells, ways, means, owners))
    *own, target = np.sqrt(whole.squares(centred=False)).tolist()
    norms, known = {schema.target: target, **dict(zip(names, own, strict=True))}, schema.held(whole)
    labels = schema.design.fitted(known)
    hidden = {label: norms.get(name, 0.0) for name, label in labels.items()}
    method = schema.method._replace(intercept=False, absorbed=len(means), hidden_norms=hidden)
    refuse_underflow(whole, method)
    method = method._replace(precision=Precision(smallest_squares=0.0))  # a column of no spread is aliased
    solution = Solution(state.select(known), method, labels)
    absorbed = Effects((str(effect),), int((~has_company).sum()), norms)
    return Regression(solution, schema, covariance_for(solution, cov_type), solution.known, absorbed)
