import datetime as dt
import os
import sys
from decimal import Decimal

import numpy as np
import pytest
from engine_cases import (
    CASES,
    KEYED_CASES,
    PLAIN,
    assert_same_fit,
    assert_same_groups,
    readings,
    require_engine,
    skewed,
)

import streamols
from streamols import OLS, DataError, MergeError, StreamolsError, fit, fit_groups, predict

require_engine("pyspark", needs_java=True)

from pyspark import TaskContext  # noqa: E402
from pyspark.sql import SparkSession, functions  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
DATA = readings()


@pytest.fixture(scope="module")
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        settings = {
            "spark.master": "local[2,2]",  # two threads, and two attempts at each task
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
            "spark.sql.execution.arrow.maxRecordsPerBatch": 64,
        }
        with SparkSession.builder.config(map=settings).getOrCreate() as session:
            yield session


@pytest.fixture(scope="module")
def frame(spark):
    """Six partitions by city, of which some are empty."""
    return spark.createDataFrame(DATA).repartition(6, "city").cache()


def unreadable(frame):
    return frame.withColumn("x", functions.raise_error("no work should have started").cast("double"))


@pytest.mark.parametrize("case", CASES)
def test_the_fit_is_that_of_a_single_process(frame, case):
    assert_same_fit(fit(frame, **CASES[case]()), fit(DATA, **CASES[case]()))


def test_each_row_counts_once_when_a_task_fails_and_is_retried(spark, tmp_path):
    def fail_once(batches):
        task = TaskContext.get()
        for number, batch in enumerate(batches):
            if (task.partitionId(), task.attemptNumber(), number) == (1, 0, 3):
                (tmp_path / "failed").write_text(os.environ["OMP_NUM_THREADS"])
                raise OSError("a passing fault, after rows have been handed on")
            yield batch

    frame = spark.createDataFrame(DATA[100:]).repartition(2)
    model = fit(DATA[:100], **PLAIN)
    fit(frame.mapInArrow(fail_once, frame.schema), model=model)
    assert (tmp_path / "failed").read_text() == "1"  # so a task keeps to its one core
    assert model.result().nobs == len(DATA)
    assert_same_fit(model, fit(DATA, **PLAIN))


def test_a_bad_value_on_a_worker_is_named_and_the_model_is_kept(spark):
    rows = spark.range(0, 300, numPartitions=2).selectExpr("id AS x", "CAST(nullif(id, 250) AS double) AS y")
    model = OLS()
    with pytest.raises(DataError) as caught:
        fit(rows, "y", model=model)
    assert str(caught.value).startswith(
        "the Spark frame, partition 1, row 100, column 'y': the value is missing"
    )
    assert model.to_bytes() == OLS().to_bytes()
    result = fit(rows, "y", missing="drop").result()
    assert (result.nobs, result.dropped, result.params) == (299, {"y": 1}, {"Intercept": 0.0, "x": 1.0})


def test_a_limit_met_only_in_the_merge_is_named(spark):
    rows = spark.range(0, 40, numPartitions=4).selectExpr("CAST(id AS string) AS key", "id AS y")
    with pytest.raises(StreamolsError, match=r"^the formula, with 20 levels .* past the limit of 15"):
        fit(rows, formula="y ~ C(key)", model=OLS(max_features=15))


def test_mistakes_are_refused_before_any_work(spark, frame):
    with pytest.raises(MergeError):
        fit(unreadable(frame), model=streamols.RollingOLS(50), **PLAIN)
    with pytest.raises(StreamolsError, match="no column 'cuont'; did you mean 'count'"):
        fit(unreadable(frame), "y", features=["cuont"])
    with pytest.raises(StreamolsError, match="more than one column called 'y'"):
        fit(frame.select("x", "y", "y"), "y")
    with pytest.raises(StreamolsError, match="foreachBatch"):
        fit(spark.readStream.format("rate").load().selectExpr("value AS x", "value AS y"), "y")


def test_only_the_needed_columns_are_computed(frame):
    assert_same_fit(fit(unreadable(frame), "y", features=["count"]), fit(DATA, "y", features=["count"]))


def test_where(frame):
    assert_same_fit(fit(frame, where="city <> 'Oslo'", **PLAIN), fit(DATA[DATA.city != "Oslo"], **PLAIN))


def test_odd_names_and_types(spark):
    day = dt.datetime(2030, 1, 1, tzinfo=dt.UTC)
    rows = [
        (Decimal(i * i) / 10, i % 2 == 0, day + dt.timedelta(seconds=i), [i], i * i * i % 7) for i in range(9)
    ]
    frame = spark.createDataFrame(
        rows, "`a.b` decimal(9, 1), `is ``even` boolean, at timestamp, tags array<int>, y int"
    )
    names, expected = ["a.b", "is `even", "at"], OLS(["a.b", "is `even", "at"])
    for row in rows:
        expected.learn_one(dict(zip(names, row, strict=False)), row[-1])
    assert_same_fit(fit(frame, "y", features=names), expected)
    assert fit(frame.limit(0), "y").features == names[:2]


@pytest.mark.parametrize("case", ["weights", "formula", "groups"])
def test_prediction_is_lazy_and_from_the_model_as_it_was(frame, case):
    model = fit(DATA, **CASES[case]())
    predict(model, unreadable(frame))
    expected, lazy = model.predict_many(DATA), predict(model, frame)
    fit(DATA.assign(y=0.0), **CASES[case]() | {"model": model})
    assert lazy.columns == [*DATA.columns, "prediction"]
    assert np.array_equal([row.prediction for row in sorted(lazy.collect())], expected)


def test_a_row_that_lacks_a_value_is_predicted_as_null(spark):
    model = fit({"x": [0, 1], "y": [1, 3]}, "y", missing="drop")
    rows = spark.createDataFrame([(2.0,), (None,)], "x double")
    assert [row.guess for row in predict(model, rows, "guess").collect()] == [5.0, None]
    with pytest.raises(StreamolsError, match="already has a column 'X'"):
        predict(model, rows, "X")


@pytest.mark.parametrize("case", KEYED_CASES)
def test_fits_by_key_are_those_of_a_single_process_with_a_task_retried(spark, case, tmp_path):
    def fail_once(batches):
        task = TaskContext.get()
        for number, batch in enumerate(batches):
            if (task.attemptNumber(), number, case) == (0, 2, "skewed"):
                (tmp_path / "failed").touch()
                raise OSError("a passing fault, after rows have been handed on")
            yield batch

    spark.conf.set("spark.sql.session.timeZone", "UTC")
    frame = spark.createDataFrame(skewed()).repartition(3)
    table = fit_groups(frame.mapInArrow(fail_once, frame.schema), **KEYED_CASES[case]())
    assert not (tmp_path / "failed").exists()
    assert_same_groups(table.toPandas(), case)
    assert (tmp_path / "failed").exists() == (case == "skewed")


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        ("y ~ stamp + x | city + store", {"cluster": ["count", "store"]}),
        ("y ~ x", {"lags": 3, "time": "stamp"}),
    ],
)
def test_a_second_pass_is_that_of_a_single_process(frame, formula, settings):
    ours, local = (streamols.regress(data, formula, weights="w", **settings) for data in (frame, DATA))
    assert ours.bse == pytest.approx(local.bse, rel=1e-10)
    with pytest.raises(StreamolsError, match="rows have no order"):
        _ = ours.resid
