"""A block of delimited records as polars can be trusted with it, and its records one by one."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import polars as pl

from ..key_cells import QUOTED
from ..read_options import MISSING
from .header import records
from .quoting import Layout

_QUOTED_WORD = re.compile(b'(?<!")("(?:%s))"(?!")' % "|".join(map(re.escape, MISSING[1:])).encode())


def marked(data: bytes) -> bytes:
    """Parsers drop the quotes that make "NA" a key."""
    return _QUOTED_WORD.sub(rb'\1%s"' % QUOTED.encode(), data)


class CsvBlock:
    """Records that should have `width` cells, with no stray quote and no lone CR."""

    def __init__(self, data: bytes, separator: str, width: int, layout: Layout | None = None) -> None:
        self.data, self.separator, self.width = data, separator, width
        self.layout = layout or Layout(data, separator)

    @classmethod
    def written_anew(cls, text: str, separator: str, width: int) -> Self:
        written, plain = io.StringIO(), separator.replace(" ", "\t")
        csv.writer(written, delimiter=plain).writerows(record.cells for record in records(text, separator))
        return cls(written.getvalue().encode(), plain, width)

    def read(self, places: Sequence[int], floats: Mapping[int, str], comma: bool = False) -> pl.DataFrame:
        """Some columns, as text but for `floats`, each of which has a word for a missing value.

        Where all are read and some are floats, polars refuses a row that has too many cells.
        """
        # polars takes the width from the first line, and one that starts with x^ for compressed data.
        first, names = self.data[: self.data.find(b"\n")], list(map(str, range(self.width)))
        is_plain = first.count(self.separator.encode()) == self.width - 1 and first[:1] not in b"x\r"
        header = b"" if is_plain and b'"' not in first else self.separator.join(names).encode() + b"\n"
        return pl.read_csv(
            # Among decimal commas polars would still read 1.234 as a fraction.
            header + (self.data.replace(b".", b"!") if comma else self.data),
            has_header=bool(header),
            separator=self.separator,
            schema={name: pl.Float64 if i in floats else pl.String for i, name in enumerate(names)},
            columns=places,
            null_values={str(i): word for i, word in floats.items() if word} or None,
            decimal_comma=comma,
            truncate_ragged_lines=not floats,
        )

    def record(self, row: int) -> str:
        ends = self.layout.ends
        return self.data[ends[row - 1] + 1 if row else 0 : ends[row] + 1].decode(errors="replace")

    def cells(self, row: int) -> list[str]:
        [record] = records(self.record(row), self.separator, 1)
        return [cell.strip(" \t\ufeff" + QUOTED) for cell in record.cells]

    def rows_at(self, offsets: list[int] | np.ndarray) -> list[int]:
        return np.unique(np.searchsorted(self.layout.ends, offsets)).tolist() if len(offsets) else []

    def rows_of_several_lines(self) -> list[int]:
        line_feeds = np.flatnonzero(np.frombuffer(self.data, np.uint8) == ord("\n"))
        return self.rows_at(np.setdiff1d(line_feeds, self.layout.ends, assume_unique=True))
