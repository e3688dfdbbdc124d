"""What a column holds, in the words that every source uses for it. None stands for numbers."""

import narwhals.stable.v2 as nw

TEXT, CATEGORIES, TIMES = "text", "categories", "dates or times"
REPEATED = "named more than once"


def description(dtype: nw.dtypes.DType) -> str | None:
    if dtype.is_numeric() or dtype == nw.Boolean:
        return None
    if dtype in (nw.Categorical, nw.Enum):
        return CATEGORIES
    return TIMES if dtype.is_temporal() else TEXT
