"""Coefficients that rest on few clusters, and errors whose scores vanish by construction."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from panels import panel, source_of
from reference import learned
from scipy import stats

from streamols import OLS, Grouped, StreamolsError, fit, regress
from streamols.covariance import sums

PERIODS = 12


def walks(treated, units=46, targets=1, seed=0, periods=PERIODS, is_noise=False):
    """A panel of random walks, in which the first units are treated from half way, to no effect."""
    rng, (unit, period) = np.random.default_rng(seed), np.divmod(np.arange(units * periods), periods)
    steps = rng.normal(size=(targets, units, periods))
    ys = (steps if is_noise else steps.cumsum(axis=2)).reshape(targets, -1)
    columns = {
        "unit": unit,
        "period": period,
        "treat": 1.0 * (unit < treated),
        "x": rng.normal(size=len(unit)),
    }
    columns["d"] = columns["treat"] * (period >= periods // 2)
    return pd.DataFrame(columns | {f"y{n}": y for n, y in enumerate(ys)})


def in_one_pass(rows, cluster, features=("d", "x"), **options):
    groups = learned(Grouped(OLS(list(features)), ["unit", "period"]), rows, rows.y0)
    return groups.within(cluster=cluster, effects=["unit", "period"], **options)


def effective(rows, others, column, cluster, weights=1.0):
    squares = weights * smf.wls(f"{column} ~ {others}", rows, weights=weights).fit().resid ** 2
    return 1 / ((squares.groupby(rows[cluster]).sum() / squares.sum()) ** 2).sum()


@pytest.mark.parametrize(
    ("cluster", "periods", "control"),
    [("unit", 12, ""), ("unit", 6, "+ x"), (["unit", "period"], 12, ""), (["unit", "period"], 8, "+ x")],
)
@pytest.mark.parametrize("treated", [1, 2, 3, 5, 10])
@pytest.mark.sampled(3)
def test_a_placebo_is_rarely_significant(treated, cluster, periods, control):
    pvalues = []
    for seed in range(12):
        rows = walks(treated, targets=40, seed=seed, periods=periods, is_noise=bool(control))
        formula = " + ".join(rows.columns[5:]) + f" ~ d {control} | unit + period"
        results = list(regress(rows, formula, cluster=cluster).values())
        pvalues += [result.pvalues["d"] for result in results]
    assert in_one_pass(rows, cluster, results[0].names).pvalues == pytest.approx(
        results[0].pvalues, rel=1e-9, nan_ok=True
    )
    assert np.mean(np.array(pvalues) < 0.05) <= 0.09
    # Noise clustered in two ways often has a negative variance.
    most_untested = 0.3 if control and cluster != "unit" else 0.05
    assert np.isnan(pvalues).mean() < most_untested


def test_a_negative_variance_gives_no_test():
    rows = walks(2, targets=12, seed=1, periods=8, is_noise=True)
    formula, ways = " + ".join(rows.columns[5:]) + " ~ d + x | unit + period", ["unit", "period"]
    fixest, negative = regress(rows, formula, cluster=ways, df="clusters"), 0
    for target, ours in regress(rows, formula, cluster=ways).items():
        fit = smf.ols(f"{target} ~ d + x + C(unit) + C(period)", rows).fit()
        scores = fit.resid * np.linalg.pinv(fit.model.exog)[-2]
        variance = sum((scores.groupby(rows[way]).sum() ** 2).sum() for way in ways) - (scores**2).sum()
        assert math.isnan(ours.pvalues["d"]) == math.isnan(ours.t_test("d").pvalue) == (variance < 0)
        assert ("No test for d" in ours.summary()) == (variance < 0)
        assert ours.bse == fixest[target].bse
        assert fixest[target].pvalues["d"] >= 0
        negative += variance < 0
    assert negative


@pytest.mark.parametrize("kind", ["pandas", "batches", "dask", "one pass"])
def test_the_errors_stay_and_the_degrees_of_freedom_fall(kind, tmp_path):
    rows = walks(3)

    def fitted(**options):
        if kind == "one pass":
            return in_one_pass(rows, "unit", **options)
        source = source_of(kind, rows, tmp_path)
        return fit(source, formula="y0 ~ d + x | unit + period").result(
            cluster="unit", data=source, **options
        )

    ours, fixest = fitted(), fitted(df="clusters")
    count, t = effective(rows, "x + C(unit) + C(period)", "d", "unit"), ours.tvalues["d"]
    assert ours.effective_clusters == ours.to_dict()["effective_clusters"] == pytest.approx({"d": count})
    assert (ours.bse, ours.pvalues["x"], ours.df_inference) == (fixest.bse, fixest.pvalues["x"], 45)
    assert fixest.pvalues["d"] == pytest.approx(2 * stats.t.sf(abs(t), 45))
    assert ours.pvalues["d"] == pytest.approx(2 * stats.t.sf(abs(t), count - 1))
    assert ours.conf_int()["d"] == pytest.approx(
        stats.t.interval(0.95, count - 1, ours.params["d"], ours.bse["d"])
    )
    for test in ours.t_test("d = 0"), ours.f_test("d"):
        assert test.pvalue == pytest.approx(ours.pvalues["d"])
    assert (ours.t_test("x = 0").df, ours.f_test("d = x = 0").df_denom) == (45, pytest.approx(count - 1))
    assert f"Few effective clusters: d ({count:.3g})" in ours.summary()
    assert "effective" not in fixest.summary()


@pytest.mark.parametrize("others", ["x", "x + z1 + z2 + v"])
@pytest.mark.parametrize("centring", [0, math.inf])  # with the columns only centred, and whitened
def test_effective_clusters_with_weights_and_a_timestamp(others, centring, monkeypatch):
    monkeypatch.setattr(sums, "_WORTH_CENTRING", centring)
    rows = panel().assign(rare=lambda rows: (rows.firm < 4) * rows.d)
    count, far = effective(rows, others, "rare", "firm", rows.w), rows.assign(x=rows.x + 1.7e9)
    groups = learned(Grouped(OLS([*others.split(" + "), "rare"]), ["firm", "year"]), far, rows.y, rows.w)
    for result in (
        regress(far, f"y ~ {others} + rare", weights="w", cluster="firm"),
        groups.pooled(cluster="firm"),
    ):
        assert result.effective_clusters["rare"] == pytest.approx(count, rel=1e-5)


@pytest.mark.parametrize("units", [46, 200])
def test_a_lone_treated_unit_has_fixests_error_and_is_never_significant(units):
    """Its t value is 7 or 14 times too large. At 14, one degree of freedom would reject a third of the time."""
    rows = walks(1, units)
    absorbed = regress(rows, "y0 ~ d | unit + period", cluster="unit")
    count = effective(rows, "C(unit) + C(period)", "d", "unit")
    assert absorbed.bse == pytest.approx(in_one_pass(rows, "unit", ["d"], df="clusters").bse)
    for result in absorbed, in_one_pass(rows, "unit", ["d"]):
        assert result.t_test("d = 0").df == pytest.approx(count - 1)
        assert result.pvalues["d"] == pytest.approx(2 * stats.t.sf(abs(result.tvalues["d"]), count - 1))
        assert result.pvalues["d"] > 0.5
    assert f"Few effective clusters: d ({count:.3g})" in absorbed.summary()


def test_a_lone_treated_unit_has_statsmodels_error_with_dummies():
    rows, formula = walks(1), "y0 ~ d + C(unit) + C(period)"
    theirs = smf.ols(formula, rows).fit(cov_type="cluster", cov_kwds={"groups": rows.unit})
    assert regress(rows, formula, cluster="unit", df="clusters").bse["d"] == pytest.approx(theirs.bse["d"])


@pytest.mark.parametrize("kind", ["batches", "dask"])
def test_a_column_is_alone_by_the_rows_that_count_in_all_the_parts(kind, tmp_path):
    rows = panel().assign(one=lambda rows: rows.d * (rows.firm == 3))
    rows["two"] = rows.z1 * (rows.firm == np.where(rows.t < 333, 5, 6))  # a cluster in each of two parts
    rows.loc[rows.index[rows.firm == 4][0], ["one", "w"]] = 1.0, 0.0
    result = regress(source_of(kind, rows, tmp_path), "y ~ x + one + two", weights="w", cluster="firm")
    assert [name for name, error in result.bse.items() if math.isnan(error)] == ["one"]
    assert np.isnan([result.t_test("one = x").sd, result.f_pvalue]).all()


@pytest.mark.parametrize("share", [1.0, 0.7])  # of the panel's rows
@pytest.mark.parametrize("control", ["", "+ x"])
@pytest.mark.parametrize("errors", [{"cluster": "period"}, {"cov_type": "DK", "lags": 2, "time": "period"}])
def test_an_event_study_has_no_errors_by_period(errors, control, share):
    rows = walks(20).sample(frac=share, random_state=0)
    rows = rows.assign(**{f"e{t}": rows.treat * (rows.period == t) for t in range(1, PERIODS)})
    events = list(rows.columns[6:])
    results = [regress(rows, f"y0 ~ {' + '.join(events)} {control} | unit + period", **errors)]
    results += [in_one_pass(rows, "period", events + ["x"] * bool(control))] * ("cluster" in errors)
    for result in results:
        assert [name for name, error in result.bse.items() if math.isnan(error)] == events
        assert np.isnan([result.t_test("e1 = e2").pvalue, result.f_test("e3").pvalue]).all()
        assert "No standard error for e1, e2" in result.summary()
    assert np.isfinite(list(in_one_pass(rows, "unit", [*events, "x"]).bse.values())).all()


def test_a_dummy_for_one_row_has_no_robust_error_beside_a_control():
    rows = panel().assign(alone=lambda rows: 1.0 * (rows.t == 7))
    errors, theirs = regress(rows, "y ~ x + alone", cov_type="HC1").bse, smf.ols("y ~ x + alone", rows).fit()
    assert errors == pytest.approx(dict(theirs.HC1_se, alone=math.nan), nan_ok=True)


def test_more_coefficients_than_clusters_keep_their_errors():
    rows = (
        pd.DataFrame(np.random.default_rng(0).normal(size=(600, 81)))
        .add_prefix("x")
        .assign(g=np.arange(600) % 3)
    )
    result = regress(rows, "x0 ~ " + " + ".join(rows.columns[1:-1]), cluster="g")
    assert np.isfinite(list(result.bse.values())).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"df": "clusters"}, "is for clustered"), ({"cluster": "unit", "df": 3}, "df must be")],
)
def test_df_is_checked(options, words):
    with pytest.raises(StreamolsError, match=words):
        fit(walks(1), formula="y0 ~ d").result(data=walks(1), **options)
