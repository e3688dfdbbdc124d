"""`regress`: both passes over a source in one call, for every fit that a formula names."""

from collections.abc import Sequence
from dataclasses import asdict

from ..errors import StreamolsError
from ..formulas.plan import Plan
from ..inference.plans import planned
from ..inference.result import Result
from ..inputs.values import Data, Name
from ..models.model import Model
from ..models.ols import OLS
from ..models.regressor import reading_again
from ..second_pass.attaching import ONE_PASS, Errors, can_be_read_again
from ..sources.opening import read_options_of, settled
from ..spec import DEFAULT_MAX_FEATURES
from .one_call import learned_from
from .preparation import Request


def regress(
    source: Data,
    formula: str,
    *,
    cov_type: str | None = None,
    cluster: str | Sequence[str] | None = None,
    lags: int | None = None,
    time: str | None = None,
    weights: str | None = None,
    weighting: str = "precision",
    missing: str = "raise",
    max_features: int = DEFAULT_MAX_FEATURES,
    where: str | None = None,
    **read_options: Data,
) -> Data:
    """The `Result` of a formula on a source; with several targets, a dict of them by target.

    Parameters
    ----------
    source
        Whatever `fit` takes. For any errors but the classical ones it is read twice, so it cannot be a stream.
    formula
        Such as "y ~ x + C(city)"; "y ~ x | firm + year" with fixed effects; "y ~ x | firm | d ~ z" where z is an
        instrument for d; or "a + b ~ x" with several targets.
    cov_type
        "nonrobust", "HC0" to "HC3", "cluster", "HAC" (Newey-West) or "DK" (Driscoll-Kraay). `cluster` and `lags`
        imply theirs.
    cluster
        The column of clusters, or a list of them for several ways. "a^b" is the pair.
    lags, time
        For "HAC" and "DK": the longest lag, and the column that puts the rows in order of time.

    The other arguments are those of `OLS` and `fit`.

    Examples
    --------
    >>> rows = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 5, 4]}
    >>> round(regress(rows, "y ~ x", cov_type="HC3").bse["x"], 4)
    0.4153
    """
    errors, plan, source = Errors.of(cov_type, cluster, lags, time), Plan(formula), settled(source)
    options = read_options_of("regress", where, read_options)
    is_rereadable = can_be_read_again(source, options)
    if errors.cov_type != "nonrobust" and not is_rereadable:
        raise StreamolsError(ONE_PASS)
    blank = OLS(missing=missing, weighting=weighting, max_features=max_features)

    def results(plan: Plan) -> dict[Name, Result]:
        request = Request(formula=plan.learned, weights=weights, required=errors.columns)
        model = learned_from(source, request, options, blank, with_rows=False)
        if not is_rereadable:
            refuse_gaps_in_targets(model, plan)
        elif _has_gaps_in_a_target(model, plan):
            return {name: result for text in plan.singly for name, result in results(Plan(text)).items()}
        base = reading_again(model, errors, source, **asdict(options)) if is_rereadable else model.result()
        return planned(base, plan, errors.cov_type)

    found = results(plan)
    return found if plan.carried else found[plan.targets[0]]


def _has_gaps_in_a_target(model: Model, plan: Plan) -> bool:
    """If so, each target must be fitted alone, or it would lose the rows that another lacks."""
    return bool(plan.carried) and not model.dropped.keys().isdisjoint([*plan.target_columns, plan.targets[0]])


def refuse_gaps_in_targets(model: Model, plan: Plan) -> None:
    if _has_gaps_in_a_target(model, plan):
        raise StreamolsError("the targets lack values, so each has rows of its own; fit a target at a time")
