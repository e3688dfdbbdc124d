"""What a number promises, in seeded simulations: a test at 5% rejects a true null that often, and a 95% interval
covers the truth. With 600 trials a rate has a standard error of 0.009."""

import numpy as np
import pandas as pd
import pytest
from reference import learned

from streamols import OLS, DecayingOLS, RollingOLS, cusum_test, regress

TRIALS, TARGETS = 600, 30


def assert_near_five_percent(trial, trials=TRIALS, least=0.02):
    """`trial` gives, by name, a p-value or whether an interval missed."""
    rng = np.random.default_rng(0)
    outcomes = pd.DataFrame([trial(rng) for _ in range(trials)])
    assert outcomes.notna().all(axis=None)
    rates = {name: (c if c.dtype == bool else c < 0.05).mean() for name, c in outcomes.items()}
    assert all(least <= rate <= 0.085 for rate in rates.values()), rates


def misses(lower, upper, truth):
    assert lower < upper
    return not lower <= truth <= upper


def prediction_misses(model, x, mean, rng):
    row, y = model.result().predict_interval_one(x), mean + rng.normal()
    return {
        "mean": misses(row.mean_ci_lower, row.mean_ci_upper, mean),
        "observation": misses(row.obs_ci_lower, row.obs_ci_upper, y),
        "distribution": not 0.025 < model.predict_dist_one(x).cdf(y) < 0.975,
    }


def test_classical_tests_and_intervals_in_small_samples():
    def trial(rng):
        X, w = rng.normal(size=(24, 3)), rng.uniform(0.2, 3, 24)
        y = 4 + 2 * X[:, 0] + rng.normal(size=24) / np.sqrt(w)
        model, other = (learned(OLS(), X[rows], y[rows], w[rows]) for rows in (slice(12), slice(12, 24)))
        result = model.result()
        return prediction_misses(model, {0: 1, 1: 2, 2: 0}, 6, rng) | {
            "t": result.pvalues[1],
            "F": result.f_test([{1: 1}, {2: 1}]).pvalue,
            "nested": result.compare_f_test(result.refit([0])).pvalue,
            "Chow": result.chow_test(other).pvalue,
            "slope": misses(*result.conf_int()[0], 2),
            "ratio": misses(*result.ratio({0: 1}, "Intercept")[2:], 0.5),
        }

    assert_near_five_percent(trial)


def test_tests_of_the_residuals():
    def trial(rng):
        X = rng.normal(size=(300, 2))
        model = learned(OLS(fourth_moments=True, lags=4), X, X[:, 0] + rng.normal(size=300))
        names = "het_breuschpagan", "het_white", "jarque_bera", "linear_reset", "acorr_ljungbox"
        result = model.result()
        return {name: getattr(result, name)().pvalue for name in names}

    assert_near_five_percent(trial)


def test_cusum():
    def trial(rng):
        X = rng.normal(size=(300, 1))
        return {
            "CUSUM": cusum_test(OLS().learn_path(X, rng.normal(size=300), residuals=True).residuals).pvalue
        }

    assert_near_five_percent(trial)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_instruments(cov_type):
    def trial(rng):
        z1, z2, u, v = rng.normal(size=(4, 300))
        d, e = z1 + z2 + u, v * (1 if cov_type == "nonrobust" else np.abs(z1))
        model = learned(OLS(fourth_moments=cov_type == "HC1"), {"d": d, "z1": z1, "z2": z2}, d + e)
        iv = model.result(cov_type).two_stage("d", ["z1", "z2"])
        return {
            "slope": misses(*iv.conf_int()["d"], 1),
            "Sargan": iv.sargan().pvalue,
            "Wu": iv.wu_hausman().pvalue,
        }

    assert_near_five_percent(trial, 400)


def moving_sums(rng, *shape):
    values = rng.normal(size=shape)
    return values + np.roll(values, 1, axis=-1)


@pytest.mark.parametrize(
    ("errors", "shocks"),
    [
        ({"cov_type": "HC1"}, "unequal"),
        ({"cov_type": "HC2"}, "unequal"),
        ({"cov_type": "HC3"}, "unequal"),
        ({"lags": 8}, "serial"),
        ({"cluster": "firm"}, "firm"),
        ({"cluster": ["firm", "year"]}, "firm year"),
        ({"cov_type": "DK", "lags": 1, "time": "year"}, "year"),
    ],
)
def test_each_sandwich_under_the_errors_that_it_allows_for(errors, shocks):
    rng, (firm, year), pvalues = np.random.default_rng(0), np.divmod(np.arange(2500), 50), []

    def draw(count):
        values = moving_sums(rng, count, 2500) if shocks == "serial" else rng.normal(size=(count, 2500))
        shared = (
            rng.normal(size=(count, 50))[:, k]
            for name, k in (("firm", firm), ("year", year))
            if name in shocks
        )
        return values + sum(shared)

    for _ in range(TRIALS // TARGETS):
        (x,) = draw(1)
        ys = {f"y{n}": y * (x if shocks == "unequal" else 1) for n, y in enumerate(draw(TARGETS))}
        results = regress({"x": x, "firm": firm, "year": year} | ys, " + ".join(ys) + " ~ x", **errors)
        pvalues += [result.pvalues["x"] for result in results.values()]
    assert 0.02 <= np.mean(np.array(pvalues) < 0.05) <= 0.085


@pytest.mark.parametrize("make", [lambda: DecayingOLS(10), lambda: RollingOLS(15)], ids=["decay", "window"])
def test_models_that_forget(make):
    def trial(rng):
        X = rng.normal(size=(80, 2))
        model = learned(make(), X, X[:, 0] + rng.normal(size=80))
        result = model.result()
        slope = {
            "slope": misses(*result.conf_int()[0], 1),
            "F": result.f_test([{0: 1}, {1: 1}], [1, 0]).pvalue,
        }
        return prediction_misses(model, {0: 2, 1: -1}, 2, rng) | slope

    assert_near_five_percent(trial)


@pytest.mark.parametrize(
    "make", [lambda: OLS(l2=4.0), lambda: DecayingOLS(30, l2=4.0)], ids=["plain", "decay"]
)
def test_ridge_covers_slopes_drawn_from_its_prior(make):
    """The second feature barely moves, and then the row to predict for is far along it."""

    def trial(rng):
        X, slopes = rng.normal(size=(60, 2)) * [1, 0.01], rng.normal(size=2) / 2
        model = learned(make(), X, X @ slopes + rng.normal(size=60))
        return prediction_misses(model, {0: 1, 1: 20}, slopes @ [1, 20], rng)

    assert_near_five_percent(trial)
