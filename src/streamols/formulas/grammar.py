"""From one side of a formula to its terms.

formulaic gives the syntax tree. The terms are multiplied out here, where their number can be limited as they
grow and their order can be that of statsmodels.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from ..errors import StreamolsError
from .factors import Factor, read_factor
from .words import Words

Term = tuple[Factor, ...]  # a product
Sum = dict[frozenset[Factor], Term]  # in order; a:b and b:a are one term

MAX_NESTING, MAX_TERMS, MAX_ORDER = 32, 4096, 8
_MAX_STEPS = 200_000  # terms handled on the way, most of which may be repeats
_OPERATORS = ("+", "-", "+-", "*", "/", ":", "**", "^")


def _syntax_tree(text: str, words: Words) -> Any:
    # Late, since formulaic imports pandas.
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultOperatorResolver
    from formulaic.parser.algos import tokenize, tokens_to_ast

    if max(accumulate((c in "([{") - (c in ")]}") for c in text), default=0) > MAX_NESTING:
        raise StreamolsError(f"its brackets nest deeper than the limit of {MAX_NESTING}")
    try:
        tokens = list(tokenize(text))
        operators = [
            token.token for token in tokens if token.kind is token.Kind.OPERATOR or token.token in "[]"
        ]
        if unknown := [symbol for symbol in operators if symbol not in _OPERATORS]:
            raise StreamolsError(
                f"{words.unmasked(unknown[0]):.20} is not an operator on terms; arithmetic goes inside I(...)"
            )
        if operators.count("**") + operators.count("^") > MAX_NESTING:
            raise StreamolsError(f"it raises terms to a power more than the limit of {MAX_NESTING} times")
        tree = tokens_to_ast(tokens, DefaultOperatorResolver())
    except FormulaicError as error:
        raise StreamolsError(words.unmasked(str(error).partition("\n")[0])[:200]) from None
    if tree is None:
        raise StreamolsError("a side is empty; for a constant alone, write 1")
    return tree


def _arguments(node: Any) -> list[Any]:
    return list(getattr(node, "args", ()))


def _number(node: Any) -> str:
    return "" if _arguments(node) or node.kind is not node.Kind.VALUE else node.token


class Side:
    """One side's terms, and whether it keeps the intercept."""

    def __init__(self, text: str, words: Words) -> None:
        self._words, self._steps = words, 0
        self._factors: dict[str, Factor] = {}
        self.intercept = True
        self.terms = tuple(self._expand(_syntax_tree(text, words), outermost=True).values())

    def _expand(self, node: Any, outermost: bool = False) -> Sum:
        chain = []  # a long sum leans left, too far for recursion
        while len(_arguments(node)) == 2:
            chain.append((node.operator.symbol, node.args[1]))
            node = node.args[0]
        chain.append(("+", node))
        last_product = next((n for n, (symbol, _) in enumerate(chain) if symbol not in "+-"), len(chain))
        total: Sum = {}
        for n, (symbol, operand) in reversed(list(enumerate(chain))):
            if symbol in "+-":
                self._add(total, symbol == "+", operand, outermost and n < last_product)
            elif symbol in ("**", "^"):
                total = self._power(total, _number(operand))
            else:
                total = self._multiply(total, symbol, self._expand(operand))
            self._limit(len(total))
        return total

    def _add(self, total: Sum, plus: bool, node: Any, outermost: bool) -> None:
        while len(_arguments(node)) == 1:
            plus, node = plus == (node.operator.symbol == "+"), node.args[0]
        if number := _number(node):
            if number == ".":
                raise StreamolsError("a dot cannot stand for the other columns, which may differ by batch")
            if number not in ("0", "1") or not outermost:
                raise StreamolsError(
                    f"{number:.20} is out of place; only 0 and 1 are terms, added on their own"
                )
            self.intercept = plus == (number == "1")
            return
        terms = self._expand(node) if _arguments(node) else self._sum([(self._factor(node.token),)])
        for key, term in terms.items():
            total.setdefault(key, term) if plus else total.pop(key, None)

    def _factor(self, text: str) -> Factor:
        factor = read_factor(text, self._words)
        first = self._factors.setdefault(factor.label, factor)
        if first.columns != factor.columns:
            raise StreamolsError(f"two different factors would both be called {factor.label}")
        return first

    def _multiply(self, left: Sum, symbol: str, right: Sum) -> Sum:
        if symbol == "/":
            everything = tuple(factor for term in left.values() for factor in term)
            return self._sum([*left.values(), *(everything + term for term in right.values())])
        products = self._sum(a + b for a in left.values() for b in right.values())
        return products if symbol == ":" else self._sum([*left.values(), *right.values(), *products.values()])

    def _power(self, base: Sum, exponent: str) -> Sum:
        if exponent not in map(str, range(1, MAX_ORDER + 1)):
            raise StreamolsError(f"a power of terms must be a whole number from 1 to {MAX_ORDER}")
        if len(base) == 1:
            raise StreamolsError("a power of one term is only that term; for arithmetic, write I(x ** 2)")
        total = products = base
        for _ in range(int(exponent) - 1):
            products = self._multiply(base, ":", products)
            total = self._sum([*total.values(), *products.values()])
        return total

    def _sum(self, terms: Iterable[Term]) -> Sum:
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
