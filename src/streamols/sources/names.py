"""Column names: finding the ones that the user means, and telling an index from a measurement."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..errors import StreamolsError
from ..inference.summary import some

_INDEX = re.compile(r"|id|row_?id|row_?names|row\.names|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def folded(name: str) -> str:
    return tidy(name).casefold()


def is_index(name: object) -> bool:
    return isinstance(name, str) and _INDEX.fullmatch(name) is not None


def listed(names: Iterable[Any], most: int | None = 12) -> str:
    texts = list(map(repr, names))
    return some(texts, most or len(texts))


def require(wanted: Iterable[Any], present: Collection[Any], origin: str) -> None:
    """Refuse a wanted column that is absent, offering the nearest name."""
    for name in wanted:
        if name not in present:
            by_fold = {folded(str(column)): column for column in present}
            nearest = difflib.get_close_matches(folded(str(name)), by_fold, n=1)
            advice = f"did you mean {by_fold[nearest[0]]!r}?" if nearest else f"it has {listed(present)}"
            raise StreamolsError(f"{origin} has no column {name!r}; {advice}")


def respelt(header: Sequence[str], wanted: Collection[str]) -> list[str]:
    """The header, with the user's spelling for each name that differs only in case or surrounding space."""
    names = [name if name in wanted else tidy(name) for name in header]
    for name in set(wanted).difference(names):
        alike = [i for i, other in enumerate(names) if folded(other) == folded(name) and other not in wanted]
        if len(alike) == 1:
            names[alike[0]] = name
    return names
