"""Paths, recursive residuals, the CUSUM test, the drift detector and plots."""

import datetime as dt
import math

import numpy as np
import pytest
import statsmodels.api as sm
from reference import B_X, B_Y, as_rows, digits, exact_fit, hard_case, learned
from statsmodels.regression.rolling import RollingOLS as TheirRollingOLS

from streamols import OLS, DataError, DecayingOLS, ResidualDrift, RollingOLS, StreamolsError, cusum_test

MINUTE = dt.timedelta(minutes=1)
KINDS = [
    (OLS, ()),
    (RollingOLS, (1,)),
    (RollingOLS, (37,)),
    (RollingOLS, (MINUTE,)),
    (DecayingOLS, (9,)),
    (DecayingOLS, (MINUTE,)),
]
SETTINGS = [{}, {"fit_intercept": False, "weighting": "frequency"}, {"l2": 0.5, "features": [2, 0]}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("kind", "length"), KINDS)
@pytest.mark.sampled(3)
def test_lanes_agree_with_one_row_at_a_time_across_calls(kind, length, settings):
    rng, n = np.random.default_rng(0), 400
    X, y, w = rng.normal(size=(n, 3)), rng.normal(size=n), rng.integers(0, 9, n) / 2
    X[rng.random(n) < 0.04, 0] = np.nan
    model, by_row = (kind(*length, missing="drop", **settings) for _ in range(2))
    t = np.cumsum(rng.integers(0, 5, n) * (1 + 40 * (rng.random(n) < 0.01))) - 70 * rng.random(n) * (
        rng.random(n) < 0.02
    )
    for rows in np.split(np.arange(n), [0, 1, 3, 150, 170]):
        path = model.learn_path(
            X[rows], y[rows], w[rows], t[rows] if model.timed else None, bse=True, residuals=True
        )
        assert path.params.shape == (len(rows), len(path.names))
        for place, i in enumerate(rows):
            x = as_rows(X)[i]
            foreseen = by_row.predict_one(x) if w[i] else math.nan, by_row.recursive_residual(x, y[i], w[i])
            by_row.learn_one(x, y[i], w[i], **({"t": t[i]} if model.timed else {}))
            result = by_row.result()
            fit = [
                *(result.params.get(n, math.nan) for n in path.names),
                *(result.bse.get(n, math.nan) for n in path.names),
            ]
            ours = [
                *path.params[place],
                *path.bse[place],
                path.sigma2[place],
                path.prediction[place],
                path.residuals[place],
            ]
            np.testing.assert_allclose(
                ours, [*fit, result.sigma2, *foreseen], rtol=1e-10, atol=1e-13, err_msg=f"row {i}"
            )
    assert model.result().n_dropped == by_row.result().n_dropped > 0
    assert model.weights == pytest.approx(by_row.weights, rel=1e-13)


@pytest.mark.parametrize("case", ["epoch-ns", "tight-fit", "near-collinear", "Longley"])
def test_the_expanding_path_is_exact(case):
    X, y = hard_case(case)
    path = OLS().learn_path(X, y, bse=True)
    for n in np.unique(np.geomspace(X.shape[1] + 2, len(y), 12).astype(int)):
        truth = exact_fit(X[:n], y[:n])
        ours = [*path.params[n - 1], *path.bse[n - 1], path.sigma2[n - 1]]
        assert digits(ours, [*truth.params, *truth.bse, truth.sigma2]) >= 14


@pytest.mark.parametrize(("length", "width", "window"), [(30_000, 1, 252), (30_000, 7, 5000), (900, 23, 100)])
@pytest.mark.sampled(3)
def test_the_rolling_path_agrees_with_statsmodels(length, width, window):
    rng = np.random.default_rng(width)
    X = rng.normal(size=(length, width))
    y, model = X.sum(axis=1) + rng.normal(size=length), RollingOLS(window)
    theirs = TheirRollingOLS(y, sm.add_constant(X), window).fit()
    halves = [model.learn_path(X[rows], y[rows], bse=True) for rows in np.array_split(np.arange(length), 2)]
    for name, expected in (("params", theirs.params), ("bse", theirs.bse), ("sigma2", theirs.mse_resid)):
        ours = np.concatenate([getattr(half, name) for half in halves])
        np.testing.assert_allclose(ours[window:], expected[window:], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("model", [OLS(), RollingOLS(3), DecayingOLS(3)], ids=str)
def test_a_failed_path_changes_nothing(model):
    model.learn_many(B_X, B_Y)
    before = model.to_bytes()
    with pytest.raises(DataError, match="row 4"):
        model.learn_path(B_X, [1, 2, 3, 4, math.inf])
    with pytest.raises(DataError, match="underflow"):
        model.learn_path(np.c_[B_X, B_Y * 1e-200], B_Y)
    assert model.to_bytes() == before


def test_a_path_as_a_frame():
    frame = OLS().learn_path({"x": B_X}, B_Y).to_frame("pandas")
    assert frame.iloc[-1].to_dict() == {
        "params.Intercept": 1.4,
        "params.x": 0.8,
        "sigma2": 1.2,
        "prediction": 5.5,
    }


def broken_line(seed=5, jump=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 2))
    return X, X.sum(axis=1) + rng.normal(size=300) + jump * (np.arange(300) > 150)


@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.1])
def test_residuals_and_cusum_agree_with_statsmodels(alpha):
    X, y = broken_line()
    theirs = sm.RecursiveLS(y, sm.add_constant(X)).fit()
    path = OLS().learn_path(X, y, residuals=True)
    test = path.cusum(alpha)
    assert np.isnan(path.residuals[:3]).all()
    np.testing.assert_allclose(path.residuals[3:], theirs.resid_recursive[3:], rtol=1e-8)
    np.testing.assert_allclose(test.cusum, theirs.cusum, rtol=1e-8)
    # statsmodels rounds the bounds' height to three places, and has 0.950 for the 10% level's 0.850.
    height = {0.01: 1.143, 0.05: 0.948, 0.1: 0.850}[alpha]
    assert test.bounds[-1] == pytest.approx(3 * height * 297**0.5, rel=6e-4)
    if alpha < 0.1:
        np.testing.assert_allclose(
            test.bounds, theirs._cusum_significance_bounds(alpha, points=np.arange(4, 301))[1], rtol=6e-4
        )
    assert test.pvalue < alpha
    assert 150 < test.first_crossing < 300


def test_the_cusum_test_has_its_level():
    rejected = [
        OLS().learn_path(*broken_line(seed, 0), residuals=True).cusum().pvalue < 0.05 for seed in range(1500)
    ]
    assert 0.03 < np.mean(rejected) < 0.06
    with pytest.raises(StreamolsError, match="residuals=True"):
        OLS().learn_path(B_X, B_Y).cusum()
    with pytest.raises(StreamolsError, match="at least two"):
        cusum_test([math.nan, 1.0])


def alarms(residuals, detector):
    rows = []
    for row, residual in enumerate(residuals.tolist()):
        detector.update(residual)
        if detector.drift_detected:
            rows.append(row)
    return rows


@pytest.mark.parametrize(("every", "length"), [(500, 200_000), (10_000, 1_000_000)])
@pytest.mark.slow
def test_the_false_alarm_rate(every, length):
    X, noise = np.random.default_rng(6).normal(size=(2, length))
    residuals = OLS().learn_path(X, 1e-3 * (X + noise), residuals=True).residuals
    assert 0.8 < length / len(alarms(residuals, ResidualDrift(every))) / every < 1.7


@pytest.mark.parametrize("change", ["level", "slope", "noise"])
def test_a_break_is_found_soon(change):
    delays = []
    for seed in range(30):
        x, noise = np.random.default_rng(seed).normal(size=(2, 700))
        y = x + noise + (np.arange(700) >= 500) * {"level": 1.5, "slope": 2 * x, "noise": 1.5 * noise}[change]
        rows = alarms(OLS().learn_path(x, y, residuals=True).residuals, ResidualDrift())
        delays.append(next((row - 500 for row in rows if row >= 500), math.inf))
    assert np.median(delays) < 20


def test_plots(tmp_path):
    import matplotlib

    matplotlib.use("agg")
    from streamols import plots

    X, y = broken_line()
    columns = {"$a_{$": X[:, 0]}
    path, result = OLS().learn_path(columns, y, bse=True, residuals=True), learned(OLS(), columns, y).result()
    figures = [
        plots.paths(path),
        plots.cusum(path.cusum()),
        plots.fitted_line(result, columns, y),
        plots.coefficients(result),
    ]
    for figure in figures:
        figure.savefig(tmp_path / "plot.png")  # raises if a name is read as mathematics
    drawn = [figure.axes[-1].lines[0] for figure in figures]
    np.testing.assert_array_equal(drawn[0].get_ydata(), path.params[:, 1])
    np.testing.assert_array_equal(drawn[1].get_ydata(), path.cusum().cusum)
    np.testing.assert_allclose(
        drawn[2].get_ydata(), np.polyval(np.polyfit(X[:, 0], y, 1), drawn[2].get_xdata())
    )
    assert tuple(drawn[3].get_xdata()) == tuple(result.conf_int()["$a_{$"])


@pytest.mark.parametrize("model", [OLS(terms="C(g)"), RollingOLS(4, terms="C(g)")], ids=str)
def test_a_path_of_categories_never_guesses(model):
    levels, y, by_row = [*"bcbaabcbcba"], np.arange(11.0) ** 2, model.clone()
    path = model.clone().learn_path({"g": levels}, y)
    for i, level in enumerate(levels):
        assert path.prediction[i] == pytest.approx(by_row.predict_one({"g": level}), nan_ok=True)
        by_row.learn_one({"g": level}, y[i])
        has_left = math.isnan(by_row.predict_one({"g": min(levels[: i + 1])}))  # the baseline so far
        params = {} if has_left else by_row.result().params
        np.testing.assert_allclose(path.params[i], [params.get(name, math.nan) for name in path.names])
