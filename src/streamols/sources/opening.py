"""From what a user gives as data to its source."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import fields

from ..errors import StreamolsError
from ..inputs.values import Data
from .engines import frame_engine, is_distributed
from .files.file_source import Files
from .in_memory import Frames
from .read_options import ReadOptions
from .row_filter import Filtered, Where
from .scan import Engine, Summable, scan_all
from .source import Source


def read_options_of(function: str, where: str | None, given: dict[str, Data]) -> ReadOptions:
    if unknown := given.keys() - {option.name for option in fields(ReadOptions)}:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    return ReadOptions(where=where, **given)


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def settled(data: Data) -> Data:
    """The data, with a generator of paths, such as `Path.glob()`, as a list. Other generators give frames."""
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        first = list(itertools.islice(data, 1))
        return [*first, *data] if first and _is_path(first[0]) else itertools.chain(first, data)
    return data


def refuse_file_options(options: ReadOptions) -> None:
    for option in fields(options):
        if option.name != "where" and getattr(options, option.name) != option.default:
            raise StreamolsError(
                f"{option.name} is an option for reading files, and the source is not a file"
            )


def open_source(data: Data, options: ReadOptions) -> Source | Engine:
    """Of `settled` data. Nothing is read yet."""
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(map(_is_path, paths)):
        return Files(paths, options)
    refuse_file_options(options)
    return frame_engine(data) if is_distributed(data) else Frames(data)


def scan_chosen(source: Source | Engine, consumer: Summable, where: str | None) -> None:
    """`scan_all`, of the rows for which a condition holds. Files and topics see to that themselves."""
    is_frames = where is not None and isinstance(source, Frames | Engine)
    scan_all(source, Filtered(consumer, Where(where or "")) if is_frames else consumer)
