"""Parquet, whose columns bring their own types."""

import os
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import polars as pl

from ..errors import StreamolsError
from . import cells
from .batch import Role
from .names import require, respelt
from .open_file import SAMPLE_ROWS, ColumnTypes, FilePart, typed_part
from .options import ReadOptions
from .streams import Stream

_SLICE_CELLS = 4 << 20


class Parquet:
    def __init__(self, stream: Stream, wanted: Collection[str], options: ReadOptions) -> None:
        self.origin, self.options, path = stream.name, options, stream.path
        if not stream.is_plain_file:  # the index is at the end, so the whole file has to be on disk
            self._folder = tempfile.TemporaryDirectory()
            path = os.path.join(self._folder.name, "input.parquet")
            with open(path, "wb") as copy:
                copy.writelines(stream.chunks())
        self._size = 0 if stream.is_pipe else os.path.getsize(stream.path)
        with self._reading():
            scan = pl.scan_parquet(os.path.abspath(path), glob=False, hive_partitioning=False)
            stored = scan.collect_schema().names()
            self._height = scan.select(pl.len()).collect().item()
        self.names = respelt(stored, wanted)
        require(wanted, self.names, self.origin)
        with self._reading():
            self._scan = scan.rename(dict(zip(stored, self.names, strict=True)))

    def dtype(self, name: str, role: Role) -> pl.DataType:
        stored = self.sample[name].dtype
        if stored == cells.TEXT and role != "label":
            return cells.dtype_for(role, self.sample[name], self.options)
        if stored.is_temporal():
            return cells.UTC_TIME if getattr(stored, "time_zone", None) else cells.LOCAL_TIME
        if role == "label" and (
            name in self.options.text or not (stored.is_numeric() or stored == cells.TRUTH)
        ):
            return cells.TEXT
        if role == "label" and stored.is_integer():
            return cells.INTEGER
        return cells.TRUTH if stored == cells.TRUTH else cells.NUMBER

    @cached_property
    def sample(self) -> pl.DataFrame:
        with self._reading():
            head = self._scan.head(SAMPLE_ROWS).collect()
        return cells.all_present(head, self.options)

    def parts(self, columns: ColumnTypes, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        row = resume[1] if resume else 1
        scan = self._scan.select(pl.nth([self.names.index(name) for name in columns]))
        # Where an earlier file had text keys, this file's keys must match them.
        text = [i for i, (_, dtype) in enumerate(columns.values()) if dtype == cells.TEXT]
        scan = scan.with_columns(pl.nth(text).cast(cells.TEXT))
        others = {name: column for name, column in columns.items() if column[1] != cells.TEXT}
        # Slices bound the memory; polars' own batches hold several whole row groups for each core.
        step = max(_SLICE_CELLS // len(columns), 4096)
        with self._reading(), ThreadPoolExecutor(1) as pool:
            coming = pool.submit(scan.slice(row - 1, step).collect)
            while row <= self._height:
                frame = coming.result()
                rows = range(row, row := min(row + step, self._height + 1))
                coming = pool.submit(scan.slice(row - 1, step).collect)
                part = typed_part(frame, rows, row, others, self.options)
                yield replace(part, bytes_read=self._size * (row - 1) // self._height)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise StreamolsError(f"{self.origin} is not a readable Parquet file: {error}") from None
