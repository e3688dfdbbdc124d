"""The results that a formula with instruments or several targets names, from the one fit that holds all its columns."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..errors import StateError
from ..formulas.plan import Plan
from ..inputs.values import Name, Saved
from .refits import refit, respecified
from .regression import Regression, gather
from .result import Result, fits_behind, regression_in
from .score_sums import Meat
from .two_stage import two_stage


def _fit_of(whole: Regression, plan: Plan, target: Name, column: Name) -> Regression:
    fit = refit(whole, plan.terms, column)
    fit = replace(fit, schema=respecified(fit.schema, target=target))
    return two_stage(fit, plan.endogenous, plan.instruments) if plan.endogenous else fit


def planned(
    base: Result | Regression, plan: Plan | None, meats: list[Saved] | None = None
) -> dict[Name, Result]:
    """A result for each target, all from one pass; or with no pass, from what `export_meats` gave."""
    whole = base if isinstance(base, Regression) else regression_in(base)
    fits = {whole.schema.target: whole}
    if plan and not plan.is_plain:
        pairs = zip(plan.targets, [None, *plan.carried], strict=True)
        fits = {target: _fit_of(whole, plan, target, column) for target, column in pairs}
    needy = [each for fit in fits.values() for each in fits_behind(fit)]
    try:
        for fit, saved in zip(needy, meats, strict=True) if meats is not None else ():
            matrix = np.array(saved["matrix"], float).reshape(fit.solution.root.shape)
            fit.meat = Meat(**saved)._replace(matrix=matrix)
    except (KeyError, TypeError, ValueError) as error:
        raise StateError("the saved standard errors are not those of this fit") from error
    gather(needy)
    return {target: Result(fit) for target, fit in fits.items()}


def export_meats(results: Iterable[Result]) -> list[Saved]:
    """What a second pass gathered for some results, for JSON. It holds no row and no cluster's name."""
    meats = (fit.meat for result in results for fit in fits_behind(regression_in(result)))
    return [
        m._asdict() | {"matrix": [v if v == v else None for v in m.matrix.ravel().tolist()]} for m in meats
    ]
