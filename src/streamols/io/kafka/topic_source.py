"""A topic as a source: messages become rows, and the offsets that they cover become the position."""

import itertools
import re
import time
import traceback
from collections import Counter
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
from .. import source
from ..column_names import listed, require
from ..decoder import KINDS, Decoder, Objects, cells_of, line_breaks, objects_in, quick_cells, unframed
from ..row_filter import compared_columns
from ..source import Columns, ColumnTypes, ReadOptions, SourceBatch, SourceError, log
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
        # Of the last batch that had any, by the places that are its rows' numbers. A consumer's refusals join `flaws`.
        self.messages, self.flaws = list[Message](), Flaws()

    def sender(self, topic: str) -> Sender:
        return Sender(self._client, topic)

    def close(self) -> None:
        self._client.consumer.close()

    def _begin(self, position: Notes) -> Iterator[Messages | None]:
        noted = position.get(OFFSETS, {}).get(self._topic.name, {})
        self._coming = self._coming or Partitions(self._client, position, noted, self._to_end).batches()
        return self._coming

    def schema(self, names: Collection[str], whole: bool = False) -> ColumnTypes:
        """From the first messages. A stray field is not taken for a feature."""
        names = [*names, *compared_columns(self._options.where)]
        sample = self._sample(names)
        counts = Counter(itertools.chain.from_iterable(sample))
        if sample:
            require(names, counts, self._origin)
        chosen = [name for name in counts if whole or name in names]
        schema = {name: content_in((fields.get(name) for fields in sample), self._options) for name in chosen}
        schema |= {name: "in few messages" for name in chosen if 2 * counts[name] < len(sample)}
        return schema | dict.fromkeys(names if len(sample) < _CONVINCING else (), source.NUMBERS)

    def _sample(self, names: Collection[str]) -> list[Mapping[str, object]]:
        """The first messages that have `names`, waiting for some if need be; or else those that lack them."""
        objects, flaws, seen = list[Mapping[str, object]](), Flaws(), list[Messages]()
        fitting, count, has_warned = objects, 0, False
        for batch in (coming := self._begin({})):
            if batch is not None:
                seen.append(batch)
                count += len(batch.messages)
                objects += _objects_of(batch.messages[:SAMPLE_ROWS], self._topic.decode, flaws).values()
                fitting = [fields for fields in objects if all(name in fields for name in names)]
            elif fitting or len(objects) >= _CONVINCING:
                break
            elif count and not has_warned:
                has_warned = True
                log.warning(f"waiting for a message of {self._origin} that has {listed(names)}")
            if len(fitting) >= _CONVINCING or len(objects) > _MOST_OBJECTS or count > _MOST_MESSAGES:
                break
        self._coming = itertools.chain(iter(seen), coming)  # to be given again, and then let go
        if flaws and not objects:
            raise self._unreadable(count, flaws)
        if not count:
            log.warning(f"{self._origin} has no messages for this consumer yet")
        return fitting or objects

    def _unreadable(self, count: int, flaws: Flaws) -> StreamolsError:
        problem = f"none of the first {count:,} messages of {self._origin} can be read"
        advice = "; for Avro or Protobuf, give KafkaTopic a decode function in Python"
        return StreamolsError(f"{problem}: {flaws[min(flaws)][1]}{'' if self._topic.decode else advice}")

    def _settings(self, columns: Columns) -> Notes:
        named, options = {role: name for name, role in columns.items()}, self._options
        settings = {"weights": named.get("weight"), "time": named.get("time"), "where": options.where_id}
        return settings | {"time_format": options.time_format, "na_values": sorted(options.missing_texts)}

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        if not provenance.recorded(position, self._topic.name):
            return f"it has no offsets of {self._origin}"
        before = position.get(OFFSETS, {}).get(self._topic.name)
        return source.changed_setting(before, self._settings(columns)) if before else None

    def batches(self, columns: Columns, position: Notes) -> source.Batches:
        name, decoder = self._topic.name, Decoder(columns, self._options, dict(position.get(KINDS, {})))
        if provenance.recorded(position, name) and (cause := self.mismatch(columns, position)):
            raise StreamolsError(f"cannot resume from the model: {cause}")

        def advanced(batch: Messages, flaws: Flaws, tombstones: list[int]) -> Notes:
            bad, empty = (Counter(batch.messages[i].partition() for i in at) for at in (flaws, tombstones))
            spans = {self._client.log(p): [Span(*s[:2], bad[p], empty[p])] for p, s in batch.spans.items()}
            position.update(counted := provenance.noted_with(position, spans))
            if flaws and time.monotonic() > self._report_due:
                self._report(batch, flaws, position)
            noted = position.get(OFFSETS, {}) | {name: self._settings(columns) | batch.noted}
            return counted | {OFFSETS: noted, KINDS: decoder.kinds}

        for batch in self._begin(position):
            if batch is None or not batch.messages:
                yield SourceBatch(position=partial(advanced, batch, {}, []) if batch else dict)
                continue
            frame, flaws, tombstones = self._rows(batch.messages, decoder)
            self.messages, self.flaws = batch.messages, flaws
            after, refuse = partial(advanced, batch, flaws, tombstones), partial(_note_flaw, flaws)
            yield SourceBatch(frame, self._origin, frame[ROW], after, refuse, unit="message")

    def _rows(self, messages: list[Message], decoder: Decoder) -> tuple[pl.DataFrame, Flaws, list[int]]:
        """The good messages, numbered by their places in the batch, and the places of the others."""
        flaws, tombstones, decode = Flaws(), [], self._topic.decode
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
        self._has_had_rows |= bool(frame.height)
        for column, problem in () if self._has_had_rows else flaws.values():
            if UNIT_WANTED in problem:
                raise SourceError(problem, column, None, self._origin)
        return decoder.keys(replace(reading, frame=frame)), flaws, tombstones

    def _report(self, batch: Messages, flaws: Flaws, position: Notes) -> None:
        for place in sorted(flaws)[:_REPORTS_AT_ONCE]:
            message, (column, problem) = batch.messages[place], flaws[place]
            origin = f"offset {message.offset()} of {self._client.log(message.partition())}"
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
                objects[place] = _fields(decode(value, context))
            else:
                objects[place] = _fields(decode(value))
        except Exception as error:
            if not _is_fault_of_message(error):
                place_name = f"offset {message.offset()} of partition {message.partition()}"
                raise BrokerError(f"decode failed at {place_name}: {error!r}") from error
            flaws[place] = None, f"it cannot be decoded: {error!r:.200}"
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
    return numbered(cells) if cells is not None and cells.height == len(messages) else None
