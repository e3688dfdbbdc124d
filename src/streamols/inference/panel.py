"""One fit from all the groups' states: pooled or with fixed effects, with ordinary or clustered errors."""

from typing import NamedTuple

import numpy as np

from ..effects.group_states import absorb_groups
from ..errors import StreamolsError
from ..inputs.key_index import key_columns
from ..inputs.keys import code_integers, code_keys, key_parts
from ..inputs.tables import Table
from ..inputs.twins import refuse_twins_among
from ..inputs.values import Name, one_of
from ..kernels.algebra import Pairs
from ..residuals.anchored import Anchored, Part
from ..residuals.clusters import Clusters, lies_within
from ..schema import Schema
from ..states.cells import select_cells, sum_cells
from ..states.state import State
from .covariance import Classical, Clustered, covariance_for, implied_cov_type
from .regression import Regression

KeyColumns = Name | list[Name]  # each is a key column, or several joined by ^; None is the whole key
_BY_ROWS = "use streamols.regress, or make the effects' columns keys and call within(effects=...)"


class Panel(NamedTuple):
    """The groups of a `Grouped` as of one moment."""

    schema: Schema
    pooled: State  # the statistic of all the rows
    keys: Table  # a row for each group
    cells: np.ndarray  # each group's state, in the schema's layout

    def refuse_effects(self, what: str, remedy: str = _BY_ROWS) -> None:
        if self.schema.spec.effects:
            raise StreamolsError(
                f"the groups' states cannot give {what}, since the terms have fixed effects that cut across them; "
                f"{remedy}"
            )


def _named(panel: Panel, given: KeyColumns) -> list[tuple[Name, ...]]:
    """The key columns of each effect or way of clustering."""
    by, named = list(panel.keys.names), dict[frozenset[Name], tuple[Name, ...]]()
    for name in given if isinstance(given, list | tuple) and given not in by else [given]:
        parts = by if name is None else [name] if name in by else key_parts(name)
        if not set(parts) <= set(by):
            raise StreamolsError(f"clusters and effects must be among the key columns {by}, not {name!r}")
        named.setdefault(frozenset(parts), tuple(dict.fromkeys(parts)))
        for part in parts:
            refuse_twins_among(panel.keys.column(part), part)
    if not named:
        raise StreamolsError(f"clusters and effects must name one of the key columns {by}")
    return list(named.values())


def _codes(panel: Panel, given: KeyColumns, groups: np.ndarray) -> dict[Name, np.ndarray]:
    """For each of the given columns, a code from 0 up for each of these groups."""
    codes = dict[Name, np.ndarray]()
    for parts in _named(panel, given):
        is_whole = len(parts) == len(panel.keys.names)
        own = groups if is_whole else code_keys(panel.keys, parts, False).codes[groups]
        codes["^".join(map(str, parts))] = code_integers(own)[0]
    return codes


def _ways(panel: Panel, cov_type: str, cluster: KeyColumns, groups: np.ndarray) -> dict[Name, np.ndarray]:
    return _codes(panel, cluster, groups) if cov_type == Clustered.name else {}


def _regression(schema: Schema, state: State, cov_type: str) -> Regression:
    solution = schema.solve(state)
    return Regression(solution, schema, covariance_for(solution, cov_type), solution.known)


def pooled(panel: Panel, cov_type: str | None, cluster: KeyColumns) -> Regression:
    cov_type = implied_cov_type(cov_type, cluster)
    state, schema, groups = panel.pooled, panel.schema, np.flatnonzero(panel.cells[:, 0])
    if ways := _ways(panel, cov_type, cluster, groups):
        panel.refuse_effects("clustered errors")
        cells = select_cells(panel.cells[groups], schema.layout.names, state.names)
        state = Anchored(state.names, state.matrix, Pairs.of(np.eye(state.size)), (Clusters(cells, ways),))
    return _regression(schema, state, cov_type)


def within(panel: Panel, cov_type: str | None, cluster: KeyColumns, effects: KeyColumns) -> Regression:
    """The fit with a constant for each level of some key columns."""
    cov_type = one_of("cov_type", implied_cov_type(cov_type, cluster), Classical.name, Clustered.name)
    panel.refuse_effects("a within fit")
    schema, groups = panel.schema, np.flatnonzero(panel.cells[:, 0])
    keys = {name: column.take(groups) for name, column in key_columns(panel.keys, panel.keys.names).items()}
    fit = absorb_groups(schema.layout.names, panel.cells[groups], keys, _named(panel, effects), schema.method)
    parts: list[Part] = [fit.absorbed]
    if ways := _ways(panel, cov_type, cluster, groups[fit.kept]):
        nested = [
            any(lies_within(levels, codes) for codes in ways.values()) if known is None else known
            for levels, known in zip(fit.levels, fit.absorbed.nesting(_named(panel, cluster)), strict=True)
        ]
        parts.append(Clusters(fit.cells, ways, fit.absorbed.parameters(nested)))
    state = sum_cells(schema.layout.names, fit.cells)
    state.matrix[0, :, 1:] = 0.0  # the means, of which only rounding is left
    return _regression(
        schema, Anchored(state.names, state.matrix, Pairs.of(np.eye(state.size)), tuple(parts)), cov_type
    )
