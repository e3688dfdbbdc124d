"""The lasso's path by homotopy (Osborne, Presnell and Turlach, 2000), on a tableau that is swept in double-double.

It minimises ½b'Gb − c'b + λ·Σ scale·|b|. The tableau is the upper triangle of a symmetric matrix: row 0 starts as
c, row 1 as 0, and the rest as G. While the signs stay as they are, row 0 less λ times row 1 gives the coefficients
of the swept columns, and c − Gb for the others. So the path is straight until one of those meets its bound.
"""

from typing import Any

from ..compiler.double_double import exact_product, high, rounded
from ..compiler.grids import Grid, matrix, scratch, size_of, span_range, spans
from ..compiler.jit import Floats, Floats2D, Floats3D, helper, kernel
from ..compiler.vectors import sqrt

LEADING = 2  # rows of the tableau before G
# Rows of the table of the columns' facts. The noise is that in a column's norm, and then in its entry of c − Gb.
# A column is dependent while the swept ones explain it, which keeps it within its bound.
SCALE, NOISE, GRADIENT_NOISE, SIGN, DEPENDENT = range(5)
_TIE = 1e-13


@helper
def _sweep(tableau: Grid, p: int, direction: float) -> None:
    """Bring column p into the fit, or with a direction of −1 take it out."""
    size, column = size_of(tableau), scratch(tableau)
    reciprocal = 1.0 / tableau[p, p]
    for j in range(size):
        column[0, j] = tableau[min(p, j), max(p, j)]
    for i in range(size):
        share = column[0, i] * reciprocal
        if high(share) != 0.0:
            for j in span_range(tableau, i, size):
                spans(tableau)[i, j] -= share * spans(column)[0, j]
            tableau[min(p, i), max(p, i)] = share * direction
    for j in range(p + 1, size):
        tableau[p, j] = column[0, j] * reciprocal * direction + 0.0
    tableau[p, p] = -reciprocal


@helper
def _value(tableau: Grid, j: int, level: float) -> Any:
    return tableau[0, LEADING + j] - tableau[1, LEADING + j] * level


@helper
def _slack(tableau: Grid, facts: Floats2D, j: int, sign: float, level: float) -> float:
    """How far a column is within its bound, in the units of the gradient."""
    if facts[SIGN, j]:
        return sign * rounded(_value(tableau, j, level)) / abs(high(tableau[LEADING + j, LEADING + j]))
    return rounded(exact_product(level, facts[SCALE, j]) - _value(tableau, j, level) * sign)


@helper
def _next_event(tableau: Grid, facts: Floats2D, level: float, goal: float, nonnegative: bool) -> Any:
    """The column that first meets its bound on the way down to the goal, or −1; its sign; and the level there.

    Of several at once it takes the first, which rules out cycles (Murty, 1974).
    """
    chosen, chosen_sign, highest = -1, 0.0, -1.0
    for j in range(facts.shape[1]):
        sign, noise = facts[SIGN, j], facts[GRADIENT_NOISE, j]
        margin = 0.5 * noise if sign else -noise
        if not sign:
            sign = 1.0 if nonnegative or high(_value(tableau, j, goal)) > 0.0 else -1.0
        then = _slack(tableau, facts, j, sign, goal)
        if then < margin and not facts[DEPENDENT, j]:
            now, at = _slack(tableau, facts, j, sign, level), level
            if now > _TIE * level * facts[SCALE, j] + noise:
                at = goal + (level - goal) * max(then / (then - now), 0.0)
            if at > highest:
                chosen, chosen_sign, highest = j, sign, at
    return chosen, chosen_sign, highest


@helper
def _is_dependent(tableau: Grid, facts: Floats2D, j: int) -> bool:
    """As the solver decides it: the column's residual is within its own noise and that of the swept columns."""
    noise = facts[NOISE, j]
    for i in range(facts.shape[1]):
        if facts[SIGN, i]:
            noise += abs(high(tableau[LEADING + min(i, j), LEADING + max(i, j)])) * facts[NOISE, i]
    return not sqrt(high(tableau[LEADING + j, LEADING + j])) > noise


@kernel
def follow_path(
    slopes: Floats2D, levels: Floats, memory: Floats3D, facts: Floats2D, nonnegative: bool
) -> bool:
    """Write the slopes at each of the falling levels of λ. False if it finds no end.

    slopes: (levels, k). memory: the tableau, of size k + 2. facts: (5, k), whose SIGN and DEPENDENT are filled in here.
    """
    tableau, count, level = matrix(memory), facts.shape[1], levels[0]
    for j in range(count):
        level = max(level, 2.0 * abs(high(tableau[0, LEADING + j])) / facts[SCALE, j])
    steps_left = 1000 + 100 * count
    for place in range(len(levels)):
        while True:
            j, sign, at = _next_event(tableau, facts, level, levels[place], nonnegative)
            if j < 0:
                break
            if facts[SIGN, j]:
                _sweep(tableau, LEADING + j, -1.0)
                tableau[1, LEADING + j] -= sign * facts[SCALE, j]
                facts[SIGN, j], facts[DEPENDENT], level = 0.0, 0.0, at
                steps_left -= 1
            elif _is_dependent(tableau, facts, j):
                facts[DEPENDENT, j] = 1.0
            else:
                tableau[1, LEADING + j] += sign * facts[SCALE, j]
                _sweep(tableau, LEADING + j, 1.0)
                facts[SIGN, j], level = sign, at
            if not steps_left:
                return False
        level = levels[place]
        for j in range(count):
            slopes[place, j] = rounded(_value(tableau, j, level)) if facts[SIGN, j] else 0.0
    return True
