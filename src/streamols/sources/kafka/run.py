"""One consumer's run: find where to start, then learn each batch and note its offsets in the model."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ... import coverage
from ...errors import DataError, MergeError, StreamolsError
from ...models.stored import load
from ..batch import log
from ..names import require
from ..options import ReadOptions
from ..plan import Describe, Plan, input_columns
from . import KafkaTopic
from .client import Client
from .decoding import Decoder, Problems, Rows, described, objects_in
from .reader import Messages, Reader

NOTE = "streamols.kafka"
_SAMPLE = 2000
_PATIENCE = 50_000  # messages to look through for one that has the named fields
_REPORT_EVERY, _REPORTS_AT_ONCE = 10.0, 5


class Run:
    """`planner` makes the plan and the model from the fields. `start` is a model to go on from, or None."""

    def __init__(
        self,
        topic: KafkaTopic,
        planner: Callable[[Describe], tuple[Plan, Any]],
        start: Any,
        checkpoint: str | os.PathLike[str] | None,
        to_end: bool,
    ) -> None:
        self._topic, self._checkpoint = topic, checkpoint
        self._options = ReadOptions(time_format=topic.time_format, na_values=topic.na_values)
        self._sampled: list[Messages] = []
        self._fields: dict[str, str | None] = {}
        self._report_due = 0.0
        saved = load(checkpoint) if checkpoint is not None and os.path.exists(checkpoint) else None
        if saved is not None and not topic.offsets(saved):
            raise StreamolsError(
                f"cannot resume from {checkpoint}: it has no offsets of the topic {topic.name!r}"
            )
        start = start if saved is None else saved
        counted = coverage.recorded(getattr(start, "notes", {}))
        self._client = Client(topic)
        try:
            if not self._client.partitions:
                raise StreamolsError(f"no partition of the topic {topic.name!r} falls to this consumer")
            self._reader = Reader(self._client, counted, to_end)
            self._coming, starts = self._reader.batches(), self._reader.starts()
            is_resumed = any(log.topic == topic.name for log in counted)
            self.plan, self.model = planner(_as_before(start) if is_resumed else self._describe)
            self._settle(saved)
            self._note(starts)
        except BaseException:
            self.close()
            raise
        self._decoder = Decoder(self.plan.columns, self._options)
        self.batches: Iterator[Messages | None] = itertools.chain(self._replayed(), self._coming)

    def close(self) -> None:
        self._client.consumer.close()

    def _describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        if not self._fields.keys() >= set(names):
            self._fields = self._sample_fields(names)
        return self._fields | dict.fromkeys(names)  # what a named field holds is judged message by message

    def _sample_fields(self, names: Sequence[str]) -> dict[str, str | None]:
        """The fields of the first messages that have `names`, waiting for some if need be."""
        origin, count, has_warned = f"the topic {self._topic.name!r}", 0, False
        objects: list[dict[str, Any]] = []
        for batch in itertools.chain(self._sampled.copy(), self._sampling()):
            if batch is not None:
                objects += objects_in(batch.values[:_SAMPLE])[0].values()
                count += len(batch.values)
            if fitting := [fields for fields in objects if fields.keys() >= set(names)]:
                return described(fitting, self._options)
            if len(objects) >= 100 or count > _PATIENCE:
                break
            if batch is None and not has_warned and count:
                has_warned = True
                log.warning(
                    f"waiting for a message of {origin} that has all of {', '.join(map(repr, names))}"
                )
        if count and not objects:
            raise StreamolsError(f"none of the first {count:,} messages of {origin} is a JSON object")
        if not objects:
            log.warning(f"{origin} has no messages for this consumer yet")
            return dict.fromkeys(names)
        require(names, fields := described(objects, self._options), origin)
        return fields

    def _sampling(self) -> Iterator[Messages | None]:
        for batch in self._coming:
            self._sampled += [batch] if batch else []
            yield batch

    def _replayed(self) -> Iterator[Messages]:
        while self._sampled:
            yield self._sampled.pop(0)

    def _settle(self, saved: Any) -> None:
        """Take up the saved model, unless this run would learn differently from the one that saved it."""
        topic, refusal = self._topic, f"cannot resume from {self._checkpoint or 'the model'}"
        if saved is not None:
            try:
                saved._check_alike(self.model)
            except MergeError as error:
                raise StreamolsError(
                    f"{refusal}: {str(error).replace('cannot merge', 'these are')}"
                ) from None
            self.model = saved
        settings = {
            "weights": self.plan.weights,
            "time": self.plan.time,
            "time_format": topic.time_format,
            "na_values": sorted(topic.na_values),
        }
        before = self.model.notes.get(NOTE, {})
        for name, theirs in before.get(topic.name, {}).items():
            if theirs != settings[name]:
                raise StreamolsError(f"{refusal}: it was made with {name}={theirs!r}, not {settings[name]!r}")
        self.model.notes[NOTE] = before | {topic.name: settings}

    def learn(self, batch: Messages) -> None:
        """If this raises, the model may hold rows that its offsets lack, and must not be saved."""
        parts, problems = self._decoder.decode(batch.values)
        for rows in parts:
            self._learn_rows(rows, problems)
        bad = Counter(batch.messages[place].partition() for place in problems)
        self._note(
            {partition: span._replace(malformed=bad[partition]) for partition, span in batch.spans.items()}
        )
        if problems and time.monotonic() > self._report_due:
            self._report(batch, problems)

    def _learn_rows(self, rows: Rows, problems: Problems) -> None:
        """Learn, in order, all the rows but those that the model refuses."""
        pending = [rows]
        while pending:
            if not len((rows := pending.pop()).places):
                continue
            try:
                self.plan.learn(self.model, rows.frame)
            except DataError as error:
                if error.row is None:
                    raise
                problems[int(rows.places[error.row])] = f"field {error.column!r}: {error.problem}"
                # Halving the rest keeps a batch with many bad rows from being checked once for each.
                middle = (error.row + len(rows.places)) // 2 + 1
                pending += rows[middle:], rows[error.row + 1 : middle], rows[: error.row]

    def _note(self, spans: Mapping[int, coverage.Span]) -> None:
        more = {self._reader.log(partition): [span] for partition, span in spans.items()}
        self.model.notes |= coverage.noted_with(self.model.notes, more)

    def _report(self, batch: Messages, problems: Problems) -> None:
        for place in sorted(problems)[:_REPORTS_AT_ONCE]:
            message = batch.messages[place]
            origin = f"offset {message.offset()} of {self._reader.log(message.partition())}"
            log.warning(f"skipped {origin}: {problems[place]}")
        log.warning(f"malformed messages skipped so far: {self._topic.malformed(self.model):,}")
        self._report_due = time.monotonic() + _REPORT_EVERY

    def save(self) -> None:
        if self._checkpoint is not None:
            self.model.save(self._checkpoint)

    def snapshot(self) -> Any:
        self.save()
        return self.model.clone(include_attributes=True)


def _as_before(model: Any) -> Describe:
    """The fields that a model has been using, so that a resumed run needs no messages to start."""
    return lambda names: dict.fromkeys([*input_columns(model), *names])
