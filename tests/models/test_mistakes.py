"""Ordinary mistakes that could give a plausible wrong number give the right one, or an error with the cause."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import B_X, B_Y, digits, exact_fit, learned, learned_by_row

from streamols import (
    OLS,
    DataError,
    DecayingOLS,
    Grouped,
    MergeError,
    Moments,
    RollingOLS,
    StreamolsError,
    from_bytes,
)

MODELS = [OLS(), OLS(fourth_moments=True), RollingOLS(10**6), DecayingOLS(1e15)]
every_model = pytest.mark.parametrize("model", MODELS, ids=["plain", "fourth", "window", "decay"])
CODED_Y = np.array([1.0, 3, 2, 5, 4, 7, 3])


def with_code(code):
    return np.array([(0, 1), (1, 0), (2, 0), (3, 2), (4, 1), (5, 3), (code, code)], float)


@every_model
@pytest.mark.parametrize("code", [1e6, 1e9, 1e11, 1e13, 1e15, 1e20, 1e35])
@pytest.mark.parametrize("learn", [learned, learned_by_row])
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["last", "first"])
def test_a_code_in_two_features_gives_ten_digits_or_an_error(model, code, learn, order):
    X, y, truth = with_code(code)[order], CODED_Y[order], exact_fit(with_code(code), CODED_Y)
    for read, expected in (
        (lambda taught: [taught.intercept, *taught.weights.values()], truth.params),
        (lambda taught: [taught.predict_one({0: 1, 1: 0})], [sum(truth.params[:2])]),
    ):
        try:
            assert digits(read(from_bytes(learn(model.clone(), X, y).to_bytes())), expected) >= 9.5
        except DataError as error:
            assert code > 1e9 and "in 0 and 1 swamp" in str(error)  # noqa: PT017, PT018


@every_model
def test_such_a_code_gives_no_number_in_a_table(model):
    X, y, groups = with_code(1e18)[::-1], CODED_Y[::-1], Grouped(model, "g")
    groups.learn_one({"g": 1, "a": 1e18, "b": 1e18}, y[0])  # as a first row it cannot be told from timestamps
    path = groups.learn_path(
        {"g": [1] * 6 + [2] * 6, "a": [*X[1:, 0]] * 2, "b": [*X[1:, 1]] * 2}, [*y[1:]] * 2
    )
    assert np.isnan(path.params[5:, 0]).tolist() == [True] + [False] * 6
    assert groups.results()["params.Intercept"].is_nan().to_list() == [True, False]
    assert np.isnan(groups.predict_many({"g": [1, 2], "a": [1, 1], "b": [1, 1]})).tolist() == [True, False]


@pytest.mark.parametrize("rows", [6, 100_000])
@pytest.mark.parametrize("code", [1e13, 1e20])
def test_a_code_in_a_feature_and_the_target(rows, code):
    x, z, noise = np.random.default_rng(0).normal(size=(3, rows))
    y = x + z + noise
    x[3] = y[3] = code * rows**0.5
    with pytest.raises(DataError, match="in 'x' and 'y' swamp"):
        learned(OLS(), {"x": x, "z": z}, y).result()


def test_a_window_recovers_once_the_code_has_left_and_true_collinearity_is_no_error():
    model = learned(RollingOLS(6), np.roll(with_code(1e20), 1, axis=0), np.roll(CODED_Y, 1))
    assert digits(model.result().params.values(), exact_fit(with_code(0)[:6], CODED_Y[:6]).params) >= 14
    a, b = np.random.default_rng(0).lognormal(0, 4, (2, 5000))
    assert learned(OLS(), np.c_[a, b, a + b], a).result().aliased == [2]


@pytest.mark.parametrize("beside", ["y", "w", "t"])
def test_pandas_indexes_that_disagree(beside):
    X = pd.DataFrame({"x": B_X})
    given = {"y": B_Y, "w": np.ones(5), "t": B_X}
    for ours, theirs, agree in [
        ([4, 3, 2, 1, 0], range(5), False),
        (range(5), [4, 3, 2, 1, 0], False),
        (list("abcde"), list("edcba"), False),
        (range(10, 15), range(11, 16), False),
        (range(10, 15), range(5), True),
        (range(5), list("abcde"), True),
        ([4, 3, 2, 1, 0], [4, 3, 2, 1, 0], True),
    ]:
        model, columns = RollingOLS("1h"), given | {beside: pd.Series(given[beside], theirs)}
        for table in (X.set_axis(ours), {"x": X.set_axis(ours).x}):
            if agree:
                model.learn_many(table, **columns)
                assert model.weights == {"x": 0.8}
            else:
                with pytest.raises(DataError, match="pandas index"):
                    model.learn_many(table, **columns)


@every_model
@pytest.mark.parametrize("library", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_coefficients_follow_the_table(model, library):
    columns = dict(zip(["market", "size", "book"], np.random.default_rng(0).normal(size=(3, 9)), strict=True))
    model, y, names = model.clone(), pd.Series(np.arange(9.0), name="excess"), ["Intercept", *columns]
    assert model.learn_path(library(columns), y).names == names
    model.learn_one({"book": 1, "size": 2, "market": 3}, 4)
    model.learn_many(library(dict(reversed(columns.items()))), y.to_numpy())
    result = from_bytes((model.clone() + model).to_bytes()).result()
    assert (list(result.params), result.target) == (names, "excess")
    groups = learned(Grouped(model.clone(), "g"), library({"g": [1] * 9} | columns), y)
    assert (groups[1].result().names, groups.results().columns[3:7]) == (
        names,
        [f"params.{n}" for n in names],
    )


def test_moments_follow_the_table():
    moments = Moments()
    moments.update_many({"z": [1, 2], "a": [3, 5]})
    assert list(moments.mean) == ["z", "a"]


@every_model
@pytest.mark.parametrize("keyed", [False, True])
def test_a_feature_that_is_absent_or_respelt(model, keyed):
    key, one = ({"g": [1] * 5}, {"g": 1}) if keyed else ({}, {})
    model = learned(
        Grouped(model, "g") if keyed else model.clone(), key | {"x": B_X, "z": [1, 0, 0, 0, 1]}, B_Y
    )
    before = model.to_bytes()
    for predictor in (model, *[] * keyed) if keyed else (model, model.result()):
        with pytest.raises(DataError, match="'x': every learned row had"):
            predictor.predict_many(key | {"z": B_X})
        with pytest.raises(DataError, match="spelt 'x'"):
            predictor.predict_many(key | {"X": B_X, "z": B_X})
        with pytest.raises(DataError, match="spelt 'x'"):
            predictor.predict_one(one | {"X": 1})
        assert predictor.predict_one(one | {"z": 1}) == pytest.approx(0.9)
    with pytest.raises(DataError, match="spelt 'x'"):
        model.learn_one(one | {"X": 1, "z": 1}, 1)
    with pytest.raises(DataError, match="spelt 'x'"):
        model.learn_many(key | {"x ": B_X, "z": B_X}, B_Y)
    assert model.to_bytes() == before
    model.learn_many(key | {"z": B_X}, B_Y)
    assert np.isfinite(model.predict_many(key | {"z": B_X})).all()


@every_model
def test_arrays_and_named_columns_do_not_mix(model):
    X = pd.DataFrame({"a": B_X, "b": B_X**2})
    for first, second in ((X.to_numpy(), X), (X, X.to_numpy())):
        taught = learned(model.clone(), first, B_Y)
        with pytest.raises(StreamolsError, match="an array's columns"):
            taught.learn_many(second, B_Y)
        assert (taught.nobs, len(taught.weights)) == (pytest.approx(5), 2)
    with pytest.raises(StreamolsError, match="an array's columns"):
        learned(OLS(), X, B_Y) + learned(OLS(), X.to_numpy(), B_Y)
    with pytest.raises(StreamolsError, match="an array's columns"):
        learned(model.clone(), X.to_numpy(), B_Y).predict_one({"a": 1, "b": 1})


HOURS = [
    (dt.datetime(2025, 10, 25, 23, tzinfo=dt.UTC) + dt.timedelta(hours=h)).astimezone(
        ZoneInfo("Europe/Berlin")
    )
    for h in range(4)
]


@pytest.mark.parametrize("library", [list, pd.Series, pl.Series, pa.array])
def test_the_hour_that_a_clock_shows_twice_is_two_keys(library):
    column = library(HOURS * 2)
    groups = learned(Grouped(OLS(), "hour"), {"hour": column, "x": [0] * 8}, [0, 1, 2, 3] * 2)
    levels = learned(OLS(terms="C(hour)"), {"hour": column}, [0, 1, 2, 3] * 2)
    for model in (groups, levels):
        for y, hour in enumerate(HOURS):
            model.learn_one({"hour": hour, "x": 0}, y)
        model = from_bytes(model.to_bytes())
        assert [model.predict_one({"hour": hour, "x": 0}) for hour in HOURS] == pytest.approx([0, 1, 2, 3])
    table = groups.results()
    assert (table["nobs"].to_list(), table["hour"].dtype.time_zone, table["hour"].n_unique()) == (
        [3] * 4,
        "Europe/Berlin",
        4,
    )


@pytest.mark.parametrize("library", [np.array, pd.Series, pl.Series, pa.array])
def test_keys_finer_than_a_microsecond_are_not_merged(library):
    with pytest.raises(DataError, match="finer than a microsecond"):
        Grouped(OLS(), "g").learn_many({"g": library(np.array([1, 2], "M8[ns]")), "x": [0, 1]}, [0, 1])


def ordered(values, order, library=pd):
    if library is pl:
        return pl.DataFrame({"g": pl.Series(values, dtype=pl.Enum(order))})
    frame = pd.DataFrame({"g": pd.Categorical(values, order, ordered=True)})
    return frame if library is pd else pa.Table.from_pandas(frame)


@pytest.mark.parametrize("library", [pd, pl, pa])
@pytest.mark.parametrize("terms", ["g", "C(g)"])
def test_an_ordered_category_keeps_its_order(library, terms):
    order = ["low", "mid", "high"]
    late = learned(OLS(terms=terms), ordered(["high", "high", "mid"], order[1:], library), [9, 11, 4])
    early = learned(OLS(terms=terms), ordered(["low", "low", "mid"], order[:2], library), [1, 3, 6])
    assert from_bytes((late + early).to_bytes()).result().params == {
        "Intercept": 2,
        f"{terms}[T.mid]": 3,
        f"{terms}[T.high]": 8,
    }
    backwards = learned(OLS(terms=terms), ordered(["low"], order[::-1], library), [1])
    with pytest.raises(MergeError, match="no one order"):
        early + backwards


@pytest.mark.parametrize("model", [RollingOLS(30), DecayingOLS(15), Grouped(OLS(), "g")], ids=str)
def test_cusum_is_refused_where_it_has_no_power(model):
    path = model.clone().learn_path({"g": [1] * 5, "x": B_X}, B_Y, residuals=True)
    with pytest.raises(StreamolsError, match="path of one OLS"):
        path.cusum()
