"""A topic as a source: messages become rows, and the offsets that they cover become the position."""

import itertools
import re
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from datetime import UTC
from functools import partial

import polars as pl
from confluent_kafka import Message
from confluent_kafka.serialization import Deserializer, MessageField, SerializationContext, SerializationError

from ...data.times import UNIT_WANTED
from ...data.values import Data
from ...errors import StreamolsError
from ...store import provenance
from ...store.provenance import Notes, Span
from ..column_names import listed, require
from ..decoder import KINDS, Decoder, Objects, cells_of, line_breaks, objects_in, quick_cells, unframed
from ..row_filter import compared_columns
from ..source import (
    NUMBERS,
    Batches,
    Columns,
    ColumnTypes,
    ReadOptions,
    SourceBatch,
    SourceError,
    changed_setting,
    log,
)
from ..spellings import ROW, SAMPLE_ROWS, Cells, Flaws, content_in, numbered
from . import BrokerError, Subscription
from .client import Client, Messages, Partitions, Sender

OFFSETS = "streamols.kafka"  # by topic: the settings of the reading, the topic's ID, and the leaders' epochs
_REPORT_EVERY, _REPORTS_AT_ONCE = 10.0, 5
_CONVINCING = 10  # messages; fewer may all be strays
_MOST_OBJECTS, _MOST_MESSAGES = 1000, 50_000  # to look through for one that has the named fields
_BAD_MESSAGE = (ValueError, EOFError, IndexError, SerializationError)
# As module:function, the code that asks a registry for a schema: confluent-kafka's, or an HTTP client.
_FETCHING = re.compile(
    r"schema_registry_client:|^confluent_kafka.*:_get_\w+_schema$|^(httpx?|requests|urllib3?)\b"
)


class TopicSource:
    can_be_read_again = False

    def __init__(self, topic: Subscription, to_end: bool, where: str | pl.Expr | None) -> None:
        self._topic, self._to_end, self._origin = topic, to_end, f"the topic {topic.name!r}"
        self._options = ReadOptions(
            decimal=".", time_format=topic.time_format, na_values=topic.na_values, where=where
        )
        self._client, self._report_due, self._has_had_rows = Client(topic), 0.0, False
        self._coming: Iterator[Messages | None] | None = None
        self._sampled: deque[Messages] = deque()  # to be given again
        # Of the last batch that had any, by the places that are its rows' numbers. A consumer's refusals join `flaws`.
        self.messages, self.flaws = list[Message](), Flaws()

    def sender(self, topic: str) -> Sender:
        return Sender(self._client, topic)

    def close(self) -> None:
        self._client.consumer.close()

    def _begin(self, position: Notes) -> Iterator[Messages | None]:
        if self._coming is not None:
            return self._coming
        client, noted = self._client, position.get(OFFSETS, {}).get(self._topic.name, {})
        client.connect()
        if not client.partitions:
            raise StreamolsError(f"no partition of {self._origin} falls to this consumer")
        counted = provenance.recorded(position, self._topic.name)
        offsets = {
            log.partition: spans[-1].stop for log, spans in counted.items() if log.identity == client.cluster
        }
        if counted and not offsets:
            raise BrokerError(
                f"the model's offsets are of {self._origin} in the cluster "
                f"{min(counted).identity!r}, but this is the cluster {client.cluster!r}"
            )
        client.identify(noted.get("id", ""))
        epochs = {p: epoch for p, offset, epoch in noted.get("epochs", ()) if offsets.get(p) == offset}
        self._epochs = {
            partition: [partition, offsets[partition], epoch] for partition, epoch in epochs.items()
        }
        self._partitions = Partitions(client, offsets, epochs, self._to_end)
        self._coming = self._partitions.batches()
        return self._coming

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        """From the first messages. A stray field is not taken for a feature."""
        names = [*names, *compared_columns(self._options.where)]
        sample = self._sample(names)
        counts = Counter(itertools.chain.from_iterable(sample))
        if sample:
            require(names, counts, self._origin)
        schema = {
            name: content_in((fields.get(name) for fields in sample), self._options)
            if 2 * count >= len(sample)
            else "in few messages"
            for name, count in counts.items()
            if whole or name in names
        }
        return schema | dict.fromkeys(names if len(sample) < _CONVINCING else (), NUMBERS)

    def _sample(self, names: Collection[str]) -> list[Mapping[str, object]]:
        """The first messages that have `names`, waiting for some if need be; or else those that lack them."""
        objects: list[Mapping[str, object]] = []
        flaws: Flaws = {}
        fitting, count, has_warned, kept = objects, 0, False, list(self._sampled)
        for number, batch in enumerate(itertools.chain(kept, self._begin({}))):
            if batch is not None:
                self._sampled += [batch] * (number >= len(kept))
                count += len(batch.messages)
                objects = [
                    *objects,
                    *_objects_of(batch.messages[:SAMPLE_ROWS], self._topic.decode, flaws).values(),
                ]
                fitting = [fields for fields in objects if all(name in fields for name in names)]
            elif fitting or len(objects) >= _CONVINCING:
                break
            elif count and not has_warned:
                has_warned = True
                log.warning(f"waiting for a message of {self._origin} that has {listed(names)}")
            if len(fitting) >= _CONVINCING or len(objects) > _MOST_OBJECTS or count > _MOST_MESSAGES:
                break
        if flaws and not objects:
            raise self._unreadable(count, flaws)
        if not count:
            log.warning(f"{self._origin} has no messages for this consumer yet")
        return fitting or objects

    def _unreadable(self, count: int, flaws: Flaws) -> StreamolsError:
        advice = "; for Avro or Protobuf, give KafkaTopic a decode function in Python" * (
            not self._topic.decode
        )
        cause = flaws[min(flaws)][1]
        return StreamolsError(
            f"none of the first {count:,} messages of {self._origin} can be read: {cause}{advice}"
        )

    def _settings(self, columns: Columns) -> Notes:
        named = {role: name for name, role in columns.items()}
        reading = {"time_format": self._topic.time_format, "na_values": sorted(self._options.missing_texts)}
        return {
            "weights": named.get("weight"),
            "time": named.get("time"),
            "where": self._options.where_id,
            **reading,
        }

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        if not provenance.recorded(position, self._topic.name):
            return f"it has no offsets of {self._origin}"
        before = position.get(OFFSETS, {}).get(self._topic.name)
        return changed_setting(before, self._settings(columns)) if before else None

    def batches(self, columns: Columns, position: Notes) -> Batches:
        name, kinds = self._topic.name, dict(position.get(KINDS, {}))
        if provenance.recorded(position, name):
            if cause := self.mismatch(columns, position):
                raise StreamolsError(f"cannot resume from the model: {cause}")
            if (
                OFFSETS in position and KINDS not in position
            ):  # format version 1 had true and false as numbers
                kinds = {name: NUMBERS for name, role in columns.items() if role == "number"}
        coming, decoder = self._begin(position), Decoder(columns, self._options, kinds)

        def advanced(batch: Messages, flaws: Flaws, tombstones: list[int]) -> Notes:
            bad, empty = (
                Counter(batch.messages[i].partition() for i in places) for places in (flaws, tombstones)
            )
            spans = {
                self._partitions.log(p): [Span(span.start, span.stop, bad[p], empty[p])]
                for p, span in batch.spans.items()
            }
            self._epochs |= {p: [p, batch.spans[p].stop, epoch] for p, epoch in batch.epochs.items()}
            noted = self._settings(columns) | {
                "id": self._client.topic_id,
                "epochs": list(self._epochs.values()),
            }
            position.update(provenance.noted_with(position, spans))
            if flaws and time.monotonic() > self._report_due:
                self._report(batch, flaws, position)
            return {
                provenance.OFFSETS: position[provenance.OFFSETS],
                OFFSETS: position.get(OFFSETS, {}) | {name: noted},
                KINDS: kinds,
            }

        yield SourceBatch(position=partial(advanced, Messages([], self._partitions.starts, {}), {}, []))
        sampled = (self._sampled.popleft() for _ in range(len(self._sampled)))
        for batch in itertools.chain(sampled, coming):
            if batch is None:
                yield SourceBatch()
                continue
            frame, flaws, tombstones = self._rows(batch.messages, decoder)
            self.messages, self.flaws = batch.messages, flaws
            after = partial(advanced, batch, flaws, tombstones)
            yield SourceBatch(
                frame, self._origin, frame[ROW], after, partial(_note_flaw, flaws), unit="message"
            )

    def _rows(self, messages: list[Message], decoder: Decoder) -> tuple[pl.DataFrame, Flaws, list[int]]:
        """The good messages, numbered by their places in the batch, and the places of the others."""
        flaws, tombstones = Flaws(), []
        decode = self._topic.decode
        if decode is not None or (cells := _quick_cells_of(messages, decoder)) is None:
            tombstones = [place for place, message in enumerate(messages) if message.value() is None]
            cells = cells_of(_objects_of(messages, decode, flaws), decoder.columns)
        # A setting that is amiss must not cost every message, so these two stop a run that has had no row.
        is_coded = decode is not None or all((messages[i].value() or b"-")[0] == 0 for i in flaws)
        if flaws and is_coded and not (self._has_had_rows or cells.height):
            raise self._unreadable(len(flaws), flaws)
        reading = Cells(cells, "json", self._options, flaws, len(messages))
        frame = decoder.values(reading)
        if flaws:
            frame = frame.filter(~pl.col(ROW).is_in(list(flaws)))
        if not (self._has_had_rows or frame.height):
            for column, problem in flaws.values():
                if UNIT_WANTED in problem:
                    raise SourceError(problem, column, None, self._origin)
        self._has_had_rows |= bool(frame.height)
        return decoder.keys(replace(reading, frame=frame)), flaws, tombstones

    def _report(self, batch: Messages, flaws: Flaws, position: Notes) -> None:
        for place in sorted(flaws)[:_REPORTS_AT_ONCE]:
            message, (column, problem) = batch.messages[place], flaws[place]
            origin = f"offset {message.offset()} of {self._partitions.log(message.partition())}"
            log.warning(f"skipped {origin}: {'' if column is None else f'field {column!r}: '}{problem}")
        total = sum(span.malformed for span in provenance.spans(position, self._topic.name))
        log.warning(f"malformed messages skipped so far: {total:,}")
        self._report_due = time.monotonic() + _REPORT_EVERY


def _note_flaw(flaws: Flaws, error: SourceError) -> None:
    flaws[error.row or 0] = str(error.column), error.problem


def _objects_of(messages: list[Message], decode: Callable[..., object] | None, flaws: Flaws) -> Objects:
    """Of all but the tombstones."""
    values = ((place, value) for place, value in enumerate(map(Message.value, messages)) if value is not None)
    if decode is None:
        return objects_in(values, flaws)
    objects: Objects = {}
    for place, value in values:
        message = messages[place]
        try:
            if isinstance(decode, Deserializer):
                context = SerializationContext(message.topic() or "", MessageField.VALUE, message.headers())
                fields = _fields(decode(value, context))
            else:
                fields = _fields(decode(value))
        except Exception as error:
            if not _is_fault_of_message(error):
                place_name = f"offset {message.offset()} of partition {message.partition()}"
                raise BrokerError(f"decode failed at {place_name}: {error!r}") from error
            flaws[place] = None, f"it cannot be decoded: {error!r:.200}"
        else:
            objects[place] = fields
    return objects


def _is_fault_of_message(error: Exception) -> bool:
    """An error in fetching or parsing a schema says nothing against the message, whatever its type."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(_FETCHING.search(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}") for frame in frames):
        return False
    return isinstance(error, _BAD_MESSAGE) or type(error).__name__ == "DecodeError"  # Protobuf's


def _fields(decoded: Data) -> Mapping[str, object]:
    if isinstance(decoded, Mapping):
        return decoded
    if not hasattr(decoded, "DESCRIPTOR"):
        raise ValueError(f"it gives {type(decoded).__name__}, not a dict")
    # A Protobuf message, in which a field that is not sent is 0 unless it is optional.
    fields = (f.name for f in decoded.DESCRIPTOR.fields if not f.has_presence or decoded.HasField(f.name))
    return {name: _unwrapped(getattr(decoded, name)) for name in fields}


def _unwrapped(value: Data) -> object:
    """The time or number that one of Protobuf's well-known types stands for."""
    kind = value.DESCRIPTOR.file.name if hasattr(value, "DESCRIPTOR") else None
    if kind == "google/protobuf/timestamp.proto":
        return value.ToDatetime(UTC)
    if kind == "google/protobuf/duration.proto":
        return value.ToNanoseconds() / 1e9
    return value.value if kind == "google/protobuf/wrappers.proto" else value


def _quick_cells_of(messages: list[Message], decoder: Decoder) -> pl.DataFrame | None:
    """polars' reading of the messages, if each is one line that it takes for an object."""
    values: list[bytes] = list(filter(None, map(Message.value, messages)))
    if values and values[0][0] == 0:
        values = list(map(unframed, values))
    if line_breaks(block := b"\n".join(values)) >= len(values):  # many producers end with a line break
        block = b"\n".join(map(bytes.rstrip, values))
        if line_breaks(block) >= len(values):
            return None
    cells = quick_cells(block, decoder.columns, decoder.likely_numbers()) if block else None
    if cells is None or cells.height != len(messages):
        return None
    return numbered(cells)
