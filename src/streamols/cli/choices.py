"""Which fit of a model the options ask for, and what the model must be and hold to give it."""

from argparse import Namespace

from ..errors import StreamolsError
from ..fitting.regressors import Regression, keys_of, regressor_of
from ..inference.result import Result
from ..inference.summary import some
from ..inputs.times import TIME
from ..models.grouped import Grouped
from ..models.model import load
from .pictures import check_plot


def load_regression(path: str) -> Regression:
    if not isinstance(model := load(path), Regression):
        raise StreamolsError(f"{path} holds {type(model).__name__}, not a regression")
    return model


def alpha(arguments: Namespace) -> float:
    return float(arguments.alpha or 0.05)


def joins_groups(arguments: Namespace) -> bool:
    return bool(
        arguments.pooled or arguments.cluster or arguments.fixed_effects or arguments.cov == "cluster"
    )


def chosen_result(model: Regression, arguments: Namespace) -> Result | None:
    """None where each group has its own."""
    cov_type = "cluster" if arguments.cluster else arguments.cov or "nonrobust"
    if not isinstance(model, Grouped):
        return model.result(cov_type)
    if arguments.fixed_effects:
        return model.within(cov_type, cluster=arguments.cluster, effects=arguments.fixed_effects)
    return model.pooled(cov_type, cluster=arguments.cluster) if joins_groups(arguments) else None


def check_cov(model: Regression, cov: str | None) -> None:
    if cov in ("HC0", "HC1") and not getattr(regressor_of(model), "fourth_moments", False):
        raise StreamolsError(f"--cov {cov} needs a model that was fitted with it, or with --fourth-moments")


def check_report(model: Regression, arguments: Namespace) -> None:
    """Refuse, before any long work, a report that this model cannot give."""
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
        if keys_of(model) and not joins_groups(arguments):
            raise StreamolsError("--plot draws one regression; add --pooled or --fixed-effects")
        check_plot(arguments.plot)
    if joins_groups(arguments):
        chosen_result(model.clone(), arguments)  # the model's own refusals


def missing_cells(model: Regression) -> str:
    """The causes of dropped rows. A time is never missing there, since that is an error."""
    cells, late = model.dropped, model.dropped.get(TIME, 0) * model.timed
    missing = some(f"{name}: {count:,}" for name, count in cells.items() if name != TIME or not late)
    return "; ".join(
        [f"missing {missing}"] * bool(missing) + [f"{late:,} too late, or far ahead in time"] * bool(late)
    )


def check_has_rows(model: Regression) -> None:
    if not model.nobs:
        cells = missing_cells(model)
        raise StreamolsError(
            "there are no rows to fit"
            + f": all have missing cells ({cells.removeprefix('missing ')})" * bool(cells)
        )
