"""Files whose columns bring their own types."""

import os
import re
import struct
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import narwhals.stable.v2 as nw
import polars as pl

from ...errors import StreamolsError
from ...extras import required
from ..column_names import respelt
from ..decoder import Decoder
from ..key_cells import cell_text
from ..source import ColumnTypes, content_of
from ..spellings import ROW, SAMPLE_ROWS, Form, content_in, numbered
from .streams import Stream
from .text_file import FilePart, Reading

_SLICE_CELLS, _STATA_ROWS = 4 << 20, 100_000
# The display formats of Stata's times, each with its ticks from 1960 to 1970, and its type.
_STATA_TIMES: dict[str, tuple[int, pl.DataType]] = {
    "%-?t?d": (3653, pl.Date()),
    "%-?t[cC]": (3653 * 86_400_000, pl.Datetime("ms")),
}


class Columnar:
    """Parquet, Arrow or Stata, as `kind` says. The stored types hold."""

    form: Form = "typed"

    def __init__(self, stream: Stream, reading: Reading, kind: str) -> None:
        self.options, self._refusal = reading.options, f"{stream.name} is not a readable {kind} file"
        self._folder = cache(tempfile.TemporaryDirectory)
        self._labels: list[dict[int, str]] = []  # by column
        if (path := stream.plain_path) is None:
            # The index is at the end, so the whole file has to be on disk.
            with open(path := os.path.join(self._folder().name, "input"), "wb") as copy:
                copy.writelines(stream.chunks())
        with self._reading():
            if kind == "Stata":
                scan = self._stata(path, reading.is_from_0_2)
            elif stream.magic.startswith(b"\xff"):  # an Arrow stream, which has no index
                with open(path, "rb") as file:
                    scan = pl.read_ipc_stream(file).lazy()
            else:
                scan = (pl.scan_parquet if kind == "Parquet" else pl.scan_ipc)(
                    os.path.abspath(path), glob=False, hive_partitioning=False
                )
            self._scan, self._stored = scan.with_row_index(ROW, 1), scan.collect_schema().names()
            self.names = respelt(self._stored, reading.wanted)
            self._height = scan.select(pl.len()).collect().item()
        self.has_rows = self._height > 0

    def _stata(self, path: str, are_periods_times: bool) -> pl.LazyFrame:
        """Copied to Parquet piece by piece. As in Stata, "" is missing, and a year or a quarter is a number."""
        required("stata", "pandas", "pyarrow")
        import pandas as pd

        settings = {"convert_dates": are_periods_times, "convert_categoricals": False, "compression": None}
        with pd.read_stata(path, chunksize=_STATA_ROWS, **settings) as reader:
            names, pieces = list(reader.variable_labels()), []
            # pandas has no public way to the display formats, or to which labels go with which column.
            shown = {} if are_periods_times else dict(zip(names, reader._fmtlist, strict=True))
            times = [
                (pl.col(name).floor().cast(pl.Int64) - ticks).cast(dtype)
                for name, display in shown.items()
                for pattern, (ticks, dtype) in _STATA_TIMES.items()
                if re.match(pattern, display)
            ]
            for number, piece in enumerate(reader):
                cells = pl.from_pandas(piece).with_columns(pl.col(pl.String).replace("", None), *times)
                cells.write_parquet(
                    copy := os.path.join(self._folder().name, str(number)), compression="uncompressed"
                )
                pieces.append(pl.scan_parquet(copy, glob=False, hive_partitioning=False))
            labels = reader.value_labels()
            self._labels = [labels.get(name, {}) for name in reader._lbllist]
        return (
            pl.concat(pieces, how="vertical_relaxed")
            if pieces
            else pl.LazyFrame(schema=dict.fromkeys(names, pl.Float64))
        )

    def _labels_of(self, names: Collection[str]) -> dict[str, dict[float, str]]:
        """For each of these columns that has labels, a distinct one for each of its numbers, in their order."""
        found = {}
        for name, labels in zip(self.names, self._labels, strict=False):
            if labels and name in names:
                numbers = self._columns([name]).unique().drop_nulls().collect().to_series().sort()
                texts = [labels.get(number) or cell_text(number) for number in numbers]
                if len(set(texts)) == len(texts):
                    found[name] = dict(zip(numbers, texts, strict=True))
        return found

    def _columns(self, names: Collection[str], with_rows: bool = False) -> pl.LazyFrame:
        places = [i for i, name in enumerate(self.names) if name in names]
        chosen = self._scan.select(pl.nth([i + 1 for i in places] + [0] * with_rows))
        return chosen.rename(
            {self._stored[i]: self.names[i] for i in places if self._stored[i] != self.names[i]}
        )

    def schema(self, names: Collection[str], whole: bool) -> ColumnTypes:
        """Stored text is text, unless the user has named its column, and so may want the numbers that it spells."""
        with self._reading():
            types = nw.from_native(self._columns(set(self.names if whole else names))).collect_schema()
            text = [name for name in names if types[name] == nw.String]
            sample = self._columns(text).head(SAMPLE_ROWS).collect() if text else pl.DataFrame()
        spelt = {column.name: content_in(column, self.options) for column in sample}
        return {name: content_of(dtype) for name, dtype in types.items()} | spelt

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        start, condition = resume[1] - 1 if resume else 0, None
        labels = self._labels_of(list(filter(decoder.reads_text, decoder.columns)))
        # A condition lets the reader pass over whole row groups.
        if decoder.where and self.has_rows and set(decoder.compared) <= set(self.names) - labels.keys():
            types = self._columns(decoder.compared).collect_schema()
            condition = decoder.where.pushed(types, self.options, decoder.columns)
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
                yield FilePart(cells, start + 1, labels=labels, share_read=start / self._height)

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
