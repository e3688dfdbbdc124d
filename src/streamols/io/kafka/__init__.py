"""Kafka topics. The offsets are kept in the model, so each message counts exactly once.

This file says what to read, and needs no client library. topic_source.py turns messages into rows: start there.
client.py talks to the brokers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from ...errors import StreamolsError, required


class BrokerError(StreamolsError):
    """Kafka cannot give the messages that were asked for."""


@dataclass
class Subscription:
    """`KafkaTopic` describes these."""

    name: str
    settings: Mapping[str, object] = field(repr=False)
    _: KW_ONLY
    partitions: Iterable[int] | None = None
    share: tuple[int, int] = (0, 1)
    skip_lost: bool = False
    timeout: float = 30.0
    decode: Callable[..., object] | None = None
    time_format: str | None = None
    na_values: Sequence[str | float] = ()

    def __post_init__(self) -> None:
        required("kafka", "confluent_kafka")
        if not isinstance(self.settings, Mapping) or not self.settings.get("bootstrap.servers"):
            raise StreamolsError("the settings must name a broker, as in {'bootstrap.servers': 'host:9092'}")
        if not 0 <= self.share[0] < self.share[1]:
            raise StreamolsError(f"the shares of n consumers are numbered from 0 to n - 1, not {self.share}")
        if not self.timeout > 0:
            raise StreamolsError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        if self.partitions is not None:
            self.partitions = sorted(set(self.partitions))
