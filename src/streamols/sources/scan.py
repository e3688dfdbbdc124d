"""The one loop over any source, and what it asks of whatever takes the rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Protocol, Self

from ..errors import DataError
from ..provenance import Notes
from .source import Columns, ColumnTypes, Source, SourceBatch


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


class Engine(ABC):
    """A source whose rows stay on its workers."""

    can_be_read_again: bool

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
