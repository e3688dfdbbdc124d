"""From keys to small codes, and from codes to an order of the rows."""

from typing import Any

import numpy as np

from ..compiler.grids import address_of, floats, prefetch
from ..compiler.jit import Floats, Floats2D, Int8s, Ints, ReadOnlyInts, helper, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@helper
def _home(slots: Any, key: int) -> Any:
    mixed = np.uint64(key) * _GOLDEN
    return np.int64(((mixed ^ (mixed >> np.uint64(32))) * _GOLDEN) >> np.uint64(24)) & (len(slots) - 1)


@helper
def _slot(slots: Any, key: int) -> Any:
    slot = _home(slots, key)
    while slots[slot, 0] and slots[slot, 1] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@helper
def _encode_until_full(
    codes: Ints, firsts: Ints, keys: ReadOnlyInts, slots: Any, row: int, count: int
) -> Any:
    most = len(slots) // (2 if len(slots) > 2**17 else 8)  # few collisions while the table is in cache
    while row < len(keys) and count < most:
        prefetch(address_of(floats(slots)) + 16 * _home(slots, keys[min(row + 24, len(keys) - 1)]))
        slot = _slot(slots, keys[row])
        if not slots[slot, 0]:
            firsts[count] = row
            count += 1
            slots[slot, 0], slots[slot, 1] = count, keys[row]
        codes[row] = slots[slot, 0] - 1
        row += 1
    return row, count


@kernel
def encode_integers(codes: Ints, firsts: Ints, keys: ReadOnlyInts, lowest: int, spread: int) -> int:
    """Number the distinct keys as they first appear, note the row where each does, and return how many.

    A positive `spread` promises that the keys lie in range(lowest, lowest + spread), which is looked up directly.
    """
    count = 0
    if spread:
        known = np.zeros(spread, np.int32)
        for row in range(len(keys)):
            if not known[keys[row] - lowest]:
                firsts[count] = row
                count += 1
                known[keys[row] - lowest] = count
            codes[row] = known[keys[row] - lowest] - 1
        return count
    slots = np.zeros((64, 2), np.int64)  # (code + 1, key)
    row = 0
    while True:
        row, count = _encode_until_full(codes, firsts, keys, slots, row, count)
        if row == len(keys):
            return count
        slots = np.zeros((4 * len(slots), 2), np.int64)
        for code in range(count):
            slot = _slot(slots, keys[firsts[code]])
            slots[slot, 0], slots[slot, 1] = code + 1, keys[firsts[code]]


@kernel
def count_codes(counts: Ints, codes: Ints) -> None:
    for code in codes:
        counts[code] += 1


@kernel
def place_rows(order: Floats, cursors: Ints, codes: Ints, first_row: int) -> None:
    """The last pass of a counting sort: `cursors` holds the next free place for each code."""
    for row in range(len(codes)):
        order[cursors[codes[row]]] = first_row + row
        cursors[codes[row]] += 1


@kernel
def number_rows(places: Ints, cursors: Ints, codes: Ints, counts: Int8s) -> None:
    """Give each row its code's cursor, which first moves on if the row counts. No `counts` means that all do."""
    for r in range(len(codes)):
        cursors[codes[r]] += counts[r] if len(counts) else 1
        places[r] = cursors[codes[r]]


@kernel
def deal_rows(out: Floats2D, places: Ints, rows: Floats2D) -> None:
    for r in range(len(rows)):
        for j in range(rows.shape[1]):
            out[places[r], j] = rows[r, j]
