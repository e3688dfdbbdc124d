"""What an engine asks of the work that leaves its results on the cluster."""

from collections.abc import Iterable
from typing import Protocol

from ...inputs.values import Data
from ..source import Columns, SourceBatch


class Predictor(Protocol):
    def predict_many(self, X: Data) -> Data: ...


class KeyedJob(Protocol):
    """Its tables are pyarrow's. They start with the keys, and end with the column STATE."""

    @property
    def columns(self) -> Columns: ...

    @property
    def keys(self) -> list[str]: ...

    @property
    def numbers(self) -> dict[str, str]:
        """The columns of results, with their numpy types."""

    def states(self, batches: Iterable[SourceBatch]) -> Data:
        """A partition's table of states."""

    def results(self, tables: Iterable[Data]) -> Data:
        """The results and the states of some keys, from all their states."""
