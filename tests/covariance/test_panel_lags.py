"""Newey-West errors within a panel's units, and the automatic lag."""

import pytest
import statsmodels.formula.api as smf
from panels import panel, source_of

from streamols import StreamolsError, fit, regress

SERIES = panel()
ROWS = SERIES.drop_duplicates(["firm", "year"])  # unbalanced, with gaps, and in no order
PANEL = {"time": "year", "unit": "firm"}


# From fixest 0.14.2 in R: feols(formula, weights=..., vcov=NW(lags) ~ firm + year).
@pytest.mark.parametrize(
    ("formula", "options", "errors", "pvalue"),
    [
        ("y ~ x + d", {"lags": 2}, [0.13321274205959, 0.067255984025141], 1.9586863359599e-05),
        (
            "y ~ x + d | firm + year",
            {"lags": 3, "weights": "w"},
            [0.14487696032376, 0.078359735864279],
            4.5361910832214e-05,
        ),
        ("y ~ x + d | firm", {"lags": "auto"}, [0.13448523202129, 0.067529090329772], 2.6787502478278e-05),
    ],
)
@pytest.mark.parametrize("kind", ["files", "batches", "dask"])
@pytest.mark.sampled(2)
def test_it_has_fixests_numbers(kind, formula, options, errors, pvalue, tmp_path):
    result = regress(source_of(kind, ROWS, tmp_path), formula, **PANEL, **options)
    assert [result.bse["x"], result.bse["d"], result.pvalues["x"]] == pytest.approx(
        [*errors, pvalue], rel=1e-8
    )
    assert "within firm" in result.notes[0]
    assert "Gaps" not in result.summary()  # a year that one firm lacks still counts


def test_a_time_that_every_unit_lacks_closes_up():
    rows = ROWS[ROWS.year != 2005]
    ours, closed = (
        regress(rows.assign(year=year), "y ~ x", lags=2, **PANEL)
        for year in (rows.year, rows.year - (rows.year > 2005))
    )
    assert ours.bse == pytest.approx(closed.bse)
    assert "Gaps in year: 1" in ours.notes[1]


def test_a_model_takes_it_and_a_row_with_no_unit_is_dropped():
    rows = ROWS.assign(firm=ROWS.firm.mask(ROWS.t == 3))
    expected = fit(rows.dropna(), formula="y ~ x").result(lags=2, data=rows.dropna(), **PANEL)
    assert regress(rows, "y ~ x", lags=2, missing="drop", **PANEL).bse == pytest.approx(expected.bse)


def test_a_refit_with_driscoll_kraay_errors_forgets_the_units():
    expected = regress(ROWS, "y ~ x", cov_type="DK", lags=2, time="year")
    assert regress(ROWS, "y ~ x", lags=2, **PANEL).refit(cov_type="DK").bse == pytest.approx(expected.bse)


@pytest.mark.parametrize("time", [None, "t"])
def test_the_automatic_lag_of_a_series_is_statsmodels_own(time):
    theirs = smf.ols("y ~ x", SERIES).fit(cov_type="HAC", cov_kwds={"maxlags": None})
    assert regress(SERIES, "y ~ x", lags="auto", time=time).bse == pytest.approx(dict(theirs.bse))


def test_the_automatic_lag_of_driscoll_kraay_is_the_fourth_root():
    ours, given = (regress(SERIES, "y ~ x", cov_type="DK", lags=lags, time="t") for lags in ("auto", 4))
    assert (ours.bse, ours.notes) == (given.bse, given.notes)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (SERIES, {"lags": 2, **PANEL}, "of one unit share a time"),
        (ROWS, {"lags": 12, **PANEL}, "fewer than the 12 times"),
        (ROWS, {"lags": 2, "unit": "firm"}, "`unit` is for"),
        (ROWS, {"lags": 2, "cov_type": "DK", **PANEL}, "`unit` is for"),
        (ROWS, {"lags": "best"}, "lags"),
        (iter([ROWS]), {"lags": 2, **PANEL}, "`unit` needs a second pass"),
        (iter([ROWS]), {"lags": "auto"}, "auto'` needs a second pass"),
    ],
)
def test_the_rest_is_refused(source, options, words):
    with pytest.raises(StreamolsError, match=words):
        regress(source, "y ~ x", **options)
