"""Sorting a batch's rows by key, each key's in their order of arrival."""

import numpy as np

from ..data.key_kernels import deal_rows, number_rows
from ..data.packed import Packed
from ..store.table import Codes, Owners, Segments
from ..threads import Ranges, share_rows

_ALL_COUNT = np.empty(0, np.int8)


def bounds_of(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(counts))


def numbered(codes: np.ndarray, cursors: np.ndarray, counts: np.ndarray = _ALL_COUNT) -> np.ndarray:
    """For each row, its code's cursor plus the rows of that code which have counted so far."""
    places = np.empty(len(codes), np.int64)
    number_rows(places, cursors.copy(), codes, counts)
    return places


def segments_of(packed: Packed, counted: Codes, owners: Owners, length: int) -> tuple[Segments, Codes]:
    """The packed rows, which start with a spare one, sorted by key; and the place of the fit after each row."""
    if len(owners.targets) == 1 and isinstance(counted, slice):
        return Segments(packed, owners.targets, np.array([0, len(packed)])), slice(1, len(packed))
    codes, counts = owners.all_codes(length), np.zeros(0 if isinstance(counted, slice) else length, np.int8)
    counts[counted] = 1
    bounds = bounds_of(np.bincount(codes[counted], minlength=len(owners.targets)) + 1)
    after = numbered(codes, bounds[:-1], counts)
    if len(owners.targets) > 1:
        rows, places, given = np.empty((bounds[-1], packed.layout.width)), after[counted], packed[1:]
        rows[bounds[:-1]] = 0.0

        def deal(parts: Ranges) -> None:
            for start, stop in parts:
                deal_rows(rows, places[start:stop], given.rows[start:stop])

        share_rows(deal, len(given), 2**20, 10)
        times = np.zeros(len(rows) * bool(len(packed.times)), np.int64)
        if len(times):
            times[places] = given.times
        packed = Packed(packed.layout, rows, times, packed.weighted)
    return Segments(packed, owners.targets, bounds), after
