"""The path of a batch: for each row, in the input's order, the fit after it and the prediction before it.

The rows are sorted by key into `Segments`, and the learner writes the fit at each *place* of those. Each fit is that
of a model which has learned the key's rows so far, so its categories are coded by the levels that it has then.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from ..core.group_kernels import predict_by_group
from ..core.groups import Fits
from ..data.batch import Batch
from ..data.design import Design
from ..data.packed import Packed, pack
from ..data.values import INTERCEPT, Cell, Name
from ..errors import StreamolsError
from ..store.schema import Schema, levels_in
from ..store.table import Codes, Names, Owners, Segments, StateTable, ranges
from ..threads import Ranges, share_rows
from . import gate
from .delays import IN_TIME, PENDING, Delay, Figure, PendingFits, known_fits
from .gate_kernels import ALARMED, PREDICTION_SE, SCORE, SET_ASIDE
from .segments import bounds_of, segments_of

MOST_FEATURES = 1024  # every lane has matrices of its own
Level = tuple[str, Cell]  # a category's label, and one of its values
Masks = Mapping[Cell, np.ndarray]  # for each column or level, at which places it holds


class PathRequest(NamedTuple):
    """What `learn_path` was asked for. `queries` gives the batch's rows as queries of a schema's known columns."""

    bse: bool
    residuals: bool
    delay: Delay | None
    queries: Callable[[Schema, Collection[Name]], Batch]
    scores: bool = False
    statistics: bool = False


class PathTables(NamedTuple):
    """The fields of a `Path`, or what they are worked out from."""

    names: list[Name]
    params: np.ndarray
    sigma2: np.ndarray
    prediction: np.ndarray
    bse: np.ndarray | None
    residuals: np.ndarray | None
    score: np.ndarray | None = None
    prediction_se: np.ndarray | None = None
    outlier: np.ndarray | None = None
    drift: np.ndarray | None = None
    statistics: np.ndarray | None = None  # (rows, 3): nobs, R², and the degrees of freedom of t


def _rows_of(table: np.ndarray, places: Codes) -> np.ndarray:
    if isinstance(places, slice):
        return table[places]
    rows = np.empty((len(places), table.shape[1]), table.dtype)

    def fill(parts: Ranges) -> None:
        for start, stop in parts:
            table.take(places[start:stop], axis=0, out=rows[start:stop], mode="clip")

    share_rows(fill, len(places) * bool(table.size), 2**20, 4 + table.shape[1])
    return rows


# Categories.


def _by_level(columns: Masks) -> Masks:
    levels: dict[Level, np.ndarray] = {}
    for name, mask in columns.items():
        for level in levels_in(name):
            levels[level] = levels[level] | mask if level in levels else mask
    return levels


def _baselines(design: Design, known: tuple[Cell, ...]) -> list[Level]:
    """The levels for which some term has columns, and fits none."""
    names: Iterable[Cell] = design.fitted(known)
    fitted = {(name[:2], level) for name in names for level in levels_in(name)}
    return list(
        {level: None for name in known for level in levels_in(name) if (name[:2], level) not in fitted}
    )


def _codings(
    design: Design, known: Names, has: Masks, places: np.ndarray
) -> Iterator[tuple[Names, np.ndarray]]:
    """Split the places by their baselines. Each part comes with columns that give it those, and has all its levels."""
    parts = [(known, places)]
    while parts:
        known, places = parts.pop()
        for level in _baselines(design, known):
            if not (is_held := has[level][places]).all():
                lacking, places = places[~is_held], places[is_held]
                held = {level for level, mask in has.items() if mask[lacking].any()}
                parts.append((tuple(name for name in known if held.issuperset(levels_in(name))), lacking))
        if len(places):
            yield known, places


def _refits(
    table: StateTable, segments: Segments, known: Names, has: Masks, wanted: set[str]
) -> Iterator[tuple[np.ndarray, Mapping[Name, Name], Fits]]:
    """The places whose fits lack a baseline of these columns, with the columns and the fits that they do have.

    A copy of the keys concerned walks as far as it must, which is seldom past their first few rows. Each fit comes
    with what it foresaw of the next row.
    """
    schema, bounds = table.schema, segments.bounds
    for columns, places in _codings(
        schema.design, known, has, np.flatnonzero(np.any(list(has.values()), axis=0))
    ):
        if columns != known:
            labels, segment = schema.design.fitted(columns), np.searchsorted(bounds, places, "right") - 1
            chosen, which, counts = np.unique(segment, return_inverse=True, return_counts=True)
            starts, stops = bounds[chosen], np.minimum(places[np.cumsum(counts) - 1] + 2, bounds[chosen + 1])
            part = Segments(
                segments.packed[ranges(starts, stops)], np.arange(len(chosen)), bounds_of(stops - starts)
            )
            fits = Fits.room_for(len(part.packed) + 1, len(labels), schema.method.rule(labels), wanted)
            table.take(segments.targets[chosen], columns=()).walk(part, tuple(labels), fits)
            own = places + (part.bounds[:-1] - starts)[which]
            foreseen = {"prediction": fits.prediction[own + 1], "residual": fits.residual[own + 1]}
            yield places, labels, Fits(*(values[own] for values in fits))._replace(**foreseen)


def _figures(schema: Schema, labels: Mapping[Name, Name]) -> dict[str, list[Figure]]:
    """The names of the columns of each table of `Fits` that describes a fit."""
    names = schema.method.coefficient_names(labels.values())
    return {
        "params": [("params", name) for name in names],
        "bse": [("bse", name) for name in names],
        "sigma2": [("sigma2",)],
        "nobs": [("nobs", column) for column in range(3)],
        "exact": [("exact", name, half) for name in (INTERCEPT, *labels) for half in (0, 1)],
    }


def _overwrite(
    fits: Fits,
    figures: dict[str, list[Figure]],
    places: np.ndarray,
    new: Fits,
    theirs: dict[str, list[Figure]],
) -> None:
    """Put other fits at these places, matching their figures by name."""
    for kind, names in figures.items():
        if (values := getattr(fits, kind)).size:
            given = dict(zip(theirs[kind], getattr(new, kind).T, strict=True))
            for column, name in enumerate(names):
                values[places, column] = given.get(name, 0.0 if kind == "exact" else np.nan)
    fits.prediction[places + 1], fits.residual[places + 1] = new.prediction, new.residual


def _blank_by_levels(design: Design, known: Names, has: Masks, met: Masks, fits: Fits) -> None:
    """NaN for the coefficients of levels that a fit lacks, and for all that is relative to a baseline that it lacks.

    That baseline is the one among the levels which the whole model had met by then, so no later row has a say.
    """
    fitted = list(design.fitted(known))
    tables = [values for values in (fits.params, fits.bse) if values.size]
    for column, name in enumerate(fitted, -len(fitted)):
        for level, values in product(levels_in(name), tables):
            values[:-1, column][~has[level]] = np.nan
    for columns, places in _codings(design, known, met, np.flatnonzero(~np.all(list(has.values()), axis=0))):
        resting, lacking = design.baselines(columns)[1], np.zeros(len(places), bool)
        for level in _baselines(design, columns):
            lacking |= ~has[level][places]
        relative = np.array([True, *(name in resting for name in fitted)])
        for values in tables:
            values[np.ix_(places[lacking], relative[len(relative) - values.shape[1] :])] = np.nan


def _wanted_in(fits: Fits) -> set[str]:
    return {"statistics", *(kind for kind, values in fits._asdict().items() if values.size)}


def _walk_levels(table: StateTable, segments: Segments, known: Names, fits: Fits) -> Masks:
    """`table.walk` for a design with categories. Returns at which places the state has each of their columns."""
    schema, labels = table.schema, table.schema.design.fitted(known)
    presence = {name: table.presence(segments, name) for name in schema.design.levels(known)}
    refits = list(_refits(table, segments, known, _by_level(presence), _wanted_in(fits)))
    table.walk(segments, tuple(labels), fits)
    for places, theirs, new in refits:
        _overwrite(fits, _figures(schema, labels), places, new, _figures(schema, theirs))
    return presence


def _recode(rounds: list[gate.Round], known: Names, fits: Fits) -> Masks:
    """`_walk_levels` after the gates: the rows that they kept are walked again, so that each fit has its own coding."""
    schema = rounds[0].before.schema
    labels, presence = schema.design.fitted(known), dict[Cell, np.ndarray]()
    fits.prediction[np.isnan(fits.residual)] = np.nan  # what a fit cannot foresee depends on the coding
    for before, kept, places, fit_at, is_kept in rounds:
        theirs = Fits.room_for(
            len(kept.packed) + 1, len(labels), schema.method.rule(labels), _wanted_in(fits)
        )
        for name, present in _walk_levels(before, kept, known, theirs).items():
            presence.setdefault(name, np.zeros(len(fits.params) - 1, bool))[places] = present[fit_at]
        for kind in _figures(schema, labels):
            getattr(fits, kind)[places] = getattr(theirs, kind)[fit_at]
        fits.prediction[places[is_kept]] = theirs.prediction[fit_at[is_kept]]
    return presence


def _blank_unseen(
    design: Design,
    packed: Packed,
    presence: Masks,
    rows: np.ndarray,
    known: Names,
    old: Collection[Name],
    fits: Fits,
) -> None:
    """NaN for whatever rests on a level that a fit lacks.

    `rows` has the batch's row at each place, or -1; and `old` the columns that the model had before the batch.
    """
    started, met = np.any(list(presence.values()), axis=0), {}
    for name, present in presence.items():
        used = packed.column(name) != 0
        unseen = np.flatnonzero(started[:-1] & ~present[:-1] & used[1:]) + 1
        fits.prediction[unseen] = fits.residual[unseen] = np.nan
        met[name] = rows >= (-1 if name in old else rows[used].min(initial=rows.max() + 1))
    _blank_by_levels(design, known, _by_level(presence), _by_level(met), fits)


# From places to rows.


def _predictions(
    exact: np.ndarray, presence: Masks, names: Names, queries: Batch, places: np.ndarray
) -> np.ndarray:
    """Each query's prediction by the coefficients at its place; NaN if it lacks a value, or has a level not seen."""
    predictions = np.empty(queries.length)
    started = np.any(list(presence.values()), axis=0)
    for start in range(0, queries.length, queries.step):
        rows = slice(start, min(start + queries.step, queries.length))
        features, at = queries.features((*names, *presence), rows.start, rows.stop), places[rows]
        predict_by_group(predictions[rows], np.ascontiguousarray(features[:, : len(names)]), at, exact)
        unknown = np.isnan(features).any(axis=1)
        for column, present in enumerate(presence.values(), len(names)):
            unknown |= started[at] & ~present[at] & (features[:, column] != 0)
        predictions[rows][unknown] = np.nan
        if presence:  # a blank model predicts 0 for any row, whether or not its level is learned later
            blank = np.flatnonzero(~started[at])
            predictions[rows][blank[~exact[at[blank]].any(axis=1)]] = 0.0
    return predictions


def _with_earlier(
    fits: Fits, presence: Masks, figures: dict[str, list[Figure]], earlier: PendingFits
) -> tuple[Fits, Masks]:
    """The path's fits, and after them those that earlier paths left."""
    tables = {
        kind: np.concatenate([getattr(fits, kind)[:-1], np.column_stack(list(map(earlier.figure, names)))])
        for kind, names in figures.items()
        if getattr(fits, kind).size
    }
    presence = {name: np.append(mask, earlier.figure(("level", name)) > 0) for name, mask in presence.items()}
    return fits._replace(**tables), presence


def path_of(
    table: StateTable, batch: Batch, owners: Owners, request: PathRequest, keyless: np.ndarray | None
) -> PathTables:
    """Learn a batch, and give its path. The rows of the mask `keyless` have a weight of 0, and get NaN."""
    delay, before, targets = request.delay if batch.length else None, table.schema, owners.targets
    earlier = PendingFits.of(table.read(PENDING, targets)) if delay else None
    is_new = ~table.holds_rows(targets) if table.is_keyed and not before.spec.prior else None
    joined = table.schema_for(batch.names, batch.ledger)
    packed, counted, dropped = pack(batch, joined.layout, lead=1)
    table.set_schema(schema := (joined if len(packed) > 1 else before).noted(dropped))
    segments, after = segments_of(packed.laid_out(schema.layout), counted, owners, batch.length)

    # The columns that have just left a window may still bear on the path's first rows.
    old = (
        (*before.layout.names, *(name[1] for name in earlier.figures if name[0] in ("exact", "level")))
        if earlier
        else before.layout.names
    )
    known = tuple(
        name
        for name in dict.fromkeys(schema.layout.names + old)
        if name != INTERCEPT or name in schema.layout.places
    )
    labels = schema.design.fitted(known)
    if len(labels) > MOST_FEATURES:
        raise StreamolsError(f"a path of {len(labels):,} features is past the limit of {MOST_FEATURES:,}")
    levels, is_judged = schema.design.levels(known), request.scores or schema.spec.is_watched
    asked = {
        "bse": request.bse,
        "residual": request.residuals or (levels and is_judged),
        "exact": dropped.n_missing or delay,
        "nobs": request.statistics,
    }
    wanted = {"params", "sigma2", "prediction", "statistics", *filter(asked.get, asked)}
    fits = Fits.room_for(len(segments.packed) + 1, len(labels), schema.method.rule(labels), wanted)
    presence: Masks = {}
    if is_judged:
        judged = gate.Judged.room_for(len(segments.packed), 2 * request.scores)
        rounds = gate.walk(table, segments, tuple(labels), fits, judged, with_rounds=bool(levels))
        presence = _recode(rounds, known, fits) if levels else {}
    elif levels:
        presence = _walk_levels(table, segments, known, fits)
    else:
        table.walk(segments, tuple(labels), fits)
    if levels:
        rows = np.full(len(segments.packed), -1)
        rows[after if isinstance(after, slice) else after[counted]] = np.arange(batch.length)[counted]
        _blank_unseen(schema.design, segments.packed, presence, rows, known, set(old), fits)
    if is_new is not None:  # such a key's prediction would be 0, whatever the scale of the target
        firsts = segments.bounds[:-1][is_new]
        fits.exact[firsts, :1] = fits.prediction[firsts + 1] = np.nan

    def foreseen(values: np.ndarray, skipped: float = np.nan) -> np.ndarray:
        """For each row that counted, what the fit before it foresaw."""
        if isinstance(counted, slice):
            return _rows_of(values, after)
        rows = np.full((batch.length, values.shape[1]), skipped, values.dtype)
        rows[counted] = values[places[counted]]
        return rows

    places = (
        np.arange(after.start, after.stop)
        if isinstance(after, slice) and fits.exact.size
        else np.asarray(after)
    )
    if delay and earlier:
        codes = owners.all_codes(batch.length) if keyless is None else np.where(keyless, -1, owners.codes)
        usable, kept, pending = known_fits(
            earlier, delay, codes, schema.spec.true_times(batch.times), places, segments.bounds
        )
        figures = _figures(schema, labels)
        if len(earlier.due):
            fits, presence = _with_earlier(fits, presence, figures, earlier)
        for kind, names in figures.items():
            pending.figures.update(
                zip(names, getattr(fits, kind)[kept].T if kind in wanted else (), strict=False)
            )
        pending.figures.update({("level", name): mask[kept] for name, mask in presence.items()})
        pending.figures[IN_TIME] = np.full(len(kept), delay.in_time)
        table[PENDING][targets] = pending.entries()
        prediction = _predictions(fits.exact, presence, tuple(labels), request.queries(schema, known), usable)
        after = places if delay == Delay(0, in_time=False) else usable
    else:
        prediction = foreseen(fits.prediction)[:, 0]
        if fits.exact.size and (unlabelled := batch.unlabelled_rows()).any():
            queries = request.queries(schema, known)
            prediction[unlabelled] = _predictions(fits.exact, presence, tuple(labels), queries, places)[
                unlabelled
            ]
    path = PathTables(
        schema.method.coefficient_names(labels.values()),
        _rows_of(fits.params, after),
        _rows_of(fits.sigma2, after)[:, 0],
        prediction,
        _rows_of(fits.bse, after) if request.bse else None,
        foreseen(fits.residual)[:, 0] if request.residuals else None,
        statistics=_rows_of(fits.nobs, after) if request.statistics else None,
    )
    for values in path[1:] if keyless is not None else ():
        if values is not None:
            values[keyless] = np.nan
    if not request.scores:
        return path
    found, verdicts = foreseen(judged.figures), foreseen(judged.verdicts[:, None], 0)[:, 0]
    flags = {"outlier": verdicts & SET_ASIDE > 0, "drift": verdicts & ALARMED > 0}
    return path._replace(score=found[:, SCORE], prediction_se=found[:, PREDICTION_SE], **flags)
