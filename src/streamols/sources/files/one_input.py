"""One file, pipe or member of an archive: opened, and read as typed rows up to its first flaw."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import polars as pl

from ...errors import StreamolsError
from ...provenance import Notes
from ..column_names import is_index, require
from ..decoder import ROW, Cells, Decoder
from ..read_options import ReadOptions
from ..source import REPEATED, ColumnTypes, SourceError
from .formats import open_file
from .open_file import FilePart, OpenFile
from .streams import Stream, open_stream
from .totals import Totals

_MOST_FLAWS = 100  # only the first is reported, but rows of totals may come before it


class Rows(NamedTuple):
    frame: pl.DataFrame
    place: Notes  # to go on from
    share_read: float


class Input:
    """`folders` are the cells that the names of its folders spell. A column of the file itself comes first."""

    def __init__(self, path: str, member: str | None, folders: dict[str, pl.Series]) -> None:
        self.path, self._member, self.folders = path, member, folders
        self._stream: Stream | None = None
        self._opened: OpenFile | None = None

    @property
    def _file(self) -> OpenFile:
        assert self._opened is not None
        return self._opened

    def open(self, wanted: Collection[str], options: ReadOptions, every_row: bool) -> OpenFile:
        if self._stream is None:
            self._stream = stream = open_stream(self.path, self._member)
            if not (inside := [name for name in wanted if name not in self.folders]):
                raise StreamolsError(
                    f"{stream.name}: name a column that is in the file, not only in its path"
                )
            self.origin, self._opened = stream.name, open_file(stream, inside, options, every_row)
            self.folders = {name: cell for name, cell in self.folders.items() if name not in self._file.names}
        require(wanted, [*self._file.names, *self.folders], self.origin)
        return self._file

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream, self._opened = None, None

    def schema(self, names: Collection[str] | None) -> ColumnTypes:
        schema = self._file.schema(names and [name for name in names if name not in self.folders])
        counts = Counter(self._file.names)
        return schema | {name: REPEATED for name in schema if counts[name] > 1 and not is_index(name)}

    def is_ruled_out(self, decoder: Decoder, options: ReadOptions) -> bool:
        """Whether the names of its folders show that `where` holds for none of its rows."""
        if decoder.where is None or not set(decoder.where.columns) <= self.folders.keys():
            return False
        cells = Cells(pl.DataFrame({ROW: [0], **self.folders}), "typed", options, {}, 1)
        return decoder.wanted(cells).is_empty() and not cells.flaws

    def rows(
        self, decoder: Decoder, place: Notes | None, seeks_totals: bool, up_to_flaw: bool
    ) -> Iterator[Rows | None]:
        """With `up_to_flaw`, the rows that come just before a flaw are given too. None comes while a pipe waits."""
        file, numbers = self._file, [name for name, role in decoder.columns.items() if role == "number"]
        is_screened = seeks_totals and file.form == "delimited"
        totals = Totals(numbers * is_screened, self.origin, place and place.get("totals"))
        for part in file.parts(decoder, (place["offset"], place["row"]) if place else None):
            if part is None:
                yield None
                continue
            cells = self._cells(part, decoder)
            frame, flaws = totals.screen(decoder.values(cells), part.marks, cells.flaws), cells.flaws
            if not flaws or up_to_flaw:
                cells.frame = frame.filter(pl.col(ROW) < min(flaws)) if flaws else frame
                reached = {"offset": part.next_offset, "row": part.next_row, "totals": totals.state}
                yield Rows(decoder.keys(cells), reached, part.share_read)
            if flaws:
                column, problem = flaws[row := min(flaws)]
                has_numbers = any(frame.filter(pl.col(ROW) == row)[name].count() for name in numbers)
                if "`skip_rows" not in problem and (column is None or not has_numbers):
                    problem += f". If this row is not data, leave it out with `skip_rows=[{row}]`"
                raise SourceError(problem, column, row, self.origin)

    def _cells(self, part: FilePart, decoder: Decoder) -> Cells:
        """With the folders' cells, and without the rows that the user skips."""
        frame, options = part.cells, self._file.options
        if spans := [span for span in options.skipped if span.start < part.next_row]:
            frame = frame.filter(~pl.col(ROW).is_between(span.start, span.stop - 1) for span in spans)
        folders = [cell.new_from_index(0, frame.height) for cell in self.folders.values()]
        flaws = {row: flaw for row, flaw in part.flaws.items() if not options.skips(row)}
        return Cells(frame.hstack(folders), self._file.form, options, flaws, _MOST_FLAWS)
