"""Two-dimensional views of memory, indexed `grid[i, j]` inside kernels.

A matrix of pairs is an array of shape (size + 3, 2, stride): each row holds its high parts, then its low
parts. With one more axis it holds LANES separate matrices, a cell of each side by side. Work along a row goes
through `spans`, which yields LANES columns of one matrix or one column of LANES matrices, so the same loop
is vectorised in both layouts.

A grid does not keep its memory alive: make grids only of a kernel's arguments.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .double_double import DoubleDouble, exact
from .jit import LANES, helper
from .macros import DOUBLE, INT, Array, Composite, macro, overload_operator
from .vectors import VECTOR, Float, Int, alike, counting, lane, lane_sum, splat, truncated

EXTRA_ROWS = 3  # a matrix is followed by a row of tallies, one of magnitudes and one of scratch


def data_address(array: np.ndarray) -> int:
    """`array.ctypes.data` in a sixth of the time. In numpy's C struct it is the first field after Python's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def aligned_zeros(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line; a vector that straddles two lines costs twice as much to load."""
    memory = np.zeros(math.prod(shape) + 8)
    return np.ndarray(shape, np.float64, memory, -data_address(memory) % 64)


def matrix_stack(size: int, count: int) -> np.ndarray:
    """`count` zero matrices that lie end to end."""
    return aligned_zeros(count, size + EXTRA_ROWS, 2, -(-size // LANES) * LANES)


def new_matrices(size: int, count: int = 1) -> np.ndarray:
    """The first of a `matrix_stack`; kernels reach the others with `nth`."""
    return matrix_stack(size, count)[0]


def new_lane_matrices(size: int, count: int = 1) -> np.ndarray:
    """`count` matrices of LANES states each; kernels take the first."""
    return aligned_zeros(count, size + EXTRA_ROWS, 2, size, LANES)


def pointer(address: Int, kind: ir.Type) -> ir.Value:
    return address.builder.inttoptr(address.ir, kind.as_pointer())


@dataclass
class Grid(Composite):
    address: Any
    stride: Any  # bytes from a row to the next, or from high parts to low parts
    size: Any
    paired: bool = False
    laned: bool = False
    spanning: bool = False
    narrowed: bool = False  # to one lane of a laned matrix

    def split(self) -> tuple[tuple[bool, ...], Sequence[Any]]:
        return (self.paired, self.laned, self.spanning, self.narrowed), alike(
            self.address, self.stride, self.size
        )

    @classmethod
    def join(cls, form: tuple[bool, ...], parts: Sequence[Any]) -> Grid:
        return cls(parts[0], parts[1], parts[2], *form)

    def _pointers(self, i: Any, j: Any) -> list[ir.Value]:
        cell = below(self, i).address + j * (8 * LANES if self.laned or self.narrowed else 8)
        kind = VECTOR if self.laned or self.spanning else DOUBLE
        return [pointer(part, kind) for part in ([cell, cell + self.stride] if self.paired else [cell])]

    def __getitem__(self, index: tuple[Any, Any]) -> Any:
        builder = self.address.builder
        parts = [Float(builder, builder.load(at, align=8)) for at in self._pointers(*index)]
        return DoubleDouble(*parts) if self.paired else parts[0]

    def __setitem__(self, index: tuple[Any, Any], value: Any) -> None:
        builder = self.address.builder
        parts = [exact(value).high, exact(value).low] if self.paired else [value]
        for part, at in zip(parts, self._pointers(*index), strict=True):
            number = alike(part, Float(builder, DOUBLE(0)))[0]
            builder.store((splat(number) if self.laned or self.spanning else number).ir, at, align=8)


overload_operator(operator.getitem, 2)
overload_operator(operator.setitem, 3)


@macro
def matrix(array: Array) -> Grid:
    """A view of what `new_matrices` or `new_lane_matrices` made."""
    laned = len(array.shape) == 4
    stride = array.shape[2] * (8 * LANES if laned else 8)
    return Grid(array.address, stride, array.shape[0] - EXTRA_ROWS, paired=True, laned=laned)


@macro
def floats(array: Array) -> Grid:
    """A view of a float64 array of two dimensions, or of one dimension as its row 0."""
    return Grid(array.address, array.shape[-1] * 8, array.shape[-1])


@macro
def packed_rows(buffer: Array, width: Int) -> Grid:
    """A view of bytes that hold rows of `width` floats."""
    return Grid(buffer.address, width * 8, width)


@macro
def below(grid: Grid, rows: Any) -> Grid:
    """The grid whose row 0 is this one's row `rows`."""
    return replace(grid, address=grid.address + grid.stride * rows * (2 if grid.paired else 1))


@macro
def moved(grid: Grid, address: Int) -> Grid:
    return replace(grid, address=address)


@macro
def nth(grid: Grid, n: Int) -> Grid:
    """The matrix that lies `n` matrices further on."""
    return below(grid, (grid.size + EXTRA_ROWS) * n)


@macro
def size_of(grid: Grid) -> Int:
    return grid.size


@macro
def tallies(grid: Grid) -> Grid:
    return below(grid, grid.size)


@macro
def magnitudes(grid: Grid) -> Grid:
    return below(grid, grid.size + 1)


@macro
def scratch(grid: Grid) -> Grid:
    return below(grid, grid.size + 2)


@macro
def highs(grid: Grid) -> Grid:
    """The high parts of a matrix, as a matrix of floats."""
    return replace(grid, stride=grid.stride * 2, paired=False)


@macro
def paired(grid: Grid) -> Grid:
    """Rows of floats taken two by two, as high and low parts."""
    return replace(grid, paired=True)


@macro
def one_lane(grid: Grid, index: Int) -> Grid:
    """One of a laned matrix's states, cell by cell."""
    return replace(grid, address=grid.address + index * 8, laned=False, narrowed=True)


@macro
def spans(grid: Grid) -> Grid:
    return replace(grid, spanning=True)


@macro
def integer_at(array: Array, index: Int) -> Int:
    """`array[index]`, without the test for an index from the end."""
    return Int(index.builder, index.builder.load(pointer(array.address + index * 8, INT)))


def _gathered(grid: Grid, rows: list[Int], j: Int) -> Any:
    if grid.paired:
        low_parts = replace(highs(grid), address=grid.address + grid.stride)
        return DoubleDouble(_gathered(highs(grid), rows, j), _gathered(low_parts, rows, j))
    builder, vector = grid.address.builder, ir.Constant(VECTOR, ir.Undefined)
    for i, row in enumerate(rows):
        vector = builder.insert_element(vector, grid[row, j].ir, INT(i))
    return Float(builder, vector)


@macro
def gather(grid: Grid, rows: Float | Int, j: Int) -> Any:
    """Column j of a grid, from one row or from a different row in each lane."""
    if isinstance(rows, Int):
        return grid[rows, j]
    indices = truncated(rows)
    return _gathered(grid, [lane(indices, i) for i in range(LANES)], j)


@macro
def gather_lanes(grid: Grid, rows: Array, first: Int, j: Int) -> Any:
    """`gather`, from the rows that an array of integers lists from `first` on."""
    return _gathered(grid, [integer_at(rows, first + i) for i in range(LANES)], j)


@macro
def scatter(grid: Grid, rows: Float, j: Int, vector: Float) -> None:
    indices = truncated(rows)
    for i in range(LANES):
        grid[lane(indices, i), j] = lane(vector, i)


@macro
def address_of(grid: Grid) -> Int:
    return grid.address


@macro
def prefetch(address: Int) -> None:
    """Ask for memory that will be read soon. Any address is safe."""
    builder, word, target = address.builder, ir.IntType(32), pointer(address, ir.IntType(8))
    signature = ir.FunctionType(ir.VoidType(), [target.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [target, word(0), word(3), word(1)])


@macro
def _step(grid: Grid) -> Int:
    return alike(1 if grid.laned else LANES, grid.size)[0]


@macro
def span_columns(grid: Grid, j: Int) -> Any:
    """The column that each lane of the span at j belongs to."""
    return splat(alike(j, 0.0)[0]) if grid.laned else counting(j)


@macro
def span_total(grid: Grid, vector: Float) -> Float:
    """The sum over the columns of a span."""
    return vector if grid.laned else lane_sum(vector)


@helper
def span_range(grid: Grid, start: int, stop: int) -> range:
    """The spans that cover columns start to stop. They are aligned, so they may reach a little further."""
    return range(start & -_step(grid), stop, _step(grid))
