"""What prints a row for each row: `streamols path`, `streamols kafka --emit` and `streamols predict`."""

import re
from argparse import Namespace
from collections.abc import Hashable
from functools import cached_property, lru_cache
from itertools import compress
from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl

from ..core.groups import rows_by_code
from ..data.formulas.formula import Plan
from ..data.keys import factorize_keys, refuse_twins
from ..data.tables import Table
from ..errors import DataError, StreamolsError
from ..fitting.learning import Learning, columns_in, key_kinds, keys_by_column, keys_of
from ..fitting.path_rows import PathRows
from ..fitting.readout import Choice, Readout
from ..inference.prediction import Prediction
from ..inference.result import Result
from ..io.column_names import input_roles
from ..io.key_cells import as_text
from ..io.source import MISSING, NUMBERS, Consumer, Role, Source, SourceBatch, log, scan
from ..io.spellings import ROW, numbered
from ..models.grouped import Grouped, parts_of
from ..models.invalid import skipping, spread
from .report import write, write_csv
from .stderr import Progress

if TYPE_CHECKING:
    from ..io.kafka.topic_source import TopicSource

# Whole lines, up to the size that a pipe takes all at once, so that a kill does not leave half a line.
_WHOLE_LINES = re.compile(rb".{1,4095}\n|.*?\n", re.DOTALL)
_PATH_OPTIONS = ("bse", "residuals", "delay", "scores", "statistics")
_JSON_NUMBER = r"^-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?$"


def print_path(source: Source, learning: Learning, arguments: Namespace) -> None:
    _scan(source, _PathPrinter(_path_rows(learning, arguments)))


def _scan(source: Source, printer: Consumer) -> int:
    """Returns the number of rows."""
    progress = Progress()
    for batch in scan(source, printer):
        progress.add(len(batch.rows), batch.progress)
    return progress.rows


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
            advice = "give each level a term of its own, as in I(1 * (g == 7))"
            raise StreamolsError(f"{batch.origin}: the table has begun without a column for {late}; {advice}")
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
        self._no_rows = numbered(pl.DataFrame(schema=dict.fromkeys(self._rows.kept) | self._rows.fields()))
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
        rows = pl.concat(self._taken or [self._no_rows], how="diagonal_relaxed")
        lines = pl.DataFrame({name: cells for name, cells in places.items() if name not in self._rows.kept})
        lines = lines.join(rows, ROW, "left", maintain_order="left")
        text, self._taken = lines.drop(ROW).write_ndjson().encode(), []
        for piece in _WHOLE_LINES.findall(text) if self._is_printed else ():
            write(piece.decode())
        if self._sender:  # with no key, a line keeps its order by its message's partition
            pairs = zip(keys, partitions, strict=True)
            self._sender.send((str(p).encode() if k is None else k for k, p in pairs), text.splitlines())


def _predictions(fit: Result, frame: pl.DataFrame, alpha: float) -> np.ndarray:
    if not fit.absorbed:
        return fit.predict_interval_many(frame, alpha).to_numpy()
    answers = np.full((frame.height, len(Prediction._fields)), np.nan)  # effects give no intervals
    answers[:, 0] = fit.predict_many(frame).to_numpy()
    return answers


class _PredictionPrinter:
    """Prints a row for each row, and counts those that it leaves `empty` or answers from the `pooled` fit."""

    _newly_pooled = 0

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
        self._fit_of = lru_cache(10_000)(lambda key: readout.fits_of(self._parts[key])[0].result)
        if clashes := set(self.kept).intersection(Prediction._fields):
            raise StreamolsError(f"cannot keep {min(clashes)!r}: the output has a column of that name")
        if not self.columns:
            raise StreamolsError("the model reads no column, so name one with --keep to mark the rows")
        schema = source.schema(self.columns)
        self._numbers = [name for name in self.kept if schema[name] == NUMBERS and name not in inputs]

    def _answers(self, table: Table) -> np.ndarray:
        frame, alpha = table.data, self._arguments.alpha
        return self._by_group(frame, alpha) if self._by else _predictions(self._one_fit, frame, alpha)

    def take(self, batch: SourceBatch) -> None:
        frame, spec = batch.frame, self._readout.model.spec
        answers = spread(*skipping(spec, self._answers, self._answers, Table(frame)))
        predictions = pl.DataFrame(answers, schema=Prediction._fields, orient="row")
        output = pl.DataFrame([*(self._copied(frame[n]) for n in self.kept), *predictions.fill_nan(None)])
        write(output.write_ndjson()) if self._arguments.json else write_csv(output, self._is_first)
        self.empty, self._is_first = self.empty + output["mean"].null_count(), False
        self.pooled += self._newly_pooled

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
    def _one_fit(self) -> Result:
        """Of all the rows. Those of groups have no common order, so their pooled errors allow for no lags."""
        model, choice = self._readout.model, self._readout.choice
        choice = choice._replace(cov=None, lags=None, time=None) if self._by and model.spec.lags else choice
        return Readout(model, choice).fits_of(model)[0].result

    @cached_property
    def _parts(self) -> Grouped | dict[Hashable, Grouped]:
        model = cast(Grouped, self._readout.model)
        return model if self._readout.choice.by is None else dict(parts_of(model, self._by))

    @cached_property
    def _seen(self) -> set[Hashable]:
        """The keys that have rows."""
        columns = list(map(keys_by_column(model := cast(Grouped, self._readout.model)).__getitem__, self._by))
        keys = zip(*columns, strict=True) if len(columns) > 1 else columns[0]
        return set(compress(keys, model.results()["nobs"]))

    def _by_group(self, frame: pl.DataFrame, alpha: float) -> np.ndarray:
        model = cast(Grouped, self._readout.model)
        codes, keys = factorize_keys(Table(frame), self._by, drop=True)
        is_new = np.array([key is not None and key not in self._seen for key in keys])
        refuse_twins(list(compress(keys, is_new)), self._seen, "^".join(self._by))
        if self._readout.choice == Choice() and not model.spec.effects:  # the model's kernels serve every key
            answers = model.predict_interval_many(frame, alpha).to_numpy()
        else:
            answers = np.full((frame.height, len(Prediction._fields)), np.nan)
            groups = zip(keys, rows_by_code(codes, len(keys)), strict=True)
            fits = [(self._fit_of(key), rows) for key, rows in groups if key in self._seen]
            if is_new.any() and not (model.spec.forgets or model.spec.effects):
                fits.append((self._one_fit, np.flatnonzero(is_new[codes])))
            for fit, rows in fits:
                try:
                    answers[rows] = _predictions(fit, frame[rows], alpha)
                except DataError as error:
                    raise error.at(error.column, int(rows[error.row or 0])) from None
        self._newly_pooled = int(np.isfinite(answers[is_new[codes], 0]).sum())  # a batch may be tried again
        return answers
