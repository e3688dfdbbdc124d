"""What a store asks of the value in which it keeps what it has learned."""

from typing import Protocol, Self

from ..inputs.batch import Batch
from ..inputs.ledger import Ledger
from ..inputs.values import Name, Saved
from .state import State


class Statistic(Protocol):
    """An immutable value that sums up some rows. One with no rows is the identity of `+`."""

    @property
    def moments(self) -> State:
        """The means and co-moments to fit."""

    def of(self, batch: Batch) -> tuple[Self, Ledger]:
        """A statistic like this one of the batch's rows alone, and the count of those that were dropped."""

    def __add__(self, other: Self) -> Self:
        """The statistic of these rows and then the other's. `Spec.order_matters` says if they can be swapped."""

    def select(self, names: tuple[Name, ...]) -> Self:
        """The statistic of other features; one that this lacks is 0 throughout."""

    def export(self) -> Saved:
        """As `storage` takes it, the same on every machine."""

    def restore(self, saved: Saved) -> Self:
        """A statistic like this one, from what `export` gave."""
