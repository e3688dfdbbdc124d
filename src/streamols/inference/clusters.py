"""Where each row of a second pass belongs: its level of each fixed effect, and its cluster in each clustering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..effects.absorbed import Absorbed
from ..inputs.key_index import Levels, key_columns, missing_in
from ..inputs.keys import crossed
from ..inputs.tables import Table
from ..inputs.times import time_order
from ..inputs.values import Cell, missing_value
from ..kernels.scores import is_nested

Clustering = tuple[str, ...]  # the columns whose values together make a cluster
Recoding = Sequence[
    np.ndarray | None
]  # for each clustering, our code for each of another task's; None if the same


class Placement(NamedTuple):
    """Of one batch's rows. A cell is a combination of clusters, one from each clustering."""

    levels: np.ndarray  # (effects, rows), as `Absorbed.locate` gives them
    clusters: list[np.ndarray]  # (rows,) for each clustering
    keyless: np.ndarray | None  # (rows,): which lack a key, if any does
    cell: np.ndarray  # (rows,)
    clusters_of_cell: np.ndarray  # (clusterings, cells)


class ClusterIndex:
    """Numbers the clusters that a pass meets, and finds which fixed effects are nested in them.

    A row that lacks one of the `required` columns was not learned, whatever this pass is for. With `by_time` the one
    clustering is the rows' time, in which no effect counts as nested.
    """

    time_format: str | None = None

    def __init__(
        self,
        clusterings: Sequence[Clustering],
        absorbed: Absorbed | None,
        required: Sequence[str],
        drop: bool,
        by_time: bool,
    ) -> None:
        self._settings = clusterings, absorbed, required, drop, by_time
        self._absorbed, self._drop, self.has_keyless = absorbed, drop, False
        self.levels = [Levels(columns) for columns in clusterings]
        # A clustering that is also an effect takes that effect's codes, so that its keys are looked up once.
        effects = [levels.columns for levels in absorbed.levels] if absorbed and not by_time else []
        self._same_effect = [effects.index(c) if c in effects else None for c in clusterings]
        others = [c for c in clusterings if c not in effects]
        self._keys = list(dict.fromkeys(name for c in (*others, required if drop else ()) for name in c))
        self.columns = [*self._keys, *map(str, absorbed.columns if absorbed else ())]
        self._nesting = absorbed.nesting([] if by_time else clusterings) if absorbed else []
        # For each effect and clustering in which it may yet be nested, the cluster of each level.
        self._candidates = {
            (effect, way): np.full(len(absorbed.has_rows), -1)
            for effect, known in enumerate(self._nesting)
            for way in range(len(clusterings))
            if absorbed and known is None
        }

    def blank(self) -> ClusterIndex:
        return ClusterIndex(*self._settings)

    def place(self, table: Table) -> Placement:
        levels = self._absorbed.locate(table) if self._absorbed else np.empty((0, 0), np.int64)
        keys = key_columns(table, self._keys)
        if (keyless := missing_in(keys.values())) is not None:
            self.has_keyless, row = True, int(keyless.argmax())
            if not self._drop:
                raise missing_value(next(n for n, key in keys.items() if key.missing is not None), row)
        clusters = [
            index.add(keys) if effect is None else levels[effect]
            for index, effect in zip(self.levels, self._same_effect, strict=True)
        ]
        if not clusters:
            return Placement(levels, clusters, keyless, levels, levels)
        if len(clusters) == 1 and 0 <= (last := int(clusters[0].max())) < table.length:
            return Placement(levels, clusters, keyless, clusters[0], np.arange(last + 1)[None])
        cell, firsts = crossed(clusters)
        return Placement(levels, clusters, keyless, cell, np.array([codes[firsts] for codes in clusters]))

    def check_nesting(self, placement: Placement, is_counted: np.ndarray) -> None:
        for (effect, way), known in list(self._candidates.items()):
            if not is_nested(known, placement.levels[effect], placement.clusters[way], is_counted):
                del self._candidates[effect, way]

    def export(self) -> tuple[list[Levels], dict[tuple[int, int], np.ndarray], bool]:
        return self.levels, self._candidates, self.has_keyless

    def merge(
        self, levels: list[Levels], candidates: dict[tuple[int, int], np.ndarray], has_keyless: bool
    ) -> Recoding:
        """Take in what another task exported."""
        recoding = [
            ours.add(theirs.as_columns()) if len(theirs) else None
            for ours, theirs in zip(self.levels, levels, strict=True)
        ]
        self.has_keyless |= has_keyless
        self._candidates = {pair: known for pair, known in self._candidates.items() if pair in candidates}
        for (effect, way), known in list(self._candidates.items()):
            theirs, codes = candidates[effect, way], recoding[way]
            clusters = theirs if codes is None else codes[theirs]
            if not is_nested(known, np.arange(len(known)), clusters, (theirs >= 0).view(np.int8)):
                del self._candidates[effect, way]
        return recoding

    def in_order_of_time(self, codes: np.ndarray) -> tuple[np.ndarray, list[Cell]]:
        """The indices that sort some codes of times, and the sorted times."""
        (levels,) = self.levels
        times = list(map(levels.keys().__getitem__, codes.tolist()))
        order = time_order(times, self.time_format, levels.name)
        return order, list(map(times.__getitem__, order.tolist()))

    @property
    def effect_parameters(self) -> int:
        """What the effects add to K in the small-sample correction, which leaves out those nested in clusters."""
        found = {effect for effect, _ in self._candidates}
        nested = [known or effect in found for effect, known in enumerate(self._nesting)]
        return self._absorbed.parameters(nested) if self._absorbed else 0
