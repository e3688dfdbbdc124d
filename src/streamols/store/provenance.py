"""Which rows a model has counted: offsets of logs, or whole inputs. The record is saved in its notes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..data.values import whole_number
from ..errors import MergeError, StateError

Notes = dict[str, Any]

OFFSETS = "streamols.offsets"
INPUTS = "streamols.inputs"  # a token for each file, pipe or state that the model holds
WIDER = "streamols.wider"  # for the token of part of a file, those of the readings that hold all its rows
SAMPLE = "streamols.sample"  # of the rows taken from parts of files: the least hashes of their places
REMOVED = "streamols.removed"  # those of the inputs that have been taken back
WEIGHTS = "streamols.weights"  # the column that held the weights
WHERE = "streamols.where"  # the conditions that chose the rows, for the summary
UNFINISHED = "streamols.unfinished"  # true while some rows of those files are not yet in it
CLOSED = "streamols.closed"  # why a reading cannot go on from this state, if it cannot
_SAMPLE_SIZE = 256
_BATCHES = "batches of "  # starts the name of a log whose offsets are batch ids; no topic has a space


class Log(NamedTuple):
    """One partition of a topic. `identity` tells apart topics of one name, such as those of two clusters."""

    topic: str
    partition: int
    identity: str

    def __str__(self) -> str:
        if self.topic.startswith(_BATCHES):
            return f"the {self.topic}"
        return f"topic {self.topic!r}, partition {self.partition}"


class Span(NamedTuple):
    """The offsets from `start` up to but not including `stop`, and how many of their messages were no rows."""

    start: int
    stop: int
    malformed: int = 0
    tombstones: int = 0


Coverage = Mapping[Log, list[Span]]


def recorded(notes: Notes, topic: str | None = None) -> Coverage:
    try:
        return {
            Log(str(name), int(partition), str(identity)): [Span(*map(int, span)) for span in spans]
            for (name, partition, identity), spans in notes.get(OFFSETS, ())
            if topic in (None, name)
        }
    except (TypeError, ValueError, OverflowError) as error:
        raise StateError(f"the model's note {OFFSETS!r} is not a record of offsets") from error


def spans(notes: Notes, topic: str | None = None) -> list[Span]:
    return [span for of_log in recorded(notes, topic).values() for span in of_log]


def of_batch(batch_id: int | tuple[str, int]) -> Notes:
    """The notes of a model that holds one batch: its number, or its stream's name and its number."""
    stream, number = batch_id if isinstance(batch_id, tuple) and len(batch_id) == 2 else ("", batch_id)
    number = whole_number("batch_id", number, 0)
    return noted_with({}, {Log(f"{_BATCHES}stream {str(stream)!r}", 0, ""): [Span(number, number + 1)]})


def has_counted(notes: Notes, batch: Notes) -> bool:
    """Whether a model with these notes holds the batch that `of_batch` describes."""
    return any(
        held.start <= span.start < held.stop
        for log, [span] in recorded(batch).items()
        for held in recorded(notes).get(log, ())
    )


def _listed(notes: Notes, name: str = INPUTS) -> set[Any]:
    items = notes.get(name, [])
    if not isinstance(items, list) or not {int if name == SAMPLE else str}.issuperset(map(type, items)):
        raise StateError(f"the model's note {name!r} is not a record of inputs")
    return set(items)


def of_inputs(tokens: Mapping[str, list[str]], sample: list[int]) -> Notes:
    """The notes of a model that holds these inputs. Each token comes with those of any wider readings."""
    parts = {token: wider for token, wider in tokens.items() if wider}
    return {INPUTS: sorted(tokens)} | ({WIDER: parts, SAMPLE: sample} if parts else {})


def sampled(sample: list[int], file: str, rows: np.ndarray) -> list[int]:
    """A sample, with some more rows of the file that has this token. rows: (n,), their numbers in the file.

    Every model keeps the least of the same hashes, so two samples share one only if a row is in both models. The
    sample of a small part is whole; those of large parts may miss an overlap of under about 2% of the larger.
    """
    hashes = (rows.astype(np.uint64) + np.uint64(int(file, 16))) * np.uint64(0x9E3779B97F4A7C15) >> 11
    hashes = hashes[hashes < sample[-1]] if len(sample) == _SAMPLE_SIZE else hashes
    least = np.partition(hashes, _SAMPLE_SIZE)[:_SAMPLE_SIZE] if len(hashes) > _SAMPLE_SIZE else hashes
    return sorted({*sample, *least.tolist()})[:_SAMPLE_SIZE]


def _holds_part(whole: Notes, part: Notes) -> bool:
    """Whether `part` has some rows of a file that `whole` has, and has not taken back."""
    held, wider = _listed(whole), part.get(WIDER, {})
    return any(held.intersection(wider.get(token, ())) for token in _listed(part) - _listed(whole, REMOVED))


def is_tracked(notes: Notes) -> bool:
    """Whether these notes say which rows a model holds, so that a merge must go through `joined`."""
    return OFFSETS in notes or INPUTS in notes or WHERE in notes


def joined(ours: Notes, theirs: Notes, verb: str = "merge") -> Notes:
    """The notes that a sum gains. Raises `MergeError` if some rows are in both models."""
    is_shared = any(_listed(ours, name) & _listed(theirs, name) for name in (INPUTS, SAMPLE))
    if is_shared or _holds_part(ours, theirs) or _holds_part(theirs, ours):
        raise MergeError(f"cannot {verb}: some rows of one input are in both, and would count twice")
    gained = noted_with(ours, recorded(theirs)) if OFFSETS in theirs else {}
    for name in theirs.keys() & {INPUTS, SAMPLE, WHERE}:
        union = sorted(_listed(ours, name) | _listed(theirs, name))
        gained[name] = union[:_SAMPLE_SIZE] if name == SAMPLE else union
    if WIDER in theirs:
        gained[WIDER] = ours.get(WIDER, {}) | theirs[WIDER]
    return gained | ({UNFINISHED: True} if theirs.get(UNFINISHED) else {})


def without(ours: Notes, theirs: Notes) -> Notes:
    """The notes that change in a difference. Its inputs may be added again; a log's offsets stay read."""
    held, leaving, removed = _listed(ours), _listed(theirs), _listed(ours, REMOVED)
    if (leaving & removed) - held:
        raise MergeError("cannot subtract: the rows of one input have been taken back already")
    sample = sorted(_listed(ours, SAMPLE) - _listed(theirs, SAMPLE))
    changed = {INPUTS: sorted(held - leaving), REMOVED: sorted(removed | leaving), SAMPLE: sample}
    return changed if leaving else {}


def noted_with(notes: Notes, more: Coverage) -> Notes:
    """The note of the offsets in `notes` and `more` together. An offset that is in both is refused."""
    union = dict(recorded(notes))
    for log, added in more.items():
        union[log] = _joined(log, [*union.get(log, ()), *added])
    return {OFFSETS: [[list(log), list(map(list, held))] for log, held in sorted(union.items()) if held]}


def _joined(log: Log, pieces: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(pieces):
        if not merged or merged[-1].stop < span.start:
            merged.append(span)
        elif (last := merged[-1]).stop == span.start:
            skipped = last.malformed + span.malformed, last.tombstones + span.tombstones
            merged[-1] = Span(last.start, span.stop, *skipped)
        elif span.start < span.stop:  # an empty span only marks where a consumer began
            raise MergeError(
                f"cannot merge: offsets {span.start} to {min(last.stop, span.stop) - 1} of {log} "
                "are in both models, and would count twice"
            )
    return merged
