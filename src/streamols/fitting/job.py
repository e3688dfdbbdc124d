"""The one job behind `fit`, `regress` and the command: learn a source's rows, and hand over the fits to read."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import chain
from os import PathLike
from typing import cast

from ..data.formulas.formula import Formula, Plan
from ..data.values import Data
from ..errors import StreamolsError
from ..io.files.file_source import Files
from ..io.kafka import Subscription
from ..io.opening import open_source, refuse_file_options, scan_chosen
from ..io.source import Consumers, Engine, ReadOptions, Source, log, retried
from ..models.grouped import Grouped
from ..models.targets import BLOCK_TARGETS, can_share
from ..store import provenance
from .learning import AnyRegressor, Block, Request, columns_in, copy_with, folded, keys_of, plans_of, started
from .readout import BY_FOURTH_MOMENTS, Choice, Readout

_NARROW = 10  # features, up to which the sums for one-pass errors cost less than parsing a file again


def source_of(data: Data, options: ReadOptions, to_end: bool = True) -> Source | Engine:
    """Nothing is read yet, and a topic connects only when it is first read."""
    if not isinstance(data, Subscription):
        return open_source(data, options)
    from ..io.kafka.topic_source import TopicSource  # now that the topic has found its library

    refuse_file_options(options)
    return TopicSource(data, to_end, options.where)


@dataclass
class Job:
    """Learns `source` into copies of `model`: one for each block of targets, all from one read.

    With a `choice`, the job also shapes the model for those fits, and decides between one pass and two.
    """

    source: Source | Engine
    options: ReadOptions
    model: AnyRegressor
    request: Request
    choice: Choice | None = None
    _: KW_ONLY
    data: Data = None  # what the source was opened from, for a second pass
    checkpoint: str | PathLike[str] | None = None  # to go on from, if it exists
    with_rows: bool = True  # whether the copies hold the rows that `model` has
    is_saved: bool = False  # so one model must hold every target, and if it can, the sums for the errors
    is_live: bool = False  # its fits are read while it runs
    needs_rows: bool = False  # for each row's residual or influence, whatever the errors

    def __post_init__(self) -> None:
        choice, request = self.choice, self.request
        is_one_model = self.is_saved or isinstance(self.data, Subscription)
        size = None if is_one_model else BLOCK_TARGETS
        plans = plans_of(cast(str, request.formula), size) if choice and request.target is None else []
        self.has_several_targets = sum(len(plan.targets) for plan in plans) > 1
        self.has_second_pass = bool(choice and self._prefers_second_pass(choice, plans))
        if choice and self.has_second_pass:
            effects = choice.fixed_effects or ()
            self.request = request._replace(required=choice.covariance.columns, effects=effects)
            self.choice = choice._replace(by=None, fixed_effects=None, second_pass={})
        elif choice:
            self.model = _for_one_pass(self.model, choice, request.folds)
            self.choice = Choice().changed(choice, self.model)
            if (time := choice.time) is not None:
                self.request = request._replace(required=[time], order=(time, self.options.time_format))
        # Targets that share a model part again if they have gaps. Where they could not part, none share.
        if not is_one_model and (self.is_live or request.folds or not can_share(self.model.spec)):
            plans = [Plan(single) for plan in plans for single in plan.singly]
        may_part = self.model.spec.drop and not is_one_model
        self.blocks = Consumers(self._block(plan, may_part) for plan in plans or cast("list[Data]", [None]))
        for readout in self.readouts() if self.choice else ():
            readout.check()
            if self.is_saved:
                readout.remember()

    def _prefers_second_pass(self, choice: Choice, plans: list[Plan]) -> bool:
        """The one rule for one pass or two. Where both give the errors, they give the same."""
        spec, request, covariance = self.model.spec, self.request, choice.covariance
        picks_rows = spec.forgets or spec.screens or spec.invalid == "drop"  # as no second pass could
        if request.folds or picks_rows or self.is_live or not self.source.can_be_read_again:
            return False
        # A second pass serves a fit for each key, but not one that joins the groups; nor can those errors be saved.
        by = keys_of(self.model)
        if by and (self.is_saved or Choice().changed(choice, self.model).by not in (None, by)):
            return False
        if self.needs_rows or choice.needing_second_pass or choice.time:
            return True
        formula, is_robust = Formula(plans[0].learned) if plans else None, covariance.name != "nonrobust"
        if is_robust and ((formula and formula.effects) or (choice.fixed_effects and not choice.cluster)):
            return True
        # Either route will do. A saved model that has the one-pass sums gives the same errors after any merges.
        keys = {*covariance.columns, *columns_in(choice.fixed_effects)}
        if self.is_saved or not (keys or (is_robust and not spec.fourth_moments)):
            return False
        if formula:
            width = len(formula.right.terms) + _NARROW * any(factor.category for factor in formula.factors)
        else:
            width = len(request.features or self.source.schema([str(request.target)], whole=True))
        return len(keys) > 1 or width > _NARROW

    def _block(self, plan: Plan | None, may_part: bool) -> Block:
        if self.model.spec.is_watched and plan and not plan.is_plain:
            raise StreamolsError("outliers and drift are judged for one target, with no instruments")
        request = self.request._replace(formula=plan.learned) if plan else self.request
        learning = started(self.source, self.model, request, self.with_rows, self.checkpoint)
        if (where := self.options.where) is not None:
            learning.position.update(provenance.joined(learning.position, {provenance.WHERE: [str(where)]}))
        return Block(**vars(learning), plan=plan, may_part=may_part and bool(plan and plan.carried))

    def learn(self, scan: Callable[[], Data] | None = None) -> Data:
        """Read the source. A long run gives a `scan` that feeds `self.blocks`, and gets its last outcome."""

        def attempt() -> Data:
            if isinstance(self.source, Files):  # which may ask to start again
                self.blocks = Consumers(replace(b, model=copy_with(b.model, {}, True)) for b in prepared)
            return scan() if scan else scan_chosen(self.source, self.blocks, self.options.where)

        prepared = self.blocks
        outcome = retried(attempt)
        position = self.blocks.position
        self.blocks = Consumers(each for block in self.blocks for each in block.parted())
        for block in self.blocks:
            block.position.update(position)
        if position.get(provenance.UNFINISHED):
            if self.choice and self.has_second_pass:
                log.warning("with no second pass, the standard errors are the classical ones")
                self.choice = self.choice.changed(Choice(cov="nonrobust"), self.model)
        elif any(block.has_lost_rows for block in self.blocks):
            problem = "the targets lack values in different rows, but one saved model or topic's reading holds them all"
            if self.source.can_be_read_again or not self.is_saved:
                raise StreamolsError(f"{problem}; fit a target at a time")
            # A refusal would lose them all.
            log.warning(f"{problem}, so each has lost the rows that another lacks")
        return outcome

    def readouts(self) -> list[Readout]:
        """The chosen fits of each block, as it stands."""
        choice, rows = cast(Choice, self.choice), None
        if choice.second_pass is not None:
            rows = {"data": self.data} | {f.name: getattr(self.options, f.name) for f in fields(self.options)}
        has_all_rows = not (self.is_saved or self.is_live or self.blocks.position.get(provenance.UNFINISHED))
        return [Readout(b.model, choice._replace(formula=b.formula), rows, has_all_rows) for b in self.blocks]


def _for_one_pass(model: AnyRegressor, choice: Choice, folds: int | None) -> AnyRegressor:
    """A model that keeps what the fits need: fourth moments, lags, or a state for each key or fold."""
    if choice.covariance.name in BY_FOURTH_MOMENTS and not choice.needing_second_pass:
        if model.spec.forgets:
            raise StreamolsError("robust errors are not available with `window` or `half_life`")
        model = copy_with(model, {"fourth_moments": True, "lags": choice.lags or 0}, with_rows=False)
    by = [*keys_of(model), *(choice.by or ())]
    joined = [*columns_in(choice.fixed_effects), *chain(*choice.covariance.clusters)]
    if model.spec.is_watched and (folds or not set(by).issuperset(joined)):
        raise StreamolsError(
            "outliers and drift do not go with clusters, effects or folds, each of which would be judged by its own fit"
        )
    if keys := list(dict.fromkeys(by + joined)):
        model = Grouped(model.model if isinstance(model, Grouped) else model, by=keys)
    return folded(model, folds) if folds else model
