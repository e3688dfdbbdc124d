"""Files and pipes, of any formats, as one source. Their columns are matched by name."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from ...errors import StreamolsError
from ...store.provenance import SAMPLE, Notes, of_inputs
from ..column_names import is_index, listed, require
from ..decoder import KINDS, Decoder
from ..key_cells import VALUES
from ..row_filter import compared_columns
from ..source import (
    REPEATED,
    TEXT,
    Batches,
    Columns,
    ColumnTypes,
    ReadOptions,
    SourceBatch,
    SourceError,
    StartAgain,
    log,
    notes_hidden,
)
from ..spellings import ROW, Cells, Form, content_in
from .bookmark import OFFSETS, Bookmark, is_from_0_2
from .finding import Place, find, partitions, refuse_logged_tables
from .formats import open_file
from .streams import Stream, is_pipe, open_stream
from .table_rows import Totals
from .text_file import FilePart, OpenFile, Reading

_MOST_FLAWS = 100  # only the first is reported, but rows of totals may come before it


class Files:
    """Only `bookmarked` files note their place, and go on from it.

    `every_row` is for a consumer that answers each row as it comes: none is left out, and none comes twice.
    """

    def __init__(
        self,
        patterns: Iterable[str | os.PathLike[str]],
        options: ReadOptions,
        bookmarked: bool = False,
        every_row: bool = False,
    ) -> None:
        self._patterns, self._options = list(patterns), options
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
        self._bookmark = self._recorder = self._new_bookmark() if bookmarked else None
        self._widened: dict[str, str] = {}  # the kinds of the keys that made it start again

    def _new_bookmark(self) -> Bookmark:
        return Bookmark([each.place for each in self._inputs if self.can_be_read_again], self._options)

    def close(self) -> None:
        for each in self._inputs:
            each.close()

    def _first(self, wanted: Collection[str]) -> "_Input":
        """The first input that has rows, opened."""
        opened = (each for each in self._inputs if each.open(self._reading._replace(wanted=wanted)).has_rows)
        return next(opened, self._inputs[-1])

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        """That of the first file with rows."""
        first = self._first([*names, *compared_columns(self._options.where)])
        schema = first.file.schema([name for name in names if name not in first.folders], whole)
        counts = Counter(first.file.names)
        schema |= {name: REPEATED for name in schema if counts[name] > 1 and not is_index(name)}
        for name in first.folders:
            cells = [each.folders[name] for each in self._inputs if name in each.folders]
            is_constant = whole and len(set(cells)) == 1
            schema[name] = "the same in every folder" if is_constant else content_in(cells, self._options)
        return schema | {name: TEXT for name in self._options.text if name in schema}

    def record(self) -> Notes:
        """The notes by which a model remembers that it holds these rows. Rows read after the first call are sampled."""
        self._recorder = self._recorder or self._new_bookmark()
        return of_inputs(self._recorder.tokens, self._recorder.sample)

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        assert self._bookmark is not None
        self._follow(position)
        return self._bookmark.mismatch(columns, position)

    def _follow(self, position: Notes) -> None:
        """Go on reading as the release that began a checkpoint did, so that each row counts once, and alike."""
        can_resume = self._bookmark and self.can_be_read_again
        if self._reading.is_from_0_2 or not (can_resume and is_from_0_2(position)):
            return
        self.close()
        with notes_hidden():
            order = {place: i for i, place in enumerate(find(self._patterns, str))}
        if (inputs := sorted(self._inputs, key=lambda each: order[each.place])) != self._inputs:
            log.warning(
                "the checkpoint is from release 0.2, so its files are read in that order: 10 before 2"
            )
        self._inputs, self._reading = inputs, self._reading._replace(is_from_0_2=True)
        self._bookmark = self._recorder = self._new_bookmark()

    def batches(self, columns: Columns, position: Notes) -> Batches:
        self._follow(position)
        kinds = {name: kind for name, kind in position.get(KINDS, {}).items() if columns.get(name) == "label"}
        can_start_again = self.can_be_read_again and not self._reading.every_row
        retypable = columns.keys() - kinds.keys() if can_start_again else ()
        decoder = Decoder(columns, self._options, kinds | self._widened, retypable)

        def notes(place: Notes | None, is_finished: bool = False) -> Notes:
            mark = self._bookmark.notes(columns, position, place, is_finished) if self._bookmark else {}
            return mark | ({KINDS: decoder.kinds} if "label" in columns.values() else {})

        start = place = self._resumed(position)
        yield SourceBatch(position=partial(notes, start))
        try:
            for batch, place in self._batches(decoder, start):
                yield replace(batch, position=partial(notes, place))
        except StartAgain as key:
            self._widened[key.args[0]] = key.args[1]
            raise
        finally:
            self.close()
        yield SourceBatch(position=partial(notes, place, True))

    def _resumed(self, position: Notes) -> Notes | None:
        if self._bookmark is None or OFFSETS not in position:
            return None
        place: Notes | None = position[OFFSETS]["position"]
        self._bookmark.sample = list(position.get(SAMPLE, ()))
        if place:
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
                if self._recorder:
                    self._recorder.add_to_sample(each.place, batch)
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
                self._stream = open_stream(*self.place, str(self.place))
                self.origin = self._stream.name
                if not (inside := [name for name in reading.wanted if name not in self.folders]):
                    raise StreamolsError(
                        f"{self.origin}: name a column that is in the file, not only in its path"
                    )
                self.file = open_file(self._stream, reading._replace(wanted=inside))
                self.folders = {
                    name: cell for name, cell in self.folders.items() if name not in self.file.names
                }
            require(reading.wanted, [*self.file.names, *self.folders], self.origin)
        except StreamolsError as error:
            if self.place.member is None:
                raise
            raise StreamolsError(
                f"{error}. To choose members, write '{self.place.path}/*.csv' or the like"
            ) from None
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
        if self._is_ruled_out(decoder):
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
                batch = SourceBatch(
                    decoder.keys(cells), self.origin, cells.frame[ROW], progress=part.share_read
                )
                yield batch, {"offset": part.next_offset, "row": part.next_row, "totals": totals.state}
            if flaws:
                column, problem = flaws[row := min(flaws)]
                cause = column and _why_no_data(part, row, column, is_screened)
                has_numbers = any(frame.filter(pl.col(ROW) == row)[name].count() for name in numbers)
                problem = cause or problem
                if "`skip_rows" not in problem and (cause or column is None or not has_numbers):
                    problem += f". If this row is not data, leave it out with `skip_rows=[{row}]`"
                raise SourceError(problem, column, row, self.origin)

    def _is_ruled_out(self, decoder: Decoder) -> bool:
        """Whether its folders' names show that `where` holds for no row. It must be open, to know its own columns."""
        if not decoder.where or not self.folders.keys() >= set(decoder.compared):
            return False
        cells = self._cells(FilePart(pl.DataFrame({ROW: [-1]}), 0))
        return not decoder.where.holds(cells, decoder.columns)[0] and not cells.flaws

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
