"""Exact, fast, mergeable least squares for streams and shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import DataError, MergeError, StateError, StreamolsError

if TYPE_CHECKING:
    from .inference.result import Result
    from .models.moments import Moments
    from .models.ols import OLS
    from .models.stored import from_bytes, load
    from .sources.fit import fit
    from .threads import set_threads

# Imported on first use, so that `streamols --help` does not wait for numba.
_HOMES = {
    "Moments": "models.moments",
    "OLS": "models.ols",
    "Result": "inference.result",
    "fit": "sources.fit",
    "from_bytes": "models.stored",
    "load": "models.stored",
    "set_threads": "threads",
}
__all__ = [
    "OLS",
    "DataError",
    "MergeError",
    "Moments",
    "Result",
    "StateError",
    "StreamolsError",
    "fit",
    "from_bytes",
    "load",
    "set_threads",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamols' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
