"""Which files the user means."""

import glob
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from ...errors import StreamolsError
from ..column_names import listed
from ..source import log
from .streams import is_pipe

# Such a folder keeps the files of earlier versions, and only its log says which of them still count.
_TABLE_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
    "../metadata/*.metadata.json": "an Iceberg table",
}
_HIDDEN = re.compile(r"\..*|_[^=]*")  # as Spark and Hadoop have it
_NO_DATA = re.compile(r"\.crc$|\.DS_Store$|^__MACOSX/")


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
        files = _visible({file: os.path.getsize(file) for file in files}, path)
    if not files:
        raise StreamolsError(f"no file matches {pattern!r}")
    return files


def _visible(sizes: Mapping[str, int], folder: str) -> list[str]:
    hidden = {file for file in sizes if any(map(_HIDDEN.fullmatch, Path(file).relative_to(folder).parts))}
    if named := sorted(file for file in hidden if sizes[file] and not _NO_DATA.search(file)):
        log.warning(f"left out, as their names start with _ or a dot: {listed(named)}")
    return sorted(sizes.keys() - hidden)


def members(path: str) -> list[str] | list[None]:
    """The files in a zip archive, which is read as a folder is; or None for the file itself."""
    if is_pipe(path):
        return [None]
    with open(path, "rb") as file:
        if file.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
            return [None]
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {
                info.filename.lstrip("/"): info.file_size for info in archive.infolist() if not info.is_dir()
            }
    except zipfile.BadZipFile as error:
        raise StreamolsError(f"{path} is damaged or cut short: {error}") from None
    if sizes.keys() & {"[Content_Types].xml", "mimetype"}:  # a workbook
        return [None]
    if any("_delta_log/" in name for name in sizes) or not (visible := _visible(sizes, "")):
        raise StreamolsError(f"{path} is a zip archive of no plain files")
    return visible


def partitions(paths: Iterable[str], text: Iterable[str]) -> list[dict[str, pl.Series]]:
    """For each file, the cells that its folders spell as name=value, in Hive's manner."""
    folders = ([part.partition("=") for part in Path(path).parts[:-1]] for path in paths)
    found = [
        {unquote(name): unquote(cell) for name, equals, cell in parts if name and equals} for parts in folders
    ]
    columns = {}
    for name in dict.fromkeys(name for cells in found for name in cells):
        column = pl.Series(name, [cells.get(name) for cells in found]).replace(
            "__HIVE_DEFAULT_PARTITION__", None
        )
        whole = column.cast(pl.Int64, strict=False)  # month=01 is 1, unless there is a month=1 too
        is_whole = (whole.count(), whole.n_unique()) == (column.count(), column.n_unique())
        columns[name] = whole if is_whole and name not in text else column
    return [{name: columns[name][i : i + 1] for name in cells} for i, cells in enumerate(found)]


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
