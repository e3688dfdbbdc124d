"""The algebra of states, and agreement with batch fits."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from reference import exact_fit, fit_digits, learned, learned_by_row

from streamols import OLS, Moments


@st.composite
def problems(draw, tame=False):
    """Rows on a grid, so that shifts and scales are exact; with offsets, scales, duplicates and empties."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    width = draw(st.integers(1, 9))
    length = draw(st.integers(width + 3, 60) if tame else st.sampled_from([0, 1, 2, 5, 9, 40, 600]))
    table = rng.integers(-(2**12), 2**12, (length, width + 1)) / 2**10
    table[:, -1] += table[:, :-1] @ rng.integers(-3, 4, width)
    w = rng.integers(1, 9, length) / 3 if draw(st.booleans()) else None
    if not tame:
        if length and draw(st.booleans()):
            table = table[rng.integers(length, size=length)]
        if draw(st.booleans()):
            table[:, 0] = draw(st.sampled_from([0.0, 0.1, 2.0])) * table[:, -2]
        table += rng.choice([0, 0, 3, 2**30], width + 1)
        table *= 2.0 ** rng.choice([0, 0, -40, 40], width + 1)
    return table[:, :-1], table[:, -1], w


def part(problem, rows):
    return tuple(None if array is None else array[rows] for array in problem)


def assert_same_fit(a, b, problem):
    """To 13 digits, or where the truth is near 0, to that share of the data's own scale."""
    X, y, _ = problem
    a, b = a.result(), b.result()
    assert (a.nobs, a.df_resid, a.aliased) == (b.nobs, b.df_resid, b.aliased)
    if not len(y):
        return
    spread = np.ptp(y)
    scales = [np.abs(y).max(), *(spread / np.where(np.ptp(X, axis=0) > 0, np.ptp(X, axis=0), 1))]
    for ours, theirs, scale in zip(a.params.values(), b.params.values(), scales, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-13, abs=1e-13 * scale, nan_ok=True)
    assert a.sigma2 == pytest.approx(b.sigma2, rel=1e-13, abs=1e-22 * spread**2, nan_ok=True)


@given(problems())
def test_the_empty_model_is_the_identity(problem):
    model = learned(OLS(), *problem)
    assert (
        (OLS() + model).to_bytes()
        == (model + OLS()).to_bytes()
        == sum([model]).to_bytes()
        == model.to_bytes()
    )


@given(problems(), st.randoms(use_true_random=False))
def test_order_does_not_matter(problem, random):
    order = np.random.default_rng(random.getrandbits(32)).permutation(len(problem[1]))
    assert_same_fit(learned(OLS(), *problem), learned(OLS(), *part(problem, order)), problem)


@given(problems(), st.lists(st.floats(0, 1), min_size=2, max_size=2))
def test_split_and_merge(problem, cuts):
    rows = np.split(np.arange(len(problem[1])), sorted(int(cut * len(problem[1])) for cut in cuts))
    a, b, c = (learned(OLS(), *part(problem, shard)) for shard in rows)
    for merged in ((a + b) + c, a + (b + c), sum([c, a, b])):
        assert_same_fit(merged, learned(OLS(), *problem), problem)


@given(problems())
def test_rows_equal_a_batch(problem):
    assert_same_fit(learned_by_row(OLS(), *problem), learned(OLS(), *problem), problem)


@given(problems(tame=True), st.integers(-(2**38), 2**38), st.integers(-100, 100))
def test_shift_and_scale(problem, shift, power):
    X, y, w = problem
    plain, moved = (
        learned(OLS(), X, y, w).result(),
        learned(OLS(), (X + shift) * 2.0**power, y + shift, w).result(),
    )
    for j in range(X.shape[1]):
        assert moved.params[j] * 2.0**power == pytest.approx(plain.params[j], rel=1e-14)
        assert moved.bse[j] * 2.0**power == pytest.approx(plain.bse[j], rel=1e-14)
    assert moved.sigma2 == pytest.approx(plain.sigma2, rel=1e-14)


@given(problems(tame=True), st.booleans())
def test_equals_batch_fits(problem, intercept):
    X, y, w = problem
    ours = learned(OLS(fit_intercept=intercept), X, y, w).result()
    design, w = sm.add_constant(X) if intercept else X, np.ones(len(y)) if w is None else w
    theirs = sm.WLS(y, design, weights=w).fit()
    by_numpy = np.linalg.lstsq(design * np.sqrt(w)[:, None], y * np.sqrt(w))[0]
    np.testing.assert_allclose(list(ours.params.values()), by_numpy, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(list(ours.bse.values()), theirs.bse, rtol=1e-9)
    assert (ours.sigma2, ours.ssr, ours.rsquared) == pytest.approx(
        (theirs.scale, theirs.ssr, theirs.rsquared), rel=1e-9
    )
    assert fit_digits(ours, exact_fit(X, y, w, intercept)) >= 14


@given(problems(tame=True))
def test_frequency_weights_repeat_rows(problem):
    X, y, _ = problem
    counts = np.arange(len(y)) % 3 + (np.arange(len(y)) > 0)
    repeated = exact_fit(np.repeat(X, counts, axis=0), np.repeat(y, counts))
    assert fit_digits(learned(OLS(weighting="frequency"), X, y, counts).result(), repeated) >= 14


@given(problems(tame=True))
def test_moments_equal_numpy(problem):
    X, _, w = problem
    counts = np.ones(len(X), int) if w is None else np.rint(3 * w).astype(int)
    left, right = Moments(weighting="frequency"), Moments(weighting="frequency")
    left.update_many(X[:2] + 2**30, counts[:2])
    for row, count in zip(X[2:] + 2**30, counts[2:], strict=True):
        right.update(dict(enumerate(row)), count)
    total, repeated = left + right, np.repeat(X, counts, axis=0)
    assert total.nobs == counts.sum()
    np.testing.assert_allclose(list(total.mean.values()), repeated.mean(axis=0) + 2**30, rtol=1e-15)
    for ours, theirs in ((total.cov(), np.cov(repeated.T)), (total.corr(), np.corrcoef(repeated.T))):
        np.testing.assert_allclose(
            [list(row.values()) for row in ours.values()], np.atleast_2d(theirs), atol=1e-13
        )


def test_moments_that_are_undefined():
    moments = Moments(features=["a", "b"])
    assert np.isnan(moments.mean["a"])
    moments.update({"a": 1, "b": 0.1})
    assert np.isnan(moments.cov()["a"]["a"])
    assert moments.cov(ddof=0)["a"]["a"] == 0
    moments.update({"a": 2, "b": 0.1})
    assert moments.corr()["a"]["a"] == 1
    assert np.isnan(moments.corr()["a"]["b"])


@pytest.mark.parametrize("fixed", [True, False], ids=["fixed regressors", "random regressors"])
def test_sigma2_is_unbiased_and_the_ml_variance_is_not(fixed):
    rng, n, k, variance, trials = np.random.default_rng(4), 8, 3, 2.5, 6000
    X, estimates = rng.normal(size=(n, k)), []
    for _ in range(trials):
        X = X if fixed else rng.exponential(size=(n, k))
        result = learned(OLS(), X, 1 + X.sum(axis=1) + rng.normal(0, variance**0.5, n)).result()
        estimates.append((result.sigma2, result.sigma2_ml))
    unbiased, maximum_likelihood = np.mean(estimates, axis=0) / variance
    three_errors = 3 * (2 / (n - k - 1) / trials) ** 0.5
    assert unbiased == pytest.approx(1, rel=three_errors)
    assert maximum_likelihood == pytest.approx((n - k - 1) / n, rel=three_errors)
