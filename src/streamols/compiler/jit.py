"""The compile policy: vector width, options and the disk cache."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

import numba
import numpy as np
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from .cache import KernelCache

_NAMED_FEATURES = vars(numba.config)["CPU_FEATURES"]  # empty, and not None, for a generic CPU
_FEATURES = (get_host_cpu_features() if _NAMED_FEATURES is None else _NAMED_FEATURES).split(",")
LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2

# A kernel's annotations are its one compiled signature.
Floats = Annotated[np.ndarray, types.float64[::1]]
Floats2D = Annotated[np.ndarray, types.float64[:, ::1]]
Floats3D = Annotated[np.ndarray, types.float64[:, :, ::1]]
Floats4D = Annotated[np.ndarray, types.float64[:, :, :, ::1]]
Ints = Annotated[np.ndarray, types.int64[::1]]
Ints2D = Annotated[np.ndarray, types.int64[:, ::1]]
ReadOnlyInts = Annotated[np.ndarray, types.Array(types.int64, 1, "C", readonly=True)]
Int32s = Annotated[np.ndarray, types.int32[::1]]
Int32s2D = Annotated[np.ndarray, types.int32[:, ::1]]
Int8s = Annotated[np.ndarray, types.int8[::1]]
Bytes = Annotated[bytes, types.Bytes(types.uint8, 1, "C", readonly=True)]
ByteArray = Annotated[bytearray, types.ByteArray(types.uint8, 1, "C")]
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

# Numba's cache does not see an edit to a callee in another file, so cache files are named for all sources.
_FILES = [
    path for room in ("compiler", "kernels") for path in (Path(__file__).parents[1] / room).glob("*.py")
]
_SOURCES = b"".join(path.read_bytes() for path in sorted(_FILES))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12] + f"x{LANES}"
del _SOURCES

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit the lock for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

Function = TypeVar("Function", bound=Callable[..., Any])


def helper(function: Function) -> Function:
    """Mark a function that kernels call. It is compiled into them, once for each set of argument types.

    It cannot allocate, and so counts no references: each count is an atomic operation of some nanoseconds.
    """
    return cast(Function, register_jitable(error_model="numpy", fastmath=False, _nrt=False)(function))


def inlined(function: Function) -> Function:
    """A helper on the way of every row, that has few callers and costs less than passing its arguments."""
    options = {"error_model": "numpy", "fastmath": False, "_nrt": False, "forceinline": True}
    return cast(Function, register_jitable(**options)(function))


class Kernel:
    """A function that Python calls, compiled or read from the cache on first use."""

    def __init__(self, function: Callable[..., Any], brief: bool = False) -> None:
        function.__qualname__ += f"_{_VERSION}"
        hints = get_type_hints(function, include_extras=True)
        del hints["return"]
        self._signature = tuple(_SCALARS.get(hint) or get_args(hint)[1] for hint in hints.values())
        self._function, self._brief = function, brief

    @cached_property
    def _dispatcher(self) -> Any:
        options: dict[str, Any] = {
            "nogil": not self._brief,
            "_nrt": not self._brief,
            "error_model": "numpy",
            "no_cfunc_wrapper": True,
        }
        return numba.njit(**options)(self._function)

    @cached_property
    def compiled(self) -> Any:
        with global_compiler_lock:
            dispatcher = self._dispatcher
            if not dispatcher.signatures:
                with suppress(RuntimeError):  # no folder is writable: compile in each process
                    dispatcher._cache = KernelCache(self._function)
                dispatcher.compile(self._signature)
                dispatcher.disable_compile()
            return dispatcher

    def bound(self, *first: Any) -> Callable[..., Any]:
        """The kernel with all but its last one or two arguments given, and no check of types: for calls made
        once a row. It is a plain function, since river's count of memory would follow a partial into numba."""
        call = partial(self.compiled.get_overload(self._signature), *first)
        return (lambda a: call(a)) if len(first) + 1 == len(self._signature) else lambda a, b: call(a, b)

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function)


def row_kernel(function: Callable[..., Any]) -> Kernel:
    """A kernel too brief to give up the GIL: getting it back from a busy thread takes 5 ms.

    Like a helper it cannot allocate, which halves the cost of a call.
    """
    return Kernel(function, brief=True)
