"""fixest's i(period, treat, ref=5), and its picture."""

import numpy as np
import pandas as pd
import pytest
from panels import panel, source_of

from streamols import OLS, StreamolsError, fit, load, regress

ROWS = panel().drop_duplicates(["firm", "year"]).assign(treat=lambda rows: 1.0 * (rows.firm % 2))
TERM, YEARS = "i(year, treat, ref=2005)", [year for year in range(2001, 2013) if year != 2005]
NAMES = [f"year::{year}:treat" for year in YEARS]
BY_HAND = ROWS.assign(**{f"e{year}": ROWS.treat * (ROWS.year == year) for year in YEARS})
DUMMIES = " + ".join(f"e{year}" for year in YEARS)


@pytest.mark.parametrize("kind", ["pandas", "files", "batches"])
def test_it_has_pyfixests_names_and_numbers(kind, tmp_path):
    rows = ROWS.assign(treat=ROWS.treat > 0) if kind == "files" else ROWS
    result = regress(source_of(kind, rows, tmp_path), f"y ~ {TERM} + x | firm + year", cluster="firm")
    assert result.names == [*NAMES, "x"]
    # From pyfixest 0.60.
    recorded = {"year::2004:treat": (-0.81840463, 1.58612727), "year::2006:treat": (1.30627242, 1.60415001)}
    for name, figures in recorded.items():
        assert (result.params[name], result.bse[name]) == pytest.approx(figures, rel=1e-6)
    assert result.f_test(TERM).df_num == 11
    assert result.t_test("year::2004:treat = 0").pvalue == pytest.approx(result.pvalues["year::2004:treat"])


@pytest.mark.parametrize(
    "formula",
    ["y ~ {}", "y ~ 0 + {} + C(city)", "y ~ treat + {}", "y ~ {} | firm | d ~ z1", "v + y ~ x + {} | year"],
)
def test_the_reference_is_left_out_whatever_the_other_terms(formula):
    ours, theirs = (regress(BY_HAND, formula.format(terms), cov_type="HC1") for terms in (TERM, DUMMIES))
    ours, theirs = (result["y"] if isinstance(result, dict) else result for result in (ours, theirs))
    assert ours.rank == theirs.rank
    assert [ours.bse[name] for name in NAMES] == pytest.approx([theirs.bse[f"e{year}"] for year in YEARS])


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("i(region)", ["Intercept", "region::1", "region::2", "region::3", "region::4"]),
        ("0 + i(region, ref=2)", ["region::0", "region::1", "region::3", "region::4"]),
        ("0 + i(region, city == 'a')", [f"region::{n}:city == 'a'" for n in range(5)]),
    ],
)
def test_other_forms(terms, names):
    assert regress(panel(), f"y ~ {terms}").names == names


def test_it_learns_by_row_and_is_saved(tmp_path):
    model, expected = OLS(terms=TERM), regress(BY_HAND, f"y ~ {DUMMIES}")
    for row in ROWS.to_dict("records"):
        model.learn_one(row, row["y"])
    model.save(tmp_path / "m.ols")
    assert list(load(tmp_path / "m.ols").predict_many(ROWS)) == pytest.approx(expected.fittedvalues)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ("i(year, treat, ref=1999)", "no fitted row has 1999"),
        ("i(year, treat, 2005)", "i takes"),
        ("i(year, ref=[2001, 2002])", "one reference"),
        ("i(year, keep=2001)", "only 'ref'"),
        ("i(year) + i(year, ref=2002)", "the same names"),
        ("i(year, city)", "city"),
        ("x | i(year, treat)", "a fixed effect is a column"),
        ("log(i(year))", "cannot be an argument"),
    ],
)
def test_what_it_cannot_mean_is_refused(terms, words):
    with pytest.raises(StreamolsError, match=words):
        regress(ROWS, f"y ~ {terms}")


@pytest.fixture
def plots():
    pytest.importorskip("matplotlib").use("agg")
    from streamols import plots

    yield plots
    plots.pyplot.close("all")


@pytest.mark.parametrize("term", [TERM, "C(year, Treatment(2005)):treat"])
def test_the_picture_has_time_across_and_the_reference_at_0(plots, term):
    expected = regress(BY_HAND, f"y ~ {DUMMIES} | firm + year", cluster="firm")
    (panel,) = plots.event_study(regress(ROWS, f"y ~ {term} | firm + year", cluster="firm"), alpha=0.1).axes
    points, bars = (
        panel.lines[0].get_xydata(),
        [bar for bar in panel.collections[0].get_segments() if len(bar)],
    )
    assert np.delete(points, 4, axis=0) == pytest.approx(np.c_[YEARS, list(expected.params.values())])
    assert np.array(bars)[:, :, 1] == pytest.approx(np.array(list(expected.conf_int(0.1).values())))
    assert panel.lines[-1].get_xydata().tolist() == [[2005, 0]]


def test_the_picture_takes_dates_and_needs_one_term_with_a_reference(plots):
    rows = ROWS.assign(day=pd.to_datetime(ROWS.year.astype(str)))
    both = regress(rows, "y ~ i(day, treat, ref='2005-01-01') + i(city, ref='c')")
    assert plots.event_study(both, "i(day,treat,ref='2005-01-01')").axes[0].get_xlabel() == "day"
    assert plots.event_study(both, "i(city, ref='c')").axes[0].lines[-1].get_xydata().tolist() == [[2, 0]]
    for result, words in (
        (both, "choose one"),
        (fit(rows, "y", features=["x"]).result(), "needs a term"),
        (regress(rows, "y ~ C(year, Treatment(2005)):treat"), "estimates its baseline"),
    ):
        with pytest.raises(StreamolsError, match=words):
            plots.event_study(result)
