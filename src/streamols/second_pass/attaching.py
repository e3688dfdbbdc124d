"""From what `result(data=...)` is given to a solution that can read its rows again."""

from collections.abc import Sequence
from typing import NamedTuple

from ..effects.absorbed import absorbed_in
from ..errors import StreamolsError
from ..inference.covariance import implied_cov_type
from ..inputs.keys import key_parts
from ..inputs.values import Data, Name, refuse_values, whole_number
from ..provenance import WEIGHTS, Notes
from ..residuals.anchored import with_part
from ..schema import Schema
from ..solve import Solution
from ..sources.decoder import KINDS
from ..sources.kafka.subscription import Subscription
from ..sources.opening import open_source, read_options_of, settled
from ..sources.read_options import ReadOptions
from ..sources.roles import input_roles, target_formula, target_roles
from .rereading import Rereading
from .scoring import Learned
from .ways import Way

_MOST_LAGS, _MOST_WAYS = 100_000, 8
ONE_PASS = (
    "this source cannot be read a second time. In one pass, OLS(fourth_moments=True) gives HC0 and HC1, with lags "
    "also HAC, and Grouped(...).pooled or within gives clustered errors"
)


class Errors(NamedTuple):
    """Which standard errors are wanted."""

    cov_type: str
    clusters: list[Way]
    lags: int | None
    time: str | None

    @staticmethod
    def of(
        cov_type: str | None,
        cluster: Name | Sequence[Name],
        lags: int | None,
        time: str | None,
        own_lags: int = 0,
    ) -> "Errors":
        names = [] if cluster is None else list(cluster) if isinstance(cluster, list | tuple) else [cluster]
        for name in (*names, time):
            refuse_values("cluster and time", name)
        cov_type = implied_cov_type(cov_type, cluster if names else None, lags)
        if (lags is not None or time is not None) and cov_type not in ("HAC", "DK"):
            raise StreamolsError("lags and time are for `cov_type='HAC'` and `cov_type='DK'`")
        lags = own_lags if lags is None and own_lags else lags
        ways = list({frozenset(way): way for way in map(key_parts, names)}.values())
        if len(ways) > _MOST_WAYS:
            raise StreamolsError(f"{len(ways)} ways of clustering are more than the limit of {_MOST_WAYS}")
        return Errors(
            cov_type, ways, None if lags is None else whole_number("lags", lags, 0, _MOST_LAGS), time
        )

    @property
    def columns(self) -> list[str]:
        return [name for way in self.clusters for name in way] + ([] if self.time is None else [self.time])


def can_be_read_again(data: Data, options: ReadOptions) -> bool:
    return not isinstance(data, Subscription) and open_source(data, options).can_be_read_again


def rereadable(
    solution: Solution, schema: Schema, notes: Notes, data: Data, errors: Errors, given: dict[str, Data]
) -> Solution:
    """The same solution, with a `Rereading`. `given` has the target, the weights and the options of `fit`, if any."""
    spec, state, absorbed = schema.spec, solution.learned, absorbed_in(solution.learned)
    if spec.window or spec.half_life:
        raise StreamolsError(
            "a window or a half-life has no second pass, since it does not hold all its rows alike"
        )
    target, weights = given.pop("target", None) or schema.target, given.pop("weights", notes.get(WEIGHTS))
    data, options = settled(data), read_options_of("result", given.pop("where", None), given)
    if not can_be_read_again(data, options):
        raise StreamolsError(ONE_PASS)
    keeps_order = getattr(open_source(data, options), "keeps_order", True)
    formula = target_formula(str(target), spec.terms)
    columns = input_roles(spec, state.names) | target_roles(str(target), formula, weights, spec.time)
    learned = Learned(
        spec, absorbed.names if absorbed else state.names, columns, str(target), formula, weights
    )
    position = {KINDS: notes[KINDS]} if KINDS in notes else {}
    state = with_part(
        state,
        lambda unanchoring: Rereading(
            data,
            options,
            position,
            keeps_order,
            learned,
            unanchoring,
            absorbed,
            errors.clusters,
            errors.time,
            errors.lags,
        ),
    )
    return Solution(state, solution.method, dict(zip(solution.state.names, solution.labels[1:], strict=True)))
