"""Levels, missing values and bad values under a formula."""

import datetime as dt
import enum
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

from streamols import OLS, from_bytes, load
from streamols.errors import DataError, MergeError, StreamolsError


def by_batch(convert):
    def learn(model, columns, y, w=None):
        model.learn_many(convert(columns), y, w)
        return model

    return learn


def by_row(model, columns, y, w=None):
    for n, target in enumerate(y):
        model.learn_one({name: values[n] for name, values in columns.items()}, target, w[n] if w else 1.0)
    return model


KINDS = [dict, pd.DataFrame, pl.DataFrame, pa.table]
every_way = pytest.mark.parametrize("learn", [by_row, *map(by_batch, KINDS)])
every_kind = pytest.mark.parametrize("convert", KINDS)


@every_way
def test_shards_that_share_one_level(learn):
    left = learn(OLS(terms="C(g)"), {"g": list("aabb")}, [1, 3, 4, 6])
    right = learn(OLS(terms="C(g)"), {"g": list("bbcc")}, [4, 6, 9, 11])
    for result in ((left + right).result(), (right + left).result()):
        assert result.params == {"Intercept": 2, "C(g)[T.b]": 3, "C(g)[T.c]": 8}
        assert (result.sigma2, result.df_resid) == (8 / 5, 5)
        assert "filled" not in str(result.summary()).lower()


@every_way
def test_a_level_seen_only_in_rows_that_do_not_count_is_no_level(learn):
    columns = {"g": ["a0", "a1", "a2", "a3", "b", "b", "c", "c"], "x": [1.0, None, 1, 1, 0, 1, 0, 1]}
    y, w = [None, 1.0, 1, 1, 1, 2, 4, 5], [1.0, 1, 0, None, 1, 1, 1, 1]
    model = learn(OLS(terms="x + C(g)", missing="drop"), columns, y, w)
    assert model.result().params == {"Intercept": 1, "C(g)[T.c]": 3, "x": 1}
    assert math.isnan(model.predict_one({"g": "a2", "x": 1}))


@every_way
def test_a_weight_of_zero_makes_no_level(learn):
    model = learn(OLS(terms="C(g)"), {"g": list("abc")}, [9, 1, 3], [0, 1, 1])
    assert model.result().params == {"Intercept": 1, "C(g)[T.c]": 2}


@every_way
@pytest.mark.parametrize("terms", ["x + z + C(g)", "I(x / z):C(g)", "log(x)*C(g) + I(z > 1) + I(x**0)"])
def test_missing_cells_are_counted_under_their_own_columns(learn, terms):
    columns = {"x": [None, None, None, 1.0, 2, 3], "z": [1.0, None, 1, 1, None, 2], "g": [None, *"aaaaa"]}
    result = learn(OLS(terms=terms, missing="drop"), columns, [1.0, 1, 1, None, 1, 1]).result()
    assert (result.nobs, result.n_dropped) == (1, 5)
    assert result.dropped == {"x": 3, "z": 2, "g": 1, "y": 1}


@pytest.mark.parametrize("terms", ["g", "C(g)"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_null_in_a_categorical_column_is_missing(convert, terms):
    frame = convert(pd.DataFrame({"g": pd.Categorical(["b", None, "a"])}))
    result = by_batch(lambda same: same)(OLS(terms=terms, missing="drop"), frame, [3, 0, 1]).result()
    assert (result.params, result.dropped) == ({"Intercept": 1, f"{terms}[T.b]": 2}, {"g": 1})


@every_way
def test_a_shard_whose_rows_were_all_dropped(learn):
    empty = learn(OLS(terms="C(g)", missing="drop"), {"g": [None, None]}, [1, 2])
    result = (empty + learn(empty.clone(), {"g": list("ab")}, [1, 3])).result()
    assert (result.params, result.dropped) == ({"Intercept": 1, "C(g)[T.b]": 2}, {"g": 2})


@every_way
@pytest.mark.parametrize(
    ("terms", "columns", "column", "message"),
    [
        ("log(x)", {"x": [1.0, -2.0]}, "x", r"the term log\(x\) is undefined at x = -2"),
        ("log(x):C(x)", {"x": [1, 0]}, "x", r"the term log\(x\) is infinite at x = 0"),
        ("I(log(x) > 0)", {"x": [1.0, -2.0]}, "x", "undefined at x = -2"),
        ("I(x / z)", {"x": [1.0, 1.0], "z": [1.0, 0.0]}, "x", "infinite at x = 1, z = 0"),
        ("x:z", {"x": [1.0, 1e80], "z": [1.0, 1e80]}, "x", "the term x:z is beyond"),
        ("I(1 / x)", {"x": [1.0, math.inf]}, "x", "inf is not finite"),
        ("bs(x, knots=[1], lower_bound=0, upper_bound=2)", {"x": [1.0, 3.0]}, "x", "undefined at x = 3"),
    ],
)
@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_a_bad_value_names_its_row_and_term(learn, terms, columns, column, message, missing):
    model = by_row(OLS(terms=terms, missing=missing), {name: [1.0] for name in columns}, [0.0])
    with pytest.raises(DataError, match=message) as caught:
        learn(model, columns, [1.0, 2.0])
    assert (caught.value.column, caught.value.row) == (column, None if learn is by_row else 1)
    assert model.result().nobs == (2 if learn is by_row else 1)


@every_way
@pytest.mark.parametrize("column", ["x", "g"])
def test_a_missing_value_names_its_column(learn, column):
    columns = {"x": [1.0, 2.0], "g": ["a", "b"]}
    columns[column][1] = None
    with pytest.raises(DataError, match="missing") as caught:
        learn(OLS(terms="log(x):C(g)"), columns, [1, 2])
    assert (caught.value.column, caught.value.row) == (column, None if learn is by_row else 1)


def test_an_error_far_into_a_batch_names_its_row_and_changes_nothing():
    x, model = np.ones(300_000), OLS(terms="sqrt(x)")
    x[299_000] = -1
    with pytest.raises(DataError, match="row 299000"):
        model.learn_many({"x": x}, x)
    assert model.result().nobs == 0


@every_way
def test_text_in_a_numeric_place_suggests_a_category(learn):
    with pytest.raises(DataError, match=r"C\(\.\.\.\)"):
        learn(OLS(terms="x"), {"x": ["1", "?"]}, [1, 2])


def test_a_column_that_the_data_lacks_is_named():
    with pytest.raises(DataError, match=r"'cty'.*no such column"):
        OLS(terms="C(cty)", missing="drop").learn_many({"city": ["a"]}, [1])


def test_an_array_has_numbered_columns():
    model = OLS(terms="Q(1) + C(Q(0))")
    model.learn_many(np.array([[1, 0], [1, 1], [2, 0], [2, 1]]), [0, 2, 5, 7])
    assert model.weights == {"C(Q(0))[T.2]": 5, "Q(1)": 2}


def test_a_bare_column_is_a_category_or_a_number_but_never_both():
    frame = pd.DataFrame({"g": pd.Categorical([1, 2, 3])})
    categories = by_batch(pd.DataFrame)(OLS(terms="g"), frame, [1, 5, 2])
    numbers = by_row(OLS(terms="g"), {"g": [1, 2, 3]}, [1, 5, 2])
    before = categories.to_bytes(), numbers.to_bytes()
    for mix in (
        lambda: categories.learn_one({"g": 2}, 1.0),
        lambda: categories.learn_many({"g": [2]}, [1.0]),
        lambda: numbers.learn_many(frame, [1, 5, 2]),
        lambda: numbers.learn_one({"g": True}, 1.0),
        lambda: numbers + categories,
    ):
        with pytest.raises(DataError, match=r"both as numbers and as a category.*C\(g\)"):
            mix()
    assert (categories.to_bytes(), numbers.to_bytes()) == before
    assert categories.predict_one({"g": 2}) == categories.predict_many({"g": [2]})[0] == 5


def test_levels_of_text_and_of_numbers_do_not_mix():
    model = by_row(OLS(terms="C(g)"), {"g": [1]}, [1])
    with pytest.raises(DataError, match="no common order, such as 1 and '1'"):
        model.learn_one({"g": "1"}, 1)


def test_an_integer_and_its_float_are_one_level():
    model = by_row(OLS(terms="C(g)"), {"g": [1, 2, np.int8(2)]}, [1, 2, 4])
    model.learn_many(pd.DataFrame({"g": [1.0, 2.5]}), [1, 7])
    assert model.weights == {"C(g)[T.2.0]": 2, "C(g)[T.2.5]": 6}


@every_kind
@pytest.mark.parametrize(
    "levels",
    [
        [dt.date(2020, 1, 2), dt.date(2021, 1, 1)],
        [dt.datetime(2020, 1, 2, 3), dt.datetime(2021, 1, 1)],
        [dt.datetime(2020, 1, 2, tzinfo=dt.UTC), dt.datetime(2021, 1, 1, tzinfo=dt.UTC)],
        [dt.timedelta(1), dt.timedelta(2)],
        [Decimal("1.5"), Decimal("2.5")],
        [False, True],
        [-0.5, 7.0],
        [b"a", b"b"],
        ["", "naïve ]"],
    ],
    ids=repr,
)
def test_a_level_is_the_same_in_rows_batches_and_files(convert, levels, tmp_path):
    low, high = levels
    model = by_batch(convert)(OLS(terms="C(g)", missing="drop"), {"g": [high, None, low]}, [5, 0, 1])
    model.save(tmp_path / "model")
    model = by_row(load(tmp_path / "model"), {"g": [low, high]}, [1, 7])
    assert model.result().params == {"Intercept": 1, f"C(g)[T.{high}]": 5}


def test_enums_intervals_and_periods_are_levels():
    size = enum.Enum("size", {"LARGE": 2, "SMALL": 1})
    assert by_row(OLS(terms="C(g)"), {"g": list(size)}, [3, 1]).weights == {"C(g)[T.2]": 2}
    frame = pd.DataFrame(
        {"g": pd.cut([7, 15], [5, 10, 20]), "m": pd.period_range("2020-01", periods=2, freq="M")}
    )
    for terms, label in [("g", "g[T.(10, 20)]"), ("C(m)", "C(m)[T.2020-02]")]:
        model = by_batch(pd.DataFrame)(OLS(terms=terms), frame, [1, 3])
        assert from_bytes(model.to_bytes()).weights == {label: 2}


@every_way
def test_a_list_is_no_level(learn):
    with pytest.raises(DataError, match="level"):
        learn(OLS(terms="C(g)"), {"g": [[1], [2]]}, [1, 2])


@every_kind
def test_an_unseen_level_or_combination_predicts_nan(convert):
    model = OLS(terms="C(g)*C(h)")
    queries = {"g": list("aabbz"), "h": list("uvuvu")}
    assert model.predict_one({"g": "a", "h": "u"}) == 0
    assert np.asarray(model.predict_many(convert(queries))).tolist() == [0] * 5
    by_row(model, {"g": list("aabb"), "h": list("uvuu")}, [1, 2, 3, 5])
    expected = [1, 2, 4, math.nan, math.nan]
    rows = [{"g": g, "h": h} for g, h in zip(*queries.values(), strict=True)]
    np.testing.assert_array_equal(model.predict_many(convert(queries)), expected)
    np.testing.assert_array_equal([model.predict_one(row) for row in rows], expected)
    np.testing.assert_array_equal([model.predict_dist_one(row).mode for row in rows], expected)
    assert model.result().aliased == ["C(g)[T.b]:C(h)[T.v]"]


def test_one_level_is_enough_to_tell_an_unseen_one():
    model = by_row(OLS(terms="C(g)"), {"g": ["a"]}, [3])
    np.testing.assert_array_equal(model.predict_many({"g": ["a", "b"]}), [3, math.nan])


@every_way
def test_a_slope_that_no_row_informs_is_needed_only_away_from_zero(learn):
    model = learn(OLS(terms="C(g) + x:C(g)"), {"g": list("aabb"), "x": [0, 0, 0, 1]}, [1, 3, 5, 6])
    np.testing.assert_array_equal(model.predict_many({"g": list("aa"), "x": [0, 1]}), [2, math.nan])
    np.testing.assert_array_equal([model.predict_one({"g": "a", "x": x}) for x in (0, 1)], [2, math.nan])


def test_a_missing_value_at_prediction_follows_the_setting():
    columns, query = {"g": list("ab"), "x": [1, 1]}, {"g": ["a", None, "a"], "x": [1, 1, None]}
    with pytest.raises(DataError, match="row 1, column 'g'"):
        by_row(OLS(terms="x:C(g) - 1"), columns, [1, 2]).predict_many(query)
    predictions = by_row(OLS(terms="x:C(g) - 1", missing="drop"), columns, [1, 2]).predict_many(query)
    np.testing.assert_array_equal(predictions, [1, math.nan, math.nan])


def test_contrasts_carry_the_named_baseline_only_once_it_is_seen():
    model = by_row(OLS(terms="C(g, Treatment('z'))"), {"g": list("ab")}, [1, 3])
    assert model.weights == {"C(g)[T.b]": 2}
    assert "No row has the baseline" in str(model.result().summary())
    model.learn_one({"g": "z"}, 10)
    assert model.weights == {"C(g, Treatment('z'))[T.a]": -9, "C(g, Treatment('z'))[T.b]": -7}


def test_an_id_column_is_refused_by_name():
    ids, model = np.arange(1_000_000), OLS(terms="x + C(id)")
    with pytest.raises(StreamolsError, match=r"levels of C\(id\).*ID column"):
        model.learn_many({"x": ids, "id": ids}, ids)
    with pytest.raises(StreamolsError, match="the limit of 5"):
        by_row(OLS(terms="C(id)", max_features=5), {"id": ids[:6]}, ids[:6])


def test_combinations_that_no_row_has_count_towards_the_limit():
    ids = np.arange(100)
    with pytest.raises(StreamolsError, match="9,999 columns"):
        OLS(terms="C(a):C(b)").learn_many({"a": ids, "b": ids}, ids)


def test_models_and_results_pickle():
    model = by_row(OLS(terms="log(x) + C(g)"), {"g": list("aabb"), "x": [1, 2, 3, 5]}, [1, 2, 4, 3])
    row = {"g": "b", "x": 2}
    assert pickle.loads(pickle.dumps(model)).predict_one(row) == model.predict_one(row)
    assert pickle.loads(pickle.dumps(model.result())).predict_dist_one(row).mode == model.predict_one(row)


def test_models_with_other_terms_do_not_merge():
    with pytest.raises(MergeError, match="terms"):
        OLS(terms="x") + OLS(terms="log(x)")


def test_threads_may_bring_different_levels():
    random, model = np.random.default_rng(0), OLS(terms="x + C(g)")
    frame = pd.DataFrame(
        {"x": random.normal(size=800), "g": np.arange(800) // 40, "y": random.normal(size=800)}
    )

    def learn(n):
        part = frame[50 * n : 50 * n + 50]
        (by_row if n % 2 else by_batch(dict))(model, part.to_dict("list"), part.y.tolist())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(learn, range(16)))
    assert model.result().params == pytest.approx(smf.ols("y ~ x + C(g)", frame).fit().params.to_dict())


def test_memory_does_not_grow_with_the_batch(monkeypatch):
    monkeypatch.setattr(
        "streamols.data.formulas.batches._REMEMBERED_ROWS", 400_000
    )  # a cap that a test can reach
    monkeypatch.setattr("streamols.threads._limit", 1)  # each thread has a stretch of its own

    def peak(n):
        columns = {"g": np.arange(n) % 20, "x": np.arange(1.0, n + 1)}
        tracemalloc.start()
        OLS(terms="log(x) + C(g)").learn_many(columns, columns["x"])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(400_000)  # loads the kernels
    assert peak(4_000_000) < 1.5 * peak(400_000)


def test_one_models_levels_do_not_name_anothers():
    """Models of the same settings share caches, to which 1, 1.0 and True could be one level."""
    for kind in int, bool, float:
        model = OLS(terms="C(g)")
        model.learn_many({"g": np.array([0, 1, 1, 0], kind)}, [1, 2, 4, 3])
        assert model.weights == {f"C(g)[T.{kind(1)}]": 1.0}
