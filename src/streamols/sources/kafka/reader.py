"""Batches of messages, each with the offsets that it covers."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaError, Message, TopicPartition

from ...provenance import Coverage, Log, Span
from ..batch import log
from . import BrokerError
from .client import Client

BATCH_MESSAGES, POLL_SECONDS = 20_000, 0.1
_BATCH_BYTES = 1 << 24
_FIRST_BATCH = 100  # until the size of a message is known
_PROBE_EVERY = 5.0


@dataclass(frozen=True)
class Messages:
    """`spans` are by partition. They follow on from the last batch's, and take in the log's gaps."""

    messages: list[Any]
    values: list[bytes]
    spans: dict[int, Span]


class Reader:
    """Partitions are assigned, with no consumer group: a state cannot hand back what it has counted."""

    def __init__(self, client: Client, counted: Coverage, to_end: bool) -> None:
        self._client, self._topic, self._to_end = client, client.topic, to_end
        ours = {log: spans for log, spans in counted.items() if log.topic == self._topic.name}
        self._saved = {
            log.partition: spans[-1].stop for log, spans in ours.items() if log == self.log(log.partition)
        }
        if ours and not self._saved:
            raise BrokerError(
                f"the model's offsets are of the topic {self._topic.name!r} in the cluster "
                f"{min(ours).identity!r}, but this is the cluster {client.identity!r}"
            )
        self._next: dict[int, int] = {}
        self._ends: dict[int, int] = {}  # of the partitions that have yet to reach them
        start = str(self._topic.settings.get("auto.offset.reset")).lower()
        self._assign(client.partitions, at_end=not self._saved and start in ("latest", "largest", "end"))

    def log(self, partition: int) -> Log:
        return Log(self._topic.name, partition, self._client.identity)

    def starts(self) -> dict[int, Span]:
        """Where each partition stands. Saved before any message, this shows up a later loss to retention."""
        return {partition: Span(offset, offset) for partition, offset in self._next.items()}

    def _assign(self, partitions: list[int], at_end: bool = False) -> None:
        for partition in partitions:
            low, high = self._client.bounds(partition)
            offset = self._next.get(partition, self._saved.get(partition, high if at_end else low))
            if offset > high:
                raise BrokerError(
                    f"{self.log(partition)} ends at offset {high}, but the model has counted up to {offset}; "
                    "the topic has been made anew or cut short"
                )
            if offset < low:
                loss = f"offsets {offset} to {low - 1} of {self.log(partition)} were deleted unread"
                if not self._topic.skip_lost:
                    raise BrokerError(f"{loss}; to go on without them, use `skip_lost=True`")
                log.warning(f"{loss}, and are not in the fit")
            self._next[partition] = max(offset, low)
            if self._next[partition] < high:
                self._ends.setdefault(partition, high)
        self._client.consumer.assign(
            [TopicPartition(self._topic.name, *place) for place in self._next.items()]
        )

    def batches(self) -> Iterator[Messages | None]:
        """None comes several times a second while there are no messages."""
        size, silence, probed = _FIRST_BATCH, 0.0, time.monotonic()
        while self._ends or not self._to_end:
            began = time.monotonic()
            if self._to_end:  # asking for more than are left would wait out the poll
                size = min(size, sum(end - self._next[partition] for partition, end in self._ends.items()))
            batch, events = self._poll(size)
            if batch.values:
                typical = sum(map(len, sample := batch.values[::64])) // len(sample)
                size = min(BATCH_MESSAGES, _BATCH_BYTES // (1 + typical) + 1)
            spent = time.monotonic() - began  # the caller's time is not the brokers' silence
            yield batch if batch.spans else None
            began = time.monotonic()
            for event in events:
                self._handle(event)
            answered = bool(batch.spans)
            if not self._to_end and began - probed > min(_PROBE_EVERY, self._topic.timeout / 2):
                answered |= self._probe()
                probed = time.monotonic()
            silence = 0.0 if answered else silence + spent + time.monotonic() - began
            if silence > self._topic.timeout:
                raise self._client.unreachable()

    def _poll(self, size: int) -> tuple[Messages, list[Any]]:
        consumer = self._client.consumer
        with self._client.explained(f"cannot read the topic {self._topic.name!r}"):
            messages = consumer.consume(size, POLL_SECONDS)
            places = consumer.position(consumer.assignment())
        events: list[Any] = list(filter(Message.error, messages))
        for event in events:
            if event.error().code() not in (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET):
                raise self._failure(event)  # before the offsets move past what could not be read
        if events:
            messages = list(itertools.filterfalse(Message.error, messages))
        values: list[Any] = list(map(Message.value, messages))
        if not all(values):
            values = [value or b"" for value in values]
        spans = {
            place.partition: Span(self._next[place.partition], place.offset)
            for place in places
            if place.offset > self._next[place.partition]
        }
        self._next |= {partition: span.stop for partition, span in spans.items()}
        self._ends = {partition: end for partition, end in self._ends.items() if self._next[partition] < end}
        return Messages(messages, values, spans), events

    def _handle(self, event: Any) -> None:
        partition = event.partition()
        if event.error().code() == KafkaError._PARTITION_EOF:
            self._ends.pop(partition, None)  # an open transaction holds this short of the last offset
            return
        offset = self._next[partition]
        self._assign([partition])
        if self._next[partition] == offset:  # not retention, then, but a log that was rewritten
            raise self._failure(event)

    def _failure(self, event: Any) -> BrokerError:
        return self._client.error(f"cannot read the topic {self._topic.name!r}", event.error().str())

    def _probe(self) -> bool:
        answered = self._client.refresh()
        if added := [partition for partition in self._client.partitions if partition not in self._next]:
            self._assign(added)
        return answered
