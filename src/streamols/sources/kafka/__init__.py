"""Kafka topics of JSON messages. The offsets are kept in the model, so each message counts exactly once."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from ... import provenance
from ...errors import StreamolsError
from ...extras import required
from ..prepare import prepare
from ..regressors import check_regressor


class BrokerError(StreamolsError):
    """Kafka cannot give the messages that were asked for."""


@dataclass
class KafkaTopic:
    """A topic whose messages are JSON objects. `fit` reads it up to its present end, and `follow` for ever.

    Both go on from the offsets that the model has already counted.

    Parameters
    ----------
    name
        The topic.
    settings
        librdkafka's settings: "bootstrap.servers", and any for TLS or SASL. They are never saved or shown.
    partitions, share
        The partitions to read: those listed, or with `share=(i, n)` those whose number leaves the remainder
        i when divided by n. By default all of them.
    skip_lost
        Whether to go on, with a warning, if retention has deleted messages that were not yet counted.
    timeout
        The seconds that the brokers may stay out of reach.
    time_format, na_values
        As for files: the format or unit of the time, and further marks for missing.
    """

    name: str
    settings: Mapping[str, Any] = field(repr=False)
    _: KW_ONLY
    partitions: Iterable[int] | None = None
    share: tuple[int, int] = (0, 1)
    skip_lost: bool = False
    timeout: float = 30.0
    time_format: str | None = None
    na_values: list[str] = field(default_factory=list)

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

    def offsets(self, model: Any) -> dict[int, int]:
        """For each partition, the offset that follows those which the model has counted."""
        return {log.partition: spans[-1].stop for log, spans in self._counted(model).items()}

    def malformed(self, model: Any) -> int:
        """How many of the messages that the model has been through could not be learned."""
        return sum(span.malformed for spans in self._counted(model).values() for span in spans)

    def _counted(self, model: Any) -> provenance.Coverage:
        return {
            log: spans for log, spans in provenance.recorded(model.notes).items() if log.topic == self.name
        }

    def follow(
        self,
        target: str | None = None,
        *,
        model: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        every: float = 1.0,
        to_end: bool = False,
        **request: Any,
    ) -> Iterator[Any]:
        """Learn messages as they come, and yield a copy of the model at most once in `every` seconds.

        Each copy is saved to `checkpoint` before it is yielded, and a run starts from that file if it exists.
        With `to_end`, the run stops at the topic's present end. The other keywords are those of `fit`, but
        `model` itself is left as it is.
        """
        from .run import Run

        if model is None and request.get("missing") is None:
            request["missing"] = "drop"
        if model is not None:
            check_regressor(model)
        planner = partial(prepare, model=model, target=target, **request)
        with closing(Run(self, planner, model, checkpoint, to_end)) as run:
            due, has_news = time.monotonic() + every, True
            for messages in run.batches:
                if messages is not None:
                    run.learn(messages)
                    has_news = True
                if has_news and time.monotonic() >= due:
                    yield run.snapshot()
                    due, has_news = time.monotonic() + every, False
            if has_news:
                yield run.snapshot()
