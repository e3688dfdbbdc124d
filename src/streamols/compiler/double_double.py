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
class DoubleDouble(Composite):
    high: Any
    low: Any

    def split(self) -> tuple[None, Sequence[Any]]:
        return None, alike(self.high, self.low)

    @classmethod
    def join(cls, form: None, parts: Sequence[Any]) -> DoubleDouble:
        return cls(*parts)

    @staticmethod
    def where(condition: Mask, a: Any, b: Any) -> DoubleDouble:
        a, b = exact(a), exact(b)
        return DoubleDouble(where(condition, a.high, b.high), where(condition, a.low, b.low))

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __add__(self, other: Any) -> DoubleDouble:
        total = running_sum(self, other)
        return _normalised(total.high, total.low)

    def __sub__(self, other: Any) -> DoubleDouble:
        return self + -other

    def __rsub__(self, other: Any) -> DoubleDouble:
        return -self + other

    def __mul__(self, other: Any) -> DoubleDouble:
        # Left unnormalised: the low part stays within a few ulps, and the next sum tidies it.
        product = exact_product(self.high, high(other))
        error = fma(self.low, high(other), product.low)
        return DoubleDouble(
            product.high, fma(self.high, other.low, error) if isinstance(other, DoubleDouble) else error
        )

    def __truediv__(self, other: Any) -> DoubleDouble:
        other = exact(other)
        quotient = self.high / other.high
        remainder = fma(-quotient, other.low, fma(-quotient, other.high, self.high) + self.low)
        return _normalised(quotient, remainder / other.high)

    def __rtruediv__(self, other: Any) -> DoubleDouble:
        return exact(other) / self

    __radd__, __rmul__ = __add__, __mul__


def _normalised(large: Any, small: Any) -> DoubleDouble:
    total = large + small
    return DoubleDouble(total, small - (total - large))


@macro
def exact(value: Any) -> DoubleDouble:
    """A float as a pair."""
    return value if isinstance(value, DoubleDouble) else DoubleDouble(value, 0.0)


@macro
def exact_sum(a: Any, b: Any) -> DoubleDouble:
    total = a + b
    from_b = total - a
    return DoubleDouble(total, (a - (total - from_b)) + (b - from_b))


@macro
def running_sum(a: DoubleDouble, b: Any) -> DoubleDouble:
    """a + b left untidy, for a sum that is only ever added to and then rounded."""
    total = exact_sum(a.high, high(b))
    return DoubleDouble(total.high, total.low + (a.low + b.low if isinstance(b, DoubleDouble) else a.low))


@macro
def exact_product(a: Any, b: Any) -> DoubleDouble:
    product = a * b
    return DoubleDouble(product, fma(a, b, -product))


@macro
def square_root(value: DoubleDouble) -> DoubleDouble:
    root = sqrt(value.high)
    return DoubleDouble(
        root, where(root > 0.0, (fma(-root, root, value.high) + value.low) / (2.0 * root), 0.0)
    )


@macro
def high(value: Any) -> Any:
    """The leading float, for comparisons."""
    return value.high if isinstance(value, DoubleDouble) else value


@macro
def low(value: DoubleDouble) -> Any:
    return value.low


@macro
def pair(high: Any, low: Any) -> DoubleDouble:
    return DoubleDouble(high, low)


@macro
def rounded(pair: DoubleDouble) -> Any:
    return pair.high + pair.low


@macro
def pair_lane(pair: DoubleDouble, index: Any) -> DoubleDouble:
    return DoubleDouble(lane(pair.high, index), lane(pair.low, index))
