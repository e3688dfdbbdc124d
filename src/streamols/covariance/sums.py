"""The sums of scores that covariances declare, and the clusters that they are summed by."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations, compress
from typing import NamedTuple, Self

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
from ..threads import refuse_past_memory
from .kernels import (
    SEVERAL,
    UNSEEN,
    add_columns_by_code,
    add_products,
    add_rows_by_code,
    is_nested,
    square_combinations,
    sum_windows,
)

Clustering = tuple[str, ...]  # the columns whose values together make a cluster
Ways = tuple[int, ...]  # the places of some clusterings. A cell is a combination of one cluster from each.
# For each clustering, our code for each of another task's; None if they are the same.
Recoding = Sequence[np.ndarray | None]


class Placement(NamedTuple):
    """Of one batch's rows."""

    levels: np.ndarray  # (effects, rows), as `Absorbed.locate` gives them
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


class ClusterIndex:
    """Numbers the clusters that a pass meets, and finds which fixed effects are nested in them.

    A row that lacks one of the `required` columns was not learned, whatever this pass is for. With `by_time` the first
    clustering is the rows' time, and no effect counts as nested. `homes` has, for each clustering and each of the
    `watched` columns, the one cluster in which that is nonzero.
    """

    time_format: str | None = None

    def __init__(
        self,
        clusterings: Sequence[Clustering],
        absorbed: Absorbed | None,
        required: Sequence[str],
        drop: bool,
        by_time: bool,
        watched: Sequence[Name] = (),
    ) -> None:
        self.watched, self.homes = watched, np.full((len(clusterings), len(watched)), UNSEEN)
        self._settings = clusterings, absorbed, required, drop, by_time
        self._absorbed, self._drop, self.has_keyless = absorbed, drop, False
        self.levels = [Levels(columns) for columns in clusterings]
        # A clustering that is also an effect takes that effect's codes, so that its keys are looked up once.
        effects = [levels.columns for levels in absorbed.levels] if absorbed and not by_time else []
        self._same_effect = [effects.index(c) if c in effects else None for c in clusterings]
        others = [c for c in clusterings if c not in effects]
        self._keys = list(dict.fromkeys(name for c in (*others, required if drop else ()) for name in c))
        self.columns = [*self._keys, *map(str, absorbed.columns if absorbed else ())]
        self._nesting = absorbed.nesting([] if by_time else clusterings) if absorbed else []
        # For each effect and clustering in which it may yet be nested, the cluster of each level.
        self._candidates = {
            (effect, way): np.full(len(absorbed.has_rows), -1)
            for effect, known in enumerate(self._nesting)
            for way in range(len(clusterings))
            if absorbed and known is None
        }

    def blank(self, watched: Sequence[Name]) -> ClusterIndex:
        return ClusterIndex(*self._settings, watched)

    def place(self, table: Table, needed: Collection[Ways]) -> Placement:
        levels = self._absorbed.locate(table) if self._absorbed else np.empty((0, 0), np.int64)
        keys = key_columns(table, self._keys)
        if (keyless := missing_in(keys.values())) is not None:
            self.has_keyless, row = True, int(keyless.argmax())
            if not self._drop:
                raise missing_value(next(n for n, key in keys.items() if key.missing is not None), row)
        clusters = [
            index.add(keys) if effect is None else levels[effect]
            for index, effect in zip(self.levels, self._same_effect, strict=True)
        ]
        return Placement(levels, clusters, keyless, {w: _cells([clusters[n] for n in w]) for w in needed})

    def check_nesting(self, placement: Placement, is_counted: np.ndarray) -> None:
        for (effect, way), known in list(self._candidates.items()):
            if not is_nested(known, placement.levels[effect], placement.clusters[way], is_counted):
                del self._candidates[effect, way]

    def merge_homes(self, homes: np.ndarray) -> None:
        ours = np.where(self.homes == UNSEEN, homes, self.homes)
        self.homes = np.where((homes == UNSEEN) | (homes == ours), ours, SEVERAL)

    def export(self) -> tuple[list[Levels], dict[tuple[int, int], np.ndarray], bool, np.ndarray]:
        return self.levels, self._candidates, self.has_keyless, self.homes

    def merge(
        self,
        levels: list[Levels],
        candidates: dict[tuple[int, int], np.ndarray],
        has_keyless: bool,
        homes: np.ndarray,
    ) -> Recoding:
        """Take in what another task exported."""
        recoding = [
            ours.add(theirs.as_columns()) if len(theirs) else None
            for ours, theirs in zip(self.levels, levels, strict=True)
        ]
        self.has_keyless |= has_keyless
        for theirs, codes in zip(homes, recoding, strict=True):
            if codes is not None:
                theirs[theirs >= 0] = codes[theirs[theirs >= 0]]
        self.merge_homes(homes)
        self._candidates = {pair: known for pair, known in self._candidates.items() if pair in candidates}
        for (effect, way), known in list(self._candidates.items()):
            theirs, codes = candidates[effect, way], recoding[way]
            clusters = theirs if codes is None else codes[theirs]
            if not is_nested(known, np.arange(len(known)), clusters, (theirs >= 0).view(np.int8)):
                del self._candidates[effect, way]
        return recoding

    def ranks(self, codes: np.ndarray) -> np.ndarray:
        """Codes of the first clustering, numbered anew from 0 in the order of their keys."""
        levels, effect = self.levels[0], self._same_effect[0]
        if self._absorbed and effect is not None:
            levels, codes = (
                self._absorbed.levels[effect],
                codes - self._absorbed.redundancy.spans[effect].start,
            )
        return levels_ranked(levels, codes)

    def in_order_of_time(self, codes: np.ndarray) -> tuple[np.ndarray, list[Cell]]:
        """The indices that sort some codes of times, and the sorted times."""
        levels = self.levels[0]
        times = list(map(levels.keys().__getitem__, codes.tolist()))
        order = time_order(times, self.time_format, levels.name)
        return order, list(map(times.__getitem__, order.tolist()))

    @property
    def effect_parameters(self) -> int:
        """What the effects add to K in the small-sample correction, which leaves out those nested in clusters."""
        found = {effect for effect, _ in self._candidates}
        nested = [known or effect in found for effect, known in enumerate(self._nesting)]
        return self._absorbed.parameters(nested) if self._absorbed else 0


_FEW_COLUMNS, _MOST_INFLATION = 4, 10.0  # the variance inflation factor up to which centring is enough
_FITTED_ALONE = 1e-10  # a row whose leverage is within this of 1 has a residual of 0, and says nothing


class Meat(NamedTuple):
    """The middle of a sandwich, before any small-sample correction: the variance of the whitened columns' scores."""

    matrix: np.ndarray
    clusters: Mapping[str, int] = {}  # how many each clustering has
    effective: Mapping[str, list[float]] = {}  # for each clustering, G* of each estimated coefficient
    effect_parameters: int = 0  # what fixed effects add to K
    notes: Sequence[str] = ()
    alone: Sequence[int] = ()  # the places of the coefficients whose columns are nonzero in one cluster alone
    unidentified: Sequence[Sequence[float]] = ()  # whitened axes on which some one cluster alone has a say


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

    clusterings: Sequence[Clustering] = ()  # by which it is kept
    ways: Sequence[Ways] = ()  # whose cells it needs
    finds_homes = False  # whether it needs `ClusterIndex.homes`
    spare_rows = 0
    if_unordered = ""  # what to do instead, if it needs the rows in order and they have none
    target: ExactMatrix | None = (
        None  # a combination of the anchored columns, to be given with its effects left in
    )

    def __init__(self, solution: Solution, must_be_white: bool = True) -> None:
        """`columns` makes the columns u, and last the residual, from (1, x, y). `whitening` then whitens u.

        Whitening each row exactly costs the square of the width. Where the columns are far from collinear, it loses
        nothing to centre them alone, and whiten their sums.
        """
        state, size, kept = solution.state, len(solution.labels), solution.kept
        self.frequency = solution.method.frequency
        self.columns, self.whitening = solution.score_columns, np.eye(size)
        self.clear()
        if must_be_white or size < _FEW_COLUMNS:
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
        (blank := copy.copy(self)).clear()
        return blank

    def clear(self) -> None:
        """Make it the sum of no rows."""
        raise NotImplementedError

    def add(self, piece: Scores) -> None:
        raise NotImplementedError

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        """Add the sum of the rows that follow."""
        raise NotImplementedError

    def whitened(self, products: np.ndarray) -> np.ndarray:
        return self.whitening @ products @ self.whitening.T

    def leverage(self, piece: Scores) -> tuple[np.ndarray, np.ndarray]:
        """Each row's h, and 1 − h, which is infinite for a row that is fitted alone."""
        leverage = piece.norms if self.frequency else piece.norms * piece.weights
        return leverage, np.where(leverage < 1 - _FITTED_ALONE, 1 - leverage, np.inf)


def padded(length: int) -> int:
    return -(-length // LANES) * LANES


def _products(columns: np.ndarray) -> np.ndarray:
    """columns @ columns.T, for padded columns."""
    total = np.zeros((len(columns) + 1, len(columns) + 2))
    add_products(total, columns, len(columns))
    return mirrored(total[:-1, :-2])


def bartlett(scores: np.ndarray, lags: int, length: int | None = None) -> np.ndarray:
    """Σ (1 − |l| / (L + 1))·s[t]·s[t − l]' over the first `length` columns s of `scores` and the lags up to L.

    Two rows l apart share L + 1 − l windows of L + 1 rows, so the sum is that of the moving sums' products.
    """
    length = scores.shape[1] if length is None else length
    sums = np.empty((len(scores), padded(length + lags)))
    sum_windows(sums, np.ascontiguousarray(scores), length, lags + 1)
    return _products(sums) / (lags + 1)


class RowProducts(Sum):
    """Σ s·s' / (1 − h)^power over the rows' scores s and leverages h."""

    def __init__(self, solution: Solution, power: int) -> None:
        super().__init__(solution, must_be_white=power > 0)
        self.power = power

    def clear(self) -> None:
        self.total = np.zeros_like(self.whitening)

    def add(self, piece: Scores) -> None:
        scores = piece.scores
        if self.frequency:  # each of a row's w copies has a w-th of its score
            scores /= np.sqrt(np.where(piece.weights > 0, piece.weights, 1.0))
        if self.power:
            scores *= self.leverage(piece)[1] ** (-self.power / 2)
        self.total += _products(scores)

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        self.total += later.total


class LagProducts(Sum):
    """`bartlett` over the rows that count, in their order, with the first and last `lags` of their scores."""

    if_unordered = "give the column of times, as in `time='year'`"

    def __init__(self, solution: Solution, lags: int) -> None:
        super().__init__(solution, must_be_white=False)
        self.lags = lags

    def clear(self) -> None:
        self.total = np.zeros_like(self.whitening)
        self.head = self.tail = self.total[:, :0]

    def add(self, piece: Scores) -> None:
        counted, later = piece.weights > 0, self.blank()
        scores = piece.scores if counted[: piece.length].all() else piece.scores[:, counted]
        length = min(piece.length, scores.shape[1])
        later.total = bartlett(scores, self.lags, length)
        later.head = scores[:, :length][:, : self.lags]
        later.tail = scores[:, max(length - self.lags, 0) : length]
        self.merge(later)

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        self.total += later.total
        if self.tail.size and later.head.size:  # the pairs of rows that straddle the seam
            seam = np.hstack([self.tail, later.head]), self.tail, later.head
            both, left, right = (bartlett(scores, self.lags) for scores in seam)
            self.total += both - left - right
        tail = np.hstack([self.tail, later.tail])
        self.head = np.hstack([self.head, later.head])[:, : self.lags]
        self.tail = tail[:, max(tail.shape[1] - self.lags, 0) :]


def partialling(solution: Solution) -> np.ndarray:
    """For each estimated coefficient, a row that makes x̃ from the whitened columns: its column less its fit on the
    others, scaled so that Σ w·x̃² = 1."""
    root, squares = solution.root_and_squares
    return root.T[solution.kept] / np.sqrt(squares[solution.kept, None])


def summed_by(clusters: Sequence[np.ndarray] | np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each combination of some clusterings' codes, and the total of its rows of `sums`."""
    codes, firsts = crossed(clusters)
    add_rows_by_code(totals := np.zeros((len(firsts), sums.shape[1])), codes, np.ascontiguousarray(sums))
    return firsts, totals


def effective_clusters(squares: np.ndarray) -> list[float]:
    """G* = 1 / Σ a² for the clusters' shares a of each column of `squares` (Carter, Schnepel and Steigerwald, 2017).

    The shares add up to 1, unless collinearity has lost their digits; then every cluster is taken to count.
    """
    is_sound = np.abs(squares.sum(axis=0) - 1) < 1e-3
    return (
        1 / np.where(is_sound, np.einsum("gj,gj->j", squares, squares), 1 / max(len(squares), 1))
    ).tolist()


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


class CellSums:
    """`width` sums for each cell of some clusterings. The first is the cell's weight."""

    def __init__(self, ways: Ways, width: int) -> None:
        self.ways, self.width = ways, width
        # The cells' clusters and sums. A cell may be in several parts, until they are compacted.
        self.parts: list[tuple[np.ndarray, np.ndarray]] = []

    def room_for(self, piece: Scores) -> tuple[np.ndarray, np.ndarray]:
        """The table to add a piece to, and each row's place in it. A blank one takes the pieces of one batch."""
        cell, clusters = piece.placement.cells[self.ways]
        if not self.parts:
            refuse_past_memory(
                8 * clusters.shape[1] * self.width, f"the sums of {clusters.shape[1]:,} clusters"
            )
            self.parts = [(clusters, aligned_zeros(clusters.shape[1], padded(self.width)))]
        return self.parts[0][1], cell[piece.rows]

    def merge(self, later: CellSums, recoding: Recoding) -> None:
        for clusters, sums in later.parts:
            if recoding:
                pairs = zip((recoding[way] for way in self.ways), clusters, strict=True)
                clusters = np.array([theirs if ours is None else ours[theirs] for ours, theirs in pairs])
            if self.parts and self.parts[-1][0] is clusters:  # another thread's share of one batch
                np.add(self.parts[-1][1], sums, out=self.parts[-1][1])
            else:
                self.parts.append((clusters, sums))
        if len(self.parts) > 2 and sum(len(sums) for _, sums in self.parts[1:]) > len(self.parts[0][1]):
            self._compact()

    def _compact(self) -> None:
        count = sum(len(sums) for _, sums in self.parts)
        refuse_past_memory(16 * count * (self.width + 2), f"the scores of {count:,} combinations of clusters")
        clusters = np.hstack([clusters for clusters, _ in self.parts])
        firsts, sums = summed_by(clusters, np.vstack([sums[:, : self.width] for _, sums in self.parts]))
        self.parts = [(clusters[:, firsts], sums)]

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The clusters and the sums of the cells that have a row that counts."""
        if len(self.parts) > 1:
            self._compact()
        clusters, sums = self.parts[0]
        used = slice(None) if sums[:, 0].all() else sums[:, 0] > 0
        return clusters[:, used], sums[used, : self.width]


class ByCell(Sum):
    """A sum that is kept in tables by cell, whose `widths` its subclass sets."""

    widths: dict[Ways, int] = {}  # noqa: RUF012

    def clear(self) -> None:
        self.ways = list(self.widths)
        self.tables = {ways: CellSums(ways, width) for ways, width in self.widths.items()}

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        for ways, table in self.tables.items():
            table.merge(later.tables[ways], recoding)


class ClusterScores(ByCell):
    """The weight and the scores of each cell of all the clusterings. `with_shares`, also those of each cluster, and
    its Σ w·x̃² for each coefficient."""

    def __init__(
        self, solution: Solution, clusterings: Sequence[Clustering], with_shares: bool = True
    ) -> None:
        super().__init__(solution, must_be_white=False)
        self.clusterings, self.finds_homes = clusterings, with_shares
        self.partialling = partialling(solution)[: None if with_shares else 0] @ self.whitening
        self.score_places, self.spare_rows = slice(1, 1 + len(self.whitening)), len(self.partialling)
        self.all_ways, width = tuple(range(len(clusterings))), self.score_places.stop
        self.widths = {self.all_ways: width} | {
            (n,): width + self.spare_rows for n in self.all_ways if with_shares
        }
        self.clear()

    def add(self, piece: Scores) -> None:
        squares = piece.memory[self.score_places.stop :][: self.spare_rows]
        square_combinations(squares, self.partialling, piece.columns, piece.weights)
        for table in self.tables.values():
            add_columns_by_code(*table.room_for(piece), piece.memory)

    def sums_by(self, ways: Ways) -> np.ndarray:
        if ways in self.tables:
            return self.tables[ways].cells()[1]
        clusters, sums = self.tables[self.all_ways].cells()
        return summed_by(clusters[list(ways)], sums)[1]


class Residuals(Sum):
    """Each piece's residuals and fitted values; NaN for a row that does not count."""

    if_unordered = "streamols.predict adds fitted values to it"

    def clear(self) -> None:
        self.parts = [np.empty((2, 0))]

    def add(self, piece: Scores) -> None:
        both = np.where(piece.weights > 0, [piece.residuals, piece.targets - piece.residuals], np.nan)
        self.parts.append(both[:, : piece.length])

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        self.parts += later.parts


class Influence(Sum):
    """The `count` rows with the largest w·e²·h / (1 − h)², each as that, e, h, w·e², its origin and its row."""

    def __init__(self, solution: Solution, count: int) -> None:
        super().__init__(solution)
        self.count = count

    def clear(self) -> None:
        self.rows: list[tuple[float, float, float, float, str, Cell]] = []

    def add(self, piece: Scores) -> None:
        (leverage, free), e, (origin, numbers) = self.leverage(piece), piece.residuals, piece.origin
        squares = e * e * (1.0 if self.frequency else piece.weights)
        pulls = np.where(piece.weights > 0, squares * leverage / free**2, -1.0)
        for r in np.argpartition(-pulls, min(self.count, len(pulls) - 1))[: self.count].tolist():
            if pulls[r] >= 0:
                self.rows.append(
                    (pulls[r], e[r], leverage[r], squares[r], origin, numbers[piece.rows.start + r])
                )

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        self.rows = sorted(self.rows + later.rows, key=lambda row: -row[0])[: self.count]


class ResidualMoments(Sum):
    """The fourth moments of each column's residual on those before it, so that the solution's loadings anchor them."""

    spare_rows = 1  # which keeps the columns

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.columns = solution.residual_map

    def clear(self) -> None:
        self.parts: list[FourthMoments] = []

    def add(self, piece: Scores) -> None:
        counted = piece.weights > 0
        arrays = [values[counted] for values in (*piece.columns[1:], piece.residuals, piece.weights)]
        is_weighted = bool((arrays[-1] != 1).any())
        batch = Batch.of_arrays(
            tuple(range(len(arrays) - 2)), arrays[: len(arrays) - 1 + is_weighted], is_weighted
        )
        if batch.length:
            self._gain([FourthMoments(self.frequency).of(batch, ExactMatrix.of(np.eye(len(arrays))))])

    def merge(self, later: Self, recoding: Recoding = ()) -> None:
        self._gain(later.parts)

    def _gain(self, more: list[FourthMoments]) -> None:
        self.parts = [self.parts[0] + more[0]] if self.parts and more else self.parts or more
