"""How to fit, as the array of floats that `solve.Method` makes for the kernels."""

from typing import Any

from ..compiler.grids import Grid, tallies
from ..compiler.jit import Floats, inlined
from ..compiler.pairs import high
from ..compiler.vectors import larger
from .update import COUNT, rows_in

Rule = Floats
ONES, L2, FREQUENCY, LEAST_ROWS, HALF_LIFE = range(5)  # ONES is 1.0 with an intercept; no decay is 0.0
INPUT_PRECISION, STATE_PRECISION, SMALLEST_PIVOT, SMALLEST_SQUARES, SMALLEST_TYPICAL = range(5, 10)
_BY_FEATURE = 10  # from here on, two numbers for each feature


@inlined
def prior(rule: Rule, column: int) -> float:
    """The slope that the penalty shrinks toward."""
    return rule[_BY_FEATURE + 2 * column - 2]


@inlined
def hidden_norm(rule: Rule, column: int) -> float:
    """The norm that the column had before effects were taken out of it, or 0."""
    return rule[_BY_FEATURE + 2 * column - 1]


@inlined
def set_hidden_norm(rule: Rule, column: int, norm: float) -> None:
    rule[_BY_FEATURE + 2 * column - 1] = norm


@inlined
def observations(state: Grid, rule: Rule) -> Any:
    return state[0, 0] if rule[FREQUENCY] else tallies(state)[0, COUNT]


@inlined
def lacks_rows(state: Grid, rule: Rule) -> Any:
    """Whether the state has fewer rows than `min_periods`."""
    return larger(rows_in(state), high(state[0, 0]) * rule[FREQUENCY]) < rule[LEAST_ROWS]
