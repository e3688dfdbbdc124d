"""Small inputs on which a plausible wrong number is easy to give, each with the right one."""

import math
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from inference_data import assert_agrees, close, sample, values
from reference import B_X, B_Y, learned

from streamols import OLS, DecayingOLS, Grouped, RollingOLS, StreamolsError, from_bytes

G = {"g": [*"aaabbb"], "x": [0, 1, 2] * 2}, [1, 3, 2, 5, 4, 9]


def test_a_refit_keeps_the_effects():
    rows = {"g": [*"aaabbb"], "x": [0, 1, 2, 10, 11, 12]}
    groups = learned(Grouped(OLS(terms="x"), "g"), rows, [5, 6, 7.5, 0, 1, 2.5])
    assert groups.within().refit().params == {"x": 1.25}
    with pytest.raises(StreamolsError, match="hold the intercept"):
        groups.within().refit(fit_intercept=True)


def test_a_first_stage_keeps_the_effects():
    rows = {"g": [*"aaaabbbb"], "z": [0, 1, 0, 1, 10, 11, 10, 11], "d": [1, 2, 3, 3, 21, 20, 22, 24]}
    iv = learned(Grouped(OLS(terms="d + z"), "g"), rows, range(8)).within().two_stage("d", "z")
    assert iv.first_stage_f["d"].fvalue == close(5 / 22, 1e-14)


def test_a_refit_without_the_intercept_gains_the_baseline():
    refit = learned(OLS(terms="x + C(g)"), *G).result().refit(fit_intercept=False)
    assert (refit.ssr, refit.names) == (9.75, ["C(g)[a]", "C(g)[b]", "x"])


@pytest.mark.parametrize(
    ("terms", "features", "intercept", "meant"),
    [
        ("C(g):C(h)", None, False, "0 + C(g):C(h)"),
        ("0 + C(g):C(h)", None, True, "C(g):C(h)"),
        ("0 + C(g) + C(h)", ["C(h)"], None, "0 + C(h)"),
        ("a * C(g)", ["C(g)", "a:C(g)"], None, "C(g) + a:C(g)"),
        ("C(g) * C(h) * b", ["C(g):C(h)", "C(g):C(h):b", "b"], None, "C(g):C(h) + C(g):C(h):b + b"),
        ("flag + Q('c') + a", ["flag", "Q('c')"], False, "0 + flag + Q('c')"),
    ],
)
def test_a_refit_of_terms_is_the_model_of_those_terms(terms, features, intercept, meant):
    X, y, w = sample(120)
    data = X.assign(y=y, g=np.resize([*"rqp"], 120), h=np.resize([*"uv"], 120), flag=X.b > -2)
    model = learned(OLS(terms=terms, fourth_moments=True), data, y, w)
    ours = model.result("HC1").refit(features, fit_intercept=intercept)
    theirs = smf.wls(f"y ~ {meant}", data, weights=w).fit(cov_type="HC1", use_t=True)
    assert ours.names == list(theirs.params.index)
    assert values(ours.bse) == close(theirs.bse)
    assert ours.predict_many(data).to_numpy() == close(theirs.fittedvalues)
    assert ours.rsquared == close(theirs.rsquared)


def test_a_combination_that_no_row_has_stays_empty_in_a_refit():
    X, y, _ = sample(60)
    data = X.assign(y=y, g=np.resize([*"ppq"], 60), h=np.resize([*"uvu"], 60))
    result = learned(OLS(terms="C(g) * C(h) + a"), data, y).result()
    refit = result.refit(result.names[1:-1], target="a")
    assert refit.aliased == ["C(g)[T.q]:C(h)[T.v]"]
    assert refit.predict_many(data).to_numpy() == close(data.groupby(["g", "h"]).a.transform("mean"))


def test_clusters_whose_scores_are_all_zero_give_no_error():
    rows, y = {"g": [*"aaabbb"], "d": [0, 0, 0, 1, 1, 1]}, [1, 5, 3, 2, 7, 1]
    result = learned(Grouped(OLS(), "g"), rows, y).pooled("cluster")
    assert result.params["d"] == close(1 / 3)
    undefined = [result.bse["d"], result.pvalues["d"], *result.conf_int()["d"], result.cov_params()["d"]["d"]]
    undefined += [result.f_pvalue, result.t_test("d").pvalue, result.f_test("d").pvalue]
    assert np.isnan([*undefined, result.predict_interval_one({"d": 1}).mean_se]).all()
    assert "No standard error for d: its column is nonzero in one cluster" in " ".join(result.notes)
    assert "No standard error for Intercept: every score" in " ".join(result.notes)


def test_only_the_coefficients_without_scores_lose_their_errors():
    rows, y = {"g": [*"abcd"] * 4, "x": np.repeat([-3, -1, 1, 3], 4)}, np.sin(np.arange(16))
    result = learned(Grouped(OLS(terms="x + C(g)"), "g"), rows, y).pooled("cluster")
    assert [name for name, error in result.bse.items() if error > 0] == ["x"]
    lone = learned(OLS(terms="0 + C(g)", fourth_moments=True), {"g": [*"aaab"]}, [1, 2, 6, 0.7]).result("HC0")
    assert values(lone.bse) == close([14**0.5 / 3, math.nan])


@pytest.mark.parametrize("weighting", ["precision", "frequency"])
def test_singletons_are_left_out_and_counted(weighting):
    rows = {"firm": [0, 0, 1, 1, 2, 2, *range(3, 33)], "x": [0, 1] * 3 + [5] * 30}
    groups = learned(Grouped(OLS(weighting=weighting), "firm"), rows, [0, 1, 0, 2, 0, 6, *range(30)])
    result = groups.within("cluster")
    assert (result.bse["x"], result.df_inference) == (close(math.sqrt(35 / 12)), 2)
    assert (result.nobs, result.absorbed, result.refit().to_dict()["n_singletons"]) == (6, 3, 30)
    assert "Singletons left out, each the only row of its effect: 30." in result.notes
    assert "under 30 clusters" in result.summary()
    groups.learn_one({"firm": 99, "x": 1}, 1, w=2)  # two rows, or one of weight 2
    assert groups.within().n_singletons == 30 + (weighting == "precision")


def test_singletons_take_their_levels_with_them():
    rows = {"firm": [1, 1, 2, 2, 3], "h": [*"bcbca"]}
    groups = learned(Grouped(OLS(terms="C(h)"), "firm"), rows, [0, 1, 5, 8, 3])
    assert groups.within().params == {"C(h)[T.c]": 2}
    assert learned(Grouped(OLS(), "firm"), {"firm": [1, 2], "x": [1, 2]}, [1, 2]).within("cluster").nobs == 0


def test_two_effects_are_not_taken_for_their_pairs():
    rows = {
        "firm": [1, 1, 2, 2, 3, 3] * 2,
        "year": [0, 1] * 6,
        "shift": [0] * 6 + [1] * 6,
        "x": np.arange(12) ** 2,
    }
    groups = learned(Grouped(OLS(), ["firm", "year", "shift"]), rows, np.sin(np.arange(12)))
    data = pd.DataFrame(rows).assign(y=np.sin(np.arange(12)))
    added = groups.within(effects=["firm", "year"])
    assert added.bse["x"] == close(smf.ols("y ~ x + C(firm) + C(year)", data).fit().bse["x"])
    pairs = groups.within(effects="firm^year")
    assert pairs.bse["x"] == close(smf.ols("y ~ x + C(firm):C(year)", data).fit().bse["x"])
    assert groups.pooled("cluster", "firm ^ year").df_inference == 5
    assert groups.within(effects=["firm"]).absorbed == 3


@pytest.mark.parametrize("shift", [0, 1e12])
def test_a_constant_in_the_columns_is_a_constant(shift):
    y = np.array([101, 102, 103, 102, 103, 104]) + shift
    ones = learned(OLS(fit_intercept=False), {"d": [0, 0, 0, 1, 1, 1], "seven": [7] * 6}, y).result()
    for result in (learned(OLS(terms="0 + C(g)"), G[0], y).result(), ones):
        assert [result.rsquared, result.fvalue, result.df_model] == close([3 / 11, 1.5, 1], 1e-14)
        assert "\nR²" in result.summary()
    assert ones.vif["d"] == close(1)
    assert "Uncentred R²" in learned(OLS(fit_intercept=False), B_X + 1.7e9, B_Y).result().summary()


@pytest.mark.parametrize("model", [OLS(), OLS(fit_intercept=False), RollingOLS(9), DecayingOLS(9)], ids=str)
def test_no_data_bear_on_a_row_that_breaks_an_aliasing(model):
    model = learned(model.clone(), {"x": B_X, "z": 2 * B_X}, B_Y)
    result = model.result()
    off, on = (result.predict_interval_one({"x": 1, "z": z}) for z in (100, 2))
    assert off == (on.mean, math.inf, -math.inf, math.inf, -math.inf, math.inf, math.inf)
    table = result.predict_interval_many({"x": [1, 1, 1e9], "z": [100, 2, 2e9]})
    assert np.isinf(table["mean_se"]).tolist() == [True, False, False]
    for row in range(40):  # and so on to the quick route
        model.learn_one({"x": row % 4, "z": row % 4 * 2}, row % 3)
        distribution = model.predict_dist_one({"x": 1.0, "z": 100.0})
        assert (distribution.ppf(0.975), distribution.ppf(0.5)) == (math.inf, distribution.mu)
        assert model.predict_dist_one({"x": 3.0, "z": 6.0}).sigma < 5


def test_rounding_does_not_break_an_aliasing():
    X, y, w = sample()
    X = X.assign(a=X.a + 1e6, stamp=1.7e9).assign(fahrenheit=lambda X: X.a * 1.8 + 32)
    result = learned(OLS(), X, y, w * 1e12).result()
    far = X.assign(a=X.a * 1e3).assign(fahrenheit=lambda X: X.a * 1.8 + 32)
    assert result.aliased == ["stamp", "fahrenheit"]
    assert np.isfinite(result.predict_interval_many(pd.concat([X, far])).mean_se).all()
    for broken in (X.assign(stamp=1.7e9 + 1), X.assign(fahrenheit=X.fahrenheit + 1e-3)):
        assert np.isinf(result.predict_interval_many(broken).mean_se).all()


def test_late_and_stray_rows_are_called_so():
    model = RollingOLS(timedelta(seconds=60), missing="drop")
    times = np.arange(400.0)
    times[100] = 2e9
    for row, time in enumerate([*times, 3.0, 4.0]):
        model.learn_one({"x": None if row == 7 else row}, row % 3, t=time)
    result = model.result()
    counts = {"n_dropped": 4, "n_missing": 1, "n_late": 2, "n_stray": 1}
    assert counts == {name: getattr(result, name) for name in counts}
    assert counts.items() <= result.to_dict().items()
    assert [note.split(":")[0] for note in result.notes] == [
        "Rows dropped for missing values",
        "Rows dropped as too late for the window",
        "Rows set aside for a stray time, far ahead of their neighbours'",
    ]
    assert result.notes[0].endswith("1 (x: 1).")


@pytest.mark.filterwarnings("error")
def test_a_cold_fit_says_so():
    result = learned(OLS(min_periods=9, fourth_moments=True), {"x": B_X}, B_Y).result("HC1")
    assert (result.aliased, len(result.notes)) == ([], 1)
    assert "fewer rows than min_periods = 9" in result.summary()
    assert "aliased" not in result.summary()
    row = result.predict_interval_one({"x": 9})
    assert np.isnan([*result.params.values(), result.rsquared, result.vif["x"], *row[1:]]).all()
    assert row.mean == 3
    assert {finding.holds for finding in result.assumptions().values()} == {None}
    with pytest.raises(StreamolsError, match="min_periods"):
        result.t_test("x")


@pytest.mark.parametrize("design", [{}, {"features": [*"abc"]}, {"terms": "a + b + c"}], ids=str)
def test_a_refit_keeps_the_prior_for_its_own_target(design):
    X, y, _ = sample()
    result = learned(OLS(**design, l2=50.0, prior={"a": 3.0, "c": 1.0}), X, y).result()
    assert "biased towards the prior" in result.summary()
    expected = learned(OLS(["a", "b"], l2=9.0, prior={"a": 3.0}), X, y).result()
    assert result.refit(l2=0).refit(["a", "b"], l2=9.0).params == pytest.approx(expected.params)
    other = result.refit(target="b")
    assert other.params == pytest.approx(learned(OLS(["a", "c"], l2=50.0), X, X.b).result().params)
    assert "biased towards 0" in other.summary()


def test_instruments_that_cannot_tell_two_features_apart_are_weak():
    z1, z2, u, v, e = np.random.default_rng(0).normal(size=(5, 500))
    data = pd.DataFrame({"p": z1 + z2 + u, "q": z1 + z2 + v, "z1": z1, "z2": z2})
    iv = learned(OLS(), data, data.p + u + e).result().two_stage(["p", "q"], ["z1", "z2"])
    assert min(test.fvalue for test in iv.first_stage_f.values()) > 100
    slope = smf.ols("p ~ q", data.assign(q=smf.ols("q ~ z1 + z2", data).fit().fittedvalues)).fit().params["q"]
    conditional = 2 * smf.ols("I(p - slope * q) ~ z1 + z2", data.assign(slope=slope)).fit().fvalue
    assert f"F of p, given the others: {conditional:.4g} on 1 and 497" in iv.notes[1]
    assert "instruments are weak" in iv.notes[1]


def test_fits_of_other_values_under_the_same_name_are_not_nested():
    X, y, _ = sample()
    with pytest.raises(StreamolsError, match="same rows"):
        learned(OLS(), X, y).result().compare_f_test(learned(OLS(["a"]), X**2, y))


def test_a_term_with_one_level_is_not_lost_in_silence():
    result = learned(OLS(terms="x + I(g == 'typo')"), *G).result()
    assert result.notes == ["No coefficient, since every row has the same level: I(g == 'typo')."]
    with pytest.raises(StreamolsError, match="no estimated coefficient"):
        result.f_test("I(g == 'typo')")


def test_fourth_moments_are_saved_whole_after_a_prediction():
    X, y, _ = sample()
    data = X.assign(g=np.resize([*"pq"], 80), y=y)
    model = learned(OLS(terms="I(a * b * c):C(g)", missing="drop", fourth_moments=True), data, y)
    model.predict_one(data.iloc[0].to_dict())
    theirs = smf.ols("y ~ I(a * b * c):C(g)", data).fit(cov_type="HC1", use_t=True)
    assert_agrees(from_bytes(model.to_bytes()).result("HC1"), theirs)
