"""The checks that need a file's rows in order: skipped rows, the first flaw, and a final row of totals."""

from collections.abc import Iterator
from dataclasses import replace

from .batch import Position, SourceError, log
from .streams import Stream
from .table import Columns, Piece, Table
from .totals import Sums


def screened(
    table: Table, columns: Columns, resume: Position | None, stream: Stream
) -> Iterator[tuple[Piece | None, Sums]]:
    """A file's pieces, with the sums so far, up to its first flaw and without a final row of totals.

    A row that looks like totals is held until the next row or the end shows what it is.
    """
    options = table.options
    numeric = [name for name, (role, dtype) in columns.items() if role == "number" and dtype.is_numeric()]
    sums = Sums([] if options.keep_totals else numeric, resume and resume["sums"])
    held: tuple[Piece, int] | None = None
    for piece in table.pieces(columns, (resume["offset"], resume["row"]) if resume else None):
        piece = piece and piece.without(options.skip_rows)
        if piece is None or not piece.rows:
            yield None, sums
            continue
        if held:
            yield from ((part, sums) for part in _up_to_flaw(held[0], stream))
        held, sums = None, sums.plus(piece.frame)
        last = sums.last_with_numbers(piece.frame)
        if last is None or not sums.end_in_totals(piece.frame, last, piece.rows[last] in piece.called_total):
            yield from ((part, sums) for part in _up_to_flaw(piece, stream))
        elif stream.is_pipe:
            yield from ((part, sums) for part in _up_to_flaw(piece.without(piece.rows[last:]), stream))
            held = replace(piece, frame=piece.frame[last:], rows=piece.rows[last:]), piece.rows[last]
        else:
            held = piece, piece.rows[last]
    if held:
        piece, row = held
        log.warning(
            f"{stream.name}: row {row} holds the column totals and is not fitted; `keep_totals=True` fits it"
        )
        yield from ((part, sums) for part in _up_to_flaw(piece.without([row]), stream))


def _up_to_flaw(piece: Piece, stream: Stream) -> Iterator[Piece]:
    if not piece.flaws:
        yield piece
        return
    row = min(piece.flaws)
    if stream.is_pipe:  # the good rows cannot be read again
        yield piece.without(piece.rows[piece.rows.index(row) :])
    column, problem = piece.flaws[row]
    if column is None or all(value is None for value in piece.frame.row(piece.rows.index(row))):
        problem += f". If this row is not data, leave it out with `skip_rows=[{row}]`"
    raise SourceError(problem, column, row, stream.name)
