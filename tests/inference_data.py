"""Data and comparisons that the tests of inference share."""

import numpy as np
import pandas as pd
import pytest

SCALARS = "nobs df_model df_resid ssr ess rsquared rsquared_adj fvalue f_pvalue llf aic bic".split()  # noqa: SIM905


def close(expected, rel=1e-9):
    return pytest.approx(np.asarray(expected, dtype=float), rel=rel, abs=0, nan_ok=True)


def values(mapping):
    return np.array(list(mapping.values()))


def sample(n=80, seed=0):
    """Three features, a target and weights."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)) + np.array([1, -2, 0]), columns=list("abc"))
    return X, 1 + X.a + 0.3 * X.b + rng.normal(size=n), rng.uniform(0.2, 3, n)


def assert_agrees(ours, theirs, scalars=SCALARS):
    for name in ("params", "bse", "tvalues", "pvalues"):
        assert values(getattr(ours, name)) == close(getattr(theirs, name)), name
    for name in scalars:
        assert getattr(ours, name) == close(getattr(theirs, name)), name
    assert values(ours.conf_int(0.1)) == close(theirs.conf_int(0.1))
    assert pd.DataFrame(ours.cov_params()).to_numpy() == close(theirs.cov_params())
