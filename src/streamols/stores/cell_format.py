"""A store as one self-contained value of bytes for each key. See "Tables of states" in docs/state-format.md."""

from __future__ import annotations

import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .. import storage
from ..errors import StateError
from ..inputs.values import Cell, Saved
from .arrays import Arrays
from .store import Store

MAGIC, VERSION = b"SOLS", 1
_START = struct.Struct("<4sHI")  # the magic, the version and the length of the header
_CHECKSUM_BYTES = 4
_FOREIGN = "is not a state from to_table(), or has been cut short"


def _columns_of(saved: Saved, count: int) -> dict[str, np.ndarray]:
    """The arrays of an export that have a row for each key."""
    dropped = np.zeros(count, np.int64)
    dropped[saved["dropped"][:, 0]] = saved["dropped"][:, 1]
    columns = {name: saved[name] for name in ("cells", "squared", "clock") if len(saved[name])} | {
        "dropped": dropped
    }
    columns |= {"marks": saved["clocks"]["marks"]} if "clocks" in saved else {}
    return columns | ({"wear": saved["wear"]["table"]} if "wear" in saved else {})


def _record_type(fields: list[list[Cell]]) -> np.dtype:
    return np.dtype(
        [
            (name, "<f8" if name in ("cells", "squared", "wear") else "<i8", tuple(shape))
            for name, shape in fields
        ]
    )


def cells_of(store: Store, description: Saved) -> list[bytes]:
    """Each key's value. `description` is that of the model, and the store is one that no other thread can reach."""
    count, header = (
        len(store.keys),
        description | {"ledger": store.backend.schema.ledger.without_counts().export()},
    )
    if type(store.backend) is Arrays and count:
        saved = store.export()
        columns = _columns_of(saved, count)
        fields = [[name, list(array.shape[1:])] for name, array in columns.items()]
        header |= {"names": saved["names"], "fields": fields, "worn": saved.get("wear", {}).get("names")}
        records = np.empty(count, _record_type(fields))
        for name, array in columns.items():
            records[name] = array
        bodies = records.view(f"V{records.itemsize}").tolist()
    else:
        bodies = [
            storage.encode(store.take(np.array([code])).export() | {"keys": [0]}) for code in range(count)
        ]
    text = storage.to_json(header, {})
    start = _START.pack(MAGIC, VERSION, len(text)) + text
    seed = zlib.crc32(start)
    return [
        b"".join((start, body, zlib.crc32(body, seed).to_bytes(_CHECKSUM_BYTES, "little"))) for body in bodies
    ]


def _by_header(values: Sequence[Cell]) -> dict[bytes, list[int]]:
    """The rows that have each start and header, once every checksum is seen to be right."""
    rows, start = defaultdict[bytes, list[int]](list), b"?"
    for row, value in enumerate(values):
        if (
            not isinstance(value, bytes | bytearray | memoryview)
            or len(value) < _START.size + _CHECKSUM_BYTES
        ):
            raise StateError(f"row {row} of the table {_FOREIGN}")
        if zlib.crc32(value) != 0x2144DF1C:  # as it is of any bytes that end with their own CRC
            problem = "has been altered: its checksum does not match" if value[:4] == MAGIC else _FOREIGN
            raise StateError(f"row {row} of the table {problem}")
        if value[: len(start)] != start:
            magic, version, length = _START.unpack_from(value)
            if magic != MAGIC or not version:
                raise StateError(f"row {row} of the table {_FOREIGN}")
            if version > VERSION:
                raise StateError(
                    f"the table has format version {version}, and this release reads {VERSION}: upgrade streamols"
                )
            own = rows[start := bytes(value[: _START.size + length])]
        own.append(row)
    return rows


def stores_in(values: Sequence[Cell], blank: Callable[[Saved], Store]) -> Iterator[tuple[list[int], Store]]:
    """Some of the rows, and a store of their states in which the keys are 0, 1, ... `blank` takes a header."""
    for start, rows in _by_header(values).items():
        header, bodies = (
            storage.from_json(start[_START.size :], {}),
            [values[row][len(start) : -_CHECKSUM_BYTES] for row in rows],
        )
        if "fields" not in header:
            total = blank(header)
            for place, body in enumerate(bodies):
                total.merge(blank(header).restored(storage.decode(body)[1] | {"keys": [place]}))
            yield rows, total
            continue
        records = np.frombuffer(b"".join(bodies), _record_type(header["fields"]))
        fields, dropped = (
            {name: records[name] for name, _ in header["fields"]},
            np.flatnonzero(records["dropped"]),
        )
        saved = {"squared": fields["cells"][:0], "clock": dropped[:0], "names": header["names"], **fields}
        saved |= {"keys": range(len(rows)), "dropped": np.column_stack([dropped, fields["dropped"][dropped]])}
        saved["ledger"] = header["ledger"] | {"n_missing": int(fields["dropped"].sum())}
        if "marks" in fields:
            shared = np.full(2, fields["marks"][:, 1].max())
            saved["clocks"] = {"marks": fields["marks"], "shared": shared, "waiting": [], "doubts": []}
        if "wear" in fields:
            saved["wear"] = {"names": header["worn"], "table": fields["wear"]}
        yield rows, blank(header).restored(saved)
