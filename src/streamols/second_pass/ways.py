"""Where each row belongs: its levels of the fixed effects, and its cluster in each way of clustering."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from ..effects.absorbed import Absorbed
from ..inputs.batch import NO_INTS
from ..inputs.keys import code_integers, code_keys, crossed, missing_rows
from ..inputs.tables import Table
from ..inputs.twins import refuse_twins_among
from ..kernels.rescoring import stays_within
from ..stores.directory import Keys
from ..stores.undo import Undo

Way = tuple[str, ...]  # the columns whose values together make a key
_KEYLESS = (None,)  # None itself would mark a removed key
_NO_CODES = np.empty((0, 0), np.int64)


class Cells(NamedTuple):
    """The combinations of clusters in a batch. Row r lies in cell `codes[r]`, whose clusters are a column of `ways`."""

    codes: np.ndarray = NO_INTS
    ways: np.ndarray = _NO_CODES
    keyless: np.ndarray | None = None  # which rows lack a key, if any do


@dataclass
class Met:
    """The clusters so far, numbered by way. One that is an effect's level has that level's number instead."""

    keys: list[Keys]
    # Each level's cluster, by effect and way.
    owners: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    has_keyless: bool = False


class Ways:
    """With `is_time`, the one way is the rows' time: its keys are kept, and no effect counts as nested in it.

    A row that lacks one of the `required` columns was not learned, whatever this pass is for.
    """

    def __init__(
        self, ways: list[Way], absorbed: Absorbed | None, drop: bool, is_time: bool, required: Sequence[str]
    ) -> None:
        self._required = [name for name in required if drop and not any(name in way for way in ways)]
        self.names, self._absorbed, self._drop, self._is_time = ways, absorbed, drop, is_time
        self._effects = [tuple(map(str, own.columns)) for own in absorbed.levels] if absorbed else []
        self.met = Met([Keys([]) for _ in ways])
        self._nesting = absorbed.nesting([] if is_time else ways) if absorbed else []
        for effect, way in product(range(len(self._nesting)), range(len(ways))):
            if absorbed and self._nesting[effect] is None:
                self.met.owners[effect, way] = np.full(len(absorbed.has_rows), -1)

    @property
    def columns(self) -> list[str]:
        return [name for way in (*self.names, *self._effects, self._required) for name in way]

    def blank(self) -> Ways:
        return Ways(self.names, self._absorbed, self._drop, self._is_time, self._required)

    def place(self, table: Table) -> tuple[np.ndarray, Cells]:
        """Each row's level of each effect, and its cell."""
        levels = self._absorbed.locate(table) if self._absorbed else _NO_CODES
        gaps = [rows for name in self._required if (rows := missing_rows(table.column(name), name)).any()]
        codes, clusters, keyless = [], [], np.logical_or.reduce(gaps) if gaps else None
        for way, keys in zip(self.names, self.met.keys, strict=True):
            if way in self._effects and not self._is_time:
                own, firsts = code_integers(level := levels[self._effects.index(way)])
                clusters.append(level[firsts])
            else:
                own, found = code_keys(table, way, self._drop)
                if self._drop and None in found:
                    lacks = own == found.index(None)
                    keyless, self.met.has_keyless = lacks if keyless is None else keyless | lacks, True
                    found = [_KEYLESS if key is None else key for key in found]
                clusters.append(keys.enter(found, Undo()))
            codes.append(own)
        if len(codes) < 2:
            return levels, Cells(codes[0], clusters[0][None], keyless) if codes else Cells(keyless=keyless)
        cells, firsts = crossed(codes)
        ways = np.array([own[each[firsts]] for own, each in zip(clusters, codes, strict=True)])
        return levels, Cells(cells, ways, keyless)

    def note(self, levels: np.ndarray, cells: Cells, counted: np.ndarray) -> None:
        """Forget each pair of an effect and a way in which a level turns out to have two clusters."""
        for (effect, way), owners in list(self.met.owners.items()):
            if not stays_within(owners, levels[effect], cells.codes, cells.ways[way], counted):
                del self.met.owners[effect, way]

    def add(self, other: Met) -> list[np.ndarray]:
        """Take in another task's clusters, and give for each way our numbers for them; none where they are the same."""
        recoding = [
            ours.enter(theirs.list, Undo()) for ours, theirs in zip(self.met.keys, other.keys, strict=True)
        ]
        self.met.has_keyless |= other.has_keyless
        for (effect, way), owners in list(self.met.owners.items()):
            theirs = other.owners.get((effect, way))
            levels = NO_INTS if theirs is None else np.flatnonzero(theirs >= 0)
            ours = recoding[way] if len(recoding[way]) else np.arange(len(owners))
            if theirs is None or not stays_within(
                owners, levels, theirs[levels], ours, np.ones(len(levels), np.int8)
            ):
                del self.met.owners[effect, way]
        return recoding

    def refuse_twins(self) -> None:
        for way, keys in zip(self.names, self.met.keys, strict=True):
            whole = Keys([key for key in keys.list if key != _KEYLESS]) if self.met.has_keyless else keys
            for name, column in whole.columns(way).items():
                refuse_twins_among(column, name)

    @property
    def effect_parameters(self) -> int:
        """What the effects add to K, which depends on whether each lies within the clusters of some way."""
        found = {effect for effect, _ in self.met.owners}
        nested = [known or effect in found for effect, known in enumerate(self._nesting)]
        return self._absorbed.parameters(nested) if self._absorbed else 0
