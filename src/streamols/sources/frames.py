"""Frames, lazy frames, Arrow streams and iterables of them as one source of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw

from ..errors import StreamolsError
from .batch import Role, SourceBatch
from .contents import description
from .names import require

_ORIGIN = "the source"


class Frames:
    """Rows are numbered from 0 through all the batches. The first batch's types say what is numeric."""

    def __init__(self, source: Any) -> None:
        self._lazy = _as_lazy(source)
        self._frames: Iterator[nw.DataFrame[Any]] = iter(())
        if self._lazy is None:
            self._frames = _frames(source if _is_iterable(source) else [source], None)

    def close(self) -> None:
        """The frames are the caller's."""

    def describe(self, names: Sequence[str]) -> dict[str, str | None]:
        if self._lazy is not None:
            schema = nw.from_native(self._lazy).collect_schema()
        else:
            first = next(self._frames, None)
            if first is None:
                raise StreamolsError(f"{_ORIGIN} has no batches")
            self._frames, schema = itertools.chain([first], self._frames), first.schema
        require(names, schema, _ORIGIN)
        return {name: description(dtype) for name, dtype in schema.items()}

    def agree_on_keys(self, columns: Mapping[str, Role], notes: dict[str, Any]) -> None:
        """A frame's keys have their types already."""

    def batches(self, columns: Mapping[str, Role]) -> Iterator[SourceBatch | None]:
        row = 0
        for frame in self._frames if self._lazy is None else _frames([self._lazy], list(columns)):
            require(columns, frame.columns, f"the batch that starts at row {row}")
            yield SourceBatch(frame.to_native(), _ORIGIN, range(row, row := row + len(frame)))


def _is_iterable(source: Any) -> bool:
    is_batch = isinstance(source, Mapping) or nw.dependencies.is_into_dataframe(source)
    return isinstance(source, Iterable) and not is_batch


def _as_lazy(source: Any) -> Any:
    """A polars lazy frame or an Arrow stream as something that can be read column by column, else None."""
    if nw.dependencies.is_polars_lazyframe(source):
        return source
    if hasattr(source, "__arrow_c_stream__") and not nw.dependencies.is_into_dataframe(source):
        import polars as pl

        return pl.scan_arrow_c_stream(source)
    return None


def _frames(sources: Iterable[Any], columns: list[str] | None) -> Iterator[nw.DataFrame[Any]]:
    for source in sources:
        if (lazy := _as_lazy(source)) is not None:
            parts = (lazy if columns is None else lazy.select(columns)).collect_batches()
            yield from (nw.from_native(part, eager_only=True) for part in parts)
        elif nw.dependencies.is_into_dataframe(source):
            yield nw.from_native(source, eager_only=True)
        elif isinstance(source, Mapping):
            yield _of_columns(source)
        else:
            raise StreamolsError(
                f"cannot read rows from {type(source).__name__}; give paths, frames with named columns, "
                "an Arrow reader, or an iterable of batches"
            )


def _of_columns(columns: Mapping[str, Any]) -> nw.DataFrame[Any]:
    import polars as pl

    try:  # not strict, so that a list may mix ints and floats
        return nw.from_native(pl.DataFrame(columns, strict=False), eager_only=True)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise StreamolsError(f"a dict must hold named columns of one length: {error}") from None
