"""The fit after every row of a batch, for any backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import StreamolsError
from ..inputs.batch import Batch
from ..inputs.values import Name
from ..kernels.groups import predict_by_group
from ..kernels.hashing import deal_rows, number_rows
from ..states.cells import Fits
from ..states.packed import Packed, pack
from ..threads import Ranges, share_rows
from .backend import Backend, Owners, Segments
from .undo import Undo

MOST_FEATURES = 1024  # every lane has matrices of its own
_ALL_COUNT = np.empty(0, np.int8)


class Trace(NamedTuple):
    """The fits at every place of some segments, and where each of a batch's rows stands among them."""

    known: tuple[Name, ...]
    labels: Mapping[Name, Name]
    fits: Fits
    presence: dict[Name, np.ndarray]  # at which places the state has each level
    bounds: np.ndarray
    after: np.ndarray | slice  # each row's fit after it
    counted: np.ndarray | slice  # the rows that were learned

    def places(self) -> np.ndarray:
        return np.arange(len(self.fits.params))[self.after] if isinstance(self.after, slice) else self.after


def bounds_of(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(counts))


def numbered(codes: np.ndarray, cursors: np.ndarray, counts: np.ndarray = _ALL_COUNT) -> np.ndarray:
    """For each row, its code's cursor plus the rows of that code which have counted so far."""
    places = np.empty(len(codes), np.int64)
    number_rows(places, cursors.copy(), codes, counts)
    return places


def _segments(
    packed: Packed, counted: np.ndarray | slice, owners: Owners, length: int
) -> tuple[Segments, np.ndarray | slice]:
    """The packed rows in order of their owners, and `Trace.after`. They start with a spare row."""
    if len(owners.targets) == 1 and isinstance(counted, slice):
        return Segments(packed, owners.targets, np.array([0, len(packed)])), slice(1, -1)
    codes, counts = owners.all_codes(length), _ALL_COUNT
    if not isinstance(counted, slice):
        counts = np.zeros(length, np.int8)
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


def trace(
    backend: Backend, batch: Batch, owners: Owners, wanted: Callable[[bool], set[str]], undo: Undo
) -> Trace:
    """Learn a batch, keeping the fit at each row. `wanted` names the tables, given whether any row is dropped."""
    before = backend.schema
    joined = backend.schema_for(batch.names, batch.ledger)
    packed, counted, dropped = pack(batch, joined.layout, lead=1)
    schema = (joined if len(packed) > 1 else before).noted(dropped)
    backend.set_schema(schema, undo)
    segments, after = _segments(packed.laid_out(schema.layout), counted, owners, batch.length)
    presence = {name: backend.presence(segments, name) for name in schema.design.levels(schema.layout.names)}
    if len(segments.targets) == 1 and before.spec.window:  # levels that have left a lone window are gone
        presence = {name: present for name, present in presence.items() if present.any()}
    levels = set(schema.design.levels(schema.layout.names))
    known = tuple(name for name in schema.layout.names if name not in levels or name in presence)
    labels = schema.design.fitted(known)
    if len(labels) > MOST_FEATURES:
        raise StreamolsError(f"a path of {len(labels):,} features is past the limit of {MOST_FEATURES:,}")
    rule = schema.method.rule(labels)
    fits = Fits.room_for(len(segments.table) + 1, len(labels), rule, wanted(dropped.n_missing > 0))
    backend.walk(segments, tuple(labels), fits, undo)
    if presence:
        started = np.logical_or.reduce(list(presence.values()))[:-1]
        for name, present in presence.items():
            unseen = started & ~present[:-1] & (segments.table.column(name)[1:] != 0)
            fits.prediction[1:-1][unseen] = np.nan
    return Trace(known, labels, fits, presence, segments.bounds, after, counted)


def predictions_from(
    exact: np.ndarray,
    presence: Mapping[Name, np.ndarray],
    names: tuple[Name, ...],
    queries: Batch,
    places: np.ndarray,
) -> np.ndarray:
    """Each query's prediction by the coefficients at its place; NaN if it lacks a value, or has a level not seen."""
    predictions = np.empty(queries.length)
    started = np.logical_or.reduce(list(presence.values())) if presence else None
    for start in range(0, queries.length, queries.step):
        rows = slice(start, min(start + queries.step, queries.length))
        features = queries.features((*names, *presence), rows.start, rows.stop)
        predict_by_group(
            predictions[rows], np.ascontiguousarray(features[:, : len(names)]), places[rows], exact
        )
        unknown = np.isnan(features).any(axis=1)
        for column, present in enumerate(presence.values(), len(names)):
            unknown |= (started & ~present)[places[rows]] & (features[:, column] != 0)
        predictions[rows][unknown] = np.nan
    return predictions
