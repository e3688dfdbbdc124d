"""Column names: finding the ones that the user means, and telling an index from a measurement."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ..errors import StreamolsError
from ..inference.summary import some

_INDEX = re.compile(r"|id|row_?id|row_?names|row\.names|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


class QuotedName(str):
    """A name that a condition has in double quotes, where its author may have meant text."""


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def folded(name: str) -> str:
    return tidy(name).casefold()


def is_index(name: object) -> bool:
    return isinstance(name, str) and _INDEX.fullmatch(name) is not None


def listed(names: Iterable[object], most: int = 12) -> str:
    return some(map(repr, names), most)


def require(wanted: Iterable[object], present: Iterable[object], origin: str) -> None:
    """Refuse a wanted column that is there twice or not at all, offering the nearest name."""
    counts = Counter(iter(present))
    for name in wanted:
        if counts[name] > 1:
            raise StreamolsError(f"{origin} has more than one column called {name!r}")
        if not counts[name]:
            by_fold = {folded(str(column)): column for column in counts}
            nearest = difflib.get_close_matches(folded(str(name)), by_fold, n=1)
            advice = f"did you mean {by_fold[nearest[0]]!r}?" if nearest else f"it has {listed(counts)}"
            advice = (
                f"in a condition, text goes in single quotes; {advice}"
                if isinstance(name, QuotedName)
                else advice
            )
            raise StreamolsError(f"{origin} has no column {name!r}; {advice}")


def respelt(header: Sequence[str], wanted: Collection[str]) -> list[str]:
    """The header, with the user's spelling for each name that differs only in case or surrounding space."""
    exact = set(wanted)
    names = [name if name in exact else tidy(name) for name in header]
    for name in exact.difference(names):
        alike = [i for i, other in enumerate(names) if folded(other) == folded(name) and other not in exact]
        if len(alike) == 1:
            names[alike[0]] = name
    return names
