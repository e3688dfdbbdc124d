"""From keys to small codes, and from codes to an order of the rows."""

from typing import Any

import numpy as np

from .compile import Floats, Ints, ReadOnlyInts, helper, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@helper
def _slot(slots: Any, key: int) -> Any:
    mixed = np.uint64(key) * _GOLDEN
    slot = np.int64(((mixed ^ (mixed >> np.uint64(32))) * _GOLDEN) >> np.uint64(24)) & (len(slots) - 1)
    while slots[slot, 0] and slots[slot, 1] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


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
    for row in range(len(keys)):
        slot = _slot(slots, keys[row])
        if not slots[slot, 0]:
            firsts[count] = row
            count += 1
            slots[slot, 0], slots[slot, 1] = count, keys[row]
        codes[row] = slots[slot, 0] - 1
        if count * (2 if count > 2**15 else 8) > len(slots):  # few collisions while the table is in cache
            old, slots = slots, np.zeros((4 * len(slots), 2), np.int64)
            for entry in range(len(old)):
                if old[entry, 0]:
                    slot = _slot(slots, old[entry, 1])
                    slots[slot, 0], slots[slot, 1] = old[entry, 0], old[entry, 1]
    return count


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
