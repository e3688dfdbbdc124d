"""Standard output: a model's fit as a table or as JSON, and its picture."""

import json
from argparse import Namespace
from typing import Any

from .. import coverage
from ..errors import StreamolsError
from ..inference.summary import some
from ..sources.batch import log
from ..sources.plan import regressor_of
from . import messages


def check_regression(model: Any) -> None:
    if not hasattr(regressor_of(model), "result"):
        raise StreamolsError(f"the state holds {type(model).__name__}, not a regression")


def check_report(model: Any, arguments: Namespace) -> None:
    """Refuse, before any long work, a report that this model cannot give."""
    check_regression(model)


def cov_option(arguments: Namespace) -> dict[str, str]:
    return {"cov_type": arguments.cov} if arguments.cov not in (None, "nonrobust") else {}


def result_of(model: Any, arguments: Namespace) -> Any:
    return model.result(**cov_option(arguments))


def report(model: Any, arguments: Namespace) -> None:
    _print(result_of(model, arguments), arguments)


def _print(result: Any, arguments: Namespace) -> None:
    messages.clear_progress()
    print(json.dumps(result.to_dict(), allow_nan=False) if arguments.json else result.summary(), flush=True)


def final_report(model: Any, arguments: Namespace) -> None:
    if count := coverage.malformed(model.notes):
        log.warning(f"malformed messages skipped in all: {count:,}")
    result = result_of(model, arguments)
    dropped = some(f"{name}: {count:,}" for name, count in result.dropped.items())
    if not result.nobs:
        raise StreamolsError(
            "there are no rows to fit" + f": all have missing cells ({dropped})" * bool(dropped)
        )
    if result.n_dropped and arguments.json:
        log.warning(f"rows dropped for missing values: {result.n_dropped:,} ({dropped})")
    _print(result, arguments)
