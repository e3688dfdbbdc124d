"""Penalised refits against the optimality conditions in rational arithmetic, and cross-validation against
scikit-learn."""

import json
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inference_data import close, sample, values
from reference import digits, exact_gram, exact_inverse, hard_case, learned, rational
from scipy.optimize import nnls
from sklearn.linear_model import ElasticNet, Lasso, LassoCV, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from streamols import OLS, DecayingOLS, Grouped, RollingOLS, StreamolsError

TIGHT = {"tol": 1e-14, "max_iter": 100_000}


def problem(n=300, k=12, seed=0):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(n, k)) + rng.normal(size=(n, 1))) * rng.uniform(0.3, 3, k) + 1
    y = X[:, :4] @ [1, -1, 0.5, -0.2] + 2 * rng.normal(size=n)
    return X, y, rng.uniform(0.5, 2, n), rng.integers(5, size=n)


def folds_of(X, y, folds, w=None, **settings):
    return learned(Grouped(OLS(**settings), "fold"), {"fold": folds, **dict(enumerate(X.T))}, y, w)


def assert_optimal(result, X, y, nonnegative=False):
    """Solve exactly for the result's own signs, and check the conditions for the optimum with no tolerance."""
    gram, signs = exact_gram(np.c_[np.ones(len(y)), X, y]), np.sign(values(result.params)).astype(int)
    signs[0], bound = 0, Fraction(result.l1) / 2
    active = [0, *np.flatnonzero(signs)]
    ridge = gram[:-1, :-1] + rational(np.diag([0] + [result.l2] * (len(signs) - 1)))
    truth = rational(np.zeros(len(signs)))
    truth[active] = exact_inverse(ridge[np.ix_(active, active)]) @ (
        gram[active, -1] - bound * signs[active].astype(object)
    )
    gradient = gram[:-1, -1] - ridge @ truth
    assert all(sign * slope > 0 for sign, slope in zip(signs, truth, strict=True) if sign)
    assert all((pull if nonnegative else abs(pull)) <= bound for pull in gradient)
    assert not nonnegative or min(signs) == 0
    residual = np.append(-truth, 1)
    assert (
        digits([*result.params.values(), result.ssr], [*map(float, truth), float(residual @ gram @ residual)])
        > 14
    )


@pytest.mark.parametrize(
    "case", ["epoch-ns", "tight-fit", "mixed-scales", "near-collinear", "Longley", "Wampler4"]
)
@pytest.mark.parametrize("share", [0, 1e-18, 1e-12, 1e-6, 0.3, 1.1])
def test_hard_problems_are_solved_exactly(case, share):
    X, y = hard_case(case)
    result = (learned(OLS(), X[:7], y[:7]) + learned(OLS(), X[7:], y[7:])).result()
    l1 = share * 2 * np.abs((y - y.mean()) @ (X - X.mean(axis=0))).max()
    for l2, nonnegative in ((0, False), (0, True), (0.5, False)):
        assert_optimal(result.refit(l1=l1, l2=l2, nonnegative=nonnegative), X, y, nonnegative)


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.25, 1, 2, 4]), st.sampled_from([0, 1]), st.booleans())
def test_ties_repeats_and_more_features_than_rows(seed, l1, l2, nonnegative):
    rng = np.random.default_rng(seed)
    n, k = rng.integers(2, 9, 2)
    X, y = rng.integers(2, size=(n, k)) * 1.0, rng.integers(3, size=n) * 1.0
    X = np.c_[X, X[:, 0], 1 - X[:, 1], 2 * X[:, -1], X[:, 0] + X[:, 1]]
    nonnegative |= not l1
    assert_optimal(
        learned(OLS(), X, y).result().refit(l1=l1, l2=l2, nonnegative=nonnegative), X, y, nonnegative
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(
    ("l1", "l2", "nonnegative"), [(90, 0, False), (90, 70, False), (9, 7, True), (0, 70, False)]
)
def test_agrees_with_scikit_learn(l1, l2, nonnegative, standardize, intercept):
    X, y, w, _ = problem()
    result = learned(OLS(fit_intercept=intercept), X, y, w).result()
    ours = result.refit(standardize=standardize).refit(l1=l1, l2=l2, nonnegative=nonnegative)
    centred = X - intercept * np.average(X, axis=0, weights=w)
    scales = np.sqrt(np.average(centred**2, axis=0, weights=w)) if standardize else 1.0
    net = {"alpha": (l1 / 2 + l2) / w.sum(), "l1_ratio": l1 / (l1 + 2 * l2), "positive": nonnegative, **TIGHT}
    theirs = (
        (ElasticNet(**net) if l1 else Ridge(l2)).set_params(fit_intercept=intercept).fit(X / scales, y, w)
    )
    assert values(ours.params)[intercept:] == close(theirs.coef_ / scales)
    assert ours.predict_many(X) == close(theirs.predict(X / scales))
    assert ours.sigma2 == close(
        w @ (y - ours.predict_many(X)) ** 2 / (300 - np.count_nonzero(values(ours.params)))
    )
    if not l1:
        scaled = learned(OLS(fit_intercept=intercept, l2=l2), X / scales, y, w).result()
        assert values(ours.bse)[intercept:] == close(values(scaled.bse)[intercept:] / scales)


def test_non_negative_least_squares_agrees_with_scipy():
    X, y, _, _ = problem(k=40)
    ours, (slopes, norm) = (
        learned(OLS(fit_intercept=False), X, y).result().refit(nonnegative=True),
        nnls(X, y),
    )
    assert [*ours.params.values(), ours.ssr] == close([*slopes, norm**2])
    assert ours.summary().startswith("Non-negative least squares fit")


def test_windows_decay_and_a_prior():
    X, y, w, _ = problem()
    for model, weights in (
        (RollingOLS(90), np.arange(300) >= 210),
        (DecayingOLS(50), 0.5 ** (np.arange(300)[::-1] / 50)),
    ):
        expected = learned(OLS(), X, y, w * weights).result().refit(l1=40)
        assert values(learned(model, X, y, w).result().refit(l1=40).params) == close(values(expected.params))
    ours = learned(OLS(l2=400.0, prior={5: 2.0}), X, y).result().refit(l1=200)
    rows, targets = np.r_[X - X.mean(axis=0), 20 * np.eye(12)], np.r_[y - y.mean(), 40 * np.eye(12)[5]]
    assert values(ours.params)[1:] == close(
        Lasso(100 / 312, fit_intercept=False, **TIGHT).fit(rows, targets).coef_
    )


@pytest.mark.filterwarnings("error")
def test_a_selected_fit_gives_no_p_value():
    X, y, _ = sample()
    result = learned(OLS(fourth_moments=True, lags=2), X.assign(k=7.0), y).result("HC1")
    lasso = pickle.loads(pickle.dumps(result.refit(l1=30, standardize=True)))
    assert (lasso.params["c"], lasso.params["k"], lasso.aliased, lasso.rank) == (0, 0, [], 3)
    row = lasso.predict_interval_one({"a": 1, "b": 0, "c": 9, "k": 7})
    figures = [
        *lasso.bse.values(),
        *lasso.pvalues.values(),
        *lasso.conf_int()["a"],
        lasso.f_pvalue,
        lasso.aic,
    ]
    assert np.isnan([*figures, *lasso.cov_params()["a"].values(), *row[1:]]).all()
    assert (row.mean, lasso.vif) == (close(lasso.params["Intercept"] + lasso.params["a"]), result.vif)
    lines = lasso.summary().splitlines()
    assert (lines[0], lines[2].split()) == ("Lasso fit of y: 80 observations", ["Estimate"])
    assert lasso.notes[0].startswith("With l1 = 30 in standardised units, 2 of 4 slopes are 0")
    assert json.loads(json.dumps(lasso.to_dict(), allow_nan=False))["l1"] == 30
    for refused in (
        lambda: lasso.t_test("a"),
        lasso.anova,
        lasso.het_white,
        lambda: lasso.two_stage("a", "b"),
    ):
        with pytest.raises(StreamolsError, match="not valid with l1 > 0"):
            refused()
    with pytest.raises(StreamolsError, match="l1 must be"):
        result.refit(l1=-1)
    assert OLS().result().refit(l1=1, standardize=True).nobs == 0


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_cross_validation_agrees_with_lasso_cv(weighted, nonnegative):
    X, y, w, folds = problem()
    w = w if weighted else np.ones(300)
    folds[:5] = range(5)
    ours = (
        folds_of(X[:99], y[:99], folds[:99], w[:99]) + folds_of(X[99:], y[99:], folds[99:], w[99:])
    ).cross_validate(nonnegative=nonnegative)
    theirs = LassoCV(
        alphas=ours.l1 / 2 / w.sum(), cv=PredefinedSplit(folds), positive=nonnegative, **TIGHT
    ).fit(X, y, w)
    assert ours.mse_path == close(theirs.mse_path_)
    assert ours.mse == close(theirs.mse_path_.mean(axis=1))
    assert [ours.best.l1 / 2 / w.sum(), *ours.best.params.values()] == close(
        [theirs.alpha_, theirs.intercept_, *theirs.coef_]
    )
    assert ours.params[ours.mse.argmin()] == close(values(ours.best.params), 1e-13)
    assert (ours.params[0, 1:].any(), ours.params[1, 1:].any(), ours.names[:2]) == (
        False,
        True,
        ["Intercept", 0],
    )


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("scale", [1, 1e5])
def test_cross_validation_of_the_ridge_agrees_with_scikit_learn(standardize, scale):
    X, y, _, folds = problem()
    X[:, 0] *= scale
    ours = folds_of(X, y, folds).cross_validate(l2=[0, 1e4, 3, 1e13], standardize=standardize)
    assert (ours.l2.tolist(), ours.l1.any()) == ([1e13, 1e4, 3, 0], False)
    for l2, mse in zip(ours.l2, ours.mse, strict=True):
        model = make_pipeline(StandardScaler(with_std=standardize), Ridge(l2, solver="svd"))
        assert mse == close(
            -cross_val_score(model, X, y, cv=PredefinedSplit(folds), scoring="neg_mean_squared_error").mean()
        )
    assert 0 < folds_of(X, y, folds).cross_validate(l2=None, standardize=standardize).mse.argmin() < 99


@pytest.mark.parametrize(
    "asked", [{"l1": [9, 90]}, {"l1": 9, "l2": [1, 50]}, {"l2": [1, 50], "nonnegative": True}]
)
@pytest.mark.parametrize("more", [{}, {"fourth_moments": True, "lags": 1, "l2": 5.0, "fit_intercept": False}])
def test_cross_validation_is_a_refit_for_each_group_left_out(asked, more):
    X, y, w = sample(120)
    data = X.assign(
        a=X.a + 1.7e9, g=np.resize([*"pqr"], 120), shop=np.arange(120) // 30, day=np.arange(120) % 2
    )
    model = OLS(terms="a + b * C(g)", **more)
    search = learned(Grouped(model, ["shop", "day"]), data, y, w).cross_validate(**asked, standardize=True)
    assert search.l2[-1] == (1 if "l2" in asked else model.l2)
    for place, (_, rows) in enumerate(data.groupby(["shop", "day"])):
        out = data.index.isin(rows.index)
        rest = learned(model.clone(), data[~out], y[~out], w[~out]).result()
        for l1, l2, mse in zip(search.l1, search.l2, search.mse_path[:, place], strict=True):
            fit = rest.refit(
                l1=l1 * w[~out].sum() / w.sum(), l2=l2, standardize=True, nonnegative="nonnegative" in asked
            )
            assert mse == close(np.average((y[out] - fit.predict_many(rows)) ** 2, weights=w[out]), 1e-12)


def test_cross_validation_says_what_it_cannot_do():
    X, y, _, folds = problem()
    groups = folds_of(X, y, folds)
    for message, refused in {
        "at least two groups": folds_of(X, y, 0 * folds).cross_validate,
        "must be one number": lambda: groups.cross_validate([1, 2], [1, 2]),
        "l1 must be a finite": lambda: groups.cross_validate([1, np.nan]),
        "l2 must hold": lambda: groups.cross_validate(l2=[]),
        "no pooled fit": learned(Grouped(DecayingOLS(9), "g"), {"g": folds}, y).cross_validate,
    }.items():
        with pytest.raises(StreamolsError, match=message):
            refused()
    for l2 in (0, None):
        assert folds_of(X[:, :0], y, folds).cross_validate(l2=l2).best.params == {
            "Intercept": close(y.mean())
        }


@pytest.mark.parametrize("asked", [{}, {"l2": [0, 1, 1e3]}])
def test_the_plot(asked, tmp_path):
    import matplotlib

    matplotlib.use("agg")
    from streamols import plots

    X, y, _, folds = problem(k=4)
    data = pd.DataFrame(X, columns=["$a_{$", "_b", "c", "d"]).assign(fold=folds)
    search = learned(Grouped(OLS(), "fold"), data, y).cross_validate(**asked)
    figure = plots.cross_validation(search)
    figure.savefig(tmp_path / "plot.png")
    np.testing.assert_array_equal(
        figure.axes[0].lines[0].get_xydata(), np.c_[search.l2 if asked else search.l1, search.mse]
    )
    np.testing.assert_array_equal(figure.axes[1].lines[2].get_ydata(), search.params[:, 3])
    assert len(figure.legends[0].get_texts()) == 4
