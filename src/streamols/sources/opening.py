"""From what a user gives as data to its source."""

import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import fields

from ..errors import StreamolsError
from ..inputs.values import Data
from .engines import frame_engine, is_distributed
from .files.file_source import Files
from .files.finding import natural_order
from .in_memory import Frames
from .read_options import ReadOptions
from .row_filter import Filtered, Where
from .scan import Engine, Summable, scan_all
from .source import Source

_DEFAULTS = {option.name: option.default for option in fields(ReadOptions)}


def read_options_of(function: str, where: Data, given: dict[str, Data]) -> ReadOptions:
    if unknown := given.keys() - _DEFAULTS.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    return ReadOptions(where=where, **given)


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def settled(data: Data) -> Data:
    """The data, with a generator of paths, such as `Path.glob()`, as a sorted list. Other generators give frames."""
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        first = list(itertools.islice(data, 1))
        return (
            sorted([*first, *data], key=natural_order)
            if first and _is_path(first[0])
            else itertools.chain(first, data)
        )
    return data


def refuse_file_options(options: ReadOptions, allowed: Collection[str] = ("where",)) -> None:
    for name, default in _DEFAULTS.items():
        if name not in allowed and getattr(options, name) != default:
            raise StreamolsError(f"{name} is an option for reading files, and the source is not a file")


def open_source(data: Data, options: ReadOptions) -> Source | Engine:
    """Of `settled` data. Nothing is read yet."""
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(map(_is_path, paths)):
        return Files(paths, options)
    if is_distributed(data):
        refuse_file_options(options)
        return frame_engine(data)
    refuse_file_options(options, ("where", "time_format"))
    return Frames(data, options)


def scan_chosen(source: Source | Engine, consumer: Summable, where: Data) -> None:
    """`scan_all`, of the rows for which a condition holds. Only an engine does not see to that itself."""
    scan_all(
        source,
        Filtered(consumer, Where(where)) if where is not None and isinstance(source, Engine) else consumer,
    )
