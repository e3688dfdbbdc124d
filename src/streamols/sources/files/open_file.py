"""One opened file, whatever its format, and the parts that it is read in."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

import polars as pl

from ..decoder import Decoder, Flaws
from ..key_cells import Form
from ..read_options import ReadOptions
from ..source import ColumnTypes

Mark = Literal["header", "total", "average"]


@dataclass
class FilePart:
    """The cells of one stretch of a file. Row numbers count empty rows too, as a spreadsheet's do.

    `marks` are the rows that repeat the header, which are not among the cells, or carry such a label.
    """

    cells: pl.DataFrame
    next_row: int
    flaws: Flaws = field(default_factory=dict)
    marks: dict[int, Mark] = field(default_factory=dict)
    next_offset: int = 0
    share_read: float = 0.0


class OpenFile(Protocol):
    names: list[str]
    options: ReadOptions
    form: Form
    has_rows: bool

    def schema(self, names: Collection[str] | None) -> ColumnTypes:
        """What these columns hold in the first rows; by default all of them."""

    def parts(self, decoder: Decoder, resume: tuple[int, int] | None) -> Iterator[FilePart | None]:
        """Read on from an earlier part's `next_offset` and `next_row`. None comes while a pipe is idle."""
