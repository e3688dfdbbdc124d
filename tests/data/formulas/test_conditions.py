"""Comparisons with text, and & and | on whole numbers."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from reference import learned

from streamols import OLS, DataError, fit, from_bytes
from streamols.data.formulas.formula import Formula

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "arm": RANDOM.choice(["treated", "control", "other"], 60),
        "flags": RANDOM.integers(0, 8, 60),
        "a": RANDOM.random(60) < 0.6,
        "b": RANDOM.random(60) < 0.6,
        "x": RANDOM.normal(size=60),
        "y": RANDOM.normal(size=60),
    }
)
TABLES = {
    "pandas": lambda data: data,
    "categorical": lambda data: data.astype({"arm": "category"}),
    "polars": pl.from_pandas,
    "enum": lambda data: pl.from_pandas(data).cast({"arm": pl.Enum(["control", "other", "treated"])}),
    "pyarrow": pa.Table.from_pandas,
    "lists": lambda data: data.to_dict("list"),
}


def by_row(model, data):
    for row in data.to_dict("records"):
        model.learn_one(row, row["y"])
    return model


@pytest.mark.parametrize(
    "terms",
    [
        'I(arm == "treated")',
        "x * I('treated' != arm)",
        "I(x * (arm == 'other')) + np.where(arm != 'control', 2, x) + C(arm)",
        "I((arm == 'other') | (x > 0))",
        "I((flags & 4) > 0) + I(1 * (flags & 3))",
        "I(flags | 2 == 7)",
        "I(a & b) + I(a | (x > 0))",
    ],
)
def test_agrees_with_statsmodels_by_row_and_by_batch(terms):
    theirs = smf.ols(f"y ~ {terms}", DATA).fit()
    models = [learned(OLS(terms=terms), table(DATA), DATA.y.to_numpy()) for table in TABLES.values()]
    for model in [*models, from_bytes(by_row(OLS(terms=terms), DATA).to_bytes())]:
        assert list(model.result().params.values()) == pytest.approx(theirs.params.tolist(), rel=1e-10)
        np.testing.assert_allclose(model.predict_many(DATA), theirs.fittedvalues, rtol=1e-9)
        assert model.predict_one(DATA.iloc[0].to_dict()) == pytest.approx(theirs.fittedvalues[0])


def test_missing_text_is_missing_and_not_unequal():
    data, terms = DATA.assign(arm=DATA.arm.where(DATA.index % 10 > 0)), "I(arm != 'other')"
    whole = learned(OLS(terms=terms), data.dropna(), data.dropna().y)
    for learn in (by_row, lambda model, data: learned(model, data, data.y)):
        model = learn(OLS(terms=terms, missing="drop"), data)
        assert (model.weights, model.dropped) == (pytest.approx(whole.weights), {"arm": 6})
        assert math.isnan(model.predict_one({"arm": None}))
        with pytest.raises(DataError, match="column 'arm': the value is missing"):
            learn(OLS(terms=terms), data)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("I(flags == '4')", "compares it with the text '4', but it holds"),
        ("log(arm == 'other')", "infinite at arm = '"),
        ("I(flags & 4)", r"neither true nor false.*I\(\(flags & 4\) != 0\)"),
        ("I((log(x - 9) & 4) > 0)", "undefined at x = "),
        ("I((x & 4) > 0)", "undefined at x = "),
        ("I((flags + 2**53 & 1) > 0)", "undefined at flags = "),
    ],
)
def test_what_has_no_right_value_is_refused(terms, message):
    with pytest.raises(DataError, match=message):
        by_row(OLS(terms=terms), DATA)
    with pytest.raises(DataError, match=message):
        learned(OLS(terms=terms), DATA, DATA.y)


def test_a_compared_column_is_read_from_a_file_as_text(tmp_path):
    formula = 'y ~ x + I(arm == "treated")'
    assert (Formula(formula).columns, Formula(formula).numbers) == (("x", "arm", "y"), ("x", "y"))
    DATA.to_csv(tmp_path / "data.csv", index=False)
    expected = smf.ols(formula, DATA).fit().params.tolist()
    assert list(fit(tmp_path / "data.csv", formula=formula).result().params.values()) == pytest.approx(
        expected
    )


def test_the_target_may_be_a_comparison_with_text(tmp_path):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    slope = np.polyfit(DATA.x, DATA.arm == "treated", 1)[0]
    for source in (tmp_path / "data.csv", DATA):
        assert fit(source, formula='I(arm == "treated") ~ x').weights == {"x": pytest.approx(slope)}
