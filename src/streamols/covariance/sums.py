"""The sums of scores that covariances declare, and the clusters that they are summed by."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, compress
from typing import Any, NamedTuple, Self

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..core.algebra import ExactMatrix
from ..core.higher_moments import FourthMoments
from ..core.solve import Solution
from ..core.state import mirrored
from ..data.batch import Batch
from ..data.key_index import Levels, key_columns, missing_in
from ..data.keys import crossed
from ..data.tables import Table
from ..data.times import time_order
from ..data.values import Cell, Data, Name, missing_value
from ..effects.absorbed import Absorbed
from ..errors import StreamolsError
from ..threads import refuse_past_memory
from . import kernels
from .kernels import SEVERAL, UNSEEN, find_homes, is_nested

Clustering = tuple[str, ...]  # the columns whose values together make a cluster
Ways = tuple[int, ...]  # the places of some clusterings. A cell is a combination of one cluster from each.
# For each clustering, our code for each of another task's; None if they are the same.
Recoding = Sequence[np.ndarray | None]

_FIRST_STRETCH = 128  # rows
# Rows times the square of the width, from which centring saves more than it costs to plan.
_WORTH_CENTRING = 2**17
_MOST_INFLATION = 10.0  # the variance inflation factor up to which centring is enough
_FITTED_ALONE = 1e-10  # a row whose leverage is within this of 1 has a residual of 0, and says nothing


class Placement(NamedTuple):
    """Of one batch's rows."""

    levels: Iterable[np.ndarray]  # (effects, rows), as `Absorbed.locate` gives them
    clusters: list[np.ndarray]  # (rows,) for each clustering
    keyless: np.ndarray | None  # (rows,): which lack a key, if any does
    cells: dict[Ways, tuple[np.ndarray, np.ndarray]]  # each row's cell, and the cells' clusters (ways, cells)


def _cells(clusters: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    if len(clusters) == 1 and 0 <= (last := int(clusters[0].max())) < len(clusters[0]):
        return clusters[0], np.arange(last + 1)[None]
    cell, firsts = crossed(clusters)
    return cell, np.array([codes[firsts] for codes in clusters])


def levels_ranked(levels: Levels, codes: np.ndarray) -> np.ndarray:
    """Some of the levels' codes, numbered anew from 0 in the order of their keys."""
    return np.unique(np.argsort(levels.order())[codes], return_inverse=True)[1]


@dataclass(eq=False)
class ClusterIndex:
    """Numbers the clusters that a pass meets, and finds what lies within one of them. `replace` gives a blank one.

    `homes` has a row for each clustering. It gives the one cluster that holds each level of the fixed effects, if only
    the rows can say whether those are nested; and then the one in which each `watched` column is nonzero.
    """

    clusterings: Sequence[Clustering]
    absorbed: Absorbed | None
    required: Sequence[str]  # as in `Learned`, whatever this pass is for
    drop: bool
    by_time: bool  # whether the first clustering is the rows' time; no effect then counts as nested
    time_format: str | None
    watched: Sequence[Name]

    def __post_init__(self) -> None:
        clusterings, absorbed = self.clusterings, self.absorbed
        self.levels, self.has_keyless = [Levels(columns) for columns in clusterings], False
        # A clustering that is also an effect takes that effect's codes, so that its keys are looked up once.
        effects = [levels.columns for levels in absorbed.levels] if absorbed and not self.by_time else []
        self._same_effect = [effects.index(c) if c in effects else None for c in clusterings]
        others = [c for c in clusterings if c not in effects]
        self._keys = list(dict.fromkeys(chain(*others, self.required if self.drop else ())))
        self.columns = [*self._keys, *map(str, absorbed.columns if absorbed else ())]
        self._nesting = absorbed.nesting([] if self.by_time else clusterings) if absorbed else []
        n_levels = len(absorbed.has_rows) if absorbed and None in self._nesting else 0
        self.homes = np.full((len(clusterings), n_levels + len(self.watched)), UNSEEN)

    @property
    def column_homes(self) -> np.ndarray:
        return self.homes[:, self.homes.shape[1] - len(self.watched) :]

    def place(self, table: Table, needed: Collection[Ways]) -> Placement:
        levels = self.absorbed.locate(table) if self.absorbed else ()
        keys = key_columns(table, self._keys)
        if (keyless := missing_in(keys.values())) is not None:
            self.has_keyless, row = True, int(keyless.argmax())
            if not self.drop:
                raise missing_value(next(n for n, key in keys.items() if key.missing is not None), row)
        clusters = [
            index.add(keys) if effect is None else levels[effect]
            for index, effect in zip(self.levels, self._same_effect, strict=True)
        ]
        return Placement(levels, clusters, keyless, {w: _cells([clusters[n] for n in w]) for w in needed})

    def note_homes(self, batch: Batch, placement: Placement, is_counted: np.ndarray) -> None:
        """Most columns are soon seen in two clusters, so the rows are read in stretches that start short."""
        for levels in compress(placement.levels, (known is None for known in self._nesting)):
            for homes, clusters in zip(self.homes, placement.clusters, strict=True):
                is_nested(homes, levels, clusters, is_counted)
        start, stop = 0, min(_FIRST_STRETCH, batch.length)
        while start < stop and (columns := (self.column_homes != SEVERAL).any(axis=0).nonzero()[0]).size:
            values = batch.features([self.watched[j] for j in columns.tolist()], start, stop).ravel()
            weights, starts = is_counted[start:stop].astype(float), np.arange(len(columns))
            for homes, clusters in zip(self.column_homes, placement.clusters, strict=True):
                found = homes[columns]
                find_homes(found, clusters[start:stop], weights, values, starts, len(starts))
                homes[columns] = found
            start, stop = stop, min(4 * stop, stop + batch.step, batch.length)

    def merge(self, levels: list[Levels], homes: np.ndarray, has_keyless: bool) -> Recoding:
        """Take in those of another task's index."""
        recoding = [
            ours.add(theirs.as_columns()) if len(theirs) else None
            for ours, theirs in zip(self.levels, levels, strict=True)
        ]
        self.has_keyless |= has_keyless
        for theirs, codes in zip(homes, recoding, strict=True):
            if codes is not None:
                theirs[theirs >= 0] = codes[theirs[theirs >= 0]]
        np.copyto(self.homes, homes, where=self.homes == UNSEEN)
        self.homes[(homes != UNSEEN) & (homes != self.homes)] = SEVERAL
        return recoding

    def refuse_twins(self) -> None:
        for levels in self.levels:
            levels.refuse_twins()

    def ranks(self, codes: np.ndarray) -> np.ndarray:
        """Codes of the first clustering, numbered anew from 0 in the order of their keys."""
        if not self.absorbed or (effect := self._same_effect[0]) is None:
            return levels_ranked(self.levels[0], codes)
        return levels_ranked(self.absorbed.levels[effect], codes - self._spans[effect].start)

    @property
    def _spans(self) -> Sequence[slice]:
        """Where each effect's levels lie among them all."""
        return self.absorbed.redundancy.spans if self.absorbed else ()

    def in_order_of_time(self, codes: np.ndarray) -> tuple[np.ndarray, list[Cell]]:
        """The indices that sort some codes of times, and the sorted times."""
        times = list(map(self.levels[0].keys().__getitem__, codes.tolist()))
        order = time_order(times, self.time_format, self.levels[0].name)
        return order, list(map(times.__getitem__, order.tolist()))

    @property
    def effect_parameters(self) -> int:
        """What the effects add to K in the small-sample correction, which leaves out those nested in clusters."""
        nested = [
            any(SEVERAL not in homes[span] for homes in self.homes) if known is None else known
            for known, span in zip(self._nesting, self._spans, strict=True)
        ]
        return self.absorbed.parameters(nested) if self.absorbed else 0


class Meat(NamedTuple):
    """The middle of a sandwich, before any small-sample correction: the variance of the whitened columns' scores."""

    matrix: np.ndarray
    clusters: Mapping[str, int] = {}  # how many each clustering has
    effective: Mapping[str, list[float]] = {}  # for each clustering, G* of each estimated coefficient
    effect_parameters: int = 0  # what fixed effects add to K
    notes: Sequence[str] = ()
    alone: Sequence[int] = ()  # the places of the coefficients whose columns are nonzero in one cluster alone
    unidentified: Sequence[Sequence[float]] = ()  # whitened axes on which some one cluster alone has a say
    refusal: StreamolsError | None = None  # why this fit has none, though others of its pass may


class Scores(NamedTuple):
    """A piece of a batch, for one fit. Arrays are padded; there, as at a row that does not count, the weight is 0."""

    rows: slice  # of the batch
    placement: Placement
    origin: tuple[str, Data]  # the batch's file, and its rows' numbers there
    memory: np.ndarray  # the weights, the k rows of scores, and any spare rows that the sum asked for
    columns: np.ndarray  # (k, padded), if the sum has spare rows; else the scores have overwritten them
    residuals: np.ndarray
    norms: np.ndarray  # each row's sum of squared columns: its leverage per unit weight, if they are whitened
    targets: np.ndarray  # if the sum has a `target`

    @property
    def length(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def weights(self) -> np.ndarray:
        return self.memory[0]

    @property
    def scores(self) -> np.ndarray:
        return self.memory[1 : 1 + len(self.columns)]


class Sum:
    """A sum over consecutive rows. It holds no solution, since an engine sends it to every task."""

    total: Any = None  # until it has a row
    clusterings: Sequence[Clustering] = ()  # by which it is kept
    widths: Mapping[Ways, int] = {}  # how many sums it has for each cell of these ways
    finds_homes = False  # whether it needs `ClusterIndex.column_homes`
    spare_rows = 0
    if_unordered = ""  # what to do instead, if it needs the rows in order and they have none
    # A combination of the anchored columns, to be given with its effects left in.
    target: ExactMatrix | None = None

    def __init__(self, solution: Solution, must_be_white: bool = True) -> None:
        """`columns` makes the columns u, and last the residual, from (1, x, y). `whitening` then whitens u.

        Whitening each row exactly costs the square of the width. Where the columns are far from collinear, it loses
        nothing to centre them alone, and whiten their sums.
        """
        state, size, kept = solution.state, len(solution.labels), solution.kept
        self.frequency = solution.method.frequency
        self.columns, self.whitening = solution.score_columns, np.eye(size)
        if must_be_white or state.count * size**2 < _WORTH_CENTRING:
            return
        whitening = solution.root.copy()
        whitening[1:, 0] = 0.0
        scales = np.sqrt(np.append(state.weight, state.squares(centred=solution.method.intercept)[:-1]))
        if ((whitening * scales)[:, kept] ** 2).sum(axis=0).max(initial=0) < _MOST_INFLATION:
            centring = ExactMatrix.of(np.eye(size + 1)[:-1] * kept[:, None])
            if solution.method.intercept:
                centring.cells[1:, :, 0] = -state.matrix[0, :, 1:size].T * kept[1:, None]
            self.columns, self.whitening = ExactMatrix.stacked(centring, self.columns[-1:]), whitening

    def blank(self) -> Self:
        vars(blank := object.__new__(type(self))).update(vars(self), total=None)
        return blank

    def add(self, piece: Scores) -> None:
        raise NotImplementedError

    def merge(self, later: Any, recoding: Recoding = ()) -> None:
        """Add the total of the rows that follow."""
        self.total = later if self.total is None else self.total + later

    def whitened(self, products: np.ndarray) -> np.ndarray:
        return self.whitening.dot(products).dot(self.whitening.T)

    def leverage(self, piece: Scores) -> tuple[np.ndarray, np.ndarray]:
        """Each row's h, and 1 − h, which is infinite for a row that is fitted alone."""
        leverage = piece.norms if self.frequency else piece.norms * piece.weights
        return leverage, np.where(leverage < 1 - _FITTED_ALONE, 1 - leverage, np.inf)


def padded(length: int) -> int:
    return -(-length // LANES) * LANES


def _products(columns: np.ndarray) -> np.ndarray:
    """columns @ columns.T, for padded columns."""
    total = np.zeros((len(columns) + 1, len(columns) + 2))
    kernels.add_products(total, columns, len(columns))
    return mirrored(total[:-1, :-2])


def bartlett(scores: np.ndarray, lags: int, length: int | None = None) -> np.ndarray:
    """Σ (1 − |l| / (L + 1))·s[t]·s[t − l]' over the first `length` columns s of `scores` and the lags up to L.

    Two rows l apart share L + 1 − l windows of L + 1 rows, so the sum is that of the moving sums' products.
    """
    length = scores.shape[1] if length is None else length
    sums = np.empty((len(scores), padded(length + lags)))
    kernels.sum_windows(sums, np.ascontiguousarray(scores), length, lags + 1)
    return _products(sums) / (lags + 1)


class RowProducts(Sum):
    """Σ s·s' / (1 − h)^power over the rows' scores s and leverages h."""

    def __init__(self, solution: Solution, power: int) -> None:
        super().__init__(solution, must_be_white=power > 0)
        self.power = power

    def add(self, piece: Scores) -> None:
        scores = piece.scores
        if self.frequency:  # each of a row's w copies has a w-th of its score
            scores /= np.sqrt(np.where(piece.weights > 0, piece.weights, 1.0))
        if self.power:
            scores *= self.leverage(piece)[1] ** (-self.power / 2)
        self.merge(_products(scores))


class LagProducts(Sum):
    """`bartlett` over the rows that count, in their order; then the first and the last `lags` of their scores."""

    if_unordered = "give the column of times, as in `time='year'`"

    def __init__(self, solution: Solution, lags: int) -> None:
        super().__init__(solution, must_be_white=False)
        self.lags = lags

    def add(self, piece: Scores) -> None:
        counted, lags = piece.weights > 0, self.lags
        scores = piece.scores if counted[: piece.length].all() else piece.scores[:, counted]
        length = min(piece.length, scores.shape[1])
        head, tail = scores[:, : min(lags, length)], scores[:, max(length - lags, 0) : length]
        self.merge((bartlett(scores, lags, length), head.copy(), tail.copy()))

    def merge(self, later: Any, recoding: Recoding = ()) -> None:
        """The pairs of rows that straddle the seam are those of its two sides together, less those of each."""
        if self.total is None:
            return super().merge(later)
        (products, head, left), (more, right, tail), lags = self.total, later, self.lags
        across = bartlett(np.hstack([left, right]), lags) - bartlett(left, lags) - bartlett(right, lags)
        head, tail = np.hstack([head, right]), np.hstack([left, tail])
        self.total = products + more + across, head[:, :lags], tail[:, max(tail.shape[1] - lags, 0) :]


def partialling(solution: Solution) -> np.ndarray:
    """For each estimated coefficient, a row that makes x̃ from the whitened columns: its column less its fit on the
    others, scaled so that Σ w·x̃² = 1."""
    root, squares = solution.root_and_squares
    return root.T.compress(solution.kept, 0) / np.sqrt(squares[solution.kept])[:, None]


def summed_by(clusters: Sequence[np.ndarray] | np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each combination of some clusterings' codes, and the total of its rows of `sums`."""
    codes, firsts = crossed(clusters)
    totals = np.zeros((len(firsts), sums.shape[1]))
    kernels.add_rows_by_code(totals, codes, np.ascontiguousarray(sums))
    return firsts, totals


def effective_clusters(squares: np.ndarray) -> list[float]:
    """G* = 1 / Σ a² for the clusters' shares a of each column of `squares` (Carter, Schnepel and Steigerwald, 2017).

    The shares add up to 1, unless collinearity has lost their digits; then every cluster is taken to count.
    """
    totals, concentrations = squares.sum(axis=0).tolist(), np.einsum("gj,gj->j", squares, squares).tolist()
    pairs = zip(totals, concentrations, strict=True)
    return [1 / concentration if abs(total - 1) < 1e-3 else len(squares) for total, concentration in pairs]


def columns_alone(solution: Solution, names: Sequence[Name], homes: np.ndarray) -> list[int]:
    """The places of the estimated coefficients whose columns have a home in some clustering."""
    alone = set(compress(names, homes.max(axis=0, initial=UNSEEN) >= 0))
    return [n for n, name in enumerate(solution.state.names, 1) if name in alone and solution.kept[n]]


def clustered_meat(names: Sequence[str], sums_by: Callable[[Ways], np.ndarray], scores: slice) -> Meat:
    """Σ s·s' over the clusters' scores s: for each clustering and, with the sign that undoes counting twice, for each
    intersection of them (Cameron, Gelbach and Miller, 2011).

    `sums_by` gives a row for each cell: its `scores`, and for a single clustering then each coefficient's Σ w·x̃².
    """
    size = scores.stop - scores.start
    matrix, counts, effective = np.zeros((size, size)), {}, {}
    for count in range(1, len(names) + 1):
        for ways in combinations(range(len(names)), count):
            totals = sums_by(ways)
            columns = aligned_zeros(size, padded(len(totals)))
            columns[:, : len(totals)] = totals[:, scores].T
            matrix += (-1) ** (count - 1) * _products(columns)
            if count == 1:
                counts[names[ways[0]]] = len(totals)
                effective[names[ways[0]]] = effective_clusters(totals[:, scores.stop :])
    return Meat(matrix, counts, effective)


class ByCell(Sum):
    """A sum that is kept for each cell, whose weight comes first. For each of its ways, the total has a list of parts:
    the cells' clusters (ways, cells) and their sums (cells, width). A cell may be in several, until they are compacted.
    """

    def room_for(self, ways: Ways, piece: Scores) -> tuple[np.ndarray, np.ndarray]:
        """The table to add a piece to, and each row's place in it. A blank sum takes the pieces of one batch."""
        (cell, clusters), self.total = piece.placement.cells[ways], self.total or {}
        if ways not in self.total:
            count, width = clusters.shape[1], self.widths[ways]
            refuse_past_memory(8 * count * width, f"the sums of {count:,} clusters")
            self.total[ways] = [(clusters, aligned_zeros(count, padded(width)))]
        return self.total[ways][0][1], cell[piece.rows]

    def merge(self, later: Any, recoding: Recoding = ()) -> None:
        self.total = self.total or {ways: [] for ways in self.widths}
        for ways, parts in self.total.items():
            for clusters, sums in later[ways]:
                if recoding:
                    pairs = zip((recoding[way] for way in ways), clusters, strict=True)
                    clusters = np.array([theirs if ours is None else ours[theirs] for ours, theirs in pairs])
                if parts and parts[-1][0] is clusters:  # another thread's share of one batch
                    np.add(parts[-1][1], sums, out=parts[-1][1])
                else:
                    parts.append((clusters, sums))
            if len(parts) > 2 and sum(len(sums) for _, sums in parts[1:]) > len(parts[0][1]):
                self._compact(ways)

    def _compact(self, ways: Ways) -> None:
        parts, width = self.total[ways], self.widths[ways]
        count = sum(len(sums) for _, sums in parts)
        refuse_past_memory(16 * count * (width + 2), f"the scores of {count:,} combinations of clusters")
        clusters = np.hstack([clusters for clusters, _ in parts])
        firsts, sums = summed_by(clusters, np.vstack([sums[:, :width] for _, sums in parts]))
        parts[:] = [(clusters[:, firsts], sums)]

    def cells(self, ways: Ways) -> tuple[np.ndarray, np.ndarray]:
        """The clusters and the sums of the cells that have a row that counts."""
        if len(self.total[ways]) > 1:
            self._compact(ways)
        [(clusters, sums)] = self.total[ways]
        used = slice(None) if sums[:, 0].all() else sums[:, 0] > 0
        return clusters[:, used], sums[used, : self.widths[ways]]


class ClusterScores(ByCell):
    """The weight and the scores of each cell of all the clusterings. `with_shares`, also those of each cluster, and
    its Σ w·x̃² for each coefficient."""

    def __init__(self, solution: Solution, clusterings: Sequence[Clustering], with_shares: bool) -> None:
        super().__init__(solution, must_be_white=False)
        self.clusterings, self.finds_homes = clusterings, with_shares
        partial = partialling(solution)[: None if with_shares else 0]
        # Not by BLAS, whose threads would go on spinning while ours make the pass.
        self.partialling = np.einsum("ij,jk", partial, self.whitening)
        self.score_places, self.spare_rows = slice(1, 1 + len(self.whitening)), len(self.partialling)
        self.all_ways, width = tuple(range(len(clusterings))), self.score_places.stop
        each_way = {(way,): width + self.spare_rows for way in self.all_ways if with_shares}
        self.widths = {self.all_ways: width} | each_way

    def add(self, piece: Scores) -> None:
        squares = piece.memory[self.score_places.stop :][: self.spare_rows]
        kernels.square_combinations(squares, self.partialling, piece.columns, piece.weights)
        for ways in self.widths:
            kernels.add_columns_by_code(*self.room_for(ways, piece), piece.memory)

    def sums_by(self, ways: Ways) -> np.ndarray:
        if ways in self.widths:
            return self.cells(ways)[1]
        clusters, sums = self.cells(self.all_ways)
        return summed_by(clusters[list(ways)], sums)[1]

    def meat(self, solution: Solution, index: ClusterIndex) -> Meat:
        meat = clustered_meat(list(map("^".join, self.clusterings)), self.sums_by, self.score_places)
        matrix, alone = self.whitened(meat.matrix), columns_alone(solution, index.watched, index.column_homes)
        return meat._replace(matrix=matrix, effect_parameters=index.effect_parameters, alone=alone)


class Residuals(Sum):
    """A list of each piece's residuals and fitted values (2, rows); NaN for a row that does not count."""

    if_unordered = "streamols.predict adds fitted values to it"

    def add(self, piece: Scores) -> None:
        both = np.where(piece.weights > 0, [piece.residuals, piece.targets - piece.residuals], np.nan)
        self.merge([both[:, : piece.length]])


class Influence(Sum):
    """The `count` rows with the largest w·e²·h / (1 − h)², each as that, e, h, w·e², its origin and its row."""

    def __init__(self, solution: Solution, count: int) -> None:
        super().__init__(solution)
        self.count = count

    def add(self, piece: Scores) -> None:
        (leverage, free), e, (origin, numbers) = self.leverage(piece), piece.residuals, piece.origin
        squares = e * e * (1.0 if self.frequency else piece.weights)
        pulls, start = np.where(piece.weights > 0, squares * leverage / free**2, -1.0), piece.rows.start
        largest = np.argpartition(-pulls, min(self.count, len(pulls) - 1))[: self.count]
        rows = largest[pulls[largest] >= 0].tolist()
        self.merge([(pulls[r], e[r], leverage[r], squares[r], origin, numbers[start + r]) for r in rows])

    def merge(self, later: Any, recoding: Recoding = ()) -> None:
        self.total = sorted([*(self.total or ()), *later], key=lambda row: -row[0])[: self.count]


class ResidualMoments(Sum):
    """The fourth moments of each column's residual on those before it, so that the solution's loadings anchor them."""

    spare_rows = 1  # which keeps the columns

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.columns = solution.residual_map

    def add(self, piece: Scores) -> None:
        counted = piece.weights > 0
        *arrays, weights = np.vstack([piece.columns[1:], piece.residuals, piece.weights]).compress(counted, 1)
        is_weighted, names = bool((weights != 1).any()), tuple(range(len(arrays) - 1))
        if len(weights):
            batch = Batch.of_arrays(names, arrays + [weights] * is_weighted, is_weighted)
            self.merge(FourthMoments(self.frequency).of(batch, ExactMatrix.of(np.eye(len(arrays) + 1))))
