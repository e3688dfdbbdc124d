"""A factor, such as x, log(x) or C(city): Python's parser reads it, and only the functions listed here compute it.

Each function serves both single numbers and arrays.
"""

import ast
import datetime as dt
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...errors import DataError, StreamolsError
from ..blocks import LIMIT
from ..keys import KeyColumn
from ..times import NAIVE, one_time, read_time
from ..values import Cell, Name

Function = Callable[..., Any]
Evaluate = Callable[[Mapping[Name, Any]], Any]  # from the numbers of a row, or the arrays of a batch
MAX_TERMS, MAX_OPERATIONS = 4096, 200  # the operations are one inside another, as in a long sum
MAX_DEGREE, MAX_KNOTS = 20, 200
_TRUTH = {"True": True, "TRUE": True, "False": False, "FALSE": False}
_CONSTANTS = {"np.pi": math.pi, "np.e": math.e}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WORD = re.compile(rf"""{_NUMBER}|(`[^`]+`|"[^"]*"|'[^']*'|[^\W0-9][\w.]*)""")
_MASK = re.compile(r"v[0-9]+_")
_STRAY = re.compile(r"[^\w\s.,()\[\]{}+\-*/:^~%<>=!&|]")
_BINARY = re.compile(rf"{_MASK.pattern}|{_NUMBER}|(?<=[\w.)\]])(\*\*|//|[<>=!]=|[-+*/%<>&|^])")


def _test(holds: Function) -> Function:
    """1 or 0, but NaN if an operand is undefined: log(x) > 0 must not hide a negative x."""
    return lambda a, b: holds(a, b) + (0.0 * a + 0.0 * b)


def _bitwise(combine: Function) -> Function:
    """Undefined unless both operands are whole numbers that a float holds exactly."""

    def function(a: Any, b: Any) -> Any:
        whole = (a % 1 == 0) & (b % 1 == 0) & (abs(a) < 2**53) & (abs(b) < 2**53)
        bits = (np.where(whole, operand, 0).astype(np.int64) for operand in (a, b))
        return np.where(whole, combine(*bits), np.nan)[()]

    return function


def compared_with_text(test: type, text: str, text_first: bool, column: Name) -> Function:
    """A function that gives 1 or 0 for a value, or for each of a `KeyColumn` column's, and NaN where it is missing.

    Text is equal or unequal to text. Any other comparison is of times, and the text must be an ISO 8601 time.
    One that has no offset from UTC is read on the column's own clock.
    """
    holds, is_equality = LOGIC[test], test in (ast.Eq, ast.NotEq)
    time, zone = None, None
    with suppress(DataError):
        time, zone = one_time(text)
    if time is None and not is_equality:
        raise StreamolsError(
            f"the text {text!r} can only be compared with a column by == or !=, as it is no time like '2024-01-31'"
        )

    def compare(value: Cell) -> Any:
        if isinstance(value, KeyColumn):
            return np.array(list(map(compare, value.keys)))[value.codes]
        if value is None:
            return np.float64(np.nan)
        if isinstance(value, str) and is_equality:
            return np.float64(holds(value != text, 0))
        if time is not None and isinstance(value, str | dt.date):
            with suppress(ValueError):
                moment: Cell = read_time(value) if isinstance(value, str) else value
                is_local = zone == NAIVE and isinstance(moment, dt.datetime)
                stamp, stamp_zone = one_time(moment.replace(tzinfo=None) if is_local else moment)
                if stamp_zone == zone:
                    return np.float64(holds(time - stamp if text_first else stamp - time, 0))
        raise DataError(f"the formula compares it with the text {text!r}, but it holds {value!r:.40}", column)

    return compare


def _power(base: Any, exponent: Any) -> Any:
    return np.power(base, exponent) + (0.0 * base + 0.0 * exponent)  # NaN to the power 0 would be 1


_UNARY = "log log2 log10 log1p exp expm1 sqrt cbrt square abs sign floor ceil round"
_UNARY += " sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh"

# By name: the function and its number of arguments.
FUNCTIONS: dict[str, tuple[Function, int]] = {
    **{name: (getattr(np, name), 1) for name in _UNARY.split()},
    "minimum": (np.minimum, 2),
    "maximum": (np.maximum, 2),
    "power": (_power, 2),
    "clip": (lambda x, low, high: np.minimum(np.maximum(x, low), high), 3),
    "where": (lambda test, yes, no: np.where(test != 0, yes, no) + 0.0 * test, 3),
}
_R_NAMES = {"ceiling": "ceil", "pmin": "minimum", "pmax": "maximum", "ifelse": "where"}
_R_NAMES |= {f"a{name[3:]}": name for name in FUNCTIONS if name.startswith("arc")}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _R_NAMES.items()}
ARITHMETIC: dict[type, Function] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
LOGIC: dict[type, Function] = {
    ast.Lt: _test(operator.lt),
    ast.LtE: _test(operator.le),
    ast.Gt: _test(operator.gt),
    ast.GtE: _test(operator.ge),
    ast.Eq: _test(operator.eq),
    ast.NotEq: _test(operator.ne),
    ast.BitAnd: _test(lambda a, b: (a != 0) & (b != 0)),
    ast.BitOr: _test(lambda a, b: (a != 0) | (b != 0)),
}
BITWISE: dict[type, Function] = {ast.BitAnd: _bitwise(operator.and_), ast.BitOr: _bitwise(operator.or_)}

_FIXED = "write the number in, as in I((x - 50) / 10); the fit needs no centring or scaling to be accurate"
_KNOTS = "use bs(x, knots=[...], lower_bound=..., upper_bound=...)"
# What to use in place of each transform that depends on the whole data.
WHOLE_DATA = {
    **dict.fromkeys(["center", "scale", "standardize", "mean", "median", "std", "sd", "var", "sum"], _FIXED),
    **dict.fromkeys(["min", "max"], "for the lesser or greater of two values, use minimum or maximum"),
    **dict.fromkeys(["bs", "ns", "cr", "cc", "cs", "te"], _KNOTS),
    **dict.fromkeys(["lag", "diff", "cumsum", "rank", "cut", "qcut"], "make it a column beforehand"),
    "poly": "use poly(x, degree, raw=True), which gives the same predictions",
}


def whole_data_error(name: str) -> StreamolsError:
    return StreamolsError(
        f"{name}(...) depends on the whole data, so it would differ from batch to batch; {WHOLE_DATA[name]}"
    )


def _degree(degree: Any) -> int:
    if degree not in range(1, MAX_DEGREE + 1):
        raise StreamolsError(f"the degree must be a whole number from 1 to {MAX_DEGREE}")
    return int(degree)


def poly(degree: Any = 1, raw: Any = False) -> list[Function]:
    if raw is not True:
        raise whole_data_error("poly")
    return [lambda x, n=float(n): np.power(x, n) for n in range(1, _degree(degree) + 1)]


def bs(
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    include_intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> list[Function]:
    """B-splines, which are undefined outside their bounds."""
    from scipy.interpolate import BSpline

    if df is not None or None in (knots, lower_bound, upper_bound):
        raise whole_data_error("bs")
    degree = _degree(degree)
    if len(knots) > MAX_KNOTS or not (np.diff([lower_bound, *sorted(knots), upper_bound]) > 0).all():
        raise StreamolsError(f"bs takes up to {MAX_KNOTS} different knots, all between its bounds")
    padded = np.array([*[lower_bound] * (degree + 1), *sorted(knots), *[upper_bound] * (degree + 1)], float)
    units = np.eye(len(knots) + degree + 1)[0 if include_intercept else 1 :]
    return [BSpline(padded, unit, degree, extrapolate=False) for unit in units]


# Each takes a call's constant arguments, and returns one function of the first for each column.
BASES: dict[str, Callable[..., list[Function]]] = {"poly": poly, "bs": bs}


class Words:
    """A formula's names and quoted text, masked as plain identifiers (v0_, v1_, ...) before it is parsed.

    So a column may be called `yield`, `Sepal.Length` or `µ`, and a level 'a)', which Python's parser would misread.
    """

    def __init__(self, text: str) -> None:
        masks: dict[str, str] = {}
        self.masked = _WORD.sub(lambda m: masks.setdefault(m[1], f"v{len(masks)}_") if m[1] else m[0], text)
        self._words = {mask: word for word, mask in masks.items()}
        if stray := _STRAY.search(self.masked):
            if stray[0] in "`'\"":
                raise StreamolsError(f"a {stray[0]} is never closed")
            raise StreamolsError(f"{stray[0]!r} means nothing here; put a name that holds it in backticks")

    def unmasked(self, text: str) -> str:
        return _MASK.sub(lambda m: self._words.get(m[0], m[0]), text)

    def label(self, text: str) -> str:
        """Masked text as its author wrote it, but with statsmodels' spacing."""
        spaced = _BINARY.sub(lambda m: f" {m[1]} " if m[1] else m[0], "".join(text.split()))
        return self.unmasked(spaced.replace(",", ", "))


@dataclass(frozen=True, eq=False)
class Factor:
    """One operand of a formula's operators. A term is a product of factors."""

    label: str
    columns: tuple[Name, ...]
    parts: dict[str, Evaluate] = field(repr=False)  # by label: one, but for a basis such as a spline
    direct: bool = False  # it is its one column, unchanged
    category: bool = False  # whatever the data; a direct factor is also one if its column's type says so
    logical: bool = False
    numeric: bool = False  # it is its one column as numbers, whatever that column's type: I(1 * x)
    baseline: Any = None
    plain_label: str = ""  # the label without the baseline
    spelling: str = ""  # as a formula has it
    texts: tuple[Name, ...] = ()  # the columns that it compares with text, and so reads as levels
    is_indicator: bool = False  # it is fixest's i(...), whose levels are named as there
    times: "Factor | None" = None  # the number in i(category, number), which has no spelling

    def computed_level(self, value: Any) -> Any:
        return bool(value) if self.logical else float(value)


Product = tuple[tuple[Factor, str], ...]  # numeric factors, each with the label of one of its parts
Term = tuple[Factor, ...]  # a product
Names = tuple[Name, ...]


def term_label(term: Term) -> str:
    return ":".join(factor.label for factor in term if factor.spelling)


def columns_read(factors: Iterable[Factor], categories: Collection[str] = ()) -> tuple[Names, Names, Names]:
    """The columns that some factors read: all, those read as numbers, and those read as levels. One may be both."""
    uses = dict.fromkeys(
        (name, name in factor.texts or (factor.direct and (factor.category or factor.label in categories)))
        for factor in factors
        for name in factor.columns
    )
    numbers, levels = (
        tuple(name for name, is_level in uses if is_level == wanted) for wanted in (False, True)
    )
    return tuple(dict.fromkeys(name for name, _ in uses)), numbers, levels


def undefined(label: str, value: float, inputs: Mapping[Name, Any], row: int | None = None) -> DataError:
    """The error for a term whose value at these inputs cannot be learned."""
    fault = f"beyond ±{LIMIT:g}" if math.isfinite(value) else "undefined" if value != value else "infinite"
    where = ", ".join(f"{n} = {v:g}" if isinstance(v, float) else f"{n} = {v!r}" for n, v in inputs.items())
    return DataError(f"the term {label} is {fault} at {where}", next(iter(inputs)), row, is_invalid=True)


def applied(function: Function, *arguments: Evaluate) -> Evaluate:
    first, last = arguments[0], arguments[-1]
    if len(arguments) == 1:
        return lambda values: function(first(values))
    if len(arguments) == 2:
        return lambda values: function(first(values), last(values))
    return lambda values: function(*[argument(values) for argument in arguments])


def _is_condition(node: ast.expr) -> bool:
    """Whether it is made of comparisons, and so is true or false whatever the data."""
    if isinstance(node, ast.BinOp) and type(node.op) in BITWISE:
        return _is_condition(node.left) and _is_condition(node.right)
    return isinstance(node, ast.Compare)


class _Reader:
    """Turns the syntax tree of one factor into a `Factor`."""

    def __init__(self, words: Words, label: str) -> None:
        self.words, self.label = words, label
        self.columns: dict[Name, bool] = {}  # whether each is read as text

    def word(self, node: ast.expr) -> str:
        return self.words.unmasked(node.id) if isinstance(node, ast.Name) else ""

    def called(self, node: ast.expr) -> str:
        name = self.word(node.func) if isinstance(node, ast.Call) else ""
        return name.removeprefix("np.").removeprefix("numpy.")

    def literal(self, node: ast.expr) -> Any:
        word = self.word(node)
        match node:
            case ast.Constant(value=int(number) | float(number)) if abs(number) <= LIMIT:
                return number
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant() as operand):
                return -self.literal(operand)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return tuple(map(self.literal, items))
            case ast.Name() if word[0] in "'\"":
                return word[1:-1]
            case ast.Name() if word in _TRUTH:
                return _TRUTH[word]
        raise StreamolsError(f"{self.label} needs a number within ±{LIMIT:g} or quoted text as its setting")

    def column(self, node: ast.expr, as_text: bool = False) -> Name | None:
        """The column that a node names, if that is all it does."""
        word = self.word(node)
        if isinstance(node, ast.Call) and self.called(node) == "Q":
            name = self.literal(self.arguments(node, 1)[0])
        elif word and word[0] not in "'\"" and word not in _TRUTH | _CONSTANTS:
            name = word.strip("`")
        else:
            return None
        if self.columns.setdefault(name, as_text) != as_text:
            raise StreamolsError(f"{self.label} uses {name!r} both as text and as a number")
        return name

    def text_comparison(self, node: ast.expr) -> Evaluate | None:
        """A column compared with quoted text, such as arm == 'treated' or day >= '2024-01-01'."""
        if not (isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in LOGIC):
            return None
        left, right = node.left, node.comparators[0]
        for quoted, other in (right, left), (left, right):
            if self.word(quoted).startswith(("'", '"')) and (name := self.column(other, True)) is not None:
                compare = compared_with_text(type(node.ops[0]), self.literal(quoted), quoted is left, name)
                return applied(compare, operator.itemgetter(name))
        return None

    def arguments(self, call: ast.Call, count: int) -> list[ast.expr]:
        if call.keywords or len(call.args) != count:
            raise StreamolsError(f"{self.called(call)} takes {count} unnamed argument{'s' * (count > 1)}")
        return call.args

    def number(self, node: ast.expr, depth: int = 0) -> Evaluate:
        if depth > MAX_OPERATIONS:
            raise StreamolsError(f"a factor chains more than the limit of {MAX_OPERATIONS} operations")
        if (name := self.column(node)) is not None:
            return operator.itemgetter(name)
        if comparison := self.text_comparison(node):
            return comparison
        function, operands = self.operation(node)
        if not operands:
            constant = np.float64(function())  # which, unlike a float, divides by 0 as an array does
            return lambda values: constant
        return applied(function, *[self.number(operand, depth + 1) for operand in operands])

    def operation(self, node: ast.expr) -> tuple[Function, list[ast.expr]]:
        word, name, operators = self.word(node), self.called(node), ARITHMETIC | LOGIC
        match node:
            case ast.Name() if word[0] in "'\"":
                raise StreamolsError(f"the text {word} can only be compared with a column")
            case ast.Name() | ast.Constant():
                return (lambda: _CONSTANTS.get(word) or self.literal(node)), []
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=2)):
                return (lambda x: x * x), [node.left]
            case ast.BinOp(op=op) if type(op) in BITWISE and not _is_condition(node):
                return BITWISE[type(op)], [node.left, node.right]
            case ast.BinOp(op=op) if type(op) in operators:
                return operators[type(op)], [node.left, node.right]
            case ast.Compare(ops=[test]) if type(test) in operators:
                return operators[type(test)], [node.left, *node.comparators]
            case ast.UnaryOp(op=sign) if type(sign) in operators:
                return operators[type(sign)], [node.operand]
            case ast.Call() if name == "I":
                return ARITHMETIC[ast.UAdd], self.arguments(node, 1)
            case ast.Call() if name in FUNCTIONS:
                return FUNCTIONS[name][0], self.arguments(node, FUNCTIONS[name][1])
            case ast.Call() if name in ("C", "i") or name in BASES:
                raise StreamolsError(f"{name}(...) cannot be an argument; join it to other factors with :")
            case ast.Call() if name in WHOLE_DATA:
                raise whole_data_error(name)
            case ast.Call() if name:
                known = ", ".join(["I", "C", "i", "Q", *BASES, *FUNCTIONS])
                raise StreamolsError(f"{name} is not a function that a formula may use; those are {known}")
        raise StreamolsError(f"{self.label} holds more than arithmetic, single comparisons and functions")

    def truth(self, value: Any) -> Any:
        """The value of a factor such as I(a & b), which is a category of false and true."""
        if np.any(value * (value - 1) > 0):
            raise DataError(
                f"{self.label} is neither true nor false in some row, since & and | work on bits; compare it, "
                "as in I((flags & 4) != 0), or use its number, as in I(1 * (flags & 4))",
                next(iter(self.columns)),
            )
        return value

    def baseline(self, call: ast.Call) -> Any:
        match self.named_arguments(call, "contrast")[1:]:
            case []:
                return None
            case [contrast] if self.word(contrast) == "Treatment":
                return None
            case [ast.Call() as contrast] if self.called(contrast) == "Treatment":
                levels = [self.literal(node) for node in self.named_arguments(contrast, "reference")]
                if len(levels) < 2:
                    return levels[0] if levels else None
        raise StreamolsError("the only coding of a category is Treatment, as in C(city, Treatment('Oslo'))")

    def named_arguments(self, call: ast.Call, allowed: str) -> list[ast.expr]:
        for keyword in call.keywords:
            if (name := self.words.unmasked(keyword.arg or "**")) != allowed:
                raise StreamolsError(f"{self.called(call)} has no setting {name!r}, only {allowed!r}")
        return [*call.args, *(keyword.value for keyword in call.keywords)]

    def basis(self, call: ast.Call) -> dict[str, Evaluate]:
        argument, settings = self.number(call.args[0]), map(self.literal, call.args[1:])
        named = {self.words.unmasked(k.arg or "**"): self.literal(k.value) for k in call.keywords}
        try:
            basis = BASES[self.called(call)](*settings, **named)
        except StreamolsError:
            raise
        except (TypeError, ValueError) as error:
            raise StreamolsError(f"the settings of {self.label} are not valid: {error}") from None
        return {f"{self.label}[{n}]": applied(function, argument) for n, function in enumerate(basis)}

    def indicator(self, call: ast.Call) -> Factor:
        """i(category, ref=level), or i(category, number, ref=level)."""
        references = [self.literal(node) for node in self.named_arguments(call, "ref")[len(call.args) :]]
        if len(call.args) not in (1, 2) or any(isinstance(level, tuple) for level in references):
            raise StreamolsError(
                "i takes a category, perhaps a number, and one reference: i(period, treat, ref=5)"
            )
        labels, times = [self.words.label(ast.unparse(node)).strip("`") for node in call.args], None
        if call.args[1:]:
            reader = _Reader(self.words, f"{labels[1]} in {self.label}")
            parts = {labels[1]: applied(lambda value: 1.0 * value, reader.number(call.args[1]))}
            times = reader.checked(Factor(reader.label, tuple(reader.columns), parts))
        inner = replace(self.plain(call.args[0]), category=True, baseline=next(iter(references), None))
        return replace(inner, plain_label=labels[0], is_indicator=True, times=times)

    def checked(self, factor: Factor) -> Factor:
        if not factor.columns:
            raise StreamolsError(f"{self.label} uses no column")
        return replace(factor, texts=tuple(filter(self.columns.get, factor.columns)))

    def factor(self, node: ast.expr) -> Factor:
        label = self.label
        if isinstance(node, ast.Call) and self.called(node) == "i":
            return self.indicator(node)
        if isinstance(node, ast.Call) and node.args and self.called(node) == "C":
            inner = self.plain(node.args[0])
            plain_label = f"C({self.words.label(ast.unparse(node.args[0]))})"
            return replace(inner, category=True, baseline=self.baseline(node), plain_label=plain_label)
        if isinstance(node, ast.Call) and node.args and self.called(node) in BASES:
            parts = self.basis(node)
            return Factor(label, tuple(self.columns), parts)
        return self.plain(node)

    def plain(self, node: ast.expr) -> Factor:
        parts, direct = {self.label: self.number(node)}, self.column(node) is not None
        while isinstance(node, ast.Call) and self.called(node) == "I":
            node = node.args[0]
        logical = isinstance(node, ast.Compare) or (isinstance(node, ast.BinOp) and type(node.op) in BITWISE)
        if logical and not _is_condition(node):
            parts = {self.label: applied(self.truth, parts[self.label])}
        match node:
            case ast.BinOp(ast.Constant(1), ast.Mult(), ast.Name() as name) if self.column(name) is not None:
                return Factor(self.label, tuple(self.columns), parts, numeric=True)
        return Factor(self.label, tuple(self.columns), parts, direct, category=logical, logical=logical)


def read_factor(text: str, words: Words) -> Factor:
    """The factor that some masked text spells."""
    spelling, text = words.unmasked(text), text[1:-1] if text[0] + text[-1] == "{}" else text
    label = words.label(text)
    try:
        # R's ^ is a power; Python's binds too loosely to stand for one.
        node = ast.parse(" ".join(text.split()).replace("^", "**"), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise StreamolsError(f"{label:.80} cannot be read; put an odd name in backticks") from None
    if isinstance(node, ast.Name) and ":" not in label:
        label = label.strip("`")
    reader = _Reader(words, label)
    return replace(reader.checked(reader.factor(node)), spelling=spelling)
