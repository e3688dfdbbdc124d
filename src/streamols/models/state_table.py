"""A `Grouped` as a table: its key columns, and one binary column of states. See docs/state-format.md."""

from __future__ import annotations

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat

import numpy as np

from ..data.key_index import KeyIndex
from ..data.keys import factorize_keys
from ..data.ledger import NO_ENTRIES
from ..data.tables import STATE, Table, library_of
from ..data.values import Cell, Data, Name, Saved
from ..errors import DataError, MergeError, StateError, StreamolsError
from ..store import storage
from ..threads import refuse_past_memory
from . import migration
from .model import Model, described, key_names, refusing_damage, with_store
from .store import Store

MAGIC, VERSION = b"SOLS", 2
_START = struct.Struct("<4sHI")  # the magic, the version and the length of the header
_SEALED = 0x2144DF1C  # the CRC-32 of any bytes that end with their own
_CHUNK_BYTES = 2**19  # of records handled at once, so that they stay in the cache
_FOREIGN = "is not a state from to_table(), or has been cut short"


def _record_type(start: bytes, fields: list[Cell]) -> np.dtype:
    """`fields` has each column's name, type and shape."""
    if {kind for _, kind, _ in fields} - {"<f8", "<i8"}:
        raise StateError("a state's header names a type of number that it may not hold")
    body = [(name, kind, tuple(shape)) for name, kind, shape in fields]
    return np.dtype([("start", f"V{len(start)}"), *body, ("checksum", "<u4")])


def _start(header: Saved) -> bytes:
    text = storage.to_json(header, {})
    return _START.pack(MAGIC, VERSION, len(text)) + text


def _chunks(count: int, record: np.dtype) -> Iterator[slice]:
    step = _CHUNK_BYTES // record.itemsize + 1
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def values_of(store: Store, description: Saved) -> list[bytes]:
    """Each key's value. `description` is that of the model, and the caller holds the store's lock."""
    table, blank = store.compact(), NO_ENTRIES.export()
    count, ledger = table.count, table.schema.ledger.without_counts().export()
    header = description | {"ledger": {name: entry for name, entry in ledger.items() if entry != blank[name]}}
    (columns, others), values = table.export_numbers(), [b""] * count
    fields = [[name, array.dtype.str, list(array.shape[1:])] for name, array in columns.items()]
    start = _start(header | {"names": list(table.names), "fields": fields})
    record, seed = _record_type(start, fields), zlib.crc32(start)
    refuse_past_memory(count * record.itemsize, f"a table of {count:,} states")
    for chunk in _chunks(count if columns else 0, record):
        records = np.empty(chunk.stop - chunk.start, record)
        records["start"] = start
        for name, array in columns.items():
            records[name] = array[chunk]
        bodies = records.view(np.uint8).reshape(len(records), -1)[:, len(start) : -4]
        each = bodies.view(f"V{bodies.shape[1]}")[:, 0].tolist()
        records["checksum"] = list(map(zlib.crc32, each, repeat(seed)))
        values[chunk] = records.view(f"V{record.itemsize}").tolist()
    start = _start(header)
    for code in others.tolist():
        value = start + storage.encode(store.take(np.array([code])).export() | {"keys": [0]})
        values[code] = value + zlib.crc32(value).to_bytes(4, "little")
    return values


def _start_of(value: Cell, row: int) -> bytes:
    """The start and the header of a value whose checksum is right."""
    if not isinstance(value, bytes | bytearray) or not value.startswith(MAGIC) or len(value) < _START.size:
        raise StateError(f"row {row} of the table {_FOREIGN}")
    if zlib.crc32(value) != _SEALED:
        raise StateError(f"row {row} of the table has been altered: its checksum does not match")
    _, version, length = _START.unpack_from(value)
    storage.refuse_newer("table", version, VERSION)
    return bytes(value[: _START.size + length])


def _by_header(values: Sequence[Cell]) -> dict[bytes, list[int]]:
    """The rows that have each start and header, once every checksum is seen to be right."""
    rows, start, alike = defaultdict[bytes, list[int]](list), b"", list[int]()
    for row, value in enumerate(values):
        if not (alike and type(value) is bytes and value.startswith(start) and zlib.crc32(value) == _SEALED):
            alike = rows[start := _start_of(value, row)]
        alike.append(row)
    return rows


def _fields_in(values: Sequence[bytes], record: np.dtype) -> dict[str, np.ndarray]:
    if set(map(len, values)) != {record.itemsize}:
        raise StateError("a state's length is not what its header says")
    fields = {name: np.empty(len(values), record[name]) for name in (record.names or ())[1:-1]}
    for chunk in _chunks(len(values), record):
        records = np.frombuffer(b"".join(values[chunk]), record)
        for name, array in fields.items():
            array[chunk] = records[name]
    return fields


def _store_of(values: Sequence[bytes], start: bytes, header: Saved, store: Store) -> Store:
    """A blank store, once it has the states of values that share a start, under the keys 0, 1, ..."""
    if "fields" not in header:
        for place, value in enumerate(values):
            version, saved = storage.decode(*storage.unpack(value[len(start) : -4]))
            store.merge(migration.restore(Store(store.spec, store.by), saved | {"keys": [place]}, version))
        return store
    fields = _fields_in(values, _record_type(start, migration.table_fields(header)))
    ledger = NO_ENTRIES.export() | header["ledger"] | {"n_missing": int(np.sum(fields.get("dropped", 0)))}
    saved = {"names": header["names"], "keys": range(len(values)), "ledger": ledger}
    return store.restored(saved | migration.table_columns(header, fields))


def model_of(data: Data, by: Sequence[Name] | None) -> Model:
    """The `Grouped` of a table's states, keyed by these of its columns, or else by those that it was made with."""
    if not hasattr(data, "__getitem__") or isinstance(data, str | list) or hasattr(type(data), "explain"):
        advice = "read, collect or concatenate it first"
        raise StreamolsError(f"from_table takes one table in memory, not a {type(data).__name__}; {advice}")
    if STATE not in (table := Table(data)).positions:
        raise DataError("it holds the states, but the table has no such column", STATE)
    column = table.column(STATE)
    column = column.to_pylist() if library_of(column) == "pyarrow" else column
    values = column.to_list() if hasattr(column, "to_list") else list(column)
    if not (rows_of := _by_header(values)):
        raise StateError("the table has no rows, so nothing says what model its states are of")
    with refusing_damage(but=MergeError):
        headers = {start: storage.from_json(start[_START.size :], {}) for start in rows_of}
        model, *others = map(described, headers.values())
        for difference in chain(*map(model.differences, others)):
            raise MergeError(f"the table has states of models that differ in {difference}")
        store = Store(model.spec, [STATE])  # whose keys are the rows of the table
        for start, rows in rows_of.items():
            chosen = [values[row] for row in rows] if others else values
            part = _store_of(chosen, start, headers[start], Store(model.spec, [STATE]))
            part.table.keys = KeyIndex(rows)
            if store.table.count:
                store.merge(part)
            else:
                store = part
    columns = by or [name if name in table.positions else str(name) for name in key_names(model)]
    (codes, keys), by = factorize_keys(table, columns, drop=False), by or key_names(model)
    if others or len(keys) < len(codes):
        return with_store(model, store.rolled_up(codes[np.array(store.table.keys.keys())], keys, by))
    store.by, store.table.keys = by, KeyIndex(keys)
    return with_store(model, store)
