"""A source that a fit can read again."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np

from ..compiler.grids import aligned_zeros
from ..compiler.jit import LANES
from ..effects.absorbed import Absorbed
from ..errors import DataError, StreamolsError
from ..inputs.values import Cell, Data
from ..kernels.algebra import Pairs
from ..provenance import Notes
from ..residuals.anchored import part_of
from ..residuals.clusters import by_cluster
from ..residuals.rereadable import ClusterSums, Rereadable
from ..solve import Solution
from ..sources.opening import open_source, scan_chosen
from ..sources.read_options import ReadOptions
from ..sources.source import StartAgain, notes_hidden
from .agreement import check_agreement
from .scoring import Fit, Learned, Scoring, Tally
from .tallies import (
    CellScores,
    Influence,
    NeighbourProducts,
    Residuals,
    RowProducts,
    bartlett,
    products_of_lines,
)
from .ways import Way, Ways

Kind = TypeVar("Kind", bound=Tally)

_FEW_COLUMNS, _MOST_INFLATION = 4, 10.0  # the variance inflation factor up to which centring is enough


class Question(NamedTuple, Generic[Kind]):
    """A sum that a covariance needs: the tally to keep, the ways to keep it by, and how to read it."""

    solution: Solution
    tally: Kind
    ways: list[Way]
    answer: Callable[[Kind, Ways], ClusterSums]


def _basis(solution: Solution, must_be_white: bool) -> tuple[Pairs, np.ndarray]:
    """The columns whose scores to sum, and the matrix that whitens them.

    Whitening each row exactly costs the square of the width. Where the columns are far from collinear, it loses
    nothing to centre them alone, and whiten their sums.
    """
    state, size, kept = solution.state, len(solution.labels), solution.kept
    whitening = solution.root.copy()
    whitening[1:, 0] = 0.0
    scales = np.sqrt(np.append(state.weight, state.squares(centred=solution.method.intercept)[:-1]))
    if (
        must_be_white
        or size < _FEW_COLUMNS
        or not ((whitening * scales)[:, kept] ** 2).sum(axis=0).max(initial=0) < _MOST_INFLATION
    ):
        return solution.score_columns, np.eye(size)
    centring = Pairs.of(np.eye(size + 1)[:-1] * kept[:, None])
    if solution.method.intercept:
        centring.cells[1:, :, 0] = -state.matrix[0, :, 1:size].T * kept[1:, None]
    return Pairs.stacked(centring, solution.score_columns[-1:]), whitening


def _in_order_of_time(keys: list[Cell], column: str) -> list[int]:
    """Texts must differ only in their digits, and so have no names of months."""
    texts = [key for key in keys if isinstance(key, str)]
    if len({re.sub(r"\d", "0", text) for text in texts}) <= 1 and all(
        re.match(r"\d{4}(\D|$)", t) for t in texts
    ):
        with suppress(TypeError):
            return sorted(range(len(keys)), key=keys.__getitem__)
    raise DataError(
        "its order in time is unclear; give numbers, dates, or digits of fixed width that start with the year, "
        "such as '2001-03'",
        column,
    )


@dataclass(eq=False)
class Rereading(Rereadable):
    data: Data
    options: ReadOptions
    position: Notes  # says how the keys were typed
    keeps_order: bool
    learned: Learned
    unanchoring: Pairs  # row i makes anchored column i from the learned ones
    absorbed: Absorbed | None
    clusters: list[Way]
    time: str | None
    lags: int | None
    _answers: dict[tuple[object, bytes], ClusterSums] = field(default_factory=dict)
    _gathered: dict[tuple[object, bytes], Question] | None = None

    def _fit(self, solution: Solution, columns: Pairs, tally: Tally, wants_targets: bool = False) -> Fit:
        anchor = part_of(solution, Rereadable, "this")[1]
        mixing, lines = (anchored := columns @ anchor) @ self.unanchoring, np.empty((0, 0))
        if self.absorbed:
            mixing, values = self.absorbed.combined(anchored)
            lines = aligned_zeros(len(values), -(-len(mixing) // LANES) * LANES)
            lines[:, : len(mixing)] = values
        return Fit(
            Pairs.stacked(mixing, anchor[-1:] @ self.unanchoring) if wants_targets else mixing,
            lines,
            tally,
            wants_targets,
        )

    def _read(
        self, asked: list[tuple[Solution, Pairs, Tally]], ways: list[Way], wants_targets: bool = False
    ) -> Scoring:
        """One pass, in which each tally takes the scores of a solution's columns."""
        required = [*chain(*self.clusters), *filter(None, [self.time])]
        places = Ways(ways, self.absorbed, self.learned.spec.drop, ways == [(self.time,)], required)
        blank = Scoring(
            self.learned, places, [self._fit(*each, wants_targets) for each in asked], self.position
        )
        with closing(open_source(self.data, self.options)) as source, notes_hidden():
            while True:
                with suppress(StartAgain):
                    scan_chosen(source, scoring := blank.blank(), self.options.where)
                    break
        scoring.ways.refuse_twins()
        for (solution, columns, _), fit in zip(asked, scoring.fits, strict=True):
            check_agreement(solution, columns, fit.sums, scoring)
        return scoring

    def _tally(self, solution: Solution, tally: Kind, wants_targets: bool = False) -> Kind:
        return cast(
            Kind, self._read([(solution, solution.score_columns, tally)], [], wants_targets).fits[0].tally
        )

    def _answer(self, questions: dict[tuple[object, bytes], Question]) -> None:
        """In one pass. They are all of one kind."""
        if not (asked := list(questions.values())):
            return
        bases = [_basis(q.solution, must_be_white=bool(getattr(q.tally, "power", 0))) for q in asked]
        scoring = self._read(
            [(q.solution, basis[0], q.tally) for q, basis in zip(asked, bases, strict=True)], asked[0].ways
        )
        for (key, question), (_, whitening), fit in zip(questions.items(), bases, scoring.fits, strict=True):
            sums = question.answer(fit.tally, scoring.ways)
            self._answers[key] = sums._replace(middle=whitening @ sums.middle @ whitening.T)

    def _ask(self, kind: object, question: Question[Kind]) -> ClusterSums:
        solution = question.solution
        key = kind, (solution.score_columns @ part_of(solution, Rereadable, "this")[1]).cells.tobytes()
        if key not in self._answers and solution.df_resid > 0:
            if self._gathered is None:
                self._answer({key: question})
            else:
                self._gathered[key] = question
        return self._answers.get(key) or ClusterSums(
            np.full((len(solution.labels),) * 2, math.nan), {"": 0}, 0
        )

    @contextmanager
    def gathering(self) -> Iterator[None]:
        self._gathered = gathered = dict[tuple[object, bytes], Question]()
        try:
            yield
        finally:
            self._gathered = None
        self._answer(gathered)

    def by_row(self, solution: Solution, power: int) -> np.ndarray:
        def answer(tally: RowProducts, _: Ways) -> ClusterSums:
            return ClusterSums(np.asarray(tally.total), {}, 0)

        return self._ask(
            power, Question(solution, RowProducts(power, solution.method.frequency), [], answer)
        ).middle

    def by_cluster(self, solution: Solution) -> ClusterSums:
        def answer(tally: CellScores, ways: Ways) -> ClusterSums:
            clusters, scores = tally.cells()
            signed = by_cluster(list(clusters), scores, are_distinct=True)
            sums = [(sign * products_of_lines(own), len(own)) for sign, own in signed]
            counts = {"^".join(way): count for way, (_, count) in zip(self.clusters, sums, strict=False)}
            return ClusterSums(np.sum([middle for middle, _ in sums], axis=0), counts, ways.effect_parameters)

        if not self.clusters:
            raise StreamolsError("cov_type='cluster' needs the column of clusters, as in `cluster='firm'`")
        return self._ask(
            "cluster", Question(solution, CellScores(len(solution.labels)), self.clusters, answer)
        )

    def by_time(self, solution: Solution, as_panel: bool) -> ClusterSums:
        lags, time = self.lags, self.time
        if lags is None:
            raise StreamolsError("errors that allow for autocorrelation need the longest lag, as in `lags=4`")

        def check_length(times: float) -> None:
            if lags >= times:
                raise StreamolsError(
                    f"`lags={lags}` must be fewer than the {times:,.0f} times that there are"
                )

        def of_rows(tally: NeighbourProducts, _: Ways) -> ClusterSums:
            check_length(solution.nobs)
            return ClusterSums(np.asarray(tally.total), {}, 0)

        def of_times(tally: CellScores, ways: Ways) -> ClusterSums:
            (codes,), scores = tally.cells()
            if not as_panel and len(scores) != solution.nobs:
                raise DataError(
                    "some rows share a time, so they have no order; for a panel use `cov_type='DK'`", time
                )
            check_length(len(scores))
            order = _in_order_of_time(list(map(ways.met.keys[0].list.__getitem__, codes.tolist())), str(time))
            return ClusterSums(
                bartlett(scores[order].T, lags), {str(time): len(scores)}, ways.effect_parameters
            )

        if time is not None:
            return self._ask(
                ("times", as_panel), Question(solution, CellScores(len(solution.labels)), [(time,)], of_times)
            )
        if as_panel or not self.keeps_order:
            cause = (
                "Driscoll-Kraay errors need" if as_panel else "a Spark frame's rows have no order, so give"
            )
            raise StreamolsError(f"{cause} the column of times, as in `time='year'`")
        if solution.method.frequency:
            raise StreamolsError("with frequency weights, the copies of a row have no order in time")
        return self._ask("neighbours", Question(solution, NeighbourProducts(lags), [], of_rows))

    def residuals(self, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
        if not self.keeps_order:
            raise StreamolsError(
                "a Spark frame's rows have no order; streamols.predict adds fitted values to it"
            )
        residuals, fitted = np.hstack([np.empty((2, 0)), *self._tally(solution, Residuals(), True).parts])
        return residuals, fitted

    def influential(self, solution: Solution, count: int) -> dict[str, Data]:
        rows = self._tally(solution, Influence(count, solution.method.frequency)).rows
        pulls, e, leverage, squares = np.array([(row[0], *row[3:]) for row in rows]).reshape(-1, 4).T
        with np.errstate(divide="ignore", invalid="ignore"):
            # sigma2 without the row.
            others = (solution.rss - squares / (1 - leverage)) / (solution.df_resid - 1)
            return {
                "origin": [row[1] for row in rows],
                "row": [row[2] for row in rows],
                "cooks_d": pulls / (solution.rank * solution.sigma2),
                "leverage": leverage,
                "resid": e,
                "student_resid": np.sign(e) * np.sqrt(squares / (others * (1 - leverage))),
            }
