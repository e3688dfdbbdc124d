"""A store as one self-contained value of bytes for each key. See "Tables of states" in docs/state-format.md."""

from __future__ import annotations

import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import numpy as np

from .. import storage
from ..errors import StateError
from ..inputs.ledger import NO_ENTRIES
from ..inputs.values import Cell, Saved
from ..machine import refuse_past_memory
from ..stores.arrays import Arrays
from ..stores.store import Store

MAGIC, VERSION = b"SOLS", 1
_START = struct.Struct("<4sHI")  # the magic, the version and the length of the header
_SEALED = 0x2144DF1C  # the CRC-32 of any bytes that end with their own
_CHUNK_BYTES = 2**19  # of records handled at once, so that they stay in the cache
_FOREIGN = "is not a state from to_table(), or has been cut short"


def _columns_of(saved: Saved, count: int) -> dict[str, np.ndarray]:
    """The arrays of an export that have a row for each key."""
    dropped = np.zeros(count, np.int64)
    dropped[saved["dropped"][:, 0]] = saved["dropped"][:, 1]
    columns = {name: saved[name] for name in ("cells", "squared", "clock") if len(saved[name])}
    columns |= {"marks": saved["clocks"]["marks"]} if "clocks" in saved else {}
    return columns | {"dropped": dropped} | ({"wear": saved["wear"]["table"]} if "wear" in saved else {})


def _record_type(start: bytes, fields: Saved) -> np.dtype:
    kinds = dict.fromkeys(("cells", "squared", "wear"), "<f8")
    body = [(name, kinds.get(name, "<i8"), tuple(shape)) for name, shape in fields.items()]
    return np.dtype([("start", f"V{len(start)}"), *body, ("checksum", "<u4")])


def _start(header: Saved) -> bytes:
    text = storage.to_json(header, {})
    return _START.pack(MAGIC, VERSION, len(text)) + text


def _chunks(count: int, record: np.dtype) -> Iterator[slice]:
    step = _CHUNK_BYTES // record.itemsize + 1
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def cells_of(store: Store, description: Saved) -> list[bytes]:
    """Each key's value. `description` is that of the model, and the caller holds the store's lock."""
    count, blank = len(store.keys), NO_ENTRIES.export()
    ledger = store.backend.schema.ledger.without_counts().export()
    header = description | {"ledger": {name: entry for name, entry in ledger.items() if entry != blank[name]}}
    if type(store.backend) is not Arrays or not count:
        start, exports = _start(header), (store.take(np.array([code])).export() for code in range(count))
        unsealed = (start + storage.encode(saved | {"keys": [0]}) for saved in exports)
        return [value + zlib.crc32(value).to_bytes(4, "little") for value in unsealed]
    saved, values = store.export(), list[bytes]()
    columns = _columns_of(saved, count)
    header |= {"names": saved["names"], "fields": {name: list(a.shape[1:]) for name, a in columns.items()}}
    start = _start(header | ({"worn": saved["wear"]["names"]} if "wear" in saved else {}))
    record, seed = _record_type(start, header["fields"]), zlib.crc32(start)
    refuse_past_memory(count * record.itemsize, f"a table of {count:,} states")
    body = np.dtype(
        {
            "names": ["body"],
            "formats": [f"V{record.itemsize - len(start) - 4}"],
            "offsets": [len(start)],
            "itemsize": record.itemsize,
        }
    )
    for chunk in _chunks(count, record):
        records = np.empty(chunk.stop - chunk.start, record)
        records["start"] = start
        for name, array in columns.items():
            records[name] = array[chunk]
        records["checksum"] = list(map(zlib.crc32, records.view(body)["body"].tolist(), repeat(seed)))
        values += records.view(f"V{record.itemsize}").tolist()
    return values


def _start_of(value: Cell, row: int) -> bytes:
    """The start and the header of a value whose checksum is right."""
    if not isinstance(value, bytes | bytearray) or not value.startswith(MAGIC) or len(value) < _START.size:
        raise StateError(f"row {row} of the table {_FOREIGN}")
    if zlib.crc32(value) != _SEALED:
        raise StateError(f"row {row} of the table has been altered: its checksum does not match")
    _, version, length = _START.unpack_from(value)
    if version > VERSION:
        raise StateError(
            f"the table has format version {version}, and this release reads {VERSION}: upgrade streamols"
        )
    return bytes(value[: _START.size + length])


def _by_header(values: Sequence[Cell]) -> dict[bytes, list[int]]:
    """The rows that have each start and header, once every checksum is seen to be right."""
    rows, start, own = defaultdict[bytes, list[int]](list), b"", list[int]()
    for row, value in enumerate(values):
        if not (own and type(value) is bytes and value.startswith(start) and zlib.crc32(value) == _SEALED):
            own = rows[start := _start_of(value, row)]
        own.append(row)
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


def stores_in(values: Sequence[Cell], blank: Callable[[Saved], Store]) -> Iterator[tuple[list[int], Store]]:
    """Some of the rows, and a store of their states in which the keys are 0, 1, ... `blank` takes a header."""
    for start, rows in _by_header(values).items():
        header = storage.from_json(start[_START.size :], {})
        store, own = blank(header), values if len(rows) == len(values) else [values[row] for row in rows]
        if "fields" not in header:
            for place, value in enumerate(own):
                saved = storage.decode(*storage.unpack(value[len(start) : -4]))[1]
                store.merge(Store(store.spec, store.by).restored(saved | {"keys": [place]}))
            yield rows, store
            continue
        fields = _fields_in(own, _record_type(start, header["fields"]))
        dropped = np.flatnonzero(fields["dropped"])
        saved = {"squared": fields["cells"][:0], "clock": dropped[:0], "names": header["names"], **fields}
        saved |= {"keys": range(len(rows)), "dropped": np.column_stack([dropped, fields["dropped"][dropped]])}
        saved["ledger"] = NO_ENTRIES.export() | header["ledger"] | {"n_missing": int(fields["dropped"].sum())}
        if "marks" in fields:
            shared = np.full(2, fields["marks"][:, 1].max())
            saved["clocks"] = {"marks": fields["marks"], "shared": shared, "waiting": [], "doubts": []}
        if "wear" in fields:
            saved["wear"] = {"names": header["worn"], "table": fields["wear"]}
        yield rows, store.restored(saved)
