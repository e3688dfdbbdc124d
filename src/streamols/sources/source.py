"""What every source gives: a schema, and batches from a position that know where their rows came from."""

import logging
import threading
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import narwhals.stable.v2 as nw
import polars as pl

from ..errors import DataError
from ..inputs.values import Data
from ..provenance import Notes

# Notes for the user. Python prints warnings to standard error unless logging is set up otherwise.
log = logging.getLogger("streamols")


@contextmanager
def notes_hidden() -> Iterator[None]:
    """For reading what has been read, and noted, once already."""
    reader = threading.get_ident()
    log.addFilter(from_others := lambda record: record.thread != reader)
    try:
        yield
    finally:
        log.removeFilter(from_others)


Role = Literal["number", "weight", "time", "label", "copy"]
Columns = Mapping[str, Role]
# What each column holds: one of the words below, or any other reason for no feature.
ColumnTypes = dict[str, str]
NUMBERS, TEXT, TIMES, REPEATED = "numbers", "text", "dates or times", "named more than once"


def content_of(dtype: nw.dtypes.DType) -> str:
    if dtype.is_numeric() or dtype == nw.Boolean:
        return NUMBERS
    if dtype in (nw.Categorical, nw.Enum):
        return "categories"
    return TIMES if dtype.is_temporal() else "empty" if dtype == nw.Unknown else TEXT


class SourceError(DataError):
    """A value that cannot be learned, named by its place in a file or a stream."""

    def __init__(self, problem: str, column: Hashable, row: int | None, origin: str, unit: str = "row"):
        super().__init__(problem, column, row)
        self.origin, self.unit = origin, unit
        self.args = (problem, column, row, origin, unit)

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        row = "" if self.row is None else f", {self.unit} {self.row}"
        return f"{self.origin}{row}{column}: {self.problem}"


@dataclass(frozen=True)
class SourceBatch:
    """Some rows, each with its number in `origin`. A source that is waiting gives batches of no rows.

    `position` gives the notes from which the source would go on after these rows. Rows that will not come
    again have `refuse`: the good ones are then taken, and it hears of each bad one, in order.
    """

    frame: Data = None
    origin: str = ""
    rows: Sequence[int] | pl.Series = ()
    position: Callable[[], Notes] = dict
    refuse: Callable[[SourceError], None] | None = None
    progress: float | None = None
    unit: str = "row"

    def locate(self, error: DataError) -> SourceError:
        if isinstance(error, SourceError):
            return error
        row = None if error.row is None else self.rows[error.row]
        return SourceError(error.problem, error.column, row, self.origin, self.unit)


Batches = Generator[SourceBatch, None, None]


class Source(Protocol):
    can_be_read_again: bool

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        """What `names` hold, and with `whole` all the other columns too. An absent name is refused."""

    def batches(self, columns: Columns, position: Notes) -> Batches:
        """Batches that have these columns, from a position that an earlier batch gave, or else the start."""

    def close(self) -> None: ...


class Resumable(Source, Protocol):
    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        """Why a checkpoint's position is no place in this source as it is read now, if it is not."""


def changed_setting(before: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """How a run reads otherwise than the one that saved a position."""
    for name, ours in now.items():
        spellings = {str(theirs := before.get(name)), str(ours)}
        if len(spellings) > 1 and (name, spellings) != ("time_format", {"None", "s"}):
            return f"it was made with `{name}={theirs!r}`, not {ours!r}"
    return None


class StartAgain(Exception):
    """A source has misread the type of a key, and will read it aright from now on. It has the name and the kind."""


Outcome = TypeVar("Outcome")


def retried(attempt: Callable[[], Outcome]) -> Outcome:
    """Repeat a reading until its source no longer raises `StartAgain`. Each attempt must start afresh."""
    while True:
        with suppress(StartAgain):
            return attempt()
