"""Single rows, checked and packed as the bytes of (w, y, x...), in full or as sparse rows."""

from array import array
from collections.abc import Callable, Mapping, Set
from math import hypot
from operator import invert, itemgetter
from struct import Struct, error

import numpy as np

from .sparse import SparseSource, compressed_source
from .values import Cell, Name

WEIGHT, TARGET, FEATURES = 0, 1, 2  # places in a packed row
Packer = Callable[[Cell, Cell, Cell], bytes | None]


def never(x: Cell, y: Cell, w: Cell) -> None:
    """The packer of a layout whose rows all need the full check."""


class Layout:
    """The place of each feature in a packed row. A row above the `ceiling` is not ordinary: see `models.invalid`."""

    def __init__(self, names: tuple[Name, ...], ceiling: float = 2.0**26) -> None:
        self.names, self.ceiling = names, ceiling
        self.places = dict(zip(names, range(FEATURES, FEATURES + len(names)), strict=True))
        self.width = FEATURES + len(names)
        self.row_bytes = 8 * self.width

    def pack(self, values: Mapping[Name, float], y: float, w: float) -> bytes:
        """Pack checked values, with 0 for those that are absent."""
        row, places = array("d", bytes(self.row_bytes)), self.places
        row[WEIGHT], row[TARGET] = w, y
        for name, value in values.items():
            row[places[name]] = value
        return row.tobytes()


def quick_packer(layout: Layout, extra_keys: bool, optional: frozenset[Name] = frozenset()) -> Packer:
    """A function that packs an ordinary row in a few calls to C, and returns None for any other.

    A row may lack the `optional` features, and with `extra_keys` may have others than the layout's.
    """
    names, count, ceiling = layout.names, len(layout.names), layout.ceiling
    pack, required = Struct(f"{count + FEATURES}d").pack, layout.places.keys() - optional
    take: Cell = itemgetter(*names) if count > 1 else None

    def packer(x: Cell, y: Cell, w: Cell) -> bytes | None:
        try:
            # Exactly a dict: looking a key up in a defaultdict would add it.
            if type(x) is dict and w > 0.0:
                if whole := extra_keys or len(x) == count:
                    values = (w, y) + take(x) if take else (w, y, x[names[0]])  # noqa: RUF005
                else:
                    values = (w, y, *x.values())
                # numpy's nanosecond times and complex numbers would pass for floats, but not in a sum.
                if not sum(values, 0.0).imag and hypot(*values) <= ceiling:
                    return pack(*values) if whole else layout.pack(x, y, w) if required <= x.keys() else None
        except (KeyError, TypeError, ValueError, OverflowError, error):
            pass
        return None

    return packer if names else never


# A sparse row is the places of (w, y) and of its features, and then their values. A place p is held as the integer ~p,
# whose bits are those of a NaN, so that any run of such rows parts into all its places and all its values.
class _Packings(dict[int, Callable[..., bytes]]):
    """By the count of a row's values, the function that packs their places and then them."""

    def __missing__(self, count: int) -> Callable[..., bytes]:
        return self.setdefault(count, Struct(f"{count}q{count}d").pack)


_PACKINGS = _Packings()


def sparse_packer(place_of: Callable[[Name], int], required: Set[Name], ceiling: float) -> Packer:
    """`quick_packer`, at the cost of the row's own keys. `place_of` raises KeyError for a feature with no place."""

    def packer(x: Cell, y: Cell, w: Cell) -> bytes | None:
        try:
            if isinstance(x, dict) and w > 0.0 and x.keys() >= required:
                values = (w, y, *x.values())
                if not sum(values, 0.0).imag and hypot(*values) <= ceiling:
                    return _PACKINGS[len(values)](~WEIGHT, ~TARGET, *map(place_of, x), *values)
        except (KeyError, TypeError, ValueError, OverflowError, error):
            pass
        return None

    return packer


def sparse_places(layout: Layout) -> Callable[[Name], int]:
    return dict(zip(layout.names, range(~FEATURES, ~layout.width, -1), strict=True)).__getitem__


def sparse_of_places(row: dict[int, float]) -> bytes:
    """From values by place, of which the weight and the target come first."""
    return _PACKINGS[len(row)](*map(invert, row), *row.values())


def sparse_of_packed(rows: bytes, layout: Layout) -> bytes:
    table = np.frombuffer(rows).reshape(-1, layout.width)
    kept = table != 0
    kept[:, :FEATURES] = True
    return (~kept.nonzero()[1].astype(np.int64)).tobytes() + table[kept].tobytes()


def sparse_columns(rows: bytes, layout: Layout) -> tuple[SparseSource, np.ndarray, np.ndarray]:
    """The features, targets and weights of sparse rows."""
    cells = np.frombuffer(rows)
    is_place = np.isnan(cells)
    places, values = ~cells.view(np.int64)[is_place], cells[~is_place]
    firsts, is_entry = np.flatnonzero(places == WEIGHT), (places >= FEATURES) & (values != 0)
    starts = np.cumsum(is_entry)[np.append(firsts, -1)]
    features = compressed_source(starts, places[is_entry] - FEATURES, values[is_entry], len(layout.names))
    return features, values[firsts + TARGET], values[firsts + WEIGHT]
