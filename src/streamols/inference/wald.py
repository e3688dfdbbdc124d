"""t and F tests of linear restrictions, from the result's own covariance."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import StreamolsError
from ..kernels.algebra import Pairs
from ..solve import Method, Solution
from ..states.state import State
from .distributions import FTest, TTest, ratio, t_critical, t_pvalue
from .estimates import Estimates
from .hypotheses import restrictions


class WaldTests(Estimates):
    def _restricted(self, given: Any, values: Any) -> tuple[Pairs, Pairs, np.ndarray]:
        """For Aβ = q: the whitened rows of A, the estimates Aβ, and q."""
        self._refuse_penalty("a test")
        solution = self._solution
        weights, values = restrictions(given, values, self.names)
        weights = np.pad(weights, [(0, 0), (self._first, 0)])
        for place in np.flatnonzero(weights.any(axis=0) & ~solution.kept):
            raise StreamolsError(f"{solution.labels[place]!r} is aliased, so it has no coefficient to test")
        rows = Pairs.of(weights)
        return rows @ solution.exact_root.T, rows @ -solution.residuals[-1:, :-1].T, values

    def t_test(self, restriction: Any, value: float = 0.0, alpha: float = 0.05) -> TTest:
        """Test one restriction: an equation such as "a - b = 1", or weights and their sum's value."""
        whitened, effect, values = self._restricted(restriction, value)
        if len(values) != 1:
            raise StreamolsError(f"t_test takes one restriction, not {len(values)}; f_test takes several")
        sd, df = float(self._uncertainty.standard_errors(whitened.rounded().T)[0]), self._df_tests
        t = float(ratio((effect - Pairs.of([values])).rounded().item(), sd))
        estimate, margin = effect.rounded().item(), t_critical(alpha, df) * sd
        return TTest(estimate, sd, t, float(t_pvalue(t, df)), df, estimate - margin, estimate + margin)

    def f_test(self, restrictions: Any, values: Any = 0.0) -> FTest:
        """Test several at once: "a = b = 0", a list of what `t_test` takes, or a matrix and its values."""
        whitened, effects, values = self._restricted(restrictions, values)
        # Orthonormal restrictions first: those on an intercept and on a timestamp are all but parallel.
        padded = Pairs.stacked(whitened, Pairs.of(np.zeros((1, whitened.shape[1]))))
        overlap = Solution(State.of_comoments(padded @ padded.T), Method(intercept=False))
        if overlap.rank < len(values):
            raise StreamolsError("the restrictions repeat or contradict one another")
        root = overlap.exact_root[1:, 1:]
        gaps = (root @ (effects - Pairs.of(values[:, None]))).rounded()[:, 0]
        return FTest.wald(
            gaps, self._uncertainty.covariance((root @ whitened).rounded().T), self.df_inference
        )
