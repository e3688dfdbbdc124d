"""Many states in one array: each is a row of cells, the upper triangle and then the tallies, as pairs."""

import math
from typing import Any

import numpy as np

from ..compiler.grids import (
    Grid,
    address_of,
    below,
    floats,
    gather,
    matrix,
    nth,
    one_lane,
    packed_rows,
    prefetch,
    scatter,
    scratch,
    size_of,
    tallies,
)
from ..compiler.jit import (
    LANES,
    Bytes,
    Floats,
    Floats2D,
    Floats3D,
    Floats4D,
    Ints,
    helper,
    kernel,
    row_kernel,
)
from ..compiler.pairs import high, low, pair, rounded, running_sum
from ..compiler.vectors import any_lane, counting, lane, smaller, where
from .factor import FACTOR_MATRICES, L2, Rule, eliminate, factorize, fit
from .inverse import residual_moments
from .lanes import load_lanes, underflows, write_coefficients, write_errors
from .spread import observations
from .track import load_row, predict_from_factor
from .update import COUNT, LOG_WEIGHT, add_row, clear, merge, select

GROUP_MATRICES = 3 + FACTOR_MATRICES
_AHEAD = 6  # rows that each lane asks for before it needs them


@helper
def _kept_columns(state: Grid, i: int) -> tuple[int, int]:
    """The columns of a state's row i that are kept as cells."""
    return (i, size_of(state)) if i < size_of(state) else (COUNT, LOG_WEIGHT + 1)


@helper
def unpack(state: Grid, cells: Grid, group: Any) -> None:
    """One group into a state, or a vector of them into a laned one."""
    at = 0
    for i in range(size_of(state) + 1):
        for j in range(*_kept_columns(state, i)):
            state[i, j] = pair(gather(cells, group, at), gather(cells, group, at + 1))
            at += 2


@helper
def pack(cells: Grid, group: int, state: Grid) -> None:
    at = 0
    for i in range(size_of(state) + 1):
        for j in range(*_kept_columns(state, i)):
            cells[group, at], cells[group, at + 1] = high(state[i, j]), low(state[i, j])
            at += 2


@kernel
def sum_groups(
    cells: Floats2D,
    memory: Floats4D,
    table: Floats2D,
    places: Ints,
    order: Floats,
    ends: Floats,
    cuts: Floats,
    weighted: bool,
) -> None:
    """Sum segment s, the packed rows `order[ends[s]:ends[s + 1]]`, into `cells[s]`. None may be empty.

    Lane i takes the segments from `cuts[i]` to `cuts[i + 1]`, one after another.
    """
    state, rows, out = matrix(memory), floats(table), floats(cells)
    row, size, sorted_rows = nth(state, 1), size_of(state), packed_rows(order, 1)
    bounds, last = packed_rows(ends, 1), len(ends) - 1.0
    segments = gather(packed_rows(cuts, 1), counting(0), 0)
    at, end = gather(bounds, segments, 0), gather(bounds, smaller(segments + 1.0, last), 0)
    stop = gather(bounds, gather(packed_rows(cuts, 1), counting(1), 0), 0)
    clear(state)
    while any_lane(at < stop):
        active = at < stop
        ahead = gather(sorted_rows, smaller(at + _AHEAD, len(order) - 1.0), 0)
        for i in range(LANES):
            wanted = address_of(below(rows, int(lane(ahead, i))))
            prefetch(wanted)
            prefetch(wanted + 8 * (size - 1))
        load_lanes(row, rows, gather(sorted_rows, smaller(at, len(order) - 1.0), 0), places)
        row[0, 0] = where(active, row[0, 0], 0.0)
        add_row(state, state, row, where(active, 1.0, 0.0))
        at += 1.0
        finished = active & (at >= end)
        if not any_lane(finished):
            continue
        for i in range(LANES):
            if lane(finished, i):
                segment = int(lane(segments, i))
                pack(out, segment, one_lane(state, i))
                if weighted:
                    logs = 0.0
                    for place in range(int(ends[segment]), int(ends[segment + 1])):
                        logs += math.log(table[int(order[place]), 0])
                    cells[segment, -2] = logs
        segments += where(finished, 1.0, 0.0)
        end = gather(bounds, smaller(segments + 1.0, last), 0)
        for i in range(size + 1):
            for j in range(*_kept_columns(state, i)):
                state[i, j] = where(finished, 0.0, state[i, j])


@kernel
def merge_groups(cells: Floats2D, work: Floats3D, targets: Ints, added: Floats2D) -> None:
    """Merge `added[s]` into `cells[targets[s]]`."""
    ours, theirs = matrix(work), nth(matrix(work), 1)
    for s in range(len(targets)):
        if cells[targets[s], 0] == 0.0:
            for at in range(cells.shape[1]):
                cells[targets[s], at] = added[s, at]
        elif added[s, 0]:
            unpack(ours, floats(cells), targets[s])
            unpack(theirs, floats(added), s)
            merge(ours, ours, theirs)
            pack(floats(cells), targets[s], ours)


@row_kernel
def add_to_group(
    cells: Floats2D, total: Floats3D, work: Floats3D, places: Ints, group: int, packed: Bytes
) -> None:
    """Add a packed row to its group, and to the total of all groups."""
    state, row = matrix(work), nth(matrix(work), 1)
    load_row(row, packed_rows(packed, len(places)), places, 0)
    unpack(state, floats(cells), group)
    for target in (state, matrix(total)):
        add_row(target, target, row, 1.0)
        if high(row[0, 0]) != 1.0:
            tallies(target)[0, LOG_WEIGHT] += math.log(high(row[0, 0]))
    pack(floats(cells), group, state)


@row_kernel
def predict_in_group(
    cells: Floats2D,
    total: Floats3D,
    whole: Floats3D,
    work: Floats3D,
    columns: Ints,
    places: Ints,
    rule: Rule,
    group: int,
    query: Bytes,
) -> float:
    """Predict from a group's `columns`, or from the total's if the group is -1 or has no rows."""
    source, state, factor = matrix(total), matrix(work), nth(matrix(work), 1)
    if group >= 0 and cells[group, 0]:
        source = matrix(whole)
        unpack(source, floats(cells), group)
    select(state, source, columns)
    factorize(factor, state, rule, rule[L2])
    load_row(scratch(state), packed_rows(query, len(query) // 8), places, 0)
    return predict_from_factor(factor, scratch(state))


@kernel
def fit_groups(
    cells: Floats2D,
    memory: Floats4D,
    rule: Rule,
    frequency: bool,
    params: Floats2D,
    bse: Floats2D,
    figures: Floats2D,
    exact: Floats2D,
) -> None:
    """Fit each group. `figures` gets (sigma2, nobs) and `exact` the coefficients as pairs, 0 where aliased.

    `bse` or `exact` may have no rows, if it is not wanted.
    """
    state = matrix(memory)
    middle, inverse, factor = nth(state, 1), nth(state, 2), nth(state, 3)
    for first in range(0, len(cells), LANES):
        groups = smaller(counting(first), len(cells) - 1.0)
        unpack(state, floats(cells), groups)
        rank, rss = fit(factor, state, rule)
        nobs = rounded(observations(state, frequency))
        spoiled = underflows(state, rule)
        sigma2 = where((nobs > rank) & ~spoiled, rounded(rss) / (nobs - rank), np.nan)
        write_coefficients(params, groups, factor, spoiled)
        scatter(floats(figures), groups, 0, sigma2)
        scatter(floats(figures), groups, 1, nobs)
        if len(exact):
            for j in range(size_of(state) - 1):
                scatter(floats(exact), groups, 2 * j, high(scratch(factor)[0, j]))
                scatter(floats(exact), groups, 2 * j + 1, low(scratch(factor)[0, j]))
        if len(bse):
            if rule[L2]:
                residual_moments(middle, factor, state)
            write_errors(bse, groups, factor, middle, inverse, sigma2, rule[L2] > 0.0)


@kernel
def predict_by_group(out: Floats, features: Floats2D, groups: Ints, exact: Floats2D) -> None:
    """Overwrite each prediction whose group is not -1."""
    for r in range(len(out)):
        if groups[r] >= 0:
            total = pair(exact[groups[r], 0], exact[groups[r], 1])
            for j in range(features.shape[1]):
                total = running_sum(
                    total, pair(exact[groups[r], 2 * j + 2], exact[groups[r], 2 * j + 3]) * features[r, j]
                )
            out[r] = rounded(total)


@kernel
def score_groups(
    scores: Floats2D, cells: Floats2D, effects: Floats2D, owners: Ints, factor_array: Floats3D, work: Floats3D
) -> None:
    """Set each group's X'We, in terms of the solved factor's residual columns.

    If there are `effects`, x and y are taken about the means of `effects[owners[group]]`.
    """
    factor, state, effect = matrix(factor_array), matrix(work), nth(matrix(work), 1)
    coefficients, score, target = scratch(factor), scratch(state), size_of(factor) - 1
    for group in range(len(cells)):
        unpack(state, floats(cells), group)
        if len(effects):
            unpack(effect, floats(effects), owners[group])
            for j in range(1, target + 1):
                state[0, j] -= effect[0, j]
        mean_residual = state[0, target] - coefficients[0, 0]
        for j in range(1, target):
            mean_residual -= coefficients[0, j] * state[0, j]
        score[0, 0] = total = mean_residual * state[0, 0]
        for i in range(1, target):
            centred = state[i, target]
            for j in range(1, target):
                centred -= coefficients[0, j] * state[min(i, j), max(i, j)]
            score[0, i] = centred + total * state[0, i]
        for p in range(target):
            scores[group, p] = rounded(score[0, p])
            eliminate(score, factor, p)
