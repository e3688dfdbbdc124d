"""`OLS(lags=...)` against statsmodels, and against rational arithmetic on hard problems."""

import json
import math
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from inference_data import assert_agrees, close, sample, values
from reference import (
    B_X,
    B_Y,
    digits,
    exact_gram,
    exact_inverse,
    hard_case,
    learned,
    learned_by_row,
    rational,
)
from scipy.signal import lfilter
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.stats.stattools import durbin_watson
from statsmodels.tsa.stattools import acf

from streamols import OLS, Grouped, MergeError, StateError, StreamolsError, fit, from_bytes
from streamols.store import storage


def series(n=300, seed=0):
    X, y, w = sample(n, seed)
    return X, y + lfilter([1], [1, -0.6], np.random.default_rng(seed + 1).normal(size=n)), w


def hac(model, lags):
    return model.fit(cov_type="HAC", cov_kwds={"maxlags": lags}, use_t=True)


def assert_series_agrees(ours, theirs, lags):
    residuals = np.asarray(theirs.wresid)
    assert ours.durbin_watson == close(durbin_watson(residuals), 1e-11)
    np.testing.assert_allclose(ours.acf, acf(residuals, nlags=lags, fft=False), rtol=0, atol=1e-12)
    expected = acorr_ljungbox(residuals, lags).to_numpy()
    assert list(ours.acorr_ljungbox()) == close([*expected[-1], lags])
    assert list(ours.acorr_ljungbox(1)) == close([*expected[0], 1])
    if ours.cov_type == "HAC":
        assert_agrees(ours, theirs)


@given(
    lags=st.sampled_from([1, 2, 3, 6, 7, 8, 20]),
    cuts=st.lists(
        st.tuples(st.integers(0, 60), st.sampled_from(["batch", "rows", "path", "save"])), max_size=6
    ),
    intercept=st.booleans(),
    weighted=st.booleans(),
    fourth=st.booleans(),
)
def test_agrees_with_statsmodels_for_any_batching(lags, cuts, intercept, weighted, fourth):
    X, y, w = (np.asarray(part) for part in series(60))
    w, start = w if weighted else np.ones(60), 0
    model = OLS(lags=lags, fourth_moments=fourth, fit_intercept=intercept)
    for stop, how in [*sorted(cuts), (60, "batch")]:
        if stop > start:
            rows = X[start:stop], y[start:stop], w[start:stop]
            model.learn_path(*rows) if how == "path" else (learned_by_row if how == "rows" else learned)(
                model, *rows
            )
        model, start = from_bytes(model.to_bytes()) if how == "save" else model, stop
        model.result()
    theirs = hac(sm.WLS(y, sm.add_constant(X) if intercept else X, w), lags)
    assert_series_agrees(model.result("HAC" if fourth else "nonrobust"), theirs, lags)


@pytest.mark.parametrize(("n", "lags"), [(150_000, 5), (4000, 300), (1500, 1000)])
def test_long_series_and_long_lags_close_up_over_dropped_rows(n, lags):
    X, y, w = series(n)
    X.loc[3::11, "a"], w[::7], w[n // 2 : n // 2 + n // 8] = np.nan, 0, 0
    kept = X.a.notna() & (w > 0)
    model = learned(OLS(lags=lags, fourth_moments=True, missing="drop"), X, y, w)
    theirs = hac(sm.WLS(y[kept], sm.add_constant(X[kept]), w[kept]), lags)
    ours = pickle.loads(pickle.dumps(model.result("HAC")))
    assert values(ours.bse) == close(theirs.bse)
    np.testing.assert_allclose(ours.acf, acf(theirs.wresid, nlags=lags), rtol=0, atol=1e-12)


def test_a_formula_whose_levels_come_late_and_its_refits():
    X, y, w = series()
    data, terms = X.assign(y=y, g=np.repeat([*"rqp"], 100), w=w), "a + I(b**2) + C(g)"
    model = learned(OLS(terms=terms, lags=4, fourth_moments=True), data[:90], y[:90], w[:90])
    for row in data[90:].to_dict("records"):
        model.predict_one(row)
        model.learn_one(row, row["y"], row["w"])
    result = from_bytes(model.to_bytes()).result("HAC")
    for ours, formula in (
        (result, f"y ~ {terms}"),
        (result.refit(["C(g)"], target="a"), "a ~ C(g)"),
        (result.refit(["a"], fit_intercept=False), "y ~ 0 + a"),
    ):
        assert_series_agrees(ours, hac(smf.wls(formula, data, weights=w), 4), 4)
    assert result.f_test("C(g)").fvalue == close(
        result.compare_f_test(result.refit(["a", "I(b ** 2)"])).fvalue
    )
    assert values(result.refit(cov_type="HC1").bse) == close(
        smf.wls(f"y ~ {terms}", data, weights=w).fit().HC1_se
    )
    with pytest.raises(StreamolsError, match="not valid under autocorrelation"):
        result.chow_test(result)


def test_a_feature_that_comes_late_and_two_stages():
    X, y, _ = series()
    X.loc[:99, "c"] = 0.0
    X["a"] += X.c
    model = learned(learned(OLS(lags=3, fourth_moments=True), X[:100][["a", "b"]], y[:100]), X[100:], y[100:])
    assert_series_agrees(model.result("HAC"), hac(sm.OLS(y, sm.add_constant(X)), 3), 3)
    ours, first = model.result("HAC").two_stage("a", "c"), smf.ols("a ~ b + c", X).fit()
    second = smf.ols("y ~ a + b", X.assign(a=first.fittedvalues, y=y - ours.params["a"] * first.resid))
    assert values(ours.bse) == close(hac(second, 3).bse)
    assert ours.durbin_watson == close(durbin_watson(second.fit().resid))


@pytest.mark.parametrize("fourth", [False, True])
def test_each_group_is_a_series_of_its_own(fourth):
    X, y, w = series()
    data, cov_type = (
        X.assign(key=np.random.default_rng(1).integers(3, size=300)),
        "HAC" if fourth else "nonrobust",
    )
    groups = learned(Grouped(OLS(lags=3, fourth_moments=fourth), "key"), data[:100], y[:100], w[:100])
    for row in range(100, 200):
        groups.learn_one(data.iloc[row].to_dict(), y[row], w[row])
    groups = from_bytes(groups.to_bytes())
    groups.learn_path(data[200:], y[200:], w[200:])
    for key, rows in data.groupby("key").indices.items():
        theirs = hac(sm.WLS(y[rows], sm.add_constant(X.iloc[rows]), w[rows]), 3)
        assert_series_agrees(groups[key].result(cov_type), theirs, 3)
    pooled = "HC1" if fourth else "nonrobust"
    assert_agrees(groups.pooled(pooled), sm.WLS(y, sm.add_constant(X), w).fit(cov_type=pooled, use_t=True))
    assert groups.within("cluster").absorbed == 3
    with pytest.raises(StreamolsError, match="several groups have none"):
        groups.pooled().acorr_ljungbox()
    with pytest.raises(MergeError, match="no common order"):
        groups + groups
    other = learned(groups.clone(), data.assign(key=9), y)
    assert (groups + other)[9].result().acf == other[9].result().acf


def test_files_are_read_in_order(tmp_path):
    X, y, _ = series()
    for part in range(3):
        X.assign(y=y)[100 * part : 100 * (part + 1)].to_csv(tmp_path / f"{part}.csv", index=False)
    model = fit(tmp_path, "y", model=OLS(lags=2))
    assert_series_agrees(model.result(), sm.OLS(y, sm.add_constant(X)).fit(), 2)


@pytest.mark.parametrize("case", ["epoch-seconds", "epoch-ns", "tight-fit", "mixed-scales", "near-collinear"])
@pytest.mark.parametrize("step", [1, 7, 60])
def test_keeps_its_digits(case, step):
    X, y = (part[:60] for part in hard_case(case))
    model, design = OLS(lags=3, fourth_moments=True), np.c_[np.ones(60), X]
    for start in range(0, 60, step):
        learned(model, X[start : start + step], y[start : start + step]).result()
    solver = exact_inverse(exact_gram(design)) @ rational(design).T
    e = rational(y) - rational(design) @ (solver @ rational(y))
    weights = rational(np.maximum(1 - np.abs(np.subtract.outer(range(60), range(60))) / 4, 0))
    truth = [*(math.sqrt(s @ weights @ s) for s in solver * e), float(sum(np.diff(e) ** 2) / (e @ e))]
    result = model.result("HAC")
    assert digits([*result.bse.values(), result.durbin_watson], truth) > 13
    assert result.acf[3] == pytest.approx(float(e[3:] @ e[:-3] / (e @ e)), abs=1e-14)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 2, 5])
def test_too_few_rows_give_nan(rows):
    result = from_bytes(learned(OLS(lags=6, fourth_moments=True), B_X[:rows], B_Y[:rows]).to_bytes()).result(
        "HAC"
    )
    assert np.isnan(result.acf).tolist() == [rows < 5] * 5 + [True] * 2
    assert math.isnan(result.acorr_ljungbox().pvalue)
    assert result.assumptions()["independence"].holds is None
    assert result.durbin_watson == close(319 / 90 if rows == 5 else math.nan)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["acorr_ljungbox"]["df"] == 6
    if rows == 5:
        assert values(result.bse) == close(hac(sm.OLS(B_Y, sm.add_constant(B_X)), 6).bse)


def test_the_report_and_the_summary_speak_of_independence():
    model = learned(OLS(lags=4, fourth_moments=True), *series()[:2])
    finding = model.result().assumptions()["independence"]
    assert (finding.holds, 'cov_type="HAC"' in finding.advice) == (False, True)
    assert "allow for this" in model.result("HAC").assumptions()["independence"].advice
    assert f"Durbin-Watson: {model.result().durbin_watson:.4g}, Ljung-Box" in model.result().summary()
    assert learned(OLS(lags=4), *sample()[:2]).result().assumptions()["independence"].holds
    assert "lags=" in str(learned(OLS(), *sample()[:2]).result().assumptions())


def test_refusals_say_why():
    X, y, _ = series()
    model = learned(OLS(lags=2), X, y)
    for message, refused in {
        "limit of 1,000": lambda: OLS(lags=1001),
        "limit with lags=1000": lambda: OLS(range(200), lags=1000),
        "frequency weight": lambda: OLS(lags=1, weighting="frequency"),
        r"OLS\(lags=": lambda: learned(OLS(), X, y).result().durbin_watson,
        "'HAC' needs the order": lambda: OLS(fourth_moments=True).result("HAC"),
        "'HAC' needs fourth moments": lambda: model.result("HAC"),
        "from 1 to the model's 2": lambda: model.result().acorr_ljungbox(3),
        "no common order": lambda: model + model,
        "l2 > 0": lambda: model.result().refit(l2=1).acf,
    }.items():
        with pytest.raises(StreamolsError, match=message):
            refused()
    content = storage.decode(*storage.unpack(model.to_bytes()))[1]
    content["learned"]["statistics"][0]["lags"]["tail"] = np.zeros((5, 2, 1))
    with pytest.raises(StateError, match="lags do not match"):
        from_bytes(storage.encode(content))


@pytest.mark.parametrize("by", [None, "g"])
def test_a_series_that_has_times_refuses_a_step_back(by):
    model = OLS(["x"], lags=2, time="ts")
    model, rows = Grouped(model, by) if by else model, {"x": B_X, "g": [1] * 5}
    with pytest.raises(StreamolsError, match=r"row 3.*needs the rows in order"):
        model.learn_many(rows | {"ts": [1, 2, 4, 3, 5]}, B_Y)
    model.learn_many(rows | {"ts": [1, 2, 3, 4, 5]}, B_Y)
    model.learn_one({"x": 1, "g": 1, "ts": 6}, 1)
    model.learn_one({"x": 2, "g": 1, "ts": 7}, 1)
    with pytest.raises(StreamolsError, match="needs the rows in order"):
        model.learn_one({"x": 1, "g": 1, "ts": 6}, 1)
    with pytest.raises(StreamolsError, match=r"row 0.*needs the rows in order"):
        from_bytes(model.to_bytes()).learn_many({"x": [1], "g": [1], "ts": [6]}, [1])
    assert model.nobs == 7
