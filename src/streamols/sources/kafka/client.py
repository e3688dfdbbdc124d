"""The connection: its settings, what the brokers know of the topic, and errors with no secret in them."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from ..names import listed
from . import BrokerError, KafkaTopic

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
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|key$|jaas|oauthbearer\.config|extensions")
_HOPELESS = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION)
_PROBE_SECONDS = 2.0


def redacted(text: str, settings: Mapping[str, Any]) -> str:
    secrets = (str(value) for name, value in settings.items() if value and _SECRET.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text


class Client:
    """`identity` is the cluster's, and `partitions` are those of the topic that are ours."""

    def __init__(self, topic: KafkaTopic) -> None:
        self.topic, self.identity, self.partitions = topic, "", list[int]()
        self._trouble, self._is_hopeless = "no answer", False
        quiet = {} if topic.settings.keys() & {"debug", "logger"} else {"log_level": 0}
        with self.explained("cannot use the Kafka settings"):
            self.consumer = Consumer(
                {**DEFAULTS, **quiet, **topic.settings, **_FIXED, "error_cb": self._on_error}
            )
        try:
            deadline = time.monotonic() + topic.timeout
            while not self.refresh():
                self.consumer.poll(0)  # runs the callback; nothing is assigned yet, so no message is lost
                if self._is_hopeless or time.monotonic() > deadline:
                    raise self.unreachable()
        except BaseException:
            self.consumer.close()
            raise

    def _on_error(self, error: KafkaError) -> None:
        self._is_hopeless |= error.code() in _HOPELESS
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which does not say why
            self._trouble = error.str()
        if callback := self.topic.settings.get("error_cb"):
            callback(error)

    def error(self, message: str, cause: str) -> BrokerError:
        return BrokerError(f"{message}: {redacted(cause, self.topic.settings)}")

    def unreachable(self) -> BrokerError:
        return self.error(f"cannot reach Kafka at {self.topic.settings['bootstrap.servers']}", self._trouble)

    @contextmanager
    def explained(self, message: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            cause = error.args[0]
            raise self.error(message, cause.str() if isinstance(cause, KafkaError) else str(cause)) from None

    def refresh(self) -> bool:
        """Ask for the topic's partitions, which may have grown in number. False if no broker answers."""
        topic = self.topic
        try:
            cluster = self.consumer.list_topics(topic.name, min(_PROBE_SECONDS, topic.timeout))
        except KafkaException:
            return False
        found = cluster.topics[topic.name]
        if found.error and found.error.code() == KafkaError.LEADER_NOT_AVAILABLE:  # the topic is being made
            self._trouble = found.error.str()
            return False
        if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise BrokerError(f"Kafka at {topic.settings['bootstrap.servers']} has no topic {topic.name!r}")
        if found.error:
            raise self.error(f"cannot read the topic {topic.name!r}", found.error.str())
        wanted = list(found.partitions if topic.partitions is None else topic.partitions)
        if absent := [partition for partition in wanted if partition not in found.partitions]:
            count = len(found.partitions)
            raise BrokerError(
                f"the topic {topic.name!r} has partitions 0 to {count - 1}, not {listed(absent)}"
            )
        self.identity = self.identity or cluster.cluster_id or ""
        self.partitions = sorted(p for p in wanted if p % topic.share[1] == topic.share[0])
        return True

    def bounds(self, partition: int) -> tuple[int, int]:
        """The first offset that a partition still holds, and the offset of its next message."""
        with self.explained(f"cannot read partition {partition} of the topic {self.topic.name!r}"):
            place = TopicPartition(self.topic.name, partition)
            low, high = self.consumer.get_watermark_offsets(place, self.topic.timeout)
            return low, high
