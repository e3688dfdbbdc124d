"""One regression for each key."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from river import base

from ..errors import StateError, StreamolsError
from ..inference.result import Result
from ..inputs.design import declared_features
from ..inputs.frames import frame_of
from ..inputs.intake import one_of
from ..inputs.keys import Key, code_keys, plain_key
from ..inputs.tables import Table
from ..inputs.values import Name, missing_value
from ..states.state import Gaps
from .groups import panel
from .groups.array_store import ArrayStore
from .groups.model_store import ModelStore
from .groups.store import Store
from .learner import Learner
from .ols import OLS
from .paths import PathModel


class Grouped(Learner, base.Regressor):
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

    def __init__(self, model: PathModel, by: Name | Sequence[Name]) -> None:
        super().__init__()
        if not isinstance(model, PathModel) or model._state().weight:
            raise StreamolsError("model must be an OLS, RollingOLS or DecayingOLS that has learned nothing")
        self._by = list(declared_features(by) or ()) if isinstance(by, list | tuple) else [by]
        if not self._by:
            raise StreamolsError("by must name at least one key column")
        self.model, self.by = model._blank(), list(self._by) if len(self._by) > 1 else self._by[0]
        self._intake = self.model._intake
        self._hides_keys = self._intake.design.direct and not self._intake.declared
        self._store, self._undo = self._new_store(), ExitStack()

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"model": OLS(missing="drop"), "by": "ordinal_date"}

    def _new_store(self) -> Store:
        template = self.model._blank()
        plain = isinstance(template, OLS) and not template.fourth_moments
        return ArrayStore(template) if plain else ModelStore(template)  # type: ignore[arg-type]

    @property
    def timed(self) -> bool:
        return self.model.timed

    @contextmanager
    def _changing(self) -> Iterator[ExitStack]:
        """All that is changed inside is taken back after an error or an interrupt."""
        with self._lock, ExitStack() as undo:
            self._undo = undo
            undo.callback(self._store.keys.truncate, len(self._store.keys))
            yield undo
            undo.pop_all()

    def _recover(self) -> None:
        self._undo.close()

    def _split(self, x: Mapping[Name, Any]) -> tuple[Key, Mapping[Name, Any]]:
        """A row's key, None if that is missing and may be, and its features."""
        if not isinstance(x, Mapping):
            raise StreamolsError(f"a row must be a dict from names to values, not a {type(x).__name__}")
        features, parts = dict(x) if self._hides_keys else x, []
        for name in self._by:
            part = features.pop(name, None) if self._hides_keys else x.get(name)  # type: ignore[attr-defined]
            if (
                type(part) not in (str, int)
                and (part := plain_key(part, name)) is None
                and not self._intake.drop
            ):
                raise missing_value(name)
            parts.append(part)
        return parts[0] if len(parts) == 1 else None if None in parts else tuple(parts), features

    def learn_one(self, x: Mapping[Name, Any], y: Any, w: float = 1.0, t: Any = None) -> None:
        """Learn one row, which holds its key. After an error the model is as it was."""
        key, features = self._split(x)
        with self._lock:
            store = self._store
            code = store.keys.codes.get(key)
            if code is not None and store.learn_quickly(code, features, y, w, t):
                return
            with self._changing() as undo:
                if key is None:
                    self.model._time(t)
                    absent = [self._key_label, *self._intake.row(features, y, w)[3]]
                    store.note_dropped(Gaps.of_row(absent), {}, undo)
                else:
                    store.learn_row(
                        int(store.keys.enter([key])[0]) if code is None else code, features, y, w, t, undo
                    )

    @property
    def _key_label(self) -> Name:
        return self._by[0] if len(self._by) == 1 else tuple(self._by)

    def _features(self, table: Table) -> Table:
        return table.without(self._by) if self._hides_keys or table.library == "numpy" else table

    def learn_many(self, X: Any, y: Any, w: Any = None, t: Any = None) -> None:
        """Learn a table that holds the key columns. After an error the model is as it was."""
        table = Table(X)
        codes, keys = code_keys(table, self._by, self._intake.drop)
        batch, times = self._intake.batch(self._features(table), y, w), self.model._times(t, table.length)
        if not batch.length:
            return
        null = keys.index(None) if self._intake.drop and None in keys else None
        with self._changing() as undo:
            store = self._store
            targets = store.keys.enter(keys if null is None else keys[:null] + keys[null + 1 :])
            targets = targets if null is None else np.insert(targets, null, -1)
            store.learn_batch(batch, times, codes, targets, self._key_label, undo)

    def predict_one(self, x: Mapping[Name, Any]) -> float:
        """The prediction of the row's group.

        A key with no rows gets the pooled fit's prediction; or, since windows and decay have none, 0.0.
        """
        key, features = self._split(x)
        with self._lock:
            store = self._store
            return math.nan if key is None else store.predict_row(store.keys.codes.get(key, -1), features)

    def predict_many(self, X: Any) -> Any:
        """`predict_one` for a table, as a series of its library."""
        table = Table(X)
        codes, keys = code_keys(table, self._by, self._intake.drop)
        with self._lock:
            predictions = self._store.predict_rows(self._features(table), codes, self._store.keys.find(keys))
        if self._intake.drop and None in keys:
            predictions[codes == keys.index(None)] = np.nan
        return table.series_like(predictions, self.model.target)

    def keys(self) -> list[Key]:
        """The groups' keys, in order of first appearance."""
        with self._lock:
            return list(self._store.keys.list)

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys())

    def __len__(self) -> int:
        with self._lock:
            return len(self._store.keys)

    def __bool__(self) -> bool:
        return True  # a model, whether or not it has groups yet

    def __contains__(self, key: Key) -> bool:
        with self._lock:
            return plain_key(key, self._key_label) in self._store.keys.codes

    def __getitem__(self, key: Key) -> Any:
        """A copy of one group's model."""
        with self._lock:
            return self._store.model(self._store.keys.codes[plain_key(key, self._key_label)])

    def _gaps(self) -> Gaps:
        with self._lock:
            return self._store.all_gaps()

    @property
    def nobs(self) -> float:
        with self._lock:
            return self._store.nobs()

    @property
    def feature_names(self) -> list[Name]:
        with self._lock:
            return list(self._intake.design.fitted(self._store.known()).values())

    @property
    def is_blank(self) -> bool:
        return not len(self) and not self.n_dropped

    def results(self, library: str = "polars") -> Any:
        """A "polars", "pandas" or "pyarrow" table with a row for each group: its key columns, "nobs", "sigma2",
        and "params.x" and "bse.x" for each coefficient x. What a group leaves undefined is NaN."""
        with self._lock:
            return frame_of(library, self._key_columns(self._store.keys.list), self._store.figures())

    def _key_columns(self, keys: list[Any]) -> dict[Name, list[Any]]:
        if len(self._by) == 1:
            return {self._by[0]: keys}
        return {name: [key[i] for key in keys] for i, name in enumerate(self._by)}

    def _panel(
        self, cov_type: str, cluster: Any, effects: Any = None
    ) -> tuple[OLS, np.ndarray, np.ndarray, list[np.ndarray]]:
        """The pooled model, the states of the groups that have rows, and each one's effect and clusters."""
        with self._lock:
            model, keys = self._store.pooled_model(), self.keys()
            cells = self._store.selected(model._solution().state.names)
            used = np.flatnonzero(cells[:, 0] > 0)
            cells = cells[used]
        columns = Table(self._key_columns(keys))

        def codes_of(names: Any) -> np.ndarray:
            names = self._by if names is None else list(names) if isinstance(names, list | tuple) else [names]
            if not names or not set(names) <= set(self._by):
                raise StreamolsError(
                    f"clusters and effects must be among the key columns {self._by}, not {names}"
                )
            return (
                np.arange(len(used))
                if set(names) == set(self._by)
                else code_keys(columns, names, False).codes[used]
            )

        ways = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
        if cov_type != "cluster" and cluster is not None:
            raise StreamolsError("cluster= needs cov_type='cluster'")
        if not 1 <= len(ways) <= 2:
            raise StreamolsError("cluster must be one key column, or a list of two")
        return model, cells, codes_of(effects), [codes_of(way) for way in ways if cov_type == "cluster"]

    def pooled(self, cov_type: str = "nonrobust", cluster: Any = None) -> Result:
        """The one fit of all the rows, whatever their keys.

        With `cov_type="cluster"` the errors allow for any correlation within a group; or within one key
        column named as `cluster`; or within either of a list of two.
        """
        if cov_type == "cluster" or cluster is not None:
            model, cells, _, clusterings = self._panel(cov_type, cluster)
            return panel.pooled_clustered(model, cells, clusterings)
        with self._lock:
            model = self._store.pooled_model()
        return model.result(cov_type)

    def within(self, cov_type: str = "nonrobust", cluster: Any = None, effects: Any = None) -> Result:
        """The fixed effects fit: common slopes, and a constant for each group, or for each value of the key
        column named as `effects`. `cov_type` and `cluster` are as in `pooled`."""
        return panel.within(
            *self._panel(one_of("cov_type", cov_type, "nonrobust", "cluster"), cluster, effects)
        )

    def check_mergeable(self) -> None:
        self.model.check_mergeable()

    def _absorb(self, other: Self) -> None:
        theirs = other.clone(include_attributes=True)._store  # as of one moment, and never ourselves
        with self._changing() as undo:
            targets = self._store.keys.enter(theirs.keys.list)
            self._store.note_dropped(
                theirs.gaps, {int(targets[c]): n for c, n in theirs.dropped.items()}, undo
            )
            self._store.absorb(theirs, targets, undo)

    def _export(self) -> dict[str, Any]:
        return self._store.export()

    def _restore(self, saved: dict[str, Any]) -> None:
        store = self._new_store()
        store.restore(saved)
        keys, width = store.keys.list, len(self._by)
        if width > 1 and not all(type(key) is tuple and len(key) == width for key in keys):
            raise StateError("the groups' keys do not match the key columns")
        for name, column in self._key_columns(keys).items():
            if not set(map(type, column)) <= {str, int} and any(plain_key(k, name) is None for k in column):
                raise StateError("a group's key is missing")
        self._store = store
