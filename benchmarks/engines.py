"""Dask, Spark and Kafka on this machine, and the cost of merging many states.

Name parts to run only those: python benchmarks/engines.py merges dask spark kafka
"""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from timing import Comparison, best_times, compare, report

from streamols import OLS, DecayingOLS, Grouped, KafkaTopic, fit, fit_groups, fit_paths, from_bytes

WITHIN = 1 / 1.3
CORES = os.cpu_count()


def sample(rows, features, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(features, rows))
    return pl.DataFrame({f"x{j}": x for j, x in enumerate(X)} | {"y": X.sum(axis=0) + rng.normal(size=rows)})


@contextmanager
def parquet_files(rows, features, count=8):
    with tempfile.TemporaryDirectory() as folder:
        for part in range(count):
            sample(rows // count, features, part).write_parquet(
                Path(folder, f"{part}.parquet"), compression="snappy"
            )
        yield folder


def merges(count=10_000):
    """Beside the least that a state could cost: adding float64 Gram matrices, which loses digits."""
    for features in 10, 100:
        models = [fit(sample(200, features, seed), "y") for seed in range(20)] * (count // 20)
        saved = [model.to_bytes() for model in models[:20]] * (count // 20)
        grams = [np.random.default_rng(0).normal(size=(features + 2, features + 2))] * count
        times = best_times(
            {
                "models": partial(sum, models),
                "saved": lambda saved=saved: sum(map(from_bytes, saved)),
                "grams": partial(sum, grams),
            },
            rounds=1,
        )
        peer, work = "numpy, float64 Gram matrices", f"{count:,} states of {features} features"
        yield Comparison(f"merge {work}", times["models"], peer, times["grams"], unit="merge of all")
        yield Comparison(f"open and merge {work}", times["saved"], peer, times["grams"], unit="merge of all")
        yield Comparison(
            f"a saved state of {features} features", len(saved[0]), peer, grams[0].nbytes, unit="bytes"
        )


def dask():
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    settings = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=CORES, threads_per_worker=1, **settings) as cluster, Client(cluster):
        for rows, features, count in (8_000_000, 10, 8), (1_600_000, 50, 8), (1_000_000, 10, 200):
            with parquet_files(rows, features, count) as folder:
                frame = dd.read_parquet(folder)
                work = f"Dask, {rows:,} rows by {features} in {count} Parquet files"
                sums = {"column sums": lambda frame=frame: frame.sum().compute()}
                yield compare(work, partial(standard_errors, frame), sums, rows, WITHIN)


def standard_errors(source):
    return fit(source, "y").result().bse


@contextmanager
def spark_session():
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    settings = {"spark.master": "local[*]", "spark.driver.host": "127.0.0.1", "spark.driver.memory": "2g"}
    settings |= {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False, "spark.log.level": "ERROR"}
    with SparkSession.builder.config(map=settings).getOrCreate() as session:
        yield session


def spark_by_key(keys=100_000, rows=4_000_000):
    names = ["x0", "x1", "x2"]

    def with_statsmodels(group):
        import statsmodels.api as sm

        result = sm.OLS(group["y"].to_numpy(), sm.add_constant(group[names].to_numpy())).fit()
        return pd.DataFrame({"key": group["key"][:1], "slope": result.params[1], "error": result.bse[1]})

    def with_lstsq(group):
        X = np.column_stack([np.ones(len(group)), group[names].to_numpy()])
        slopes = np.linalg.lstsq(X, group["y"].to_numpy())[0]
        return pd.DataFrame({"key": group["key"][:1], "slope": slopes[1], "error": np.nan})

    def run_all(results):
        results.write.format("noop").mode("overwrite").save()

    with spark_session() as session, parquet_files(rows, 3) as folder:
        frame = session.read.parquet(folder).selectExpr("*", f"pmod(xxhash64(y), {keys}) AS key")
        works = {"": partial(run_all, fit_groups(frame, "y", model=Grouped(OLS(), "key")))}
        for name, each in (("statsmodels", with_statsmodels), ("`lstsq`", with_lstsq)):
            results = frame.groupBy("key").applyInPandas(each, "key long, slope double, error double")
            works[name] = partial(run_all, results)
        works[""]()  # starts the workers
        times = best_times(works, rounds=1)
        for name, target in (("statsmodels", 10), ("`lstsq`", 3)):
            work, peer = f"Spark, {rows:,} rows by {keys:,} keys", f"`applyInPandas` with {name}"
            yield Comparison(work, times[""] / keys, peer, times[name] / keys, target, "key")


def spark_stream(keys=100_000):
    """The second micro-batch of a live fleet, in which every key's state is opened, learns two rows and is saved.

    The first batch, which is not timed, gives each key a row, and warms the JVM and the workers.
    """
    fleet = Grouped(DecayingOLS(100, ["x0", "x1", "x2"], time="ts"), "key")

    def with_numpy(key, groups, state):
        """The least that a model for each key could do: float64 Gram matrices, with no checks."""
        gram = np.frombuffer(state.get[0]).reshape(4, 5) if state.exists else np.eye(4, 5) * 1e-9
        rows, predictions = np.concatenate([group.to_numpy() for group in groups]), []
        for row in rows[rows[:, -1].argsort()]:  # x0, x1, x2, y, key and ts
            row = np.append(1.0, row[:4])
            predictions.append(row[:4] @ np.linalg.solve(gram[:, :4], gram[:, 4]))
            gram = gram * 0.5**0.01 + np.outer(row[:4], row)
        state.update((gram.tobytes(),))
        yield pd.DataFrame({"key": key[0], "prediction": predictions})

    def each_key(stream):
        schemas = "key long, prediction double", "gram binary"
        return stream.groupBy("key").applyInPandasWithState(with_numpy, *schemas, "append", "NoTimeout")

    with spark_session() as session, tempfile.TemporaryDirectory() as folder:
        session.conf.set("spark.sql.shuffle.partitions", CORES)
        compiled = fleet.clone()
        for part, number in enumerate(np.split(np.arange(3 * keys), [keys])):
            batch = sample(len(number), 3, part).with_columns(key=number % keys, ts=1.8e9 + number // keys)
            batch.write_parquet(path := Path(folder, f"{part}.parquet"), compression="snappy")
            os.utime(path, (part + 1, part + 1))  # Spark takes the files in order of time
            compiled.learn_path(batch, batch["y"])  # so that no worker has to
        schema, times = session.read.parquet(folder).schema, []
        for paths in partial(fit_paths, target="y", model=fleet), each_key:
            stream = session.readStream.schema(schema).option("maxFilesPerTrigger", 1).parquet(folder)
            query = paths(stream).writeStream.format("noop").trigger(availableNow=True).start()
            query.awaitTermination()
            second = json.loads(query.recentProgress[1].json)
            assert second["numInputRows"] == second["sink"]["numOutputRows"] == 2 * keys
            times.append(second["durationMs"]["triggerExecution"] / 1000 / keys)
    work = f"Spark, a micro-batch of {2 * keys:,} rows by {keys:,} keys"
    yield Comparison(work, times[0], "`applyInPandasWithState` with numpy for each key", times[1], 10, "key")


def spark():
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import LinearRegression

    def mllib(frame):
        rows = VectorAssembler(inputCols=frame.columns[:-1], outputCol="features").transform(frame)
        return LinearRegression(solver="normal", labelCol="y").fit(rows).summary.coefficientStandardErrors

    with spark_session() as session:
        for rows, features in (4_000_000, 10), (1_000_000, 50), (100_000, 10):
            with parquet_files(rows, features) as folder:
                frame = session.read.parquet(folder)
                peer = {"MLlib LinearRegression": partial(mllib, frame)}
                work = f"Spark, {rows:,} rows by {features} in Parquet"
                yield compare(work, partial(standard_errors, frame), peer, rows, 2)


def poll_and_decode(topic, count, schema):
    """With the quickest decoder that we know of, and the same client settings."""
    from confluent_kafka import Consumer, TopicPartition

    from streamols.io.kafka.client import DEFAULTS

    consumer = Consumer({**DEFAULTS, **topic.settings, "enable.auto.commit": False})
    consumer.assign([TopicPartition(topic.name, partition, 0) for partition in range(4)])
    while count:
        values = [m.value() for m in consumer.consume(min(count, 20_000), 0.1) if m.error() is None]
        count -= pl.read_ndjson(b"\n".join(values), schema=schema).height if values else 0
    consumer.close()


def kafka():
    """librdkafka's mock cluster keeps about 5 MiB in each of four partitions, which limits the size."""
    from confluent_kafka import Producer

    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, "queue.buffering.max.messages": 0})
    [broker] = producer.list_topics(timeout=10).brokers.values()
    for rows, features in (400_000, 1), (100_000, 10), (20_000, 50):
        topic = KafkaTopic(f"features-{features}", {"bootstrap.servers": f"{broker.host}:{broker.port}"})
        frame = sample(rows, features).select(pl.all().round(4))
        for number, row in enumerate(frame.iter_rows(named=True)):
            producer.produce(topic.name, json.dumps(row), partition=number % 4)
        producer.flush()
        assert fit(topic, "y").result().nobs == rows
        peer = {"polling and decoding": partial(poll_and_decode, topic, rows, frame.schema)}
        work = f"Kafka, {rows:,} messages of {features + 1} fields"
        yield compare(work, partial(standard_errors, topic), peer, rows, WITHIN, "message")


PARTS = {part.__name__: part for part in (merges, dask, spark, spark_by_key, spark_stream, kafka)}


def run(names=PARTS):
    OLS().learn_many([[0.0]], [0.0])  # compile before any worker starts
    for name in names:
        yield from PARTS[name]()


if __name__ == "__main__":
    report(run(sys.argv[1:] or PARTS))
