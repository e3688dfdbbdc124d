"""A formula, read and checked; and the plan of the fits that its targets and instruments call for."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ...errors import DataError, StreamolsError
from ..tables import Table, series_source
from ..values import Name
from .batches import Inputs, Stretch
from .factors import Factor, Term, Words, columns_read, term_label
from .grammar import Side, has_operator, read_effects, split_outside_brackets, term_spelling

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


def _target_name(left: Factor) -> Name:
    return left.columns[0] if left.direct else left.label


class ParsedOnce(type):
    """Classes whose instances are made from a formula's text and never changed, and so are kept for the next call."""

    def __call__(cls, text: str, **settings: bool) -> Any:
        if not isinstance(text, str):
            raise StreamolsError(f"a formula must be text, such as 'x + C(g)', not a {type(text).__name__}")
        return _parsed(cls, text, **settings)


_REMEMBERED = 1024  # formulas; each batch asks again for those of all its blocks of targets
_parsed = lru_cache(maxsize=_REMEMBERED)(type.__call__)


@contextmanager
def _quoting(text: str) -> Iterator[None]:
    try:
        if len(text) > MAX_LENGTH:
            raise StreamolsError(f"its {len(text):,} characters are more than the limit of {MAX_LENGTH:,}")
        yield
    except StreamolsError as error:
        shown = text if len(text) <= 80 else text[:79] + "…"
        raise StreamolsError(f"in the formula {shown!r}: {error}") from None


@lru_cache(maxsize=_REMEMBERED)
def _right_side(text: str) -> tuple[Side, Effects, str]:
    """The terms, the effects, and the text from the bar on."""
    words = Words(text)
    slopes, *effects = split_outside_brackets(words.masked, "|")
    if len(effects) > 1:
        raise StreamolsError(_ONLY_EFFECTS)
    side, rest = Side(slopes, words), words.unmasked(words.masked[len(slopes) :])
    return side, read_effects(effects[0], words) if effects else (), rest


def require_columns(table: Table, names: Iterable[Name]) -> None:
    for name in names:
        if name not in table.positions:
            hint = "; a formula calls an array's columns Q(0), Q(1), ..." * (table.library == "numpy")
            raise DataError(f"the formula uses it, but the data has no such column{hint}", name)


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
        self.feature_columns, numbers, _ = columns_read(self.factors)
        self.target_columns, self._target_numbers, self.target_texts = columns_read(left)
        self.effect_columns = tuple(dict.fromkeys(name for effect in self.effects for name in effect))
        self.columns = tuple(dict.fromkeys(self.feature_columns + self.effect_columns + self.target_columns))
        self.numbers = tuple(dict.fromkeys(numbers + self._target_numbers))
        self.target = next(map(_target_name, left), None)

    def response(self, frame: Any, marks_invalid: bool = False) -> Any:
        """The left side for each row of a frame, NaN where a value is missing. Where it is undefined that is an error,
        or with `marks_invalid` an infinity."""
        assert self._left is not None
        require_columns(table := frame if isinstance(frame, Table) else Table(frame), self.target_columns)
        if self._left.direct:
            return series_source(table.column(self.target), self.target)(0, table.length)
        inputs = Inputs(table, self._target_numbers, self.target_texts)
        return Stretch(inputs, 0, table.length, marks_invalid).part(self._left, *self._left.parts)


def _terms(text: str) -> tuple[Term, ...]:
    return Formula(text, sided=False).right.terms


def refuse_endogenous_controls(
    controls: Sequence[Term], endogenous: Sequence[Term], instruments: Sequence[Term]
) -> None:
    """Refuse a control or an instrument that is made from all the columns of an endogenous term, as d:x is from d."""
    for term in (*controls, *instruments):
        columns = set(columns_read(term)[0])
        for source in (source for source in endogenous if columns.issuperset(columns_read(source)[0])):
            spelling, column = term_spelling(term), str(source[0].columns[0])
            problem = (
                f"{spelling} is made from the endogenous {term_spelling(source)}, so it is not exogenous"
            )
            if term in instruments or not instruments:
                raise StreamolsError(f"{problem}, and cannot be an instrument")
            first = str(instruments[0][0].columns[0])
            analogue = re.sub(rf"(?<![\w.]){re.escape(column)}(?![\w.(])", lambda _: first, spelling)  # noqa: B023
            left, right = (" + ".join(map(term_spelling, terms)) for terms in (endogenous, instruments))
            raise StreamolsError(
                f"{problem}; instrument it too, as in {left} + {spelling} ~ {right} + {analogue}"
            )


class Plan(metaclass=ParsedOnce):
    """`a + b ~ x | firm | d ~ z`: the targets, the controls, any fixed effects, and any instruments.

    Attributes
    ----------
    learned
        The formula to learn: the first target on every term, the later targets among them.
    targets, carried
        The targets' names, and the labels of the terms that carry all but the first.
    terms, endogenous, instruments
        The labels of all the terms but those carried, and of two kinds among them.
    singly
        The formula for each target alone.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            Formula(text)  # which says so
        self.text, words = text, Words(text)
        masked = words.masked.split("~")
        sides = [[words.unmasked(p).strip() for p in split_outside_brackets(side, "|")] for side in masked]
        has_instruments = len(sides) == 3 and len(sides[1]) > 1 and len(sides[2]) == 1
        if len(sides[0]) > 1 or not (len(sides) == 2 or has_instruments):
            raise StreamolsError(
                f"the formula {text!r:.80} must be like 'y ~ x', 'y ~ x | firm' or 'y ~ x | firm | d ~ z'"
            )
        stages = [sides[1].pop(), sides[2][0]] if has_instruments else []
        controls, *effects = sides[1]
        pieces = split_outside_brackets(masked[0], "+")
        spellings = [words.unmasked(piece).strip() for piece in pieces]
        right = Formula(f"{spellings[0]} ~ {' | '.join(sides[1])}").right
        with _quoting(text):
            lefts = [_left_side(piece, words) for piece in pieces]
        self.targets, exogenous = list(map(_target_name, lefts)), list(map(term_label, right.terms))
        self.target_columns = columns_read(lefts)[0]
        endogenous, named = map(_terms, stages) if stages else ((), ())
        instruments = [term for term in named if term_label(term) not in exogenous]
        self.endogenous: list[Name] = list(map(term_label, endogenous))
        self.instruments: list[Name] = list(map(term_label, instruments))
        self.terms: list[Name] = list(dict.fromkeys([*exogenous, *self.endogenous, *self.instruments]))
        if stages and not endogenous:
            raise StreamolsError(f"the formula {text!r:.80} names no endogenous feature before its second ~")
        if named and not instruments:
            raise StreamolsError(
                f"{term_label(named[0])!r} is among the features, so it cannot be the instrument too"
            )
        for name in (*self.targets, *self.endogenous):
            if [*self.targets, *exogenous, *self.endogenous].count(name) > 1:
                raise StreamolsError(f"the formula has {name!r} in two roles")
        refuse_endogenous_controls(right.terms, endogenous, instruments)
        # A bare Boolean would be a category among the features.
        carried = [f"I(1 * ({spelling}))" for spelling in spellings[1:]]
        self.carried: list[Name] = [words.label(f"I(1 * ({piece}))") for piece in pieces[1:]]
        predicting = " | ".join([" + ".join([controls, *stages[:1]]), *effects])
        self.predicting_columns = Formula(predicting, sided=False).columns
        slopes = " + ".join([controls, *stages, *carried])
        self.learned = f"{spellings[0]} ~ {' | '.join([slopes, *effects])}"
        if Formula(self.learned).right.intercept != right.intercept:
            raise StreamolsError("both stages share the intercept, so 0 or 1 belongs before the first |")
        rest = " ~ ".join(map(words.unmasked, masked[1:]))
        self.singly = [f"{spelling} ~ {rest}" for spelling in spellings]

    @property
    def is_plain(self) -> bool:
        """Whether the formula to learn is the fit."""
        return not (self.carried or self.endogenous)
