"""The states of a few wide groups: each group's rows gather in a block of its own, which is summed once it is full."""

import numpy as np

from ..compiler.grids import below, floats, matrix, nth, size_of
from ..compiler.jit import Floats2D, Floats3D, Ints, Ints2D, kernel
from .accumulate import fold
from .blocks import BLOCK, list_ahead, load_block
from .gram import SPARE_AHEAD, nothing_ahead
from .screening import REFUSED, screen


@kernel
def deal_and_fold(
    states: Floats3D,
    blocks: Floats3D,
    waiting: Ints,
    table: Ints2D,
    codes: Ints,
    memory: Floats2D,
    missing: Ints,
) -> int:
    """Deal a table's rows to their groups' blocks; with no rows, empty the blocks. Returns REFUSED or 0.

    `states` is a stack with a matrix for each group, and one more. `waiting` counts the rows in each block.
    """
    source, hands, count, size = floats(memory), floats(blocks), len(blocks), size_of(matrix(states))
    columns, height, stride = len(table), blocks.shape[1], blocks.shape[2]
    weights, gram = size if columns == size else 0, nth(matrix(states), count)
    kept, places = np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int64)
    coming, ahead = np.empty(count, np.int64), np.empty(columns + SPARE_AHEAD, np.int64)
    nothing_ahead(ahead)
    for start in range(0, max(len(codes), 1), BLOCK):
        loaded = min(BLOCK, len(codes) - start)
        load_block(source, table, start, loaded, len(codes))
        rows = screen(source, columns, weights, loaded, missing, kept)
        if rows == REFUSED:
            return REFUSED
        coming[:] = 0 if loaded else BLOCK
        for r in range(rows):
            places[r] = group = codes[start + (r if rows == loaded else kept[r])]
            coming[group] += 1
        list_ahead(ahead, table, start + loaded)
        for group in range(count):
            if waiting[group] + coming[group] > BLOCK:
                hand = below(hands, group * height)
                screen(hand, columns, weights, waiting[group], missing, kept)
                fold(nth(matrix(states), group), gram, hand, waiting[group], weights > 0, ahead)
                waiting[group] = 0
        for r in range(rows):
            group = places[r]
            places[r] = group * height * stride + waiting[group]
            waiting[group] += 1
        for j in range(1, columns + 1):
            for r in range(rows):
                hands[j, places[r]] = source[j, r]
    return 0
