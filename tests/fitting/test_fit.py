"""`streamols.fit` on every kind of source, against statsmodels."""

import csv
import pickle
import threading
from datetime import date, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

from streamols import OLS, DataError, DecayingOLS, Grouped, MergeError, RollingOLS, StreamolsError, fit


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    a, b = rng.normal(size=300), rng.integers(0, 9, 300)
    city = rng.choice(["Oslo", "Lima", "Pune"], 300)
    y = 20 + 2 * a - b + (city == "Oslo") + rng.normal(size=300)
    return pl.DataFrame({"id": np.arange(300), "b": b, "city": city, "a": a, "y": y})


def assert_agrees(model, reference):
    result = model.result()
    assert result.nobs == reference.nobs
    assert result.params == pytest.approx(reference.params.to_dict(), rel=1e-10)
    assert result.bse == pytest.approx(reference.bse.to_dict(), rel=1e-10)


def shards(data, folder):
    data[:100].write_csv(folder / "part1.csv")
    data[100:200].select(data.columns[::-1]).write_parquet(folder / "part2.parquet")
    data[200:].write_ndjson(folder / "part3.jsonl")
    return folder


SOURCES = {
    "glob": lambda data, folder: str(shards(data, folder) / "part*"),
    "folder": shards,
    "paths": lambda data, folder: iter(sorted(shards(data, folder).iterdir())),
    "polars": lambda data, _: data,
    "lazy": lambda data, _: data.lazy(),
    "pandas": lambda data, _: data.to_pandas(),
    "arrow table": lambda data, _: data.to_arrow(),
    "arrow reader": lambda data, _: data.to_arrow().to_reader(70),
    "arrow batches": lambda data, _: data.to_arrow().to_batches(70),
    "duckdb": lambda data, _: duckdb.from_arrow(data.to_arrow()),
    "dict": lambda data, _: data.to_dict(as_series=False),
    "generator": lambda data, _: (part.to_pandas() for part in data.iter_slices(70)),
    "mixed": lambda data, _: [data[:0], data[:9].lazy(), data[9:].select(data.columns[::-1]).to_arrow()],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_batch_fit(data, tmp_path, caplog, kind):
    model = fit(SOURCES[kind](data, tmp_path), target="y")
    assert model.features == ["b", "a"]
    assert_agrees(model, smf.ols("y ~ b + a", data.to_pandas()).fit())
    assert "left out of the fit: 'id' (an index); 'city' (text)" in caplog.text


COLUMNS = {
    "a list that starts with an integer": lambda: {
        "x": [1, 2, 3, 4, 5],
        "y": [np.int64(0), 0.3, 0.2, 0.5, 0.9],
    },
    "masked rows": lambda: {"x": np.ma.array([1, 2, 9, 4], mask=[0, 0, 1, 0]), "y": np.array([1, 3, 0, 4])},
    "decimals": lambda: pd.DataFrame(
        {"x": [Decimal("0.1"), Decimal("0.3"), None, Decimal(1)], "y": [1, 3, 0, 4]}
    ),
    "dates": lambda: pd.DataFrame({"x": [date(2024, 1, day) for day in (1, 2, 9)], "y": [1, 3, 4]}),
    "large integers": lambda: {"x": [2**70, 2**71, 3], "y": (1, 2.5, True)},
    "arrays of three libraries": lambda: {
        "x": pa.array([1, None, 3, 7]),
        "y": pl.Series([1, 2, 3, 9]),
        "z": pd.Series([1, 0, 0, 5], dtype="Int8"),
    },
}


@pytest.mark.parametrize("case", COLUMNS)
def test_fit_reads_as_learn_many_does(case):
    data = COLUMNS[case]()
    features = [name for name in data if name != "y"]
    expected = OLS(features, missing="drop", target="y")
    expected.learn_many(data, data["y"])
    model = fit(data, "y", features=features if case == "dates" else None, missing="drop")
    assert model.result().to_dict() == expected.result().to_dict()
    assert case != "a list that starts with an integer" or model.weights == {
        "x": pytest.approx(0.2, rel=1e-15)
    }


def test_a_model_may_name_its_column_of_times(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,ts\n9,9,1700000000\n0,1,1700009000\n1,3,1700009001\n")
    assert fit(tmp_path / "a.csv", "y", model=RollingOLS("1h", time="ts")).weights == {"x": 2}


def test_a_fit_of_a_frame_may_be_added_to_itself(data):
    model = fit(data, "y")
    assert (model + model + model.clone(include_attributes=True)).nobs == 900


def test_features_weights_and_exclusions(data):
    weighted = data.with_columns(v=pl.col("b") + 1)
    reference = smf.wls("y ~ a", data.to_pandas(), weights=weighted["v"].to_numpy()).fit()
    assert_agrees(fit(weighted, "y", features=["a"], weights="v"), reference)
    assert_agrees(fit(weighted, "y", exclude=["b"], weights="v"), reference)
    with pytest.raises(DataError, match="column 'v': the weight -1 is negative"):
        fit(data.with_columns(v=-1), "y", weights="v")


@pytest.mark.parametrize("has_learned", [False, True])
def test_a_given_model_goes_on_learning(data, has_learned):
    model = OLS(fit_intercept=False)
    if has_learned:
        model.learn_many(data[:100].select("a"), data[:100]["y"])
    else:
        fit(data[:100], "y", features=["a"], model=model)
    assert fit(data[100:200], "y", model=model) is model
    fit(data[200:299], model=model)
    model.learn_one({"a": data["a"][299]}, data["y"][299])
    assert_agrees(model, smf.ols("y ~ a - 1", data.to_pandas()).fit())


def test_an_error_names_its_row_and_leaves_the_model_as_it_was(data):
    model = fit(data, "y")
    before = model.to_bytes()
    holed = data.with_columns(data["a"].clone().scatter(250, None))
    with pytest.raises(DataError, match="row 250, column 'a': the value is missing") as caught:
        fit(holed.iter_slices(70), model=model)
    assert model.to_bytes() == before
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert fit(holed.iter_slices(70), "y", missing="drop").result().dropped == {"a": 1}


def test_an_infinite_value_is_named_by_its_row_in_the_file(tmp_path):
    (tmp_path / "a.csv").write_text("Title\nx,y\n1,2\n\n2,inf\n3,4\n")
    with pytest.raises(DataError, match=r"a\.csv, row 5, column 'y': inf is not finite"):
        fit(tmp_path / "a.csv", "y")


def test_batches_are_learned_one_at_a_time():
    def batches():
        start = pa.total_allocated_bytes()
        for i in range(30):
            assert pa.total_allocated_bytes() - start < 8 * 160_000
            yield pa.table({"x": pa.array(range(10_000)), "y": pa.array([i] * 10_000)})

    assert fit(batches(), "y").result().params == {"Intercept": 14.5, "x": pytest.approx(0, abs=1e-20)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "name the column to explain"),
        ({"target": "yy"}, "no column 'yy'; did you mean 'y'"),
        ({"target": "y", "features": ["City"]}, "did you mean 'city'"),
        ({"target": "y", "features": ["city"]}, r"holds text.*C\(city\)"),
        ({"target": "y", "features": ["y"]}, "cannot also be a feature"),
        ({"target": "y", "features": "a"}, "must be a list"),
        ({"target": "y", "exclude": ["a", "b"]}, "no numeric column is left"),
        ({"target": "y", "time": "id"}, "used only by a window"),
        ({"target": "y", "decimal": ","}, "not a file"),
        ({"target": "y", "features": ["a"], "model": OLS(["b"])}, r"already has features=\['b'\]"),
        ({"target": "y", "model": object()}, "one of streamols' regressors"),
    ],
)
def test_mistakes_are_named(data, arguments, message):
    with pytest.raises(StreamolsError, match=message):
        fit(data, **arguments)


def test_sources_that_cannot_be_read(data):
    for source, message in [
        ([], "no batches"),
        (np.eye(3), "cannot read rows from ndarray"),
        (
            [data, data.with_columns(a=date(2024, 1, 1))],
            "row 300 has dates or times in 'a', which has had numbers",
        ),
        ([data, data.drop("a")], "starts at row 300 has no column 'a'"),
    ]:
        with pytest.raises(StreamolsError, match=message):
            fit(source, "y")


@pytest.mark.parametrize("kind", ["glob", "pandas", "arrow reader", "dict"])
def test_formulas(data, tmp_path, kind):
    formula = "log(y) ~ a + I(a**2) + C(city) + C(b)"
    model = fit(SOURCES[kind](data.sort("city", descending=True), tmp_path), formula=formula)
    assert_agrees(model, smf.ols("np." + formula, data.to_pandas()).fit())


def test_a_model_remembers_its_formula(data):
    model = fit(data[:100], formula="log(y) ~ a + C(city)")
    assert_agrees(fit(data[100:], model=model), smf.ols("np.log(y) ~ a + C(city)", data.to_pandas()).fit())
    with pytest.raises(StreamolsError, match="already has terms"):
        fit(data, formula="log(y) ~ a", model=model)


def test_the_log_of_a_negative_names_its_row_in_the_file(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n2,-1\n")
    with pytest.raises(DataError, match=r"a\.csv, row 3, .*log\(y\)"):
        fit(tmp_path / "a.csv", formula="log(y) ~ x")


@pytest.mark.parametrize("template", [OLS(), RollingOLS(1000)])
@pytest.mark.parametrize("by_hand", [0, 100])
def test_groups_keep_their_features(data, template, by_hand):
    groups = Grouped(template, by="city")
    groups.learn_many(data[:by_hand].select("a", "b", "city"), data[:by_hand]["y"])
    fit(data[by_hand:], "y", model=groups)
    assert_agrees(groups["Oslo"], smf.ols("y ~ a + b", data.filter(city="Oslo").to_pandas()).fit())


def test_a_window_goes_on_across_calls(data):
    model = RollingOLS(150)
    for part in data.iter_slices(100):
        fit(part, "y", model=model)
    assert_agrees(model, smf.ols("y ~ a + b", data[-150:].to_pandas()).fit())


HOUR = timedelta(hours=1)
MERGING = [
    OLS(),
    OLS(["a", "b"], target="y"),
    OLS(fourth_moments=True),
    DecayingOLS(HOUR),
    RollingOLS(HOUR),
    Grouped(OLS(), by="city"),
]
IN_ORDER = [RollingOLS(1000), DecayingOLS(1e15), Grouped(RollingOLS(1000), by="city")]


def teach(model, row):
    x = {name: row[name] for name in ("a", "b", *["city"] * isinstance(model, Grouped))}
    model.learn_one(x, row["y"], **({"t": 0} if model.timed else {}))


def fit_with_interlude(model, data, interlude):
    """Fit the first 200 rows, with `interlude` called half way."""

    def batches():
        rows = data.drop("id").with_columns(t=0)
        rows = rows if model.timed else rows.drop("t")
        yield rows[:100]
        interlude()
        yield rows[100:200]

    fit(batches(), "y", model=model, time="t" if model.timed else None, missing="drop")


def assert_has_the_first(count, model, data):
    assert model.nobs == pytest.approx(count, rel=1e-9)
    whole, rows = (
        (model["Oslo"], data[:count].filter(city="Oslo"))
        if isinstance(model, Grouped)
        else (model, data[:count])
    )
    reference = smf.ols("y ~ a + b", rows.to_pandas()).fit()
    assert whole.result().params == pytest.approx(reference.params.to_dict(), rel=1e-9)


@pytest.mark.parametrize("blank", MERGING, ids=lambda model: type(model).__name__)
def test_rows_learned_during_a_fit_are_kept(data, blank):
    model = blank.clone()

    def interlude():
        model.notes["mine"] = 1
        for row in data[200:].iter_rows(named=True):
            teach(model, row)

    fit_with_interlude(model, data, interlude)
    assert_has_the_first(300, model, data)
    assert model.notes["mine"] == 1


@pytest.mark.parametrize("blank", MERGING + IN_ORDER, ids=lambda model: type(model).__name__)
def test_rows_that_another_thread_learns_during_a_fit_are_kept(data, blank):
    model, rows = blank.clone(), data[200:].to_dicts()
    for row in rows[:50]:  # so that the buffer is open, and a row needs no lock
        teach(model, row)
    other = threading.Thread(target=lambda: [teach(model, row) for row in rows[50:]])
    fit_with_interlude(model, data, lambda: (other.start(), other.join(0.2)))
    other.join()
    assert_has_the_first(300, model, data)


@pytest.mark.parametrize("blank", IN_ORDER, ids=lambda model: type(model).__name__)
def test_a_source_that_teaches_a_model_in_order_is_refused(data, blank):
    model = blank.clone()
    with pytest.raises(MergeError, match="the source itself taught the model"):
        fit_with_interlude(model, data, lambda: teach(model, data.row(200, named=True)))
    assert model.nobs == 1


def test_rows_of_other_features_learned_during_a_fit_are_kept_and_the_fit_refused(data):
    model = OLS()
    with pytest.raises(MergeError, match=r"learned rows of \['z'\]"):
        fit_with_interlude(model, data, lambda: model.learn_one({"z": 1}, 2))
    assert (model.nobs, model.features) == (1, None)


def test_rows_too_late_for_a_given_window_are_counted():
    model = RollingOLS(HOUR)
    model.learn_one({"x": 1}, 1, t=10_000)
    fit({"x": [2, 3], "y": [2, 3], "t": [0, 10_001]}, "y", time="t", model=model)
    assert (model.nobs, model.n_dropped) == (2, 1)


def test_a_long_cell_is_read_and_the_limit_of_csv_left_alone(tmp_path):
    (tmp_path / "a.csv").write_text(f"x,y,note\n0,1,{'a' * 200_000}\n1,3,b\n")
    limit = csv.field_size_limit(1000)
    try:
        assert fit(tmp_path / "a.csv", "y").weights == {"x": 2}
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(limit)
