"""What Dask's frames and arrays share: the tree of merges, and the way to send a model."""

from collections.abc import Sequence
from functools import partial

import dask
import numpy as np

from ...inputs.values import Data
from ..scan import Summable, sum_of

FAN_IN = 16


def shared(model: object) -> Data:
    """A model as one node of the graph, so that it goes to each worker once and not with every task."""
    return dask.delayed(model, traverse=False)


def boxed(result: bytes, ndim: int = 1) -> np.ndarray:
    """A result as the one item of an array, which can be a block of a Dask collection."""
    return np.array(result, dtype=object, ndmin=ndim)


def _merge(blank: Summable, *boxes: Data) -> np.ndarray:
    return boxed(sum_of(blank, (box.item() for box in boxes)))


def tree_total(blank: Summable, boxes: Sequence[Data]) -> bytes:
    """Compute the sum of delayed results. Only that sum comes back to the caller's process."""
    merge = dask.delayed(partial(_merge, blank))
    while len(boxes) > 1:
        boxes = [merge(*boxes[at : at + FAN_IN]) for at in range(0, len(boxes), FAN_IN)]
    return bytes(boxes[0].compute().item())
