import json
import random
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from engine_cases import assert_same_fit, require_engine

from streamols import OLS, Grouped, load

require_engine("confluent_kafka")

from confluent_kafka import Consumer, KafkaError, TopicPartition  # noqa: E402
from mock_kafka import MockCluster  # noqa: E402

PRODUCE = 0  # the protocol's number for that request


@pytest.fixture
def kafka():
    with MockCluster() as cluster:
        yield cluster


def readings(n):
    """Sent in turn, each sensor's rows stay in one partition, so their order is certain."""
    x, noise = np.random.default_rng(1).normal(size=(2, n))
    rows = pd.DataFrame({"id": np.arange(n), "sensor": np.arange(n) % 8, "x": x})
    return rows.assign(y=rows.sensor * x + noise)


def command(kafka, *more):
    model = "--target y --features x --by sensor --keep id --checkpoint live.ols --set fetch.wait.max.ms=20"
    return ["kafka", "readings", "--brokers", kafka.address, *model.split(), *more]


def lines_in(kafka, topic):
    consumer = Consumer({**kafka.settings, "group.id": "test", "enable.partition.eof": True, "log_level": 0})
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(4)])
    lines, ends = [], 0
    while ends < 4:
        message = consumer.poll(30)
        ends += bool(message.error())
        lines += [] if message.error() else [message.value().decode()]
    consumer.close()
    return lines


def assert_lines_are_the_path(lines, rows, fleet, **options):
    table = pd.DataFrame(map(json.loads, lines)).drop_duplicates(["partition", "offset"]).sort_values("id")
    expected = fleet.learn_path(rows, rows.y, **options).to_frame("pandas")
    assert table.id.tolist() == rows.id.tolist()
    assert (table.offset * 4 + table.partition).tolist() == rows.id.tolist()
    np.testing.assert_allclose(table[expected.columns].astype(float), expected.astype(float), rtol=1e-9)
    assert_same_fit(load("live.ols"), fleet)


def test_each_line_has_its_rows_prediction_score_and_flags(kafka, run):
    rows = readings(800)
    rows.loc[500, "y"] = 1e4
    lines = []
    for half in rows[:400], rows[400:]:
        kafka.send(half.to_dict("records"))
        options = "--to-end --emit --emit-topic scores --outliers drop --drift 10000 --bse"
        lines += run(*command(kafka, *options.split())).out.splitlines()
    assert len(lines) == len(rows)
    assert sorted(lines_in(kafka, "scores")) == sorted(lines)
    assert 500 in [line["id"] for line in map(json.loads, lines) if line["outlier"] is True]
    assert_lines_are_the_path(lines, rows, load("live.ols").clone(), scores=True, bse=True)


def test_a_delay_carries_across_runs(kafka, run):
    rows, lines = readings(160), []
    for half in rows[:80], rows[80:]:
        kafka.send(half.to_dict("records"))
        lines += run(*command(kafka, "--to-end", "--emit", "--delay", "2")).out.splitlines()
    assert_lines_are_the_path(lines, rows, Grouped(OLS(["x"]), "sensor"), delay=2)


def test_a_message_that_gives_no_row_has_a_line_too(kafka, run):
    good = [{"id": i, "sensor": "a", "x": i, "y": 2 * i} for i in range(12)]
    odd = [b"{broken", None, good[0] | {"x": 1e300}, good[0] | {"id": -1}, good[3] | {"y": None}]
    kafka.send([*good, *odd], partition=2)
    kafka.producer.produce("readings", json.dumps(good[5]), key=b"k\xff", partition=2)
    kafka.producer.flush()
    arguments = command(kafka, "--to-end", "--emit", "--where", "id >= 0")
    lines = list(map(json.loads, run(*arguments).out.splitlines()))
    assert [line["offset"] for line in lines] == list(range(18))
    assert [line["malformed"] for line in lines[12:]] == [True, False, True, False, False, False]
    assert [line["prediction"] for line in lines[12:]] == [None, None, None, None, 6.0, 10.0]
    assert [line["key"] for line in lines[16:]] == [None, "k\\xff"]
    kafka.send([b"junk"], partition=0)
    [alone] = map(json.loads, run(*arguments).out.splitlines())
    assert (list(alone), alone["malformed"]) == (list(lines[0]), True)


@pytest.mark.parametrize(
    "output", [["--emit"], pytest.param(["--emit-topic", "scores"], marks=pytest.mark.slow)]
)
def test_no_line_is_lost_in_a_kill(kafka, run, output, tmp_path):
    rows, rng, sent = readings(8000), random.Random(2), 400
    kafka.send(rows[:sent].to_dict("records"))
    text = run(*command(kafka, "--to-end", *output)).out  # so that no later run is killed while it compiles
    for every in "1ms", "1h":  # the second run saves nothing, so all its lines come twice
        arguments = [sys.executable, "-m", "streamols", *command(kafka, "--checkpoint-every", every, *output)]
        with open("lines", "ab") as file, subprocess.Popen(arguments, stdout=file) as consumer:
            count = (
                (lambda: file.seek(0, 2)) if "--emit" in output else lambda: len(lines_in(kafka, "scores"))
            )
            try:
                for _ in range(rng.randint(3, 6)):
                    before, deadline = count(), time.monotonic() + 60
                    kafka.send(rows[sent : (sent := sent + 400)].to_dict("records"))
                    while count() == before:
                        assert consumer.poll() is None
                        assert time.monotonic() < deadline
                        time.sleep(0.002)
            finally:
                consumer.kill()
    text += (tmp_path / "lines").read_text() + run(*command(kafka, "--to-end", *output)).out
    lines = text.splitlines() if "--emit" in output else lines_in(kafka, "scores")
    assert len(lines) > sent
    assert_lines_are_the_path(lines, rows[:sent], Grouped(OLS(["x"]), "sensor"), scores=True)


def test_messages_whose_lines_were_refused_are_not_saved_as_counted(kafka, run):
    kafka.send((rows := readings(80)).to_dict("records"))
    kafka.refuse(PRODUCE, KafkaError.TOPIC_AUTHORIZATION_FAILED, 1)
    arguments = command(kafka, "--to-end", "--emit-topic", "scores", "--checkpoint-every", "1ms")
    assert "cannot write to the topic 'scores'" in run(*arguments, status=1).err
    assert load("live.ols").nobs == 0
    run(*arguments)
    assert_lines_are_the_path(lines_in(kafka, "scores"), rows, Grouped(OLS(["x"]), "sensor"), scores=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--emit-topic readings", "the topic that is read"),
        ("--emit --every 1s", "standard output to itself"),
        ("--emit --fixed-effects id", "takes no --cluster, --fixed-effects"),
        ("--emit --keep offset", "cannot keep 'offset'"),
        ("--bse", "need --emit"),
    ],
)
def test_mistakes_are_named(kafka, run, options, message):
    kafka.send(readings(16).to_dict("records"))
    assert message in run(*command(kafka, "--to-end", *options.split()), status=1).err
