"""The source of a fit's rows, to be read again. This is the only part of a second pass that opens anything."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.residual_sums import anchor_of, anchored
from ..core.solve import Solution
from ..covariance.cluster_grams import ClusterGrams, ClusterProducts
from ..covariance.kinds import Covariance, Rows
from ..covariance.second_pass import Learned, Scorer, Scoring
from ..covariance.sums import ClusterIndex, Meat, Sum
from ..data.keys import Key
from ..data.values import Data, Name
from ..effects.absorbed import absorbed_in
from ..errors import StreamolsError
from ..store.provenance import WEIGHTS, WHERE, Notes
from ..store.spec import Spec
from .column_names import input_roles, target_formula, target_roles
from .consumers import Consumers, ConsumersByKey
from .decoder import KINDS
from .kafka import Subscription
from .opening import open_source, read_options_of, scan_chosen, settled
from .source import ReadOptions, notes_hidden, retried

Sums = Mapping[Solution, Sum]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rereading(Rows):
    data: Data
    options: ReadOptions
    learned: Learned
    unanchoring: ExactMatrix  # row i makes anchored column i from the learned ones
    required: Sequence[str]  # a row that lacks one of these columns was not learned
    by: Sequence[str]  # the key columns, if the fit is of only the rows that have `key` there
    key: Key
    can_be_read_again = True

    def meats(self, covariance: Covariance, solutions: Sequence[Solution]) -> list[Meat]:
        return meats_in_one_pass(covariance, {self: solutions})[0]

    def add_up(self, solution: Solution, total: Sum, what: str) -> None:
        _read({self: {solution: total}}, None)

    def cluster_grams(self, covariance: Covariance, solution: Solution) -> ClusterGrams:
        total = ClusterProducts(solution, covariance.clusters[0])
        return total.grams(_read({self: {solution: total}}, None)[self])

    def scoring(self, sums: Sums, time: str | None) -> Scoring:
        """The consumer that fills these sums, which are of one kind."""
        (solution, first), learned = next(iter(sums.items())), self.learned
        absorbed, by_time = absorbed_in(solution.state), (time,) in first.clusterings
        index = ClusterIndex(first.clusterings, absorbed, self.required, learned.spec.drop, by_time)
        scorers = [Scorer.of(total, anchor_of(s), self.unanchoring, absorbed) for s, total in sums.items()]
        return Scoring(learned, index, scorers, list(sums.values()))

    @contextmanager
    def naming_key(self) -> Iterator[None]:
        try:
            yield
        except StreamolsError as error:
            if not self.by:
                raise
            raise StreamolsError(f"for the key {self.key!r}: {error}") from error


def meats_in_one_pass(
    covariance: Covariance, asked: Mapping[Rereading, Sequence[Solution]]
) -> list[list[Meat]]:
    """Each solution's meat. The fits may be of other keys and targets, but they have one source."""
    sums = {}
    for rows, solutions in asked.items():
        with rows.naming_key():
            needs = {solution: covariance.needs(solution) for solution in solutions}
        sums[rows] = {solution: total for solution, total in needs.items() if solution.df_resid > 0}
    indexes, meats = _read({rows: some for rows, some in sums.items() if some}, covariance.time), []
    for rows, solutions in asked.items():
        with rows.naming_key():
            found = {s: covariance.meat(s, total, indexes[rows]) for s, total in sums.pop(rows).items()}
        meats.append([found.get(s) or Meat(np.full(s.root.shape, math.nan)) for s in solutions])
    return meats


def _read(sums: Mapping[Rereading, Sums], time: str | None) -> dict[Rereading, ClusterIndex]:
    """Fill all the sums in one pass, and return the clusters that each set of rows has."""
    if not sums:
        return {}
    scorings = {rows: rows.scoring(some, time) for rows, some in sums.items()}
    first, scoring = next(iter(scorings.items()))

    def attempt() -> None:
        parts = (scoring.restarted() for scoring in scorings.values())
        consumers = (
            ConsumersByKey(parts, first.by, [rows.key for rows in sums]) if first.by else Consumers(parts)
        )
        scan_chosen(source, consumers, first.options.where)

    with closing(open_source(first.data, first.options)) as source, notes_hidden():
        if (remedy := scoring.sums[0].if_unordered) and not getattr(source, "keeps_order", True):
            raise StreamolsError(f"a Spark frame's rows have no order; {remedy}")
        retried(attempt)
    for rows, scoring in scorings.items():
        with rows.naming_key():
            scoring.check(list(sums[rows]))
        scoring.index.time_format = rows.options.time_format
    return {rows: scoring.index for rows, scoring in scorings.items()}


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
    source = dict[str, Data](data=data, options=options, required=required, by=by, where=notes.get(WHERE, ()))
    for key, solution in solutions.items():
        state, solution = solution.learned, copy.copy(solution)
        columns = input_roles(spec, state.names) | target_roles(target, formula, weights, spec.time)
        learned = Learned(
            spec, (absorbed_in(state) or state).names, columns, target, formula, weights, position
        )
        solution.learned, unanchoring = anchored(state)
        solution.state = solution.learned.select(solution.state.names)
        yield solution, Rereading(learned=learned, unanchoring=unanchoring, key=key, **source)
