"""What a topic's first messages say of its fields."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import StreamolsError
from .. import cells
from ..batch import log
from ..json_lines import as_text_frame
from ..names import listed, require
from ..open_file import SAMPLE_ROWS
from ..options import ReadOptions
from .decoding import objects_in
from .reader import Messages

_CONVINCING = 10  # messages; fewer may all be strays
_MOST_OBJECTS, _MOST_MESSAGES = 1000, 50_000  # to look through for one that has the named fields


class Sample:
    """The batches that it looks at are kept, and `batches` gives them again."""

    def __init__(self, topic: str, batches: Iterator[Messages | None], options: ReadOptions) -> None:
        self._origin, self._coming, self._options = f"the topic {topic!r}", batches, options
        self._kept: deque[Messages] = deque()
        self._fields: dict[str, str | None] = {}

    def batches(self) -> Iterator[Messages | None]:
        while self._kept:
            yield self._kept.popleft()
        yield from self._coming

    def describe(self, names: Sequence[str]) -> Mapping[str, str | None]:
        if not self._fields.keys() >= set(names):
            objects = self._objects_with(names)
            self._fields = _described(objects, self._options)
            if objects:
                require(names, self._fields, self._origin)
            if len(objects) < _CONVINCING:
                self._fields |= dict.fromkeys(names)
        return self._fields

    def _objects_with(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """The first messages that have `names`, waiting for some if need be; or else those that lack them."""
        objects: list[dict[str, Any]] = []
        fitting: list[dict[str, Any]] = []
        count, has_warned = 0, False
        for batch in itertools.chain(self._kept.copy(), self._keeping()):
            if batch is not None:
                count += len(batch.values)
                objects += objects_in(batch.values[:SAMPLE_ROWS])[0].values()
                fitting = [fields for fields in objects if all(name in fields for name in names)]
            elif fitting or len(objects) >= _CONVINCING:
                break
            elif count and not has_warned:
                has_warned = True
                log.warning(f"waiting for a message of {self._origin} that has {listed(names)}")
            if len(fitting) >= _CONVINCING or len(objects) > _MOST_OBJECTS or count > _MOST_MESSAGES:
                break
        if count and not objects:
            raise StreamolsError(f"none of the first {count:,} messages of {self._origin} is a JSON object")
        if not count:
            log.warning(f"{self._origin} has no messages for this consumer yet")
        return fitting or objects

    def _keeping(self) -> Iterator[Messages | None]:
        for batch in self._coming:
            if batch is not None:
                self._kept.append(batch)
            yield batch


def _described(objects: list[dict[str, Any]], options: ReadOptions) -> dict[str, str | None]:
    """The fields of a sample, as a source describes its columns. A stray field is not taken for a feature."""
    fields: dict[str, str | None] = {}
    for name, count in Counter(itertools.chain.from_iterable(objects)).items():
        if 2 * count < len(objects):
            fields[name] = "in few messages"
        elif 2 * sum(type(message.get(name)) in (int, float) for message in objects) > len(objects):
            fields[name] = None
        else:
            text = cells.present(as_text_frame(objects, {name: name})[name], options)
            dtype = cells.content(text, options)
            fields[name] = "null" if dtype is None else cells.description(dtype)
    return fields
