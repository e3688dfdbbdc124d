"""What counts as a level of a category, for one value and for a column of them."""

from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import narwhals.stable.v2 as nw
import numpy as np

from ..errors import MergeError, StreamolsError
from .keys import Coded, code_column, plain_key
from .tables import holds_plain_numbers, library_of, to_series
from .values import Cell, Data, Name, is_null

Orders = Mapping[str, tuple[Cell, ...]]  # by category, the levels in the order that its type gave them


def is_truth(value: Data) -> bool:
    return isinstance(value, bool | np.bool_)


def _dtype_says_category(series: Data, library: str) -> bool | None:
    """None for a column of Python objects."""
    if library in ("polars", "pyarrow"):
        return not holds_plain_numbers(series) and to_series(series).dtype in (
            nw.Categorical,
            nw.Enum,
            nw.Boolean,
        )
    if not library or series.dtype == object:
        return None
    return series.dtype.kind == "b" or str(series.dtype).startswith(("category", "dictionary"))


def holds_categories(series: Data) -> bool:
    """Whether a column is a category by its type: categorical, enum or Boolean. Text never is."""
    verdict = _dtype_says_category(series, library_of(series))
    if verdict is None:
        return is_truth(next((v for v in series if not is_null(v) and (np.ndim(v) or v == v)), None))
    return verdict


def level_source(series: Data, name: Name) -> Callable[[int, int], Coded]:
    """A function from a range of a column's rows to their levels."""
    if getattr(series, "ndim", 1) != 1:
        raise StreamolsError(f"{name!r} must be one column, but its shape is {series.shape}")
    rows = series.iloc if hasattr(series, "iloc") else series
    return lambda start, stop: code_column(rows[start:stop], name)


def own_order(series: Data, name: Name) -> tuple[Cell, ...]:
    """The levels of an ordered categorical or an enum, in its order; none for any other column."""
    if library_of(series) not in ("pandas", "polars", "pyarrow"):
        return ()
    column = to_series(series)
    if library_of(series) == "polars":  # whose early versions call a Categorical ordered too
        return tuple(series.dtype.categories) if column.dtype == nw.Enum else ()
    if column.dtype not in (nw.Categorical, nw.Enum) or not nw.is_ordered_categorical(column):
        return ()
    return tuple(plain_key(level, name) for level in column.cat.get_categories().to_list())


def joined_orders(ours: Orders, theirs: Orders) -> Orders:
    """The one order that both imply for each category."""
    joined = dict(ours)
    for label, levels in theirs.items():
        if (known := joined.setdefault(label, levels)) == levels:
            continue
        sorter = TopologicalSorter[Cell](dict.fromkeys(known + levels, ()))
        for lower, higher in (*pairwise(known), *pairwise(levels)):
            sorter.add(higher, lower)
        steps = {*pairwise(known), *pairwise(levels)}
        try:
            joined[label] = tuple(sorter.static_order())
            is_settled = steps.issuperset(pairwise(joined[label]))
        except CycleError:
            is_settled = False
        if not is_settled:
            raise MergeError(
                f"the levels of {label} have come in the orders {list(known)!s:.80} and {list(levels)!s:.80}, "
                "which give no one order; give every part the same ordered type"
            )
    return ours if joined == ours else joined
