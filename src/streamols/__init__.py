"""Exact, fast, mergeable least squares for streams and shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, MergeError, StateError, StreamolsError

if TYPE_CHECKING:
    from .fitting.api import KafkaTopic, fit, regress
    from .fitting.distributed import fit_groups, fit_paths, predict, read_states
    from .inference.path import Path, cusum_test
    from .inference.result import Result
    from .models.drift import ResidualDrift
    from .models.grouped import Grouped
    from .models.model import from_bytes, load
    from .models.moments import Moments
    from .models.ols import OLS, DecayingOLS, RollingOLS
    from .threads import set_threads
    from .warming import warm_up

# Imported on first use, so that `streamols --help` does not wait for numba.
_HOMES = {
    "DecayingOLS": "models.ols",
    "Grouped": "models.grouped",
    "KafkaTopic": "fitting.api",
    "Moments": "models.moments",
    "OLS": "models.ols",
    "Path": "inference.path",
    "ResidualDrift": "models.drift",
    "Result": "inference.result",
    "RollingOLS": "models.ols",
    "cusum_test": "inference.path",
    "fit": "fitting.api",
    "fit_groups": "fitting.distributed",
    "fit_paths": "fitting.distributed",
    "from_bytes": "models.model",
    "load": "models.model",
    "predict": "fitting.distributed",
    "read_states": "fitting.distributed",
    "regress": "fitting.api",
    "set_threads": "threads",
    "warm_up": "warming",
}
__all__ = [
    "OLS",
    "DataError",
    "DecayingOLS",
    "Grouped",
    "KafkaTopic",
    "MergeError",
    "Moments",
    "Path",
    "ResidualDrift",
    "Result",
    "RollingOLS",
    "StateError",
    "StreamolsError",
    "cusum_test",
    "fit",
    "fit_groups",
    "fit_paths",
    "from_bytes",
    "load",
    "predict",
    "read_states",
    "regress",
    "set_threads",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    if name == "polars":
        return import_module(".polars", __name__)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'streamols' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
