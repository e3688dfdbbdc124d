"""What a model must be, and hold, for the report that is asked of it."""

from argparse import Namespace

from ..errors import StreamolsError
from ..inference.summary import some
from ..models.ols import OLS
from ..sources.regressors import Regression, keys_of, regressor_of
from .pictures import check_plot
from .results import chosen_result, is_by_group, joins_groups


def check_regression(model: object) -> None:
    if not isinstance(model, Regression):
        raise StreamolsError(f"the state holds {type(model).__name__}, not a regression")


def check_cov(model: Regression, cov: str | None) -> None:
    regressor = regressor_of(model)
    if cov in ("HC0", "HC1") and not (isinstance(regressor, OLS) and regressor.fourth_moments):
        raise StreamolsError(f"--cov {cov} needs a model that was fitted with it, or with --fourth-moments")


def check_report(model: Regression, arguments: Namespace) -> None:
    """Refuse, before any long work, a report that this model cannot give."""
    check_regression(model)
    check_cov(model, arguments.cov)
    if arguments.cluster and arguments.cov not in (None, "cluster"):
        raise StreamolsError(f"--cluster and --cov {arguments.cov} ask for different standard errors")
    if arguments.pooled and arguments.fixed_effects:
        raise StreamolsError("--pooled and --fixed-effects ask for different fits")
    if joins_groups(arguments) and not keys_of(model):
        raise StreamolsError("the model has no groups; fit it with --by, --cluster or --fixed-effects")
    if arguments.assumptions and arguments.csv:
        raise StreamolsError("--assumptions cannot be printed as CSV; use --json")
    if arguments.plot:
        if is_by_group(model, arguments):
            raise StreamolsError("--plot draws one regression; add --pooled or --fixed-effects")
        check_plot(arguments.plot)
    if joins_groups(arguments):
        chosen_result(model.clone(), arguments)  # the model's own refusals


def missing_cells(model: Regression) -> str:
    return some(f"{name}: {missing:,}" for name, missing in model.dropped.items())


def check_has_rows(model: Regression) -> None:
    if not model.nobs:
        cells = missing_cells(model)
        raise StreamolsError("there are no rows to fit" + f": all have missing cells ({cells})" * bool(cells))
