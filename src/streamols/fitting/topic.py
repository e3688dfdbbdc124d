"""A topic as a user holds it."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from .. import provenance
from ..models.ols import OLS
from ..sources.kafka.subscription import Subscription
from ..sources.scan import scan
from ..sources.source import Resumable
from .preparation import FilePath, Request, resume
from .regressors import AnyRegressor, checked_regression


class KafkaTopic(Subscription):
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
    decode
        For messages that are not JSON: one of confluent-kafka's deserialisers, or any function from a
        message's bytes to a dict.
    time_format, na_values
        As for files: the format or unit of the time, and further marks for missing.
    """

    def offsets(self, model: AnyRegressor) -> dict[int, int]:
        """For each partition, the offset that follows those which the model has counted."""
        return {
            log.partition: spans[-1].stop
            for log, spans in provenance.recorded(model.notes, self.name).items()
        }

    def malformed(self, model: AnyRegressor) -> int:
        """How many of the messages that the model has been through could not be learned."""
        return sum(span.malformed for span in provenance.spans(model.notes, self.name))

    def tombstones(self, model: AnyRegressor) -> int:
        """How many of those messages had no value. Such a message deletes its key, but takes no row back."""
        return sum(span.tombstones for span in provenance.spans(model.notes, self.name))

    def follow(
        self,
        target: str | None = None,
        *,
        model: AnyRegressor | None = None,
        checkpoint: FilePath | None = None,
        every: float = 1.0,
        to_end: bool = False,
        where: str | None = None,
        **request: Any,
    ) -> Iterator[Any]:
        """Learn messages as they come, and yield a copy of the model at most once in `every` seconds.

        Each copy is saved to `checkpoint` before it is yielded, and a run starts from that file if it exists.
        With `to_end`, the run stops at the topic's present end. The other keywords are those of `fit`, but
        `model` itself is left as it is.
        """
        model = OLS(missing="drop") if model is None else checked_regression(model)
        with closing(topic_source(self, to_end, where)) as source:
            learning = resume(source, model, Request(target, **request), checkpoint)

            def snapshot() -> AnyRegressor:
                if checkpoint is not None:
                    learning.model.save(checkpoint)
                return learning.model.clone(include_attributes=True)

            due, has_news = time.monotonic() + every, True
            for batch in scan(source, learning):
                has_news |= batch.frame is not None
                if has_news and time.monotonic() >= due:
                    yield snapshot()
                    due, has_news = time.monotonic() + every, False
            if has_news:
                yield snapshot()


def topic_source(topic: KafkaTopic, to_end: bool, where: str | None) -> Resumable:
    """It connects when it is first read."""
    from ..sources.kafka.topic_source import TopicSource  # now that the topic has found its library

    return TopicSource(topic, to_end, where)
