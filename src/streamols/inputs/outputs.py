"""Results as a table of the library that the caller names."""

import datetime as dt
from collections.abc import Mapping, Sequence

import narwhals.stable.v2 as nw
import numpy as np

from ..errors import StreamolsError
from .values import Cell, Data, Name, one_of

STATE = "state"  # the column that holds a table's states


def as_texts(names: Sequence[Name]) -> list[str]:
    """Names as text that still tells them apart."""
    texts = list(map(str, names))
    return texts if len(set(texts)) == len(texts) else list(map(repr, names))


def named_columns(names: Sequence[Name], **tables: np.ndarray | None) -> dict[str, np.ndarray]:
    """The columns of tables that have one for each coefficient, as "params.x" and so on."""
    return {
        f"{kind}.{name}": column
        for kind, table in tables.items()
        if table is not None
        for name, column in zip(as_texts(names), table.T, strict=True)
    }


def frame_of(
    library: str,
    labels: Mapping[Name, list[Cell]],
    numbers: Mapping[str, Data],
    in_utc: Sequence[str] = (),
) -> Data:
    backend: Data = one_of("library", library, "polars", "pandas", "pyarrow")
    columns: dict[str, Data] = {str(name): values for name, values in labels.items()}
    if shared := columns.keys() & numbers.keys():
        raise StreamolsError(f"the key column {shared.pop()!r} has the name of one of the results")
    for name, values in columns.items():
        if (kinds := set(map(type, values))) == {int, float} and all(value % 1 == 0 for value in values):
            values = columns[name] = list(map(int, values))
            kinds = {int}
        if len(kinds) > 1:  # a column has one type
            are_floats = kinds == {int, float} and max(map(abs, values)) <= 2**53
            columns[name] = list(map(float, values)) if are_floats else as_texts(values)
        elif kinds == {dt.datetime} and len(zones := {time.tzinfo for time in values} - {None}) > 1:
            zone = next((zone for zone in zones if not isinstance(zone, dt.timezone)), dt.UTC)
            columns[name] = [time.astimezone(zone) for time in values]
        elif kinds == {int} and max(values) >= 2**63:
            columns[name] = (
                np.array(values, np.uint64) if min(values) >= 0 and max(values) < 2**64 else as_texts(values)
            )
    frame = nw.from_dict({**columns, **numbers}, backend=backend)
    return (frame.with_columns(nw.col(*in_utc).dt.replace_time_zone("UTC")) if in_utc else frame).to_native()


def term_frame(terms: Sequence[Name], columns: Mapping[str, Sequence[float]], library: str) -> Data:
    """A table with a row for each term; pandas gets the terms as its index."""
    numbers = {name: np.array(values, float) for name, values in columns.items()}
    frame = frame_of(library, {}, {"term": np.array(as_texts(terms), str), **numbers})
    return frame.set_index("term") if library == "pandas" else frame
