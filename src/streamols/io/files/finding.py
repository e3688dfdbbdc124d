"""Which files the user means, in which order, and what the names of their folders say."""

import fnmatch
import glob
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from ...errors import StreamolsError
from ..column_names import listed
from ..source import MISSING, PLAIN_NUMBER, log
from ..spellings import QUOTED, Form
from .streams import Place, is_pipe

Patterns = Iterable[str | os.PathLike[str]]

# Such a folder keeps the files of earlier versions, and only its log says which of them still count.
_TABLE_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
    "../metadata/*.metadata.json": "an Iceberg table",
}
_HIDDEN = re.compile(r"\..*|_[^=]*")  # as Spark and Hadoop have it
_NO_DATA = re.compile(r"\.crc$|\.DS_Store$|^__MACOSX/")


def natural_order(path: object) -> list[Any]:
    """A key that sorts the numbers in a path by value: day2 before day10, and dose=0.25 before dose=0.5."""
    pieces = re.split(rf"(?a)((?<==){PLAIN_NUMBER.pattern}(?=[/\\])|\d+)", str(path))
    texts, numbers = pieces[:: PLAIN_NUMBER.groups + 2], map(Decimal, pieces[1 :: PLAIN_NUMBER.groups + 2])
    return [[*zip(texts, [*numbers, -1], strict=True)], str(path)]


def find(patterns: Patterns, order: Callable[[object], Any] = natural_order) -> list[Place]:
    """What paths, globs and folders name, each once. "-" is standard input, and a zip archive is a folder."""
    names, found = [os.fspath(each) for each in patterns], dict[Place, Place]()
    if _is_from_a_shell(names) and (in_order := sorted(names, key=order)) != names and order is natural_order:
        log.warning(f"the files are read in the order of their numbers: {listed(names := in_order, 4)}")
    for name in names:
        for place in _matches(name, order):
            identity = place if place.path == "-" else place._replace(path=os.path.realpath(place.path))
            if identity in found:
                log.warning(f"{place} is named more than once, and is read once")
            found.setdefault(identity, place)
    return list(found.values())


def _is_from_a_shell(names: list[str]) -> bool:
    """Whether names differ only in their numbers, and are sorted as text: in some locales, without punctuation."""
    orders = sorted(names), sorted(names, key=lambda name: re.sub(r"[\W_]", "", name))
    return names in orders and len({re.sub(r"\d+", "0", name) for name in names}) == 1


def _matches(pattern: str, order: Callable[[object], Any]) -> list[Place]:
    path = os.path.expanduser(pattern)
    places = [place for file in _files(path, order) for place in _members(file, None, order)]
    for archives in () if places else Path(path).parents:
        inside = Path(path).relative_to(archives).as_posix()
        files = filter(zipfile.is_zipfile, sorted(glob.glob(str(archives)) or [str(archives)], key=order))
        places += [place for file in files for place in _members(file, inside, order) if place.member]
    if not places:
        raise StreamolsError(f"no file matches {pattern!r}")
    return places


def _files(path: str, order: Callable[[object], Any]) -> list[str]:
    is_folder = os.path.isdir(path)
    if not is_folder and (path == "-" or os.path.exists(path)):
        return [path]
    inside = os.path.join(glob.escape(path), "**") if is_folder else path
    files = list(filter(os.path.isfile, glob.glob(inside, recursive=True, include_hidden=is_folder)))
    sizes = {file: os.path.getsize(file) for file in files}
    return sorted(_visible(sizes, path) if is_folder else files, key=order)


def _visible(sizes: Mapping[str, int], folder: str) -> set[str]:
    hidden = {file for file in sizes if any(map(_HIDDEN.fullmatch, Path(file.removeprefix(folder)).parts))}
    if named := sorted(file for file in hidden if sizes[file] and not _NO_DATA.search(file)):
        log.warning(f"left out, as their names start with _ or a dot: {listed(named)}")
    return sizes.keys() - hidden


def _members(path: str, pattern: str | None, order: Callable[[object], Any]) -> list[Place]:
    """The members of a zip archive, or those that a name, a glob or a folder within it means; or the file itself."""
    if is_pipe(path):
        return [Place(path)]
    with open(path, "rb") as file:
        if file.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
            return [Place(path)]
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {info.filename: info.file_size for info in archive.infolist() if not info.is_dir()}
    except zipfile.BadZipFile as error:
        raise StreamolsError(f"{path} is damaged or cut short: {error}") from None
    if sizes.keys() & {"[Content_Types].xml", "mimetype"}:  # a workbook
        return [Place(path)]
    chosen = {name: sizes[name] for name in sizes if pattern is None or _is_within(name.lstrip("/"), pattern)}
    members = [name for name in chosen if name.lstrip("/") == pattern] or _visible(chosen, "")
    if any("_delta_log/" in name for name in sizes) or not (members or pattern):
        raise StreamolsError(f"{path} is a zip archive of no plain files")
    return sorted((Place(path, member) for member in members), key=order)


def _is_within(member: str, pattern: str) -> bool:
    """Whether a glob matches a member or one of its folders. As on disk, only ** goes through folders."""
    depth = None if "**" in pattern else pattern.count("/") + 1
    start = "/".join(member.split("/")[:depth])
    return member == pattern or fnmatch.fnmatchcase(start, pattern.replace("**/", "*"))


def partitions(places: Iterable[Place]) -> tuple[list[dict[str, str | None]], dict[str, Form]]:
    """For each file, the cells that its folders spell as name=value, in Hive's manner; and each column's form."""
    folders = ([part.partition("=") for part in Path(str(place)).parts[:-1]] for place in places)
    found = [{unquote(name): _cell(cell) for name, equals, cell in f if name and equals} for f in folders]
    forms: dict[str, Form] = {}
    for name in dict.fromkeys(name for cells in found for name in cells):
        column = pl.Series([cells.get(name) for cells in found], dtype=pl.String)
        whole = column.cast(pl.Int64, strict=False)  # month=01 is 1, unless there is a month=1 too
        are_numbers = (whole.count(), whole.n_unique()) == (column.count(), column.n_unique())
        forms[name] = "padded" if are_numbers else "delimited"
    return found, forms


def _cell(spelling: str) -> str | None:
    """Hive has its own word for a missing value, so NA is not one."""
    if spelling == "__HIVE_DEFAULT_PARTITION__":
        return None
    return (cell := unquote(spelling)) + QUOTED * (cell in MISSING[1:])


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
