"""All that a formula can compute. Each function serves both single numbers and arrays."""

import ast
import datetime as dt
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import DataError, StreamolsError
from ..keys import KeyColumn
from ..times import NAIVE, one_time, read_time
from ..values import Cell, Name

Function = Callable[..., Any]
MAX_DEGREE, MAX_KNOTS = 20, 200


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
