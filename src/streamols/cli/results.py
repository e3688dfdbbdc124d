"""Which fit of a model the options ask for."""

from argparse import Namespace
from typing import Any

from ..sources.regressors import keys_of


def cov_type(arguments: Namespace) -> str:
    return str(arguments.cov or "nonrobust")


def joins_groups(arguments: Namespace) -> bool:
    return bool(
        arguments.pooled or arguments.cluster or arguments.fixed_effects or arguments.cov == "cluster"
    )


def is_by_group(model: Any, arguments: Namespace) -> bool:
    return bool(keys_of(model)) and not joins_groups(arguments)


def chosen_result(model: Any, arguments: Namespace) -> Any:
    if not keys_of(model):
        return model.result(cov_type(arguments))
    options = {"cov_type": "cluster" if arguments.cluster else cov_type(arguments)}
    if arguments.fixed_effects:
        return model.within(**options, cluster=arguments.cluster, effects=arguments.fixed_effects)
    return model.pooled(**options, cluster=arguments.cluster)
