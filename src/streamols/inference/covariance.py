"""The kinds of covariance, each of which turns a solution into its `Uncertainty`. See docs/statistics.md."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import StreamolsError
from ..inputs.values import one_of
from ..kernels.algebra import Pairs
from ..kernels.variance import satterthwaite_df
from ..residuals.anchored import Part, part_of
from ..residuals.clusters import Clusters
from ..residuals.fourth_moments import FourthMoments, fourth_products
from ..residuals.lags import Lags
from ..residuals.rereadable import ClusterSums, Rereadable, rows_of
from ..solve import Solution
from ..states.decayed import Decayed

FEW_CLUSTERS = 30
# A variance from scores that is under this share of the classical one is their rounding error: they are all 0.
_VANISHING = 1e-24


class Uncertainty(NamedTuple):
    """The coefficients' covariance is R'·middle·R for the solution's root R.

    Kept so, rather than multiplied out, it gives intervals and tests with all their digits even where the
    intercept and a timestamp's slope are almost perfectly correlated.
    """

    middle: float | np.ndarray  # a number stands for that times the identity
    df: float  # of the t and F distributions
    floor: float = 0.0  # a whitened unit's variance under this is not an estimate
    notes: tuple[str, ...] = ()
    clusters: Mapping[str, int] = {}  # how many each way of clustering has

    def standard_errors(self, whitened: np.ndarray, squares: np.ndarray | None = None) -> np.ndarray:
        """Of the linear combinations whose whitened forms are the columns, with these sums of squares."""
        if squares is None:
            squares = np.einsum("ij,ij->j", whitened, whitened)
        if isinstance(self.middle, float):
            return math.sqrt(self.middle) * np.sqrt(squares)
        variances = np.einsum("ij,ij->j", whitened, self.middle @ whitened)
        if not self.floor:
            return np.sqrt(np.maximum(variances, 0.0))
        rounding = 1e-14 * (np.sqrt(np.abs(self.middle.diagonal())) @ np.abs(whitened)) ** 2
        return np.sqrt(np.where(variances < self.floor * squares + rounding, np.nan, variances))

    def covariance(self, whitened: np.ndarray) -> np.ndarray:
        product = whitened.T @ np.dot(self.middle, whitened)
        return (product + product.T) / 2


class Allowance(enum.Flag):
    """The departures from independent errors of one variance that a covariance allows for."""

    NONE = 0
    DECAY = enum.auto()
    HETEROSKEDASTICITY = enum.auto()
    AUTOCORRELATION = enum.auto()
    CLUSTERING = enum.auto()


class Covariance(Protocol):
    @property
    def name(self) -> str:
        """Its `cov_type`."""

    @property
    def allows(self) -> Allowance:
        """A test that cannot allow for the same is refused."""

    @property
    def needs(self) -> tuple[type[Part], ...]:
        """What the state must have beside it, unless its rows can be read again."""

    def estimate(self, solution: Solution) -> Uncertainty: ...


class Classical:
    """sigma2·(X'WX)⁻¹, or under a ridge penalty the sandwich that takes its place."""

    name, allows, needs = "nonrobust", Allowance.NONE, ()

    def estimate(self, solution: Solution) -> Uncertainty:
        sigma2, scores = solution.sigma2, solution.score_state
        return Uncertainty(sigma2 if scores is None else sigma2 * solution.whiten(scores), solution.df_resid)


class Decay:
    """The classical covariance where the weights fade, and so are not precisions. See docs/live.md."""

    name, allows, needs = "decay", Allowance.DECAY, ()

    def estimate(self, solution: Solution) -> Uncertainty:
        squared = solution.score_state
        assert squared is not None
        df = satterthwaite_df(solution.df_resid, solution.nobs, squared.nobs(solution.method.frequency))
        return Uncertainty(solution.sigma2 * solution.whiten(squared), float(df))


@dataclass(frozen=True)
class White:
    """White (1980), from the sum of w²e²xx'; and MacKinnon and White's (1985) corrections."""

    name: str
    corrected: bool = False  # by n / (n − k − 1)
    power: int = 0  # of one less a row's leverage, by which its term is divided
    allows = Allowance.HETEROSKEDASTICITY

    @property
    def needs(self) -> tuple[type[Part], ...]:
        return (Rereadable,) if self.power else (FourthMoments,)

    def estimate(self, solution: Solution) -> Uncertainty:
        if self.power and solution.method.absorbed:
            raise StreamolsError(f"{self.name} needs each row's leverage, which fixed effects hide; use HC1")
        if rows := rows_of(solution):
            middle = rows.by_row(solution, self.power)
        else:
            columns, residual = _score_factors(solution)
            middle = _symmetric(fourth_products(solution, f"cov_type={self.name!r}")(4, residual, columns))
        correction = solution.nobs / solution.df_resid if self.corrected and solution.df_resid else 1.0
        return _sandwich(solution, correction * middle, solution.df_resid)


class NeweyWest:
    """Newey and West (1987), with Bartlett's weights. Only with fixed effects is it corrected, as HC1 is."""

    name, needs = "HAC", (Lags, FourthMoments)
    allows = Allowance.HETEROSKEDASTICITY | Allowance.AUTOCORRELATION

    def estimate(self, solution: Solution) -> Uncertainty:
        if rows := rows_of(solution):
            middle, longest = rows.by_time(solution, as_panel=False).middle, rows.lags
        else:
            # Refuses columns whose fourth powers are out of range.
            fourth_products(solution, "cov_type='HAC'")
            (lags, anchor), (columns, residual) = part_of(solution, Lags, self.name), _score_factors(solution)
            middle, longest = lags.newey_west(columns @ anchor, residual @ anchor), lags.longest
        correction = (
            solution.nobs / solution.df_resid if solution.method.absorbed and solution.df_resid else 1.0
        )
        note = f"Standard errors allow for autocorrelation up to lag {longest:,}."
        return _sandwich(solution, correction * middle, solution.df_resid, note)


class DriscollKraay:
    """Driscoll and Kraay (1998): Newey and West's sum over the times' total scores, corrected as for clusters."""

    name, needs = "DK", (Rereadable,)
    allows = Allowance.HETEROSKEDASTICITY | Allowance.AUTOCORRELATION | Allowance.CLUSTERING

    def estimate(self, solution: Solution) -> Uncertainty:
        rows = part_of(solution, Rereadable, self.name)[0]
        sums = rows.by_time(solution, as_panel=True)
        (count,) = sums.counts.values()
        note = f"Standard errors allow for {count:,} times, and autocorrelation up to lag {rows.lags:,}."
        return _from_clusters(solution, sums, note)


class Clustered:
    """From each cluster's score, with fixest's factor G/(G − 1) · (n − 1)/(n − K) for the least G."""

    name, needs = "cluster", (Clusters,)
    allows = Allowance.HETEROSKEDASTICITY | Allowance.AUTOCORRELATION | Allowance.CLUSTERING

    def estimate(self, solution: Solution) -> Uncertainty:
        if rows := rows_of(solution):
            sums = rows.by_cluster(solution)
        else:
            clusters, anchor = part_of(solution, Clusters, self.name)
            columns, residual = _score_factors(solution)
            middle = np.sum(
                [sign * s.T @ s for sign, s in clusters.scores(columns @ anchor, residual @ anchor)], 0
            )
            sums = ClusterSums(
                middle,
                dict(zip(map(str, clusters.ways), clusters.counts, strict=True)),
                clusters.effect_parameters,
            )
        counts = " and ".join(f"{count:,}" for count in sums.counts.values())
        return _from_clusters(solution, sums, f"Standard errors allow for {counts} clusters.")


def _from_clusters(solution: Solution, sums: ClusterSums, note: str) -> Uncertainty:
    """With the correction G/(G − 1) · (n − 1)/(n − K), for the way that has the fewest clusters."""
    fewest, notes, middle = min(sums.counts.values()), [note], sums.middle * math.nan
    if fewest < FEW_CLUSTERS:
        notes.append(f"With under {FEW_CLUSTERS} clusters they tend to be too small, and so do the p-values.")
    free = solution.nobs - solution.rank - sums.effect_parameters
    if fewest > 1 and solution.df_resid and free > 0:
        middle = sums.middle * fewest / (fewest - 1) * (solution.nobs - 1) / free
        variances = np.linalg.eigvalsh(middle)
        if variances[0] < -1e-13 * variances[-1] - _VANISHING * solution.sigma2:
            middle = _without_negative_variances(middle, solution)
            notes.append("The covariance had negative eigenvalues, which were set to 0, as fixest does.")
    return _sandwich(solution, middle, max(fewest - 1, 0), *notes)._replace(clusters=sums.counts)


def _score_factors(solution: Solution) -> tuple[Pairs, Pairs]:
    """The whitened columns and the residual, as combinations of (1, x, y)."""
    return solution.score_columns[:-1], solution.score_columns[-1:]


def _symmetric(upper: Pairs) -> np.ndarray:
    """The matrix whose upper triangle lies in one row."""
    size = math.isqrt(2 * upper.shape[1])
    matrix, places = np.empty((size, size)), np.triu_indices(size)
    matrix[places] = matrix.T[places] = upper.rounded()[0]
    return matrix


def _sandwich(solution: Solution, middle: np.ndarray, df: float, *notes: str) -> Uncertainty:
    sigma2 = solution.sigma2
    return Uncertainty(middle * math.nan if math.isnan(sigma2) else middle, df, _VANISHING * sigma2, notes)


def _without_negative_variances(middle: np.ndarray, solution: Solution) -> np.ndarray:
    """The middle of the covariance R'·middle·R once its negative eigenvalues are 0.

    That matrix may span sixty orders of magnitude. On the axes of R it is graded, and keeps its small eigenvalues.
    """
    from scipy.linalg import eigh, lapack

    kept, repaired = np.ix_(solution.kept, solution.kept), np.zeros_like(middle)
    lengths, axes = lapack.dgejsv(solution.root[kept], joba=2)[:2]
    values, vectors = eigh(axes.T @ middle[kept] @ axes * lengths * lengths[:, None], driver="ev")
    root = axes @ (vectors * np.sqrt(np.maximum(values, 0.0)) / lengths[:, None])
    repaired[kept] = root @ root.T
    return repaired


_COVARIANCES: list[Covariance] = [
    Classical(),
    White("HC0"),
    White("HC1", corrected=True),
    White("HC2", power=1),
    White("HC3", power=2),
    NeweyWest(),
    DriscollKraay(),
    Clustered(),
]
_BY_NAME = {covariance.name: covariance for covariance in _COVARIANCES}


def implied_cov_type(cov_type: str | None, cluster: object, lags: int | None = None) -> str:
    """Unless it is given, `cluster` or `lags` says which errors are wanted."""
    if cluster is None:
        return cov_type or ("nonrobust" if lags is None else "HAC")
    if cov_type not in (None, Clustered.name):
        raise StreamolsError(
            f"`cluster={cluster!r}` and `cov_type={cov_type!r}` ask for different standard errors"
        )
    return Clustered.name


def covariance_for(solution: Solution, cov_type: str) -> Covariance:
    """The covariance of this name, if the solution's state has what it needs."""
    if isinstance(solution.state, Decayed) and cov_type in (Classical.name, Decay.name):
        return Decay()
    covariance = _BY_NAME[one_of("cov_type", cov_type, *_BY_NAME)]
    for kind in () if not covariance.needs or rows_of(solution) else covariance.needs:
        part_of(solution, kind, f"cov_type={cov_type!r}")
    return covariance
