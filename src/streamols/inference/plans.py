"""The fits that a formula with instruments or several targets names, from the one fit that holds all its columns."""

from dataclasses import replace

from ..formulas.plan import Plan
from ..inputs.values import Name
from ..residuals.rereadable import rows_of
from .covariance import covariance_for
from .notes import notes_on
from .refits import refit, respecified
from .regression import Regression
from .result import Result, regression_in
from .two_stage import two_stage


def _fits(whole: Regression, plan: Plan, cov_type: str) -> dict[Name, Regression]:
    found = {}
    for target, column in zip(plan.targets, [None, *plan.carried], strict=True):
        fit = refit(whole, plan.terms, column, cov_type=cov_type)
        fit = replace(fit, schema=respecified(fit.schema, target=target))
        found[target] = two_stage(fit, plan.endogenous, plan.instruments) if plan.endogenous else fit
    return found


def planned(base: Result, plan: Plan | None, cov_type: str) -> dict[Name, Result]:
    whole = regression_in(base)
    if plan is None or plan.is_plain:
        if cov_type != base.cov_type:
            base = Result(replace(whole, covariance=covariance_for(whole.solution, cov_type)))
        return {base.target: base}
    if rows := rows_of(whole.solution):
        with rows.gathering():
            for fit in _fits(whole, plan, cov_type).values():
                notes_on(fit)  # so that the tests in the summary need no pass of their own
    return {target: Result(fit) for target, fit in _fits(whole, plan, cov_type).items()}
