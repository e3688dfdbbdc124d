"""Arrays, data frames and series of any library: reading their columns, and making frames of results.

A source is a function from a range of rows to an array of them: one column, or several side by side. It
returns a view where the library has one, and otherwise converts only the rows asked for.
"""

import copy
import datetime as dt
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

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
# By the names that polars and pandas give them.
_NUMBER_TYPES = {"Float32", "Float64"} | {f"{u}Int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)}


def library_of(data: Data) -> str:
    """The library of a frame or series, known without importing any. Subclasses count as their base."""
    data_type: type = type(data)
    return _library_of_type(data_type)


@lru_cache(maxsize=64)
def _library_of_type(data_type: type) -> str:
    for kind in data_type.__mro__:
        if (library := kind.__module__.partition(".")[0]) in ("numpy", "pandas", "polars", "pyarrow"):
            return library
        if kind.__module__.startswith("scipy.sparse"):
            return "scipy"
    return ""


def _as_array(data: Data) -> np.ndarray:
    array = np.asanyarray(data) if library_of(data) else np.asarray(data, dtype=object)
    if array.dtype == object and set(map(type, array.flat)) <= {float, int, bool}:
        with suppress(OverflowError):  # left for the check that names the cell
            return array.astype(np.float64)
    return np.asarray(array) if isinstance(array, np.matrix) else array


def _plain_type(series: Data, library: str) -> bool:
    """Whether the library's own `to_numpy` gives numbers, with NaN for nulls."""
    if library == "pandas":
        return isinstance(series.dtype, np.dtype)
    if library == "polars":
        return type(series.dtype).__name__ in _NUMBER_TYPES
    return str(series.type).startswith(("double", "float", "int", "uint"))


def holds_plain_numbers(series: Data) -> bool:
    """A quick test of a polars or pyarrow column's type, for where going through narwhals would take longer."""
    return (library := library_of(series)) in ("polars", "pyarrow") and _plain_type(series, library)


def holds_whole_numbers(series: Data) -> bool:
    """Whether a pandas, polars or pyarrow column's `to_numpy` gives integers."""
    library = library_of(series)
    kind = str(series.type if library == "pyarrow" else series.dtype).lower()
    nulls = 0 if library == "pandas" else series.null_count() if library == "polars" else series.null_count
    return _plain_type(series, library) and kind.startswith(("int", "uint")) and not nulls


def _polars_source(series: Data, name: Name) -> ColumnReader:
    length, has_gaps = series.len(), series.null_count() and series.dtype.is_float()

    def view(start: int, stop: int) -> np.ndarray:
        part = series if stop - start == length else series.slice(start, stop - start)
        # Its own way from nulls to NaN is six times as slow.
        return to_numbers((part.fill_null(np.nan) if has_gaps else part).to_numpy(), name)

    return view


def series_source(series: Data, name: Name) -> ColumnReader:
    """A source for one column: a series of any library, an array or a list."""
    library = library_of(series)
    if library in ("", "numpy") or (library == "pandas" and _plain_type(series, library)):
        array = series.to_numpy() if library == "pandas" else _as_array(series)
        if array.ndim != 1:
            raise StreamolsError(f"{name!r} must be one column, but its shape is {array.shape}")
        return lambda start, stop: to_numbers(array[start:stop], name, start)
    if _plain_type(series, library):
        if library == "polars":
            return _polars_source(series, name)
        return lambda start, stop: to_numbers(series[start:stop].to_numpy(zero_copy_only=False), name)
    if library == "pandas" and type(series.dtype).__name__.removesuffix("Dtype") in _NUMBER_TYPES:
        values: Data = getattr(series, "array", series)  # of a nullable type
        return lambda start, stop: values[start:stop].to_numpy(np.float64, na_value=np.nan)
    column = to_series(series)
    if column.dtype in (nw.Categorical, nw.Enum):
        raise DataError(f"it holds categories, not numbers; {CATEGORY_HINT}", name)
    if column.dtype == nw.Datetime and column.dtype.time_zone:
        column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)

    def convert(start: int, stop: int) -> np.ndarray:
        part = column[start:stop]
        if part.dtype.is_decimal():  # through text, since the libraries' own casts may round twice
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


def _index_of(data: Data) -> Data:
    return data.index if library_of(data) == "pandas" and hasattr(data, "iloc") else None


def _refuse_misalignment(ours: Data, theirs: Data, name: Name) -> None:
    """Rows are matched by position, so two pandas indexes must not say otherwise. A default one says nothing."""
    if ours is None or theirs is None or ours is theirs or ours.equals(theirs) or len(ours) != len(theirs):
        return
    rows = np.arange(len(ours))
    for default, other in ((ours, theirs), (theirs, ours)):
        may_be_shuffled = other.dtype.kind in "iuf"
        if np.array_equal(default, rows) and not (may_be_shuffled and np.array_equal(np.sort(other), rows)):
            return
    raise DataError(
        "its pandas index is not X's, and rows are matched by position; align the two, as with "
        ".loc[X.index], or pass .to_numpy() if they are in order already",
        name,
    )


def target_source(data: Data, name: Name, table: "Table") -> ColumnReader:
    """A source for what goes beside a table's features, such as y. A table of one column will do."""
    length = table.length
    table.check_aligned(data, name)
    data = data.toarray() if library_of(data) == "scipy" else data
    shape = getattr(data, "shape", None)
    if not hasattr(data, "__len__") or isinstance(data, str) or shape == ():
        raise StreamolsError(f"{name} must have a value for each row, not one {type(data).__name__}")
    shape = shape or (len(data),)
    if shape[0] != length:
        raise DataError(f"it has {len(data)} rows, but X has {length}", name, min(len(data), length))
    if len(shape) == 2:
        own = Table(data)
        if len(own.names) != 1:
            raise StreamolsError(f"{name} must be one column, but it has {len(own.names)}")
        data = own.column(own.names[0])
    return series_source(data, name)


class Table:
    """A batch as the caller gave it: a data frame, an array, a sparse matrix, a list of rows or a mapping of
    columns."""

    _is_sparse = False

    def __init__(self, data: Data) -> None:
        self.library = library_of(data)
        self.names: tuple[Name, ...]
        self.index = _index_of(data)
        if isinstance(data, list) and data and isinstance(data[0], Mapping):
            raise StreamolsError(
                "X is a list of dicts: make a data frame of it, or learn each with learn_one"
            )
        if isinstance(data, Mapping) and self.library != "scipy":
            if not all(hasattr(column, "__len__") for column in data.values()):
                raise StreamolsError(
                    "X must have a column for each name; one row goes to learn_one or predict_one"
                )
            self.names, self.length = tuple(data), len(next(iter(data.values()), ()))
            for name, column in data.items():
                if len(column) != self.length:
                    raise DataError(f"it has {len(column)} rows, not {self.length}", name)
                if type(column) is not np.ndarray:
                    self.check_aligned(column, name)
                    self.index = _index_of(column) if self.index is None else self.index
        elif self.library == "numpy" or isinstance(data, list | tuple):
            self.library, data = "numpy", _as_array(data)
            if data.ndim not in (1, 2):
                raise StreamolsError(f"X must have rows and columns, but its shape is {data.shape}")
            data = data[:, None] if data.ndim == 1 else data
            self.names, self.length = tuple(range(data.shape[1])), len(data)
        elif self.library == "scipy":  # an array in all but its storage
            if data.ndim != 2 or data.dtype.kind not in "fiub":
                raise StreamolsError(
                    f"X must have rows and columns of real numbers, not {data.shape} of {data.dtype}"
                )
            self.library, self._is_sparse, data = "numpy", True, compressed_rows(data)
            self.names, self.length = tuple(range(data.shape[1])), data.shape[0]
        elif self.library == "pyarrow" and hasattr(data, "column_names"):
            self.names, self.length = tuple(data.column_names), len(data)
        elif self.library and len(shape := getattr(data, "shape", [])) == 2:
            names = np.asarray(data.columns, object) if self.library == "pandas" else data.columns
            self.names, self.length = tuple(names), shape[0]
        else:
            raise StreamolsError(
                f"X must be an array or a pandas, polars or pyarrow table, not a {type(data).__name__}; "
                "for files, streams and lazy frames, see streamols.fit and streamols.predict"
            )
        self.data, self._whole, self._fetched = data, True, dict[Name, Data]()
        self.positions = dict(zip(self.names, range(len(self.names)), strict=True))
        if len(self.positions) < len(self.names):
            raise DataError("two columns have this name", Counter(self.names).most_common(1)[0][0])
        if self.library == "pandas":  # the levels of its index can be asked for by name, but are no features
            levels = (name for name in self.index.names if name is not None)
            self.positions = dict.fromkeys(levels, _IN_INDEX) | self.positions

    def check_aligned(self, column: Data, name: Name) -> None:
        if self.index is not None:
            _refuse_misalignment(self.index, _index_of(column), name)

    def without(self, names: Collection[Name]) -> "Table":
        """The table with some of its columns hidden."""
        rest = copy.copy(self)
        rest.names, rest._whole = tuple(name for name in self.names if name not in names), False
        return rest

    def take(self, rows: np.ndarray) -> "Table":
        """The table of some of its rows."""
        part, data = copy.copy(self), self.data
        if isinstance(data, Mapping):
            part.data = {name: take_rows(data[name], rows) for name in self.names}
        else:
            part.data = take_rows(data, rows)
        part.length, part.index, part._fetched = len(rows), None, {}
        return part

    def column(self, name: Name) -> Data:
        """A column in its own library's type."""
        if self._is_sparse:
            return self.data[:, [self.positions[name]]].toarray()[:, 0]
        if self.library == "polars":
            return self.data.get_column(name)
        if self.library != "pandas":
            return self.data[:, self.positions[name]] if self.library == "numpy" else self.data[name]
        if self.positions.get(name) == _IN_INDEX:
            return self.data.index.get_level_values(name).to_series(index=self.data.index)
        if name not in self._fetched:  # pandas is slow to hand over a column
            self._fetched[name] = self.data[name]
        return self._fetched[name]

    def sources(self, names: Sequence[Name]) -> list[ColumnReader]:
        """Sources whose columns, end to end, are the named ones."""
        if self._is_sparse:
            is_all = self._whole and names == self.names
            rows = self.data if is_all else self.data[:, [self.positions[name] for name in names]]
            return [compressed_source(rows.indptr, rows.indices, rows.data, len(names))]
        if self._whole and names == self.names and (block := self._block()) is not None:
            return [lambda start, stop: to_numbers(block[start:stop], None)]
        return [series_source(self.column(name), name) for name in names]

    def _block(self) -> np.ndarray | None:
        """Every column in one numeric array, if that is free or the table is small."""
        if self.library == "numpy":
            return self.data if self.data.dtype.kind in "fiub" else None
        if not 0 < self.length * len(self.names) <= SMALL * (1 + len(self.names) // 16):
            return None
        data = self.data
        if self.library == "pandas":
            # A read-only result is a view, and a view of several columns holds no categories.
            view = data.to_numpy() if len(self.names) > 1 else None
            if view is not None and not view.flags.writeable and view.dtype.kind == "f":
                return view
            kinds = set(data.dtypes.to_numpy())
            plain = all(isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in kinds)
            return data.to_numpy(np.float64) if plain else None
        if self.library == "polars" and len(self.names) > _MANY_COLUMNS and self.length < _FEW_ROWS:
            return data.to_numpy() if {type(kind).__name__ for kind in data.dtypes} <= _NUMBER_TYPES else None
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
            import pyarrow

            return pyarrow.chunked_array([values])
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
    library: str,
    labels: Mapping[Name, list[Cell]],
    numbers: Mapping[str, Data],
    in_utc: Sequence[str] = (),
) -> Data:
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
