"""The errors that a user's data, settings, files or missing extras can cause."""

from collections.abc import Hashable
from importlib.util import find_spec


class StreamolsError(ValueError):
    """A mistake that the caller can mend. The message names the cause."""


class DataError(StreamolsError):
    """A value that cannot be learned. `row` counts from 0 within the batch, and is None for a lone row.

    `is_invalid` says that the fault is that row's alone, so that `invalid="drop"` would skip it.
    """

    def __init__(
        self, problem: str, column: Hashable, row: int | None = None, is_invalid: bool = False
    ) -> None:
        super().__init__(problem, column, row)
        self.problem, self.column, self.row, self.is_invalid = problem, column, row, is_invalid

    def at(self, column: Hashable, row: int | None) -> "DataError":
        return DataError(self.problem, column, row, self.is_invalid)

    def __str__(self) -> str:
        row = "" if self.row is None else f"row {self.row}, "
        return f"{row}column {self.column!r}: {self.problem}"


class MergeError(StreamolsError):
    """Two models that cannot be added."""


class StateError(StreamolsError):
    """Bytes that are not a whole state which this release can open."""


_PACKAGES = {
    "confluent_kafka": "confluent-kafka",
    "python_calamine": "python-calamine",
    "sklearn": "scikit-learn",
}


def required(extra: str, *modules: str) -> None:
    if absent := " ".join(_PACKAGES.get(module, module) for module in modules if find_spec(module) is None):
        raise StreamolsError(f"the {extra} extra is not installed; run: pip install {absent}")
