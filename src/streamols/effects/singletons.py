"""Leaving out each row that is the only one of some level, from the sums alone.

Such a level's line is that very row, and the tables of pairs say which other levels it has. Taking it out of their
lines may make further singletons.
"""

from dataclasses import replace

import numpy as np

from ..errors import StateError
from ..kernels.incidence import HIGH, LOW, ROWS, peel_singletons, sum_partners
from .level_sums import LevelSums
from .pair_tables import Listed, PairTables


def without_singletons(sums: LevelSums, frequency: bool) -> tuple[LevelSums, np.ndarray]:
    """The sums of the other rows, in which some levels may have none, and a line for each row that was left out."""
    if not (sums.counts == 1).any():
        return sums, sums.lines[:0]
    lines, taken, spans = sums.lines.copy(), np.empty_like(sums.lines), sums.spans
    codes, others = (np.zeros((len(spans), len(lines)), kind) for kind in (np.int32, np.int64))
    for left, right, *table in sums.pairs.crossings:
        sum_partners(others[right, spans[left]], others[left, spans[right]], *table)
    # A row of frequency 2 is two rows.
    count = peel_singletons(lines, taken, codes, others, sums.bounds, sums.size, 1.0 if frequency else np.inf)
    if count < 0:
        raise StateError("the pairs of the fixed effects' levels are not those of any rows")
    crossings, taken = sums.pairs.crossings, taken[:count]
    if crossings:
        negative = np.full((count, crossings[0].sums.shape[1]), -1.0)
        if negative.shape[1] > ROWS + 1:
            negative[:, HIGH : LOW + 1] = -taken[:, :, 0]
        tables = PairTables(crossings, (Listed(dict(enumerate(codes[:, :count])), negative),)).joined(
            sums.sizes
        )
        crossings = tuple(crossing.occupied() for crossing in tables.crossings)
    return replace(sums, lines=lines, pairs=PairTables(crossings)), taken
