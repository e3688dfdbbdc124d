"""From a formula's text to its terms, and to the plan of the fits that its targets and instruments call for.

The terms are multiplied out as they are read, in statsmodels' order:

sum = product, joined by + or -        interaction = power, joined by :
product = interaction, by * or /       power = a factor or (sum), and perhaps ** or ^ and a number
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ...errors import DataError, StreamolsError
from ..tables import Table, series_source
from ..values import Name
from .batches import Inputs, Stretch
from .factors import MAX_TERMS, Factor, Term, Words, columns_read, read_factor, term_label

Effects = tuple[tuple[Name, ...], ...]  # the columns of each
Sum = dict[frozenset[Factor], Term]  # in order; a:b and b:a are one term

MAX_LENGTH, MAX_NESTING, MAX_ORDER, MAX_EFFECTS = 50_000, 32, 8, 32
# It parts the stages of a formula that two-stage least squares writes for itself: the controls, and then terms
# that are coded after those. It is a control character, so no formula of a user's has it.
STAGE = "\x1f"
_MAX_STEPS = 200_000  # terms handled on the way, most of which may be repeats
_TOKEN = re.compile(r"(?P<call>[\w.]+\s*[(\[]|\{)|[\w.]+|\*\*|\S")
_ONLY_EFFECTS = "only fixed effects may follow a | here; for instruments, use streamols.regress"
_OPERATORS = ("+", "-", "*", "/", ":", "**", "^")


def term_spelling(term: Term) -> str:
    return ":".join(factor.spelling for factor in term if factor.spelling)


def _tokens(text: str) -> Iterator[str]:
    """Operators, parentheses and operands. A call is one operand, with all that its brackets hold."""
    depths, at = list(accumulate(((c in "([{") - (c in ")]}") for c in text), initial=0)), 0
    if max(depths) > MAX_NESTING:
        raise StreamolsError(f"its brackets nest deeper than the limit of {MAX_NESTING}")
    if depths[-1] or min(depths):
        raise StreamolsError("a bracket has no matching one")
    while found := _TOKEN.search(text, at):
        at = depths.index(depths[found.start()], found.end()) if found["call"] else found.end()
        yield text[found.start() : at]


def split_outside_brackets(text: str, symbol: str) -> list[str]:
    depths = accumulate((c in "([{") - (c in ")]}") for c in text)
    cuts = [at for at, (c, depth) in enumerate(zip(text, depths, strict=True)) if c == symbol and not depth]
    return [text[start + 1 : stop] for start, stop in pairwise([-1, *cuts, len(text)])]


def _read_effects(text: str, words: Words) -> Effects:
    """The columns of each fixed effect: effects are joined by +, and the columns of one by ^."""
    effects: dict[frozenset[Name], tuple[Name, ...]] = {}
    for effect in split_outside_brackets(text, "+"):
        parts = split_outside_brackets(effect, "^")
        columns = tuple(dict.fromkeys(_key_column(part.strip(), words) for part in parts))
        effects.setdefault(frozenset(columns), columns)
        if len(effects) > MAX_EFFECTS:
            raise StreamolsError(f"it has more than the limit of {MAX_EFFECTS} fixed effects")
    return tuple(effects.values())


def _key_column(text: str, words: Words) -> Name:
    is_operand = list(_tokens(text)) == [text] and re.match(r"v[0-9]+_[^[]*$", text)
    if is_operand and (factor := read_factor(text, words)).direct and not factor.is_indicator:
        return factor.columns[0]
    given = f"not {words.unmasked(text):.40}" if text else "and one is missing"
    raise StreamolsError(
        f"a fixed effect is a column, or several joined by ^ as in 'x | firm + firm^year', {given}"
    )


class _Value(NamedTuple):
    terms: Sum
    constant: str = ""  # "1" if it adds the intercept, and "0" if it takes it away


def _misplaced(number: str) -> StreamolsError:
    return StreamolsError(f"{number:.20} is out of place; only 0 and 1 are terms, added on their own")


def _operand(value: _Value) -> Sum:
    if value.constant:
        raise _misplaced(value.constant)
    return value.terms


class Side:
    """One side's terms, and whether it keeps the intercept."""

    def __init__(self, text: str, words: Words) -> None:
        self._words, self._steps, self._unread = words, 0, [""]
        self._factors: dict[str, Factor] = {}
        stages = list(map(self._stage, text.split(STAGE)))
        self.stages = tuple(tuple(stage.terms.values()) for stage in stages)
        self.terms, self.intercept = sum(self.stages, ()), stages[0].constant != "0"

    def _stage(self, text: str) -> _Value:
        self._unread = ["", *reversed(list(_tokens(text)))]
        if not text.strip():
            raise StreamolsError("a side is empty; for a constant alone, write 1")
        if self._unread.count("**") + self._unread.count("^") > MAX_NESTING:
            raise StreamolsError(f"it raises terms to a power more than the limit of {MAX_NESTING} times")
        return self._sum(until="")

    def _take(self, *symbols: str) -> str:
        return self._unread.pop() if self._unread[-1] in symbols else ""

    def _unexpected(self, problem: str) -> StreamolsError:
        token = self._unread[-1]
        if re.match(r"[^\w.{()]", token) and token not in _OPERATORS:
            return StreamolsError(f"{token} is not an operator on terms; arithmetic goes inside I(...)")
        place = f"before {self._words.unmasked(token):.40}" if token else "at the end"
        return StreamolsError(f"{problem} is missing {place}")

    def _sum(self, until: str) -> _Value:
        total: Sum = {}
        constant, is_first = "", True
        while is_first or self._unread[-1] in ("+", "-"):
            plus = True
            while sign := self._take("+", "-"):
                plus = plus == (sign == "+")
            value = self._product()
            if value.constant and value.terms and not (is_first and plus):
                raise _misplaced(value.constant)
            if until and is_first and value.terms and not plus:
                raise StreamolsError("a minus has nothing before it to take terms from")
            if value.constant:
                constant = "1" if plus == (value.constant == "1") else "0"
            for key, term in value.terms.items():
                total.setdefault(key, term) if plus else total.pop(key, None)
            self._limit(len(total))
            is_first = False
        if self._unread[-1] != until:
            raise self._unexpected("an operator")
        self._unread.pop()
        return _Value(total, constant)

    def _product(self) -> _Value:
        value = self._interaction()
        while symbol := self._take("*", "/"):
            left, right = _operand(value), _operand(self._interaction())
            if symbol == "*":
                added = [*right.values(), *self._crossed(left, right).values()]
            else:
                everything = tuple(factor for term in left.values() for factor in term)
                added = [everything + term for term in right.values()]
            value = _Value(self._distinct([*left.values(), *added]))
        return value

    def _interaction(self) -> _Value:
        value = self._power()
        while self._take(":"):
            value = _Value(self._crossed(_operand(value), _operand(self._power())))
        return value

    def _power(self) -> _Value:
        value = self._sum(until=")") if self._take("(") else self._atom()
        if not self._take("**", "^"):
            return value
        total = products = base = _operand(value)
        bracketed = self._take("(")
        exponent = self._take(*map(str, range(1, MAX_ORDER + 1)))
        if not exponent or (bracketed and not self._take(")")) or self._take("**", "^"):
            raise StreamolsError(f"a power of terms must be a whole number from 1 to {MAX_ORDER}")
        if len(base) == 1:
            raise StreamolsError("a power of one term is only that term; for arithmetic, write I(x ** 2)")
        for _ in range(int(exponent) - 1):
            products = self._crossed(base, products)
            total = self._distinct([*total.values(), *products.values()])
        return _Value(total)

    def _atom(self) -> _Value:
        if not re.match(r"[\w.{]", self._unread[-1]):
            raise self._unexpected("a term")
        token = self._unread.pop()
        if token == ".":
            raise StreamolsError("a dot cannot stand for the other columns, which may differ by batch")
        if token in ("0", "1"):
            return _Value({}, token)
        if re.fullmatch(r"[0-9.]+", token):
            raise _misplaced(token)
        factor = read_factor(token, self._words)
        first = self._factors.setdefault(factor.label, factor)
        if first.columns != factor.columns:
            raise StreamolsError(f"two different factors would both be called {factor.label}")
        if first.is_indicator:
            names = f"{first.plain_label}::" + "".join(first.times.parts if first.times else ())
            if (other := self._factors.setdefault(names, first)) is not first:
                raise StreamolsError(
                    f"{other.label} and {first.label} would give their coefficients the same names"
                )
        return _Value(self._distinct([(first, first.times) if first.times else (first,)]))

    def _crossed(self, left: Sum, right: Sum) -> Sum:
        return self._distinct(a + b for a in left.values() for b in right.values())

    def _distinct(self, terms: Iterable[Term]) -> Sum:
        total: Sum = {}
        for term in terms:
            if (key := frozenset(term)) not in total:
                if len(key) > MAX_ORDER:
                    raise StreamolsError(f"a term multiplies more than the limit of {MAX_ORDER} factors")
                total[key] = tuple(dict.fromkeys(term))
            self._limit(len(total))
        return total

    def _limit(self, count: int) -> None:
        self._steps += 1
        if count > MAX_TERMS or self._steps > _MAX_STEPS:
            raise StreamolsError(f"it expands to more than the limit of {MAX_TERMS:,} terms")


def _left_side(text: str, words: Words) -> Factor:
    side = Side(text, words)
    if len(side.terms) > 1:
        raise StreamolsError(
            "the left side must be one factor; put arithmetic inside I(...), or give several targets to "
            "streamols.regress"
        )
    if [len(term) for term in side.terms] != [1] or not set(_tokens(text)).isdisjoint(_OPERATORS):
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
    return side, _read_effects(effects[0], words) if effects else (), rest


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
                hint = "it needs one ~, as in 'y ~ x'" if sided else "terms= takes only what follows the ~"
                raise StreamolsError(hint)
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
