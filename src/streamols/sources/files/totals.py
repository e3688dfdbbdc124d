"""Rows of totals in a spreadsheet's table. One is left out only if both its label and its numbers say so."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
import polars as pl

from ...provenance import Notes
from ..decoder import ROW, Flaws
from ..source import log
from .text_file import Mark

_COLUMNS = 3  # proof enough
_TOLERANCE = 1e-3  # a spreadsheet adds the unrounded values, and saves the rounded ones
_TAIL_ROWS = 20  # notes may follow the totals
_FEWEST_TERMS = 4  # 1, 1, 2, 4 is a series
_START_BYTES, _END_BYTES, _LAST_LINES_BYTES = 1 << 16, 1 << 13, 1 << 9
_WORDS = "totals?|totale|totaal|totalt|sum|summe|somme|gesamt|gesamtsumme|gesamtergebnis|Итого|合計|合计|总计"
_TOTAL = re.compile(rf"(?i:(grand |sub-? ?)?({_WORDS})( for .*| of .*| ?\(.*\)|:)?)|.+ T(otal|OTAL)")
_AVERAGE = re.compile(r"(?i:average|mean):?")
_TOTAL_HINT, _AVERAGE_HINT = re.compile(rf"({_WORDS})(?![a-z_])".encode()), re.compile(b"average|mean")
_ADVICE = "leave it out with `skip_rows=[{}]`, or fit it with `keep_totals=True`"


def hints(block: bytes, is_first: bool) -> list[int]:
    """Where such labels may stand. Totals and subtotals show near the start or at the end, if anywhere."""
    searches = [
        (_TOTAL_HINT, len(block) - _END_BYTES, None),
        (_AVERAGE_HINT, len(block) - _LAST_LINES_BYTES, None),
    ]
    return [
        max(start, 0) + found.start()
        for hint, start, stop in [*searches, *[(_TOTAL_HINT, 0, _START_BYTES)] * is_first]
        for found in hint.finditer(block[max(start, 0) : stop].lower())
    ]


def label_among(cells: list[str]) -> Mark | None:
    return (
        "total"
        if any(map(_TOTAL.fullmatch, cells))
        else "average"
        if any(map(_AVERAGE.fullmatch, cells))
        else None
    )


class Totals:
    """The running count, sums and largest sizes of a file's last few numeric columns. `state` is JSON-able."""

    def __init__(self, names: Iterable[str], origin: str, state: Notes | None) -> None:
        self._names, self._origin = list(names)[-_COLUMNS:], origin
        self.state = state or {
            "count": 0,
            "sums": [0.0] * len(self._names),
            "peaks": [0.0] * len(self._names),
        }

    def screen(self, frame: pl.DataFrame, marks: Mapping[int, Mark], flaws: Flaws) -> pl.DataFrame:
        """The frame without the rows that are surely totals. The first that only may be one is a flaw."""
        if not frame.height or not self._names:
            return frame
        columns, rows, start = [frame[name].cast(pl.Float64) for name in self._names], frame[ROW], 0
        last_first = range(len(rows) - 1, max(len(rows) - _TAIL_ROWS, -1), -1)
        last = next((i for i in last_first if any(column[i] is not None for column in columns)), 0)
        labelled, totals = rows.is_in(list(marks)).arg_true() if marks else (), []
        for i in sorted({last, columns[-1].arg_max() or 0, *labelled}):
            self._add([column[start:i] for column in columns])
            row, start = rows[i], i
            verdict = self._verdict([column[i] for column in columns], marks.get(row))
            if verdict == "sure":
                log.warning(
                    f"{self._origin}: row {row} holds the column totals and is not fitted; `keep_totals=True` fits it"
                )
                flaws.pop(row, None)
                totals.append(row)
                start += 1
            elif verdict:
                flaws[row] = None, f"{verdict}; {_ADVICE.format(row)}"
                break
        self._add([column[start:] for column in columns])
        return frame.filter(~pl.col(ROW).is_in(totals)) if totals else frame

    def _add(self, columns: list[pl.Series]) -> None:
        sums, peaks = list(self.state["sums"]), list(self.state["peaks"])
        for i, column in enumerate(columns):
            if not math.isfinite(total := float(column.sum())):
                total = float((column := column.filter(column.is_finite())).sum())
            sums[i] += total
            peaks[i] = max(peaks[i], *(abs(cast("float", end or 0)) for end in (column.min(), column.max())))
        self.state = {"count": self.state["count"] + len(columns[0]), "sums": sums, "peaks": peaks}

    def _verdict(self, cells: list[float | None], mark: Mark | None) -> str | None:
        count, triples = self.state["count"], zip(cells, self.state["sums"], self.state["peaks"], strict=True)
        present = [triple for triple in triples if triple[0] is not None and math.isfinite(triple[0])]
        values, sums, peaks = np.array(present, float).reshape(-1, 3).T
        is_sum = np.abs(values - sums) <= _TOLERANCE * np.maximum(np.abs(sums), peaks)
        is_mean = np.abs(values * count - sums) <= 10 * _TOLERANCE * np.abs(sums)
        if mark == "total":
            is_sure = count > 1 and is_sum.any() and (is_sum | is_mean).all()
            return "sure" if is_sure else "it is labelled as a total, but is not the sum of the rows above"
        if mark == "average" and count > 1 and len(values) and is_mean.all():
            return "it holds the averages of the rows above"
        if (
            count >= _FEWEST_TERMS
            and len(values) > 1
            and is_sum.all()
            and (np.abs(values) > 1.01 * peaks).any()
        ):
            return "it holds the sums of the rows above"
        return None
