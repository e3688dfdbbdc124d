"""What prints a row for each row: `streamols path`, `streamols kafka --emit` and `streamols predict`."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl

from ..data.formulas.formula import Plan
from ..data.keys import refuse_twins
from ..errors import DataError, StreamolsError
from ..fitting.learning import Learning, columns_in, key_kinds, keys_of
from ..fitting.path_rows import PathRows
from ..fitting.readout import Readout
from ..inference.prediction import Prediction
from ..inference.result import Result
from ..io.column_names import input_roles
from ..io.key_cells import as_text
from ..io.source import MISSING, NUMBERS, Consumer, Role, Source, SourceBatch, log, scan
from ..io.spellings import ROW
from ..models.grouped import Grouped, parts_of
from .report import write, write_csv
from .stderr import Progress

if TYPE_CHECKING:
    from ..io.kafka.topic_source import TopicSource

# Whole lines, up to the size that a pipe takes all at once, so that a kill does not leave half a line.
_WHOLE_LINES = re.compile(rb".{1,4095}\n|.*?\n", re.DOTALL)
_PATH_OPTIONS = ("bse", "residuals", "delay", "scores", "statistics")
_JSON_NUMBER = r"^-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?$"


def _scan(source: Source, printer: Consumer) -> int:
    """Returns the number of rows."""
    progress = Progress()
    for batch in scan(source, printer):
        progress.add(len(batch.rows), batch.progress)
    return progress.rows


def print_path(source: Source, learning: Learning, arguments: Namespace) -> None:
    _scan(source, _PathPrinter(_path_rows(learning, arguments)))


def print_predictions(source: Source, readout: Readout, arguments: Namespace) -> None:
    printer = _PredictionPrinter(source, readout, arguments)
    if not _scan(source, printer) and not arguments.json:
        write_csv(pl.DataFrame(schema=[*printer.kept, *Prediction._fields]))
    unseen = "that the model has not seen"
    if printer.pooled:
        log.warning(f"rows with a key {unseen}, predicted from the pooled fit: {printer.pooled:,}")
    if printer.empty:
        log.warning(f"rows left empty, for a missing cell, or a key or level {unseen}: {printer.empty:,}")


def check_has_path(arguments: Namespace) -> None:
    if arguments.formula is not None and not Plan(arguments.formula).is_plain:
        raise StreamolsError("a path has one target and no instruments")


def path_options(arguments: Namespace) -> dict[str, object]:
    """Those of `learn_path` that were given."""
    given = {name: getattr(arguments, name) for name in _PATH_OPTIONS}
    return {name: value for name, value in given.items() if value is not None and value is not False}


def _path_rows(learning: Learning, arguments: Namespace, **options: object) -> PathRows:
    """Each row's keys and kept cells, and then its line of the path."""
    options |= path_options(arguments)
    return PathRows(learning, options, list(dict.fromkeys([*keys_of(learning.model), *arguments.keep])))


class _PathPrinter:
    def __init__(self, rows: PathRows) -> None:
        self._rows, self._header = rows, list[str]()
        self.columns, self.position = rows.columns, rows.learning.position

    def take(self, batch: SourceBatch) -> None:
        path = self._rows.rows(batch.frame)
        if self._header and path.columns != self._header:
            late = min(set(path.columns).symmetric_difference(self._header)).partition(".")[2]
            raise StreamolsError(
                f"{batch.origin}: the table has begun without a column for {late}; "
                "give each level a term of its own, as in I(1 * (g == 7))"
            )
        write_csv(path, with_header=not self._header)
        self._header = path.columns


class Emitter:
    """Learns a topic's batches, and puts out a JSON line for each message.

    A run calls `emit` before it may save, so a kill can repeat a line but never lose one.
    """

    def __init__(self, source: "TopicSource", learning: Learning, arguments: Namespace) -> None:
        check_has_path(arguments)
        if keys_of(learning.model) != list(dict.fromkeys(arguments.by or ())) or arguments.lags is not None:
            raise StreamolsError("--emit takes no --cluster, --fixed-effects, --folds or --lags")
        self._source, self._is_printed, self._taken = source, arguments.emit, list[pl.DataFrame]()
        self._rows = _path_rows(learning, arguments, scores=arguments.delay is None)
        self.columns, self.position = self._rows.columns, learning.position
        for name in {"partition", "offset", "malformed"}.intersection(self._rows.kept):
            raise StreamolsError(f"cannot keep {name!r}: the output has a column of that name")
        self._no_rows = pl.DataFrame(schema=dict.fromkeys(self._rows.kept, pl.Null) | self._rows.fields())
        self._sender = source.sender(arguments.emit_topic) if arguments.emit_topic else None

    def take(self, batch: SourceBatch) -> None:
        self._taken.append(self._rows.rows(batch.frame).with_columns(batch.frame[ROW]))

    def emit(self) -> None:
        """The lines of the source's last batch. A message that gave no row has nulls."""
        messages, flaws = self._source.messages, self._source.flaws
        keys, numbers = [message.key() for message in messages], pl.int_range(len(messages), eager=True)
        partitions = [message.partition() for message in messages]
        places = {
            "partition": partitions,
            "offset": [message.offset() for message in messages],
            "key": pl.Series([None if k is None else k.decode(errors="backslashreplace") for k in keys]),
            "malformed": numbers.is_in(list(flaws)),
            ROW: numbers,
        }
        rows = pl.concat(
            self._taken or [self._no_rows.with_columns(numbers.alias(ROW)[:0])], how="diagonal_relaxed"
        )
        lines = pl.DataFrame({name: cells for name, cells in places.items() if name not in self._rows.kept})
        lines = lines.join(rows.cast({ROW: pl.Int64}), ROW, "left", maintain_order="left")
        text, self._taken = lines.drop(ROW).write_ndjson().encode(), []
        for piece in _WHOLE_LINES.findall(text) if self._is_printed else ():
            write(piece.decode())
        if self._sender:  # with no key, a line keeps its order by its message's partition
            pairs = zip(keys, partitions, strict=True)
            self._sender.send(
                (str(p).encode() if key is None else key for key, p in pairs), text.splitlines()
            )


def _predictions(fit: Result, frame: pl.DataFrame, alpha: float) -> pl.DataFrame:
    if not fit.absorbed:
        return fit.predict_interval_many(frame, alpha)
    # The effects have no errors, and so no intervals.
    means = fit.predict_many(frame).rename("mean").to_frame()
    return means.with_columns(pl.lit(np.nan).alias(name) for name in Prediction._fields[1:])


class _PredictionPrinter:
    """Prints a row for each row, and counts those that it leaves `empty` or answers from the `pooled` fit."""

    def __init__(self, source: Source, readout: Readout, arguments: Namespace) -> None:
        self._readout, self._arguments, model, choice = readout, arguments, readout.model, readout.choice
        self._by, inputs = readout.keys, input_roles(model.spec, model.feature_names)
        if choice.formula:
            if (plan := Plan(choice.formula)).carried:
                raise StreamolsError("the model has several targets; fit one at a time to predict it")
            inputs = {name: role for name, role in inputs.items() if name in plan.predicting_columns}
        inputs |= dict.fromkeys([*self._by, *columns_in(choice.fixed_effects)], "label")
        self.kept = list(dict.fromkeys(arguments.keep))
        self.columns: dict[str, Role] = {**dict.fromkeys(self.kept, "copy"), **inputs}
        self.position, self.empty, self.pooled, self._is_first = key_kinds(model), 0, 0, True
        self._group_fit = lru_cache(10_000)(self._fit_of)
        if clashes := set(self.kept).intersection(Prediction._fields):
            raise StreamolsError(f"cannot keep {min(clashes)!r}: the output has a column of that name")
        if not self.columns:
            raise StreamolsError("the model reads no column, so name one with --keep to mark the rows")
        schema = source.schema(self.columns)
        self._numbers = [name for name in self.kept if schema[name] == NUMBERS and name not in inputs]

    def take(self, batch: SourceBatch) -> None:
        predictions = (self._by_group if self._by else self._by_one_fit)(batch.frame).fill_nan(None)
        output = pl.DataFrame([*(self._copied(batch.frame[name]) for name in self.kept), *predictions])
        write(output.write_ndjson()) if self._arguments.json else write_csv(output, self._is_first)
        self.empty, self._is_first = self.empty + predictions["mean"].null_count(), False

    def _copied(self, cells: pl.Series) -> pl.Series:
        if cells.dtype.is_nested() and not self._arguments.json:
            raise StreamolsError(f"cannot keep {cells.name!r}: CSV has no place for lists; use --json")
        cells = as_text(cells) if cells.dtype == pl.Object else cells
        if not self._arguments.json or cells.dtype != pl.String or cells.name not in self._numbers:
            return cells
        text = cells.set(cells.is_in(MISSING).fill_null(False), None)
        if not text.str.contains(_JSON_NUMBER).all():  # such as 007
            return cells
        return text.cast(pl.Float64 if text.str.contains("[.eE]").any() else pl.Int64)

    @cached_property
    def _one_fit(self) -> Result | None:
        """Of all the rows, if they have one."""
        spec = self._readout.model.spec
        if self._by and (spec.window or spec.half_life or spec.effects):
            return None
        model, choice = self._readout.model, self._readout.choice
        if (
            self._by and spec.lags
        ):  # the groups' rows have no common order, so their pooled errors are classical
            choice = choice._replace(cov=None, lags=None, time=None)
        return Readout(model, choice).fits_of(model)[0].result

    @cached_property
    def _parts(self) -> Grouped | dict[Hashable, Grouped]:
        model = cast(Grouped, self._readout.model)
        return model if self._readout.choice.by is None else dict(parts_of(model, self._by))

    def _by_one_fit(self, frame: pl.DataFrame) -> pl.DataFrame:
        assert self._one_fit is not None
        return _predictions(self._one_fit, frame, self._arguments.alpha)

    def _fit_of(self, key: Hashable) -> Result | None:
        has_rows = key in self._parts and (part := self._parts[key]).nobs
        return self._readout.fits_of(part)[0].result if has_rows else None

    def _by_group(self, frame: pl.DataFrame) -> pl.DataFrame:
        by, answers = self._by, np.full((frame.height, len(Prediction._fields)), np.nan)

        def answer(rows: list[int], fit: Result) -> None:
            try:
                answers[rows] = _predictions(fit, frame[rows], self._arguments.alpha).to_numpy()
            except DataError as error:
                raise DataError(error.problem, error.column, rows[error.row or 0]) from None

        groups, unseen, new = defaultdict(list), [], []
        for row, key in enumerate(zip(*(frame[name].to_list() for name in by), strict=True)):
            groups[key].append(row)
        for key, rows in groups.items():
            if None not in key and (fit := self._group_fit(key if len(by) > 1 else key[0])):
                answer(rows, fit)
            elif None not in key:
                unseen += rows
                new.append(key if len(by) > 1 else key[0])
        refuse_twins(new, self._parts, "^".join(by))
        if unseen and self._one_fit:
            answer(sorted(unseen), self._one_fit)
            self.pooled += int(np.isfinite(answers[unseen, 0]).sum())
        return pl.DataFrame(answers, schema=Prediction._fields, orient="row")
