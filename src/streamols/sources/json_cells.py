"""JSON objects as a frame of cells. polars reads clean lines; `json` reads any, and knows which is at fault."""

import json
import re
from base64 import b64decode
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from .key_cells import cell_text, key_series
from .source import Columns
from .spellings import ROW, Flaws

Objects = dict[int, Mapping[str, object]]  # by row
_CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"


def line_breaks(block: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # bytes.count is far slower


def unframed(message: bytes) -> bytes:
    """Schema Registry puts a zero byte and a schema's ID before a message."""
    return message[5:] if message[:1] == b"\0" else message


def objects_in(texts: Iterable[tuple[int, bytes]], flaws: Flaws) -> Objects:
    objects: Objects = {}
    for row, text in texts:
        try:
            value = json.loads(unframed(text))
        except (ValueError, RecursionError) as error:
            value = error
        if isinstance(value, dict):
            is_envelope = len(value) == 2 and "schema" in value and isinstance(value.get("payload"), dict)
            objects[row] = _connect_fields(value) if is_envelope else value
        else:
            reason = f" ({value.msg.lower()})" if isinstance(value, json.JSONDecodeError) else ""
            flaws[row] = None, f"{text[:40].decode(errors='replace')!r} is not one whole JSON object{reason}"
    return objects


def _connect_fields(envelope: dict[str, Any]) -> Mapping[str, object]:
    """The payload of Kafka Connect's envelope, in which a Decimal is the base64 of its unscaled digits."""
    fields: dict[str, Any] = envelope["payload"]
    with suppress(LookupError, TypeError, ValueError, AttributeError):  # it then stays text
        for field in envelope["schema"]["fields"]:
            if field.get("name") == _CONNECT_DECIMAL and isinstance(text := fields.get(field["field"]), str):
                digits = int.from_bytes(b64decode(text, validate=True), signed=True)
                scale = int(field["parameters"]["scale"])
                fields[field["field"]] = float(f"{digits}e{-scale}") if scale else digits
    return fields


def cells_of(objects: Objects, columns: Columns) -> pl.DataFrame:
    cells = [pl.Series(ROW, list(objects), pl.Int64)]
    for name, role in columns.items():
        values = [fields.get(name) for fields in objects.values()]
        if role in ("label", "copy"):
            cells.append(key_series(name, list(map(_key, values))))
        elif set(map(type, values)) <= {float, type(None)}:
            cells.append(pl.Series(name, values, pl.Float64))
        else:
            cells.append(pl.Series(name, [None if v is None else _whole(cell_text(v)) for v in values]))
    return pl.DataFrame(cells)


def _whole(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair


def _key(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return _whole(value) if isinstance(value, str) else None if value != value else value


def quick_cells(block: bytes, columns: Columns, numbers: Collection[str]) -> pl.DataFrame | None:
    """polars' reading of the lines, unless it refuses one or would lose the difference between 7 and "7"."""
    keys = {name: _first_type(block, name) for name, role in columns.items() if role in ("label", "copy")}
    as_text = dict.fromkeys(columns, pl.String) | keys
    for schema in as_text | dict.fromkeys(numbers, pl.Float64), as_text:
        with suppress(pl.exceptions.PolarsError):
            cells = pl.read_ndjson(block, schema=schema)
            if all(column.has_nulls() for column in cells) and b'"payload"' in block and b'"schema"' in block:
                return None
            return cells if all(_is_faithful(cells[name], block) for name in keys) else None
    return None


def _field(name: str, value: bytes, block: bytes) -> re.Match[bytes] | None:
    spellings = dict.fromkeys(json.dumps(name, ensure_ascii=escaped).encode() for escaped in (True, False))
    return next(filter(None, (re.search(re.escape(s) + rb"\s*:\s*" + value, block) for s in spellings)), None)


def _first_type(block: bytes, name: str) -> type[pl.DataType]:
    found = _field(name, rb'(?:(")|([tf])|(-?\d+[.eE])|(-?\d))', block)
    return (pl.String, pl.Boolean, pl.Float64, pl.Int64)[(found.lastindex or 1) - 1 if found else 0]


def _is_faithful(keys: pl.Series, block: bytes) -> bool:
    if keys.dtype == pl.Float64:
        return bool((keys.abs() < 2**53).all())
    # polars turns any value into text when it is asked for text.
    is_doubtful = keys.dtype == pl.String and keys.str.contains(r"^(-?[\d.]+$|true$|false$|[\[{])").any()
    return not is_doubtful or not _field(keys.name, rb'[^\s"n]', block)
