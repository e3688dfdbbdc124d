"""Messages as rows. How a message is read never depends on which others came in its batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from .. import cells
from ..batch import Role
from ..json_lines import as_text_frame, json_objects, line_breaks, read_quickly
from ..open_file import PER_SECOND
from ..options import ReadOptions

_WHOLE = r"^-?(0|[1-9]\d{0,17})(\.0)?$"

Problems = dict[int, str]  # by the message's place in its batch
Parsed = tuple[pl.DataFrame, pl.DataFrame]  # the fields, and which keys are whole numbers


@dataclass(frozen=True)
class Rows:
    """A frame, and the place in the batch of each of its rows."""

    frame: pl.DataFrame
    places: np.ndarray

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        frame = self.frame[chosen] if isinstance(chosen, slice) else self.frame.filter(chosen)
        return Rows(frame, self.places[chosen])


def objects_in(values: Sequence[bytes]) -> tuple[dict[int, dict[str, Any]], Problems]:
    objects, others = json_objects(enumerate(values))
    return objects, {
        place: f"{values[place][:40]!r} is not a JSON object" if values[place] else "it is empty"
        for place in others
    }


class Decoder:
    def __init__(self, columns: Mapping[str, Role], options: ReadOptions) -> None:
        self._columns, self._options = columns, replace(options, decimal=".")
        self._labels = [name for name, role in columns.items() if role == "label"]
        self._numbers = [name for name, role in columns.items() if role == "number"]

    def decode(self, values: list[bytes]) -> tuple[list[Rows], Problems]:
        """The rows of the good messages, in order, and what is wrong with each of the others."""
        places, problems = np.arange(len(values)), Problems()
        if (parsed := self._quickly(values)) is None:
            objects, problems = objects_in(values)
            places = np.array(list(objects), np.int64)
            lines = [values[place].replace(b"\n", b" ") for place in objects]
            parsed = self._quickly(lines) or self._surely(list(objects.values()))
        frame, are_whole = parsed
        rows = Rows(pl.DataFrame([self._typed(column, places, problems) for column in frame]), places)
        runs = _with_integer_keys(rows, are_whole) if are_whole.height else [rows]
        return [run[~np.isin(run.places, list(problems))] if problems else run for run in runs], problems

    def _quickly(self, values: list[bytes]) -> Parsed | None:
        """polars' reading of the messages, if each is one line that it takes for an object."""
        if line_breaks(block := b"\n".join(values)) >= len(values):  # many producers end with a line break
            block = b"\n".join(map(bytes.rstrip, values))
            if line_breaks(block) >= len(values):
                return None
        frame = read_quickly(block, self._columns, self._numbers, self._options) if block else None
        if frame is None or frame.height != len(values):
            return None
        # As text, 7 and "7" look the same; only the first can be read as a number.
        doubtful = {name: cells.NUMBER for name in self._labels if frame[name].str.contains(_WHOLE).any()}
        numbers = pl.read_ndjson(block, schema=doubtful, ignore_errors=True) if doubtful else ()
        return frame, _are_whole(frame, [column.is_not_null() for column in numbers])

    def _surely(self, objects: list[dict[str, Any]]) -> Parsed:
        """From Python's reading, which also takes NaN and Infinity."""
        frame = as_text_frame(objects, {name: name for name in self._columns})
        are_numbers = [
            pl.Series(name, [not isinstance(fields.get(name), str) for fields in objects], cells.TRUTH)
            for name in self._labels
        ]
        return frame, _are_whole(frame, are_numbers)

    def _typed(self, column: pl.Series, places: np.ndarray, problems: Problems) -> pl.Series:
        """Numbers and times as floats, and labels as text, noting the cells that fail."""
        role, options = self._columns[column.name], self._options
        if column.dtype != cells.TEXT:
            return column
        if role == "label":
            return cells.labels(column, options)
        text = cells.present(column, options)
        is_spelt_out = role == "time" and "%" in (options.time_format or "")
        values = (
            text.clear(len(text)).cast(cells.NUMBER)
            if is_spelt_out
            else cells.convert(text, cells.NUMBER, options)
        )
        if role == "time":
            values /= PER_SECOND.get(options.time_format or "", 1.0)
        for kind in (cells.LOCAL_TIME, cells.UTC_TIME) if role == "time" else (cells.TRUTH,):
            if values.null_count() > text.null_count():
                others = cells.convert(text, kind, options).to_physical()
                values = values.fill_null(others / 1e6 if role == "time" else others.cast(cells.NUMBER))
        for row in (values.is_null() & text.is_not_null()).arg_true():
            what = "a time in the expected format" if role == "time" else "a number"
            problems.setdefault(int(places[row]), f"field {column.name!r}: {text[row][:40]!r} is not {what}")
        return values


def _are_whole(frame: pl.DataFrame, are_numbers: list[pl.Series]) -> pl.DataFrame:
    """Which keys are whole numbers. A missing key goes with the one before it."""
    marks = []
    for is_number in are_numbers:
        keys = frame[is_number.name]
        is_whole = (is_number & keys.str.contains(_WHOLE)).set(keys.is_null(), None)
        marks.append(is_whole.fill_null(strategy="forward").fill_null(False))
    return pl.DataFrame(marks)


def _with_integer_keys(rows: Rows, are_whole: pl.DataFrame) -> Iterator[Rows]:
    """A column has one type, so rows whose keys are of mixed types are cut into runs."""
    start = 0
    for length, kinds in are_whole.to_struct().rle().struct.unnest().iter_rows():
        run = rows[start : (start := start + length)]
        keys = (run.frame[name] for name, is_whole in kinds.items() if is_whole)
        integers = [cells.convert(column, cells.INTEGER, ReadOptions()) for column in keys]
        yield replace(run, frame=run.frame.with_columns(integers))
