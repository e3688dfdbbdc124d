"""The second pass with fixed effects. The recorded values are from R's fixest 0.14, with its default corrections."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from panels import panel, source_of

from streamols import OLS, Grouped, StreamolsError, fit, regress

ROWS = panel()
ROWS.loc[[5, 77], "firm"] = 100, 101  # singletons
FIXEST = [  # the standard errors, and the degrees of freedom of their tests
    ("y ~ x + d | firm + year", {"cov_type": "nonrobust"}, {"x": 0.0784411737729, "d": 0.0535755787947}, 550),
    (
        "y ~ x + d | firm + year",
        {"cov_type": "HC1", "weights": "w"},
        {"x": 0.103915777255, "d": 0.0543344327676},
        550,
    ),
    (
        "y ~ x + d | firm + year",
        {"cluster": "firm", "weights": "w"},
        {"x": 0.0967303046834, "d": 0.0540518176645},
        34,
    ),
    ("y ~ x + d | firm + year", {"cluster": "region"}, {"x": 0.0748356517998, "d": 0.0465150674948}, 4),
    ("y ~ x + d | firm + year", {"cluster": "city"}, {"x": 0.127068769686, "d": 0.0804849628269}, 6),
    (
        "y ~ x + d | firm + year",
        {"cluster": ["firm", "year"]},
        {"x": 0.0901900030741, "d": 0.0593009868644},
        11,
    ),
    (
        "y ~ x + d | firm + year",
        {"cov_type": "DK", "lags": 2, "time": "year"},
        {"x": 0.0949462573362, "d": 0.0530181965731},
        11,
    ),
    ("y ~ x + d | firm + year", {"lags": 3, "time": "t"}, {"x": 0.098790594981, "d": 0.0489577908742}, 597),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cov_type": "nonrobust"},
        {"d": 0.0821529984409, "x": 0.0818116986105},
        550,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cov_type": "HC1", "weights": "w"},
        {"d": 0.0901436697861, "x": 0.107477983798},
        550,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cluster": "firm", "weights": "w"},
        {"d": 0.0842483175622, "x": 0.109995339746},
        34,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cluster": "region"},
        {"d": 0.0642597531967, "x": 0.073037924685},
        4,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cluster": "city"},
        {"d": 0.0983077474623, "x": 0.142731793915},
        6,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cluster": ["firm", "year"]},
        {"d": 0.0964936422647, "x": 0.0961115334374},
        11,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"cov_type": "DK", "lags": 2, "time": "year"},
        {"d": 0.0991606230512, "x": 0.0961773524275},
        11,
    ),
    (
        "y ~ x | firm + year | d ~ z1 + z2",
        {"lags": 3, "time": "t"},
        {"d": 0.077665319122, "x": 0.0989795955018},
        597,
    ),
    (
        "y ~ x + d | firm",
        {"cov_type": "DK", "lags": 1, "time": "year", "weights": "w"},
        {"x": 0.109065640921, "d": 0.0797005267903},
        11,
    ),
    (
        "y ~ x + d",
        {"cov_type": "DK", "lags": 1, "time": "year"},
        {"x": 0.0818367859123, "d": 0.0743051022946},
        11,
    ),
    (
        "y ~ x + d | firm + year^region + city",
        {"cluster": "region^year"},
        {"x": 0.113560562734, "d": 0.0574589758243},
        59,
    ),
    (
        "y ~ x + d | firm + year + city",
        {"cluster": ["firm", "year", "city"]},
        {"x": 0.113634225783, "d": 0.081947018431},
        6,
    ),
    ("y ~ x | d ~ z1", {"cluster": ["firm", "city"]}, {"d": 0.0867159670264, "x": 0.138432448904}, 6),
]


@pytest.mark.parametrize(("formula", "settings", "errors", "df"), FIXEST)
@pytest.mark.parametrize("kind", ["pandas", "files", "dask"])
def test_errors_are_those_of_fixest(formula, settings, errors, df, kind, tmp_path):
    result = regress(source_of(kind, ROWS, tmp_path), formula, **settings)
    assert {name: result.bse[name] for name in errors} == pytest.approx(errors, rel=1e-8)
    assert result.df_inference == (result.df_resid if result.cov_type == "HAC" else df)  # fixest takes n − 1


def test_sargans_statistic_is_that_of_fixest():
    assert regress(ROWS, "y ~ x | firm + year | d ~ z1 + z2").sargan().statistic == pytest.approx(
        0.837759977851, rel=1e-8
    )


def test_text_keys_timestamps_gaps_and_several_targets():
    rows = ROWS.assign(
        firm=ROWS.firm.map("f{}".format).mask(ROWS.t % 50 == 0), x=ROWS.x.round(4) * 1e4 + 1.7e9
    )
    results = regress(rows, "y + v ~ x | firm + year", cluster="firm", missing="drop")
    for target, result in results.items():
        alone = regress(
            ROWS[ROWS.t % 50 > 0].assign(x=rows.x - 1.7e9), f"{target} ~ x | firm + year", cluster="firm"
        )
        assert result.bse == pytest.approx(alone.bse, rel=1e-11)
        assert (result.n_dropped, result.n_singletons) == (12, 2)


def test_residuals_are_those_of_a_fit_on_dummies():
    result, theirs = regress(ROWS, "y ~ x | firm + year"), smf.ols("y ~ x + C(firm) + C(year)", ROWS).fit()
    np.testing.assert_allclose(result.resid, theirs.resid.mask(ROWS.firm >= 100), atol=1e-9)
    np.testing.assert_allclose(result.fittedvalues, theirs.fittedvalues.mask(ROWS.firm >= 100), atol=1e-9)


def test_refusals():
    model = fit(ROWS, formula="y ~ x | firm + year")
    with pytest.raises(StreamolsError, match="not those that were learned"):
        model.result("HC1", data=ROWS.assign(year=ROWS.year.mask(ROWS.t == 9, 2001)))
    for ask in lambda: model.result("HC3", data=ROWS), lambda: model.result(data=ROWS).influential():
        with pytest.raises(StreamolsError, match="which fixed effects hide"):
            ask()


def test_an_event_study_is_that_of_fixest():
    since = (ROWS.year - ROWS.year.min() - 3 - ROWS.firm % 3).clip(-3, 2).mask(ROWS.firm % 4 == 0, -1)
    study = regress(ROWS.assign(since=since), "y ~ C(since, Treatment(-1)) + x | firm + year", cluster="firm")
    names = [f"C(since, Treatment(-1))[T.{period}]" for period in (-3, -2, 0, 1, 2)]
    # feols(y ~ i(since, ref = -1) + x | firm + year, cluster = ~firm), and wald() of the first two
    assert [study.params[name] for name in names] == pytest.approx(
        [0.531277081017, 0.0746746804733, -1.18456025965, -0.161202540969, -0.0541406820413], rel=1e-8
    )
    assert [study.bse[name] for name in names] == pytest.approx(
        [0.777589998512, 0.79025128952, 0.900931051211, 0.673345406273, 0.724930123444], rel=1e-8
    )
    assert study.f_test(names[:2]).fvalue == pytest.approx(0.275363865723, rel=1e-8)


@pytest.mark.parametrize(
    ("cluster", "errors"),
    [
        (["region"], [0.0771140698363, 0.0479312477004]),
        (["region", "city"], [0.0854292368726, 0.0829647146135]),
    ],
)
def test_an_effect_within_another_counts_as_in_fixest(cluster, errors):
    """It looks for such nesting only if some way of clustering is not an effect."""
    groups = fit(ROWS, "y", model=Grouped(OLS(["x", "d"]), ["firm", "region", "year", "city"]))
    for result in (
        regress(ROWS, "y ~ x + d | firm + region + year", cluster=cluster),
        groups.within(cluster=cluster, effects=["firm", "region", "year"]),
    ):
        assert list(result.bse.values()) == pytest.approx(errors, rel=1e-8)


@pytest.mark.parametrize("effects", ["", "| firm + year"])
def test_fitted_values_with_instruments_are_predictions(effects):
    result = regress(ROWS, f"y ~ x {effects} | d ~ z1 + z2")
    np.testing.assert_allclose(result.fittedvalues, result.predict_many(ROWS), atol=1e-9)
    np.testing.assert_allclose(result.resid, ROWS.y - result.fittedvalues, atol=1e-9)


@pytest.mark.parametrize("settings", [{"cluster": "k"}, {"cov_type": "DK", "lags": 1, "time": "k"}])
def test_a_row_that_lacks_its_cluster_stays_out_of_every_pass(settings):
    rows = ROWS.assign(k=ROWS.year.mask(ROWS.t % 9 == 0))
    result, theirs = regress(rows, "y ~ x", missing="drop", **settings), smf.ols("y ~ x", rows.dropna()).fit()
    np.testing.assert_allclose(result.resid, theirs.resid.reindex(rows.index), atol=1e-9)
    assert result.refit(cov_type="HC1").bse == pytest.approx(dict(theirs.HC1_se), rel=1e-9)


@pytest.mark.parametrize(
    ("formula", "settings", "cause"),
    [
        ("y - v ~ x", {}, "arithmetic inside I"),
        ("(y * y) ~ x", {}, "arithmetic inside I"),
        ("y ~ x + z1 | d ~ z1", {}, "'z1' is among the features"),
        ("y ~ x", {"cov_type": "DK", "lags": 1, "time": "month"}, "order in time is unclear"),
        ("y ~ x", {"cov_type": "DK", "lags": 12, "time": "year"}, "fewer than the 12 times"),
        ("y ~ x", {"lags": 600}, "fewer than the 600 times"),
        ("y ~ x", {"where": ROWS.year > 2005}, "where takes SQL text"),
        ("y ~ x", {"weights": ROWS.w}, "name of a column, not a Series"),
        ("y ~ x", {"cluster": ROWS.firm}, "name of a column, not a Series"),
    ],
)
def test_mistakes_are_named(formula, settings, cause):
    with pytest.raises(StreamolsError, match=cause):
        regress(
            ROWS.assign(
                month=ROWS.region.map(
                    ["2001-Jan", "2001-Feb", "2001-Mar", "2001-Apr", "2001-May"].__getitem__
                )
            ),
            formula,
            **settings,
        )


def test_a_formula_gives_effects_to_groups_and_folds():
    groups = fit(ROWS, formula="y ~ x | year", model=Grouped(OLS(), "region"))
    assert groups[1].weights["x"] == pytest.approx(
        smf.ols("y ~ x + C(year)", ROWS[ROWS.region == 1]).fit().params.x
    )
    with pytest.raises(StreamolsError, match=r"write them as C\(...\)"):
        fit(ROWS, formula="y ~ x | year", folds=3).cross_validate()


@pytest.mark.parametrize("effects", ["firm", "firm + year"])
def test_a_target_that_the_effects_explain_is_not_taken_for_other_data(effects):
    rows = ROWS.assign(y=np.sin(ROWS.firm))
    result = regress([rows[:300], rows[300:]], f"y ~ x | {effects}", cluster="firm")
    assert result.params == pytest.approx({"x": 0}, abs=1e-14)
    assert np.nanmax(abs(result.resid)) < 1e-14
