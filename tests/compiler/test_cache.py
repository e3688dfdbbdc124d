"""The cache of kernels, and what the process may use of the machine."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

from streamols import machine

SELECT = """
from streamols.compiler.jit import LANES
from streamols.kernels.update import select_columns
from streamols.states.state import State
state = State.empty(tuple(range(9)))
state.matrix[0, 0, :11] = range(11)
print(state.select((8, 0)).means.tolist(), LANES, len(select_columns.compiled.stats.cache_hits))
"""


def run(code, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | environment, text=True
    ).strip()


def test_a_damaged_file_is_compiled_again(tmp_path):
    fresh = run(SELECT, NUMBA_CACHE_DIR=str(tmp_path))
    (file,) = tmp_path.rglob("*.nbc")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-999], whole[:999] + bytes(999) + whole[1998:]):
        file.write_bytes(damaged)
        assert run(SELECT, NUMBA_CACHE_DIR=str(tmp_path)) == fresh
    assert (fresh[-1], run(SELECT, NUMBA_CACHE_DIR=str(tmp_path))) == ("0", fresh[:-1] + "1")


def test_a_generic_cpu_has_the_same_width_on_every_host(tmp_path):
    generic = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assert run(SELECT, **generic) == "[9.0, 1.0, 10.0] 2 0"
    assert run(SELECT, **generic, NUMBA_ENABLE_AVX="0") == "[9.0, 1.0, 10.0] 2 1"


def test_a_thread_learns_after_the_main_thread_has_returned():
    code = """
import threading, numpy as np, streamols
model, X = streamols.OLS(), np.random.default_rng(0).normal(size=(400_000, 4))
def learn():
    threading.main_thread().join()
    model.learn_many(X, X[:, 0])
    print(model.nobs)
threading.Thread(target=learn).start()
"""
    assert run(code, OMP_NUM_THREADS="2") == "400000"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_cpu_quota", machine._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.core_count() == cores


def test_nothing_is_compiled_or_loaded_after_warming_up():
    code = """
import streamols
from numba.core import event
from streamols.compiler.jit import Kernel
streamols.warm_up(progress=False)
Kernel.compiled.func = None  # any kernel that is not ready would now fail
with event.install_recorder("numba:compile") as compiles:
    for model in streamols.OLS(fourth_moments=True), streamols.RollingOLS("1h"), streamols.DecayingOLS("1h"):
        for fit in model, streamols.Grouped(model, "g"):
            fit.learn_path({"g": [1] * 40, "x": range(40)}, range(40), t=range(40) if fit.timed else None)
            fit.predict_dist_one({"g": 1, "x": 1})
        model.result().summary()
print(len(compiles.buffer), streamols.__version__)
"""
    assert run(code) == f"0 {importlib.metadata.version('streamols')}"
