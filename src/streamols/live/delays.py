"""Labels that come late: which fit each row of a path may use, across calls too.

A path learns every label at once. So it leaves each key its last fits, the one that was known and those that were
not yet due, for the next delayed path to start from. Any other change to the key drops them.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from datetime import timedelta
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ..core.decay_kernels import NEVER
from ..data.times import FARTHEST, duration, nanoseconds_in, out_of_order
from ..data.values import Cell, Name, Saved
from ..errors import StateError, StreamolsError
from ..store.table import Column, StateTable, declare, ranges, split_bytes
from ..store.walk_kernels import find_known, running_maximum
from ..store.walks import bounds_of, numbered

Figure = tuple[Name, ...]  # the name of one number of a fit, such as ("params", "x")
IN_TIME: Figure = ("in_time",)  # 1 if the fit is due at a time, and 0 if after a number of rows


class Delay(NamedTuple):
    length: int  # in rows or nanoseconds
    in_time: bool

    @staticmethod
    def of(delay: Cell) -> Delay:
        if isinstance(length := duration(delay, "delay", least=0), timedelta):
            return Delay(nanoseconds_in(length), True)
        if not isinstance(delay, numbers.Integral) or not 0 <= int(delay) < FARTHEST:
            raise StreamolsError(
                f"delay must be a whole number of rows, or a time such as '5d', not {delay!r}"
            )
        return Delay(int(delay), False)


def _absent(figure: Figure) -> float:
    """What a fit has for a figure that it lacks."""
    return np.nan if figure[0] in ("params", "bse", "sigma2", "nobs") else 0.0


def _has_figure(figure: Figure, values: np.ndarray) -> bool:
    return bool(not np.isnan(values).all() if _absent(figure) else values.any())


class PendingFits(NamedTuple):
    """Some keys' last fits, end to end. A delay in rows counts from the key's last row.

    In the table, a key has its figures' names and the bytes of a row for each fit: when it is due, and its figures.
    """

    lengths: np.ndarray  # (keys,)
    due: np.ndarray  # (fits,)
    figures: dict[Figure, np.ndarray]  # each (fits,)

    def figure(self, name: Figure) -> np.ndarray:
        return self.figures[name] if name in self.figures else np.full(len(self.due), _absent(name))

    @staticmethod
    def of(entries: np.ndarray) -> PendingFits:
        """From some rows of the table's column. A figure that no fit has is left out."""
        lengths, held = np.zeros(len(entries), np.int64), np.flatnonzero(entries)
        names, blobs = zip(*entries[held], strict=True) if len(held) else ((), ())
        widths, kinds = (np.fromiter(map(measure, names), np.int64, len(held)) for measure in (len, id))
        lengths[held] = np.fromiter(map(len, blobs), np.int64, len(held)) // (8 * (1 + widths))
        pending, bounds = PendingFits(lengths, np.empty(lengths.sum(), np.int64), {}), bounds_of(lengths)
        for kind in dict.fromkeys(kinds.tolist()):  # keys whose paths had the same figures
            alike = np.flatnonzero(kinds == kind)
            rows = np.frombuffer(b"".join(map(blobs.__getitem__, alike.tolist())), np.int64)
            due, *columns = rows.reshape(-1, 1 + widths[alike[0]]).T
            fits = ranges(bounds[held[alike]], bounds[held[alike] + 1])
            pending.due[fits] = due
            for name, values in zip(names[alike[0]], columns, strict=True):
                values = values.view(np.float64)
                if _has_figure(name, values[-1:]) or _has_figure(name, values):
                    if len(alike) == len(held):
                        pending.figures[name] = values
                    else:
                        pending.figures.setdefault(name, pending.figure(name))[fits] = values
        return pending

    def entries(self) -> np.ndarray:
        """The inverse of `of`, for keys that each have a fit."""
        rows = np.array([self.due.view(np.float64), *self.figures.values()], np.float64).T
        blobs = split_bytes(rows, self.lengths * rows.shape[1])
        return np.fromiter(zip(repeat(tuple(self.figures)), blobs), object, len(blobs))


def _encode(entries: np.ndarray) -> Saved:
    lengths, due, figures = PendingFits.of(entries)
    columns = [list(item) for item in sorted(figures.items(), key=lambda item: repr(item[0]))]
    return {"codes": np.repeat(np.arange(len(lengths)), lengths), "due": due, "columns": columns}


def _decode(saved: Saved, table: StateTable) -> Iterator[tuple[int, object]]:
    codes, due = saved["codes"], saved["due"]
    figures = {tuple(name): values for name, values in saved["columns"]}
    shapes = {array.shape for array in (codes, due, *figures.values())}
    if shapes != {(len(codes),)} or not codes.dtype == due.dtype == np.int64 or (np.diff(codes) < 0).any():
        raise StateError("the state's delayed fits are not valid")
    codes, lengths = np.unique(codes, return_counts=True)
    return zip(codes.tolist(), PendingFits(lengths, due, figures).entries(), strict=True)


def _merge(ours: np.ndarray, targets: np.ndarray, theirs: np.ndarray) -> None:
    held = np.flatnonzero(theirs)
    ours[targets[held]] = theirs[held]


PENDING = declare(Column("pending", None, _merge, encode=_encode, decode=_decode))


def known_fits(
    earlier: PendingFits,
    delay: Delay,
    codes: np.ndarray,
    times: np.ndarray,
    after: np.ndarray,
    edges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, PendingFits]:
    """For each row of a path, the last fit whose labels were all known by then.

    codes, times, after: (rows,), each row's key, time, and fit after it; a row whose code is -1 passes no time.
    edges: (keys + 1,), the bounds of each key's fits in the path. The `earlier` fits are numbered after those.
    Also returns which fits are now pending; and their lengths and when they are due, with no figures.
    """
    keyed = np.flatnonzero(codes >= 0)
    answer, codes, stops = after.copy(), codes[keyed], np.cumsum(earlier.lengths)
    goes_on = earlier.lengths > 0
    goes_on[goes_on] = earlier.figure(IN_TIME)[stops[goes_on] - 1] == delay.in_time
    # Each key has a queue: its earlier fits, or else its fit from before the path, and then one for each row.
    leads, rows = np.where(goes_on, earlier.lengths, 1), np.bincount(codes, minlength=len(goes_on))
    bounds = bounds_of(leads + rows)
    starts, slots = bounds[:-1], numbered(codes, bounds[:-1] + leads - 1)
    fit, due, now = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64), np.full(bounds[-1], NEVER)
    now[slots] = times[keyed] if delay.in_time else slots - (starts + leads - 1)[codes]
    fit[starts], fit[slots], due[slots] = edges[:-1], after[keyed], now[slots] + max(delay.length, 1)
    carried = ranges(starts[goes_on], (starts + leads)[goes_on])
    entries = np.flatnonzero(np.repeat(goes_on, earlier.lengths))
    fit[carried], due[carried], due[starts] = edges[-1] + entries, earlier.due[entries], NEVER
    if delay.in_time and (is_back := due[slots] < due[slots - 1]).any():
        # Its fit may be gone, and the row before it would hold back every later label.
        raise out_of_order("a delay in time", int(keyed[is_back.argmax()]))
    running_maximum(due, bounds)
    find_known(known := np.empty_like(fit), due, now, bounds)
    answer[keyed] = fit[known[slots]]
    kept, lengths = ranges(known[bounds[1:] - 1], bounds[1:]), bounds[1:] - known[bounds[1:] - 1]
    origins = 0 if delay.in_time else np.repeat(rows, lengths)
    return answer, fit[kept], PendingFits(lengths, due[kept] - origins, {})
