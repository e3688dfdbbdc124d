"""Least squares that forgets."""

from collections.abc import Iterable, Mapping

from ..inputs.values import Name
from ..spec import DEFAULT_MAX_FEATURES, Span, Spec, checked_half_life
from ..stores.store import Store
from .ols import OLS
from .regressor import Regressor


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
    ) -> None:
        common = features, fit_intercept, l2, missing, terms, target, weighting, max_features
        super().__init__(
            Store(Spec(*common, time, min_periods, prior, half_life=checked_half_life(half_life)))
        )

    # Both keep their rows in a buffer, and one more call would add a tenth to the time of either.
    learn_one, predict_one = OLS.learn_one, OLS.predict_one
