"""From one side of a formula to its terms, which are multiplied out as they are read, in statsmodels' order.

sum = product, joined by + or -        interaction = power, joined by :
product = interaction, by * or /       power = a factor or (sum), and perhaps ** or ^ and a number
"""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...errors import StreamolsError
from ..values import Name
from .factors import MAX_TERMS, Factor, Term, Words, read_factor
from .factors import term_label as term_label

Sum = dict[frozenset[Factor], Term]  # in order; a:b and b:a are one term

MAX_NESTING, MAX_ORDER, MAX_EFFECTS = 32, 8, 32
# It parts the stages of a formula that two-stage least squares writes for itself: the controls, and then terms
# that are coded after those. It is a control character, so no formula of a user's has it.
STAGE = "\x1f"
_MAX_STEPS = 200_000  # terms handled on the way, most of which may be repeats
_TOKEN = re.compile(r"(?P<call>[\w.]+\s*[(\[]|\{)|[\w.]+|\*\*|\S")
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


def read_effects(text: str, words: Words) -> tuple[tuple[Name, ...], ...]:
    """The columns of each fixed effect: effects are joined by +, and the columns of one by ^."""
    effects: dict[frozenset[Name], tuple[Name, ...]] = {}
    for effect in split_outside_brackets(text, "+"):
        columns = tuple(
            dict.fromkeys(_key_column(part.strip(), words) for part in split_outside_brackets(effect, "^"))
        )
        effects.setdefault(frozenset(columns), columns)
        if len(effects) > MAX_EFFECTS:
            raise StreamolsError(f"it has more than the limit of {MAX_EFFECTS} fixed effects")
    return tuple(effects.values())


def has_operator(text: str) -> bool:
    """Outside calls, where it would act on terms."""
    return not set(_tokens(text)).isdisjoint(_OPERATORS)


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
