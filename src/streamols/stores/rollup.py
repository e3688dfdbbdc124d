"""Merging the states that share a key."""

from collections.abc import Sequence

import numpy as np

from ..inputs.keys import Key
from ..inputs.values import Name
from .arrays import Arrays
from .store import Store
from .tracing import numbered
from .undo import Undo


def rolled_up(store: Store, codes: np.ndarray, keys: list[Key], by: Sequence[Name]) -> Store:
    """A new store, in which state i of a compact one has joined the key `keys[codes[i]]`. The caller holds its lock.

    Only plain arrays can merge many states into one at once. Otherwise each round merges every other state of a key
    into the one before it.
    """
    ledger, count = store.backend.schema.ledger, len(keys)
    if type(store.backend) is Arrays and not (store.spec.half_life or store.clocks or len(store.wear.table)):
        total = Store(store.spec, by)
        total.backend.resize(count, Undo())
        total.merge(store, codes)
        return total.rekeyed(by, keys)
    store = store.copy().rekeyed(by, list(range(len(codes))))
    while len(codes) > count:
        ranks = numbered(codes, np.full(count, -1))
        staying, joining = np.flatnonzero(ranks % 2 == 0), np.flatnonzero(ranks % 2)
        sizes = np.bincount(codes[staying], minlength=count)
        firsts, places = np.cumsum(sizes) - sizes, np.empty(len(staying), np.int64)
        places[firsts[codes[staying]] + ranks[staying] // 2] = np.arange(len(staying))
        others, store = store.take(joining), store.take(staying)
        store.merge(others, places[firsts[codes[joining]] + ranks[joining] // 2])
        codes = codes[staying]
    if (codes[1:] < codes[:-1]).any():
        store = store.take(np.argsort(codes))
    return store.rekeyed(by, keys, ledger)
