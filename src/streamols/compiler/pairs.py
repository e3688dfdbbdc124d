"""Double-double arithmetic: a number as the unrounded sum of two floats, good to about 31 digits.

The algorithms are those of Dekker (1971) and Knuth, with a fused multiply-add for products. Each is written
once, for scalars and vectors alike. A sum is accurate relative to its operands, which is all that the
backward error analysis of the co-moments and of their factorisation asks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .macros import Composite, macro
from .vectors import Mask, alike, fma, lane, sqrt, where


@dataclass
class Pair(Composite):
    high: Any
    low: Any

    def split(self) -> tuple[None, Sequence[Any]]:
        return None, alike(self.high, self.low)

    @classmethod
    def join(cls, form: None, parts: Sequence[Any]) -> Pair:
        return cls(*parts)

    @staticmethod
    def where(condition: Mask, a: Any, b: Any) -> Pair:
        a, b = exact(a), exact(b)
        return Pair(where(condition, a.high, b.high), where(condition, a.low, b.low))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Any) -> Pair:
        total = running_sum(self, other)
        return _normalised(total.high, total.low)

    def __sub__(self, other: Any) -> Pair:
        return self + -other

    def __rsub__(self, other: Any) -> Pair:
        return -self + other

    def __mul__(self, other: Any) -> Pair:
        # Left unnormalised: the low part stays within a few ulps, and the next sum tidies it.
        product = exact_product(self.high, high(other))
        error = fma(self.low, high(other), product.low)
        return Pair(product.high, fma(self.high, other.low, error) if isinstance(other, Pair) else error)

    def __truediv__(self, other: Any) -> Pair:
        other = exact(other)
        quotient = self.high / other.high
        remainder = fma(-quotient, other.low, fma(-quotient, other.high, self.high) + self.low)
        return _normalised(quotient, remainder / other.high)

    def __rtruediv__(self, other: Any) -> Pair:
        return exact(other) / self

    __radd__, __rmul__ = __add__, __mul__


def _normalised(large: Any, small: Any) -> Pair:
    total = large + small
    return Pair(total, small - (total - large))


@macro
def exact(value: Any) -> Pair:
    """A float as a pair."""
    return value if isinstance(value, Pair) else Pair(value, 0.0)


@macro
def exact_sum(a: Any, b: Any) -> Pair:
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


@macro
def running_sum(a: Pair, b: Any) -> Pair:
    """a + b left untidy, for a sum that is only ever added to and then rounded."""
    total = exact_sum(a.high, high(b))
    return Pair(total.high, total.low + (a.low + b.low if isinstance(b, Pair) else a.low))


@macro
def exact_product(a: Any, b: Any) -> Pair:
    product = a * b
    return Pair(product, fma(a, b, -product))


@macro
def square_root(value: Pair) -> Pair:
    root = sqrt(value.high)
    return Pair(root, where(root > 0.0, (fma(-root, root, value.high) + value.low) / (2.0 * root), 0.0))


@macro
def high(value: Any) -> Any:
    """The leading float, for comparisons."""
    return value.high if isinstance(value, Pair) else value


@macro
def low(value: Pair) -> Any:
    return value.low


@macro
def pair(high: Any, low: Any) -> Pair:
    return Pair(high, low)


@macro
def rounded(pair: Pair) -> Any:
    return pair.high + pair.low


@macro
def pair_lane(pair: Pair, index: Any) -> Pair:
    return Pair(lane(pair.high, index), lane(pair.low, index))
