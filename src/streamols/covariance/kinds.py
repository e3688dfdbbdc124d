"""Every kind of standard error. docs/statistics.md has the formulas.

To add a kind, subclass `Covariance` and list it in `_KINDS`. It declares the `Sum` that it `needs`, one pass gathers
that for all the fits at hand, `meat` reads it, and `estimate` makes the small-sample corrections.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.higher_moments import Lags, fourth_products
from ..core.residual_sums import part_of
from ..core.solve import Solution
from ..core.state import Decayed
from ..core.variance import satterthwaite_df
from ..data.keys import key_sets
from ..data.values import Cell, Name, one_of, refuse_values, whole_number
from ..errors import DataError, StreamolsError
from .cluster_grams import ClusterGrams, ClusterProducts
from .sums import ClusterIndex, Clustering, ClusterScores, LagProducts, Meat, RowProducts, Sum, bartlett

SECOND_PASS = "a second pass: use streamols.regress, or give result the rows again as data="
FEW_CLUSTERS, FEW_EFFECTIVE_CLUSTERS = 30, 12
_VANISHING = 1e-24  # a variance from scores under this share of the classical one is their rounding error
_NO_PART = 1e-16  # and so is a squared cosine under this
_MOST_LAGS = 100_000


class Uncertainty(NamedTuple):
    """The coefficients' covariance is R'·meat·R, where R'R is the bread (X'WX)⁻¹.

    Kept so, rather than multiplied out, it gives intervals and tests with all their digits even where the
    intercept and a timestamp's slope are almost perfectly correlated.
    """

    meat: float | np.ndarray  # a number stands for that times the identity
    df: float  # of the t and F distributions
    notes: Sequence[str] = ()
    clusters: Mapping[str, int] = {}  # how many each clustering has
    sigma2: float = 0.0  # the classical meat, if this one is made from scores
    effective: Mapping[int, float] = {}  # by place, G* of each coefficient that rests on few clusters
    least_share: float = 0.1  # of an estimate's classical variance, on which some score must bear
    # Unit rows, in whitened terms. An estimate that has a part along any of them has no error, for this reason.
    blind: np.ndarray | None = None
    why_blind: str = ""
    unrepaired: np.ndarray | None = None  # the meat, if it had negative eigenvalues
    tests_repaired: bool = False  # whether a variance that was negative gives a test all the same

    def is_blind_to(self, whitened: np.ndarray) -> np.ndarray:
        """A mask of the linear combinations in the columns of `whitened`."""
        if self.blind is None:
            return np.zeros(whitened.shape[1], bool)
        return ((self.blind @ whitened) ** 2).sum(axis=0) > _NO_PART * (whitened**2).sum(axis=0)

    def was_negative(self, whitened: np.ndarray) -> np.ndarray:
        """A mask of the combinations whose variance is positive only by the repair, and so gives no test."""
        if self.unrepaired is None or self.tests_repaired:
            return np.zeros(whitened.shape[1], bool)
        return np.einsum("ij,ij->j", whitened, self.unrepaired @ whitened) < 0

    @property
    def floor(self) -> float:
        """A whitened unit's variance under this is not an estimate."""
        return _VANISHING * self.sigma2

    def df_of(self, places: Sequence[int] | np.ndarray) -> float:
        """The degrees of freedom for a test of these coefficients: the fewest that any of them has."""
        return min([self.df, *(self.effective[place] - 1 for place in places if place in self.effective)])

    def standard_errors(self, whitened: np.ndarray, squares: np.ndarray | None = None) -> np.ndarray:
        """Of the linear combinations whose whitened forms are the columns, with these sums of squares."""
        if squares is None:
            squares = np.einsum("ij,ij->j", whitened, whitened)
        if isinstance(self.meat, float):
            return math.sqrt(self.meat) * np.sqrt(squares)
        variances = np.einsum("ij,ij->j", whitened, self.meat.dot(whitened))
        if self.blind is not None:
            variances[self.is_blind_to(whitened)] = np.nan
        if not self.floor:
            return np.sqrt(np.maximum(variances, 0.0))
        rounding = 1e-14 * np.square(np.sqrt(abs(self.meat.diagonal())).dot(abs(whitened)))
        is_lost = variances < self.floor * squares + rounding
        if np.count_nonzero(is_small := variances < self.least_share * self.sigma2 * squares):
            is_lost |= is_small & self._vanishes(whitened, squares)
        return np.sqrt(np.where(is_lost, np.nan, variances))

    def _vanishes(self, whitened: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """A mask of the combinations whose errors estimate nothing, since the fit forces their scores to 0.

        A dummy for one cluster, or for one row, has a score of 0 in every cluster whatever y is, which leaves a null
        space in the meat. An estimate that lies in it, all but for its other controls, has an error from those alone.
        But a meat of rank G − 1 has a null space for want of clusters alone.
        """
        values, axes = np.linalg.eigh(self.meat if self.unrepaired is None else self.unrepaired)
        seen = axes[:, np.abs(values) > 1e-13 * values[-1] + self.floor]
        is_unseen: np.ndarray = ((seen.T @ whitened) ** 2).sum(axis=0) < self.least_share * squares
        return is_unseen & (seen.shape[1] < max(self.clusters.values(), default=math.inf) - 1)

    def covariance(self, whitened: np.ndarray) -> np.ndarray:
        product = whitened.T @ np.dot(self.meat, whitened)
        return (product + product.T) / 2


class Allowance(enum.Flag):
    """The departures from independent errors of one variance that a covariance allows for."""

    NONE = 0
    DECAY = enum.auto()
    HETEROSKEDASTICITY = enum.auto()
    AUTOCORRELATION = enum.auto()
    CLUSTERING = enum.auto()


@dataclass(frozen=True)
class Covariance:
    """A kind of standard error, with the options that were given for it."""

    name: str  # its `cov_type`
    clusters: tuple[Clustering, ...] = ()
    lags: int | str | None = None  # or "auto"
    time: str | None = None
    df: str = "effective"
    unit: str | None = None
    allows: ClassVar[Allowance] = Allowance.NONE  # a test that cannot allow for the same is refused
    uses_scores: ClassVar[bool] = True
    most_ways: ClassVar[int] = 8  # of clustering

    def __post_init__(self) -> None:
        if len(self.clusters) > self.most_ways:
            raise StreamolsError(
                f"{len(self.clusters)} ways of clustering are more than the limit of {self.most_ways} "
                f"for cov_type={self.name!r}"
            )

    @property
    def columns(self) -> list[str]:
        """Those that a row must have, besides the model's."""
        return [name for name in chain(*self.clusters, [self.time, self.unit]) if name is not None]

    def of_type(self, cov_type: str, solution: Solution | None = None) -> Covariance:
        """Another kind with the same options. A `unit` is for Newey-West alone."""
        if solution and isinstance(solution.state, Decayed) and cov_type in ("nonrobust", "decay"):
            return Decay("decay")
        if cov_type == self.name:
            return self
        kind = _KINDS[one_of("cov_type", cov_type, *_KINDS)]
        return kind(cov_type, self.clusters, self.lags, self.time, self.df)

    def needs(self, solution: Solution) -> Sum:
        """What a second pass must add up."""
        raise NotImplementedError

    def meat(self, solution: Solution, total: Any, index: ClusterIndex) -> Meat:
        """From that sum, once it has all the rows."""
        return Meat(total.whitened(total.total))

    def meat_of_state(self, solution: Solution) -> Meat:
        """In one pass, from what the state holds."""
        raise StreamolsError(f"cov_type={self.name!r} needs {SECOND_PASS}")

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        raise NotImplementedError


class Classical(Covariance):
    """sigma2·(X'WX)⁻¹, or under a ridge penalty the sandwich that takes its place."""

    uses_scores = False

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        sigma2, scores = solution.sigma2, solution.score_state
        return Uncertainty(sigma2 if scores is None else sigma2 * solution.whiten(scores), solution.df_resid)


class Decay(Classical):
    """The classical covariance where the weights fade, and so are not precisions. See docs/live.md."""

    allows = Allowance.DECAY

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        assert isinstance(solution.state, Decayed)
        nobs_squared = solution.state.squared.nobs(solution.method.frequency)
        df = satterthwaite_df(solution.df_resid, solution.nobs, nobs_squared)
        return super().estimate(solution, meat)._replace(df=float(df))


class White(Covariance):
    """White (1980), from the sum of w²e²xx'; and MacKinnon and White's (1985) corrections."""

    allows = Allowance.HETEROSKEDASTICITY

    def needs(self, solution: Solution) -> Sum:
        power = {"HC2": 1, "HC3": 2}.get(self.name, 0)  # of one less a row's leverage, which divides its term
        if power and solution.method.absorbed:
            raise StreamolsError(f"{self.name} needs each row's leverage, which fixed effects hide; use HC1")
        return RowProducts(solution, power)

    def meat_of_state(self, solution: Solution) -> Meat:
        if self.name in ("HC2", "HC3"):
            return super().meat_of_state(solution)
        products, columns = fourth_products(solution, f"cov_type={self.name!r}"), solution.score_columns
        matrix, upper = np.empty((len(columns) - 1,) * 2), np.triu_indices(len(columns) - 1)
        matrix[upper] = matrix.T[upper] = products(4, columns[-1:], columns[:-1]).rounded()[0]
        return Meat(matrix)

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        return _by_rows(solution, meat, is_corrected=self.name == "HC1")


class NeweyWest(Covariance):
    """Newey and West (1987), with Bartlett's weights. Only with fixed effects is it corrected, as HC1 is; but within
    a panel's units it is corrected as in fixest, with the times for clusters."""

    allows = Allowance.HETEROSKEDASTICITY | Allowance.AUTOCORRELATION

    def needs(self, solution: Solution) -> Sum:
        if self.lags is None:
            raise StreamolsError("errors that allow for autocorrelation need the longest lag, as in `lags=4`")
        if self.time is not None:
            return ClusterScores(solution, [(name,) for name in self.columns], with_shares=self.name == "DK")
        if self.name == "DK":
            raise StreamolsError("Driscoll-Kraay errors need the column of times, as in `time='year'`")
        if solution.method.frequency:
            raise StreamolsError("with frequency weights, the copies of a row have no order in time")
        return LagProducts(solution, self._longest_lag(solution.nobs))

    @property
    def _is_panel(self) -> bool:
        return self.unit is not None or self.name == "DK"

    def _longest_lag(self, times: float) -> int:
        """For "auto", fixest's rule in a panel, and in one series Newey and West's (1994), as in statsmodels."""
        if self.lags == "auto":
            rule = times**0.25 if self._is_panel else 4 * (times / 100) ** (2 / 9)
            return int(max(min(rule, times - 1), 0))
        if (lags := int(self.lags or 0)) >= times > 0:
            raise StreamolsError(f"`lags={lags}` must be fewer than the {times:,.0f} times that there are")
        return lags

    def meat(self, solution: Solution, total: LagProducts | ClusterScores, index: ClusterIndex) -> Meat:
        if isinstance(total, LagProducts):
            return Meat(total.whitened(total.total[0]), notes=[_lag_note(total.lags)])
        ((codes, *units), sums), is_by_time = total.cells(total.all_ways), self.name == "DK"
        if not is_by_time and len(sums) != solution.nobs:
            remedy = "use `cov_type='DK'`" if units else "for a panel give `unit` or use `cov_type='DK'`"
            problem = f"some rows{' of one unit' * len(units)} share a time, so they have no order"
            raise DataError(f"{problem}; {remedy}", self.time)
        distinct, time = np.unique(codes, return_inverse=True)
        order, times = index.in_order_of_time(distinct)
        time, unit = np.argsort(order)[time], units[0] if units else 0 * time
        # The units' series go end to end, with zeros for the times that a unit lacks, and enough between
        # units that no lag joins two.
        lags, order = self._longest_lag(len(times)), np.lexsort([time, unit])
        steps = np.minimum(np.diff(time[order], prepend=0), lags + 1)
        places = np.where(np.diff(unit[order], prepend=-1), lags + 1, steps).cumsum()
        series = np.zeros((len(total.whitening), places[-1] + 1))
        series[:, places] = sums[order, total.score_places].T
        what = f"{len(times):,} times, and " * is_by_time, f" within {self.unit}" * len(units)
        notes, closing = [_lag_note(lags, *what)], "They close up, since a lag counts the times that occur."
        if lags and (gaps := _count_gaps(times)):
            notes.append(f"Gaps in {self.time}: {gaps:,}. {closing}")
        meat = total.meat(solution, index) if is_by_time else Meat(series, {str(self.time): len(times)})
        matrix = total.whitened(bartlett(series, lags))
        return meat._replace(matrix=matrix, effect_parameters=index.effect_parameters, notes=notes)

    def meat_of_state(self, solution: Solution) -> Meat:
        lags, anchor = part_of(solution, Lags, "cov_type='HAC'")
        fourth_products(solution, "cov_type='HAC'")  # refuses columns whose fourth powers are out of range
        columns = solution.score_columns @ anchor
        return Meat(lags.newey_west(columns[:-1], columns[-1:]), notes=[_lag_note(lags.longest)])

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        if self._is_panel:
            return _by_clusters(self, solution, meat)
        return _by_rows(solution, meat, is_corrected=bool(solution.method.absorbed))


def _lag_note(lags: int, besides: str = "", within: str = "") -> str:
    return f"Standard errors allow for {besides}autocorrelation{within} up to lag {lags:,}."


class Clustered(Covariance):
    """From each cluster's score, with fixest's correction G/(G − 1) · (n − 1)/(n − K) for the least G."""

    allows = Allowance.HETEROSKEDASTICITY | Allowance.AUTOCORRELATION | Allowance.CLUSTERING

    def needs(self, solution: Solution) -> Sum:
        if not self.clusters:
            raise StreamolsError(
                f"cov_type={self.name!r} needs the column of clusters, as in `cluster='firm'`"
            )
        return ClusterScores(solution, self.clusters, with_shares=True)

    def meat(self, solution: Solution, total: ClusterScores, index: ClusterIndex) -> Meat:
        return total.meat(solution, index)

    def meat_of_state(self, solution: Solution) -> Meat:
        raise StreamolsError(
            f"cov_type={self.name!r} needs clusters: learn with Grouped, and call its pooled or within with "
            f"cov_type={self.name!r}; or {SECOND_PASS}"
        )

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        return _by_clusters(self, solution, meat)


class Jackknife(Clustered):
    """CR3: (G − 1)/G · Σ (β₋g − β)(β₋g − β)' over the fits that each lack one cluster (Bell and McCaffrey, 2002)."""

    most_ways = 1

    def needs(self, solution: Solution) -> Sum:
        return ClusterProducts(solution, *self.clusters) if self.clusters else super().needs(solution)

    def meat(self, solution: Solution, total: Any, index: ClusterIndex) -> Meat:
        return total.grams(index).jackknife(solution, "^".join(self.clusters[0]))

    def estimate(self, solution: Solution, meat: Meat) -> Uncertainty:
        if solution.method.l2:
            raise StreamolsError("CR3 is not available with a penalty; use `cov_type='cluster'`")
        return super().estimate(solution, meat)


class DriscollKraay(NeweyWest):
    """Driscoll and Kraay (1998): Newey and West's sum over the times' total scores, corrected as for clusters."""

    allows, meat_of_state = Clustered.allows, Covariance.meat_of_state


def _by_clusters(covariance: Covariance, solution: Solution, meat: Meat) -> Uncertainty:
    """With the correction for G clusters, and G − 1 degrees of freedom; or G* − 1 where a coefficient rests on few."""
    counts = list(meat.clusters.values()) or [0]
    notes = [*meat.notes] or [f"Standard errors allow for {' and '.join(f'{n:,}' for n in counts)} clusters."]
    fewest, free = min(counts), solution.nobs - solution.rank - meat.effect_parameters
    if fewest < FEW_CLUSTERS and covariance.name in ("cluster", "DK"):
        notes.append(f"With under {FEW_CLUSTERS} clusters they tend to be too small, and so do the p-values.")
    if not (fewest > 1 and solution.df_resid and free > 0):
        return Uncertainty(meat.matrix * math.nan, max(fewest - 1, 0), notes, meat.clusters)
    factor, few = fewest / (fewest - 1), _few_effective_clusters(solution, meat)
    matrix = meat.matrix * (1 / factor if covariance.name == "CR3" else factor * (solution.nobs - 1) / free)
    is_fixests = covariance.df == "clusters"
    found = Uncertainty(matrix, fewest - 1, notes, meat.clusters, solution.sigma2, {} if is_fixests else few)
    # The score of a cluster that holds most of a coefficient vanishes too, but a df under 1 answers for that.
    if min(few.values(), default=math.inf) < 2:
        found = found._replace(least_share=0.005)
    if len(counts) > 1 and (values := np.linalg.eigvalsh(matrix))[0] < -1e-13 * values[-1] - found.floor:
        notes = [*notes, "The covariance had negative eigenvalues, which were set to 0, as fixest does."]
        repaired = _without_negative_variances(matrix, solution)
        found = found._replace(meat=repaired, notes=notes, unrepaired=matrix, tests_repaired=is_fixests)
    if meat.unidentified:
        why = "it cannot be estimated once some cluster is left out"
        return found._replace(blind=np.array(meat.unidentified), why_blind=why)
    # One such column, as for a lone treated cluster, leaves an error from the other clusters. Several do not.
    is_lone = len(meat.alone) == 1 and found.standard_errors(solution.root[:, meat.alone])[0] > 0
    if not meat.alone or is_lone or is_fixests:
        return found
    # Row j of this is column j in whitened terms, and its product with an estimate is the weight on βⱼ.
    columns = solution.loadings[meat.alone, :-1].rounded() * np.sqrt(solution.pivots)
    why = "its column is nonzero in one cluster or time alone, where the fit forces its score to 0"
    return found._replace(blind=columns / np.linalg.norm(columns, axis=1, keepdims=True), why_blind=why)


def _by_rows(solution: Solution, meat: Meat, is_corrected: bool) -> Uncertainty:
    """With or without the correction n / (n − K)."""
    if not (df := solution.df_resid) > 0:
        return Uncertainty(meat.matrix * math.nan, df, meat.notes)
    factor = solution.nobs / df if is_corrected else 1.0
    return Uncertainty(meat.matrix * factor, df, meat.notes, sigma2=solution.sigma2)


def _few_effective_clusters(solution: Solution, meat: Meat) -> dict[int, float]:
    """By place, the least G* of each coefficient for which that is under 12, and under half the clusters."""
    few: dict[int, float] = {}
    for name, effective in meat.effective.items():
        limit = min(FEW_EFFECTIVE_CLUSTERS, meat.clusters[name] / 2)
        for place, count in zip(solution.kept.nonzero()[0].tolist(), effective, strict=True):
            if count < min(few.get(place, limit), limit):
                few[place] = count
    return few


def _count_gaps(times: list[Cell]) -> int:
    """The steps between sorted times that are over one and a half times the shortest. Text has no steps."""
    with suppress(TypeError):
        steps = np.diff(times)
        return int((2 * steps > 3 * steps.min()).sum())
    return 0


def _without_negative_variances(meat: np.ndarray, solution: Solution) -> np.ndarray:
    """The meat of the covariance R'·meat·R once the negative eigenvalues of that are 0.

    That matrix may span sixty orders of magnitude. On the axes of R it is graded, and keeps its small eigenvalues.
    """
    from scipy.linalg import eigh, lapack

    kept, repaired = np.ix_(solution.kept, solution.kept), np.zeros_like(meat)
    lengths, axes = lapack.dgejsv(solution.root[kept], joba=2)[:2]
    values, vectors = eigh(axes.T @ meat[kept] @ axes * lengths * lengths[:, None], driver="ev")
    root = axes @ (vectors * np.sqrt(np.maximum(values, 0.0)) / lengths[:, None])
    repaired[kept] = root @ root.T
    return repaired


_KINDS: dict[str, type[Covariance]] = {
    "nonrobust": Classical,
    **dict.fromkeys(["HC0", "HC1", "HC2", "HC3"], White),
    "HAC": NeweyWest,
    "DK": DriscollKraay,
    "cluster": Clustered,
    "CR3": Jackknife,
}
BY_CLUSTER = ("cluster", "CR3")
CLASSICAL = Classical("nonrobust")


def covariance_of(
    cov_type: str | None = None,
    cluster: Name | Sequence[Name] = None,
    lags: int | str | None = None,
    time: str | None = None,
    df: str | None = None,
    unit: str | None = None,
) -> Covariance:
    """From a caller's options, checked. Unless `cov_type` is given, `cluster` or `lags` implies it."""
    names = [] if cluster is None else list(cluster) if isinstance(cluster, list | tuple) else [cluster]
    for column in (*names, time, unit):
        refuse_values("cluster, time and unit" if unit is not None else "cluster and time", column)
    if names and cov_type not in (None, *BY_CLUSTER):
        raise StreamolsError(
            f"`cluster={cluster!r}` and `cov_type={cov_type!r}` ask for different standard errors"
        )
    name = cov_type or ("cluster" if names else "nonrobust" if lags is None else "HAC")
    kind = _KINDS[one_of("cov_type", name, *_KINDS)]
    if unit is not None and (name != "HAC" or time in (None, unit)):
        raise StreamolsError(
            "`unit` is for Newey-West errors in a panel, with `lags` and another column as `time`"
        )
    if (lags is not None or time is not None) and not issubclass(kind, NeweyWest):
        raise StreamolsError("lags and time are for `cov_type='HAC'` and `cov_type='DK'`")
    if df is not None and Allowance.CLUSTERING not in kind.allows:
        raise StreamolsError(f"`df={df!r}` is for clustered and Driscoll-Kraay errors")
    lags = lags if lags is None or lags == "auto" else whole_number("lags", lags, 0, _MOST_LAGS)
    df = one_of("df", "effective" if df is None else df, "effective", "clusters")
    return kind(name, tuple(key_sets(names)), lags, time, df, unit)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows:
    """What a fit can still learn of its rows. This kind has only the state; its subclasses have the groups' states,
    or a source to read again. A pickled fit keeps this kind alone."""

    where: Sequence[str] = ()  # the conditions that chose them
    can_be_read_again: ClassVar[bool] = False

    def meats(self, covariance: Covariance, fits: Mapping[Solution, Rows]) -> list[Meat]:
        """Those of some solutions, each of which is given with its rows."""
        return list(map(covariance.meat_of_state, fits))

    def add_up(self, solution: Solution, total: Sum, what: str) -> Any:
        """A sum's total over all the rows."""
        raise StreamolsError(f"{what} needs {SECOND_PASS}")

    def cluster_grams(self, covariance: Covariance, solution: Solution) -> ClusterGrams:
        raise StreamolsError(
            f"the wild bootstrap needs the clusters' states from a Grouped, or {SECOND_PASS}"
        )
