"""Arrays, data frames and series of any library: reading their columns, and making frames of results.

A source is a function from a range of rows to an array of them: one column, or several side by side. It
returns a view where the library has one, and otherwise converts only the rows asked for.
"""

import copy
import datetime as dt
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import narwhals.stable.v2 as nw
import numpy as np

from ..errors import DataError, StreamolsError
from .sparse import compressed_rows, compressed_source
from .values import CATEGORY_HINT, Cell, Data, Name, one_of, to_numbers

ColumnReader = Callable[[int, int], np.ndarray]
SMALL = 2**16  # cells; below this, one copy of a frame is quicker than a view of each column
# polars copies a frame on its threads: to wake them costs so many views, and a column of so many rows costs one.
_MANY_COLUMNS, _FEW_ROWS = 6, 4096
_IN_INDEX = -1
# numpy's kind for each type of numbers, by the names that polars and pandas give it, and in lower case pyarrow.
_KINDS = {f"{name}{bits}": name[0].lower() for name in ("Int", "UInt", "Float") for bits in (8, 16, 32, 64)}
_KINDS |= {name.lower(): kind for name, kind in _KINDS.items()} | {"double": "f", "float": "f"}
_LIBRARIES: dict[type, str] = {}


def library_of(data: Data) -> str:
    """The library of an array, frame or series, known without importing any. Subclasses count as their base."""
    if (library := _LIBRARIES.get(type(data))) is None:
        modules = " ".join(base.__module__ for base in type(data).__mro__)
        found = re.search(r"(?<!\S)(numpy|pandas|polars|pyarrow|scipy(?=\.sparse))\b", modules)
        library = _LIBRARIES[type(data)] = found[1] if found else ""
    return library


def _as_array(data: Data) -> np.ndarray:
    array = np.asanyarray(data) if library_of(data) else np.asarray(data, dtype=object)
    if array.dtype == object and set(map(type, array.flat)) <= {float, int, bool}:
        with suppress(OverflowError):  # left for the check that names the cell
            return array.astype(np.float64)
    return np.asarray(array) if isinstance(array, np.matrix) else array


def numpy_kind(series: Data) -> str:
    """The `dtype.kind` that a column's `to_numpy` gives if it has no nulls, known a hundred times as fast as
    narwhals would know it. "?" for the types that need narwhals: pandas' extensions, and others' but for numbers."""
    library = library_of(series)
    if library == "polars":
        return _KINDS.get(type(series.dtype).__name__, "?")
    if library == "pyarrow":
        return _KINDS.get(str(series.type), "?")
    return "O" if not library else dtype.kind if isinstance(dtype := series.dtype, np.dtype) else "?"


def series_source(series: Data, name: Name) -> ColumnReader:
    """A source for one column: a series of any library, an array or a list."""
    if (library := library_of(series)) == "polars" and type(series.dtype).__name__ in _KINDS:
        length, has_gaps = series.len(), series.null_count() and series.dtype.is_float()

        def view(start: int, stop: int) -> np.ndarray:
            part = series if stop - start == length else series.slice(start, stop - start)
            # polars' way from nulls to NaN is six times as slow.
            return to_numbers((part.fill_null(np.nan) if has_gaps else part).to_numpy(), name)

        return view
    if (is_plain := numpy_kind(series) != "?") and library == "pyarrow":
        return lambda start, stop: to_numbers(series[start:stop].to_numpy(zero_copy_only=False), name)
    if is_plain:
        array = series.to_numpy() if library == "pandas" else _as_array(series)
        if array.ndim != 1:
            raise StreamolsError(f"{name!r} must be one column, but its shape is {array.shape}")
        return lambda start, stop: to_numbers(array[start:stop], name, start)
    if library == "pandas" and type(series.dtype).__name__.removesuffix("Dtype") in _KINDS:
        values: Data = getattr(series, "array", series)  # of a nullable type
        return lambda start, stop: values[start:stop].to_numpy(np.float64, na_value=np.nan)
    column = to_series(series)
    if column.dtype in (nw.Categorical, nw.Enum):
        raise DataError(f"it holds categories, not numbers; {CATEGORY_HINT}", name)
    if column.dtype == nw.Array:  # whose `to_numpy` gives several columns
        raise DataError("it holds arrays, not numbers; make a column of each element", name)
    if column.dtype == nw.Datetime and column.dtype.time_zone:
        column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)

    def convert(start: int, stop: int) -> np.ndarray:
        part = column[start:stop]
        if part.dtype.is_decimal():  # through text, since the libraries' casts may round twice
            part = part.cast(nw.String).cast(nw.Float64)
        elif part.dtype.is_numeric() or part.dtype == nw.Boolean:
            part = part.cast(nw.Float64)
        return to_numbers(part.to_numpy(), name, start)

    return convert


def to_series(series: Data) -> Data:
    """A pandas, polars or pyarrow column as a narwhals series."""
    if library_of(series) == "pyarrow" and not hasattr(series, "chunks"):
        import pyarrow

        series = pyarrow.chunked_array([series])
    elif library_of(series) == "pandas" and not hasattr(series, "iloc"):  # an index or an extension array
        import pandas

        series = pandas.Series(series)
    return nw.from_native(series, series_only=True)


def take_rows(data: Data, rows: np.ndarray) -> Data:
    library = library_of(data)
    if not library:
        return [data[row] for row in rows.tolist()]
    return data.take(rows) if library in ("pandas", "pyarrow") else data[rows]


def target_source(data: Data, name: Name, table: "Table") -> ColumnReader:
    """A source for what goes beside a table's features, such as y. A table of one column will do."""
    if table.index is not None:
        table.check_aligned(data, name)
    data = data.toarray() if library_of(data) == "scipy" else data
    shape: Data = getattr(data, "shape", None)
    if not hasattr(data, "__len__") or isinstance(data, str) or shape == ():
        raise StreamolsError(f"{name} must have a value for each row, not one {type(data).__name__}")
    shape = shape or (len(data),)
    if shape[0] != table.length:
        raise DataError(
            f"it has {shape[0]} rows, but X has {table.length}", name, min(shape[0], table.length)
        )
    if len(shape) == 2:
        if shape[1] != 1:
            raise StreamolsError(f"{name} must be one column, but it has {shape[1]}")
        data = (frame := Table(data)).column(*frame.names)
    return series_source(data, name)


class Table:
    """A batch as the caller gave it: a data frame, an array, a sparse matrix, a list of rows or a mapping of
    columns."""

    index: Data = None  # of a pandas frame, or of the pandas series in a mapping
    _is_sparse, _is_whole = False, True

    def __init__(self, data: Data) -> None:
        self.library = library_of(data)
        self.positions: dict[Name, int] = {}
        if self.library in ("pandas", "polars", "pyarrow") and len(getattr(data, "shape", ())) == 2:
            names, self.length = data.column_names if self.library == "pyarrow" else data.columns, len(data)
            # The levels of a pandas index can be asked for by name, but are no features.
            if self.library == "pandas":
                names, self.index = np.asarray(names, object).tolist(), data.index
                self.positions = {name: _IN_INDEX for name in data.index.names if name is not None}
        elif self.library == "scipy":  # an array in all but its storage
            if data.ndim != 2 or data.dtype.kind not in "fiub":
                raise StreamolsError(
                    f"X must have rows and columns of real numbers, not {data.shape} of {data.dtype}"
                )
            self.library, self._is_sparse, data = "numpy", True, compressed_rows(data)
            names, self.length = range(data.shape[1]), data.shape[0]
        elif isinstance(data, list) and data and isinstance(data[0], Mapping):
            raise StreamolsError(
                "X is a list of dicts: make a data frame of it, or learn each with learn_one"
            )
        elif self.library == "numpy" or isinstance(data, list | tuple):
            self.library, data = "numpy", _as_array(data)
            if data.ndim not in (1, 2):
                raise StreamolsError(f"X must have rows and columns, but its shape is {data.shape}")
            data = data[:, None] if data.ndim == 1 else data
            names, self.length = range(data.shape[1]), len(data)
        elif isinstance(data, Mapping):
            if not all(hasattr(column, "__len__") for column in data.values()):
                raise StreamolsError(
                    "X must have a column for each name; one row goes to learn_one or predict_one"
                )
            names, self.length = data, len(next(iter(data.values()), ()))
            for name, column in data.items():
                if len(column) != self.length:
                    raise DataError(f"it has {len(column)} rows, not {self.length}", name)
                if hasattr(column, "iloc"):
                    self.index = column.index if self.index is None else self.index
                    self.check_aligned(column, name)
        else:
            raise StreamolsError(
                f"X must be an array or a pandas, polars or pyarrow table, not a {type(data).__name__}; "
                "for files, streams and lazy frames, see streamols.fit and streamols.predict"
            )
        self.data, self.names = data, tuple(names)
        if len(positions := dict(zip(names, itertools.count()))) < len(names):
            raise DataError("two columns have this name", Counter(self.names).most_common(1)[0][0])
        self.positions |= positions

    def check_aligned(self, column: Data, name: Name) -> None:
        """Rows are matched by position, so two pandas indexes must not say otherwise. A default one says nothing."""
        ours, theirs = self.index, column.index if hasattr(column, "iloc") else None
        if ours is None or theirs is None or ours.equals(theirs) or len(ours) != len(theirs):
            return
        rows = np.arange(len(ours))
        for default, other in ((ours, theirs), (theirs, ours)):
            may_be_shuffled = other.dtype.kind in "iuf"
            if np.array_equal(default, rows) and not (
                may_be_shuffled and np.array_equal(np.sort(other), rows)
            ):
                return
        raise DataError(
            "its pandas index is not X's, and rows are matched by position; align the two, as with "
            ".loc[X.index], or pass .to_numpy() if they are in order already",
            name,
        )

    def without(self, names: Collection[Name]) -> "Table":
        """The table with some of its columns hidden."""
        rest = copy.copy(self)
        rest.names, rest._is_whole = tuple(name for name in self.names if name not in names), False
        return rest

    def take(self, rows: np.ndarray) -> "Table":
        """The table of some of its rows."""
        part, data = copy.copy(self), self.data
        if isinstance(data, Mapping):
            part.data = {name: take_rows(data[name], rows) for name in self.names}
        else:
            part.data = take_rows(data, rows)
        part.length, part.index = len(rows), None
        return part

    def column(self, name: Name, holds: str = "the values") -> Data:
        """A column in its library's type, but pandas' plain numbers as an array. `holds` is for the error."""
        if (position := self.positions.get(name)) is None:
            raise DataError(f"it holds {holds}, but X has no such column", name)
        if self.library == "polars":
            return self.data.get_column(name)
        if self.library == "numpy":
            return self.data[:, [position]].toarray()[:, 0] if self._is_sparse else self.data[:, position]
        if position == _IN_INDEX:
            return self.data.index.get_level_values(name).to_series(index=self.data.index)
        # A series takes fifteen times as long to make. The method is private, so it may be absent.
        array = self.data._get_column_array(position) if hasattr(self.data, "_get_column_array") else None
        return array if type(array) is np.ndarray and array.dtype.kind in "fiu" else self.data[name]

    def sources(self, names: Sequence[Name]) -> list[ColumnReader]:
        """Sources whose columns, end to end, are the named ones."""
        is_all = self._is_whole and names == self.names
        if self._is_sparse:
            rows = self.data if is_all else self.data[:, [self.positions[name] for name in names]]
            return [compressed_source(rows.indptr, rows.indices, rows.data, len(names))]
        if is_all and (block := self._block()) is not None:
            return [lambda start, stop: to_numbers(block[start:stop], None)]
        return [series_source(self.column(name), name) for name in names]

    def _block(self) -> np.ndarray | None:
        """Every column in one numeric array, if that is free or the table is small."""
        data, width = self.data, len(self.names)
        if self.library == "numpy":
            return data if data.dtype.kind in "fiub" else None
        if width < 2 or not 0 < self.length * width <= SMALL * (1 + width // 16):
            return None
        if self.library == "pandas":
            # A read-only result is a view, and a view of several columns holds no categories.
            return view if not (view := data.to_numpy()).flags.writeable and view.dtype.kind == "f" else None
        if self.library == "polars" and width > _MANY_COLUMNS and self.length < _FEW_ROWS:
            are_numbers = all(kind.__name__ in _KINDS for kind in set(map(type, data.dtypes)))
            return data.to_numpy() if are_numbers else None
        if self.library == "pyarrow" and set(map(str, data.schema.types)) <= {"double", "int64"}:
            (whole,) = data.combine_chunks().to_batches() if hasattr(data, "to_batches") else [data]
            return whole.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        return None

    def like(self, columns: Mapping[str, np.ndarray]) -> Data:
        """Columns of the table's length, as a frame of the caller's kind: a dict where that has no names."""
        if self.library == "pandas":
            import pandas

            return pandas.DataFrame(columns, index=self.index, copy=False)
        if self.library in ("polars", "pyarrow"):
            return nw.from_dict(columns, backend=self.library).to_native()  # type: ignore[arg-type]
        return dict(columns)

    def series_like(self, values: np.ndarray, name: Name) -> Data:
        """One column of the table's length, in the caller's kind."""
        if self.library == "pandas":
            import pandas

            return pandas.Series(values, index=self.index, name=name, copy=False)
        if self.library == "polars":
            import polars

            return polars.Series(name if isinstance(name, str) else None, values)
        if self.library == "pyarrow":
            return nw.new_series("", values, backend="pyarrow").to_native()
        return values


STATE = "state"  # the column that holds a table's states


def as_texts(names: Sequence[Name]) -> list[str]:
    """Names as text that still tells them apart."""
    texts = list(map(str, names))
    return texts if len(set(texts)) == len(texts) else list(map(repr, names))


def named_columns(names: Sequence[Name], **tables: np.ndarray | None) -> dict[str, np.ndarray]:
    """The columns of tables that have one for each coefficient, as "params.x" and so on."""
    return {
        f"{kind}.{name}": column
        for kind, table in tables.items()
        if table is not None
        for name, column in zip(as_texts(names), table.T, strict=True)
    }


def frame_of(
    library: str, labels: Mapping[Name, list[Cell]], numbers: Mapping[str, Data], in_utc: Sequence[str] = ()
) -> Data:
    """A frame of results: columns of keys, each made of one type, and then the numbers."""
    backend: Data = one_of("library", library, "polars", "pandas", "pyarrow")
    columns: dict[str, Data] = {str(name): values for name, values in labels.items()}
    if shared := columns.keys() & numbers.keys():
        raise StreamolsError(f"the key column {shared.pop()!r} has the name of one of the results")
    for name, values in columns.items():
        if (kinds := set(map(type, values))) == {int, float} and all(value % 1 == 0 for value in values):
            values = columns[name] = list(map(int, values))
            kinds = {int}
        if len(kinds) > 1:  # a column has one type
            are_floats = kinds == {int, float} and max(map(abs, values)) <= 2**53
            columns[name] = list(map(float, values)) if are_floats else as_texts(values)
        elif kinds == {dt.datetime} and len(zones := {time.tzinfo for time in values} - {None}) > 1:
            zone = next((zone for zone in zones if not isinstance(zone, dt.timezone)), dt.UTC)
            columns[name] = [time.astimezone(zone) for time in values]
        elif kinds == {int} and max(values) >= 2**63:
            is_unsigned = min(values) >= 0 and max(values) < 2**64
            columns[name] = np.array(values, np.uint64) if is_unsigned else as_texts(values)
    frame = nw.from_dict({**columns, **numbers}, backend=backend)
    return (frame.with_columns(nw.col(*in_utc).dt.replace_time_zone("UTC")) if in_utc else frame).to_native()


def term_frame(terms: Sequence[Name], columns: Mapping[str, Sequence[float]], library: str) -> Data:
    """A table with a row for each term; pandas gets the terms as its index."""
    numbers = {name: np.array(values, float) for name, values in columns.items()}
    frame = frame_of(library, {}, {"term": np.array(as_texts(terms), str), **numbers})
    return frame.set_index("term") if library == "pandas" else frame
