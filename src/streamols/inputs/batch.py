"""A batch as the kernels read it: in pieces, each a table of addresses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from ..kernels.blocks import DTYPES
from ..kernels.screening import LIMIT, REFUSED
from .rows import FEATURES, TARGET, WEIGHT
from .tables import Source
from .values import Name, checked, checked_weight, missing_value

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_PIECE_CELLS = 2**21


def constant(value: float) -> Source:
    return lambda start, stop: np.broadcast_to(value, stop - start)


def array_source(array: np.ndarray) -> Source:
    return lambda start, stop: array[start:stop]


class Piece:
    """A stretch of a batch's rows. It keeps alive the arrays that its table points into."""

    def __init__(self, sources: Sequence[Source], start: int, stop: int) -> None:
        self.start, self.length = start, stop - start
        self.arrays = [source(start, stop) for source in sources]
        cells: list[int] = []
        for array in self.arrays:
            address, stride, code = array.ctypes.data, array.strides[0], _CODES[array.dtype]
            if array.ndim == 1:
                cells += address, stride, code
            else:
                step = array.strides[1]
                for column in range(array.shape[1]):
                    cells += address + column * step, stride, code
        self.table = np.array(cells, np.int64).reshape(-1, 3)

    def columns(self) -> list[np.ndarray]:
        return [column for array in self.arrays for column in (array.T if array.ndim == 2 else [array])]


@dataclass
class Batch:
    """Named features, then the target, then the weights if there are any."""

    names: tuple[Name, ...]
    sources: list[Source]
    length: int
    target: Name = "y"
    weighted: bool = False
    drop: bool = False

    @staticmethod
    def of_arrays(names: tuple[Name, ...], arrays: Sequence[np.ndarray], weighted: bool) -> "Batch":
        return Batch(names, [array_source(array) for array in arrays], len(arrays[0]), weighted=weighted)

    @property
    def labels(self) -> tuple[Name, ...]:
        return (*self.names, self.target, *["w"] * self.weighted)

    @property
    def step(self) -> int:
        """Rows to a piece: enough to hide Python's cost, and few enough that a conversion stays small."""
        return max(4096, _PIECE_CELLS // (len(self.names) + 1))

    def piece(self, start: int, stop: int) -> Piece:
        return Piece(self.sources, start, stop)

    def pieces(self) -> Iterator[Piece]:
        return (self.piece(at, min(at + self.step, self.length)) for at in range(0, self.length, self.step))

    def features(self, names: Sequence[Name], start: int, stop: int) -> np.ndarray:
        """A copy of a range of rows of these features, with 0 for any that the batch lacks."""
        columns = dict(zip(self.names, self.piece(start, stop).columns(), strict=False))
        features = np.empty((stop - start, len(names)))
        for place, name in enumerate(names):
            features[:, place] = columns.get(name, 0.0)
        return features

    def as_packed_rows(self) -> bytes | None:
        """The bytes of (w, y, x...) for each row, or None unless all are ordinary."""
        rows, place = np.empty((self.length, FEATURES + len(self.names))), FEATURES
        arrays = [source(0, self.length) for source in self.sources]
        rows[:, WEIGHT] = arrays.pop() if self.weighted else 1.0
        rows[:, TARGET] = arrays.pop()
        for array in arrays:
            width = array.shape[1] if array.ndim == 2 else 1
            rows[:, place : place + width] = array.reshape(self.length, width)
            place += width
        ordinary = np.abs(rows).max() <= LIMIT and (not self.weighted or rows[:, WEIGHT].min() > 0)
        return rows.tobytes() if ordinary else None

    def incomplete_rows(self) -> np.ndarray:
        """Whether each row has a missing value."""
        return np.concatenate([reduce(or_, map(np.isnan, piece.columns())) for piece in self.pieces()])

    def new_counts(self) -> np.ndarray:
        """Where kernels count what is missing: the rows, and then each column's cells."""
        return np.zeros(len(self.labels) + 1, np.int64)

    def vet(self, piece: Piece, status: int, missing: np.ndarray) -> None:
        """Raise the cause if a kernel refused the piece, or dropped rows that it may not."""
        if status == REFUSED or (missing[0] and not self.drop):
            self.refuse_bad_value(piece)

    def refuse_bad_value(self, piece: Piece) -> None:
        """Raise the error of the piece's first bad value, if it has one."""
        columns, faults = piece.columns(), []
        for position, column in enumerate(columns):
            values = column.astype(np.float64)
            is_weight = self.weighted and position == len(columns) - 1
            bad = (values > LIMIT) | (values < (0.0 if is_weight else -LIMIT))
            if not self.drop:
                bad |= np.isnan(values)
            if bad.any():
                faults.append((int(bad.argmax()), position, is_weight))
        if not faults:
            return
        row, position, is_weight = min(faults)
        value, label, row = float(columns[position][row]), self.labels[position], piece.start + row
        checked_weight(value, row) if is_weight else checked(value, label, row)
        raise missing_value(label, row)
