"""Running means, covariances and correlations."""

from collections.abc import Iterable

import numpy as np

from ..core.solve import Method, refuse_underflow
from ..core.state import State
from ..data.tables import Table
from ..data.values import Data, Name, Row
from ..store.spec import DEFAULT_MAX_FEATURES, Spec
from .model import Model
from .ols import OLS
from .store import Store

Square = dict[Name, dict[Name, float]]


class Moments(Model):
    """Exact running means and co-moments of named columns, by row or by batch, merged with `+`.

    Its settings mean what they do in `OLS`.

    Examples
    --------
    >>> left, right = Moments(), Moments()
    >>> left.update({"a": 1e9 + 1, "b": 2.0})
    >>> right.update_many({"a": [1e9 + 2, 1e9 + 3], "b": [4.0, 9.0]})
    >>> total = left + right
    >>> total.nobs, total.mean
    (3, {'a': 1000000002.0, 'b': 5.0})
    >>> total.cov()["a"]
    {'a': 1.0, 'b': 3.5}

    References
    ----------
    Chan, Golub and LeVeque (1979), Updating formulae and a pairwise algorithm for computing sample variances.
    """

    def __init__(
        self,
        features: Iterable[Name] | None = None,
        missing: str = "raise",
        *,
        weighting: str = "precision",
        max_features: int = DEFAULT_MAX_FEATURES,
    ) -> None:
        spec = Spec(features, False, missing=missing, weighting=weighting, max_features=max_features)
        super().__init__(Store(spec))

    # A state ends with a target, which here is 0 throughout.
    def update(self, x: Row, w: float = 1.0) -> None:
        """Add one row."""
        OLS.learn_one(self, x, 0.0, w)  # type: ignore[arg-type]

    def update_many(self, X: Data, w: Data = None) -> None:
        """Add the rows of a data frame or an array."""
        table = Table(X)
        self._store.learn_many(self.spec.batch(table, np.broadcast_to(0.0, table.length), w))

    def unlearn_one(self, x: Row, w: float = 1.0) -> None:
        """Take back a row that was added. If 13 digits would not be kept, `MergeError` leaves all as it was."""
        with self._taking_back() as part:
            part.update(x, w)

    def unlearn_many(self, X: Data, w: Data = None) -> None:
        """Take back the rows of a table, all or none."""
        with self._taking_back() as part:
            part.update_many(X, w)

    def _ordered(self) -> State:
        with self._store.lock:
            state = self._store.state(0)
            return state.select(tuple(self._store.table.schema.design.fitted(state.names)))

    @property
    def mean(self) -> dict[Name, float]:
        state = self._ordered()
        means = state.means if state.weight else np.full(state.size - 1, np.nan)
        return dict(zip(state.names, means[:-1].tolist(), strict=True))

    def cov(self, ddof: int = 1) -> Square:
        """Covariances by name: the weighted mean products times n / (n − ddof). NaN unless n > ddof."""
        state = self._ordered()
        n = state.nobs(self.spec.method.frequency)
        divisor = state.weight / n * (n - ddof) if n > max(ddof, 0) else np.nan
        return _by_name(state, _comoments(state) / divisor)

    def corr(self) -> Square:
        """Correlations by name; NaN for a constant column."""
        state = self._ordered()
        comoments = _comoments(state)
        spreads = np.sqrt(np.where(comoments.diagonal() > 0, comoments.diagonal(), np.nan))
        correlations = np.clip(comoments / spreads / spreads[:, None], -1.0, 1.0)
        np.fill_diagonal(correlations, spreads / spreads)
        return _by_name(state, correlations)


def _comoments(state: State) -> np.ndarray:
    refuse_underflow(state, Method())
    return state.comoments[:-1, :-1]


def _by_name(state: State, square: np.ndarray) -> Square:
    rows = (dict(zip(state.names, row, strict=True)) for row in square.tolist())
    return dict(zip(state.names, rows, strict=True))
