"""Two-stage least squares, as an ordinary fit to combinations of the state's columns.

With x̂ the features' projections on the instruments and e the structural residual, the least squares fit of
x̂·β + e on x̂ has the coefficients β and the residual e. So its covariances are those of two stages.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import StreamolsError
from ..inputs.values import Name
from ..kernels.algebra import Pairs
from ..solve import Solution
from .distributions import FTest
from .result import Result, json_fields
from .robust import COV_TYPES
from .summary import f_line, some

WEAK = 10.0  # Staiger and Stock's rule of thumb for a first-stage F


def _added_columns_test(result: Result, count: int) -> FTest:
    """That the coefficients of the last `count` columns are 0, leaving out those that are aliased."""
    aliased = result.aliased
    added = [{name: 1.0} for name in result.names[-count:] if name not in aliased]
    return result.f_test(added) if added else FTest.of(math.nan, 0, result.df_inference)


class TwoStageResult(Result):
    """What `Result.two_stage` returns. Its R² may be negative, and it has no likelihood."""

    _least_squares = False
    _source: Result  # the least squares fit that holds every column
    _endogenous: dict[Name, Name]
    _instruments: dict[Name, Name]
    _first_residuals: Pairs  # of each endogenous feature, as a combination of the source's columns

    @property
    def _tss(self) -> float:
        return self._source._solution.tss

    @cached_property
    def _first_stages(self) -> dict[Name, Result]:
        exogenous = [label for name, label in self._labels.items() if name not in self._endogenous]
        features = [*exogenous, *self._instruments.values()]
        return {label: self._source.refit(features, target=label) for label in self._endogenous.values()}

    @property
    def first_stage(self) -> dict[Name, Result]:
        """The fit of each endogenous feature on the exogenous ones and the instruments."""
        return dict(self._first_stages)

    @property
    def first_stage_f(self) -> dict[Name, FTest]:
        """For each endogenous feature, the test that the instruments explain none of it."""
        return {n: _added_columns_test(fit, len(self._instruments)) for n, fit in self._first_stages.items()}

    def wu_hausman(self) -> FTest:
        """Test that the endogenous features are in fact exogenous, so that least squares would do."""
        source, controls = self._source, self._first_residuals
        state = source._solution.state
        own = Pairs.of(np.eye(state.size)[[*state.positions(self._labels), -1]])
        # The projections span the same model as their residuals, and show better when one is redundant.
        projections = Pairs.of(np.eye(state.size)[state.positions(self._endogenous)]) - controls
        names = tuple(range(len(own) - 1 + len(controls)))
        augmented = state.combined(names, Pairs.stacked(own[:-1], projections, own[-1:]))
        result = source._related(
            Result, Solution(augmented, self._solution.method), self.target, self.cov_type
        )
        return _added_columns_test(result, len(controls))

    @property
    def notes(self) -> list[str]:
        notes = [f"Instrumented: {some(self._endogenous.values())}, by {some(self._instruments.values())}."]
        for name, test in self.first_stage_f.items():
            warning = f" Under {WEAK:g}: the instruments are weak, and the fit unreliable." * (
                test.fvalue < WEAK
            )
            notes.append(f"First-stage F of {name}: {f_line(test)}.{warning}")
        return [*notes, f"Wu-Hausman F: {f_line(self.wu_hausman())}.", *super().notes]

    def to_dict(self, alpha: float = 0.05) -> dict[str, Any]:
        return super().to_dict(alpha) | {
            "instruments": list(map(str, self._instruments.values())),
            "first_stage_f": {str(name): json_fields(test) for name, test in self.first_stage_f.items()},
            "wu_hausman": json_fields(self.wu_hausman()),
        }


def two_stage(source: Result, endogenous: Iterable[Name], instruments: Iterable[Name]) -> TwoStageResult:
    source._require("two-stage least squares", *COV_TYPES)
    source._refuse_penalty("two-stage least squares")
    inside, outside = source._columns(endogenous), source._columns(instruments)
    for name in inside.keys() & outside.keys():
        raise StreamolsError(f"{inside[name]!r} cannot be its own instrument")
    if not 0 < len(inside) <= len(outside):
        counts = f"not {len(inside)} and {len(outside)}"
        raise StreamolsError(f"there must be endogenous features, and at least as many instruments, {counts}")
    state, method = source._solution.state, source._solution.method
    labels = {name: label for name, label in source._labels.items() if name not in outside}

    def columns(names: Iterable[Name]) -> Pairs:
        return Pairs.of(np.eye(state.size)[state.positions(names)])

    order = {name: label for name, label in labels.items() if name not in inside} | outside | inside
    first, given = Solution(state, method, order), 1 + len(order) - len(inside)
    ones, target = Pairs.of(np.eye(state.size)[:1]), Pairs.of(np.eye(state.size)[-1:])
    orthogonal = first.residuals[:given] @ Pairs.stacked(ones, columns(order), target)
    first_residuals = columns(inside) - first.loadings[given:-1, :given] @ orthogonal
    unexplained = (columns(labels) @ columns(inside).T) @ first_residuals
    projected = columns(labels) - unexplained
    second = Solution(state.combined(tuple(labels), Pairs.stacked(projected, target)), method)
    if second.rank < Solution(state, method, labels).rank:
        raise StreamolsError("the instruments add too little to the other features to identify the model")
    adjusted = target + second.residuals[-1:, 1:-1] @ unexplained
    solution = Solution(state.combined(tuple(labels), Pairs.stacked(projected, adjusted)), method, labels)
    result = source._related(TwoStageResult, solution, source.target, source.cov_type)
    vars(result).update(_uncertainty=replace(result._uncertainty, log_weight=math.nan), _source=source)
    vars(result).update(_endogenous=inside, _instruments=outside, _first_residuals=first_residuals)
    return result
