"""Student's t, as one of river's distributions. Those bring in scipy.stats, so import this late."""

import math
import random
from functools import cached_property

from river.proba.base import ContinuousDistribution
from scipy import special


class StudentT(ContinuousDistribution):
    """Student's t with location `mu`, scale `sigma` and `df` degrees of freedom.

    For a prediction, sigma² is the estimated variance of its error. Everything but `mu` is NaN until the
    model has more rows than coefficients. sigma is infinite at a row on which no learned row bears.
    """

    def __init__(self, mu: float, sigma: float, df: float, seed: int | None = None) -> None:
        self.mu, self.sigma, self.df, self.seed = mu, sigma, df, seed

    @cached_property
    def _rng(self) -> random.Random:  # type: ignore[override]
        """river's own `__init__` would seed one at once, which takes longer than learning and predicting."""
        return random.Random(self.seed)

    def __repr__(self) -> str:
        return f"t(μ={self.mu:.3f}, σ={self.sigma:.3f}, df={self.df:g})"

    __str__ = __repr__  # river's is the name of the class

    def __call__(self, x: float) -> float:
        """The density at x."""
        if self.sigma == 0:
            return math.inf if x == self.mu else 0.0
        if not self.df > 0:
            return math.nan
        z = (x - self.mu) / self.sigma
        log_density = -(self.df + 1) / 2 * math.log1p(z * z / self.df) - special.betaln(0.5, self.df / 2)
        return math.exp(log_density) / (self.sigma * math.sqrt(self.df))

    def cdf(self, x: float) -> float:
        if self.sigma == 0:
            return float(x >= self.mu)
        return float(special.stdtr(self.df, (x - self.mu) / self.sigma))

    def ppf(self, probability: float) -> float:
        """The quantile."""
        z = float(special.stdtrit(self.df, probability))
        return self.mu + self.sigma * z if probability != 0.5 or math.isfinite(self.sigma) else self.mu

    def sample(self) -> float:
        return self.ppf(self._rng.random())

    @property
    def mode(self) -> float:
        return self.mu

    @property
    def n_samples(self) -> float:
        return self.df + 1

    def update(self, x: float) -> None:
        raise NotImplementedError("a predictive distribution is fixed; teach the model instead")

    revert = update
