"""Errors from a second pass, against statsmodels and sums written out in numpy."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from panels import panel, source_of
from reference import exact_fit, learned

from streamols import OLS, DataError, DecayingOLS, Grouped, StreamolsError, fit, regress
from streamols.covariance import second_pass, sums

ROWS = panel()
FORMULA = "y ~ x + d + C(city)"
ERRORS = {
    "HC0": ({"cov_type": "HC0"}, {"cov_type": "HC0"}),
    "HC1": ({"cov_type": "HC1"}, {"cov_type": "HC1"}),
    "HC2": ({"cov_type": "HC2"}, {"cov_type": "HC2"}),
    "HC3": ({"cov_type": "HC3"}, {"cov_type": "HC3"}),
    "cluster": ({"cluster": "firm"}, {"cov_type": "cluster", "cov_kwds": {"groups": ROWS.firm}}),
    "pair": (
        {"cluster": "region^year"},
        {"cov_type": "cluster", "cov_kwds": {"groups": ROWS.region * 9999 + ROWS.year}},
    ),
    "HAC": ({"lags": 7}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 7}}),
    "long HAC": ({"lags": 250}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 250}}),
    "timed HAC": ({"lags": 3, "time": "t"}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}}),
    "DK": (
        {"cov_type": "DK", "lags": 2, "time": "year"},
        {
            "cov_type": "hac-groupsum",
            "cov_kwds": {"maxlags": 2, "time": ROWS.year.to_numpy() - 2001, "use_correction": "cluster"},
        },
    ),
}


@pytest.fixture(autouse=True)
def centring(monkeypatch):
    """These rows are too few for it by default. HC2, HC3 and collinear columns are whitened even so."""
    monkeypatch.setattr(sums, "_WORTH_CENTRING", 0)


def assert_same_errors(result, theirs):
    assert result.bse == pytest.approx(dict(theirs.bse), rel=1e-10)


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("kind", ["pandas", "lazy", "batches", "files", "dask"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_errors_are_those_of_statsmodels(errors, kind, weights, tmp_path):
    ours, theirs = ERRORS[errors]
    result = regress(source_of(kind, ROWS, tmp_path), FORMULA, weights=weights, **ours)
    assert_same_errors(result, smf.wls(FORMULA, ROWS, weights=ROWS.w if weights else 1.0).fit(**theirs))


@pytest.mark.parametrize("errors", ["HC3", "cluster", "HAC", "DK"])
def test_many_pieces_on_several_threads(errors, monkeypatch):
    monkeypatch.setattr(second_pass, "_PIECE_CELLS", 1)
    rows = pd.concat([ROWS] * 300, ignore_index=True)
    ours, theirs = ERRORS[errors]
    repeated = {k: np.tile(v, 300) if np.ndim(v) else v for k, v in theirs.get("cov_kwds", {}).items()}
    expected = smf.ols("y ~ x + d", rows).fit(cov_type=theirs["cov_type"], cov_kwds=repeated)
    assert_same_errors(regress(rows, "y ~ x + d", **ours), expected)


@pytest.mark.parametrize("errors", ["HC1", "HC2", "HC3", "cluster", "DK"])
def test_frequency_weights_are_repeated_rows(errors):
    repeated = ROWS.loc[ROWS.index.repeat(ROWS.w.astype(int))]
    result = regress(ROWS, FORMULA, weights="w", weighting="frequency", **ERRORS[errors][0])
    assert result.bse == pytest.approx(regress(repeated, FORMULA, **ERRORS[errors][0]).bse, rel=1e-12)


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("kind", ["pandas", "files", "dask"])
def test_rows_that_do_not_count_are_passed_over(errors, kind, tmp_path):
    rows, ours = ROWS.astype({"firm": float, "year": float, "t": float}), ERRORS[errors][0]
    for step, name in enumerate(["x", "y", "city", "w", "firm", "year", "t"], 31):
        rows.loc[step::step, name] = None
    rows.loc[::41, "w"] = 0.0
    needed = {"cluster": ["firm"], "pair": ["year"], "timed HAC": ["t"], "DK": ["year"]}.get(errors, [])
    kept = rows.query("region > 0").dropna(subset=["x", "y", "city", "w", *needed])
    result = regress(
        source_of(kind, rows, tmp_path), FORMULA, weights="w", missing="drop", where="region > 0", **ours
    )
    assert result.bse == pytest.approx(regress(kept[kept.w > 0], FORMULA, weights="w", **ours).bse, rel=1e-11)
    assert result.n_dropped == (rows.region > 0).sum() - len(kept)
    assert set(needed) <= result.dropped.keys()


@pytest.mark.parametrize("kind", ["pandas", "batches", "dask"])
@pytest.mark.parametrize("ways", [["firm", "year"], ["firm", "year", "city"]])
def test_several_ways_equal_the_one_pass_errors(ways, kind, tmp_path):
    groups = learned(Grouped(OLS(["x", "d"]), ways), ROWS, ROWS.y)
    result, expected = (
        regress(source_of(kind, ROWS, tmp_path), "y ~ x + d", cluster=ways),
        groups.pooled("cluster", ways),
    )
    assert result.bse == pytest.approx(expected.bse, rel=1e-11)
    assert (result.df_inference, result.notes) == (expected.df_inference, expected.notes)


def test_a_timestamp_and_a_tight_fit_keep_their_digits():
    t = 1.7e9 + np.arange(200.0)
    y = 3 * t + np.sin(t) * 1e-3 * (1 + np.arange(200) / 50)
    truth = exact_fit(t, y).exact_params

    e = np.array([float(Fraction(b) - truth[0] - truth[1] * Fraction(a)) for a, b in zip(t, y, strict=True)])
    centred = t - t.mean()
    expected = np.sqrt((centred * e) @ (centred * e)) / (centred @ centred)
    assert regress({"t": t, "y": y}, "y ~ t", cov_type="HC0").bse["t"] == pytest.approx(expected, rel=1e-13)
    assert regress({"t": t, "y": 2 * t}, "y ~ t", cov_type="HC3").params["t"] == 2


def test_a_model_reads_its_data_again_and_its_refits_do_too():
    theirs = smf.wls("d ~ z1", ROWS, weights=ROWS.w).fit(cov_type="HC3")
    by_fit = fit(ROWS, "y", features=["d", "z1"], weights="w", model=OLS(fourth_moments=True))
    by_batch = learned(OLS(), ROWS[["d", "z1"]], ROWS.y, ROWS.w)
    for result in by_fit.result("HC3", data=ROWS), by_batch.result("HC3", data=ROWS, weights="w"):
        assert_same_errors(result.refit(target="d"), theirs)
    assert by_fit.result(data=ROWS).het_white() == by_fit.result().het_white()
    assert by_fit.result(data=ROWS).refit(cov_type="HC1").bse == pytest.approx(
        by_fit.result("HC1").bse, rel=1e-13
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows[1:], "599 rows to fit, but 600 were learned"),
        (lambda rows: pd.concat([rows, rows[:1]]), "601 rows"),
        (lambda rows: rows.assign(y=rows.y + 1e-4 * (rows.t == 5)), "not those that were learned"),
        (lambda rows: rows.assign(x=rows.x + 1e-4 * (rows.t == 5)), "not those that were learned"),
        (lambda rows: rows.assign(y=rows.y[::-1].to_numpy()), "not those that were learned"),
        (lambda rows: rows.assign(city=rows.city.mask(rows.t == 5, "new")), "not those that were learned"),
        (lambda rows: rows.assign(x=rows.x.mask(rows.t == 5, np.inf)), "row 5.*not finite"),
        (lambda rows: rows.assign(firm=rows.firm.mask(rows.t == 5)), "no value for 'firm'"),
        (lambda rows: rows.drop(columns="firm"), "no column 'firm'"),
        (lambda rows: iter([rows]), "cannot be read a second time.*fourth_moments"),
    ],
)
def test_other_rows_are_refused(change, words):
    model = fit(ROWS, formula=FORMULA, missing="drop")
    assert model.result(cluster="firm", data=ROWS[::-1]).df_inference == ROWS.firm.nunique() - 1
    with pytest.raises(StreamolsError, match=words):
        model.result(cluster="firm", data=change(ROWS))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cov_type": "cluster"}, "needs the column of clusters"),
        ({"cov_type": "HC1", "cluster": "firm"}, "different standard errors"),
        ({"cov_type": "HAC"}, "longest lag"),
        ({"cov_type": "DK", "lags": 1}, "column of times"),
        ({"cov_type": "HC1", "lags": 1}, "lags and time are for"),
        ({"lags": -1}, "whole number"),
        ({"lags": 1, "time": "year"}, "share a time.*DK"),
        ({"lags": 1, "time": "city", "cov_type": "DK"}, "order in time is unclear"),
        ({"lags": 1, "weights": "w", "weighting": "frequency"}, "copies of a row"),
        ({"cov_type": "HC9"}, "cov_type must be"),
    ],
)
def test_settings_that_do_not_fit_together(settings, words):
    with pytest.raises(StreamolsError, match=words):
        regress(ROWS, FORMULA, **settings)


def test_other_refusals():
    stream = iter([ROWS])
    with pytest.raises(StreamolsError, match="needs a second pass"):
        regress(stream, FORMULA, cov_type="HC3")
    with pytest.raises(StreamolsError, match="needs a second pass"):
        _ = regress(iter([ROWS]), FORMULA).resid
    with pytest.raises(StreamolsError, match="needs a second pass"):
        fit(ROWS, formula=FORMULA).result("HC3")
    with pytest.raises(StreamolsError, match="no second pass"):
        fit(ROWS, formula=FORMULA, model=DecayingOLS(9)).result("HC1", data=ROWS)
    with pytest.raises(DataError, match=r"row 5, column 'firm'.*missing"):
        regress(ROWS.assign(firm=ROWS.firm.mask(ROWS.t == 5)), FORMULA, cluster="firm")


@pytest.mark.parametrize("kind", ["pandas", "files", "dask"])
def test_residuals_and_influence(kind, tmp_path):
    rows = ROWS.assign(x=ROWS.x.mask(ROWS.t == 2), y=ROWS.y + 40 * (ROWS.t == 400))
    result, theirs = (
        regress(source_of(kind, rows, tmp_path), FORMULA, missing="drop"),
        smf.ols(FORMULA, rows).fit(),
    )
    np.testing.assert_allclose(result.resid, theirs.resid.reindex(rows.index), atol=1e-12)
    np.testing.assert_allclose(result.fittedvalues, theirs.fittedvalues.reindex(rows.index), atol=1e-12)
    expected = theirs.get_influence().summary_frame().nlargest(5, "cooks_d")
    table = result.influential(5, "pandas")
    ours = table[["cooks_d", "leverage", "student_resid"]]
    np.testing.assert_allclose(ours, expected[["cooks_d", "hat_diag", "student_resid"]], rtol=1e-10)
    assert table.row[0] == (68 if kind == "files" else 400)
    assert table.origin[0].endswith("b.parquet") == (kind == "files")


def test_any_width():
    X = np.random.default_rng(0).normal(size=(900, 121))
    rows = pd.DataFrame(X).add_prefix("x").rename(columns={"x120": "y"})
    theirs = sm.OLS(rows.y, sm.add_constant(X[:, :-1])).fit(cov_type="HC3")
    assert list(fit(rows, "y").result("HC3", data=rows).bse.values()) == pytest.approx(
        list(theirs.bse), rel=1e-11
    )


def test_notes_on_a_file_come_once(tmp_path, caplog):
    (tmp_path / "titled.csv").write_text("Sales\n\n" + ROWS.to_csv(index=False))
    regress(tmp_path / "titled.csv", FORMULA, cov_type="HC1")
    assert len(caplog.records) == 1
