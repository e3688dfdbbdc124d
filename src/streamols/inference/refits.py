"""Other models of the same rows, with no second pass."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.solve import Method, Solution
from ..core.state import State
from ..data.formulas.coding import recoded
from ..data.formulas.formula import STAGE, Formula, term_spelling
from ..data.values import Cell, Name, Saved
from ..errors import StreamolsError
from ..store.schema import Schema
from ..store.spec import checked_penalty, switch
from .lasso import PenalisedSolution
from .regression import Labels, Names, Regression, listed

_CHECKS: Saved = dict.fromkeys(["l1", "l2"], checked_penalty)
_CHECKS |= dict.fromkeys(["fit_intercept", "nonnegative", "standardize"], switch)


def respecified(schema: Schema, **settings: object) -> Schema:
    """The schema with other settings. The prior is dropped, since it may name lost features; the method keeps it."""
    return Schema(replace(schema.spec, prior=None, **settings), schema.layout, schema.ledger)  # type: ignore[arg-type]


def with_terms(
    regression: Regression, terms: Iterable[Name], intercept: bool, state: State, *later: Iterable[Name]
) -> tuple[Schema, State]:
    """The schema of some of a formula's terms, and the state of the columns that a model of those would hold.

    Each list of `later` terms is coded after `terms`, as endogenous terms and instruments are after the controls.
    """
    stages = ([term_spelling(regression.formula[term]) for term in stage] for stage in (terms, *later))
    text = STAGE.join(" + ".join(stage) or "1" for stage in stages)
    if effects := Formula(regression.schema.spec.terms or "1", sided=False).effects_text:
        text, intercept = f"{text} {effects}", True
    schema = respecified(regression.schema, terms=text, fit_intercept=intercept)
    first, *others = Formula(text, sided=False).right.stages
    sums = recoded(state.names, first, intercept, *others)
    if all(parts == [name] for name, parts in sums.items()):
        return schema, state.select(tuple(sums))
    mixing = np.zeros((len(sums) + 1, state.size))
    mixing[-1, -1] = 1.0
    for row, parts in enumerate(sums.values()):
        mixing[row, state.positions(parts)] = 1.0
    return schema, state.combined(tuple(sums), ExactMatrix.of(mixing))


def method_for(regression: Regression, labels: Labels) -> Method:
    """The regression's method, for other columns."""
    method, absorbed = regression.solution.method, regression.absorbed
    return absorbed.method(method, labels) if absorbed else method


def _new_target(regression: Regression, target: Name) -> Labels:
    """The column that becomes the target, if another does."""
    if target is None or (target == regression.schema.target and target not in regression.labels.values()):
        return {}
    if len(column := regression.columns([target])) != 1:
        raise StreamolsError(f"the target must be one column, but {target!r} has {len(column)}")
    return column


def refit(
    regression: Regression,
    features: Names = None,
    target: Name = None,
    cov_type: Cell = None,
    **settings: Cell,
) -> Regression:
    """`Result.refit`. `settings` are `fit_intercept`, `l2` and the fields of a `Penalty`; None leaves one as it was."""
    regression.require("refit", penalty=True)
    given = {name: _CHECKS[name](name, value) for name, value in settings.items() if value is not None}
    old, schema, known = regression.solution, regression.schema, regression.known
    intercept = given.pop("fit_intercept", old.method.intercept)
    if intercept and regression.absorbed:
        raise StreamolsError("the absorbed effects hold the intercept already")
    state, promoted = old.state if schema.design.direct else old.learned, _new_target(regression, target)
    if features is None:
        chosen = {name: label for name, label in regression.labels.items() if name not in promoted}
        terms = [term for term, columns in regression.terms.items() if not promoted or columns != promoted]
    else:
        terms = listed(features)
        chosen = regression.columns(terms, [schema.target])
    demoted = chosen.keys() - regression.labels.keys()  # the old target, as a feature
    for name in chosen.keys() & promoted if promoted else demoted:
        raise StreamolsError(f"{chosen[name]!r} cannot be both the target and a feature")
    if promoted:
        names = tuple(name for name in state.names if name not in promoted)
        places = [*state.positions(names), *[state.size - 1] * len(demoted), *state.positions(promoted)]
        state = state.select((*names, *demoted), places)
    formula = regression.formula
    if formula and all(term in formula and regression.terms[term].keys() <= chosen.keys() for term in terms):
        # Which levels are baselines depends on the other terms, and on the intercept.
        constant = schema.method.intercept if regression.absorbed else intercept
        schema, state = with_terms(regression, terms, constant, state)
        known, chosen = frozenset(state.names), dict(schema.design.fitted(state.names))
    elif schema.design.direct:
        declared = None if schema.design.open else list(chosen)
        schema = respecified(schema, features=declared, fit_intercept=intercept, target=None)
        schema.spec.admit(chosen)
        known = frozenset(state.names)
    method = method_for(regression, chosen)._replace(intercept=intercept, l2=given.pop("l2", old.method.l2))
    for label in promoted.values():
        method = method._replace(target=label, prior={})  # the prior was about another target's slopes
    if method.target != schema.target:
        schema = respecified(schema, target=method.target)
    penalty = regression.penalty._replace(**given)
    if penalty.selects or (penalty.standardize and method.l2):
        regression.require_rows("this penalty")
        solution: Solution = PenalisedSolution(state, method, chosen, *penalty)
    else:
        solution = Solution(state, method, chosen)
    covariance = regression.covariance
    covariance = covariance if cov_type is None else covariance.of_type(cov_type, solution)
    return Regression(solution, schema, covariance, known, penalty=penalty, rows=regression.rows)
