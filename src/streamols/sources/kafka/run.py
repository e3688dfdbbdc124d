"""One consumer's run: find where to start, then learn each batch and note its offsets in the model."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ... import provenance
from ...errors import DataError, StreamolsError
from ...models.model import load
from ..batch import log
from ..options import ReadOptions
from ..plan import Plan
from ..prepare import Describe
from ..regressors import input_columns
from . import KafkaTopic
from .client import Client
from .decoding import Decoder, Problems, Rows
from .reader import Messages, Reader
from .sample import Sample

NOTE = "streamols.kafka"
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
        self._report_due = 0.0
        saved = load(checkpoint) if checkpoint is not None and os.path.exists(checkpoint) else None
        if saved is not None and not topic.offsets(saved):
            raise StreamolsError(
                f"cannot resume from {checkpoint}: it has no offsets of the topic {topic.name!r}"
            )
        start = start if saved is None else saved
        counted = provenance.recorded({} if start is None else start.notes)
        self._client = Client(topic)
        try:
            if not self._client.partitions:
                raise StreamolsError(f"no partition of the topic {topic.name!r} falls to this consumer")
            self._reader = Reader(self._client, counted, to_end)
            sample = Sample(topic.name, self._reader.batches(), self._options)
            starts = self._reader.starts()
            is_resumed = any(log.topic == topic.name for log in counted)
            self.plan, self.model = planner(_as_before(start) if is_resumed else sample.describe)
            self._settle(saved)
            self._note(starts)
        except BaseException:
            self.close()
            raise
        self._decoder = Decoder(self.plan.columns, self._options)
        self.batches: Iterator[Messages | None] = sample.batches()

    def close(self) -> None:
        self._client.consumer.close()

    def _settle(self, saved: Any) -> None:
        """Take up the saved model, unless this run would learn differently from the one that saved it."""
        topic, refusal = self._topic, f"cannot resume from {self._checkpoint or 'the model'}"
        if saved is not None:
            if difference := next(saved.differences(self.model), None):
                raise StreamolsError(f"{refusal}: its model and this one differ in {difference}")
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
                if error.row is None and len(rows.places) > 1:  # such as a level unlike the others
                    pending += rows[len(rows.places) // 2 :], rows[: len(rows.places) // 2]
                    continue
                row = error.row or 0
                problems[int(rows.places[row])] = f"field {error.column!r}: {error.problem}"
                # Halving the rest keeps a batch with many bad rows from being checked once for each.
                middle = (row + len(rows.places)) // 2 + 1
                pending += rows[middle:], rows[row + 1 : middle], rows[:row]

    def _note(self, spans: Mapping[int, provenance.Span]) -> None:
        more = {self._reader.log(partition): [span] for partition, span in spans.items()}
        self.model.notes |= provenance.noted_with(self.model.notes, more)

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
