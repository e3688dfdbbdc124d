"""Scores, intervals, alarms and statistics for many rows at once equal those of one model, read row by row."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from streams import DESIGNS, KINDS, inputs, model_of, stream

from streamols import OLS, DecayingOLS, Grouped, ResidualDrift, RollingOLS, from_bytes

some_models = pytest.mark.parametrize(("kind", "design"), [(k, d) for k in KINDS for d in DESIGNS][::3])


@some_models
def test_a_path_has_each_rows_score_and_each_fits_statistics(kind, design):
    fleet, live, rows = model_of(kind, design, True), model_of(kind, design, True), stream(50, keys=2, gaps=0)
    X, y, _ = inputs(fleet, rows)
    path = fleet.learn_path(X, y, scores=True, statistics=True)
    assert not (path.outlier | path.drift).any()
    for row, x in enumerate(X.to_dict("records")):
        np.testing.assert_allclose(path.score[row], live.score_one(x, y[row]), 1e-9)
        law = live.predict_dist_one(x)
        live.learn_one(x, y[row])
        if row >= 30:
            result = live[x["key"]].result()
            ours = [path.score[row], path.prediction_se[row], path.nobs[row], path.rsquared[row]]
            np.testing.assert_allclose(
                ours, [abs(y[row] - law.mu) / law.sigma, law.sigma, result.nobs, result.rsquared], 1e-9
            )
            theirs = [*result.tvalues.values(), *result.pvalues.values()]
            np.testing.assert_allclose([*path.tvalues[row], *path.pvalues[row]], theirs, 1e-9)
    table, last = (
        fleet.results("pandas", statistics=True).set_index("key"),
        path.to_frame("pandas").groupby(X.key).last(),
    )
    shared = [name for name in last if name.startswith(("tvalues", "pvalues", "rsquared", "nobs"))]
    np.testing.assert_allclose(table.sort_index()[shared], last[shared], 1e-12)


@pytest.mark.parametrize("terms", ["a", "a - 1", "a + C(key) - 1"])
def test_statistics_and_scores_equal_statsmodels(terms):
    rows = stream(60, gaps=0)
    path = OLS(terms=terms).learn_path(rows[["a", "key"]], rows.y, rows.w, scores=True, statistics=True)
    before, after = (
        sm.WLS.from_formula(f"y ~ {terms}", rows[:n], weights=rows.w[:n]).fit() for n in (59, 60)
    )
    assert (path.nobs[-1], path.rsquared[-1]) == pytest.approx((60, after.rsquared), 1e-10)
    np.testing.assert_allclose(sorted(path.pvalues[-1]), sorted(after.pvalues), 1e-8)
    error = before.get_prediction(rows[59:], weights=rows.w[59:].to_numpy()).se_obs
    np.testing.assert_allclose(path.prediction_se[-1], error, 1e-10)


@some_models
def test_a_fleets_intervals_are_those_of_its_models(kind, design):
    fleet, rows = model_of(kind, design, True), stream(120)
    fleet.learn_many(*inputs(fleet, rows))
    X = inputs(fleet, rows)[0][:40]
    table = fleet.predict_interval_many(X, 0.1, w=2.0)
    for key, own in X.groupby("key"):
        expected = fleet[key].result().predict_interval_many(own.drop(columns="key"), 0.1, w=2.0)
        pd.testing.assert_frame_equal(table.loc[own.index], expected, rtol=1e-9)
    new = X.dropna()[:1].assign(key=99)
    law = fleet.predict_dist_one(new.to_dict("records")[0])
    assert law.cdf(fleet.predict_interval_many(new).obs_ci_upper.item()) == pytest.approx(0.975)
    assert len(fleet.predict_interval_many(X[:0])) == 0


def test_a_fleets_intervals_with_categories():
    rows = stream(90, gaps=0).assign(
        g=lambda rows: np.where(rows.b > 0, "c", np.where(rows.key > 0, "a", "b"))
    )
    fleet = Grouped(OLS(terms="a * C(g)"), "key")
    fleet.learn_many(rows, rows.y)
    table = fleet.predict_interval_many(rows)
    for key, own in rows.groupby("key"):
        pd.testing.assert_frame_equal(
            table.loc[own.index], fleet[key].result().predict_interval_many(own), rtol=1e-9
        )
    assert fleet.predict_interval_many(rows[:1].assign(key=0, g="a")).isna().all(axis=None)


@pytest.mark.parametrize("model", [OLS(), RollingOLS(80), DecayingOLS(40)], ids=lambda m: type(m).__name__)
def test_each_keys_alarm_is_a_detector_on_its_residuals_and_is_saved(model):
    (x, noise), row = np.random.default_rng(0).normal(size=(2, 900)), np.arange(900)
    X, y = pd.DataFrame({"key": row % 3, "x": x}), x + noise + 3 * ((row % 3 == 1) & (row > 600))
    residuals = Grouped(model, "key").learn_path(X, y, residuals=True).residuals
    detectors, expected = [ResidualDrift() for _ in range(3)], []
    for key, residual in zip(X.key, residuals, strict=True):
        detectors[key].update(residual)
        expected.append(detectors[key].drift_detected)
    first = expected.index(True)
    assert 600 < first < 615
    fleet = Grouped(model.clone({"drift": ResidualDrift()}), "key")
    flags = fleet.learn_path(X[:500], y[:500], scores=True).drift.tolist()
    for at in range(500, first + 9):
        fleet = from_bytes(fleet.to_bytes()) if at == first else fleet
        fleet.learn_one({"key": at % 3, "x": x[at]}, y[at])
        flags.append(fleet[at % 3].drift_detected)
    flags += fleet.learn_path(X[len(flags) :], y[len(flags) :], scores=True).drift.tolist()
    assert flags == expected
    assert fleet.results()["n_alarms"].to_list() == [sum(expected[key::3]) for key in range(3)]


def test_a_spike_raises_no_alarm_but_a_shift_does():
    x, noise = np.random.default_rng(1).normal(size=(2, 400))
    y = x + noise + 10 * (np.arange(400) >= 300)
    y[[2, 100]] = 1e6
    path = DecayingOLS(100, outliers="drop", drift=ResidualDrift()).learn_path(x, y, scores=True)
    assert 300 < path.drift.argmax() < 310
