"""Integers, floats and truth values inside macros. A float or a mask is a scalar or a vector of LANES."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .jit import LANES
from .macros import BOOL, DOUBLE, INT, STAND_INS, Value, macro, overload_operator, stand_in

VECTOR = ir.VectorType(DOUBLE, LANES)


def is_vector(value: Any) -> bool:
    return isinstance(value, Value) and isinstance(value.ir.type, ir.VectorType)


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Any:
    """Pick lanes from a followed by b."""
    picks = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(lanes))
    return stand_in(a.builder, a.builder.shuffle_vector(a.ir, b.ir, picks))


def transposed(vectors: list[Any]) -> list[Any]:
    """LANES vectors, as the square whose rows they are, turned about its diagonal."""
    half = LANES // 2
    zipped = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        vectors = [shuffle(vectors[i], vectors[i + half], picks) for i in range(half) for picks in zipped]
    return vectors


@macro
def splat(value: Any) -> Any:
    """The value in every lane."""
    if is_vector(value):
        return value
    empty = ir.Constant(ir.VectorType(value.ir.type, LANES), ir.Undefined)
    first = Value(value.builder, value.builder.insert_element(empty, value.ir, INT(0)))
    return shuffle(first, first, [0] * LANES)


def alike(*operands: Any) -> list[Any]:
    """Bring numbers to one type: float if any is, a vector if any is."""
    builder = next(operand.builder for operand in operands if isinstance(operand, Value))
    values = [
        x if isinstance(x, Value) else stand_in(builder, (DOUBLE if isinstance(x, float) else INT)(x))
        for x in operands
    ]
    if any(isinstance(x, Float) for x in values):
        values = [Float(builder, builder.sitofp(x.ir, DOUBLE)) if isinstance(x, Int) else x for x in values]
    return [splat(x) for x in values] if any(map(is_vector, values)) else values


def _instruction(name: str, *options: str, swap: bool = False) -> Callable[..., Any]:
    def emit(self: Value, other: Any) -> Any:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        if isinstance(self, Int) and isinstance(other, Float):
            return NotImplemented
        a, b = alike(other, self) if swap else alike(self, other)
        return stand_in(self.builder, getattr(self.builder, name)(*options, a.ir, b.ir))

    return emit


def _intrinsic(name: str, *operands: Any) -> Float:
    values = alike(*operands)
    builder, kind = values[0].builder, values[0].ir.type
    suffix = f"v{LANES}f64" if kind == VECTOR else "f64"
    signature = ir.FunctionType(kind, [kind] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return Float(builder, builder.call(function, [value.ir for value in values]))


class Int(Value):
    __add__ = __radd__ = _instruction("add")
    __sub__ = _instruction("sub")
    __mul__ = __rmul__ = _instruction("mul")
    __and__ = _instruction("and_")
    __or__ = _instruction("or_")
    __xor__ = _instruction("xor")
    __lshift__ = _instruction("shl")
    __rshift__ = _instruction("ashr")
    __lt__ = _instruction("icmp_signed", "<")


class Mask(Value):
    __and__ = _instruction("and_")
    __or__ = _instruction("or_")

    def __invert__(self) -> Mask:
        return where(self, Mask(self.builder, BOOL(0)), Mask(self.builder, BOOL(1)))


class Float(Value):
    __add__ = __radd__ = _instruction("fadd")
    __sub__, __rsub__ = _instruction("fsub"), _instruction("fsub", swap=True)
    __mul__ = __rmul__ = _instruction("fmul")
    __truediv__, __rtruediv__ = _instruction("fdiv"), _instruction("fdiv", swap=True)
    __lt__, __le__ = _instruction("fcmp_ordered", "<"), _instruction("fcmp_ordered", "<=")
    __gt__, __ge__ = _instruction("fcmp_ordered", ">"), _instruction("fcmp_ordered", ">=")

    def __neg__(self) -> Float:
        return Float(self.builder, self.builder.fneg(self.ir))

    def __abs__(self) -> Float:
        return _intrinsic("fabs", self)


STAND_INS.update({INT: Int, BOOL: Mask, DOUBLE: Float})
for _name in "add sub mul truediv iadd isub imul itruediv lt le gt ge and_ or_ iand ior".split():  # noqa: SIM905
    overload_operator(getattr(operator, _name), 2)
for _unary in (operator.neg, operator.invert, abs):
    overload_operator(_unary, 1)


def steps(stop: Int, step: int = 1) -> Iterator[Int]:
    """A loop from 0 inside a macro that runs at run time: its body is written once, and can carry no value on."""
    with cgutils.for_range_slice(stop.builder, INT(0), stop.ir, INT(step)) as (index, _):
        yield Int(stop.builder, index)


@macro
def fma(a: Any, b: Any, c: Any) -> Float:
    """a·b + c, rounded once."""
    return _intrinsic("fma", a, b, c)


@macro
def sqrt(value: Any) -> Float:
    return _intrinsic("sqrt", value)


@macro
def where(condition: Mask, a: Any, b: Any) -> Any:
    """a in the lanes where the condition holds, and b in the others. Takes pairs and plain numbers too."""
    if not isinstance(condition, Value):
        return a if condition else b
    for operand in (a, b):
        if hasattr(operand, "where"):
            return operand.where(condition, a, b)
    if is_vector(condition):
        a, b = (splat(value) for value in alike(a, b, condition)[:2])
    elif isinstance(a, Value) or isinstance(b, Value):
        a, b = alike(a, b)
    else:
        a, b = alike(a, b, condition)[:2]
    return stand_in(condition.builder, condition.builder.select(condition.ir, a.ir, b.ir))


@macro
def larger(a: Any, b: Any) -> Any:
    return where(b < a, a, b)


@macro
def smaller(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


@macro
def lane(vector: Any, index: Any) -> Any:
    position = index.ir if isinstance(index, Value) else INT(index)
    return stand_in(vector.builder, vector.builder.extract_element(vector.ir, position))


def _across_lanes(vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    if not is_vector(vector):
        return vector
    distance = LANES
    while distance := distance // 2:
        vector = combine(vector, shuffle(vector, vector, [i ^ distance for i in range(LANES)]))
    return lane(vector, 0)


@macro
def lane_sum(vector: Any) -> Any:
    return _across_lanes(vector, operator.add)


def lane_sums(vectors: list[Any]) -> list[Any]:
    """Vectors that hold, end to end, the lane sum of each of these: a third of the work of one at a time."""
    for _ in range(LANES.bit_length() - 1):
        couples = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            shuffle(a, b, range(0, 2 * LANES, 2)) + shuffle(a, b, range(1, 2 * LANES, 2)) for a, b in couples
        ]
    return vectors


@macro
def lane_max(vector: Any) -> Any:
    return _across_lanes(vector, larger)


@macro
def any_lane(mask: Mask) -> Mask:
    bits = mask.builder.bitcast(mask.ir, ir.IntType(LANES)) if is_vector(mask) else mask.ir
    return Mask(mask.builder, mask.builder.icmp_unsigned("!=", bits, bits.type(0)))


@macro
def counting(start: Any) -> Float:
    """start, start + 1, ... across the lanes."""
    return Float(start.builder, ir.Constant(VECTOR, [float(i) for i in range(LANES)])) + start


def _reinterpret(vector: Value, element: ir.Type) -> Any:
    return stand_in(vector.builder, vector.builder.bitcast(vector.ir, ir.VectorType(element, LANES)))


@macro
def split_exponent(vector: Float) -> tuple[Float, Float]:
    """The mantissas, in [1, 2), and binary exponents of normal positive floats."""
    bits = _reinterpret(vector, INT)
    mantissa = _reinterpret(bits & (2**52 - 1) | 1023 << 52, DOUBLE)
    return mantissa, Float(vector.builder, vector.builder.sitofp(((bits >> 52) - 1023).ir, VECTOR))


@macro
def logarithm(vector: Float) -> Float:
    """Of positive floats up to 1e280, to an ulp or two, by the series of 2·atanh((m − 1) / (m + 1))."""
    mantissa, exponent = split_exponent(vector * 2.0**64)
    is_large = mantissa > math.sqrt(2.0)
    mantissa, exponent = where(is_large, 0.5 * mantissa, mantissa), exponent - where(is_large, 63.0, 64.0)
    ratio, series = (mantissa - 1.0) / (mantissa + 1.0), 2 / 21
    for odd in range(19, 0, -2):
        series = fma(series, ratio * ratio, 2 / odd)
    return fma(exponent, math.log(2.0), series * ratio)


@macro
def biased_exponent(value: Float) -> Float:
    """The binary exponent plus 1023, as the float stores it: 0 for a zero."""
    if not is_vector(value):
        return lane(biased_exponent(splat(value)), 0)
    # Only AVX-512 converts a vector of integers, so they are made the low bits of 2^52.
    return _reinterpret(_reinterpret(abs(value), INT) >> 52 | 1075 << 52, DOUBLE) - 2.0**52


@macro
def truncated(vector: Float) -> Int:
    return Int(vector.builder, vector.builder.fptosi(vector.ir, ir.VectorType(INT, LANES)))


@macro
def power_of_two(exponent: Float) -> Float:
    """For whole exponents in the range of normal floats."""
    return _reinterpret(truncated(exponent) + 1023 << 52, DOUBLE)


@macro
def as_integer(value: Float) -> Int:
    """The integer that has this float's bits."""
    return Int(value.builder, value.builder.bitcast(value.ir, INT))
