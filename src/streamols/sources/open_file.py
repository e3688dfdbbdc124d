"""One opened file, whatever its format, and the parts that it is read in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import polars as pl

from . import cells
from .batch import Role
from .options import ReadOptions

SAMPLE_ROWS = 2000
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LATEST_SECOND = 1e11  # the year 5138, or 1973 in milliseconds

ColumnTypes = Mapping[str, tuple[Role, pl.DataType]]
Flaw = tuple[str | None, str]  # the column and the problem


@dataclass(frozen=True)
class FilePart:
    """The rows from one stretch of a file. Row numbers count empty rows too, as a spreadsheet's do."""

    frame: pl.DataFrame
    rows: Sequence[int]
    next_row: int
    flaws: Mapping[int, Flaw] = field(default_factory=dict)
    called_total: frozenset[int] = frozenset()
    next_offset: int = 0
    bytes_read: int = 0

    def shifted(self, by: int) -> "FilePart":
        rows = self.rows
        return replace(
            self,
            rows=range(rows.start + by, rows.stop + by)
            if isinstance(rows, range)
            else [r + by for r in rows],
            next_row=self.next_row + by,
            flaws={row + by: flaw for row, flaw in self.flaws.items()},
            called_total=frozenset(row + by for row in self.called_total),
        )

    def without(self, rows: Sequence[int]) -> "FilePart":
        if not any(row in self.rows for row in rows):
            return self
        keep = ~np.isin(self.rows, rows)
        flaws = {row: flaw for row, flaw in self.flaws.items() if row not in rows}
        return replace(
            self, frame=self.frame.filter(keep), rows=np.array(self.rows)[keep].tolist(), flaws=flaws
        )


class OpenFile(Protocol):
    """`sample` holds the first rows; its text is stripped, and null where missing."""

    names: list[str]
    options: ReadOptions

    @property
    def sample(self) -> pl.DataFrame: ...

    def dtype(self, name: str, role: Role) -> pl.DataType:
        """The type that this column's cells should be read as, here and in later files."""

    def parts(self, columns: ColumnTypes, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        """Read on from `resume`, which is an earlier part's `next_offset` and `next_row`."""


def typed_part(
    frame: pl.DataFrame, rows: Sequence[int], next_row: int, columns: ColumnTypes, options: ReadOptions
) -> FilePart:
    """Convert the text in `columns`, noting the cells that fail. Other columns stay as they are."""
    flaws: dict[int, Flaw] = {}
    converted = frame.to_dict()
    for name, (role, dtype) in columns.items():
        values = frame[name]
        if values.dtype == cells.TEXT:
            text = cells.present(values, options)
            values = cells.convert(text, dtype, options)
            # Only the first flaw is reported, but skipped rows and a totals row may come before it.
            for i in (values.is_null() & text.is_not_null()).arg_true().head(len(options.skip_rows) + 2):
                problem = cells.complaint(text[i], name, dtype, role, options)
                flaws.setdefault(rows[i], (name, problem))
        if role == "time" and values.dtype.is_numeric():
            if options.time_format in PER_SECOND:
                values = values.cast(cells.NUMBER) / PER_SECOND[options.time_format]
            else:
                for i in (values.cast(cells.NUMBER) > _LATEST_SECOND).arg_true().head(1):
                    problem = f"{values[i]} is too late for seconds; give its unit, as in `time_format='ms'`"
                    flaws.setdefault(rows[i], (name, problem))
        converted[name] = values
    return FilePart(pl.DataFrame(converted), rows, next_row, flaws)
