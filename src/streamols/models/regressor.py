"""What the regressors share: their settings, and everything that is read from the current fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from river import base

from ..inference.result import Result
from ..inference.robust import with_cov_type
from ..inference.uncertainty import Uncertainty, classical
from ..inputs.design import declared_features
from ..inputs.intake import Holder, Intake, one_of
from ..inputs.tables import Table
from ..inputs.values import Name
from ..solve import Method, Precision, Solution, checked_l2
from ..states.state import Gaps, State
from .learner import Learner

if TYPE_CHECKING:
    from ..inference.student import StudentT


class LinearModel(Learner, base.Regressor):
    """A subclass gives `_state`, the state to fit."""

    timed = False  # whether rows come with t=
    target: Name
    l2: float
    _method: Method

    def _configure(
        self,
        features: Iterable[Name] | None,
        fit_intercept: bool,
        l2: float,
        missing: str,
        terms: str | None,
        target: Name,
        weighting: str,
        max_features: int,
        precision: Precision = Precision(),  # noqa: B008
    ) -> None:
        self.features, self.terms, self.target = declared_features(features), terms, target
        self.fit_intercept = bool(one_of("fit_intercept", fit_intercept, True, False))
        self.l2, self.missing, self.max_features = checked_l2(l2), missing, max_features
        self.weighting = one_of("weighting", weighting, "precision", "frequency")
        self._intake = Intake(self.features, missing, max_features, terms, target, self.fit_intercept)
        self._method = Method(self._intake.intercept, self.l2, precision, self._intake.target)
        self._solved: tuple[State, Solution] | None = None

    def _uncertainty(self, solution: Solution) -> Uncertainty:
        return classical(solution, self.weighting)

    def _result(self, solution: Solution, cov_type: str = "nonrobust") -> Result:
        return Result(solution, with_cov_type(solution, self._uncertainty(solution), cov_type), self._intake)

    def result(self, cov_type: str = "nonrobust") -> Result:
        """A snapshot of the fit. "HC0" and "HC1", for robust errors, need `OLS(fourth_moments=True)`."""
        with self._lock:
            return self._result(self._solution(), cov_type)

    def _solution(self) -> Solution:
        state, solved, design = self._state(), self._solved, self._intake.design
        if solved is None or solved[0] is not state:
            held = state.select(design.held(state))
            solved = self._solved = state, Solution(held, self._method, design.fitted(held.names))
        return solved[1]

    @property
    def intercept(self) -> float:
        return float(self._solution().coefficients[0])

    @property
    def weights(self) -> dict[Name, float]:
        """The slopes, by river's name for them. An aliased feature has 0."""
        solution = self._solution()
        return dict(zip(solution.labels[1:], solution.coefficients[1:].tolist(), strict=True))

    @property
    def sigma2(self) -> float:
        """The unbiased estimate of the error variance; NaN until there are more rows than coefficients."""
        return self.result().sigma2

    def predict_many(self, X: Any) -> Any:
        """Predictions for a batch, as a series of X's library, with X's index if it has one."""
        table = Table(X)
        return table.series_like(self._predictions(table), self._intake.named_target)

    def _predictions(self, table: Table) -> np.ndarray:
        solution = self._solution()
        return solution.predict(self._intake.query_batch(table, solution.known))

    def predict_dist_one(self, x: Mapping[Name, Any]) -> StudentT:
        """Student's t distribution of a new observation at x, of weight 1."""
        return self.result().predict_dist_one(x)

    def debug_one(self, x: Mapping[Name, Any], decimals: int = 5) -> str:
        """A table of what each feature adds to the prediction for x, largest first."""
        from river.utils.pretty import print_table

        solution = self._solution()
        values = self._intake.query(x, solution.known)
        inputs = np.array(
            [1.0, *(np.nan if values is None else values.get(n, 0.0) for n in solution.state.names)]
        )
        contributions = inputs * solution.coefficients
        columns = [[f"{v: ,.{decimals}f}" for v in c] for c in (inputs, solution.coefficients, contributions)]
        return print_table(
            headers=["Name", "Value", "Weight", "Contribution"],
            columns=[list(map(str, solution.labels)), *columns],
            order=np.argsort(-contributions, kind="stable").tolist(),
        )

    def _query(self, x: Mapping[Name, Any], holder: Holder, gaps: Gaps) -> bytes | None:
        """A row to predict for, checked in full and packed for a buffer or a window; None if it gives NaN."""
        layout = holder.layout
        values = self._intake.query(x, layout.places)
        if values is None:
            return None
        self._intake.equip(holder, gaps.filled)
        return layout.pack({name: value for name, value in values.items() if name in layout.places}, 0.0, 1.0)
