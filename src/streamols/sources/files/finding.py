"""Which files the user means."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...errors import StreamolsError
from ..column_names import listed
from ..source import log

# Such a folder keeps the files of earlier versions, and only its log says which of them still count.
_TABLE_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
    "../metadata/*.metadata.json": "an Iceberg table",
}
_HIDDEN = re.compile(r"\..*|_[^=]*")  # as Spark and Hadoop have it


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
    is_folder = os.path.isdir(path)
    if not is_folder and (path == "-" or os.path.exists(path)):
        return [path]
    inside = os.path.join(glob.escape(path), "**") if is_folder else path
    files = sorted(filter(os.path.isfile, glob.glob(inside, recursive=True, include_hidden=is_folder)))
    if is_folder:
        hidden = {f for f in files if any(map(_HIDDEN.fullmatch, Path(f).relative_to(path).parts))}
        files = [file for file in files if file not in hidden]
        if named := sorted(f for f in hidden if os.path.getsize(f) and not f.endswith((".crc", ".DS_Store"))):
            log.warning(f"left out, as their names start with _ or a dot: {listed(named)}")
    if not files:
        raise StreamolsError(f"no file matches {pattern!r}")
    return files


def refuse_logged_tables(paths: Iterable[str]) -> None:
    for folder in {Path(path).absolute().parent for path in paths if path != "-"}:
        while "=" in folder.name:
            folder = folder.parent
        for pattern, table in _TABLE_LOGS.items():
            if glob.glob(os.path.join(glob.escape(str(folder)), pattern)):
                raise StreamolsError(
                    f"{folder} is {table}, whose files may hold rows that were removed; "
                    "read it with its own library, such as polars.scan_delta, and give that frame to fit"
                )
