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

PERIODS = 12


def walks(treated, units=46, targets=1, seed=0):
    """A panel of random walks, in which the first units are treated from half way, to no effect."""
    rng, (unit, period) = np.random.default_rng(seed), np.divmod(np.arange(units * PERIODS), PERIODS)
    ys = rng.normal(size=(targets, units, PERIODS)).cumsum(axis=2).reshape(targets, -1)
    columns = {
        "unit": unit,
        "period": period,
        "treat": 1.0 * (unit < treated),
        "x": rng.normal(size=len(unit)),
    }
    columns["d"] = columns["treat"] * (period >= PERIODS // 2)
    return pd.DataFrame(columns | {f"y{n}": y for n, y in enumerate(ys)})


def in_one_pass(rows, cluster, features=("d", "x"), **options):
    groups = learned(Grouped(OLS(list(features)), ["unit", "period"]), rows, rows.y0)
    return groups.within(cluster=cluster, effects=["unit", "period"], **options)


def effective(rows, others, column, cluster, weights=1.0):
    squares = weights * smf.wls(f"{column} ~ {others}", rows, weights=weights).fit().resid ** 2
    return 1 / ((squares.groupby(rows[cluster]).sum() / squares.sum()) ** 2).sum()


@pytest.mark.parametrize("cluster", ["unit", ["unit", "period"]])
@pytest.mark.parametrize("treated", [1, 2, 3, 5, 10])
@pytest.mark.sampled(3)
def test_a_placebo_is_rarely_significant(treated, cluster):
    pvalues = []
    for seed in range(12):
        rows = walks(treated, targets=40, seed=seed)
        formula = " + ".join(rows.columns[5:]) + " ~ d | unit + period"
        results = list(regress(rows, formula, cluster=cluster).values())
        pvalues += [result.pvalues["d"] for result in results]
    assert in_one_pass(rows, cluster, ["d"]).pvalues == pytest.approx(
        results[0].pvalues, rel=1e-9, nan_ok=True
    )
    assert np.mean(np.array(pvalues) < 0.05) <= 0.09
    assert np.isnan(pvalues).mean() < 0.05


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


@pytest.mark.parametrize("others", ["x", "x + z1 + z2 + v"])  # with the columns whitened, and only centred
def test_effective_clusters_with_weights_and_a_timestamp(others):
    rows = panel().assign(rare=lambda rows: (rows.firm < 4) * rows.d)
    count, far = effective(rows, others, "rare", "firm", rows.w), rows.assign(x=rows.x + 1.7e9)
    groups = learned(Grouped(OLS([*others.split(" + "), "rare"]), ["firm", "year"]), far, rows.y, rows.w)
    for result in (
        regress(far, f"y ~ {others} + rare", weights="w", cluster="firm"),
        groups.pooled(cluster="firm"),
    ):
        assert result.effective_clusters["rare"] == pytest.approx(count, rel=1e-5)


def test_one_treated_unit_among_hundreds_has_no_test():
    """Its t value is about 14 times too large, and one degree of freedom would reject a third of the time."""
    rows = walks(1, units=200)
    ours = regress(rows, "y0 ~ d | unit + period", cluster="unit")
    assert ours.bse == pytest.approx(in_one_pass(rows, "unit", ["d"], df="clusters").bse)
    assert np.isnan([ours.pvalues["d"], *ours.conf_int()["d"], ours.t_test("d = 0").pvalue]).all()
    assert "one cluster alone" in " ".join(ours.summary().split())


def test_dummies_give_what_absorbed_effects_do():
    rows = walks(1)
    dummies = regress(rows, "y0 ~ d + C(unit) + C(period)", cluster="unit")
    theirs = smf.ols("y0 ~ d + C(unit) + C(period)", rows).fit(
        cov_type="cluster", cov_kwds={"groups": rows.unit}
    )
    assert dummies.bse["d"] == pytest.approx(theirs.bse["d"])
    assert dummies.t_test("d = 0").df == 1


@pytest.mark.parametrize("control", ["", "+ x"])
@pytest.mark.parametrize("errors", [{"cluster": "period"}, {"cov_type": "DK", "lags": 2, "time": "period"}])
def test_an_event_study_has_no_errors_by_period(errors, control):
    rows = walks(20)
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
