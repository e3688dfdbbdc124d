"""Every member of a result, with and without a formula, against statsmodels on explicit dummies."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from inference_data import close, values
from reference import learned
from statsmodels.stats import diagnostic, stattools
from statsmodels.stats.outliers_influence import variance_inflation_factor

from streamols import OLS, Grouped, Result, StreamolsError


def _data(n=400):
    rng = np.random.default_rng(2)
    firm, level, (u, v, error) = rng.integers(35, size=n), rng.integers(3, size=n), rng.normal(size=(3, n))
    z, x = u + firm / 9, v + level + np.sin(firm)
    d = z + x / 2 + error / 2 + rng.normal(size=n)
    y = 100 + d - x + level**2 + np.cos(firm) * (1 + v) + error * (1 + np.abs(u))
    data = {"firm": firm, "g": np.array([*"pqr"])[level], "x": x, "d": d, "z": z, "y": y}
    data |= {f"g{name}": 1.0 * (level == code) for code, name in enumerate("pqr")}
    return pd.DataFrame(data | {"w": rng.uniform(0.5, 2, n), "one": 1.0})


DATA = _data()
FIRMS = pd.get_dummies(DATA.firm, dtype=float)
# The settings, the columns that they mean, and the names of the category's coefficients or of its term.
DESIGNS = {
    "columns": ({"features": ["gq", "gr", "x", "d", "z"]}, ["one", "gq", "gr"], ["gq", "gr"]),
    "formula": ({"terms": "x + d + z + C(g)"}, ["one", "gq", "gr"], ["C(g)"]),
    "all levels": ({"terms": "0 + x + d + z + C(g)"}, ["gp", "gq", "gr"], ["C(g)"]),
}
CASES = [
    (design, fit, cov_type)
    for design, fit, cov_type in itertools.product(
        DESIGNS, ["pooled", "within"], ["nonrobust", "HC1", "cluster"]
    )
    if fit == "pooled" or (cov_type != "HC1" and design != "all levels")
]


class Case:
    def __init__(self, design, fit, cov_type):
        self.settings, constants, self.category = DESIGNS[design]
        self.is_within, self.cov_type, self.design = fit == "within", cov_type, design
        self.constants = constants[self.is_within :]
        self.columns = [*self.constants, "x", "d", "z"]
        self.ours = self.fit(DATA)
        self.theirs = self.reference(self.columns)

    def fit(self, data):
        groups = Grouped(OLS(**self.settings, fourth_moments=True), "firm")
        learned(groups, data, data.y, data.w)
        return groups.within(self.cov_type) if self.is_within else groups.pooled(self.cov_type)

    def exog(self, columns, data=DATA):
        return np.column_stack([data[columns], *[FIRMS] * self.is_within])

    def reference(self, columns, target="y", data=DATA):
        model = sm.WLS(data[target].to_numpy(), self.exog(columns, data), DATA.w.to_numpy())
        if self.cov_type != "cluster":
            return model.fit(cov_type=self.cov_type, use_t=True)
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": DATA.firm}, use_t=True)
        if self.is_within:  # effects that lie within clusters count as one parameter
            fit._results.cov_params_default *= fit.df_resid / (fit.nobs - len(columns) - 1)
        return fit

    def assert_coefficients(self, ours, theirs):
        k = len(ours.names)
        for name in ("params", "bse", "tvalues", "pvalues"):
            assert values(getattr(ours, name)) == close(getattr(theirs, name)[:k], 1e-7), name
        assert values(ours.conf_int(0.1)) == close(theirs.conf_int(0.1)[:k], 1e-7)
        assert pd.DataFrame(ours.cov_params()).to_numpy() == close(theirs.cov_params()[:k, :k], 1e-7)
        assert [ours.sigma2, ours.ssr, ours.df_resid] == close([theirs.scale, theirs.ssr, theirs.df_resid])


def joint(theirs, places):
    test = theirs.f_test(np.eye(len(theirs.params))[places])
    return close([test.fvalue, test.pvalue, test.df_num, test.df_denom], 1e-7)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request):
    return Case(*request.param)


def test_coefficients(case):
    ours, theirs = pickle.loads(pickle.dumps(case.ours)), case.theirs
    case.assert_coefficients(ours, theirs)
    assert (ours.cov_type, ours.target, ours.aliased, ours.filled) == (case.cov_type, "y", [], [])
    assert ours.df_inference == (34 if case.cov_type == "cluster" else theirs.df_resid)
    assert (ours.rank + ours.absorbed, ours.nobs, ours.n_singletons) == (len(theirs.params), 400, 0)
    assert ours.to_frame()["bse"].to_numpy() == close(theirs.bse[: ours.rank], 1e-7)
    assert values(ours.to_dict()["params"]) == close(theirs.params[: ours.rank], 1e-7)
    assert f"{theirs.bse[ours.rank - 1]:.6g}" in ours.summary()
    assert any("35 clusters" in note for note in ours.notes) == (case.cov_type == "cluster")


def test_goodness_of_fit(case):
    ours, theirs = case.ours, case.theirs
    null = case.reference([] if case.is_within else ["one"])
    assert [ours.df_model, ours.llf, ours.aic, ours.bic] == close(
        [theirs.df_model, theirs.llf, theirs.aic, theirs.bic]
    )
    assert [ours.rsquared, ours.rsquared_adj] == close(
        [1 - theirs.ssr / null.ssr, 1 - theirs.scale / null.scale]
    )
    assert [ours.rsquared_overall, ours.rsquared_overall_adj] == close([theirs.rsquared, theirs.rsquared_adj])
    assert [ours.ess, ours.sigma2_ml] == close([null.ssr - theirs.ssr, theirs.ssr / 400])
    centred = case.reference(["gq", "gr", "x", "d", "z", *["one"] * (not case.is_within)])
    assert [ours.fvalue, ours.f_pvalue, 5, ours.df_inference] == joint(centred, slice(5))


def test_tests_of_coefficients(case):
    ours, theirs, x = case.ours, case.theirs, len(case.constants)
    levels = [place for place, name in enumerate(case.columns) if name[0] == "g"]
    assert list(ours.f_test(case.category)) == joint(theirs, levels)
    assert list(ours.f_test([*case.category, "x"])) == joint(theirs, [*levels, x])
    assert list(ours.compare_f_test(ours.refit([*case.category, "x"]))) == joint(theirs, [x + 1, x + 2])
    units = np.eye(len(theirs.params))
    expected = theirs.t_test((units[x] - units[x + 1], 1))
    assert list(ours.t_test("x - d = 1")[:4]) == close(
        np.concatenate([expected.effect, expected.sd, expected.tvalue, expected.pvalue], axis=None), 1e-7
    )
    ratio = ours.ratio("x", "d", alpha=0.1)
    gradient = (units[x] - ratio.estimate * units[x + 1]) / theirs.params[x + 1]
    assert list(ratio[:2]) == close(
        [theirs.params[x] / theirs.params[x + 1], theirs.t_test(gradient).sd.item()]
    )
    for bound in ratio[2:]:  # Fieller's interval ends where x = bound·d is just rejected
        assert theirs.t_test(units[x] - bound * units[x + 1]).pvalue == close(0.1, 1e-7)


def test_refits(case):
    ours, category, constants = case.ours, case.category, case.constants
    case.assert_coefficients(ours.refit(), case.theirs)
    case.assert_coefficients(ours.refit([*category, "z"]), case.reference([*constants, "z"]))
    case.assert_coefficients(ours.refit(target="d"), case.reference([*constants, "x", "z"], "d"))
    own = [name for name in constants if name == "one"]
    case.assert_coefficients(ours.refit(["y", "x"], target="d"), case.reference([*own, "y", "x"], "d"))
    if not case.is_within:
        levels = ["gq", "gr"] if case.design == "columns" else ["gp", "gq", "gr"]
        case.assert_coefficients(ours.refit(fit_intercept=False), case.reference([*levels, "x", "d", "z"]))
        case.assert_coefficients(
            ours.refit(fit_intercept=True), case.reference(["one", "gq", "gr", "x", "d", "z"])
        )
    exog, ridge = case.theirs.model.wexog, ours.refit(l2=30.0)
    penalties = [30.0 * (name != "one") for name in case.columns] + [0.0] * ours.absorbed
    expected = np.linalg.solve(exog.T @ exog + np.diag(penalties), exog.T @ case.theirs.model.wendog)
    assert (values(ridge.params), ridge.l2) == (close(expected[: ours.rank], 1e-7), 30)
    case.assert_coefficients(ridge.refit(l2=0), case.theirs)
    lasso, k = ours.refit(l1=400.0), ours.rank
    left = case.theirs.model.wendog - exog[:, :k] @ values(lasso.params)
    left -= exog[:, k:] @ np.linalg.lstsq(exog[:, k:], left)[0]
    for name, slope, pull in zip(case.columns, values(lasso.params), 2 * left @ exog, strict=False):
        wanted = 0 if name == "one" else lasso.l1 * np.sign(slope)
        assert pull == pytest.approx(wanted, abs=1e-7 if slope else lasso.l1)
    assert lasso.ssr == close(left @ left)
    case.assert_coefficients(lasso.refit(l1=0), case.theirs)


def test_two_stages(case):
    ours, exogenous = case.ours.two_stage("d", "z"), [*case.constants, "x"]
    first = case.reference([*exogenous, "z"], "d")
    case.assert_coefficients(ours.first_stage["d"], first)
    assert list(ours.first_stage_f["d"]) == joint(first, [len(exogenous)])
    data = DATA.assign(projected=first.fittedvalues, control=first.resid)
    slope = case.reference([*exogenous, "projected"], data=data).params[len(exogenous)]
    second = case.reference([*exogenous, "projected"], data=data.assign(y=data.y - slope * data.control))
    case.assert_coefficients(ours, second)
    assert ours.rsquared == close(1 - second.ssr / case.reference([] if case.is_within else ["one"]).ssr)
    controlled = case.reference([*exogenous, "d", "control"], data=data)
    assert list(ours.wu_hausman()) == joint(controlled, [len(exogenous) + 1])
    if not case.is_within:
        assert ours.predict_many(DATA.drop(columns="z")).to_numpy() == close(DATA.y - second.resid)


def test_predictions(case):
    ours, rows = case.ours, DATA[:9]
    if case.is_within:
        assert ours.predict_many(rows).to_numpy() == close(case.theirs.fittedvalues[:9])
        assert values(ours.effects("firm")) == close(case.theirs.params[ours.rank :], 1e-7)
        with pytest.raises(StreamolsError, match="no intervals"):
            ours.predict_interval_many(rows)
        return
    expected = case.theirs.get_prediction(case.theirs.model.exog[:9], weights=1.0).summary_frame()
    assert ours.predict_interval_many(rows)[["mean", "mean_se"]].to_numpy() == close(
        expected[["mean", "mean_se"]]
    )
    assert ours.predict_many(rows).to_numpy() == close(expected["mean"])
    row, (mean, error, *_) = rows.iloc[0].to_dict(), expected.iloc[0]
    assert [ours.predict_one(row), *ours.predict_interval_one(row)[:2]] == close([mean, mean, error])
    assert ours.predict_dist_one(row).sigma ** 2 == close(error**2 + case.theirs.scale)


def test_analysis_of_variance(case):
    if case.cov_type != "nonrobust":
        with pytest.raises(StreamolsError, match=f"not valid under .*{case.cov_type}"):
            case.ours.anova()
        return
    table = case.ours.anova("pandas")
    sums = [
        case.reference(case.columns[:stop]).ssr for stop in range(len(case.constants), len(case.columns) + 1)
    ]
    assert table.sum_sq[["x", "d", "z", "Residual"]].to_numpy() == close([*-np.diff(sums), sums[-1]])
    assert table.F["z"] == close(case.theirs.tvalues[len(case.columns) - 1] ** 2)


def test_chow(case):
    halves = [case.fit(DATA[rows]) for rows in (slice(150), slice(150, None))]
    if case.is_within or case.cov_type == "cluster":
        with pytest.raises(StreamolsError, match=r"absorbed effects|under clustering"):
            halves[0].chow_test(halves[1])
        return
    exog, late = case.exog(case.columns), (DATA.index >= 150)[:, None]
    theirs = sm.WLS(DATA.y, np.c_[exog * late, exog], DATA.w).fit(
        cov_type=case.cov_type.replace("1", "0"), use_t=True
    )
    early, later = (half.refit(cov_type=theirs.cov_type) for half in halves)
    assert list(early.chow_test(later)) == joint(theirs, slice(exog.shape[1]))


def test_collinearity(case):
    exog = case.theirs.model.wexog
    if case.is_within:  # of the columns less their effects
        dummies = exog[:, 5:]
        exog = exog[:, :5] - dummies @ np.linalg.lstsq(dummies, exog[:, :5])[0]
    assert case.ours.condition_number == close(np.linalg.cond(exog), 1e-7)
    plain = case.fit(DATA.assign(w=1.0))
    exog = case.exog(case.columns)
    if case.is_within:
        exog = (DATA[case.columns] - DATA.groupby("firm")[case.columns].transform("mean")).to_numpy()
    places = [place for place, name in enumerate(case.columns) if name != "one"]
    assert values(plain.vif) == close([variance_inflation_factor(exog, j, standardize=False) for j in places])
    assert plain.assumptions()["no collinearity"].holds == (max(plain.vif.values()) < 10)


def test_tests_of_residuals(case):
    ours, theirs = case.ours, case.theirs
    if case.is_within or case.cov_type == "cluster":
        for test in (ours.het_breuschpagan, ours.het_white, ours.jarque_bera, ours.linear_reset):
            with pytest.raises(StreamolsError, match=r"not available with fixed effects|under clustering"):
                test()
        return
    exog = case.exog(["one", "gq", "gr", "x", "d", "z"])
    assert list(ours.het_breuschpagan()[:2]) == close(diagnostic.het_breuschpagan(theirs.wresid, exog)[:2])
    products = np.column_stack([a * b for a, b in itertools.combinations_with_replacement(exog.T, 2)])
    white = sm.OLS(theirs.wresid**2, np.unique(products[:, products.any(axis=0)], axis=1)).fit()
    assert ours.het_white().statistic == close(400 * white.rsquared)
    assert list(ours.jarque_bera()) == close(stattools.jarque_bera(theirs.wresid))
    curved = sm.WLS(DATA.y, np.c_[exog, (theirs.fittedvalues - 100) ** 2], DATA.w).fit()
    assert ours.linear_reset().fvalue == close(curved.tvalues.iloc[-1] ** 2)


def test_every_member_is_tried_here_or_is_not_about_dummies():
    elsewhere = {"effective_clusters", "n_dropped", "n_missing", "n_invalid", "n_late", "n_stray", "dropped"}
    elsewhere |= {"durbin_watson", "acf", "acorr_ljungbox"}  # groups have no order: see test_series.py
    elsewhere |= {"n_outliers", "wild_bootstrap"}  # see test_cluster_grams.py for the bootstrap
    elsewhere |= {"sargan", "resid", "fittedvalues", "influential"}  # see second_pass/
    with open(__file__, encoding="utf-8") as file:
        source = file.read()
    for name in {name for name in vars(Result) if name[0] != "_"} - elsewhere:
        assert f".{name}" in source or f'"{name}"' in source, name
