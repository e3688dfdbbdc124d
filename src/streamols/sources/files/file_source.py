"""Files and pipes, of any formats, as one source. Their columns are matched by name."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import polars as pl

from ...provenance import Notes
from ..column_names import is_index, require
from ..decoder import KINDS, ROW, Decoder, Flaws
from ..key_cells import VALUES
from ..read_options import ReadOptions
from ..row_filter import Where
from ..source import REPEATED, TEXT, Batches, Columns, Schema, SourceBatch, SourceError, StartAgain, log
from ..spellings import content_in
from .bookmark import NOTE, Bookmark
from .finding import expand, members, partitions, refuse_logged_tables
from .formats import open_file
from .open_file import FilePart, OpenFile
from .streams import Stream, is_pipe, open_stream
from .totals import Totals

_MOST_FLAWS = 100  # only the first is reported, but rows of totals may come before it


class Files:
    """Only `bookmarked` files note their place, and go on from it. `every_row` leaves out no row of cells."""

    def __init__(
        self,
        patterns: Iterable[str | os.PathLike[str]],
        options: ReadOptions,
        bookmarked: bool = False,
        every_row: bool = False,
    ) -> None:
        self.paths, self._options, self._every_row = expand(patterns), options, every_row
        refuse_logged_tables(self.paths)
        self._inputs = [(path, member) for path in self.paths for member in members(path)]
        self._partitions = partitions(
            (f"{path}/{member}" if member else path for path, member in self._inputs), options.text
        )
        self.can_be_read_again = not any(map(is_pipe, self.paths))
        self._bookmark = (
            Bookmark(self.paths if self.can_be_read_again else None, options) if bookmarked else None
        )
        self._open: dict[int, tuple[Stream, OpenFile]] = {}
        self._text_keys: dict[str, str] = {}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def schema(self, names: Collection[str], whole: bool = False) -> Schema:
        """That of the first file with rows."""
        for index in range(len(self._inputs)):
            if (file := self._file(index, names)[1]).has_rows:
                break
        schema, counts = (
            file.schema(None if whole else [n for n in names if n in file.names]),
            Counter(file.names),
        )
        for name in (name for name in self._partitions[index] if name not in file.names):
            cells = [folders[name][0] for folders in self._partitions if name in folders]
            is_constant = whole and len(set(cells)) == 1
            schema[name] = "the same in every folder" if is_constant else content_in(cells, self._options)
        return {
            name: TEXT
            if name in self._options.text
            else REPEATED
            if counts[name] > 1 and not is_index(name)
            else content
            for name, content in schema.items()
        }

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        assert self._bookmark is not None
        return self._bookmark.mismatch(columns, position)

    def batches(self, columns: Columns, position: Notes) -> Batches:
        kinds = {name: kind for name, kind in position.get(KINDS, {}).items() if columns.get(name) == "label"}
        retypable = self.can_be_read_again and not self._every_row
        decoder = Decoder(columns, self._options, kinds | self._text_keys, retypable)

        def notes(place: Notes | None, is_finished: bool = False) -> Notes:
            mark = self._bookmark.notes(columns, position, place, is_finished) if self._bookmark else {}
            return mark | ({KINDS: decoder.kinds} if "label" in columns.values() else {})

        place = position[NOTE]["position"] if self._bookmark and NOTE in position else None
        if place:
            log.warning(f"resuming at {self._inputs[place['file']][0]}, after row {place['row'] - 1}")
        elif self._bookmark and NOTE in position and not self.can_be_read_again:
            log.warning("resuming; a pipe cannot be rewound, so all that arrives is added")
        shares = Counter(path for path, _ in self._inputs)
        sizes = [os.path.getsize(p) / shares[p] if self.can_be_read_again else 0 for p, _ in self._inputs]
        before, start = [0, *itertools.accumulate(sizes)], place or {"file": 0}
        yield SourceBatch(position=partial(notes, place))
        with closing(self):
            for index in range(start["file"], len(self._inputs)):
                if _is_ruled_out(self._partitions[index], decoder, self._options):
                    continue
                stream = self._file(index, decoder.columns)[0]
                for typed in self._typed(index, decoder, place if index == start["file"] else None):
                    if typed is None:
                        yield SourceBatch()
                        continue
                    frame, reached = typed
                    batch = SourceBatch(frame, stream.name, frame[ROW])
                    if self.can_be_read_again:
                        progress = (before[index] + reached.pop("share") * sizes[index]) / before[-1]
                        place = {"file": index, **reached}
                        yield replace(batch, position=partial(notes, place), progress=progress)
                    else:
                        yield replace(batch, refuse=partial(_refuse, decoder))
                self._open.pop(index)[0].close()
        yield SourceBatch(position=partial(notes, place, True))

    def _typed(
        self, index: int, decoder: Decoder, resume: Notes | None
    ) -> Iterator[tuple[pl.DataFrame, Notes] | None]:
        """One file's rows up to its first flaw, each time with the place after them."""
        stream, file = self._open[index]
        folders = [
            cell
            for name, cell in self._partitions[index].items()
            if name in decoder.columns and name not in file.names
        ]
        options, numbers = file.options, [name for name, role in decoder.columns.items() if role == "number"]
        is_screened = file.form == "delimited" and not (options.keep_totals or self._every_row)
        totals = Totals(numbers * is_screened, stream.name, resume and resume.get("totals"))
        for part in file.parts(decoder, (resume["offset"], resume["row"]) if resume else None):
            if part is None:
                yield None
                continue
            flaws = {row: flaw for row, flaw in part.flaws.items() if not options.skips(row)}
            cells = _unskipped(part, options)
            cells = cells.hstack([cell.new_from_index(0, cells.height) for cell in folders])
            frame = decoder.values(cells, file.form, options, flaws, _MOST_FLAWS)
            frame = totals.screen(frame, part.marks, flaws)
            if not flaws or not self.can_be_read_again:
                good = frame.filter(pl.col(ROW) < min(flaws)) if flaws else frame
                try:
                    good = decoder.keys(good, file.form, options)
                except StartAgain as key:
                    self._text_keys[str(key)] = TEXT
                    raise
                place = {"offset": part.next_offset, "row": part.next_row, "totals": totals.state}
                yield good, place | {"share": part.share_read}
            if flaws:
                column, problem = flaws[row := min(flaws)]
                has_numbers = any(frame.filter(pl.col(ROW) == row)[name].count() for name in numbers)
                if "`skip_rows" not in problem and (column is None or not has_numbers):
                    problem += f". If this row is not data, leave it out with `skip_rows=[{row}]`"
                raise SourceError(problem, column, row, stream.name)

    def _file(self, index: int, wanted: Collection[str]) -> tuple[Stream, OpenFile]:
        wanted = [*wanted, *(Where(self._options.where).columns if self._options.where is not None else ())]
        folders = self._partitions[index]
        if index not in self._open:
            stream = open_stream(*self._inputs[index])
            try:
                self._open[index] = (
                    stream,
                    open_file(
                        stream,
                        [n for n in wanted if n not in folders] or wanted,
                        self._options,
                        self._every_row,
                    ),
                )
            except BaseException:
                stream.close()
                raise
        stream, file = self._open[index]
        require(wanted, [*file.names, *(name for name in folders if name not in file.names)], stream.name)
        return stream, file


def _is_ruled_out(folders: dict[str, pl.Series], decoder: Decoder, options: ReadOptions) -> bool:
    """Whether the names of a file's folders show that `where` holds for none of its rows."""
    if decoder.where is None or not set(decoder.where.columns) <= folders.keys():
        return False
    flaws: Flaws = {}
    return (
        decoder.wanted(pl.DataFrame({ROW: [0], **folders}), "typed", options, flaws, 1).is_empty()
        and not flaws
    )


def _unskipped(part: FilePart, options: ReadOptions) -> pl.DataFrame:
    spans = [span for span in options.skipped if span.start < part.next_row]
    skipped = (pl.col(ROW).is_between(span.start, span.stop, closed="left") for span in spans)
    return part.cells.filter(~pl.any_horizontal(skipped)) if spans else part.cells


def _refuse(decoder: Decoder, error: SourceError) -> None:
    is_key = decoder.kinds.get(str(error.column)) == VALUES
    advice = f"; to read them all as text, use `text={[error.column]!r}`" * is_key
    raise SourceError(error.problem + advice, error.column, error.row, error.origin)
