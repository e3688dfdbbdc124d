"""Which fits of a model the options ask for, and what the model must be and hold to give them."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from ..errors import StateError, StreamolsError
from ..fitting.regressors import AnyRegressor, keys_of, regressor_of
from ..formulas.plan import Plan
from ..inference.cross_validation import CrossValidation
from ..inference.plans import planned
from ..inference.result import Result
from ..inference.summary import some
from ..inputs.keys import key_parts
from ..inputs.times import TIME
from ..inputs.values import Cell, Name
from ..models.grouped import Grouped, parts_of
from ..models.model import load
from .pictures import check_plot

_NOTE = "streamols.choice"


def load_regression(path: str) -> AnyRegressor:
    if not isinstance(model := load(path), AnyRegressor):
        raise StreamolsError(f"{path} holds {type(model).__name__}, not a regression")
    return model


def alpha(arguments: Namespace) -> float:
    return float(arguments.alpha or 0.05)


def columns_in(keys: Sequence[str] | None) -> list[str]:
    return [part for key in keys or () for part in key_parts(key)]


class Fit(NamedTuple):
    key: dict[str, Cell]  # empty unless there is a fit for each key
    result: Result


@dataclass(frozen=True)
class Choice:
    """The fits to read from a model. A saved model remembers it, and so predicts with the fit that was printed."""

    by: Sequence[str] | None = None  # the keys that have a fit each; None is all the model's
    cluster: Sequence[str] | None = None
    fixed_effects: Sequence[str] | None = None
    formula: str | None = None  # if it has instruments or several targets
    cross_validated: bool = False
    l1: float | None = None
    standardize: bool = False

    @staticmethod
    def of(arguments: Namespace, model: AnyRegressor) -> Choice:
        """What the options say, and where they are silent what the model remembers."""
        try:
            choice = Choice(**model.notes.get(_NOTE, {}))
        except TypeError:
            raise StateError(f"the model's note {_NOTE!r} is not a choice of fits") from None
        asked = vars(arguments).get
        cluster, effects = (asked(name) if keys_of(model) else None for name in ("cluster", "fixed_effects"))
        joins = cluster or effects or asked("pooled") or (asked("cov") == "cluster" and not choice.cluster)
        if joins or asked("by"):
            by = [] if asked("pooled") else asked("by") or []
            if not (asked("pooled") or asked("by")):  # one option changes only its own part of the fit
                by, effects = choice.by or [], effects or choice.fixed_effects
                cluster = cluster or choice.cluster
            by = [name for name in by if name not in columns_in([*(cluster or ()), *(effects or ())])]
            choice = replace(choice, by=by, cluster=cluster, fixed_effects=effects, cross_validated=False)
        if asked("formula") and not Plan(arguments.formula).is_plain:
            choice = replace(choice, formula=arguments.formula)
        if asked("l1") is not None or asked("folds"):
            choice = replace(choice, l1=asked("l1"), cross_validated=bool(asked("folds")))
        choice = replace(choice, by=[]) if choice.cross_validated else choice
        choice = replace(choice, standardize=True) if asked("standardize") else choice
        is_own = choice.by == keys_of(model) and not (choice.cluster or choice.fixed_effects)
        return replace(choice, by=None) if is_own else choice

    def remember(self, model: AnyRegressor) -> None:
        model.notes.pop(_NOTE, None)
        if self != Choice():
            model.notes[_NOTE] = asdict(self)

    def keys(self, model: AnyRegressor) -> list[str]:
        return keys_of(model) if self.by is None else list(self.by)

    def search(self, model: AnyRegressor) -> CrossValidation:
        assert isinstance(model, Grouped)
        return model.cross_validate(standardize=self.standardize)

    def results(self, model: AnyRegressor, cov: str | None, base: Result | None = None) -> list[Result]:
        """A result for each target, of a model that is one key's or has no fit for each. `base` can read again."""
        cov_type = cov or ("cluster" if self.cluster else "nonrobust")
        cluster: list[Name] | None = list(self.cluster) if self.cluster and cov_type == "cluster" else None
        if self.cross_validated:
            return [self.search(model).best]
        if base is None and not isinstance(model, Grouped):
            base = model.result()
        elif base is None and isinstance(model, Grouped):
            effects: list[Name] = list(self.fixed_effects or ())
            base = model.within(cov_type, cluster, effects) if effects else model.pooled(cov_type, cluster)
        assert base
        results = list(planned(base, Plan(self.formula) if self.formula else None, cov_type).values())
        if self.l1 is None and not self.standardize:
            return results
        return [result.refit(l1=self.l1, standardize=self.standardize) for result in results]

    def parts(self, model: AnyRegressor) -> Iterator[tuple[dict[str, Cell], AnyRegressor]]:
        """Each key that has a fit, with the model of its rows."""
        if not (by := self.keys(model)) or not isinstance(model, Grouped):
            yield {}, model
            return
        for key, part in model.items() if self.by is None else parts_of(model, by):
            yield dict(zip(by, key if isinstance(key, tuple) and len(by) > 1 else [key], strict=True)), part

    def fits(self, model: AnyRegressor, cov: str | None, base: Result | None = None) -> list[Fit]:
        return [
            Fit(key, result) for key, part in self.parts(model) for result in self.results(part, cov, base)
        ]


def check_cov(model: AnyRegressor, cov: str | None) -> None:
    """For a model whose rows cannot be read again."""
    if cov in ("HC2", "HC3", "DK"):
        raise StreamolsError(
            f"--cov {cov} needs a second pass, so it is for one plain fit of files, without --every"
        )
    if cov in ("HC0", "HC1", "HAC") and not getattr(regressor_of(model), "fourth_moments", False):
        raise StreamolsError(f"--cov {cov} needs a model that was fitted with it, or with --fourth-moments")


def check_report(model: AnyRegressor, arguments: Namespace, rereads: bool = False) -> None:
    """Refuse, before any long work, a report that this model cannot give."""
    choice = Choice.of(arguments, model)
    if arguments.cluster and arguments.cov not in (None, "cluster"):
        raise StreamolsError(f"--cluster and --cov {arguments.cov} ask for different standard errors")
    if arguments.pooled and arguments.fixed_effects:
        raise StreamolsError("--pooled and --fixed-effects ask for different fits")
    if (arguments.assumptions or getattr(arguments, "influential", None)) and arguments.csv:
        raise StreamolsError("--assumptions and --influential cannot be printed as CSV; use --json")
    if arguments.plot:
        if choice.keys(model) or (choice.formula and Plan(choice.formula).carried):
            raise StreamolsError("--plot draws one regression; for groups, add --pooled or --fixed-effects")
        check_plot(arguments.plot)
    if choice.cross_validated and (choice.formula or choice.l1 is not None or arguments.cov):
        raise StreamolsError("--folds chooses --l1 for one plain fit, which then has no standard errors")
    if rereads:
        return
    check_cov(model, arguments.cov)
    if getattr(arguments, "influential", None):
        raise StreamolsError(
            "--influential needs a second pass, so it is for one plain fit of files, without --every"
        )
    joins = arguments.pooled or arguments.cluster or arguments.fixed_effects or arguments.cov == "cluster"
    if (joins or arguments.by) and not keys_of(model):
        raise StreamolsError("the model has no groups; fit it with --by, --cluster or --fixed-effects")
    for name in set(choice.keys(model)).difference(keys_of(model)):
        raise StreamolsError(f"{name!r} is not one of the model's keys, which are {keys_of(model)}")
    if choice.by is not None and not choice.cross_validated:
        # The model's own refusals.
        replace(choice, formula=None, l1=None).results(model.clone(), arguments.cov)


def missing_cells(model: AnyRegressor) -> str:
    """The causes of dropped rows. A time is never missing there, since that is an error."""
    cells, late = model.dropped, model.dropped.get(TIME, 0) * model.timed
    missing = some(f"{name}: {count:,}" for name, count in cells.items() if name != TIME or not late)
    return "; ".join(
        [f"missing {missing}"] * bool(missing) + [f"{late:,} too late, or far ahead in time"] * bool(late)
    )


def check_has_rows(model: AnyRegressor) -> None:
    if not model.nobs:
        cells = missing_cells(model).removeprefix("missing ")
        raise StreamolsError("there are no rows to fit" + f": all have missing cells ({cells})" * bool(cells))
