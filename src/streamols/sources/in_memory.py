"""Frames, dicts of columns, lazy frames, Arrow streams and iterables of them as one source."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from ..errors import StreamolsError
from ..inputs.tables import Table, holds_plain_numbers
from ..inputs.values import Data
from ..provenance import Notes
from .column_names import require
from .source import NUMBERS, TIMES, Batches, Columns, ColumnTypes, SourceBatch, content_of
from .spellings import SAMPLE_ROWS, content_in

_ORIGIN = "the source"


class Frames:
    """The model gets the caller's own columns. Rows are numbered from 0 through all the batches."""

    def __init__(self, source: Data) -> None:
        is_one = _is_batch(source) or _is_lazy(source) or not isinstance(source, Iterable)
        self._sources: Iterable[Data] = [source] if is_one else source
        self.can_be_read_again = isinstance(self._sources, Collection) and all(
            _is_batch(part) or isinstance(part, pl.LazyFrame) for part in self._sources
        )

    def close(self) -> None:
        """The frames are the caller's."""

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        rest = iter(self._sources)
        if (first := next(rest, None)) is None:
            raise StreamolsError(f"{_ORIGIN} has no batches")
        first = _opened(first)
        if not self.can_be_read_again:
            self._sources = itertools.chain([first], rest)
        table = _table(pl.DataFrame(schema=first.collect_schema()) if _is_lazy(first) else first)
        return schema_of(table, names, whole, _ORIGIN)

    def batches(self, columns: Columns, position: Notes) -> Batches:
        row, held = 0, dict[str, str]()
        for frame in itertools.chain.from_iterable(_frames(source, columns) for source in self._sources):
            table, origin = _table(frame), f"the batch that starts at row {row}"
            require(columns, table.names, origin)
            for name in (
                name for name, role in columns.items() if role not in ("label", "copy") and table.length
            ):
                now = _content(table.column(name), 16)
                if now in (NUMBERS, TIMES) and held.setdefault(name, now) != now:
                    raise StreamolsError(f"{origin} has {now} in {name!r}, which has had {held[name]}")
            yield SourceBatch(table.data, _ORIGIN, range(row, row := row + table.length))


def schema_of(table: Table, names: Collection[str], whole: bool, origin: str) -> ColumnTypes:
    present: Data = table.names
    require(names, present, origin)
    return {name: _content(table.column(name), SAMPLE_ROWS) for name in (present if whole else names)}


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
    return isinstance(source, Mapping) or nw.dependencies.is_into_dataframe(source)


def _is_lazy(source: Data) -> bool:
    return isinstance(source, pl.LazyFrame) or (
        hasattr(source, "__arrow_c_stream__") and not _is_batch(source)
    )


def _opened(source: Data) -> Data:
    return (
        pl.scan_arrow_c_stream(source)
        if _is_lazy(source) and not isinstance(source, pl.LazyFrame)
        else source
    )


def _frames(source: Data, columns: Columns) -> Iterator[Data]:
    if not _is_lazy(source):
        return iter([source])
    lazy = _opened(source)
    require(columns, names := lazy.collect_schema().names(), _ORIGIN)
    return iter(lazy.select(pl.nth([names.index(name) for name in columns])).collect_batches())


def _table(frame: Data) -> Table:
    if not _is_batch(frame):
        raise StreamolsError(
            f"cannot read rows from {type(frame).__name__}; give paths, frames with named columns, "
            "an Arrow reader, or an iterable of batches"
        )
    return Table(frame)
