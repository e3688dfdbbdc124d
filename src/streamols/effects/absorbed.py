"""The fixed effects that were taken out of a state, and the predictions that put them back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from ..core.algebra import IN_ORDER, ExactMatrix, add_rows
from ..core.residual_sums import anchor_of
from ..core.solve import Method, Precision, Solution
from ..core.state import State
from ..data.batch import Batch
from ..data.key_index import Levels, key_columns
from ..data.keys import Key, key_parts, plain_key
from ..data.tables import Table
from ..data.values import Name, Row, missing_value
from ..errors import StreamolsError
from .equations import Redundancy, levelled
from .level_sums import mixed

UNKNOWN, SINGLETON = -1, -2
WITHIN = Precision(smallest_squares=0.0)  # a column that has no spread left is aliased, however small it was


def keys_in(x: Row, columns: Iterable[Name], drop: bool) -> dict[Name, Key]:
    """A row's keys, with None for one that is missing and may be."""
    keys = {name: plain_key(x.get(name), name) for name in columns}
    if not drop and None in keys.values():
        raise missing_value(next(name for name, key in keys.items() if key is None))
    return keys


@dataclass(frozen=True, eq=False)
class Absorbed:
    """What a demeaned state keeps of its fixed effects. Its anchored columns are (1, x, y), as they were learned.

    Its arrays have a row for each level, one effect after another.
    """

    levels: tuple[Levels, ...]
    has_rows: np.ndarray  # False for a level whose rows were all singletons
    centred: np.ndarray  # (levels, 2, width) double-doubles: the coefficients of the columns less the origin
    origin: ExactMatrix  # a row that is near the columns' means
    redundancy: Redundancy
    overall: State  # of the rows that are not singletons, with the effects left in
    singletons: int
    norms: Mapping[Name, float]  # that set the size of the columns' rounding errors
    keys: tuple[Name, ...]  # a table's columns that are not features
    _last: dict[bytes, tuple[np.ndarray, ExactMatrix]] = field(default_factory=dict)  # of `_of_residual`
    remedy: ClassVar[str] = "fixed effects: name them in the terms, as in 'x | firm + year'"

    @property
    def names(self) -> tuple[Name, ...]:
        """The features among the anchored columns."""
        return self.overall.names

    @property
    def effects(self) -> list[str]:
        return [effect.name for effect in self.levels]

    @cached_property
    def columns(self) -> tuple[Name, ...]:
        """Those that hold the effects' keys."""
        return tuple(dict.fromkeys(name for effect in self.levels for name in effect.columns))

    @cached_property
    def sizes(self) -> list[int]:
        """Each effect's levels that have rows."""
        return [int(np.count_nonzero(self.has_rows[span])) for span in self.redundancy.spans]

    @property
    def rank(self) -> int:
        return sum(self.sizes) - self.redundancy.count

    def method(self, method: Method, labels: Mapping[Name, Name]) -> Method:
        """How to fit some of the columns, which have these labels."""
        norms = {label: self.norms[name] for name, label in labels.items() if name in self.norms}
        return method._replace(intercept=False, precision=WITHIN, absorbed=self.rank, hidden_norms=norms)

    def nesting(self, clusterings: Iterable[Iterable[Name]]) -> list[bool | None]:
        """Whether each effect lies within the clusters of some clustering; None where only the rows can say.

        As in fixest, the rows are not asked if every clustering is itself an effect.
        """
        effects = [set(map(str, effect.columns)) for effect in self.levels]
        named = [set(map(str, clustering)) for clustering in clusterings]
        otherwise = False if all(columns in effects for columns in named) else None
        return [any(columns <= effect for columns in named) or otherwise for effect in effects]

    def parameters(self, nested: Sequence[bool]) -> int:
        """What the effects add to K in a small-sample factor, given which lie within clusters. As in fixest, that is
        one for the constant, and all levels but one of each effect that does not, however they are connected."""
        return 1 + sum(size - 1 for size, inside in zip(self.sizes, nested, strict=True) if not inside)

    @cached_property
    def coefficients(self) -> ExactMatrix:
        """A row's anchored values, less the sum of its levels' rows here, are its values with the effects taken out."""
        cells, first = self.centred[:, :, : self.overall.size].copy(), self.redundancy.spans[0]
        add_rows(cells[first], IN_ORDER, self.origin.cells.repeat(first.stop, axis=0))
        return ExactMatrix(cells)

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """For each effect, where each code is in the tables; and last, where -1 is."""
        places = np.where(self.has_rows, np.arange(len(self.has_rows)), SINGLETON)
        return [np.append(places[span], UNKNOWN) for span in self.redundancy.spans]

    def locate(self, table: Table, drop: bool = True) -> np.ndarray:
        """Each row's level, as an array (effects, rows): its row in the arrays, UNKNOWN, or SINGLETON.

        Unless `drop`, a missing key is an error.
        """
        keys, levels = key_columns(table, self.columns), np.empty((len(self.levels), table.length), np.int64)
        for name, column in () if drop else keys.items():
            if (missing := column.missing) is not None:
                raise missing_value(name, int(missing.argmax()))
        for out, effect, places in zip(levels, self.levels, self._places, strict=True):
            places.take(effect.find(keys), out=out, mode="wrap")
        return levels

    def locate_one(self, x: Row, drop: bool) -> np.ndarray:
        """`locate` for a single row."""
        keys, pairs = keys_in(x, self.columns, drop), zip(self.levels, self._places, strict=True)
        return np.array([[places[effect.find_one(keys)]] for effect, places in pairs])

    def total_squares(self, solution: Solution) -> float:
        """The sum of squares of a solution's target about its mean, with the effects left in."""
        return float(self.overall.combined((), anchor_of(solution)[-1:]).squares(centred=True)[0])

    def combined(self, mixing: ExactMatrix) -> tuple[ExactMatrix, np.ndarray]:
        """`coefficients` for combinations of the anchored columns: those combinations less a constant each, and a table
        of floats. The constants keep a far origin, such as a timestamp's, out of the floats."""
        constants = mixing @ self.origin.T @ ExactMatrix.of(np.eye(1, self.overall.size))
        return mixing - constants, mixed(self.centred, mixing)

    def _of_residual(self, solution: Solution) -> tuple[np.ndarray, ExactMatrix]:
        """The effects of y − x·β, as each level's centred value and the constant to add to a row's sum of those."""
        residual = solution.residual_map[-1:] @ anchor_of(solution)
        if (found := self._last.get(mark := residual.cells.tobytes())) is None:
            self._last.clear()
            found = self._last[mark] = mixed(self.centred, residual)[:, 0], residual @ self.origin.T
        return found

    def predict(self, solution: Solution, batch: Batch, levels: np.ndarray) -> np.ndarray:
        """For a batch of features, and its `levels` from `locate`. NaN where the data do not fix the effects' sum."""
        values, constant = self._of_residual(solution)
        sums, is_known = np.full(batch.length, math.nan), (levels >= 0).all(axis=0)
        levels = levels if is_known.all() else levels[:, is_known]
        sums[is_known] = np.where(self.redundancy.determines(levels), values[levels].sum(axis=0), math.nan)
        return solution.predict(batch, constant) + sums

    def by_level(self, solution: Solution, effect: Name) -> dict[Key, float]:
        """One effect's constants, in sorted order. Every effect but the first has 0 at each component's first level."""
        place = next((n for n, name in enumerate(self.effects) if key_parts(name) == key_parts(effect)), None)
        if place is None:
            known = ", ".join(map(repr, self.effects))
            raise StreamolsError(f"the fit has no effect {effect!r}; it has {known}")
        (values, constant), spans = self._of_residual(solution), self.redundancy.spans
        references, links = np.zeros((len(values), 1)), self.redundancy.links
        for link in links:
            order = self.levels[link.child].order()
            references[spans[link.child]][order[np.unique(link.children[order], return_index=True)[1]]] = 1.0
        values = levelled(links, dict(enumerate(spans)), values[:, None], references)[spans[place], 0]
        values += constant.rounded().item() * (place == 0)
        keys, order = self.levels[place].keys(), self.levels[place].order()
        order = order[self.has_rows[spans[place]][order]]
        return dict(zip(map(keys.__getitem__, order.tolist()), values[order].tolist(), strict=True))


def absorbed_in(state: State) -> Absorbed | None:
    for part in getattr(state, "parts", ()):
        if isinstance(part, Absorbed):
            return part
    return None
