"""The checks that need a file's rows in order: skipped rows, the first flaw, and a final row of totals."""

from collections.abc import Iterator
from dataclasses import replace

from .batch import Position, SourceError, log
from .open_file import ColumnTypes, FilePart, OpenFile
from .streams import Stream
from .totals import Sums


def screened(
    file: OpenFile, columns: ColumnTypes, resume: Position | None, stream: Stream
) -> Iterator[tuple[FilePart | None, Sums]]:
    """A file's parts, with the sums so far, up to its first flaw and without a final row of totals.

    A row that looks like totals is held until the next row or the end shows what it is.
    """
    options = file.options
    numeric = [name for name, (role, dtype) in columns.items() if role == "number" and dtype.is_numeric()]
    sums = Sums([] if options.keep_totals else numeric, resume and resume["sums"])
    held: tuple[FilePart, int] | None = None
    for part in file.parts(columns, (resume["offset"], resume["row"]) if resume else None):
        part = part and part.without(options.skip_rows)
        if part is None or not part.rows:
            yield None, sums
            continue
        if held:
            yield from ((good, sums) for good in _up_to_flaw(held[0], stream))
        held, sums = None, sums.plus(part.frame)
        last = sums.last_with_numbers(part.frame)
        if last is None or not sums.end_in_totals(part.frame, last, part.rows[last] in part.called_total):
            yield from ((good, sums) for good in _up_to_flaw(part, stream))
        elif stream.is_pipe:
            yield from ((good, sums) for good in _up_to_flaw(part.without(part.rows[last:]), stream))
            held = replace(part, frame=part.frame[last:], rows=part.rows[last:]), part.rows[last]
        else:
            held = part, part.rows[last]
    if held:
        part, row = held
        log.warning(
            f"{stream.name}: row {row} holds the column totals and is not fitted; `keep_totals=True` fits it"
        )
        yield from ((good, sums) for good in _up_to_flaw(part.without([row]), stream))


def _up_to_flaw(part: FilePart, stream: Stream) -> Iterator[FilePart]:
    if not part.flaws:
        yield part
        return
    row = min(part.flaws)
    if stream.is_pipe:  # the good rows cannot be read again
        yield part.without(part.rows[part.rows.index(row) :])
    column, problem = part.flaws[row]
    if column is None or all(value is None for value in part.frame.row(part.rows.index(row))):
        problem += f". If this row is not data, leave it out with `skip_rows=[{row}]`"
    raise SourceError(problem, column, row, stream.name)
