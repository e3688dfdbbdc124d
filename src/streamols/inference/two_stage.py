"""Two-stage least squares, as an ordinary fit to combinations of the state's columns.

With x̂ the features' projections on the instruments and e the structural residual, the least squares fit of
x̂·β + e on x̂ has the coefficients β and the residual e. So its covariances are those of two stages.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import numpy as np

from ..core.algebra import ExactMatrix
from ..core.solve import Solution
from ..data.formulas.formula import refuse_endogenous_controls
from ..data.values import Name
from ..errors import StreamolsError
from .distributions import ChiSquareTest, FTest
from .hypotheses import joint_test
from .refits import method_for, refit, respecified, with_terms
from .regression import Instruments, Labels, Names, Regression, listed

_ONES, _TARGET = 0, -1


def _columns(source: Regression, names: Iterable[Name] = (), *places: int) -> ExactMatrix:
    """Some of the source's columns, by name and then by place, as combinations of them all."""
    state = source.solution.state
    return ExactMatrix.of(np.eye(state.size)[[*state.positions(names), *places]])


def _solve(source: Regression, labels: Labels, *columns: ExactMatrix) -> Solution:
    """The fit of the last of these combinations of the source's columns on the others."""
    state = source.solution.state.combined(tuple(labels), ExactMatrix.stacked(*columns))
    return Solution(state, method_for(source, labels), labels)


def _structural_residual(source: Regression, second: Solution, target: ExactMatrix) -> ExactMatrix:
    """What is left of the target when the second stage's coefficients are put on the features themselves."""
    actual = ExactMatrix.stacked(_columns(source, (), _ONES), _columns(source, second.state.names), target)
    return second.residual_map[-1:] @ actual


def _coded_in_stages(source: Regression, endogenous: list[Name], instruments: list[Name]) -> Regression:
    """The same fit, in which the controls' columns are those that they would have alone.

    Coded all together, an instrument such as C(j) could take over the constant that 0 + C(g):C(h) should hold.
    """
    controls = [term for term in source.formula if term not in endogenous + instruments]
    stages = ([source.formula[term] for term in stage] for stage in (controls, endogenous, instruments))
    refuse_endogenous_controls(*stages)
    intercept, learned = source.schema.method.intercept, source.solution.learned
    schema, state = with_terms(source, controls, intercept, learned, endogenous, instruments)
    labels = dict(schema.design.fitted(state.names))
    solution = Solution(state, method_for(source, labels), labels)
    return replace(source, solution=solution, schema=schema, known=frozenset(state.names))


def two_stage(source: Regression, endogenous: Names, instruments: Names) -> Regression:
    source.require("two-stage least squares")
    source.require_rows("two-stage least squares")
    if source.covariance.name == "CR3":
        raise StreamolsError("CR3 is not available for two-stage least squares; use `cov_type='cluster'`")
    endogenous, instruments = listed(endogenous), listed(instruments)
    named = endogenous + instruments
    are_terms = bool(source.formula) and len(source.formula.keys() & named) == len(named)
    source = _coded_in_stages(source, endogenous, instruments) if are_terms else source
    inside, outside = source.columns(endogenous), source.columns(instruments)
    for name in inside.keys() & outside.keys():
        raise StreamolsError(f"{inside[name]!r} cannot be its own instrument")
    state, method = source.solution.state.plain, source.solution.method
    labels = {name: label for name, label in source.labels.items() if name not in outside}
    order = {name: label for name, label in labels.items() if name not in inside} | outside | inside
    first, given = Solution(state, method, order), 1 + len(order) - len(inside)
    in_order = ExactMatrix.stacked(_columns(source, (), _ONES), _columns(source, order, _TARGET))
    orthogonal = first.residual_map[:given] @ in_order
    unexplained = _columns(source, inside) - first.loadings[given:-1, :given] @ orthogonal
    features, target = _columns(source, labels), _columns(source, (), _TARGET)
    unexplained = (features @ _columns(source, inside).T) @ unexplained  # a row for each feature
    projected = features - unexplained
    second = _solve(source, labels, projected, target)
    if not (inside and outside) or second.rank < Solution(state, method, labels).rank:
        if 0 < len(inside) <= len(outside):
            raise StreamolsError("the instruments add too little to the other features to identify the model")
        counts = f"not {len(inside)} and {len(outside)}"
        raise StreamolsError(f"there must be endogenous features, and at least as many instruments, {counts}")
    solution = _solve(source, labels, projected, target + second.residual_map[-1:, 1:-1] @ unexplained)
    # A row to predict for needs no instruments.
    schema, known = source.schema, source.known
    if source.formula:
        later, learned = [endogenous] if are_terms else [], source.solution.learned.plain
        terms = [term for term, columns in source.terms.items() if columns.keys() - outside]
        controls = [term for term in terms if not (are_terms and term in named)]
        narrower, held = with_terms(source, controls, schema.method.intercept, learned, *later)
        if narrower.design.fitted(held.names) == labels:
            schema, known = narrower, frozenset(held.names)
    elif schema.spec.features:
        schema = respecified(schema, features=list(labels))
    made_from = Instruments(source, inside, outside, projected)
    return Regression(solution, schema, source.covariance, known, made_from, rows=source.rows)


def _instruments(regression: Regression) -> Instruments:
    if regression.instruments is None:
        raise StreamolsError("this fit has no instruments; two_stage makes one that has")
    return regression.instruments


def _endogenous_count(regression: Regression) -> int:
    """One that is aliased needs no instrument."""
    return len(set(_instruments(regression).endogenous.values()).difference(regression.aliased))


def _exogenous(regression: Regression) -> Labels:
    """The columns of every first stage."""
    _, endogenous, excluded, _ = _instruments(regression)
    return {name: label for name, label in regression.labels.items() if name not in endogenous} | excluded


def first_stages(regression: Regression) -> dict[Name, Regression]:
    (source, endogenous, _, _), features = _instruments(regression), _exogenous(regression).values()
    return {label: refit(source, features, target=label) for label in endogenous.values()}


def _first_stage(regression: Regression, name: Name, conditional: bool) -> Solution:
    """`conditional` fits what the other endogenous features leave of this one (Sanderson and Windmeijer, 2016)."""
    (source, _, _, projected), exogenous = _instruments(regression), _exogenous(regression)
    target = _columns(source, [name])
    if conditional:
        others = {other: label for other, label in regression.labels.items() if other != name}
        rows = projected[[other != name for other in regression.labels]]
        target = _structural_residual(source, _solve(source, others, rows, target), target)
    return _solve(source, exogenous, _columns(source, exogenous), target)


def _with_projections(regression: Regression) -> Solution:
    """The projections span the same model as their residuals, and show better when one is redundant."""
    source, endogenous, _, projected = _instruments(regression)
    added: Labels = {("projected", name): ("projected", name) for name in endogenous}
    rows = projected[[name in endogenous for name in regression.labels]]
    columns = _columns(source, regression.labels), rows, _columns(source, (), _TARGET)
    return _solve(source, regression.labels | added, *columns)


def _residual_on_instruments(regression: Regression) -> Solution:
    """The fit of the residual on the projections and then the instruments. Its scores are those under the null."""
    source, _, excluded, projected = _instruments(regression)
    residual = _structural_residual(source, regression.solution, _columns(source, (), _TARGET))
    fit = _solve(source, regression.labels | excluded, projected, _columns(source, excluded), residual)
    target = ExactMatrix.of(np.eye(fit.state.size)[-1:])
    fit.score_columns = ExactMatrix.stacked(fit.score_columns[:-1], target)
    return fit


def auxiliary_fits(regression: Regression) -> dict[object, Regression]:
    """The fits that the tests below are read from, so that one pass can serve them all."""
    source, endogenous, _, _ = _instruments(regression)
    if not regression.auxiliary:
        solutions: dict[object, Solution] = {"hausman": _with_projections(regression)}
        for conditional, name in product((False, True)[: len(endogenous)], endogenous):
            solutions[name, conditional] = _first_stage(regression, name, conditional)
        if is_overidentified(regression):
            solutions["sargan"] = _residual_on_instruments(regression)
        regression.auxiliary = {key: replace(source, solution=fit) for key, fit in solutions.items()}
    return regression.auxiliary


def first_stage_tests(regression: Regression, conditional: bool = False) -> dict[Name, FTest]:
    _, endogenous, excluded, _ = _instruments(regression)
    tests, others_count = {}, max(_endogenous_count(regression) - 1, 0) * conditional
    for name, label in endogenous.items():
        test = joint_test(auxiliary_fits(regression)[name, others_count > 0], excluded.values())
        df = test.df_num - others_count
        tests[label] = FTest.of(test.fvalue * test.df_num / max(df, 1), df, test.df_denom)
    return tests


def wu_hausman(regression: Regression) -> FTest:
    wider = auxiliary_fits(regression)["hausman"]
    return joint_test(wider, wider.solution.labels[len(regression.solution.labels) :])


def is_overidentified(regression: Regression) -> bool:
    made_from = regression.instruments
    return made_from is not None and len(made_from.excluded) > _endogenous_count(regression)


def sargan(regression: Regression) -> ChiSquareTest:
    """The score test that the residual has no part along the instruments, beyond the features' projections."""
    if not is_overidentified(regression):
        raise StreamolsError(
            "the test of over-identification needs more instruments than endogenous features"
        )
    fit, wider = regression.solution, auxiliary_fits(regression)["sargan"]
    extra = len(fit.labels) + np.flatnonzero(wider.solution.kept[len(fit.labels) :])
    parts = wider.solution.whitened_target[extra]
    if not len(extra) or not wider.solution.df_resid:
        return ChiSquareTest.of(math.nan, len(extra))
    if not regression.covariance.allows:
        return ChiSquareTest.of(fit.nobs * (parts @ parts) / fit.rss if fit.rss else math.nan, len(extra))
    meat = np.asarray(wider.uncertainty.meat)[np.ix_(extra, extra)]
    is_known = np.isfinite(meat).all() and np.linalg.matrix_rank(meat) == len(extra)
    return ChiSquareTest.of(parts @ np.linalg.solve(meat, parts) if is_known else math.nan, len(extra))
