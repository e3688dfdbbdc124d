"""Small inputs on which such tools fail, with the right values."""

import itertools
import math

import numpy as np
import pytest
from reference import B_X, B_Y, as_rows, exact_fit, fit_digits, learned, learned_by_row

from streamols import OLS, DataError, MergeError, StreamolsError

pytestmark = pytest.mark.filterwarnings("error")


def predicting_as_it_learns(model, X, y, w=None):
    for x, target in zip(as_rows(X), y, strict=True):
        model.predict_one(x)
        model.learn_one(x, target)
    return model


def in_shards(model, X, y):
    return learned(model.clone(), X[:2], y[:2]) + learned(model.clone(), X[2:], y[2:])


@pytest.fixture(params=[learned, learned_by_row, predicting_as_it_learns, in_shards])
def learn(request):
    return request.param


def exactly(value):
    return pytest.approx(value, rel=4e-16, abs=0)


def assert_is_b(model):
    result = model.result()
    assert (model.intercept, model.weights[0], model.sigma2, result.nobs) == (1.4, 0.8, 1.2, 5)
    assert (result.ssr, result.rsquared, result.bse[0] ** 2) == pytest.approx((3.6, 0.64, 0.12), rel=1e-15)


def test_b(learn):
    assert_is_b(learn(OLS(), B_X, B_Y))


def test_timestamps(learn):
    model = learn(OLS(), B_X + 1_700_000_000, B_Y)
    assert model.predict_one({0: 1_700_000_005}) == 5.4
    assert (model.intercept, model.weights[0], model.sigma2) == (-1359999998.6, 0.8, 1.2)


@pytest.mark.parametrize("power", [-400, -40, 290])
def test_units_do_not_matter(learn, power):
    result = learn(OLS(), B_X * 2.0**power, B_Y).result()
    assert (result.params[0], result.sigma2) == (0.8 * 2.0**-power, 1.2)
    assert result.params[0] / result.bse[0] == pytest.approx(0.8 / 0.12**0.5, rel=1e-15)


def test_a_tight_fit(learn):
    x = np.arange(1000.0)
    model = learn(OLS(), x, 3 + 2 * x + 2.0**-20 * np.tile([1, -1, -1, 1], 250))
    assert (model.intercept, model.weights[0]) == (3, 2)
    assert model.sigma2 == pytest.approx(1000 * 2.0**-40 / 998, rel=1e-13)


def test_a_constant_feature_is_aliased(learn):
    model = learn(OLS(), np.full(3, 0.1), np.array([1.0, 2, 6]))
    assert model.predict_one({0: 9.0}) == 3
    result = model.result()
    assert (result.aliased, model.weights, result.sigma2, result.df_resid) == ([0], {0: 0}, 7, 2)
    assert math.isnan(result.params[0])
    assert math.isnan(result.bse[0])


@pytest.mark.parametrize("z", [np.full(5, 7.0), 2 * B_X, B_X * 9 / 5 + 32, B_X / 3 + 1e9])
def test_a_redundant_feature_is_aliased(learn, z):
    model = learn(OLS(), np.c_[B_X, z], B_Y)
    assert model.predict_one({0: 5, 1: 0}) == 5.4
    assert (model.result().aliased, model.result().df_resid) == ([1], 3)
    assert_is_b(model)


@pytest.mark.parametrize("length", [6, 1000, 300_000])
@pytest.mark.parametrize("weighted", [False, True])
def test_what_counts_as_collinear_ignores_units_and_length(length, weighted):
    rng = np.random.default_rng(length)
    a, b, y = rng.normal(size=(3, length))
    start, two_valued = 1.7e9 + 1e3 * a, np.where(np.arange(length) % 3, 0.1, 0.7)
    spiked = np.where(np.arange(length) % 500, 1e3 + a, 0.3)
    w = rng.random(length) if weighted else None
    for columns in (
        [a, 1e9 * b, a + 1e9 * b],
        [b, 20 + 5 * a, (20 + 5 * a) * 9 / 5 + 32],
        [start, start + b, b],
        [a, two_valued, 3 * two_valued],
        [b, spiked, spiked / 3],
    ):
        assert learned(OLS(), np.column_stack(columns), y, w).result().aliased == [2]
    assert learned(OLS(), np.c_[a, a + 1e-12 * b], y, w).result().aliased == []


def test_a_tables_order_decides_which_column_goes_and_a_rows_does_not():
    for names in itertools.permutations(["x10", "x9"]):
        columns = dict.fromkeys(names, B_X)
        assert learned(OLS(), columns, B_Y).result().aliased == [names[1]]
        by_row = OLS()
        for x, y in zip(B_X, B_Y, strict=True):
            by_row.learn_one(dict.fromkeys(names, x), y)
        assert by_row.result().aliased == ["x10"]
        assert learned(OLS(features=["x10", "x9"]), columns, B_Y).result().aliased == ["x9"]


def test_a_constant_target(learn):
    result = learn(OLS(), B_X, np.full(5, 1e13 + 0.1)).result()
    assert (result.params, result.sigma2) == ({"Intercept": 1e13 + 0.1, 0: 0}, 0)
    assert math.isnan(result.rsquared)


def test_too_few_rows():
    model = OLS()
    assert (model.predict_one({"x": 1}), model.intercept, model.weights) == (0, 0, {})
    assert list(model.predict_many({"x": [1, 2]})) == [0, 0]
    assert math.isnan(model.result().params["Intercept"])
    for x, y, prediction in [(0, 1, 1), (1, 3, 11)]:
        assert math.isnan(model.sigma2)
        model.learn_one({"x": x}, y)
        assert model.predict_one({"x": 5}) == prediction
    assert math.isnan(model.sigma2)
    assert math.isnan(model.result().bse["x"])
    assert math.isnan(model.predict_dist_one({"x": 5}).sigma)


def test_empty_and_dropped_shards_in_any_order():
    shards = [
        OLS(missing="drop"),
        learned(OLS(missing="drop"), B_X, B_Y * np.nan),
        learned(OLS(missing="drop"), B_X, B_Y),
    ]
    for order in itertools.permutations(shards):
        assert_is_b(sum(order))
        assert sum(order).result().n_dropped == 5


def test_an_empty_batch():
    model = OLS()
    for rows in (slice(0, 2), slice(2, 2), slice(2, 5)):
        model.learn_many(B_X[rows], B_Y[rows])
    assert_is_b(model)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, None, "5", 1e200, 10**400, 1j, [1.0]])
def test_a_bad_row_changes_nothing(learn, bad):
    model = learn(OLS(), B_X, B_Y)
    for x, y, w, column in [
        ({0: 5.0}, bad, 1.0, "y"),
        ({0: bad}, 1.0, 1.0, 0),
        ({0: 1.0, "new": 1.0}, 1.0, bad, "w"),
    ]:
        with pytest.raises(DataError, match=f"column {column!r}"):
            model.learn_one(x, y, w)
    column = np.array([1.0, 2.0, 0.0], dtype=object)
    column[2] = bad
    with pytest.raises(DataError, match="row 2, column 'y'"):
        model.learn_many([[1.0], [2.0], [3.0]], column)
    assert_is_b(model)
    assert list(model.weights) == [0]


def test_huge_values_that_cancel_are_refused():
    model = learned_by_row(OLS(), np.c_[B_X, B_Y], B_Y)
    with pytest.raises(DataError, match="rescale"):
        model.learn_one({0: 1e200, 1: -1e200}, 0.0)


@pytest.mark.parametrize(
    ("x", "y", "w", "column"),
    [
        (B_X * 1e-200, B_Y, None, 0),
        ((B_X - 2) * 1e-200, B_Y, None, 0),
        (B_X, B_Y * 1e-170, None, "y"),
        (B_X, B_Y, np.full(5, 1e-300), 0),
    ],
)
def test_underflow_is_never_silent(x, y, w, column):
    model = learned_by_row(OLS(), x, y, w)
    for read in (lambda: model.predict_one({0: 1.0}), model.result):
        with pytest.raises(DataError, match=f"column {column!r}.*underflow"):
            read()


def test_a_tiny_value_among_others_is_fine():
    assert_is_b(learned(OLS(), B_X + 1e-300, B_Y))


def test_the_first_bad_row_of_a_large_batch_is_named():
    X, model = np.ones((2_000_000, 2)), learned(OLS(), B_X, B_Y)
    X[1_999_999, 0], X[1_500_001, 1] = np.inf, np.nan
    with pytest.raises(DataError, match="row 1500001, column 1: the value is missing"):
        model.learn_many(X, np.ones(len(X)))
    assert_is_b(model)


def test_dropping_rows():
    rng = np.random.default_rng(5)
    X, y, w = rng.normal(size=(3000, 2)), rng.normal(size=3000), rng.integers(3, size=3000) / 2
    X[::7, 0], y[::11], w[5], X[1024:1600, 1] = np.nan, np.nan, np.nan, np.nan
    whole = ~np.isnan(X.sum(axis=1) + y + w)
    for learn in (learned, learned_by_row):
        model = learn(OLS(missing="drop"), X, y, w)
        result = model.result()
        assert fit_digits(result, exact_fit(X[whole], y[whole], w[whole])) >= 14
        assert (result.n_dropped, result.nobs) == ((~whole).sum(), (w[whole] > 0).sum())
        assert result.dropped == {0: 429, 1: 576, "y": 273, "w": 1}
        assert math.isnan(model.predict_one({0: None, 1: 1.0}))
        assert (np.isnan(model.predict_many(X)) == np.isnan(X).any(axis=1)).all()


def test_predictions_refuse_bad_values():
    model = learned(OLS(), B_X, B_Y)
    with pytest.raises(DataError, match="row 1, column 0: the value is missing"):
        model.predict_many(np.array([1.0, np.nan]))
    with pytest.raises(DataError, match="column 0: inf is not finite"):
        model.predict_one({0: math.inf})


def test_weights_and_lengths_are_checked():
    with pytest.raises(DataError, match="row 3, column 'w': the weight -1 is negative"):
        OLS(missing="drop").learn_many(B_X, B_Y, [1, 1, np.nan, -1, 1])
    with pytest.raises(DataError, match="negative"):
        learned_by_row(OLS(), B_X, B_Y, [1, 1, 1, -1, 1])
    with pytest.raises(DataError, match="column 'y': it has 4 rows, but X has 5"):
        OLS().learn_many(B_X, B_Y[:4])


def test_without_an_intercept(learn):
    model = learn(OLS(fit_intercept=False), B_X, B_Y)
    assert model.predict_one({0: 3}) == 3.8
    result = model.result()
    assert (result.params, model.intercept) == ({0: 19 / 15}, 0)
    assert (result.sigma2, result.rsquared) == (exactly(103 / 60), exactly(722 / 825))


def test_the_predictive_distribution():
    from scipy import stats

    ours, expected = learned(OLS(), B_X, B_Y).predict_dist_one({0: 5}), stats.t(3, 27 / 5, (63 / 25) ** 0.5)
    assert (ours.mu, ours.sigma**2, ours.df) == (5.4, pytest.approx(63 / 25, rel=1e-15), 3)
    assert (ours(7), ours.cdf(7), ours.ppf(0.9)) == pytest.approx(
        (expected.pdf(7), expected.cdf(7), expected.ppf(0.9))
    )


@pytest.mark.parametrize("predicting", [False, True])
def test_absent_keys_are_zero_and_new_ones_may_come(predicting):
    rng = np.random.default_rng(6)
    X = (
        rng.normal(size=(2500, 6))
        * (rng.random((2500, 6)) < 0.5)
        * (np.arange(2500)[:, None] > 400 * np.arange(6))
    )
    y, model = X.sum(axis=1) + rng.normal(size=2500), OLS()
    for x, target in zip(as_rows(X), y, strict=True):
        sparse = {name: value for name, value in x.items() if value}
        if predicting:
            model.predict_one(sparse)
        model.learn_one(sparse, target)
    truth = exact_fit(X, y)
    assert model.predict_one({2: 1.0, "unseen": 9.0}) == pytest.approx(
        truth.params[0] + truth.params[3], rel=1e-14
    )
    assert fit_digits(model.result(), truth) >= 14


def test_a_misspelt_key_shows_in_the_summary():
    by_row = OLS()
    for x, y in zip(B_X, B_Y, strict=True):
        by_row.learn_one({"pirce" if x == 3 else "price": x, "z": y * x}, y)
    shards = learned(OLS(), {"price": B_X, "z": B_Y}, B_Y) + learned(OLS(), {"z": B_Y, "pirce": B_X}, B_Y)
    for model in (by_row, shards):
        (line,) = [
            line for line in str(model.result().summary()).splitlines() if "pirce" in line and "price" in line
        ]
        assert "z" not in line.replace("zero", "")


def test_declared_features():
    model = OLS(features=["x"])
    for x, y in zip(B_X, B_Y, strict=True):
        model.learn_one({"x": x, "note": "ignored"}, y)
    assert model.weights == {"x": 0.8}
    with pytest.raises(DataError, match="column 'x': the value is missing"):
        model.learn_one({"z": 1.0}, 1.0)
    with pytest.raises(DataError, match="no such column"):
        model.learn_many({"z": B_X}, B_Y)
    assert learned(OLS(features=["x"], missing="drop"), {"z": B_X}, B_Y).result().n_dropped == 5
    assert learned(OLS(features=["x"]), B_X, B_Y).weights == {"x": 0.8}


def test_merging_matches_columns_by_name():
    z = np.array([1.0, 0, 0, 0, 1])
    total = learned(OLS(), {"x": B_X[:2], "z": z[:2]}, B_Y[:2]) + learned(OLS(), {"x": B_X[2:4]}, B_Y[2:4])
    total += learned(OLS(), {"z": z[4:], "x": B_X[4:]}, B_Y[4:])
    assert (total.intercept, total.weights, total.sigma2) == (
        26 / 15,
        {"x": 0.8, "z": -5 / 6},
        exactly(83 / 60),
    )


def test_merging_leaves_its_operands_alone():
    a = learned_by_row(OLS(), B_X, B_Y)
    total = a + a
    total.learn_one({0: 9.0}, 0.0)
    assert_is_b(a)
    a += a
    assert (a.result().nobs, total.result().nobs) == (10, 11)


@pytest.mark.parametrize(
    "setting",
    [
        {"l2": 1.0},
        {"fit_intercept": False},
        {"features": ["x"]},
        {"missing": "drop"},
        {"weighting": "frequency"},
    ],
)
def test_models_that_differ_refuse_to_merge(setting):
    with pytest.raises(MergeError, match=next(iter(setting))):
        OLS() + OLS(**setting)


@pytest.mark.parametrize(
    "setting",
    [
        {"l2": -1},
        {"l2": math.nan},
        {"missing": "skip"},
        {"features": "xy"},
        {"features": ["a", "a"]},
        {"weighting": "w"},
        {"max_features": 0},
        {"fit_intercept": "no"},
    ],
)
def test_bad_settings(setting):
    with pytest.raises(StreamolsError, match=next(iter(setting))):
        OLS(**setting)


def test_settings_are_fixed():
    with pytest.raises(AttributeError, match="clone"):
        OLS().l2 = 1.0


def test_the_cap_on_features():
    with pytest.raises(StreamolsError, match=r"4,096.*ID column"):
        OLS().learn_many(np.zeros((1, 100_000)), [1.0])
    model = OLS(max_features=3)
    for user in "abc":
        model.learn_one({user: 1.0}, 1.0)
    with pytest.raises(StreamolsError, match=r"'d'.*ID column"):
        model.learn_one({"d": 1.0}, 1.0)
    with pytest.raises(StreamolsError, match="ID column"):
        model += learned(OLS(max_features=3), {"e": B_X}, B_Y)
    assert (model.result().nobs, list(model.weights)) == (3, ["a", "b", "c"])


def test_a_feature_may_not_take_the_intercepts_name():
    with pytest.raises(DataError, match="Intercept"):
        OLS().learn_one({"Intercept": 1.0}, 1.0)
