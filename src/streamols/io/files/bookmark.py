"""A place in some files, with what shows that they are still the same files, read in the same way."""

import hashlib
import os
import uuid
from dataclasses import fields

import numpy as np

from ...store.provenance import INPUTS, SAMPLE, UNFINISHED, Notes, of_inputs, sampled
from ..source import Columns, ReadOptions, SourceBatch, changed_setting
from .finding import Place

OFFSETS = "streamols.checkpoint"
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
    saved = notes.get(OFFSETS, {})
    if UNFINISHED in notes or not saved.get("inputs"):
        return bool(notes.get(UNFINISHED))
    place = saved["position"] or {}
    return (place.get("file"), place.get("offset")) != (len(saved["inputs"]) - 1, saved["inputs"][-1]["size"])


def is_from_0_2(notes: Notes) -> bool:
    """Whether a checkpoint was begun by release 0.2 or earlier, which sorted files as text and read whole archives."""
    return OFFSETS in notes and "members" not in notes[OFFSETS]


class Bookmark:
    """`places` is empty for pipes, in which there is no place to go back to."""

    def __init__(self, places: list[Place], options: ReadOptions) -> None:
        self._places, self._options = places, options
        files = {path: _fingerprint(path) for path in dict.fromkeys(place.path for place in places)}
        self._paths, self._inputs = list(files), list(files.values()) or None
        self.tokens: dict[str, list[str]] = {} if places else {token(uuid.uuid4()): []}
        """A token for the rows taken from each file, with the tokens of any readings that hold all those rows."""
        self.sample: list[int] = []
        self._sampled: dict[Place, str] = {}  # the token of the whole, for each input that is read in part
        for place in places:
            file = os.path.realpath(place.path), files[place.path]["size"], files[place.path]["ends"]
            taken, *wider = dict.fromkeys(
                token(*file, skipped, options.sheet, where, *member)
                for member in ([place.member] if place.member else [], [])
                for skipped in (options.skipped, [])
                for where in (options.where_id, None)
            )
            self.tokens[taken] = wider
            if options.skipped or options.where is not None:
                self._sampled[place] = token(*file, options.sheet, place.member)

    def add_to_sample(self, place: Place, batch: SourceBatch) -> None:
        if place in self._sampled:
            self.sample = sampled(self.sample, self._sampled[place], np.asarray(batch.rows))

    def _settings(self, columns: Columns) -> Notes:
        named = {role: name for name, role in columns.items()}
        settings = {field.name: getattr(self._options, field.name) for field in fields(self._options)}
        settings.update(where=self._options.where_id, weights=named.get("weight"), time=named.get("time"))
        return {name: list(v) if isinstance(v, tuple | range) else v for name, v in settings.items()}

    @property
    def _members(self) -> str:
        return token([place.member for place in self._places])

    def notes(self, columns: Columns, before: Notes, place: Notes | None, is_finished: bool) -> Notes:
        saved = {"settings": self._settings(columns), "inputs": self._inputs, "position": place}
        return {
            OFFSETS: saved if is_from_0_2(before) else saved | {"members": self._members},
            **({} if INPUTS in before else of_inputs(self.tokens, [])),
            **({SAMPLE: self.sample} if self._sampled else {}),
            UNFINISHED: bool(self._inputs) and not is_finished,
        }

    def mismatch(self, columns: Columns, position: Notes) -> str | None:
        if (saved := position.get(OFFSETS)) is None:
            return "it is a saved model, but not a checkpoint"
        if change := changed_setting(saved["settings"], self._settings(columns)):
            return change
        theirs, ours = saved["inputs"], self._inputs
        if theirs == ours:
            is_same = saved.get("members", self._members) == self._members
            return None if is_same else "it was made from other members of a zip archive"
        if theirs is None or ours is None:
            return f"it was made from {'files' if theirs else 'a pipe'}"
        if len(theirs) != len(ours):
            return f"the number of input files has changed from {len(theirs)} to {len(ours)}"
        return f"{next(p for p, old, new in zip(self._paths, theirs, ours, strict=True) if old != new)} has changed"
