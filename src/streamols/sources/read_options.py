"""How to read cells and files that do not explain themselves.

Messages write an option in backticks as a Python keyword, such as `decimal=','`. The command line shows
it as a flag.
"""

import hashlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from ..errors import StreamolsError

MISSING = ("", "NA", "NaN", "null", "?", ".", "nan", "NULL", "N/A", "n/a", "#N/A", "<NA>", "\\N")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
UNITS = ("s", "ms", "us", "ns", "days")


@dataclass(frozen=True)
class ReadOptions:
    """Ordinary files need none of these. docs/command-line.md describes each."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    names: Sequence[str] = ()
    skip_rows: Sequence[int | str] = ()
    na_values: Sequence[str | float] = ()
    text: Sequence[str] = ()
    time_format: str | None = None
    keep_totals: bool = False
    sheet: str | None = None
    where: str | pl.Expr | None = None

    def __post_init__(self) -> None:
        for option in ("names", "skip_rows", "na_values", "text"):
            if isinstance(getattr(self, option), str | int | float):
                raise StreamolsError(f"{option} takes a list, such as [{getattr(self, option)!r}]")
        if not isinstance(self.where, str | pl.Expr | None):
            raise StreamolsError(
                f"where takes SQL text, such as 'x > 0', or a polars expression, not a {type(self.where).__name__}"
            )
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise StreamolsError(f"the separator must be one plain character, not {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise StreamolsError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'", "_"):
            raise StreamolsError(
                f"the thousands mark must be one of . , ' _ or a space, not {self.thousands!r}"
            )
        if self.thousands is not None and self.thousands == self.decimal:
            raise StreamolsError("the decimal mark and the thousands mark must differ")
        if self.time_format not in (None, *UNITS) and not self.time_pattern:
            units = ", ".join(UNITS)
            raise StreamolsError(f"the time format {self.time_format!r} has no % and is none of {units}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise StreamolsError(f"{self.encoding!r} is not a text encoding that Python knows") from None
        self.skips(0)

    @property
    def where_id(self) -> str | None:
        """The condition as text that tells it from any other. A polars expression does not print all that it holds."""
        if not isinstance(self.where, pl.Expr):
            return self.where
        return f"{self.where} ({hashlib.sha256(self.where.meta.serialize(format='json').encode()).hexdigest()[:8]})"

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def time_pattern(self) -> str | None:
        return self.time_format if "%" in (self.time_format or "") else None

    @property
    def missing_texts(self) -> list[str]:
        return [str(value).strip() for value in self.na_values]

    @property
    def missing_numbers(self) -> list[float]:
        texts = (text.replace(self.decimal_mark, ".") for text in self.missing_texts)
        return [float(text) for text in texts if PLAIN_NUMBER.fullmatch(text)]

    @cached_property
    def skipped(self) -> list[range]:
        spans: list[range] = []
        for rows in self.skip_rows:
            ends = re.fullmatch(r"(\d{1,18})(-(\d{1,18})?)?", str(rows))
            if not ends or (last := int(ends[3] or (sys.maxsize - 1 if ends[2] else ends[1]))) < int(ends[1]):
                raise StreamolsError(f"rows to skip are written as 2, '5-9' or '14-', not {rows!r}")
            first = spans.pop().start if spans and spans[-1].stop == int(ends[1]) else int(ends[1])
            spans.append(range(first, last + 1))
        return spans

    def skips(self, row: int) -> bool:
        return any(row in span for span in self.skipped)
