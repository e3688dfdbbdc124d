"""From the caller's memory to a checked block of float64 columns that fits in the cache.

A batch arrives as a table with one line for each column: its address, its stride in bytes and its type.
Column c of the table becomes row c + 1 of the block; row 0 is for a column of ones.
"""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .compile import LANES, Floats2D, Ints, Ints2D, helper, kernel
from .gram import LISTED, NEXT
from .grids import Grid, aligned_zeros, below, floats, pointer, size_of, spans
from .tracing import DOUBLE, formula
from .vectors import VECTOR, Float, Int, any_lane, fma, lane_max, shuffle, smaller, splat

BLOCK = 512
LIMIT = 1e90  # on the size of values and weights, so that a sum of w·z² over 1e18 rows cannot overflow
ADDRESS, STRIDE, TYPE = 0, 1, 2
DTYPES = tuple(map(np.dtype, ("float64", "float32", "int64", "int32", "uint8")))
_MACHINE_TYPES = (DOUBLE, ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.IntType(8))
SPARE_ROWS = LANES + 10  # of a block, after its columns: scratch for its users, and room for a transpose
REFUSED = -1
UNKNOWN = -1.0
_KEPT_COLUMNS = 256
_kept = threading.local()


def scratch_block(columns: int) -> np.ndarray:
    """Memory for a block. It holds nothing between kernel calls, so a thread uses the same again."""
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


@formula
def _copy_one(block: Grid, row: Int, address: Int, code: Int) -> None:
    _for_type(code, lambda known: block.__setitem__((0, row), _read(address, known, vector=False)))


@formula
def _copy_spans(block: Grid, spans_wanted: Int, address: Int, code: Int) -> None:
    def emit(known: int) -> None:
        with cgutils.for_range(address.builder, spans_wanted.ir) as loop:
            row = Int(address.builder, loop.index) * LANES
            spans(block)[0, row] = _read(address + row * DTYPES[known].itemsize, known, vector=True)

    _for_type(code, emit)


@formula
def _copy_square(block: Grid, row: Int, address: Int, stride: Int, code: Int) -> None:
    """Transpose LANES rows of LANES neighbouring values."""

    def emit(known: int) -> None:
        half = LANES // 2
        zipped = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
        vectors = [_read(address + stride * i, known, vector=True) for i in range(LANES)]
        for _ in range(LANES.bit_length() - 1):
            vectors = [shuffle(vectors[i], vectors[i + half], picks) for i in range(half) for picks in zipped]
        for j, vector in enumerate(vectors):
            spans(block)[j, row] = vector

    _for_type(code, emit)


@helper
def load_block(block: Grid, table: Ints2D, start: int, rows: int, length: int) -> None:
    """Copy `rows` rows from `start` on, of the `length` that the table has."""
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
    """List the memory of the block that begins at `start`, as one address for each column."""
    run = 0
    for column in range(len(table)):
        # The columns of a row-major array share one stretch of memory.
        neighbour = column > 0 and table[column, ADDRESS] - table[column - 1, ADDRESS] == 8
        run = run + 1 if neighbour else 0
        ahead[LISTED + column] = (
            table[column, ADDRESS] + start * table[column, STRIDE] + run * 8 * (BLOCK - 1)
        )
    ahead[NEXT] = LISTED


@helper
def pad(block: Grid, columns: int, rows: int) -> None:
    """Fill the column of ones, and make the rest of the last span zero in every column."""
    for r in range(0, rows, LANES):
        spans(block)[0, r] = 1.0
    for r in range(rows, (rows + LANES - 1) & -LANES):
        for j in range(columns + 1):
            block[j, r] = 0.0


@helper
def largest_lane_square(column: Grid, rows: int) -> float:
    """The largest sum of squares that any one lane sees, or infinity if there is a NaN."""
    even = odd = splat(0.0)  # two sums, since one would wait on the latency of each multiply-add
    for r in range(0, rows, LANES):
        even, odd = odd, fma(spans(column)[0, r], spans(column)[0, r], even)
    return np.inf if any_lane(~(even + odd >= 0.0)) else lane_max(even + odd)


@helper
def _mark_missing(block: Grid, j: int, rows: int, missing: Ints) -> bool:
    """Count a column's NaNs, and zero the ones of their rows. False if a value is past the limit."""
    for first in range(0, rows, LANES):
        if any_lane(~(abs(spans(block)[j, first]) <= LIMIT)):
            for r in range(first, first + LANES):
                if abs(block[j, r]) > LIMIT:
                    return False
                if np.isnan(block[j, r]):
                    missing[j] += 1
                    block[0, r] = 0.0
    return True


@helper
def _close_up(block: Grid, columns: int, kept: Ints, rows: int) -> None:
    r = 0
    while r < rows:
        source = kept[r]
        if r + LANES <= rows and kept[r + LANES - 1] == source + LANES - 1:
            for j in range(1, columns + 1):
                spans(block)[j, r] = spans(block)[j, source]
            r += LANES
        else:
            for j in range(1, columns + 1):
                block[j, r] = block[j, source]
            r += 1
    for j in range(1, columns + 1):
        block[j, size_of(block) - 1] = UNKNOWN


@helper
def screen(block: Grid, columns: int, weights: int, rows: int, missing: Ints, kept: Ints) -> int:
    """Check a loaded block, close it up over rows that do not count, and return how many rows remain.

    `weights` is the block's row of weights, or 0. Returns REFUSED for a value past the limit or a negative
    weight. `missing[j]` gains the NaNs in the block's row j, and `missing[0]` the rows that have any.
    If rows were removed, `kept` says where the others stood. The last place in each column's row is left
    holding its `largest_lane_square`, or UNKNOWN.
    """
    pad(block, columns, rows)
    lightest = splat(1.0)
    if weights:
        for r in range(0, rows, LANES):
            lightest = smaller(lightest, spans(block)[weights, r] + (1.0 - spans(block)[0, r]))
    suspect = any_lane(lightest <= 0.0)
    for j in range(1, columns + 1):
        block[j, size_of(block) - 1] = square = largest_lane_square(below(block, j), rows)
        if square > LIMIT * LIMIT:
            suspect = True
            if not _mark_missing(block, j, rows, missing):
                return REFUSED
    if not suspect:
        return rows
    remaining = incomplete = 0
    for r in range(rows):
        weight = block[weights, r] if weights else 1.0
        if weight < 0.0:
            return REFUSED
        incomplete += block[0, r] == 0.0
        kept[remaining] = r
        remaining += (block[0, r] > 0.0) & (weight > 0.0)
    missing[0] += incomplete
    _close_up(block, columns, kept, remaining)
    pad(block, columns, remaining)
    return remaining


@kernel
def copy_rows(
    out: Floats2D,
    origins: Ints,
    places: Ints,
    table: Ints2D,
    first: int,
    length: int,
    memory: Floats2D,
    missing: Ints,
) -> int:
    """Pack the rows that count, with column c at `places[c]` and the weight at place 0.

    Notes where each stood, counting from `first`, unless `origins` is empty; and returns their number or REFUSED.
    """
    block, total, kept = floats(memory), 0, np.empty(BLOCK, np.int64)
    weights = len(table) if len(table) > len(places) else 0
    for start in range(0, length, BLOCK):
        loaded = min(BLOCK, length - start)
        load_block(block, table, start, loaded, length)
        rows = screen(block, len(table), weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        for r in range(rows if len(origins) else 0):
            origins[total + r] = first + start + (r if rows == loaded else kept[r])
        for j in range(len(places) + 1):
            source, place = below(block, j or weights), places[j - 1] if j else 0
            target = below(floats(out), total)
            for r in range(rows):
                target[r, place] = source[0, r]
        total += rows
    return total
