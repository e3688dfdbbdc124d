"""Telling a file's format by its content, and reading the formats whose columns bring their own types."""

import csv
import io
import os
import re
import struct
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
import polars as pl

from ...data.categories import enum_of
from ...errors import StreamolsError, required
from ..column_names import folded, listed, respelt
from ..decoder import Decoder
from ..source import ColumnTypes, ReadOptions, content_of, log
from ..spellings import ROW, SAMPLE_ROWS, Form, cell_text, content_in, numbered
from .delimited import Delimited
from .streams import Stream
from .table_rows import ROWS_SEARCHED
from .text_file import FilePart, Head, JsonLines, Reading

_DAMAGE = pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, struct.error
_SLICE_CELLS, _STATA_ROWS = 4 << 20, 100_000
# The display formats of Stata's times, each with its ticks from 1960 to 1970, and its type.
_STATA_TIMES = {"%-?t?d": (3653, pl.Date()), "%-?t[cC]": (3653 * 86_400_000, pl.Datetime("ms"))}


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
            elif kind == "Arrow" and _has_missing_categories(path):
                scan = self._as_parquet(path)
            elif stream.magic.startswith(b"\xff"):  # an Arrow stream, which has no index
                with open(path, "rb") as file:
                    scan = pl.read_ipc_stream(file).lazy()
            else:
                scan = _scan(path, kind)
            # Once the scan has been resolved, an index would keep a condition from passing over row groups.
            self._path, self._scan = path, scan.with_row_index(ROW, 1)
            self._stored, self._height = scan.collect_schema().names(), scan.select(pl.len()).collect().item()
        self.names, self.has_rows = respelt(self._stored, reading.wanted), self._height > 0

    def _as_parquet(self, path: str) -> pl.LazyFrame:
        """pandas gives a missing category the code -1, which polars refuses in Arrow's format."""
        from pyarrow import parquet

        copy = os.path.join(self._folder().name, "copy")
        with (
            _batches(path) as (schema, batches),
            parquet.ParquetWriter(copy, schema, compression=None) as out,
        ):
            for batch in batches:
                out.write_batch(batch)
        return _scan(copy, "Parquet")

    def _stata(self, path: str, are_periods_times: bool) -> pl.LazyFrame:
        """Copied to Parquet piece by piece. As in Stata, "" is missing, and a year or a quarter is a number."""
        required("stata", "pandas", "pyarrow")
        import pandas as pd

        settings = {"convert_dates": are_periods_times, "convert_categoricals": False, "compression": None}
        with pd.read_stata(path, chunksize=_STATA_ROWS, **settings) as reader:
            names, pieces = list(reader.variable_labels()), []
            # pandas has no public way to the display formats, or to which labels go with which column. Both lists
            # have had these names since 2.0. The labels are read last, or 2.2 would not read the long texts.
            shown = {} if are_periods_times else dict(zip(names, reader._fmtlist, strict=True))
            times = [
                (pl.col(name).floor().cast(pl.Int64) - ticks).cast(dtype)
                for name, display in shown.items()
                for pattern, (ticks, dtype) in _STATA_TIMES.items()
                if re.match(pattern, display)
            ]
            for number, piece in enumerate(reader):
                cells = pl.from_pandas(piece).with_columns(pl.col(pl.String).replace("", None), *times)
                copy = os.path.join(self._folder().name, str(number))
                cells.write_parquet(copy, compression="uncompressed")
                pieces.append(_scan(copy, "Parquet"))
            labels = reader.value_labels()
            self._labels = [labels.get(name, {}) for name in reader._lbllist]
        empty = pl.LazyFrame(schema=dict.fromkeys(names, pl.Float64))
        return pl.concat(pieces or [empty], how="vertical_relaxed")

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

    def _enums(self, names: Collection[str]) -> dict[str, pl.Enum]:
        """For those of these columns whose categories are in an order, a type that has it. polars reads no order."""
        types = self._columns(names).collect_schema()
        stored = {self._stored[self.names.index(n)]: n for n in types if isinstance(types[n], pl.Categorical)}
        if not stored or not self.has_rows:
            return {}
        if not find_spec("pyarrow"):
            log.warning(f"the order of the categories in {listed(stored)} is not read; `pip install pyarrow`")
            return {}
        return {name: enum for column, name in stored.items() if (enum := _order_in(self._path, column))}

    def _columns(self, names: Collection[str], with_rows: bool = False) -> pl.LazyFrame:
        chosen = (pl.nth(i + 1).alias(name) for i, name in enumerate(self.names) if name in names)
        return self._scan.select(*chosen, *[ROW] * with_rows)

    def schema(self, names: Collection[str], whole: bool) -> ColumnTypes:
        """Stored text is text, unless the user has named its column, and so may want the numbers that it spells."""
        with self._reading():
            types = nw.from_native(self._columns(set(self.names if whole else names))).collect_schema()
            text = [name for name in names if types[name] == nw.String]
            text += [name for name in types if self.options.time_pattern and types[name].is_numeric()]
            sample = self._columns(text).head(SAMPLE_ROWS).collect() if text else pl.DataFrame()
        spelt = {column.name: content_in(column, self.options) for column in sample}
        return {name: content_of(dtype) for name, dtype in types.items()} | spelt

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        start, conditions = resume[1] - 1 if resume else 0, []
        labels = self._labels_of(list(filter(decoder.reads_text, decoder.columns)))
        # A condition lets the reader pass over whole row groups.
        if decoder.where and self.has_rows and set(decoder.compared) <= set(self.names) - labels.keys():
            types = self._columns(decoder.compared).collect_schema()
            conditions = decoder.where.pushed(types, self.options, decoder.columns)
        scan = self._columns(decoder.columns, with_rows=bool(conditions))
        # Slices bound the memory; polars' own batches hold several whole row groups for each core.
        step = max(_SLICE_CELLS // len(decoder.columns), 4096)

        def read(start: int) -> pl.DataFrame:
            cells = scan.slice(start, step).filter(*conditions).collect()
            return cells.cast({ROW: pl.Int64}) if conditions else numbered(cells, start + 1)

        with self._reading(), ThreadPoolExecutor(1) as pool:
            enums, coming = self._enums(decoder.columns), pool.submit(read, start)
            while start < self._height:
                cells, start = coming.result(), min(start + step, self._height)
                coming = pool.submit(read, start)
                cells = cells.with_columns(cells[n].cast(pl.String).cast(enum) for n, enum in enums.items())
                yield FilePart(cells, start + 1, labels=labels, share=start / self._height)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except StreamolsError:
            raise
        except _DAMAGE as error:
            raise StreamolsError(f"{self._refusal}: {error}") from None


def _scan(path: str, kind: str) -> pl.LazyFrame:
    """Of just this file, whatever its name may seem to say."""
    scan = pl.scan_parquet if kind == "Parquet" else pl.scan_ipc
    return scan(os.path.abspath(path), glob=False, hive_partitioning=False)


@contextmanager
def _batches(path: str, columns: list[str] | None = None) -> Iterator[tuple[Any, Iterator[Any]]]:
    """pyarrow's schema of a Parquet or Arrow file, and its record batches, which have at least these columns."""
    import pyarrow

    with pyarrow.memory_map(path) as file:
        start = file.read_at(4, 0)
        if start == b"PAR1":
            from pyarrow import parquet

            reader = parquet.ParquetFile(file)
            yield reader.schema_arrow, reader.iter_batches(columns=columns)
        elif start == b"ARRO":
            schema = pyarrow.ipc.open_file(file).schema
            wanted = [i for i, name in enumerate(schema.names) if columns is None or name in columns]
            reader = pyarrow.ipc.open_file(file, options=pyarrow.ipc.IpcReadOptions(included_fields=wanted))
            yield schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pyarrow.ipc.open_stream(file)
            yield reader.schema, reader


def _has_missing_categories(path: str) -> bool:
    """Whether pandas wrote this Arrow file, and a categorical column of it has a missing value."""
    if not find_spec("pyarrow"):
        return False
    with _batches(path) as (schema, _):
        coded = [field.name for field in schema if hasattr(field.type, "index_type")]
    if not (coded and schema.pandas_metadata):
        return False
    with _batches(path, coded) as (_, batches):
        return any(batch[name].null_count for batch in batches for name in coded)


def _order_in(path: str, column: str) -> pl.Enum | None:
    """The levels of a dictionary column, if it is ordered, or if pandas listed them in other than the sorted order."""
    with _batches(path, [column]) as (schema, batches):
        is_ordered, levels = getattr(schema.field(column).type, "ordered", False), dict[str, None]()
        for batch in batches if is_ordered or schema.pandas_metadata else ():
            levels |= dict.fromkeys(batch[column].dictionary.to_pylist())
            if not is_ordered and list(levels) == sorted(levels):
                return None
    return enum_of(levels, is_ordered) if levels else None


# Each has `names`, `options`, `form` and `has_rows`; `schema`, which gives what some columns hold in the first rows,
# and with `whole` all the others too; and `parts`, which reads on from an earlier part's `next_offset` and `next_row`.
OpenFile = Columnar | Delimited | JsonLines

_COLUMNAR = {rb"PAR1": "Parquet", rb"ARROW1|\xff{4}": "Arrow", rb"<stata_dta>|[n-s][\x01\x02]\x01": "Stata"}
_WORKBOOK = rb"PK\x03\x04|\xd0\xcf\x11\xe0"
_OTHER_FORMATS = {
    rb"\$FL[23]": "an SPSS file",
    rb"\x00{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": "a SAS file",
    rb"RD[AX][23]\n|X\n\x00\x00": "an R data file",
    rb"MATLAB \d": "a MATLAB file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a numpy array",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"SQLite format 3|.{8}DUCK": "a database",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x20](?=.*\x00)": "an ORC file",
    rb"FEA1": "a Feather file of version 1",
    rb"7z\xbc\xaf|Rar!|.{257}ustar|\x04\x22\x4d\x18": "a 7z, rar, tar or lz4 archive",
    rb"%PDF-": "a PDF",
    rb"(\xef\xbb\xbf)?\s*(?i:<\?xml|<!doctype|<html|<table)": "an XML or HTML document",
    rb".{7}\x00\{.*data_offsets": "a saved model",
}


def open_file(stream: Stream, reading: Reading) -> OpenFile:
    wanted, options, every_row, _ = reading
    for magic, kind in _COLUMNAR.items():
        if re.match(magic, stream.magic):
            return Columnar(stream, reading, kind)
    if re.match(_WORKBOOK, stream.magic):
        options = replace(options, separator=",", decimal=options.decimal_mark, encoding="utf-8")
        return Delimited(Head(sheet_as_csv(stream, wanted, options), "utf-8"), wanted, options, every_row)
    for magic, kind in _OTHER_FORMATS.items():
        if re.match(magic, stream.magic, re.DOTALL):
            raise StreamolsError(f"{stream.name} is {kind}, which is not read; save it as CSV or Parquet")
    head = Head(stream, options.encoding)
    if 20 * len(re.findall(rb"[\x00-\x08\x0e-\x1a]", start := head.lines()[:4096])) > len(start):
        other = "is not UTF-8 text but needs `encoding='utf-16'`"
        raise StreamolsError(f"{stream.name} is in no format that is read, or {other}")
    if re.match(rb'\s*(\[\s*\{|\{\s*[\r\n]\s*")', start):
        raise StreamolsError(f"{stream.name} is one JSON document, but JSON Lines has an object on each line")
    if re.match(rb'(\s*(//|#|```).*)*\s*\{\s*["}]', start):
        return JsonLines(head, wanted, options)
    return Delimited(head, wanted, options, every_row)


def sheet_as_csv(stream: Stream, wanted: Collection[str], options: ReadOptions) -> Stream:
    """The sheet that is named, or else the only one that has the wanted columns.

    As delimited text, its titles, totals and cells are read as those of any other table.
    """
    required("excel", "python_calamine")
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    def rows_of(name: str, most: int | None = None) -> Sequence[Sequence[object]]:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        return sheet.to_python(skip_empty_area=False, nrows=most)

    def has_columns(name: str) -> bool:
        cells = ({folded(cell_text(cell)) for cell in row} for row in rows_of(name, ROWS_SEARCHED))
        return any(row.issuperset(map(folded, wanted)) for row in cells)

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(b"".join(stream.chunks())))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        chosen = [name for name in names if options.sheet in (None, name)]
        chosen = chosen if len(chosen) == 1 else list(filter(has_columns, chosen))
        if len(chosen) != 1:
            names = chosen or names
            advice = f"name one, as in `sheet={names[0]!r}`" if names else "none has cells"
            raise StreamolsError(f"{stream.name} has the sheets {listed(names)}; {advice}")
        rows = rows_of(chosen[0])
    except CalamineError as error:
        raise StreamolsError(f"{stream.name} is not a readable workbook: {error}") from None
    text, mark = io.StringIO(), options.decimal_mark
    cells = ([cell_text(c).replace(".", mark) if isinstance(c, float) else c for c in row] for row in rows)
    csv.writer(text).writerows(cells)
    data = text.getvalue().encode()
    return Stream(stream.name, io.BufferedReader(io.BytesIO(data)), len(data))
