"""From what a user gives as data to its source; and the source of frames, Arrow streams and iterables of them."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import fields

import narwhals.stable.v2 as nw
import polars as pl

from ..data.tables import Table, library_of, numpy_kind
from ..data.values import Data
from ..errors import StreamolsError
from ..store.provenance import Notes
from .column_names import require
from .engines import frame_engine, is_distributed
from .files.file_source import Files
from .files.finding import natural_order
from .row_filter import Filtered, Where
from .source import (
    NUMBERS,
    TEXT,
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
from .spellings import SAMPLE_ROWS, content_in, is_in_time_format, polars_column, with_times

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
        if first and _is_path(first[0]):
            return sorted([*first, *data], key=natural_order)
        return itertools.chain(first, data)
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
    refuse_file_options(options, ("where", "time_format"))
    if library_of(data) or not is_distributed(data):
        return Frames(data, options)
    engine = frame_engine(data)
    return _InTimeFormat(engine, options) if options.time_format else engine


def scan_chosen(source: Source | Engine, consumer: Summable, where: Data) -> None:
    """`scan_all`, of the rows for which a condition holds. Only an engine does not see to that, or to times, itself."""
    if isinstance(source, Engine) and (where is not None or source.options.time_format):
        schema = source.schema(consumer.columns) if source.options.time_pattern else {}
        spelt = [name for name in schema if schema[name] == TIMES]
        consumer = Filtered(consumer, None if where is None else Where(where), source.options, spelt)
    scan_all(source, consumer)


def _spelt_times(
    rows: Data, names: Collection[str], options: ReadOptions, verdicts: dict[str, bool]
) -> list[str]:
    """Those of these columns that are in the time format. A column's first cells settle that, in `verdicts`."""
    table = Table(rows)
    for name in names if options.time_pattern and table.length else ():
        if name not in verdicts and (sample := polars_column(name, table.column(name)[:SAMPLE_ROWS])).count():
            verdicts[name] = is_in_time_format(sample, options)
    return [name for name in names if verdicts.get(name)]


def _with_spelt_times(schema: ColumnTypes, rows: Data, options: ReadOptions) -> ColumnTypes:
    names = [name for name in schema if schema[name] in (NUMBERS, TEXT)] if options.time_pattern else []
    return schema | dict.fromkeys(_spelt_times(rows, names, options, {}), TIMES) if names else schema


class _InTimeFormat(Engine):
    """A Dask or Spark frame whose first rows settle, for all its partitions, which columns are in the time format."""

    def __init__(self, engine: Data, options: ReadOptions) -> None:
        self._engine, self.options, self.keeps_order = engine, options, engine.keeps_order

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        schema = self._engine.schema(names, whole)
        schema = schema if whole else {name: schema[name] for name in names}
        return _with_spelt_times(schema, self._engine.first_rows(schema, SAMPLE_ROWS), self.options)

    def total(self, blank: Summable) -> bytes:
        return bytes(self._engine.total(blank))


_ORIGIN = "the source"


class Frames:
    """The model gets the caller's columns, uncopied. Rows are numbered from 0 through all the batches."""

    def __init__(self, source: Data, options: ReadOptions | None = None) -> None:
        self.options = options or ReadOptions()
        is_one = _is_batch(source) or _is_lazy(source) or not isinstance(source, Iterable)
        self._sources: Iterable[Data] = [source] if is_one else source
        is_kept = isinstance(self._sources, Collection)
        self.can_be_read_again = is_kept and all(map(_can_be_read_again, self._sources))

    def close(self) -> None:
        """The frames are the caller's."""

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        rest = iter(self._sources)
        if (first := next(rest, None)) is None:
            raise StreamolsError(f"{_ORIGIN} has no batches")
        first = _opened(first) if _is_lazy(first) else first
        if not self.can_be_read_again:
            self._sources = itertools.chain([first], rest)
        table = _table_of(pl.DataFrame(schema=first.collect_schema()) if _is_lazy(first) else first)
        return _with_spelt_times(schema_of(table, names, whole, _ORIGIN), table.data, self.options)

    def batches(self, columns: Columns, position: Notes) -> Batches:
        where = None if self.options.where is None else Where(self.options.where)
        wanted = dict.fromkeys([*(where.columns if where else ()), *columns])
        row, held, spelt = 0, dict[str, str](), dict[str, bool]()
        for source in self._sources:
            for frame in _collected(source, wanted) if _is_lazy(source) else [source]:
                table, origin = _table_of(frame), f"the batch that starts at row {row}"
                require(wanted, table.positions, origin)
                if table.length:
                    _check_contents(table, columns, held, origin)
                frame = {n: table.column(n) for n in wanted} if table.library == "pandas" else table.data
                batch = SourceBatch(frame, _ORIGIN, range(row, row := row + table.length))
                if where and table.length:
                    batch = where.chosen(batch, self.options)
                if self.options.time_format and len(batch.rows):
                    times = _spelt_times(batch.frame, columns, self.options, spelt)
                    batch = with_times(batch, columns, times, self.options)
                yield batch


def _table_of(frame: Data) -> Table:
    if not _is_batch(frame):
        raise StreamolsError(
            f"cannot read rows from {type(frame).__name__}; give paths, frames with named columns, "
            "an Arrow reader, or an iterable of batches"
        )
    return Table(frame)


def _check_contents(table: Table, columns: Columns, held: dict[str, str], origin: str) -> None:
    """A column may not be numbers in one batch and times in another. `held` is what each has been so far."""
    for name, role in columns.items():
        now = None if role in ("label", "copy") else _content(table.column(name), 16)
        if now in (NUMBERS, TIMES) and held.setdefault(name, now) != now:
            raise StreamolsError(f"{origin} has {now} in {name!r}, which has had {held[name]}")


def schema_of(table: Table, names: Collection[str], whole: bool, origin: str) -> ColumnTypes:
    present: Data = table.names
    require(names, table.positions, origin)
    chosen = dict.fromkeys([*present * whole, *names])
    return {name: _content(table.column(name), SAMPLE_ROWS) for name in chosen}


def _content(column: Data, rows: int) -> str:
    """By the column's type, or where it holds Python objects by its first `rows`."""
    if (kind := numpy_kind(column)) in "fiubMm":
        return TIMES if kind in "Mm" else NUMBERS
    if nw.dependencies.is_into_series(column) and str(getattr(column, "dtype", "")).lower() != "object":
        return content_of(nw.from_native(column, series_only=True).dtype)
    cells = column[:rows].to_pylist() if hasattr(column, "to_pylist") else itertools.islice(column, rows)
    return content_in(cells, None)


def _is_batch(source: Data) -> bool:
    library = library_of(source)  # narwhals is slow to tell a frame, and knows no record batch
    if library in ("pandas", "pyarrow"):
        return hasattr(source, "columns")
    return isinstance(source, pl.DataFrame | Mapping) or nw.dependencies.is_into_dataframe(source)


def _is_lazy(source: Data) -> bool:
    """Whether polars is to read it. It would lose the order of a pyarrow reader's ordered categories."""
    if _is_batch(source) or not (isinstance(source, pl.LazyFrame) or hasattr(source, "__arrow_c_stream__")):
        return False
    types = source.schema.types if library_of(source) == "pyarrow" and hasattr(source, "schema") else ()
    return not any(getattr(kind, "ordered", False) for kind in types)


def _can_be_read_again(source: Data) -> bool:
    """A lazy frame and a DuckDB relation run their query each time."""
    is_query = isinstance(source, pl.LazyFrame) or type(source).__name__ == "DuckDBPyRelation"
    return is_query or _is_batch(source)


def _opened(lazy: Data) -> pl.LazyFrame:
    return lazy if isinstance(lazy, pl.LazyFrame) else pl.scan_arrow_c_stream(lazy)


def _collected(source: Data, wanted: Collection[str]) -> Iterable[pl.DataFrame]:
    require(wanted, names := (lazy := _opened(source)).collect_schema().names(), _ORIGIN)
    return lazy.select(pl.nth([names.index(name) for name in wanted])).collect_batches()
