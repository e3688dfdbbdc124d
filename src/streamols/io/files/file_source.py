"""Files and pipes, of any formats, as one source that can say which rows it gave. Columns are matched by name."""

import hashlib
import itertools
import os
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from ...errors import StreamolsError
from ...store.provenance import INPUTS, SAMPLE, UNFINISHED, Notes, of_inputs, sampled
from .. import source
from ..column_names import is_index, listed, require
from ..decoder import KINDS, Decoder
from ..key_cells import VALUES
from ..row_filter import compared_columns
from ..source import Columns, ColumnTypes, ReadOptions, SourceBatch, SourceError, log
from ..spellings import ROW, Cells, Form, content_in
from .finding import Patterns, find, partitions, refuse_logged_tables
from .formats import OpenFile, open_file
from .streams import Place, Stream, is_pipe, open_stream
from .table_rows import Totals
from .text_file import FilePart, Reading

BOOKMARK = "streamols.checkpoint"  # the note of a place in some files, with what shows that they are the same
_END_BYTES = 1 << 16
_MOST_FLAWS = 100  # only the first is reported, but rows of totals may come before it


def _token(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:16]


def _fingerprint(path: str) -> Notes:
    """Enough to notice a changed file without reading it all: its size, its time, and both its ends."""
    with open(path, "rb") as file:
        status, start = os.fstat(file.fileno()), file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        ends = hashlib.sha256(start + file.read(_END_BYTES)).hexdigest()[:16]
    size, modified = status.st_size, status.st_mtime_ns
    return {"name": os.path.basename(path), "size": size, "modified": modified, "ends": ends}


def is_unfinished(notes: Notes) -> bool:
    """Whether a model may lack some rows of its files. Format version 1 shows only the offset reached."""
    saved = notes.get(BOOKMARK, {})
    if UNFINISHED in notes or not saved.get("inputs"):
        return bool(notes.get(UNFINISHED))
    place = saved["position"] or {}
    return (place.get("file"), place.get("offset")) != (len(saved["inputs"]) - 1, saved["inputs"][-1]["size"])


class Files:
    """Only `bookmarked` files note their place, and go on from it.

    `every_row` is for a consumer that answers each row as it comes: none is left out, and none comes twice.
    """

    def __init__(
        self, patterns: Patterns, options: ReadOptions, bookmarked: bool = False, every_row: bool = False
    ) -> None:
        self._patterns, self._options, self._is_bookmarked = list(patterns), options, bookmarked
        self._reading = Reading((), options, every_row)
        places = find(self._patterns)
        refuse_logged_tables(place.path for place in places)
        empty = {place for place in places if not is_pipe(place.path) and not os.path.getsize(place.path)}
        if 0 < len(empty) < len(places):
            log.warning(f"left out, as empty: {listed(sorted(place.path for place in empty), 10)}")
            places = [place for place in places if place not in empty]
        folders, forms = partitions(places)
        self._inputs = [_Input(place, cells, forms) for place, cells in zip(places, folders, strict=True)]
        self.paths = list(dict.fromkeys(place.path for place in places))
        self.can_be_read_again = not any(map(is_pipe, self.paths))
        self._is_partial = self.can_be_read_again and (bool(options.skipped) or options.where is not None)
        self._sample: list[int] = []  # of the rows that were given, if they are only part of their files
        self._is_recorded = bookmarked
        self._widened: dict[str, str] = {}  # the kinds of the keys that made it start again

    def close(self) -> None:
        for each in self._inputs:
            each.close()

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        """That of the first file with rows."""
        reading = self._reading._replace(wanted=[*names, *compared_columns(self._options.where)])
        first = next((each for each in self._inputs if each.open(reading).has_rows), self._inputs[-1])
        schema = first.file.schema([name for name in names if name not in first.folders], whole)
        counts = Counter(first.file.names)
        schema |= {name: source.REPEATED for name in schema if counts[name] > 1 and not is_index(name)}
        for name in first.folders:
            cells = [each.folders[name] for each in self._inputs if name in each.folders]
            is_constant = whole and len(set(cells)) == 1
            schema[name] = "the same in every folder" if is_constant else content_in(cells, self._options)
        return schema | {name: source.TEXT for name in self._options.text if name in schema}

    @cached_property
    def _fingerprints(self) -> dict[str, Notes]:
        return {path: _fingerprint(path) for path in self.paths}

    def _identity(self, path: str) -> tuple[str, int, str]:
        return os.path.realpath(path), self._fingerprints[path]["size"], self._fingerprints[path]["ends"]

    @cached_property
    def _tokens(self) -> dict[str, list[str]]:
        """A token for the rows taken from each file, with the tokens of any readings that hold all those rows."""
        if not self.can_be_read_again:
            return {_token(uuid.uuid4()): []}
        tokens, options = {}, self._options
        for path, member in (each.place for each in self._inputs):
            file, members = self._identity(path), ([member] if member else [], list[str]())
            readings = itertools.product(members, (options.skipped, []), (options.where_id, None))
            taken, *wider = dict.fromkeys(_token(*file, s, options.sheet, w, *m) for m, s, w in readings)
            tokens[taken] = wider
        return tokens

    def record(self) -> Notes:
        """The notes by which a model remembers that it holds these rows. Rows read after the first call are sampled."""
        self._is_recorded = True
        return of_inputs(self._tokens, self._sample)

    def _bookmark(self, columns: Columns) -> Notes:
        """The files and the way that they are read. A checkpoint adds its "position" in them."""
        named, options = {role: name for name, role in columns.items()}, self._options
        settings = {field.name: getattr(options, field.name) for field in fields(options)}
        settings.update(where=options.where_id, weights=named.get("weight"), time=named.get("time"))
        settings = {name: list(v) if isinstance(v, tuple | range) else v for name, v in settings.items()}
        inputs = [self._fingerprints[path] for path in self.paths] if self.can_be_read_again else None
        members = _token([each.place.member for each in self._inputs if self.can_be_read_again])
        bookmark = {"settings": settings, "inputs": inputs}
        return bookmark if self._reading.is_from_0_2 else bookmark | {"members": members}

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        if (saved := position.get(BOOKMARK)) is None:
            return "it is a saved model, but not a checkpoint"
        self._follow(saved)
        now = self._bookmark(columns)
        if change := source.changed_setting(saved["settings"], now["settings"]):
            return change
        if (theirs := saved["inputs"]) == (ours := now["inputs"]):
            is_same = saved.get("members") == now.get("members")
            return None if is_same else "it was made from other members of a zip archive"
        if theirs is None or ours is None:
            return f"it was made from {'files' if theirs else 'a pipe'}"
        if len(theirs) != len(ours):
            return f"the number of input files has changed from {len(theirs)} to {len(ours)}"
        return f"{next(p for p, old, new in zip(self.paths, theirs, ours, strict=True) if old != new)} has changed"

    def _follow(self, saved: Notes) -> None:
        """Go on reading as the release that began a checkpoint did, so that each row counts once, and alike.

        Release 0.2 noted no members, sorted files as text, and read Stata's periods as times.
        """
        if "members" in saved or self._reading.is_from_0_2:
            return
        self._reading = self._reading._replace(is_from_0_2=True)
        if not self.can_be_read_again:
            return
        self.close()
        with source.notes_hidden():
            order = {place: i for i, place in enumerate(find(self._patterns, str))}
        if (inputs := sorted(self._inputs, key=lambda each: order[each.place])) != self._inputs:
            log.warning("the checkpoint is from release 0.2, so files are read in its order: 10 before 2")
        self._inputs, self.paths = inputs, list(dict.fromkeys(each.place.path for each in inputs))

    def batches(self, columns: Columns, position: Notes) -> source.Batches:
        start = place = self._resumed(position) if self._is_bookmarked and BOOKMARK in position else None
        kinds = {name: kind for name, kind in position.get(KINDS, {}).items() if columns.get(name) == "label"}
        can_start_again = self.can_be_read_again and not self._reading.every_row
        retypable = columns.keys() - kinds.keys() if can_start_again else ()
        decoder = Decoder(columns, self._options, kinds | self._widened, retypable)
        bookmark = self._bookmark(columns) if self._is_bookmarked else None

        def notes(place: Notes | None, is_finished: bool = False) -> Notes:
            noted: Notes = {KINDS: decoder.kinds} if "label" in columns.values() else {}
            if bookmark:
                noted |= {} if INPUTS in position else of_inputs(self._tokens, [])
                noted |= {SAMPLE: self._sample} if self._is_partial else {}
                noted[BOOKMARK] = bookmark | {"position": place}
                noted[UNFINISHED] = self.can_be_read_again and not is_finished
            return noted

        yield SourceBatch(position=partial(notes, start))
        try:
            for batch, place in self._batches(decoder, start):
                yield replace(batch, position=partial(notes, place))
        except source.StartAgain as key:
            self._widened[key.args[0]] = key.args[1]
            raise
        finally:
            self.close()
        yield SourceBatch(position=partial(notes, place, True))

    def _resumed(self, position: Notes) -> Notes | None:
        self._follow(position[BOOKMARK])
        self._sample = list(position.get(SAMPLE, ()))
        if place := position[BOOKMARK]["position"]:
            log.warning(f"resuming at {self._inputs[place['file']].place}, after row {place['row'] - 1}")
        elif not self.can_be_read_again:
            log.warning("resuming; a pipe cannot be rewound, so all that arrives is added")
        return place

    def _batches(self, decoder: Decoder, start: Notes | None) -> Iterator[tuple[SourceBatch, Notes | None]]:
        """Each with the place after it, which a pipe does not have."""
        has_pipe = not self.can_be_read_again
        sizes = [1 if has_pipe else os.path.getsize(each.place.path) for each in self._inputs]
        before, first = [0, *itertools.accumulate(sizes)], start["file"] if start else 0
        seeks_totals = not (self._options.keep_totals or self._reading.every_row)
        for index, each in enumerate(self._inputs[first:], first):
            each.open(self._reading._replace(wanted=decoder.columns))
            for batch, place in each.rows(decoder, start if index == first else None, seeks_totals, has_pipe):
                if self._is_recorded and self._is_partial:
                    whole = _token(*self._identity(each.place.path), self._options.sheet, each.place.member)
                    self._sample = sampled(self._sample, whole, np.asarray(batch.rows))
                if has_pipe:
                    decoder.finish()  # there may be no last row
                    yield replace(batch, refuse=partial(_refuse, decoder), progress=None), None
                else:
                    progress = (before[index] + (batch.progress or 0) * sizes[index]) / before[-1]
                    yield replace(batch, progress=progress), {"file": index, **place}
            each.close()
        decoder.finish()


def _refuse(decoder: Decoder, error: SourceError) -> None:
    is_key = decoder.kinds.get(str(error.column)) == VALUES
    advice = f"; to read them all as text, use `text={[error.column]!r}`" * is_key
    raise SourceError(error.problem + advice, error.column, error.row, error.origin)


def _why_no_data(part: FilePart, row: int, column: str, seeks_totals: bool) -> str | None:
    """A row of totals, a note or a markdown fence is the cause of its bad cell, and no option for cells mends it."""
    cells = part.cells.filter(pl.col(ROW) == row).drop(ROW)
    shown = repr(str(cells[column][0])[:40]) if column in cells else ""
    if shown and seeks_totals and part.marks.get(row) == "total":
        return f"{shown} is in a row that is labelled as a total"
    is_alone = cells.width > sum(cells.count().row(0)) == 1
    is_note = shown and is_alone and not any(map(str.isdigit, shown))
    return f"{shown} is alone in its row, as a note or a markdown fence is" if is_note else None


class _Input:
    """One file, pipe or member of an archive. `folders` are the cells that its path spells, but for its own columns."""

    file: OpenFile  # while it is open

    def __init__(self, place: Place, folders: dict[str, str | None], forms: dict[str, Form]) -> None:
        self.place, self.folders, self._forms = place, folders, forms
        self._stream: Stream | None = None

    def open(self, reading: Reading) -> OpenFile:
        try:
            if self._stream is None:
                self._stream = open_stream(self.place)
                self.origin, inside = self._stream.name, [n for n in reading.wanted if n not in self.folders]
                if not inside:
                    raise StreamolsError(f"{self.origin}: name a column in the file, not only in its path")
                self.file = open_file(self._stream, reading._replace(wanted=inside))
                self.folders = {n: cell for n, cell in self.folders.items() if n not in self.file.names}
            require(reading.wanted, [*self.file.names, *self.folders], self.origin)
        except StreamolsError as error:
            advice = f". To choose members, write '{self.place.path}/*.csv' or the like"
            raise StreamolsError(f"{error}{advice}") if self.place.member else error from None
        return self.file

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
            vars(self).pop("file", None)

    def rows(
        self, decoder: Decoder, place: Notes | None, seeks_totals: bool, up_to_flaw: bool
    ) -> Iterator[tuple[SourceBatch, Notes]]:
        """Typed rows, and the place after them. With `up_to_flaw`, the rows just before a flaw are given too."""
        if decoder.where and self.folders.keys() >= set(decoder.compared):  # its path may rule it out
            cells = self._cells(FilePart(pl.DataFrame({ROW: [-1]}), 0))
            if not decoder.where.holds(cells, decoder.columns)[0] and not cells.flaws:
                return
        numbers = [name for name, role in decoder.columns.items() if role == "number"]
        is_screened = seeks_totals and self.file.form == "delimited"
        totals = Totals(numbers * is_screened, self.origin, place and place.get("totals"))
        for part in self.file.parts(decoder, (place["offset"], place["row"]) if place else None):
            if part is None:
                yield from [(SourceBatch(), {})] * up_to_flaw  # a pipe is idle
                continue
            cells = self._cells(part)
            frame, flaws = totals.screen(decoder.values(cells), part.marks, cells.flaws), cells.flaws
            if not flaws or up_to_flaw:
                cells.frame = frame.filter(pl.col(ROW) < min(flaws)) if flaws else frame
                batch = SourceBatch(decoder.keys(cells), self.origin, cells.frame[ROW], progress=part.share)
                yield batch, {"offset": part.next_offset, "row": part.next_row, "totals": totals.state}
            if flaws:
                column, problem = flaws[row := min(flaws)]
                cause = column and _why_no_data(part, row, column, is_screened)
                has_numbers = any(frame.filter(pl.col(ROW) == row)[name].count() for name in numbers)
                problem = cause or problem
                if "`skip_rows" not in problem and (cause or column is None or not has_numbers):
                    problem += f". If this row is not data, leave it out with `skip_rows=[{row}]`"
                raise SourceError(problem, column, row, self.origin)

    def _cells(self, part: FilePart) -> Cells:
        """With the folders' cells, and without the rows that the user skips."""
        frame, options = part.cells, self.file.options
        if spans := [span for span in options.skipped if span.start < part.next_row]:
            frame = frame.filter(~pl.col(ROW).is_between(span.start, span.stop - 1) for span in spans)
        folders = (pl.lit(cell, pl.String).alias(name) for name, cell in self.folders.items())
        frame = frame.with_columns(folders) if self.folders else frame
        flaws = {row: flaw for row, flaw in part.flaws.items() if not options.skips(row)}
        forms = {name: self._forms[name] for name in self.folders}
        return Cells(frame, self.file.form, options, flaws, _MOST_FLAWS, forms, part.labels)
