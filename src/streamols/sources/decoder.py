"""The one place where a column gets its type, whether it comes from a file, a pipe or a topic."""

from collections.abc import Collection

import polars as pl

from ..inputs.times import FARTHEST, LIKELY_SECONDS, many_times
from .key_cells import VERBATIM, KeyReader
from .read_options import ReadOptions
from .row_filter import Where
from .source import NUMBERS, TIMES, Columns
from .spellings import QUOTED, Cells, seconds, typed

KINDS = "streamols.columns"  # the note that holds a decoder's `kinds`


class Decoder:
    """A column's first cells settle its kind. `kinds` holds those settled so far, and is JSON-able.

    The kinds of the `retypable` keys may yet widen, since the source can start again.
    """

    def __init__(
        self, columns: Columns, options: ReadOptions, kinds: dict[str, str], retypable: Collection[str] = ()
    ) -> None:
        self.where = None if options.where is None else Where(options.where)
        self.compared = self.where.columns if self.where else []
        self.columns: Columns = {**dict.fromkeys(self.compared, "copy"), **columns}
        self.kinds, keys = kinds, [name for name, role in columns.items() if role == "label"]
        self._keys = [KeyReader(name, kinds, name in retypable) for name in keys]
        kinds |= {name: VERBATIM for name in keys if name in options.text}
        kinds |= {name: TIMES for name, role in columns.items() if role == "time" and options.time_pattern}

    def reads_text(self, name: str) -> bool:
        """Whether a column's spelling matters, and not only the numbers in it."""
        return self.columns[name] == "label" or bool(self.where and self.where.reads_text(name))

    def likely_numbers(self) -> list[str]:
        """The columns that a parser should try to read straight to floats."""
        values = (name for name, role in self.columns.items() if role != "copy" and not self.reads_text(name))
        return [name for name in values if self.kinds.get(name, NUMBERS) == NUMBERS]

    def values(self, cells: Cells) -> pl.DataFrame:
        """The rows that are wanted, with their numbers and times typed."""
        if self.where:
            cells.frame = cells.frame.filter(self.where.holds(cells, self.columns))
        columns = cells.frame.to_dict()
        for name, role in self.columns.items():
            if role == "copy" and columns[name].dtype == pl.String:
                columns[name] = columns[name].str.strip_suffix(QUOTED)
                if cells.options.decimal_mark == ",":
                    columns[name] = columns[name].str.replace(r"^([-+]?\d+),(\d+)$", "$1.$2")
            elif role not in ("label", "copy"):
                columns[name] = typed(columns[name], cells, self.kinds, role == "time")
            if role == "time" and columns[name].dtype.is_numeric():
                columns[name] = _clock(seconds(columns[name], cells))
        return pl.DataFrame(columns)

    def keys(self, cells: Cells) -> pl.DataFrame:
        """The frame with its keys typed. This comes last, so that rows which are left out have no say."""
        return (
            cells.frame.with_columns([key.read(cells) for key in self._keys]) if self._keys else cells.frame
        )


def _clock(times: pl.Series) -> pl.Series:
    """Seconds for a model. It would doubt bare numbers before 1973, so those go to it as datetimes."""
    if not (times < LIKELY_SECONDS[0]).any() or not (times.abs() < FARTHEST // 10**9).all(ignore_nulls=False):
        return times
    return pl.Series(times.name, many_times(times.to_numpy(), len(times)).nanoseconds.view("M8[ns]"))
