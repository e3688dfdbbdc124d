"""The one job behind `fit`, `regress` and the command: learn a source's rows, and hand over the fits to read."""

import os
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import cast

from .. import provenance
from ..errors import StreamolsError
from ..formulas.formula import Formula
from ..formulas.plan import Plan
from ..inputs.values import Data, whole_number
from ..models.grouped import Grouped
from ..models.model import load
from ..models.ols import OLS
from ..sources.decoder import KINDS
from ..sources.files.file_source import Files
from ..sources.kafka.subscription import Subscription
from ..sources.opening import open_source, refuse_file_options, scan_chosen
from ..sources.read_options import ReadOptions
from ..sources.scan import Engine
from ..sources.source import Resumable, Source, log, retried
from .learning import (
    FOLD,
    AnyRegressor,
    Blocks,
    Learning,
    Request,
    checked_regression,
    columns_in,
    copy_with,
    key_kinds,
    keys_by_column,
    keys_of,
    prepare,
    refuse_text,
    regressor_of,
)
from .readout import BY_FOURTH_MOMENTS, BY_SECOND_PASS, Choice, Readout

FilePath = str | os.PathLike[str]

_MOST_FOLDS = 1000
_NARROW = 10  # features, up to which the sums for one-pass errors cost less than parsing a file again


def source_of(data: Data, options: ReadOptions, to_end: bool = True) -> Source | Engine:
    """Nothing is read yet, and a topic connects only when it is first read."""
    if not isinstance(data, Subscription):
        return open_source(data, options)
    from ..sources.kafka.topic_source import TopicSource  # now that the topic has found its library

    refuse_file_options(options)
    return TopicSource(data, to_end, options.where)


def folded(model: AnyRegressor, folds: int) -> Grouped:
    """A model of folds: this one, if it is that already."""
    if whole_number("folds", folds, 1, _MOST_FOLDS) < 2 or not isinstance(regressor_of(model), OLS):
        raise StreamolsError("cross-validation needs an OLS, and two folds or more")
    if isinstance(model, Grouped) and model.by != FOLD:
        raise StreamolsError("a Grouped has its own groups to leave out, so it takes no folds")
    return model if isinstance(model, Grouped) else Grouped(model, FOLD)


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
    checkpoint: FilePath | None = None  # to go on from, if it exists
    with_rows: bool = True  # whether the copies hold the rows that `model` has
    is_saved: bool = False  # so one model must hold every target, and if it can, the sums for the errors
    is_live: bool = False  # its fits are read while it runs
    needs_rows: bool = False  # for each row's residual or influence, whatever the errors

    def __post_init__(self) -> None:
        choice, formula = self.choice, self.request.formula
        self._plan = Plan(formula) if choice and formula is not None else None
        self.has_second_pass = bool(choice and self._prefers_second_pass(choice))
        if choice and self.has_second_pass:
            required, effects = choice.covariance.columns, choice.fixed_effects or ()
            self.request = self.request._replace(required=required, effects=effects)
            self.choice = choice._replace(by=None, fixed_effects=None, second_pass={})
        elif choice:
            self.model = self._for_one_pass(choice)
            if choice.time is not None:
                self.request = self.request._replace(
                    required=[choice.time], order=(choice.time, self.options.time_format)
                )
            self.choice = Choice().changed(choice, self.model)
        # Targets with gaps need a block each. A second read can find that out; a stream must assume it.
        self._may_split = bool(self._plan and self._plan.carried and not self.is_saved)
        is_last_read = self.is_live or not self.source.can_be_read_again
        self._prepare(self._may_split and is_last_read and not isinstance(self.data, Subscription))

    def _prefers_second_pass(self, choice: Choice) -> bool:
        """The one rule for one pass or two. Where both give the errors, they give the same."""
        spec, covariance = self.model.spec, choice.covariance
        is_plain = not (
            choice.by or keys_of(self.model) or spec.window or spec.half_life or self.request.folds
        )
        if self.is_live or not (is_plain and self.source.can_be_read_again):
            return False
        if self.needs_rows or covariance.name in BY_SECOND_PASS or choice.time:
            return True
        formula = Formula(self._plan.learned) if self._plan else None
        is_robust, keys = (
            covariance.name != "nonrobust",
            {*covariance.columns, *columns_in(choice.fixed_effects)},
        )
        if is_robust and ((formula and formula.effects) or (choice.fixed_effects and not choice.cluster)):
            return True
        if self.is_saved or not (keys or (is_robust and not spec.fourth_moments)):
            return False  # what is saved can then give the same errors, after any merges
        if formula:
            width = len(formula.right.terms) + _NARROW * any(factor.category for factor in formula.factors)
        else:
            width = len(self.request.features or self.source.schema([str(self.request.target)], whole=True))
        return len(keys) > 1 or width > _NARROW

    def _for_one_pass(self, choice: Choice) -> AnyRegressor:
        """A model that keeps what the fits need: fourth moments, lags, or a state for each key or fold."""
        model, covariance = self.model, choice.covariance
        if covariance.name in BY_FOURTH_MOMENTS:
            if not isinstance(regressor_of(model), OLS):
                raise StreamolsError("robust errors are not available with `window` or `half_life`")
            model = copy_with(model, {"fourth_moments": True, "lags": choice.lags or 0}, with_rows=False)
        clusters = [name for way in covariance.clusters for name in way]
        if keys := [*keys_of(model), *(choice.by or ()), *columns_in(choice.fixed_effects), *clusters]:
            model = Grouped(regressor_of(model), by=list(dict.fromkeys(keys)))
        return folded(model, self.request.folds) if self.request.folds else model

    def _prepare(self, is_split: bool) -> None:
        """Make the blocks, and the readout of each. With `is_split`, each target has its own."""
        formulas = self._plan.singly if self._plan and is_split else [self.request.formula]
        self.blocks, self._choices = Blocks(), list[Choice]()
        for formula in formulas:
            plan = Plan(formula) if self._plan and formula else None
            self.blocks.append(
                self._learning(self.request._replace(formula=plan.learned if plan else formula))
            )
            if self.choice:
                self._choices.append(
                    self.choice._replace(formula=formula if plan and not plan.is_plain else None)
                )
        for readout in self.readouts():
            readout.checked()
            if self.is_saved:
                readout.remember()

    def _learning(self, request: Request) -> Learning:
        """Afresh, or going on from the checkpoint if that exists and was made in just this way."""
        source, model, saved = self.source, self.model, None
        if self.checkpoint is not None and os.path.exists(self.checkpoint):
            saved = checked_regression(load(self.checkpoint))
            is_unnamed = model.spec.design.open and request.features is None and request.formula is None
            if is_unnamed and not source.can_be_read_again and saved.spec.features is not None:
                # The rows that chose the features are gone.
                features = [str(name) for name in saved.spec.features if name not in request.exclude]
                request = request._replace(features=features, exclude=())
        learning = prepare(source, model, request, self.with_rows)
        if saved is not None:
            differences = (f"its model and this one differ in {d}" for d in saved.differences(learning.model))
            cause = cast(Resumable, source).mismatch(learning.columns, saved.notes)
            if cause := cause or next(differences, None):
                raise StreamolsError(
                    f"cannot resume from {self.checkpoint}: {cause}. To start afresh, delete it or name another"
                )
            learning.model = model = saved
            learning.next_draw = int(saved.nobs + saved.n_dropped) if request.folds else None
        elif not provenance.recorded(model.notes):  # a topic that was begun may have no messages now
            refuse_text(source, learning)
        _refuse_respelt_keys(model)
        if isinstance(source, Files):
            learning.position.update(key_kinds(model))
        return learning

    def learn(self, scan: Callable[[], Data] | None = None) -> Data:
        """Read the source. A long run brings its own `scan` that feeds `self.blocks`, and gets its last outcome."""

        def attempt() -> Data:
            if isinstance(self.source, Files):  # which may ask to start again
                self.blocks = Blocks(
                    replace(b, model=copy_with(b.model, {}, with_rows=True)) for b in prepared
                )
            return scan() if scan else scan_chosen(self.source, self.blocks, self.options.where)

        prepared = self.blocks
        outcome, is_unfinished = retried(attempt), self.blocks.position.get(provenance.UNFINISHED)
        if is_unfinished and self.has_second_pass:
            log.warning("with no second pass, the standard errors are the classical ones")
            classical = Choice(cov="nonrobust")
            self._choices = [choice.changed(classical, self.model) for choice in self._choices]
            self.has_second_pass = False
        if self._has_gaps_in_targets() and not is_unfinished:
            if self._may_split and self.source.can_be_read_again:
                self._prepare(is_split=True)
                return self.learn(scan)
            if self.is_saved and not self.source.can_be_read_again:  # a refusal now would lose the rows
                log.warning("one model holds all the targets, so a row that lacks one is dropped for all")
            else:
                raise StreamolsError(
                    "the targets lack values, so each has rows of its own, which one saved model or one reading "
                    "of a topic cannot hold; fit a target at a time"
                )
        for block in self.blocks[1:]:
            block.position.update(self.blocks.position)
        return outcome

    def _has_gaps_in_targets(self) -> bool:
        """Whether targets that share a model have lost rows that only one of them lacks."""
        plan, model = self._plan, self.blocks[0].model
        if not (plan and plan.carried) or len(self.blocks) > 1:
            return False
        return not model.dropped.keys().isdisjoint([*plan.target_columns, plan.targets[0]])

    def readouts(self) -> list[Readout]:
        """The chosen fits of each block, as it stands."""
        rows = (
            {"data": self.data, **{f.name: getattr(self.options, f.name) for f in fields(self.options)}}
            if self.has_second_pass
            else {}
        )
        return [Readout(b.model, choice, rows) for b, choice in zip(self.blocks, self._choices, strict=False)]


def _refuse_respelt_keys(model: AnyRegressor) -> None:
    """In format version 1, a topic's keys true and 2.5 were text. New rows would not join those groups."""
    if "streamols.kafka" in model.notes and KINDS not in model.notes:
        names = repr([keys_by_column(model), model.feature_names])
        if key := re.search(r"(?:'|\[(?:T\.)?)(true|false|-?\d+\.\d+|-?\d{19,})['\]]", names):
            raise StreamolsError(
                f"cannot resume: the model holds the key {key[1]} as text, but a key now keeps its JSON type"
            )
