"""Threads, forks, interrupts and installs that cannot be written to."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from interrupts import assert_whole_after_any_interrupt
from reference import B_X, B_Y, learned, learned_by_row

import streamols
from streamols import OLS, DecayingOLS, Grouped, RollingOLS, StreamolsError
from streamols.store import arrays

MODELS = [OLS(), RollingOLS(10**6), DecayingOLS(1e18)]


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_threads_learn_and_read_at_once(model):
    model = learned(model.clone(), B_X, 1 + 2 * B_X)

    def by_row():
        for i in range(3000):
            model.learn_one({0: float(i % 7)}, 1.0 + 2 * (i % 7))

    def by_batch():
        for _ in range(200):
            model.learn_many(B_X, 1 + 2 * B_X)

    def read():
        seen = 0
        while not all(writer.done() for writer in writers):
            assert model.predict_one({0: 10.0}) == 21
            result = model.result()
            assert list(result.params.values()) == [1, 2]
            assert result.nobs >= seen
            seen = result.nobs

    with ThreadPoolExecutor(5) as pool:
        writers = [pool.submit(work) for work in (by_row, by_row, by_batch)]
        for future in [pool.submit(read), pool.submit(read), *writers]:
            future.result()
    assert model.result().nobs == pytest.approx(5 + 6000 + 1000)


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize(
    "act",
    [
        lambda model: model.learn_one({0: 1.0}, 2.0),
        lambda model: model.learn_one({0: 1.0, "new": 2.0}, 2.0),
        lambda model: model.learn_many(B_X, B_Y),
        lambda model: model.learn_path(B_X, B_Y),
        lambda model: model.predict_one({0: 1.0}),
    ],
)
def test_an_interrupt_at_any_line_leaves_the_model_whole(model, act):
    def fresh():
        return learned_by_row(model.clone(), B_X, B_Y)

    def outcome(model):
        return repr((model.result().nobs, model.weights, model.predict_one({0: 3.0})))

    assert_whole_after_any_interrupt(fresh, act, at="line", outcome=outcome)


def large_batch():
    X = np.random.default_rng(0).normal(size=(400_000, 4))
    return X, X.sum(axis=1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_inherits_no_dead_pool_and_no_held_lock():
    model, held, release = learned(OLS(), *large_batch()), threading.Event(), threading.Event()

    def hold():
        with model._store.lock:
            held.set()
            release.wait()

    threading.Thread(target=hold).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(learned(model, *large_batch()).result().nobs != 800_000)
    )
    child.start()
    release.set()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_threads_can_be_limited():
    code = """
import threading, numpy as np, streamols
for limit in (1, 2):
    streamols.set_threads(limit)
    streamols.OLS().learn_many(np.ones((400_000, 4)), np.ones(400_000))
    print(threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "2"]
    with pytest.raises(StreamolsError, match="positive"):
        streamols.set_threads(0)


def grouped(template):
    return learned(Grouped(template, "g"), {"g": [1] * 5, "x": B_X}, B_Y)


def change_groups(groups):
    groups.learn_many({"g": [1, 2, 2], "x": [1, 2, 3], "z": [0, 1, 1]}, [1, 2, 3])


@pytest.mark.parametrize(
    "template", [OLS(), RollingOLS(9), DecayingOLS(9), OLS(lags=2)], ids=["plain", "window", "decay", "lags"]
)
def test_an_interrupt_at_any_call_leaves_groups_whole(template):
    assert_whole_after_any_interrupt(lambda: grouped(template), change_groups)


TICKS = {"g": [1, 2, 1, 3, 2, 1], "x": [0.0, 1, 3, 2, 5, 4], "ts": [1, 2, 3, 4, 5, 6]}
LATER = TICKS | {"ts": [7, 8, 9, 10, 11, 12]}
LABELS = [1, 3, 2, 5, 4, 7]


# From a generator as it closes.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("model", "act"),
    [
        (OLS(lags=2, fourth_moments=True), lambda model: model.learn_many(LATER, LABELS)),
        (
            Grouped(RollingOLS("5s", time="ts"), "g"),
            lambda fleet: fleet.learn_path(LATER, LABELS, delay="2s"),
        ),
        (Grouped(DecayingOLS("5s", time="ts"), "g"), lambda fleet: fleet.learn_path(LATER, LABELS, delay=1)),
        (Grouped(RollingOLS("5s", time="ts"), "g"), lambda fleet: fleet.expire(before=6)),
        (Grouped(OLS(["x"]), "g"), lambda groups: groups.unlearn_one({"g": 1, "x": 3.0}, 2)),
    ],
    ids=["lags", "rolling path", "decaying path", "expire", "unlearn"],
)
def test_an_interrupt_at_any_call_leaves_any_state_whole(model, act):
    assert_whole_after_any_interrupt(lambda: learned(model.clone(), TICKS, LABELS), act, step=2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_takes_back_another_threads_half_update(monkeypatch):
    groups, halfway, release = grouped(OLS()), threading.Event(), threading.Event()
    before, merge_into = groups.to_bytes(), arrays.merge_into

    def merge_and_wait(*arguments):
        merge_into(*arguments)
        halfway.set()
        release.wait()

    monkeypatch.setattr(arrays, "merge_into", merge_and_wait)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(change_groups, groups)
        assert halfway.wait(120)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(groups.to_bytes() != before)
        )
        child.start()
        release.set()
    child.join(120)
    child.kill()
    assert (child.exitcode, groups.nobs) == (0, 8)
