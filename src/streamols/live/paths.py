"""The path of a batch: for each row, in the input's order, the fit after it and the prediction before it.

The rows are sorted by key into `Segments`, and the learner writes the fit at each *place* of those. Each fit is that
of a model which has learned the key's rows so far, so its categories are coded by the levels that it has then.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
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
from ..store.walks import PART, bounds_of, lanes_fit, segments_of, walk_in_parts
from ..threads import Ranges, share_rows
from . import gate
from .delays import IN_TIME, PENDING, Delay, Figure, PendingFits, known_fits
from .gate_kernels import ALARMED, PREDICTION_SE, SCORE, SET_ASIDE

MOST_FEATURES = 1024  # every lane has matrices of its own
Level = tuple[str, Cell]  # a category's label, and one of its values
Masks = dict[Cell, np.ndarray]  # for each column or level, at which places it holds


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
    levels: Masks = {}
    for name, mask in columns.items():
        for level in levels_in(name):
            levels[level] = levels[level] | mask if level in levels else mask
    return levels


def _baselines(design: Design, known: tuple[Cell, ...]) -> list[Level]:
    """The levels for which some term has columns, and fits none."""
    names: Iterable[Cell] = design.fitted(known)
    fitted = {(name[:2], level) for name in names for level in levels_in(name)}
    levels = (level for name in known for level in levels_in(name) if (name[:2], level) not in fitted)
    return list(dict.fromkeys(levels))


def _codings(
    design: Design, known: Names, has: Masks, where: np.ndarray
) -> Iterator[tuple[Names, np.ndarray]]:
    """Split a mask's places by their baselines. Each part comes with columns that give it those, and all its levels."""
    parts = [(known, np.flatnonzero(where))]
    while parts:
        known, places = parts.pop()
        for level in _baselines(design, known):
            if not (is_held := has[level][places]).all():
                lacking, places = places[~is_held], places[is_held]
                held = {level for level, mask in has.items() if mask[lacking].any()}
                parts.append((tuple(name for name in known if held.issuperset(levels_in(name))), lacking))
        if len(places):
            yield known, places


def _figures(fits: Fits, schema: Schema, known: Names) -> dict[Figure, np.ndarray]:
    """A view of each column that describes the fits, by name. `known` has the model's columns."""
    labels = schema.design.fitted(known)
    names = schema.method.coefficient_names(labels.values())
    tables: list[tuple[np.ndarray, list[Figure]]] = [
        (fits.params, [("params", name) for name in names]),
        (fits.bse, [("bse", name) for name in names]),
        (fits.sigma2, [("sigma2",)]),
        (fits.nobs, [("nobs", column) for column in range(3)]),
        (fits.exact, [("exact", name, half) for name in (INTERCEPT, *labels) for half in (0, 1)]),
    ]
    return {name: column for table, figures in tables for name, column in zip(figures, table.T, strict=False)}


def _room_like(fits: Fits, schema: Schema, known: Names, places: int) -> Fits:
    wanted = {"statistics", *(kind for kind, values in fits._asdict().items() if values.size)}
    labels = schema.design.fitted(known)
    return Fits.room_for(places + 1, len(labels), schema.method.rule(labels), wanted)


def _refit(table: StateTable, segments: Segments, known: Names, places: np.ndarray, like: Fits) -> Fits:
    """The fits of other columns at these places, each with what it foresaw of the next row.

    A copy of the keys concerned walks as far as it must, which is seldom past their first few rows.
    """
    packed, targets, bounds = segments
    segment = np.searchsorted(bounds, places, "right") - 1
    chosen, which, counts = np.unique(segment, return_inverse=True, return_counts=True)
    starts, stops = bounds[chosen], np.minimum(places[np.cumsum(counts) - 1] + 2, bounds[chosen + 1])
    part = Segments(packed[ranges(starts, stops)], np.arange(len(chosen)), bounds_of(stops - starts))
    fits = _room_like(like, table.schema, known, len(part.packed))
    table.take(targets[chosen], columns=()).walk(part, tuple(table.schema.design.fitted(known)), fits)
    places = places + (part.bounds[:-1] - starts)[which]
    foreseen = {"prediction": fits.prediction[places + 1], "residual": fits.residual[places + 1]}
    return Fits(*(values[places] for values in fits))._replace(**foreseen)


def _walk_levels(table: StateTable, segments: Segments, known: Names, fits: Fits) -> Masks:
    """`table.walk` for a design with categories. Returns at which places the state has each of their columns.

    A fit that lacks a baseline of these columns is made again, with the columns that it does have.
    """
    schema, design = table.schema, table.schema.design
    presence = {name: table.presence(segments, name) for name in design.levels(known)}
    codings = _codings(design, known, _by_level(presence), np.any(list(presence.values()), axis=0))
    refits = [(its, at, _refit(table, segments, its, at, fits)) for its, at in codings if its != known]
    table.walk(segments, tuple(design.fitted(known)), fits)
    for columns, places, new in refits:
        figures = _figures(new, schema, columns)
        for name, column in _figures(fits, schema, known).items():
            column[places] = figures.get(name, 0.0 if name[0] == "exact" else np.nan)
        fits.prediction[places + 1], fits.residual[places + 1] = new.prediction, new.residual
    return presence


def _recode(rounds: list[gate.Round], packed: Packed, judged: gate.Judged, known: Names, fits: Fits) -> Masks:
    """`_walk_levels` after the gates: the rows that they kept are walked again, so that each fit has its coding."""
    presence: Masks = {}
    fits.prediction[np.isnan(fits.residual)] = np.nan  # what a fit cannot foresee depends on the coding
    for before, starts, stops in rounds:
        places, firsts = ranges(starts, stops), bounds_of(stops - starts)[:-1]
        is_kept = judged.is_kept(places)
        is_kept[firsts] = True
        kept = packed[places[is_kept]]
        fit_at = np.cumsum(is_kept) - 1  # the place in `kept` of each place's fit
        kept.rows[fit_at[firsts]], is_kept[firsts] = 0.0, False
        segments = Segments(kept, np.arange(len(starts)), np.append(fit_at[firsts], len(kept)))
        new = _room_like(fits, before.schema, known, len(kept))
        for name, present in _walk_levels(before, segments, known, new).items():
            presence.setdefault(name, np.zeros(len(packed), bool))[places] = present[fit_at]
        for kind in ("params", "bse", "sigma2", "nobs", "exact"):
            getattr(fits, kind)[places] = getattr(new, kind)[fit_at]
        fits.prediction[places[is_kept]] = new.prediction[fit_at[is_kept]]
    return presence


def _blank_by_levels(design: Design, known: Names, has: Masks, met: Masks, fits: Fits) -> None:
    """NaN for the coefficients of levels that a fit lacks, and for all that is relative to a baseline that it lacks.

    That baseline is the one among the levels which the whole model had met by then, so no later row has a say.
    """
    fitted, tables = list(design.fitted(known)), [values for values in (fits.params, fits.bse) if values.size]
    for column, name in enumerate(fitted, -len(fitted)):
        for level, values in product(levels_in(name), tables):
            values[np.flatnonzero(~has[level]), column] = np.nan
    for columns, places in _codings(design, known, met, ~np.all(list(has.values()), axis=0)):
        resting, lacking = design.baselines(columns)[1], np.zeros(len(places), bool)
        for level in _baselines(design, columns):
            lacking |= ~has[level][places]
        relative = np.array([True, *(name in resting for name in fitted)])
        for values in tables:
            values[np.ix_(places[lacking], relative[len(relative) - values.shape[1] :])] = np.nan


def _blank_unseen(
    packed: Packed, presence: Masks, rows: np.ndarray, old: Collection[Name], fits: Fits
) -> Masks:
    """NaN for what a fit foresees of a level that it lacks. Returns where the whole model had met each column.

    `rows` has the batch's row at each place, or -1; and `old` the columns that the model had before the batch.
    """
    started, met, end = np.any(list(presence.values()), axis=0), {}, rows.max() + 1
    for name, present in presence.items():
        # A level is first met where the fit before lacks it. Such places are few.
        lacking = np.flatnonzero(~present[:-1]) + 1
        firsts = lacking[packed.column(name)[lacking] != 0]
        unseen = firsts[started[firsts - 1]]
        fits.prediction[unseen] = fits.residual[unseen] = np.nan
        met[name] = rows >= (-1 if name in old else rows[firsts].min(initial=end))
    return met


# From places to rows.


def _predictions(
    exact: np.ndarray, presence: Masks, names: Names, queries: Batch, places: np.ndarray
) -> np.ndarray:
    """Each query's prediction by the coefficients at its place; NaN if it lacks a value, or has a level not seen."""
    predictions, started = np.empty(queries.length), np.any(list(presence.values()), axis=0)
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


def _goes_in_parts(schema: Schema, batch: Batch, request: PathRequest) -> bool:
    """Whether this is a long path for `walk_in_parts`: of a plain window of rows, which all count and are seen once."""
    spec = schema.spec
    if (
        not (spec.window and batch.length > 2 * max(PART, 32 * spec.span))
        or spec.counts_time
        or spec.half_life
    ):
        return False
    needs_more = batch.drop or batch.weighted or request.scores or request.delay or spec.is_watched
    return not (needs_more or schema.has_levels) and lanes_fit(len(schema.layout.names), spec.span)


def path_of(
    table: StateTable, batch: Batch, owners: Owners, request: PathRequest, keyless: np.ndarray | None
) -> PathTables:
    """Learn a batch, and give its path. The rows of the mask `keyless` have a weight of 0, and get NaN."""
    delay, before, targets = request.delay if batch.length else None, table.schema, owners.targets
    earlier = PendingFits.of(table.read(PENDING, targets)) if delay else None
    is_new = ~table.holds_rows(targets) if table.is_keyed and not before.spec.prior else None
    joined = table.schema_for(batch.names, batch.ledger)
    part = before.spec.span if not table.is_keyed and _goes_in_parts(joined, batch, request) else batch.length
    packed, counted, dropped = pack(batch, joined.layout, range(part), lead=1)
    table.set_schema(schema := (joined if len(packed) > 1 else before).noted(dropped))
    segments, after = segments_of(packed.laid_out(schema.layout), counted, owners, part)
    packed, count = segments.packed, len(segments.packed) + batch.length - part

    # The columns that have just left a window may still bear on the path's first rows.
    old = [*before.layout.names]
    old += [name[1] for name in earlier.figures if name[0] in ("exact", "level")] if earlier else ()
    known = tuple(dict.fromkeys([*schema.layout.names, *(name for name in old if name != INTERCEPT)]))
    names, levels = tuple(labels := schema.design.fitted(known)), schema.design.levels(known)
    if len(names) > MOST_FEATURES:
        raise StreamolsError(f"a path of {len(names):,} features is past the limit of {MOST_FEATURES:,}")
    is_judged = request.scores or schema.spec.is_watched
    asked = {"bse": request.bse, "exact": dropped.n_missing or delay, "nobs": request.statistics}
    asked["residual"] = request.residuals or (bool(levels) and is_judged)
    wanted = {"params", "sigma2", "prediction", "statistics", *filter(asked.get, asked)}
    room = count + 1 + (len(earlier.due) if earlier else 0)
    fits, presence = Fits.room_for(room, len(names), schema.method.rule(names), wanted), Masks()
    if is_judged:
        judged = gate.Judged.room_for(count, 2 * request.scores)
        rounds = gate.walk(table, segments, names, fits, judged, with_rounds=bool(levels))
        presence = _recode(rounds, packed, judged, known, fits) if levels else {}
    elif levels:
        presence = _walk_levels(table, segments, known, fits)
    else:
        table.walk(segments, names, fits)
    if part < batch.length:
        table.learn_packed(walk_in_parts(schema, batch, names, fits), owners)
        after = slice(1, count)
    if levels:
        rows = np.full(count, -1)
        rows[after if isinstance(after, slice) else after[counted]] = np.r_[counted]
        met = _blank_unseen(packed, presence, rows, set(old), fits)
        _blank_by_levels(schema.design, known, _by_level(presence), _by_level(met), fits)
    if is_new is not None:  # such a key's prediction would be 0, whatever the scale of the target
        firsts = segments.bounds[:-1][is_new]
        fits.exact[firsts, :1] = fits.prediction[firsts + 1] = np.nan

    def foreseen(values: np.ndarray, skipped: float = np.nan) -> np.ndarray:
        """For each row that counted, what the fit before it foresaw."""
        if isinstance(counted, slice):
            return _rows_of(values, after)
        rows = np.full((batch.length, values.shape[1]), skipped, values.dtype)
        rows[counted] = values[np.asarray(after)[counted]]
        return rows

    def predicted(places: np.ndarray) -> np.ndarray:
        return _predictions(fits.exact, presence, names, request.queries(schema, known), places)

    if delay and earlier:
        codes = owners.all_codes(batch.length) if keyless is None else np.where(keyless, -1, owners.codes)
        times, places = schema.spec.true_times(batch.times), np.r_[after]
        usable, kept, pending = known_fits(earlier, delay, codes, times, places, segments.bounds)
        for name, column in _figures(fits, schema, known).items():
            column[count:-1] = earlier.figure(name)
            pending.figures[name] = column[kept]
        for name, mask in presence.items():
            presence[name] = np.append(mask, earlier.figure(("level", name)) > 0)
            pending.figures["level", name] = presence[name][kept]
        pending.figures[IN_TIME] = np.full(len(kept), delay.in_time)
        table[PENDING][targets] = pending.entries()
        prediction, after = predicted(usable), places if delay == Delay(0, in_time=False) else usable
    else:
        prediction = foreseen(fits.prediction)[:, 0]
        if fits.exact.size and (unlabelled := batch.unlabelled_rows()).any():
            prediction[unlabelled] = predicted(np.r_[after])[unlabelled]
    params, sigma2 = _rows_of(fits.params, after), _rows_of(fits.sigma2, after)[:, 0]
    bse = _rows_of(fits.bse, after) if request.bse else None
    residuals = foreseen(fits.residual)[:, 0] if request.residuals else None
    terms = schema.method.coefficient_names(labels.values())
    path = PathTables(terms, params, sigma2, prediction, bse, residuals)
    path = path._replace(statistics=_rows_of(fits.nobs, after)) if request.statistics else path
    for values in path[1:] if keyless is not None else ():
        if values is not None:
            values[keyless] = np.nan
    if not request.scores:
        return path
    found, verdicts = foreseen(judged.figures), foreseen(judged.verdicts[:, None], 0)[:, 0]
    flags = {"outlier": verdicts & SET_ASIDE > 0, "drift": verdicts & ALARMED > 0}
    return path._replace(score=found[:, SCORE], prediction_se=found[:, PREDICTION_SE], **flags)
