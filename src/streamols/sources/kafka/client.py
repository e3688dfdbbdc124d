"""The connection: its settings, what the brokers know of the topic, and errors with no secret in them."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicCollection, TopicPartition, libversion
from confluent_kafka.admin import AdminClient

from ...inputs.values import Data
from ..column_names import listed
from ..source import log
from .subscription import BrokerError, Subscription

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
PASSING = {
    *(KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION),
    *(KafkaError.LEADER_NOT_AVAILABLE, KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.OFFSET_NOT_AVAILABLE),
    *(
        KafkaError.UNKNOWN_TOPIC_ID,
        KafkaError._TRANSPORT,
        KafkaError._TIMED_OUT,
        KafkaError._ALL_BROKERS_DOWN,
    ),
}
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|key$|jaas|oauthbearer\.config|extensions")
_HOPELESS = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION)
_OLDEST_LIBRARY = 0x020D0200  # before 2.13.2, `position` passes over a message at the end of a partition
_PROBE_SECONDS, _RETRY_SECONDS = 2.0, 0.1


class Client:
    """`cluster` and `topic_id` tell the topic from others of its name. `partitions` are those that are ours."""

    def __init__(self, topic: Subscription) -> None:
        if libversion()[1] < _OLDEST_LIBRARY:
            raise BrokerError(
                f"librdkafka {libversion()[0]} can lose messages; run: pip install 'confluent-kafka>=2.13.2'"
            )
        self.topic, self.cluster, self.topic_id, self.partitions = topic, "", "", list[int]()
        self.trouble, self._is_hopeless, self._is_absent = "no answer", False, False
        quiet = {} if topic.settings.keys() & {"debug", "logger"} else {"log_level": 0}
        settings: Data = {**quiet, **topic.settings}
        with self.explained("cannot use the Kafka settings"):
            self._admin = AdminClient({name: v for name, v in settings.items() if name != "on_commit"})
            self.consumer = Consumer({**DEFAULTS, **settings, **_FIXED, "error_cb": self._on_error})

    def connect(self) -> None:
        deadline, has_warned = time.monotonic() + self.topic.timeout, False
        while not self.refresh():
            self.consumer.poll(_RETRY_SECONDS)  # runs the callback; nothing is assigned, so nothing is lost
            if (self._is_hopeless and not self._is_absent) or time.monotonic() > deadline:
                raise self.unreachable()
            if self._is_absent and not has_warned and self.topic.timeout > 2 * _PROBE_SECONDS:
                log.warning(
                    f"there is no topic {self.topic.name!r} yet; waiting up to {self.topic.timeout:g}s"
                )
                has_warned = True

    def _on_error(self, error: KafkaError) -> None:
        self._is_hopeless |= error.code() in _HOPELESS
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which does not say why
            self.trouble = error.str()
        if callable(callback := self.topic.settings.get("error_cb")):
            callback(error)

    def error(self, message: str, cause: str) -> BrokerError:
        secrets = (
            str(value) for name, value in self.topic.settings.items() if value and _SECRET.search(name)
        )
        for secret in sorted(secrets, key=len, reverse=True):
            cause = cause.replace(secret, "[redacted]")
        return BrokerError(f"{message}: {cause}")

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
            cause = error.args[0]
            raise self.error(message, cause.str() if isinstance(cause, KafkaError) else str(cause)) from None

    def refresh(self) -> bool:
        """Ask for the topic's partitions, which may have grown in number. False if there is no answer yet."""
        topic, patience = self.topic, min(_PROBE_SECONDS, self.topic.timeout)
        try:
            cluster = self.consumer.list_topics(topic.name, patience)
        except KafkaException:
            return False
        found = cluster.topics[topic.name]
        self._is_absent = found.error is not None and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART
        if found.error and found.error.code() not in PASSING:
            raise self.error(f"cannot read the topic {topic.name!r}", found.error.str())
        if found.error:
            self.trouble = found.error.str()
            return False
        if cluster.controller_id in cluster.brokers:  # the client asks no other broker for a topic's ID
            with suppress(KafkaException):
                self._admin.poll(0)
                [asked] = self._admin.describe_topics(
                    TopicCollection([topic.name]), request_timeout=patience
                ).values()
                self.identify(str(asked.result().topic_id))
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
                raise BrokerError(
                    f"the topic {self.topic.name!r} has been deleted and made again, "
                    "so the offsets counted so far are not of this topic; start a new checkpoint"
                )
            self.topic_id = topic_id

    def bounds(self, partition: int) -> tuple[int, int]:
        """The first offset that a partition still holds, and the offset of its next message."""
        place, deadline = TopicPartition(self.topic.name, partition), time.monotonic() + self.topic.timeout
        with self.explained(f"cannot read partition {partition} of the topic {self.topic.name!r}"):
            while True:
                try:
                    return self.consumer.get_watermark_offsets(place, self.topic.timeout)
                except KafkaException as error:
                    if error.args[0].code() not in PASSING or time.monotonic() > deadline:
                        raise
                time.sleep(_RETRY_SECONDS)
                self.refresh()
