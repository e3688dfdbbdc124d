"""Wide states, which are factored and inverted in panels."""

import numpy as np
import pytest
from reference import digits, exact_fit, fit_digits, learned

import streamols
from streamols import OLS, DataError, DecayingOLS


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(streamols.threads, "_WORTH_A_THREAD", 100)
    monkeypatch.setattr(streamols.threads, "_limit", 3)


def panels_from(monkeypatch, size):
    for module in (streamols.core.solve, streamols.store.objects):
        monkeypatch.setattr(module, "WIDE", size)


def hard(rows, width, seed=0):
    """Columns of very different scales and offsets, with timestamps and two that are nearly one."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(rows, width))
    Z[:, -2] = Z[:, 1] + 1e-6 * Z[:, -2]
    X = (Z + 1e4 * rng.integers(2, size=width)) * 10.0 ** rng.integers(-8, 8, width)
    X[:, width // 2] = 1.7e18 + 1e9 * np.arange(rows)
    return X, Z[:, :5].sum(axis=1) + np.arange(rows) + 1e-3 * rng.normal(size=rows)


def test_panels_are_exact(monkeypatch):
    panels_from(monkeypatch, 0)
    X, y = hard(40, 25)
    X = np.round(X / X.std(axis=0) * 2.0**28)  # whole numbers keep the reference quick
    assert fit_digits(learned(OLS(), X, y).result(), exact_fit(X, y)) >= 14


@pytest.mark.parametrize(
    "template", [OLS(), OLS(l2=1e-3), OLS(fit_intercept=False), DecayingOLS(5000)], ids=str
)
@pytest.mark.parametrize("width", [22, 23, 46, 47, 71, 230, 600])
def test_panels_agree_with_one_elimination(template, width, monkeypatch):
    (X, y), outcomes = hard(2 * width, width), []
    if not template.fit_intercept:
        X -= X.mean(axis=0)  # or else the offsets would cost both their digits
    for size in (0, 10**6):
        panels_from(monkeypatch, size)
        model = learned(template.clone(), X, y)
        result, figures = model.result(), [model.predict_one(dict(enumerate(X[0] * 1.001)))]
        model.learn_one(dict(enumerate(X[1])), y[2])
        figures += [model.predict_one(dict(enumerate(X[1]))), result.sigma2]
        outcomes.append([*figures, *result.params.values(), *result.bse.values()])
    assert digits(*outcomes) >= 14


@pytest.mark.parametrize("rows", [150, 700])
def test_the_rank_is_that_of_one_elimination(rows, monkeypatch):
    """A duration beside its start and end is noise only by what those earlier columns bring to it."""
    X, y = hard(rows, 300)
    start = 1.7e9 + np.random.default_rng(0).random(rows) * 1e6
    X[:, 3], X[:, 60], X[:, 130] = start, start + X[:, 0] / X[:, 0].std(), X[:, 0] / X[:, 0].std() / 3
    X[:, 0], X[:, 23], X[:, 24], X[:, 99] = np.cos(np.arange(rows)), 0.0, 7.0, X[:, 70] * 1.8 + 32
    outcomes = []
    for size in (0, 10**6):
        panels_from(monkeypatch, size)
        outcomes.append(learned(OLS(), X, y).result())
    panels, whole = outcomes
    assert panels.aliased == whole.aliased
    assert panels.aliased[:4] == [23, 24, 99, 130]
    assert len(panels.aliased) == max(4, 301 - rows)
    if rows > 300:
        assert panels.bse == pytest.approx(whole.bse, rel=1e-14, nan_ok=True)


def test_a_wide_state_that_is_cold_or_swamped():
    X, y = np.random.default_rng(0).normal(size=(500, 200)), np.arange(500.0)
    assert learned(OLS(min_periods=501), X, y).predict_one({0: 1.0}) == y.mean()
    X[7, [30, 150]] = 1e20
    with pytest.raises(DataError, match="extreme values in 30 and 150"):
        learned(OLS(), X, y).predict_one({0: 1.0})
