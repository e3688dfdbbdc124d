"""Which fits to read from a learned model: one or one for each key and target, and with which errors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, cast

import numpy as np

from ..core.solve import Solution
from ..covariance.kinds import BY_CLUSTER, Covariance, covariance_of
from ..covariance.sums import Meat
from ..data.formulas.formula import Plan
from ..data.values import Cell, Data, Name, Saved, some
from ..errors import StateError, StreamolsError
from ..inference.refits import refit
from ..inference.regression import Regression, gather
from ..inference.result import Result, fits_behind, regression_in
from ..inference.results import Fit
from ..inference.two_stage import two_stage
from ..io.source import log
from ..models.grouped import Grouped, parts_of
from ..models.regressor import Regressor, give_rows, regression_of
from ..store.schema import Schema
from ..store.spec import Spec
from ..store.table import ONLY
from .learning import AnyRegressor, columns_in, keys_of

_NOTE = "streamols.choice"
BY_FOURTH_MOMENTS = ("HC0", "HC1", "HAC")


class Choice(NamedTuple):
    """The fits that are wanted. A saved model remembers them, and so shows and predicts with what was printed."""

    by: Sequence[str] | None = None  # the keys with a fit each: None is all the model's, and [] pools them
    cluster: Sequence[str] | None = None
    fixed_effects: Sequence[str] | None = None
    formula: str | None = None  # if it has instruments or several targets
    cross_validated: bool = False
    l1: float | None = None
    standardize: bool = False
    cov: str | None = None
    lags: int | str | None = None
    time: str | None = None  # the column that orders the rows for `lags`
    df: str | None = None
    unit: str | None = None
    second_pass: Saved | None = None  # if the errors need one: its "meats", and the "fit" that they are of

    @property
    def covariance(self) -> Covariance:
        return covariance_of(self.cov, self.cluster, self.lags, self.time, self.df, self.unit)

    @property
    def needing_second_pass(self) -> str:
        """The option that no single pass can serve, if there is one."""
        if self.unit is not None or self.lags == "auto":
            return "`unit`" if self.unit is not None else "`lags='auto'`"
        return f"`cov_type={self.cov!r}`" * (self.cov in ("HC2", "HC3", "DK"))

    @property
    def joins_groups(self) -> bool:
        return bool(self.cluster or self.fixed_effects or self.cov in BY_CLUSTER)

    def changed(self, asked: Choice, model: AnyRegressor) -> Choice:
        """This choice with what is `asked`. An option leaves the others as they were, but `by` starts afresh."""
        choice = self
        if asked.by is not None or asked.fixed_effects or (asked.joins_groups and keys_of(model)):
            kept = self if asked.by is None else Choice(asked.by)
            cluster, effects = asked.cluster or kept.cluster, asked.fixed_effects or kept.fixed_effects
            joined = [*covariance_of(cluster=cluster).columns, *columns_in(effects)]
            by = [name for name in kept.by or () if name not in joined]
            cov = "CR3" if kept.cov == "CR3" else None
            choice = Choice(by, cluster, effects, l1=self.l1, cov=cov, df=kept.df)
        if (cov := covariance_of(asked.cov, asked.cluster, asked.lags).name) != "nonrobust" or asked.cov:
            cluster = (asked.cluster or choice.cluster) if cov in BY_CLUSTER else None
            if (cov, cluster) != (choice.covariance.name, choice.cluster):
                choice = choice._replace(cov=None if cov == "nonrobust" else cov, cluster=cluster, df=None)
                choice = choice._replace(lags=asked.lags, time=asked.time, unit=asked.unit, second_pass=None)
        if asked.l1 is not None or asked.cross_validated:
            choice = choice._replace(l1=asked.l1, cross_validated=asked.cross_validated)
        keys = [] if choice.cross_validated else choice.by
        return choice._replace(
            by=None if keys == keys_of(model) and not choice.joins_groups else keys,
            df=asked.df or choice.df,
            formula=asked.formula or self.formula,
            standardize=asked.standardize or self.standardize,
        )


@dataclass
class Readout:
    """A model and the fits chosen from it. `rows` has the `data` and reading options of a second pass, if any."""

    model: AnyRegressor
    choice: Choice
    rows: dict[str, Data] | None = None
    has_all_rows: bool = False  # no more will be learned or merged
    failures: dict[str, StreamolsError] = field(default_factory=dict)  # by the key or the targets left out
    _gathered: Sequence[Regression] = ()  # the fits whose errors come from the second pass

    @staticmethod
    def remembered(model: AnyRegressor, asked: Choice) -> Readout:
        """What is asked of a saved model, and where that is silent what the model remembers."""
        try:
            choice = Choice(**model.notes.get(_NOTE, {}))
        except TypeError:
            raise StateError(f"the model's note {_NOTE!r} is not a choice of fits") from None
        readout = Readout(model, choice.changed(asked, model))
        readout.check()
        return readout

    def remember(self) -> None:
        """Note the choice in the model, with what a second pass has gathered for it."""
        note = {name: value for name, value in self.choice._asdict().items() if value is not None}
        if self._gathered and self.choice.covariance.uses_scores:
            note["second_pass"] = {"meats": export_meats(self._gathered)} | self._identity()
        self.model.notes[_NOTE] = note

    def _identity(self) -> Saved:
        """Figures that change with any change to the rows; and whether the choice adds `l1`, or rescales `l2`."""
        penalty = [bool(self.choice.l1), bool(self.choice.standardize and self.model.spec.l2)]
        return {"fit": [self.model.nobs, cast(Regressor, self.model).sigma2], "penalty": penalty}

    @property
    def keys(self) -> list[str]:
        """The key columns that tell the fits apart."""
        return keys_of(self.model) if self.choice.by is None else list(self.choice.by)

    def check(self) -> None:
        """Refuse, before any long work, the fits that this model cannot give."""
        model, choice, cov = self.model, self.choice, self.choice.covariance.name
        if choice.cross_validated and (choice.formula or choice.l1 is not None or cov != "nonrobust"):
            raise StreamolsError("`folds` chooses `l1` for one plain fit, which then has no standard errors")
        if choice.second_pass is not None:
            return
        if option := choice.needing_second_pass:
            raise StreamolsError(
                f"{option} needs a second pass, so it is for rows that can be read again; "
                "and not with a window, decay, outliers or invalid rows dropped, live reports, "
                "or groups that are pooled or saved"
            )
        if cov in BY_FOURTH_MOMENTS and not model.spec.fourth_moments:
            raise StreamolsError(f"`cov_type={cov!r}` needs a model fitted with it or `fourth_moments=True`")
        if (choice.joins_groups or choice.by is not None) and not keys_of(model):
            raise StreamolsError("the model has no groups; fit it with `by`, `cluster` or `fixed_effects`")
        for name in set(self.keys).difference(keys_of(model)):
            raise StreamolsError(f"{name!r} is not one of the model's keys, which are {keys_of(model)}")
        if choice.by is not None and not choice.cross_validated:
            self._whole(model.clone())  # a blank model refuses what the full one would

    def _named(self, key: Data) -> dict[str, Cell]:
        return dict(zip(self.keys, key if len(self.keys) != 1 else [key], strict=True))

    def _reread(self) -> Iterator[tuple[Data, Sequence[Regression]]]:
        """For each key, a fit for each target, which can read its rows again and has not yet done so."""
        model, covariance, wholes = self.model, self.choice.covariance, {}
        for key in model.keys() if isinstance(model, Grouped) else [ONLY]:
            with self._leaving_out(key):
                wholes[key] = regression_of(model, covariance, key)
        if fitted := {key: whole for key, whole in wholes.items() if whole}:
            give_rows(fitted, model, **cast("dict[str, Data]", self.rows))
        for key, whole in fitted.items():
            with self._leaving_out(key):
                self._gathered = self._chosen(whole)
                yield key, self._gathered

    @contextmanager
    def _leaving_out(self, key: Data) -> Iterator[None]:
        """No key or target stops another, if its rows are too few or too alike for the fit."""
        try:
            yield
        except StreamolsError as error:
            targets = Plan(self.choice.formula).targets if self.choice.formula else [self.model.spec.target]
            self.failures[str(self._named(key)) if self.keys else some(map(repr, targets))] = error

    def _from_states(self) -> Iterator[Fit]:
        """For each key, a fit for each target, from what the model holds."""
        model, parts = self.model, cast(Data, [(ONLY, self.model)])
        if self.keys and isinstance(model, Grouped):
            parts = model.items() if self.choice.by is None else parts_of(model, self.keys)
        for key, part in parts:
            with self._leaving_out(key):
                if not self.keys or part.nobs:
                    yield from [fit._replace(key=self._named(key)) for fit in self.fits_of(part)]

    def fits_of(self, part: AnyRegressor) -> list[Fit]:
        """A fit for each target, of all the rows in `part`: the model, or one key's share of it."""
        choice = self.choice
        if choice.cross_validated and isinstance(part, Grouped):
            search = part.cross_validate(standardize=choice.standardize)
            return [Fit({}, search.best, search)]
        fits = self._chosen(self._whole(part))
        if (saved := choice.second_pass) is not None and fits[0].needs_meat:
            ours, cause = self._identity(), "for another penalty; fit the rows again with that"
            is_same = "fit" in saved and np.allclose(saved["fit"], ours["fit"], 1e-12, 0, equal_nan=True)
            cause = cause if is_same else "over the rows that it now holds; fit all the rows together"
            if not is_same or saved.get("penalty") != ours["penalty"]:
                problem = f"the model's {choice.covariance.name} standard errors need a second pass"
                raise StreamolsError(f"{problem} {cause}, or use `cov_type='nonrobust'`")
            restore_meats(fits, saved["meats"])
        return [Fit({}, Result(fit)) for fit in fits]

    def _whole(self, part: AnyRegressor) -> Regression:
        """The one fit that holds all the columns."""
        choice, covariance = self.choice, self.choice.covariance
        if not isinstance(part, Grouped):
            return cast(Regression, regression_of(part, covariance))
        cluster: Data = choice.cluster
        if effects := cast("list[Name]", choice.fixed_effects):
            return regression_in(part.within(covariance.name, cluster, effects, df=choice.df))
        return regression_in(part.pooled(covariance.name, cluster, df=choice.df))

    def _chosen(self, whole: Regression) -> list[Regression]:
        """Each target's fit, with the chosen penalty."""
        choice = self.choice
        fits = planned(whole, Plan(choice.formula)) if choice.formula else [whole]
        for fit in fits if self.has_all_rows and not self.keys else ():
            fit.schema.design.refuse_absent_baselines(fit.known)
        if choice.l1 is None and not choice.standardize:
            return fits
        return [refit(fit, l1=choice.l1, standardize=choice.standardize) for fit in fits]


def fits_in(readouts: Sequence[Readout]) -> list[Fit]:
    """For each key, a fit for each target that has rows there. If the errors need a pass, one serves them all."""
    if readouts[0].rows:
        fits, chosen = [], [(readout, *pair) for readout in readouts for pair in readout._reread()]
        gather(each for *_, regressions in chosen for fit in regressions for each in fits_behind(fit))
        for readout, key, regressions in chosen:
            with readout._leaving_out(key):
                fits += [Fit(readout._named(key), Result(fit)) for fit in regressions]
    else:
        fits = [fit for readout in readouts for fit in readout._from_states()]
    failures = [failure for readout in readouts for failure in readout.failures.items()]
    if failures and not fits:
        name, error = failures[0]
        raise StreamolsError(f"no fit for {name}, nor any other key: {error}") if readouts[0].keys else error
    for message in dict.fromkeys(f"no fit for {name}: {error}" for name, error in failures):
        log.warning(message)
    first_seen: dict[tuple[Cell, ...], int] = {}
    return sorted(fits, key=lambda fit: first_seen.setdefault(tuple(fit.key.values()), len(first_seen)))


@lru_cache(maxsize=128)  # each key asks for the same
def _with_target(spec: Spec, target: Name) -> Spec:
    return replace(spec, target=target)


def planned(whole: Regression, plan: Plan) -> list[Regression]:
    """A fit for each target. No row is read."""
    if plan.is_plain:
        return [whole]
    fits = [first := refit(whole, plan.terms)]
    # The other targets' fits differ from the first in one column of the state, and in its name.
    state, names, schema = whole.solution.learned, first.solution.learned.names, first.schema
    places = state.positions(names)
    for target, place in zip(plan.targets[1:], state.positions(plan.carried), strict=True):
        method = first.solution.method._replace(target=target, prior={})
        solution = Solution(state.select(names, [*places, place]), method, first.labels)
        named = Schema(_with_target(schema.spec, target), schema.layout, schema.ledger)
        fits.append(Regression(solution, named, first.covariance, first.known, rows=first.rows))
    return [two_stage(fit, plan.endogenous, plan.instruments) for fit in fits] if plan.endogenous else fits


def export_meats(fits: Iterable[Regression]) -> list[Saved]:
    """What a second pass gathered for some fits, for JSON. It holds no row and no cluster's name."""
    meats = [fit.meat._asdict() for fit in chain(*map(fits_behind, fits))]
    return [m | {"matrix": [v if v == v else None for v in m["matrix"].ravel().tolist()]} for m in meats]


def restore_meats(fits: Iterable[Regression], meats: list[Saved]) -> None:
    """Give the same fits what `export_meats` gave, so that they need no pass."""
    try:
        for fit, saved in zip(chain(*map(fits_behind, fits)), meats, strict=True):
            matrix = np.array(saved["matrix"], float).reshape(fit.solution.root.shape)
            fit.meat = Meat(**saved)._replace(matrix=matrix)
    except (KeyError, TypeError, ValueError) as error:
        raise StateError("the saved standard errors are not those of this fit") from error
