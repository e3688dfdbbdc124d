import json
import math
import pickle

import maketables
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from inference_data import SCALARS, assert_agrees, close, sample, values
from reference import B_X, B_Y, digits, exact_gram, exact_inverse, hard_case, learned, rational

from streamols import OLS, DataError, DecayingOLS, Grouped, StreamolsError


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_agrees_with_statsmodels_after_a_merge(intercept, weighted):
    X, y, w = sample()
    w = w if weighted else np.ones(len(y))
    parts = [learned(OLS(fit_intercept=intercept), X[s], y[s], w[s]) for s in (slice(9), slice(9, None))]
    ours, design = sum(parts).result(), sm.add_constant(X) if intercept else X
    theirs = sm.WLS(y, design, w).fit()
    assert_agrees(ours, theirs)
    frame = ours.predict_interval_many(X, alpha=0.1, w=w)
    expected = theirs.get_prediction(design, weights=w).summary_frame(alpha=0.1)
    assert frame[expected.columns].to_numpy() == close(expected)
    whitened = sm.OLS(theirs.model.wendog, theirs.model.wexog).fit()
    assert frame.leverage.to_numpy() == close(whitened.get_influence().hat_matrix_diag)
    assert np.array(ours.predict_interval_one(X.iloc[3].to_dict(), 0.1, w[3])) == close(frame.iloc[3], 1e-14)


def test_frequency_weights_are_repeated_rows():
    X, y, w = sample()
    counts = w.round().astype(int)
    rows = X.index.repeat(counts)
    ours = learned(OLS(weighting="frequency"), X, y, counts).result()
    assert_agrees(ours, sm.OLS(y[rows], sm.add_constant(X.loc[rows])).fit())


def test_anova_agrees_with_statsmodels():
    X, y, _ = sample()
    expected = sm.stats.anova_lm(smf.ols("y ~ a + b + c", X.assign(y=y)).fit())
    table = learned(OLS(), X.assign(twice=2 * X.a), y).result().anova("pandas")
    assert (list(table.index), list(table.columns)) == (list(expected.index), list(expected.columns))
    assert table.to_numpy() == close(expected)


@pytest.mark.parametrize("shift", [0, 1_700_000_000])
def test_prediction_of_the_small_case(shift):
    result = learned(OLS(), B_X + shift, B_Y).result()
    dist = result.predict_dist_one({0: 5 + shift})
    assert (dist.mu, dist.sigma**2, dist.df) == pytest.approx((27 / 5, 63 / 25, 3), rel=1e-14)
    row = result.predict_interval_one({0: 5 + shift})
    assert (row.leverage, row.obs_ci_upper) == pytest.approx((1.1, dist.ppf(0.975)), rel=1e-14)
    assert (result.fvalue, result.rsquared, result.sigma2_ml) == pytest.approx(
        (16 / 3, 0.64, 0.72), rel=1e-14
    )


@pytest.mark.parametrize("case", ["epoch-seconds", "epoch-ns", "near-collinear", "mixed-scales", "Longley"])
def test_leverage_keeps_its_digits(case):
    X, y = hard_case(case)
    design = np.c_[np.ones(len(y)), X]
    inverse = exact_inverse(exact_gram(design))
    truth = [float(row @ inverse @ row) for row in rational(design[:10])]
    assert digits(learned(OLS(), X, y).result().predict_interval_many(X[:10])["leverage"], truth) > 14


def test_a_tiny_rsquared_keeps_its_digits():
    x, y = np.array([-1.0, 1, -1, 1]), np.array([1, 1, -1, -1 + 2.0**-40])
    g = exact_gram(np.c_[np.ones(4), x, y])
    truth = g[1, 2] ** 2 / g[1, 1] / (g[2, 2] - g[0, 2] ** 2 / 4)
    assert learned(OLS(), x, y).result().rsquared == close(float(truth), 1e-14)


def test_an_aliased_column_changes_nothing_else():
    X, y, _ = sample()
    plain, wide = learned(OLS(), X, y).result(), learned(OLS(), X.assign(b2=2 * X.b), y).result()
    assert wide.aliased == ["b2"]
    assert np.isnan([wide.pvalues["b2"], *wide.conf_int()["b2"], *wide.cov_params()["b2"].values()]).all()
    assert [getattr(wide, name) for name in SCALARS] == pytest.approx(
        [getattr(plain, name) for name in SCALARS]
    )
    assert wide.predict_interval_many(X.assign(b2=2 * X.b)).to_numpy() == close(
        plain.predict_interval_many(X)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [0, 1, 2])
@pytest.mark.parametrize("settings", [{}, {"features": [0]}, {"l2": 1.0}])
def test_too_few_rows_give_nan(rows, settings):
    result = learned(OLS(**settings), B_X[:rows], B_Y[:rows]).result()
    undefined = [result.sigma2, result.fvalue, result.llf, result.bic, result.rsquared_adj]
    assert np.isnan([*undefined, *result.pvalues.values(), *result.bse.values()]).all()
    assert math.isnan(result.predict_interval_one({0: 1}).obs_ci_upper)
    assert "too few rows" in result.summary()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["sigma2"] is None


@pytest.mark.filterwarnings("error")
def test_a_perfect_fit():
    result = learned(OLS(), np.array([0.0, 1, 0, 1]), [0, 2, 0, 2]).result()
    assert (result.rsquared, result.pvalues[0], result.f_pvalue, result.conf_int()[0]) == (1, 0, 0, (2, 2))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["fvalue"] is None
    assert "<1e-300" in result.summary()


def test_ridge_gives_a_covariance_but_no_p_value():
    X, y, _ = sample()
    result, design = learned(OLS(l2=20.0), X, y).result(), sm.add_constant(X).to_numpy()
    smoother = np.linalg.solve(design.T @ design + np.diag([0, 20, 20, 20]), design.T)
    assert values(result.bse) == close(np.sqrt(result.sigma2 * (smoother**2).sum(axis=1)))
    assert result.rsquared == close(1 - ((y - design @ smoother @ y) ** 2).sum() / y.var() / 79)
    assert np.isnan([*result.pvalues.values(), *result.conf_int()["a"], result.f_pvalue, result.aic]).all()
    assert "Pr(" not in result.summary()
    assert "biased" in result.summary()
    with pytest.raises(StreamolsError, match="l2"):
        result.anova()


def test_absorbed_effects_count_as_dummies_would():
    X, y, _ = sample()
    group = np.arange(len(y)) % 5
    ours = learned(Grouped(OLS(), "g"), X.assign(g=group), y).within()
    theirs = smf.ols("y ~ C(g) + a + b + c", X.assign(y=y, g=group)).fit()
    for name in ("df_model", "df_resid", "llf", "aic", "bic"):
        assert getattr(ours, name) == close(getattr(theirs, name))
    assert ours.fvalue == close(theirs.f_test("a = b = c = 0").fvalue)
    assert ours.rsquared_adj == close(
        1 - theirs.scale / smf.ols("y ~ C(g)", X.assign(y=y, g=group)).fit().scale
    )
    assert ours.to_dict()["notes"] == ["Fixed effects absorbed: g (5)."]
    assert "Within R²" in ours.summary()
    with pytest.raises(StreamolsError, match="no intervals for its predictions"):
        ours.predict_interval_one({"a": 1})


def test_summary():
    model = OLS(missing="drop", target="sales")
    model.learn_many({"x": [*B_X, None], "z": [7] * 6}, [*B_Y, 1])
    assert model.result().summary().splitlines() == [
        "Least squares fit of sales: 5 observations",
        "",
        "           Estimate  Std. Error  t value  Pr(>|t|)       2.5%    97.5%",
        "Intercept       1.4    0.848528     1.65     0.198    -1.3004   4.1004",
        "x               0.8     0.34641    2.309     0.104  -0.302432  1.90243",
        "z           aliased",
        "",
        "Residual standard error: 1.09545 on 3 degrees of freedom (sigma2: 1.2)",
        "R²: 0.64, adjusted: 0.52",
        "F statistic: 5.333 on 1 and 3 degrees of freedom, p-value: 0.104",
        "Log-likelihood: -6.2734325, AIC: 16.546865, BIC: 15.765741",
        "",
        "Rows dropped for missing values: 1 (x: 1).",
        "Aliased (constant, or explained by the features before it): z.",
    ]


def test_summary_escapes_names_and_shows_a_misspelt_key():
    model, name = OLS(target="<i>"), "<script>$a$\x1b[2J\n"
    model.learn_many({name: B_X}, B_Y)
    model.learn_one({"prise": 1.0}, 2.0)
    summary = model.result().summary()
    assert "\x1b" not in summary
    assert "taken as 0 there: <script>$a$\\x1b[2J\\n, prise" in repr(summary)
    assert not any(raw in summary._repr_html_() for raw in ("<script>", "<i>", "$a$"))
    assert "&lt;script&gt;" in summary._repr_html_()


def test_frames_come_in_the_kind_asked_for():
    X, y, _ = sample()
    result = learned(OLS(missing="drop"), X, y).result()
    assert result.to_frame()["bse"].to_list() == list(result.bse.values())
    assert result.to_frame("pandas").loc["a", "ci_upper"] == result.conf_int()["a"][1]
    assert result.to_frame("pyarrow")["term"].to_pylist() == ["Intercept", "a", "b", "c"]
    query = X[5:8].assign(a=[1.0, None, 2.0])
    expected = result.predict_interval_many(query)
    assert list(expected.index) == [5, 6, 7]
    assert expected.loc[6].isna().all()
    for other in (pl.from_pandas(query), pa.Table.from_pandas(query, preserve_index=False)):
        frame = result.predict_interval_many(other)
        assert type(frame) is type(other)
        assert frame.to_pandas().to_numpy() == close(expected)


def test_bad_arguments_are_named():
    result = learned(OLS(), B_X, B_Y).result()
    with pytest.raises(StreamolsError, match="alpha"):
        result.conf_int(95)
    with pytest.raises(DataError, match="row 1, column 'w'"):
        result.predict_interval_many(B_X[:2], w=[1, -1])
    with pytest.raises(DataError, match="row 1, column 0"):
        result.predict_interval_many(np.array([1, np.inf]))


def test_a_result_is_an_immutable_snapshot_that_pickles():
    model = learned(OLS(), B_X, B_Y)
    result = model.result()
    before = result.to_dict()
    model.learn_one({0: 9.0, 1: 1.0}, 0.0)
    result.params[0] = 0.0
    with pytest.raises(AttributeError):
        result.sigma2 = 1.0
    copy = pickle.loads(pickle.dumps(result))
    assert result.to_dict() == copy.to_dict() == before
    assert copy.predict_interval_one({0: 5}) == result.predict_interval_one({0: 5})
    assert pickle.loads(pickle.dumps(result.summary()))._repr_html_() == result.summary()._repr_html_()


def test_a_summary_hides_terms_and_coefficients():
    X, y, _ = sample()
    result = learned(OLS(terms="a + b + C(g)"), X.assign(g=np.arange(80) % 9), y).result()
    lines = result.summary(hide=["C(g)", "Intercept", "C(g)[T.1]"]).splitlines()
    assert [line.split()[:2] for line in lines[3:5]] == [[n, f"{result.params[n]:.6g}"] for n in "ab"]
    assert lines[5:7] == ["", "Hidden from the table: 9 coefficients"]
    assert "C(g)" not in result.summary(hide="C(g)")._repr_html_()
    assert result.summary(hide=[]) == result.summary()
    with pytest.raises(StreamolsError, match=r"no 'C\(h\)'"):
        result.summary(hide="C(h)")


def test_maketables_as_it_comes_shows_our_intervals():
    result = learned(OLS(target="sales"), {"x": B_X}, B_Y).result()
    table = maketables.ETable([result], coef_fmt="ci95l:.3f ci90u:.3f").make(type="tex")
    assert "sales" in table
    assert f"{result.conf_int()['x'][0]:.3f} {result.conf_int(0.1)['x'][1]:.3f}" in table


def test_maketables_plug_in_sets_results_side_by_side():
    X, y, _ = sample()
    groups = learned(Grouped(OLS(target="sales"), "firm"), X.assign(firm=np.arange(80) % 8, c=X.c + X.a), y)
    results = [groups.pooled(), groups.within("cluster"), groups.pooled().two_stage("a", "c")]
    table = maketables.ETable(
        results, model_stats=["N", "r2", "r2_within", "se_type", "n_clusters", "fstat_1st"]
    )
    cells = {label.strip(): row.tolist() for (_, label), row in table.df.iterrows()}
    for cell, result in zip(cells["b"], results, strict=True):
        assert f"{result.params['b']:.3f}" in cell
        assert f"({result.bse['b']:.3f})" in cell
    assert (cells["Observations"], cells["firm"]) == (["80"] * 3, ["-", "x", "-"])
    assert (cells["S.E. type"][:2], cells["Clusters"]) == (["nonrobust", "by: firm"], ["-", "8", "-"])
    assert cells["Within R²"] == ["-", f"{results[1].rsquared:.3f}", "-"]
    assert float(cells["First-stage F"][2]) == pytest.approx(results[2].first_stage_f["a"].fvalue, abs=1e-3)
    assert "sales" in maketables.ETable(results).make(type="tex")
    assert "Within R" in maketables.ETable(results[1:2]).make(type="gt").as_raw_html()


@pytest.mark.parametrize("half_life", [None, 3])
def test_ridge_predicts_with_its_posterior(half_life):
    X = np.c_[B_X, np.zeros(5), [1, 0, 3, 4, 4]]
    model = learned(DecayingOLS(half_life, l2=1.0) if half_life else OLS(l2=1.0), X, B_Y)
    design, x, penalty = np.c_[np.ones(5), X], np.array([1, 2, 1000, -50]), np.diag([0, 1, 1, 1])
    d = 0.5 ** (np.arange(5)[::-1] / (half_life or np.inf))
    solved = np.linalg.solve(design.T * d @ design + penalty, x)
    variance = model.sigma2 * solved @ (design.T * d**2 @ design + penalty) @ solved
    result, row = model.result(), dict(enumerate(x[1:]))
    for source in model, result:
        assert source.predict_dist_one(row).sigma == close(math.sqrt(variance + model.sigma2))
    assert result.predict_interval_one(row).obs_ci_upper == close(
        model.predict_dist_one(row).ppf(0.975), 1e-9
    )
    assert f"{model.predict_one(row):.3f}" in str(model.predict_dist_one(row))
