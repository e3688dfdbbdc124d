"""Twins: one key in two types, such as 7 and "7", or a date and its midnight. They must not pass for two keys."""

import datetime as dt
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice, product

from ..errors import DataError
from .keys import Key
from .values import Name

_MOST_SPELLINGS = 4096  # of a key of many columns


def _kind(key: Key) -> object:
    if isinstance(key, tuple):
        return tuple(map(_kind, key))
    return "zoned" if getattr(key, "tzinfo", None) else int if type(key) is float else type(key)


def _spellings(key: Key, times_only: bool) -> Iterable[Key]:
    """The key, and the same in other types."""
    if isinstance(key, tuple):
        return islice(product(*(_spellings(part, times_only) for part in key)), _MOST_SPELLINGS)
    time = key
    if isinstance(key, str) and key[4:5] == "-":
        with suppress(ValueError):
            time = dt.datetime.fromisoformat(key)
    if isinstance(time, dt.date):
        time = time if isinstance(time, dt.datetime) else dt.datetime.combine(time, dt.time())
        naive = time.replace(tzinfo=None)
        times: list[dt.date] = [naive, time if time.tzinfo else time.replace(tzinfo=dt.UTC)]
        times += [naive.date()] * (naive.time() == dt.time())
        return [key, *times, *map(str, times), *(each.isoformat() for each in times)]
    if times_only:
        return [key]
    if isinstance(key, str):
        return (
            [key, float(key) if "." in key else int(key)]
            if re.fullmatch(r"-?\d{1,30}(\.\d+)?", key)
            else [key]
        )
    return [key, str(key), str(key).removesuffix(".0")]


def refuse_twins(keys: Sequence[Key], known: Collection[Key], column: Name, times_only: bool = False) -> None:
    """For keys that are not among the known ones. It costs nothing if the first of each are of one type."""
    if not keys or not known or _kind(keys[0]) == _kind(next(iter(known))):
        return
    for key in keys:
        for twin in _spellings(key, times_only):
            if twin in known and _kind(twin) != _kind(key):
                raise DataError(f"it has both {twin!r} and {key!r}; give it one type throughout", column)


def refuse_twins_among(keys: Sequence[Key], column: Name) -> None:
    if set(map(type, keys)) not in ({str}, {int}):
        for kind in list(dict.fromkeys(map(_kind, keys)))[1:]:
            refuse_twins([key for key in keys if _kind(key) == kind], dict.fromkeys(keys), column)
