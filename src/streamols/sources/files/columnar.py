"""Files whose columns bring their own types."""

import os
import struct
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import narwhals.stable.v2 as nw
import polars as pl

from ...errors import StreamolsError
from ...extras import required
from ..column_names import respelt
from ..decoder import ROW, Decoder, numbered
from ..key_cells import Form
from ..read_options import ReadOptions
from ..source import ColumnTypes, content_of
from ..spellings import SAMPLE_ROWS, content_in
from .open_file import FilePart
from .streams import Stream

_SLICE_CELLS, _STATA_ROWS = 4 << 20, 100_000


# Each of these has a file's path, and a folder to write in.


def parquet(path: str, _: Callable[[], str]) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def arrow(path: str, _: Callable[[], str]) -> pl.LazyFrame:
    return pl.scan_ipc(path, glob=False, hive_partitioning=False)


def arrow_stream(path: str, _: Callable[[], str]) -> pl.LazyFrame:
    with open(path, "rb") as file:
        return pl.read_ipc_stream(file).lazy()


def stata(path: str, folder: Callable[[], str]) -> pl.LazyFrame:
    """Copied to Parquet piece by piece. As in Stata, a labelled value is its number, and "" is missing."""
    required("stata", "pandas", "pyarrow")
    import pandas as pd

    pieces = []
    with pd.read_stata(path, chunksize=_STATA_ROWS, convert_categoricals=False, compression=None) as reader:
        for number, piece in enumerate(reader):
            cells = pl.from_pandas(piece).with_columns(pl.col(pl.String).replace("", None))
            cells.write_parquet(copy := os.path.join(folder(), str(number)), compression="uncompressed")
            pieces.append(parquet(copy, folder))
    return pl.concat(pieces, how="vertical_relaxed")


class Columnar:
    form: Form = "typed"

    def __init__(
        self,
        stream: Stream,
        wanted: Collection[str],
        options: ReadOptions,
        kind: str,
        scan: Callable[[str, Callable[[], str]], pl.LazyFrame],
    ) -> None:
        self.options, self._refusal = options, f"{stream.name} is not a readable {kind} file"
        self._folder = cache(tempfile.TemporaryDirectory)
        if (
            path := stream.plain_path
        ) is None:  # the index is at the end, so the whole file has to be on disk
            with open(path := os.path.join(self._folder().name, "input"), "wb") as copy:
                copy.writelines(stream.chunks())
        with self._reading():
            self._scan = scan(os.path.abspath(path), lambda: self._folder().name).with_row_index(ROW, 1)
            self._stored = self._scan.collect_schema().names()[1:]
            self.names = respelt(self._stored, wanted)
            self._height = self._scan.select(pl.len()).collect().item()
        self.has_rows = self._height > 0

    def _columns(self, names: Collection[str], with_rows: bool = False) -> pl.LazyFrame:
        places = [i for i, name in enumerate(self.names) if name in names]
        chosen = self._scan.select(pl.nth([i + 1 for i in places] + [0] * with_rows))
        return chosen.rename(
            {self._stored[i]: self.names[i] for i in places if self._stored[i] != self.names[i]}
        )

    def schema(self, names: Collection[str] | None) -> ColumnTypes:
        with self._reading():
            types = nw.from_native(
                self._columns(set(self.names if names is None else names))
            ).collect_schema()
            text = [name for name, dtype in types.items() if dtype == nw.String]
            sample = self._columns(text).head(SAMPLE_ROWS).collect() if text else pl.DataFrame()
        spelt = {column.name: content_in(column, self.options) for column in sample}
        return {name: content_of(dtype) for name, dtype in types.items()} | spelt

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        start, condition = resume[1] - 1 if resume else 0, self._condition(decoder)
        scan = self._columns(decoder.columns, with_rows=condition is not None)
        # Slices bound the memory; polars' own batches hold several whole row groups for each core.
        step = max(_SLICE_CELLS // len(decoder.columns), 4096)

        def read(start: int) -> pl.DataFrame:
            if condition is not None:  # polars would not take it past a slice
                return (
                    scan.filter(pl.col(ROW).is_between(start + 1, start + step), condition)
                    .collect()
                    .cast({ROW: pl.Int64})
                )
            return numbered(scan.slice(start, step).collect(), start + 1)

        with self._reading(), ThreadPoolExecutor(1) as pool:
            coming = pool.submit(read, start)
            while start < self._height:
                cells, start = coming.result(), min(start + step, self._height)
                coming = pool.submit(read, start)
                yield FilePart(cells, start + 1, share_read=start / self._height)

    def _condition(self, decoder: Decoder) -> pl.Expr | None:
        """What lets the reader pass over whole row groups, where the stored values are those that are compared."""
        where, options = decoder.where, self.options
        if (
            where is None
            or options.na_values
            or not set(where.columns) <= set(self.names) - set(options.text)
        ):
            return None
        types = self._columns(where.columns).collect_schema()
        if where.may_overflow and any(kind.is_integer() for kind in types.dtypes()):
            return None
        if any(types[name] == pl.String and decoder.columns[name] not in ("label", "copy") for name in types):
            return None
        try:
            where.holds(pl.DataFrame(schema=types))
        except StreamolsError:  # the decoder may yet make dates of text, and otherwise says what is wrong
            return None
        # To polars NaN is a value, and to us it is missing, so those rows are decided later.
        return pl.any_horizontal(where.condition, *(pl.col(n).is_nan() for n in types if types[n].is_float()))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except StreamolsError:
            raise
        except (
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
            OSError,
            ValueError,
            struct.error,
        ) as error:
            raise StreamolsError(f"{self._refusal}: {error}") from None
