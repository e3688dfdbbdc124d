"""One fit from all the groups' states: pooled or with fixed effects, with ordinary or clustered errors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..compiler.grids import new_matrices
from ..errors import StreamolsError
from ..inputs.keys import code_keys
from ..inputs.tables import Table
from ..inputs.values import Name, one_of
from ..kernels.groups import score_groups
from ..schema import Schema
from ..solve import Precision, Solution, refuse_underflow
from ..states.cells import merge_into, select_cells, sum_cells
from ..states.state import State
from .clusters import clustered
from .result import Result, result_of
from .uncertainty import classical


class Panel(NamedTuple):
    """The groups of a `Grouped` as of one moment."""

    schema: Schema
    pooled: State  # the statistic of all the rows
    keys: Table  # a row for each group
    cells: np.ndarray  # each group's state, in the schema's layout

    def codes_of(self, names: Name | list[Name]) -> np.ndarray:
        """Each group's place among the values of these key columns, or of all of them."""
        by = list(self.keys.names)
        names = by if names is None else list(names) if isinstance(names, list | tuple) else [names]
        if not names or not set(names) <= set(by):
            raise StreamolsError(f"clusters and effects must be among the key columns {by}, not {names}")
        return (
            np.arange(len(self.cells)) if set(names) == set(by) else code_keys(self.keys, names, False).codes
        )

    def clusterings(self, cov_type: str, cluster: Name | list[Name]) -> list[np.ndarray]:
        ways = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
        if cov_type != "cluster" and cluster is not None:
            raise StreamolsError("cluster= needs cov_type='cluster'")
        if not 1 <= len(ways) <= 2:
            raise StreamolsError("cluster must be one key column, or a list of two")
        return [self.codes_of(way) for way in ways if cov_type == "cluster"]


def _scores(solution: Solution, cells: np.ndarray, effects: np.ndarray, owners: np.ndarray) -> np.ndarray:
    scores = np.empty((len(cells), solution.state.size - 1))
    score_groups(scores, cells, effects, owners, solution.factor, new_matrices(solution.state.size, 2))
    return scores * solution.scales


def pooled(panel: Panel, cov_type: str, cluster: Name | list[Name]) -> Result:
    solution, used = panel.schema.solve(panel.pooled), panel.cells[:, 0] > 0
    if not (clusterings := [clusters[used] for clusters in panel.clusterings(cov_type, cluster)]):
        return result_of(solution, panel.schema, cov_type)
    cells = select_cells(panel.cells[used], panel.schema.layout.names, solution.state.names)
    scores = _scores(solution, cells, cells[:0], np.empty(0, np.int64))
    return Result(solution, clustered(classical(solution), scores, clusterings, solution.rank), panel.schema)


def within(panel: Panel, cov_type: str, cluster: Name | list[Name], effects: Name | list[Name]) -> Result:
    """The fit with a constant for each effect."""
    used, names, schema = panel.cells[:, 0] > 0, panel.schema.layout.names, panel.schema
    clusterings = [
        codes[used]
        for codes in panel.clusterings(one_of("cov_type", cov_type, "nonrobust", "cluster"), cluster)
    ]
    owners, cells, size = panel.codes_of(effects)[used], panel.cells[used], len(names) + 2
    means, count = np.zeros((int(owners.max(initial=0)) + 1, cells.shape[1])), len(np.unique(owners))
    merge_into(means, names, owners, cells)
    centred = means.copy()
    centred[:, 2 : 2 * size] = 0.0
    known = schema.held(panel.pooled)
    labels, whole = schema.design.fitted(known), panel.pooled.select(names)
    norms = dict(zip(names, np.sqrt(whole.squares(centred=False)).tolist(), strict=False))
    hidden = {label: norms.get(name, 0.0) for name, label in labels.items()}
    method = schema.method._replace(intercept=False, absorbed=count, hidden_norms=hidden)
    refuse_underflow(whole, method)
    method = method._replace(precision=Precision(smallest_squares=0.0))  # a column of no spread is aliased
    solution = Solution(sum_cells(names, centred).select(known), method, labels)
    uncertainty = classical(solution)
    if clusterings:
        # As in Stata's xtreg, effects that lie within clusters cost no degrees of freedom.
        nested = any(len(np.unique(owners * (c.max(initial=0) + 1) + c)) == count for c in clusterings)
        own, effect = (select_cells(part, names, tuple(labels)) for part in (cells, means))
        scores = _scores(solution, own, effect, owners)
        uncertainty = clustered(uncertainty, scores, clusterings, solution.rank + (1 if nested else count))
    return Result(solution, uncertainty, schema)
