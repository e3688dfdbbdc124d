"""What Dask's frames and arrays share: the tree of merges, and the way to send a model."""

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from .shards import merged

FAN_IN = 16


def shared(model: Any) -> Any:
    """A model as one node of the graph, so that it goes to each worker once and not with every task."""
    return dask.delayed(model, traverse=False)


def boxed(state: bytes, ndim: int = 1) -> np.ndarray:
    """A state as the one item of an array, which can be a block of a Dask collection."""
    return np.array(state, dtype=object, ndmin=ndim)


def _merge_states(*boxes: Any) -> np.ndarray:
    return boxed(merged(box.item() for box in boxes))


def tree_total(boxes: Sequence[Any]) -> bytes:
    """Compute the sum of delayed states. Only that sum comes back to the caller's process."""
    merge = dask.delayed(_merge_states)
    while len(boxes) > 1:
        boxes = [merge(*boxes[at : at + FAN_IN]) for at in range(0, len(boxes), FAN_IN)]
    return bytes(boxes[0].compute().item())
