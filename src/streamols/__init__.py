"""Exact, fast, mergeable least squares for streams and shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, MergeError, StateError, StreamolsError

if TYPE_CHECKING:
    from .fitting.api import KafkaTopic as KafkaTopic
    from .fitting.api import fit as fit
    from .fitting.api import regress as regress
    from .fitting.distributed import fit_groups as fit_groups
    from .fitting.distributed import fit_paths as fit_paths
    from .fitting.distributed import predict as predict
    from .fitting.distributed import read_states as read_states
    from .inference.path import Path as Path
    from .inference.path import cusum_test as cusum_test
    from .inference.result import Result as Result
    from .models.drift import ResidualDrift as ResidualDrift
    from .models.grouped import Grouped as Grouped
    from .models.model import from_bytes as from_bytes
    from .models.model import load as load
    from .models.moments import Moments as Moments
    from .models.ols import OLS as OLS
    from .models.ols import DecayingOLS as DecayingOLS
    from .models.ols import RollingOLS as RollingOLS
    from .threads import set_threads as set_threads
    from .warming import warm_up as warm_up

# Imported on first use, so that `streamols --help` does not wait for numba.
_EXPORTS = {
    "fitting.api": ["KafkaTopic", "fit", "regress"],
    "fitting.distributed": ["fit_groups", "fit_paths", "predict", "read_states"],
    "inference.path": ["Path", "cusum_test"],
    "inference.result": ["Result"],
    "models.drift": ["ResidualDrift"],
    "models.grouped": ["Grouped"],
    "models.model": ["from_bytes", "load"],
    "models.moments": ["Moments"],
    "models.ols": ["OLS", "DecayingOLS", "RollingOLS"],
    "threads": ["set_threads"],
    "warming": ["warm_up"],
}
__all__ = ["DataError", "MergeError", "StateError", "StreamolsError"]
__all__ += [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    if name == "polars":
        return import_module(".polars", __name__)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    for module in (module for module, names in _EXPORTS.items() if name in names):
        return globals().setdefault(name, getattr(import_module(f".{module}", __name__), name))
    raise AttributeError(f"module 'streamols' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
