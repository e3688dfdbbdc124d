"""What counts as a level of a category, for one value and for a column of them."""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from ..errors import StreamolsError
from ..inputs.keys import Coded, code_column
from ..inputs.tables import library_of, to_series
from ..inputs.values import Name, is_null


def is_truth(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _dtype_says_category(series: Any, library: str) -> bool | None:
    """None for a column of Python objects."""
    if library in ("polars", "pyarrow"):
        return to_series(series).dtype in (nw.Categorical, nw.Enum, nw.Boolean)
    if not library or series.dtype == object:
        return None
    return series.dtype.kind == "b" or str(series.dtype).startswith(("category", "dictionary"))


def holds_categories(series: Any) -> bool:
    """Whether a column is a category by its type: categorical, enum or Boolean. Text never is."""
    verdict = _dtype_says_category(series, library_of(series))
    if verdict is None:
        return is_truth(next((v for v in series if not is_null(v) and (np.ndim(v) or v == v)), None))
    return verdict


def level_source(series: Any, name: Name) -> Callable[[int, int], Coded]:
    """A function from a range of a column's rows to their levels."""
    if getattr(series, "ndim", 1) != 1:
        raise StreamolsError(f"{name!r} must be one column, but its shape is {series.shape}")
    rows = series.iloc if hasattr(series, "iloc") else series
    return lambda start, stop: code_column(rows[start:stop], name)
