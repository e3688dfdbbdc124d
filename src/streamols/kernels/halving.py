"""Powers of a half, in vectors."""

import math
from typing import Any

from ..compiler.macros import macro
from ..compiler.pairs import Pair, exact_sum
from ..compiler.vectors import fma, larger, power_of_two, splat, where

_TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(13, 0, -1)]
_ROUNDER = 1.5 * 2.0**52


@macro
def fade(halvings: Any) -> Pair:
    """2^−halvings in each lane, or 0 after a thousand.

    A pair, whose error is relative to its distance from 1: a million small steps add up as one large one.
    """
    exponent = larger(-splat(halvings), -1001.0)
    whole = (exponent + _ROUNDER) - _ROUNDER
    fraction, series = exponent - whole, _TAYLOR[0]
    for coefficient in _TAYLOR[1:]:
        series = fma(series, fraction, coefficient)
    near_one, power = exact_sum(series * fraction, 1.0), where(exponent < -1000.0, 0.0, power_of_two(whole))
    return Pair(near_one.high * power, near_one.low * power)
