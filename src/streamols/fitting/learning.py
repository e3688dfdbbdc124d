"""A model as the consumer of a scan: which columns it reads, and how a batch reaches it."""

import copy
import os
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np

from ..data.design import declared_features
from ..data.formulas.factors import Words
from ..data.formulas.formula import Formula, Plan, split_outside_brackets
from ..data.keys import factorize_column, key_parts, missing_rows
from ..data.tables import Table, series_source
from ..data.times import time_order
from ..data.values import Cell, Data, Name, missing_value, refuse_values, whole_number
from ..errors import DataError, StreamolsError
from ..io.column_names import input_roles, is_index, listed, target_formula, target_roles
from ..io.decoder import KINDS
from ..io.files.file_source import Files
from ..io.key_cells import kind_of_keys
from ..io.source import NUMBERS, TEXT, Columns, Consumers, Engine, Resumable, Role, Source, SourceBatch, log
from ..models.grouped import Grouped
from ..models.model import from_bytes, known_levels, load, note_dropped
from ..models.regressor import Regressor
from ..models.targets import share_out
from ..store import provenance
from ..store.provenance import Notes

AnyRegressor = Regressor | Grouped
Outcome = TypeVar("Outcome")

FOLD = "fold"  # the key of a model of cross-validation folds
_MOST_FOLDS = 1000
_FOLD_SEED = 0x5EED_F01D  # no common seed, lest the folds follow the draws that made some simulated rows


def checked_regression(model: object) -> AnyRegressor:
    if not isinstance(model, AnyRegressor):
        raise StreamolsError(f"the model must be one of streamols' regressors, not {type(model).__name__}")
    return model


def keys_of(model: AnyRegressor) -> list[str]:
    """The names of the key columns."""
    by = model.by if isinstance(model, Grouped) else []
    return cast("list[str]", list(by) if isinstance(by, list) else [by])


def folded(model: AnyRegressor, folds: int) -> Grouped:
    """A model of folds: this one, if it is that already."""
    if whole_number("folds", folds, 1, _MOST_FOLDS) < 2 or model.spec.forgets:
        raise StreamolsError("cross-validation needs an OLS, and two folds or more")
    if isinstance(model, Grouped) and model.by != FOLD:
        raise StreamolsError("a Grouped has its own groups to leave out, so it takes no folds")
    return model if isinstance(model, Grouped) else Grouped(model, FOLD)


def columns_in(keys: Iterable[str] | None) -> list[str]:
    """The columns of some keys, each of which may be a pair such as "a^b"."""
    return [part for key in keys or () for part in key_parts(key)]


def keys_by_column(model: AnyRegressor) -> dict[str, tuple[object, ...]]:
    """For each key column, its value in each group."""
    by, keys = keys_of(model), cast("list[Data]", model.keys() if isinstance(model, Grouped) else [])
    return dict(zip(by, zip(*keys, strict=True) if len(by) > 1 else [tuple(keys)], strict=False))


def input_columns(model: AnyRegressor, learned: Sequence[Name]) -> dict[str, Role]:
    """The model's keys, and the columns of its declared features or terms, or else of the `learned` features."""
    if not (inputs := input_roles(model.spec, learned)) and model.spec.design.open:
        raise StreamolsError("the model has neither declared nor learned any feature, so it names no columns")
    return inputs | dict.fromkeys(keys_of(model), "label")


def key_kinds(model: AnyRegressor) -> Notes:
    """The note by which a file's cells become the keys that the model already has, wherever it got them."""
    known = (*known_levels(model).items(), *keys_by_column(model).items())
    kinds = {name: kind_of_keys(keys) for name, keys in known if keys}
    kinds |= model.notes.get(KINDS, {})
    return {KINDS: kinds} if kinds else {}


def copy_with(model: AnyRegressor, changes: Mapping[str, object], with_rows: bool) -> AnyRegressor:
    """A copy with these of the regressor's settings changed. It has the model's notes."""
    if isinstance(model, Grouped):
        changes = {"model": model.model.clone(dict(changes))}
    copied = model.clone(dict(changes), include_attributes=with_rows)
    copied.notes = copy.deepcopy(model.notes)
    return copied


class Request(NamedTuple):
    """What to learn: the keywords of `fit`, and those that a job adds for its standard errors."""

    target: str | None = None
    formula: str | None = None
    features: Sequence[str] | None = None
    exclude: Sequence[str] = ()
    weights: str | None = None
    time: str | None = None
    missing: str | None = None
    folds: int | None = None
    required: Sequence[str] = ()  # columns that a row must have, though the model does not read them
    effects: Sequence[str] = ()  # fixed effects to add to the formula
    order: tuple[str, str | None] | None = None  # a column of times that must rise, and their format


@dataclass
class Learning:
    """X is the columns `inputs`, and y is the request's target column or else the left side of its formula.

    The position is kept in the model's notes, so that one atomic write of the model is a checkpoint.
    """

    model: AnyRegressor
    inputs: Columns
    request: Request
    next_draw: int | None = None  # of the random folds; None in an engine's task, until its first batch
    last_time: Sequence[Cell] = ()  # in the column of `request.order`, once there is one

    @property
    def columns(self) -> dict[str, Role]:
        request = self.request
        read = {name: role for name, role in self.inputs.items() if name != FOLD or not request.folds}
        read |= target_roles(cast(str, request.target), request.formula, request.weights, request.time)
        return {**dict.fromkeys(request.required, "label"), **read}

    @property
    def position(self) -> Notes:
        return self.model.notes

    def take(self, batch: SourceBatch) -> None:
        table = Table(batch.frame)
        last_time = self._check_order(table, *self.request.order) if self.request.order else ()
        if self.request.folds:
            table = Table({name: table.column(name) for name in self.columns} | {FOLD: self._folds(batch)})
        self._learn_complete_rows(table)
        self.last_time = last_time

    def _check_order(self, table: Table, column: str, time_format: str | None) -> list[Cell]:
        """Refuse times that do not rise, and return the last."""
        codes, keys = factorize_column(table.column(column), column)
        times = [*self.last_time, *(keys[code] for code in codes.tolist() if keys[code] is not None)]
        if len(set(times)) < len(times) or (np.diff(time_order(times, time_format, column)) < 0).any():
            raise DataError("in one pass, errors with lags need each row to be later than the last", column)
        return times[-1:]

    def _learn_complete_rows(self, table: Table) -> None:
        """Drop or refuse the rows that lack a required column. The model sees to gaps in the columns it reads."""
        gaps = {name: missing_rows(table.column(name), name) for name in self.request.required}
        if not (gaps := {name: rows for name, rows in gaps.items() if rows.any()}):
            return self.call(self.model.learn_many, table)
        if not self.model.spec.drop:
            raise missing_value(name := next(iter(gaps)), int(gaps[name].argmax()))
        kept = np.flatnonzero(~(is_dropped := np.logical_or.reduce(list(gaps.values()))))
        try:
            self.call(self.model.learn_many, table.take(kept))
        except DataError as error:
            row = None if error.row is None else kept[error.row]
            raise error.at(error.column, row) from None
        counts: dict[Name, int] = {name: int(rows.sum()) for name, rows in gaps.items()}
        return note_dropped(self.model, table.take(np.flatnonzero(is_dropped)), counts)

    def _folds(self, batch: SourceBatch) -> np.ndarray:
        """A fold for each row. Row i takes draw i of one fixed random sequence, however the batches are cut."""
        if self.next_draw is None:  # a partition does not know its first row's number, so a hash stands in
            first = [list(islice(Table(batch.frame).column(name), 8)) for name in self.columns]
            self.next_draw = zlib.crc32(ascii([batch.origin, batch.rows[0], first]).encode()) << 32
        draws = np.random.PCG64(_FOLD_SEED).advance(self.next_draw).random_raw(len(batch.rows))
        self.next_draw += len(draws)
        return (draws % cast(int, self.request.folds)).astype(np.int64)

    def call(self, learn: Callable[..., Outcome], table: Table) -> Outcome:
        """Give a table's X, y, w and t to one of the model's methods."""
        named = {"w": self.request.weights, "t": self.request.time}
        extras = {keyword: table.column(name) for keyword, name in named.items() if name is not None}
        X = {name: table.column(name) for name in self.inputs} if self.model.spec.design.open else table.data
        try:
            return learn(X, self.response(table), **extras)
        except DataError as error:
            if error.column in extras and error.column not in self.columns:
                raise error.at(named[str(error.column)], error.row) from None
            raise

    def response(self, table: Table) -> Data:
        if (formula := self.request.formula) is None:
            return table.column(self.request.target)
        return Formula(formula).response(table, self.model.spec.invalid == "drop")

    def blank(self) -> Self:
        return replace(self, model=self.model.clone(), next_draw=None)

    def to_bytes(self) -> bytes:
        return self.model.to_bytes()

    def add(self, result: bytes) -> None:
        self.model += from_bytes(result)


@dataclass
class Block(Learning):
    """The learning of a plan, whose model holds all its targets. Each target keeps its own rows if the block
    `may_part`: a batch in which any of them has a gap goes to a learning for each, and `parted` adds up the two."""

    plan: Plan | None = None
    may_part: bool = False
    apart: Consumers[Learning] | None = None

    def take(self, batch: SourceBatch) -> None:
        if self.may_part and any(gaps.any() for gaps in self._gaps(Table(batch.frame))):
            return self._apart().take(batch)
        return super().take(batch)

    def _gaps(self, table: Table) -> Iterator[np.ndarray]:
        """For each column of the targets, which rows lack it."""
        roles = self.columns
        for name in cast("list[str]", cast(Plan, self.plan).target_columns):
            if roles[name] == "label":
                yield missing_rows(table.column(name), name)
            else:
                yield np.isnan(series_source(table.column(name), name)(0, table.length))

    @property
    def formula(self) -> str | None:
        """That of the plan, if it has instruments or several targets."""
        return self.plan.text if self.plan and not self.plan.is_plain else None

    def _apart(self) -> Consumers[Learning]:
        self.apart = self.apart or Consumers(map(self._alone, cast(Plan, self.plan).singly))
        return self.apart

    def _alone(self, formula: str) -> "Block":
        learned, effects = Formula((plan := Plan(formula)).learned), self.request.effects
        terms = _with_effects(learned.terms, (), effects) if effects else learned.terms
        model = copy_with(self.model, {"terms": terms, "target": learned.target}, with_rows=False)
        request = self.request._replace(target=cast(str, learned.target), formula=plan.learned)
        return Block(model, input_columns(model, ()), request, plan=plan)

    def parted(self) -> list["Block"]:
        """Itself, or if its targets have had gaps a block for each, which holds all the rows of that target."""
        if not self.apart:
            return [self]
        if not self.model.is_blank:
            share_out(self.model, cast(Plan, self.plan).carried, [each.model for each in self.apart])
        return cast("list[Block]", self.apart)

    @property
    def has_lost_rows(self) -> bool:
        """Whether targets that share the model have lost rows that only one of them lacks."""
        if not (plan := self.plan) or not plan.carried:
            return False
        return not self.model.dropped.keys().isdisjoint([*plan.target_columns, plan.targets[0]])

    def blank(self) -> Self:
        return replace(super().blank(), apart=None)

    def to_bytes(self) -> bytes:
        return pickle.dumps((super().to_bytes(), self.apart and self.apart.to_bytes()))

    def add(self, result: bytes) -> None:
        shared, apart = pickle.loads(result)
        super().add(shared)
        if apart:
            self._apart().add(apart)


def plans_of(formula: str, size: int | None) -> list[Plan]:
    """A formula's plan, or with a `size` one for each block of so many of its targets."""
    if size is None or not isinstance(formula, str) or formula.partition("~")[0].count("+") < size:
        return [Plan(formula)]
    left, tilde, right = (words := Words(formula)).masked.partition("~")
    targets = split_outside_brackets(left, "+")
    lefts = ("+".join(targets[start : start + size]) for start in range(0, len(targets), size))
    plans = [Plan(words.unmasked(left + tilde + right).strip()) for left in lefts]
    name, count = Counter(target for plan in plans for target in plan.targets).most_common(1)[0]
    if count > 1:
        raise StreamolsError(f"the formula has {name!r} in two roles")
    return plans


def started(
    source: Source | Engine, model: AnyRegressor, request: Request, with_rows: bool, checkpoint: Data
) -> Learning:
    """`prepare`, checked against the source. It goes on from any checkpoint that was made in just this way."""
    saved = checked_regression(load(checkpoint)) if checkpoint and os.path.exists(checkpoint) else None
    is_unnamed = model.spec.design.open and request.features is None and request.formula is None
    if saved is not None and is_unnamed and not source.can_be_read_again and saved.spec.features is not None:
        # The rows that chose the features are gone.
        features = [str(name) for name in saved.spec.features if name not in request.exclude]
        request = request._replace(features=features, exclude=())
    learning = prepare(source, model, request, with_rows)
    if saved is not None:
        causes = (f"its model and this one differ in {d}" for d in saved.differences(learning.model))
        if cause := cast(Resumable, source).mismatch(learning.columns, saved.notes) or next(causes, None):
            advice = "To start afresh, delete it or name another"
            raise StreamolsError(f"cannot resume from {checkpoint}: {cause}. {advice}")
        learning.model = model = saved
        learning.next_draw = int(saved.nobs + saved.n_dropped) if request.folds else None
    elif not model.notes.get(provenance.OFFSETS):  # a topic that was begun may have no messages now
        _refuse_text(source, learning)
    if cause := model.notes.get(provenance.CLOSED):
        raise StreamolsError(f"cannot resume: {cause}")
    if isinstance(source, Files):
        learning.position.update(key_kinds(model))
    return learning


def prepare(source: Source | Engine, model: AnyRegressor, request: Request, with_rows: bool) -> Learning:
    """A `Learning`, not yet run, on a copy of `model`; `with_rows`, the copy keeps what the model has learned.

    The request settles the target, features and terms. Where nothing names them, the source's other numeric columns do.
    """
    regressor, is_blank = model.model if isinstance(model, Grouped) else model, model.is_blank
    request = _completed(request, regressor)
    features = declared_features(request.features)
    terms = Formula(request.formula).terms if request.formula else None
    if is_blank and model.spec.design.open and features is None and terms is None:
        used = [request.target, request.weights, request.time, *keys_of(model) * (not request.folds)]
        used += [*request.exclude, *request.required, *columns_in(request.effects)]
        features = _numeric_columns(source, [name for name in used if name is not None])
    elif request.exclude:
        raise StreamolsError("columns can be excluded only where the features are not named")
    if request.effects:
        terms, features = _with_effects(terms, features or (), request.effects), None

    settings = {"features": features, "terms": terms, "target": request.target, "missing": request.missing}
    changes = {name: new for name, new in settings.items() if new not in (None, getattr(regressor, name))}
    for name, new in changes.items():
        ours = getattr(regressor, name)
        if name != "missing" and (ours is not None or not (is_blank or name == "target")):
            raise StreamolsError(f"the model already has {name}={ours!r}, so it cannot take {new!r}")
    working = copy_with(model, changes, with_rows and not is_blank)
    if request.weights is not None:
        working.notes[provenance.WEIGHTS] = request.weights

    inputs = input_columns(working, () if is_blank else model.feature_names)
    if request.folds and FOLD in (request.target, *input_roles(working.spec, ())):
        raise StreamolsError(f"the folds are kept under the name {FOLD!r}, so no column may have it")
    if request.target in inputs:
        raise StreamolsError(f"{request.target!r} is the target, so it cannot also be a feature or a key")
    return Learning(working, inputs, request, int(model.nobs + model.n_dropped) if request.folds else None)


def _completed(request: Request, regressor: Regressor) -> Request:
    """The request with its target's name, and with the model's own target and time where it names none."""
    target, formula, time = request.target, request.formula, request.time
    for name in target, request.weights, time:
        refuse_values("target, weights and time", name)
    time = cast("str | None", regressor.time) if time is None else time
    if regressor.timed and time is None:
        raise StreamolsError("a window or half-life in time needs the column of times, as in `time='when'`")
    if time is not None and not regressor.timed:
        raise StreamolsError("a column of times is used only by a window or half-life in time, such as 1h")
    if formula is not None:
        if target is not None or request.features is not None:
            raise StreamolsError("a formula names the target and the features, so give neither beside it")
        target = cast(str, Formula(formula).target)
    elif target is None:
        if (target := cast("str | None", regressor.target)) is None:
            raise StreamolsError("name the column to explain with target=, or give a formula=")
        formula = target_formula(target, regressor.terms)
    return request._replace(target=target, formula=formula, time=time)


def _with_effects(terms: str | None, features: Sequence[Name], effects: Sequence[str]) -> str:
    named = ("^".join(f"`{part}`" for part in key_parts(effect)) for effect in effects)
    terms = terms or " + ".join(f"`{name}`" for name in features) or "1"
    return f"{terms} {'+' if Formula(terms, sided=False).effects else '|'} {' + '.join(named)}"


def _numeric_columns(source: Source | Engine, used: list[str]) -> list[str]:
    """The default features: every numeric column that has no other use and is no index."""
    columns: dict[str, list[str]] = defaultdict(list)
    for name, content in source.schema(used, whole=True).items():
        if name not in used:
            columns["an index" if content == NUMBERS and is_index(name) else content].append(name)
    features = columns.pop(NUMBERS, [])
    notes = "; ".join(f"{listed(names, 100)} ({reason})" for reason, names in columns.items())
    if not features:
        left_out = f"; left out: {notes}" if notes else ""
        raise StreamolsError(f"no numeric column is left to be a feature{left_out}")
    if notes:
        log.warning(f"left out of the fit: {notes}")
    return features


def _refuse_text(source: Source | Engine, learning: Learning) -> None:
    """Before any row is read, refuse a column that is absent, or that holds text where a number is needed."""
    schema = source.schema(columns := learning.columns)
    for name, role in columns.items():
        if role in ("number", "weight") and schema[name] == TEXT:
            advice = f"; to use it as a category, write C({name}) in a formula" * (name in learning.inputs)
            raise StreamolsError(f"the column {name!r} holds text, not numbers{advice}")
