"""What every source gives: a description of its columns, then batches that know where they came from."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ..errors import DataError

# Notes for the user. Python prints warnings to standard error unless logging is set up otherwise.
log = logging.getLogger("streamols")

Role = Literal["number", "label", "time"]
Position = dict[str, Any]


class SourceError(DataError):
    """A value that cannot be learned, named by its place in a file or a stream."""

    def __init__(self, problem: str, column: Any, row: int | None, origin: str) -> None:
        super().__init__(problem, column, row)
        self.origin = origin
        self.args = (problem, column, row, origin)

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        row = "" if self.row is None else f", row {self.row}"
        return f"{self.origin}{row}{column}: {self.problem}"


@dataclass(frozen=True)
class SourceBatch:
    """Some rows, the number that each has in `origin`, and the JSON-able place to resume from after them."""

    frame: Any
    origin: str
    rows: Sequence[int]
    position: Position | None = None
    progress: float | None = None

    def locate(self, error: DataError) -> SourceError:
        row = None if error.row is None else int(self.rows[error.row])
        return SourceError(error.problem, error.column, row, self.origin)


class RowSource(Protocol):
    def describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        """Every column, with None if it holds numbers and else what it holds. `names` must be among them."""

    def agree_on_keys(self, columns: Mapping[str, Role], notes: dict[str, Any]) -> None:
        """Give the keys the types that they had in the model whose notes these are, and note them there."""

    def batches(self, columns: Mapping[str, Role]) -> Iterator[SourceBatch | None]:
        """Batches of these columns. A source that has to wait gives None several times a second."""

    def close(self) -> None: ...
