"""One regression for each key, and the figures and predictions of all the keys at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Self, cast

import numpy as np

from ..core.group_kernels import predict_by_group
from ..core.groups import Fits, fit_cells, rows_by_code
from ..core.state import Decayed, State
from ..covariance.kinds import CLASSICAL
from ..data.design import blank_without_baselines, declared_features
from ..data.keys import Key, factorize_keys, plain_key
from ..data.packed import FEATURES, WEIGHT, Layout, Packed
from ..data.tables import STATE, Table, frame_of, named_columns
from ..data.times import AWARE, as_times, common_zone, month_time, one_time
from ..data.values import Cell, Data, Name, Row, Saved, missing_value
from ..effects.effect_sums import EffectSums
from ..errors import StreamolsError
from ..inference import pooling
from ..inference.cross_validation import CrossValidation, Penalties, cross_validate
from ..inference.distributions import t_critical
from ..inference.prediction import Prediction, bounds_of, predict_batch, predict_table, weights_of
from ..inference.regression import Regression
from ..inference.result import Result
from ..live import clocks, gate
from ..live.gate_kernels import ALARMS, DF, LEVERAGE, MEAN_SE, NOISE, OUTLIERS
from ..store.schema import Schema
from ..store.table import StateTable
from .invalid import skipping, spread
from .model import description_of, fixed, with_store
from .ols import OLS
from .regressor import Regressor, Supervised, check_statistics, predict_one, row_counts, rows_in, t_tests
from .state_table import model_of, values_of
from .store import Store

LAST_TIME = "last_time"
_ALL, _FIGURES = slice(None), {"params", "bse", "sigma2", "nobs", "statistics"}


def _key_names(by: Name | Sequence[Name]) -> list[Name]:
    columns = list(declared_features(by if isinstance(by, list | tuple) else [by]) or ())
    if not columns:
        raise StreamolsError("by must name at least one key column")
    return columns


class Grouped(Supervised):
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

    model: Regressor = fixed("model", lambda self: with_store(self._template, Store(self.spec)))
    by: Name | list[Name] = fixed("by", lambda self: list(by) if len(by := self._store.by) > 1 else by[0])

    def __init__(self, model: Regressor, by: Name | Sequence[Name]) -> None:
        if not isinstance(model, Regressor) or model.nobs:
            raise StreamolsError("model must be an OLS, RollingOLS or DecayingOLS that has learned nothing")
        self._template = with_store(model, Store(model.spec))
        super().__init__(Store(model.spec, _key_names(by)))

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
            advice = "use mutate({'model': {'l2': ...}})"
            raise StreamolsError(f"{name!r} is not a mutable attribute of Grouped; {advice}")
        (changed := self.model).mutate(new_attrs.get("model", {}))
        self._respecify(changed.spec)

    def _split(self, x: Row) -> tuple[Key, Row]:
        """A row's key, None if that is missing and may be, and its features."""
        if type(x) is not dict and not isinstance(x, Mapping):
            raise StreamolsError(f"a row must be a dict from names to values, not a {type(x).__name__}")
        store, parts = self._store, []
        features = dict(x) if store.spec.design.open else None
        for name in store.by:
            part = x.get(name) if features is None else features.pop(name, None)
            part = part if type(part) in (str, int) else plain_key(part, name)
            if part is None and not store.spec.drop:
                raise missing_value(name)
            parts.append(part)
        key = parts[0] if len(parts) == 1 else None if None in parts else tuple(parts)
        return key, x if features is None else features

    def learn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None:
        """Learn one row, which holds its key. After an error the model is as it was."""
        key, features = self._split(x)
        self._store.learn_one(key, features, y, w, t)

    def predict_one(self, x: Row) -> float:
        """The prediction of the row's group.

        A key with no rows gets the pooled fit's prediction: with a window, decay or gate, that of 256 keys.
        """
        key, features = self._split(x)
        return math.nan if key is None else predict_one(self._store, key, features)

    def _with_rows(self, keys: list[Key]) -> tuple[np.ndarray, np.ndarray]:
        """The codes of those keys that have rows; and each key's place among those, or -1 if another fit stands in."""
        targets, places = self._store.table.keys.find(keys), np.full(len(keys), -1)
        self._store.refuse_twins([keys[place] for place in np.flatnonzero(targets < 0).tolist()])
        found = np.flatnonzero(targets >= 0)
        found = found[self._store.table.holds_rows(targets[found])]
        places[found] = np.arange(len(found))
        return targets[found], places

    def _predictions(self, table: Table) -> np.ndarray:
        store, spec = self._store, self.spec
        codes, keys = factorize_keys(table, store.by, spec.drop)
        with store.lock:
            (targets, places), schema = self._with_rows(keys), store.table.schema
            known = store.table.held_columns() if schema.has_levels else schema.layout.names
            names = tuple(schema.design.fitted(known))
            batch = schema.query_batch(table, known, names, store.by)
            # Where every key has a fit, a blank one only checks the values.
            blank = EffectSums.blank(spec.effects) if spec.effects else State.empty()
            stand_in = store.solution(-1) if len(targets) < len(keys) else schema.solve(blank, ())
            values = predict_batch(stand_in, batch, table, spec.drop)
            if schema.has_levels or spec.effects:  # the levels that a group has decide its columns
                for place, rows in zip(places.tolist(), rows_by_code(codes, len(keys)), strict=False):
                    if place >= 0:
                        fit = store.solution(int(targets[place]))
                        values[rows] = predict_table(fit, schema, fit.known, table.take(rows), store.by)
            else:
                is_all = np.array_equal(targets, np.arange(store.table.count))  # which spares a copy
                cells = store.table.cells(names, _ALL if is_all else targets)
                exact = fit_cells(cells, len(names), schema.method.rule(names), {"exact"}).exact
                for start in range(0, batch.length, batch.step):
                    part = slice(start, stop := min(start + batch.step, batch.length))
                    features = batch.features(names, start, stop)
                    predict_by_group(values[part], features, places[codes[part]], exact)
        if spec.drop and None in keys:
            values[codes == keys.index(None)] = np.nan
        return values

    def _foreseen(self, table: Table) -> np.ndarray:
        """For each row, the figures of `gate.foresee` and then its prediction."""
        store, figures = self._store, np.empty((0, 6))
        codes, keys = factorize_keys(table, store.by, self.spec.drop)
        with store.lock:
            means, schema = self._predictions(table), store.table.schema
            (targets, places), names = self._with_rows(keys), tuple(schema.design.fitted(schema.layout.names))
            cells = store.table.cells(names, targets)
            if len(targets) < len(keys):  # the state that stands in comes after the others
                state, places[places < 0] = store.table.stand_in().select(names), len(targets)
                cells = cells._replace(plain=np.vstack([cells.plain, state.plain.cells.ravel()]))
                if isinstance(state, Decayed):
                    cells = cells._replace(squared=np.vstack([cells.squared, state.squared.cells.ravel()]))
            if table.length:
                batch = schema.query_batch(table, schema.layout.names, names, store.by)
                rows = np.zeros((table.length + 1, FEATURES + len(names)))
                rows[:, WEIGHT], rows[1:, FEATURES:] = 1.0, batch.features(names, 0, table.length)
                packed = Packed(Layout(names), rows)
                figures = gate.foresee(store.table, packed, names, cells, places[codes]).figures[1:-1]
        figures[np.isnan(means)] = np.nan
        return np.column_stack([figures, means])

    def predict_interval_many(self, X: Data, alpha: float = 0.05, w: Data = 1.0) -> Data:
        """`Result.predict_interval_many`, with each row by the fit that `predict_one` uses."""
        self.spec.refuse_effects("intervals, since the effects have no standard errors")
        figures = spread(*skipping(self.spec, self._foreseen, self._foreseen, table := Table(X)))
        degrees, places = np.unique(figures[:, DF], return_inverse=True)
        means, error, leverage, sigma2 = (figures[:, at] for at in (-1, MEAN_SE, LEVERAGE, NOISE))
        critical = t_critical(alpha, degrees)[places]
        columns: Data = bounds_of(means, error, leverage, critical, sigma2, weights_of(w, table))
        return table.like(dict(zip(Prediction._fields, columns, strict=True)))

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
        with (store := self._store).lock:
            code = store.table.keys.codes[plain_key(key, store.key_label)]
            return with_store(self._template, store.alone(code))

    def pop(self, key: Key, *default: object) -> Regressor | object:
        """Remove a group and return its model. As with a dict, an unknown key gives `default` or a KeyError."""
        with (store := self._store).lock:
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
        spec, in_utc = self.spec, []
        with (store := self._store).lock:
            keys, numbers = self._key_columns(), _figures(store.table, statistics, cov_type)
            if store.has_clocks:
                zone = store.table.schema.ledger.zone
                numbers[LAST_TIME] = as_times(spec.true_times(clocks.latest(store.table, _ALL)), zone)
                in_utc = [LAST_TIME] * (zone == AWARE and not spec.months)
            return frame_of(library, keys, numbers, in_utc)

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
            states = values_of(self._store, description_of(self))
            return frame_of(library, self._key_columns(), {STATE: states})

    @staticmethod
    def from_table(table: Data, by: Name | Sequence[Name] | None = None) -> Grouped:
        """The groups of any rows from `to_table`, with those that share a key added.

        `by` names the key columns, if they are not those that the states were made with.
        """
        return cast(Grouped, model_of(table, None if by is None else _key_names(by)))

    def _key_columns(self) -> dict[Name, list[Cell]]:
        return self._store.compact().keys.columns(self._store.by)

    def _panel(self) -> pooling.Panel:
        with (store := self._store).lock:
            keys, table = Table(self._key_columns()), store.table
            schema = Schema(store.spec, table.schema.layout, store.ledger())
            pooled, cells = table.pooled(), table.cells(table.names, _ALL).plain.copy()
            return pooling.Panel(schema, pooled, keys, cells, rows_in(self.notes))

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


def _fits_in_turn(table: StateTable, known: tuple[Name, ...], cov_type: str) -> tuple[Fits, list[set[Name]]]:
    """The figures of groups that have fixed effects or robust errors; and each one's columns, singletons aside."""
    schema, labels, held = table.schema, table.schema.design.fitted(known), list[set[Name]]()
    fits = Fits.room_for(table.count, len(labels), schema.method.rule(labels), _FIGURES)
    for code, state in enumerate(map(table.state, range(table.count))):
        try:
            solution, columns = schema.solve(state, known), schema.held(state)
            result = Result(
                Regression(solution, schema, CLASSICAL.of_type(cov_type, solution), solution.known)
            )
            fits.params[code], fits.bse[code] = list(result.params.values()), list(result.bse.values())
            fits.sigma2[code] = result.sigma2
            fits.nobs[code] = result.nobs, result.rsquared, result.df_inference
        except StreamolsError:  # no group stops another
            fits.params[code] = fits.bse[code] = fits.sigma2[code] = fits.nobs[code] = np.nan
            fits.nobs[code, 0], columns = state.nobs(schema.method.frequency), ()
        held.append(set(columns))
    return fits, held


def _figures(table: StateTable, statistics: bool, cov_type: str) -> dict[str, np.ndarray]:
    """The columns of numbers in `Grouped.results`."""
    schema, spec, known = table.schema, table.schema.spec, table.held_columns()
    labels = schema.design.fitted(known)
    if is_in_turn := spec.effects or cov_type != "nonrobust":
        fits, held = _fits_in_turn(table, known, cov_type)
    else:
        wanted = _FIGURES if statistics else _FIGURES - {"statistics"}
        fits = fit_cells(table.cells(tuple(labels), _ALL), len(labels), schema.method.rule(labels), wanted)

    def groups_with(level: Name) -> np.ndarray:
        if is_in_turn:
            return np.array([level in columns for columns in held], bool)
        return table.cells((level,), _ALL).has_nonzero

    blank_without_baselines(schema.design, known, groups_with, (fits.params, fits.bse))
    names = schema.method.coefficient_names(labels.values())
    numbers = {"nobs": row_counts(spec, fits.nobs[:, 0]), "sigma2": fits.sigma2[:, 0]}
    numbers |= named_columns(names, params=fits.params, bse=fits.bse)
    if statistics:
        check_statistics(spec)
        numbers |= named_columns(names, **t_tests(spec, fits.params, fits.bse, fits.nobs[:, 2:]))
        numbers["rsquared"] = fits.nobs[:, 1]
    counts = ("n_outliers", OUTLIERS, spec.screens), ("n_alarms", ALARMS, spec.drift)
    return numbers | {name: table.read(gate.GATE, _ALL)[:, at].copy() for name, at, kept in counts if kept}


def subsets_of(groups: Grouped, places: Iterable[np.ndarray]) -> Iterator[Grouped]:
    """For each array of places in `groups.keys()`, a copy of those groups. No other thread may hold `groups`."""
    groups._store.compact()
    return (with_store(groups, groups._store.take(rows)) for rows in places)


def parts_of(groups: Grouped, by: Sequence[Name]) -> Iterator[tuple[Key, Grouped]]:
    """Each value of some of the key columns, with a copy of the groups that have it."""
    groups = groups.clone(include_attributes=True)
    codes, keys = factorize_keys(Table(groups._key_columns()), by, drop=False)
    return zip(keys, subsets_of(groups, rows_by_code(codes, len(keys))), strict=False)
