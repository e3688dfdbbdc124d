"""Files and pipes, of any formats, as one source. Their columns are matched by name."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from ...provenance import Notes, of_inputs
from ..column_names import listed
from ..decoder import KINDS, ROW, Decoder
from ..key_cells import VALUES
from ..read_options import ReadOptions
from ..row_filter import compared_columns
from ..source import TEXT, Batches, Columns, ColumnTypes, SourceBatch, SourceError, StartAgain, log
from ..spellings import content_in
from .bookmark import NOTE, Bookmark
from .finding import expand, members, partitions, refuse_logged_tables
from .one_input import Input
from .streams import is_pipe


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
        self.paths, self._options, self._every_row = expand(patterns), options, every_row
        refuse_logged_tables(self.paths)
        empty = [path for path in self.paths if not is_pipe(path) and not os.path.getsize(path)]
        if 0 < len(empty) < len(self.paths):
            log.warning(f"left out, as empty: {listed(empty, 10)}")
            self.paths = list(itertools.filterfalse(set(empty).__contains__, self.paths))
        found = [(path, member) for path in self.paths for member in members(path)]
        folders = partitions((f"{path}/{member}" if member else path for path, member in found), options.text)
        self._inputs = [Input(*place, cells) for place, cells in zip(found, folders, strict=True)]
        self.can_be_read_again = not any(map(is_pipe, self.paths))
        files = self.paths if self.can_be_read_again else None
        self._bookmark = Bookmark(files, options) if bookmarked else None
        self._text_keys: dict[str, str] = {}

    def close(self) -> None:
        for each in self._inputs:
            each.close()

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        """That of the first file with rows."""
        wanted = [*names, *compared_columns(self._options.where)]
        for first in self._inputs:
            if first.open(wanted, self._options, self._every_row).has_rows:
                break
        schema = first.schema(None if whole else names)
        for name in first.folders:
            cells = [each.folders[name][0] for each in self._inputs if name in each.folders]
            is_constant = whole and len(set(cells)) == 1
            schema[name] = "the same in every folder" if is_constant else content_in(cells, self._options)
        return schema | {name: TEXT for name in self._options.text if name in schema}

    def record(self) -> Notes:
        """The notes by which a model remembers that it holds these rows."""
        return of_inputs(Bookmark(self.paths if self.can_be_read_again else None, self._options).tokens)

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

        start = place = self._resumed(position)
        yield SourceBatch(position=partial(notes, start))
        try:
            for batch, place in self._batches(decoder, start):
                yield replace(batch, position=partial(notes, place))
        except StartAgain as key:
            self._text_keys[str(key)] = TEXT
            raise
        finally:
            self.close()
        yield SourceBatch(position=partial(notes, place, True))

    def _resumed(self, position: Notes) -> Notes | None:
        if self._bookmark is None or NOTE not in position:
            return None
        place: Notes | None = position[NOTE]["position"]
        if place:
            log.warning(f"resuming at {self._inputs[place['file']].path}, after row {place['row'] - 1}")
        elif not self.can_be_read_again:
            log.warning("resuming; a pipe cannot be rewound, so all that arrives is added")
        return place

    def _batches(self, decoder: Decoder, start: Notes | None) -> Iterator[tuple[SourceBatch, Notes | None]]:
        """Each with the place after it, which a pipe does not have."""
        options, has_pipe = self._options, not self.can_be_read_again
        sizes = [1 if has_pipe else os.path.getsize(each.path) for each in self._inputs]
        before, first = [0, *itertools.accumulate(sizes)], start["file"] if start else 0
        seeks_totals = not (options.keep_totals or self._every_row)
        for index, each in enumerate(self._inputs[first:], first):
            if not each.is_ruled_out(decoder, options):
                each.open(decoder.columns, options, self._every_row)
                for rows in each.rows(decoder, start if index == first else None, seeks_totals, has_pipe):
                    batch = SourceBatch(rows.frame, each.origin, rows.frame[ROW]) if rows else SourceBatch()
                    if has_pipe:
                        yield replace(batch, refuse=partial(_refuse, decoder)), None
                    elif rows:
                        progress = (before[index] + rows.share_read * sizes[index]) / before[-1]
                        yield replace(batch, progress=progress), {"file": index, **rows.place}
            each.close()


def _refuse(decoder: Decoder, error: SourceError) -> None:
    is_key = decoder.kinds.get(str(error.column)) == VALUES
    advice = f"; to read them all as text, use `text={[error.column]!r}`" * is_key
    raise SourceError(error.problem + advice, error.column, error.row, error.origin)
