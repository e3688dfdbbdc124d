"""Files whose columns bring their own types."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import narwhals.stable.v2 as nw
import polars as pl

from ...errors import StreamolsError
from ..column_names import respelt
from ..decoder import ROW, Decoder
from ..key_cells import Form
from ..read_options import ReadOptions
from ..source import Schema, content_of
from ..spellings import SAMPLE_ROWS, content_in
from .open_file import FilePart
from .streams import Stream

_SLICE_CELLS = 4 << 20


def parquet(path: str) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


class Columnar:
    form: Form = "typed"

    def __init__(
        self,
        stream: Stream,
        wanted: Collection[str],
        options: ReadOptions,
        kind: str,
        scan: Callable[[str], pl.LazyFrame],
    ) -> None:
        self.options, self._refusal, path = (
            options,
            f"{stream.name} is not a readable {kind} file",
            stream.path,
        )
        if not stream.is_plain_file:  # the index is at the end, so the whole file has to be on disk
            self._folder = tempfile.TemporaryDirectory()
            with open(path := os.path.join(self._folder.name, "input"), "wb") as copy:
                copy.writelines(stream.chunks())
        with self._reading():
            self._scan = scan(os.path.abspath(path))
            self.names = respelt(self._scan.collect_schema().names(), wanted)
            self._height = self._scan.select(pl.len()).collect().item()
        self.has_rows = self._height > 0

    def _columns(self, names: Collection[str]) -> pl.LazyFrame:
        return self._scan.select(pl.nth(i).alias(name) for name, i in self._places(names).items())

    def _places(self, names: Collection[str]) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names) if name in names}

    def schema(self, names: Collection[str] | None) -> Schema:
        with self._reading():
            types = nw.from_native(self._columns(set(names or self.names))).collect_schema()
            text = [name for name, dtype in types.items() if dtype == nw.String]
            sample = self._columns(text).head(SAMPLE_ROWS).collect() if text else pl.DataFrame()
        spelt = {column.name: content_in(column, self.options) for column in sample}
        return {name: content_of(dtype) for name, dtype in types.items()} | spelt

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        scan, start = self._columns(decoder.columns), resume[1] - 1 if resume else 0
        # Slices bound the memory; polars' own batches hold several whole row groups for each core.
        step = max(_SLICE_CELLS // len(decoder.columns), 4096)

        def read(start: int) -> pl.DataFrame:
            cells = scan.slice(start, step).collect()
            return cells.with_columns(pl.int_range(start + 1, start + 1 + cells.height).alias(ROW))

        with self._reading(), ThreadPoolExecutor(1) as pool:
            coming = pool.submit(read, start)
            while start < self._height:
                cells, start = coming.result(), min(start + step, self._height)
                coming = pool.submit(read, start)
                yield FilePart(cells, start + 1, share_read=start / self._height)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise StreamolsError(f"{self._refusal}: {error}") from None
