"""`where`: a condition on each row, in polars' SQL expressions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from ..errors import DataError, StreamolsError
from ..inputs.tables import Table
from ..inputs.values import Data
from ..provenance import Notes
from .scan import Summable
from .source import Columns, SourceBatch

# polars runs a subquery as it parses, and a subquery can read any file. So outside plain quotes there may be
# no query, and nothing that could hide one: no comment, and no other kind of quoting.
_QUOTED = re.compile(r"""(?<!\w)('[^']*(?<!\\)'|"[^"]*(?<!\\)")""")
_FORBIDDEN = re.compile(
    r"""['"`$#\\]|--|//|/\*|\bselect\b|\(\s*(from|with|table|values)\b|\b(over|columns)\s*\(""", re.IGNORECASE
)


class Where:
    def __init__(self, text: str) -> None:
        self._text, bare = text, _QUOTED.sub(" ", text)
        # A minus that is only a number's sign does no arithmetic.
        self.may_overflow = bool(
            re.search(r"[+*]|[\w)]\s*-|-\s*[^\d\s.]|\b(abs|pow\w*)\b", bare, re.IGNORECASE)
        )
        if found := _FORBIDDEN.search(bare):
            raise self._refusal(
                f"it must be a plain condition on one row, so it cannot have {found[0]!r} there"
            )
        with self._explained():
            self.condition = pl.sql_expr(text)
        self.columns = list(dict.fromkeys(self.condition.meta.root_names()))
        self._is_checked = False
        if not self.columns:
            raise self._refusal("it names no column; text goes in 'single quotes', and a name in \"double\"")

    def _refusal(self, cause: str) -> StreamolsError:
        return StreamolsError(f"cannot use `where={self._text!r}`: {cause}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0]
            if "cannot compare" in cause:
                cause = "it compares values of different types; write 7, 'text' or date '2025-01-31' as the column has"
            raise self._refusal(cause) from None

    def holds(self, values: pl.DataFrame) -> pl.Series:
        """For each row. It does not hold where a value that it needs is missing."""
        values = values.fill_nan(None)
        if self.may_overflow:  # polars would wrap around
            values = values.cast({pl.selectors.integer(): pl.Int128})
        with self._explained():
            if not self._is_checked and pl.Null not in values.dtypes:
                self._refuse_summaries(self.condition, values.clear(2), values.clear(3))
                self._is_checked = True
            truths = values.select(self.condition).to_series()
        if truths.dtype not in (pl.Boolean, pl.Null):
            raise self._refusal("it is no condition, such as x > 0")
        return truths.cast(pl.Boolean).fill_null(False)

    def _refuse_summaries(self, part: pl.Expr, two: pl.DataFrame, three: pl.DataFrame) -> None:
        """Such as avg(x), which would differ from batch to batch."""
        short, long = two.select(part), three.select(part)
        if long.height != 3 if part.meta.root_names() else not short.equals(long):
            raise self._refusal("it depends on other rows than the one at hand")
        for operand in part.meta.pop():
            self._refuse_summaries(operand, two, three)


def compared_columns(where: str | None) -> list[str]:
    return [] if where is None else Where(where).columns


@dataclass
class Filtered:
    """A consumer of frames that passes on only the rows for which a condition holds."""

    consumer: Summable
    where: Where

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.where.columns, "copy"), **self.consumer.columns}

    @property
    def position(self) -> Notes:
        return self.consumer.position

    def take(self, batch: SourceBatch) -> None:
        table = Table(batch.frame)
        values = pl.DataFrame([_in_polars(name, table.column(name)) for name in self.where.columns])
        if len(kept := self.where.holds(values).arg_true().to_numpy().astype(np.intp)):
            rows = np.asarray(batch.rows)[kept].tolist()
            try:
                self.consumer.take(replace(batch, frame=table.take(kept).data, rows=rows))
            except DataError as error:
                raise DataError(
                    error.problem, error.column, None if error.row is None else kept[error.row]
                ) from None

    def blank(self) -> Self:
        return replace(self, consumer=self.consumer.blank())

    def to_bytes(self) -> bytes:
        return self.consumer.to_bytes()

    def add(self, result: bytes) -> None:
        self.consumer.add(result)


def _in_polars(name: str, column: Data) -> pl.Series:
    if isinstance(column, list | tuple | np.ma.MaskedArray):  # polars would cast to the type of the first
        column = [None if v is np.ma.masked else v.item() if isinstance(v, np.generic) else v for v in column]
    return pl.Series(name, column, strict=False)
