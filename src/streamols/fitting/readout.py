"""Which fits to read from a learned model: one or one for each key and target, and with which errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from ..covariance.kinds import Covariance, covariance_of
from ..data.formulas.formula import Plan
from ..data.values import Cell, Data, Name, Saved
from ..errors import StateError, StreamolsError
from ..inference.cross_validation import CrossValidation
from ..inference.result import Result, export_meats, planned, regression_in
from ..models.grouped import Grouped, parts_of
from ..models.regressor import Regressor, results_of
from .learning import AnyRegressor, columns_in, keys_of

_NOTE = "streamols.choice"
BY_FOURTH_MOMENTS, BY_SECOND_PASS = ("HC0", "HC1", "HAC"), ("HC2", "HC3", "DK")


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
    lags: int | None = None
    time: str | None = None  # the column that orders the rows for `lags`
    df: str | None = None
    second_pass: Saved | None = None  # if the errors need one: its "meats", and the "fit" that they are of

    @property
    def covariance(self) -> Covariance:
        return covariance_of(self.cov, self.cluster, self.lags, self.time, self.df)

    @property
    def joins_groups(self) -> bool:
        return bool(self.cluster or self.fixed_effects or self.cov == "cluster")

    def changed(self, asked: Choice, model: AnyRegressor) -> Choice:
        """This choice with what is `asked`. One option changes only its own part, but `by` starts afresh."""
        choice = self
        if asked.by is not None or asked.fixed_effects or (asked.joins_groups and keys_of(model)):
            kept = self if asked.by is None else Choice(asked.by)
            cluster, effects = asked.cluster or kept.cluster, asked.fixed_effects or kept.fixed_effects
            joined = [*covariance_of(cluster=cluster).columns, *columns_in(effects)]
            by = [name for name in kept.by or () if name not in joined]
            choice = Choice(by, cluster, effects, l1=self.l1, df=kept.df)
        if (cov := covariance_of(asked.cov, asked.cluster, asked.lags).name) != "nonrobust" or asked.cov:
            cluster = (asked.cluster or choice.cluster) if cov == "cluster" else None
            if (cov, cluster) != (choice.covariance.name, choice.cluster):
                choice = choice._replace(cov=None if cov == "nonrobust" else cov, cluster=cluster)
                choice = choice._replace(lags=asked.lags, time=asked.time, df=None, second_pass=None)
        if asked.l1 is not None or asked.cross_validated:
            choice = choice._replace(l1=asked.l1, cross_validated=asked.cross_validated)
        keys = [] if choice.cross_validated else choice.by
        return choice._replace(
            by=None if keys == keys_of(model) and not choice.joins_groups else keys,
            df=asked.df or choice.df,
            formula=asked.formula or self.formula,
            standardize=asked.standardize or self.standardize,
        )


class Fit(NamedTuple):
    key: dict[str, Cell]  # empty unless there is a fit for each key
    result: Result
    search: CrossValidation | None = None  # that chose its penalty


@dataclass
class Readout:
    """A model and the fits chosen from it. `rows` has the `data` and reading options of a second pass, if any."""

    model: AnyRegressor
    choice: Choice
    rows: dict[str, Data] | None = None
    has_all_rows: bool = False  # no more will be learned or merged
    _gathered: Sequence[Result] = ()  # by the second pass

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
            note["second_pass"] = {"meats": export_meats(self._gathered), "fit": self._identity()}
        self.model.notes[_NOTE] = note

    def _identity(self) -> list[float]:
        """Figures that change with any change to the rows."""
        return [self.model.nobs, cast(Regressor, self.model).sigma2]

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
        if cov in BY_SECOND_PASS:
            raise StreamolsError(
                f"`cov_type={cov!r}` needs a second pass, so it is for one plain fit of rows that can be read again"
            )
        if cov in BY_FOURTH_MOMENTS and not model.spec.fourth_moments:
            raise StreamolsError(f"`cov_type={cov!r}` needs a model fitted with it or `fourth_moments=True`")
        if (choice.joins_groups or choice.by is not None) and not keys_of(model):
            raise StreamolsError("the model has no groups; fit it with `by`, `cluster` or `fixed_effects`")
        for name in set(self.keys).difference(keys_of(model)):
            raise StreamolsError(f"{name!r} is not one of the model's keys, which are {keys_of(model)}")
        if choice.by is not None and not choice.cross_validated:
            self._results(model.clone(), None)  # for the model's own refusals

    def fits(self) -> list[Fit]:
        """For each key, a fit for each target."""
        return [fit._replace(key=key) for key, part in self._parts() for fit in self.fits_of(part)]

    def _parts(self) -> Iterator[tuple[dict[str, Cell], AnyRegressor]]:
        """Each key that has a fit, with the model of its rows."""
        if not (by := self.keys) or not isinstance(self.model, Grouped):
            yield {}, self.model
            return
        for key, part in self.model.items() if self.choice.by is None else parts_of(self.model, by):
            yield dict(zip(by, key if isinstance(key, tuple) and len(by) > 1 else [key], strict=True)), part

    def fits_of(self, part: AnyRegressor) -> list[Fit]:
        """A fit for each target, of all the rows in `part`: the model, or one key's share of it."""
        choice = self.choice
        if choice.cross_validated and isinstance(part, Grouped):
            search = part.cross_validate(standardize=choice.standardize)
            return [Fit({}, search.best, search)]
        plan = Plan(choice.formula) if choice.formula else None
        results = self._results(part, plan).values()
        for regression in map(regression_in, results) if self.has_all_rows and not self.keys else ():
            regression.schema.design.refuse_absent_baselines(regression.known)
        if choice.l1 is None and not choice.standardize:
            return [Fit({}, result) for result in results]
        return [Fit({}, result.refit(l1=choice.l1, standardize=choice.standardize)) for result in results]

    def _results(self, part: AnyRegressor, plan: Plan | None) -> dict[Name, Result]:
        choice, covariance = self.choice, self.choice.covariance
        if isinstance(part, Grouped):
            cluster: Data = choice.cluster
            if effects := cast("list[Name]", choice.fixed_effects):
                return planned(part.within(covariance.name, cluster, effects, df=choice.df), plan)
            return planned(part.pooled(covariance.name, cluster, df=choice.df), plan)
        if self.rows:
            results = results_of(part, covariance, plan, **self.rows)
            self._gathered = list(results.values())
            return results
        if (saved := choice.second_pass) is None or covariance.name == "nonrobust":
            return results_of(part, covariance, plan)
        if "fit" not in saved or not np.allclose(saved["fit"], self._identity(), 1e-12, 0, equal_nan=True):
            raise StreamolsError(
                f"the model's {covariance.name} standard errors need a second pass over the rows that it now holds; "
                "fit all the rows together, or use `cov_type='nonrobust'`"
            )
        return results_of(part, covariance, plan, meats=saved["meats"])
