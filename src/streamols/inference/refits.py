"""Other models from the same pass, and tests between models."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

from ..errors import StreamolsError
from ..inputs.values import Name, one_of
from ..schema import Schema
from ..solve import Solution
from ..spec import checked_l2
from .distributions import FTest
from .estimates import Estimates, unknown_name
from .robust import COV_TYPES, with_cov_type
from .uncertainty import classical
from .wald import WaldTests

Kind = TypeVar("Kind", bound=Estimates)


def rss_excess(larger: Solution, *smaller: Solution) -> float:
    """One residual sum of squares less some others, subtracted before rounding."""
    return math.fsum([*larger.exact_rss, *(-part for solution in smaller for part in solution.exact_rss)])


def _as_result(other: Any) -> Refits:
    result = other.result() if hasattr(other, "result") else other
    if not isinstance(result, Refits):
        raise StreamolsError(f"a fit is compared with a model or a result, not a {type(other).__name__}")
    return result


class Refits(WaldTests):
    _refitted = False

    def _columns(self, labels: Iterable[Name] | Name, more: Mapping[Name, Name] = {}) -> dict[Name, Name]:
        """The state's name for each label, and the label."""
        names = {**more, **{label: name for name, label in self._labels.items()}}
        chosen = {}
        for label in labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]:
            if label not in names:
                raise unknown_name(label, names)
            if names[label] in chosen:
                raise StreamolsError(f"{label!r} is named twice")
            chosen[names[label]] = label
        return chosen

    def _related(self, kind: type[Kind], solution: Solution, target: Name, cov_type: str) -> Kind:
        """The result of another solution of the same rows."""
        spec = replace(
            self._schema.spec,
            target=target,
            features=solution.state.names if self._schema.spec.features else None,
            prior=None,
        )
        if not spec.design.direct:
            solution.known = self._solution.known  # from which a formula reads its levels
        plain = replace(classical(solution), notes=self._uncertainty.notes)
        result = kind(
            solution,
            with_cov_type(solution, plain, cov_type),
            Schema(spec, self._schema.layout, self._schema.ledger),
        )
        vars(result)["_refitted"] = True
        return result

    def refit(
        self,
        features: Iterable[Name] | None = None,
        *,
        target: Name = None,
        fit_intercept: bool | None = None,
        l2: float | None = None,
        cov_type: str | None = None,
    ) -> Self:
        """Another model of the same rows, with no second pass. What is not given stays as it is.

        `target` may be any feature, which then leaves the features; the old target may be listed among them.
        """
        self._require("refit", *COV_TYPES)
        ours = self._solution
        state = ours.state if self._schema.design.direct else ours.learned
        chosen = self._labels if features is None else self._columns(features, {self.target: self.target})
        if target is None or (target == self.target and target not in self._labels.values()):
            target, target_name = self.target, None
        else:
            (target_name,) = self._columns([target])
        if features is None:
            chosen.pop(target_name, None)
        elif target in chosen.values() and (target_name is not None or target not in self._labels.values()):
            raise StreamolsError(f"{target!r} cannot be both the target and a feature")
        if target_name is not None:
            names = tuple(n for n in dict.fromkeys([*state.names, *chosen]) if n != target_name)
            places = [state.size - 1 if place < 0 else place for place in state.positions(names)]
            state = state.select(names, [*places, *state.positions([target_name])])
        intercept = (
            ours.method.intercept
            if fit_intercept is None
            else bool(one_of("fit_intercept", fit_intercept, True, False))
        )
        if intercept and self.absorbed:
            raise StreamolsError("the absorbed effects hold the intercept already")
        method = ours.method._replace(intercept=intercept, l2=self.l2 if l2 is None else checked_l2(l2))
        result = self._related(type(self), Solution(state, method, chosen), target, cov_type or self.cov_type)
        if not self._schema.design.direct and not chosen.keys() <= ours.known:
            vars(result)["_no_predictions"] = f"the formula does not make {self.target!r}"
        return result

    def compare_f_test(self, restricted: Any) -> FTest:
        """Test this fit against one of the same rows that lacks some of its coefficients."""
        small = _as_result(restricted)
        for fit in (self, small):
            fit._refuse_penalty("an F test")
            fit._require("an F test between models", fit.cov_type)
        ours, theirs = (
            (fit.nobs, fit.absorbed, state.weight, state.means[-1], state.squares(centred=True)[-1])
            for fit, state in ((self, self._solution.state), (small, small._solution.state))
        )
        spread = 1e-20 * math.sqrt(ours[-1])
        if not all(
            math.isclose(a, b, rel_tol=1e-12, abs_tol=spread) for a, b in zip(ours, theirs, strict=True)
        ):
            raise StreamolsError("the two fits are not of the same rows, weights and target")
        if extra := [name for name in small.names if name not in self.names]:
            raise StreamolsError(f"the restricted fit is not nested in this one, which lacks {extra[0]!r}")
        gained = self.rank - small.rank
        if self.cov_type == "nonrobust" or not gained:
            return FTest.of_squares(
                rss_excess(small._solution, self._solution), gained, self._solution.rss, self.df_resid
            )
        dropped = [name for name in self.names if name not in small.names and name not in self.aliased]
        if len(dropped) != gained:
            raise StreamolsError("the two fits alias different columns; leave the aliased ones out of both")
        return self.f_test([{name: 1.0} for name in dropped])

    def chow_test(self, other: Any) -> FTest:
        """Test that another fit of the same model, to other rows, has the same coefficients.

        Either may have too few rows to be fitted alone. The errors of both must have one variance.
        """
        fits = self, _as_result(other)
        for fit in fits:
            fit._refuse_penalty("the Chow test")
            fit._require("the Chow test", "nonrobust")
        if any(fit.absorbed for fit in fits):
            raise StreamolsError("the Chow test is not available for fits with absorbed effects")
        a, b = (fit._solution for fit in fits)
        total = a.learned.plain + b.learned.plain
        # The pooled rows may have more features or levels than either side, and another baseline.
        ours, theirs = (f._labels if f._refitted else f._schema.design.fitted(total.names) for f in fits)
        if ours != theirs or a.method.intercept != b.method.intercept:
            raise StreamolsError(f"the Chow test needs one model, not {self.names} and {fits[1].names}")
        pooled = Solution(total, a.method, ours)
        gain, df_denom = rss_excess(pooled, a, b), self.df_resid + fits[1].df_resid
        return FTest.of_squares(gain, a.rank + b.rank - pooled.rank, a.rss + b.rss, df_denom)
