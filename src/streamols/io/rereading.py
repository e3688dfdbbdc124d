"""The source of a fit's rows, to be read again. This is the only part of a second pass that opens anything."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.residual_sums import anchor_of, anchored
from ..core.solve import Solution
from ..covariance.kinds import Covariance, Rows
from ..covariance.second_pass import Learned, Scorer, Scoring
from ..covariance.sums import ClusterIndex, Meat, Sum
from ..data.values import Data
from ..effects.absorbed import absorbed_in
from ..errors import StreamolsError
from ..store.provenance import WEIGHTS, Notes
from ..store.schema import Schema
from .column_names import input_roles, target_formula, target_roles
from .decoder import KINDS
from .kafka import Subscription
from .opening import open_source, read_options_of, scan_chosen, settled
from .source import ReadOptions, notes_hidden, retried


@dataclass(frozen=True, eq=False, kw_only=True)
class Rereading(Rows):
    data: Data
    options: ReadOptions
    learned: Learned
    unanchoring: ExactMatrix  # row i makes anchored column i from the learned ones
    required: Sequence[str]  # a row that lacks one of these columns was not learned
    can_be_read_again = True

    def meats(self, covariance: Covariance, solutions: Sequence[Solution]) -> list[Meat]:
        needs = {solution: covariance.needs(solution) for solution in solutions}
        sums = {solution: total for solution, total in needs.items() if solution.df_resid > 0}
        index = self._read(sums, covariance.time) if sums else None
        return [
            covariance.meat(s, sums[s], index)
            if index and s in sums
            else Meat(np.full(s.root.shape, math.nan))
            for s in solutions
        ]

    def add_up(self, solution: Solution, total: Sum, what: str) -> None:
        self._read({solution: total}, None)

    def _read(self, sums: dict[Solution, Sum], time: str | None) -> ClusterIndex:
        """Fill each solution's sum, all in one pass. The sums are of one kind."""
        (solution, first), learned = next(iter(sums.items())), self.learned
        absorbed, by_time = absorbed_in(solution.state), first.clusterings == [(time,)]
        index = ClusterIndex(first.clusterings, absorbed, self.required, learned.spec.drop, by_time)
        scorers = [Scorer.of(total, anchor_of(s), self.unanchoring, absorbed) for s, total in sums.items()]
        scoring = Scoring(learned, index, scorers, list(sums.values()))
        with closing(open_source(self.data, self.options)) as source, notes_hidden():
            if first.if_unordered and not getattr(source, "keeps_order", True):
                raise StreamolsError(f"a Spark frame's rows have no order; {first.if_unordered}")
            retried(lambda: scan_chosen(source, scoring.restarted(), self.options.where))
        scoring.check(list(sums))
        scoring.index.time_format = self.options.time_format
        return scoring.index


def rereadable(
    solution: Solution,
    schema: Schema,
    notes: Notes,
    rows: Rows,
    required: Sequence[str],
    data: Data,
    **given: Data,
) -> tuple[Solution, Rereading]:
    """The solution, anchored so that any refit of it can find its columns in the rows; and those rows.

    `given` has the target, the weights and the options of `fit`, if any. Nothing is read yet.
    """
    spec, state, absorbed = schema.spec, solution.learned, absorbed_in(solution.learned)
    if spec.window or spec.half_life:
        raise StreamolsError(
            "a window or a half-life has no second pass, since it does not hold all its rows alike"
        )
    target, weights = (
        str(given.pop("target", None) or schema.target),
        given.pop("weights", notes.get(WEIGHTS)),
    )
    data, options = settled(data), read_options_of("result", given.pop("where", None), given)
    if isinstance(data, Subscription) or not open_source(data, options).can_be_read_again:
        raise StreamolsError(
            "this source cannot be read a second time. In one pass, `fourth_moments=True` gives HC0 and HC1, with "
            "lags also HAC, and Grouped(...).pooled or within gives clustered errors"
        )
    formula, position = target_formula(target, spec.terms), {KINDS: notes[KINDS]} if KINDS in notes else {}
    columns = input_roles(spec, state.names) | target_roles(target, formula, weights, spec.time)
    learned = Learned(spec, (absorbed or state).names, columns, target, formula, weights, position)
    solution = copy.copy(solution)
    solution.learned, unanchoring = anchored(state)
    solution.state = solution.learned.select(solution.state.names)
    return solution, Rereading(
        rows.where, data=data, options=options, learned=learned, unanchoring=unanchoring, required=required
    )
