"""One regression for each key."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from river import base

from ..core.groups import rows_by_code
from ..data.design import declared_features
from ..data.keys import Key, factorize_keys, plain_key
from ..data.tables import STATE, Table, frame_of
from ..data.times import AWARE, as_times, common_zone, month_time, one_time
from ..data.values import Cell, Data, Name, Row, Saved, missing_value
from ..errors import StreamolsError
from ..inference import pooling
from ..inference.cross_validation import CrossValidation, Penalties, cross_validate
from ..inference.path import Path
from ..inference.result import Result
from ..live import clocks
from ..store.schema import Schema
from ..store.spec import Span
from . import readouts
from .model import Supervised, description_of, with_store
from .ols import OLS
from .regressor import Regressor, distribution, rows_in
from .state_table import model_of, values_of
from .store import Store

if TYPE_CHECKING:
    from ..inference.student import StudentT

LAST_TIME = "last_time"


def _key_names(by: Name | Sequence[Name]) -> list[Name]:
    columns = list(declared_features(by if isinstance(by, list | tuple) else [by]) or ())
    if not columns:
        raise StreamolsError("by must name at least one key column")
    return columns


class Grouped(Supervised, base.Regressor):
    """A model for each key, learned from rows that carry their keys, and merged by key with `+`.

    Parameters
    ----------
    model
        An `OLS`, `RollingOLS` or `DecayingOLS` that has learned nothing: each group gets its settings.
    by
        The key column, or a list of them; a key is then a tuple.

    Examples
    --------
    >>> from streamols import OLS
    >>> groups = Grouped(OLS(), by="store")
    >>> groups.learn_many({"store": ["a", "a", "b", "b"], "x": [0, 1, 0, 1]}, [1, 3, 5, 4])
    >>> groups["a"].weights, groups.predict_one({"store": "b", "x": 2})
    ({'x': 2.0}, 3.0)
    >>> groups.within().params
    {'x': 0.5}
    """

    model: Regressor
    by: Name | list[Name]

    def __init__(self, model: Regressor, by: Name | Sequence[Name]) -> None:
        if not isinstance(model, Regressor) or model.nobs:
            raise StreamolsError("model must be an OLS, RollingOLS or DecayingOLS that has learned nothing")
        self._template = model
        super().__init__(Store(model.spec, _key_names(by)))

    def _show_settings(self) -> None:
        store = self._store
        self._template = with_store(self._template, Store(store.spec))
        vars(self).update(model=self._template, by=list(store.by) if len(store.by) > 1 else store.by[0])

    @classmethod
    def _unit_test_params(cls) -> Iterator[Saved]:
        yield {"model": OLS(missing="drop"), "by": "ordinal_date"}

    def _unit_test_skips(self) -> set[str]:
        # It leaves columns out of its tables, and a table without the keys is an error.
        return {"check_learn_many_matches_learn_one"}

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"model"}

    def mutate(self, new_attrs: Saved) -> None:
        """Change `l2` for every group, as in `mutate({"model": {"l2": 1.0}})`."""
        for name in new_attrs.keys() - self._mutable_attributes:
            raise StreamolsError(
                f"{name!r} is not a mutable attribute of Grouped; use mutate({{'model': {{'l2': ...}}}})"
            )
        changed = self.model.clone()
        changed.mutate(new_attrs.get("model", {}))
        self._respecify(changed.spec)

    def _split(self, x: Row) -> tuple[Key, Row]:
        """A row's key, None if that is missing and may be, and its features."""
        if type(x) is not dict and not isinstance(x, Mapping):
            raise StreamolsError(f"a row must be a dict from names to values, not a {type(x).__name__}")
        store, parts = self._store, []
        features = dict(x) if store.spec.design.open else None
        for name in store.by:
            part = x.get(name) if features is None else features.pop(name, None)
            if (
                type(part) not in (str, int)
                and (part := plain_key(part, name)) is None
                and not store.spec.drop
            ):
                raise missing_value(name)
            parts.append(part)
        key = parts[0] if len(parts) == 1 else None if None in parts else tuple(parts)
        return key, x if features is None else features

    def learn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None:
        """Learn one row, which holds its key. After an error the model is as it was."""
        key, features = self._split(x)
        self._store.learn_one(key, features, y, w, t)

    def learn_many(self, X: Data, y: Data, w: Data = None, t: Data = None) -> None:
        """Learn a table that holds the key columns. After an error the model is as it was."""
        readouts.learn_many(self._store, Table(X), y, w, t)

    def learn_path(
        self,
        X: Data,
        y: Data,
        w: Data = None,
        t: Data = None,
        *,
        bse: bool = False,
        residuals: bool = False,
        delay: Span | None = None,
        scores: bool = False,
        statistics: bool = False,
    ) -> Path:
        """Learn a table, and give each row its own group's fit after it and prediction before it.

        The arguments are those of `OLS.learn_path`. A `delay` in rows counts the rows of the same key.
        """
        return readouts.learn_path(
            self._store, Table(X), (y, w, t), bse, residuals, delay, scores, statistics
        )

    def predict_one(self, x: Row) -> float:
        """The prediction of the row's group.

        A key with no rows gets the pooled fit's prediction: with a window or decay, that of the 256 newest keys.
        """
        key, features = self._split(x)
        return math.nan if key is None else readouts.predict_one(self._store, key, features)

    def predict_many(self, X: Data) -> Data:
        """`predict_one` for a table, as a series of its library."""
        return readouts.predict_many(self._store, Table(X))

    def predict_dist_one(self, x: Row) -> StudentT:
        """Student's t distribution of a new observation, from the fit that `predict_one` uses."""
        key, features = self._split(x)
        found = distribution(self._store, key, features)
        return found if key is not None else type(found)(math.nan, math.nan, 0)

    def predict_interval_many(self, X: Data, alpha: float = 0.05, w: Data = 1.0) -> Data:
        """`Result.predict_interval_many`, with each row by the fit that `predict_one` uses."""
        table, store = Table(X), self._store
        coded = factorize_keys(table, store.by, store.spec.drop)
        with store.lock:
            return readouts.intervals(store, table, coded, alpha, w)

    def score_one(self, x: Row, y: Cell, w: float = 1.0) -> float:
        """`OLS.score_one` by the row's group; NaN if that has no rows."""
        key, features = self._split(x)
        return readouts.score_one(self._store, key, features, y, w)

    def keys(self) -> list[Key]:
        """The groups' keys, in order of first appearance."""
        with self._store.lock:
            return list(self._store.compact().keys.keys())

    def items(self) -> Iterator[tuple[Key, Regressor]]:
        """Each key, with a copy of its model."""
        return ((key, self[key]) for key in self.keys())

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys())

    def __len__(self) -> int:
        with self._store.lock:
            return self._store.table.count - self._store.table.keys.n_removed

    def __bool__(self) -> bool:
        return True  # a model, whether or not it has groups yet

    def __contains__(self, key: Key) -> bool:
        with self._store.lock:
            return plain_key(key, self._store.key_label) in self._store.table.keys.codes

    def __getitem__(self, key: Key) -> Regressor:
        """A copy of one group's model."""
        store = self._store
        with store.lock:
            return with_store(
                self.model, store.alone(store.table.keys.codes[plain_key(key, store.key_label)])
            )

    def pop(self, key: Key, *default: object) -> Regressor | object:
        """Remove a group and return its model. As with a dict, an unknown key gives `default` or a KeyError."""
        store = self._store
        with store.lock:
            if default and key not in self:
                return default[0]
            model = self[key]
            store.remove(store.table.keys.find([plain_key(key, store.key_label)]))
            return model

    def expire(self, before: Cell) -> Self:
        """Remove the groups whose last time is earlier than `before`, and return them as a `Grouped`."""
        store, (moment, zone) = self._store, (month_time if self.spec.months else one_time)(before)
        with store.lock:
            if not store.has_clocks:
                raise StreamolsError("expire needs the rows' times: name their column, as in OLS(time='ts')")
            common_zone(store.table.schema.ledger.zone, zone)
            live = store.table.keys.live()
            idle = live[clocks.latest(store.table, live) < moment]
            expired = with_store(self, store.take(idle))
            store.remove(idle)
            return expired

    def results(
        self, library: str = "polars", *, cov_type: str = "nonrobust", statistics: bool = False
    ) -> Data:
        """A "polars", "pandas" or "pyarrow" table with a row for each group: its key columns, "nobs", "sigma2",
        and "params.x" and "bse.x" for each coefficient x; then "last_time", if rows come with times. What a group
        leaves undefined is NaN. `statistics` adds "tvalues.x", "pvalues.x" and "rsquared". The settings `outliers` and
        `drift` add "n_outliers" and "n_alarms".

        `cov_type` may be "HC0" or "HC1" if the model has `fourth_moments`, and "HAC" if it also has `lags`.
        `streamols.regress` gives any kind by key.
        """
        if cov_type != "nonrobust":
            self.model.result(cov_type)  # which refuses the errors that such a model cannot give
        store = self._store
        with store.lock:
            keys, numbers = self._key_columns(), readouts.figures(store, statistics, cov_type)
            if not store.has_clocks:
                return frame_of(library, keys, numbers)
            zone = store.table.schema.ledger.zone
            times = as_times(store.spec.true_times(clocks.latest(store.table, slice(None))), zone)
            return frame_of(
                library,
                keys,
                numbers | {LAST_TIME: times},
                [LAST_TIME] * (zone == AWARE and not store.spec.months),
            )

    def rollup(self, by: Name | Sequence[Name]) -> Self:
        """The groups merged to coarser keys: those of some of the key columns."""
        columns, store = _key_names(by), self._store
        for name in set(columns).difference(store.by):
            raise StreamolsError(f"{name!r} is not one of the key columns, which are {list(store.by)}")
        with store.lock:
            codes, keys = factorize_keys(Table(self._key_columns()), columns, drop=False)
            return with_store(self, store.rolled_up(codes, keys, columns))

    def to_table(self, library: str = "polars") -> Data:
        """A "polars", "pandas" or "pyarrow" table with a row for each group: its key columns, and "state" as bytes."""
        with self._store.lock:
            return frame_of(
                library, self._key_columns(), {STATE: values_of(self._store, description_of(self))}
            )

    @staticmethod
    def from_table(table: Data, by: Name | Sequence[Name] | None = None) -> Grouped:
        """The groups of any rows from `to_table`, with those that share a key added.

        `by` names the key columns, if they are not those that the states were made with.
        """
        return cast(Grouped, model_of(table, None if by is None else _key_names(by)))

    def _key_columns(self) -> dict[Name, list[Cell]]:
        return self._store.compact().keys.columns(self._store.by)

    def _panel(self) -> pooling.Panel:
        store = self._store
        with store.lock:
            keys, table = self._key_columns(), store.table
            schema = Schema(store.spec, table.schema.layout, store.ledger())
            return pooling.Panel(
                schema,
                table.pooled(),
                Table(keys),
                table.cells(schema.layout.names, slice(None)).plain.copy(),
                rows_in(self.notes),
            )

    def pooled(
        self, cov_type: str | None = None, cluster: Name | list[Name] = None, *, df: str | None = None
    ) -> Result:
        """The one fit of all the rows, whatever their keys.

        With `cov_type="cluster"` the errors allow for any correlation within a group. `cluster` names one key
        column to cluster by instead, or a list of them. "a^b" stands for the pairs of a and b. "CR3" and `df`
        are as in `regress`.
        """
        return Result(pooling.pooled(self._panel(), cov_type, cluster, df))

    def within(
        self,
        cov_type: str | None = None,
        cluster: Name | list[Name] = None,
        effects: Name | list[Name] = None,
        *,
        df: str | None = None,
    ) -> Result:
        """The fixed effects fit: common slopes, and a constant for each group, or for each value of each key
        column named in `effects`. A level's only row is left out. The rest is as in `pooled`."""
        return Result(pooling.within(self._panel(), cov_type, cluster, effects, df))

    def cross_validate(
        self,
        l1: Penalties = None,
        l2: Penalties | EllipsisType = ...,
        *,
        nonnegative: bool = False,
        standardize: bool = False,
    ) -> CrossValidation:
        """Choose the pooled fit's penalty: predict each group from all the others, along a path of `l1` or `l2`.

        A list is a path, and None asks for one that suits the data. The path is of `l1` unless `l2` is either of
        those. `l2` is the model's own if it is not given. The rest is as in `Result.refit`.
        """
        return cross_validate(self._panel(), l1, l2, nonnegative, standardize)


def subsets_of(groups: Grouped, places: Iterable[np.ndarray]) -> Iterator[Grouped]:
    """For each array of places in `groups.keys()`, a copy of those groups. No other thread may hold `groups`."""
    groups._store.compact()
    return (with_store(groups, groups._store.take(rows)) for rows in places)


def parts_of(groups: Grouped, by: Sequence[Name]) -> Iterator[tuple[Key, Grouped]]:
    """Each value of some of the key columns, with a copy of the groups that have it."""
    groups = groups.clone(include_attributes=True)
    codes, keys = factorize_keys(Table(groups._key_columns()), by, drop=False)
    return zip(keys, subsets_of(groups, rows_by_code(codes, len(keys))), strict=False)
