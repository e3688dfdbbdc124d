"""Single rows, checked and packed as the bytes of (w, y, x...)."""

from array import array
from collections.abc import Callable, Mapping
from math import hypot
from operator import itemgetter
from struct import Struct, error

from ..kernels.screening import LIMIT
from .values import Cell, Name

WEIGHT, TARGET, FEATURES = 0, 1, 2  # places in a packed row
Packer = Callable[[Cell, Cell, Cell], bytes | None]


def never(x: Cell, y: Cell, w: Cell) -> None:
    """The packer of a layout whose rows all need the full check."""


class Layout:
    """The place of each feature in a packed row."""

    def __init__(self, names: tuple[Name, ...]) -> None:
        self.names = names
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
    names, count = layout.names, len(layout.names)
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
                if not sum(values, 0.0).imag and hypot(*values) <= LIMIT:
                    return pack(*values) if whole else layout.pack(x, y, w) if required <= x.keys() else None
        except (KeyError, TypeError, ValueError, OverflowError, error):
            pass
        return None

    return packer if names else never
