"""A whole formula: its target, its terms and its fixed effects."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ..errors import StreamolsError
from ..inputs.tables import Table
from ..inputs.values import Name
from .batches import Inputs
from .factors import Factor, Words
from .grammar import Side, has_operator, read_effects, split_outside_brackets

MAX_LENGTH = 50_000
_ONLY_EFFECTS = "only fixed effects may follow a | here; for instruments, use streamols.regress"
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


class ParsedOnce(type):
    """Classes whose instances are made from a formula's text and never changed, and so are kept for the next call."""

    def __call__(cls, text: str, **settings: bool) -> Any:
        if not isinstance(text, str):
            raise StreamolsError(f"a formula must be text, such as 'x + C(g)', not a {type(text).__name__}")
        return _parsed(cls, text, **settings)


_parsed = lru_cache(maxsize=128)(type.__call__)


@contextmanager
def _quoting(text: str) -> Iterator[None]:
    try:
        if len(text) > MAX_LENGTH:
            raise StreamolsError(f"its {len(text):,} characters are more than the limit of {MAX_LENGTH:,}")
        yield
    except StreamolsError as error:
        shown = text if len(text) <= 80 else text[:79] + "…"
        raise StreamolsError(f"in the formula {shown!r}: {error}") from None


@lru_cache(maxsize=128)
def _right_side(text: str) -> tuple[Side, Effects, str]:
    """The terms, the effects, and the text from the bar on."""
    words = Words(text)
    slopes, *effects = split_outside_brackets(words.masked, "|")
    if len(effects) > 1:
        raise StreamolsError(_ONLY_EFFECTS)
    side, rest = Side(slopes, words), words.unmasked(words.masked[len(slopes) :])
    return side, read_effects(effects[0], words) if effects else (), rest


def _columns(factors: Iterable[Factor]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for factor in factors for name in factor.columns))


class Formula(metaclass=ParsedOnce):
    """A formula with both sides, or with `sided=False` the right side alone.

    Examples
    --------
    >>> formula = Formula("log(y) ~ x + C(city)")
    >>> formula.target, formula.terms, formula.numbers
    ('log(y)', 'x + C(city)', ('x', 'y'))
    >>> Formula("y ~ x | firm + region^year").effects
    (('firm',), ('region', 'year'))
    """

    def __init__(self, text: str, *, sided: bool = True) -> None:
        with _quoting(text):
            words = Words(text)
            *lefts, right = words.masked.split("~")
            if len(lefts) > sided and len(split_outside_brackets(lefts[-1], "|")) > 1:
                raise StreamolsError(_ONLY_EFFECTS)
            if len(lefts) != sided:
                raise StreamolsError(
                    "it needs one ~, as in 'y ~ x'" if sided else "terms= takes only what follows the ~"
                )
            self._left = _left_side(lefts[0], words) if sided else None
            self.terms = words.unmasked(right).strip()
            self.right, self.effects, self.effects_text = _right_side(self.terms)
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
