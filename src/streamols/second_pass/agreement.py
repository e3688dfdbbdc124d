"""The check that a second pass read the rows that were learned."""

import numpy as np

from ..errors import StreamolsError
from ..kernels.algebra import Pairs
from ..solve import Solution
from .scoring import Scoring

_AGREEMENT = 1e-8  # of a sum of products, as a share of its columns' norms
_ADVICE = "Give the same data, with the same weights, where and reading options"


def check_agreement(solution: Solution, columns: Pairs, sums: np.ndarray, scoring: Scoring) -> None:
    """The rows must have the state's count and weight, and each column its sum of squares and its product with the
    residual. So a single value that is off by a thousandth of its spread shows among a billion rows."""
    state, (count, weight) = solution.state, scoring.totals
    if count != state.count and not solution.method.frequency:
        if scoring.ways.met.has_keyless and count < state.count:
            names = " or ".join(repr(name) for way in scoring.ways.names for name in way)
            raise StreamolsError(
                f"rows that were learned have no value for {names}; streamols.regress leaves them out"
            )
        raise StreamolsError(
            f"the data has {count:,.0f} rows to fit, but {state.count:,.0f} were learned. {_ADVICE}"
        )
    combined = state.plain.combined(tuple(range(len(solution.labels))), columns)
    gram = combined.comoments + state.weight * np.outer(combined.means, combined.means)
    norms = np.sqrt(np.abs(gram.diagonal()))
    # What rounding leaves of a perfect fit's residual, and of the solve for the effects.
    noise = (1e-9 if solution.method.absorbed else 1e-14) * np.sqrt(abs(solution.tss)) + 1e-14 * np.sqrt(
        state.squares(False)[-1]
    )
    reach = norms + np.append(np.zeros(len(norms) - 1), noise / _AGREEMENT)
    gaps = np.abs(sums - [gram.diagonal(), gram[-1]])
    allowed = _AGREEMENT * np.array(
        [reach * (norms + _AGREEMENT * reach), (norms + _AGREEMENT * reach) * reach[-1]]
    )
    if not (gaps <= allowed).all() or not abs(weight - state.weight) <= _AGREEMENT * state.weight:
        raise StreamolsError(f"the data's values are not those that were learned. {_ADVICE}")
