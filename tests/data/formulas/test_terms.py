"""Terms against statsmodels' formula interface: names, order and values."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy import log, sqrt  # noqa: F401 (statsmodels looks them up here)

from streamols import OLS, from_bytes

FORMULAS = [
    "1",
    "x",
    "x + z - 1",
    "log(x) + I(x**2) + C(g) + x:z",
    "np.log(x) + sqrt( x+1 ) + I(-z*1e-1/(x+2)) + np.maximum(z,0) + I(x**-1.5)",
    "C(g)",
    "0 + C(g)",
    "-1 + C(g) + C(h)",
    "C(g) + C(k) + C(f) + 0 + 1",
    "C(g)*C(h)",
    "C(g):C(h)",
    "C(g):C(h) - 1",
    "C(g) + C(g):C(h)",
    "C(h) + C(g):C(h)",
    "C(g)/C(h)",
    "C(g)/x",
    "(C(g) + C(h))/x",
    "C(g):C(h):flag",
    "C(g):C(h):flag + C(h):flag + C(g)",
    "C(g)*C(h)*flag - C(g):C(h)",
    "x:C(g)",
    "C(g):x + z",
    "x*C(g)",
    "z + x:C(g):C(h) + C(h)",
    "z:x + x:z + x:C(h):z",
    "(x + z + C(h))**2",
    "(x + z + C(h) + flag)**3 - x:z",
    "(x + z):(C(g) + C(h))",
    "C(g, Treatment('c')) + x",
    'C(g, Treatment(reference="b"))*C(k, Treatment(10))',
    "0 + C(g, Treatment('c'))",
    "flag + x:flag",
    "I(z > 0) + C(np.floor(x)) + I((z > 1) & (x < 2)):x",
    "np.where(z > 0, z, 0) + np.sin(2*np.pi*x) + np.clip(z, -1, 1)",
    "Q('unit price') + C(Q('the city'))",
    "bs(x, knots=[1.5, 2], lower_bound=0, upper_bound=4)",
    "C(h)*bs(x, knots=(2,), degree=2, lower_bound=0, upper_bound=4):flag",
]


@pytest.fixture(scope="module")
def data():
    random, n = np.random.default_rng(5), 400
    frame = pd.DataFrame(
        {
            "x": random.uniform(0.5, 3.5, n),
            "z": random.normal(size=n),
            "g": random.choice(["c", "a", "b", "B"], n),
            "h": random.choice(["u10", "u2", "v"], n),
            "k": random.choice([10, 2, -1], n),
            "f": random.choice([0.5, 2.0], n),
            "flag": random.random(n) < 0.5,
            "unit price": random.normal(size=n),
            "the city": random.choice(["Oslo", "Rome"], n),
            "w": random.uniform(0.5, 2, n),
        }
    )
    return frame.assign(y=frame.x + (frame.g == "a") + random.normal(size=n))


def assert_matches(model, expected):
    result = model.result()
    assert list(result.params) == list(expected.params.index)
    np.testing.assert_allclose(list(result.params.values()), expected.params, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(list(result.bse.values()), expected.bse, rtol=1e-7)
    assert (result.nobs, result.df_resid) == (expected.nobs, expected.df_resid)


def learned(terms, X, y, w=None, **settings):
    model = OLS(terms=terms, **settings)
    model.learn_many(X, y, w)
    return model


@pytest.mark.parametrize("terms", FORMULAS)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table, lambda f: f.to_dict("list")])
def test_a_batch_matches_statsmodels(data, terms, convert):
    expected, model = smf.ols(f"y ~ {terms}", data).fit(), learned(terms, convert(data), data.y)
    assert_matches(model, expected)
    np.testing.assert_allclose(
        np.asarray(model.predict_many(convert(data))), expected.fittedvalues, atol=1e-8
    )


@pytest.mark.parametrize("terms", FORMULAS)
def test_rows_match_statsmodels_with_predictions_between(data, terms):
    expected, model = smf.wls(f"y ~ {terms}", data, weights=data.w).fit(), OLS(terms=terms)
    rows = data.sort_values(["g", "h"], ascending=False).to_dict("records")  # the baselines come last
    for n, row in enumerate(rows):
        if n % 7 == 0:
            model.predict_one(row)
        model.learn_one(row, row["y"], row["w"])
    assert_matches(model, expected)
    predictions = [model.predict_one(row) for row in data.to_dict("records")]
    np.testing.assert_allclose(predictions, expected.fittedvalues, atol=1e-8)


@pytest.mark.parametrize("terms", FORMULAS)
def test_saved_shards_with_different_levels_merge_in_any_order(data, terms):
    shards = [from_bytes(learned(terms, part, part.y).to_bytes()) for _, part in data.groupby(["g", "flag"])]
    expected = smf.ols(f"y ~ {terms}", data).fit()
    assert_matches(sum(shards), expected)
    assert_matches(sum(reversed(shards)), expected)


@pytest.mark.parametrize("terms", FORMULAS)
def test_rows_and_a_batch_agree_to_the_last_digit(data, terms):
    single = OLS(terms=terms)
    for row in data.to_dict("records"):
        single.learn_one(row, row["y"])
    assert single.weights == pytest.approx(learned(terms, data, data.y).weights, rel=1e-15, abs=0)


def test_random_sets_of_interactions_match_statsmodels(data):
    random, factors = np.random.default_rng(0), ["C(h)", "flag", "C(f)", "x", "z"]
    for _ in range(60):
        sizes = random.integers(1, 5, random.integers(1, 5))
        terms = " + ".join(":".join(random.choice(factors, size, replace=False)) for size in sizes)
        terms += random.choice(["", " - 1"])
        assert_matches(learned(terms, data, data.y), smf.ols(f"y ~ {terms}", data).fit())


@pytest.mark.parametrize(
    "convert",
    [
        lambda f: f.astype({"g": "category", "k": "category"}),
        lambda f: pa.table(f.astype({"g": "category", "k": "category"})),
        lambda f: pa.concat_tables(
            pa.table(part.astype({"g": "category", "k": "category"})) for part in (f[:9], f[9:])
        ),
    ],
)
def test_categorical_columns_are_categories(data, convert):
    expected = smf.ols("y ~ x*g + k", data.astype({"k": "category"})).fit()
    assert_matches(learned("x*g + k", convert(data), data.y), expected)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["unused", "B", "a", "b", "c"])])
def test_unused_polars_categories_are_ignored(data, dtype):
    frame = pl.from_pandas(data).cast({"g": dtype})
    assert_matches(learned("x*g", frame, frame["y"]), smf.ols("y ~ x*g", data).fit())


def test_fit_intercept_false_is_minus_one(data):
    expected = smf.ols("y ~ C(g) + x - 1", data).fit()
    assert_matches(learned("C(g) + x", data, data.y, fit_intercept=False), expected)


def test_raw_polynomials_are_powers(data):
    expected = smf.ols("y ~ x + I(x**2) + I(x**3)", data).fit().params
    params = learned("poly(x, 3, raw=True)", data, data.y).result().params
    assert list(params)[1:] == [f"poly(x, 3, raw=True)[{n}]" for n in range(3)]
    np.testing.assert_allclose(list(params.values()), expected, rtol=1e-8)


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_many_pieces_with_a_baseline_in_the_last(missing):
    random, n = np.random.default_rng(1), 140_000
    frame = pd.DataFrame(
        {"x": random.normal(size=n), "g": random.integers(1, 5, n), "y": random.normal(size=n)}
    )
    frame.loc[n - 20 :, "g"] = 0
    if missing == "drop":
        frame.loc[::1000, "x"] = np.nan
    model = learned("x*C(g)", frame, frame.y, missing=missing)
    assert_matches(model, smf.ols("y ~ x*C(g)", frame).fit())
    assert model.result().dropped == ({"x": 140} if missing == "drop" else {})


def test_each_prediction_is_that_of_the_rows_before_it(data):
    rows, model = data[:80].sort_values("g", ascending=False), OLS(terms="x + C(g)")
    for n, row in enumerate(rows.to_dict("records")):
        if n > 2:
            seen = row["g"] in set(rows.g[:n])
            expected = (
                smf.ols("y ~ x + C(g)", rows[:n]).fit().predict(rows[n : n + 1]).item() if seen else np.nan
            )
            assert model.predict_one(row) == pytest.approx(expected, nan_ok=True)
        model.learn_one(row, row["y"])
