"""Keys that were probably meant to be the same, such as "north", "North" and "north."."""

import unicodedata
from collections.abc import Iterable

import polars as pl

from .batch import log

_MOST_KEYS = 1000  # beyond this they are identifiers, which nobody typed


class Lookalikes:
    """Names the first such pair in each column. They stay apart, since case can carry meaning."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spellings: dict[str, dict[str, str]] = {name: {} for name in names}

    def watch(self, frame: pl.DataFrame) -> None:
        for name, spellings in list(self._spellings.items()):
            for key in frame[name].unique().drop_nulls().head(_MOST_KEYS + 1).sort():
                plain = " ".join(unicodedata.normalize("NFKC", key).casefold().rstrip(".\0").split())
                first = spellings.setdefault(plain, key)
                if first != key:
                    log.warning(f"column {name!r} has both {first!r} and {key!r}, which are fitted apart")
                if first != key or len(spellings) > _MOST_KEYS:
                    del self._spellings[name]
                    break
