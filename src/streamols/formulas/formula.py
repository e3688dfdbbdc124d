"""A formula, read and checked."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..errors import StreamolsError
from ..inputs.tables import Table
from ..inputs.values import Name
from .factors import Factor
from .grammar import Side, has_operator, read_effects, split_outside_brackets
from .stretch import Inputs
from .words import Words

MAX_LENGTH = 50_000
Effects = tuple[tuple[Name, ...], ...]  # the columns of each


def _left_side(text: str, words: Words) -> Factor:
    side = Side(text, words)
    if len(side.terms) > 1:
        raise StreamolsError(
            "the left side must be one factor; put arithmetic inside I(...), or give several targets to "
            "streamols.regress"
        )
    if [len(term) for term in side.terms] != [1] or has_operator(text):
        raise StreamolsError("the left side must be one factor; put arithmetic inside I(...)")
    factor = side.terms[0][0]
    if len(factor.parts) > 1 or factor.plain_label:
        raise StreamolsError(f"the left side must be one number, which {factor.label} is not")
    return factor


@lru_cache(maxsize=64)
def _parse(text: str, sided: bool) -> tuple[Factor | None, Side, str, Effects, str]:
    if len(text) > MAX_LENGTH:
        raise StreamolsError(f"its {len(text):,} characters are more than the limit of {MAX_LENGTH:,}")
    words = Words(text)
    *left, right = words.masked.split("~")
    slopes, *effects = split_outside_brackets(right, "|")
    if len(effects) > 1 or (len(left) > sided and len(split_outside_brackets(left[-1], "|")) > 1):
        raise StreamolsError("only fixed effects may follow a | here; for instruments, use streamols.regress")
    if len(left) != sided:
        raise StreamolsError(
            "it needs one ~, as in 'y ~ x'" if sided else "terms= takes only what follows the ~"
        )
    return (
        _left_side(left[0], words) if sided else None,
        Side(slopes, words),
        words.unmasked(right).strip(),
        read_effects(effects[0], words) if effects else (),
        words.unmasked(right[len(slopes) :]).strip(),
    )


def _columns(factors: Iterable[Factor]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for factor in factors for name in factor.columns))


class Formula:
    """A formula with both sides, or with `sided=False` the right side alone.

    Examples
    --------
    >>> formula = Formula("log(y) ~ x + C(city)")
    >>> formula.target, formula.terms, formula.numbers
    ('log(y)', 'x + C(city)', ('x', 'y'))
    >>> Formula("y ~ x | firm + region^year").effects
    (('firm',), ('region', 'year'))
    """

    def __init__(self, text: str, sided: bool = True) -> None:
        if not isinstance(text, str):
            raise StreamolsError(f"a formula must be text, such as 'x + C(g)', not a {type(text).__name__}")
        try:
            self._left, self.right, self.terms, self.effects, self.effects_text = _parse(text, sided)
        except StreamolsError as error:
            shown = text if len(text) <= 80 else text[:79] + "…"
            raise StreamolsError(f"in the formula {shown!r}: {error}") from None
        left = [] if self._left is None else [self._left]
        self.factors = tuple(dict.fromkeys(factor for term in self.right.terms for factor in term))
        keys = {factor for factor in self.factors if factor.direct and factor.category}
        self.feature_columns = _columns(self.factors)
        self.effect_columns = tuple(dict.fromkeys(name for effect in self.effects for name in effect))
        self.columns = tuple(dict.fromkeys(self.feature_columns + self.effect_columns + _columns(left)))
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
