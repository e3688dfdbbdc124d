"""All that a `Result` is made of, and the names that users know its columns by."""

from __future__ import annotations

import copy
import difflib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.higher_moments import FourthMoments
from ..core.residual_sums import Anchored, has_part
from ..core.solve import Solution
from ..covariance.cluster_grams import ClusterGrams
from ..covariance.kinds import Allowance, Covariance, Rows, Uncertainty
from ..covariance.sums import Meat, ResidualMoments
from ..data.formulas.factors import Term, term_label
from ..data.formulas.formula import Formula
from ..data.values import Name
from ..effects.absorbed import Absorbed, absorbed_in
from ..errors import StreamolsError
from ..store.schema import Schema
from ..store.spec import MOST_WITH_FOURTH_MOMENTS
from .distributions import ratio, t_critical, t_pvalue

Names = Iterable[Name] | Name  # of coefficients or terms: several, or one
Labels = dict[Name, Name]  # for some of a state's columns, their coefficients' names
_NO_MEAT = Meat(np.empty((0, 0)))


class Penalty(NamedTuple):
    """What is asked of the slopes besides the method's `l2`."""

    l1: float = 0.0
    nonnegative: bool = False
    standardize: bool = False

    @property
    def selects(self) -> bool:
        """Whether it sets some slopes to 0, after which no standard error is valid."""
        return bool(self.l1 or self.nonnegative)


class Instruments(NamedTuple):
    """What a two-stage fit was made from."""

    source: Regression  # the least squares fit that holds every column
    endogenous: Labels
    excluded: Labels
    projected: ExactMatrix  # each feature's projection on the instruments, from the source's columns


def unknown_name(name: Name, known: Iterable[Name]) -> StreamolsError:
    shown = [repr(label) for label in known]
    close = difflib.get_close_matches(repr(name), shown, 1) if len(shown) > 10 else shown
    hint = f"; it has {', '.join(close)}" + (f" and {len(shown) - 1} more" if len(shown) > 10 else "")
    return StreamolsError(f"the fit has no {name!r}{hint if close else ''}")


def gather(fits: Iterable[Regression]) -> None:
    """Give each fit the meat that it lacks, with one pass for them all. They share their source and covariance."""
    if waiting := [fit for fit in fits if fit.needs_meat and not fit.meat.matrix.size]:
        meats = waiting[0].rows.meats(waiting[0].covariance, {fit.solution: fit.rows for fit in waiting})
        for fit, meat in zip(waiting, meats, strict=True):
            fit.meat = meat


def listed(names: Names) -> list[Name]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


@dataclass(eq=False)
class Regression:
    """Its arrays, like the solution's, have a place for the intercept first, whether or not there is one.

    Making one reads no rows: `gather` does, or else the first use of `uncertainty`.
    """

    solution: Solution
    schema: Schema
    covariance: Covariance
    known: frozenset[Name]  # the columns learned, from which a formula reads its levels
    instruments: Instruments | None = None
    penalty: Penalty = Penalty()  # noqa: RUF009
    rows: Rows = Rows()  # noqa: RUF009
    meat: Meat = field(init=False, default=_NO_MEAT)
    # The fits that the tests of its instruments are read from.
    auxiliary: dict[object, Regression] = field(init=False, default_factory=dict)
    _uncertainty: Uncertainty | None = field(init=False, default=None)

    @staticmethod
    def of(solution: Solution, schema: Schema, covariance: Covariance, rows: Rows) -> Regression:
        """The fit of a model's state. Under decay, classical errors become those that allow for it."""
        covariance = covariance.of_type(covariance.name, solution)
        return Regression(solution, schema, covariance, solution.known, rows=rows)

    def __getstate__(self) -> dict[str, object]:
        """With no rows, and none of what is cheap to work out again."""
        kept = {name: getattr(self, name) for name in self.__dataclass_fields__}
        centred = vars(self).get("_with_intercept")
        kept |= {"rows": Rows(where=self.rows.where), "_uncertainty": None}
        return kept | ({"_with_intercept": centred} if centred else {})

    @property
    def needs_meat(self) -> bool:
        return self.covariance.uses_scores and not self.penalty.selects

    @property
    def uncertainty(self) -> Uncertainty:
        """Cached by hand: under Python 3.11 `cached_property` takes a lock, which is a tenth of a classical result."""
        if self._uncertainty is None:
            if self.penalty.selects:
                return Uncertainty(math.nan, self.solution.df_resid)
            if self.covariance.uses_scores:
                gather([self])
            if self.meat.refusal:
                raise self.meat.refusal
            self._uncertainty = self.covariance.estimate(self.solution, self.meat)
        return self._uncertainty

    @cached_property
    def cluster_grams(self) -> ClusterGrams:
        return self.rows.cluster_grams(self.covariance, self.solution)

    @property
    def absorbed(self) -> Absorbed | None:
        """The fixed effects that were taken out of the state, if any were."""
        return absorbed_in(self.solution.state)

    @property
    def is_penalised(self) -> bool:
        return bool(self.solution.method.l2) or self.penalty.selects

    @property
    def df_tests(self) -> float | np.ndarray:
        """Of each coefficient's test. NaN under a penalty, whose bias voids its p-value and interval."""
        uncertainty = self.uncertainty
        if self.is_penalised or not uncertainty.df > 0:
            return math.nan
        if not uncertainty.effective and uncertainty.unrepaired is None:
            return uncertainty.df
        each = [uncertainty.df_of([place]) for place in range(len(self.solution.labels))]
        return np.where(uncertainty.was_negative(self.solution.root), math.nan, each)

    @property
    def effective_clusters(self) -> dict[Name, float]:
        labels, errors, few = self.solution.labels, self.standard_errors, self.uncertainty.effective
        return {labels[place]: few[place] for place in sorted(few) if not np.isnan(errors[place])}

    @property
    def standard_errors(self) -> np.ndarray:
        return self.uncertainty.standard_errors(*self.solution.root_and_squares)

    @property
    def tvalues(self) -> np.ndarray:
        return ratio(self.solution.coefficients, math.nan if self.is_penalised else self.standard_errors)

    def bounds(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        margins = t_critical(alpha, self.df_tests) * self.standard_errors
        return self.solution.coefficients - margins, self.solution.coefficients + margins

    def table(self, alpha: float) -> dict[str, dict[Name, float]]:
        """The table of coefficients, by column and name."""
        params, errors, t = self.solution.coefficients, self.standard_errors, self.tvalues
        columns = {"params": params, "bse": errors, "tvalues": t, "pvalues": t_pvalue(t, self.df_tests)}
        columns |= zip(("ci_lower", "ci_upper"), self.bounds(alpha), strict=True)
        return {name: self.by_name(values) for name, values in columns.items()}

    @property
    def first(self) -> int:
        """Where the coefficients start in the arrays."""
        return 0 if self.solution.method.intercept else 1

    @property
    def names(self) -> list[Name]:
        return list(self.solution.labels[self.first :])

    def by_name(self, values: np.ndarray) -> dict[Name, float]:
        """NaN for a coefficient that is not estimated."""
        solution, first = self.solution, self.first
        if solution.rank + first < len(values) and not self.penalty.selects:
            values = np.where(solution.kept, values, np.nan)
        return dict(zip(solution.labels[first:], values.tolist()[first:], strict=True))

    @cached_property
    def labels(self) -> Labels:
        """For each fitted column of the state, its coefficient's name."""
        return dict(zip(self.solution.state.names, self.solution.labels[1:], strict=True))

    @property
    def aliased(self) -> list[Name]:
        if self.solution.lacks_rows or self.penalty.selects:
            return []
        return list(compress(self.solution.labels[1:], ~self.solution.kept[1:]))

    @property
    def filled(self) -> list[Name]:
        filled = self.schema.ledger.filled if self.schema.design.open else ()
        return [label for name, label in self.labels.items() if name in filled]

    @cached_property
    def is_whole(self) -> bool:
        """Whether it fits just the columns that its design would."""
        return self.labels == self.schema.design.fitted(tuple(self.known))

    @cached_property
    def formula(self) -> dict[Name, Term]:
        """The terms by name, if it is the whole of a formula."""
        text = self.schema.spec.terms
        terms = Formula(text, sided=False).right.terms if text is not None and self.is_whole else ()
        return {term_label(term): term for term in terms}

    @cached_property
    def terms(self) -> dict[Name, Labels]:
        """The columns of each term, in order. Without a formula each column is a term."""
        owners, terms = self.schema.design.terms_of(self.known), dict[Name, Labels]()
        for name, label in self.labels.items():
            terms.setdefault(owners.get(name, label), {})[name] = label
        return terms | {term: {} for term in self.formula if term not in terms}

    def columns(self, names: Names, others: Collection[Name] = ()) -> Labels:
        """The columns of some coefficients or terms. `others` are names that stand for themselves."""
        choices = {name: {name: name} for name in others} | self.terms
        choices |= {label: {name: label} for name, label in self.labels.items()}
        chosen: Labels = {}
        for name in listed(names):
            if name not in choices:
                raise unknown_name(name, choices)
            if chosen.keys() & choices[name]:
                raise StreamolsError(f"{name!r} is named twice")
            chosen |= choices[name]
        return chosen

    @cached_property
    def unpenalised(self) -> Solution:
        solution, method = self.solution, self.solution.method._replace(l2=0.0)
        return Solution(solution.state, method, self.labels) if self.is_penalised else solution

    @cached_property
    def ridge_bias(self) -> Uncertainty:
        """The bias of a ridge fit, as a variance: σ²·A⁻¹(A − X'WX)A⁻¹, where A is X'WX with the penalty."""
        solution = self.solution
        penalty = np.diag(solution.kept * 1.0) - solution.whiten(solution.state)
        return Uncertainty(solution.sigma2 * penalty, solution.df_resid)

    @cached_property
    def with_intercept(self) -> Solution:
        """The least squares fit with an intercept, whether or not this one has it."""
        plain = self.unpenalised
        method = plain.method._replace(intercept=True, strict=False)
        return plain if plain.method.intercept else Solution(plain.state, method, self.labels)

    @property
    def has_constant(self) -> bool:
        """Whether there is an intercept, or columns that add up to one, as all the levels of a category do."""
        method, rank = self.solution.method, self.unpenalised.rank
        return method.intercept or bool(not method.absorbed and rank and self.with_intercept.rank == rank)

    @cached_property
    def with_moments(self) -> Solution:
        """The solution, with fourth moments from a second pass if it lacks them and can have them."""
        solution, state = self.solution, self.solution.state
        is_fit = len(state.names) <= MOST_WITH_FOURTH_MOMENTS and state.weight and not self.absorbed
        if has_part(solution, FourthMoments) or not (self.rows.can_be_read_again and is_fit):
            return solution
        moments = self.rows.add_up(solution, ResidualMoments(solution), "fourth moments")
        solution = copy.copy(solution)
        solution.state = Anchored(state.names, state.matrix, solution.loadings, (moments,))
        return solution

    @cached_property
    def _with_intercept(self) -> Regression:
        return replace(self, solution=self.with_intercept)

    @property
    def centred(self) -> Regression:
        """The same least squares fit, with an intercept in place of columns that add up to one."""
        return self._with_intercept if self.first and self.has_constant and not self.is_penalised else self

    def require(
        self,
        what: str,
        allowing: Allowance = ~Allowance.NONE,
        penalty: bool = False,
        instruments: bool = False,
    ) -> None:
        """Refuse something that holds only for plain least squares, but for what it allows."""
        if self.is_penalised and not penalty:
            settings = self.penalty.l1, self.solution.method.l2, self.penalty.nonnegative
            cause = " and ".join(compress(["l1 > 0", "l2 > 0", "nonnegative"], settings))
            raise StreamolsError(
                f"{what} is not valid with {cause}, which biases the fit; refit without that"
            )
        if self.instruments and not instruments:
            raise StreamolsError(f"{what} is not available for two-stage least squares")
        if excess := self.covariance.allows & ~allowing:
            cause = str(list(excess)[-1].name).lower()
            raise StreamolsError(
                f"{what} is not valid under {cause}, which cov_type {self.covariance.name!r} allows"
            )

    def require_rows(self, what: str) -> None:
        if self.solution.lacks_rows:
            raise StreamolsError(f"{what} needs a fit, and there are fewer rows than min_periods")
