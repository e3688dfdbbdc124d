"""The checkpoints in v1/ were written by release 0.1.0. Each resumes, or is refused with the reason."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from engine_cases import require_engine

from streamols import OLS, Grouped, fit, load
from streamols.cli import main
from streamols.store import provenance


@pytest.fixture(autouse=True)
def _copied(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("v1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["killed.ols", "finished.ols"])
def test_files(capsys, name):
    rows = "".join(f"{i % 2 if i else 'A1'},{i},{i * i % 7}\n" for i in range(60))
    Path("rows.csv").write_bytes(f"k,x,y\n{rows}".encode())
    os.utime("rows.csv", ns=(10**18, 10**18))
    assert main(["show", name]) == 0
    assert ("unfinished" in capsys.readouterr().err) == (load(name).nobs < 60) == (name == "killed.ols")
    assert main(f"fit rows.csv --target y --by k --checkpoint {name}".split()) == 0
    assert "unfinished" not in capsys.readouterr().err
    expected = fit("rows.csv", "y", model=Grouped(OLS(), by="k"))
    assert load(name).results().fill_nan(0).rows() == [
        pytest.approx(row) for row in expected.results().fill_nan(0).rows()
    ]


def test_a_pipe_whose_times_now_need_their_unit():
    command = [sys.executable, "-m", "streamols", *"fit - --target y --window 1h --time t --json".split()]  # noqa: SIM905
    command += ["--checkpoint", "pipe.ols"]
    rows = {"input": "t,x,y\n2,2,2\n3,3,5\n4,4,4\n", "capture_output": True, "text": True}
    assert "--time-format s" in subprocess.run(command, **rows).stderr
    printed = subprocess.run([*command, "--time-format", "s"], **rows).stdout
    assert json.loads(printed)["params"] == {"Intercept": 1.4, "x": 0.8}


def test_kafka(capsys):
    require_engine("confluent_kafka")
    from mock_kafka import MockCluster

    with MockCluster() as kafka:
        rows = [{"x": x, "y": y, "flag": x % 2 == 0, "k": 7} for x, y in enumerate([1, 3, 2, 5, 4, 9, 6])]
        kafka.send(rows, partition=0)
        for name in "topic.ols", "topic-by-truth.ols":  # each mock cluster has its own ID
            model = load(name)
            for log, _ in model.notes[provenance.OFFSETS]:
                log[2] = kafka.producer.list_topics(timeout=10).cluster_id
            model.save(name)
        command = ["kafka", "readings", "--brokers", kafka.address, "--to-end", "--formula"]
        assert main([*command, "y ~ x + flag", "--by", "k", "--checkpoint", "topic.ols"]) == 0
        expected = fit({name: [float(row[name]) for row in rows] for name in ("x", "flag", "y")}, "y")
        assert load("topic.ols")[7].weights == pytest.approx(expected.weights)
        assert main([*command, "y ~ x", "--by", "flag", "--checkpoint", "topic-by-truth.ols"]) == 1
        assert "holds the key true as text" in capsys.readouterr().err
