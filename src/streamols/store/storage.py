"""The state format: safetensors holding arrays, a JSON manifest and a checksum. See docs/state-format.md."""

import datetime as dt
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
import safetensors.numpy

from ..data.values import Cell, Saved
from ..errors import StateError

FORMAT, VERSION = "streamols", 3
_IS_WINDOWS, _READER_PATIENCE = os.name == "nt", 30.0  # seconds
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_FOREIGN = "this is not a streamols state, or it has been cut short"

# What JSON lacks is written as {"$tag": text or list}. A datetime is a date, so it comes first.
_AS_THEY_ARE = {str, int, float, bool, type(None)}
_TAGGED: dict[str, tuple[type, Callable[[Cell], Cell], Callable[[Cell], Cell]]] = {
    "$tuple": (tuple, list, tuple),
    "$datetime": (dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "$date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "$time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "$timedelta": (dt.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda t: dt.timedelta(*t)),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
    "$decimal": (Decimal, str, Decimal),
    "$uuid": (uuid.UUID, str, uuid.UUID),
}


def _flatten(value: Cell, arrays: dict[str, np.ndarray]) -> Cell:
    if isinstance(value, dict):
        return {key: v if type(v) in _AS_THEY_ARE else _flatten(v, arrays) for key, v in value.items()}
    if isinstance(value, list):
        return [item if type(item) in _AS_THEY_ARE else _flatten(item, arrays) for item in value]
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {"$array": name}
    if isinstance(value, (str, int, float, np.number, np.bool_)):
        return value.item() if isinstance(value, np.generic) else value
    for tag, (kind, write, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: _flatten(write(value), arrays)}
    rule = "names and keys must be text, numbers, times or tuples of those"
    raise StateError(f"{value!r} cannot be saved: {rule}")


def _checksum(arrays: dict[str, np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {list(array.shape)}\n".encode())
        digest.update(array.data)
    return digest.digest()


def to_json(content: Saved, arrays: dict[str, np.ndarray]) -> bytes:
    """The text of a tree of dicts, lists and names. Any arrays in it are put in `arrays`."""
    return _ENCODER.encode(_flatten(content, arrays)).encode()


def from_json(text: bytes, arrays: dict[str, np.ndarray]) -> Saved:
    def untag(fields: Saved) -> Cell:
        tag, value = next(iter(fields.items()), ("", ""))
        # Each array is used once, so a small file cannot stand for many large states.
        return arrays.pop(value) if tag == "$array" else _TAGGED[tag][2](value) if tag in _TAGGED else fields

    return json.loads(text, object_hook=untag)


def encode(content: Saved) -> bytes:
    """Bytes for a tree of dicts, lists, names and arrays."""
    arrays: dict[str, np.ndarray] = {}
    manifest = to_json({"format": FORMAT, "version": VERSION, "content": content}, arrays)
    arrays["manifest"] = np.frombuffer(manifest, np.uint8)
    return safetensors.numpy.save({**arrays, "checksum": np.frombuffer(_checksum(arrays), np.uint8)})


def unpack(data: bytes) -> tuple[bytes, dict[str, np.ndarray]]:
    """The manifest and the other arrays, once the checksum is seen to be right."""
    try:
        # safetensors holds every array to the bytes that are really there, whatever the header claims.
        arrays = safetensors.numpy.load(bytes(data))
        checksum, manifest = arrays.pop("checksum"), arrays["manifest"].tobytes()
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise StateError(_FOREIGN) from error
    if checksum.tobytes() != _checksum(arrays):
        raise StateError("the state has been altered: its checksum does not match")
    del arrays["manifest"]
    return manifest, arrays


def decode(manifest: bytes, arrays: dict[str, np.ndarray]) -> tuple[int, Saved]:
    """The format's version, and the tree."""
    try:
        heading = from_json(manifest, arrays)
        name, version, content = heading["format"], int(heading["version"]), heading["content"]
    except (KeyError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError) as error:
        raise StateError("the state's manifest is malformed") from error
    if name != FORMAT or version < 1 or not isinstance(content, dict):
        raise StateError(_FOREIGN)
    refuse_newer("state", version, VERSION)
    return version, content


def refuse_newer(what: str, version: int, known: int) -> None:
    if version > known:
        problem = f"the {what} has format version {version}, and this release reads {known}"
        raise StateError(f"{problem}: upgrade streamols")


def starts_as_state(start: bytes) -> bool:
    """Given a file's first nine bytes: the length of a header that is far under 2⁴⁰, and then its JSON."""
    return start[5:] == b"\0\0\0{"


def read(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        if not starts_as_state(start := file.read(9)):  # before reading what may be a huge data file
            raise StateError(_FOREIGN)
        return start + file.read()


def _replace(draft: Path, target: Path) -> None:
    """Windows refuses to replace a file while a reader has it open, so wait for the reader."""
    deadline = time.monotonic() + _READER_PATIENCE * _IS_WINDOWS
    while True:
        try:
            return os.replace(draft, target)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)


def write(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file so that a crash or a full disk leaves either the old one or the new one."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
    # The rename lasts only once its folder is flushed. Windows and some mounts cannot, but the save is good.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
