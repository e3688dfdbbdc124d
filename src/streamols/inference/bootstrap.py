"""The wild cluster bootstrap with the null imposed (Cameron, Gelbach and Miller, 2008), from the clusters' Grams.

A replicate flips the sign of each cluster's residuals from the fit under the null. Its estimate and its clusters'
scores are linear in the gap δ between the estimate and the null value, so five numbers give its t value for every null.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..covariance.cluster_grams import ClusterGrams
from ..covariance.kinds import Clustered
from ..data.values import whole_number
from ..errors import StreamolsError
from .distributions import checked_alpha
from .hypotheses import Restrictions, restricted
from .regression import Regression

_MOST_REPS = 10**7
_SIGNS_AT_ONCE = 2**18
_TIE = 1e-9  # t values whose squares are within this share of each other are equal
_FARTHEST = 2.0**20  # standard errors from the estimate, past which an interval has no end


class WildBootstrap(NamedTuple):
    """A test that `effect` has a stated value, and the interval of the values that it does not reject."""

    effect: float
    pvalue: float
    ci_lower: float
    ci_upper: float
    reps: int  # fewer than were asked for, if they are all the patterns of signs


def _signs(clusters: int, reps: int, seed: int) -> Iterator[np.ndarray]:
    """Blocks (replicates, clusters) of ±1: every pattern if `reps` is their number, and otherwise random ones."""
    random, step = np.random.default_rng(seed), _SIGNS_AT_ONCE // clusters + 1
    for start in range(0, reps, step):
        numbers = np.arange(start, min(start + step, reps))
        if reps == 2**clusters:
            yield 1.0 - 2 * (numbers[:, None] >> np.arange(clusters) & 1)
        else:
            yield np.where(random.random((len(numbers), clusters)) < 0.5, 1.0, -1.0)


def _replicates(by_cluster: ClusterGrams, direction: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Rows a to e for which a replicate's t² is (a + b·δ)² / (c + d·δ + e·δ²). `direction` is a whitened unit vector.

    Under the null, the clusters' scores are scores + δ·slopes.
    """
    slopes, estimates, scores = by_cluster.grams @ direction, [], []
    for part in by_cluster.scores, slopes:
        change = signs @ part  # in the whitened coefficients
        estimates.append(change @ direction)
        scores.append(signs * (part @ direction) - change @ slopes.T)
    # With all its signs alike, a replicate is the sample itself. A variance of 0 makes it count, whatever the rounding.
    differs, (fixed, moving) = np.abs(signs.sum(axis=1)) < signs.shape[1], scores
    pairs = (fixed, fixed), (2 * fixed, moving), (moving, moving)
    return np.array([*estimates, *(np.einsum("rg,rg->r", *pair) * differs for pair in pairs)])


def _reach(pvalue: Callable[[float], float], alpha: float, step: float) -> float:
    """The gap at which the test starts to reject, on the side of `step`."""
    inside, outside = 0.0, step
    while pvalue(outside) > alpha:
        if outside / step > _FARTHEST:
            return math.copysign(math.inf, step)
        inside, outside = outside, 2 * outside
    for _ in range(40):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if pvalue(middle) > alpha else (inside, middle)
    return inside


def wild_bootstrap(
    regression: Regression, restriction: Restrictions, value: float, reps: int, seed: int, alpha: float
) -> WildBootstrap:
    regression.require("the wild bootstrap")
    if not isinstance(regression.covariance, Clustered) or len(regression.uncertainty.clusters) > 1:
        raise StreamolsError("the wild bootstrap needs errors clustered in one way, as in `cluster='firm'`")
    reps, seed = whole_number("reps", reps, 1, _MOST_REPS), whole_number("seed", seed, 0)
    alpha, (exact, effect, values, _) = checked_alpha(alpha), restricted(regression, restriction, value)
    if len(values) != 1:
        raise StreamolsError(f"the wild bootstrap takes one restriction, not {len(values)}")
    whitened, estimate = exact.rounded()[0], effect.rounded().item()
    if not regression.uncertainty.standard_errors(whitened[:, None]).item() > 0:
        return WildBootstrap(estimate, math.nan, math.nan, math.nan, 0)
    by_cluster, norm = regression.cluster_grams, float(np.linalg.norm(whitened))
    clusters, width = by_cluster.scores.shape
    direction, reps = np.pad(whitened / norm, (0, width - len(whitened))), min(reps, 2**clusters)
    a, b, c, d, e = np.hstack([_replicates(by_cluster, direction, s) for s in _signs(clusters, reps, seed)])
    error = float(np.linalg.norm(by_cluster.scores @ direction))
    sample = int(reps != 2**clusters)  # which counts beside random replicates

    def pvalue(gap: float) -> float:
        is_as_far = (a + b * gap) ** 2 >= (1 - _TIE) * (gap / error) ** 2 * (c + gap * (d + gap * e))
        return (int(is_as_far.sum()) + sample) / (reps + sample)

    lower, upper = (estimate - norm * _reach(pvalue, alpha, step) for step in (error, -error))
    return WildBootstrap(estimate, pvalue((effect - values).rounded().item() / norm), lower, upper, reps)
