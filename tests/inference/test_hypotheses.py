import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from inference_data import assert_agrees, close, sample, values
from reference import digits, exact_fit, exact_gram, exact_inverse, hard_case, learned, rational
from statsmodels.sandbox.regression.gmm import IV2SLS
from statsmodels.stats.outliers_influence import variance_inflation_factor

from streamols import OLS, RollingOLS, StreamolsError

X, Y, W = sample()
CITY = np.array(list("pqr"))[np.arange(len(Y)) * 3 // len(Y)]


def fits(cov_type="nonrobust"):
    ours = learned(OLS(fourth_moments=True), X, Y, W).result(cov_type)
    return ours, smf.wls("y ~ a + b + c", X.assign(y=Y), weights=W).fit(cov_type=cov_type, use_t=True)


def as_tuple(test):
    return [test.fvalue, test.pvalue, test.df_num, test.df_denom]


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_restrictions_agree_with_statsmodels(cov_type):
    ours, theirs = fits(cov_type)
    for text in ("a = b = 0", "a - 2*b = 1, Intercept = 0.5", "(a + b)/2 = c", "c", "-a = 1e-1"):
        assert as_tuple(ours.f_test(text)) == close(as_tuple(theirs.f_test(text)))
    expected = theirs.t_test("a - b = 1")
    figures = [expected.effect, expected.sd, expected.tvalue, expected.pvalue, 76, expected.conf_int(0.1)]
    for given in [("a - b = 1",), ({"a": 1, "b": -1}, 1), ([0, 1, -1, 0], 1)]:
        assert list(ours.t_test(*given, alpha=0.1)) == close(np.concatenate(figures, axis=None))
    for given in (np.eye(4)[1:3], ["a", "b"], [{"a": 1}, {"b": 1}]):
        assert as_tuple(ours.f_test(given, [1, 0])) == close(as_tuple(theirs.f_test("a = 1, b = 0")))


def test_restrictions_take_any_names():
    plain = learned(OLS(list("abc")), X, Y).result().f_test("a - b = 1, c = 2")
    names = ["C(x, y)[T.a=b]", "unit price", "unit"]
    result = learned(OLS(names), X.set_axis(names, axis=1), Y).result()
    assert result.f_test("C(x, y)[T.a=b] - unit price = 1, unit = 2") == plain


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a = d", "no 'd'"),
        ({"d": 1}, "no 'd'"),
        ("a * b = 0", "not a list of linear equations"),
        ("a = {1}", "not a list of linear equations"),
        ("", "not a list of linear equations"),
        ("print(a)", r"no 'print\(a\)'"),
        ("a = 0, a = 1", "repeat or contradict"),
        ("0 = 1", "names no coefficient"),
        ("twice = 0", "aliased"),
        ([1, 2], "needs 6 weights"),
        ("a = 2020", "a number or a name"),
        ({"a": np.nan}, "finite"),
    ],
)
def test_bad_restrictions(given, message):
    with pytest.raises(StreamolsError, match=message):
        learned(OLS(), X.assign(twice=2 * X.a, **{"2020": W}), Y).result().f_test(given)


@pytest.mark.parametrize("case", ["epoch-seconds", "epoch-ns", "near-collinear", "tight-fit"])
def test_restrictions_keep_their_digits(case):
    X, y = hard_case(case)
    result, truth = learned(OLS(), X, y).result(), exact_fit(X, y)
    gram = exact_gram(np.c_[np.ones(len(y)), X])
    guess = np.array(truth.params) + np.array(truth.bse)
    gap = truth.exact_params - rational(guess)
    expected = float(gap @ gram @ gap) / len(gap) / truth.sigma2
    assert digits([result.f_test(np.eye(len(gap)), guess).fvalue], [expected]) > 13
    row = rational([1, *X[7]])
    test = result.t_test([1, *X[7]])
    variance = float(row @ exact_inverse(gram) @ row) * truth.sigma2
    assert digits([test.effect, test.sd**2], [float(row @ truth.exact_params), variance]) > 14


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_refits_agree_with_fits_from_scratch(cov_type):
    ours, data = fits(cov_type)[0], X.assign(y=Y)
    for formula, refit in {
        "y ~ c + a": ours.refit(["c", "a"]),
        "b ~ a + c": ours.refit(target="b"),
        "b ~ y + c": ours.refit(["y", "c"], target="b"),
        "y ~ b - 1": ours.refit("b", fit_intercept=False),
        "y ~ c": ours.refit(["y", "c"], target="b").refit(["c"], target="y"),
    }.items():
        theirs = smf.wls(formula, data, weights=W).fit(cov_type=cov_type, use_t=True)
        assert_agrees(refit, theirs)
        assert refit.predict_many(data).to_numpy() == close(theirs.fittedvalues)
        assert refit.target == formula[0]


def test_refit_with_another_penalty():
    ridge, plain = (learned(OLS(l2=l2), X, Y).result() for l2 in (5.0, 0.0))
    assert plain.refit(l2=5).to_dict() == ridge.to_dict()
    assert ridge.refit(l2=0).to_dict() == plain.to_dict()
    for refused in (
        lambda: ridge.f_test("a"),
        lambda: plain.compare_f_test(ridge),
        lambda: plain.refit(l2=-1),
    ):
        with pytest.raises(StreamolsError, match="l2"):
            refused()


def test_a_window_has_refits_and_tests_too():
    window, theirs = learned(RollingOLS(30), X, Y).result(), smf.ols("b ~ a", X[-30:]).fit()
    assert_agrees(window.refit(["a"], target="b"), theirs)
    before, same = learned(OLS(), X[:50], Y[:50]), learned(OLS(), X[50:], Y[50:]).result()
    assert list(window.chow_test(before)) == close(same.chow_test(before))


def test_a_refit_of_declared_features_needs_only_its_own():
    refit = learned(OLS(list("abc")), X, Y).result().refit(["a"], target="b")
    assert refit.predict_one({"a": 2.0}) == learned(OLS(), X[["a"]], X.b).predict_one({"a": 2.0})
    for features, target in [(["a", "b"], "b"), (["y"], None), (["a", "a"], None), (["d"], None)]:
        with pytest.raises(StreamolsError, match=r"both|twice|no 'd'"):
            learned(OLS(), X, Y).result().refit(features, target=target)


def test_refits_and_anova_of_a_formula():
    data = X.assign(city=CITY, y=Y)
    result = learned(OLS(terms="a + b + C(city)"), data, Y).result()
    expected = sm.stats.anova_lm(smf.ols("y ~ C(city) + a + b", data).fit())
    assert result.anova("pandas").loc[expected.index].to_numpy() == close(expected)
    dummies = ["C(city)[T.q]", "C(city)[T.r]"]
    assert result.refit([*dummies, "b"], target="a").predict_many(data).to_numpy() == close(
        smf.ols("a ~ C(city) + b", data).fit().fittedvalues
    )
    assert result.f_test(dummies).fvalue == close(result.compare_f_test(result.refit(["a", "b"])).fvalue)
    backwards = result.refit(["y"], target="a")
    assert "Least squares fit of a" in backwards.summary()
    with pytest.raises(StreamolsError, match="cannot predict"):
        backwards.predict_many(data)


def test_nested_models():
    (ours, theirs), small = fits(), learned(OLS(["a"]), X, Y, W)
    expected = theirs.compare_f_test(smf.wls("y ~ a", X.assign(y=Y), weights=W).fit())
    assert list(ours.compare_f_test(small)[:3]) == close(expected)
    robust, theirs = fits("HC1")
    assert robust.compare_f_test(robust.refit(["a"])).fvalue == close(theirs.f_test("b = c = 0").fvalue)
    with pytest.raises(StreamolsError, match="not nested"):
        small.result().compare_f_test(ours)
    with pytest.raises(StreamolsError, match="same rows"):
        ours.compare_f_test(learned(OLS(["a"]), X, Y + 1, W))


@pytest.mark.parametrize("split", [40, 78])
@pytest.mark.parametrize("terms", ["a + b + c", "a + C(city)"])
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_chow_is_the_f_test_of_interactions_with_the_period(split, terms):
    data = X.assign(y=Y, city=CITY, late=1.0 * (X.index >= split))
    expected = (
        smf.ols(f"y ~ ({terms}) * late", data).fit().compare_f_test(smf.ols(f"y ~ {terms}", data).fit())
    )
    early, late = (learned(OLS(terms=terms), data[s], Y[s]) for s in (slice(split), slice(split, None)))
    assert list(early.result().chow_test(late)[:3]) == close(expected)
    assert late.result().chow_test(early.result()) == pytest.approx(early.result().chow_test(late))


def test_chow_with_timestamps_and_with_different_models():
    t, halves = np.arange(80.0), (slice(40), slice(40, None))
    near, far = ([learned(OLS(), t[s] + shift, Y[s]).result() for s in halves] for shift in (0, 1.7e9))
    assert far[0].chow_test(far[1]) == pytest.approx(near[0].chow_test(near[1]), rel=1e-13)
    with pytest.raises(StreamolsError, match="one model"):
        learned(OLS(["a"]), X, Y).result().chow_test(learned(OLS(["b"]), X, Y))


def instrumented(n=300):
    rng = np.random.default_rng(3)
    data, _, w = sample(n, seed=4)
    error, z = rng.normal(size=n), rng.integers(-50, 50, n).astype(float)
    data = data.assign(p=data.b + error + rng.normal(size=n), q=z / 30 - data.c + error, z=z)
    return data, 1 + data.a + 2 * data.p - data.q + error * (1 + data.a.abs()), w


@pytest.mark.parametrize("intercept", [True, False])
def test_two_stage_agrees_with_statsmodels(intercept):
    data, y, _ = instrumented()
    design = sm.add_constant if intercept else lambda frame: frame
    source = learned(OLS(fit_intercept=intercept), data, y).result()
    ours, exog, instruments = (
        source.two_stage(["p", "q"], ["b", "c", "z"]),
        design(data[list("apq")]),
        design(data[list("abcz")]),
    )
    theirs = IV2SLS(y, exog, instruments).fit()
    assert_agrees(ours, theirs, ["ssr", "df_resid", "rsquared", "rsquared_adj", *["fvalue"] * intercept])
    assert ours.predict_many(data[list("apq")]).to_numpy() == close(theirs.fittedvalues)
    firsts = {name: sm.OLS(data[name], instruments).fit() for name in "pq"}
    for name, first in firsts.items():
        assert as_tuple(ours.first_stage_f[name]) == close(as_tuple(first.f_test("b = c = z = 0")))
    controlled = sm.OLS(y, exog.assign(u=firsts["p"].resid, v=firsts["q"].resid)).fit()
    assert as_tuple(ours.wu_hausman()) == close(as_tuple(controlled.f_test("u = v = 0")))
    assert "Wu-Hausman" in ours.summary()
    assert ours.to_dict()["llf"] is None


def test_two_stage_with_weights_robust_errors_and_a_timestamp():
    data, y, w = instrumented()
    source = learned(OLS(fourth_moments=True), data.assign(z=data.z + 1.7e15), y, w).result("HC0")
    ours, root = source.two_stage(["p", "q"], ["b", "c", "z"]), np.sqrt(w)[:, None]
    exog, instruments = (sm.add_constant(data[list(names)]).to_numpy() * root for names in ("apq", "abcz"))
    solver = np.linalg.pinv(instruments @ np.linalg.pinv(instruments) @ exog)
    params = solver @ (y * root[:, 0])
    assert values(ours.params) == close(params)
    assert values(ours.bse) == close(np.sqrt(solver**2 @ (y * root[:, 0] - exog @ params) ** 2))


def test_two_stage_refuses_what_it_cannot_do():
    data, y, _ = instrumented()
    source = learned(OLS(), data.assign(twice=2 * data.a), y).result()
    for message, refused in {
        "at least as many": lambda: source.two_stage(["p", "q"], ["z"]),
        "its own instrument": lambda: source.two_stage("p", "p"),
        "identify": lambda: source.two_stage("p", "twice"),
        "not available for two-stage": source.two_stage("q", "z").anova,
        "refit is not available": source.two_stage("q", "z").refit,
    }.items():
        with pytest.raises(StreamolsError, match=message):
            refused()
    assert "instruments are weak" in " ".join(source.refit(["a", "p", "z"]).two_stage("p", "z").notes)


@pytest.mark.parametrize("intercept", [True, False])
def test_collinearity_measures(intercept):
    data = X.assign(d=X.a + X.b + 0.1 * Y)
    design = sm.add_constant(data) if intercept else data
    expected = [
        variance_inflation_factor(design, j, standardize=False) for j in range(intercept, 4 + intercept)
    ]
    for l2 in (0.0, 3.0):
        result = learned(OLS(fit_intercept=intercept, l2=l2), data, Y).result()
        assert values(result.vif) == close(expected)
        assert result.condition_number == close(sm.OLS(Y, design).fit().condition_number)
    aliased = learned(OLS(), data.assign(e=2 * X.a), Y).result()
    assert aliased.vif["e"] == aliased.condition_number == np.inf


def test_collinearity_measures_with_timestamps():
    t = np.arange(80.0)
    far, near = (learned(OLS(), np.c_[t + shift, Y + t], Y).result() for shift in (1.7e9, 0))
    assert far.vif == pytest.approx(near.vif, rel=1e-14)
    (a, b), (_, d) = exact_gram(np.c_[np.ones(80), t + 1.7e9])
    # The eigenvalues differ so much that the larger is the trace.
    assert far.refit([0]).condition_number == close(float((a + d) ** 2 / (a * d - b * b)) ** 0.5, 1e-14)


def test_a_term_stands_for_its_coefficients():
    data = X.assign(city=CITY, side=np.resize([*"lr"], 80))
    result = learned(OLS(terms="a + C(city) + I(side == 'r')"), data, Y).result()
    q, r, right = result.names[1:4]
    for text, meant in {
        "C(city)": [q, r],
        "C(city) = 0": [q, r],
        "C(city), a": [q, r, "a"],
        "C(city) = I(side == 'r') = 0": [q, r, right],
        "C(city) = 1": [f"{q} = 1", f"{r} = 1"],
    }.items():
        assert list(result.f_test(text)) == close(result.f_test(meant))
    assert (
        result.t_test("2 * I(side == 'r')")
        == result.t_test({"I(side == 'r')": 2})
        == result.t_test({right: 2})
    )
    for text, message in {"C(city) - a": "must stand alone", "C(city)[T.z]": "the fit has no"}.items():
        with pytest.raises(StreamolsError, match=message):
            result.f_test(text)


def test_the_interval_of_a_lift_has_its_level():
    rng, treated, covered = np.random.default_rng(0), np.arange(12) % 2, []
    for _ in range(1500):
        result = learned(OLS(), {"treated": treated}, 2 + treated + rng.normal(size=12)).result()
        lift = result.ratio("100 * treated", "Intercept", alpha=0.1)
        covered.append(lift.ci_lower < 50 < lift.ci_upper)
    assert 0.88 < np.mean(covered) < 0.925
    assert result.ratio("Intercept + treated", "Intercept").estimate == close(1 + lift.estimate / 100)
    assert fits()[0].ratio("a", "c")[2:] == (-np.inf, np.inf)  # c may be 0
    with pytest.raises(StreamolsError, match="one combination"):
        result.ratio("treated, Intercept", "Intercept")
