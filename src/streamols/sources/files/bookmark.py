"""A place in some files, with what shows that they are still the same files, read in the same way."""

import hashlib
import os
import uuid
from dataclasses import asdict

from ...provenance import INPUTS, UNFINISHED, Notes, of_inputs
from ..read_options import ReadOptions
from ..source import Columns, changed_setting

NOTE = "streamols.checkpoint"
_END_BYTES = 1 << 16


def token(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:16]


def _fingerprint(path: str) -> Notes:
    """Enough to notice a changed file without reading it all: its size, its time, and both its ends."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        ends = file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        digest = hashlib.sha256(ends + file.read(_END_BYTES)).hexdigest()[:16]
    return {
        "name": os.path.basename(path),
        "size": status.st_size,
        "modified": status.st_mtime_ns,
        "ends": digest,
    }


def is_unfinished(notes: Notes) -> bool:
    """Whether a model may lack some rows of its files. Format version 1 shows only the offset reached."""
    saved = notes.get(NOTE, {})
    if UNFINISHED in notes or not saved.get("inputs"):
        return bool(notes.get(UNFINISHED))
    place = saved["position"] or {}
    return (place.get("file"), place.get("offset")) != (len(saved["inputs"]) - 1, saved["inputs"][-1]["size"])


class Bookmark:
    """`paths` is None for pipes, in which there is no place to go back to."""

    def __init__(self, paths: list[str] | None, options: ReadOptions) -> None:
        self._paths, self._options = paths or [], options
        self._inputs = list(map(_fingerprint, paths)) if paths else None
        self.tokens: dict[str, list[str]] = {} if paths else {token(uuid.uuid4()): []}
        """A token for the rows taken from each file, with the tokens of any readings that hold all those rows."""
        for path, file in zip(self._paths, self._inputs or (), strict=True):
            taken, *wider = dict.fromkeys(
                token(os.path.realpath(path), file["size"], file["ends"], skipped, options.sheet, where)
                for skipped in (options.skipped, [])
                for where in (options.where, None)
            )
            self.tokens[taken] = wider

    def _settings(self, columns: Columns) -> Notes:
        named = {role: name for name, role in columns.items()}
        settings = asdict(self._options) | {"weights": named.get("weight"), "time": named.get("time")}
        return {name: list(v) if isinstance(v, tuple | range) else v for name, v in settings.items()}

    def notes(self, columns: Columns, before: Notes, place: Notes | None, is_finished: bool) -> Notes:
        return {
            NOTE: {"settings": self._settings(columns), "inputs": self._inputs, "position": place},
            **({} if INPUTS in before else of_inputs(self.tokens)),
            UNFINISHED: bool(self._inputs) and not is_finished,
        }

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        if (saved := position.get(NOTE)) is None:
            return "it is a saved model, but not a checkpoint"
        if change := changed_setting(saved["settings"], self._settings(columns)):
            return change
        theirs, ours = saved["inputs"], self._inputs
        if theirs == ours:
            return None
        if theirs is None or ours is None:
            return f"it was made from {'files' if theirs else 'a pipe'}"
        if len(theirs) != len(ours):
            return f"the number of input files has changed from {len(theirs)} to {len(ours)}"
        return f"{next(p for p, old, new in zip(self._paths, theirs, ours, strict=True) if old != new)} has changed"
