"""The command as a real process: slow pipes, signals, and checkpoints after `kill -9`."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import streamols
from streamols.cli import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests send POSIX signals")

B = [(0, 1), (1, 3), (2, 2), (3, 5), (4, 4)]
# Small blocks and slow batches make a small file last long enough to be interrupted.
SLOWLY = """
import sys, time
from streamols import cli
from streamols.io.files import streams
from streamols.fitting.learning import Learning
streams.CHUNK_BYTES, take = 20_000, Learning.take
Learning.take = lambda *arguments: (take(*arguments), time.sleep(0.05))
sys.exit(cli.main())
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(streamols.__file__).parents[1]))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.chdir(tmp_path)
    started = []

    def start(command, program=("-m", "streamols")):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, *program, *command.split()], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def send(process, text):
    process.stdin.write(text)
    process.stdin.flush()


def wait_for_rows(path, more_than, process):
    while not (os.path.exists(path) and (rows := streamols.load(path).result().nobs) > more_than):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return rows


@pytest.mark.parametrize(
    ("stop", "header", "line"),
    [("SIGINT", "", '{{"x": {}, "y": {}}}\n'), ("SIGTERM", "x,y\n", "{},{}\n")],
)
@pytest.mark.sampled(2)
def test_rows_count_as_they_arrive_and_a_signal_prints_and_saves(start, stop, header, line):
    process = start("fit - --target y --json --every 10ms --save live.ols")
    send(process, header)
    for count, row in enumerate(B[:4], 1):
        send(process, line.format(*row))
        assert json.loads(process.stdout.readline())["nobs"] == count
    send(process, line.format(*B[4]) + line.format(9, 99)[:-2])  # the last row is not yet whole
    process.send_signal(signal.Signals[stop])
    assert process.wait() == 128 + signal.Signals[stop]
    assert json.loads(process.stdout.readlines()[-1])["params"] == {"Intercept": 1.4, "x": 0.8}
    assert streamols.load("live.ols").sigma2 == 1.2
    assert "Traceback" not in process.stderr.read()


def test_a_pipe_goes_on_from_its_checkpoint(start):
    command = "fit - --target y --json --checkpoint live.ols --checkpoint-every 10ms"
    process = start(command)
    send(process, "x,y\n0,1\n1,3\n")
    wait_for_rows("live.ols", 1, process)
    process.kill()
    _, errors = start(command).communicate("x,y\n2,2\n3,5\n7,oops\n")
    assert "row 4, column 'y'" in errors
    printed, errors = start(command).communicate("y,x,z\n4,4,0\n")
    assert json.loads(printed)["params"] == {"Intercept": 1.4, "x": 0.8}
    assert "a pipe cannot be rewound" in errors


def test_a_pipe_keeps_the_rows_before_one_that_the_model_refuses(start):
    _, errors = start("fit - --formula log(y)~x --checkpoint live.ols").communicate(
        "x,y\n0,1\n1,3\n2,-1\n3,1\n"
    )
    assert "row 4, column 'y'" in errors
    assert streamols.load("live.ols").nobs == 2


def test_keys_stay_apart_on_a_pipe_that_began_with_numbers(start):
    process = start("fit - --target y --by k --json --every 10ms")
    send(process, "k,x,y\n7,0,1\n7,1,2\n")
    process.stdout.readline()
    groups = json.loads(process.communicate("007,0,1\n7,2,3\n")[0].splitlines()[-1])["groups"]
    assert [(group["key"]["k"], group["nobs"]) for group in groups] == [(7, 3), ("007", 1)]


def test_compressed_input_with_totals_on_standard_input(start):
    content = "k,x,y\n" + "".join(f"a,{x},{y}\n" for x, y in B) + "Total,10,15\n"
    process = start("fit - --target y --json")
    process.stdin.buffer.write(gzip.compress(content.encode()))
    printed, errors = process.communicate()
    assert json.loads(printed)["sigma2"] == 1.2
    assert "row 7 holds the column totals" in errors


def test_each_row_counts_once_across_kills(start, capsys):
    rng = np.random.default_rng(3)
    data = pl.DataFrame({"x": rng.normal(size=45_000), "y": rng.normal(size=45_000)})
    data[:15_000].write_csv("1.csv")
    data[15_000:30_000].write_parquet("2.parquet")
    Path("3.jsonl.gz").write_bytes(gzip.compress(data[30_000:].write_ndjson().encode()))
    command = "fit 1.csv 2.parquet 3.jsonl.gz --target y --json --checkpoint run.ols --checkpoint-every 1ms"
    for rows, stop in [(2_000, signal.SIGKILL), (6_000, signal.SIGINT), (32_000, signal.SIGKILL)]:
        process = start(command, ("-c", SLOWLY))
        wait_for_rows("run.ols", rows, process)
        process.send_signal(stop)
        process.wait()
        assert streamols.load("run.ols").result().nobs < 45_000
        for words in "show run.ols --json", "merge run.ols --save total.ols", "show total.ols":
            assert main(words.split()) == 0
            assert all("unfinished" in text.lower() for text in capsys.readouterr())
    slope, intercept = np.polyfit(data["x"], data["y"], 1)
    for _ in range(2):  # a finished run adds nothing
        printed = json.loads(start(command).communicate()[0])
        assert printed["nobs"] == 45_000
        assert "unfinished" not in printed
        assert printed["params"] == pytest.approx({"Intercept": intercept, "x": slope}, rel=1e-10)


def test_a_changed_input_or_setting_is_refused(start, capsys):
    def refusal(options):
        before = Path("run.ols").read_bytes()
        assert main(f"fit {options} --target y --checkpoint run.ols".split()) == 1
        assert Path("run.ols").read_bytes() == before
        return capsys.readouterr().err

    for name in ("a.csv", "b.csv"):
        Path(name).write_text("x,y\n1,2\n2,5\n")
    assert main(["fit", "a.csv", "--target", "y", "--checkpoint", "run.ols"]) == 0
    assert "differ in l2: 0.0 and 1.0" in refusal("a.csv --l2 1")
    assert "made with no --na-values" in refusal("a.csv --na-values 2")
    assert "from 1 to 2" in refusal("a.csv b.csv")
    status = os.stat("a.csv")
    Path("a.csv").write_text("x,y\n1,2\n2,6\n")
    os.utime("a.csv", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "a.csv has changed" in refusal("a.csv")


def test_a_reader_that_leaves_early_causes_no_traceback(start):
    streamols.fit({"x": [0, 1, 2], "y": [1, 3, 2]}, "y").save("model.ols")
    Path("new.csv").write_text("x\n" + "1\n" * 50_000)
    process = start("predict model.ols new.csv --quiet")
    assert process.stdout.readline().startswith("mean,")
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
