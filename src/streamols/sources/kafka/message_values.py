"""The values of messages as objects or cells, numbered by their places in a batch."""

import re
import traceback
from collections.abc import Callable, Mapping
from datetime import UTC

import polars as pl
from confluent_kafka import Message
from confluent_kafka.serialization import Deserializer, MessageField, SerializationContext, SerializationError

from ...inputs.values import Data
from ..decoder import Decoder, Flaws, numbered
from ..json_cells import Objects, line_breaks, objects_in, quick_cells, unframed
from .subscription import BrokerError

_BAD_MESSAGE = (ValueError, EOFError, IndexError, SerializationError)
# As module:function, the code that asks a registry for a schema: confluent-kafka's, or an HTTP client.
_FETCHING = re.compile(
    r"schema_registry_client:|^confluent_kafka.*:_get_\w+_schema$|^(httpx?|requests|urllib3?)\b"
)


def objects_of(messages: list[Message], decode: Callable[..., object] | None, flaws: Flaws) -> Objects:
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


def quick_cells_of(messages: list[Message], decoder: Decoder) -> pl.DataFrame | None:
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
