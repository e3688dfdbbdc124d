"""The source of a fit's rows, to be read again. This is the only part of a second pass that opens anything."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..core.solve import Solution
from ..covariance.cluster_grams import ClusterGrams, ClusterProducts
from ..covariance.kinds import Covariance, Rows
from ..covariance.second_pass import Learned, Scoring
from ..covariance.sums import Meat, Sum
from ..data.keys import Key
from ..data.values import Data, Name
from ..errors import StreamolsError
from ..store.provenance import WEIGHTS, WHERE, Notes
from ..store.spec import Spec
from .column_names import input_roles, target_formula, target_roles
from .consumers import Consumers, ConsumersByKey
from .decoder import KINDS
from .kafka import Subscription
from .opening import open_source, read_options_of, scan_chosen, settled
from .source import ReadOptions, notes_hidden, retried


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
        sums, meats = dict[Rereading, dict[Solution, Sum]](), dict[Solution, Meat]()
        for solution, rows in fits.items():
            with rows.naming_key():
                total = covariance.needs(solution)
            if solution.df_resid > 0:
                sums.setdefault(rows, {})[solution] = total
        for rows, scoring in self._read(sums, covariance.time).items() if sums else ():
            with rows.naming_key():
                for solution in sums[rows]:
                    meats[solution] = covariance.meat(solution, scoring.sums.pop(0), scoring.index)
        return [meats.get(solution) or Meat(np.full(solution.root.shape, math.nan)) for solution in fits]

    def add_up(self, solution: Solution, total: Sum, what: str) -> Any:
        return self._read({self: {solution: total}}, None)[self].sums[0].total

    def cluster_grams(self, covariance: Covariance, solution: Solution) -> ClusterGrams:
        scoring = self._read({self: {solution: ClusterProducts(solution, covariance.clusters[0])}}, None)[
            self
        ]
        return cast(ClusterProducts, scoring.sums[0]).grams(scoring.index)

    def _read(
        self, sums: Mapping[Rereading, dict[Solution, Sum]], time: str | None
    ) -> dict[Rereading, Scoring]:
        """One pass, which fills a scoring for each set of rows."""

        def attempt() -> Consumers[Scoring]:
            parts, keys = (
                [rows.learned.scoring(sums[rows], time) for rows in sums],
                [rows.key for rows in sums],
            )
            if (remedy := parts[0].sums[0].if_unordered) and not getattr(source, "keeps_order", True):
                raise StreamolsError(f"a Spark frame's rows have no order; {remedy}")
            consumers = ConsumersByKey(parts, self.by, keys) if self.by else Consumers(parts)
            scan_chosen(source, consumers, self.options.where)
            return consumers

        with closing(open_source(self.data, self.options)) as source, notes_hidden():
            scorings = dict(zip(sums, retried(attempt), strict=True))
        for rows, scoring in scorings.items():
            with rows.naming_key():
                scoring.check_rows(next(iter(sums[rows])))
                scoring.check_values(sums[rows])
        return scorings

    @contextmanager
    def naming_key(self) -> Iterator[None]:
        try:
            yield
        except StreamolsError as error:
            if not self.by:
                raise
            raise StreamolsError(f"for the key {self.key!r}: {error}") from error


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
    for key, solution in zip(solutions, map(copy.copy, solutions.values()), strict=True):
        columns = input_roles(spec, solution.learned.names) | target_roles(
            target, formula, weights, spec.time
        )
        learned = Learned(spec, columns, target, formula, weights, required, position, options.time_format)
        yield (
            solution,
            Rereading(data, options, learned.for_fit(solution), by, key, where=notes.get(WHERE, ())),
        )
