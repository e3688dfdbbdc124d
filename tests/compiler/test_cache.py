"""The cache of kernels, and what the process may use of the machine."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import streamols
from streamols import threads
from streamols.compiler import processor

SELECT = """
from streamols.compiler.jit import LANES
from streamols.core.update import select_columns
from streamols.core.state import State
state = State.empty(tuple(range(9)))
state.matrix[0, 0, :11] = range(11)
print(state.select((8, 0)).means.tolist(), LANES, len(select_columns.compiled.stats.cache_hits))
"""


def run(code, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | environment, text=True
    ).strip()


@pytest.mark.slow
def test_a_damaged_file_is_compiled_again(tmp_path):
    fresh = run(SELECT, NUMBA_CACHE_DIR=str(tmp_path))
    (file,) = tmp_path.rglob("*.nbc")
    whole = file.read_bytes()
    for damaged in (b"", whole[:-999], whole[:999] + bytes(999) + whole[1998:]):
        file.write_bytes(damaged)
        assert run(SELECT, NUMBA_CACHE_DIR=str(tmp_path)) == fresh
    assert (fresh[-1], run(SELECT, NUMBA_CACHE_DIR=str(tmp_path))) == ("0", fresh[:-1] + "1")


@pytest.mark.slow
def test_a_generic_cpu_has_the_same_width_on_every_host(tmp_path):
    generic = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assert run(SELECT, **generic) == "[9.0, 1.0, 10.0] 2 0"
    assert run(SELECT, **generic, NUMBA_ENABLE_AVX="0") == "[9.0, 1.0, 10.0] 2 1"


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written():
    assert run(SELECT, NUMBA_CACHE_DIR=f"{os.devnull}/cache").startswith("[9.0, 1.0, 10.0]")


def copy_of_the_package(folder):
    ignored = shutil.ignore_patterns("__pycache__", "compiled")
    source = Path(streamols.__file__).parent
    return Path(shutil.copytree(source, folder / "streamols", ignore=ignored, copy_function=shutil.copy))


def test_shipped_kernels_serve_after_a_move_and_say_when_they_do_not(tmp_path):
    built = copy_of_the_package(tmp_path / "built")
    fresh = run(SELECT, PYTHONPATH=str(built.parent), NUMBA_CACHE_DIR=str(built / "compiled"))
    moved = copy_of_the_package(tmp_path / "moved")
    (built / "compiled").rename(moved / "compiled")
    unwritable = {"PYTHONPATH": str(moved.parent), "NUMBA_CACHE_DIR": f"{os.devnull}/cache"}
    assert (fresh[-1], run(SELECT, **unwritable)) == ("0", fresh[:-1] + "1")

    (file,) = (moved / "compiled").iterdir()
    file.rename(file.with_name(file.name.replace("-numba-", "-numba-9")))
    logged = run("import logging, sys; logging.basicConfig(stream=sys.stdout)" + SELECT, **unwritable)
    assert "-numba-9" in logged
    assert logged.endswith(f"compiled again\n{fresh}")


def test_an_edit_renames_only_the_kernels_that_depend_on_it(tmp_path):
    package = copy_of_the_package(tmp_path)
    code = "from streamols.warming import all_kernels; print(*(k.cache._name for k in all_kernels()))"
    before = set(run(code, PYTHONPATH=str(tmp_path)).split())
    with next(package.rglob("factor.py")).open("a") as file:
        file.write("# an edit\n")
    renamed = {name.rpartition("_")[0] for name in before - set(run(code, PYTHONPATH=str(tmp_path)).split())}
    assert {"fit_state", "subtract_states"} <= renamed
    assert not {"accumulate", "merge_states"} & renamed


@pytest.mark.parametrize("level", processor.X86_LEVELS)
def test_a_level_needs_every_one_of_its_instructions(level):
    needed = processor.X86_LEVELS[level]
    assert processor.best_level(",".join(f"+{name}" for name in needed)) == level
    for lacking in needed:
        found = processor.best_level(",".join(f"{'-' if name == lacking else '+'}{name}" for name in needed))
        assert lacking not in processor.X86_LEVELS.get(found, ())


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
    monkeypatch.setattr(threads, "CGROUP", tmp_path)
    monkeypatch.setattr(threads, "_cpu_quota", threads._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.core_count() == cores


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
