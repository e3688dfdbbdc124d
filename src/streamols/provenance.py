"""Which offsets of which logs a model has counted. The record is a note, so it is saved with the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .errors import MergeError, StateError

NOTE = "streamols.offsets"


class Log(NamedTuple):
    """One partition of a topic. `identity` tells apart topics of one name, such as those of two clusters."""

    topic: str
    partition: int
    identity: str

    def __str__(self) -> str:
        return f"topic {self.topic!r}, partition {self.partition}"


class Span(NamedTuple):
    """The offsets from `start` up to but not including `stop`, and how many of their messages were bad."""

    start: int
    stop: int
    malformed: int = 0


Coverage = Mapping[Log, list[Span]]


def recorded(notes: Mapping[str, Any]) -> Coverage:
    try:
        return {
            Log(str(topic), int(partition), str(identity)): [Span(*map(int, span)) for span in spans]
            for (topic, partition, identity), spans in notes.get(NOTE, ())
        }
    except (TypeError, ValueError, OverflowError) as error:
        raise StateError(f"the model's note {NOTE!r} is not a record of offsets") from error


def is_tracked(notes: Mapping[str, Any]) -> bool:
    """Whether these notes say which rows a model holds, so that a merge must go through `joined`."""
    return NOTE in notes


def joined(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The notes that a sum gains. Raises `MergeError` if some rows are in both models."""
    return noted_with(ours, recorded(theirs))


def malformed(notes: Mapping[str, Any]) -> int:
    return sum(span.malformed for spans in recorded(notes).values() for span in spans)


def noted_with(notes: Mapping[str, Any], more: Coverage) -> dict[str, Any]:
    """The note of the offsets in `notes` and `more` together. An offset that is in both is refused."""
    union = dict(recorded(notes))
    for log, spans in more.items():
        union[log] = _joined(log, [*union.get(log, ()), *spans])
    return {NOTE: [[list(log), list(map(list, spans))] for log, spans in sorted(union.items()) if spans]}


def _joined(log: Log, spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if not merged or merged[-1].stop < span.start:
            merged.append(span)
        elif (last := merged[-1]).stop == span.start:
            merged[-1] = Span(last.start, span.stop, last.malformed + span.malformed)
        elif span.start < span.stop:  # an empty span only marks where a consumer began
            raise MergeError(
                f"cannot merge: offsets {span.start} to {min(last.stop, span.stop) - 1} of {log} "
                "are in both models, and would count twice"
            )
    return merged
