"""Labels that come late: which fit each row of a path may use, across calls too."""

from __future__ import annotations

import numbers
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from ..errors import StateError, StreamolsError
from ..inputs.times import FARTHEST, duration, nanoseconds_in, out_of_order
from ..inputs.values import Cell, Name, Saved
from ..kernels.fading import NEVER
from ..kernels.walk import find_known, running_maximum
from .backend import Owners, ranges
from .tracing import Trace, bounds_of, numbered

Column = tuple[Name, ...]  # such as ("params", "x")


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


class Backlog(NamedTuple):
    """The last fits of earlier paths. For each key: the one that was known, and then those that were not yet.

    A delay in rows counts from the key's last row. The entries are in order of their keys' codes.
    """

    in_time: bool
    codes: np.ndarray
    due: np.ndarray
    columns: dict[Column, np.ndarray]

    @staticmethod
    def empty(in_time: bool = False) -> Backlog:
        return Backlog(in_time, np.empty(0, np.int64), np.empty(0, np.int64), {})

    def column(self, name: Column) -> np.ndarray:
        """A column that came later is NaN as a figure, and 0 as a coefficient or a level."""
        default = 0.0 if name[0] in ("exact", "level") else np.nan
        return self.columns[name] if name in self.columns else np.full(len(self.codes), default)

    def chosen(self, rows: np.ndarray, codes: np.ndarray) -> Backlog:
        return Backlog(
            self.in_time, codes, self.due[rows], {name: values[rows] for name, values in self.columns.items()}
        )

    def spans(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.searchsorted(self.codes, codes), np.searchsorted(self.codes, codes, "right")

    def take(self, codes: np.ndarray) -> Backlog:
        if not len(self.codes):
            return self
        starts, stops = self.spans(codes)
        return self.chosen(ranges(starts, stops), np.repeat(np.arange(len(codes)), stops - starts))

    def export(self) -> Saved:
        return {
            "in_time": self.in_time,
            "codes": self.codes,
            "due": self.due,
            "columns": [list(item) for item in self.columns.items()],
        }

    @staticmethod
    def restore(saved: Saved) -> Backlog:
        codes, due, columns = (
            saved["codes"],
            saved["due"],
            {tuple(name): values for name, values in saved["columns"]},
        )
        shapes = {array.shape for array in (codes, due, *columns.values())}
        if (
            shapes != {(len(codes),)}
            or not codes.dtype == due.dtype == np.int64
            or (np.diff(codes) < 0).any()
        ):
            raise StateError("the state's delayed fits are not valid")
        return Backlog(bool(saved["in_time"]), codes, due, columns)


def known_fits(
    backlog: Backlog,
    delay: Delay,
    owners: Owners,
    times: np.ndarray,
    columns: dict[Column, np.ndarray],
    traced: Trace,
    keyless: np.ndarray | None,
) -> tuple[np.ndarray, Backlog, Backlog]:
    """For each row, the last fit whose labels were all known by then. `columns` hold the path's fits.

    Fits are numbered through the path's and then the earlier backlog's. Both backlogs are returned, old and new.
    """
    firsts, answer = traced.bounds[:-1], traced.places().copy()
    own = slice(None) if keyless is None else ~keyless  # the others pass no time for any key
    after, codes = answer[own], owners.all_codes(len(answer))[own]
    targets, count = owners.targets, len(next(iter(columns.values())))
    old = backlog if backlog.in_time == delay.in_time else Backlog.empty(delay.in_time)
    starts, stops = old.spans(targets)
    # A key that has learned in some other way since has all its labels.
    goes_on = stops > starts
    for name in (name for name in columns if name[0] == "exact" and not name[2]) if len(old.codes) else ():
        goes_on &= np.isclose(
            old.column(name)[stops - 1], columns[name][firsts], rtol=1e-6, atol=1e-12, equal_nan=True
        )
    leads, rows = np.where(goes_on, stops - starts, 1), np.bincount(codes, minlength=len(targets))
    bounds = bounds_of(leads + rows)
    slots, fit, due = (
        numbered(codes, bounds[:-1] + leads - 1),
        np.empty(bounds[-1], np.int64),
        np.empty(bounds[-1], np.int64),
    )
    now = np.full(bounds[-1], NEVER)
    now[slots] = times[own] if delay.in_time else slots - (bounds[:-1] + leads - 1)[codes]
    fit[bounds[:-1]], fit[slots], due[slots] = firsts, after, now[slots] + max(delay.length, 1)
    carried, entries = (
        ranges(bounds[:-1][goes_on], (bounds[:-1] + leads)[goes_on]),
        ranges(starts[goes_on], stops[goes_on]),
    )
    fit[carried], due[carried], due[bounds[:-1]] = count + entries, old.due[entries], NEVER
    if delay.in_time and (is_back := due[slots] < due[slots - 1]).any():
        # Its fit may be gone, and the row before it would hold back every later label.
        raise out_of_order("a delay in time", int(np.arange(len(answer))[own][is_back.argmax()]))
    running_maximum(due, bounds)
    known = np.empty_like(fit)
    find_known(known, due, now, bounds)

    kept, lengths = ranges(known[bounds[1:] - 1], bounds[1:]), bounds[1:] - known[bounds[1:] - 1]
    others = np.flatnonzero(~np.isin(old.codes, targets))
    fits = np.append(fit[kept], count + others)
    new = Backlog(
        delay.in_time,
        np.append(np.repeat(targets, lengths), old.codes[others]),
        np.append(due[kept] - (0 if delay.in_time else np.repeat(rows, lengths)), old.due[others]),
        {name: gathered(values, old.column(name), fits) for name, values in columns.items()},
    )
    order = np.argsort(new.codes, kind="stable")
    answer[own] = fit[known[slots]]
    return answer, old, new.chosen(order, new.codes[order])


def gathered(own: np.ndarray, earlier: np.ndarray, fits: np.ndarray) -> np.ndarray:
    """Entries of a path's column, or past its end of a backlog's."""
    values = own[np.minimum(fits, len(own) - 1)].astype(np.float64, copy=False)
    values[fits >= len(own)] = earlier[fits[fits >= len(own)] - len(own)]
    return values
