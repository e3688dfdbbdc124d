"""How to read files that do not explain themselves.

Messages write an option in backticks as a Python keyword, such as `decimal=','`. The command line shows
it as a flag.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import StreamolsError

MISSING = ("", "NA", "NaN", "null", "?", ".", "nan", "NULL", "N/A", "n/a", "#N/A", "<NA>", "\\N")


@dataclass(frozen=True)
class ReadOptions:
    """Ordinary files need none of these. docs/command-line.md describes each."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    names: Sequence[str] = ()
    skip_rows: Sequence[int] = ()
    na_values: Sequence[str] = ()
    text: Sequence[str] = ()
    time_format: str | None = None
    keep_totals: bool = False

    def __post_init__(self) -> None:
        for option in ("names", "skip_rows", "na_values", "text"):
            if isinstance(getattr(self, option), str | int):
                raise StreamolsError(f"{option} takes a list, such as [{getattr(self, option)!r}]")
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
        try:
            "".encode(self.encoding)
        except LookupError:
            raise StreamolsError(f"{self.encoding!r} is not a text encoding that Python knows") from None

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def missing(self) -> list[str]:
        return [*MISSING, *self.na_values]
