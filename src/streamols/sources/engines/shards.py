"""What a worker does, on any engine. No task changes its inputs, so an engine may run any of them again."""

from collections.abc import Iterable
from functools import reduce
from operator import iadd
from typing import Any

from ...errors import DataError
from ...models.model import from_bytes
from ..batch import SourceError
from ..plan import Plan


def state_of(plan: Plan, blank: Any, frames: Iterable[tuple[Any, int]], origin: str, row: int = 0) -> bytes:
    """The state of one partition, given as frames with their lengths. Its first row is numbered `row`."""
    model = blank.clone()
    for frame, length in frames:
        try:
            if length:  # an empty frame's columns may be of any type
                plan.learn(model, frame)
        except DataError as error:
            place = None if error.row is None else row + error.row
            raise SourceError(error.problem, error.column, place, origin) from None
        row += length
    return bytes(model.to_bytes())


def merged(states: Iterable[bytes]) -> bytes:
    """The sum of one or more states, holding two at a time."""
    return bytes(reduce(iadd, map(from_bytes, states)).to_bytes())
