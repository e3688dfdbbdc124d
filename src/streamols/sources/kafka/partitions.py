"""Batches of messages from the assigned partitions, each with the offsets that it covers."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from confluent_kafka import KafkaError, Message, TopicPartition

from ...inputs.values import Data
from ...provenance import Log, Span
from ..source import log
from .client import PASSING, Client
from .subscription import BrokerError

BATCH_MESSAGES, POLL_SECONDS = 20_000, 0.1
_BATCH_BYTES = 1 << 24
_FIRST_BATCH = 100  # until the size of a message is known
_PROBE_EVERY, _PROBE_BUSY_EVERY = 5.0, 1.0


class Messages(NamedTuple):
    """`spans` and `epochs` are by partition. Spans follow on from the last batch's, and take in the log's gaps."""

    messages: list[Data]
    spans: dict[int, Span]
    epochs: dict[int, int]  # of the leader that wrote the last message


class Partitions:
    """They are assigned, with no consumer group: a state cannot hand back what it has counted."""

    def __init__(self, client: Client, offsets: Mapping[int, int], epochs: Mapping[int, int], to_end: bool):
        self._client, self._topic, self._to_end = client, client.topic, to_end
        self._saved, self._epochs = offsets, epochs
        self._next: dict[int, int] = {}
        self._ends: dict[int, int] = {}  # of the partitions that have yet to reach them
        start = str(self._topic.settings.get("auto.offset.reset")).lower()
        for partition in client.partitions:
            self._assign(partition, at_end=not offsets and start in ("latest", "largest", "end"))
        # Saved before any message, these show up a later loss to retention.
        self.starts = {partition: Span(offset, offset) for partition, offset in self._next.items()}

    def log(self, partition: int) -> Log:
        return Log(self._topic.name, partition, self._client.cluster)

    def _assign(self, partition: int, at_end: bool = False) -> None:
        low, high = self._client.bounds(partition)
        is_new, consumer = partition not in self._next, self._client.consumer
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
        place = TopicPartition(self._topic.name, partition, self._next[partition])
        with self._client.explained(f"cannot read {self.log(partition)}"):
            if not is_new:
                consumer.incremental_unassign([place])
            consumer.incremental_assign([place])
            if is_new and offset >= low and partition in self._epochs:
                # Unlike assigning, seeking asks the leader whether the log still holds what was counted.
                consumer.seek(
                    TopicPartition(place.topic, partition, offset, leader_epoch=self._epochs[partition])
                )

    def batches(self) -> Iterator[Messages | None]:
        """None comes several times a second while there are no messages."""
        size, silence, probed = _FIRST_BATCH, 0.0, time.monotonic()
        while self._ends or not self._to_end:
            began = time.monotonic()  # the caller's time is not the brokers' silence
            if self._to_end:  # asking for more than are left would wait out the poll
                size = min(size, sum(end - self._next[p] for p, end in self._ends.items()))
            batch, events = self._poll(size)
            if sample := batch.messages[::64]:
                size = min(BATCH_MESSAGES, _BATCH_BYTES // (1 + sum(map(len, sample)) // len(sample)) + 1)
            answered = bool(batch.spans)
            if began - probed > min(_PROBE_BUSY_EVERY if answered else _PROBE_EVERY, self._topic.timeout / 2):
                # Before the batch is given out, since it may be of another topic of the same name.
                answered |= self._client.refresh() and not self._to_end
                probed = time.monotonic()
            silence = 0.0 if answered else silence + time.monotonic() - began
            yield batch if batch.spans else None
            for event in events:
                self._handle(event)
            for partition in () if self._to_end else set(self._client.partitions) - self._next.keys():
                self._assign(partition)
            if silence > self._topic.timeout:
                raise self._client.unreachable()

    def _poll(self, size: int) -> tuple[Messages, list[Data]]:
        consumer = self._client.consumer
        with self._client.explained(f"cannot read the topic {self._topic.name!r}"):
            messages = consumer.consume(size, POLL_SECONDS)
            places = [
                p for p in consumer.position(consumer.assignment()) if p.offset > self._next[p.partition]
            ]
        errors: list[Data] = list(filter(Message.error, messages))
        events = []
        for event in errors:
            if (code := event.error().code()) in (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET):
                events.append(event)
            elif code in PASSING:
                self._client.trouble = event.error().str()
            elif (
                code != KafkaError.GROUP_AUTHORIZATION_FAILED
            ):  # the client looks for a group that we never join
                raise self._failure(event)  # before the offsets move past what could not be read
        if errors:
            messages = list(itertools.filterfalse(Message.error, messages))
        spans = {place.partition: Span(self._next[place.partition], place.offset) for place in places}
        self._next |= {partition: span.stop for partition, span in spans.items()}
        self._ends = {p: end for p, end in self._ends.items() if self._next[p] < end}
        epochs = {place.partition: place.leader_epoch for place in places if place.leader_epoch is not None}
        return Messages(messages, spans, epochs), events

    def _handle(self, event: Data) -> None:
        partition = event.partition()
        if event.error().code() == KafkaError._PARTITION_EOF:
            self._ends.pop(partition, None)  # an open transaction holds this short of the last offset
            return
        self._client.refresh()
        if self._client.bounds(partition)[0] <= self._next[partition] or "truncation" in event.error().str():
            raise self._failure(event, ", whose log has been cut short or rewritten since it was counted")
        self._assign(partition)

    def _failure(self, event: Data, reason: str = "") -> BrokerError:
        return self._client.error(f"cannot read the topic {self._topic.name!r}{reason}", event.error().str())
