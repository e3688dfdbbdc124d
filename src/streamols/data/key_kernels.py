"""From integer keys to small codes, and from codes to an order of the rows.

A hash table is an array `slots` whose length is a power of two, probed linearly. Each slot has two places: a code
plus 1, or 0 if it is free, and then that code's key.
"""

import numpy as np

from ..compiler.grids import integer_at, prefetch
from ..compiler.jit import Floats, Floats2D, Int8s, Ints, ReadOnlyInts, helper, inlined, kernel
from ..compiler.macros import macro
from ..compiler.vectors import Int

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_CACHED_SLOTS = 2**17


@macro
def _mixed(key: Int) -> Int:
    mixed = key * _GOLDEN
    return (mixed ^ (mixed >> 32)) * _GOLDEN >> 24


@inlined
def _slot_of(key: int, slots: Ints) -> int:
    """The slot that has a key, or else the free one where it belongs."""
    slot = _mixed(key) & (len(slots) - 2)
    while integer_at(slots, slot + 1) != key and integer_at(slots, slot):
        slot = (slot + 2) & (len(slots) - 2)
    return slot


@inlined
def _fetch_slot(keys: ReadOnlyInts, row: int, slots: Ints) -> None:
    key = integer_at(keys, min(row + 24, len(keys) - 1))
    prefetch(slots.ctypes.data + 8 * (_mixed(key) & (len(slots) - 2)))


@helper
def _encode_until_full(
    codes: Ints, firsts: Ints, keys: ReadOnlyInts, slots: Ints, row: int, count: int
) -> tuple[int, int]:
    """`encode_integers` from `row` on, until the table should grow. Returns the next row and the count of keys."""
    is_large = len(slots) > 2 * _CACHED_SLOTS
    # A collision costs as much as ten look-ups, so a table that is in the cache and much used is kept nearly empty.
    most = len(slots) // (4 if is_large or len(keys) < 8 * len(slots) else 16)
    while row < len(keys) and count < most:
        if is_large:
            _fetch_slot(keys, row, slots)
        key = integer_at(keys, row)
        slot = _slot_of(key, slots)
        if not integer_at(slots, slot):
            firsts[count] = row
            count += 1
            slots[slot], slots[slot + 1] = count, key
        codes[np.uint64(row)] = integer_at(slots, slot) - 1
        row += 1
    return row, count


@helper
def _extremes(keys: ReadOnlyInts) -> tuple[int, int]:
    lowest = highest = keys[0] if len(keys) else 0
    for row in range(len(keys)):
        lowest, highest = min(lowest, keys[row]), max(highest, keys[row])
    return lowest, highest


@kernel
def encode_integers(codes: Ints, firsts: Ints, keys: ReadOnlyInts) -> int:
    """Number the distinct keys as they first appear, and return how many there are.

    keys, codes: (rows,). firsts: (rows,), of which the start gets the row where each code first appears.
    """
    (lowest, highest), count = _extremes(keys), 0
    if 0 <= highest - lowest < min(4 * len(keys), 2**30):  # few enough to be looked up directly
        known = np.zeros(highest - lowest + 1, np.int32)
        for row in range(len(keys)):
            place = np.uint64(keys[row] - lowest)
            if not known[place]:
                firsts[count] = row
                count += 1
                known[place] = count
            codes[row] = known[place] - 1
        return count
    slots, row = np.zeros(2**14 if len(keys) > 2**10 else 2**8, np.int64), 0
    while True:
        row, count = _encode_until_full(codes, firsts, keys, slots, row, count)
        if row == len(keys):
            return count
        slots = np.zeros(4 * len(slots), np.int64)
        for code in range(count):
            slot = _slot_of(keys[firsts[code]], slots)
            slots[slot], slots[slot + 1] = code + 1, keys[firsts[code]]


@kernel
def fill_slots(slots: Ints, keys: ReadOnlyInts) -> None:
    """Fill an empty hash table, so that the code of keys[i] is i. keys: (distinct,)."""
    for code in range(len(keys)):
        _fetch_slot(keys, code, slots)
        slot = _slot_of(keys[code], slots)
        slots[slot], slots[slot + 1] = code + 1, keys[code]


@kernel
def look_up(codes: Ints, keys: ReadOnlyInts, slots: Ints) -> None:
    """codes[i] = the code of keys[i], or -1 if the table lacks it. keys, codes: (rows,)."""
    for row in range(len(keys)):
        _fetch_slot(keys, row, slots)
        codes[row] = integer_at(slots, _slot_of(keys[row], slots)) - 1


@kernel
def count_codes(counts: Ints, codes: Ints) -> None:
    """counts[codes[i]] += 1. codes: (rows,). counts: (distinct,)."""
    for code in codes:
        counts[code] += 1


@kernel
def place_rows(order: Floats, cursors: Ints, codes: Ints, first_row: int) -> None:
    """Write each row's number into `order`, sorted by code: the last pass of a counting sort.

    codes: (rows,). cursors: (distinct,), the next free place for each code. order: (all the rows,).
    """
    for row in range(len(codes)):
        order[cursors[codes[row]]] = first_row + row
        cursors[codes[row]] += 1


@kernel
def number_rows(places: Ints, cursors: Ints, codes: Ints, counts: Int8s) -> None:
    """Give each row its code's cursor, which first moves on by one if the row counts.

    codes, places: (rows,). cursors: (distinct,). counts: (rows,) of 0 or 1, or empty if every row counts.
    """
    for r in range(len(codes)):
        cursors[codes[r]] += counts[r] if len(counts) else 1
        places[r] = cursors[codes[r]]


@kernel
def deal_rows(out: Floats2D, places: Ints, rows: Floats2D) -> None:
    """out[places[r]] = rows[r]. rows: (rows, columns). places: (rows,)."""
    for r in range(len(rows)):
        for j in range(rows.shape[1]):
            out[places[r], j] = rows[r, j]
