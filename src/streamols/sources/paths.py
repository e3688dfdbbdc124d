"""Which files the user means, and whether they are still the same files."""

import glob
import hashlib
import os
from collections.abc import Iterable
from typing import Any

from ..errors import StreamolsError
from .batch import log

_END_BYTES = 1 << 16


def expand(patterns: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The files that paths, globs and folders name, each once. "-" is standard input."""
    found: dict[str, str] = {}
    for pattern in patterns:
        for path in _matches(os.fspath(pattern)):
            identity = path if path == "-" else os.path.realpath(path)
            if identity in found:
                log.warning(f"{path} is named more than once, and is read once")
            found.setdefault(identity, path)
    return list(found.values())


def _matches(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        inside = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
        # Spark and Hadoop keep their own records in _SUCCESS and _temporary.
        paths = [p for p in inside if os.sep + "_" not in os.sep + os.path.relpath(p, path)]
    elif path == "-" or os.path.exists(path):
        return [path]
    else:
        paths = glob.glob(path, recursive=True)
    if files := sorted(filter(os.path.isfile, paths)):
        return files
    raise StreamolsError(f"no file matches {pattern!r}")


def fingerprint(path: str) -> dict[str, Any]:
    """Enough to notice a changed file without reading it all: its size, its time, and both its ends."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        ends = file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        ends += file.read(_END_BYTES)
    digest = hashlib.sha256(ends).hexdigest()[:16]
    return {
        "name": os.path.basename(path),
        "size": status.st_size,
        "modified": status.st_mtime_ns,
        "ends": digest,
    }
