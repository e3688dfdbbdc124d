"""From a trace to a `Path`: a row out for each row in, in the input's order."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from ..errors import StreamolsError
from ..inference.path import Path
from ..inputs.batch import Batch
from ..inputs.design import blank_without_baselines
from ..inputs.values import INTERCEPT, Data, Name
from ..schema import Schema
from ..threads import Ranges, share_rows
from .backend import Backend, Owners
from .delays import Backlog, Column, Delay, known_fits
from .tracing import Trace, predictions_from, trace
from .undo import Undo


class PathRequest(NamedTuple):
    """What `learn_path` was asked for. `queries` gives the batch's rows as queries of a schema's known columns."""

    bse: bool
    residuals: bool
    delay: Delay | None
    queries: Callable[[Schema, Collection[Name]], Batch]
    index: Data
    is_expanding: bool
    keyless: np.ndarray | None = None  # which rows have no key, if any

    def tables(self, some_dropped: bool) -> set[str]:
        asked = {"bse": self.bse, "residual": self.residuals, "exact": some_dropped or self.delay}
        return {"params", "sigma2", "prediction", *(name for name, is_wanted in asked.items() if is_wanted)}


def _rows_of(table: np.ndarray, places: np.ndarray | slice) -> np.ndarray:
    if isinstance(places, slice):
        return table[places]
    rows = np.empty((len(places), table.shape[1]))

    def fill(parts: Ranges) -> None:
        for start, stop in parts:
            table.take(places[start:stop], axis=0, out=rows[start:stop], mode="clip")

    share_rows(fill, len(places) * bool(table.size), 2**20, 4 + table.shape[1])
    return rows


def _foreseen(table: np.ndarray, traced: Trace, length: int) -> np.ndarray:
    """A table of what was foreseen of each row that counted, with NaN for the others."""
    if isinstance(traced.counted, slice):
        return _rows_of(table, traced.after)[:, 0]
    values = np.full(length, np.nan)
    values[traced.counted] = table[traced.places()[traced.counted], 0]
    return values


def _by_column(traced: Trace, names: list[Name]) -> dict[Column, np.ndarray]:
    fits, halves = traced.fits, [(name, half) for name in (INTERCEPT, *traced.labels) for half in (0, 1)]
    return {
        ("sigma2",): fits.sigma2[:-1, 0],
        **{("params", name): column[:-1] for name, column in zip(names, fits.params.T, strict=True)},
        **{("bse", name): column[:-1] for name, column in zip(names, fits.bse.T, strict=False)},
        **{("exact", *half): column[:-1] for half, column in zip(halves, fits.exact.T, strict=True)},
        **{("level", name): present for name, present in traced.presence.items()},
    }


def _with_backlog(traced: Trace, columns: dict[Column, np.ndarray], backlog: Backlog) -> Trace:
    """The trace, with the backlog's fits after its own."""
    if not len(backlog.codes):
        return traced
    tables = {}
    for kind in ("params", "bse", "sigma2", "exact"):
        earlier = [backlog.column(name) for name in columns if name[0] == kind]
        if earlier:
            tables[kind] = np.concatenate([getattr(traced.fits, kind)[:-1], np.column_stack(earlier)])
    presence = {
        name: np.append(present, backlog.column(("level", name)) > 0)
        for name, present in traced.presence.items()
    }
    return traced._replace(fits=traced.fits._replace(**tables), presence=presence)


def path_of(
    backend: Backend, batch: Batch, owners: Owners, request: PathRequest, backlog: Backlog, undo: Undo
) -> tuple[Path, Backlog]:
    """Learn a batch. Returns its path, and the backlog for the next."""
    if request.delay and request.residuals:
        raise StreamolsError(
            "recursive residuals are errors of the very next prediction, so they take no delay"
        )
    traced = trace(backend, batch, owners, request.tables, undo)
    schema, fits, after, features = backend.schema, traced.fits, traced.after, tuple(traced.labels)
    names = schema.method.coefficient_names(traced.labels.values())
    tables = [table[:-1] for table in (fits.params, fits.bse) if table.size]
    blank_without_baselines(schema.design, traced.known, traced.presence.__getitem__, tables)
    if request.delay and batch.length:
        columns = _by_column(traced, names)
        known, earlier, backlog = known_fits(
            backlog, request.delay, owners, batch.times, columns, traced, request.keyless
        )
        after = traced.places() if request.delay == Delay(0, in_time=False) else known
        traced = _with_backlog(traced, columns, earlier)
        fits = traced.fits
        prediction = predictions_from(
            fits.exact, traced.presence, features, request.queries(schema, traced.known), known
        )
    else:
        prediction = _foreseen(fits.prediction, traced, batch.length)
        if fits.exact.size and (unlabelled := batch.unlabelled_rows()).any():
            queries = request.queries(schema, traced.known)
            prediction[unlabelled] = predictions_from(
                fits.exact, traced.presence, features, queries, traced.places()
            )[unlabelled]
    path = Path(
        names,
        _rows_of(fits.params, after),
        _rows_of(fits.sigma2, after)[:, 0],
        prediction,
        _rows_of(fits.bse, after) if request.bse else None,
        _foreseen(fits.residual, traced, batch.length) if request.residuals else None,
        request.index,
        request.is_expanding,
    )
    return path, backlog
