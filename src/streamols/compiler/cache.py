"""The disk cache of compiled kernels.

Numba's own misses an edit to a callee in another file, is tied to a path, a file time and a model of processor, and
would load a damaged file. Here a file is named for all that its code depends on, and starts with its own checksum.
With no index, writers cannot race.
"""

import hashlib
import logging
import os
import pickle
import platform
import re
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

from . import processor

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = 32
_RELATIVE_IMPORT = re.compile(r"^from (\.+)([\w.]*) import (\([^)]*|.+)", re.MULTILINE)
_TOOLCHAIN = f"{sys.implementation.cache_tag}-numba-{numba.__version__}-llvmlite-{llvmlite.__version__}"

SHIPPED = _PACKAGE / "compiled"  # the kernels that a wheel carries, if any
if _named_folder := os.environ.get("NUMBA_CACHE_DIR"):
    FOLDERS = [Path(_named_folder)]
else:
    FOLDERS = [_PACKAGE / "__pycache__", Path(user_cache_dir("streamols", appauthor=False))]


@cache
def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """A module's digest, and the files of this package that it imports."""
    source, imported = path.read_text("utf-8"), []
    for dots, module, names in _RELATIVE_IMPORT.findall(source):
        origin = path.parents[len(dots) - 1].joinpath(*module.split("."))
        modules = [origin / name for name in re.findall(r"\w+", names)] if origin.is_dir() else [origin]
        imported += [file.with_suffix(".py") for file in modules]
    return hashlib.sha256(source.encode()).digest(), [file for file in imported if file.is_file()]


@cache
def source_digest(path: Path) -> str:
    """A digest of a module and of all that it imports from this package, directly or not."""
    files = [path]
    for file in files:  # the list grows as it is walked
        files += [imported for imported in dict.fromkeys(_read_module(file)[1]) if imported not in files]
    return hashlib.sha256(b"".join(_read_module(file)[0] for file in files)).hexdigest()[:12]


def writable_folder() -> Path | None:
    """Where a new kernel goes."""
    for folder in FOLDERS:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


@cache
def _warn_once(built_for: str) -> None:
    logging.getLogger("streamols").warning(
        f"the kernels that came with streamols are for {built_for}, and this is {_TOOLCHAIN} on "
        f"{sys.platform}-{platform.machine()}-{processor.level}, so they are compiled again"
    )


class KernelCache(NullCache):
    """One kernel's file, in the interface that numba's dispatcher calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._file = f"{name}.{_TOOLCHAIN}-{sys.platform}-{platform.machine()}-{processor.level}.nbc"

    def read(self) -> bytes | None:
        """The pickled kernel, from the first folder that has it undamaged."""
        for folder in *FOLDERS, SHIPPED:
            with suppress(OSError):
                content = (folder / self._file).read_bytes()
                if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
                    return content[_DIGEST_BYTES:]
        return None

    def load_overload(self, sig: object, target_context: Any) -> CompileResult | None:
        if (content := self.read()) is None:
            if shipped := min(SHIPPED.glob(f"{self._name}.*.nbc"), default=None):
                _warn_once(shipped.stem.partition(".")[2])
            return None
        # Compiled code needs only the allocator. To import all that numba compiles with is a third of a short run.
        rtsys.initialize(target_context)
        return CompileResult._rebuild(target_context, *pickle.loads(content))

    def save_overload(self, sig: object, data: CompileResult) -> None:
        if (folder := writable_folder()) is None:
            return
        content, draft = dumps(data._reduce()), folder / f"{uuid.uuid4().hex}.tmp"
        try:
            with suppress(OSError):  # a full disk costs only the next process's time
                draft.write_bytes(hashlib.sha256(content).digest() + content)
                draft.replace(folder / self._file)
        finally:
            draft.unlink(missing_ok=True)
