"""What users write out of habit from statsmodels, R and pandas."""

import datetime as dt
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

from streamols import OLS, DataError, StreamolsError, fit, load, regress
from streamols.data.formulas import formula as parser

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=12), "y": RNG.normal(size=12), "arm": ["old", "new", "both"] * 4})
DAYS = pd.date_range("2023-12-28", periods=12)


def listed_as(*levels, rows=ROWS):
    return rows.assign(arm=pd.Categorical(rows.arm, levels))


@pytest.mark.parametrize("formula", ["y ~ arm", "y ~ C(arm) * x"])
def test_a_categorical_keeps_the_order_of_its_categories(formula, tmp_path):
    rows = listed_as("old", "new", "both")
    expected = smf.ols(formula, rows).fit().params.to_dict()
    (fit(rows[:1], formula=formula) + fit(rows[1:], formula=formula)).save(tmp_path / "model")
    for params in regress(rows, formula).params, load(tmp_path / "model").result().params:
        assert list(params) == list(expected)
        assert params == pytest.approx(expected)


def test_an_unused_category_leaves_no_name(tmp_path):
    fit(listed_as("old", "unheard of", "new", "both"), formula="y ~ arm").save(tmp_path / "model")
    assert b"unheard of" not in (saved := (tmp_path / "model").read_bytes())
    assert b"both" in saved


def test_unordered_categoricals_that_disagree_are_sorted():
    orders = ("old", "new", "both"), ("new", "old", "both"), ("old", "new", "both")
    a, b, c = (fit(listed_as(*order), formula="y ~ arm") for order in orders)
    for total in a + b, b + a, a + b + c, a + (c + b):
        assert list(total.weights) == ["arm[T.new]", "arm[T.old]"]


@pytest.mark.parametrize("condition", ["day >= '2024-01-01'", "'2023-12-31T12:00' < day"])
@pytest.mark.parametrize(
    "days",
    [DAYS, DAYS.date, DAYS.strftime("%Y-%m-%d"), DAYS.tz_localize("Asia/Tokyo"), DAYS.as_unit("ns")],
    ids=["datetimes", "dates", "text", "zoned", "nanoseconds"],
)
def test_a_time_compares_with_iso_text(days, condition, tmp_path):
    rows, slope = ROWS.assign(day=days), ROWS.y[4:].mean() - ROWS.y[:4].mean()
    pl.from_pandas(rows).write_parquet(tmp_path / "rows.parquet")
    rows.assign(day=DAYS).to_csv(tmp_path / "rows.csv")
    by_row = OLS(terms=f"I({condition})")
    for row in rows.to_dict("records"):
        by_row.learn_one(row, row["y"])
    sources = rows, pl.from_pandas(rows), tmp_path / "rows.parquet", tmp_path / "rows.csv"
    for model in by_row, *(fit(source, formula=f"y ~ I({condition})") for source in sources):
        assert model.weights == pytest.approx({f"I({condition})[T.True]": slope})


def test_a_time_is_both_a_trend_and_a_break(tmp_path):
    (rows := ROWS.assign(day=DAYS)).to_csv(tmp_path / "rows.csv")
    expected = regress(ROWS.assign(t=np.arange(12)), "y ~ t + I(t >= 4)").ssr
    for source in rows, tmp_path / "rows.csv":
        assert regress(source, "y ~ day + I(day >= '2024-01-01')").ssr == pytest.approx(expected)


def test_iso_text_names_a_level_that_is_a_date():
    rows = ROWS.assign(day=[dt.date(2024, 1, n) for n in (1, 2, 3)] * 4)
    means = rows.groupby("day").y.mean().to_numpy()
    weights = fit(rows, formula="y ~ C(day, Treatment('2024-01-02'))").weights
    assert list(weights.values()) == pytest.approx(means[[0, 2]] - means[1])
    (slope,) = fit(rows, formula="y ~ I(day == '2024-01-02')").weights.values()
    assert slope == pytest.approx(means[1] - means[[0, 2]].mean())


@pytest.mark.parametrize("condition", ["x > '2024-01-01'", "arm > '2024-01-01'", "day > '2024-01-01T00:00Z'"])
def test_only_a_time_of_the_same_kind_compares_with_one(condition):
    with pytest.raises(DataError, match="compares it with the text"):
        regress(ROWS.assign(day=DAYS), f"y ~ I({condition})")


def test_functions_have_their_names_from_r():
    ours = regress(ROWS, "y ~ asinh(x) + pmax(x, 0) + ifelse(x > 0, 1, 3)")
    columns = ROWS.assign(a=ROWS.x.map(math.asinh), b=ROWS.x.clip(0), c=3 - 2 * (ROWS.x > 0))
    assert list(ours.params.values()) == pytest.approx(
        smf.ols("y ~ a + b + c", columns).fit().params.tolist()
    )


def test_a_restriction_is_spelt_as_the_formula_is():
    rows = ROWS.assign(**{"unit price": ROWS.x**3})
    result = regress(rows, "y ~ I(x**2) + C(arm,Treatment('old')) + `unit price` + x")
    for written, name in [
        ("I(x**2) = 0", "I(x ** 2)"),
        ("I( x ** 2 )", "I(x ** 2)"),
        ("2*(I(x**2) - x) + 2*x", "I(x ** 2)"),
        ("`unit price` = 0", "unit price"),
        ("C(arm,Treatment('old'))[T.new] = 0", "C(arm, Treatment('old'))[T.new]"),
    ]:
        assert result.t_test(written).pvalue == pytest.approx(result.pvalues[name])
    with pytest.raises(StreamolsError, match="has no"):
        result.t_test("I(x**3) = 0")


def test_a_formula_is_parsed_once(monkeypatch):
    texts, read = [], parser.read_factor
    monkeypatch.setattr(
        parser, "read_factor", lambda text, words: texts.append(words.unmasked(text)) or read(text, words)
    )
    for _ in range(2):
        regress(ROWS, "y ~ I(x + 17.5)", cluster="arm").summary()
    assert texts.count("I(x + 17.5)") == 1
