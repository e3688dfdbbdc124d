"""The one place where a cell gets its type, whether it comes from a file, a pipe or a topic."""

import json
import re
from base64 import b64decode
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from .key_cells import VERBATIM, KeyReader, key_series
from .row_filter import Where
from .source import NUMBERS, TIMES, Columns, ReadOptions
from .spellings import QUOTED, ROW, Cells, Flaws, cell_text, clock, typed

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


KINDS = "streamols.columns"  # the note that holds a decoder's `kinds`


class Decoder:
    """A column's first cells settle its kind. `kinds` holds those settled so far, and is JSON-able.

    The kinds of the `retypable` keys may yet widen, since the source can start again.
    """

    def __init__(
        self, columns: Columns, options: ReadOptions, kinds: dict[str, str], retypable: Collection[str] = ()
    ) -> None:
        self.where = None if options.where is None else Where(options.where)
        self.compared = self.where.compared if self.where else {}
        self.columns: Columns = {**dict.fromkeys(self.compared, "copy"), **columns}
        self.kinds, keys = kinds, [name for name, role in columns.items() if role == "label"]
        self._copied = {name for name, role in columns.items() if role == "copy"}
        self._keys = [KeyReader(name, kinds, name in retypable) for name in keys]
        kinds |= {name: VERBATIM for name in keys if name in options.text}
        kinds |= {name: TIMES for name, role in columns.items() if role == "time" and options.time_pattern}

    def reads_text(self, name: str) -> bool:
        """Whether a column's spelling matters, and not only the numbers in it."""
        return self.columns[name] == "label" or (name in self.compared and self.compared[name].reads_text)

    def likely_numbers(self) -> list[str]:
        """The columns that a parser should try to read straight to floats."""
        values = (name for name, role in self.columns.items() if role != "copy" and not self.reads_text(name))
        return [name for name in values if self.kinds.get(name, NUMBERS) == NUMBERS]

    def values(self, cells: Cells) -> pl.DataFrame:
        """The rows that are wanted, with their numbers and times typed."""
        if self.where and not (holds := self.where.holds(cells, self.columns)).all():
            cells.frame = cells.frame.filter(holds)
        columns = cells.frame.to_dict()
        for name, role in self.columns.items():
            if name in self._copied and columns[name].dtype == pl.String:
                columns[name] = columns[name].str.strip_suffix(QUOTED)
                if cells.options.decimal_mark == ",":
                    columns[name] = columns[name].str.replace(r"^([-+]?\d+),(\d+)$", "$1.$2")
            elif role == "label" and name in self.compared:
                columns[name] = self.compared[name].with_named_words(columns[name], cells.form_of(name))
            elif role not in ("label", "copy"):
                columns[name] = typed(columns[name], cells, self.kinds, role == "time")
            if role == "time":
                columns[name] = clock(columns[name], cells)
        return pl.DataFrame(columns)

    def finish(self) -> None:
        """Refuse what only the whole of the rows can show to be wrong."""
        if self.where:
            self.where.check_padding()

    def keys(self, cells: Cells) -> pl.DataFrame:
        """The frame with its keys typed. This comes last, so that rows which are left out have no say."""
        return cells.frame.with_columns(key.read(cells) for key in self._keys) if self._keys else cells.frame
