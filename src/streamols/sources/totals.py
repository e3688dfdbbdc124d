"""Telling a row of column totals from an observation."""

import math
import re
from collections.abc import Mapping
from typing import Any

import polars as pl

_COLUMNS = 3  # proof enough, and summing them all would slow a Parquet file by a fifth
_TAIL_ROWS = 20  # notes may follow the totals
_TOLERANCE = 1e-3  # a spreadsheet adds the unrounded values, and saves the rounded ones
_FEWEST_TERMS = 3  # 1, 2, 3 is a series, though 3 = 1 + 2
_WORDS = "totals?|totale|totaal|totalt|sum|summe|summa|suma|somme|gesamt\\w*|all|итого|合計|合计|总计"
# A cell that starts with such a word; in JSON, a value and not a key.
_LABEL = re.compile(rf'(?:^|[,;\t|:])\s*"?(?:grand )?(?:{_WORDS})\b(?![^"]*"\s*:)', re.IGNORECASE)


def rows_called_total(block: bytes, count: int) -> frozenset[int]:
    """Which of the last of a block's `count` rows carry a label such as Total, in any column."""
    last_first = block[-(1 << 14) :].splitlines()[: -_TAIL_ROWS - 1 : -1]
    lines = enumerate(line.decode(errors="replace") for line in last_first)
    return frozenset(count - 1 - back for back, line in lines if _LABEL.search(line))


class Sums:
    """The running sums of one file's last few numeric columns. `state` is JSON-able."""

    def __init__(self, names: list[str], state: Mapping[str, Any] | None = None) -> None:
        self.names = names[-_COLUMNS:]
        self.state = state or {"count": 0, "sums": [0.0] * len(self.names)}

    def plus(self, frame: pl.DataFrame) -> "Sums":
        sums = [total + _sum(frame[name]) for name, total in zip(self.names, self.state["sums"], strict=True)]
        finite = [total if math.isfinite(total) else 0.0 for total in sums]
        return Sums(self.names, {"count": self.state["count"] + frame.height, "sums": finite})

    def last_with_numbers(self, frame: pl.DataFrame) -> int | None:
        last_first = range(frame.height - 1, max(frame.height - _TAIL_ROWS, 0) - 1, -1)
        return next((i for i in last_first if any(frame[name][i] is not None for name in self.names)), None)

    def end_in_totals(self, frame: pl.DataFrame, index: int, is_called_total: bool) -> bool:
        """Whether row `index`, the last that these sums include, equals the sum of the rows before it."""
        values = [frame[name][index] for name in self.names]
        pairs = [(v, total - v) for v, total in zip(values, self.state["sums"], strict=True) if v is not None]
        agree = [math.isclose(value, above, rel_tol=_TOLERANCE) for value, above in pairs if value or above]
        count = self.state["count"] - 1
        if is_called_total and count > 1:  # some of its columns may hold rounded averages
            averages = [math.isclose(value, above / count, rel_tol=0.01) for value, above in pairs]
            return any(agree) or (len(averages) > 1 and all(averages))
        if len(agree) < 2 or not all(agree):
            return False
        earlier = self.state["count"] - frame.height
        return sum(earlier + (frame[name][:index] != 0).sum() >= _FEWEST_TERMS for name in self.names) > 1


def _sum(column: pl.Series) -> float:
    column = column.cast(pl.Float64)
    total = float(column.sum())
    return float(column.drop_nans().sum()) if math.isnan(total) else total
