import datetime as dt
import os
import signal
import subprocess
import sys
import time
from decimal import Decimal

import numpy as np
import pandas as pd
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
    with_days,
)
from path_cases import PATH_CASES, assert_same_path, single_path, ticks

import streamols
from streamols import OLS, DataError, MergeError, StreamolsError, fit, fit_groups, fit_paths, predict

require_engine("pyspark", needs_java=True)

import spark_stream  # noqa: E402
from pyspark import TaskContext  # noqa: E402
from pyspark.errors import StreamingQueryException  # noqa: E402
from pyspark.sql import SparkSession, functions  # noqa: E402

from streamols.io.engines.spark import SparkFrame  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
DATA = readings()


@pytest.fixture(scope="module")
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with SparkSession.builder.config(map=spark_stream.SETTINGS).getOrCreate() as session:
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
    assert len(predict(expected, frame).collect()) == 9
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
        ("y ~ x | city", {"cluster": "count", "cov_type": "CR3"}),
        ("y ~ x", {"lags": "auto", "time": "stamp", "unit": "store"}),
    ],
)
def test_a_second_pass_is_that_of_a_single_process(frame, formula, settings):
    ours, local = (streamols.regress(data, formula, weights="w", **settings) for data in (frame, DATA))
    assert ours.bse == pytest.approx(local.bse, rel=1e-10)
    with pytest.raises(StreamolsError, match="rows have no order"):
        _ = ours.resid


def test_every_target_by_every_key(spark):
    rows = DATA.assign(v=DATA.x.where(DATA.city != "Lima"))  # so only some partitions have gaps
    ours, local = (
        streamols.regress(data, "y + v ~ stamp | count", by="store", cluster="count", missing="drop")
        .to_frame("pandas", adjust="holm")
        .sort_values(["store", "target"], ignore_index=True)
        for data in (spark.createDataFrame(rows).repartition(3, "city"), rows)
    )
    assert len(ours) == 8
    pd.testing.assert_frame_equal(ours, local, rtol=1e-9)


def tick_frame(spark, rows, folder):
    """Through Parquet, which keeps a gap among long integers."""
    rows.to_parquet(folder / "ticks.parquet")
    return spark.read.parquet(str(folder / "ticks.parquet"))


@pytest.mark.parametrize("case", PATH_CASES)
def test_a_backtest_is_the_path_of_a_single_process(spark, case, tmp_path):
    (fleet, weights, options), rows = PATH_CASES[case], ticks()
    frame = tick_frame(spark, rows, tmp_path).withColumn("a.b", functions.array("user"))
    paths = fit_paths(frame, "y", model=fleet, weights=weights, keep=["row", "a.b"], shards=5, **options)
    table = paths.cache().drop("a.b").toPandas()
    assert_same_path(table, single_path(fleet.clone(), rows, weights, **options))
    kept = ["row", *map(str, np.atleast_1d(fleet.by)), "at", "`a.b`"]
    assert paths.select(kept).sort("row").collect() == frame.select(kept).collect()
    with pytest.raises(StreamolsError, match="name the model's time"):
        fit_paths(frame, "y", model=streamols.Grouped(OLS(["x"]), "user"))


def kill_in_mid_batch(folder):
    command = [sys.executable, spark_stream.__file__, folder]
    with subprocess.Popen(command, start_new_session=True) as driver:
        try:
            deadline, half = (
                time.monotonic() + 200,
                [folder / "stalled", folder / "checkpoint/state/0/0/2.delta"],
            )
            while not all(path.exists() for path in half):
                assert driver.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            os.killpg(driver.pid, signal.SIGKILL)  # the driver and its JVM
    assert not (folder / "checkpoint/commits/1").exists()


@pytest.mark.slow
def test_a_saved_fleet_goes_live_and_counts_each_row_once_through_a_kill(spark, tmp_path):
    rows = ticks().sort_values("at", kind="stable")
    rows["at"] += np.arange(len(rows)).astype("m8[us]")  # a stream has no order among ties
    rows.iloc[:20, rows.columns.get_loc("user")] = 7  # a key that never comes again
    fleet = PATH_CASES["window in rows"][0].clone()
    single_path(fleet, rows[:300], delay=1)
    fleet.save(tmp_path / "fleet.ols")
    (tmp_path / "in").mkdir()
    for start in 300, 500, 700:
        rows[start : start + 200][::-1].to_parquet(path := tmp_path / f"in/{start}.parquet")
        os.utime(path, (start, start))
    kill_in_mid_batch(tmp_path)
    spark_stream.write(spark_stream.live_paths(spark, tmp_path), tmp_path)

    expected = single_path(fleet, rows[300:], delay=1)
    assert_same_path(spark.read.parquet(str(tmp_path / "out")).toPandas(), expected)
    states = streamols.Grouped.from_table(streamols.read_states(spark, tmp_path / "checkpoint").toArrow())
    assert 7 in states
    assert_same_fit(states, fleet)

    rows[:1].to_parquet(tmp_path / "in/more.parquet")
    for changes, message in [
        ({"shards": 7}, "made with `shards=6`, not 7"),
        ({"model": fleet.clone({"model": {"window": 13}})}, "differ in window: 12 and 13"),
    ]:
        with pytest.raises(StreamingQueryException, match=message):
            spark_stream.write(spark_stream.live_paths(spark, tmp_path, **changes), tmp_path)


@pytest.mark.slow
def test_damaged_states_are_refused(spark, tmp_path):
    rows, fleet = ticks(), PATH_CASES["window in rows"][0]
    fleet.save(tmp_path / "fleet.ols")
    (tmp_path / "in").mkdir()
    rows[:300].to_parquet(tmp_path / "in/first.parquet")

    def with_a_bit_flipped(engine, job, starts):
        return whole(engine, job, [state[:-9] + bytes([state[-9] ^ 1]) + state[-8:] for state in starts])

    # First within Spark's own checksums, as in memory; and then in its files.
    with pytest.MonkeyPatch.context() as patch:
        whole = SparkFrame.paths
        patch.setattr(SparkFrame, "paths", with_a_bit_flipped)
        paths = spark_stream.live_paths(spark, tmp_path)
    with pytest.raises(StreamingQueryException, match=r"a shard's state in the checkpoint: .*checksum"):
        spark_stream.write(paths, tmp_path)

    spark_stream.write(spark_stream.live_paths(spark, tmp_path), tmp_path)
    for path in tmp_path.glob("checkpoint/state/0/*/1.delta"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    with pytest.raises(Exception, match=r"(?i)checksum|corrupt"):
        streamols.read_states(spark, tmp_path / "checkpoint").collect()


def test_the_time_format_holds_in_every_partition(spark):
    dated, spelt = with_days(DATA)
    options = {"formula": "y ~ x + text", "where": "text >= '2024-02-01'"}
    assert_same_fit(
        fit(spark.createDataFrame(spelt), time_format="%d/%m/%Y", **options), fit(dated, **options)
    )
