"""Rows of totals in a spreadsheet's table. One is left out only if both its label and its numbers say so."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from ...provenance import Notes
from ..decoder import ROW, Flaws
from ..source import log
from .open_file import Mark

_COLUMNS = 3  # proof enough
_TOLERANCE = 1e-3  # a spreadsheet adds the unrounded values, and saves the rounded ones
_FEWEST_TERMS = 4  # 1, 1, 2, 4 is a series
_START_BYTES, _END_BYTES, _LAST_LINES_BYTES = 1 << 18, 1 << 14, 1 << 9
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
        table = np.array([frame[name].cast(pl.Float64).to_numpy() for name in self._names])
        is_present = np.isfinite(table)
        table[~is_present] = 0
        rows, start = frame[ROW].to_numpy(), 0
        last, largest = len(rows) - 1 - int(is_present.any(0)[::-1].argmax()), int(np.abs(table[-1]).argmax())
        totals = []
        for i in sorted({last, largest, *np.flatnonzero(np.isin(rows, list(marks))).tolist()}):
            self._add(table[:, start:i])
            row, start = int(rows[i]), i
            verdict = self._verdict(table[:, i], is_present[:, i], marks.get(row))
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
        self._add(table[:, start:])
        return frame.filter(~pl.col(ROW).is_in(totals)) if totals else frame

    def _add(self, table: np.ndarray) -> None:
        sums = np.nan_to_num(self.state["sums"] + table.sum(1))
        peaks = np.maximum(self.state["peaks"], np.abs(table).max(1, initial=0))
        self.state = {
            "count": self.state["count"] + table.shape[1],
            "sums": sums.tolist(),
            "peaks": peaks.tolist(),
        }

    def _verdict(self, values: np.ndarray, is_present: np.ndarray, mark: Mark | None) -> str | None:
        count, values = self.state["count"], values[is_present]
        sums, peaks = (np.array(self.state[name])[is_present] for name in ("sums", "peaks"))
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
