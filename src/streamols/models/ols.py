"""The three regressors: over all the rows so far, over a sliding window, and with decay."""

from collections.abc import Iterable, Mapping

from ..data.values import Cell, Name, Row
from ..store.buffers import SparseBuffer
from ..store.spec import DEFAULT_MAX_FEATURES, Span, checked_half_life, checked_window
from ..store.table import ONLY
from .drift import ResidualDrift
from .regressor import Regressor, predict_one


class OLS(Regressor):
    """Exact least squares, learned by row or by batch and merged with `+`.

    At any time the fit is that of all the rows seen, to the last digit or so, whatever their order. Do not
    put a scaler in front: none is needed, and a running one changes the meaning of each row.

    Parameters
    ----------
    features
        The features, in order. Other keys are then ignored, and an absent one is missing. By default every
        key is a feature, and an absent one is 0.
    fit_intercept
        Whether the model has a constant.
    l2
        Ridge penalty: the fit minimises RSS + l2·‖slopes‖².
    missing
        What a None, NaN or null does: "raise" an error, or "drop" the row and count it.
    terms
        The right side of a formula, such as "log(x) + C(city)", in place of `features`. Fixed effects
        follow a bar, as in "x | firm + year".
    target
        A name for y, shown in summaries and errors.
    weighting
        What w means: "precision" (the inverse of the row's error variance) or "frequency" (a count of rows).
    max_features
        The most columns that the model will hold.
    fourth_moments
        Whether to keep what robust standard errors and the tests of the residuals need. Time and memory then
        grow as the fourth power of the number of features, of which there may be 50.
    lags
        For rows in order of time: the longest lag at which to keep what the residuals' autocorrelations need. Such
        a model does not merge.
    time
        The column that holds each row's time. It is not a feature, unless `features` or `terms` name it.
    min_periods
        Until the model has this many rows, its coefficients are NaN and it predicts the target's mean.
    prior
        Slopes, by name, for the ridge to shrink toward in place of 0.
    outliers
        Whether to "keep" every row, or to "drop" and count those that the fit before them makes implausible.
    outlier_limit
        The prediction error, in standard errors, past which a row is implausible.
    drift
        A `ResidualDrift`, whose settings give the model an alarm that is saved with it.
    invalid
        What an infinity, a bad time or an undefined term does: "raise" an error, or "drop" the row and count it.

    Examples
    --------
    >>> model = OLS()
    >>> for x, y in [(0, 1), (1, 3), (2, 2), (3, 5), (4, 4)]:
    ...     model.learn_one({"x": x}, y)
    >>> model.intercept, model.weights, model.sigma2
    (1.4, {'x': 0.8}, 1.2)
    >>> model.predict_one({"x": 5})
    5.4

    References
    ----------
    Chan, Golub and LeVeque (1979), Updating formulae and a pairwise algorithm for computing sample variances.
    """

    fourth_moments: bool

    def __init__(
        self,
        features: Iterable[Name] | None = None,
        fit_intercept: bool = True,
        l2: float = 0.0,
        missing: str = "raise",
        *,
        terms: str | None = None,
        target: Name = None,
        weighting: str = "precision",
        max_features: int = DEFAULT_MAX_FEATURES,
        fourth_moments: bool = False,
        lags: int = 0,
        time: Name = None,
        min_periods: int = 0,
        prior: Mapping[Name, float] | None = None,
        outliers: str = "keep",
        outlier_limit: float = 5.0,
        drift: ResidualDrift | None = None,
        invalid: str = "raise",
    ) -> None:
        Regressor.__init__(self, locals())

    def learn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None:
        """Learn one row. After an error the model is as it was."""
        buffer = self._store.table.buffer  # type: ignore[attr-defined]
        if t is None and (row := buffer.pack(x, y, w)) and len(buffer.rows) < buffer.capacity:
            try:
                return buffer.rows.extend(row)  # with no lock: see `Buffer`
            except BufferError:
                pass  # another thread has just closed it
        store = self._store
        if t is None and not store.spec.timed and isinstance(buffer, SparseBuffer):
            with store.lock:
                if store.table.learn_novel(x, y, w):  # type: ignore[attr-defined]
                    return None
        return store.learn_one(ONLY, x, y, w, t)

    def predict_one(self, x: Row) -> float:
        """The prediction for one row; 0.0 before any has been learned."""
        buffer = self._store.table.buffer  # type: ignore[attr-defined]
        # No lock: the tracker's kernel holds the GIL, and a buffer agrees with itself even once replaced.
        query = buffer.tracker and buffer.pack_query(x, 0.0, 1.0)
        if query and (value := buffer.tracker(query)) == value:
            return value
        return predict_one(self._store, ONLY, x)


class RollingOLS(Regressor):
    """Exact least squares on the latest rows. Each window's fit is that of a fresh `OLS` on its rows.

    Parameters
    ----------
    window
        A number of rows, or a time such as "30d", "6mo" or "5y". Rows then come with their times, as `t=` or in
        `time`, and the window holds those later than the latest less `window`. A late row takes its place, unless
        that is outside.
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
        outliers: str = "keep",
        outlier_limit: float = 5.0,
        drift: ResidualDrift | None = None,
        invalid: str = "raise",
    ) -> None:
        window = checked_window(window)  # which may not be None
        Regressor.__init__(self, locals())

    def learn_one(self, x: Row, y: Cell, w: float = 1.0, t: Cell = None) -> None:
        """Learn one row. After an error the model is as it was."""
        self._store.learn_one(ONLY, x, y, w, t)

    def predict_one(self, x: Row) -> float:
        """The prediction for one row; 0.0 before any has been learned."""
        return predict_one(self._store, ONLY, x)


class DecayingOLS(Regressor):
    """Exact least squares in which a row's weight halves with each half-life of its age.

    `sigma2` is unbiased under that decay, and the standard errors allow for it. A feature that has been idle
    for so long that its rows have faded away is aliased until it moves again.

    Parameters
    ----------
    half_life
        A number of rows, or a time such as "7d"; rows then come with their times, as `t=` or in `time`, in any order.

    The other parameters are those of `OLS`.

    Examples
    --------
    >>> model = DecayingOLS(half_life=10)
    >>> for i in range(400):
    ...     model.learn_one({"x": i % 5}, (2 if i < 100 else -1) * (i % 5))
    >>> round(model.weights["x"], 6)
    -1.0
    """

    def __init__(
        self,
        half_life: Span = 100,
        features: Iterable[Name] | None = None,
        fit_intercept: bool = True,
        l2: float = 0.0,
        missing: str = "raise",
        *,
        terms: str | None = None,
        target: Name = None,
        weighting: str = "precision",
        max_features: int = DEFAULT_MAX_FEATURES,
        time: Name = None,
        min_periods: int = 0,
        prior: Mapping[Name, float] | None = None,
        outliers: str = "keep",
        outlier_limit: float = 5.0,
        drift: ResidualDrift | None = None,
        invalid: str = "raise",
    ) -> None:
        half_life = checked_half_life(half_life)  # which may not be None
        Regressor.__init__(self, locals())

    # Both keep their rows in a buffer, and one more call would add a tenth to the time of either.
    learn_one, predict_one = OLS.learn_one, OLS.predict_one
