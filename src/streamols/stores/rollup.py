"""Merging the states that share a key."""

from collections.abc import Sequence

import numpy as np

from ..inputs.keys import Key
from ..inputs.values import Name
from .store import Store
from .tracing import numbered


def rolled_up(store: Store, codes: np.ndarray, keys: list[Key], by: Sequence[Name]) -> Store:
    """A compact store, which no other thread can reach, once its state i has joined the key `keys[codes[i]]`.

    Each round merges every other state of a key into the one before it, so that any backend can do it in bulk.
    """
    ledger, count = store.backend.schema.ledger, len(keys)
    store = store.rekeyed(by, list(range(len(codes))))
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
