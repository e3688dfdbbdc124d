"""The brokers' side: the connection, errors with no secret in them, and batches of messages with their offsets."""

import itertools
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import confluent_kafka
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient

from ...data.values import Data
from ...errors import StreamolsError
from ...store.provenance import Log, Notes, Span, recorded
from ..column_names import listed
from ..source import log
from . import BrokerError, Subscription

DEFAULTS = {
    "group.id": "streamols",  # the client wants one, but no group is joined
    "isolation.level": "read_committed",
    "fetch.queue.backoff.ms": 10,  # by default, a full queue stops the fetching for a whole second
}
_FIXED = {
    "enable.auto.commit": False,
    "auto.offset.reset": "error",
    "enable.partition.eof": True,
    "allow.auto.create.topics": False,
}
# These pass while a topic is being made or a broker restarts.
_TRANSIENT = {
    *(KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION),
    *(KafkaError.LEADER_NOT_AVAILABLE, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.OFFSET_NOT_AVAILABLE),
    *(KafkaError.UNKNOWN_TOPIC_ID, KafkaError._TRANSPORT, KafkaError._TIMED_OUT),
    KafkaError._ALL_BROKERS_DOWN,
}
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|key$|jaas|oauthbearer\.config|extensions")
_HOPELESS = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION)
_OLDEST_LIBRARY = 0x020D0200  # before 2.13.2, `position` passes over a message at the end of a partition
_PROBE_SECONDS, _RETRY_SECONDS = 2.0, 0.1
BATCH_MESSAGES, POLL_SECONDS = 20_000, 0.1
_BATCH_BYTES = 1 << 24
_FIRST_BATCH = 100  # until the size of a message is known
_PROBE_EVERY, _PROBE_BUSY_EVERY = 5.0, 1.0


class Client:
    """`cluster` and `topic_id` tell the topic from others of its name. `partitions` are those that are ours."""

    def __init__(self, topic: Subscription) -> None:
        version, number = confluent_kafka.libversion()
        if number < _OLDEST_LIBRARY:
            remedy = "pip install 'confluent-kafka>=2.13.2'"
            raise BrokerError(f"librdkafka {version} can lose messages; run: {remedy}")
        self.topic, self.cluster, self.topic_id, self.partitions = topic, "", "", list[int]()
        self.trouble, self._is_hopeless, self._is_absent = "no answer", False, False
        quiet = {} if topic.settings.keys() & {"debug", "logger"} else {"log_level": 0}
        self.settings: Data = {**quiet, **topic.settings}
        with self.explained("cannot use the Kafka settings"):
            self._admin = AdminClient({name: v for name, v in self.settings.items() if name != "on_commit"})
            self.consumer = Consumer({**DEFAULTS, **self.settings, **_FIXED, "error_cb": self._on_error})

    def log(self, partition: int) -> Log:
        return Log(self.topic.name, partition, self.cluster)

    def connect(self) -> None:
        name, timeout = self.topic.name, self.topic.timeout
        deadline, may_warn = time.monotonic() + timeout, timeout > 2 * _PROBE_SECONDS
        while not self.refresh():
            self.consumer.poll(_RETRY_SECONDS)  # runs the callback; nothing is assigned, so nothing is lost
            if (self._is_hopeless and not self._is_absent) or time.monotonic() > deadline:
                raise self.unreachable()
            if self._is_absent and may_warn:
                log.warning(f"there is no topic {name!r} yet; waiting up to {timeout:g}s")
                may_warn = False
        if not self.partitions:
            raise StreamolsError(f"no partition of the topic {name!r} falls to this consumer")

    def _on_error(self, error: KafkaError) -> None:
        self._is_hopeless |= error.code() in _HOPELESS
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which does not say why
            self.trouble = error.str()
        if callable(callback := self.topic.settings.get("error_cb")):
            callback(error)

    def error(self, message: str, cause: object) -> BrokerError:
        """The cause is a `KafkaError` or any text."""
        text = cause.str() if isinstance(cause, KafkaError) else str(cause)
        secrets = (str(value) for name, value in self.settings.items() if value and _SECRET.search(name))
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "[redacted]")
        return BrokerError(f"{message}: {text}")

    def unreachable(self) -> BrokerError:
        kafka = f"Kafka at {self.topic.settings['bootstrap.servers']}"
        if self._is_absent:
            return BrokerError(f"{kafka} has no topic {self.topic.name!r}")
        return self.error(f"cannot reach {kafka}", self.trouble)

    @contextmanager
    def explained(self, message: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.error(message, error.args[0]) from None

    def endure(self, error: KafkaError) -> None:
        """Note an error that will pass, and raise any other."""
        if error.code() not in _TRANSIENT:
            raise self.error(f"cannot read the topic {self.topic.name!r}", error)
        self.trouble = error.str()

    def refresh(self) -> bool:
        """Ask for the topic's partitions, which may have grown in number. False if there is no answer yet."""
        topic, patience = self.topic, min(_PROBE_SECONDS, self.topic.timeout)
        try:
            cluster = self.consumer.list_topics(topic.name, patience)
        except KafkaException:
            return False
        found = cluster.topics[topic.name]
        self._is_absent = found.error is not None and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART
        if found.error:
            self.endure(found.error)
            return False
        if cluster.controller_id in cluster.brokers:  # the client asks no other broker for a topic's ID
            with suppress(KafkaException):
                self._admin.poll(0)
                asked = self._admin.describe_topics(TopicCollection([topic.name]), request_timeout=patience)
                self.identify(str(asked[topic.name].result().topic_id))
        wanted = list(found.partitions if topic.partitions is None else topic.partitions)
        if absent := [partition for partition in wanted if partition not in found.partitions]:
            last = len(found.partitions) - 1
            raise BrokerError(f"the topic {topic.name!r} has partitions 0 to {last}, not {listed(absent)}")
        self.cluster = self.cluster or cluster.cluster_id or ""
        self.partitions = sorted(p for p in wanted if p % topic.share[1] == topic.share[0])
        return True

    def identify(self, topic_id: str) -> None:
        if topic_id.strip("A"):  # brokers before 2.8 give zeros
            if self.topic_id not in ("", topic_id):
                cause = f"the topic {self.topic.name!r} has been deleted and made again"
                raise BrokerError(f"{cause}, so the counted offsets are not of it; start a new checkpoint")
            self.topic_id = topic_id

    def bounds(self, partition: int) -> tuple[int, int]:
        """The first offset that a partition still holds, and the offset of its next message."""
        place, deadline = TopicPartition(self.topic.name, partition), time.monotonic() + self.topic.timeout
        with self.explained(f"cannot read partition {partition} of the topic {self.topic.name!r}"):
            while True:
                try:
                    return self.consumer.get_watermark_offsets(place, self.topic.timeout)
                except KafkaException as error:
                    if error.args[0].code() not in _TRANSIENT or time.monotonic() > deadline:
                        raise
                time.sleep(_RETRY_SECONDS)
                self.refresh()


class Sender:
    """Writes to another topic of the client's cluster."""

    def __init__(self, client: Client, topic: str) -> None:
        if topic == client.topic.name:
            raise StreamolsError(f"the lines cannot go to {topic!r}, which is the topic that is read")
        self._client, self._topic, self._failures = client, topic, list[Data]()
        defaults = {"enable.idempotence": True, "message.timeout.ms": 1 + round(1000 * client.topic.timeout)}
        reports = {"delivery.report.only.error": True, "on_delivery": lambda e, _: self._failures.append(e)}
        with client.explained("cannot use the Kafka settings"):
            self._producer = confluent_kafka.Producer({**defaults, **client.settings, **reports})

    def send(self, keys: Iterable[bytes], values: Iterable[bytes]) -> None:
        """Returns once the brokers hold them all. A failure is no `BrokerError`, after which a run would save."""
        try:
            for key, value in zip(keys, values, strict=True):
                self._producer.produce(self._topic, value, key)
        except (KafkaException, BufferError) as error:
            self._failures.append(error.args[0])
        self._producer.flush()
        for failure in self._failures:
            refusal = self._client.error(f"cannot write to the topic {self._topic!r}", failure)
            raise StreamolsError(str(refusal))


class Messages(NamedTuple):
    """`spans` are by partition. They follow on from the last batch's, and take in the log's gaps.

    `noted` has the topic's ID, and for each partition an offset with the epoch of the leader that wrote up to it.
    """

    messages: list[Data]
    spans: dict[int, Span]
    noted: Notes


class Partitions:
    """They are assigned, with no consumer group: a state cannot hand back what it has counted."""

    def __init__(self, client: Client, position: Notes, noted: Notes, to_end: bool) -> None:
        """position: a model's notes. noted: that of the last batch that it counted."""
        self._client, self._topic, self._to_end = client, client.topic, to_end
        client.connect()
        counted = recorded(position, self._topic.name)
        self._saved = {k.partition: v[-1].stop for k, v in counted.items() if k.identity == client.cluster}
        if counted and not self._saved:
            raise BrokerError(
                f"the model's offsets are of the topic {self._topic.name!r} in the cluster "
                f"{min(counted).identity!r}, but this is the cluster {client.cluster!r}"
            )
        client.identify(noted.get("id", ""))
        self._epochs = {p: [p, at, n] for p, at, n in noted.get("epochs", ()) if self._saved.get(p) == at}
        self._next: dict[int, int] = {}
        self._ends: dict[int, int] = {}  # of the partitions that have yet to reach them
        start = str(self._topic.settings.get("auto.offset.reset")).lower()
        for partition in client.partitions:
            self._assign(partition, at_end=not counted and start in ("latest", "largest", "end"))

    def _batch(self, messages: list[Data], spans: dict[int, Span]) -> Messages:
        return Messages(messages, spans, {"id": self._client.topic_id, "epochs": list(self._epochs.values())})

    def _assign(self, partition: int, at_end: bool = False) -> None:
        (low, high), name = self._client.bounds(partition), self._client.log(partition)
        is_new, consumer = partition not in self._next, self._client.consumer
        offset = self._next.get(partition, self._saved.get(partition, high if at_end else low))
        if offset > high:
            problem = f"{name} ends at offset {high}, but the model has counted up to {offset}"
            raise BrokerError(f"{problem}; the topic has been made anew or cut short")
        if offset < low:
            loss = f"offsets {offset} to {low - 1} of {name} were deleted unread"
            if not self._topic.skip_lost:
                raise BrokerError(f"{loss}; to go on without them, use `skip_lost=True`")
            log.warning(f"{loss}, and are not in the fit")
        self._next[partition] = max(offset, low)
        if self._next[partition] < high:
            self._ends.setdefault(partition, high)
        place = TopicPartition(self._topic.name, partition, self._next[partition])
        with self._client.explained(f"cannot read {name}"):
            if not is_new:
                consumer.incremental_unassign([place])
            consumer.incremental_assign([place])
            if is_new and offset >= low and partition in self._epochs:
                # Unlike assigning, seeking asks the leader whether the log still holds what was counted.
                epoch = self._epochs[partition][2]
                consumer.seek(TopicPartition(place.topic, partition, offset, leader_epoch=epoch))

    def batches(self) -> Iterator[Messages | None]:
        """None comes several times a second while there are no messages.

        The first has only empty spans. Saved before any message, these show up a later loss to retention.
        """
        yield self._batch([], {partition: Span(offset, offset) for partition, offset in self._next.items()})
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
            places = consumer.position(consumer.assignment())
        places, events = [place for place in places if place.offset > self._next[place.partition]], []
        errors: list[Data] = list(filter(Message.error, messages))
        for event in errors:
            if (code := event.error().code()) in (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET):
                events.append(event)
            elif code != KafkaError.GROUP_AUTHORIZATION_FAILED:  # of a group that we never join
                self._client.endure(event.error())  # before the offsets move past what could not be read
        if errors:
            messages = list(itertools.filterfalse(Message.error, messages))
        spans = {place.partition: Span(self._next[place.partition], place.offset) for place in places}
        self._next |= {partition: span.stop for partition, span in spans.items()}
        self._ends = {p: end for p, end in self._ends.items() if self._next[p] < end}
        led = (place for place in places if place.leader_epoch is not None)
        self._epochs |= {each.partition: [each.partition, each.offset, each.leader_epoch] for each in led}
        return self._batch(messages, spans), events

    def _handle(self, event: Data) -> None:
        partition = event.partition()
        if event.error().code() == KafkaError._PARTITION_EOF:
            self._ends.pop(partition, None)  # an open transaction holds this short of the last offset
            return
        self._client.refresh()
        if self._client.bounds(partition)[0] <= self._next[partition] or "truncation" in event.error().str():
            problem = "whose log has been cut short or rewritten since it was counted"
            raise self._client.error(f"cannot read the topic {self._topic.name!r}, {problem}", event.error())
        self._assign(partition)
