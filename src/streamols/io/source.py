"""What every source is given and gives: read options, a schema and batches; and the one loop that scans them.

Messages write an option in backticks as a Python keyword, such as `decimal=','`. The command line shows
it as a flag.
"""

import hashlib
import logging
import pickle
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol, Self, TypeVar

import narwhals.stable.v2 as nw
import polars as pl

from ..data.values import Data
from ..errors import DataError, StreamolsError
from ..store.provenance import Notes

MISSING = ("", "NA", "NaN", "null", "?", ".", "nan", "NULL", "N/A", "n/a", "#N/A", "<NA>", "\\N")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
UNITS = ("s", "ms", "us", "ns", "days")


@dataclass(frozen=True)
class ReadOptions:
    """Ordinary files need none of these. docs/command-line.md describes each."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    names: Sequence[str] = ()
    skip_rows: Sequence[int | str] = ()
    na_values: Sequence[str | float] = ()
    text: Sequence[str] = ()
    time_format: str | None = None
    keep_totals: bool = False
    sheet: str | None = None
    where: str | pl.Expr | None = None

    def __post_init__(self) -> None:
        for option in ("names", "skip_rows", "na_values", "text"):
            if isinstance(getattr(self, option), str | int | float):
                raise StreamolsError(f"{option} takes a list, such as [{getattr(self, option)!r}]")
        if not isinstance(self.where, str | pl.Expr | None):
            raise StreamolsError(
                f"where takes SQL text, such as 'x > 0', or a polars expression, not a {type(self.where).__name__}"
            )
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise StreamolsError(f"the separator must be one plain character, not {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise StreamolsError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'", "_"):
            raise StreamolsError(
                f"the thousands mark must be one of . , ' _ or a space, not {self.thousands!r}"
            )
        if self.thousands is not None and self.thousands == self.decimal:
            raise StreamolsError("the decimal mark and the thousands mark must differ")
        if self.time_format not in (None, *UNITS) and not self.time_pattern:
            units = ", ".join(UNITS)
            raise StreamolsError(f"the time format {self.time_format!r} has no % and is none of {units}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise StreamolsError(f"{self.encoding!r} is not a text encoding that Python knows") from None
        self.skips(0)

    @property
    def where_id(self) -> str | None:
        """The condition as text that tells it from any other. A polars expression does not print all that it holds."""
        if not isinstance(self.where, pl.Expr):
            return self.where
        return f"{self.where} ({hashlib.sha256(self.where.meta.serialize(format='json').encode()).hexdigest()[:8]})"

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def time_pattern(self) -> str | None:
        return self.time_format if "%" in (self.time_format or "") else None

    @property
    def missing_texts(self) -> list[str]:
        return [str(value).strip() for value in self.na_values]

    @property
    def missing_numbers(self) -> list[float]:
        texts = (text.replace(self.decimal_mark, ".") for text in self.missing_texts)
        return [float(text) for text in texts if PLAIN_NUMBER.fullmatch(text)]

    @cached_property
    def skipped(self) -> list[range]:
        spans: list[range] = []
        for rows in self.skip_rows:
            ends = re.fullmatch(r"(\d{1,18})(-(\d{1,18})?)?", str(rows))
            if not ends or (last := int(ends[3] or (sys.maxsize - 1 if ends[2] else ends[1]))) < int(ends[1]):
                raise StreamolsError(f"rows to skip are written as 2, '5-9' or '14-', not {rows!r}")
            first = spans.pop().start if spans and spans[-1].stop == int(ends[1]) else int(ends[1])
            spans.append(range(first, last + 1))
        return spans

    def skips(self, row: int) -> bool:
        return any(row in span for span in self.skipped)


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


class Consumer(Protocol):
    @property
    def columns(self) -> Columns: ...

    @property
    def position(self) -> Notes:
        """Where a scan starts, and where it notes how far it has come."""

    def take(self, batch: SourceBatch) -> None:
        """Take all of a batch, or raise a `DataError` and take none of it."""


class Summable(Consumer, Protocol):
    """A consumer whose results add up, so that an engine can give each partition its own."""

    def blank(self) -> Self: ...

    def to_bytes(self) -> bytes: ...

    def add(self, result: bytes) -> None: ...


Part = TypeVar("Part", bound=Summable)


class Consumers(list[Part]):
    """Several consumers as one, so that they share a read. Each takes every batch, and the first keeps the position.

    After an error some have taken a batch and others not, so several are never saved, nor fed from a topic.
    """

    @property
    def columns(self) -> Columns:
        return {name: role for part in self for name, role in part.columns.items()}

    @property
    def position(self) -> Notes:
        return self[0].position

    def take(self, batch: SourceBatch) -> None:
        for part in self:
            part.take(batch)

    def blank(self) -> Self:
        return type(self)(part.blank() for part in self)

    def to_bytes(self) -> bytes:
        """Only for another task of the same job, which its engine sends by pickle too."""
        return pickle.dumps([part.to_bytes() for part in self])

    def add(self, result: bytes) -> None:
        for part, state in zip(self, pickle.loads(result), strict=True):
            part.add(state)


class Engine(ABC):
    """A source whose rows stay on its workers."""

    can_be_read_again = keeps_order = True
    options = ReadOptions()

    @abstractmethod
    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes: ...

    @abstractmethod
    def total(self, blank: Summable) -> bytes:
        """Run the job: the result of a consumer like `blank` that has taken every row."""

    def close(self) -> None:
        return  # the cluster is the caller's


def scan(source: Source, consumer: Consumer) -> Generator[SourceBatch, None, None]:
    """Feed a consumer from its position on. At each yield its rows and its position agree, and can be saved."""
    with closing(source.batches(consumer.columns, dict(consumer.position))) as batches:
        for batch in batches:
            feed(consumer, batch)
            consumer.position.update(batch.position())
            yield batch


def scan_all(source: Source | Engine, consumer: Summable) -> None:
    if isinstance(source, Engine):
        consumer.add(source.total(consumer.blank()))
    else:
        for _ in scan(source, consumer):
            pass


def feed(consumer: Consumer, whole: SourceBatch) -> None:
    pending = [whole]
    while pending:
        if not (length := len((batch := pending.pop()).rows)):  # an empty frame's columns may be of any type
            continue
        try:
            consumer.take(batch)
        except DataError as error:
            if batch.refuse is None:
                raise batch.locate(error) from None
            if length == 1:
                batch.refuse(batch.locate(DataError(error.problem, error.column, 0)))
                continue
            # Halving the rest keeps a batch with many bad rows from being checked once for each.
            bad = length // 2 if error.row is None else error.row
            middle = (bad + length) // 2 + 1
            for cut in slice(middle, length), slice(bad + 1, middle), slice(bad, bad + 1), slice(bad):
                pending.append(replace(batch, frame=batch.frame[cut], rows=batch.rows[cut]))


# What an engine's workers do. No task changes its inputs, so any of them may be run again.


def partition_bytes(blank: Summable, batches: Iterable[SourceBatch]) -> bytes:
    consumer = blank.blank()
    for batch in batches:
        feed(consumer, batch)
    return consumer.to_bytes()


def sum_of(blank: Summable, results: Iterable[bytes]) -> bytes:
    total = blank.blank()
    for result in results:
        total.add(result)
    return total.to_bytes()
