"""From the caller's memory to a checked block of float64 columns that fits in the cache.

A batch arrives as a table with one line for each column: its address, its stride in bytes and its type.
Column c of the table becomes row c + 1 of the block; row 0 is for a column of ones.
"""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ..compiler.grids import Grid, aligned_zeros, below, floats, pointer, size_of, spans
from ..compiler.jit import LANES, Floats2D, Ints, Ints2D, helper, kernel
from ..compiler.macros import DOUBLE, macro
from ..compiler.vectors import VECTOR, Float, Int, any_lane, fma, lane_max, shuffle, splat, transposed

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


LIMIT = 1e90  # on the size of values and weights, so that a sum of w·z² over 1e18 rows cannot overflow
REFUSED = -1
UNKNOWN = -1.0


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
def _fill_holes(block: Grid, columns: int, weights: int, rows: int, missing: Ints) -> int:
    """Put the last rows in the places of those that do not count, and return how many remain."""
    for first in range((rows - 1) & -LANES, -1, -LANES):
        if any_lane(~(spans(block)[0, first] * spans(block)[weights, first] > 0.0)):
            for r in range(min(first + LANES, rows) - 1, first - 1, -1):
                if not block[0, r] * block[weights, r] > 0.0:
                    missing[0] += block[0, r] == 0.0
                    rows -= 1
                    for j in range(columns + 1):
                        block[j, r] = block[j, rows]
    return rows


@helper
def _close_up(block: Grid, columns: int, weights: int, rows: int, missing: Ints, kept: Ints) -> int:
    """Move the rows that count to the front of the block, in order, and return their number."""
    count = 0
    for first in range(0, rows, LANES):
        if any_lane(~(spans(block)[0, first] * spans(block)[weights, first] > 0.0)):
            for r in range(first, min(first + LANES, rows)):  # with no branch, since gaps come at random
                is_counted, kept[count] = block[0, r] * block[weights, r] > 0.0, r
                missing[0] += block[0, r] == 0.0
                for j in range(1, columns + 1):
                    block[j, count] = block[j, r]
                count += is_counted
        else:
            for j in range(1, columns + 1):
                spans(block)[j, count] = spans(block)[j, first]
            for lane in range(LANES):
                kept[np.uint64(count + lane)] = first + lane
            count += LANES
    return count


@helper
def screen(block: Grid, columns: int, weights: int, rows: int, missing: Ints, kept: Ints) -> int:
    """Check a loaded block, close it up over rows that do not count, and return how many rows remain.

    `weights` is the block's row of weights, or 0. Returns REFUSED for a value past the limit or a negative
    weight. `missing[j]` gains the NaNs in the block's row j, and `missing[0]` the rows that have any.
    If rows were removed, `kept` (BLOCK,) says where the others stood; if it is empty their order does not matter, and
    fewer are moved. The last place in each column's row is left holding its `largest_lane_square`, or UNKNOWN.
    """
    pad(block, columns, rows)
    negative = weightless = splat(1.0) < 0.0
    for r in range(0, rows if weights else 0, LANES):
        weight = spans(block)[weights, r] + (1.0 - spans(block)[0, r])
        negative, weightless = negative | (weight < 0.0), weightless | (weight <= 0.0)
    is_suspect = any_lane(weightless)
    for j in range(1, columns + 1):
        block[j, size_of(block) - 1] = square = largest_lane_square(below(block, j), rows)
        if square > LIMIT * LIMIT:
            is_suspect = True
            if not _mark_missing(block, j, rows, missing):
                return REFUSED
    if any_lane(negative):
        return REFUSED
    if is_suspect:
        if len(kept):
            rows = _close_up(block, columns, weights, rows, missing, kept)
        else:
            rows = _fill_holes(block, columns, weights, rows, missing)
        for j in range(1, columns + 1):
            block[j, size_of(block) - 1] = UNKNOWN
        pad(block, columns, rows)
    return rows


@kernel
def copy_rows(
    out: Floats2D, origins: Ints, places: Ints, table: Ints2D, length: int, memory: Floats2D, missing: Ints
) -> int:
    """Copy a piece's complete rows of positive weight into one array. Returns their number, or REFUSED.

    out: (rows, width); the table's column c goes to `places[c]`, and the weight to place 0.
    origins: (rows,), gains each copied row's position in the piece; or empty, if that is not wanted.
    table, length, memory, missing: as in `accumulate`.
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
            origins[total + r] = start + (r if rows == loaded else kept[r])
        for j in range(len(places) + 1):
            source, place = below(block, j or weights), places[j - 1] if j else 0
            target = below(floats(out), total)
            for r in range(rows):
                target[r, place] = source[0, r]
        total += rows
    return total
