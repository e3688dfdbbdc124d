"""The source of a fit's rows, to be read again. This is the only part of a second pass that opens anything."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from ..core.groups import rows_by_code
from ..core.solve import Solution
from ..covariance.cluster_grams import ClusterGrams, ClusterProducts
from ..covariance.kinds import Covariance, Rows
from ..covariance.second_pass import Learned, Scoring
from ..covariance.sums import Meat, Sum
from ..data.keys import Key, factorize_keys
from ..data.tables import Table, numpy_kind
from ..data.values import Data, Name
from ..errors import StreamolsError
from ..store.provenance import WEIGHTS, WHERE, Notes
from ..store.spec import Spec
from .column_names import input_roles, target_formula, target_roles
from .decoder import KINDS
from .kafka import Subscription
from .opening import open_source, read_options_of, scan_chosen, settled
from .source import Columns, Consumers, ReadOptions, SourceBatch, feed, notes_hidden, retried

Sums = dict["Rereading", dict[Solution, Sum]]


class _ByKey(Consumers[Scoring]):
    """Scoring i takes, in their order, the rows that have `keys[i]` in the columns `by`."""

    def __init__(self, parts: Iterable[Scoring], by: Sequence[str], keys: Sequence[Key]) -> None:
        super().__init__(parts)
        self._by, self._keys, self._parts_of = by, keys, dict[Key, Consumers[Scoring]]()
        for key, part in zip(keys, self, strict=True):
            self._parts_of.setdefault(key, Consumers()).append(part)

    @cached_property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self._by, "label"), **super().columns}

    def take(self, batch: SourceBatch) -> None:
        table, given = Table(batch.frame), batch.rows
        numbers = np.arange(given.start, given.stop) if isinstance(given, range) else np.asarray(given)
        columns = {name: table.column(name) for name in self.columns}
        # Plain numbers are quicker to cut as arrays. Any other column keeps its type, which says how it is coded.
        plain = [n for n, role in self.columns.items() if role != "label" and numpy_kind(columns[n]) in "fiu"]
        to_cut = Table(columns | {name: np.asanyarray(columns[name]) for name in plain})
        codes, keys = factorize_keys(table, self._by, drop=True)
        for key, rows in zip(keys, rows_by_code(codes, len(keys)), strict=True):
            if parts := self._parts_of.get(key):
                feed(parts, replace(batch, frame=to_cut.take(rows).data, rows=numbers[rows]))

    def blank(self) -> Self:
        return type(self)((part.blank() for part in self), self._by, self._keys)


@dataclass(frozen=True, eq=False)
class Rereading(Rows):
    data: Data
    options: ReadOptions
    learned: Learned
    by: Sequence[str] = ()  # the key columns, if the fit is of only the rows that have `key` there
    key: Key = ()
    can_be_read_again = True

    def meats(self, covariance: Covariance, fits: Mapping[Solution, Any]) -> list[Meat]:
        """The fits may be of other keys and targets, but they have this source, and one pass serves them all."""
        sums, meats = Sums(), {fit: Meat(np.full(fit.root.shape, math.nan)) for fit in fits}
        for solution, rows in fits.items():
            try:
                total = covariance.needs(solution)
                if solution.df_resid > 0:
                    sums.setdefault(rows, {})[solution] = total
            except StreamolsError as error:
                meats[solution] = meats[solution]._replace(refusal=error)
        for rows, scoring in zip(sums, self._read(sums, covariance.time) if sums else (), strict=True):
            for solution in sums[rows]:
                try:
                    meats[solution] = covariance.meat(solution, scoring.sums.pop(0), scoring.index)
                except StreamolsError as error:
                    meats[solution] = meats[solution]._replace(refusal=error)
        return list(meats.values())

    def add_up(self, solution: Solution, total: Sum, what: str) -> Any:
        return self._read({self: {solution: total}})[0].sums[0].total

    def cluster_grams(self, covariance: Covariance, solution: Solution) -> ClusterGrams:
        [scoring] = self._read({self: {solution: ClusterProducts(solution, covariance.clusters[0])}})
        return cast(ClusterProducts, scoring.sums[0]).grams(scoring.index)

    def _read(self, sums: Sums, time: str | None = None) -> list[Scoring]:
        """One pass, which fills a scoring for each set of rows."""

        def attempt() -> list[Scoring]:
            parts = Consumers(rows.learned.scoring(some, time) for rows, some in sums.items())
            if (remedy := parts[0].sums[0].if_unordered) and not getattr(source, "keeps_order", True):
                raise StreamolsError(f"a Spark frame's rows have no order; {remedy}")
            consumer = _ByKey(parts, self.by, [rows.key for rows in sums]) if self.by else parts
            scan_chosen(source, consumer, self.options.where)
            return parts

        with closing(open_source(self.data, self.options)) as source, notes_hidden():
            scorings = retried(attempt)
        for rows, scoring in zip(sums, scorings, strict=True):
            try:
                scoring.check(list(sums[rows]))
            except StreamolsError as error:
                raise StreamolsError(f"for the key {rows.key!r}: {error}") if self.by else error from None
        return scorings


def rereadable(
    solutions: Mapping[Key, Solution],
    by: Sequence[str],
    spec: Spec,
    target: Name,
    notes: Notes,
    required: Sequence[str],
    data: Data,
    given: dict[str, Data],
) -> Iterator[tuple[Solution, Rereading]]:
    """Each key's solution, anchored so that any refit of it can find its columns in the rows; and those rows.

    `given` has the target, the weights and the options of `fit`, if any. Nothing is read yet.
    """
    if spec.screens:
        raise StreamolsError(
            "a model that drops outliers has no second pass, since it does not note which rows it kept"
        )
    if spec.window or spec.half_life:
        raise StreamolsError(
            "a window or a half-life has no second pass, since it does not hold all its rows alike"
        )
    target, weights = str(given.pop("target", None) or target), given.pop("weights", notes.get(WEIGHTS))
    data, options = settled(data), read_options_of("result", given.pop("where", None), given)
    if isinstance(data, Subscription) or not open_source(data, options).can_be_read_again:
        raise StreamolsError(
            "this source cannot be read a second time. In one pass, `fourth_moments=True` gives HC0 and HC1, with "
            "lags also HAC, and Grouped(...).pooled or within gives clustered errors"
        )
    formula, position = target_formula(target, spec.terms), {KINDS: notes[KINDS]} if KINDS in notes else {}
    beside, where = target_roles(target, formula, weights, spec.time), notes.get(WHERE, ())
    for key, solution in zip(solutions, map(copy.copy, solutions.values()), strict=True):
        columns = input_roles(spec, solution.learned.names) | beside
        learned = Learned(spec, columns, target, formula, weights, required, position, options.time_format)
        yield solution, Rereading(data, options, learned.for_fit(solution), by, key, where=where)
