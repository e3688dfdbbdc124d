"""A few wide groups, whose rows are dealt to blocks."""

import numpy as np
import pytest
from reference import exact_fit, fit_digits, learned

from streamols import OLS, DataError, Grouped


def table(X, keys):
    return {"key": keys, **dict(enumerate(X.T))}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("order", ["shuffled", "sorted", "skewed"])
def test_each_group_is_exact(order, weighted):
    rng = np.random.default_rng(0)
    X, keys = (
        rng.normal(size=(2600, 14)),
        rng.choice(3, 2600, p=[0.9, 0.08, 0.02] if order == "skewed" else None),
    )
    keys, y, w = (
        np.sort(keys) if order == "sorted" else keys,
        X.sum(axis=1) + rng.normal(size=2600),
        rng.integers(4, size=2600),
    )
    X[:, 0] += 1.7e9
    X[5::17, 3], keys[-1], y[-1] = np.nan, 7, np.nan
    groups = learned(Grouped(OLS(missing="drop"), "key"), table(X, keys), y, w if weighted else None)
    whole = ~np.isnan(X[:, 3] + y)
    assert (groups.n_dropped, groups[7].nobs) == ((~whole).sum(), 0)
    for key in range(3):
        rows = whole & (keys == key)
        assert (
            fit_digits(groups[key].result(), exact_fit(X[rows], y[rows], w[rows] if weighted else None)) > 14
        )


def test_a_large_batch_with_other_columns_than_before_and_an_error_in_one():
    rng = np.random.default_rng(1)
    X, y, keys = rng.normal(size=(200_000, 20)), rng.normal(size=200_000), rng.integers(10, size=200_000)
    groups = learned(Grouped(OLS(), "key"), {"key": [3], 19: [1.0], "other": [1.0]}, [5.0])
    groups.learn_many(table(X, keys), y)
    for key in (0, 3):
        expected = np.linalg.lstsq(np.c_[np.ones(200_000), X][keys == key], y[keys == key])[0]
        assert [groups[key].weights[j] for j in range(20)] == pytest.approx(expected[1:], rel=1e-9)
    before, X[150_000, 4] = groups.to_bytes(), np.inf
    with pytest.raises(DataError, match="row 150000, column 4"):
        groups.learn_many(table(X, keys), y)
    assert groups.to_bytes() == before
