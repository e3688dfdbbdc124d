"""From the caller's memory to a block of float64 columns that fits in the cache.

A batch arrives as a table with one line for each column: its address, its stride in bytes and its type.
Column c of the table becomes row c + 1 of the block; row 0 is for a column of ones.
"""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..compiler.grids import Grid, aligned_zeros, below, pointer, spans
from ..compiler.jit import LANES, Ints, Ints2D, helper
from ..compiler.macros import DOUBLE, macro
from ..compiler.vectors import VECTOR, Float, Int, shuffle, transposed
from .gram import LISTED, NEXT

BLOCK = 512
ADDRESS, STRIDE, TYPE = 0, 1, 2
DTYPES = tuple(map(np.dtype, ("float64", "float32", "int64", "int32", "uint8")))
_MACHINE_TYPES = (DOUBLE, ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(8))
SPARE_ROWS = LANES + 10  # of a block, after its columns: scratch for its users, and room for a transpose
_NARROW = min(4, LANES)
_KEPT_COLUMNS = 256
_kept = threading.local()


def scratch_block(columns: int) -> np.ndarray:
    """Work space (1 + columns + SPARE_ROWS, BLOCK + 8) for a block, which a thread reuses from call to call."""
    block: np.ndarray | None = getattr(_kept, "block", None)
    if block is None or len(block) <= columns + SPARE_ROWS:
        block = aligned_zeros(1 + columns + SPARE_ROWS, BLOCK + 8)  # the 8 keep rows off the same cache sets
        if columns <= _KEPT_COLUMNS:
            _kept.block = block
    return block


def _read(address: Int, code: int, vector: bool) -> Float:
    builder, element = address.builder, _MACHINE_TYPES[code]
    value = builder.load(pointer(address, ir.VectorType(element, LANES) if vector else element), align=1)
    convert = {"f": builder.fpext, "i": builder.sitofp, "u": builder.uitofp}[DTYPES[code].kind]
    return Float(builder, value if element == DOUBLE else convert(value, VECTOR if vector else DOUBLE))


def _for_type(code: Int, emit: Any) -> None:
    """Emit one copy of some work for each type, and choose between them at run time."""
    builder = code.builder
    for candidate in range(len(DTYPES)):
        with builder.if_then(builder.icmp_signed("==", code.ir, code.ir.type(candidate))):
            emit(candidate)


@macro
def _copy_one(block: Grid, row: Int, address: Int, code: Int) -> None:
    _for_type(code, lambda known: block.__setitem__((0, row), _read(address, known, vector=False)))


@macro
def _copy_spans(block: Grid, spans_wanted: Int, address: Int, code: Int) -> None:
    def emit(known: int) -> None:
        with cgutils.for_range(address.builder, spans_wanted.ir) as loop:
            row = Int(address.builder, loop.index) * LANES
            spans(block)[0, row] = _read(address + row * DTYPES[known].itemsize, known, vector=True)

    _for_type(code, emit)


@macro
def _copy_square(block: Grid, row: Int, address: Int, stride: Int, code: Int) -> None:
    """Transpose LANES rows of LANES neighbouring values."""

    def emit(known: int) -> None:
        vectors = [_read(address + stride * i, known, vector=True) for i in range(LANES)]
        for j, vector in enumerate(transposed(vectors)):
            spans(block)[j, row] = vector

    _for_type(code, emit)


@macro
def _copy_narrow(block: Grid, spans_wanted: Int, address: Int, width: Int) -> None:
    """Split rows of a few float64 values with no gaps between, for which a whole square would be wasted."""
    builder = address.builder
    for known in range(2, _NARROW + 1):
        with (
            builder.if_then(builder.icmp_signed("==", width.ir, width.ir.type(known))),
            cgutils.for_range(builder, spans_wanted.ir) as loop,
        ):
            row = Int(builder, loop.index) * LANES
            source = pointer(address + row * (8 * known), ir.VectorType(DOUBLE, known * LANES))
            values = Float(builder, builder.load(source, align=1))
            for j in range(known):
                spans(block)[j, row] = shuffle(values, values, range(j, known * LANES, known))


@helper
def load_block(block: Grid, table: Ints2D, start: int, rows: int, length: int) -> None:
    """Copy `rows` rows of a piece, from `start` on, into the block as float64.

    table: (columns, 3), each column's address, stride and type. length: the piece's rows, past which nothing is read.
    """
    column = 0
    while column < len(table):
        stride, code = table[column, STRIDE], table[column, TYPE]
        address, itemsize = table[column, ADDRESS] + start * stride, (8, 4, 8, 4, 1)[code]
        run = 1  # columns that are neighbours in memory, as in a row-major array
        while (
            run < min(LANES, len(table) - column)
            and table[column + run, ADDRESS] == table[column, ADDRESS] + run * itemsize
            and table[column + run, STRIDE] == stride
            and table[column + run, TYPE] == code
        ):
            run += 1
        out, done = below(block, column + 1), 0
        if stride == itemsize:
            run, done = 1, rows & -LANES
            _copy_spans(out, done // LANES, address, code)
        elif code == 0 and stride == 8 * run and run <= _NARROW:
            done = rows & -LANES
            _copy_narrow(out, done // LANES, address, run)
        elif stride > itemsize:
            # A short run reads on into later rows, so it stops short of the last ones. What it writes
            # beyond its own columns is overwritten by theirs.
            done = max(0, min(rows, length - start - LANES)) & -LANES
            for r in range(0, done, LANES):
                _copy_square(out, r, address + r * stride, stride, code)
        for j in range(run):
            for r in range(done, rows):
                _copy_one(below(out, j), r, address + j * itemsize + r * stride, code)
        column += run


@helper
def list_ahead(ahead: Ints, table: Ints2D, start: int) -> None:
    """Put in `ahead` the address of each column of the next block, which begins at row `start`, for prefetching."""
    run = 0
    for column in range(len(table)):
        # The columns of a row-major array share one stretch of memory.
        neighbour = column > 0 and table[column, ADDRESS] - table[column - 1, ADDRESS] == 8
        run = run + 1 if neighbour else 0
        ahead[LISTED + column] = (
            table[column, ADDRESS] + start * table[column, STRIDE] + run * 8 * (BLOCK - 1)
        )
    ahead[NEXT] = LISTED
