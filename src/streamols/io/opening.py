"""From what a user gives as data to its source; and the source of frames, Arrow streams and iterables of them."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import fields, replace

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from ..data.tables import Table, holds_plain_numbers, library_of
from ..data.times import read_times
from ..data.values import Data
from ..errors import StreamolsError
from ..store.provenance import Notes
from .column_names import require
from .decoder import Decoder
from .engines import frame_engine, is_distributed
from .files.file_source import Files
from .files.finding import natural_order
from .row_filter import Filtered, Where
from .source import (
    NUMBERS,
    TIMES,
    Batches,
    Columns,
    ColumnTypes,
    Engine,
    ReadOptions,
    Source,
    SourceBatch,
    Summable,
    content_of,
    scan_all,
)
from .spellings import SAMPLE_ROWS, cells_in, content_in, polars_column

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


_ORIGIN = "the source"


class Frames:
    """The model gets the caller's own columns. Rows are numbered from 0 through all the batches."""

    def __init__(self, source: Data, options: ReadOptions | None = None) -> None:
        self.options, self._is_one_frame = options or ReadOptions(), _is_batch(source)
        is_one = self._is_one_frame or _is_lazy(source) or not isinstance(source, Iterable)
        self._sources: Iterable[Data] = [source] if is_one else source
        self.can_be_read_again = self._is_one_frame or (
            isinstance(self._sources, Collection) and all(map(_can_be_read_again, self._sources))
        )

    def close(self) -> None:
        """The frames are the caller's."""

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        rest = iter(self._sources)
        if (first := next(rest, None)) is None:
            raise StreamolsError(f"{_ORIGIN} has no batches")
        if _is_lazy(first):
            first = _opened(first)
        if not self.can_be_read_again:
            self._sources = itertools.chain([first], rest)
        table = _table(pl.DataFrame(schema=first.collect_schema()) if _is_lazy(first) else first)
        schema = schema_of(table, names, whole, _ORIGIN)
        return schema | dict.fromkeys(self._in_time_format(table, names), TIMES)

    def _in_time_format(self, table: Table, names: Iterable[str]) -> Iterator[str]:
        """The columns whose first cells are mostly text in the time format."""
        for name in names if self.options.time_pattern and table.length else ():
            sample = polars_column(name, table.column(name)[:SAMPLE_ROWS])
            if (
                sample.dtype == pl.String
                and 2 * read_times(sample, self.options.time_pattern).count() > sample.count()
            ):
                yield name

    def batches(self, columns: Columns, position: Notes) -> Batches:
        where = None if self.options.where is None else Where(self.options.where)
        wanted = [*(where.columns if where else ()), *columns]
        row, held, kinds = 0, dict[str, str](), dict[str, str]()
        for source in self._sources:
            for frame in _collected(source, wanted) if _is_lazy(source) else [source]:
                table, origin = _table(frame), f"the batch that starts at row {row}"
                require(wanted, table.positions, origin)
                if table.length and not self._is_one_frame:
                    _check_contents(table, columns, held, origin)
                batch = SourceBatch(table.data, _ORIGIN, range(row, row := row + table.length))
                if where and table.length:
                    batch = where.chosen(batch, self.options)
                yield self._with_times(batch, columns, kinds) if self.options.time_format else batch

    def _with_times(self, batch: SourceBatch, columns: Columns, kinds: dict[str, str]) -> SourceBatch:
        """The batch, with its column of times and any text in the time format read as a file's would be."""
        table, options = Table(batch.frame), replace(self.options, where=None)
        kinds |= dict.fromkeys(self._in_time_format(table, columns), TIMES)
        roles: Columns = {name: "time" for name in columns if columns[name] == "time" or name in kinds}
        with cells_in(batch, roles, options) as cells:
            times = Decoder(roles, options, kinds).values(cells)
        frame = {name: times[name] if name in roles else table.column(name) for name in columns}
        return replace(batch, frame=frame)


def _check_contents(table: Table, columns: Columns, held: dict[str, str], origin: str) -> None:
    """A column may not be numbers in one batch and times in another. `held` is what each has been so far."""
    for name, role in columns.items():
        now = None if role in ("label", "copy") else _content(table.column(name), 16)
        if now in (NUMBERS, TIMES) and held.setdefault(name, now) != now:
            raise StreamolsError(f"{origin} has {now} in {name!r}, which has had {held[name]}")


def schema_of(table: Table, names: Collection[str], whole: bool, origin: str) -> ColumnTypes:
    present: Data = table.names
    require(names, table.positions, origin)
    # To fetch a column of pandas costs as much as to ask for the types of all.
    types = dict(zip(present, table.data.dtypes.tolist(), strict=True)) if table.library == "pandas" else {}
    return {
        name: NUMBERS
        if getattr(types.get(name), "kind", "O") in "fiub"
        else _content(table.column(name), SAMPLE_ROWS)
        for name in dict.fromkeys([*present * whole, *names])
    }


def _content(column: Data, rows: int) -> str:
    """By the column's type, or where it holds Python objects by its first `rows`."""
    if holds_plain_numbers(column):
        return NUMBERS
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "fiubMm":
        return TIMES if dtype.kind in "Mm" else NUMBERS
    if nw.dependencies.is_into_series(column) and str(dtype).lower() != "object":
        return content_of(nw.from_native(column, series_only=True).dtype)
    cells = column[:rows].to_pylist() if hasattr(column, "to_pylist") else itertools.islice(column, rows)
    return content_in(cells, None)


def _is_batch(source: Data) -> bool:
    is_pandas = library_of(source) == "pandas" and hasattr(source, "columns")  # narwhals is slow to say so
    return (
        is_pandas or isinstance(source, pl.DataFrame | Mapping) or nw.dependencies.is_into_dataframe(source)
    )


def _is_lazy(source: Data) -> bool:
    return not _is_batch(source) and (
        isinstance(source, pl.LazyFrame) or hasattr(source, "__arrow_c_stream__")
    )


def _can_be_read_again(source: Data) -> bool:
    """A lazy frame and a DuckDB relation run their query each time."""
    return (
        _is_batch(source) or isinstance(source, pl.LazyFrame) or type(source).__name__ == "DuckDBPyRelation"
    )


def _opened(lazy: Data) -> pl.LazyFrame:
    return lazy if isinstance(lazy, pl.LazyFrame) else pl.scan_arrow_c_stream(lazy)


def _collected(source: Data, wanted: Collection[str]) -> Iterable[pl.DataFrame]:
    require(wanted, names := (lazy := _opened(source)).collect_schema().names(), _ORIGIN)
    return lazy.select(pl.nth([names.index(name) for name in dict.fromkeys(wanted)])).collect_batches()


def _table(frame: Data) -> Table:
    if not _is_batch(frame):
        raise StreamolsError(
            f"cannot read rows from {type(frame).__name__}; give paths, frames with named columns, "
            "an Arrow reader, or an iterable of batches"
        )
    return Table(frame)
