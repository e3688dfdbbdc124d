"""The fits that a formula with instruments or several targets names, from the one fit that holds all its columns."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import numpy as np

from ..core.solve import Solution
from ..covariance.sums import Meat
from ..data.formulas.formula import Plan
from ..data.values import Name, Saved
from ..errors import StateError
from ..store.schema import Schema
from ..store.spec import Spec
from .refits import refit
from .regression import Regression
from .result import fits_behind
from .two_stage import two_stage


@lru_cache(maxsize=128)  # each key asks for the same
def _with_target(spec: Spec, target: Name) -> Spec:
    return replace(spec, target=target)


def planned(whole: Regression, plan: Plan | None) -> list[Regression]:
    """A fit for each target. No row is read."""
    if plan is None or plan.is_plain:
        return [whole]
    fits = [first := refit(whole, plan.terms)]
    # The other targets' fits differ from the first in one column of the state, and in its name.
    state, names, schema = whole.solution.learned, first.solution.learned.names, first.schema
    places = state.positions(names)
    for target, place in zip(plan.targets[1:], state.positions(plan.carried), strict=True):
        method = first.solution.method._replace(target=target, prior={})
        solution = Solution(state.select(names, [*places, place]), method, first.labels)
        named = Schema(_with_target(schema.spec, target), schema.layout, schema.ledger)
        fits.append(Regression(solution, named, first.covariance, first.known, rows=first.rows))
    return [two_stage(fit, plan.endogenous, plan.instruments) for fit in fits] if plan.endogenous else fits


def export_meats(fits: Iterable[Regression]) -> list[Saved]:
    """What a second pass gathered for some fits, for JSON. It holds no row and no cluster's name."""
    meats = (fit.meat for fit in chain(*map(fits_behind, fits)))
    return [
        m._asdict() | {"matrix": [v if v == v else None for v in m.matrix.ravel().tolist()]} for m in meats
    ]


def restore_meats(fits: Iterable[Regression], meats: list[Saved]) -> None:
    """Give the same fits what `export_meats` gave, so that they need no pass."""
    try:
        for fit, saved in zip(chain(*map(fits_behind, fits)), meats, strict=True):
            matrix = np.array(saved["matrix"], float).reshape(fit.solution.root.shape)
            fit.meat = Meat(**saved)._replace(matrix=matrix)
    except (KeyError, TypeError, ValueError) as error:
        raise StateError("the saved standard errors are not those of this fit") from error
