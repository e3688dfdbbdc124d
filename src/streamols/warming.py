"""Compiling every kernel now, so that none is compiled in the middle of a stream."""

from __future__ import annotations

import gc
import importlib
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .compiler import cache, processor
from .errors import StreamolsError
from .threads import thread_count

if TYPE_CHECKING:  # a worker must set its level before this module is imported
    from .compiler.jit import Kernel

# Each is imported at some feature's first use, and takes a good part of a second.
_LATE_IMPORTS = ("streamols.models.grouped", "streamols.inference.student", "scipy.special", "polars")
_MOST_WORKERS = 8  # each takes half a gigabyte, and compiles the shared helpers again
_WORKER = "import sys; sys.path[:] = {!r}; from streamols.warming import compile_share; compile_share{!r}"


def all_kernels() -> list[Kernel]:
    from .compiler.jit import Kernel

    package = Path(__file__).parent
    found: list[object] = []
    for path in sorted(package.rglob("*.py")):
        source = path.read_text("utf-8")
        if "\n@kernel\n" in source or "\n@row_kernel\n" in source:
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            found += vars(importlib.import_module(name)).values()
    return list(dict.fromkeys(value for value in found if isinstance(value, Kernel)))


def compile_share(level: str, worker: int, workers: int, progress: bool) -> None:
    """In a fresh process, put one worker's share of the kernels for a level in the cache. None of them is run."""
    gc.disable()  # the compiler keeps nearly all that it makes, and collecting takes an eighth of the time
    processor.level = level
    kernels = all_kernels()
    # Neighbours share helpers, so each worker starts on a stretch of its own. Then it helps with what is left.
    start = worker * len(kernels) // workers
    stop = (worker + 1) * len(kernels) // workers
    for kernel in kernels[start:stop] + (kernels[stop:] + kernels[:start])[::-1]:
        if kernel.cache.read() is None and kernel.compiled and progress:
            print(f"streamols: compiled {kernel.name} for {level}", file=sys.stderr, flush=True)


def _compile_on_all_cores(level: str, progress: bool) -> None:
    count = min(thread_count(), _MOST_WORKERS)
    programs = [_WORKER.format(sys.path, (level, worker, count, progress)) for worker in range(count)]
    workers = [subprocess.Popen([sys.executable, "-c", program]) for program in programs]
    statuses = [worker.wait() for worker in workers]
    if any(statuses):
        raise StreamolsError(f"a process that compiled the kernels for {level} failed")


def warm_up(progress: bool = True, all_cpus: bool = False) -> None:
    """Compile every kernel, or load it from the cache, and import all that a first call would.

    Call it when an image is built, to fill the cache, and when a service starts. Progress goes to standard error.
    `all_cpus` fills the cache for both AVX2 and AVX-512, whichever this machine has.
    """
    kernels, start = all_kernels(), time.monotonic()
    if all_cpus and processor.level not in processor.X86_LEVELS:
        raise StreamolsError("the kernels for all CPUs can be compiled only on x86-64 with AVX2 or AVX-512")
    if (all_cpus or any(kernel.cache.read() is None for kernel in kernels)) and cache.writable_folder():
        for level in processor.X86_LEVELS if all_cpus else [processor.level]:
            _compile_on_all_cores(level, progress)
    for kernel in kernels:
        kernel.compiled  # noqa: B018
    for module in _LATE_IMPORTS:
        importlib.import_module(module)
    if progress:
        seconds = time.monotonic() - start
        print(f"streamols: {len(kernels)} kernels are ready, after {seconds:.1f} s", file=sys.stderr)
