"""Ordinary least squares over everything seen so far."""

from collections.abc import Iterable

from ..fourth.state import MAX_FEATURES, FourthState
from ..inputs.batch import Batch
from ..inputs.intake import DEFAULT_MAX_FEATURES, one_of
from ..inputs.values import Name
from ..states.state import State
from .tracking import TrackingModel


class OLS(TrackingModel):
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
        The right side of a formula, such as "log(x) + C(city)", in place of `features`.
    target
        A name for y, shown in summaries and errors.
    weighting
        What w means: "precision" (the inverse of the row's error variance) or "frequency" (a count of rows).
    max_features
        The most columns that the model will hold.
    fourth_moments
        Whether to keep what robust standard errors and the tests of the residuals need. Time and memory then
        grow as the fourth power of the number of features, of which there may be 50.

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
    ) -> None:
        super().__init__()
        self._configure(features, fit_intercept, l2, missing, terms, target, weighting, max_features)
        self.fourth_moments = bool(one_of("fourth_moments", fourth_moments, True, False))
        if fourth_moments:
            advice = "That is the limit with fourth_moments=True, whose memory grows as their fourth power"
            self._intake.cap(MAX_FEATURES, advice)
        self._start(FourthState.empty() if fourth_moments else State.empty())

    learn_one = TrackingModel._learn_one  # itself, since one more call would add a tenth to its time

    def _summarise(self, batch: Batch) -> State:
        summary = self._buffer.summary
        if isinstance(summary, FourthState):
            return summary.next_part(batch, self.weighting == "frequency")
        return State.of(batch)
