"""Least squares over a sliding window."""

from collections.abc import Iterable, Mapping

from ..inputs.values import Cell, Name, Row
from ..spec import DEFAULT_MAX_FEATURES, Span, Spec, checked_window
from ..stores.store import ONLY, Store
from .regressor import Regressor


class RollingOLS(Regressor):
    """Exact least squares on the latest rows. Each window's fit is that of a fresh `OLS` on its rows.

    Parameters
    ----------
    window
        A number of rows, or a time such as "30d". Rows then come with their times, as `t=` or in `time`, and the
        window holds those later than the latest less `window`. A late row takes its place, unless that is outside.
    half_life
        If given, a row's weight also halves with each half-life of its age, as in `DecayingOLS`.

    The other parameters are those of `OLS`.

    Examples
    --------
    >>> model = RollingOLS(window=3)
    >>> for x, y in [(1e12, -1e12), (0, 1), (1, 3), (2, 2)]:
    ...     model.learn_one({"x": x}, y)
    >>> model.intercept, model.weights, model.sigma2
    (1.5, {'x': 0.5}, 1.5)

    References
    ----------
    Tangwongsan, Hirzel and Schneider (2017), Low-latency sliding-window aggregation in worst-case constant
    time, for the two-stack method.
    """

    def __init__(
        self,
        window: Span = 100,
        features: Iterable[Name] | None = None,
        fit_intercept: bool = True,
        l2: float = 0.0,
        missing: str = "raise",
        *,
        terms: str | None = None,
        target: Name = None,
        weighting: str = "precision",
        max_features: int = DEFAULT_MAX_FEATURES,
        half_life: Span | None = None,
        time: Name = None,
        min_periods: int = 0,
        prior: Mapping[Name, float] | None = None,
    ) -> None:
        common = features, fit_intercept, l2, missing, terms, target, weighting, max_features
        super().__init__(
            Store(Spec(*common, time, min_periods, prior, window=checked_window(window), half_life=half_life))
        )

    def learn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None:
        """Learn one row. After an error the model is as it was."""
        self._store.learn_one(ONLY, x, y, w, t)

    def predict_one(self, x: Row) -> float:
        """The prediction for one row; 0.0 before any has been learned."""
        return self._store.predict_one(ONLY, x)
