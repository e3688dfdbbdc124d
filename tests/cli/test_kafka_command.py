import json
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from engine_cases import PLAIN, assert_same_fit, readings, require_engine

from streamols import KafkaTopic, fit, load
from streamols.cli import main

require_engine("confluent_kafka")

from mock_kafka import MockCluster  # noqa: E402

MODEL = ["--target", "y", "--features", "stamp,x,count", "--json", "--set", "fetch.wait.max.ms=20"]


@pytest.fixture
def kafka():
    with MockCluster() as cluster:
        yield cluster


def command(kafka, *more):
    return ["kafka", "readings", "--brokers", kafka.address, *MODEL, *map(str, more)]


def started(arguments, **pipes):
    return subprocess.Popen([sys.executable, "-m", "streamols", *arguments], text=True, **pipes)


def counted(path):
    return load(path).result().nobs if path.exists() else 0


def test_each_message_counts_once_across_kills(kafka, tmp_path):
    data, rng = readings(40_000), random.Random(3)
    messages, sent, enough = data.to_dict("records"), [0], threading.Event()
    fit(data[:9], **PLAIN).result()  # so that no consumer is killed for ever while it compiles

    def trickle():
        while not enough.wait(0.02) and (at := sent[0]) < len(messages):
            kafka.send([*messages[at : at + 11], b"{broken"])
            sent[0] += 11

    paths = [tmp_path / f"{i}.ols" for i in range(2)]
    runs = [
        command(kafka, "--share", f"{i}/2", "--checkpoint", paths[i], "--checkpoint-every", "1ms")
        for i in range(2)
    ]
    sender = threading.Thread(target=trickle)
    sender.start()
    try:
        for _ in range(4):
            before = list(map(counted, paths))
            consumers = [started(run, stdout=subprocess.DEVNULL) for run in runs]
            try:
                for consumer, path, count in zip(consumers, paths, before, strict=True):
                    deadline = time.monotonic() + 60
                    while counted(path) == count:
                        assert consumer.poll() is None
                        assert time.monotonic() < deadline
                        time.sleep(0.02)
                    time.sleep(rng.uniform(0, 0.3))
                    consumer.kill()
            finally:
                for consumer in consumers:
                    consumer.kill()
            assert [consumer.wait() for consumer in consumers] == [-signal.SIGKILL] * 2
    finally:
        enough.set()
        sender.join()
    assert [main([*run, "--to-end"]) for run in runs] == [0, 0]
    total = load(paths[0]) + load(paths[1])
    assert_same_fit(total, fit(data[: sent[0]], **PLAIN))
    assert KafkaTopic("readings", kafka.settings).malformed(total) == sent[0] // 11


def test_the_fit_is_printed_as_it_moves_and_saved_on_a_signal(kafka, tmp_path):
    messages = readings().to_dict("records")
    kafka.send(messages[:100])
    arguments = command(kafka, "--every", "100ms", "--save", tmp_path / "last.ols")
    with started(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as consumer:
        watchdog = threading.Timer(90, consumer.kill)
        watchdog.start()
        counts = (json.loads(line)["nobs"] for line in consumer.stdout)
        assert 100 in counts
        kafka.send(messages[100:])
        assert 600 in counts
        consumer.terminate()
        assert list(counts) == [600]
        assert "stopped by SIGTERM" in consumer.stderr.read()
        watchdog.cancel()
    assert (consumer.returncode, counted(tmp_path / "last.ols")) == (128 + signal.SIGTERM, 600)


def test_merge_adds_consumers_but_never_the_same_offsets_twice(kafka, tmp_path, capsys):
    kafka.send([*readings().to_dict("records"), b"junk"])
    a, b, c, total = (str(tmp_path / f"{name}.ols") for name in ("a", "b", "c", "total"))
    for path, partitions in (a, "0,1"), (b, "2,3"), (c, "3"):
        assert main(command(kafka, "--to-end", "--partitions", partitions, "--save", path)) == 0
    assert "skipped offset 150 of topic 'readings', partition 0" in capsys.readouterr().err
    assert main(["merge", b, a, "--save", total, "--json"]) == 0
    shown = capsys.readouterr()
    assert (json.loads(shown.out)["nobs"], shown.err) == (
        600,
        "streamols: malformed messages skipped in all: 1\n",
    )
    assert main(["merge", total, c]) == 1
    assert "offsets 0 to 149 of topic 'readings', partition 3 are in both" in capsys.readouterr().err
    assert main(command(kafka, "--to-end", "--checkpoint", total)) == 0
    assert json.loads(capsys.readouterr().out)["nobs"] == 600


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--l2", "1"], "differ in l2"),
        (["--window", "5"], "OLS with RollingOLS"),
        (["--share", "2/2"], "numbered from 0"),
        (["--set", "hunter2"], "--set number 2 is not of the form name=value"),
        (["--client-config", "bad.properties"], "bad.properties, line 3 is not of the form name=value"),
        (["--client-config", "latin.properties"], "latin.properties is not UTF-8 text"),
        (["--client-config", "tls.properties", "--timeout", "1s"], "cannot reach Kafka at 127.0.0.1"),
    ],
)
def test_a_mistake_gets_one_line_with_no_secret(kafka, tmp_path, monkeypatch, capfd, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.properties").write_text("# a comment\n\nsasl.password: hunter2=\n")
    (tmp_path / "latin.properties").write_bytes(b"sasl.password=hunter2\xe9")
    (tmp_path / "tls.properties").write_text("security.protocol = SSL\nssl.key.password=hunter2\n")
    kafka.send(readings().to_dict("records"))
    arguments = command(kafka, "--to-end", "--checkpoint", "live.ols")
    assert main(arguments) == 0
    capfd.readouterr()
    assert main([*arguments, *options]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert message in line
    assert "hunter2" not in line
    assert counted(tmp_path / "live.ols") == 600


def test_an_empty_run_does_not_replace_a_saved_model(kafka, tmp_path, capsys):
    kafka.send([])
    fit(readings(), **PLAIN).save(path := tmp_path / "good.ols")
    assert main(command(kafka, "--to-end", "--save", path)) == 1
    assert "there are no rows to fit" in capsys.readouterr().err
    assert counted(path) == 600


def test_lost_offsets_name_the_flag_that_goes_on(kafka, tmp_path, capsys):
    kafka.send(readings().to_dict("records"))
    arguments = command(kafka, "--to-end", "--checkpoint", tmp_path / "live.ols")
    assert main(arguments) == 0
    kafka.overflow(2)
    assert main(arguments) == 1
    assert "deleted unread; to go on without them, use --skip-lost" in capsys.readouterr().err
    assert main([*arguments, "--skip-lost"]) == 0
