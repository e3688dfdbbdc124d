"""Compiling every kernel now, so that none is compiled in the middle of a stream."""

import importlib
import pkgutil
import sys
import time

from . import kernels
from .compiler.jit import Kernel

# Each is imported at some feature's first use, and takes a good part of a second.
_LATE_IMPORTS = ("streamols.models.grouped", "streamols.inference.student", "scipy.special", "polars")


def all_kernels() -> dict[Kernel, str]:
    modules = (f"{kernels.__name__}.{found.name}" for found in pkgutil.iter_modules(kernels.__path__))
    members = (member for module in modules for member in vars(importlib.import_module(module)).items())
    return {value: name for name, value in members if isinstance(value, Kernel)}


def warm_up(progress: bool = True) -> None:
    """Compile every kernel, or load it from the cache, and import all that a first call would.

    Call it when an image is built, to fill the cache, and when a service starts. Progress goes to standard error.
    """
    named, start = all_kernels(), time.monotonic()
    for number, (kernel, name) in enumerate(named.items(), 1):
        if not kernel.compiled.stats.cache_hits and progress:
            print(f"streamols: compiled {name} ({number} of {len(named)})", file=sys.stderr, flush=True)
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
    if progress:
        print(
            f"streamols: {len(named)} kernels are ready, after {time.monotonic() - start:.1f} s",
            file=sys.stderr,
        )
