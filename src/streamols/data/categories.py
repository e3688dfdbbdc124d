"""What counts as a level of a category, for one value and for a column of them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from hashlib import blake2b
from itertools import pairwise

import narwhals.stable.v2 as nw
import numpy as np

from ..errors import DataError, MergeError
from .keys import plain_key, refuse_twins_among
from .tables import Table, library_of, numpy_kind, to_series
from .values import Cell, Data, Name, is_null

Orders = Mapping[str, tuple[Cell, ...]]  # by category, the levels in the order that its type gave them
_UNORDERED = " (unordered)"  # follows the label of a category whose order is only the one it was listed in


def holds_categories(series: Data) -> bool:
    """Whether a column is a category by its type: categorical, enum or Boolean. Text never is."""
    if (kind := numpy_kind(series)) == "O":
        first = next(
            (value for value in series if not is_null(value) and (np.ndim(value) or value == value)), None
        )
        return isinstance(first, bool | np.bool_)
    if library_of(series) in ("numpy", "pandas"):
        return series.dtype.kind == "b" or (
            kind == "?" and str(series.dtype).startswith(("category", "dictionary"))
        )
    return kind == "?" and to_series(series).dtype in (nw.Categorical, nw.Enum, nw.Boolean)


def enum_of(levels: Iterable[str], is_ordered: bool) -> Data:
    """polars' type for a pandas categorical. It has none for levels that are only listed, so a last level says so."""
    import polars

    return polars.Enum([*levels] if is_ordered else [*levels, _UNORDERED])


def _listed_levels(series: Data) -> tuple[list[Cell], bool]:
    """The levels that a column's type lists, if their order means anything, and whether the type is ordered."""
    library = library_of(series)
    if library == "polars" and type(series.dtype).__name__ == "Enum":
        levels = series.dtype.categories.to_list()
        return (levels[:-1], False) if levels[-1:] == [_UNORDERED] else (levels, True)
    if library == "pandas" and str(series.dtype) == "category":
        levels, is_ordered = series.dtype.categories, series.dtype.ordered
        return (list(levels) if is_ordered or not levels.is_monotonic_increasing else []), is_ordered
    is_arrow = library in ("pandas", "pyarrow") and numpy_kind(series) == "?" and holds_categories(series)
    if is_arrow and nw.is_ordered_categorical(column := to_series(series)):
        return column.cat.get_categories().to_list(), True
    return [], False


def ordered_levels(series: Data) -> list[Cell]:
    """From the least to the greatest, if the column is an enum or an ordered categorical."""
    levels, is_ordered = _listed_levels(series)
    return levels if is_ordered else []


def orders_in(table: Table, categories: Mapping[str, Name]) -> Orders:
    """The orders that their columns' types give to some categories, which are given by label.

    An enum or an ordered categorical has one. So has any other pandas categorical, unless it is the sorted order.
    """
    orders = {}
    for label, name in categories.items():
        levels, is_ordered = _listed_levels(table.column(name))
        order = tuple(plain_key(level, name) for level in levels)
        if order and is_ordered:
            orders[label] = order
        elif order:
            orders[label + _UNORDERED] = tuple(map(_digest, order))
    return orders


def _digest(level: Cell) -> int:
    """What an unordered type's order holds of a level, since it may list names that no learned row has."""
    text = repr(level).removesuffix(".0").encode()
    return int.from_bytes(blake2b(text, digest_size=7).digest())


def in_order(levels: Collection[Cell], label: str, column: Name, orders: Orders) -> list[Cell]:
    """A category's levels in the order of its type, if that has one, and the rest sorted."""
    listed = orders.get(label + _UNORDERED)
    by_digest = {_digest(level): level for level in levels} if listed else {}
    order = [level for level in orders.get(label) or map(by_digest.get, listed or ()) if level in levels]
    try:
        order += sorted(set(levels).difference(order))
    except TypeError:
        examples = " and ".join(map(repr, {type(level): level for level in levels}.values()))
        problem = f"its levels are of kinds that have no common order, such as {examples}; give it one type"
        raise DataError(problem, column) from None
    refuse_twins_among(order, column)
    return order


def _joined(first: tuple[Cell, ...], second: tuple[Cell, ...]) -> tuple[Cell, ...]:
    """The one order that two imply; empty if they conflict or leave a choice."""
    sorter = TopologicalSorter[Cell](dict.fromkeys(first + second, ()))
    steps = {*pairwise(first), *pairwise(second)}
    for lower, higher in steps:
        sorter.add(higher, lower)
    with suppress(CycleError):
        if first and second and steps.issuperset(pairwise(order := tuple(sorter.static_order()))):
            return order
    return ()


def joined_orders(ours: Orders, theirs: Orders) -> Orders:
    """Where two give a category no one order, that is an error if its type is ordered. Otherwise it is sorted."""
    joined = dict(ours)
    for label, levels in theirs.items():
        if (known := joined.setdefault(label, levels)) != levels:
            joined[label] = _joined(known, levels)
            if not joined[label] and not label.endswith(_UNORDERED):
                raise MergeError(
                    f"the levels of {label} have come in the orders {list(known)!s:.80} and {list(levels)!s:.80}, "
                    "which give no one order; give every part the same ordered type"
                )
    return ours if joined == ours else joined
