"""The disk cache of compiled kernels. Numba's own would load a damaged file, and crash on every run."""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

_DIGEST_BYTES = 32


class _CheckedFiles:
    """A file for each kind of CPU, which starts with its own checksum. With no index, writers cannot race."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def _path(self, key: object) -> Path:
        return Path(
            f"{self._stem}.{hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()[:16]}.nbc"
        )

    def load(self, key: object) -> object:
        with suppress(OSError):
            content = self._path(key).read_bytes()
            if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
                return pickle.loads(content[_DIGEST_BYTES:])
        return None

    def save(self, key: object, compiled: object) -> None:
        content, draft = dumps(compiled), Path(f"{self._stem}.{uuid.uuid4().hex[:12]}.tmp")
        try:
            with suppress(OSError):  # a full disk costs only the next process's time
                draft.write_bytes(hashlib.sha256(content).digest() + content)
                draft.replace(self._path(key))
        finally:
            draft.unlink(missing_ok=True)


class KernelCache(FunctionCache):
    """Raises RuntimeError if no folder can be written."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(Path(self.cache_path, self._impl.filename_base))

    def load_overload(self, sig: object, target_context: object) -> object:
        """Numba's own first imports all that it could compile with, which is a third of a short run. Compiled code
        needs only its allocator."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)
