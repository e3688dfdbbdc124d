"""The compile policy: the decorators that mark kernels, and the options that they are compiled with."""

import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

import numpy as np
from numba import types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import register_jitable

from . import processor
from .cache import KernelCache, source_digest

LANES = processor.FLOATS_PER_VECTOR[processor.level]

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

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would inherit the lock for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

Function = TypeVar("Function", bound=Callable[..., Any])


class _LevelCodegen(JITCPUCodegen):
    """Makes machine code for the processor's level. Numba's own, which other libraries share, is for its model."""

    def _get_host_cpu_name(self) -> str:
        return processor.level

    def _get_host_cpu_features(self) -> str:
        return ""


class _HelperLibrary(JITCodeLibrary):
    """A helper's code, left as LLVM IR for the kernels that call it to optimise and turn into machine code.

    Numba would also do both for the helper alone, which takes a third of the time to compile.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCodegen(_LevelCodegen):
    _library_class = _HelperLibrary

    def set_env(self, env_name: str, env: object) -> None:
        """There is no machine code to hand the environment to."""


@cache
def _context(codegen: type[_LevelCodegen]) -> Any:
    return cpu_target.target_context.subtarget(_internal_codegen=codegen("streamols"))


class _HelperCompiler(Compiler):
    def __init__(self, typing_context: object, _host_context: object, *job: Any) -> None:
        super().__init__(typing_context, _context(_HelperCodegen), *job)


_HELPER_OPTIONS = {
    "error_model": "numpy",
    "fastmath": False,
    "_nrt": False,
    "pipeline_class": _HelperCompiler,
}


def helper(function: Function) -> Function:
    """Mark a function that kernels call. It is compiled into them, once for each set of argument types.

    It cannot allocate, and so counts no references: each count is an atomic operation of some nanoseconds.
    """
    return cast(Function, register_jitable(**_HELPER_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A helper on the way of every row, that has few callers and costs less than passing its arguments."""
    return cast(Function, register_jitable(**_HELPER_OPTIONS, forceinline=True)(function))


@cache
def _dispatcher_class() -> type:
    target = SimpleNamespace(
        typing_context=cpu_target.typing_context,
        target_context=_context(_LevelCodegen),
        options=cpu_target.options,
    )
    return type("KernelDispatcher", (CPUDispatcher,), {"targetdescr": target})


class Kernel:
    """A function that Python calls, compiled or read from the cache on first use."""

    def __init__(self, function: Callable[..., Any], keeps_gil: bool = False) -> None:
        function.__qualname__ += f"_{source_digest(Path(function.__globals__['__file__']))}"
        self.name, self.cache = function.__name__, KernelCache(function.__qualname__)
        self._function, self._keeps_gil = function, keeps_gil

    @cached_property
    def _signature(self) -> tuple[Any, ...]:
        hints = get_type_hints(self._function, include_extras=True)
        del hints["return"]
        return tuple(_SCALARS.get(hint) or get_args(hint)[1] for hint in hints.values())

    @cached_property
    def _dispatcher(self) -> Any:
        options = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        options |= dict.fromkeys(("nogil", "_nrt"), not self._keeps_gil)
        dispatcher = _dispatcher_class()(self._function, locals={}, targetoptions=options)
        dispatcher._cache = self.cache
        return dispatcher

    @cached_property
    def compiled(self) -> Any:
        with global_compiler_lock:
            dispatcher = self._dispatcher
            if not dispatcher.signatures:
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
    return Kernel(function, keeps_gil=True)
