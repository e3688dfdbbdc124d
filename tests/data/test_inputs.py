"""Every kind of table and value that users bring."""

import datetime as dt
import tracemalloc
from collections import defaultdict
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import B_X, B_Y, learned

from streamols import OLS, DataError, Grouped, StreamolsError

FRAMES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
START = dt.datetime(2023, 11, 14, 22, 13, 20)  # 1,700,000,000 seconds after the epoch
TIMES = [START + dt.timedelta(seconds=i) for i in range(5)]
AWARE = [t.replace(tzinfo=dt.UTC).astimezone(dt.timezone(dt.timedelta(hours=2))) for t in TIMES]


@pytest.fixture(params=FRAMES)
def frame(request):
    return request.param


@pytest.mark.parametrize("repeats", [1, 30_000])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int32", "int8", "uint8", "uint64"])
def test_numeric_types(frame, dtype, repeats):
    table = frame({"x": np.tile(B_X, repeats).astype(dtype), "y": np.tile(B_Y, repeats).astype(dtype)})
    model = learned(OLS(features=["x"]), table, table["y"])
    assert (model.intercept, model.weights) == (1.4, {"x": 0.8})
    whole = learned(OLS(), frame({"x": np.tile(B_X, repeats).astype(dtype)}), table["y"])
    assert whole.weights == {"x": 0.8}


@pytest.mark.parametrize("dtype", ["float32", "float16", ">f8", "int16", "int64", "bool", "object"])
@pytest.mark.parametrize("order", "CF")
def test_array_types(dtype, order):
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(700, 11)), rng.normal(size=700)
    expected = np.linalg.lstsq(np.c_[np.ones(700), X], y)[0][1:]
    np.testing.assert_allclose(
        list(learned(OLS(), X.astype(dtype, order), y).weights.values()), expected, rtol=1e-10
    )


@pytest.mark.parametrize(
    ("values", "intercept", "slope"),
    [
        ([Decimal(i) / 4 for i in range(5)], 1.4, 3.2),
        ([False, False, True, True, True], 2, 5 / 3),
        (TIMES, -1359999998.6, 0.8),
        (AWARE, -1359999998.6, 0.8),
        ([dt.date(1970, 1, 1 + i) for i in range(5)], 1.4, 0.8 / 86400),
        ([dt.timedelta(seconds=i) for i in range(5)], 1.4, 0.8),
    ],
)
def test_other_values_by_batch_and_by_row(frame, values, intercept, slope):
    by_row = OLS()
    for x, y in zip(values, B_Y, strict=True):
        by_row.learn_one({"x": x}, y)
    for model in (by_row, learned(OLS(), frame({"x": values}), B_Y), learned(OLS(), {"x": values}, B_Y)):
        assert (model.intercept, model.weights["x"]) == pytest.approx((intercept, slope), rel=1e-15)


@pytest.mark.parametrize(
    "convert", [lambda t: np.datetime64(t, "ns"), lambda t: np.datetime64(t, "s"), pd.Timestamp]
)
def test_timestamps_in_rows(convert):
    model = OLS()
    for t, y in zip(TIMES, B_Y, strict=True):
        model.predict_one({"t": convert(t)})
        model.learn_one({"t": convert(t)}, y)
    assert (model.intercept, model.predict_one({"t": convert(TIMES[0])})) == (-1359999998.6, 1.4)


@pytest.mark.parametrize(
    "values", [[0, 1, None, 2, 3, 4], [0.0, 1.0, None, 2.0, 3.0, 4.0], [*TIMES[:2], None, *TIMES[2:]]]
)
def test_nulls(frame, values):
    y = [1, 3, 9, 2, 5, 4]
    with pytest.raises(DataError, match="row 2, column 'x': the value is missing"):
        OLS().learn_many(frame({"x": values}), y)
    result = learned(OLS(missing="drop"), frame({"x": values}), y).result()
    assert (result.params["x"], result.n_dropped) == (0.8, 1)


@pytest.mark.parametrize(
    "column",
    [
        pd.array([1, None, 0], "Int64"),
        pd.array([True, None, False], "boolean"),
        pd.array([1, None, 0], "float64[pyarrow]"),
        np.array([1, pd.NA, 0], object),
    ],
)
def test_pandas_nullable_types(column):
    assert learned(OLS(missing="drop"), pd.DataFrame({"x": column}), [3, 9, 1]).weights == {"x": 2}


def test_masked_arrays():
    X = np.ma.masked_equal([[1.0], [-999.0], [0.0]], -999)
    assert learned(OLS(missing="drop"), X, [3, 9, 1]).weights == {0: 2}


def test_arrow_in_many_chunks():
    table = pa.concat_tables([pa.table({"x": [*B_X, None], "y": [*B_Y, 0]})] * 20_000)
    result = learned(OLS(features=["x"], missing="drop"), table, table["y"]).result()
    assert (result.params["x"], result.n_dropped) == (0.8, 20_000)


def test_text_is_an_error_even_when_it_looks_like_a_number(frame):
    with pytest.raises(DataError, match=r"row 0, column 'x': the text '1' is not a number.*C\(\.\.\.\)"):
        OLS().learn_many(frame({"a": [1.0, 2.0], "x": ["1", "2"]}), [1, 2])


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"x": pd.Categorical([1, 2])}),
        pl.DataFrame({"x": ["a", "b"]}, {"x": pl.Categorical}),
        pa.table({"x": pa.array([1, 2]).dictionary_encode()}),
    ],
)
def test_categories_are_never_taken_for_numbers(table):
    with pytest.raises(DataError, match="categories"):
        OLS().learn_many(table, [1, 2])


def test_predictions_come_in_the_callers_kind():
    model = learned(OLS(), {"x": B_X}, B_Y)
    answer = model.predict_many(pd.DataFrame({"note": ["a", "b"], "x": [5, 0]}, index=["p", "q"]))
    assert answer.to_dict() == {"p": 5.4, "q": 1.4}
    assert model.predict_many(pl.DataFrame({"x": [5]})).equals(pl.Series([5.4]))
    assert model.predict_many(pa.table({"x": [5]})) == pa.chunked_array([[5.4]])
    assert learned(OLS(), B_X, B_Y).predict_many(np.array([[5]])).tolist() == [5.4]


def test_an_array_is_refused_by_a_model_of_named_features():
    with pytest.raises(StreamolsError, match="named 0, 1"):
        learned(OLS(), {"x": B_X}, B_Y).predict_many(B_X)


@pytest.mark.parametrize("X", [np.ones(3), np.ones((1, 2)), np.ones((1, 4)), pd.DataFrame({"a": [1]})])
def test_predictions_refuse_columns_that_are_not_the_models(X):
    with pytest.raises(StreamolsError, match=r"the model's features are \[0, 1, 2\]"):
        learned(OLS(), np.eye(3), [1, 2, 3]).predict_many(X)


def test_nanosecond_times_are_seconds_after_plain_rows_too():
    model = OLS()
    for x, y in zip(B_X, B_Y, strict=True):
        model.predict_one({"x": x})
        model.learn_one({"x": x}, np.timedelta64(int(y * 1e9), "ns") if x else y)
    assert (model.weights, model.predict_one({"x": np.datetime64(5 * 10**9, "ns")})) == ({"x": 0.8}, 5.4)
    with pytest.raises(DataError, match="complex"):
        model.learn_one({"x": np.complex128(1j)}, 1.0)


def test_pandas_arrays_and_indexes():
    model = learned(OLS(), {"t": pd.DatetimeIndex(AWARE)}, pd.array(B_Y, "Float64"))
    assert model.intercept == -1359999998.6


def test_the_target_is_no_feature():
    with pytest.raises(DataError, match="it is the target"):
        OLS(target="y").learn_many({"x": B_X, "y": B_Y}, B_Y)


def test_a_defaultdict_is_not_changed():
    model, row = OLS(), defaultdict(float, b=1.0)
    model.learn_one({"a": 1.0}, 1.0)
    model.learn_one(row, 2.0)
    assert (row, list(model.weights)) == ({"b": 1.0}, ["a", "b"])


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [1], "two columns"),
        ([{"a": 1}], [1], "list of dicts"),
        ({"a": 1.0}, [1], "learn_one"),
        (np.zeros((1, 1, 1)), [1], "shape"),
        (pl.LazyFrame({"a": [1]}), [1], "streamols.fit"),
        (np.zeros((2, 1)), np.zeros((2, 2)), "one column"),
        (np.zeros((2, 1)), 1.0, "each row"),
        ([[1, 2], [3]], [1, 2], "not a number"),
    ],
)
def test_what_is_not_a_table(X, y, message):
    with pytest.raises(StreamolsError, match=message):
        OLS().learn_many(X, y)


@pytest.mark.parametrize(
    "kind", [np.asarray, pd.DataFrame, lambda X: pa.table({str(j): X[:, j].copy() for j in range(8)})]
)
def test_a_batch_is_not_copied(kind):
    X = np.random.default_rng(0).normal(size=(500_000, 8))
    table, y, model = kind(X), X[:, 0].copy(), OLS()
    learned(OLS(), table, y)  # loads the kernels
    tracemalloc.start()
    model.learn_many(table, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 20


def test_new_models_share_no_names():
    """Their schemas come from a cache, to which 1 and 1.0 could be one name."""
    whole, fractional = (learned(OLS(), {name: B_X}, B_Y).to_bytes() for name in (1, 1.0))
    assert b'"names":[1]' in whole.replace(b" ", b"")
    assert b'"names":[1]' not in fractional.replace(b" ", b"")
    assert OLS().feature_names == []


def test_a_column_of_arrays_is_refused():
    """Read as two columns, its second would pass for the target."""
    x, pairs = np.arange(5.0), np.ones((5, 2), int)
    with pytest.raises(DataError, match="column 'g': it holds arrays"):
        OLS().learn_many(pl.DataFrame({"x": x, "g": pairs}), x)
    with pytest.raises(DataError, match="column 'y': it holds arrays"):
        OLS().learn_many(x, pl.Series(pairs))
    for model in Grouped(OLS(["x"]), by="g"), OLS(terms="x | g"), OLS(terms="C(g)"):
        with pytest.raises(DataError, match="column 'g': it must be one column"):
            model.learn_many({"x": x, "g": pairs}, x)


@pytest.mark.parametrize("by_row", [True, False])
def test_a_feature_keeps_its_name_after_another_model_had_an_equal_one(by_row):
    for name in (1, 1.0, True):
        model = OLS()
        if by_row:
            model.learn_one({name: 2.0}, 3.0)
        else:
            model.learn_many({name: [2.0, 3.0]}, [3.0, 5.0])
        assert repr([*model.weights, *model.feature_names]) == repr([name, name])
