"""A formula, read and checked."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..errors import StreamolsError
from ..inputs.tables import Table
from ..inputs.values import Name
from .factors import Factor
from .grammar import Side
from .stretch import Inputs
from .words import Words

MAX_LENGTH = 50_000


def _left_side(text: str, words: Words) -> Factor:
    side = Side(text, words)
    if [len(term) for term in side.terms] != [1] or not side.intercept:
        raise StreamolsError("the left side must be one factor; put arithmetic inside I(...)")
    factor = side.terms[0][0]
    if len(factor.parts) > 1 or factor.plain_label:
        raise StreamolsError(f"the left side must be one number, which {factor.label} is not")
    return factor


@lru_cache(maxsize=64)
def _parse(text: str, sided: bool) -> tuple[Factor | None, Side, str]:
    if len(text) > MAX_LENGTH:
        raise StreamolsError(f"its {len(text):,} characters are more than the limit of {MAX_LENGTH:,}")
    words = Words(text)
    *left, right = words.masked.split("~")
    if len(left) != sided:
        raise StreamolsError(
            "it needs one ~, as in 'y ~ x'" if sided else "terms= takes only what follows the ~"
        )
    return _left_side(left[0], words) if sided else None, Side(right, words), words.unmasked(right).strip()


def _columns(factors: Iterable[Factor]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for factor in factors for name in factor.columns))


class Formula:
    """A formula with both sides, or with `sided=False` the right side alone.

    Examples
    --------
    >>> formula = Formula("log(y) ~ x + C(city)")
    >>> formula.target, formula.terms, formula.numbers
    ('log(y)', 'x + C(city)', ('x', 'y'))
    """

    effects: tuple[tuple[str, ...], ...] = ()

    def __init__(self, text: str, sided: bool = True) -> None:
        if not isinstance(text, str):
            raise StreamolsError(f"a formula must be text, such as 'x + C(g)', not a {type(text).__name__}")
        try:
            self._left, self.right, self.terms = _parse(text, sided)
        except StreamolsError as error:
            shown = text if len(text) <= 80 else text[:79] + "…"
            raise StreamolsError(f"in the formula {shown!r}: {error}") from None
        left = [] if self._left is None else [self._left]
        self.factors = tuple(dict.fromkeys(factor for term in self.right.terms for factor in term))
        keys = {factor for factor in self.factors if factor.direct and factor.category}
        self.columns = _columns([*self.factors, *left])
        self.target_columns = _columns(left)
        self.target_texts = tuple(name for factor in left for name in factor.texts)
        numeric = (factor for factor in [*self.factors, *left] if factor not in keys)
        self.numbers = tuple(dict.fromkeys(name for factor in numeric for name in factor.numbers))
        self.target = next((f.columns[0] if f.direct else f.label for f in left), None)

    def response(self, frame: Any) -> Any:
        """The left side for each row of a frame, NaN where a value is missing."""
        assert self._left is not None
        table = frame if isinstance(frame, Table) else Table(frame)
        stretch = Inputs(table, [self._left], frozenset()).stretch(0, table.length)
        return stretch.part(self._left, next(iter(self._left.parts)))
