"""A model's settings, checked and frozen, and their first application to rows and batches."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, lru_cache
from struct import Struct

import numpy as np

from ..core.solve import UNDER_DECAY, Method, Precision
from ..data import times, values
from ..data.batch import Batch, constant
from ..data.blocks import LIMIT
from ..data.design import DeclaredDesign, Design, declared_features
from ..data.durations import parse_months
from ..data.formulas.design import FormulaDesign
from ..data.ledger import Ledger
from ..data.tables import Table, target_source
from ..data.times import TIME, Zone
from ..data.values import INTERCEPT, Cell, Data, Name, Row, checked, checked_weight, one_of, whole_number
from ..effects.effect_sums import EffectsBatch
from ..errors import DataError, MergeError, StreamolsError

DEFAULT_MAX_FEATURES = 4096
MOST_WITH_FOURTH_MOMENTS = 50  # 341,055 moments
MOST_LAGS, _MOST_LAGGED_SUMS = 1000, 2**25
Keys = Collection[Name]  # the key columns
Span = float | timedelta | str  # a number of rows, or a time such as "30d"
_HALF_LIVES_REMEMBERED, _HALF_LIVES_TOO_LATE = 3, 30
_OR_A_TIME = "or a time such as 1h"
_UNTIMED = "this model counts rows and takes no t=; a timedelta window or half-life counts time"
_pack_time = Struct("q").pack


def checked_penalty(setting: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= LIMIT:
        raise StreamolsError(f"{setting} must be a finite number, 0 or more, not {value!r}")
    return float(value)


def switch(setting: str, value: object) -> bool:
    return bool(one_of(setting, value, True, False))


def checked_window(window: Cell) -> int | timedelta | str:
    if months := parse_months(window):
        if months > 12 * 140:
            raise StreamolsError(f"window={window!r} is past the limit of 140 years")
        return f"{months}mo"
    if length := times.duration(window, "window"):
        return length
    if isinstance(window, numbers.Integral) and 0 < int(window) < times.FARTHEST:
        return int(window)
    raise StreamolsError(f"window must be a positive whole number of rows {_OR_A_TIME}, not {window!r}")


def checked_half_life(half_life: Cell) -> float | timedelta:
    length = times.duration(half_life, "half_life")
    if not length and not (isinstance(half_life, numbers.Real) and 1e-3 <= float(half_life) <= 1e18):
        raise StreamolsError(f"half_life must be a positive number of rows {_OR_A_TIME}, not {half_life!r}")
    return length or half_life


def _checked_prior(prior: Cell) -> dict[Name, float]:
    if not isinstance(prior, Mapping):
        raise StreamolsError(f"prior must be a dict from features to slopes, not a {type(prior).__name__}")
    slopes = {name: checked(slope, name) for name, slope in prior.items()}
    if INTERCEPT in slopes or any(map(math.isnan, slopes.values())):
        raise StreamolsError("prior takes a number for each of some slopes; the intercept is never penalised")
    return slopes


def _name(setting: str, name: Cell) -> Name:
    if not isinstance(name, Hashable) or name == ():
        raise StreamolsError(f"{setting} must be the name of a column, not a {type(name).__name__}")
    return name


def _ticks(span: Cell) -> float:
    """A half-life or a window, but none in months, in the model's unit: nanoseconds, or rows."""
    return times.nanoseconds_in(span) if isinstance(span, timedelta) else span or 0


@lru_cache(maxsize=32)
def _with_entries(order: tuple[Name, ...], target: Name, zone: Zone) -> Ledger:
    return Ledger(order=order, target=target, zone=zone)


@dataclass(frozen=True)
class Spec:
    """The settings of every model. `OLS`, `RollingOLS` and `DecayingOLS` say what each means."""

    features: Iterable[Name] | None = None
    fit_intercept: bool = True
    l2: float = 0.0
    missing: str = "raise"
    terms: str | None = None
    target: Name = None
    weighting: str = "precision"
    max_features: int = DEFAULT_MAX_FEATURES
    time: Name = None
    min_periods: int = 0
    prior: Mapping[Name, float] | None = None
    fourth_moments: bool = False
    lags: int = 0
    window: Span | None = None
    half_life: Span | None = None
    outliers: str = "keep"
    outlier_limit: float = 5.0
    drift: Cell = None  # a `ResidualDrift` that has seen nothing
    invalid: str = "raise"

    # What follows from the settings.
    design: Design = field(init=False, compare=False)
    method: Method = field(init=False, compare=False)
    effects: tuple[tuple[Name, ...], ...] = field(init=False)  # the columns of each fixed effect
    effect_columns: tuple[Name, ...] = field(init=False)
    drop: bool = field(init=False)
    screens: bool = field(init=False)  # whether outliers are set aside
    is_watched: bool = field(init=False)  # whether each row is judged by the fit before it
    counts_time: bool = field(init=False)  # whether the window or the half-life is a time
    months: int = field(init=False)  # of a window in months, whose times are those of `month_time`; else 0
    timed: bool = field(init=False)  # whether rows come with their times

    def __post_init__(self) -> None:
        settle = vars(self).update
        settle(
            features=declared_features(self.features),
            fit_intercept=switch("fit_intercept", self.fit_intercept),
            l2=checked_penalty("l2", self.l2),
            drop=one_of("missing", self.missing, "raise", "drop") == "drop",
            invalid=one_of("invalid", self.invalid, "raise", "drop"),
            target=_name("target", self.target),
            max_features=whole_number("max_features", self.max_features, 1),
            time=_name("time", self.time),
            min_periods=whole_number("min_periods", self.min_periods, 0),
            prior=None if self.prior is None else _checked_prior(self.prior),
            fourth_moments=switch("fourth_moments", self.fourth_moments),
            lags=whole_number("lags", self.lags, 0, MOST_LAGS),
            window=None if self.window is None else checked_window(self.window),
            half_life=None if self.half_life is None else checked_half_life(self.half_life),
        )
        if not isinstance(self.outlier_limit, numbers.Real) or not 2 <= self.outlier_limit <= 20:
            limit = self.outlier_limit
            raise StreamolsError(f"outlier_limit must be from 2 to 20 standard errors, not {limit!r}")
        screens = one_of("outliers", self.outliers, "keep", "drop") == "drop"
        settle(outlier_limit=float(self.outlier_limit), screens=screens)
        settle(is_watched=screens or bool(self.drift), months=parse_months(self.window))
        counts_time = isinstance(self.window or self.half_life, timedelta | str)
        settle(design=self._design(), counts_time=counts_time, timed=counts_time or self.time is not None)
        terms = self.design if isinstance(self.design, FormulaDesign) else None
        settle(effects=terms.effects if terms else (), effect_columns=terms.effect_columns if terms else ())
        method = Method(
            terms.intercept and not terms.effects if terms else self.fit_intercept,
            self.l2,
            UNDER_DECAY if self.half_life else Precision(),
            "y" if self.target is None else self.target,
            one_of("weighting", self.weighting, "precision", "frequency") == "frequency",
            self.min_periods,
            float(_ticks(self.half_life)),
            self.prior or {},
        )
        settle(method=method)
        for conflict in self._conflicts():
            raise StreamolsError(conflict)
        self.admit(tuple(self.features or ()))

    def _design(self) -> Design:
        if self.features is not None and self.terms is not None:
            raise StreamolsError("give features or terms, not both: the terms say which columns are used")
        if self.terms is not None:
            return FormulaDesign(self.terms, self.fit_intercept, self.drop)
        return Design(self.drop) if self.features is None else DeclaredDesign(tuple(self.features), self.drop)

    def _conflicts(self) -> Iterator[str]:
        """Why the settings do not go together."""
        if self.effects:
            clash, advice = "fixed effects do not go with", "write an effect of few levels as C(...)"
            if self.forgets:
                yield f"{clash} a window or a half-life, since a level's sums cannot forget; {advice}"
            if self.is_watched:
                yield f"{clash} outliers or drift, since each row would need a solve for them all; {advice}"
            if self.fourth_moments or self.lags:
                reason = "whose sums would be of the rows with their effects left in"
                remedy = "for robust errors, use streamols.regress on rows that can be read twice"
                yield f"{clash} `fourth_moments` or `lags`, {reason}; {remedy}"
        if self.months and self.half_life:
            yield "a window in months takes no half-life, since months differ in length; give it in days"
        if self.window and self.half_life and isinstance(self.half_life, timedelta) != self.counts_time:
            yield "the window and the half-life must both be in rows, or both in time"
        if isinstance(self.window, int) and self.min_periods > self.window and not self.method.frequency:
            yield f"a window of {self.window} rows never has min_periods={self.min_periods}"
        if self.lags and self.method.frequency:
            yield "lags need each row's place in the series, which a frequency weight does not give"
        if self.prior and not self.l2:
            yield "prior says where the ridge shrinks to, so it needs l2 > 0"
        if self.prior and not self.design.open:
            known = list(self.design.fitted(()).values())
            for name in self.prior.keys() - known:
                yield f"prior names {name!r}, but the numeric features are {known!s:.200}"

    def refuse_effects(self, what_and_why: str) -> None:
        if self.effects:
            raise StreamolsError(f"a model with fixed effects has no {what_and_why}")

    @property
    def unit(self) -> str:
        """Of the window or the half-life."""
        return "months" if self.months else "time" if self.counts_time else "rows"

    @property
    def is_plain_sum(self) -> bool:
        """Whether the model neither forgets nor keeps higher moments."""
        return not (self.forgets or self.fourth_moments or self.lags)

    @property
    def span(self) -> int:
        """The window, in nanoseconds or in rows."""
        return self.months * times.MONTH or int(_ticks(self.window))

    def skips(self, error: DataError) -> bool:
        """Whether the row at fault is to be counted and skipped."""
        return error.is_invalid and self.invalid == "drop"

    def true_times(self, stamps: np.ndarray) -> np.ndarray:
        """Nanoseconds since 1970, from times as the model keeps them."""
        return times.from_month_times(stamps) if self.months else stamps

    def check_first_times(self, nanoseconds: np.ndarray, zone: Zone) -> None:
        """Only the first, since a stream of true seconds passes through every number."""
        if zone is None and self.counts_time and (self.span or self.method.half_life) >= times.DAY:
            column = TIME if self.time is None else self.time
            times.refuse_dates_as_digits(self.true_times(nanoseconds[:1]), column)

    @cached_property
    def clock_rule(self) -> np.ndarray:
        """About how long a row counts for, and the age at which it comes too late: in nanoseconds, or without end."""
        half_life, endless = int(self.method.half_life), 2**63 - 1
        ages = self.span or half_life * _HALF_LIVES_REMEMBERED, self.span or half_life * _HALF_LIVES_TOO_LATE
        return np.array([min(age, endless) if self.counts_time else endless for age in ages])

    @property
    def forgets(self) -> bool:
        return bool(self.window or self.half_life)

    @property
    def keeps_total(self) -> bool:
        """Whether a row that a key has learned stays in its sums for good, so that their total can be kept."""
        return not (self.forgets or self.screens)

    @property
    def order_matters(self) -> bool:
        return bool(self.window or self.half_life or self.lags) and not self.counts_time

    def check_mergeable(self) -> None:
        if self.lags:
            raise MergeError("models with lags cannot be merged, since their rows have no common order")
        if self.order_matters:
            kind = "windows of rows" if self.window else "models that decay by rows"
            raise MergeError(
                f"{kind} cannot be merged, since their rows have no common order; give "
                f"`{'window' if self.window else 'half_life'}` as a timedelta {_OR_A_TIME}, and the rows their times"
            )
        if self.is_watched:
            reason = "with outliers or drift each row is judged by the rows before it"
            raise MergeError(f"{reason}, so they cannot be learned in shards")

    @cached_property
    def _limit(self) -> tuple[int, str]:
        if self.fourth_moments and self.max_features > MOST_WITH_FOURTH_MOMENTS:
            advice = "That is the limit with `fourth_moments=True`, whose memory grows as their fourth power"
            return MOST_WITH_FOURTH_MOMENTS, advice
        if self.lags and self.max_features > (most := math.isqrt(_MOST_LAGGED_SUMS // self.lags)):
            return most, f"That is the limit with lags={self.lags}, since each lag has a matrix of its own"
        return self.max_features, "Is an ID column used as a category? If not, raise `max_features`"

    def admit(self, names: Collection[Name]) -> None:
        """Refuse a set of features that the model may not hold."""
        limit, advice = self._limit
        if self.design.direct and self.target is not None and self.target in names:
            raise DataError("it is the target, so it cannot also be a feature", self.target)
        self.design.admit(names, limit, advice)
        if len(names) > limit:
            features = f"{len(names):,} features, the last of them {list(names)[-1]!r},"
            raise StreamolsError(f"{features} are more than the limit of {limit:,}. {advice}")
        if self.method.intercept and INTERCEPT in names:
            problem = "this is the model's own name for its constant; rename or leave out the column"
            raise DataError(problem, INTERCEPT)

    def features_in(self, table: Table, keys: Keys = ()) -> Table:
        """The table without its keys and times, unless the features or terms may name those."""
        hidden = keys if self.time is None else [*keys, self.time]
        return table.without(hidden) if hidden and (self.design.open or table.library == "numpy") else table

    def batch(
        self, table: Table, y: Data, w: Data = None, t: Data = None, by: Keys = (), timed: bool = False
    ) -> Batch:
        """The batch to learn. With `timed`, it has times even if the model needs none."""
        target = self.method.target
        beside = [target_source(y, target, table)]
        if w is not None:
            lone = isinstance(w, values.PLAIN_NUMBERS) or getattr(w, "ndim", 1) == 0
            beside.append(constant(checked_weight(w)) if lone else target_source(w, "w", table))
        batch = self.design.batch(self.features_in(table, by), beside, self.admit)
        batch.target, batch.weighted, batch.drop, zone = target, w is not None, self.drop, None
        if self.timed or timed:
            batch.times, zone = self._times(table, t)
        elif t is not None:
            raise StreamolsError(_UNTIMED)
        if self.prior and self.design.open:
            for name in self.prior.keys() - batch.names:
                raise DataError("prior names it, but X has no such column", name)
        name = getattr(y, "name", None)
        if not (isinstance(name, str) and name and name not in batch.names and self.target is None):
            name = None
        if name or zone:
            entries = _with_entries(batch.ledger.order, name, zone)
            batch.ledger = batch.ledger + entries if batch.ledger.orders else entries
        return EffectsBatch.of(batch, table, self.effect_columns) if self.effects else batch

    def _times(self, table: Table, t: Data) -> tuple[np.ndarray, Zone]:
        if t is not None or self.time is None:
            table.check_aligned(t, TIME)
            return times.many_times(t, table.length, bool(self.months))
        column = table.column(self.time, "the rows' times")
        try:
            return times.many_times(column, table.length, bool(self.months))
        except DataError as error:
            raise error.at(self.time, error.row) from None

    def without_time(self, x: Row) -> Row:
        """A row's features."""
        if self.time is None or not self.design.open or not isinstance(x, Mapping):
            return x
        features = dict(x)
        features.pop(self.time, None)
        return features

    def stamp(self, x: Row, t: Cell) -> tuple[Row, bytes, Zone]:
        """A row's features, and its time as the bytes of an int64. For a model that is `timed`, or a stray `t`."""
        if not self.timed:
            raise StreamolsError(_UNTIMED)
        is_carried = t is None and self.time is not None and isinstance(x, Mapping)
        read = times.month_time if self.months else times.one_time
        try:
            nanoseconds, zone = read(x.get(self.time) if is_carried else t)
        except DataError as error:
            raise error.at(self.time if is_carried else TIME, None) from None
        return x if self.time is None else self.without_time(x), _pack_time(nanoseconds), zone

    def values(self, x: Row, known: Collection[Name] | None = None) -> tuple[dict[Name, float], list[Name]]:
        """A row's columns, and which are missing, if they may be. To predict, pass the model's as `known`."""
        if not isinstance(x, Mapping):
            raise StreamolsError(f"a row must be a dict from names to values, not a {type(x).__name__}")
        row = self.design.row(x, known)
        if not math.isnan(sum(row.values())):
            return row, []
        absent = [name for name, value in row.items() if math.isnan(value)]
        if absent and not self.drop:
            raise values.missing_value(absent[0])
        return row, absent

    def row(self, x: Row, y: Cell, w: Cell) -> tuple[dict[Name, float], float, float, list[Name]]:
        """A row checked in full: its columns, target and weight, and which of those are missing."""
        row, absent = self.values(x)
        y, w = checked(y, self.method.target), checked_weight(w)
        if math.isnan(y + w):
            absent += [label for label, value in ((self.method.target, y), ("w", w)) if math.isnan(value)]
            if not self.drop:
                raise values.missing_value(absent[0])
        return row, y, w, absent
