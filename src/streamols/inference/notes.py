"""What a reader of a fit should know of the data and of the method."""

import math
from collections.abc import Iterator

from .overidentification import is_overidentified, sargan
from .regression import Regression
from .summary import count, f_line, some
from .two_stage import first_stage_tests, wu_hausman

WEAK = 10.0  # Staiger and Stock's rule of thumb for a first-stage F


def _on_instruments(regression: Regression) -> Iterator[str]:
    if not (made_from := regression.instruments):
        return
    yield f"Instrumented: {some(made_from.endogenous.values())}, by {some(made_from.excluded.values())}."
    # Instruments can be strong for each of several features, and yet unable to tell them apart.
    is_conditional = len(made_from.endogenous) > 1
    for name, test in first_stage_tests(regression, is_conditional).items():
        warning = f" Under {WEAK:g}: the instruments are weak, and the fit unreliable." * (test.fvalue < WEAK)
        yield f"First-stage F of {name}{', given the others' * is_conditional}: {f_line(test)}.{warning}"
    yield f"Wu-Hausman F: {f_line(wu_hausman(regression))}."
    if is_overidentified(regression):
        statistic, pvalue, df = sargan(regression)
        yield f"Over-identification χ²: {statistic:.4g} on {df} degrees of freedom, p-value: {pvalue:.3g}."


def _on_the_effects(regression: Regression) -> Iterator[str]:
    if not (absorbed := regression.absorbed):
        return
    sizes = some(f"{name} ({size:,})" for name, size in zip(absorbed.effects, absorbed.sizes, strict=True))
    yield f"Fixed effects absorbed: {sizes}."
    redundancy = absorbed.redundancy
    if redundancy.count >= len(absorbed.levels):
        yield f"They are nested, or fall into parts that no row joins, so {redundancy.count:,} levels are redundant."
    if not redundancy.is_complete:
        yield "More may be. If so, the degrees of freedom are too few, and sigma2 and the classical errors too large."
    if absorbed.singletons:
        yield f"Singletons left out, each the only row of its effect: {absorbed.singletons:,}."


def _on_the_rows(regression: Regression) -> Iterator[str]:
    ledger = regression.schema.ledger
    if ledger.n_missing:
        cells = some(f"{name}: {missing:,}" for name, missing in ledger.missing.items())
        yield f"Rows dropped for missing values: {ledger.n_missing:,}" + f" ({cells})" * bool(cells) + "."
    if ledger.n_late:
        yield f"Rows dropped as too late for the window: {ledger.n_late:,}."
    if ledger.n_stray:
        yield f"Rows set aside for a stray time, far ahead of their neighbours': {ledger.n_stray:,}."
    if regression.filled:
        yield f"Absent from some rows, and taken as 0 there: {some(regression.filled)}."


def _on_the_fit(regression: Regression) -> Iterator[str]:
    solution, method = regression.solution, regression.solution.method
    if solution.lacks_rows:
        yield (
            f"There are fewer rows than min_periods = {count(method.min_periods)}, so nothing is estimated yet, "
            "and the prediction is the target's mean."
        )
        return
    if solution.nobs and (constant := [term for term, columns in regression.terms.items() if not columns]):
        yield f"No coefficient, since every row has the same level: {some(constant)}."
    if solution.nobs and regression.aliased:
        earlier = "the effects and " * bool(regression.absorbed) + "the features before it"
        yield f"Aliased (constant, or explained by {earlier}): {some(regression.aliased)}."
    if not solution.df_resid > 0:
        yield "There are too few rows to estimate the error variance."
    elif solution.rss <= 1e-28 * solution.tss and solution.tss > 0:
        yield "The residuals are under 1e-14 of the fit, too small to measure: the fit is perfect."
    elif regression.uncertainty.df and not regression.penalty.selects:
        errors, aliased = regression.by_name(regression.standard_errors), set(regression.aliased)
        if lacking := [name for name, error in errors.items() if math.isnan(error) and name not in aliased]:
            yield (
                f"No standard error for {some(lacking)}: every score that bears on it is 0, or they cancel, as when "
                "a cluster or a row has a coefficient to itself."
            )


def _on_the_penalty(regression: Regression) -> Iterator[str]:
    method, penalty = regression.solution.method, regression.penalty
    sizes = [f"{name} = {size:g}" for name, size in (("l1", penalty.l1), ("l2", method.l2)) if size]
    setting = " and ".join(sizes) + " in standardised units" * bool(penalty.standardize and sizes)
    if penalty.selects:
        setting = " and ".join(filter(None, [setting, "no negative slope" * penalty.nonnegative]))
        slopes = regression.solution.coefficients[1:]
        yield (
            f"With {setting}, {int((slopes == 0).sum()):,} of {len(slopes):,} slopes are 0. The data chose which, so "
            "no standard error, p-value or interval is valid, here or in a refit of the others to the same rows."
        )
    elif method.l2:
        goal = "the prior" if method.prior.keys() & set(regression.names) else "0"
        yield (
            f"With {setting} the estimates are biased towards {goal}. The standard errors show their spread but "
            "not that bias, so there are no p-values or intervals, and sigma2 errs high."
        )


def notes_on(regression: Regression) -> list[str]:
    return [
        *_on_instruments(regression),
        *regression.uncertainty.notes,
        *regression.schema.design.notes(regression.known),
        *_on_the_effects(regression),
        *_on_the_rows(regression),
        *_on_the_fit(regression),
        *_on_the_penalty(regression),
    ]
